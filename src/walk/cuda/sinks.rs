//! The sinks that order the queries, and that keep the first neighbours of each.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{MANY_WARPS, Sink, SpaceOnGpu, option_bits, sink};
use crate::bucket_sort::cuda::{Sort, SortKeys};
use crate::cuda::{DevicePtr, Gate, kernel_struct, shared_constants};
use crate::torch::empty;
use crate::walk::keeping::{self, OpenRows};
use crate::walk::{
    Cap, Counting, Keeping, Listing, Lowest, MAX_POINTS_PER_QUERY, Order, PairLimit, Source, Space,
    Walk, result,
};

/// Fewer queries than this would leave a GPU idle if each had only a lane.
const MIN_QUERIES_FOR_OWN_ROWS: usize = 1 << 14;
/// The bytes of measures that a lane has registers for.
const MAX_OWN_ROW_BYTES: usize = 256;

shared_constants! {
    /// The bits of `OPTION` in a sink that keeps. The lowest orders by index.
    const OPTION_RAGGED: u32 = 2;
    const OPTION_INT64: u32 = 4;
    /// The bits from here on are the sink's own.
    const OWN_OPTIONS: u32 = 8;
}

kernel_struct! {
    pub struct QueryKeys {
        sort: SortKeys,
        shift: u32,
    }
}

sink!(QueryKeys, "query_keys" in "walk/query_keys.cu", splits: false);

kernel_struct! {
    /// `kernels/walk/kept_row.cuh` reads it.
    pub struct KeptRows: constants, keeping::constants {
        entries: DevicePtr<u8>,
        /// Null unless the rows are ragged.
        row_splits: DevicePtr<u64>,
        counts: DevicePtr<u32>,
        distances: DevicePtr<u8>,
        truncated: DevicePtr<bool>,
        /// Unless it is always open, only the rows that are marked so are.
        gate: Gate,
        /// The gate of the next turn. Null in the last.
        is_any_open: DevicePtr<u32>,
        k: u32,
        most_counted: u32,
        report: u32,
    }
}

kernel_struct! {
    pub struct Keep {
        rows: KeptRows,
        budget: u32,
    }
}

sink!(Keep, "keep_nearest" in "walk/nearest.cu", splits: false);

kernel_struct! {
    pub struct KeepOwn {
        rows: KeptRows,
        budget: u32,
    }
}

sink!(KeepOwn, "keep_own_nearest" in "walk/own_nearest.cu", splits: false, samples: &[
    &[32, 2, 0, 0, 0, 8 * 32, 0],
    &[64, 1, 1, 2, 0, 8 * 8 + 3, 0],
]);

impl<S: Source, P: Space> Walk<'_, S, P> {
    /// The places of each row of `k`, if the lanes of a GPU should each keep one in registers.
    pub fn own_places(&self, k: usize) -> Option<u32> {
        let (points, places) = (self.points(), if k == 2 { 4 } else { k.next_power_of_two() });
        let enough = MIN_QUERIES_FOR_OWN_ROWS.max(points.count / MAX_POINTS_PER_QUERY);
        let fits = places * points.kind.elt_size_in_bytes() <= MAX_OWN_ROW_BYTES;
        let can = points.device != Device::Cpu && !P::OnGpu::HAS_VIEWS;
        (can && fits && self.query_count() >= enough).then_some(places as u32)
    }

    pub(in crate::walk) fn order_queries_on_gpu(
        &self,
        groups: usize,
        shift: u32,
        order: &Tensor,
    ) -> Result<()> {
        let sort =
            Sort::new(self.points().device, self.query_count(), groups)?.behind(self.source.gate());
        sort.clear()?;
        self.launch_in(QueryKeys { sort: sort.keys(), shift }, false, sort.keys_grid())?;
        sort.run(DevicePtr::of(order))
    }

    /// As `own_places`, for a walk of runs. There, longer rows would leave room for too few warps.
    pub fn own_places_in_runs(&self, k: usize) -> Option<u32> {
        let most = if self.points().is_double() { 8 } else { 32 };
        self.own_places(k).filter(|&places| places <= most)
    }

    /// With views, the index is int64 and has each view's number above it.
    pub(in crate::walk) fn keep_on_gpu(
        &self,
        keeping: &mut Keeping,
        budget: Option<usize>,
    ) -> Result<()> {
        let (is_last, budget) = (budget.is_none(), budget.unwrap_or(0) as u32);
        match self.own_places_in_runs(keeping.k) {
            Some(places) => {
                self.take_turn(keeping, is_last, |rows| KeepOwn { rows, budget }, (places, 1))
            }
            None => self.take_turn(keeping, is_last, |rows| Keep { rows, budget }, (0, MANY_WARPS)),
        }
    }

    /// Walks with a sink that fills the open rows, and in the last turn all of them.
    pub fn take_turn<K: Sink>(
        &self,
        keeping: &mut Keeping,
        is_last: bool,
        sink: impl FnOnce(KeptRows) -> K,
        (own_option, warps): (u32, usize),
    ) -> Result<()> {
        let word = (!is_last).then(|| empty(&[1], Kind::Int, self.points().device)).transpose()?;
        let is_any_open = DevicePtr::of_optional(word.as_ref());
        self.stream()?.zero(is_any_open, word.iter().len())?;
        let rows = KeptRows {
            entries: DevicePtr::of(&keeping.rows.index),
            row_splits: DevicePtr::of_optional(keeping.splits.as_ref()),
            counts: DevicePtr::of(&keeping.rows.counts),
            distances: DevicePtr::of(&keeping.rows.distances),
            truncated: DevicePtr::of(&keeping.rows.truncated),
            gate: keeping.gate(),
            is_any_open,
            k: keeping.k as u32,
            most_counted: keeping.most_counted as u32,
            report: keeping.report as u32,
        };
        let option = option_bits([
            (keeping.order == Order::Index, 1),
            (keeping.splits.is_some(), OPTION_RAGGED),
            (keeping.rows.index.kind() == Kind::Int64, OPTION_INT64),
        ]);
        self.launch(sink(rows), option + own_option * OWN_OPTIONS, warps)?;
        keeping.open = word.map_or(OpenRows::None, OpenRows::MarkedIf);
        Ok(())
    }

    pub(in crate::walk) fn lowest_on_gpu(&self, cap: Cap, limit: PairLimit) -> Result<Lowest> {
        // Only what the cap keeps has to fit.
        let counting = Counting { limit: PairLimit::of_count(u64::MAX), by_query: true };
        let mut counted = self.count_on_gpu(counting, Some(cap), true)?;
        let status = self.read_status(&mut counted)?;
        let (pairs, kept) = (status.pairs as usize, limit.check(status.kept)?);
        let splits = counted.capped_splits.take().expect("the count had a cap");
        if pairs > kept || status.was_crowded != 0 {
            drop(counted);
            let index = result(&[kept], Kind::Int, self.points().device)?;
            return Ok(Lowest { splits, index, is_filled: false });
        }
        let listing = Listing { index_kind: Kind::Int, distances: None, order: Some(Order::Index) };
        let index = self.fill_on_gpu((&mut counted, Some(status)), pairs, listing)?.index;
        Ok(Lowest { splits, index, is_filled: true })
    }
}
