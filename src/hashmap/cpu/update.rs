//! Insert and erase: elect, rank, commit.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;
use tch::Tensor;

use super::batch::{BLOCK, Batch, LOOKAHEAD, block_starts, workers_for};
use super::bytes;
use super::election::Election;
use super::heap::Heap;
use super::slots::{Outcome, Slots, with_slots};
use crate::cpu::Workers;
use crate::hashmap::map::{Keys, Map};
use crate::hashmap::scratch::{HOLDER, NO_SLOT, Scratch};
use crate::hashmap::values::Store;
use crate::torch::TensorExt;

/// The index -1.
pub const NO_ROW: u32 = u32::MAX;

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
    indices: &mut Tensor,
    inserted: &mut Tensor,
) -> Result<()> {
    let new_keys = Store::new(map.key_buffer, Some(&keys.tensor), keys.count, &[])?;
    let update = Update::new(map, keys, scratch)?;
    with_slots!(map, keys.count, update.heap.high_water, |slots| {
        update.claim(slots, indices.as_mut_slice()?);
        let fits = update.heap.take(update.election.rank());
        update.settle(slots, fits, indices.as_mut_slice()?, inserted.as_mut_slice()?);
    });
    new_keys.run(indices, inserted)
}

pub fn erase(map: &Map, keys: &Keys, scratch: &Scratch, erased: &mut Tensor) -> Result<()> {
    let update = Update::new(map, keys, scratch)?;
    let records = scratch.tensor.atomics(bytes(&scratch.records))?;
    let rows = scratch.tensor.atomics(bytes(&scratch.rows))?;
    with_slots!(map, keys.count, update.heap.high_water, |slots| {
        update.mark(slots, records, rows);
        update.heap.give_back(update.election.rank());
        update.remove(slots, records, rows, erased.as_mut_slice()?);
    });
    Ok(())
}

impl<'a> Update<'a> {
    fn new(map: &Map<'a>, keys: &'a Keys, scratch: &'a Scratch) -> Result<Self> {
        Ok(Self {
            workers: workers_for(keys.count)?,
            batch: Batch::new(map, keys.tensor.as_slice()?)?,
            heap: Heap::new(map)?,
            election: Election::new(scratch)?,
        })
    }

    fn claim(&self, slots: &impl Slots, records: &mut [u32]) {
        // Counted so that a batch which cannot fit stops claiming before it crowds the table.
        let claims = AtomicU32::new(0);
        self.workers.for_each(records.chunks_mut(BLOCK).zip(block_starts()), |(records, start)| {
            let refused = claims.load(Relaxed) > self.heap.room();
            let (mut bids, mut claimed) = (self.election.bids(), 0);
            self.batch.probe(slots, start, records.len(), |offset, probe| {
                let position = (start + offset) as u32;
                records[offset] = bids.enter(position, &slots.claim(probe, position, refused));
                claimed += u32::from(records[offset] >= HOLDER);
            });
            claims.fetch_add(claimed, Relaxed);
        });
    }

    /// Turns the records into rows.
    fn settle(&self, slots: &impl Slots, fits: bool, records: &mut [u32], inserted: &mut [u8]) {
        let blocks = records.chunks_mut(BLOCK).zip(inserted.chunks_mut(BLOCK)).zip(block_starts());
        self.workers.for_each(blocks, |((records, inserted), start)| {
            inserted.fill(0);
            if records.iter().all(|&record| record < NO_SLOT) {
                return;
            }
            self.batch.with_digests(start, records.len(), |digests| {
                // Where rows equal positions, as in a batch of distinct keys, few slots change.
                let mut slots_change = true;
                for (offset, digest) in digests.iter().enumerate() {
                    if slots_change && let Some(&ahead @ HOLDER..) = records.get(offset + LOOKAHEAD)
                    {
                        slots.prefetch_slot(ahead - HOLDER);
                    }
                    let (record, position) = (records[offset], (start + offset) as u32);
                    if record < NO_SLOT {
                        continue;
                    }
                    let slot = record.checked_sub(HOLDER);
                    let winner = if fits && record != NO_SLOT {
                        self.election.winner(position)
                    } else {
                        None
                    };
                    let Some((winner, rank)) = winner else {
                        slot.inspect(|&slot| slots.release(slot, digest));
                        records[offset] = NO_ROW;
                        continue;
                    };
                    let row = self.heap.row_for(rank);
                    if let Some(slot) = slot {
                        slots_change = slots.settle(slot, digest, winner, row);
                    }
                    records[offset] = row;
                    inserted[offset] = u8::from(winner == position);
                }
            });
        });
    }

    fn mark(&self, slots: &impl Slots, records: &[AtomicU32], rows: &[AtomicU32]) {
        self.workers.for_each(records.chunks(BLOCK).zip(block_starts()), |(records, start)| {
            let mut bids = self.election.bids();
            self.batch.probe(slots, start, records.len(), |offset, probe| {
                let position = (start + offset) as u32;
                let outcome = slots.mark(probe, position);
                if let Outcome::Holder { row, .. } = outcome {
                    rows[start + offset].store(row, Relaxed);
                }
                records[offset].store(bids.enter(position, &outcome), Relaxed);
            });
        });
    }

    fn remove(
        &self,
        slots: &impl Slots,
        records: &[AtomicU32],
        rows: &[AtomicU32],
        erased: &mut [u8],
    ) {
        let slot_at = |position: usize| records.get(position)?.load(Relaxed).checked_sub(HOLDER);
        self.workers.for_each(erased.chunks_mut(BLOCK).zip(block_starts()), |(erased, start)| {
            self.batch.with_digests(start, erased.len(), |digests| {
                for ((position, digest), erased) in (start..).zip(digests).zip(erased) {
                    slot_at(position + LOOKAHEAD).inspect(|&slot| slots.prefetch_slot(slot));
                    *erased = u8::from(self.election.won(position as u32));
                    let Some(slot) = slot_at(position) else { continue };
                    slots.remove(slot, digest);
                    if let Some((_, rank)) = self.election.winner(position as u32) {
                        self.heap.push(rank, rows[position].load(Relaxed));
                    }
                }
            });
        });
    }
}
