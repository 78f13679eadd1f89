//! The walk on the CPU. A sink is a closure, which is given each query and a [`Finder`] of its hits.

mod driver;
mod finder;
mod host;
mod kept;
mod scan;
mod sinks;
mod tile;

use std::ops::Range;

use super::Metric;
use super::records::{Record, index_of, point_of};
use crate::points::Real;

pub use driver::Counted;
pub use finder::Finder;
pub use host::HostWalk;
pub(super) use kept::keep;
pub use scan::Coordinate;
pub use sinks::keep_least;
pub(super) use sinks::{lengths, lists, lowest, order_queries};

/// How many queries ahead a sink prefetches. Queries are taken in bucket order, so each writes at a
/// random place.
pub const AHEAD: usize = 4;
pub const NO_SLOT: u32 = 1 << 31;

/// A query, as it looks from one of its views.
#[derive(Clone, Copy)]
pub struct Query<T> {
    pub point: [T; 3],
    pub item: i64,
    pub radius: T,
    /// No neighbour has a greater measure.
    pub limit: T,
    /// Its row of the result.
    pub index: usize,
    /// Its place in the walk, which is its slot if the queries are the points.
    pub position: usize,
    pub view: u32,
    /// What `Exclude::Own`, `Mirrors` and `LowerIndex` go by.
    pub own_slot: u32,
    pub first_slot: u32,
    pub least_index: u32,
    /// Whether its neighbours are stored as if they were at the origin.
    pub is_lumped: bool,
}

/// The first slot of a run, and the one after its last.
pub type Run = [u32; 2];

pub const AT_ONCE: usize = 8;

/// A bucket for each of the `items`, of which the last may be asked for more than once.
#[inline(always)]
pub fn write_buckets(
    items: Range<usize>,
    buckets: &mut [u32],
    of: impl Fn([usize; AT_ONCE]) -> [u32; AT_ONCE],
) {
    for (first, buckets) in items.clone().step_by(AT_ONCE).zip(buckets.chunks_mut(AT_ONCE)) {
        let all = of(std::array::from_fn(|i| (first + i).min(items.end - 1)));
        buckets.iter_mut().zip(all).for_each(|(bucket, own)| *bucket = own);
    }
}

/// A [`super::Source`] on the CPU.
pub trait Runs<T>: Sync {
    /// Equal or close for queries that read the same runs.
    fn bucket(&self, query: &Query<T>) -> u32;
    /// For a source that is faster with several at once.
    fn buckets(&self, queries: &[Query<T>; AT_ONCE]) -> [u32; AT_ONCE] {
        queries.each_ref().map(|query| self.bucket(query))
    }
    /// Appends runs that hold every neighbour of a finite query, and no slot twice.
    fn list(&self, query: &Query<T>, runs: &mut Vec<Run>);
    /// For a source that has `list_box`.
    fn cell_width(&self) -> Option<T> {
        None
    }
    /// As `list` and in its order, for all queries between two corners. False if they are too far apart.
    fn list_box(&self, _corners: [[T; 3]; 2], _item: i64, _runs: &mut Vec<Run>) -> bool {
        false
    }
}

/// A [`super::Space`] on the CPU.
pub trait HostSpace<T: Real>: Sync {
    /// With `halves`, only those that are needed to find one of each pair and its mirror.
    fn views(&self, _query: &Query<T>, _halves: bool) -> u32 {
        1
    }

    /// Starts loading what the other methods read of a query.
    fn prepare(&self, _index: usize) {}

    /// Moves a query from where it is to one of its views.
    fn look(&self, _view: u32, _query: &mut Query<T>) {}

    /// The vectors of a periodic box that lie between a query and a point, as both were given.
    fn shift_to(&self, _query: &Query<T>, _index: usize) -> [i32; 3] {
        [0; 3]
    }

    /// Decides on a hit whose measure is above `Space::certain`.
    fn confirm(&self, query: &Query<T>, measure: T, index: usize) -> bool;

    /// Moves the hits that it accepts to the front, and returns their number. Each space gets its own
    /// copy of this loop, with `confirm` inlined.
    fn retain_confirmed(
        &self,
        query: &Query<T>,
        (records, certain): (&[Record<T>], T),
        slots: &mut [u32],
    ) -> usize {
        let confirms = |slot: usize| {
            let measure = Metric::L2.measure(point_of(&records[slot]), query.point);
            measure <= certain || self.confirm(query, measure, index_of(&records[slot]) as usize)
        };
        retain(slots, confirms).len()
    }
}

#[inline(always)]
fn retain(slots: &mut [u32], keeps: impl Fn(usize) -> bool) -> &mut [u32] {
    let mut kept = 0;
    for i in 0..slots.len() {
        let slot = slots[i];
        slots[kept] = slot;
        kept += usize::from(keeps(slot as usize));
    }
    &mut slots[..kept]
}
