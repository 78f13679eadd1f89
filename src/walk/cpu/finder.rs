//! Finding the hits of one thread's queries: in a tile, one by one, or in the notes of a count.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::scan::{Coordinate, Scanner};
use super::tile::{Label, Tile};
use super::{HostWalk, NO_SLOT, Query, Run, retain};
use crate::points::is_finite;

/// Fewer queries do not repay a tile's copy.
const FEWEST_IN_TILE: usize = 4;
/// The most queries of a tile, by its length along x in cells. A longer one has more candidates.
const TILE_SHAPES: [(usize, f64); 2] = [(16, 4.0), (128, 0.5)];
/// More would leave the second-level cache.
const MAX_CANDIDATES: usize = 1 << 15;

/// One thread's part in a walk.
pub struct Finder<'a, T: Coordinate> {
    walk: &'a HostWalk<'a, T>,
    scanner: Scanner,
    runs: Vec<Run>,
    tile: Tile<T>,
    /// The positions that the last try at a tile decided on, and whether they are in it.
    decided: Range<usize>,
    is_tiled: bool,
    /// No tile goes past this position.
    end: usize,
    /// What a count noted of this query and the following ones: masks, or for each view its number,
    /// that of its hits, and their slots. It notes nothing of a trusted tile, which is as fast to test.
    pub(super) notes: &'a [u32],
    /// The number of this query's hits, if they are in `notes`.
    pub(super) noted: Option<usize>,
}

impl<'a, T: Coordinate> Finder<'a, T> {
    pub(super) fn new(walk: &'a HostWalk<'a, T>, end: usize) -> Self {
        let (scanner, runs, tile, decided) = Default::default();
        Self { walk, scanner, runs, tile, decided, is_tiled: false, end, notes: &[], noted: None }
    }

    /// For another task, which ends at the position `end`.
    pub fn restart(&mut self, end: usize) {
        (self.end, self.decided, self.noted) = (end, 0..0, None);
    }

    /// Whether the tile holds a view's candidates. Hits are in the same order either way, so it does
    /// not matter where tasks begin.
    #[inline(always)]
    fn is_in_tile(&mut self, query: &Query<T>) -> bool {
        let Some(cell) = self.walk.cell_width else { return false };
        if query.view > 0 || query.is_lumped {
            return false;
        }
        if !self.decided.contains(&query.position) {
            self.start_tile(query, cell);
        }
        self.is_tiled
    }

    #[inline(always)]
    fn is_in_trusted_tile(&mut self, query: &Query<T>) -> bool {
        self.walk.trusts_tiles() && self.is_in_tile(query)
    }

    #[inline(always)]
    fn start_tile(&mut self, first: &Query<T>, cell: T) {
        (self.decided, self.is_tiled) = (first.position..first.position + 1, false);
        // Where points are sparse, this one look is all that tiles cost.
        let last = first.position + FEWEST_IN_TILE - 1;
        if last < self.end {
            let (point, most) =
                (self.walk.place_at(last).0, [T::of(TILE_SHAPES[0].1) * cell, cell, cell]);
            if (0..3).fold(true, |all, axis| {
                all & ((point[axis] - first.point[axis]).abs() <= most[axis])
            }) {
                self.load_tile(first, cell);
            }
        }
    }

    fn load_tile(&mut self, first: &Query<T>, cell: T) {
        let (walk, mut corners) = (self.walk, [first.point; 2]);
        for (most, length) in TILE_SHAPES {
            let sides = [T::of(length) * cell, cell, cell];
            while self.decided.end < self.end.min(first.position + most) {
                let (point, item) = walk.place_at(self.decided.end);
                let ([mut low, mut high], mut fits) = (corners, item == first.item);
                for axis in 0..3 {
                    // A NaN is taken, and so does not fit.
                    low[axis] = if low[axis] < point[axis] { low[axis] } else { point[axis] };
                    high[axis] = if high[axis] > point[axis] { high[axis] } else { point[axis] };
                    fits &= high[axis] - low[axis] <= sides[axis];
                }
                if !fits {
                    break;
                }
                (corners, self.decided.end) = ([low, high], self.decided.end + 1);
            }
        }
        self.runs.clear();
        if self.decided.len() < FEWEST_IN_TILE
            || !walk.source.list_box(corners, first.item, &mut self.runs)
        {
            return;
        }
        let mut length = 0;
        for [begin, end] in &mut self.runs {
            // The upper bounds are for a damaged table.
            *end = (*end).min(walk.records.count as u32);
            *begin = (*begin).max(first.first_slot).min(*end);
            length += (*end - *begin) as usize;
        }
        self.is_tiled = length <= walk.budget.min(MAX_CANDIDATES);
        if self.is_tiled {
            self.tile.load(&walk.records, &self.runs, length, first.item);
        }
    }

    /// The indices of the neighbours, if there is a shorter way to them than [`Self::visit`].
    #[inline(always)]
    pub(super) fn indices(&mut self, query: &Query<T>) -> Option<&[u32]> {
        let test = self.walk.test(query);
        self.is_in_trusted_tile(query)
            .then(|| &*self.tile.collect(query, (test, None), Label::Index).0)
    }

    #[inline(always)]
    fn collect_in_tile(&mut self, query: &Query<T>) -> &[u32] {
        let walk = self.walk;
        if walk.trusts_tiles() {
            return self.tile.collect(query, (walk.test(query), None), Label::Slot).0;
        }
        let (hits, has_doubt) =
            self.tile.collect(query, (walk.test(query), Some(walk.certain)), Label::Slot);
        let kept = walk.filter_with(query, hits, has_doubt);
        &hits[..kept]
    }

    /// Calls `take` with the number and the slots of each view that has neighbours, while it
    /// returns true.
    #[inline(always)]
    pub fn visit(&mut self, query: &Query<T>, mut take: impl FnMut(u32, &[u32]) -> bool) {
        let (mut left, mut view) =
            (self.noted.take().filter(|_| !self.is_in_trusted_tile(query)), 0);
        let views = if left.is_some() { 0 } else { self.walk.views(query) };
        let mut goes_on = true;
        // One call of `take`, so that it is inlined once.
        loop {
            let (number, slots) = match &mut left {
                Some(0) => return,
                Some(left) => self.replay(left),
                None if view == views || !goes_on => return,
                None => {
                    view += 1;
                    (view - 1, self.collect(query, view - 1))
                }
            };
            goes_on = goes_on && (slots.is_empty() || take(number, slots));
        }
    }

    fn replay(&mut self, left: &mut usize) -> (u32, &[u32]) {
        if self.walk.notes_masks() {
            let found = std::mem::take(left);
            self.notes = self.scanner.replay(self.notes, found);
            return (0, &self.scanner.hits[..found]);
        }
        let (view, slots);
        (view, (slots, self.notes)) =
            (self.notes[0], self.notes[2..].split_at(self.notes[1] as usize));
        *left -= slots.len();
        (view, slots)
    }

    /// The slots of one view's neighbours.
    pub(super) fn collect(&mut self, query: &Query<T>, view: u32) -> &[u32] {
        let query = &*self.walk.looking_from(query, view);
        if self.is_in_tile(query) {
            return self.collect_in_tile(query);
        }
        self.list(query);
        if self.is_past_budget() {
            self.walk.was_crowded.store(true, Relaxed);
            return &[];
        }
        self.collect_listed(query)
    }

    /// The neighbours of a query that has one view, or `None` if it is crowded.
    pub(super) fn collect_unless_crowded(&mut self, query: &Query<T>) -> Option<&[u32]> {
        if !is_finite(query.point) {
            return Some(&[]);
        }
        if self.is_in_tile(query) {
            return Some(self.collect_in_tile(query));
        }
        self.list(query);
        (!self.is_past_budget()).then(|| self.collect_listed(query))
    }

    /// The neighbours in one run, for a sink that chooses its own.
    #[inline(always)]
    pub fn collect_in(&mut self, query: &Query<T>, run: Run) -> &[u32] {
        let walk = self.walk;
        let found = self.scanner.scan::<T, true>(&walk.records, &[run], walk.test(query));
        let mut hits = &mut self.scanner.hits[..found];
        if (run[0]..run[1]).contains(&query.own_slot) {
            hits = retain(hits, |slot| slot != query.own_slot as usize);
        }
        let kept = if walk.must_filter { walk.filter(query, hits) } else { hits.len() };
        &hits[..kept]
    }

    #[inline(always)]
    fn collect_listed(&mut self, query: &Query<T>) -> &[u32] {
        let walk = self.walk;
        let found = self.scanner.scan::<T, true>(&walk.records, &self.runs, walk.test(query));
        let hits = &mut self.scanner.hits[..found];
        let kept = if walk.must_filter { walk.filter(query, hits) } else { found };
        &hits[..kept]
    }

    #[inline(always)]
    fn is_past_budget(&self) -> bool {
        let lengths = self.runs.iter().map(|run| run[1].saturating_sub(run[0]) as usize);
        self.walk.budget < usize::MAX && lengths.sum::<usize>() > self.walk.budget
    }

    #[inline(always)]
    fn list(&mut self, query: &Query<T>) {
        let (walk, runs) = (self.walk, &mut self.runs);
        runs.clear();
        walk.source.list(query, runs);
        if query.first_slot > 0 {
            let mut kept = 0;
            for run in 0..runs.len() {
                runs[kept] = [runs[run][0].max(query.first_slot), runs[run][1]];
                kept += usize::from(runs[kept][0] < runs[kept][1]);
            }
            runs.truncate(kept);
        } else if query.own_slot != NO_SLOT
            && let Some(run) =
                runs.iter().position(|run| (run[0]..run[1]).contains(&query.own_slot))
        {
            let after = [query.own_slot + 1, std::mem::replace(&mut runs[run][1], query.own_slot)];
            runs.insert(run + 1, after);
        }
    }

    /// The number of neighbours. `take` is given some more of them, as their number and their notes
    /// in two parts, and returns whether to go on.
    #[inline(always)]
    pub(super) fn count(
        &mut self,
        query: &Query<T>,
        mut take: impl FnMut(usize, [&[u32]; 2]) -> bool,
    ) -> usize {
        if self.is_in_trusted_tile(query) {
            let found = self.tile.count(query, self.walk.test(query));
            take(found, [&[], &[]]);
            return found;
        }
        if self.walk.notes_masks() && is_finite(query.point) {
            self.list(query);
            let (records, test) = (&self.walk.records, self.walk.test(query));
            let found = self.scanner.scan::<T, false>(records, &self.runs, test);
            take(found, [&[], &self.scanner.hits[..self.scanner.notes]]);
            return found;
        }
        let mut found = 0;
        self.visit(query, |view, slots| {
            found += slots.len();
            take(slots.len(), [&[view, slots.len() as u32], slots])
        });
        found
    }
}
