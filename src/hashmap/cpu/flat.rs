//! The flat backend: buckets of four slots, probed in order, with no tombstones.
//!
//! Each bucket counts the keys that passed it for a later one. Such a key also sets the flag of one
//! of its slots, and the flags clear when the count returns to zero. A search ends at the first
//! bucket where its flag is clear, so an erased slot is simply empty: the mark that the erase bid
//! with stays there and means just that.
//!
//! Here threads share the table in an election. `plain.rs` and `kernels/hashmap/flat.cuh` have the
//! same table.

use std::hint::select_unpredictable;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use anyhow::Result;

use super::batch::{Batch, Probe};
use super::bytes;
use super::heap::Heap;
use super::slots::{Outcome, Owner, Prefetch, Slots};
use crate::cpu::prefetch;
use crate::hashmap::key::{Digest, GROUP_BUCKETS, INLINE_WORDS};
use crate::hashmap::layout::{BUCKET_SLOTS, MAX_MARKS, OVERFLOWED, TRUSTED_STEPS, VALUE_MASK};
use crate::hashmap::map::Map;
use crate::torch::TensorExt;

/// A slot's head is its state, then its tag. A second word, if any, is the rest of the key.
type Slot<const WORDS: usize> = [AtomicU64; WORDS];

const OVERFLOW_BIT: u64 = OVERFLOWED as u64;

fn value(head: u64) -> u32 {
    head as u32 & VALUE_MASK
}

/// `marks` is how many of the highest values are old marks.
fn is_empty(head: u64, marks: u32) -> bool {
    value(head).wrapping_sub(1) >= VALUE_MASK - marks
}

/// Whether a key like this one passed the bucket.
fn is_flagged<const WORDS: usize>(bucket: &[Slot<WORDS>; BUCKET_SLOTS], digest: &Digest) -> bool {
    bucket[digest.flag_slot()][0].load(Relaxed) & OVERFLOW_BIT != 0
}

/// The same seat in the next group, since a group's buckets fill together. Each lap moves on a seat.
#[inline(always)]
pub fn after(bucket: usize, bucket_count: usize) -> usize {
    let next = bucket + GROUP_BUCKETS;
    if next < bucket_count { next } else { (next + 1) % GROUP_BUCKETS }
}

/// Always true of a flagged bucket in a sound table. A damaged one may have every flag set.
#[inline(always)]
pub fn may_pass(step: usize, bucket_count: usize, capacity: u32, passes: impl Fn() -> u32) -> bool {
    step < TRUSTED_STEPS || step < bucket_count && (1..=capacity).contains(&passes())
}

/// The buckets that a key passed on its way to `bucket`.
#[inline(always)]
pub fn passed(
    digest: &Digest,
    bucket: usize,
    bucket_count: usize,
) -> impl Iterator<Item = usize> + use<> {
    std::iter::successors(Some(digest.home()), move |&index| Some(after(index, bucket_count)))
        .take_while(move |&index| index != bucket)
}

fn with_value(head: u64, value: u32) -> u64 {
    head & !u64::from(VALUE_MASK) | u64::from(value)
}

/// A bit for each slot of a bucket. A branch for each could not be predicted.
struct Scan {
    same_tag: u32,
    empty: u32,
}

impl Scan {
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn of(heads: [u64; BUCKET_SLOTS], tag: u32, marks: u32) -> Self {
        use std::arch::x86_64::*;

        #[target_feature(enable = "sse2")]
        #[inline]
        fn with_sse2(heads: [u64; BUCKET_SLOTS], tag: u32, marks: u32) -> Scan {
            let pair =
                |i: usize| _mm_castsi128_ps(_mm_set_epi64x(heads[i + 1] as i64, heads[i] as i64));
            let states = _mm_castps_si128(_mm_shuffle_ps::<0b10_00_10_00>(pair(0), pair(2)));
            let tags = _mm_castps_si128(_mm_shuffle_ps::<0b11_01_11_01>(pair(0), pair(2)));
            let all = |word: u32| _mm_set1_epi32(word as i32);
            let bits = |lanes| _mm_movemask_ps(_mm_castsi128_ps(lanes)) as u32;
            let rows = _mm_and_si128(_mm_sub_epi32(states, all(1)), all(VALUE_MASK));
            Scan {
                same_tag: bits(_mm_cmpeq_epi32(tags, all(tag))),
                empty: bits(_mm_cmpgt_epi32(rows, all(VALUE_MASK - marks - 1))),
            }
        }
        // SAFETY: every x86-64 has SSE2.
        unsafe { with_sse2(heads, tag, marks) }
    }

    #[cfg(not(target_arch = "x86_64"))]
    #[inline(always)]
    fn of(heads: [u64; BUCKET_SLOTS], tag: u32, marks: u32) -> Self {
        let bits = |flags: [bool; BUCKET_SLOTS]| {
            flags.iter().rfold(0, |bits, &flag| 2 * bits + u32::from(flag))
        };
        Self {
            same_tag: bits(heads.map(|head| (head >> 32) as u32 == tag)),
            empty: bits(heads.map(|head| is_empty(head, marks))),
        }
    }
}

pub struct Flat<'a, const WORDS: usize> {
    buckets: &'a [[Slot<WORDS>; BUCKET_SLOTS]],
    passes: &'a [AtomicU32],
    capacity: u32,
    /// An insert's bid is the row `high_water + position`. If all keys are new, that is final.
    high_water: u32,
    /// The marks that earlier erases used.
    marks: u32,
    /// Whether a slot holds a whole key, and not just its fingerprint.
    inline: bool,
    /// Set once a key has found no empty slot anywhere, so that no other key looks.
    full: AtomicBool,
}

impl<'a, const WORDS: usize> Flat<'a, WORDS> {
    pub fn new(map: &Map<'a>, high_water: u32) -> Result<Self> {
        // SAFETY: while the table is shared by threads, it is viewed only as atomics.
        let words: &[AtomicU64] = unsafe { map.table.atomics(bytes(&map.layout.slots)) }?;
        Ok(Self {
            buckets: words.as_chunks::<WORDS>().0.as_chunks().0,
            // SAFETY: as above.
            passes: unsafe { map.table.atomics(bytes(&map.layout.extra)) }?,
            capacity: map.layout.capacity as u32,
            high_water,
            marks: Heap::new(map)?.marks,
            inline: map.layout.format.words() <= INLINE_WORDS,
            full: AtomicBool::new(false),
        })
    }

    fn slot(&self, slot: usize) -> &Slot<WORDS> {
        &self.buckets.as_flattened()[slot]
    }

    fn owner_in_insert(&self, head: u64) -> Owner {
        let row = value(head) - 1;
        row.checked_sub(self.high_water).map_or(Owner::Row(row), Owner::Position)
    }

    /// An erase bids with marks: values above any row, the highest for the first position.
    fn owner_in_erase(&self, head: u64) -> Owner {
        match value(head) {
            value if value > self.capacity => Owner::Position(VALUE_MASK - self.marks - value),
            value => Owner::Row(value - 1),
        }
    }

    /// Whether an occupied slot with the right tag holds the key.
    #[inline(always)]
    fn confirms(&self, slot: &Slot<WORDS>, probe: &Probe, owner: Owner) -> bool {
        let is_whole = match owner {
            _ if !self.inline => false,
            _ if WORDS == 1 => return true,
            Owner::Row(_) => true,
            // A bid writes the rest of its key apart from its head, so that may not be there yet.
            Owner::Position(position) => probe.follows(position),
        };
        if is_whole {
            slot[WORDS - 1].load(Relaxed) == probe.digest.rest
        } else {
            probe.is_key_of(owner)
        }
    }

    /// The key's slot and that slot's head.
    #[inline(always)]
    fn search(
        &self,
        probe: &Probe,
        marks: u32,
        owner: impl Fn(u64) -> Owner,
    ) -> Option<(usize, u64)> {
        let mut index = probe.digest.home();
        for step in 0.. {
            let bucket = &self.buckets[index];
            let heads = bucket.each_ref().map(|slot| slot[0].load(Relaxed));
            let scan = Scan::of(heads, probe.digest.tag, marks);
            let mut candidates = scan.same_tag & !scan.empty;
            while candidates != 0 {
                let i = candidates.trailing_zeros() as usize % BUCKET_SLOTS;
                if self.confirms(&bucket[i], probe, owner(heads[i])) {
                    return Some((index * BUCKET_SLOTS + i, heads[i]));
                }
                candidates &= candidates - 1;
            }
            let passes = || self.passes[index].load(Relaxed);
            if !is_flagged(bucket, probe.digest)
                || !may_pass(step, self.buckets.len(), self.capacity, passes)
            {
                break;
            }
            index = after(index, self.buckets.len());
        }
        None
    }

    /// An insert has found its key in `slot`.
    #[inline(always)]
    fn contend(&self, slot: usize, head: u64, probe: &Probe, position: u32) -> Outcome {
        match self.owner_in_insert(head) {
            Owner::Row(row) => Outcome::Present { row },
            Owner::Position(earlier) if earlier <= position => Outcome::Lost { earlier },
            Owner::Position(_) => {
                // Others will take this bid's word for the rest, which the holder may yet have to write.
                self.slot(slot).get(1).inspect(|rest| rest.store(probe.digest.rest, Relaxed));
                let bid = with_value(head, self.high_water + position + 1);
                let rival = self.slot(slot)[0].fetch_min(bid, Relaxed);
                Outcome::against(position, value(rival) - 1 - self.high_water)
            }
        }
    }

    fn passed(&self, slot: u32, digest: &Digest) -> impl Iterator<Item = usize> {
        passed(digest, slot as usize / BUCKET_SLOTS, self.buckets.len())
    }

    /// By xor, since other threads set the flag in the same word meanwhile.
    #[inline(always)]
    fn set_value(&self, slot: u32, new: u32) {
        let head = &self.slot(slot as usize)[0];
        head.fetch_xor(u64::from(value(head.load(Relaxed)) ^ new), Relaxed);
    }
}

impl<const WORDS: usize> Prefetch for Flat<'_, WORDS> {
    #[inline(always)]
    fn prefetch_home(&self, digest: &Digest) {
        prefetch(self.buckets, digest.home());
    }

    #[inline(always)]
    fn prefetch_further(&self, digests: &[Digest], batch: &Batch) {
        if self.inline {
            return;
        }
        for digest in digests {
            let heads = self.buckets[digest.home()].each_ref().map(|slot| slot[0].load(Relaxed));
            let first = Scan::of(heads, digest.tag, MAX_MARKS).same_tag.trailing_zeros() as usize;
            // With no branch: row 0 is prefetched for a miss, and for a slot whose value is 0.
            let head = select_unpredictable(first < BUCKET_SLOTS, heads[first % BUCKET_SLOTS], 0);
            batch.prefetch_key(self.owner_in_insert(u64::from(value(head).max(1))));
        }
    }
}

impl<const WORDS: usize> Slots for Flat<'_, WORDS> {
    /// Only a key that passed a bucket has counts to change.
    #[inline(always)]
    fn needs_digest(&self, outcome: &Outcome, digest: &Digest) -> bool {
        matches!(*outcome, Outcome::Holder { slot, .. } if slot as usize / BUCKET_SLOTS != digest.home())
    }

    #[inline(always)]
    fn prefetch_slot(&self, slot: u32) {
        prefetch(self.buckets.as_flattened(), slot as usize);
    }

    #[inline(always)]
    fn claim(&self, probe: &Probe, position: u32, refused: bool) -> Outcome {
        if let Some((slot, head)) = self.search(probe, MAX_MARKS, |head| self.owner_in_insert(head))
        {
            return self.contend(slot, head, probe, position);
        }
        if refused || self.full.load(Relaxed) {
            return Outcome::NoSlot;
        }
        // No slot empties during this pass, and all occurrences of a key try the same slots in the
        // same order, so they meet in one.
        let tag = probe.digest.tag;
        let bid = u64::from(tag) << 32 | u64::from(self.high_water + position + 1);
        let mut index = probe.digest.home();
        for _ in 0..self.buckets.len() {
            let bucket = &self.buckets[index];
            let scan =
                Scan::of(bucket.each_ref().map(|slot| slot[0].load(Relaxed)), tag, MAX_MARKS);
            let mut worth_a_try = scan.same_tag | scan.empty;
            while worth_a_try != 0 {
                let i = worth_a_try.trailing_zeros() as usize % BUCKET_SLOTS;
                let (slot, number) = (&bucket[i], index * BUCKET_SLOTS + i);
                let if_empty =
                    |head| is_empty(head, MAX_MARKS).then_some(bid | head & OVERFLOW_BIT);
                let Err(head) = slot[0].fetch_update(Relaxed, Relaxed, if_empty) else {
                    slot.get(1).inspect(|rest| rest.store(probe.digest.rest, Relaxed));
                    return Outcome::Holder { slot: number as u32, row: 0 };
                };
                if (head >> 32) as u32 == tag
                    && self.confirms(slot, probe, self.owner_in_insert(head))
                {
                    return self.contend(number, head, probe, position);
                }
                worth_a_try &= worth_a_try - 1;
            }
            index = after(index, self.buckets.len());
        }
        self.full.store(true, Relaxed);
        Outcome::NoSlot
    }

    #[inline(always)]
    fn settle(&self, slot: u32, digest: Option<&Digest>, position: u32, row: u32) -> bool {
        if let Some(digest) = digest {
            for index in self.passed(slot, digest) {
                self.passes[index].fetch_add(1, Relaxed);
                self.buckets[index][digest.flag_slot()][0].fetch_or(OVERFLOW_BIT, Relaxed);
            }
        }
        let moves = row != self.high_water + position;
        if moves {
            self.set_value(slot, row + 1);
        }
        moves
    }

    fn release(&self, slot: u32, _: Option<&Digest>) {
        self.set_value(slot, 0);
    }

    #[inline(always)]
    fn mark(&self, probe: &Probe, position: u32) -> Outcome {
        let Some((slot, head)) = self.search(probe, self.marks, |head| self.owner_in_erase(head))
        else {
            return Outcome::NoSlot;
        };
        if let Owner::Position(earlier) = self.owner_in_erase(head)
            && earlier <= position
        {
            return Outcome::Lost { earlier };
        }
        let mark = with_value(head, VALUE_MASK - self.marks - position);
        let rival = self.slot(slot)[0].fetch_max(mark, Relaxed);
        match self.owner_in_erase(rival) {
            Owner::Row(row) => Outcome::Holder { slot: slot as u32, row },
            Owner::Position(rival) => Outcome::against(position, rival),
        }
    }

    #[inline(always)]
    fn remove(&self, slot: u32, digest: &Digest) {
        for index in self.passed(slot, digest) {
            if self.passes[index].fetch_sub(1, Relaxed) == 1 {
                // No other thread writes to a bucket that no key passes any more.
                for head in self.buckets[index].iter().map(|slot| &slot[0]) {
                    head.store(head.load(Relaxed) & !OVERFLOW_BIT, Relaxed);
                }
            }
        }
    }

    fn wipe_marks(&self) {
        for slot in self.buckets.as_flattened() {
            let head = slot[0].load(Relaxed);
            if value(head) > self.capacity {
                slot[0].store(with_value(head, 0), Relaxed);
            }
        }
    }
}
