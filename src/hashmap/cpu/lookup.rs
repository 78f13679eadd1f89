//! Finding keys, and the neighbours of keys.

use anyhow::Result;
use bytemuck::Pod;
use tch::{Kind, Tensor};

use super::batch::{BLOCK, Batch, KeyBlock, block_starts, blocks, workers_for};
use super::plain::with_plain;
use super::slab::Slab;
use super::slots::{Find, NO_ROW};
use crate::hashmap::layout::{Backend, Layout};
use crate::hashmap::map::{Keys, Map};
use crate::torch::TensorExt;

pub enum Finder<'a> {
    /// `slots` and `spare_rows` are as `Plain` takes them.
    Flat {
        slots: &'a [u32],
        layout: &'a Layout,
        spare_rows: u32,
    },
    Slab(Slab<'a>),
}

impl<'a> Finder<'a> {
    fn new(map: &'a Map) -> Result<Self> {
        let layout = &map.layout;
        Ok(match layout.backend {
            Backend::Flat => Self::Flat {
                slots: &map.table.as_slice()?[layout.slots.start..],
                layout,
                spare_rows: 0,
            },
            Backend::Slab => Self::Slab(Slab::new(map, 0)?),
        })
    }

    pub fn find_block(&self, batch: &Batch, start: usize, rows: &mut [u32]) {
        #[inline(always)]
        fn find_all(slots: &impl Find, batch: &Batch, start: usize, rows: &mut [u32]) {
            batch.probe(
                slots,
                start,
                rows.len(),
                #[inline(always)]
                |_, offset, probe| rows[offset] = slots.find(probe),
            );
        }
        match *self {
            Self::Flat { slots, layout, spare_rows } => {
                with_plain!(slots, layout, spare_rows, |plain| find_all(&plain, batch, start, rows))
            }
            Self::Slab(ref slab) => find_all(slab, batch, start, rows),
        }
    }
}

pub fn find(map: &Map, keys: &Keys, indices: &mut [u32], found: &mut [u8]) -> Result<()> {
    let batch = Batch::new(map, keys.tensor.as_slice()?)?;
    let blocks = blocks(indices, found);
    let finder = Finder::new(map)?;
    workers_for(keys.count)?.for_each(blocks, |((rows, found), start)| {
        finder.find_block(&batch, start, rows);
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
    let batch = Batch::new(map, &[])?;
    let rows = rows.as_mut_slice::<u32>()?;
    let finder = Finder::new(map)?;
    workers_for(rows.len())?.for_each(
        rows.chunks_mut(BLOCK).zip(block_starts()),
        |(rows, start)| {
            let mut storage: KeyBlock = [0; _];
            let shifted = bytemuck::cast_slice_mut(&mut storage);
            let in_range = &mut [true; BLOCK][..rows.len()];
            write_sums(&sums, start, shifted, in_range);
            finder.find_block(&batch.with_keys(shifted), 0, rows);
            for (row, &mut in_range) in rows.iter_mut().zip(in_range) {
                *row = if in_range { *row } else { NO_ROW };
            }
        },
    );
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
