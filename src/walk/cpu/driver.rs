//! Counting the rows, refusing too many pairs, and giving each row its place to fill.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{AHEAD, Coordinate, Finder, HostWalk, Query};
use crate::cpu::{Workers, atomic_u64, prefetch};
use crate::torch::{TensorExt, empty};
use crate::walk::Counting;

/// A task adds its pairs to the total after this many, so that threads seldom contend for it.
const REPORT_PAIRS: usize = 1 << 14;
/// The most words that one task notes. Its rows are then long, and cheap to search again.
const MAX_NOTES: usize = 1 << 20;

/// The lengths of a walk's rows, before they are filled.
pub struct Counted {
    pub splits: Tensor,
    pub pairs: usize,
    by_query: bool,
    /// Hits that the count saved, so that the fill need not test again, and where each task's are.
    notes: Tensor,
    noted: Vec<Option<Range<usize>>>,
}

/// Turns a first word and the rows' lengths into their splits, and returns the last.
fn accumulate(workers: &Workers, splits: &mut [u64]) -> u64 {
    const CHUNK: usize = 1 << 15;
    splits[0] = 0;
    let mut starts = vec![0; splits.len().div_ceil(CHUNK)];
    let sums = splits.chunks(CHUNK).zip(&mut starts[1..]);
    workers.for_each(sums, |(lengths, sum)| *sum = lengths.iter().sum());
    (1..starts.len()).for_each(|chunk| starts[chunk] += starts[chunk - 1]);
    workers.for_each(splits.chunks_mut(CHUNK).zip(starts), |(splits, mut end)| {
        for split in splits {
            end += *split;
            *split = end;
        }
    });
    splits[splits.len() - 1]
}

impl<T: Coordinate> HostWalk<'_, T> {
    pub fn count(&self, counting: Counting) -> Result<Counted> {
        let Counting { limit, by_query } = counting;
        self.check_sample(counting)?;
        let mut splits = empty(&[self.count + 1], Kind::Int64, Device::Cpu)?;
        let spare_words = self.spare_words.min(1024 * self.count);
        let mut notes = empty(&[spare_words], Kind::Int, Device::Cpu)?;
        let mut noted = vec![None; self.tasks().len()];

        let lengths = atomic_u64(&mut splits.as_mut_slice()?[1..]);
        let (room, is_full) = (Mutex::new(notes.as_mut_slice::<u32>()?), AtomicBool::new(false));
        let so_far = AtomicU64::new(0);
        self.for_each_task(noted.iter_mut(), |positions, noted, finder, own: &mut Vec<u32>| {
            own.clear();
            let (mut own, mut unreported) = ((!is_full.load(Relaxed)).then_some(own), 0);
            let mut take = |found: usize, notes: [&[u32]; 2]| {
                let _ = own.take_if(|own| own.len() + notes[1].len() > MAX_NOTES);
                if let Some(own) = &mut own {
                    notes.into_iter().for_each(|notes| own.extend_from_slice(notes));
                }
                unreported += found;
                unreported < REPORT_PAIRS
                    || so_far.fetch_add(std::mem::take(&mut unreported) as u64, Relaxed)
                        <= limit.most
            };
            for position in positions {
                prefetch(lengths, self.row_at(position + AHEAD, by_query));
                let gives_up = so_far.load(Relaxed) > limit.most;
                let length =
                    if gives_up { 0 } else { finder.count(&self.query_at(position), &mut take) };
                lengths[self.row_at(position, by_query)].store(length as u64, Relaxed);
            }
            so_far.fetch_add(unreported as u64, Relaxed);

            let Some(own) = own else { return };
            let mut room = room.lock().unwrap_or_else(PoisonError::into_inner);
            let (start, share) = (spare_words - room.len(), room.split_off_mut(..own.len()));
            drop(room);
            let Some(share) = share else { return is_full.store(true, Relaxed) };
            share.copy_from_slice(own);
            *noted = Some(start..start + own.len());
        });

        let pairs = accumulate(&self.workers, splits.as_mut_slice()?);
        Ok(Counted { splits, pairs: limit.check(pairs)?, by_query, notes, noted })
    }

    /// A row of the sample is one view of one query, which bounds its time.
    fn check_sample(&self, counting: Counting) -> Result<()> {
        let (rows, mut finder) = (self.count as u64, self.finder(0));
        let ceiling = rows * self.records.count.min(self.cap) as u64;
        let ceiling = if self.has_views { ceiling.saturating_mul(1 << 20) } else { ceiling };
        counting.limit.check_sample(ceiling, |random| {
            let query = self.query_at((random % rows) as usize);
            let views = u64::from(self.views(&query));
            let Some(view) = (random / rows).checked_rem(views) else { return 0 };
            (finder.collect(&query, view as u32).len() as u64).saturating_mul(rows * views)
        })
    }

    #[inline(always)]
    fn row_at(&self, position: usize, by_query: bool) -> usize {
        if by_query { self.index_at(position) } else { position.min(self.count - 1) }
    }

    /// Gives `write` each query's part of the first `length` pairs, unless that is empty, and `prepare`
    /// an upcoming one. No two parts overlap. `write` must visit the query once.
    pub fn fill<Scratch: Default>(
        &self,
        (counted, length): (&Counted, usize),
        prepare: impl Fn(Range<usize>) + Sync,
        write: impl Fn(&Query<T>, Range<usize>, &mut Finder<T>, &mut Scratch) + Sync,
    ) -> Result<()> {
        let (splits, notes): (&[usize], &[u32]) =
            (counted.splits.as_slice()?, counted.notes.as_slice()?);
        let by_query = counted.by_query;
        let part_of = |row: usize| splits[row].min(length)..splits[row + 1].min(length);
        self.for_each_task(counted.noted.iter(), |positions, noted, finder, scratch| {
            finder.notes = &notes[noted.clone().unwrap_or_default()];
            for position in positions {
                prefetch(splits, self.row_at(position + 2 * AHEAD, by_query));
                prepare(part_of(self.row_at(position + AHEAD, by_query)));
                let (query, row) = (self.query_at(position), self.row_at(position, by_query));
                finder.noted = noted.is_some().then(|| splits[row + 1] - splits[row]);
                if !part_of(row).is_empty() {
                    write(&query, part_of(row), finder, scratch);
                } else if noted.is_some() {
                    finder.visit(&query, |_, _| false);
                }
            }
        });
        Ok(())
    }
}
