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

#[inline(always)]
pub fn hash(key: &Key) -> u64 {
    let pair = |low: i32, high: i32| u64::from(low as u32) | u64::from(high as u32) << 32;
    let first = pair(key[0], key[1]).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let second = (first ^ first >> 32 ^ pair(key[2], key[3])).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (second ^ second >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

#[derive(Default)]
pub struct Numbering {
    /// By number.
    pub keys: Vec<Key>,
    /// Numbers, by linear probing. At most a third are in use, so that most probes end at once.
    slots: Vec<u32>,
}

impl Numbering {
    #[inline(always)]
    fn home(&self, key: &Key) -> usize {
        (((hash(key) >> 32) * self.slots.len() as u64) >> 32) as usize
    }

    /// The slot that has a key, or else the empty one that it would take.
    #[inline(always)]
    fn probe(&self, key: &Key, mut slot: usize) -> usize {
        while self.keys.get(self.slots[slot] as usize).is_some_and(|held| held != key) {
            slot = if slot + 1 < self.slots.len() { slot + 1 } else { 0 };
        }
        slot
    }

    /// The homes of up to a `BLOCK` of keys, with what is there on its way to the cache.
    #[inline(always)]
    fn homes(&self, keys: &[Key]) -> [u32; BLOCK] {
        let mut homes = [0; BLOCK];
        for (home, key) in homes.iter_mut().zip(keys) {
            *home = self.home(key) as u32;
            prefetch(&self.slots, *home as usize);
        }
        if self.keys.len() > 1 << 15 {
            for &home in &homes[..keys.len()] {
                prefetch(
                    &self.keys,
                    self.slots[home as usize].wrapping_add(1).saturating_sub(1) as usize,
                );
            }
        }
        homes
    }

    pub fn reserve(&mut self, additional: usize) {
        make_room(&mut self.keys, additional);
        let needed = 3 * (self.keys.len() + additional) + 1;
        if needed <= self.slots.len() {
            return;
        }
        self.slots = filled(needed.max(3 * self.slots.len()).min(u32::MAX as usize), NONE);
        for number in 0..self.keys.len() {
            self.keys.get(number + 16).inspect(|ahead| prefetch(&self.slots, self.home(ahead)));
            let key = &self.keys[number];
            let slot = self.probe(key, self.home(key));
            self.slots[slot] = number as u32;
        }
    }

    /// Gives each key its number, and a new key the next.
    pub fn enter(&mut self, keys: &[Key], numbers: &mut [u32]) {
        for (keys, numbers) in keys.chunks(BLOCK).zip(numbers.chunks_mut(BLOCK)) {
            self.reserve(keys.len());
            for ((key, number), &home) in keys.iter().zip(numbers).zip(&self.homes(keys)) {
                let slot = self.probe(key, home as usize);
                if self.slots[slot] == NONE {
                    self.slots[slot] = self.keys.len() as u32;
                    self.keys.push(*key);
                }
                *number = self.slots[slot];
            }
        }
    }

    /// The numbers of up to a `BLOCK` of keys, or `NONE`. Some key must have been entered.
    pub fn find(&self, keys: &[Key]) -> impl Iterator<Item = u32> {
        keys.iter()
            .zip(self.homes(keys))
            .map(|(key, home)| self.slots[self.probe(key, home as usize)])
    }

    /// Fills `coords` and `batch` with the first keys, and any further rows with zeros.
    pub fn write_voxels(&self, [coords, batch]: &mut [Tensor; 2]) -> Result<()> {
        let (dims, keys) =
            (coords.shape()[1] as usize, self.keys.iter().chain(std::iter::repeat(&[0; 4])));
        batch.as_mut_slice()?.iter_mut().zip(keys.clone()).for_each(|(item, key)| *item = key[3]);
        for (coordinates, key) in coords.as_mut_slice::<i32>()?.chunks_exact_mut(dims).zip(keys) {
            coordinates.iter_mut().zip(key).for_each(|(to, &from)| *to = from);
        }
        Ok(())
    }
}
