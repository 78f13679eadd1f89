//! The boxes. A *leaf* is 32 successive slots, and a node holds the boxes of 32 successive leaves,
//! or of as many nodes of the level below. So the tree needs no pointers.
//!
//! The levels are stored from the top down. The first is above the root, and holds only the box of
//! the whole. `kernels/tree/node.cuh` is the same on the GPU.

use bytemuck::{Pod, Zeroable};

use super::curve::folded;
use crate::cpu::{Workers, vectorized};
use crate::cuda::shared_constants;
use crate::points::{MAX_POINTS, Real};
use crate::walk::records::{HostRecords, index_of};

shared_constants! {
    pub const FAN_OUT_BITS: u32 = 5;
    pub const FAN_OUT: usize = 1 << FAN_OUT_BITS;
    pub const MAX_LEVELS: usize = (MAX_POINTS.ilog2() / FAN_OUT_BITS - 1) as usize;
    /// The lowest index in a box with no finite point.
    pub const NO_INDEX: u32 = u32::MAX;
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Node<T> {
    pub low: [[T; FAN_OUT]; 3],
    pub high: [[T; FAN_OUT]; 3],
    /// The largest of the points' own radii.
    pub radius: [T; FAN_OUT],
    /// It settles ties between boxes, and so ends a search among repeated points.
    pub lowest: [u32; FAN_OUT],
    pub first_item: [u32; FAN_OUT],
    pub last_item: [u32; FAN_OUT],
}

// SAFETY: its arrays of plain numbers each take a multiple of 8 bytes, so there is no padding.
unsafe impl<T: Real> Zeroable for Node<T> {}
// SAFETY: as above.
unsafe impl<T: Real> Pod for Node<T> {}

/// How many nodes each level has.
#[derive(Clone, Copy)]
pub struct Shape {
    pub last_leaf: usize,
    pub top_level: usize,
}

impl Shape {
    pub fn of(points: usize) -> Self {
        let last_leaf = points.saturating_sub(1) / FAN_OUT;
        Self { last_leaf, top_level: (last_leaf.max(1).ilog2() / FAN_OUT_BITS) as usize }
    }

    pub fn nodes_of(self, level: usize) -> usize {
        (self.last_leaf >> (FAN_OUT_BITS as usize * (level + 1))) + 1
    }

    pub fn first_of(self, level: usize) -> usize {
        (level + 1..=self.top_level + 1).map(|above| self.nodes_of(above)).sum()
    }

    pub fn node_count(self) -> usize {
        self.first_of(0) + self.nodes_of(0)
    }
}

/// One instruction each, and they pass over a `value` that is NaN.
#[inline(always)]
pub fn lesser<T: PartialOrd>(best: T, value: T) -> T {
    if value < best { value } else { best }
}

#[inline(always)]
pub fn greater<T: PartialOrd>(best: T, value: T) -> T {
    if value > best { value } else { best }
}

impl<T: Real> Node<T> {
    fn empty() -> Self {
        let [top, bottom] = [T::infinity(), T::neg_infinity()].map(|it| [it; FAN_OUT]);
        Self {
            low: [top; 3],
            high: [bottom; 3],
            radius: bottom,
            lowest: [NO_INDEX; FAN_OUT],
            first_item: [u32::MAX; FAN_OUT],
            last_item: [0; FAN_OUT],
        }
    }

    #[inline(always)]
    fn include(
        &mut self,
        child: usize,
        [low, high]: [[T; 3]; 2],
        radius: T,
        lowest: u32,
        items: [u32; 2],
    ) {
        for axis in 0..3 {
            self.low[axis][child] = lesser(self.low[axis][child], low[axis]);
            self.high[axis][child] = greater(self.high[axis][child], high[axis]);
        }
        self.radius[child] = greater(self.radius[child], radius);
        self.lowest[child] = self.lowest[child].min(lowest);
        self.first_item[child] = self.first_item[child].min(items[0]);
        self.last_item[child] = self.last_item[child].max(items[1]);
    }
}

/// `radii` is empty if the points have none.
pub fn fit<T: Real>(
    workers: &Workers,
    stored: &HostRecords<T>,
    radii: &[T],
    nodes: &mut [Node<T>],
) {
    let shape = Shape::of(stored.count);
    workers.for_each(nodes[shape.first_of(0)..].iter_mut().enumerate(), |(number, written)| {
        let (first, mut node) = (number * FAN_OUT * FAN_OUT, Node::empty());
        vectorized(
            #[inline(always)]
            || {
                for slot in first..stored.count.min(first + FAN_OUT * FAN_OUT) {
                    let record @ [x, y, z, _] = &stored.records[slot];
                    if x.is_finite() {
                        let index = index_of(record);
                        let radius = radii.get(index as usize).map_or(T::neg_infinity(), |&it| it);
                        let item = stored.items.get(slot).map_or(0, |&item| folded(item));
                        let child = slot / FAN_OUT % FAN_OUT;
                        node.include(child, [[*x, *y, *z]; 2], radius, index, [item; 2]);
                    }
                }
            },
        );
        *written = node;
    });
    for level in 1..=shape.top_level + 1 {
        let (above, below) = nodes.split_at_mut(shape.first_of(level - 1));
        let parents = &mut above[shape.first_of(level)..];
        parents.fill(Node::empty());
        for (number, node) in below[..shape.nodes_of(level - 1)].iter().enumerate() {
            for i in 0..FAN_OUT {
                let corners = [&node.low, &node.high].map(|it| [it[0][i], it[1][i], it[2][i]]);
                let (items, parent) =
                    ([node.first_item[i], node.last_item[i]], &mut parents[number / FAN_OUT]);
                parent.include(number % FAN_OUT, corners, node.radius[i], node.lowest[i], items);
            }
        }
    }
}
