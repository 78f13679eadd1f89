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
/// The keys between a prefetch and its use.
const AHEAD: usize = 24;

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

/// Where up to a `BLOCK` of keys start to probe, and their tags.
struct Probes {
    homes: [u32; BLOCK],
    tags: [u32; BLOCK],
}

/// The slot that has a key or would take it, and the key's number or else `known`. `held` gives the key
/// of a number, and for `known` this key. So no branch asks whether the key is new, which would often be
/// mispredicted.
#[inline(always)]
fn probe<'a>(
    slots: &[u32],
    (key, home, tag): (&Key, u32, u32),
    known: u32,
    held: impl Fn(u32) -> &'a Key,
) -> (usize, u32) {
    let mut slot = home as usize;
    loop {
        let number = select_unpredictable(slots[slot] == NONE, known, slots[slot] ^ tag);
        if number <= known && held(number) == key {
            return (slot, number);
        }
        slot = after(slot, slots.len());
    }
}

/// `held` has room after its `known` keys. Returns their new number.
#[inline(always)]
fn enter_block<const PREFETCHES: bool>(
    (slots, held, mut known): (&mut [u32], &mut [Key], u32),
    keys: &[Key],
    Probes { homes, tags }: &Probes,
    numbers: &mut [u32],
) -> u32 {
    if PREFETCHES {
        homes[..2 * AHEAD].iter().for_each(|&home| prefetch(slots, home as usize));
    }
    for ((place, key), result) in (0..BLOCK).zip(keys).zip(numbers) {
        if PREFETCHES {
            let [near, far] = [AHEAD, 2 * AHEAD].map(|ahead| (place + ahead) % BLOCK);
            prefetch(slots, homes[far] as usize);
            prefetch(held, known.min(slots[homes[near] as usize] ^ tags[near]) as usize);
        }
        held[known as usize] = *key;
        let (slot, number) =
            probe(slots, (key, homes[place], tags[place]), known, |it| &held[it as usize]);
        (slots[slot], *result) = (tags[place] | number, number);
        known += u32::from(number == known);
    }
    known
}

#[derive(Default)]
pub struct Numbering {
    /// By number.
    pub keys: Vec<Key>,
    /// By linear probing. Each is `NONE`, or a number with a *tag* above it: the bits of the key's hash
    /// that there is room for, which spare most comparisons their fetch of a key.
    slots: Vec<u32>,
}

impl Numbering {
    #[inline(always)]
    fn probes(&self, keys: &[Key]) -> Probes {
        let (mut probes, length) =
            (Probes { homes: [0; BLOCK], tags: [0; BLOCK] }, self.slots.len() as u32);
        let tag_bits = u32::MAX << length.ilog2();
        for ((home, tag), key) in probes.homes.iter_mut().zip(&mut probes.tags).zip(keys) {
            let hash = hash(key);
            (*home, *tag) =
                ((((hash >> 32) * u64::from(length)) >> 32) as u32, hash as u32 & tag_bits);
        }
        probes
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
            let Probes { homes, tags } = self.probes(keys);
            for place in 0..keys.len() {
                prefetch(&self.slots, homes[(place + AHEAD) % BLOCK] as usize);
                let mut slot = homes[place] as usize;
                while self.slots[slot] != NONE {
                    slot = after(slot, length);
                }
                self.slots[slot] = tags[place] | (first + place as u32);
            }
        }
    }

    /// Makes room for `next` more keys. If that means growing, it also does for the rest of a `total`,
    /// at the rate of new keys among the first `done`, but only so far, since that rate often falls
    /// unless nearly all keys are new.
    #[inline(always)]
    pub fn expect(&mut self, next: usize, (done, total): (usize, usize)) {
        if !self.has_room(next) {
            let is_steady = 8 * self.keys.len() > 7 * done;
            let times = if is_steady || self.slots.len() < CACHED_SLOTS { 15 } else { 3 };
            let rest = (self.keys.len() * (total - done).min(times * done)).checked_div(done);
            self.reserve(next + rest.unwrap_or(total.min(8 * BLOCK)));
        }
    }

    /// Gives each key its number, and a new key the next.
    #[inline(always)]
    pub fn enter(&mut self, keys: &[Key], numbers: &mut [u32]) {
        for (keys, numbers) in keys.chunks(BLOCK).zip(numbers.chunks_mut(BLOCK)) {
            self.reserve(keys.len());
            let (probes, known) = (self.probes(keys), self.keys.len());
            self.keys.resize(known + keys.len(), Key::default());
            let table = (&mut self.slots[..], &mut self.keys[..], known as u32);
            let known = if table.0.len() > CACHED_SLOTS {
                enter_block::<true>(table, keys, &probes, numbers)
            } else {
                enter_block::<false>(table, keys, &probes, numbers)
            };
            self.keys.truncate(known as usize);
        }
    }

    /// Gives each of up to a `BLOCK` of keys its number, or `NONE`.
    pub fn find(&self, keys: &[Key], numbers: &mut [u32; BLOCK]) {
        let Some(last) = self.keys.len().checked_sub(1) else { return numbers.fill(NONE) };
        let (slots, held) = (&self.slots[..], &self.keys[..]);
        let Probes { homes, tags } = &with_vectors(
            #[inline(always)]
            |_| self.probes(keys),
        );
        homes[..keys.len()].iter().for_each(|&home| prefetch(slots, home as usize));
        let known = held.len() as u32;
        for ((place, key), result) in (0..BLOCK).zip(keys).zip(numbers) {
            let near = (place + AHEAD) % BLOCK;
            prefetch(held, last.min((slots[homes[near] as usize] ^ tags[near]) as usize));
            let held =
                |it: u32| select_unpredictable(it == known, key, &held[last.min(it as usize)]);
            let (_, number) = probe(slots, (key, homes[place], tags[place]), known, held);
            *result = select_unpredictable(number == known, NONE, number);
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
