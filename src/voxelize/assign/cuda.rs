//! Three kernels: the election, its ranking, and the results. Only their sizes need a wait.

use anyhow::Result;
use tch::Kind;

use super::canvas::Canvas;
use super::{Assigned, Task, Voxels};
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels};
use crate::torch::empty;
use crate::voxelize::election::{Election, THREADS};
use crate::voxelize::input::DeviceInput;

/// The report and `first_beyond`, padded to a cache line.
const STATUS_WORDS: usize = 32;

kernel_struct! {
    struct Assign {
        points: DeviceInput,
        canvas: Canvas,
        election: Election,
        /// The number of voxels or, if some point's key does not fit, the complement of the first.
        report: DevicePtr<i64>,
        /// The complement of that point, or 0. Null if such a point is just in no voxel.
        first_beyond: DevicePtr<u32>,
        /// Each point's slot, and then its voxel.
        inverse: DevicePtr<u32>,
        /// May be null.
        copy: DevicePtr<u32>,
        coords: DevicePtr<i32>,
        batch: DevicePtr<i32>,
        counts: DevicePtr<u32>,
        /// Of those three.
        rows: u32,
    }
}

kernels! {
    elect_firsts(Assign);
    rank_firsts(Assign);
    write_voxels(Assign);
}

pub static PROGRAM: Program = Program {
    files: &["voxelize/assign.cu"],
    settings: &["COORDINATE"],
    samples: &[&[0], &[1], &[3]],
    declares: &[kernels],
};

pub(super) fn assign(task: &Task) -> Result<Assigned> {
    let points = task.points;
    let kernels = Stream::current(points.device)?.load(&PROGRAM, &[points.setting()])?;
    let length = STATUS_WORDS + Election::length(points.count, 2);
    let scratch = empty(&[length / 2], Kind::Int64, points.device)?;
    let words = DevicePtr::<u32>::of(&scratch);
    kernels.stream.clear(words.offset(0), length / 2)?;
    let inverse = task.ints(points.count)?;
    let job = Assign {
        points: points.on_gpu(),
        canvas: task.canvas,
        election: Election::at(words.offset(STATUS_WORDS), points.count),
        report: words.offset(0),
        first_beyond: if task.max_voxels.is_some() { DevicePtr::NULL } else { words.offset(2) },
        inverse: DevicePtr::of(&inverse),
        copy: DevicePtr::NULL,
        coords: DevicePtr::NULL,
        batch: DevicePtr::NULL,
        counts: DevicePtr::NULL,
        rows: 0,
    };
    kernels.launch_early(elect_firsts, job.election.grid(), job)?;
    kernels.launch_early(rank_firsts, job.election.firsts.grid(), job)?;
    let copy = task.ints(if task.copies { points.count } else { 0 })?;

    let rows = match task.max_voxels {
        Some(rows) => rows,
        None => match scratch.f_int64_value(&[0])? {
            report @ ..0 => return Ok(Assigned::Beyond { point: !report as usize }),
            report => report as usize,
        },
    };
    let (keys, counts) = (points.empty_voxels(rows)?, task.ints(rows)?);
    let job = Assign {
        copy: DevicePtr::of_optional(task.copies.then_some(&copy)),
        coords: DevicePtr::of(&keys[0]),
        batch: DevicePtr::of_optional(points.is_batched().then_some(&keys[1])),
        counts: DevicePtr::of(&counts),
        rows: rows as u32,
        ..job
    };
    kernels.launch_early(write_voxels, Grid::covering(points.count.max(rows), THREADS), job)?;
    Ok(Assigned::Voxels(Voxels { count: rows, keys, counts, inverses: [inverse, copy] }))
}
