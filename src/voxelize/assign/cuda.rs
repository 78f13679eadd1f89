//! On CUDA, voxels are numbered by the map's election, in a table that lasts for one call.
//!
//! A slot is a voxel's first point and its count. It holds no key, which that point gives, and it
//! never takes a row. Clearing and filling it takes half the time that a map's table would.

use anyhow::Result;
use tch::Kind;

use super::{Assigned, Voxels};
use crate::cuda::{DevicePtr, Grid, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::{Cloud, DeviceCloud};
use crate::ranking::Ranking;
use crate::torch::empty;

shared_constants! {
    const THREADS: u32 = 256;
    const ROUNDS: u32 = 2;
}

/// The report and `first_beyond`, padded to a cache line.
const STATUS_WORDS: usize = 32;

kernel_struct! {
    struct Assign {
        points: DeviceCloud,
        voxel_size: [f64; 3],
        /// The number of voxels or, if some point's key does not fit, the complement of the first.
        report: DevicePtr<i64>,
        /// The complement of that point, or 0.
        first_beyond: DevicePtr<u32>,
        firsts: Ranking,
        /// For each slot, the best bid and the number of points.
        slots: DevicePtr<u32>,
        slot_count: u32,
        /// The low bits of a bid that its position leaves to a fingerprint.
        print_bits: u32,
        /// Each point's slot, and then its voxel.
        inverse: DevicePtr<u32>,
        coords: DevicePtr<i32>,
        batch: DevicePtr<i32>,
        counts: DevicePtr<u32>,
    }
}

kernels! {
    elect_firsts(Assign);
    rank_firsts(Assign);
    write_voxels(Assign);
}

pub static PROGRAM: Program = Program {
    files: &["voxelize/assign.cu"],
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declares: &[constants, kernels],
};

pub(super) fn assign(points: &Cloud, voxel_size: [f64; 3]) -> Result<Assigned> {
    let kernels = Stream::current(points.device)?.load(&PROGRAM, &[points.real_bits()])?;
    let slot_count = 2 * points.count;
    let slots_start = STATUS_WORDS + Ranking::length(points.count);
    let length = slots_start + 2 * slot_count;
    let scratch = empty(&[length / 2], Kind::Int64, points.device)?;
    let inverse = empty(&[points.count], Kind::Int, points.device)?;
    let words = DevicePtr::<u32>::of(&scratch);
    let job = Assign {
        points: points.on_gpu(),
        voxel_size,
        report: words.offset(0),
        first_beyond: words.offset(2),
        firsts: Ranking::at(words.offset(STATUS_WORDS), points.count),
        slots: words.offset(slots_start),
        slot_count: slot_count as u32,
        print_bits: (points.count as u32).leading_zeros(),
        inverse: DevicePtr::of(&inverse),
        coords: DevicePtr::NULL,
        batch: DevicePtr::NULL,
        counts: DevicePtr::NULL,
    };
    kernels.stream.zero(words, length)?;
    let tiles = points.count.div_ceil((ROUNDS * THREADS) as usize);
    kernels.launch(elect_firsts, Grid { blocks: tiles, threads: THREADS }, job)?;
    kernels.launch_early(rank_firsts, job.firsts.grid(), job)?;

    let report = scratch.f_int64_value(&[0])?;
    let Ok(count) = usize::try_from(report) else {
        return Ok(Assigned::Beyond { point: !report });
    };
    let voxels = Voxels::allocate(points, count, inverse)?;
    let job = Assign {
        coords: DevicePtr::of(&voxels.coords),
        batch: DevicePtr::of(&voxels.batch),
        counts: DevicePtr::of(&voxels.counts),
        ..job
    };
    kernels.launch(write_voxels, Grid::covering(points.count, THREADS), job)?;
    Ok(Assigned::Voxels(voxels))
}
