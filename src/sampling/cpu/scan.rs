//! Measures every point against each sample: for small clouds, few samples and wide points.

use super::lanes::{BLOCK, Farthest, greatest, lesser};
use super::{Distances, Points};
use crate::cpu::make_room;
use crate::points::Real;

pub struct Scan<'a, T> {
    points: Points<'a, T>,
    members: &'a [u32],
    /// For each block of members, each column.
    columns: Vec<[T; BLOCK]>,
    /// Those of padding are 0.
    distances: Vec<T>,
    sample: Vec<T>,
}

impl<'a, T: Real> Scan<'a, T> {
    pub fn new(points: Points<'a, T>, members: &'a [u32]) -> Self {
        let (width, blocks) = (points.matrix.width, members.len().div_ceil(BLOCK));
        let (mut columns, mut distances, mut sample) = (Vec::new(), Vec::new(), Vec::new());
        make_room(&mut columns, blocks * width);
        make_room(&mut distances, blocks * BLOCK);
        make_room(&mut sample, width);
        for block in members.chunks(BLOCK) {
            columns.extend((0..width).map(|column| {
                std::array::from_fn(|lane| points.at(block[lane.min(block.len() - 1)], column))
            }));
        }
        distances.resize(members.len(), T::infinity());
        distances.resize(blocks * BLOCK, T::zero());
        Self { points, members, columns, distances, sample }
    }
}

impl<T: Real> Distances<T> for Scan<'_, T> {
    #[inline(always)]
    fn lower(&mut self, sample: u32) -> Farthest<T> {
        let width = self.points.matrix.width;
        self.sample.clear();
        self.sample.extend((0..width).map(|column| self.points.at(sample, column)));
        let (mut distance, mut best) = (T::zero(), 0);
        let blocks =
            self.columns.chunks_exact(width).zip(self.distances.as_chunks_mut::<BLOCK>().0);
        for (block, (columns, distances)) in blocks.enumerate() {
            let mut sums = [T::zero(); BLOCK];
            for (column, &centre) in columns.iter().zip(&self.sample) {
                for lane in 0..BLOCK {
                    sums[lane] = sums[lane] + (column[lane] - centre) * (column[lane] - centre);
                }
            }
            for lane in 0..BLOCK {
                sums[lane] = lesser(sums[lane], distances[lane]);
            }
            *distances = sums;
            let own = greatest(&sums);
            if own > distance {
                (distance, best) = (own, block * BLOCK);
            }
        }
        let lane = self.distances[best..].iter().position(|&each| each == distance);
        Farthest { distance, index: self.members[best + lane.unwrap_or(0)] }
    }
}
