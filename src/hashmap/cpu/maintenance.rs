//! The passes over a map's rows.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;
use tch::Tensor;

use super::batch::{BLOCK, Batch, block_starts, workers_for};
use super::bytes;
use super::heap::Heap;
use super::in_order;
use super::slots::{Outcome, Slots, with_slots};
use crate::hashmap::map::Map;
use crate::hashmap::scratch::{HOLDER, NO_SLOT, Scratch};
use crate::torch::TensorExt;

pub fn mark_live_rows(map: &Map, live: &mut Tensor) -> Result<()> {
    let heap = Heap::new(map)?;
    let (used, unused) = live.as_mut_slice::<u8>()?.split_at_mut(heap.high_water as usize);
    used.fill(1);
    unused.fill(0);
    for row in heap.free_rows() {
        if let Some(live) = used.get_mut(row as usize) {
            *live = 0;
        }
    }
    Ok(())
}

/// Fills empty slots from the key buffer, as a batch in which each position is its own row.
pub fn rebuild(map: &Map, live: &Tensor, scratch: &Scratch) -> Result<()> {
    let live: &[u8] = &live.as_slice()?[..live.numel().min(Heap::new(map)?.high_water as usize)];
    if in_order::suits(map, live.len()) {
        return in_order::rebuild(map, live);
    }
    let batch = Batch::new(map, map.key_buffer.as_slice()?)?;
    // SAFETY: this section of the scratch is viewed only as atomics.
    let records: &[AtomicU32] = unsafe { scratch.tensor.atomics(bytes(&scratch.links)) }?;
    let used = &records[..live.len()];
    let workers = workers_for(used.len())?;
    let blocks = || used.chunks(BLOCK).zip(block_starts());
    with_slots!(map, live.len(), 0, |slots| {
        workers.for_each(blocks(), |(records, start)| {
            batch.probe(slots, start, records.len(), |_, offset, probe| {
                let row = start + offset;
                let record = match (live[row] != 0).then(|| slots.claim(probe, row as u32, false)) {
                    Some(Outcome::Holder { slot, .. }) => HOLDER + slot,
                    _ => NO_SLOT,
                };
                records[offset].store(record, Relaxed);
            });
        });
        workers.for_each(blocks(), |(records, start)| {
            batch.with_digests(start, records.len(), |digests| {
                for ((row, record), digest) in (start as u32..).zip(records).zip(digests) {
                    if let Some(slot) = record.load(Relaxed).checked_sub(HOLDER) {
                        slots.settle(slot, Some(digest), row, row);
                    }
                }
            });
        });
    });
    Ok(())
}

pub fn count_by_home(map: &Map, live: &Tensor, sizes: &mut Tensor) -> Result<()> {
    let batch = Batch::new(map, map.key_buffer.as_slice()?)?;
    let sizes: &mut [i64] = sizes.as_mut_slice()?;
    for (live, start) in live.as_slice::<u8>()?.chunks(BLOCK).zip(block_starts()) {
        batch.with_digests(start, live.len(), |digests| {
            for (digest, &live) in digests.iter().zip(live) {
                sizes[digest.home()] += i64::from(live);
            }
        });
    }
    Ok(())
}
