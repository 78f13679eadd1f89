//! Sorting the rows of a list.

use anyhow::Result;
use tch::Kind;

use super::driver::DeviceLists;
use super::{Sink, SpaceOnGpu, scan, sink};
use crate::bucket_sort::cuda::{Sort, SortKeys};
use crate::cuda::{DevicePtr, Grid, kernel_struct, shared_constants};
use crate::points::MAX_POINTS;
use crate::segments::DeviceRows;
use crate::torch::{TensorExt, empty};
use crate::walk::{Lists, Order, Source, Space, Walk};

/// A block takes as long over one pair of a long row as the device does over this many of a list.
const BLOCK_SLOWNESS: usize = 1024;

shared_constants! {
    const ROW_SORT_THREADS: u32 = 256;
    /// The words of a pair's key. Those before these are the axes of its view's shift.
    const INDEX_WORD: u32 = 3;
    const ROW_WORD: u32 = 4;
    const NO_MORE_WORDS: u32 = 5;
    const MEASURE_WORDS: u32 = 6;
}

kernel_struct! {
    pub struct SortRows: constants, scan::constants {
        pub lists: DeviceLists,
    }
}

sink!(SortRows, "sort_rows" in "walk/sort_rows.cu", splits: false);

kernel_struct! {
    pub struct SortList: constants {
        unsorted: DeviceLists,
        sorted: DeviceLists,
        rows: DeviceRows,
        sort: SortKeys,
        /// The pairs as the last sort got them, and what it made of them. Null before the first.
        order: DevicePtr<u32>,
        moves: DevicePtr<u32>,
        next_order: DevicePtr<u32>,
        word: u32,
    }
}

sink!(SortList, "next_list_keys" in "walk/sort_list.cu", splits: false);

/// A warp or a block sorts each row, unless the `longest` would then hold up the device.
pub fn sorts_row_by_row(longest: usize, pairs: usize) -> bool {
    longest * BLOCK_SLOWNESS < pairs || pairs > MAX_POINTS
}

impl<S: Source, P: Space> Walk<'_, S, P> {
    /// For a kernel that calls `sort_each_row` of `kernels/walk/sort_rows.cuh`. Its `option` is even.
    pub fn launch_on_rows(&self, sink: impl Sink, order: Order, option: u32) -> Result<()> {
        let grid = Grid::covering(32 * self.query_count(), ROW_SORT_THREADS);
        self.launch_in(sink, option | u32::from(order == Order::Index), grid)
    }

    pub(super) fn sort(
        &self,
        (lists, sorted): (&Lists, DeviceLists),
        rows: DeviceRows,
        longest: usize,
        order: Order,
    ) -> Result<()> {
        let (points, pairs, by_index) = (self.points(), lists.index.numel(), order == Order::Index);
        if sorts_row_by_row(longest, pairs) {
            return self.launch_on_rows(SortRows { lists: sorted }, order, 0);
        }

        // The bucket sort is stable, so it takes the least significant word first.
        let shifts = if P::OnGpu::HAS_VIEWS { 0..3 } else { 0..0 };
        let measures =
            MEASURE_WORDS..MEASURE_WORDS + if by_index { 0 } else { points.real_bits() / 32 };
        let words = (shifts.rev().map(|word| (word, 1 << 32)))
            .chain([(INDEX_WORD, points.count)])
            .chain(measures.map(|word| (word, 1 << 32)))
            .chain([(ROW_WORD, self.query_count()), (NO_MORE_WORDS, 1)]);
        let (copy, scratch) =
            (lists.index.packed_copy()?, empty(&[3, pairs], Kind::Int, points.device)?);
        let array = |number: usize| DevicePtr::<u32>::of(&scratch).offset(number * pairs);
        let mut unsorted = sorted;
        unsorted.index = DevicePtr::of(&copy);
        let (mut order, mut moves) = (DevicePtr::NULL, DevicePtr::NULL);
        for (step, (word, buckets)) in words.enumerate() {
            let (sort, next_order) = (Sort::new(points.device, pairs, buckets)?, array(step % 2));
            sort.clear()?;
            let keys = SortList {
                unsorted,
                sorted,
                rows,
                sort: sort.keys(),
                order,
                moves,
                next_order,
                word,
            };
            self.launch_in(keys, by_index, sort.keys_grid())?;
            (order, moves) = (next_order, array(2));
            if word != NO_MORE_WORDS {
                sort.run(moves)?;
            }
        }
        Ok(())
    }
}
