//! Sums a few float32 channels, such as coordinates or colours, without sorting the points.
//!
//! Integers add up to the same in any order. A first pass finds each voxel's count and, for each
//! channel, its largest magnitude. Those give the finest unit in which the sum fits 63 bits, and a
//! second pass adds whole units. The fractions, which few terms have, go likewise to a second
//! integer. A term thus keeps at least 65 bits below the largest, more than a sum in float64 would.
//! `kernels/voxelize/fixed_point.cu` has the same arithmetic.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::reduce::{Job, MEAN};
use crate::cpu::Workers;
use crate::cuda::{DevicePtr, Grid, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::torch::{TensorExt, empty};

/// Each channel costs two passes and 20 bytes a voxel. With more of them, one sort is cheaper.
pub const MAX_CHANNELS: usize = 6;

shared_constants! {
    const THREADS: u32 = 256;
    /// The points of a tile that one thread combines before it touches a voxel's totals.
    const RUN: u32 = 8;
    const INFINITY_BITS: u32 = f32::INFINITY.to_bits();
    const NAN_BITS: u32 = 0x7fc0_0000;
}

/// One channel of one voxel.
#[derive(Clone, Copy)]
struct Scale {
    /// The bits of the largest magnitude. NaN ranks above infinity.
    peak: u32,
    count: u32,
}

impl Scale {
    /// The bits that a term may have, for the count of them to fit 63.
    fn term_bits(self) -> i32 {
        31 + self.count.saturating_sub(1).leading_zeros() as i32
    }

    /// The unit is 2 to this power.
    fn exponent(self) -> i32 {
        (self.peak >> 23) as i32 - 126 - self.term_bits()
    }

    /// The whole units and the fraction. Beside an infinity or NaN, the halves of the first count
    /// the terms that pull up and down instead.
    fn term(self, value: f32) -> [i64; 2] {
        if self.peak < INFINITY_BITS {
            let units = f64::from(value) * power_of_two(-self.exponent());
            let whole = units as i64;
            return [whole, ((units - whole as f64) * power_of_two(self.term_bits())) as i64];
        }
        let is_beyond = |limit: f32| i64::from(value.is_nan() || value == limit);
        [is_beyond(f32::INFINITY) + (is_beyond(f32::NEG_INFINITY) << 32), 0]
    }

    fn result(self, [total, fractions]: [i64; 2], is_mean: bool) -> f32 {
        if self.peak < INFINITY_BITS {
            let units = total as f64 + fractions as f64 * power_of_two(-self.term_bits());
            let divisor = if is_mean { self.count.max(1) } else { 1 };
            return (units * power_of_two(self.exponent()) / f64::from(divisor)) as f32;
        }
        match (total as u32, total >> 32) {
            (_, 0) => f32::INFINITY,
            (0, _) => f32::NEG_INFINITY,
            _ => f32::from_bits(NAN_BITS),
        }
    }
}

fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// The result has at least one element.
pub fn sum(job: &Job, result: &mut Tensor) -> Result<()> {
    // Two totals for each result, then for each voxel its peaks and its count.
    let (totals, scales) = (job.voxels * job.channels, job.voxels * (job.channels + 1));
    let length = 2 * totals + scales.div_ceil(2);
    let mut scratch = empty(&[length], Kind::Int64, result.place())?;
    if result.place() == Device::Cpu {
        let (totals, scales) = scratch.as_mut_slice::<i64>()?.split_at_mut(2 * totals);
        let totals = totals.as_chunks_mut().0;
        return on_cpu(job, totals, bytemuck::cast_slice_mut(scales), result.as_mut_slice()?);
    }

    let kernels = Stream::current(result.place())?.load(&PROGRAM, &[job.channels as u32])?;
    let start = DevicePtr::of(&scratch);
    let sums = Sums {
        features: DevicePtr::of(&job.features),
        inverse: DevicePtr::of(&job.inverse),
        totals: start,
        fractions: start.offset(totals),
        scales: start.offset(2 * totals),
        result: DevicePtr::of(result),
        points: job.points as u32,
        voxels: job.voxels as u32,
        is_mean: job.reduction == MEAN,
    };
    let each_run = Grid::covering(job.points.div_ceil(RUN as usize), THREADS);
    kernels.stream.zero(start, length)?;
    kernels.launch(find_scales, each_run, sums)?;
    kernels.launch_early(add_terms, each_run, sums)?;
    kernels.launch_early(write_sums, Grid::covering(totals, THREADS), sums)
}

/// Each thread reads all of `inverse` and sums its own share of the voxels.
fn on_cpu(
    job: &Job,
    totals: &mut [[i64; 2]],
    scales: &mut [u32],
    result: &mut [f32],
) -> Result<()> {
    let (features, inverse): (&[f32], &[u32]) = (job.features.as_slice()?, job.inverse.as_slice()?);
    let (channels, is_mean) = (job.channels, job.reduction == MEAN);
    let workers = Workers::new(features.len() > 1 << 16)?;
    let share = job.voxels.div_ceil(workers.count());
    let shares = result
        .chunks_mut(share * channels)
        .zip(totals.chunks_mut(share * channels))
        .zip(scales.chunks_mut(share * (channels + 1)))
        .zip((0..).step_by(share));
    workers.for_each(shares, |(((result, totals), scales), first)| {
        totals.fill([0; 2]);
        scales.fill(0);
        let voxels = result.len() / channels;
        let own_points = || {
            let numbered = inverse.iter().map(|&voxel| (voxel as usize).wrapping_sub(first));
            numbered.zip(features.chunks_exact(channels)).filter(|&(voxel, _)| voxel < voxels)
        };
        for (voxel, values) in own_points() {
            let row = &mut scales[voxel * (channels + 1)..][..channels + 1];
            for (peak, value) in row.iter_mut().zip(values) {
                *peak = value.abs().to_bits().max(*peak);
            }
            row[channels] += 1;
        }
        let scales_of = |voxel: usize| {
            let row = &scales[voxel * (channels + 1)..][..channels + 1];
            row[..channels].iter().map(|&peak| Scale { peak, count: row[channels] })
        };
        for (voxel, values) in own_points() {
            let totals = &mut totals[voxel * channels..][..channels];
            for ((total, scale), &value) in totals.iter_mut().zip(scales_of(voxel)).zip(values) {
                let [whole, fraction] = scale.term(value);
                *total = [total[0] + whole, total[1] + fraction];
            }
        }
        let rows = result.chunks_mut(channels).zip(totals.chunks(channels));
        for (voxel, (row, totals)) in rows.enumerate() {
            for ((result, scale), &total) in row.iter_mut().zip(scales_of(voxel)).zip(totals) {
                *result = scale.result(total, is_mean);
            }
        }
    });
    Ok(())
}

kernel_struct! {
    struct Sums {
        features: DevicePtr<f32>,
        inverse: DevicePtr<u32>,
        totals: DevicePtr<u64>,
        fractions: DevicePtr<u64>,
        scales: DevicePtr<u32>,
        result: DevicePtr<f32>,
        points: u32,
        voxels: u32,
        is_mean: bool,
    }
}

kernels! {
    find_scales(Sums);
    add_terms(Sums);
    write_sums(Sums);
}

pub static PROGRAM: Program = Program {
    file: "voxelize/fixed_point.cu",
    settings: &["CHANNELS"],
    samples: &[&[1], &[MAX_CHANNELS as u32]],
    declares: &[constants, kernels],
};
