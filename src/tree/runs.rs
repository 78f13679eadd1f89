//! The tree as the CPU reads it.

use super::curve::{Curve, folded};
use super::node::{FAN_OUT, FAN_OUT_BITS, MAX_LEVELS, NO_INDEX, Node, greater, lesser};
use crate::cpu::{make_room, vectorized};
use crate::points::Real;
use crate::walk::cpu::{Query, Run, Runs};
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

/// A bit for each child.
#[inline(always)]
pub fn children_where(holds: impl Fn(usize) -> bool) -> u32 {
    (0..FAN_OUT).fold(0, |bits, child| bits | (1 << child) & u32::from(holds(child)).wrapping_neg())
}

#[inline(always)]
fn measure_boxes<T: Real>(metric: Metric, node: &Node<T>, at: [T; 3], measures: &mut [T; FAN_OUT]) {
    for (child, measure) in measures.iter_mut().enumerate() {
        let gap = |axis: usize| {
            let (below, above) =
                (node.low[axis][child] - at[axis], at[axis] - node.high[axis][child]);
            greater(greater(below, above), T::zero())
        };
        *measure = metric.of_offset([gap(0), gap(1), gap(2)]);
    }
}

impl<T: Real> HostTree<'_, T> {
    /// The least measure of a point in each box of a node, and a bit for each that may hold a
    /// neighbour.
    #[inline(always)]
    pub fn test(&self, node: &Node<T>, query: &Query<T>, measures: &mut [T; FAN_OUT]) -> u32 {
        // Each gets a loop of its own, with no branch.
        match self.ball.metric {
            Metric::L1 => measure_boxes(Metric::L1, node, query.point, measures),
            Metric::L2 => measure_boxes(Metric::L2, node, query.point, measures),
            Metric::Linf => measure_boxes(Metric::Linf, node, query.point, measures),
        }
        let mut met =
            children_where(|it| (measures[it] <= query.limit) & (node.lowest[it] != NO_INDEX));
        if self.is_batched {
            let item = folded(query.item);
            met &=
                children_where(|it| (node.first_item[it] <= item) & (item <= node.last_item[it]));
        }
        if self.has_point_radii {
            met &= children_where(|it| {
                measures[it] <= self.ball.limit_of(query.radius + node.radius[it])
            });
        }
        met
    }
}

impl<T: Real> Runs<T> for HostTree<'_, T> {
    /// A query outside the cloud goes by the nearest place within it.
    fn bucket(&self, query: &Query<T>) -> u32 {
        let Node { low, high, .. } = self.whole;
        let within = |axis: usize| lesser(greater(query.point[axis], low[axis][0]), high[axis][0]);
        self.curve.key_of([0, 1, 2].map(within), query.item)
    }

    fn list(&self, query: &Query<T>, runs: &mut Vec<Run>) {
        vectorized(
            #[inline(always)]
            || {
                let (mut level, mut number) = (self.top_level, 0);
                let (mut waiting, mut measures) = ([0; MAX_LEVELS], [T::zero(); FAN_OUT]);
                loop {
                    let node = self.levels[level].get(number);
                    waiting[level] = node.map_or(0, |node| self.test(node, query, &mut measures));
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
