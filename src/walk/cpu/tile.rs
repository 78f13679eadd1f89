//! The inner loop for queries that lie close together: their candidates are listed once, and copied
//! by axis. Each query then tests whole vectors, with no run to find and no branch to mispredict.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice_mut};

use super::scan::{Test, group_at};
use super::{NO_SLOT, Query, Run};
use crate::cpu::{LANES, Vectors, make_room, with_vectors};
use crate::points::Real;
use crate::walk::records::{GROUP, HostRecords};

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
        let mut axes = self.axes.each_mut().map(|all| column(all, room));
        let [slots, indices] = self.labels.each_mut().map(|all| column(all, room));
        column(&mut self.hits, room);
        with_vectors(
            #[inline(always)]
            |vectors| {
                let mut start = 0;
                for &[begin, end] in runs {
                    for first in (begin..end).step_by(GROUP as usize) {
                        let place = start + (first - begin) as usize;
                        let places = place..place + GROUP as usize;
                        let columns = vectors.transposed(group_at(records, first).each_ref());
                        for (axis, values) in axes.iter_mut().zip(&columns) {
                            axis[places.clone()].copy_from_slice(values);
                        }
                        let own: [u32; GROUP as usize] = std::array::from_fn(|i| first + i as u32);
                        slots[places.clone()].copy_from_slice(&own);
                        indices[places].copy_from_slice(&columns[3].map(|it| it.bits() as u32));
                    }
                    start += (end - begin) as usize;
                }
            },
        );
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
        self.scan(query, test, |_, _, _, _| {})
    }

    pub fn collect(&mut self, query: &Query<T>, test: Test<T>, label: Label) -> &mut [u32] {
        let mut hits = std::mem::take(&mut self.hits);
        let (labels, all) = (&self.labels[label as usize][..self.vectors], cast_slice_mut(&mut hits));
        let found = self.scan(
            query,
            test,
            #[inline(always)]
            move |vectors, number, mask, found| {
                let room = all[found..].first_chunk_mut().expect("a spare vector");
                vectors.compress(&labels[number].0, mask, room);
            },
        );
        self.hits = hits;
        &mut cast_slice_mut(&mut self.hits)[..found]
    }

    /// Counts the hits. `take` is given each vector's number and mask, and the hits before it.
    #[inline(always)]
    fn scan(
        &self,
        query: &Query<T>,
        test: Test<T>,
        mut take: impl FnMut(Vectors, usize, u16, usize),
    ) -> usize {
        let Range { start, end } = match query.own_slot {
            NO_SLOT => 0..query.first_slot,
            own => own..own + 1,
        };
        test.specialized(
            #[inline(always)]
            move |vectors, test| {
                let [x, y, z] = self.axes.each_ref().map(|all| &all[..self.vectors]);
                let (slots, mut found) = (&self.labels[Label::Slot as usize][..self.vectors], 0);
                for number in 0..self.vectors {
                    let mut mask = test.hits(vectors, [&x[number].0, &y[number].0, &z[number].0]);
                    if start != end {
                        mask &= vectors.outside(&slots[number].0, start, end - start);
                    }
                    take(vectors, number, mask as u16, found);
                    found += mask.count_ones() as usize;
                }
                found
            },
        )
    }
}
