//! The first neighbours of each query, without reading its whole ball: a walk enters the most
//! promising box first, and none that cannot improve the row.

use anyhow::Result;
use tch::Device;

use super::Tree;
use super::node::{FAN_OUT, FAN_OUT_BITS, MAX_LEVELS};
use super::runs::{HostTree, children_where};
use crate::cpu::{make_room, vectorized};
use crate::cuda::{Program, kernel_struct};
use crate::points::{is_finite, with_real};
use crate::walk::cpu::{Coordinate, Finder, HostWalk, Query, Runs, keep_least};
use crate::walk::cuda::{KeptRows, MANY_WARPS, QueryKeys, program, sink};
use crate::walk::{Keeping, Order, Space, Walk};

kernel_struct! {
    struct Descend {
        rows: KeptRows,
    }
}

sink!(Descend, "descend_tree" in "tree/descend.cu", splits: false, samples: &[
    &[32, 2, 0, 0, 0, 0, 0],
    &[32, 2, 1, 2, 0, 11, 0],
    &[64, 1, 1, 0, 0, 12, 1],
]);

kernel_struct! {
    struct Together {
        rows: KeptRows,
    }
}

sink!(Together, "descend_together" in "tree/together.cu", splits: false, samples: &[
    &[32, 2, 0, 0, 0, 8 * 16, 0],
    &[64, 1, 1, 2, 0, 8 + 3, 1],
    &[32, 2, 0, 0, 0, 8 * 4, 0],
    &[32, 2, 0, 0, 0, 8 * 8, 0],
    &[32, 2, 0, 0, 0, 8 * 32, 0],
    &[32, 2, 0, 0, 0, 8 * 64, 0],
    &[64, 2, 0, 0, 0, 8 * 16, 0],
    &[64, 2, 0, 0, 0, 8 * 32, 0],
]);

/// Fewer queries than this would leave a GPU idle if each had only a lane.
const MANY_QUERIES: usize = 1 << 14;
/// With more points for each query, those of a warp share too few leaves.
const MAX_POINTS_PER_QUERY: usize = 8;
/// The bytes of measures that a lane has registers for.
const MAX_ROW_BYTES: usize = 256;

pub fn programs<P: Space>() -> [Program; 3] {
    [program::<Tree, P, QueryKeys>(), program::<Tree, P, Descend>(), program::<Tree, P, Together>()]
}

/// Fills all the rows that are open.
pub fn descend(walk: &Walk<Tree, impl Space>, keeping: &mut Keeping) -> Result<()> {
    let (points, queries) = (walk.points(), walk.query_count());
    if points.device == Device::Cpu {
        return with_real!(points, descend_on_cpu(walk, keeping));
    }
    let places = if keeping.k == 2 { 4 } else { keeping.k.next_power_of_two() };
    let are_close = queries >= MANY_QUERIES.max(points.count / MAX_POINTS_PER_QUERY);
    if are_close && places * points.kind.elt_size_in_bytes() <= MAX_ROW_BYTES {
        return walk.take_turn(keeping, true, |rows| Together { rows }, (places as u32, 1));
    }
    let is_long = keeping.k > FAN_OUT;
    walk.take_turn(keeping, true, |rows| Descend { rows }, (is_long.into(), MANY_WARPS))
}

fn descend_on_cpu<T: Coordinate>(
    walk: &Walk<Tree, impl Space>,
    keeping: &mut Keeping,
) -> Result<()> {
    let host = HostWalk::<T>::new(walk)?;
    let (tree, order) = (walk.source().on_host(host.ball)?, keeping.order);
    let are_points = !walk.has_queries();
    host.take_turn(keeping, |query, finder, best: &mut Best<T>, row| {
        best.reset(row.length(), row.needed(), order);
        if is_finite(query.point) && host.records.count > 0 {
            let home = (order == Order::Distance)
                .then(|| if are_points { query.position / FAN_OUT } else { tree.home_leaf(query) });
            tree.descend((&host, finder), query, home, best);
        }
        let is_truncated = best.found > row.length();
        row.write(best.in_order(), is_truncated);
    })
}

impl<T: Coordinate> HostTree<'_, T> {
    /// Where the query would be stored. Its points give a close bound before any box is tested.
    fn home_leaf(&self, query: &Query<T>) -> usize {
        let key = self.bucket(query);
        self.leaf_keys[1..].partition_point(|&first| first <= key)
    }

    fn descend(
        &self,
        (walk, finder): (&HostWalk<T>, &mut Finder<T>),
        query: &Query<T>,
        home: Option<usize>,
        best: &mut Best<T>,
    ) {
        vectorized(
            #[inline(always)]
            || {
                let mut measures = [[T::zero(); FAN_OUT]; MAX_LEVELS];
                // For each level, the boxes that have not been entered.
                let mut waiting = [0; MAX_LEVELS];
                let (mut level, mut number, mut leaf) = (self.top_level, 0, home);
                waiting[level] = self.test(&self.levels[level][0], query, &mut measures[level]);
                loop {
                    if let Some(leaf) = leaf {
                        let first = (leaf as u32) << FAN_OUT_BITS;
                        let within = Query { limit: best.limit(query.limit), ..*query };
                        for &slot in finder.collect_in(&within, [first, first + FAN_OUT as u32]) {
                            best.take(walk.neighbor(slot, query));
                        }
                        best.settle();
                    }
                    leaf = loop {
                        if let Some(home) = home.filter(|it| level == 0 && it / FAN_OUT == number) {
                            waiting[0] &= !(1 << (home % FAN_OUT));
                        }
                        let lowest = self.levels[level].get(number).map(|node| &node.lowest);
                        let child = lowest.and_then(|lowest| {
                            best.next_box(&measures[level], lowest, &mut waiting[level])
                        });
                        let Some(child) = child else {
                            if level == self.top_level {
                                return;
                            }
                            (level, number) = (level + 1, number / FAN_OUT);
                            continue;
                        };
                        if level == 0 {
                            break Some(number * FAN_OUT + child);
                        }
                        (level, number) = (level - 1, number * FAN_OUT + child);
                        if let Some(node) = self.levels[level].get(number) {
                            waiting[level] = self.test(node, query, &mut measures[level]);
                        }
                    };
                }
            },
        )
    }
}

/// Up to this length, a row is kept in order by insertion.
const SHORT_ROW: usize = 32;

/// The first neighbours of one query so far.
struct Best<T: Coordinate> {
    /// A short row's are in order. A long row's are unordered, and include those not yet dropped.
    keys: Vec<T::Key>,
    length: usize,
    needed: usize,
    order: Order,
    /// The number of neighbours, or a lower bound that is enough for the row.
    found: usize,
    /// Only what precedes it can still be kept.
    worst: (T, u32),
}

impl<T: Coordinate> Default for Best<T> {
    fn default() -> Self {
        Self {
            keys: vec![],
            length: 0,
            needed: 0,
            order: Order::Index,
            found: 0,
            worst: (T::zero(), 0),
        }
    }
}

impl<T: Coordinate> Best<T> {
    fn reset(&mut self, length: usize, needed: usize, order: Order) {
        self.keys.clear();
        (self.length, self.needed, self.order, self.found) = (length, needed, order, 0);
        self.worst = (T::infinity(), u32::MAX);
    }

    #[inline(always)]
    fn key(&self, (measure, index): (T, u32)) -> T::Key {
        if self.order == Order::Index {
            T::key_by_index(measure, index)
        } else {
            T::key(measure, index)
        }
    }

    #[inline(always)]
    fn neighbor(&self, key: T::Key) -> (T, u32) {
        if self.order == Order::Index { T::of_key_by_index(key) } else { T::of_key(key) }
    }

    /// No point of a greater measure matters.
    #[inline(always)]
    fn limit(&self, of_ball: T) -> T {
        let is_bound = self.order == Order::Distance && self.found >= self.needed;
        if is_bound && self.worst.0 < of_ball { self.worst.0 } else { of_ball }
    }

    #[inline(always)]
    fn take(&mut self, neighbor: (T, u32)) {
        self.found += 1;
        let key = self.key(neighbor);
        if key >= self.key(self.worst) {
            return;
        }
        make_room(&mut self.keys, 1);
        if self.length > SHORT_ROW {
            return self.keys.push(key);
        }
        if self.keys.len() < self.length {
            self.keys.push(key);
        }
        let mut place = self.keys.len() - 1;
        while place > 0 && key < self.keys[place - 1] {
            self.keys[place] = self.keys[place - 1];
            place -= 1;
        }
        self.keys[place] = key;
        if let Some(&last) = self.keys.get(self.length - 1) {
            self.worst = self.neighbor(last);
        }
    }

    /// Drops what a long row has no room for, once that is worth the time.
    #[inline(always)]
    fn settle(&mut self) {
        let spare = if self.worst.1 == u32::MAX { 0 } else { self.length / 2 };
        if self.length > SHORT_ROW && self.keys.len() >= self.length + spare {
            let last = *self.keys.select_nth_unstable(self.length - 1).1;
            self.keys.truncate(self.length);
            self.worst = self.neighbor(last);
        }
    }

    /// Takes from `waiting` the most promising box that can improve the row.
    #[inline(always)]
    fn next_box(
        &self,
        measures: &[T; FAN_OUT],
        lowest: &[u32; FAN_OUT],
        waiting: &mut u32,
    ) -> Option<usize> {
        if *waiting == 0 {
            return None;
        }
        let (measure, index) = self.worst;
        if self.found >= self.needed {
            *waiting &= match self.order {
                Order::Index => children_where(|it| lowest[it] < index),
                Order::Distance => children_where(|it| {
                    (measures[it] < measure) | (measures[it] == measure) & (lowest[it] < index)
                }),
            };
        }
        let least = |rank: &dyn Fn(usize) -> u32| {
            let ranked = |child: usize| {
                let is_gone = u32::from(*waiting & 1 << child == 0).wrapping_neg();
                rank(child) & !(FAN_OUT as u32 - 1) | child as u32 | is_gone
            };
            (0..FAN_OUT).map(ranked).fold(u32::MAX, u32::min)
        };
        let least = match self.order {
            Order::Index => least(&|child| lowest[child] << 1),
            Order::Distance => {
                least(&|child| (measures[child].bits() >> (8 * size_of::<T>() - 32)) as u32)
            }
        };
        let child = (least != u32::MAX).then_some(least as usize % FAN_OUT)?;
        *waiting &= !(1 << child);
        Some(child)
    }

    /// As keys by measure, whatever the order.
    fn in_order(&mut self) -> &[T::Key] {
        if self.length > SHORT_ROW {
            keep_least(&mut self.keys, self.length);
        }
        if self.order == Order::Index {
            for key in &mut self.keys {
                let (measure, index) = T::of_key_by_index(*key);
                *key = T::key(measure, index);
            }
        }
        &self.keys
    }
}
