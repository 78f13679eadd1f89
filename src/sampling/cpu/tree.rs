//! A k-d tree whose nodes know their farthest point. A sample enters only the boxes that are nearer
//! to it than that point is to its own sample.

use super::lanes::{BLOCK, Farthest, LANES, farthest, greater, lesser};
use super::{Distances, Points};
use crate::cpu::{Workers, make_room, prefetch_row};
use crate::points::Real;

/// A late sample enters fewer leaves than this, and would wait for each in turn.
const PREFETCHED: usize = 32;

/// A point, and then the bits of its index.
type Record<T> = [T; 4];

/// Three axes and the distances, in the memory of the records that it is made from. Its padding
/// repeats a point.
type Leaf<T> = [[T; BLOCK]; 4];

/// The boxes and farthest points of some children. A missing child's distance is 0.
#[repr(align(32))]
struct Node<T> {
    low: [[T; LANES]; 3],
    high: [[T; LANES]; 3],
    distances: [T; LANES],
    indices: [u32; LANES],
}

struct Level<T> {
    nodes: Vec<Node<T>>,
    /// The children that the last sample entered.
    entered: Vec<u32>,
}

pub struct Tree<'a, T> {
    points: Points<'a, T>,
    leaves: Vec<Leaf<T>>,
    indices: Vec<[u32; BLOCK]>,
    /// From the leaves' parents to the root.
    levels: Vec<Level<T>>,
}

fn collected<I>(items: impl ExactSizeIterator<Item = I>) -> Vec<I> {
    let mut all = Vec::new();
    make_room(&mut all, items.len());
    all.extend(items);
    all
}

fn span<T: Real>(low: &[T], high: &[T]) -> [T; 2] {
    let least = low.iter().copied().fold(T::infinity(), lesser);
    [least, high.iter().copied().fold(T::neg_infinity(), greater)]
}

/// Parts records along their longest axis, so that the first part is a full subtree.
fn split<T: Real>(records: &mut [Record<T>]) -> (&mut [Record<T>], &mut [Record<T>]) {
    let axes = |record: &Record<T>| [record[0], record[1], record[2]];
    let (mut low, mut high) = (axes(&records[0]), axes(&records[0]));
    for record in records.iter().step_by(records.len() / 16) {
        low = std::array::from_fn(|axis| lesser(low[axis], record[axis]));
        high = std::array::from_fn(|axis| greater(high[axis], record[axis]));
    }
    let [x, y, z] = [0, 1, 2].map(|axis| high[axis] - low[axis]);
    let axis = if x >= greater(y, z) { 0 } else { 1 + usize::from(z > y) };
    let middle = records.len().next_power_of_two() / 2;
    records.select_nth_unstable_by(middle, |a, b| {
        let (a, b) = (a[axis], b[axis]);
        if a < b { std::cmp::Ordering::Less } else { (a > b).cmp(&false) }
    });
    records.split_at_mut(middle)
}

fn arrange<T: Real>(records: &mut [Record<T>]) {
    if records.len() > BLOCK {
        let (first, second) = split(records);
        arrange(first);
        arrange(second);
    }
}

/// The first splits are made by one thread, until the others have parts to take.
fn arrange_together<T: Real>(records: &mut [Record<T>], workers: &Workers) {
    let largest = (records.len() / (2 * workers.count())).max(1 << 12);
    let (mut pending, mut parts) = (vec![records], Vec::new());
    while let Some(part) = pending.pop() {
        if part.len() > largest {
            pending.extend(<[_; 2]>::from(split(part)));
        } else {
            parts.push(part);
        }
    }
    workers.for_each(parts.into_iter(), arrange);
}

impl<T: Real> Level<T> {
    /// Over children whose extent along an axis is `span_of(child, axis)`.
    fn over<C>(children: &[C], span_of: impl Fn(&C, usize) -> [T; 2]) -> Self {
        let node = |children: &[C]| {
            let (zeros, indices) = ([T::zero(); LANES], [u32::MAX; LANES]);
            let (low, high) = ([[T::infinity(); LANES]; 3], [[T::neg_infinity(); LANES]; 3]);
            let mut node = Node { low, high, distances: zeros, indices };
            for (lane, child) in children.iter().enumerate() {
                node.distances[lane] = T::infinity();
                for axis in 0..3 {
                    [node.low[axis][lane], node.high[axis][lane]] = span_of(child, axis);
                }
            }
            node
        };
        let mut entered = Vec::new();
        make_room(&mut entered, children.len());
        Self { nodes: collected(children.chunks(LANES).map(node)), entered }
    }

    /// `is_first` enters every box, since a distance that overflows lowers nothing, and the
    /// children's farthest points are still unknown.
    #[inline(always)]
    fn enter(&mut self, parents: &[u32], sample: [T; 3], is_first: bool) {
        self.entered.clear();
        for &parent in parents {
            let (node, mut sums) = (&self.nodes[parent as usize], [T::zero(); LANES]);
            for ((low, high), centre) in node.low.iter().zip(&node.high).zip(sample) {
                for lane in 0..LANES {
                    let gap = greater(greater(low[lane] - centre, centre - high[lane]), T::zero());
                    sums[lane] = sums[lane] + gap * gap;
                }
            }
            let sums = if is_first { [T::zero(); LANES] } else { sums };
            let bit = |lane: usize| u32::from(sums[lane] < node.distances[lane]) << lane;
            let mut near = (0..LANES).fold(0, |near, lane| near | bit(lane));
            while near != 0 {
                self.entered.push(parent * LANES as u32 + near.trailing_zeros());
                near &= near - 1;
            }
        }
    }

    #[inline(always)]
    fn refresh(&mut self, mut farthest_of: impl FnMut(usize) -> Farthest<T>) {
        for child in self.entered.iter().map(|&child| child as usize) {
            let (node, found) = (&mut self.nodes[child / LANES], farthest_of(child));
            node.distances[child % LANES] = found.distance;
            node.indices[child % LANES] = found.index;
        }
    }
}

impl<'a, T: Real> Tree<'a, T> {
    pub fn new(points: Points<'a, T>, members: &[u32], workers: &Workers) -> Self {
        let blocks = members.len().div_ceil(BLOCK);
        let mut leaves = collected((0..blocks).map(|_| [[T::zero(); BLOCK]; 4]));
        let records: &mut [Record<T>] =
            leaves.as_flattened_mut().as_flattened_mut().as_chunks_mut().0;
        let (records, padding) = records.split_at_mut(members.len());
        for (record, &index) in records.iter_mut().zip(members) {
            let [x, y, z] = [0, 1, 2].map(|axis| points.at(index, axis));
            *record = [x, y, z, T::with_bits(index.into())];
        }
        arrange_together(records, workers);
        padding.fill(records[members.len() - 1]);
        let indices = collected(leaves.iter_mut().map(|leaf| {
            let records = leaf.as_flattened().as_chunks::<4>().0;
            let column =
                |at: usize| -> [T; BLOCK] { std::array::from_fn(|lane| records[lane][at]) };
            let indices = column(3).map(|bits| bits.bits() as u32);
            *leaf = [column(0), column(1), column(2), [T::infinity(); BLOCK]];
            indices
        }));
        let mut levels = vec![Level::over(&leaves, |leaf, axis| span(&leaf[axis], &leaf[axis]))];
        while let [.., Level { nodes, .. }] = &levels[..]
            && nodes.len() > 1
        {
            levels.push(Level::over(nodes, |node, axis| span(&node.low[axis], &node.high[axis])));
        }
        Self { points, leaves, indices, levels }
    }
}

impl<T: Real> Distances<T> for Tree<'_, T> {
    #[inline(always)]
    fn lower(&mut self, sample: u32) -> Farthest<T> {
        let sample = [0, 1, 2].map(|axis| self.points.at(sample, axis));
        // A later sample has entered its own leaf at least.
        let is_first = self.levels[0].entered.is_empty();
        let mut parents = &[0][..];
        for level in self.levels.iter_mut().rev() {
            level.enter(parents, sample, is_first);
            parents = &level.entered;
        }

        let (lowest, higher) = self.levels.split_first_mut().expect("a tree has a root");
        for &leaf in lowest.entered.iter().take(PREFETCHED) {
            prefetch_row(&self.leaves, leaf as usize, 1);
            prefetch_row(&self.indices, leaf as usize, 1);
        }
        lowest.refresh(
            #[inline(always)]
            |leaf| {
                let [axes @ .., distances] = &mut self.leaves[leaf];
                for lane in 0..BLOCK {
                    let [x, y, z] = [0, 1, 2].map(|axis| axes[axis][lane] - sample[axis]);
                    distances[lane] = lesser(x * x + y * y + z * z, distances[lane]);
                }
                farthest(distances, &self.indices[leaf])
            },
        );
        let mut below = &lowest.nodes;
        for level in higher {
            level.refresh(
                #[inline(always)]
                |node| farthest(&below[node].distances, &below[node].indices),
            );
            below = &level.nodes;
        }
        farthest(&below[0].distances, &below[0].indices)
    }
}
