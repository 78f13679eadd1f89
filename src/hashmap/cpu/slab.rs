//! The slab backend: each bucket is a chain of 128-byte slabs, filled from the front with no gaps.
//!
//! An entry is a flag, a fingerprint, and a row or a position plus one; keys live only in the key
//! buffer. `kernels/hashmap/slab.cuh` is the same table.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::Result;

use super::batch::{Batch, Probe};
use super::bytes;
use super::slab_pool::Pool;
use super::slots::{Find, NO_ROW, Outcome, Owner, Prefetch, Slots};
use crate::cpu::prefetch;
use crate::hashmap::key::Digest;
use crate::hashmap::layout::{
    CHAIN_LOCKED, MIX_FINGERPRINT, SETTLED, SLAB_ENTRIES, SLAB_WORDS, low_mask,
};
use crate::hashmap::map::Map;
use crate::torch::TensorExt;

pub struct Slab<'a> {
    slabs: &'a [[AtomicU32; SLAB_WORDS]],
    pool: Pool<'a>,
    /// The bits of an entry that its row or its position takes. The fingerprint has the others.
    row_mask: u32,
    position_mask: u32,
}

fn fingerprint(digest: &Digest) -> u32 {
    digest.tag.wrapping_mul(MIX_FINGERPRINT) & !SETTLED
}

impl<'a> Slab<'a> {
    pub fn new(map: &Map<'a>, batch_length: usize) -> Result<Self> {
        let layout = &map.layout;
        // SAFETY: while the table is shared by threads, it is viewed only as atomics.
        let bitmaps = unsafe { map.table.atomics(bytes(&layout.extra)) }?;
        Ok(Self {
            // SAFETY: as above.
            slabs: unsafe { map.table.atomics::<AtomicU32>(bytes(&layout.slots)) }?.as_chunks().0,
            pool: Pool::new(bitmaps, layout.bucket_count, layout.pool_size),
            row_mask: low_mask(layout.capacity),
            position_mask: low_mask(batch_length),
        })
    }

    fn entry(&self, slot: usize) -> &AtomicU32 {
        &self.slabs.as_flattened()[slot]
    }

    fn next(&self, slab: usize) -> Option<usize> {
        let next = self.slabs[slab][SLAB_ENTRIES].load(Relaxed) & !CHAIN_LOCKED;
        // In a table overwritten with one value, a slab would follow itself.
        (self.pool.holds(next) && next as usize != slab).then_some(next as usize)
    }

    /// A chain's slabs. The bound is for a damaged table, whose chains may loop.
    fn chain(&self, head: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(head), |&slab| self.next(slab))
            .take(self.pool.size() as usize + 1)
    }

    fn owner(&self, entry: u32) -> Owner {
        if entry & SETTLED != 0 {
            Owner::Row((entry & self.row_mask).wrapping_sub(1))
        } else {
            Owner::Position((entry & self.position_mask).wrapping_sub(1))
        }
    }

    #[inline(always)]
    fn has_fingerprint(&self, entry: u32, fingerprint: u32) -> bool {
        let low = if entry & SETTLED != 0 { self.row_mask } else { self.position_mask };
        (entry ^ fingerprint) & !SETTLED & !low == 0
    }

    fn bid_for(&self, probe: &Probe, position: u32) -> u32 {
        fingerprint(probe.digest) & !self.position_mask | (position + 1)
    }

    /// `Ok` with the key's slot and entry, or `Err` with the number of entries in the slab.
    #[inline(always)]
    fn scan(&self, slab: usize, probe: &Probe) -> Result<(usize, u32), usize> {
        let fingerprint = fingerprint(probe.digest);
        for (i, entry) in self.slabs[slab][..SLAB_ENTRIES].iter().enumerate() {
            let entry = entry.load(Relaxed);
            if entry == 0 {
                return Err(i);
            }
            if self.has_fingerprint(entry, fingerprint) && probe.is_key_of(self.owner(entry)) {
                return Ok((slab * SLAB_WORDS + i, entry));
            }
        }
        Err(SLAB_ENTRIES)
    }

    #[inline(always)]
    fn search(&self, probe: &Probe) -> Option<(usize, u32)> {
        self.chain(probe.digest.home()).find_map(|slab| self.scan(slab, probe).ok())
    }

    /// Leaves the lowest bid in a slot that holds the key. Any bid is below a settled entry.
    fn contend(&self, slot: usize, entry: u32, probe: &Probe, position: u32) -> Outcome {
        let bid = self.bid_for(probe, position);
        let rival = if entry <= bid { entry } else { self.entry(slot).fetch_min(bid, Relaxed) };
        match self.owner(rival) {
            Owner::Row(row) => Outcome::Holder { slot: slot as u32, row },
            Owner::Position(rival) => Outcome::against(position, rival),
        }
    }

    /// Closes the gaps that unsettled entries leave, and frees the slabs that this empties.
    fn compact(&self, head: usize) {
        let (mut last, mut filled) = (head, 0);
        for slab in self.chain(head) {
            for entry in &self.slabs[slab][..SLAB_ENTRIES] {
                let kept = entry.load(Relaxed);
                entry.store(0, Relaxed);
                if kept & SETTLED != 0 {
                    if filled == SLAB_ENTRIES {
                        (last, filled) = (self.next(last).unwrap_or(last), 0);
                    }
                    self.slabs[last][filled].store(kept, Relaxed);
                    filled += 1;
                }
            }
        }
        let mut slab = last;
        while let Some(next) = self.next(slab) {
            self.slabs[slab][SLAB_ENTRIES].fetch_and(CHAIN_LOCKED, Relaxed);
            self.pool.free(next as u32);
            slab = next;
        }
    }
}

impl Prefetch for Slab<'_> {
    #[inline(always)]
    fn prefetch_home(&self, digest: &Digest) {
        let start = digest.home() * SLAB_WORDS;
        prefetch(self.slabs.as_flattened(), start);
        prefetch(self.slabs.as_flattened(), start + SLAB_WORDS / 2);
    }

    #[inline(always)]
    fn prefetch_further(&self, digests: &[Digest], batch: &Batch) {
        for digest in digests {
            let fingerprint = fingerprint(digest);
            for entry in &self.slabs[digest.home()][..SLAB_ENTRIES] {
                let entry = entry.load(Relaxed);
                if self.has_fingerprint(entry, fingerprint) {
                    batch.prefetch_key(self.owner(entry));
                }
            }
        }
    }
}

impl Find for Slab<'_> {
    #[inline(always)]
    fn find(&self, probe: &Probe) -> u32 {
        match self.search(probe).map(|(_, entry)| self.owner(entry)) {
            Some(Owner::Row(row)) => row,
            _ => NO_ROW,
        }
    }
}

impl Slots for Slab<'_> {
    #[inline(always)]
    fn needs_digest(&self, outcome: &Outcome, _: &Digest) -> bool {
        matches!(outcome, Outcome::Holder { .. })
    }

    #[inline(always)]
    fn prefetch_slot(&self, slot: u32) {
        prefetch(self.slabs.as_flattened(), slot as usize);
    }

    /// The pool bounds what a refused batch can claim, so `refused` is not needed.
    fn claim(&self, probe: &Probe, position: u32, _refused: bool) -> Outcome {
        let (mut slab, mut slabs_left) = (probe.digest.home(), self.pool.size());
        loop {
            match self.scan(slab, probe) {
                Ok((slot, entry)) => {
                    return match self.owner(entry) {
                        Owner::Row(row) => Outcome::Present { row },
                        Owner::Position(_) => self.contend(slot, entry, probe, position),
                    };
                }
                Err(SLAB_ENTRIES) => {
                    self.pool.extend(&self.slabs[slab][SLAB_ENTRIES]);
                    match self.next(slab) {
                        Some(next) if slabs_left > 0 => (slab, slabs_left) = (next, slabs_left - 1),
                        _ => return Outcome::NoSlot,
                    }
                }
                // If another key takes this entry first, the next scan sees whether it is the same.
                Err(first_empty) => {
                    let (slot, bid) =
                        (slab * SLAB_WORDS + first_empty, self.bid_for(probe, position));
                    if self.entry(slot).compare_exchange(0, bid, Relaxed, Relaxed).is_ok() {
                        return Outcome::Holder { slot: slot as u32, row: 0 };
                    }
                }
            }
        }
    }

    #[inline(always)]
    fn settle(&self, slot: u32, digest: Option<&Digest>, _position: u32, row: u32) -> bool {
        let entry = SETTLED | digest.map_or(0, fingerprint) & !self.row_mask | (row + 1);
        self.entry(slot as usize).store(entry, Relaxed);
        true
    }

    fn release(&self, slot: u32, digest: Option<&Digest>) {
        digest.inspect(|digest| self.remove(slot, digest));
    }

    fn mark(&self, probe: &Probe, position: u32) -> Outcome {
        self.search(probe)
            .map_or(Outcome::NoSlot, |(slot, entry)| self.contend(slot, entry, probe, position))
    }

    /// One compaction drops all of a chain's bids, so a thread that finds its own gone, or the
    /// chain locked, has nothing to do.
    fn remove(&self, slot: u32, digest: &Digest) {
        let head = digest.home();
        let lock = &self.slabs[head][SLAB_ENTRIES];
        let is_bid = (1..SETTLED).contains(&self.entry(slot as usize).load(Relaxed));
        if is_bid && lock.fetch_or(CHAIN_LOCKED, Acquire) & CHAIN_LOCKED == 0 {
            self.compact(head);
            lock.fetch_and(!CHAIN_LOCKED, Release);
        }
    }
}
