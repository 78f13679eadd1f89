//! Finding keys, and the neighbours of keys.

use anyhow::Result;
use bytemuck::Pod;
use tch::{Kind, Tensor};

use super::key_loops::{KeyLoops, key_loops};
use super::owners::Owners;
use super::part::Part;
use super::slots::{NO_ROW, ReadAhead, Slots, with_slots};
use crate::cpu::Workers;
use crate::hashmap::key::{Digest, MAX_KEY_DIM};
use crate::hashmap::map::{Keys, Map};
use crate::torch::TensorExt;

/// The keys whose digests stay in the L1 cache together.
pub const BLOCK: usize = 512;
const TASK: usize = 4 * BLOCK;
static IN_ORDER: [u16; BLOCK] = {
    let (mut offsets, mut i) = ([0; BLOCK], 0);
    while i < BLOCK {
        offsets[i] = i as u16;
        i += 1;
    }
    offsets
};

struct Finder<'a> {
    table: Part<'a, &'a [u32]>,
    key_buffer: &'a [u8],
    loops: &'static dyn KeyLoops,
}

impl<'a> Finder<'a> {
    fn new(map: &'a Map) -> Result<Self> {
        let (table, key_buffer) = (Part::to_read(map)?, map.key_buffer.as_slice()?);
        Ok(Self { table, key_buffer, loops: key_loops(map.layout.format) })
    }

    /// `digests` is room for as many as `rows`.
    fn find(&self, keys: &[u8], digests: &mut [Digest], rows: &mut [u32]) {
        let (layout, digests) = (self.table.layout, &mut digests[..rows.len()]);
        self.loops.digest(keys, layout.bucket_count, digests);
        with_slots!(&, self.table, |slots| {
            let owners = Owners::new(self.key_buffer, layout.format.bytes(), keys);
            let mut ahead = ReadAhead::new(digests, &IN_ORDER, false);
            while let Some(burst) = ahead.burst(&slots, owners) {
                for (index, row) in burst.clone().zip(&mut rows[burst]) {
                    *row = slots.find(&ahead.probe(index, &owners));
                }
            }
        });
    }
}

fn workers_for(key_count: usize) -> Workers {
    Workers::new(key_count >= 4 * TASK)
}

pub fn find(map: &Map, keys: &Keys, indices: &mut [u32], found: &mut [u8]) -> Result<()> {
    let (finder, key_bytes) = (Finder::new(map)?, map.layout.format.bytes());
    let tasks = keys.tensor.as_slice::<u8>()?.chunks(TASK * key_bytes);
    let tasks = tasks.zip(indices.chunks_mut(TASK).zip(found.chunks_mut(TASK)));
    workers_for(keys.count).for_each(tasks, |(keys, (rows, found))| {
        let digests = &mut [Digest::default(); BLOCK];
        for (keys, rows) in keys.chunks(BLOCK * key_bytes).zip(rows.chunks_mut(BLOCK)) {
            finder.find(keys, digests, rows);
        }
        found.iter_mut().zip(rows).for_each(|(found, row)| *found = u8::from(*row != NO_ROW));
    });
    Ok(())
}

pub fn find_neighbors(map: &Map, keys: &Keys, offsets: &Keys, rows: &mut Tensor) -> Result<()> {
    let format = map.layout.format;
    let sums = Sums { keys: keys.tensor.as_slice()?, offsets: offsets.tensor.as_slice()? };
    let write_sums = match format.kind {
        Kind::Int16 => Sums::writer::<i16>(format.dim),
        Kind::Int => Sums::writer::<i32>(format.dim),
        _ => Sums::writer::<i64>(format.dim),
    };
    let (finder, rows) = (Finder::new(map)?, rows.as_mut_slice::<u32>()?);
    workers_for(rows.len()).for_each(rows.chunks_mut(TASK).enumerate(), |(task, rows)| {
        let (storage, digests) =
            (&mut [0u64; BLOCK * MAX_KEY_DIM], &mut [Digest::default(); BLOCK]);
        let shifted = bytemuck::cast_slice_mut(storage);
        for (start, rows) in (task * TASK..).step_by(BLOCK).zip(rows.chunks_mut(BLOCK)) {
            let in_range = &mut [true; BLOCK][..rows.len()];
            write_sums(&sums, start, shifted, in_range);
            finder.find(shifted, digests, rows);
            for (row, &mut in_range) in rows.iter_mut().zip(in_range) {
                *row = if in_range { *row } else { NO_ROW };
            }
        }
    });
    Ok(())
}

/// Each key plus each offset, the offset varying fastest.
struct Sums<'a> {
    keys: &'a [u8],
    offsets: &'a [i64],
}

trait Element: Pod + Into<i64> + TryFrom<i64> {}
impl<T: Pod + Into<i64> + TryFrom<i64>> Element for T {}

impl Sums<'_> {
    fn writer<T: Element>(dim: usize) -> fn(&Self, usize, &mut [u8], &mut [bool]) {
        [
            Self::write::<T, 1>,
            Self::write::<T, 2>,
            Self::write::<T, 3>,
            Self::write::<T, 4>,
            Self::write::<T, 5>,
            Self::write::<T, 6>,
        ][dim - 1]
    }

    /// Writes the sums from `start` on, and clears the flags of those that leave the dtype.
    fn write<T: Element, const DIM: usize>(
        &self,
        start: usize,
        sums: &mut [u8],
        in_range: &mut [bool],
    ) {
        let keys = bytemuck::cast_slice::<u8, T>(self.keys).as_chunks::<DIM>().0;
        let offsets = self.offsets.as_chunks::<DIM>().0;
        let sums = bytemuck::cast_slice_mut::<u8, T>(sums).as_chunks_mut::<DIM>().0;
        let (mut key, mut offset) = (start / offsets.len(), start % offsets.len());
        for (sum, in_range) in sums.iter_mut().zip(in_range) {
            for ((element, &base), &step) in sum.iter_mut().zip(&keys[key]).zip(&offsets[offset]) {
                match base.into().checked_add(step).and_then(|sum| T::try_from(sum).ok()) {
                    Some(value) => *element = value,
                    None => *in_range = false,
                }
            }
            (key, offset) =
                if offset + 1 == offsets.len() { (key + 1, 0) } else { (key, offset + 1) };
        }
    }
}
