//! Sums a few float32 channels, such as coordinates or colours, without sorting the terms.
//!
//! Integers add up to the same in any order. A first pass finds each row's count and, for each
//! channel, its largest magnitude. Those give the finest unit in which the sum fits 63 bits, and a
//! second pass adds whole units. The fractions, which few terms have, go likewise to a second
//! integer. A term thus keeps at least 65 bits below the largest, more than a sum in float64 would.
//! `kernels/segments/fixed_point.cu` has the same arithmetic.

mod cpu;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::reduce::MEAN;
use super::values::Values;
use super::{DeviceIndex, Index};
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
    if result.place() != Device::Cpu {
        let (result, counts) = (DevicePtr::of(result), DevicePtr::of_optional(counts.as_deref()));
        return on_gpu(values, index, result, counts, None);
    }
    let counts = counts.map(TensorExt::as_mut_slice).transpose()?;
    cpu::sum(values, index, result.as_mut_slice()?, counts, None)
}

/// Rows of a float32 buffer that sums start from.
pub struct Stored<'a> {
    pub buffer: &'a Tensor,
    /// Int32, for each row of the index: its row of the buffer, or -1. On CUDA those come last.
    pub rows: &'a Tensor,
    /// Likewise, and -1 too if that row holds no term yet.
    pub sources: &'a Tensor,
}

/// On CUDA the sums replace the stored rows, and rows of the index that have none cost little.
pub fn add_on_gpu(values: &Values, index: &Index, stored: &Stored) -> Result<()> {
    on_gpu(values, index, DevicePtr::of(stored.buffer), DevicePtr::NULL, Some(stored))
}

/// On the CPU they are returned.
pub fn add_on_cpu(values: &Values, index: &Index, stored: &Stored) -> Result<Tensor> {
    let mut result = values.empty_rows(&[index.limit as i64], Kind::Float)?;
    cpu::sum(values, index, result.as_mut_slice()?, None, Some(stored))?;
    Ok(result)
}

fn on_gpu(
    values: &Values,
    index: &Index,
    result: DevicePtr<f32>,
    counts: DevicePtr<u32>,
    stored: Option<&Stored>,
) -> Result<()> {
    // Two totals for each result, then for each row its peaks and its count.
    let (rows, channels) = (index.limit, values.channels);
    let (totals, scales) = (rows * channels, rows * (channels + 1));
    let length = 2 * totals + scales.div_ceil(2);
    let scratch = empty(&[length], Kind::Int64, index.device())?;
    let kernels = Stream::current(index.device())?.load(&PROGRAM, &[channels as u32])?;
    let start = DevicePtr::of(&scratch);
    let tiles = index.length.div_ceil((RUN * THREADS) as usize);
    let is_small = tiles * channels <= 2 * kernels.stream.multiprocessors();
    let blocks_per_tile = if is_small { channels } else { 1 };
    let sums = Sums {
        blocks_per_tile: blocks_per_tile as u32,
        index: index.on_gpu(),
        values: DevicePtr::of(&values.tensor),
        totals: start,
        fractions: start.offset(totals),
        scales: start.offset(2 * totals),
        result,
        counts,
        stored_rows: DevicePtr::of_optional(stored.map(|stored| stored.rows)),
        stored_sources: DevicePtr::of_optional(stored.map(|stored| stored.sources)),
    };
    let each_run = Grid { blocks: tiles * blocks_per_tile, threads: THREADS };
    let each_sum = Grid::covering(totals, THREADS);
    let in_strides =
        Grid { blocks: each_sum.blocks.min(6 * kernels.stream.multiprocessors()), ..each_sum };
    match stored {
        Some(_) => kernels.launch_early(start_from_stored, in_strides, sums)?,
        None => kernels.stream.clear(start, length)?,
    }
    kernels.launch_early(find_scales, each_run, sums)?;
    kernels.launch_early(add_terms, each_run, sums)?;
    match stored {
        Some(_) => kernels.launch_early(replace_stored, in_strides, sums),
        None => kernels.launch_early(write_sums, each_sum, sums),
    }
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
        /// As in `Stored`, whose buffer is then the result.
        stored_rows: DevicePtr<i32>,
        stored_sources: DevicePtr<i32>,
        /// One, or one for each channel where the tiles are too few to fill the device.
        blocks_per_tile: u32,
    }
}

kernels! {
    find_scales(Sums);
    add_terms(Sums);
    write_sums(Sums);
    start_from_stored(Sums);
    replace_stored(Sums);
}

pub static PROGRAM: Program = Program {
    files: &["segments/fixed_point.cu"],
    settings: &["CHANNELS"],
    samples: &[&[1], &[MAX_CHANNELS as u32]],
    declares: &[constants, kernels],
};
