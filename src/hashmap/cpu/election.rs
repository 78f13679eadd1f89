//! Finding the first occurrence of each key, and its rank among the first occurrences.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;

use super::bytes;
use super::slots::Outcome;
use crate::hashmap::scratch::{HOLDER, NO_SLOT, REPEAT, Scratch};
use crate::torch::TensorExt;

/// A key that takes the lead toggles its bit, and whoever displaces it toggles that bit again.
/// Toggles commute, so the bits left are the winners', and no slot is read a second time.
pub struct Election<'a> {
    /// For every 32 keys: their bits, and the number of winners before them.
    ranks: &'a [[AtomicU32; 2]],
    links: &'a [AtomicU32],
}

/// The bids of consecutive keys. Their own toggles reach the election a word at a time.
pub struct Bids<'a> {
    election: &'a Election<'a>,
    word: usize,
    leads: u32,
}

impl<'a> Election<'a> {
    pub fn new(scratch: &'a Scratch) -> Result<Self> {
        // SAFETY: this section of the scratch is viewed only as atomics.
        let ranks: &[AtomicU32] = unsafe { scratch.tensor.atomics(bytes(&scratch.ranks)) }?;
        ranks.iter().for_each(|word| word.store(0, Relaxed));
        Ok(Self {
            ranks: ranks.as_chunks().0,
            // SAFETY: as above.
            links: unsafe { scratch.tensor.atomics(bytes(&scratch.links)) }?,
        })
    }

    pub fn bids(&self) -> Bids<'_> {
        Bids { election: self, word: 0, leads: 0 }
    }

    /// The second pass. Returns the number of winners.
    pub fn rank(&self) -> u32 {
        self.ranks.iter().fold(0, |total, [bits, before]| {
            before.store(total, Relaxed);
            total + bits.load(Relaxed).count_ones()
        })
    }

    /// Ends the election: the winners' positions, in the memory of the links.
    pub fn into_winners(self) -> &'a [AtomicU32] {
        let mut count = 0;
        for (start, [bits, _]) in (0..).step_by(32).zip(self.ranks) {
            let mut bits = bits.load(Relaxed);
            while bits != 0 {
                self.links[count].store(start + bits.trailing_zeros(), Relaxed);
                (count, bits) = (count + 1, bits & (bits - 1));
            }
        }
        &self.links[..count]
    }

    #[inline]
    pub fn won(&self, position: u32) -> bool {
        self.ranks[position as usize / 32][0].load(Relaxed) >> (position % 32) & 1 == 1
    }

    /// The position and rank of the first occurrence of the key at `position`.
    #[inline]
    pub fn winner(&self, mut position: u32) -> Option<(u32, u32)> {
        loop {
            let [bits, before] = &self.ranks[position as usize / 32];
            let up_to_own = bits.load(Relaxed) << (31 - position % 32);
            if up_to_own >> 31 == 1 {
                return Some((position, before.load(Relaxed) + up_to_own.count_ones() - 1));
            }
            // Links lead to earlier positions, unless a damaged slot broke the chain.
            let earlier = self.links[position as usize].load(Relaxed);
            position = (earlier < position).then_some(earlier)?;
        }
    }
}

impl Bids<'_> {
    /// Enters an outcome, and returns its record for the last pass.
    #[inline]
    pub fn enter(&mut self, position: u32, outcome: &Outcome) -> u32 {
        let Election { ranks, links } = self.election;
        match *outcome {
            Outcome::Present { row } => row,
            Outcome::NoSlot => NO_SLOT,
            Outcome::Holder { slot, .. } => {
                self.lead(position);
                HOLDER + slot
            }
            Outcome::Displaced { later } => {
                self.lead(position);
                if let Some(link) = links.get(later as usize) {
                    link.store(position, Relaxed);
                    ranks[later as usize / 32][0].fetch_xor(1 << (later % 32), Relaxed);
                }
                REPEAT
            }
            Outcome::Lost { earlier } => {
                links[position as usize].store(earlier, Relaxed);
                REPEAT
            }
        }
    }

    #[inline]
    fn lead(&mut self, position: u32) {
        if self.word != position as usize / 32 {
            self.flush();
            self.word = position as usize / 32;
        }
        self.leads |= 1 << (position % 32);
    }

    fn flush(&mut self) {
        if self.leads != 0 {
            self.election.ranks[self.word][0].fetch_xor(std::mem::take(&mut self.leads), Relaxed);
        }
    }
}

impl Drop for Bids<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}
