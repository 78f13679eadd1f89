//! Numbering voxels by first appearance on CUDA: the map's election, in a table for one call.
//!
//! A slot is a voxel's first position, and perhaps its count. It holds no key, which that position
//! gives, and it never takes a row. Clearing and filling it takes half the time that a map's would.

use crate::cuda::{DevicePtr, Grid, kernel_struct, shared_constants};
use crate::ranking::Ranking;

shared_constants! {
    pub const THREADS: u32 = 256;
    const ROUNDS: u32 = 2;
}

kernel_struct! {
    /// `kernels/voxelize/election.cuh` holds it.
    pub struct Election: constants {
        pub firsts: Ranking,
        slots: DevicePtr<u32>,
        slot_count: u32,
        /// The positions.
        count: u32,
        /// The low bits of a bid that its position leaves to a fingerprint.
        print_bits: u32,
    }
}

impl Election {
    /// The words of memory that `count` positions take. It is even.
    pub fn length(count: usize, slot_words: usize) -> usize {
        Ranking::length(count) + 2 * count * slot_words
    }

    /// In zeroed memory that is aligned to 8 bytes.
    pub fn at(start: DevicePtr<u32>, count: usize) -> Self {
        Self {
            firsts: Ranking::at(start, count),
            slots: start.offset(Ranking::length(count)),
            slot_count: 2 * count as u32,
            count: count as u32,
            print_bits: (count as u32).leading_zeros(),
        }
    }

    /// The launch of a kernel that calls `elect`.
    pub fn grid(&self) -> Grid {
        Grid { blocks: self.count.div_ceil(ROUNDS * THREADS) as usize, threads: THREADS }
    }
}
