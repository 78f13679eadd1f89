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
    walk.take_turn(keeping, |rows, finder| {
        let mut ranker = Ranker::default();
        for (query, row) in rows {
            let k = row.length();
            match finder.collect_unless_crowded(&query) {
                Some(slots) => {
                    row.write(ranker.first(&walk, (&query, slots), k, order), slots.len())
                }
                None => row.leave_open(),
            }
        }
    })
}

/// The results, for threads that each write some rows.
struct Shared<'a, T> {
    /// Two words for each int64.
    index: Scattered<'a, u32>,
    distances: Scattered<'a, T>,
    counts: Scattered<'a, u32>,
    truncated: Scattered<'a, u8>,
    splits: Option<&'a [usize]>,
    k: usize,
    most_counted: usize,
    is_int64: bool,
    report: Report,
    are_all_open: bool,
    is_any_open: AtomicBool,
}

impl<T> Shared<'_, T> {
    /// A query's ranges of `index`, of `distances`, and of `truncated`.
    #[inline(always)]
    fn ranges(&self, query: usize) -> [Range<usize>; 3] {
        let (row, wide) = (query * self.k..(query + 1) * self.k, u8::from(self.is_int64));
        match self.splits {
            Some(splits) => [splits[query] << wide..splits[query + 1] << wide, 0..0, 0..0],
            None => [row.start << wide..row.end << wide, row, query..query + 1],
        }
    }
}

/// One query's row, which is either written or left open.
#[must_use]
pub struct RowWriter<'a, T> {
    shared: &'a Shared<'a, T>,
    query: usize,
}

impl<T: Coordinate> RowWriter<'_, T> {
    #[inline(always)]
    pub fn length(&self) -> usize {
        self.shared.ranges(self.query)[0].len() >> u8::from(self.shared.is_int64)
    }

    /// The neighbours that tell all about the row: those it keeps or counts, and one that truncates it.
    #[inline(always)]
    pub fn needed(&self) -> usize {
        let Shared { splits, k, most_counted, .. } = *self.shared;
        if splits.is_some() { self.length() } else { most_counted.max(k + 1) }
    }

    #[inline(always)]
    fn count(&mut self) -> &mut u32 {
        // SAFETY: each query has one writer, and an index of its own.
        unsafe { &mut self.shared.counts.row(self.query..self.query + 1)[0] }
    }

    pub fn leave_open(mut self) {
        *self.count() = OPEN_ROW;
        if !self.shared.is_any_open.load(Relaxed) {
            self.shared.is_any_open.store(true, Relaxed);
        }
    }

    /// `keys` are in the row's order, and those beyond its length are dropped. `found` may
    /// stop at [`Self::needed`].
    #[inline(always)]
    pub fn write(mut self, keys: &[T::Key], found: usize) {
        let (shared, kept) = (self.shared, keys.len().min(self.length()));
        let [index, distances, truncated] = shared.ranges(self.query);
        // SAFETY: as in `count`.
        let (index, distances, truncated) = unsafe {
            (
                shared.index.row(index),
                shared.distances.row(distances),
                shared.truncated.row(truncated),
            )
        };
        if shared.is_int64 {
            write_keys::<T, u64>(keys, shared.report, bytemuck::cast_slice_mut(index), distances);
        } else {
            write_keys(keys, shared.report, index, distances);
        }
        if kept < self.length() {
            index[kept << u8::from(shared.is_int64)..].fill(u32::MAX);
            distances.iter_mut().skip(kept).for_each(|it| *it = T::infinity());
        }
        if let [flag] = truncated {
            *flag = (found > shared.k).into();
        }
        *self.count() = found.min(shared.most_counted) as u32;
    }
}

/// The queries of one task whose rows are open, and not empty.
pub struct Rows<'a, T: Coordinate> {
    walk: &'a HostWalk<'a, T>,
    shared: &'a Shared<'a, T>,
    positions: Range<usize>,
}

impl<'a, T: Coordinate> Iterator for Rows<'a, T> {
    type Item = (Query<T>, RowWriter<'a, T>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (walk, shared) = (self.walk, self.shared);
        loop {
            let position = self.positions.next()?;
            let upcoming = walk.index_at(position + AHEAD);
            shared.counts.prefetch_row(upcoming..upcoming + 1);
            let mut row = RowWriter { shared, query: walk.index_at(position) };
            if !shared.are_all_open && *row.count() != OPEN_ROW {
                continue;
            }
            let [index, distances, truncated] = shared.ranges(upcoming);
            shared.index.prefetch_row(index);
            shared.distances.prefetch_row(distances);
            shared.truncated.prefetch_row(truncated);
            if row.length() > 0 {
                return Some((walk.query_at(position), row));
            }
            row.write(&[], 0);
        }
    }
}

impl<T: Coordinate> HostWalk<'_, T> {
    pub fn take_turn(
        &self,
        keeping: &mut Keeping,
        sink: impl Fn(Rows<T>, &mut Finder<T>) + Sync,
    ) -> Result<()> {
        let rows = &mut keeping.rows;
        let shared = Shared {
            is_int64: rows.index.kind() == Kind::Int64,
            index: Scattered::new(&mut rows.index)?,
            distances: Scattered::new(&mut rows.distances)?,
            counts: Scattered::new(&mut rows.counts)?,
            truncated: Scattered::new(&mut rows.truncated)?,
            splits: keeping.splits.as_ref().map(TensorExt::as_slice).transpose()?,
            k: keeping.k,
            most_counted: keeping.most_counted,
            report: keeping.report,
            are_all_open: matches!(keeping.open, OpenRows::All),
            is_any_open: AtomicBool::new(false),
        };
        self.for_each_task(std::iter::repeat(()), |positions, (), finder, ()| {
            sink(Rows { walk: self, shared: &shared, positions }, finder);
        });
        keeping.open =
            if shared.is_any_open.into_inner() { OpenRows::Marked } else { OpenRows::None };
        Ok(())
    }
}
