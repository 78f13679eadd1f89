//! Writing an insert's new keys to their rows of the key buffer.

use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use tch::{Device, Kind, Tensor};

use super::heap::Heap;
use super::key_loops::key_loops;
use super::slots::BURST;
use super::window::{STRETCH, list_offsets};
use crate::cpu::prefetch;
use crate::hashmap::key::KeyFormat;
use crate::hashmap::map::Map;
use crate::torch::{TensorExt, empty};

pub struct NewKeys<'a> {
    map: &'a Map<'a>,
    heap: &'a Heap<'a>,
    /// What the rows held, by rank, if the batch might be refused.
    overwritten: Option<Tensor>,
}

/// The rows for successive ranks.
pub struct Rows<'a> {
    format: KeyFormat,
    heap: &'a Heap<'a>,
    /// The ranks that take freed rows, and all rows below the high-water mark. They are atomics
    /// because a damaged heap may give one row to two threads.
    reusing: Range<u32>,
    used: &'a [AtomicU16],
    /// The rows of the other ranks.
    unused: &'a mut [u8],
    overwritten: Option<&'a mut [u8]>,
}

impl<'a> NewKeys<'a> {
    pub fn new(map: &'a Map, heap: &'a Heap, key_count: usize) -> Result<Self> {
        let (room, bytes) = (heap.room() as usize, map.layout.format.bytes());
        let overwritten =
            (key_count > room).then(|| empty(&[room * bytes], Kind::Uint8, Device::Cpu));
        Ok(Self { map, heap, overwritten: overwritten.transpose()? })
    }

    /// The rows for each of `counts` keys in turn, from `rank` on.
    pub fn rows(
        &mut self,
        mut rank: u32,
        counts: impl Iterator<Item = u32> + Send,
    ) -> Result<impl Iterator<Item = Rows<'_>> + Send> {
        let (key_buffer, heap, format) = (self.map.key_buffer, self.heap, self.map.layout.format);
        let bytes = move |rows: u32| rows as usize * format.bytes();
        let unused = bytes(heap.first_unused(rank));
        // SAFETY: the call holds the map's lock to write, and compares no key while these rows live.
        let used = unsafe { key_buffer.atomics(0..bytes(heap.high_water)) }?;
        // SAFETY: as above, and the two ranges are apart.
        let mut unused = unsafe { key_buffer.in_place(unused..key_buffer.addresses().len()) }?;
        let overwritten = self.overwritten.as_mut().map(Tensor::as_mut_slice::<u8>).transpose()?;
        let mut overwritten = overwritten.map(|all| &mut all[bytes(rank)..]);
        Ok(counts.map(move |count| {
            let reusing = rank..heap.free_count.clamp(rank, rank + count);
            rank += count;
            let unused_bytes = bytes(count - reusing.len() as u32);
            Rows {
                format,
                heap,
                reusing,
                used,
                unused: unused.split_off_mut(..unused_bytes).unwrap_or_default(),
                overwritten: overwritten.as_mut().and_then(|all| all.split_off_mut(..bytes(count))),
            }
        }))
    }

    /// Restores the rows of the first `count` ranks.
    pub fn take_back(mut self, count: u32) -> Result<()> {
        let Some(overwritten) = self.overwritten.take() else {
            return Ok(());
        };
        let keys = overwritten.as_slice::<u8>()?;
        for rows in self.rows(0, [count].into_iter())? {
            rows.reuse(|index| &keys[index * rows.format.bytes()..], &mut []);
            let start = rows.reusing.len() * rows.format.bytes();
            rows.unused.copy_from_slice(&keys[start..][..rows.unused.len()]);
        }
        Ok(())
    }
}

impl Rows<'_> {
    /// Stores those of a stretch's keys whose flags are set.
    pub fn store_flagged(self, keys: &[u8], flags: &[u8]) {
        if self.unused.len() == keys.len() || self.unused.is_empty() && self.reusing.is_empty() {
            return self.store(keys, &[]);
        }
        let offsets = &mut [0; STRETCH];
        let count = list_offsets(flags, offsets);
        self.store(keys, &offsets[..count]);
    }

    /// Stores those at rising `offsets`, which it does not read if all keys take unused rows.
    pub fn store(mut self, keys: &[u8], offsets: &[u16]) {
        let overwritten = self.overwritten.take().unwrap_or_default();
        if let Some(start) = overwritten.len().checked_sub(self.unused.len()) {
            overwritten[start..].copy_from_slice(self.unused);
        }
        if self.unused.len() == keys.len() {
            return self.unused.copy_from_slice(keys);
        }
        let (reusing, others) = offsets.split_at(self.reusing.len());
        let key_at = |index: usize| &keys[usize::from(reusing[index]) * self.format.bytes()..];
        self.reuse(key_at, overwritten);
        key_loops(self.format).gather(keys, others, self.unused);
    }

    /// Writes `key_at(0)` and so on to the freed rows. `overwritten` may be empty.
    fn reuse<'k>(&self, key_at: impl Fn(usize) -> &'k [u8], overwritten: &mut [u8]) {
        let halves = self.format.bytes() / 2;
        let mut overwritten = overwritten.chunks_exact_mut(2 * halves);
        for (index, rank) in self.reusing.clone().enumerate() {
            let ahead = self.heap.row_for((rank + BURST as u32).min(self.reusing.end - 1));
            prefetch(self.used, ahead as usize * halves);
            let row = &self.used[self.heap.row_for(rank) as usize * halves..][..halves];
            if let Some(old) = overwritten.next() {
                let old = cast_slice_mut::<u8, u16>(old);
                old.iter_mut().zip(row).for_each(|(old, half)| *old = half.load(Relaxed));
            }
            let key = cast_slice::<u8, u16>(&key_at(index)[..2 * halves]);
            row.iter().zip(key).for_each(|(half, &new)| half.store(new, Relaxed));
        }
    }
}
