//! Numbering the set bits of a bitmap on CUDA: how first occurrences get their ranks.
//! `kernels/ranking.cuh` has the kernels' side.

use crate::cuda::{DevicePtr, Grid, kernel_struct, shared_constants};

shared_constants! {
    /// The words of the bitmap that one block ranks.
    const RANK_BLOCK: usize = 1024;
}

kernel_struct! {
    pub struct Ranking: constants {
        /// For every 32 positions: their bits, and the number of bits set before them.
        words: DevicePtr<u32>,
        /// For each block, one more than its number of bits, or 0 until it has counted them.
        block_totals: DevicePtr<u32>,
        word_count: u32,
    }
}

impl Ranking {
    pub const NONE: Self =
        Self { words: DevicePtr::NULL, block_totals: DevicePtr::NULL, word_count: 0 };

    /// The 32-bit words of memory that `count` positions take. It is even.
    pub fn length(count: usize) -> usize {
        2 * (count.div_ceil(32) + count.div_ceil(64 * RANK_BLOCK))
    }

    /// In memory that is aligned to 8 bytes, and zeroed unless the kernel calls `clear_tile`.
    pub fn at(start: DevicePtr<u32>, count: usize) -> Self {
        let word_count = count.div_ceil(32);
        Self {
            words: start,
            block_totals: start.offset(2 * word_count),
            word_count: word_count as u32,
        }
    }

    /// The launch of a kernel that calls `rank_bits`.
    pub fn grid(&self) -> Grid {
        Grid::covering(self.word_count as usize, RANK_BLOCK as u32)
    }
}
