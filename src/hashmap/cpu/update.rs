//! Insert and erase: elect, rank, commit.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;

use super::batch::{Batch, LOOKAHEAD, blocks, workers_for};
use super::bytes;
use super::election::Election;
use super::heap::Heap;
use super::in_order;
use super::new_keys::store_keys;
use super::slots::{NO_ROW, Outcome, Slots, with_slots};
use crate::cpu::Workers;
use crate::hashmap::map::{Keys, Map};
use crate::hashmap::scratch::{HOLDER, NO_SLOT, Scratch};
use crate::torch::TensorExt;

/// What the passes of one call share.
struct Update<'a> {
    workers: Workers,
    batch: Batch<'a>,
    heap: Heap<'a>,
    election: Election<'a>,
}

pub fn insert(
    map: &Map,
    keys: &Keys,
    scratch: &Scratch,
    records: &mut [u32],
    mask: &mut [u8],
) -> Result<()> {
    if in_order::suits(map, keys.count) {
        return in_order::insert(map, keys, scratch, records, mask);
    }
    let update = Update::new(map, keys, scratch)?;
    let fits = with_slots!(map, keys.count, update.heap.high_water, |slots| {
        update.claim(slots, records, mask);
        let fits = update.heap.take(update.election.rank());
        update.settle(slots, fits, records, mask);
        fits
    });
    if !fits {
        return Ok(());
    }
    store_keys(map, keys, &update.heap, update.election.into_winners(), &update.workers)
}

pub fn erase(map: &Map, keys: &Keys, scratch: &Scratch, mask: &mut [u8]) -> Result<()> {
    if in_order::suits(map, keys.count) {
        return in_order::erase(map, keys, mask);
    }
    let update = Update::new(map, keys, scratch)?;
    // The two sections follow each other, and the CPU interleaves them.
    let sections = scratch.records.start..scratch.records.start + 2 * keys.count;
    // SAFETY: an erase has no other view of these sections.
    let records = unsafe { scratch.tensor.in_place::<u32>(sections) }?.as_chunks_mut().0;
    with_slots!(map, keys.count, update.heap.high_water, |slots| {
        update.mark(slots, records, mask);
        update.heap.give_back(update.election.rank());
        update.remove(slots, records, mask);
        if !update.heap.use_marks(keys.count as u32) {
            slots.wipe_marks();
        }
    });
    Ok(())
}

impl<'a> Update<'a> {
    fn new(map: &Map<'a>, keys: &'a Keys, scratch: &'a Scratch) -> Result<Self> {
        // SAFETY: this section of the scratch is viewed only as atomics.
        let progress = unsafe { scratch.tensor.atomics(bytes(&scratch.progress)) }?;
        Ok(Self {
            workers: workers_for(keys.count)?,
            batch: Batch::new(map, keys.tensor.as_slice()?)?.with_progress(progress),
            heap: Heap::new(map)?,
            election: Election::new(scratch)?,
        })
    }

    /// Leaves each key's record, and in `mask` whether the last pass needs that key's digest.
    fn claim(&self, slots: &impl Slots, records: &mut [u32], mask: &mut [u8]) {
        // Counted so that a batch which cannot fit stops claiming before it crowds the table.
        let claims = AtomicU32::new(0);
        self.workers.for_each(blocks(records, mask), |((records, mask), start)| {
            let refused = claims.load(Relaxed) > self.heap.room();
            let mut bids = self.election.bids();
            self.batch.probe(slots, start, records.len(), |_, offset, probe| {
                let position = (start + offset) as u32;
                let outcome = slots.claim(probe, position, refused);
                records[offset] = bids.enter(position, &outcome);
                mask[offset] = u8::from(slots.needs_digest(&outcome, probe.digest));
            });
            let claimed = records.iter().filter(|&&record| record >= HOLDER).count();
            claims.fetch_add(claimed as u32, Relaxed);
        });
    }

    /// Turns the records into rows, and the mask into `inserted`.
    fn settle(&self, slots: &impl Slots, fits: bool, records: &mut [u32], mask: &mut [u8]) {
        self.workers.for_each(blocks(records, mask), |((records, mask), start)| {
            // Where rows equal positions, as in a batch of distinct keys, few slots change.
            let mut slots_change = true;
            for (offset, mask) in mask.iter_mut().enumerate() {
                if let Some(&ahead) = records.get(offset + LOOKAHEAD) {
                    // With no branch on the record, which would often be mispredicted.
                    slots.prefetch_slot(ahead.saturating_sub(HOLDER) * u32::from(slots_change));
                }
                let (record, position) = (records[offset], (start + offset) as u32);
                if record < NO_SLOT {
                    continue;
                }
                let digest = (*mask != 0).then(|| self.batch.digest(start + offset));
                let slot = record.checked_sub(HOLDER);
                let winner = (fits && record != NO_SLOT).then(|| self.election.winner(position));
                let Some((winner, rank)) = winner.flatten() else {
                    slot.inspect(|&slot| slots.release(slot, digest.as_ref()));
                    (records[offset], *mask) = (NO_ROW, 0);
                    continue;
                };
                let row = self.heap.row_for(rank);
                if let Some(slot) = slot {
                    slots_change = slots.settle(slot, digest.as_ref(), winner, row);
                }
                (records[offset], *mask) = (row, u8::from(winner == position));
            }
        });
    }

    /// As `claim`. Beside each record is the row that a holder took from its slot.
    fn mark(&self, slots: &impl Slots, records: &mut [[u32; 2]], mask: &mut [u8]) {
        self.workers.for_each(blocks(records, mask), |((records, mask), start)| {
            let mut bids = self.election.bids();
            self.batch.probe(slots, start, records.len(), |_, offset, probe| {
                let position = (start + offset) as u32;
                let outcome = slots.mark(probe, position);
                let row = if let Outcome::Holder { row, .. } = outcome { row } else { NO_ROW };
                records[offset] = [bids.enter(position, &outcome), row];
                mask[offset] = u8::from(slots.needs_digest(&outcome, probe.digest));
            });
        });
    }

    /// Frees the rows, and turns the mask into `erased`.
    fn remove(&self, slots: &impl Slots, records: &mut [[u32; 2]], mask: &mut [u8]) {
        self.workers.for_each(blocks(records, mask), |((records, mask), start)| {
            for (offset, &[record, row]) in records.iter().enumerate() {
                if mask.get(offset + LOOKAHEAD) == Some(&1) {
                    slots.prefetch_slot(records[offset + LOOKAHEAD][0] - HOLDER);
                }
                let position = (start + offset) as u32;
                if mask[offset] != 0 {
                    slots.remove(record - HOLDER, &self.batch.digest(start + offset));
                }
                mask[offset] = u8::from(self.election.won(position));
                if record >= HOLDER
                    && let Some((_, rank)) = self.election.winner(position)
                {
                    self.heap.push(rank, row);
                }
            }
        });
    }
}
