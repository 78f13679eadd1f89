//! The launches of `dbscan`.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::Cores;
use crate::cells::Cells;
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};
use crate::torch::empty;
use crate::walk::cuda::{FULL_WARPS, program, sink};
use crate::walk::records::DeviceRecords;
use crate::walk::{Exclude, Space, Walk};

kernel_struct! {
    struct Unite {
        parents: DevicePtr<u32>,
    }
}

sink!(Unite, "unite_cores" in "clusters/unite.cu", splits: true);

kernel_struct! {
    struct Borders {
        clusters: DevicePtr<u32>,
        labels: DevicePtr<u32>,
    }
}

sink!(Borders, "label_borders" in "clusters/border.cu", splits: true);

kernel_struct! {
    struct Forest {
        records: DeviceRecords,
        /// May be null.
        counts: DevicePtr<u32>,
        /// For each slot: its parent; the lowest index in its tree, if it is a root; and its root,
        /// which becomes its cluster.
        parents: DevicePtr<u32>,
        lowest: DevicePtr<u32>,
        clusters: DevicePtr<u32>,
        /// For each index: whether it is the lowest of a cluster, and then how many up to it are.
        ranks: DevicePtr<u32>,
        labels: DevicePtr<u32>,
        min_points: u32,
    }
}

shared_constants! {
    const THREADS: u32 = 256;
}

kernels! {
    plant_cores(Forest);
    find_lowest(Forest);
    mark_lowest(Forest);
    label_cores(Forest);
}

pub static PROGRAM: Program = Program {
    files: &["clusters/label.cu"],
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declares: &[constants, kernels],
};

pub fn walk_programs<P: Space>() -> [Program; 2] {
    [program::<Cells, P, Unite>(), program::<Cells, P, Borders>()]
}

pub(super) fn label(walk: &Walk<Cells, impl Space>, cores: &Cores, labels: &Tensor) -> Result<()> {
    let points = walk.points();
    let kernels = Stream::current(points.device)?.load(&PROGRAM, &[points.real_bits()])?;
    let of_slots = empty(&[3, points.count], Kind::Int, points.device)?;
    let mut ranks = empty(&[points.count], Kind::Int, points.device)?;
    let parents = DevicePtr::<u32>::of(&of_slots);
    let forest = Forest {
        records: walk.records().on_gpu(),
        counts: DevicePtr::of_optional(cores.counts.as_ref()),
        parents,
        lowest: parents.offset(points.count),
        clusters: parents.offset(2 * points.count),
        ranks: DevicePtr::of(&ranks),
        labels: DevicePtr::of(labels),
        min_points: cores.min_points,
    };
    let slots = Grid::covering(points.count, THREADS);
    kernels.launch(plant_cores, slots, forest)?;
    walk.excluding(Exclude::Mirrors).launch(Unite { parents }, false, FULL_WARPS)?;
    kernels.launch(find_lowest, slots, forest)?;
    kernels.launch(mark_lowest, slots, forest)?;
    let _ = ranks.f_cumsum_(0, Kind::Int)?;
    kernels.launch(label_cores, slots, forest)?;
    if cores.min_points == 1 {
        return Ok(());
    }
    walk.launch(Borders { clusters: forest.clusters, labels: forest.labels }, false, FULL_WARPS)
}
