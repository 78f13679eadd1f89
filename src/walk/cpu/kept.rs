//! A turn at the rows of a [`Keeping`], and the sink that ranks all of a query's neighbours.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use tch::Kind;

use super::sinks::{Ranker, write_keys};
use super::{AHEAD, Coordinate, Finder, HostWalk, Query};
use crate::cpu::Scattered;
use crate::torch::TensorExt;
use crate::walk::keeping::{OPEN_ROW, OpenRows};
use crate::walk::{Keeping, Report, Source, Space, Walk};

pub fn keep<T: Coordinate>(
    walk: &Walk<impl Source, impl Space>,
    keeping: &mut Keeping,
    budget: Option<usize>,
) -> Result<()> {
    let (walk, order) = (HostWalk::<T>::new(walk)?.with_budget(budget), keeping.order);
    walk.take_turn(keeping, |query, finder, ranker: &mut Ranker<T>, row| {
        if let Some(slots) = finder.collect_unless_crowded(query) {
            let k = row.length();
            row.write(ranker.first(&walk, (query, slots), k, order), slots.len() > k);
        }
    })
}

/// One query's row. It stays open unless it is written.
pub struct RowWriter<'a, T> {
    /// Two words for each int64.
    index: &'a mut [u32],
    distances: &'a mut [T],
    count: &'a mut u32,
    truncated: &'a mut [u8],
    is_int64: bool,
    report: Report,
}

impl<T: Coordinate> RowWriter<'_, T> {
    pub fn length(&self) -> usize {
        self.index.len() >> u8::from(self.is_int64)
    }

    /// The neighbours that tell all about the row: those it keeps, and one if it can be truncated.
    pub fn needed(&self) -> usize {
        self.length() + self.truncated.len()
    }

    /// `keys` are in the row's order, and those beyond its length are dropped.
    #[inline(always)]
    pub fn write(self, keys: &[T::Key], is_truncated: bool) {
        let kept = keys.len().min(self.length());
        if self.is_int64 {
            let index: &mut [u64] = bytemuck::cast_slice_mut(self.index);
            write_keys(keys, self.report, index, self.distances);
        } else {
            write_keys(keys, self.report, self.index, self.distances);
        }
        self.index[kept << u8::from(self.is_int64)..].fill(u32::MAX);
        self.distances.iter_mut().skip(kept).for_each(|it| *it = T::infinity());
        self.truncated.fill(is_truncated.into());
        *self.count = kept as u32;
    }
}

impl<T: Coordinate> HostWalk<'_, T> {
    /// Gives `sink` each query whose row is open.
    pub fn take_turn<Scratch: Default>(
        &self,
        keeping: &mut Keeping,
        sink: impl Fn(&Query<T>, &mut Finder<T>, &mut Scratch, RowWriter<T>) + Sync,
    ) -> Result<()> {
        let Keeping { rows, k, report, splits, open, .. } = keeping;
        let (is_int64, are_all_open) =
            (rows.index.kind() == Kind::Int64, matches!(open, OpenRows::All));
        let splits: Option<&[usize]> = splits.as_ref().map(TensorExt::as_slice).transpose()?;
        let (index, distances) =
            (Scattered::<u32>::new(&mut rows.index)?, Scattered::<T>::new(&mut rows.distances)?);
        let (counts, truncated) =
            (Scattered::<u32>::new(&mut rows.counts)?, Scattered::<u8>::new(&mut rows.truncated)?);
        let row_of = |query: usize| match splits {
            Some(splits) => splits[query]..splits[query + 1],
            None => query * *k..(query + 1) * *k,
        };
        let words =
            |row: Range<usize>| row.start << u8::from(is_int64)..row.end << u8::from(is_int64);
        let unless_ragged = |range: Range<usize>| if splits.is_some() { 0..0 } else { range };

        let is_any_open = AtomicBool::new(false);
        self.for_each(|query, finder, scratch| {
            let (row, own) = (row_of(query.index), query.index..query.index + 1);
            // SAFETY: each query is visited once and has an index of its own.
            let (count, index_row, distance_row, truncated) = unsafe {
                (
                    &mut counts.row(own.clone())[0],
                    index.row(words(row.clone())),
                    distances.row(unless_ragged(row)),
                    truncated.row(unless_ragged(own)),
                )
            };
            if !are_all_open && *count != OPEN_ROW {
                return;
            }
            let upcoming = row_of(self.index_at(query.position + AHEAD));
            index.prefetch(words(upcoming.clone()));
            distances.prefetch(upcoming);

            // A ragged row may be empty.
            let mut kept = if index_row.is_empty() { 0 } else { OPEN_ROW };
            if kept == OPEN_ROW {
                let (index, distances, count) = (index_row, distance_row, &mut kept);
                let row =
                    RowWriter { index, distances, count, truncated, is_int64, report: *report };
                sink(query, finder, scratch, row);
            }
            *count = kept;
            if kept == OPEN_ROW && !is_any_open.load(Relaxed) {
                is_any_open.store(true, Relaxed);
            }
        });
        *open = if is_any_open.into_inner() { OpenRows::Marked } else { OpenRows::None };
        Ok(())
    }
}
