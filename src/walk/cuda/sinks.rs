//! The sinks that order the queries, and that keep the first neighbours of each.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{MANY_WARPS, sink};
use crate::bucket_sort::cuda::{Sort, SortKeys};
use crate::cuda::{DevicePtr, kernel_struct};
use crate::segments::edges::row_of_each_pair;
use crate::segments::{Index, Rows};
use crate::torch::TensorExt;
use crate::walk::{
    Counting, Listing, Nearest, Order, PairLimit, Report, Source, Space, Walk, result,
};

/// Keeping a longer row sorted costs more than listing its pairs and sorting them once.
const LONGEST_KEPT_ROW: usize = 256;
/// An option of `walk/nearest.cu`.
const RAGGED_BY_INDEX: u32 = 3;

kernel_struct! {
    pub struct QueryKeys {
        sort: SortKeys,
        shift: u32,
    }
}

sink!(QueryKeys, "query_keys" in "walk/query_keys.cu", splits: false);

kernel_struct! {
    pub struct Keep {
        entries: DevicePtr<u8>,
        /// For rows with no padding. The others are then null.
        row_splits: DevicePtr<u64>,
        counts: DevicePtr<u32>,
        distances: DevicePtr<u8>,
        truncated: DevicePtr<bool>,
        k: u32,
        report: u32,
    }
}

sink!(Keep, "keep_nearest" in "walk/nearest.cu", splits: false);

impl<S: Source, P: Space> Walk<'_, S, P> {
    pub(in crate::walk) fn order_queries_on_gpu(
        &self,
        groups: usize,
        shift: u32,
        order: &Tensor,
    ) -> Result<()> {
        let sort = Sort::new(self.points().device, self.query_count(), groups)?;
        sort.clear()?;
        self.launch_in(QueryKeys { sort: sort.keys(), shift }, false, sort.keys_grid())?;
        sort.run(DevicePtr::of(order))
    }

    /// With views, the index is int64 and has each view's number above it.
    pub fn nearest_on_gpu(&self, order: Order, report: Report, nearest: &Nearest) -> Result<()> {
        let keep = Keep {
            entries: DevicePtr::of(&nearest.index),
            row_splits: DevicePtr::NULL,
            counts: DevicePtr::of(&nearest.counts),
            distances: DevicePtr::of(&nearest.distances),
            truncated: DevicePtr::of(&nearest.truncated),
            k: nearest.index.shape()[1] as u32,
            report: report as u32,
        };
        self.launch(keep, order == Order::Index, MANY_WARPS)
    }

    pub(in crate::walk) fn lowest_on_gpu(
        &self,
        most: usize,
        limit: PairLimit,
    ) -> Result<(Tensor, Tensor)> {
        // Only what the cap keeps has to fit.
        let counting = Counting { limit: PairLimit::of_count(u64::MAX), by_query: true };
        let mut counted = self.count_on_gpu(counting, Some(most))?;
        let status = self.read_status(&counted)?;
        let (pairs, kept) = (status.pairs as usize, limit.check(status.kept)?);
        let splits = counted.capped_splits.take().expect("the count had a cap");
        let is_slow_to_keep = most > LONGEST_KEPT_ROW || self.tasks()?.are_split;
        if pairs > kept && !(is_slow_to_keep && pairs <= (4 * kept).max(1 << 24)) {
            drop(counted);
            let index = result(&[kept], Kind::Int, self.points().device)?;
            let keep = Keep {
                entries: DevicePtr::of(&index),
                row_splits: DevicePtr::of(&splits),
                counts: DevicePtr::NULL,
                distances: DevicePtr::NULL,
                truncated: DevicePtr::NULL,
                k: most as u32,
                report: Report::Measure as u32,
            };
            self.launch(keep, RAGGED_BY_INDEX, MANY_WARPS)?;
            return Ok((splits, index));
        }

        let listing = Listing { index_kind: Kind::Int, distances: None, order: Some(Order::Index) };
        let all = self.fill_on_gpu((&mut counted, Some(status)), pairs, listing)?.index;
        let Some(uncut) = counted.row_splits.filter(|_| pairs > kept) else {
            return Ok((splits, all));
        };
        let places = Tensor::f_arange(kept as i64, (Kind::Int64, all.place()))?;
        let index = Index::new("places", &places, pairs)?;
        let rows = row_of_each_pair(&index, &Rows::new(&index, Some(&splits))?)?;
        let places = uncut.f_sub(&splits)?.f_index_select(0, &rows)?.f_add(&places)?;
        Ok((splits, all.f_index_select(0, &places)?))
    }
}
