//! The tree as the CPU reads it.

use super::curve::{Curve, folded};
use super::node::{FAN_OUT, FAN_OUT_BITS, MAX_LEVELS, NO_INDEX, Node, greater, lesser};
use crate::cpu::{make_room, vectorized};
use crate::points::Real;
use crate::walk::cpu::{AT_ONCE, Query, Run, Runs};
use crate::walk::{Ball, Metric};

pub struct HostTree<'a, T> {
    /// The nodes of each level.
    pub levels: [&'a [Node<T>]; MAX_LEVELS],
    /// Its first box holds all the points.
    pub whole: &'a Node<T>,
    pub top_level: usize,
    pub curve: Curve<'a>,
    /// The key of each leaf's first point.
    pub leaf_keys: &'a [u32],
    pub ball: Ball,
    pub is_batched: bool,
    pub has_point_radii: bool,
}

/// A bit for each of 32 children, points or queries.
#[inline(always)]
pub fn bits_where(holds: impl Fn(usize) -> bool) -> u32 {
    // Not a fold, which would be left outside `vectorized`.
    let mut bits = 0;
    for it in 0..FAN_OUT {
        bits |= (1 << it) & u32::from(holds(it)).wrapping_neg();
    }
    bits
}

#[inline(always)]
pub fn least_of(value: impl Fn(usize) -> u32) -> u32 {
    let mut least = u32::MAX;
    for it in 0..FAN_OUT {
        least = least.min(value(it));
    }
    least
}

/// The corners of 32 boxes.
#[derive(Clone, Copy)]
pub struct Boxes<'a, T>([&'a [[T; FAN_OUT]; 3]; 2]);

impl<'a, T> Boxes<'a, T> {
    pub fn of(node: &'a Node<T>) -> Self {
        Self([&node.low, &node.high])
    }

    pub fn of_points(points: &'a [[T; FAN_OUT]; 3]) -> Self {
        Self([points; 2])
    }
}

/// Each metric gets a loop of its own, with no branch.
#[inline(always)]
fn measure_each<T: Real>(metric: Metric, offset: impl Fn(usize, usize) -> T) -> [T; FAN_OUT] {
    let mut measures = [T::zero(); FAN_OUT];
    macro_rules! by {
        ($metric:expr) => {
            for (it, measure) in measures.iter_mut().enumerate() {
                *measure = $metric.of_offset([offset(0, it), offset(1, it), offset(2, it)]);
            }
        };
    }
    match metric {
        Metric::L1 => by!(Metric::L1),
        Metric::L2 => by!(Metric::L2),
        Metric::Linf => by!(Metric::Linf),
    }
    measures
}

#[inline(always)]
pub fn measure_offsets<T: Real>(
    metric: Metric,
    points: &[[T; FAN_OUT]; 3],
    from: [T; 3],
) -> [T; FAN_OUT] {
    measure_each(metric, |axis, it| points[axis][it] - from[axis])
}

/// The least measure between each box and another, with the same rounding as any of their pairs.
#[inline(always)]
pub fn measure_gaps<T: Real>(
    metric: Metric,
    boxes: Boxes<T>,
    [low, high]: [[T; 3]; 2],
) -> [T; FAN_OUT] {
    let Boxes([lows, highs]) = boxes;
    measure_each(metric, |axis, it| {
        greater(greater(lows[axis][it] - high[axis], low[axis] - highs[axis][it]), T::zero())
    })
}

impl<T: Real> HostTree<'_, T> {
    /// A query outside the cloud goes by the nearest place within it.
    #[inline(always)]
    fn within(&self, query: &Query<T>) -> ([T; 3], i64) {
        let Node { low, high, .. } = self.whole;
        let on_axis = |axis: usize| lesser(greater(query.point[axis], low[axis][0]), high[axis][0]);
        ([on_axis(0), on_axis(1), on_axis(2)], query.item)
    }

    /// A bit for each box of a node that may hold a neighbour.
    #[inline(always)]
    fn test(&self, node: &Node<T>, query: &Query<T>) -> u32 {
        let measures = measure_gaps(self.ball.metric, Boxes::of(node), [query.point; 2]);
        let mut met =
            bits_where(|it| (measures[it] <= query.limit) & (node.lowest[it] != NO_INDEX));
        if self.is_batched {
            let item = folded(query.item);
            met &= bits_where(|it| (node.first_item[it] <= item) & (item <= node.last_item[it]));
        }
        if self.has_point_radii {
            met &=
                bits_where(|it| measures[it] <= self.ball.limit_of(query.radius + node.radius[it]));
        }
        met
    }
}

impl<T: Real> Runs<T> for HostTree<'_, T> {
    fn bucket(&self, query: &Query<T>) -> u32 {
        self.curve.keys_of(&[self.within(query)])[0]
    }

    fn buckets(&self, queries: &[Query<T>; AT_ONCE]) -> [u32; AT_ONCE] {
        self.curve.keys_of(&queries.each_ref().map(|query| self.within(query)))
    }

    fn list(&self, query: &Query<T>, runs: &mut Vec<Run>) {
        vectorized(
            #[inline(always)]
            || {
                let (mut level, mut number) = (self.top_level, 0);
                let mut waiting = [0; MAX_LEVELS];
                loop {
                    let node = self.levels[level].get(number);
                    waiting[level] = node.map_or(0, |node| self.test(node, query));
                    if level == 0 {
                        list_leaves(number, std::mem::take(&mut waiting[0]), runs);
                    }
                    while waiting[level] == 0 {
                        if level == self.top_level {
                            return;
                        }
                        (level, number) = (level + 1, number / FAN_OUT);
                    }
                    number = number * FAN_OUT + waiting[level].trailing_zeros() as usize;
                    waiting[level] &= waiting[level] - 1;
                    level -= 1;
                }
            },
        )
    }
}

/// Leaves that follow each other make one run.
#[inline(always)]
fn list_leaves(node: usize, leaves: u32, runs: &mut Vec<Run>) {
    make_room(runs, FAN_OUT / 2);
    let mut edges = u64::from(leaves) << 1 ^ u64::from(leaves);
    while edges != 0 {
        runs.push([(); 2].map(|()| {
            let leaf = (node * FAN_OUT) as u32 + edges.trailing_zeros();
            edges &= edges - 1;
            leaf << FAN_OUT_BITS
        }));
    }
}
