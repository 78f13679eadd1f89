//! Reduces each voxel's features.
//!
//! Except for the sums of `fixed_point`, the points are first sorted by voxel. They are then taken
//! in ascending order, in groups of [`GROUP`] whose results are combined in order. That depends on
//! the voxel alone, so every run and device gives the same bits, and yet a GPU can spread a crowded
//! voxel over its threads.

use std::ops::Add;

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use tch::{Device, Kind, Tensor};

use super::fixed_point;
use crate::bucket_sort::{self, cuda::Sort, cuda::SortKeys};
use crate::cpu::{Workers, prefetch};
use crate::cuda::{DevicePtr, Grid, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::MAX_POINTS;
use crate::torch::{Call, TensorExt, empty, ensure_on};

shared_constants! {
    const THREADS: u32 = 256;
    const GROUP: usize = 64;
    const SUM: u32 = 0;
    pub const MEAN: u32 = 1;
    const MAX: u32 = 2;
    const MIN: u32 = 3;
    const FIRST: u32 = 4;
}

/// In the order of the constants above.
const REDUCTIONS: [&str; 5] = ["sum", "mean", "max", "min", "first"];
/// In the order of the kernels' `FEATURE` setting.
const KINDS: [Kind; 3] = [Kind::Float, Kind::Double, Kind::Int64];

pub struct Job {
    pub features: Tensor,
    pub inverse: Tensor,
    pub points: usize,
    pub channels: usize,
    pub voxels: usize,
    pub reduction: u32,
}

pub fn run(call: &Call) -> Result<Vec<Tensor>> {
    let (features, inverse): (&Tensor, &Tensor) = (call.get("features")?, call.get("inverse")?);
    let (name, voxels): (&str, i64) = (call.get("reduce")?, call.get("voxels")?);
    let Some(reduction) = REDUCTIONS.iter().position(|known| *known == name) else {
        bail!("reduce must be one of {REDUCTIONS:?}, got {name:?}");
    };
    let (reduction, device) = (reduction as u32, inverse.device());
    ensure!(
        inverse.dtype_name() == "int32" && inverse.dim() == 1 && inverse.numel() <= MAX_POINTS,
        "inverse must be int32 of shape [N] with N at most {MAX_POINTS}, got {} of shape {:?}",
        inverse.dtype_name(),
        inverse.size()
    );
    let points = inverse.numel();
    ensure!(
        (0..=points as i64).contains(&voxels),
        "voxels must be from 0 to {points}, got {voxels}"
    );
    ensure_on(device, "points", "features", features)?;
    let channels = match features.size()[..] {
        [rows, channels] if rows as usize == points => channels as usize,
        _ => bail!("features must have shape [{points}, C], got {:?}", features.size()),
    };
    let kind = features.f_kind().ok();
    let Some(variant) = KINDS.iter().position(|&known| kind == Some(known)) else {
        bail!("features must be float32, float64 or int64, got {}", features.dtype_name());
    };
    let kind = KINDS[variant];
    ensure!(
        reduction != MEAN || kind != Kind::Int64,
        "features must be floats for \"mean\", got int64"
    );

    let voxels = voxels as usize;
    let mut result =
        empty(&[voxels, channels], if reduction <= MEAN { kind } else { Kind::Int64 }, device)?;
    let job = Job {
        features: features.packed()?,
        inverse: inverse.packed()?,
        points,
        channels,
        voxels,
        reduction,
    };
    match (device, kind) {
        _ if result.numel() == 0 => {}
        (_, Kind::Float) if reduction <= MEAN && channels <= fixed_point::MAX_CHANNELS => {
            fixed_point::sum(&job, &mut result)?
        }
        (Device::Cpu, Kind::Float) => on_cpu::<f32>(&job, &mut result)?,
        (Device::Cpu, Kind::Double) => on_cpu::<f64>(&job, &mut result)?,
        (Device::Cpu, _) => on_cpu::<i64>(&job, &mut result)?,
        _ => on_gpu(&job, variant as u32, &result)?,
    }
    Ok(vec![result])
}

trait Feature: Pod + PartialOrd + Send + Sync {
    type Sum: Copy + Default + Add<Output = Self::Sum>;
    fn widened(self) -> Self::Sum;
    fn quotient(sum: Self::Sum, count: usize) -> Self;
}

macro_rules! float_feature {
    ($($float:ty),*) => {$(
        impl Feature for $float {
            type Sum = f64;

            fn widened(self) -> f64 {
                self.into()
            }

            fn quotient(sum: f64, count: usize) -> Self {
                (sum / count as f64) as Self
            }
        }
    )*};
}

float_feature!(f32, f64);

impl Feature for i64 {
    type Sum = std::num::Wrapping<i64>;

    fn widened(self) -> Self::Sum {
        std::num::Wrapping(self)
    }

    /// Integers have no mean.
    fn quotient(sum: Self::Sum, _: usize) -> Self {
        sum.0
    }
}

fn on_cpu<T: Feature>(job: &Job, result: &mut Tensor) -> Result<()> {
    let Job { points, channels, voxels, reduction, .. } = *job;
    let (features, inverse): (&[T], &[u32]) = (job.features.as_slice()?, job.inverse.as_slice()?);
    let workers = Workers::new(points * channels > 1 << 16)?;
    // Points with no voxel go to one more bucket.
    let keys = bucket_sort::cpu::keys(&workers, points, &|rows, keys| {
        keys.iter_mut()
            .zip(&inverse[rows])
            .for_each(|(key, &voxel)| *key = voxel.min(voxels as u32));
    })?;
    let mut ids = empty(&[points], Kind::Int, Device::Cpu)?;
    let mut starts = empty(&[voxels + 2], Kind::Int, Device::Cpu)?;
    bucket_sort::cpu::sort(
        &workers,
        keys.as_slice()?,
        ids.as_mut_slice()?,
        starts.as_mut_slice()?,
    )?;
    let groups =
        Groups { workers, ids: ids.as_slice()?, starts: starts.as_slice()?, features, channels };

    let value = |id: u32, channel: usize| features[id as usize * channels + channel];
    if reduction <= MEAN {
        groups.fill(result.as_mut_slice()?, |members, channel| {
            let zero = T::Sum::default();
            let sum_of = |group: &[u32]| {
                group.iter().fold(zero, |sum, &id| sum + value(id, channel).widened())
            };
            let sum = members.chunks(GROUP).fold(zero, |sum, group| sum + sum_of(group));
            T::quotient(sum, if reduction == MEAN { members.len() } else { 1 })
        });
    } else {
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        groups.fill(result.as_mut_slice()?, |members, channel| {
            let members =
                if reduction == FIRST { &members[..members.len().min(1)] } else { members };
            let best = members.iter().map(|&id| (value(id, channel), id)).reduce(|best, next| {
                let beats = if reduction == MAX { next.0 > best.0 } else { next.0 < best.0 };
                if beats || (is_nan(next.0) && !is_nan(best.0)) { next } else { best }
            });
            best.map_or(-1, |(_, id)| i64::from(id))
        });
    }
    Ok(())
}

/// Each voxel's points, on the CPU.
struct Groups<'a, T> {
    workers: Workers,
    ids: &'a [u32],
    starts: &'a [u32],
    features: &'a [T],
    channels: usize,
}

impl<T: Sync> Groups<'_, T> {
    fn fill<R: Send>(&self, result: &mut [R], reduce: impl Fn(&[u32], usize) -> R + Sync) {
        const TASK: usize = 256;
        self.workers.for_each(
            result.chunks_mut(TASK * self.channels).enumerate(),
            |(task, rows)| {
                for (voxel, row) in (task * TASK..).zip(rows.chunks_mut(self.channels)) {
                    let (start, end) =
                        (self.starts[voxel] as usize, self.starts[voxel + 1] as usize);
                    for &id in self.ids.iter().skip(start + 32).take((end - start).min(32)) {
                        prefetch(self.features, id as usize * self.channels);
                    }
                    for (channel, result) in row.iter_mut().enumerate() {
                        *result = reduce(&self.ids[start..end], channel);
                    }
                }
            },
        );
    }
}

kernel_struct! {
    struct Reduce {
        sort: SortKeys,
        inverse: DevicePtr<u32>,
        sorted_voxels: DevicePtr<u32>,
        ids: DevicePtr<u32>,
        starts: DevicePtr<u32>,
        features: DevicePtr<u8>,
        /// The result of each full group, 16 bytes for each channel.
        partials: DevicePtr<u8>,
        result: DevicePtr<u8>,
        channels: u64,
        voxels: u32,
        groups: u32,
    }
}

kernels! {
    sort_keys(Reduce);
    reduce_groups(Reduce);
    reduce_voxels(Reduce);
}

pub static PROGRAM: Program = Program {
    file: "voxelize/reduce.cu",
    settings: &["FEATURE", "REDUCTION"],
    samples: &[&[0, MEAN], &[1, MAX], &[2, SUM], &[2, FIRST]],
    declares: &[constants, kernels],
};

fn on_gpu(job: &Job, variant: u32, result: &Tensor) -> Result<()> {
    let Job { points, channels, voxels, reduction, .. } = *job;
    let device = result.device();
    let kernels = Stream::current(device)?.load(&PROGRAM, &[variant, reduction])?;
    let groups = if reduction == FIRST { 0 } else { points / GROUP };
    let sort = Sort::new(device, points, voxels + 1)?;
    let ids_and_starts = empty(&[points + voxels + 2], Kind::Int, device)?;
    let partials = empty(&[groups, channels, 2], Kind::Int64, device)?;
    let ids = DevicePtr::of(&ids_and_starts);
    let arguments = Reduce {
        sort: sort.keys(),
        inverse: DevicePtr::of(&job.inverse),
        sorted_voxels: sort.sorted_keys(),
        ids,
        starts: ids.offset(points),
        features: DevicePtr::of(&job.features),
        partials: DevicePtr::of(&partials),
        result: DevicePtr::of(result),
        channels: channels as u64,
        voxels: voxels as u32,
        groups: groups as u32,
    };
    sort.clear()?;
    kernels.launch(sort_keys, sort.keys_grid(), arguments)?;
    sort.run(ids)?;
    sort.write_starts(arguments.starts)?;
    kernels.launch(reduce_groups, Grid::covering(groups * channels, THREADS), arguments)?;
    kernels.launch(reduce_voxels, Grid::covering(voxels * channels, THREADS), arguments)
}
