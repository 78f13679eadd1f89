//! The passes over a map's rows.

use anyhow::Result;
use tch::Tensor;

use super::crew::Crew;
use super::heap::Heap;
use super::insert::Add;
use super::key_loops::key_loops;
use super::lookup::BLOCK;
use super::owners::Owners;
use super::part::PartMut;
use super::window::Windows;
use crate::hashmap::key::Digest;
use crate::hashmap::map::Map;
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
pub fn rebuild(map: &Map, live: &Tensor) -> Result<()> {
    let (layout, live) = (&map.layout, live.as_slice::<u8>()?);
    let (mut windows, workers) =
        Windows::new(layout, live.len().min(Heap::new(map)?.high_water as usize), 2)?;
    // SAFETY: the map is new, and this is the only view of its slots.
    let mut table = unsafe { PartMut::to_write(map) }?;
    Crew::gather(&workers, windows.division.count, |crew| {
        for rows in windows.ranges() {
            let keys = layout.format.slice(map.key_buffer.as_slice()?, &rows);
            let (owners, add) = (Owners::of_map(map, keys)?, Add { first: rows.start as u32 });
            windows.deal(crew, layout, keys, Some(&live[rows]))?.serve(
                &mut table,
                owners,
                add,
                u32::MAX,
            );
        }
        Ok(())
    })
}

pub fn count_by_home(map: &Map, live: &Tensor, sizes: &mut Tensor) -> Result<()> {
    let (format, digests) = (map.layout.format, &mut [Digest::default(); BLOCK]);
    let sizes: &mut [i64] = sizes.as_mut_slice()?;
    let keys = map.key_buffer.as_slice::<u8>()?.chunks(BLOCK * format.bytes());
    for (keys, live) in keys.zip(live.as_slice::<u8>()?.chunks(BLOCK)) {
        key_loops(format).digest(keys, map.layout.bucket_count, digests);
        for (digest, &live) in digests.iter().zip(live) {
            sizes[digest.home()] += i64::from(live);
        }
    }
    Ok(())
}
