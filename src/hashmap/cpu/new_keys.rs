//! The end of an insert: the new keys go to their rows of the key buffer.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;

use super::batch::LOOKAHEAD;
use super::heap::Heap;
use crate::cpu::{Workers, prefetch};
use crate::hashmap::map::{Keys, Map};
use crate::torch::TensorExt;

const TASK: usize = 4096;

/// `firsts` are the new keys' positions in the batch, ascending.
pub fn store_keys(
    map: &Map,
    keys: &Keys,
    heap: &Heap,
    firsts: &[AtomicU32],
    workers: &Workers,
) -> Result<()> {
    // SAFETY: the call holds the map's lock to write, and has finished comparing keys.
    let key_buffer = unsafe { map.key_buffer.in_place::<u8>(0..map.key_buffer.addresses().len()) }?;
    let keys = keys.tensor.as_slice::<u8>()?;
    let key_bytes = map.layout.format.bytes();
    let keys_from = |first: &AtomicU32, count: usize| {
        &keys[first.load(Relaxed) as usize * key_bytes..][..count * key_bytes]
    };

    let (reusing, others) = firsts.split_at(firsts.len().min(heap.free_count as usize));
    for (rank, first) in (0..).zip(reusing) {
        prefetch(key_buffer, heap.row_for(rank + LOOKAHEAD as u32) as usize * key_bytes);
        let row = heap.row_for(rank) as usize;
        key_buffer[row * key_bytes..][..key_bytes].copy_from_slice(keys_from(first, 1));
    }
    let unused = key_buffer[heap.high_water as usize * key_bytes..].chunks_mut(TASK * key_bytes);
    workers.for_each(others.chunks(TASK).zip(unused), |(firsts, rows)| {
        // These rows are consecutive, so one copy serves consecutive keys.
        firsts.chunk_by(|a, b| a.load(Relaxed) + 1 == b.load(Relaxed)).fold(0, |start, run| {
            let run = keys_from(&run[0], run.len());
            rows[start..][..run.len()].copy_from_slice(run);
            start + run.len()
        });
    });
    Ok(())
}
