//! Inserting key by key. A batch that turns out not to fit is taken back. Only a flag may stay,
//! in a bucket that live keys pass too, as after an erase.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::Result;

use crate::cpu::Workers;
use crate::hashmap::cpu::batch::{BLOCK, Batch, KeyBlock, block_starts, workers_for};
use crate::hashmap::cpu::bytes;
use crate::hashmap::cpu::heap::Heap;
use crate::hashmap::cpu::lookup::{self, Finder};
use crate::hashmap::cpu::new_keys::store_keys;
use crate::hashmap::cpu::plain::with_plain;
use crate::hashmap::cpu::slots::{NO_ROW, Owner};
use crate::hashmap::key::INLINE_WORDS;
use crate::hashmap::layout::Layout;
use crate::hashmap::map::{Keys, Map};
use crate::hashmap::scratch::Scratch;
use crate::torch::TensorExt;

/// The keys that all threads may look up before one adds those that are missing.
const STRETCH: usize = 64 * BLOCK;

struct Insert<'a> {
    layout: &'a Layout,
    slots: &'a mut [u32],
    heap: &'a Heap<'a>,
    batch: Batch<'a>,
    rows: &'a mut [u32],
    mask: &'a mut [u8],
    /// The positions of the new keys, by rank. The key buffer gets them only if all fit.
    firsts: &'a [AtomicU32],
    new_count: usize,
    /// Until then a wide key is compared through `firsts`, so its slot must name its rank, as the
    /// row `high_water + rank`. That is final unless there are freed rows to reuse.
    names_ranks: bool,
}

pub fn insert(
    map: &Map,
    keys: &Keys,
    scratch: &Scratch,
    indices: &mut [u32],
    inserted: &mut [u8],
) -> Result<()> {
    let (layout, heap) = (&map.layout, Heap::new(map)?);
    // SAFETY: this section of the scratch is viewed only as atomics.
    let links = unsafe { scratch.tensor.atomics(bytes(&scratch.links)) }?;
    let firsts = &links[..keys.count.min(heap.room() as usize)];
    let batch = Batch::new(map, keys.tensor.as_slice()?)?;
    let workers = workers_for(keys.count)?;
    let mut insert = Insert {
        layout,
        // SAFETY: the call holds the map's lock to write, and this is its only view of the slots.
        slots: unsafe { map.table.in_place(layout.slots.start..layout.length) }?,
        heap: &heap,
        batch: batch.with_unstored_rows(heap.high_water, firsts),
        rows: indices,
        mask: inserted,
        firsts,
        new_count: 0,
        names_ranks: layout.format.words() > INLINE_WORDS,
    };
    insert.mask.fill(0);
    if !(0..keys.count).step_by(STRETCH).all(|start| insert.add_stretch(start, &workers)) {
        insert.revisit(Revisit::Remove);
        heap.refuse();
        lookup::find(map, keys, indices, inserted)?;
        inserted.fill(0);
        return Ok(());
    }
    if insert.spare_rows() > 0 {
        insert.revisit(Revisit::GiveRow);
        for row in insert.rows.iter_mut() {
            *row = row.checked_sub(heap.high_water).map_or(*row, |rank| heap.row_for(rank));
        }
    }
    let new_count = insert.new_count;
    heap.take(new_count as u32);
    store_keys(map, keys, &heap, &firsts[..new_count], &workers)
}

/// What to do with the slot of each new key.
#[derive(Clone, Copy)]
enum Revisit {
    Remove,
    GiveRow,
}

fn row_in_slot(heap: &Heap, names_ranks: bool, rank: u32) -> u32 {
    if names_ranks { heap.high_water + rank } else { heap.row_for(rank) }
}

impl Insert<'_> {
    /// How far the rows that slots name may run past the capacity.
    fn spare_rows(&self) -> u32 {
        if self.names_ranks { self.heap.free_count } else { 0 }
    }

    /// Returns whether its keys fit.
    fn add_stretch(&mut self, start: usize, workers: &Workers) -> bool {
        let end = self.rows.len().min(start + STRETCH);
        let (batch, positions) = (self.batch, &mut [0; BLOCK]);
        if !self.find_if_mostly_present(start, end, workers) {
            return (start..end).step_by(BLOCK).all(|start| {
                let positions = &mut positions[..BLOCK.min(end - start)];
                positions
                    .iter_mut()
                    .zip(start as u32..)
                    .for_each(|(place, position)| *place = position);
                self.add(&batch, start, positions)
            });
        }
        let (mut keys, mut count): (KeyBlock, _) = ([0; _], 0);
        (start..end).all(|position| {
            positions[count] = position as u32;
            count += usize::from(self.rows[position] == NO_ROW);
            if count < BLOCK && position + 1 < end {
                return true;
            }
            let missing = &positions[..std::mem::take(&mut count)];
            self.add(&batch.gathered(missing.iter().copied(), &mut keys), 0, missing)
        })
    }

    /// A map in use mostly gets keys that it has, and finding those needs no order. If a sample
    /// says that this pays, all threads look up the stretch's rows. The sample is its end, because
    /// a scan's next keys are present even where its later ones are not.
    fn find_if_mostly_present(&mut self, start: usize, end: usize, workers: &Workers) -> bool {
        if workers.count() == 1 || end - start < STRETCH / 4 {
            return false;
        }
        let finder =
            Finder::Flat { slots: self.slots, layout: self.layout, spare_rows: self.spare_rows() };
        let (others, sample) = self.rows[start..end].split_at_mut(end - start - BLOCK);
        finder.find_block(&self.batch, end - BLOCK, sample);
        let pays = sample.iter().filter(|&&row| row == NO_ROW).count() < BLOCK / 4;
        if pays {
            workers.for_each(others.chunks_mut(BLOCK).zip(block_starts()), |(rows, offset)| {
                finder.find_block(&self.batch, start + offset, rows);
            });
        }
        pays
    }

    /// Adds the keys of `batch` from `start` on, which the call was given at `positions`.
    fn add(&mut self, batch: &Batch, start: usize, positions: &[u32]) -> bool {
        let spare_rows = self.spare_rows();
        let Self { layout, heap, firsts, names_ranks, .. } = *self;
        let (slots, rows, mask) = (&mut *self.slots, &mut *self.rows, &mut *self.mask);
        let (new_count, fits) = with_plain!(&mut *slots, layout, spare_rows, |mut plain| {
            let (mut count, mut fits) = (self.new_count, true);
            batch.probe(
                &mut plain,
                start,
                positions.len(),
                #[inline(always)]
                |plain, offset, probe| {
                    let position = positions[offset] as usize;
                    let has_key = |row| probe.is_key_of(Owner::Row(row));
                    if let Some(found) = plain.search(probe.digest, has_key) {
                        rows[position] = found.row;
                        return;
                    }
                    let row = row_in_slot(heap, names_ranks, count as u32);
                    fits = fits && count < firsts.len() && plain.add(probe.digest, row);
                    if fits {
                        (rows[position], mask[position]) = (row, 1);
                        firsts[count].store(position as u32, Relaxed);
                        count += 1;
                    }
                },
            );
            (count, fits)
        });
        self.new_count = new_count;
        fits
    }

    fn revisit(&mut self, action: Revisit) {
        let (spare_rows, mut keys): (_, KeyBlock) = (self.spare_rows(), [0; _]);
        for (firsts, start) in self.firsts[..self.new_count].chunks(BLOCK).zip(block_starts()) {
            let batch =
                self.batch.gathered(firsts.iter().map(|first| first.load(Relaxed)), &mut keys);
            with_plain!(&mut *self.slots, self.layout, spare_rows, |mut plain| {
                batch.probe(
                    &mut plain,
                    0,
                    firsts.len(),
                    #[inline(always)]
                    |plain, offset, probe| {
                        let rank = (start + offset) as u32;
                        let own_row = row_in_slot(self.heap, self.names_ranks, rank);
                        match (plain.search(probe.digest, |row| row == own_row), action) {
                            (Some(found), Revisit::Remove) => plain.remove(found, probe.digest),
                            (Some(found), Revisit::GiveRow) => {
                                plain.set_row(found, self.heap.row_for(rank))
                            }
                            (None, _) => {}
                        }
                    },
                );
            });
        }
    }
}
