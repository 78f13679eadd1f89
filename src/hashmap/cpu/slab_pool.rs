//! The slab allocator: a bit for each slab of the pool, in memory blocks of 1,024.
//! `kernels/hashmap/slab_pool.cuh` is the same allocator.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};

use crate::hashmap::layout::BLOCK_BITMAP_WORDS;

pub struct Pool<'a> {
    bitmaps: &'a [AtomicU32],
    /// The number of the pool's first slab, and how many it has.
    first: u32,
    size: u32,
    /// The memory block that last had room.
    resident: AtomicUsize,
    /// An attempt lasts from just before a bit is taken until its slab is linked or freed again.
    attempts_begun: AtomicU32,
    attempts_ended: AtomicU32,
    exhausted: AtomicBool,
}

impl<'a> Pool<'a> {
    pub fn new(bitmaps: &'a [AtomicU32], first: usize, size: usize) -> Self {
        Self {
            bitmaps: &bitmaps[..size.div_ceil(32)],
            first: first as u32,
            size: size as u32,
            resident: AtomicUsize::new(0),
            attempts_begun: AtomicU32::new(0),
            attempts_ended: AtomicU32::new(0),
            exhausted: AtomicBool::new(false),
        }
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn holds(&self, slab: u32) -> bool {
        slab.wrapping_sub(self.first) < self.size
    }

    /// Sees that `link`, a full slab's last word, is no longer 0, unless every slab is in a chain.
    ///
    /// A search that finds no free bit proves nothing while another thread holds a slab that it may
    /// yet free, so it is then repeated. Each repeat follows another thread's progress.
    pub fn extend(&self, link: &AtomicU32) {
        while link.load(SeqCst) == 0 && !self.exhausted.load(SeqCst) {
            let ended = self.attempts_ended.load(SeqCst);
            match self.find_free_bit() {
                Some((word, seen)) => self.attempt(link, word, seen),
                None if self.attempts_begun.load(SeqCst) == ended => {
                    self.exhausted.store(true, SeqCst)
                }
                None => std::thread::yield_now(),
            }
        }
    }

    /// The slab must be all zeros.
    pub fn free(&self, slab: u32) {
        let index = slab - self.first;
        self.bitmaps[index as usize / 32].fetch_and(!(1 << (index % 32)), SeqCst);
    }

    /// A bitmap word with a free slab, and its bits.
    fn find_free_bit(&self) -> Option<(usize, u32)> {
        let start = self.resident.load(SeqCst) * BLOCK_BITMAP_WORDS;
        (start..self.bitmaps.len()).chain(0..start).find_map(|word| {
            let seen = self.bitmaps[word].load(SeqCst);
            let bit = seen.trailing_ones();
            (bit < 32 && 32 * word as u32 + bit < self.size).then_some((word, seen))
        })
    }

    fn attempt(&self, link: &AtomicU32, word: usize, seen: u32) {
        let bit = seen.trailing_ones();
        self.attempts_begun.fetch_add(1, SeqCst);
        if self.bitmaps[word].compare_exchange(seen, seen | 1 << bit, SeqCst, SeqCst).is_ok() {
            self.resident.store(word / BLOCK_BITMAP_WORDS, SeqCst);
            let slab = self.first + 32 * word as u32 + bit;
            if link.compare_exchange(0, slab, SeqCst, SeqCst).is_err() {
                self.free(slab);
            }
        }
        self.attempts_ended.fetch_add(1, SeqCst);
    }
}
