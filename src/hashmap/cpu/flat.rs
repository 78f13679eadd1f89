//! The flat backend: buckets of four slots, probed in order, with no tombstones.
//!
//! Each bucket counts the keys that passed it for a later one. Such a key also sets the flag of one
//! of its slots, and the flags clear when the count returns to zero. A search ends at the first
//! bucket where its flag is clear, so an erased slot is simply empty, as is one that keeps the mark
//! of an erase on CUDA. `kernels/hashmap/flat.cuh` is the same table.

use std::hint::select_unpredictable;
use std::ops::{Deref, DerefMut};

use super::bucket_scan::Compare;
use super::part::Part;
use super::slots::{Beyond, Claim, Found, NO_ROW, Probe, Slots, SlotsMut};
use crate::cpu::prefetch;
use crate::hashmap::key::{Digest, GROUP_BUCKETS, INLINE_WORDS};
use crate::hashmap::layout::{BUCKET_SLOTS, OVERFLOWED, TRUSTED_STEPS, VALUE_MASK};

/// A batch that cannot fit may fill a part before anyone knows, and must not then crawl through it.
const STEPS_IN_A_PART: usize = 16;

/// In so small a table, the few keys that go past home wait for less time than looking ahead takes.
const CACHED_BUCKETS: usize = 1 << 16;

/// A bucket has `WORDS`. Its index counts from the table's start.
pub struct Flat<Words, C, const WORDS: usize> {
    buckets: Words,
    passes: Words,
    compare: C,
    shape: Shape,
}

#[derive(Clone, Copy)]
struct Shape {
    first_bucket: usize,
    bucket_count: usize,
    is_whole: bool,
    capacity: u32,
    /// A slot with a higher value is empty: it holds an old mark.
    highest_value: u32,
    inline: bool,
}

/// The bits of the states of a bucket's slots, among those of all its words.
struct Scan {
    empty: u32,
    matching: u32,
}

impl<Words: Deref<Target = [u32]>, C: Compare, const WORDS: usize> Flat<Words, C, WORDS> {
    const SLOT_WORDS: usize = WORDS / BUCKET_SLOTS;
    const STATES: u32 = if WORDS == 16 { 0x1111 } else { 0x55 };

    #[inline(always)]
    pub fn new(part: Part<Words>, compare: C) -> Self {
        let shape = Shape {
            first_bucket: part.first_bucket,
            bucket_count: part.layout.bucket_count,
            is_whole: part.is_whole,
            capacity: part.layout.capacity as u32,
            highest_value: part.pending.end,
            inline: part.layout.format.words() <= INLINE_WORDS,
        };
        Self { buckets: part.homes, passes: part.passes, compare, shape }
    }

    #[inline(always)]
    fn bucket(&self, index: usize) -> &[u32; WORDS] {
        &self.buckets.as_chunks().0[index - self.shape.first_bucket]
    }

    /// The same seat in the next group, since a group's buckets fill together. Each lap moves on a seat.
    #[inline(always)]
    fn after(&self, index: usize) -> usize {
        let next = index + GROUP_BUCKETS;
        if next < self.shape.bucket_count { next } else { (next + 1) % GROUP_BUCKETS }
    }

    /// `after`, for a key that has taken `steps` already.
    #[inline(always)]
    fn advance(&self, index: usize, steps: usize) -> Result<usize, Beyond> {
        let next = self.after(index);
        let limit = if self.shape.is_whole { self.shape.bucket_count } else { STEPS_IN_A_PART };
        let is_inside = next.wrapping_sub(self.shape.first_bucket) < self.passes.len();
        if is_inside && steps < limit { Ok(next) } else { Err(Beyond) }
    }

    #[inline(always)]
    fn scan(&self, bucket: &[u32; WORDS], digest: &Digest) -> Scan {
        let words = self.compare.words(bucket, digest, self.shape.highest_value);
        let pairs = words & words >> 1;
        let whole = if WORDS == 16 { pairs & pairs >> 2 } else { pairs };
        Scan { empty: !words & Self::STATES, matching: whole & Self::STATES }
    }

    /// The number in the first matching slot, or `NO_ROW`, with no branch.
    #[inline(always)]
    fn first_match(bucket: &[u32; WORDS], scan: &Scan) -> u32 {
        let value = bucket[scan.matching.trailing_zeros() as usize % WORDS] & VALUE_MASK;
        select_unpredictable(scan.matching != 0, value, 0).wrapping_sub(1)
    }

    /// Whether a key like this one passed the bucket.
    #[inline(always)]
    fn is_flagged(bucket: &[u32; WORDS], digest: &Digest) -> bool {
        bucket[digest.flag_slot() * Self::SLOT_WORDS] & OVERFLOWED != 0
    }

    #[inline(always)]
    fn slot_at(index: usize, word: usize) -> u32 {
        (index * BUCKET_SLOTS + word / Self::SLOT_WORDS) as u32
    }

    /// Where a slot starts in `buckets`; past their end if another part has it.
    #[inline(always)]
    fn word_of(&self, slot: u32) -> usize {
        slot.wrapping_sub((self.shape.first_bucket * BUCKET_SLOTS) as u32) as usize
            * Self::SLOT_WORDS
    }
}

impl<Words: Deref<Target = [u32]>, C: Compare, const WORDS: usize> Slots for Flat<Words, C, WORDS> {
    #[inline(always)]
    fn holds_whole_keys(&self) -> bool {
        WORDS == 16 || self.shape.inline
    }

    #[inline(always)]
    fn prefetch_home(&self, digest: &Digest) {
        prefetch(&self.buckets, (digest.home() - self.shape.first_bucket) * WORDS);
    }

    #[inline(always)]
    fn look_ahead(&self, digest: &Digest, writes: bool, guess: &mut u32) {
        if self.holds_whole_keys() && self.shape.bucket_count <= CACHED_BUCKETS {
            return;
        }
        let (bucket, home) = (self.bucket(digest.home()), digest.home() - self.shape.first_bucket);
        // Slots fill in order, so a new key seldom goes on unless the last is taken.
        let goes_on = match writes {
            true => bucket[WORDS - Self::SLOT_WORDS] != 0,
            false => Self::is_flagged(bucket, digest),
        };
        prefetch(&self.buckets, select_unpredictable(goes_on, home + GROUP_BUCKETS, home) * WORDS);
        if writes {
            prefetch(&self.passes, select_unpredictable(goes_on, home, 0));
        }
        if !self.holds_whole_keys() {
            *guess = Self::first_match(bucket, &self.scan(bucket, digest));
        }
    }

    #[inline(always)]
    fn search(&self, probe: &Probe) -> Result<Option<Found>, Beyond> {
        let (mut index, mut steps) = (probe.digest.home(), 0);
        loop {
            let bucket = self.bucket(index);
            let mut matching = self.scan(bucket, probe.digest).matching;
            while matching != 0 {
                let word = matching.trailing_zeros() as usize % WORDS;
                let number = (bucket[word] & VALUE_MASK) - 1;
                if self.holds_whole_keys() || probe.is_key_of(number) {
                    return Ok(Some(Found { slot: Self::slot_at(index, word), number }));
                }
                matching &= matching - 1;
            }
            // Always true of a flagged bucket in a sound table. A damaged one may have every flag set.
            let is_counted = || {
                let passes = self.passes[index - self.shape.first_bucket];
                steps < self.shape.bucket_count && (1..=self.shape.capacity).contains(&passes)
            };
            if !Self::is_flagged(bucket, probe.digest) || steps >= TRUSTED_STEPS && !is_counted() {
                return Ok(None);
            }
            (index, steps) = (self.advance(index, steps)?, steps + 1);
        }
    }

    #[inline(always)]
    fn find(&self, probe: &Probe) -> u32 {
        // Hits and misses come mixed, so this branches only for the few keys that may go past home.
        let bucket = self.bucket(probe.digest.home());
        if self.holds_whole_keys() && !Self::is_flagged(bucket, probe.digest) {
            return Self::first_match(bucket, &self.scan(bucket, probe.digest));
        }
        self.search(probe).ok().flatten().map_or(NO_ROW, |found| found.number)
    }
}

impl<Words: DerefMut<Target = [u32]>, C: Compare, const WORDS: usize> Flat<Words, C, WORDS> {
    /// Fills the first of a bucket's `empty` slots.
    #[inline(always)]
    fn fill(&mut self, index: usize, empty: u32, digest: &Digest, number: u32) -> Claim {
        let word = empty.trailing_zeros() as usize % WORDS / Self::SLOT_WORDS * Self::SLOT_WORDS;
        let bucket = &mut self.buckets.as_chunks_mut::<WORDS>().0[index - self.shape.first_bucket];
        let state = bucket[word] & OVERFLOWED | (number + 1);
        let words = bytemuck::cast_ref::<_, [u32; 4]>(digest);
        bucket[word..][..Self::SLOT_WORDS].copy_from_slice(&words[..Self::SLOT_WORDS]);
        bucket[word] = state;
        Claim::Added { slot: Self::slot_at(index, word) }
    }

    #[inline(always)]
    fn reborrow(&mut self) -> Flat<&mut [u32], C, WORDS> {
        Flat {
            buckets: &mut self.buckets,
            passes: &mut self.passes,
            compare: self.compare,
            shape: self.shape,
        }
    }

    #[inline(always)]
    fn claim_anywhere(&mut self, probe: &Probe, number: u32) -> Result<Claim, Beyond> {
        if let Some(Found { number, .. }) = self.search(probe)? {
            return Ok(Claim::Present { number });
        }
        let (digest, mut index, mut steps) = (probe.digest, probe.digest.home(), 0);
        let empty = loop {
            match self.scan(self.bucket(index), digest).empty {
                0 => (index, steps) = (self.advance(index, steps)?, steps + 1),
                empty => break empty,
            }
        };
        self.for_passed(digest, index, |bucket, passes| {
            bucket[digest.flag_slot() * Self::SLOT_WORDS] |= OVERFLOWED;
            *passes = passes.wrapping_add(1);
        });
        Ok(self.fill(index, empty, digest, number))
    }

    /// Calls `change(bucket, passes)` for the buckets that a key passed on its way to `end`.
    #[inline(always)]
    fn for_passed(&mut self, digest: &Digest, end: usize, change: impl Fn(&mut [u32], &mut u32)) {
        let mut index = digest.home();
        while index != end {
            let own = index - self.shape.first_bucket;
            change(&mut self.buckets[own * WORDS..][..WORDS], &mut self.passes[own]);
            index = self.after(index);
        }
    }
}

impl<Words: DerefMut<Target = [u32]>, C: Compare, const WORDS: usize> SlotsMut
    for Flat<Words, C, WORDS>
{
    #[inline(always)]
    fn claim(&mut self, probe: &Probe, number: u32) -> Result<Claim, Beyond> {
        let (digest, bucket) = (probe.digest, self.bucket(probe.digest.home()));
        let scan = self.scan(bucket, digest);
        if scan.matching != 0 {
            let number = Self::first_match(bucket, &scan);
            if self.holds_whole_keys() || probe.is_key_of(number) {
                return Ok(Claim::Present { number });
            }
        } else if scan.empty != 0 && !Self::is_flagged(bucket, digest) {
            return Ok(self.fill(digest.home(), scan.empty, digest, number));
        }
        // Copies, so that the loop need not keep the originals in memory.
        let (mut table, probe) = (self.reborrow(), *probe);
        table.compare.apart(
            #[inline(always)]
            move || table.claim_anywhere(&probe, number),
        )
    }

    #[inline(always)]
    fn settle(&mut self, slot: u32, _: &Digest, row: u32) {
        let word = self.word_of(slot);
        if let Some(state) = self.buckets.get_mut(word) {
            *state = *state & OVERFLOWED | row.wrapping_add(1);
        }
    }

    #[inline(always)]
    fn remove(&mut self, probe: &Probe) -> Result<Option<u32>, Beyond> {
        let Some(Found { slot, number }) = self.search(probe)? else {
            return Ok(None);
        };
        let word = self.word_of(slot);
        self.buckets[word] &= OVERFLOWED;
        self.for_passed(probe.digest, slot as usize / BUCKET_SLOTS, |bucket, passes| {
            *passes = passes.wrapping_sub(1);
            if *passes == 0 {
                bucket.iter_mut().step_by(Self::SLOT_WORDS).for_each(|state| *state &= VALUE_MASK);
            }
        });
        Ok(Some(number))
    }
}
