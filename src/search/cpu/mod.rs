//! The passes of a search on the CPU. Queries are taken in bucket order, so each writes a row at a
//! random place, which is prefetched a few queries ahead.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod scan;
mod walk;

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use bytemuck::Pod;
use tch::{Device, Kind, Tensor};

use self::walk::{Finder, Walk};
use super::records::index_of;
use super::{Counted, Listing, Lists, Nearest, Order, PairLimit, Report, Search, Source};
use crate::bucket_sort;
use crate::cpu::{prefetch, prefetch_address};
use crate::torch::{TensorExt, empty};

pub use scan::{Coordinate, Scanner, Test};

/// How many queries ahead a row is prefetched.
const AHEAD: usize = 4;
/// A task adds its pairs to the total after this many, so that threads seldom contend for it.
pub const REPORT_PAIRS: usize = 1 << 14;

pub struct Query<T> {
    pub point: [T; 3],
    pub item: i64,
    /// Its row of the result.
    pub index: usize,
    own_slot: u32,
}

impl<T> Query<T> {
    /// One that excludes no slot.
    pub fn new(point: [T; 3], item: i64, index: usize) -> Self {
        Self { point, item, index, own_slot: walk::NO_SLOT }
    }
}

/// The first slot of a run, and the one after its last.
pub type Run = [u32; 2];

/// A [`Source`] on the CPU.
pub trait Runs<T>: Sync {
    /// Equal or close for queries that read the same runs.
    fn bucket(&self, query: &Query<T>) -> u32;
    /// Appends runs that hold every neighbour of a finite query, and no slot twice.
    fn list(&self, query: &Query<T>, runs: &mut Vec<Run>);
}

/// A result whose rows are written by different threads, in no order.
struct Rows<'a, T> {
    all: *mut [T],
    tensor: PhantomData<&'a mut [T]>,
}

// SAFETY: threads reach the elements only through `row`, whose callers keep them apart.
unsafe impl<T: Send> Sync for Rows<'_, T> {}

impl<'a, T: Pod> Rows<'a, T> {
    fn new(tensor: &'a mut Tensor) -> Result<Self> {
        Ok(Self { all: tensor.as_mut_slice()?, tensor: PhantomData })
    }

    /// # Safety
    /// No other row that overlaps this one may be in use.
    #[expect(clippy::mut_from_ref)]
    #[inline(always)]
    unsafe fn row(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.all.len());
        // SAFETY: the range is within the slice, and the caller has it to itself.
        unsafe {
            std::slice::from_raw_parts_mut(self.all.cast::<T>().add(range.start), range.len())
        }
    }

    #[inline(always)]
    fn prefetch(&self, range: Range<usize>) {
        let per_line = 64 / size_of::<T>();
        if self.all.len() > 0 {
            for line in 0..4 {
                let element = range.end.min(range.start + line * per_line);
                prefetch_address(self.all.cast::<T>().wrapping_add(element));
            }
        }
    }
}

pub(super) fn order_queries<T: Coordinate>(
    search: &Search<impl Source>,
    groups: usize,
    shift: u32,
    order: &mut Tensor,
) -> Result<()> {
    let walk = Walk::<T>::new(search)?;
    let keys = bucket_sort::cpu::keys(&walk.workers, walk.count, &|positions, keys| {
        for (position, key) in positions.zip(keys) {
            *key = walk.source.bucket(&walk.query_at(position)) >> shift;
        }
    })?;
    let mut starts = empty(&[groups + 1], Kind::Int, Device::Cpu)?;
    bucket_sort::cpu::sort(
        &walk.workers,
        keys.as_slice()?,
        order.as_mut_slice()?,
        starts.as_mut_slice()?,
    )
}

pub(super) fn count<T: Coordinate>(
    search: &Search<impl Source>,
    mut row_splits: Tensor,
    limit: PairLimit,
) -> Result<Counted> {
    let splits = row_splits.as_mut_slice::<u64>()?;
    let walk = Walk::<T>::new(search)?;
    let (rows, mut finder) = (walk.count as u64, walk.finder());
    limit.check_sample(rows * walk.records.count as u64, |random| {
        rows * finder.count(&walk.query_at((random % rows) as usize)).0 as u64
    })?;
    drop(finder);

    let per_query = if walk.takes_notes() { search.spare_words_per_query() } else { 0 };
    let mut notes = empty(&[per_query, walk.count], Kind::Int, Device::Cpu)?;
    count_rows(&walk, &mut splits[1..], notes.as_mut_slice()?, limit.most);
    splits[0] = 0;
    let mut pairs = 0;
    for split in splits {
        pairs += *split;
        *split = pairs;
    }
    Ok(Counted { row_splits, status: Tensor::f_from_slice(&[pairs as i64])?, masks: notes })
}

/// Each task's share of `notes` gets their number, and then those of as many queries as fit.
fn count_rows<T: Coordinate>(walk: &Walk<T>, lengths: &mut [u64], notes: &mut [u32], most: u64) {
    let (lengths, so_far) = (crate::cpu::atomic_u64(lengths), AtomicU64::new(0));
    walk.for_each(notes, |positions, share, finder| {
        let (mut used, mut has_room, mut unreported) = (1, true, 0);
        for position in positions {
            prefetch(lengths, walk.index_at(position + AHEAD));
            let query = walk.query_at(position);
            let (length, notes) =
                if so_far.load(Relaxed) > most { (0, &[][..]) } else { finder.count(&query) };
            lengths[query.index].store(length as u64, Relaxed);
            has_room &= used + notes.len() <= share.len();
            if has_room {
                share[used..][..notes.len()].copy_from_slice(notes);
                used += notes.len();
            }
            unreported += length;
            if unreported >= REPORT_PAIRS {
                so_far.fetch_add(std::mem::take(&mut unreported) as u64, Relaxed);
            }
        }
        so_far.fetch_add(unreported as u64, Relaxed);
        if let Some(first) = share.first_mut() {
            *first = used as u32 - 1;
        }
    });
}

pub(super) fn fill<T: Coordinate>(
    search: &Search<impl Source>,
    counted: &mut Counted,
    listing: Listing,
    lists: &mut Lists,
) -> Result<()> {
    let (walk, splits) = (Walk::<T>::new(search)?, counted.row_splits.as_slice()?);
    let distances = Rows::new(&mut lists.distances)?;
    let notes = counted.masks.as_mut_slice()?;
    if listing.index_kind == Kind::Int64 {
        fill_rows::<T, u64>(&walk, splits, notes, listing, Rows::new(&mut lists.index)?, distances);
    } else {
        fill_rows::<T, u32>(&walk, splits, notes, listing, Rows::new(&mut lists.index)?, distances);
    }
    Ok(())
}

fn fill_rows<T: Coordinate, I: Pod + Send + From<u32>>(
    walk: &Walk<T>,
    splits: &[usize],
    notes: &mut [u32],
    listing: Listing,
    index: Rows<I>,
    distances: Rows<T>,
) {
    let length = index.all.len();
    let row_of = |query: usize| splits[query].min(length)..splits[query + 1].min(length);
    let fill_row = |position, notes: &mut &[u32], finder: &mut Finder<T>| {
        prefetch(splits, walk.index_at(position + 2 * AHEAD));
        let upcoming = row_of(walk.index_at(position + AHEAD));
        index.prefetch(upcoming.clone());
        distances.prefetch(upcoming);

        let query = walk.query_at(position);
        let row = row_of(query.index);
        let mut found = splits[query.index + 1] - splits[query.index];
        if !notes.is_empty() {
            finder.replay(notes, found);
        } else if row.is_empty() {
            return;
        } else {
            found = finder.collect(&query);
        }
        let distance_row = if listing.distances.is_some() { row.clone() } else { 0..0 };
        // SAFETY: the splits rise, and each query is visited once and has an index of its own.
        let (index, distances) = unsafe { (index.row(row), distances.row(distance_row)) };
        let report = listing.distances.unwrap_or(Report::Measure);
        if let Some(order) = listing.order {
            let keys = finder.first(&query, found, index.len(), order);
            return write_keys(keys, report, index, distances);
        }
        let slots = finder.slots(found);
        for (index, &slot) in index.iter_mut().zip(slots) {
            *index = index_of(&walk.records.records[slot as usize]).into();
        }
        for (distance, &slot) in distances.iter_mut().zip(slots) {
            *distance = report.of(walk.neighbor(slot, &query).0);
        }
    };
    walk.for_each(notes, |positions, share, finder| {
        let mut notes =
            share.split_first().map_or(&[][..], |(&count, rest)| &rest[..count as usize]);
        positions.for_each(|position| fill_row(position, &mut notes, finder));
    });
}

fn write_keys<T: Coordinate, I: From<u32>>(
    keys: &[T::Key],
    report: Report,
    index: &mut [I],
    distances: &mut [T],
) {
    index.iter_mut().zip(keys).for_each(|(index, &key)| *index = T::of_key(key).1.into());
    distances
        .iter_mut()
        .zip(keys)
        .for_each(|(distance, &key)| *distance = report.of(T::of_key(key).0));
}

pub(super) fn nearest<T: Coordinate>(
    search: &Search<impl Source>,
    k: usize,
    order: Order,
    report: Report,
    nearest: &mut Nearest,
) -> Result<()> {
    let walk = Walk::<T>::new(search)?;
    let (index, distances) =
        (Rows::<u32>::new(&mut nearest.index)?, Rows::<T>::new(&mut nearest.distances)?);
    let (counts, truncated) =
        (Rows::<u32>::new(&mut nearest.counts)?, Rows::<u8>::new(&mut nearest.truncated)?);
    let row_of = |query: usize| query * k..(query + 1) * k;
    let fill_row = |position, finder: &mut Finder<T>| {
        let upcoming = row_of(walk.index_at(position + AHEAD));
        index.prefetch(upcoming.clone());
        distances.prefetch(upcoming);

        let query = walk.query_at(position);
        let (row, own) = (row_of(query.index), query.index..query.index + 1);
        // SAFETY: each query is visited once and has an index of its own.
        let (index, distances, count, truncated) = unsafe {
            (
                index.row(row.clone()),
                distances.row(row),
                counts.row(own.clone()),
                truncated.row(own),
            )
        };
        let found = finder.collect(&query);
        let keys = finder.first(&query, found, k, order);
        write_keys(keys, report, index, distances);
        index[keys.len()..].fill(u32::MAX);
        distances[keys.len()..].fill(T::infinity());
        (count[0], truncated[0]) = (keys.len() as u32, (found > k).into());
    };
    walk.for_each(&mut [], |positions, _, finder| positions.for_each(|at| fill_row(at, finder)));
    Ok(())
}
