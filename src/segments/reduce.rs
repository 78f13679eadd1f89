//! Reduces the terms of each row of a result, where a term is a row of some values.
//!
//! A row's terms are taken in order, in groups of [`GROUP`] whose results are combined in order.
//! That depends on the row alone, so every run and device gives the same bits, and yet a GPU can
//! spread a long row over its threads.

use std::ops::Range;

use anyhow::{Result, bail};
use tch::{Kind, Tensor};

use super::groups::DeviceGroups;
use super::values::{Sum, Value, Values};
use super::{DeviceIndex, DeviceRows};
use crate::cpu::{Workers, prefetch_row, vectorized};
use crate::cuda::{DevicePtr, Grid, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::torch::{TensorExt, empty};

shared_constants! {
    const THREADS: u32 = 256;
    pub const GROUP: usize = 256;
    pub const SUM: u32 = 0;
    pub const MEAN: u32 = 1;
    pub const MAX: u32 = 2;
    pub const MIN: u32 = 3;
    /// A sum in the values' own dtype, whose terms may have weights.
    pub const WEIGHTED: u32 = 4;
}

/// How many terms ahead of its use a row is prefetched.
const LOOKAHEAD: usize = 24;

pub fn parse_reduction(name: &str) -> Result<u32> {
    Ok(match name {
        "sum" => SUM,
        "mean" => MEAN,
        "max" => MAX,
        "min" => MIN,
        _ => bail!("reduce must be \"sum\", \"mean\", \"max\" or \"min\", got {name:?}"),
    })
}

/// The terms of a reduction on the CPU. They lie at positions that rise from row to row.
pub struct HostTerms<'a, T, Positions, Source> {
    pub values: &'a [T],
    /// At least one.
    pub channels: usize,
    pub count: usize,
    /// Those of a row.
    pub positions: Positions,
    /// The row of `values` at any position, or one that does not exist.
    pub source: Source,
}

impl<T, Positions, Source> HostTerms<'_, T, Positions, Source>
where
    T: Value,
    Positions: Fn(usize) -> Range<usize> + Sync,
    Source: Fn(usize) -> usize + Sync,
{
    /// Writes each row's sum, or its mean over its positions.
    pub fn sum<S: Sum<T>>(
        &self,
        result: &mut [T],
        weight: impl Fn(usize) -> S + Sync,
        is_mean: bool,
    ) -> Result<()> {
        let (workers, rows) = self.tasks(result.len())?;
        let tasks = result.chunks_mut(rows * self.channels).zip((0..).step_by(rows));
        workers.for_each(tasks, |(result, first)| {
            vectorized(
                #[inline(always)]
                || {
                    for (row, mut rest) in (first..).zip(result.chunks_exact_mut(self.channels)) {
                        // Constant widths keep the sums in registers.
                        macro_rules! in_blocks {
                            ($($width:literal)*) => {$(
                                while let Some(block) = rest.split_off_mut(..$width) {
                                    let channel = self.channels - rest.len() - $width;
                                    let terms = (self.positions)(row);
                                    let count = terms.len();
                                    let mut sums = self.sum_block::<S, $width>(terms, channel, &weight);
                                    if is_mean {
                                        sums.iter_mut().for_each(|sum| *sum = sum.divided(count));
                                    }
                                    block.iter_mut().zip(sums).for_each(|(it, sum)| *it = sum.total());
                                }
                            )*};
                        }
                        in_blocks!(32 8 4 3 1);
                    }
                },
            );
        });
        Ok(())
    }

    #[inline(always)]
    fn sum_block<S: Sum<T>, const WIDTH: usize>(
        &self,
        terms: Range<usize>,
        channel: usize,
        weight: impl Fn(usize) -> S,
    ) -> [S; WIDTH] {
        let (rows, mut total) = (self.values.len() / self.channels, [S::default(); WIDTH]);
        for start in terms.clone().step_by(GROUP) {
            let mut sums = [S::default(); WIDTH];
            for position in start..terms.end.min(start + GROUP) {
                self.prefetch(position, channel, WIDTH);
                let source = (self.source)(position);
                if source < rows {
                    let values = &self.values[source * self.channels + channel..][..WIDTH];
                    let weight = weight(position);
                    (0..WIDTH).for_each(|i| sums[i] = sums[i] + weight * S::of(values[i]));
                }
            }
            (0..WIDTH).for_each(|i| total[i] = total[i] + sums[i]);
        }
        total
    }

    /// Writes each row's extremes and the rows of `values` that they came from, or 0 and -1. The
    /// first NaN wins, and otherwise the first of equals. Every position has a source.
    pub fn extremes(&self, result: &mut [T], sources: &mut [i32], reduction: u32) -> Result<()> {
        let ((workers, rows), channels) = (self.tasks(result.len())?, self.channels);
        let tasks = result.chunks_mut(rows * channels).zip(sources.chunks_mut(rows * channels));
        let is_nan = |value: T| value.partial_cmp(&value).is_none();
        workers.for_each(tasks.zip((0..).step_by(rows)), |((result, sources), first)| {
            result.fill(T::default());
            sources.fill(-1);
            let rows = result.chunks_exact_mut(channels).zip(sources.chunks_exact_mut(channels));
            vectorized(
                #[inline(always)]
                || {
                    for (row, (bests, sources)) in (first..).zip(rows) {
                        for position in (self.positions)(row) {
                            self.prefetch(position, 0, channels);
                            let source = (self.source)(position);
                            let values = &self.values[source * channels..][..channels];
                            for ((best, from), &next) in
                                bests.iter_mut().zip(&mut *sources).zip(values)
                            {
                                let beats =
                                    if reduction == MAX { next > *best } else { next < *best };
                                let wins = beats | (*from < 0) | (is_nan(next) & !is_nan(*best));
                                (*best, *from) =
                                    if wins { (next, source as i32) } else { (*best, *from) };
                            }
                        }
                    }
                },
            );
        });
        Ok(())
    }

    #[inline(always)]
    fn prefetch(&self, position: usize, channel: usize, width: usize) {
        let row = (self.source)(position + LOOKAHEAD);
        prefetch_row(self.values, row.wrapping_mul(self.channels).wrapping_add(channel), width);
    }

    /// The threads, and the rows of one task.
    fn tasks(&self, elements: usize) -> Result<(Workers, usize)> {
        let work = elements + self.count * (self.channels + 8);
        let rows = (elements / self.channels).div_ceil(work.div_ceil(1 << 16));
        Ok((Workers::new(work > 1 << 17), rows))
    }
}

kernel_struct! {
    /// The terms of a reduction on a GPU. Each is a pair, which has a source row and a weight.
    pub struct DeviceTerms {
        /// The result's rows, and their pairs unless there are `groups`.
        pub rows: DeviceRows,
        pub groups: DeviceGroups,
        /// Each pair's source. With no index, each `pairs_per_source` pairs have the next one.
        pub index: DeviceIndex,
        pub pairs_per_source: u32,
        /// May be null.
        pub weights: DevicePtr<u8>,
    }
}

kernel_struct! {
    struct Reduce {
        terms: DeviceTerms,
        values: DevicePtr<u8>,
        /// The result of each full group.
        partials: DevicePtr<u8>,
        result: DevicePtr<u8>,
        /// For a mean each row's count, and for an extreme each value's source.
        detail: DevicePtr<i32>,
        /// The threads of a row.
        units: u64,
        groups: u64,
    }
}

kernels! {
    reduce_groups(Reduce);
    reduce_rows(Reduce);
}

pub static PROGRAM: Program = Program {
    files: &["segments/reduce.cu"],
    settings: &["VALUE", "WIDTH", "REDUCTION"],
    samples: &[&[0, 4, MEAN], &[1, 1, MAX], &[2, 2, SUM], &[0, 4, WEIGHTED]],
    declares: &[constants, kernels],
};

/// `groups` bounds the number of full groups. The result has at least one element.
pub fn on_gpu(
    values: &Values,
    terms: DeviceTerms,
    groups: usize,
    reduction: u32,
    (result, detail): (&Tensor, Option<&Tensor>),
) -> Result<()> {
    let ([value, width], device) = (values.settings(&[]), result.place());
    let kernels = Stream::current(device)?.load(&PROGRAM, &[value, width, reduction])?;
    let partial_bytes = if reduction == WEIGHTED { values.kind.elt_size_in_bytes() } else { 16 };
    let partials = empty(&[groups, values.channels, partial_bytes], Kind::Uint8, device)?;
    let units = values.channels / width as usize;
    let arguments = Reduce {
        terms,
        values: DevicePtr::of(&values.tensor),
        partials: DevicePtr::of(&partials),
        result: DevicePtr::of(result),
        detail: DevicePtr::of_optional(detail),
        units: units as u64,
        groups: groups as u64,
    };
    kernels.launch(reduce_groups, Grid::covering(groups * units, THREADS), arguments)?;
    kernels.launch(reduce_rows, Grid::covering(result.numel() / width as usize, THREADS), arguments)
}
