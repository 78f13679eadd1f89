//! The sinks that count and list.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Result, ensure};
use bytemuck::Pod;
use tch::{Device, Kind, Tensor};

use super::driver::Counted;
use super::{AHEAD, Coordinate, HostWalk, Query, write_buckets};
use crate::bucket_sort;
use crate::cpu::{Scattered, make_room};
use crate::torch::{TensorExt, empty};
use crate::walk::records::index_of;
use crate::walk::{
    Cap, Counting, Keeping, Listing, Lists, Lowest, Order, PairLimit, Report, Source, Space, Walk,
};

pub fn order_queries<T: Coordinate>(
    walk: &Walk<impl Source, impl Space>,
    groups: usize,
    shift: u32,
    order: &mut Tensor,
) -> Result<()> {
    let walk = HostWalk::<T>::new(walk)?;
    let keys = bucket_sort::cpu::keys(&walk.workers, walk.count, &|positions, keys| {
        write_buckets(positions, keys, |positions| {
            walk.source.buckets(&positions.map(|at| walk.query_at(at))).map(|it| it >> shift)
        });
    })?;
    let mut starts = empty(&[groups + 1], Kind::Int, Device::Cpu)?;
    bucket_sort::cpu::sort(
        &walk.workers,
        keys.as_slice()?,
        order.as_mut_slice()?,
        starts.as_mut_slice()?,
    )
}

pub fn lengths<T: Coordinate>(
    walk: &Walk<impl Source, impl Space>,
    lengths: &mut Tensor,
) -> Result<()> {
    HostWalk::<T>::new(walk)?.write_lengths(lengths)
}

pub fn lists<T: Coordinate>(
    walk: &Walk<impl Source, impl Space>,
    limit: PairLimit,
    listing: Listing,
) -> Result<(Tensor, Lists)> {
    let host = HostWalk::<T>::new(walk)?;
    let counted = host.count(Counting { limit, by_query: true })?;
    let mut lists = Lists::new(walk.points(), counted.pairs, listing)?;
    match listing.index_kind {
        Kind::Int64 => host.fill_lists::<u64>(&counted, listing, &mut lists)?,
        _ => host.fill_lists::<u32>(&counted, listing, &mut lists)?,
    }
    Ok((counted.splits, lists))
}

pub fn lowest<T: Coordinate>(
    walk: &Walk<impl Source, impl Space>,
    cap: Cap,
    limit: PairLimit,
) -> Result<Lowest> {
    let listing = Listing { index_kind: Kind::Int, distances: None, order: Some(Order::Index) };
    let host = HostWalk::<T>::new(walk)?.capped(cap.most).with_budget(cap.budget);
    let counted = host.count(Counting { limit, by_query: true })?;
    if !host.was_crowded.load(Relaxed) {
        let mut lists = Lists::new(walk.points(), counted.pairs, listing)?;
        host.fill_lists::<u32>(&counted, listing, &mut lists)?;
        return Ok(Lowest { splits: counted.splits, index: lists.index, is_filled: true });
    }

    drop(counted);
    let mut keeping = Keeping::counting(walk.points(), host.count, cap.most)?;
    walk.keep(&mut keeping, cap.budget)?;
    (cap.count_open)(&mut keeping)?;
    let splits = keeping.rows.counts.f_cumsum(0, Kind::Int64)?.f_constant_pad_nd([1, 0])?;
    let pairs = limit.check(splits.as_slice()?[host.count])?;
    Ok(Lowest { splits, index: Lists::new(walk.points(), pairs, listing)?.index, is_filled: false })
}

impl<T: Coordinate> HostWalk<'_, T> {
    fn write_lengths(&self, lengths: &mut Tensor) -> Result<()> {
        let (lengths, overflows) = (Scattered::<i32>::new(lengths)?, AtomicBool::new(false));
        self.for_each(|query, finder, ()| {
            let upcoming = self.index_at(query.position + AHEAD);
            lengths.prefetch(upcoming..upcoming);
            match i32::try_from(finder.count(query, |_, _| !overflows.load(Relaxed))) {
                // SAFETY: each query is visited once and has an index of its own.
                Ok(length) => unsafe { lengths.row(query.index..query.index + 1)[0] = length },
                Err(_) => overflows.store(true, Relaxed),
            }
        });
        ensure!(!overflows.into_inner(), crate::walk::cuda::TOO_LONG);
        Ok(())
    }

    fn fill_lists<I: Pod + Send + From<u32>>(
        &self,
        counted: &Counted,
        listing: Listing,
        lists: &mut Lists,
    ) -> Result<()> {
        let (index, distances) = (
            Scattered::<I>::unwritten(&mut lists.index, &self.workers)?,
            Scattered::<T>::unwritten(&mut lists.distances, &self.workers)?,
        );
        let report = listing.distances.unwrap_or(Report::Measure);
        self.fill(
            (counted, counted.pairs),
            |upcoming| {
                index.prefetch(upcoming.clone());
                distances.prefetch(upcoming);
            },
            |query, row, finder, ranker: &mut Ranker<T>| {
                let distance_row = if listing.distances.is_some() { row.clone() } else { 0..0 };
                // SAFETY: no two queries' rows overlap.
                let (index, distances) = unsafe { (index.row(row), distances.row(distance_row)) };
                if let Some(order) = listing.order {
                    return finder.visit(query, |_, slots| {
                        let keys = ranker.first(self, (query, slots), index.len(), order);
                        write_keys(keys, report, index, distances);
                        true
                    });
                }
                if listing.distances.is_none()
                    && let Some(found) = finder.indices(query)
                {
                    return index.iter_mut().zip(found).for_each(|(index, &it)| *index = it.into());
                }
                finder.visit(query, |_, slots| {
                    for (index, &slot) in index.iter_mut().zip(slots) {
                        *index = index_of(&self.records.records[slot as usize]).into();
                    }
                    for (distance, &slot) in distances.iter_mut().zip(slots) {
                        *distance = report.of(self.neighbor(slot, query).0);
                    }
                    true
                });
            },
        )
    }
}

/// Orders the neighbours of a query that has one view.
pub(super) struct Ranker<T: Coordinate> {
    keys: Vec<T::Key>,
    by_index: Vec<u64>,
}

impl<T: Coordinate> Default for Ranker<T> {
    fn default() -> Self {
        Self { keys: vec![], by_index: vec![] }
    }
}

impl<T: Coordinate> Ranker<T> {
    /// The keys of the first `k`, in order.
    #[inline(always)]
    pub(super) fn first(
        &mut self,
        walk: &HostWalk<T>,
        (query, slots): (&Query<T>, &[u32]),
        k: usize,
        order: Order,
    ) -> &[T::Key] {
        let key = |slot| {
            let (measure, index) = walk.neighbor(slot, query);
            T::key(measure, index)
        };
        let found = slots.len();
        self.keys.clear();
        make_room(&mut self.keys, if order == Order::Distance { found } else { found.min(k) });
        if order == Order::Distance {
            self.keys.extend(slots.iter().map(|&slot| key(slot)));
            keep_least(&mut self.keys, k);
            return &self.keys;
        }
        let index = |slot| u64::from(index_of(&walk.records.records[slot as usize]));
        self.by_index.clear();
        make_room(&mut self.by_index, found);
        self.by_index.extend(slots.iter().map(|&slot| index(slot) << 32 | u64::from(slot)));
        keep_least(&mut self.by_index, k);
        self.keys.extend(self.by_index.iter().map(|&pair| key(pair as u32)));
        &self.keys
    }
}

#[inline(always)]
pub(super) fn write_keys<T: Coordinate, I: From<u32>>(
    keys: &[T::Key],
    report: Report,
    index: &mut [I],
    distances: &mut [T],
) {
    index.iter_mut().zip(keys).for_each(|(index, &key)| *index = T::of_key(key).1.into());
    for (distance, &key) in distances.iter_mut().zip(keys) {
        *distance = report.of(T::of_key(key).0);
    }
}

pub fn keep_least<K: Ord>(keys: &mut Vec<K>, k: usize) {
    // For a short row, selecting first costs more than it saves.
    if keys.len() > k.max(64) {
        keys.select_nth_unstable(k);
        keys.truncate(k);
    }
    keys.sort_unstable();
    keys.truncate(k);
}
