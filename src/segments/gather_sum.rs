//! `gather_sum`, and the two operators that are its derivatives and each other's.
//!
//! All three see the same pairs. A pair joins a row of the index to the row that its entry names.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::groups::{DeviceGroups, Groups};
use super::reduce::{self, DeviceTerms, GROUP, HostTerms, WEIGHTED};
use super::values::{Sum, Value, Values, extents, row_count};
use super::{DeviceIndex, DeviceRows, Index, Rows, add_in_order, edges};
use crate::cpu::{Workers, prefetch_row, vectorized};
use crate::cuda::{DevicePtr, Grid, Kernel, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::Real;
use crate::torch::{Call, Operator, TensorExt, empty, is_deterministic};

/// For each row of the index, the sum of its weighted `values`.
pub const GATHER_SUM: Operator = Operator {
    schema: "_gather_sum(Tensor values, Tensor index, Tensor? weights, Tensor? row_splits) -> Tensor",
    waits: false,
    run: gather_sum,
};

/// For each of `size` rows, the weighted sum of the `values` of the index's rows that name it.
pub const GATHER_SUM_TRANSPOSED: Operator = Operator {
    schema: "_gather_sum_transposed(Tensor values, Tensor index, Tensor? weights, \
             Tensor? row_splits, SymInt size) -> Tensor",
    waits: false,
    run: transposed,
};

/// For each pair, the product of the `values` that it names with the `row_values` of its row.
pub const PAIR_DOTS: Operator = Operator {
    schema: "_pair_dots(Tensor values, Tensor index, Tensor row_values, Tensor? row_splits) -> Tensor",
    waits: false,
    run: pair_dots,
};

struct Pairs {
    index: Index,
    rows: Rows,
}

impl Pairs {
    fn new(call: &Call, limit: i64) -> Result<Self> {
        let index = Index::new("index", call.get("index")?, limit as usize)?;
        let index = index.beside(call.get("values")?)?;
        Ok(Self { rows: Rows::new(&index, call.get("row_splits")?)?, index })
    }

    /// With the argument `values`, whose rows the entries name.
    fn naming_values(call: &Call) -> Result<(Self, Values)> {
        let count = row_count(call.get("values")?)?;
        Ok((Self::new(call, count)?, Values::floats("values", call.get("values")?, &[count])?))
    }

    fn weights(&self, call: &Call, values: &Values) -> Result<Option<Tensor>> {
        let weights: Option<&Tensor> = call.get("weights")?;
        weights.map(|weights| values.companion("weights", weights, self.index.shape())).transpose()
    }
}

fn gather_sum(call: &Call) -> Result<Vec<Tensor>> {
    let (pairs, values) = Pairs::naming_values(call)?;
    let (weights, Pairs { index, rows }) = (pairs.weights(call, &values)?, pairs);
    let (index, mut result) = (index.strict()?, values.empty_rows(&rows.shape, values.kind)?);
    if result.numel() == 0 {
        index.assert_on_device()?;
    } else if index.device() == Device::Cpu {
        let sum = if values.kind == Kind::Float { sum_on_cpu::<f32> } else { sum_on_cpu::<f64> };
        sum(&values, &Pairs { index, rows }, weights.as_ref(), &mut result)?;
    } else {
        let terms = DeviceTerms {
            rows: rows.on_gpu(),
            groups: DeviceGroups::NONE,
            index: index.on_gpu(),
            pairs_per_source: 1,
            weights: DevicePtr::of_optional(weights.as_ref()),
        };
        let groups = if rows.width().is_some_and(|k| k < GROUP) { 0 } else { rows.pairs / GROUP };
        reduce::on_gpu(&values, terms, groups, WEIGHTED, (&result, None))?;
    }
    Ok(vec![result])
}

/// Each pair's weight, which is 1 if there are none.
fn host_weights<T: Real>(weights: Option<&Tensor>) -> Result<impl Fn(usize) -> T + Sync> {
    let weights: &[T] = weights.map_or(Ok(&[][..]), TensorExt::as_slice)?;
    Ok(move |pair| weights.get(pair).copied().unwrap_or(T::one()))
}

fn sum_on_cpu<T: Real + Value + Sum<T>>(
    values: &Values,
    pairs: &Pairs,
    weights: Option<&Tensor>,
    result: &mut Tensor,
) -> Result<()> {
    let (index, rows) = (pairs.index.on_cpu()?, pairs.rows.on_cpu()?);
    let terms = HostTerms {
        values: values.tensor.as_slice::<T>()?,
        channels: values.channels,
        count: pairs.index.length,
        positions: |row| rows.pairs_of(row),
        source: |pair| index.at(pair),
    };
    terms.sum(result.as_mut_slice()?, host_weights::<T>(weights)?, false)
}

fn transposed(call: &Call) -> Result<Vec<Tensor>> {
    let size: i64 = call.get("size")?;
    ensure!((0..1 << 31).contains(&size), "size must be from 0 to {}, got {size}", i32::MAX);
    let pairs = Pairs::new(call, size)?;
    let values = Values::floats("values", call.get("values")?, &pairs.rows.shape)?;
    let weights = pairs.weights(call, &values)?;
    let (mut result, weights) = (values.empty_rows(&[size], values.kind)?, weights.as_ref());
    match result.place() {
        _ if result.numel() == 0 => {}
        Device::Cpu if values.kind == Kind::Float => {
            add_on_cpu::<f32>(&values, &pairs, weights, &mut result)?;
        }
        Device::Cpu => add_on_cpu::<f64>(&values, &pairs, weights, &mut result)?,
        _ if is_deterministic() && pairs.index.length > 0 => {
            add_sorted(&values, &pairs, weights, &result)?;
        }
        device => {
            Stream::current(device)?
                .zero(DevicePtr::<u8>::of(&result), result.addresses().len())?;
            // One channel for a thread, so that a warp's atomics fill whole sectors.
            let [value, _] = values.settings(&[]);
            launch(add_to_named_rows, [value, 1], &pairs, &values, [Some(&result), weights])?;
        }
    }
    Ok(vec![result])
}

fn add_on_cpu<T: Real>(
    values: &Values,
    pairs: &Pairs,
    weights: Option<&Tensor>,
    result: &mut Tensor,
) -> Result<()> {
    let (channels, values): (_, &[T]) = (values.channels, values.tensor.as_slice()?);
    let (index, rows) = (pairs.index.on_cpu()?, pairs.rows.on_cpu()?);
    let (weight, limit) = (host_weights::<T>(weights)?, pairs.index.limit);
    add_in_order(
        (result.as_mut_slice::<T>()?, || channels),
        pairs.index.length,
        |tile, bins| {
            for (row, pairs) in rows.pieces(tile) {
                for pair in pairs.filter(|&pair| index.at(pair) < limit) {
                    bins.add(index.at(pair), (row as u32, weight(pair)));
                }
            }
        },
        #[inline(always)]
        |totals, (row, weight)| {
            let values = &values[row as usize * channels..][..channels];
            totals.iter_mut().zip(values).for_each(|(total, &it)| *total = *total + weight * it);
        },
    )
}

/// Sorted by the rows that they name, the pairs need no atomics.
fn add_sorted(
    values: &Values,
    pairs: &Pairs,
    weights: Option<&Tensor>,
    result: &Tensor,
) -> Result<()> {
    let (Pairs { index, rows }, groups) = (pairs, Groups::new(&pairs.index)?);
    let owners = match rows.width() {
        Some(_) => None,
        None => Some(Index::new("rows", &edges::row_of_each_pair(index, rows)?, rows.count)?),
    };
    let terms = DeviceTerms {
        rows: DeviceRows::counting(index.limit),
        groups: groups.on_gpu(),
        index: owners.as_ref().map_or(DeviceIndex::NONE, Index::on_gpu),
        pairs_per_source: rows.width().unwrap_or(1) as u32,
        weights: DevicePtr::of_optional(weights),
    };
    reduce::on_gpu(values, terms, index.length / GROUP, WEIGHTED, (result, None))
}

fn pair_dots(call: &Call) -> Result<Vec<Tensor>> {
    let (pairs, values) = Pairs::naming_values(call)?;
    let shape = [&pairs.rows.shape[..], &values.row_shape].concat();
    let row_values = values.companion("row_values", call.get("row_values")?, &shape)?;
    let mut result = empty(&extents(&[pairs.index.shape()]), values.kind, pairs.index.device())?;
    if result.place() == Device::Cpu {
        let dots = if values.kind == Kind::Float { dots_on_cpu::<f32> } else { dots_on_cpu::<f64> };
        dots(&values, &pairs, &row_values, &mut result)?;
    } else {
        let (settings, named) = (values.settings(&[&row_values]), values.tensor.shallow_clone());
        let row_values = Values { tensor: row_values, ..values };
        launch(write_dots, settings, &pairs, &row_values, [Some(&named), Some(&result)])?;
    }
    Ok(vec![result])
}

fn dots_on_cpu<T: Real>(
    values: &Values,
    pairs: &Pairs,
    row_values: &Tensor,
    result: &mut Tensor,
) -> Result<()> {
    let (channels, values): (_, &[T]) = (values.channels, values.tensor.as_slice()?);
    let (row_values, result): (&[T], &mut [T]) = (row_values.as_slice()?, result.as_mut_slice()?);
    let (index, rows, limit) = (pairs.index.on_cpu()?, pairs.rows.on_cpu()?, pairs.index.limit);
    let tile = (1usize << 17).div_ceil(channels + 8);
    let workers = Workers::new(result.len() > 2 * tile);
    workers.for_each(result.chunks_mut(tile).zip((0..).step_by(tile)), |(result, first)| {
        vectorized(
            #[inline(always)]
            || {
                for (row, pairs) in rows.pieces(first..first + result.len()) {
                    let own = &row_values[row * channels..][..channels];
                    for pair in pairs {
                        prefetch_row(values, index.at(pair + 24).wrapping_mul(channels), channels);
                        result[pair - first] = match index.at(pair) {
                            named if named < limit => {
                                dot(own, &values[named * channels..][..channels])
                            }
                            _ => T::zero(),
                        };
                    }
                }
            },
        );
    });
    Ok(())
}

#[inline(always)]
fn dot<T: Real>(first: &[T], second: &[T]) -> T {
    let ((first, first_rest), (second, second_rest)) =
        (first.as_chunks::<8>(), second.as_chunks::<8>());
    let mut sums = [T::zero(); 8];
    for (first, second) in first.iter().zip(second) {
        (0..8).for_each(|i| sums[i] = sums[i] + first[i] * second[i]);
    }
    let [a, b, c, d] = [0, 1, 2, 3].map(|i| sums[i] + sums[i + 4]);
    first_rest.iter().zip(second_rest).fold((a + c) + (b + d), |sum, (&x, &y)| sum + x * y)
}

kernel_struct! {
    struct EachPair {
        index: DeviceIndex,
        rows: DeviceRows,
        /// Channels for each row of the index, and for each row that it names.
        row_values: DevicePtr<u8>,
        named: DevicePtr<u8>,
        /// A number for each pair: its weight, or its product.
        numbers: DevicePtr<u8>,
        units: u64,
        /// The threads of a pair, a power of two, and the pairs of a block.
        lanes: u32,
        tile: u32,
    }
}

shared_constants! {
    const THREADS: u32 = 256;
    const MAX_TILE: usize = 4 * THREADS as usize;
}

kernels! {
    add_to_named_rows(EachPair);
    write_dots(EachPair);
}

pub static PROGRAM: Program = Program {
    files: &["segments/each_pair.cu"],
    settings: &["VALUE", "WIDTH"],
    samples: &[&[0, 4], &[1, 1]],
    declares: &[constants, kernels],
};

fn launch(
    kernel: Kernel<EachPair>,
    settings: [u32; 2],
    pairs: &Pairs,
    row_values: &Values,
    [named, numbers]: [Option<&Tensor>; 2],
) -> Result<()> {
    let (stream, length) = (Stream::current(pairs.index.device())?, pairs.index.length);
    let units = row_values.channels / settings[1] as usize;
    let lanes = units.next_power_of_two().min(32);
    // A small job takes small tiles, so that it still fills the device.
    let tile = (length / (8 * stream.multiprocessors())).next_power_of_two();
    let tile = tile.clamp(THREADS as usize / lanes, MAX_TILE);
    let arguments = EachPair {
        index: pairs.index.on_gpu(),
        rows: pairs.rows.on_gpu(),
        row_values: DevicePtr::of(&row_values.tensor),
        named: DevicePtr::of_optional(named),
        numbers: DevicePtr::of_optional(numbers),
        units: units as u64,
        lanes: lanes as u32,
        tile: tile as u32,
    };
    let grid = Grid { blocks: length.div_ceil(tile), threads: THREADS };
    stream.load(&PROGRAM, &settings)?.launch(kernel, grid, arguments)
}
