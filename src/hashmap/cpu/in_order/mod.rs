//! Changing a flat table key by key, with one thread writing to it.
//!
//! The first occurrence then comes first, so there is no election and no atomic operation, and the
//! same rows take a fraction of the work.

mod insert;

use anyhow::Result;

use super::batch::{BLOCK, Batch, block_starts};
use super::heap::Heap;
use super::plain::with_plain;
use super::slots::Owner;
use crate::hashmap::layout::Backend;
use crate::hashmap::map::{Keys, Map};
use crate::torch::TensorExt;

pub use insert::insert;

/// An election takes about three times the work, and must wake threads while those of torch's last
/// operator may still be spinning. It is faster only from this many threads and keys on.
const ELECTION_THREADS: i32 = 6;
const ELECTION_KEYS: usize = 1 << 18;

pub fn suits(map: &Map, key_count: usize) -> bool {
    map.layout.backend == Backend::Flat
        && (key_count < ELECTION_KEYS || tch::get_num_threads() < ELECTION_THREADS)
}

pub fn erase(map: &Map, keys: &Keys, erased: &mut [u8]) -> Result<()> {
    let (heap, batch) = (Heap::new(map)?, Batch::new(map, keys.tensor.as_slice()?)?);
    let mut count = 0;
    // SAFETY: the call holds the map's lock to write, and this is its only view of the slots.
    let slots = unsafe { map.table.in_place(map.layout.slots.start..map.layout.length) }?;
    with_plain!(&mut *slots, &map.layout, 0, |mut plain| {
        for (mask, start) in erased.chunks_mut(BLOCK).zip(block_starts()) {
            batch.probe(
                &mut plain,
                start,
                mask.len(),
                #[inline(always)]
                |plain, offset, probe| {
                    let found = plain.search(probe.digest, |row| probe.is_key_of(Owner::Row(row)));
                    mask[offset] = u8::from(found.is_some());
                    if let Some(found) = found {
                        plain.remove(found, probe.digest);
                        heap.push(count, found.row);
                        count += 1;
                    }
                },
            );
        }
    });
    heap.give_back(count);
    Ok(())
}

/// Fills empty slots from the rows of the key buffer that are `live`.
pub fn rebuild(map: &Map, live: &[u8]) -> Result<()> {
    let batch = Batch::new(map, map.key_buffer.as_slice()?)?;
    // SAFETY: the call holds the map's lock to write, and this is its only view of the slots.
    let slots = unsafe { map.table.in_place(map.layout.slots.start..map.layout.length) }?;
    with_plain!(&mut *slots, &map.layout, 0, |mut plain| {
        for (live, start) in live.chunks(BLOCK).zip(block_starts()) {
            batch.probe(
                &mut plain,
                start,
                live.len(),
                #[inline(always)]
                |plain, offset, probe| {
                    // A damaged key buffer may repeat a key, whose copies would all crawl along one path.
                    let has_key = |row| probe.is_key_of(Owner::Row(row));
                    if live[offset] != 0 && plain.search(probe.digest, has_key).is_none() {
                        plain.add(probe.digest, (start + offset) as u32);
                    }
                },
            );
        }
    });
    Ok(())
}
