//! Sums a few float32 channels, such as coordinates or colours, without sorting the terms.
//!
//! Integers add up to the same in any order. A first pass finds each row's count and, for each
//! channel, its largest magnitude. Those give the finest unit in which the sum fits 63 bits, and a
//! second pass adds whole units. The fractions, which few terms have, go likewise to a second
//! integer. A term thus keeps at least 65 bits below the largest, more than a sum in float64 would.
//! `kernels/segments/fixed_point.cu` has the same arithmetic.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::reduce::MEAN;
use super::values::Values;
use super::{DeviceIndex, Index};
use crate::cpu::Workers;
use crate::cuda::{DevicePtr, Grid, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::torch::{TensorExt, empty};

/// Each channel costs two passes and 20 bytes a row. With more of them, one sort is cheaper.
const MAX_CHANNELS: usize = 6;

shared_constants! {
    const THREADS: u32 = 256;
    /// The terms of a tile that one thread combines before it touches a row's totals.
    const RUN: u32 = 8;
    const INFINITY_BITS: u32 = f32::INFINITY.to_bits();
    const NAN_BITS: u32 = 0x7fc0_0000;
}

/// One channel of one row.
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

pub fn suits(values: &Values, reduction: u32) -> bool {
    values.kind == Kind::Float && reduction <= MEAN && values.channels <= MAX_CHANNELS
}

/// The means if there are `counts` to write. The result has at least one element.
pub fn sum(
    values: &Values,
    index: &Index,
    result: &mut Tensor,
    counts: Option<&mut Tensor>,
) -> Result<()> {
    // Two totals for each result, then for each row its peaks and its count.
    let (rows, channels) = (index.limit, values.channels);
    let (totals, scales) = (rows * channels, rows * (channels + 1));
    let length = 2 * totals + scales.div_ceil(2);
    let mut scratch = empty(&[length], Kind::Int64, result.place())?;
    if result.place() == Device::Cpu {
        let (totals, scales) = scratch.as_mut_slice::<i64>()?.split_at_mut(2 * totals);
        let (totals, scales) = (totals.as_chunks_mut().0, bytemuck::cast_slice_mut(scales));
        on_cpu(values, index, (totals, scales), result.as_mut_slice()?, counts.is_some())?;
        if let Some(counts) = counts {
            let counts = counts.as_mut_slice()?.iter_mut();
            counts.zip(scales.chunks(channels + 1)).for_each(|(count, row)| *count = row[channels]);
        }
        return Ok(());
    }

    let kernels = Stream::current(result.place())?.load(&PROGRAM, &[channels as u32])?;
    let start = DevicePtr::of(&scratch);
    let sums = Sums {
        index: index.on_gpu(),
        values: DevicePtr::of(&values.tensor),
        totals: start,
        fractions: start.offset(totals),
        scales: start.offset(2 * totals),
        result: DevicePtr::of(result),
        counts: DevicePtr::of_optional(counts.as_deref()),
    };
    let each_run = Grid::covering(index.length.div_ceil(RUN as usize), THREADS);
    kernels.stream.zero(start, length)?;
    kernels.launch(find_scales, each_run, sums)?;
    kernels.launch_early(add_terms, each_run, sums)?;
    kernels.launch_early(write_sums, Grid::covering(totals, THREADS), sums)
}

/// Each thread reads all of the index and sums its own share of the rows.
fn on_cpu(
    values: &Values,
    index: &Index,
    (totals, scales): (&mut [[i64; 2]], &mut [u32]),
    result: &mut [f32],
    is_mean: bool,
) -> Result<()> {
    let (channels, values): (_, &[f32]) = (values.channels, values.tensor.as_slice()?);
    let workers = Workers::new(values.len() > 1 << 16)?;
    let (share, index) = (index.limit.div_ceil(workers.count()), index.on_cpu()?);
    let shares = result
        .chunks_mut(share * channels)
        .zip(totals.chunks_mut(share * channels))
        .zip(scales.chunks_mut(share * (channels + 1)))
        .zip((0..).step_by(share));
    workers.for_each(shares, |(((result, totals), scales), first)| {
        totals.fill([0; 2]);
        scales.fill(0);
        let rows = result.len() / channels;
        let own_terms = || {
            let numbered = (0..).map(|position| index.at(position).wrapping_sub(first));
            numbered.zip(values.chunks_exact(channels)).filter(|&(row, _)| row < rows)
        };
        for (row, values) in own_terms() {
            let scales = &mut scales[row * (channels + 1)..][..channels + 1];
            for (peak, value) in scales.iter_mut().zip(values) {
                *peak = value.abs().to_bits().max(*peak);
            }
            scales[channels] += 1;
        }
        let scales_of = |row: usize| {
            let scales = &scales[row * (channels + 1)..][..channels + 1];
            scales[..channels].iter().map(|&peak| Scale { peak, count: scales[channels] })
        };
        for (row, values) in own_terms() {
            let totals = &mut totals[row * channels..][..channels];
            for ((total, scale), &value) in totals.iter_mut().zip(scales_of(row)).zip(values) {
                let [whole, fraction] = scale.term(value);
                *total = [total[0] + whole, total[1] + fraction];
            }
        }
        let results = result.chunks_mut(channels).zip(totals.chunks(channels));
        for (row, (results, totals)) in results.enumerate() {
            for ((result, scale), &total) in results.iter_mut().zip(scales_of(row)).zip(totals) {
                *result = scale.result(total, is_mean);
            }
        }
    });
    Ok(())
}

kernel_struct! {
    struct Sums {
        index: DeviceIndex,
        values: DevicePtr<f32>,
        totals: DevicePtr<u64>,
        fractions: DevicePtr<u64>,
        scales: DevicePtr<u32>,
        result: DevicePtr<f32>,
        /// Null for a sum.
        counts: DevicePtr<u32>,
    }
}

kernels! {
    find_scales(Sums);
    add_terms(Sums);
    write_sums(Sums);
}

pub static PROGRAM: Program = Program {
    files: &["segments/fixed_point.cu"],
    settings: &["CHANNELS"],
    samples: &[&[1], &[MAX_CHANNELS as u32]],
    declares: &[constants, kernels],
};
