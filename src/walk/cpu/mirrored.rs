//! Counting the points' own neighbours with half the tests: a hit counts for both of its points.
//!
//! Each thread adds to counts of its own, by slot, so a group's hits are one vector addition.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{Coordinate, HostWalk};
use crate::cpu::{Scattered, vectorized};
use crate::points::is_finite;
use crate::torch::{TensorExt, empty};
use crate::walk::records::{GROUP, index_of, point_of};

/// For each mask of a group's hits, its bits.
static BITS: [[u32; GROUP as usize]; 1 << GROUP] = {
    let (mut all, mut entry) = ([[0; GROUP as usize]; 1 << GROUP], 0);
    while entry < all.len() * GROUP as usize {
        let (mask, bit) = (entry / GROUP as usize, entry % GROUP as usize);
        all[mask][bit] = (mask >> bit & 1) as u32;
        entry += 1;
    }
    all
};

impl<T: Coordinate> HostWalk<'_, T> {
    /// Whether a walk without mirrors has the masks and the memory for `count_both_ways`.
    pub(super) fn can_count_both_ways(&self) -> bool {
        self.notes_masks() && self.workers.count() * self.count <= self.spare_words
    }

    /// With `counts_itself`, a finite point is its own neighbour.
    pub(super) fn count_both_ways(&self, counts_itself: bool, lengths: &mut Tensor) -> Result<()> {
        let length = self.count + GROUP as usize;
        let mut all = empty(&[self.workers.count(), length], Kind::Int, Device::Cpu)?;
        let (all, tasks) = (all.as_mut_slice::<u32>()?, Mutex::new(self.tasks()));
        let next_task = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        self.workers.for_each(all.chunks_mut(length), |counts| {
            counts.fill(0);
            let mut finder = self.finder(&[]);
            for slot in std::iter::from_fn(next_task).flatten() {
                let found = finder.count(&self.query_at(slot), |_, [_, notes]| {
                    vectorized(
                        #[inline(always)]
                        || {
                            for &note in notes {
                                let group =
                                    &mut counts[(note >> GROUP) as usize..][..GROUP as usize];
                                group
                                    .iter_mut()
                                    .zip(BITS[note as u8 as usize])
                                    .for_each(|(it, bit)| *it += bit);
                            }
                        },
                    );
                    true
                });
                counts[slot] += found as u32;
            }
        });

        let (all, lengths) = (&*all, Scattered::<u32>::new(lengths)?);
        self.workers.for_each(self.tasks(), |slots| {
            for (slot, record) in slots.clone().zip(&self.records.records[slots]) {
                let own = u32::from(counts_itself && is_finite(point_of(record)));
                let (index, others) =
                    (index_of(record) as usize, all[slot..].iter().step_by(length));
                // SAFETY: each slot is visited once and has an index of its own.
                unsafe { lengths.row(index..index + 1)[0] = own + others.sum::<u32>() };
            }
        });
        Ok(())
    }
}
