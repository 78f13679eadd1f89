//! Inserting keys. A batch that turns out not to fit is taken back. Only a flag may stay, in a
//! bucket that live keys pass too, as after an erase.

use std::hint::select_unpredictable;
use std::ops::Range;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use anyhow::Result;

use super::crew::Crew;
use super::erase::Remove;
use super::heap::Heap;
use super::key_loops::flag_offsets;
use super::lookup;
use super::new_keys::{NewKeys, Rows};
use super::owners::Owners;
use super::part::PartMut;
use super::slots::{Beyond, Claim, NO_ROW, Probe, ReadAhead, SlotsMut, with_slots};
use super::window::{Action, Answer, STRETCH, Stretch, Window, Windows};
use crate::cpu::{filled, vectorized};
use crate::hashmap::map::{Keys, Map};
use crate::torch::TensorExt;

/// Gives each absent key a slot with the number `first` plus its offset.
#[derive(Clone, Copy)]
pub struct Add {
    pub first: u32,
}

impl Action for Add {
    fn skip(self, count: usize) -> Self {
        Self { first: self.first + count as u32 }
    }

    #[inline(always)]
    fn apply(self, slots: &mut impl SlotsMut, probe: &Probe) -> Result<Answer, Beyond> {
        let number = self.first + probe.offset as u32;
        Ok(match slots.claim(probe, number)? {
            Claim::Present { number } => Answer { number, slot: Answer::UNCHANGED },
            Claim::Added { slot } => Answer { number, slot },
        })
    }
}

pub fn insert(map: &Map, keys: &Keys, indices: &mut [u32], inserted: &mut [u8]) -> Result<()> {
    let heap = Heap::new(map)?;
    // Sharing doubles the work, so two threads gain only where one would wait for memory.
    let fewest_parts = if map.layout.capacity < 1 << 17 { 3 } else { 2 };
    let (windows, workers) = Windows::new(&map.layout, keys.count, fewest_parts)?;
    let new_keys = NewKeys::new(map, &heap, keys.count)?;
    let winners = filled(windows.length() / 64, Winners::default());
    // SAFETY: the call holds the map's lock to write, and this is its only view of the slots.
    let table = unsafe { PartMut::to_write(map) }?;
    let added = Crew::gather(&workers, windows.division.count, |crew| {
        let (heap, keys) = (&heap, keys.tensor.as_slice()?);
        Insert { map, heap, keys, table, new_keys, winners, windows, crew, count: 0 }
            .run(indices, inserted)
    })?;
    if let Some(count) = added {
        heap.take(count);
    } else {
        heap.refuse();
        lookup::find(map, keys, indices, inserted)?;
        inserted.fill(0);
    }
    Ok(())
}

struct Insert<'a> {
    map: &'a Map<'a>,
    heap: &'a Heap<'a>,
    keys: &'a [u8],
    table: PartMut<'a>,
    new_keys: NewKeys<'a>,
    winners: Vec<Winners>,
    windows: Windows,
    crew: &'a Crew,
    /// The new keys of the windows so far.
    count: u32,
}

/// For 64 keys: which are new, and how many of the batch's were before them.
#[derive(Clone, Copy, Default)]
struct Winners {
    bits: u64,
    before: u32,
}

enum Task<'a> {
    Slots(usize, PartMut<'a>),
    Results(&'a Stretch<'a>, &'a mut [u32], &'a [u8], Rows<'a>),
}

impl Insert<'_> {
    /// Returns the number of new keys, unless they do not fit.
    fn run(mut self, indices: &mut [u32], inserted: &mut [u8]) -> Result<Option<u32>> {
        for range in self.windows.ranges() {
            let (rows, flags) = (&mut indices[range.clone()], &mut inserted[range.clone()]);
            let fits = if self.windows.division.count == 1 && self.count >= self.heap.free_count {
                self.add_alone(&range, rows, flags)?
            } else {
                self.add_together(&range, rows, flags)?
            };
            if !fits {
                return self.take_back(&inserted[..range.end]).map(|()| None);
            }
        }
        Ok(Some(self.count))
    }

    /// As `add_together`, with unused rows. One thread meets the new keys in order, so it knows each
    /// one's row at once.
    fn add_alone(&mut self, at: &Range<usize>, rows: &mut [u32], flags: &mut [u8]) -> Result<bool> {
        let Self { map, heap, table, .. } = self;
        let keys = map.layout.format.slice(self.keys, at);
        let window = self.windows.deal(self.crew, &map.layout, keys, None)?;
        let (stretch, first) = (&window.stretches[0], heap.first_unused(self.count));
        let free = first..map.layout.capacity as u32;
        table.pending = free.end..free.end;
        let new_offsets = [const { AtomicU16::new(0) }; STRETCH];
        let owners = Owners::of_map(map, keys)?.pending_from(first).listed_in(&new_offsets);
        let (added, fits) = with_slots!(&mut, table, |slots| {
            add_in_order(slots, stretch, owners, free, &new_offsets, rows)
        });
        let new_offsets = &new_offsets.map(AtomicU16::into_inner)[..added as usize];
        flag_offsets(new_offsets, flags);
        stretch.follow_links(rows);
        for rows in self.new_keys.rows(self.count, [added].into_iter())? {
            rows.store(keys, new_offsets);
        }
        self.count += added;
        Ok(fits)
    }

    /// Returns whether the window's keys fit. Either way, `flags` tell which keys have new slots.
    fn add_together(
        &mut self,
        at: &Range<usize>,
        rows: &mut [u32],
        flags: &mut [u8],
    ) -> Result<bool> {
        let Self { map, heap, table, .. } = self;
        let keys = map.layout.format.slice(self.keys, at);
        let first = heap.first_unused(self.count);
        table.pending = first..first + at.len() as u32;
        let window = self.windows.deal(self.crew, &map.layout, keys, None)?;
        let room = heap.room() - self.count;
        let added = window.serve(
            table,
            Owners::of_map(map, keys)?.pending_from(first),
            Add { first },
            room,
        );
        rank(&window, self.count, flags, &mut self.winners);
        let Some(added) = added else {
            return Ok(false);
        };

        let numbers = Numbers { first, winners: &self.winners, heap: **heap };
        // If all keys are new and take unused rows, their numbers are those rows.
        let moves = added > 0
            && (added as usize != at.len()
                || self.count < heap.free_count
                || !table.numbers_rows());
        let parts = table.split(window.division).enumerate().filter(|_| moves);
        let counts = window.stretches.iter().map(Stretch::changes);
        let results = (window.stretches.iter().zip(rows.chunks_mut(window.stretch_length)))
            .zip(self.new_keys.rows(self.count, counts)?)
            .map(|((it, rows), keys)| Task::Results(it, rows, &flags[it.range.clone()], keys));
        let tasks = parts.map(|(number, part)| Task::Slots(number, part)).chain(results);
        window.crew.for_each(tasks, |task| match task {
            Task::Slots(number, mut part) => numbers.settle(&window, &mut part, Some(number)),
            Task::Results(stretch, rows, flags, keys) => {
                numbers.write_rows(stretch, rows);
                keys.store_flagged(stretch.keys, flags);
            }
        });
        if moves {
            numbers.settle(&window, table, None);
        }
        self.count += added;
        Ok(true)
    }

    /// Removes the keys that were given slots, the last window's still pending.
    fn take_back(mut self, flags: &[u8]) -> Result<()> {
        let (layout, ranges) = (&self.map.layout, self.windows.ranges());
        let ranges: Vec<_> = ranges.take_while(|range| range.end <= flags.len()).collect();
        for range in ranges.into_iter().rev() {
            let keys = layout.format.slice(self.keys, &range);
            let owners = Owners::of_map(self.map, keys)?.pending_from(self.table.pending.start);
            let window = self.windows.deal(self.crew, layout, keys, Some(&flags[range]))?;
            window.serve(&mut self.table, owners, Remove, u32::MAX);
        }
        self.new_keys.take_back(self.count)
    }
}

/// Gives the `free` rows to the new keys, and lists those. Returns their number, and whether all fit.
#[inline(always)]
fn add_in_order(
    mut slots: impl SlotsMut,
    stretch: &Stretch,
    owners: Owners,
    free: Range<u32>,
    new_offsets: &[AtomicU16; STRETCH],
    rows: &mut [u32],
) -> (u32, bool) {
    let (mut ahead, mut row) = (ReadAhead::new(stretch.digests, stretch.offsets, true), free.start);
    while let Some(burst) = ahead.burst(&slots, owners) {
        for index in burst {
            let probe = ahead.probe(index, &owners);
            let claim = if row < free.end {
                slots.claim(&probe, row)
            } else {
                find_present(&slots, &probe)
            };
            rows[probe.offset] = match claim {
                Ok(Claim::Present { number }) if number < row => number,
                // Only a damaged slot names a row that no key has.
                Ok(Claim::Present { .. }) => NO_ROW,
                Ok(Claim::Added { .. }) => {
                    new_offsets[(row - free.start) as usize % STRETCH]
                        .store(probe.offset as u16, Relaxed);
                    row += 1;
                    row - 1
                }
                Err(Beyond) => return (row - free.start, false),
            };
        }
    }
    (row - free.start, true)
}

/// `claim`, in a map with no row left.
#[inline(always)]
fn find_present(slots: &impl SlotsMut, probe: &Probe) -> Result<Claim, Beyond> {
    slots.search(probe)?.map(|found| Claim::Present { number: found.number }).ok_or(Beyond)
}

/// Flags the window's new keys, and numbers them from `count` on.
fn rank(window: &Window, count: u32, flags: &mut [u8], winners: &mut [Winners]) {
    let tasks = window.ranked(flags, count).zip(winners.chunks_mut(window.stretch_length / 64));
    window.crew.for_each(tasks, |(task, winners)| {
        let (stretch, flags, mut before) = task;
        stretch.flag_changes(flags);
        for (flags, winners) in flags.chunks(64).zip(winners) {
            let (eights, rest) = flags.as_chunks::<8>();
            let bits = rest.iter().rfold(0, |bits, &flag| 2 * bits + u64::from(flag));
            // The product gathers the lowest bits of eight bytes in its top byte.
            let bits = eights.iter().rfold(bits, |bits, &eight| {
                bits << 8 | u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56
            });
            *winners = Winners { bits, before };
            before += bits.count_ones();
        }
    });
}

/// The rows that a window's numbers stand for.
#[derive(Clone, Copy)]
struct Numbers<'a> {
    first: u32,
    winners: &'a [Winners],
    heap: Heap<'a>,
}

impl Numbers<'_> {
    #[inline(always)]
    fn row_of(&self, number: u32) -> u32 {
        let offset = number.saturating_sub(self.first) as usize;
        let row = self.winners.get(offset / 64).map_or(NO_ROW, |Winners { bits, before }| {
            self.heap.row_for(before + (bits & !(!0 << (offset % 64))).count_ones())
        });
        select_unpredictable(number < self.first, number, row)
    }

    fn settle(self, window: &Window, part: &mut PartMut, number: Option<usize>) {
        window.settle(
            part,
            number,
            #[inline(always)]
            move |number| self.row_of(number),
        );
    }

    fn write_rows(self, stretch: &Stretch, rows: &mut [u32]) {
        vectorized(
            #[inline(always)]
            || {
                let numbers = { self };
                for (offset, answer) in stretch.answers() {
                    rows[offset] = numbers.row_of(answer.number);
                }
            },
        );
        stretch.follow_links(rows);
    }
}
