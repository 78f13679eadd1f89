//! The slabs that follow the heads, and their allocator: a bit for each. `kernels/hashmap/slab_pool.cuh`
//! keeps the same bits.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;

use crate::cpu::prefetch;
use crate::hashmap::layout::{Backend, SLAB_WORDS};
use crate::hashmap::map::Map;
use crate::torch::TensorExt;

/// All parts share it. A slab is in one chain, and so has one writer, unless the table is damaged.
#[derive(Clone, Copy, Default)]
pub struct Pool<'a> {
    slabs: &'a [[AtomicU32; SLAB_WORDS]],
    bitmaps: &'a [AtomicU32],
    /// The number of its first slab.
    first: usize,
}

impl<'a> Pool<'a> {
    /// That of a flat table is empty.
    pub fn new(map: &Map<'a>) -> Result<Self> {
        let layout = &map.layout;
        if layout.backend == Backend::Flat {
            return Ok(Self::default());
        }
        // SAFETY: a call that writes the pool and its bitmaps views them only as atomics.
        let words = unsafe { map.table.atomics(4 * layout.homes().end..4 * layout.extra.end) }?;
        let (slabs, bitmaps) = words.split_at(layout.pool_size * SLAB_WORDS);
        Ok(Self { slabs: slabs.as_chunks().0, bitmaps, first: layout.bucket_count })
    }

    #[inline(always)]
    pub fn size(&self) -> usize {
        self.slabs.len()
    }

    /// `None` for any other slab than the pool's.
    #[inline(always)]
    pub fn get(&self, slab: usize) -> Option<&'a [AtomicU32; SLAB_WORDS]> {
        self.slabs.get(slab.wrapping_sub(self.first))
    }

    /// Any number is harmless.
    #[inline(always)]
    pub fn prefetch(&self, slab: usize) {
        let start = slab.saturating_sub(self.first) * SLAB_WORDS;
        prefetch(self.slabs.as_flattened(), start);
        prefetch(self.slabs.as_flattened(), start + SLAB_WORDS / 2);
    }

    /// A slab of zeros to follow `last`, unless all are in chains.
    pub fn take(&self, last: usize) -> Option<usize> {
        // Each chain starts to look at its own place, where the bits are seldom all taken.
        let words = self.size().div_ceil(32);
        let start = last % words;
        (start..words).chain(0..start).find_map(|word| {
            let index = |bits: u32| 32 * word + bits.trailing_ones() as usize;
            let end = self.size().min(32 * word + 32);
            let take_lowest = |bits: u32| (index(bits) < end).then(|| bits | (bits + 1));
            let bits = self.bitmaps[word].fetch_update(Relaxed, Relaxed, take_lowest).ok()?;
            Some(self.first + index(bits))
        })
    }

    /// The slab must be all zeros.
    pub fn free(&self, slab: usize) {
        let index = slab - self.first;
        self.bitmaps[index / 32].fetch_and(!(1 << (index % 32)), Relaxed);
    }
}
