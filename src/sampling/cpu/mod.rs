//! One sample at a time, and a thread for each item.

mod lanes;
mod scan;
mod tree;

use anyhow::{Result, bail, ensure};
use tch::Tensor;

use super::Job;
use crate::cpu::{Workers, make_room, vectorized};
use crate::points::{HostMatrix, Real};
use crate::torch::TensorExt;
use lanes::Farthest;

/// With fewer points or samples than these, a tree costs more than it saves.
const TREE_POINTS: usize = 768;
const TREE_SAMPLES: usize = 96;

/// Points, with their columns in the order of summing.
#[derive(Clone, Copy)]
struct Points<'a, T> {
    matrix: HostMatrix<'a, T>,
    is_reversed: bool,
}

impl<T: Real> Points<'_, T> {
    /// Columns that the points lack are zero.
    #[inline(always)]
    fn at(&self, index: u32, column: usize) -> T {
        let width = self.matrix.width;
        let column = if self.is_reversed { (width - 1).wrapping_sub(column) } else { column };
        self.matrix.row(index as usize).get(column).copied().unwrap_or(T::zero())
    }
}

/// Each point's squared distance to the nearest sample.
trait Distances<T> {
    /// Adds a sample, and returns the point that is then the farthest.
    fn lower(&mut self, sample: u32) -> Farthest<T>;
}

pub fn sample<T: Real>(job: &Job, result: &mut Tensor) -> Result<()> {
    let points = Points { matrix: job.points.on_cpu::<T>()?, is_reversed: job.is_reversed };
    let batch: &[i64] = job.batch.as_ref().map_or(Ok(&[][..]), TensorExt::as_slice)?;
    if let Some(item) = batch.iter().find(|&&item| item as usize >= job.items) {
        bail!("batch must be from 0 to {}, got {item}", job.items as i64 - 1);
    }
    let starts: &[i64] = job.start.as_ref().map_or(Ok(&[-1][..]), TensorExt::as_slice)?;
    let start_of = |item: usize| starts[item.min(starts.len() - 1)];
    for (item, start) in (0..job.items).map(start_of).enumerate().filter(|each| each.1 != -1) {
        let index = start as usize;
        ensure!(
            index < job.points.count
                && batch.get(index).is_none_or(|&own| own as usize == item)
                && points.matrix.is_finite(index),
            "start must be -1 or the index of a finite point of its item, got {start} for item {item}"
        );
    }
    let splits: Option<&[i64]> = job.splits.as_ref().map(TensorExt::as_slice).transpose()?;
    ensure!(
        splits
            .is_none_or(|all| all[0] == 0 && all.is_sorted() && all[job.items] <= job.total as i64),
        "splits must rise from 0 to at most total"
    );

    let seed = job.seed.as_ref().map(TensorExt::as_slice::<u64>).transpose()?;
    let (groups, share, count) = (job.groups()?, job.share(), job.points.count);
    let groups = groups.as_ref().map(|groups| groups.on_cpu()).transpose()?;
    let mut unclaimed: &mut [u32] = result.as_mut_slice()?;
    let rows = (0..job.items).map(|item| {
        let length = splits.map_or(share, |all| (all[item + 1] - all[item]) as usize);
        (item, unclaimed.split_off_mut(..length).expect("rows cover the result"))
    });
    let is_large = count.saturating_mul(share) > 1 << 18;
    let (between, within) =
        (Workers::new(is_large && job.items > 1), Workers::new(is_large && job.items == 1));
    between.for_each(rows.filter(|row| !row.1.is_empty()), |(item, row)| {
        let (ids, range) = match groups {
            Some((ids, starts)) => (Some(ids), starts[item]..starts[item + 1]),
            None => (None, 0..count as u32),
        };
        let mut members = Vec::new();
        make_room(&mut members, range.len());
        let all = range.map(|place| ids.map_or(place, |ids| ids[place as usize]));
        members.extend(all.filter(|&index| points.matrix.is_finite(index as usize)));
        let place = seed.map_or(0, |seed| drawn(seed[0], item, members.len()));
        let Some(&first) = members.get(place) else { return };
        let length = row.len().min(members.len());
        let row = &mut row[..length];
        row[0] = u32::try_from(start_of(item)).unwrap_or(first);
        if points.matrix.width <= 3 && members.len() >= TREE_POINTS && length >= TREE_SAMPLES {
            fill_row(tree::Tree::new(points, &members, &within), &members, row);
        } else if length > 1 {
            fill_row(scan::Scan::new(points, &members), &members, row);
        }
    });
    Ok(())
}

/// A number below `count`, by SplitMix64.
fn drawn(seed: u64, item: usize, count: usize) -> usize {
    let mut bits = seed.wrapping_add((item as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (((bits >> 32) * count as u64) >> 32) as usize
}

/// `row` has its first sample, and is no longer than `members`, which ascend.
fn fill_row<T: Real>(mut distances: impl Distances<T>, members: &[u32], row: &mut [u32]) {
    let done = vectorized(
        #[inline(always)]
        || {
            for done in 1..row.len() {
                let farthest = distances.lower(row[done - 1]);
                if farthest.distance == T::zero() {
                    return done;
                }
                row[done] = farthest.index;
            }
            row.len()
        },
    );
    drop(distances);
    // Only copies of samples are left, and those come by index.
    let (picked, rest) = row.split_at_mut(done);
    if !rest.is_empty() {
        let mut sorted = Vec::new();
        make_room(&mut sorted, done);
        sorted.extend_from_slice(picked);
        sorted.sort_unstable();
        let mut sorted = sorted.iter().peekable();
        let unpicked = members.iter().filter(|index| sorted.next_if_eq(index).is_none());
        rest.iter_mut().zip(unpicked).for_each(|(slot, &index)| *slot = index);
    }
}
