//! Numbering voxels by first appearance on the CPU, in a table for one call.
//!
//! A map's table has room for every key of the batch. This one grows with the voxels, which are far
//! fewer than a scan's points, so it stays in the cache.

use anyhow::Result;
use tch::Tensor;

use crate::cpu::{filled, make_room, prefetch};
use crate::torch::TensorExt;

/// Three coordinates and a batch item. Parts that the input lacks are zero.
pub type Key = [i32; 4];

/// The most keys to give at once. Their slots are fetched together.
pub const BLOCK: usize = 256;
pub const NONE: u32 = u32::MAX;
/// At the least, so that most probes end at once.
const SLOTS_PER_KEY: usize = 4;
/// A table of this many stays in the second-level cache.
const CACHED_SLOTS: usize = 1 << 17;

#[inline(always)]
pub fn hash(key: &Key) -> u64 {
    let pair = |low: i32, high: i32| u64::from(low as u32) | u64::from(high as u32) << 32;
    let first = pair(key[0], key[1]).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let second = (first ^ first >> 32 ^ pair(key[2], key[3])).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (second ^ second >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[inline(always)]
fn after(slot: usize, slots: usize) -> usize {
    if slot + 1 < slots { slot + 1 } else { 0 }
}

/// `held` has room after its `known` keys. Returns their new number.
#[inline(always)]
fn enter_block(
    (slots, held, mut known): (&mut [u32], &mut [Key], usize),
    keys: &[Key],
    homes: &[u32],
    numbers: &mut [u32],
) -> usize {
    for ((key, &home), result) in keys.iter().zip(homes).zip(numbers) {
        // An empty slot leads to this copy. So no branch asks whether the key is new, which would
        // often be mispredicted.
        held[known] = *key;
        let mut slot = home as usize;
        let number = loop {
            let number = slots[slot].min(known as u32);
            if held[number as usize] == *key {
                break number;
            }
            slot = after(slot, slots.len());
        };
        (slots[slot], *result) = (number, number);
        known += usize::from(number as usize == known);
    }
    known
}

#[derive(Default)]
pub struct Numbering {
    /// By number.
    pub keys: Vec<Key>,
    /// Numbers, by linear probing.
    slots: Vec<u32>,
}

impl Numbering {
    /// The first slots of up to a `BLOCK` of keys, which are then on their way to the cache.
    #[inline(always)]
    fn homes(&self, keys: &[Key]) -> [u32; BLOCK] {
        let (mut homes, length) = ([0; BLOCK], u64::from(self.slots.len() as u32));
        for (home, key) in homes.iter_mut().zip(keys) {
            *home = (((hash(key) >> 32) * length) >> 32) as u32;
        }
        if self.slots.len() > CACHED_SLOTS {
            homes[..keys.len()].iter().for_each(|&home| prefetch(&self.slots, home as usize));
        }
        homes
    }

    #[inline(always)]
    fn prefetch_keys(&self, homes: &[u32]) {
        if self.keys.len() > CACHED_SLOTS / SLOTS_PER_KEY {
            for &home in homes {
                prefetch(&self.keys, (self.slots[home as usize] as usize).min(self.keys.len()));
            }
        }
    }

    fn has_room(&self, additional: usize) -> bool {
        SLOTS_PER_KEY * (self.keys.len() + additional) < self.slots.len()
    }

    pub fn reserve(&mut self, additional: usize) {
        make_room(&mut self.keys, additional);
        if self.has_room(additional) {
            return;
        }
        let needed = SLOTS_PER_KEY * (self.keys.len() + additional) + 1;
        let length = needed.max(2 * self.slots.len()).min(u32::MAX as usize);
        // The old ones go first, so that their memory serves again.
        self.slots = Vec::new();
        self.slots = filled(length, NONE);
        for (keys, first) in self.keys.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
            for (number, &home) in (first..).zip(&self.homes(keys)[..keys.len()]) {
                let mut slot = home as usize;
                while self.slots[slot] != NONE {
                    slot = after(slot, length);
                }
                self.slots[slot] = number;
            }
        }
    }

    /// Makes room for `next` more keys. If that means growing, it also does for the rest of a `total`,
    /// at the rate of new keys among the first `done`, but only so far, since that rate often falls.
    #[inline(always)]
    pub fn expect(&mut self, next: usize, (done, total): (usize, usize)) {
        if !self.has_room(next) {
            let rest = if done == 0 {
                total.min(16 * BLOCK)
            } else {
                self.keys.len() * (total - done).min(15 * done) / done
            };
            self.reserve(next + rest);
        }
    }

    /// Gives each key its number, and a new key the next.
    #[inline(always)]
    pub fn enter(&mut self, keys: &[Key], numbers: &mut [u32]) {
        for (keys, numbers) in keys.chunks(BLOCK).zip(numbers.chunks_mut(BLOCK)) {
            self.reserve(keys.len());
            let (homes, known) = (self.homes(keys), self.keys.len());
            self.prefetch_keys(&homes[..keys.len()]);
            self.keys.resize(known + keys.len(), Key::default());
            let known =
                enter_block((&mut self.slots, &mut self.keys, known), keys, &homes, numbers);
            self.keys.truncate(known);
        }
    }

    /// The numbers of up to a `BLOCK` of keys, or `NONE`. Some key must have been entered.
    pub fn find(&self, keys: &[Key]) -> impl Iterator<Item = u32> {
        let homes = self.homes(keys);
        self.prefetch_keys(&homes[..keys.len()]);
        keys.iter().zip(homes).map(|(key, home)| {
            let mut slot = home as usize;
            while self.keys.get(self.slots[slot] as usize).is_some_and(|held| held != key) {
                slot = after(slot, self.slots.len());
            }
            self.slots[slot]
        })
    }

    /// Fills `coords` and `batch` with the first keys, and any further rows with zeros.
    pub fn write_voxels(&self, [coords, batch]: &mut [Tensor; 2]) -> Result<()> {
        fn write<const DIMS: usize>(all: &mut [i32], keys: &[Key], first: usize) {
            let (rows, _) = all.as_chunks_mut::<DIMS>();
            let (used, unused) = rows.split_at_mut(keys.len().min(rows.len()));
            used.iter_mut()
                .zip(keys)
                .for_each(|(row, key)| row.copy_from_slice(&key[first..][..DIMS]));
            unused.fill([0; DIMS]);
        }
        write::<1>(batch.as_mut_slice()?, &self.keys, 3);
        let write = [write::<1>, write::<2>, write::<3>][coords.shape()[1] as usize - 1];
        write(coords.as_mut_slice()?, &self.keys, 0);
        Ok(())
    }
}
