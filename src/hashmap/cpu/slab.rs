//! The slab backend: each bucket is a chain of 128-byte slabs, filled from the front with no gaps.
//!
//! An entry is a flag, a fingerprint, and a row or an offset plus one; keys live only in the key
//! buffer. `kernels/hashmap/slab.cuh` is the same table.

use std::hint::select_unpredictable;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;

use super::bucket_scan::Compare;
use super::part::Part;
use super::slab_pool::Pool;
use super::slots::{Beyond, Claim, Found, NO_ROW, Probe, Slots, SlotsMut};
use crate::cpu::prefetch;
use crate::hashmap::key::Digest;
use crate::hashmap::layout::{MIX_FINGERPRINT, SETTLED, SLAB_ENTRIES, SLAB_WORDS, low_mask};

/// The bits of a slab's entries, among those of all its words.
const ENTRIES: u32 = u32::MAX >> 1;

/// A slab's index counts from the table's start.
pub struct Slab<'a, Words, C> {
    heads: Words,
    pool: Pool<'a>,
    compare: C,
    first_slab: usize,
    first_pending: u32,
    /// The bits of a settled entry that its row takes. The fingerprint has the others.
    row_mask: u32,
    /// The bits of the fingerprint that every entry has, settled or not.
    compared: u32,
}

#[inline(always)]
fn fingerprint(digest: &Digest) -> u32 {
    digest.tag.wrapping_mul(MIX_FINGERPRINT) & !SETTLED
}

impl<'a, Words: Deref<Target = [u32]>, C: Compare> Slab<'a, Words, C> {
    #[inline(always)]
    pub fn new(part: Part<'a, Words>, compare: C) -> Self {
        let row_mask = low_mask(part.layout.capacity);
        Self {
            heads: part.homes,
            pool: part.pool,
            compare,
            first_slab: part.first_bucket,
            first_pending: part.pending.start,
            row_mask,
            compared: !(SETTLED | row_mask | low_mask(part.pending.len())),
        }
    }

    #[inline(always)]
    fn head(&self, index: usize) -> &[u32; SLAB_WORDS] {
        &self.heads.as_chunks().0[index - self.first_slab]
    }

    #[inline(always)]
    fn read<T>(&self, index: usize, read: impl Fn(&[u32; SLAB_WORDS]) -> T) -> T {
        let copy;
        read(match self.pool.get(index) {
            None => self.head(index),
            Some(slab) => {
                copy = slab.each_ref().map(|word| word.load(Relaxed));
                &copy
            }
        })
    }

    #[inline(always)]
    fn word(&self, index: usize, word: usize) -> u32 {
        match self.pool.get(index) {
            None => self.head(index)[word],
            Some(slab) => slab[word].load(Relaxed),
        }
    }

    /// The slab after a chain's first `steps + 1`. In a damaged table, a chain may loop.
    #[inline(always)]
    fn next(&self, index: usize, steps: usize) -> Option<usize> {
        let next = self.word(index, SLAB_ENTRIES) as usize;
        (self.pool.get(next).is_some() && next != index && steps < self.pool.size()).then_some(next)
    }

    /// A bit for each entry that has the key's fingerprint. If that is 0, empty ones have it too.
    #[inline(always)]
    fn candidates(&self, slab: &[u32; SLAB_WORDS], digest: &Digest) -> u32 {
        self.compare.entries(slab, self.compared, fingerprint(digest) & self.compared) & ENTRIES
    }

    /// The entries in use.
    #[inline(always)]
    fn length_of(&self, slab: &[u32; SLAB_WORDS]) -> usize {
        (self.compare.entries(slab, !0, 0) | !ENTRIES).trailing_zeros() as usize
    }

    #[inline(always)]
    fn length(&self, index: usize) -> usize {
        self.read(
            index,
            #[inline(always)]
            |slab| self.length_of(slab),
        )
    }

    /// Of an empty entry, a number that no key has.
    #[inline(always)]
    fn number_in(&self, entry: u32) -> u32 {
        let row = (entry & self.row_mask).wrapping_sub(1);
        let offset = (entry & !self.compared).wrapping_sub(1);
        select_unpredictable(entry & SETTLED != 0, row, self.first_pending.saturating_add(offset))
    }

    #[inline(always)]
    fn entry_for(&self, digest: &Digest, number: u32) -> u32 {
        match number.checked_sub(self.first_pending) {
            Some(offset) => fingerprint(digest) & self.compared | (offset + 1),
            None => self.settled_entry(digest, number),
        }
    }

    #[inline(always)]
    fn settled_entry(&self, digest: &Digest, row: u32) -> u32 {
        SETTLED | fingerprint(digest) & !self.row_mask | row.wrapping_add(1)
    }

    /// The slab before the last of a chain, and the last.
    #[inline(always)]
    fn tail(&self, head: usize) -> (Option<usize>, usize) {
        let (mut before, mut last, mut steps) = (None, head, 0);
        while let Some(next) = self.next(last, steps) {
            (before, last, steps) = (Some(last), next, steps + 1);
        }
        (before, last)
    }
}

impl<Words: Deref<Target = [u32]>, C: Compare> Slots for Slab<'_, Words, C> {
    #[inline(always)]
    fn holds_whole_keys(&self) -> bool {
        false
    }

    #[inline(always)]
    fn prefetch_home(&self, digest: &Digest) {
        let start = (digest.home() - self.first_slab) * SLAB_WORDS;
        prefetch(&self.heads, start);
        prefetch(&self.heads, start + SLAB_WORDS / 2);
    }

    #[inline(always)]
    fn look_ahead(&self, digest: &Digest, _writes: bool, guess: &mut u32) {
        let slab = self.head(digest.home());
        if slab[SLAB_ENTRIES] != 0 {
            self.pool.prefetch(slab[SLAB_ENTRIES] as usize);
        }
        let candidates = self.candidates(slab, digest);
        let entry = slab[candidates.trailing_zeros() as usize % SLAB_WORDS];
        *guess = select_unpredictable(candidates != 0, self.number_in(entry), NO_ROW);
    }

    #[inline(always)]
    fn search(&self, probe: &Probe) -> Result<Option<Found>, Beyond> {
        let (mut index, mut steps) = (probe.digest.home(), 0);
        loop {
            let mut candidates = self.read(
                index,
                #[inline(always)]
                |slab| self.candidates(slab, probe.digest),
            );
            while candidates != 0 {
                let word = candidates.trailing_zeros() as usize % SLAB_WORDS;
                let number = self.number_in(self.word(index, word));
                if probe.is_key_of(number) {
                    return Ok(Some(Found { slot: (index * SLAB_WORDS + word) as u32, number }));
                }
                candidates &= candidates - 1;
            }
            let Some(next) = self.next(index, steps) else {
                return Ok(None);
            };
            (index, steps) = (next, steps + 1);
        }
    }

    #[inline(always)]
    fn find(&self, probe: &Probe) -> u32 {
        let is_guessed = match probe.guess {
            NO_ROW => self.head(probe.digest.home())[SLAB_ENTRIES] == 0,
            row => row < self.first_pending && probe.is_key_of(row),
        };
        if is_guessed {
            return probe.guess;
        }
        let found = self.search(probe).ok().flatten();
        found.map(|found| found.number).filter(|&row| row < self.first_pending).unwrap_or(NO_ROW)
    }
}

impl<Words: DerefMut<Target = [u32]>, C: Compare> Slab<'_, Words, C> {
    #[inline(always)]
    fn reborrow(&mut self) -> Slab<'_, &mut [u32], C> {
        let Self { pool, compare, first_slab, first_pending, row_mask, compared, .. } = *self;
        Slab {
            heads: &mut self.heads,
            pool,
            compare,
            first_slab,
            first_pending,
            row_mask,
            compared,
        }
    }

    #[inline(always)]
    fn head_mut(&mut self, index: usize) -> &mut [u32; SLAB_WORDS] {
        &mut self.heads.as_chunks_mut().0[index - self.first_slab]
    }

    #[inline(always)]
    fn claim_anywhere(&mut self, probe: &Probe, number: u32) -> Result<Claim, Beyond> {
        if let Some(Found { number, .. }) = self.search(probe)? {
            return Ok(Claim::Present { number });
        }
        let (_, mut last) = self.tail(probe.digest.home());
        let mut length = self.length(last);
        if length == SLAB_ENTRIES {
            if self.word(last, SLAB_ENTRIES) != 0 {
                return Err(Beyond);
            }
            let added = self.pool.take(last).ok_or(Beyond)?;
            self.write(last, SLAB_ENTRIES, added as u32);
            (last, length) = (added, 0);
        }
        self.write(last, length, self.entry_for(probe.digest, number));
        Ok(Claim::Added { slot: (last * SLAB_WORDS + length) as u32 })
    }

    /// The chain's last entry fills the gap.
    #[inline(always)]
    fn remove_anywhere(&mut self, probe: &Probe) -> Result<Option<u32>, Beyond> {
        let Some(Found { slot, number }) = self.search(probe)? else {
            return Ok(None);
        };
        let (before, last) = self.tail(probe.digest.home());
        let (slot, length) = (slot as usize, self.length(last).saturating_sub(1));
        self.write(slot / SLAB_WORDS, slot % SLAB_WORDS, self.word(last, length));
        self.write(last, length, 0);
        if let Some(before) = before.filter(|_| length == 0) {
            self.write(before, SLAB_ENTRIES, 0);
            self.pool.free(last);
        }
        Ok(Some(number))
    }

    #[inline(always)]
    fn write(&mut self, index: usize, word: usize, value: u32) {
        match self.pool.get(index) {
            None => self.head_mut(index)[word] = value,
            Some(slab) => slab[word].store(value, Relaxed),
        }
    }
}

impl<Words: DerefMut<Target = [u32]>, C: Compare> SlotsMut for Slab<'_, Words, C> {
    #[inline(always)]
    fn claim(&mut self, probe: &Probe, number: u32) -> Result<Claim, Beyond> {
        if probe.guess != NO_ROW && probe.is_key_of(probe.guess) {
            return Ok(Claim::Present { number: probe.guess });
        }
        let (home, head) = (probe.digest.home(), self.head(probe.digest.home()));
        let length = self.length_of(head);
        if length < SLAB_ENTRIES && self.candidates(head, probe.digest) == 0 {
            self.head_mut(home)[length] = self.entry_for(probe.digest, number);
            return Ok(Claim::Added { slot: (home * SLAB_WORDS + length) as u32 });
        }
        let (mut table, probe) = (self.reborrow(), *probe);
        table.compare.apart(
            #[inline(always)]
            move || table.claim_anywhere(&probe, number),
        )
    }

    #[inline(always)]
    fn settle(&mut self, slot: u32, digest: &Digest, row: u32) {
        let slot = slot as usize;
        self.write(slot / SLAB_WORDS, slot % SLAB_WORDS, self.settled_entry(digest, row));
    }

    #[inline(always)]
    fn remove(&mut self, probe: &Probe) -> Result<Option<u32>, Beyond> {
        let (home, head) = (probe.digest.home(), self.head(probe.digest.home()));
        let (candidates, length) = (self.candidates(head, probe.digest), self.length_of(head));
        if (1..SLAB_ENTRIES).contains(&length) {
            if candidates == 0 {
                return Ok(None);
            }
            let word = candidates.trailing_zeros() as usize % SLAB_WORDS;
            let number = self.number_in(head[word]);
            if probe.is_key_of(number) {
                let head = self.head_mut(home);
                head[word] = head[length - 1];
                head[length - 1] = 0;
                return Ok(Some(number));
            }
        }
        let (mut table, probe) = (self.reborrow(), *probe);
        table.compare.apart(
            #[inline(always)]
            move || table.remove_anywhere(&probe),
        )
    }
}
