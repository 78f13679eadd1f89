//! Taking the queries in bucket order, on every thread, and what makes a hit a neighbour.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};

use super::scan::{Coordinate, NOTED_SLOTS, Test};
use super::{Finder, HostSpace, NO_SLOT, Query, Runs, retain};
use crate::cpu::{Workers, make_room};
use crate::points::{HostCloud, is_finite};
use crate::torch::TensorExt;
use crate::walk::cuda::SpaceOnGpu;
use crate::walk::records::{HostRecords, index_of, point_of};
use crate::walk::{Ball, Exclude, Source, Space, Walk};

/// A walk as slices.
pub struct HostWalk<'a, T> {
    pub records: HostRecords<'a, T>,
    pub(super) source: Box<dyn Runs<T> + 'a>,
    /// Of the source's cells, if it can list the runs of a tile.
    pub(super) cell_width: Option<T>,
    space: Option<Box<dyn HostSpace<T> + 'a>>,
    queries: Option<HostCloud<'a, T>>,
    /// Empty for the queries' own order.
    order: &'a [u32],
    pub count: usize,
    pub ball: Ball,
    /// Both are empty unless given.
    query_radii: &'a [T],
    point_radii: &'a [T],
    largest_point_radius: T,
    pub(super) certain: T,
    exclude: Exclude,
    pub(super) has_views: bool,
    /// Whether some slots within the radius are not neighbours.
    pub(super) must_filter: bool,
    tests_each: bool,
    /// A view keeps this many of its neighbours, those with the lowest indices.
    pub(super) cap: usize,
    /// A view with more candidates is *crowded*, and seems to have no neighbour.
    pub(super) budget: usize,
    pub(super) was_crowded: AtomicBool,
    pub(super) spare_words: usize,
    pub workers: Workers,
}

impl<'a, T: Coordinate> HostWalk<'a, T> {
    /// Each query has an index of its own, below `count`.
    pub fn new<S: Source, P: Space>(walk: &'a Walk<S, P>) -> Result<Self> {
        let (records, count) = (walk.records().on_cpu()?, walk.query_count());
        if walk.queries.is_none() && walk.source.is_untrusted() {
            let mut seen = vec![];
            make_room(&mut seen, count);
            seen.resize(count, false);
            let is_new = |record| {
                let seen = seen.get_mut(index_of(record) as usize);
                seen.is_some_and(|seen| !std::mem::replace(seen, true))
            };
            ensure!(records.records[..count].iter().all(is_new), "cells must list each point once");
        }
        let (space, exclude) = (walk.space.on_cpu()?, walk.exclude);
        let tests_each = !matches!(exclude, Exclude::Nothing | Exclude::Own | Exclude::Mirrors);
        let [query_radii, point_radii] = [walk.radii.of_queries, walk.radii.of_points]
            .map(|radii| radii.map_or(Ok(&[][..]), TensorExt::as_slice::<T>));
        let point_radii = point_radii?;
        let tests_each = tests_each || space.is_some() || !point_radii.is_empty();
        let source = walk.source.on_cpu(walk.ball)?;
        let mut host = Self {
            workers: Workers::new(false),
            must_filter: tests_each || !records.items.is_empty(),
            tests_each,
            cap: usize::MAX,
            budget: usize::MAX,
            was_crowded: AtomicBool::new(false),
            records,
            cell_width: source.cell_width(),
            source,
            space,
            queries: walk.queries.map(|queries| queries.on_cpu()).transpose()?,
            order: walk.query_order.as_ref().map_or(Ok(&[][..]), |order| order.as_slice())?,
            count,
            ball: walk.ball,
            query_radii: query_radii?,
            point_radii,
            largest_point_radius: point_radii.iter().copied().reduce(T::max).unwrap_or(T::zero()),
            certain: T::of(walk.space.certain()),
            exclude,
            has_views: P::OnGpu::HAS_VIEWS,
            spare_words: walk.spare_words(),
        };
        let views = || (0..count).map(|at| host.views(&host.query_at(at)) as usize).sum::<usize>();
        let is_large = count > 1024 || count * host.records.count > 1 << 22;
        host.workers = Workers::new(is_large || (host.has_views && views() > 512));
        Ok(host)
    }

    /// Its count notes what the cap keeps, which is less than the result will take.
    pub(super) fn capped(self, cap: usize) -> Self {
        Self { cap, must_filter: true, spare_words: (self.count * (cap + 2)).min(1 << 25), ..self }
    }

    pub(super) fn with_budget(self, budget: Option<usize>) -> Self {
        Self { budget: budget.unwrap_or(usize::MAX), ..self }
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

    /// The point and the batch item of the query at a position.
    #[inline(always)]
    pub(super) fn place_at(&self, position: usize) -> ([T; 3], i64) {
        match self.queries {
            Some(queries) => {
                queries.prefetch(self.index_at(position + 8));
                let index = self.index_at(position);
                (queries.point(index), queries.item(index))
            }
            None => (
                point_of(&self.records.records[position]),
                self.records.items.get(position).copied().unwrap_or(0),
            ),
        }
    }

    #[inline(always)]
    pub fn query_at(&self, position: usize) -> Query<T> {
        let (index, (point, item)) = (self.index_at(position), self.place_at(position));
        if let Some(space) = &self.space {
            space.prepare(self.index_at(position + 8));
        }
        let radius = self.query_radii.get(index).copied().unwrap_or(T::of(self.ball.radius));
        let limit = if self.query_radii.is_empty() && self.point_radii.is_empty() {
            T::of(self.ball.limit)
        } else {
            self.ball.limit_of(radius + self.largest_point_radius)
        };
        Query {
            point,
            item,
            radius,
            limit,
            index,
            position,
            view: 0,
            own_slot: if self.exclude == Exclude::Own { position as u32 } else { NO_SLOT },
            first_slot: if self.exclude == Exclude::Mirrors { position as u32 + 1 } else { 0 },
            least_index: index as u32 + 1,
            is_lumped: false,
        }
    }

    /// None for a query that is not finite.
    #[inline(always)]
    pub(super) fn views(&self, query: &Query<T>) -> u32 {
        match &self.space {
            _ if !is_finite(query.point) => 0,
            Some(space) => space.views(query, self.exclude == Exclude::Mirrors),
            None => 1,
        }
    }

    #[inline(always)]
    pub fn looking_from<'q>(&self, query: &'q Query<T>, view: u32) -> Cow<'q, Query<T>> {
        let mut query = Cow::Borrowed(query);
        if let Some(space) = &self.space {
            space.look(view, query.to_mut());
        }
        query
    }

    /// For a query that looks from one of its views.
    pub fn shift_to(&self, query: &Query<T>, index: usize) -> [i32; 3] {
        self.space.as_ref().map_or([0; 3], |space| space.shift_to(query, index))
    }

    /// Ranges that cover the positions. They are short, because a few neighbouring queries may hold
    /// most of the work.
    pub(super) fn tasks(&self) -> impl ExactSizeIterator<Item = Range<usize>> + use<T> {
        let count = self.count;
        // A power of two, so that it ends where a leaf of the tree does.
        let task = 1 << (count / (16 * (self.workers.count() - 1) + 1)).clamp(1, 512).ilog2();
        (0..count).step_by(task).map(move |first| first..count.min(first + task))
    }

    /// Gives each query to `sink`, with scratch that lasts for some queries.
    pub fn for_each<Scratch: Default>(
        &self,
        sink: impl Fn(&Query<T>, &mut Finder<T>, &mut Scratch) + Sync,
    ) {
        self.for_each_task(std::iter::repeat(()), |positions, (), finder, scratch| {
            positions.for_each(|at| sink(&self.query_at(at), finder, scratch));
        });
    }

    /// Gives `work` each task's positions, its item of `items`, and its thread's finder and scratch.
    pub(super) fn for_each_task<'b, Item, Scratch: Default>(
        &'b self,
        items: impl Iterator<Item = Item> + Send,
        work: impl Fn(Range<usize>, Item, &mut Finder<'b, T>, &mut Scratch) + Sync,
    ) {
        let start = || (self.finder(0), Scratch::default());
        self.workers.for_each_with(
            self.tasks().zip(items),
            start,
            |(finder, scratch), (positions, item)| {
                finder.restart(positions.end);
                work(positions, item, finder, scratch);
            },
        );
    }

    /// For queries that are taken in order, up to the position `end`.
    pub fn finder(&self, end: usize) -> Finder<'_, T> {
        Finder::new(self, end)
    }

    /// Whether a tile's hits are exactly the neighbours.
    pub(super) fn trusts_tiles(&self) -> bool {
        !self.tests_each && self.cap == usize::MAX
    }

    /// Whether the scan's own notes name exactly the neighbours.
    pub(super) fn notes_masks(&self) -> bool {
        !self.must_filter && self.records.count < NOTED_SLOTS
    }

    /// The measure and the index.
    #[inline(always)]
    pub fn neighbor(&self, slot: u32, query: &Query<T>) -> (T, u32) {
        let record = &self.records.records[slot as usize];
        (self.ball.metric.measure(point_of(record), query.point), index_of(record))
    }

    #[inline(always)]
    pub(super) fn test(&self, query: &Query<T>) -> Test<T> {
        Test { centre: query.point, limit: query.limit, metric: self.ball.metric }
    }

    /// Whether the test is more than the query's limit, its own slot and the batch.
    pub fn tests_each(&self) -> bool {
        self.tests_each
    }

    /// Whether a slot within the query's limit, and not its own, is a neighbour's.
    pub fn accepts(&self, query: &Query<T>, slot: u32) -> bool {
        self.filter(query, &mut [slot]) > 0
    }

    /// Moves the neighbours to the front, and returns their number.
    #[inline(always)]
    pub(super) fn filter(&self, query: &Query<T>, slots: &mut [u32]) -> usize {
        self.filter_with(query, slots, true)
    }

    /// Unless it `has_doubt`, no slot's measure is above `certain`.
    #[inline(always)]
    pub(super) fn filter_with(
        &self,
        query: &Query<T>,
        slots: &mut [u32],
        has_doubt: bool,
    ) -> usize {
        let HostRecords { records, items, .. } = self.records;
        let slots =
            if items.is_empty() { slots } else { retain(slots, |it| items[it] == query.item) };
        let slots = match self.exclude {
            Exclude::Coincident => retain(slots, |it| point_of(&records[it]) != query.point),
            Exclude::SameIndex => {
                retain(slots, |it| index_of(&records[it]) as usize != query.index)
            }
            Exclude::LowerIndex => retain(slots, |it| index_of(&records[it]) >= query.least_index),
            _ => slots,
        };
        let is_reached = |slot: usize| {
            let (measure, index) = self.neighbor(slot as u32, query);
            measure <= self.ball.limit_of(query.radius + self.point_radii[index as usize])
        };
        let slots = if self.point_radii.is_empty() { slots } else { retain(slots, is_reached) };
        let kept = match self.space.as_ref().filter(|_| has_doubt) {
            Some(space) => space.retain_confirmed(query, (records, self.certain), slots),
            None => slots.len(),
        };
        if kept > self.cap {
            slots[..kept]
                .select_nth_unstable_by_key(self.cap, |&it| index_of(&records[it as usize]));
        }
        kept.min(self.cap)
    }
}
