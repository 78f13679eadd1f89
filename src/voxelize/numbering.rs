//! Numbering voxels by first appearance on the CPU, in a table for one call.
//!
//! A map's table has room for every key of the batch. This one grows with the voxels, which are far
//! fewer than a scan's points, so it stays in the cache.

use std::hint::select_unpredictable;

use anyhow::Result;
use tch::Tensor;

use crate::cpu::{filled, make_room, prefetch, with_vectors};
use crate::torch::TensorExt;

/// Three coordinates and a batch item. Parts that the input lacks are zero.
pub type Key = [i32; 4];

/// The most keys to give at once. Their slots are fetched together.
pub const BLOCK: usize = 512;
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
fn enter_block<const PREFETCHES: bool>(
    (slots, held, mut known): (&mut [u32], &mut [Key], usize),
    keys: &[Key],
    homes: &[u32; BLOCK],
    numbers: &mut [u32],
) -> usize {
    const AHEAD: usize = 16;
    if PREFETCHES {
        homes[..2 * AHEAD].iter().for_each(|&home| prefetch(slots, home as usize));
    }
    for (place, ((key, &home), result)) in keys.iter().zip(homes).zip(numbers).enumerate() {
        if PREFETCHES {
            prefetch(slots, homes[(place + 2 * AHEAD) % BLOCK] as usize);
            prefetch(held, known.min(slots[homes[(place + AHEAD) % BLOCK] as usize] as usize));
        }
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
    /// The first slots of up to a `BLOCK` of keys.
    #[inline(always)]
    fn homes(&self, keys: &[Key]) -> [u32; BLOCK] {
        let (mut homes, length) = ([0; BLOCK], u64::from(self.slots.len() as u32));
        for (home, key) in homes.iter_mut().zip(keys) {
            *home = (((hash(key) >> 32) * length) >> 32) as u32;
        }
        homes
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
            let times = if self.slots.len() < CACHED_SLOTS { 15 } else { 3 };
            let rest = (self.keys.len() * (total - done).min(times * done)).checked_div(done);
            self.reserve(next + rest.unwrap_or(total.min(8 * BLOCK)));
        }
    }

    /// Gives each key its number, and a new key the next.
    #[inline(always)]
    pub fn enter(&mut self, keys: &[Key], numbers: &mut [u32]) {
        for (keys, numbers) in keys.chunks(BLOCK).zip(numbers.chunks_mut(BLOCK)) {
            self.reserve(keys.len());
            let (homes, known) = (self.homes(keys), self.keys.len());
            self.keys.resize(known + keys.len(), Key::default());
            let table = (&mut self.slots[..], &mut self.keys[..], known);
            let known = if table.0.len() > CACHED_SLOTS {
                enter_block::<true>(table, keys, &homes, numbers)
            } else {
                enter_block::<false>(table, keys, &homes, numbers)
            };
            self.keys.truncate(known);
        }
    }

    /// Gives each of up to a `BLOCK` of keys its number, or `NONE`.
    pub fn find(&self, keys: &[Key], numbers: &mut [u32; BLOCK]) {
        let Some(last) = self.keys.len().checked_sub(1) else { return numbers.fill(NONE) };
        let (slots, held) = (&self.slots[..], &self.keys[..]);
        let homes = with_vectors(
            #[inline(always)]
            |_| self.homes(keys),
        );
        for (number, &home) in numbers.iter_mut().zip(&homes[..keys.len()]) {
            *number = slots[home as usize];
            prefetch(held, last.min(*number as usize));
        }
        for ((key, number), &home) in keys.iter().zip(numbers).zip(&homes) {
            let mut slot = home as usize;
            // An empty slot leads to the key itself, so that only a collision is a branch.
            while select_unpredictable(*number == NONE, key, &held[last.min(*number as usize)])
                != key
            {
                slot = after(slot, slots.len());
                *number = slots[slot];
            }
        }
    }
}

/// Unwritten rows of `coords` and `batch`, of which the second may have none.
pub struct VoxelRows<'a> {
    coords: &'a mut [i32],
    batch: &'a mut [i32],
    dims: usize,
}

impl<'a> VoxelRows<'a> {
    pub fn of([coords, batch]: &'a mut [Tensor; 2]) -> Result<Self> {
        let dims = coords.shape()[1] as usize;
        Ok(Self { coords: coords.as_mut_slice()?, batch: batch.as_mut_slice()?, dims })
    }

    /// Takes away the first rows.
    pub fn split_off(&mut self, count: usize) -> Self {
        let coords = self.coords.split_off_mut(..count * self.dims).unwrap_or_default();
        Self { coords, batch: self.batch.split_off_mut(..count).unwrap_or_default(), ..*self }
    }

    /// Fills them with the first keys, and any further rows with zeros.
    pub fn write(&mut self, keys: &[Key]) {
        fn write<const DIMS: usize>(all: &mut [i32], keys: &[Key], first: usize) {
            let (rows, _) = all.as_chunks_mut::<DIMS>();
            let (used, unused) = rows.split_at_mut(keys.len().min(rows.len()));
            used.iter_mut()
                .zip(keys)
                .for_each(|(row, key)| row.copy_from_slice(&key[first..][..DIMS]));
            unused.fill([0; DIMS]);
        }
        write::<1>(self.batch, keys, 3);
        [write::<1>, write::<2>, write::<3>][self.dims - 1](self.coords, keys, 0);
    }
}
