//! Some queries that go through the tree together, on the CPU. A node's children are tested
//! against their hull, and a box that passes against each query. Every test is 32 wide.
//!
//! `kernels/tree/packet.cuh` and `together.cu` do the same on the GPU.

use std::array::from_fn;

use super::best::{Best, bits_of};
use super::curve::folded;
use super::node::{FAN_OUT, MAX_LEVELS, NO_INDEX, Node, greater, lesser};
use super::runs::{Boxes, HostTree, bits_where, least_of, measure_gaps, measure_offsets};
use crate::cpu::vectorized;
use crate::points::{Real, is_finite};
use crate::walk::Order;
use crate::walk::cpu::{Coordinate, HostWalk, Query, Runs};
use crate::walk::records::index_of;

type Wide<T> = [T; FAN_OUT];

const GONE: u32 = u32::MAX;

/// 31 bits that never fall as a measure rises.
#[inline(always)]
fn rank_of<T: Real>(measure: T) -> u32 {
    (measure.bits() >> (8 * size_of::<T>() - 32)) as u32
}

/// A node's children that have not been offered yet.
#[derive(Clone, Copy)]
struct Waiting {
    /// Of the measure from the hull, or of the lowest index.
    ranks: Wide<u32>,
    /// What orders them, above the child's number.
    turns: Wide<u32>,
}

/// What each query can still use: a measure of at most `limit` that is either below `clear` or has
/// an index below `index`.
struct Bounds<T> {
    limit: Wide<T>,
    clear: Wide<T>,
    index: Wide<u32>,
}

impl<T: Real> Bounds<T> {
    #[inline(always)]
    fn admit(&self, lane: usize, measure: T, index: u32) -> bool {
        (measure <= self.limit[lane]) & ((measure < self.clear[lane]) | (index < self.index[lane]))
    }
}

pub struct Packet<'a, T: Coordinate> {
    walk: &'a HostWalk<'a, T>,
    tree: &'a HostTree<'a, T>,
    order: Order,
    queries: Vec<Query<T>>,
    best: Vec<Best<T>>,
    points: [Wide<T>; 3],
    items: Wide<u32>,
    bounds: Bounds<T>,
    /// A bit for each query that can have neighbours.
    active: u32,
}

impl<'a, T: Coordinate> Packet<'a, T> {
    pub fn new(walk: &'a HostWalk<'a, T>, tree: &'a HostTree<'a, T>, order: Order) -> Self {
        let (zeros, items) = ([T::zero(); FAN_OUT], [0; FAN_OUT]);
        let bounds = Bounds { limit: zeros, clear: zeros, index: items };
        let (queries, best) = (Vec::with_capacity(FAN_OUT), Vec::with_capacity(FAN_OUT));
        Self { walk, tree, order, queries, best, points: [zeros; 3], items, bounds, active: 0 }
    }

    #[inline(always)]
    pub fn add(&mut self, query: Query<T>, length: usize, needed: usize) {
        let lane = self.queries.len();
        if lane == self.best.len() {
            self.best.push(Best::new(self.order));
        }
        self.best[lane].reset(length, needed);
        (0..3).for_each(|axis| self.points[axis][lane] = query.point[axis]);
        self.items[lane] = folded(query.item);
        let Bounds { limit, clear, index } = &mut self.bounds;
        (limit[lane], clear[lane], index[lane]) = (query.limit, T::zero(), NO_INDEX);
        self.active |= u32::from(is_finite(query.point) && query.limit >= T::zero()) << lane;
        self.queries.push(query);
    }

    /// Each query's row. The packet is then empty.
    pub fn finish(&mut self) -> &mut [Best<T>] {
        self.queries.clear();
        self.active = 0;
        &mut self.best
    }

    /// With `are_points`, a query's position is its slot.
    pub fn descend(&mut self, are_points: bool) {
        if self.active == 0 || self.walk.records.count == 0 {
            return;
        }
        // The leaf where the middle query would be stored gives a close bound before any box is tested.
        let middle = bits_of(self.active).nth(self.active.count_ones() as usize / 2);
        let home = middle.filter(|_| self.order == Order::Distance).map(|lane| {
            let query = &self.queries[lane];
            if are_points {
                return query.position / FAN_OUT;
            }
            let key = self.tree.bucket(query);
            self.tree.leaf_keys[1..].partition_point(|&first| first <= key)
        });
        vectorized(
            #[inline(always)]
            || self.descend_from(home),
        );
    }

    #[inline(always)]
    fn descend_from(&mut self, home: Option<usize>) {
        let (tree, hull) = (self.tree, self.hull());
        let mut waiting = [Waiting { ranks: [GONE; FAN_OUT], turns: [0; FAN_OUT] }; MAX_LEVELS];
        let (mut level, mut number) = (tree.top_level, 0);
        let (mut leaf, mut entering) = (home.map(|home| (home, self.active)), self.active);
        loop {
            if let Some((leaf, lanes)) = leaf {
                self.read_leaf(leaf, lanes);
            }
            let needs = self.needs();
            let highest = !least_of(|it| !needs[it]);
            leaf = loop {
                // Only a damaged tree lacks the node.
                let Some(node) = tree.levels[level].get(number) else { return };
                let own = &mut waiting[level];
                if entering != 0 {
                    let lanes = std::mem::take(&mut entering);
                    let neediest = least_of(|it| {
                        !needs[it] & !(FAN_OUT as u32 - 1)
                            | it as u32
                            | u32::from(lanes & 1 << it == 0).wrapping_neg()
                    });
                    self.test_children(node, &hull, neediest as usize % FAN_OUT, own);
                }
                let turn_of =
                    |it: usize| own.turns[it] | u32::from(own.ranks[it] > highest).wrapping_neg();
                let turn = least_of(turn_of);
                if turn == GONE && level == tree.top_level {
                    return;
                } else if turn == GONE {
                    (level, number) = (level + 1, number / FAN_OUT);
                    continue;
                }
                let child = turn as usize % FAN_OUT;
                own.ranks[child] = GONE;
                let (lanes, below) = (self.wanting(node, child), number * FAN_OUT + child);
                if lanes != 0 && level > 0 {
                    (level, number, entering) = (level - 1, below, lanes);
                } else if lanes != 0 && home != Some(below) {
                    break Some((below, lanes));
                }
            };
        }
    }

    /// The corners around the active queries, and the range of their items.
    #[inline(always)]
    fn hull(&self) -> ([[T; 3]; 2], [u32; 2]) {
        let (mut low, mut high, mut items) =
            ([T::infinity(); 3], [T::neg_infinity(); 3], [u32::MAX, 0]);
        for lane in bits_of(self.active) {
            low = from_fn(|axis| lesser(low[axis], self.points[axis][lane]));
            high = from_fn(|axis| greater(high[axis], self.points[axis][lane]));
            items = [items[0].min(self.items[lane]), items[1].max(self.items[lane])];
        }
        ([low, high], items)
    }

    /// For each query, the highest rank of a box that it can use.
    #[inline(always)]
    fn needs(&self) -> Wide<u32> {
        let mut needs = match self.order {
            Order::Index => from_fn(|it| self.bounds.index[it].min(1 << 30) << 1),
            Order::Distance => from_fn(|it| rank_of(self.bounds.limit[it])),
        };
        for (lane, need) in needs.iter_mut().enumerate() {
            *need &= u32::from(self.active & 1 << lane != 0).wrapping_neg();
        }
        needs
    }

    /// The `neediest` query leads where the hull is no guide, as when the curve jumps within it.
    #[inline(always)]
    fn test_children(
        &self,
        node: &Node<T>,
        (corners, items): &([[T; 3]; 2], [u32; 2]),
        neediest: usize,
        waiting: &mut Waiting,
    ) {
        let (metric, boxes) = (self.walk.ball.metric, Boxes::of(node));
        let measures = measure_gaps(metric, boxes, *corners);
        if self.order == Order::Index {
            let limit =
                bits_of(self.active).map(|it| self.bounds.limit[it]).fold(T::zero(), greater);
            waiting.ranks =
                from_fn(|it| if measures[it] <= limit { node.lowest[it] << 1 } else { GONE });
            waiting.turns = waiting.ranks;
        } else {
            let apart = measure_gaps(metric, boxes, [self.queries[neediest].point; 2]);
            waiting.ranks = from_fn(|it| rank_of(measures[it]));
            waiting.turns = from_fn(|it| rank_of(measures[it] + apart[it] * T::of(1.0 / 16.0)));
        }
        for child in 0..FAN_OUT {
            let is_apart = (node.first_item[child] > items[1]) | (items[0] > node.last_item[child]);
            waiting.ranks[child] |=
                u32::from(is_apart | (node.lowest[child] == NO_INDEX)).wrapping_neg();
            waiting.turns[child] = waiting.turns[child] & !(FAN_OUT as u32 - 1) | child as u32;
        }
    }

    /// A bit for each query that a box may be of use to.
    #[inline(always)]
    fn wanting(&self, node: &Node<T>, child: usize) -> u32 {
        let corners = [&node.low, &node.high].map(|it| [it[0][child], it[1][child], it[2][child]]);
        let measures = measure_gaps(self.walk.ball.metric, Boxes::of_points(&self.points), corners);
        let (lowest, first, last) =
            (node.lowest[child], node.first_item[child], node.last_item[child]);
        let mut lanes = self.active & bits_where(|it| self.bounds.admit(it, measures[it], lowest));
        if self.tree.is_batched {
            lanes &= bits_where(|it| (first <= self.items[it]) & (self.items[it] <= last));
        }
        lanes
    }

    #[inline(always)]
    fn read_leaf(&mut self, leaf: usize, lanes: u32) {
        let (walk, first) = (self.walk, leaf * FAN_OUT);
        let slots = first.min(walk.records.count)..walk.records.count.min(first + FAN_OUT);
        let (mut points, mut indices) = ([[T::nan(); FAN_OUT]; 3], [0; FAN_OUT]);
        for (it, record) in walk.records.records[slots.clone()].iter().take(FAN_OUT).enumerate() {
            (points[0][it], points[1][it], points[2][it]) = (record[0], record[1], record[2]);
            indices[it] = index_of(record);
        }
        let items = walk.records.items.get(slots).unwrap_or_default();
        let item = items.first().copied().unwrap_or(0);
        let is_plain = !walk.tests_each() && items.iter().all(|&other| other == item);

        for lane in bits_of(lanes) {
            let (query, best) = (&self.queries[lane], &mut self.best[lane]);
            let mut measures = measure_offsets(walk.ball.metric, &points, query.point);
            if let Some(own) = measures.get_mut((query.own_slot as usize).wrapping_sub(first)) {
                *own = T::nan();
            }
            let mut hits = bits_where(|it| self.bounds.admit(lane, measures[it], indices[it]));
            let is_decided = is_plain && query.item == item;
            if !is_decided {
                let refused = bits_of(hits).filter(|&it| !walk.accepts(query, (first + it) as u32));
                hits ^= refused.fold(0, |bits, it| bits | 1 << it);
            }
            if hits == 0 {
                continue;
            }
            let count = hits.count_ones() as usize;
            if is_decided && self.order == Order::Distance && count >= 2 * best.length + 2 {
                let enough = enough_for(best.length, &measures);
                hits &= bits_where(|it| measures[it] <= enough);
            }
            best.found += count;
            best.take(hits, &measures, &indices);
            if let Some((measure, index)) = best.bound() {
                self.bounds.index[lane] = index;
                if self.order == Order::Distance {
                    (self.bounds.limit[lane], self.bounds.clear[lane]) = (measure, measure);
                }
            }
        }
    }
}

/// A measure that `length` of these do not exceed, or infinity: the greatest of the least in each of
/// that many groups.
#[inline(always)]
fn enough_for<T: Real>(length: usize, measures: &Wide<T>) -> T {
    #[inline(always)]
    fn of_groups<T: Real, const GROUPS: usize>(measures: &Wide<T>) -> T {
        let mut least = [T::infinity(); GROUPS];
        for chunk in measures.as_chunks::<GROUPS>().0 {
            least = from_fn(|it| lesser(least[it], chunk[it]));
        }
        least.into_iter().fold(T::zero(), greater)
    }
    match length {
        // The ranks of float32 are its bits, with NaN last.
        1 if size_of::<T>() == 4 => T::with_bits(least_of(|it| rank_of(measures[it])).into()),
        1..=4 => of_groups::<T, 4>(measures),
        5..=8 => of_groups::<T, 8>(measures),
        _ => of_groups::<T, 16>(measures),
    }
}
