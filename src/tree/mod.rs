//! The structure behind `knn` and `PointTree`, and behind any search whose radius varies or whose
//! balls are crowded: points sorted along a [`curve`], under boxes ([`node`]).
//!
//! It is one int32 tensor, alike on both devices: the [`records`], the nodes, the splitters, the
//! frame, and each leaf's first key. Its size follows the number of points alone, and building it
//! never waits. No file holds it, so it may change between releases.

mod best;
mod curve;
pub mod descend;
mod node;
mod packet;
mod runs;

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use self::curve::{Curve, Frame, SPLITTERS, key_bits};
use self::node::{FAN_OUT, MAX_LEVELS, Node, Shape};
use self::runs::HostTree;
use crate::bucket_sort::{self, cuda::Sort, cuda::SortKeys};
use crate::cpu::Workers;
use crate::cuda::{DevicePtr, Gate, Grid, Kernels, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::{Cloud, DeviceCloud, Real, with_real};
use crate::torch::{TensorExt, empty};
use crate::walk::records::{self, DeviceRecords, HostRecords, Records};
use crate::walk::{Ball, Source, cpu, cuda};

shared_constants! {
    const BOX_THREADS: u32 = 256;
}

/// Where each part lies among the words, after the records.
struct Sections {
    /// It aligns the nodes, and makes the sum a formula with no cases, which
    /// `python/spatial_hash/_fakes/search.py` has too.
    spare: Range<usize>,
    nodes: Range<usize>,
    splitters: Range<usize>,
    frame: Range<usize>,
    leaf_keys: Range<usize>,
}

impl Sections {
    fn of(points: &Cloud) -> Self {
        let levels = 2..MAX_LEVELS as u32 + 3;
        let room: usize = levels.map(|level| points.count / FAN_OUT.pow(level) + 1).sum();
        let (nodes, mut end) = (Shape::of(points.count).node_count(), records::words(points));
        let padding = 4 * (end.next_multiple_of(32) - end);
        let mut next = |bytes: usize| {
            end += bytes / 4;
            end - bytes / 4..end
        };
        Self {
            spare: next(padding + (room - nodes) * node_bytes(points)),
            nodes: next(nodes * node_bytes(points)),
            splitters: next(size_of::<[u128; SPLITTERS]>()),
            frame: next(size_of::<Frame>()),
            leaf_keys: next(4 * (points.count / FAN_OUT + 1)),
        }
    }
}

fn node_bytes(points: &Cloud) -> usize {
    if points.is_double() { size_of::<Node<f64>>() } else { size_of::<Node<f32>>() }
}

pub struct Tree<'a> {
    points: &'a Cloud,
    sections: Sections,
    words: Tensor,
    has_point_radii: bool,
    gate: Gate,
    is_untrusted: bool,
}

impl<'a> Tree<'a> {
    /// `point_radii` are those of the walks to come. If the gate is shut, nothing is built.
    pub fn build(points: &'a Cloud, point_radii: Option<&Tensor>, gate: Gate) -> Result<Self> {
        let (sections, has_point_radii) = (Sections::of(points), point_radii.is_some());
        let words = empty(&[sections.leaf_keys.end], Kind::Int, points.device)?;
        let mut tree = Self { points, sections, words, has_point_radii, gate, is_untrusted: false };
        let mut ids = empty(&[points.count], Kind::Int, points.device)?;
        if points.device == Device::Cpu {
            with_real!(points, build_on_cpu(&mut tree, point_radii, &mut ids))?;
        } else {
            tree.build_on_gpu(point_radii, &ids)?;
        }
        Ok(tree)
    }

    /// Takes back what [`Self::into_tensor`] gave for the same points. Whatever bytes it holds, a
    /// search ends, and stays within its tensors.
    pub fn from_tensor(points: &'a Cloud, words: &Tensor) -> Result<Self> {
        let sections = Sections::of(points);
        let words = records::stored_table("tree", words, points, sections.leaf_keys.end)?;
        Ok(Self {
            points,
            sections,
            words,
            has_point_radii: false,
            gate: Gate::OPEN,
            is_untrusted: true,
        })
    }

    pub fn into_tensor(self) -> Result<Tensor> {
        let spare = self.sections.spare;
        let _ = self.words.f_narrow(0, spare.start as i64, spare.len() as i64)?.f_zero_()?;
        Ok(self.words)
    }

    fn on_host<T: Real>(&self, ball: Ball) -> Result<HostTree<'_, T>> {
        let (words, shape) = (self.words.as_slice::<u32>()?, Shape::of(self.points.count));
        let section = |range: &Range<usize>| &words[range.clone()];
        let nodes: &[Node<T>] = bytemuck::cast_slice(section(&self.sections.nodes));
        Ok(HostTree {
            levels: std::array::from_fn(|level| {
                &nodes[shape.first_of(level)..][..shape.nodes_of(level)]
            }),
            whole: &nodes[0],
            top_level: shape.top_level,
            curve: Curve::new(
                bytemuck::cast_slice(section(&self.sections.frame))[0],
                &bytemuck::cast_slice(section(&self.sections.splitters))[0],
                key_bits(self.points.count),
            ),
            leaf_keys: &section(&self.sections.leaf_keys)[..=shape.last_leaf],
            ball,
            is_batched: self.points.is_batched(),
            has_point_radii: self.has_point_radii,
        })
    }

    fn build_on_gpu(&mut self, point_radii: Option<&Tensor>, ids: &Tensor) -> Result<()> {
        let (points, gate, tree) = (self.points, self.gate, self.device_tree());
        let (kernels, sort) = sort_on_gpu(points, tree, gate, ids)?;
        records::gather_behind(gate, points, Some(ids), &mut self.words)?;

        let shape = Shape::of(points.count);
        let nodes_of = |level| tree.nodes.offset(shape.first_of(level) * node_bytes(points));
        for level in 0..=shape.top_level + 1 {
            let (below, box_count) = (level.checked_sub(1), FAN_OUT * shape.nodes_of(level));
            let fit = FitBoxes {
                nodes: nodes_of(level),
                children: below.map_or(DevicePtr::NULL, nodes_of),
                records: self.records().on_gpu(),
                point_radii: DevicePtr::of_optional(point_radii),
                sorted_keys: sort.sorted_keys(),
                leaf_keys: tree.leaf_keys,
                gate,
                box_count: box_count as u32,
                child_count: below.map_or(0, |below| shape.nodes_of(below) as u32),
            };
            kernels.launch_early(fit_boxes, Grid::covering(32 * box_count, BOX_THREADS), fit)?;
        }
        Ok(())
    }

    fn device_tree(&self) -> DeviceTree {
        let (words, shape) = (DevicePtr::<u32>::of(&self.words), Shape::of(self.points.count));
        DeviceTree {
            nodes: words.offset(self.sections.nodes.start),
            splitters: words.offset(self.sections.splitters.start),
            frame: words.offset(self.sections.frame.start),
            leaf_keys: words.offset(self.sections.leaf_keys.start),
            last_leaf: shape.last_leaf as u32,
            last_node: shape.node_count() as u32 - 1,
            top_level: shape.top_level as u32,
            key_bits: key_bits(self.points.count),
        }
    }
}

/// Fits the tree's curve, and writes the points' indices in its order.
fn sort_on_gpu(
    points: &Cloud,
    tree: DeviceTree,
    gate: Gate,
    ids: &Tensor,
) -> Result<(Kernels, Sort)> {
    let kernels = Stream::current(points.device)?.load(&BUILD_PROGRAM, &[points.real_bits()])?;
    let sort = Sort::new(points.device, points.count, 1 << tree.key_bits)?.behind(gate);
    sort.clear()?;
    let keys = TreeKeys { sort: sort.keys(), points: points.on_gpu(), tree };
    kernels.launch(fit_curve, Grid { blocks: 1, threads: SPLITTERS as u32 }, keys)?;
    kernels.launch_early(tree_keys, sort.keys_grid(), keys)?;
    sort.run(DevicePtr::of(ids))?;
    Ok((kernels, sort))
}

/// The indices of points on a GPU in the order of their curve, with no tree over them.
pub fn curve_order(points: &Cloud, gate: Gate) -> Result<Tensor> {
    let splitter_bytes = size_of::<[u128; SPLITTERS]>();
    let curve = empty(&[splitter_bytes + size_of::<Frame>()], Kind::Uint8, points.device)?;
    let (splitters, ids) =
        (DevicePtr::of(&curve), empty(&[points.count], Kind::Int, points.device)?);
    let tree = DeviceTree {
        nodes: DevicePtr::NULL,
        splitters,
        frame: splitters.offset(splitter_bytes),
        leaf_keys: DevicePtr::NULL,
        last_leaf: 0,
        last_node: 0,
        top_level: 0,
        key_bits: key_bits(points.count),
    };
    sort_on_gpu(points, tree, gate, &ids)?;
    Ok(ids)
}

fn build_on_cpu<T: Real>(
    tree: &mut Tree,
    point_radii: Option<&Tensor>,
    ids: &mut Tensor,
) -> Result<()> {
    let (points, cloud) = (tree.points, tree.points.on_cpu::<T>()?);
    let (workers, key_bits) = (Workers::new(points.count > 4096), key_bits(points.count));
    let (frame, splitters) = curve::fit(cloud, points.count);
    let curve = Curve::new(frame, &splitters, key_bits);
    let keys = bucket_sort::cpu::keys(&workers, points.count, &|indices, keys| {
        cpu::write_buckets(indices, keys, |indices| {
            curve.keys_of(&indices.map(|it| (cloud.point(it), cloud.item(it))))
        });
    })?;
    let keys: &[u32] = keys.as_slice()?;
    bucket_sort::cpu::sort_wide(&workers, keys, key_bits, ids.as_mut_slice()?)?;
    records::gather(points, ids, &mut tree.words)?;

    let Sections { nodes, splitters: of_splitters, frame: of_frame, leaf_keys, .. } =
        Sections::of(points);
    let words = tree.words.as_mut_slice::<u32>()?;
    words[of_splitters].copy_from_slice(bytemuck::cast_slice(&splitters));
    words[of_frame].copy_from_slice(bytemuck::cast_slice(&[frame]));
    let ids: &[u32] = ids.as_slice()?;
    for (leaf, key) in words[leaf_keys].iter_mut().enumerate() {
        *key = ids.get(leaf * FAN_OUT).map_or(0, |&id| keys[id as usize]);
    }
    let (stored, rest) = words.split_at_mut(nodes.start);
    let radii = point_radii.map_or(Ok(&[][..]), TensorExt::as_slice::<T>)?;
    let stored = HostRecords::of(points, stored);
    node::fit(&workers, &stored, radii, bytemuck::cast_slice_mut(&mut rest[..nodes.len()]));
    Ok(())
}

impl Source for Tree<'_> {
    type OnGpu = DeviceTree;

    fn records(&self) -> Records<'_> {
        Records { points: self.points, words: &self.words }
    }

    fn bucket_count(&self) -> usize {
        1 << key_bits(self.points.count)
    }

    fn on_cpu<T: Real>(&self, ball: Ball) -> Result<Box<dyn cpu::Runs<T> + '_>> {
        Ok(Box::new(self.on_host(ball)?))
    }

    fn on_gpu(&self, _: Ball) -> DeviceTree {
        self.device_tree()
    }

    fn is_untrusted(&self) -> bool {
        self.is_untrusted
    }

    fn gate(&self) -> Gate {
        self.gate
    }
}

kernel_struct! {
    pub struct DeviceTree: node::constants {
        nodes: DevicePtr<u8>,
        splitters: DevicePtr<u8>,
        frame: DevicePtr<Frame>,
        leaf_keys: DevicePtr<u32>,
        last_leaf: u32,
        last_node: u32,
        top_level: u32,
        key_bits: u32,
    }
}

impl cuda::Part for DeviceTree {
    const FILE: &str = "tree/runs.cuh";
}

kernel_struct! {
    struct TreeKeys {
        sort: SortKeys,
        points: DeviceCloud,
        tree: DeviceTree,
    }
}

kernel_struct! {
    struct FitBoxes: constants {
        nodes: DevicePtr<u8>,
        /// The level below. Null for the boxes of the leaves.
        children: DevicePtr<u8>,
        records: DeviceRecords,
        point_radii: DevicePtr<u8>,
        sorted_keys: DevicePtr<u32>,
        leaf_keys: DevicePtr<u32>,
        gate: Gate,
        box_count: u32,
        child_count: u32,
    }
}

kernels! {
    fit_curve(TreeKeys);
    tree_keys(TreeKeys);
    fit_boxes(FitBoxes);
}

pub static BUILD_PROGRAM: Program = Program {
    files: &["tree/build.cu"],
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declares: &[kernels],
};
