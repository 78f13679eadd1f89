//! The inner loop for queries that lie close together: their candidates are listed once, and copied
//! by axis. Each query then tests whole vectors, with no run to find and no branch to mispredict.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::scan::{Test, group_at};
use super::{NO_SLOT, Query, Run};
use crate::cpu::{LANES, Vectors, make_room, prefetch_row, with_vectors};
use crate::points::Real;
use crate::walk::records::{GROUP, HostRecords, Record};

/// No load of these crosses a cache line.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Lanes<V>([V; LANES]);

// SAFETY: it is an array of plain values.
unsafe impl<V: Pod> Zeroable for Lanes<V> {}
// SAFETY: `V` has 4 or 8 bytes here, so the alignment adds no padding.
unsafe impl<V: Pod> Pod for Lanes<V> {}

/// Grows a column to at least `vectors`, and gives its elements.
#[inline(always)]
fn column<V: Pod>(all: &mut Vec<Lanes<V>>, vectors: usize) -> &mut [V] {
    const { assert!(size_of::<Lanes<V>>() == LANES * size_of::<V>()) };
    if all.len() < vectors {
        make_room(all, 2 * vectors);
        all.resize(2 * vectors, Lanes::zeroed());
    }
    cast_slice_mut(&mut all[..vectors])
}

/// What names a hit.
#[derive(Clone, Copy)]
pub enum Label {
    Slot,
    Index,
}

/// The candidates of some queries, in the order of their runs.
#[derive(Default)]
pub struct Tile<T> {
    /// NaN for a point of another batch item, and after the last candidate.
    axes: [Vec<Lanes<T>>; 3],
    /// By [`Label`].
    labels: [Vec<Lanes<u32>>; 2],
    vectors: usize,
    hits: Vec<Lanes<u32>>,
}

impl<T: Real> Tile<T> {
    /// The runs lie within the records, and hold `length` slots.
    pub fn load(&mut self, records: &HostRecords<T>, runs: &[Run], length: usize, item: i64) {
        self.vectors = length.div_ceil(LANES);
        // A run's last group is copied whole.
        let room = self.vectors + 1;
        let [x, y, z] = self.axes.each_mut().map(|all| column(all, room));
        let [slots, indices] = self.labels.each_mut().map(|all| column(all, room));
        column(&mut self.hits, room);
        with_vectors(
            #[inline(always)]
            |vectors| copy_runs(vectors, records.records, runs, [x, y, z], [slots, indices]),
        );
        let mut axes = [x, y, z];
        axes.iter_mut().for_each(|axis| axis[length..][..LANES].fill(T::nan()));
        if !records.items.is_empty() {
            for (place, &slot) in slots[..length].iter().enumerate() {
                if records.items[slot as usize] != item {
                    axes.iter_mut().for_each(|axis| axis[place] = T::nan());
                }
            }
        }
    }

    pub fn count(&self, query: &Query<T>, test: Test<T>) -> usize {
        test.specialized(
            #[inline(always)]
            |vectors, test| self.scan(vectors, (hidden(query), test), None, None).0,
        )
    }

    /// Also returns whether there is a hit with a measure above `certain`.
    #[inline(always)]
    pub fn collect(
        &mut self,
        query: &Query<T>,
        (test, certain): (Test<T>, Option<T>),
        label: Label,
    ) -> (&mut [u32], bool) {
        let mut hits = std::mem::take(&mut self.hits);
        let (found, has_doubt) = test.specialized(
            #[inline(always)]
            |vectors, test| {
                let list = Some((label, cast_slice_mut(&mut hits)));
                self.scan(vectors, (hidden(query), test), certain, list)
            },
        );
        self.hits = hits;
        (&mut cast_slice_mut(&mut self.hits)[..found], has_doubt)
    }

    /// Counts the hits, and lists their labels if it is given room.
    #[inline(always)]
    fn scan(
        &self,
        vectors: Vectors,
        (hidden, test): (Range<u32>, Test<T>),
        certain: Option<T>,
        mut list: Option<(Label, &mut [u32])>,
    ) -> (usize, bool) {
        let [x, y, z] = self.axes.each_ref().map(|all| &all[..self.vectors]);
        let [slots, labels] = [Label::Slot, list.as_ref().map_or(Label::Slot, |it| it.0)]
            .map(|label| &self.labels[label as usize][..self.vectors]);
        let (mut found, mut doubtful) = (0, 0);
        for number in 0..x.len() {
            let ([x, y, z], [u, v, w]) = ([&x[number].0, &y[number].0, &z[number].0], test.centre);
            let offset = |i: usize| [x[i] - u, y[i] - v, z[i] - w];
            let mut mask = test.hits::<LANES>(vectors, offset);
            if !hidden.is_empty() {
                mask &= vectors.outside(&slots[number].0, hidden.start, hidden.end - hidden.start);
            }
            if let Some(limit) = certain {
                doubtful |= mask & !Test { limit, ..test }.hits::<LANES>(vectors, offset);
            }
            if let Some((_, hits)) = &mut list {
                let room = hits[found..].first_chunk_mut().expect("a spare vector");
                vectors.compress(&labels[number].0, mask as u16, room);
            }
            found += mask.count_ones() as usize;
        }
        (found, doubtful != 0)
    }
}

#[inline(always)]
fn copy_runs<T: Real>(
    vectors: Vectors,
    records: &[Record<T>],
    runs: &[Run],
    axes: [&mut [T]; 3],
    labels: [&mut [u32]; 2],
) {
    const WIDTH: usize = GROUP as usize;
    // With one length, one check serves them all.
    let room = axes[0].len();
    let ([x, y, z], [slots, indices]) =
        (axes.map(|it| &mut it[..room]), labels.map(|it| &mut it[..room]));
    let mut start = 0;
    for &[begin, end] in runs {
        for first in (begin..end).step_by(WIDTH) {
            let place = start + (first - begin) as usize;
            let (columns, own) =
                vectors.unpack(group_at(records, first).each_ref(), [T::zero(); 3]);
            x[place..][..WIDTH].copy_from_slice(&columns[0]);
            y[place..][..WIDTH].copy_from_slice(&columns[1]);
            z[place..][..WIDTH].copy_from_slice(&columns[2]);
            indices[place..][..WIDTH].copy_from_slice(&own);
            slots[place..][..WIDTH].copy_from_slice(&from_fn::<_, WIDTH, _>(|i| first + i as u32));
        }
        // The next tile goes on along the same rows.
        prefetch_row(records, end as usize + 4, 16);
        start += (end - begin) as usize;
    }
}

/// The slots that a query excludes.
#[inline(always)]
fn hidden<T>(query: &Query<T>) -> Range<u32> {
    match query.own_slot {
        NO_SLOT => 0..query.first_slot,
        own => own..own + 1,
    }
}
