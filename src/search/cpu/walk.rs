//! Taking the queries in bucket order, on every thread, and finding the hits of each.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::scan::{Coordinate, NOTED_SLOTS, Scanner, Test};
use super::{Query, Run, Runs};
use crate::cpu::{Workers, make_room};
use crate::points::{HostCloud, is_finite};
use crate::search::records::{HostRecords, index_of, point_of};
use crate::search::{Exclude, Metric, Order, Search, Source};
use crate::torch::TensorExt;

pub const NO_SLOT: u32 = 1 << 31;

/// A search as slices.
pub struct Walk<'a, T> {
    pub records: HostRecords<'a, T>,
    pub source: Box<dyn Runs<T> + 'a>,
    queries: Option<HostCloud<'a, T>>,
    /// Empty for the queries' own order.
    order: &'a [u32],
    pub count: usize,
    metric: Metric,
    limit: T,
    exclude: Exclude,
    pub workers: Workers,
}

impl<'a, T: Coordinate> Walk<'a, T> {
    /// Each query has an index of its own, below `count`.
    pub fn new<S: Source>(search: &'a Search<S>) -> Result<Self> {
        let (records, count) = (search.source.records().on_cpu()?, search.query_count());
        if search.queries.is_none() && search.source.is_untrusted() {
            let mut seen = vec![];
            make_room(&mut seen, count);
            seen.resize(count, false);
            let is_new = |record| {
                let seen = seen.get_mut(index_of(record) as usize);
                seen.is_some_and(|seen| !std::mem::replace(seen, true))
            };
            ensure!(records.records[..count].iter().all(is_new), "cells must list each point once");
        }
        Ok(Self {
            workers: Workers::new(count > 1024 || count * records.count > 1 << 22)?,
            records,
            source: search.source.on_cpu(search.ball)?,
            queries: search.queries.map(|queries| queries.on_cpu()).transpose()?,
            order: search.query_order.as_ref().map_or(Ok(&[][..]), |order| order.as_slice())?,
            count,
            metric: search.ball.metric,
            limit: T::of(search.ball.limit),
            exclude: search.exclude,
        })
    }

    /// The index of the query at a position, or of the last one.
    #[inline(always)]
    pub fn index_at(&self, position: usize) -> usize {
        let position = position.min(self.count - 1);
        match self.queries {
            Some(_) => self.order.get(position).map_or(position, |&index| index as usize),
            None => index_of(&self.records.records[position]) as usize,
        }
    }

    #[inline(always)]
    pub fn query_at(&self, position: usize) -> Query<T> {
        let index = self.index_at(position);
        if let Some(queries) = self.queries {
            queries.prefetch(self.index_at(position + 8));
            return Query {
                point: queries.point(index),
                item: queries.item(index),
                index,
                own_slot: NO_SLOT,
            };
        }
        Query {
            point: point_of(&self.records.records[position]),
            item: self.records.items.get(position).copied().unwrap_or(0),
            index,
            own_slot: if self.exclude == Exclude::Own { position as u32 } else { NO_SLOT },
        }
    }

    /// Calls `visit` with ranges that cover the positions, each with its share of `words`.
    pub fn for_each(
        &self,
        words: &mut [u32],
        visit: impl Fn(Range<usize>, &mut [u32], &mut Finder<T>) + Sync,
    ) {
        // Tasks are short, because a few neighbouring queries may hold most of the work.
        let task = (self.count / 256).clamp(1, 512);
        let per_task = words.len() / self.count.max(1) * task;
        let shares =
            words.chunks_mut(per_task.max(1)).chain(std::iter::repeat_with(Default::default));
        self.workers.for_each((0..self.count).step_by(task).zip(shares), |(first, share)| {
            visit(first..self.count.min(first + task), share, &mut self.finder());
        });
    }

    pub fn finder(&self) -> Finder<'_, T> {
        Finder {
            walk: self,
            scanner: Scanner::default(),
            runs: vec![],
            keys: vec![],
            by_index: vec![],
        }
    }

    /// Whether some slots within the radius are not neighbours.
    fn must_filter(&self) -> bool {
        !self.records.items.is_empty() || self.exclude == Exclude::Coincident
    }

    /// Whether a count's notes name exactly the neighbours.
    pub fn takes_notes(&self) -> bool {
        !self.must_filter() && self.records.count < NOTED_SLOTS
    }

    #[inline(always)]
    pub fn neighbor(&self, slot: u32, query: &Query<T>) -> (T, u32) {
        let record = &self.records.records[slot as usize];
        (self.metric.measure(point_of(record), query.point), index_of(record))
    }
}

/// One thread's part in a walk.
pub struct Finder<'a, T: Coordinate> {
    walk: &'a Walk<'a, T>,
    scanner: Scanner,
    runs: Vec<Run>,
    keys: Vec<T::Key>,
    by_index: Vec<u64>,
}

impl<T: Coordinate> Finder<'_, T> {
    fn scan<const COLLECT: bool>(&mut self, query: &Query<T>) -> usize {
        let walk = self.walk;
        if !is_finite(query.point) {
            return 0;
        }
        self.runs.clear();
        walk.source.list(query, &mut self.runs);
        if query.own_slot != NO_SLOT
            && let Some(run) =
                self.runs.iter_mut().find(|run| (run[0]..run[1]).contains(&query.own_slot))
        {
            let after = [query.own_slot + 1, std::mem::replace(&mut run[1], query.own_slot)];
            self.runs.push(after);
        }
        let test = Test { centre: query.point, limit: walk.limit, metric: walk.metric };
        self.scanner.scan::<T, COLLECT>(&walk.records, &self.runs, test)
    }

    /// The number of neighbours, and their notes if the walk takes any.
    pub fn count(&mut self, query: &Query<T>) -> (usize, &[u32]) {
        self.scanner.notes = 0;
        let found =
            if self.walk.must_filter() { self.collect(query) } else { self.scan::<false>(query) };
        (found, &self.scanner.hits[..self.scanner.notes])
    }

    /// As `collect`, from the start of `notes`, which moves on.
    pub fn replay(&mut self, notes: &mut &[u32], found: usize) {
        *notes = self.scanner.replay(notes, found);
    }

    /// The slots of the `found` neighbours that were last collected.
    pub fn slots(&self, found: usize) -> &[u32] {
        &self.scanner.hits[..found]
    }

    /// Finds the neighbours, and returns their number.
    pub fn collect(&mut self, query: &Query<T>) -> usize {
        let found = self.scan::<true>(query);
        if !self.walk.must_filter() {
            return found;
        }
        let (Walk { records, exclude, .. }, hits, mut kept) =
            (self.walk, &mut self.scanner.hits, 0);
        for i in 0..found {
            let slot = hits[i] as usize;
            let is_foreign = records.items.get(slot).is_some_and(|&item| item != query.item);
            let is_coincident =
                *exclude == Exclude::Coincident && point_of(&records.records[slot]) == query.point;
            hits[kept] = hits[i];
            kept += usize::from(!is_foreign && !is_coincident);
        }
        kept
    }

    /// The first `k` of the `found` neighbours that were last collected.
    pub fn first(&mut self, query: &Query<T>, found: usize, k: usize, order: Order) -> &[T::Key] {
        let walk = self.walk;
        let slots = self.scanner.hits[..found].iter();
        let key = |slot| {
            let (measure, index) = walk.neighbor(slot, query);
            T::key(measure, index)
        };
        self.keys.clear();
        make_room(&mut self.keys, if order == Order::Distance { found } else { found.min(k) });
        if order == Order::Distance {
            self.keys.extend(slots.map(|&slot| key(slot)));
            keep_least(&mut self.keys, k);
        } else {
            let index = |slot| u64::from(index_of(&walk.records.records[slot as usize]));
            self.by_index.clear();
            make_room(&mut self.by_index, found);
            self.by_index.extend(slots.map(|&slot| index(slot) << 32 | u64::from(slot)));
            keep_least(&mut self.by_index, k);
            self.keys.extend(self.by_index.iter().map(|&pair| key(pair as u32)));
        }
        &self.keys
    }
}

fn keep_least<K: Ord>(keys: &mut Vec<K>, k: usize) {
    // For a short row, selecting first costs more than it saves.
    if keys.len() > k.max(64) {
        keys.select_nth_unstable(k);
        keys.truncate(k);
    }
    keys.sort_unstable();
    keys.truncate(k);
}
