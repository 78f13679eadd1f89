//! `scatter`, which also reduces the features of `voxelize`, and its backward pass.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::groups::{Groups, count_argument};
use super::reduce::{self, DeviceTerms, GROUP, HostTerms, MAX, MEAN, SUM, parse_reduction};
use super::values::{Sum, Value, Values, extents, row_count};
use super::{DeviceIndex, DeviceRows, Index, fixed_point};
use crate::cpu::{Workers, prefetch_row, vectorized};
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};
use crate::points::{MAX_POINTS, Real};
use crate::torch::{Call, Operator, TensorExt, empty, ensure_on};

/// `detail` is int32: for a mean each row's count, for an extreme the flat position that each value
/// came from or -1, and for a sum empty.
pub const SCATTER: Operator = Operator {
    schema: "_scatter(Tensor values, Tensor index, SymInt size, str reduce) \
             -> (Tensor result, Tensor detail)",
    waits: false,
    run: |call| {
        let (values, reduction) = (call.get("values")?, parse_reduction(call.get("reduce")?)?);
        let index = Index::new("index", call.get("index")?, count_argument(call, "size")?)?;
        index.ensure_leads("values", values)?;
        let index = index.beside(values)?.strict()?;
        Ok(scatter(&Values::new("values", values, index.shape())?, &index, reduction)?.into())
    },
};

/// For a mean or an extreme. That of a sum is `_gather`.
pub const SCATTER_BACKWARD: Operator = Operator {
    schema: "_scatter_backward(Tensor values, Tensor index, Tensor detail, str reduce) -> Tensor",
    waits: false,
    run: scatter_backward,
};

/// The result and its detail.
pub fn scatter(values: &Values, index: &Index, reduction: u32) -> Result<[Tensor; 2]> {
    ensure!(
        reduction != MEAN || values.kind != Kind::Int64,
        "values must be floats for \"mean\", got int64"
    );
    let (&Index { length, limit, .. }, device) = (index, index.device());
    ensure!(length <= MAX_POINTS, "index must have at most {MAX_POINTS} entries, got {length}");
    let mut result = values.empty_rows(&[limit as i64], values.kind)?;
    let mut detail =
        empty(&extents(&[&detail_shape(values, limit, reduction)]), Kind::Int, device)?;
    if limit == 0 || values.channels == 0 {
        index.assert_on_device()?;
        let _ = detail.f_zero_()?;
    } else if fixed_point::suits(values, reduction) {
        fixed_point::sum(values, index, &mut result, (reduction == MEAN).then_some(&mut detail))?;
    } else if device == Device::Cpu {
        let reduce = match values.kind {
            Kind::Float => on_cpu::<f32>,
            Kind::Double => on_cpu::<f64>,
            _ => on_cpu::<i64>,
        };
        reduce(values, &Groups::new(index)?, reduction, &mut result, detail.as_mut_slice()?)?;
    } else {
        let groups = Groups::new(index)?;
        let terms = DeviceTerms {
            rows: DeviceRows::counting(limit),
            groups: groups.on_gpu(),
            index: DeviceIndex::NONE,
            pairs_per_source: 1,
            weights: DevicePtr::NULL,
        };
        reduce::on_gpu(values, terms, length / GROUP, reduction, (&result, Some(&detail)))?;
    }
    Ok([result, detail])
}

fn detail_shape(values: &Values, size: usize, reduction: u32) -> Vec<i64> {
    match reduction {
        SUM => vec![0],
        MEAN => vec![size as i64],
        _ => [&[size as i64], &values.row_shape[..]].concat(),
    }
}

fn on_cpu<T: Value>(
    values: &Values,
    groups: &Groups,
    reduction: u32,
    result: &mut Tensor,
    detail: &mut [i32],
) -> Result<()> {
    let ((ids, starts), result) = (groups.on_cpu()?, result.as_mut_slice::<T>()?);
    let terms = HostTerms {
        values: values.tensor.as_slice()?,
        channels: values.channels,
        count: ids.len(),
        positions: |row: usize| starts[row] as usize..starts[row + 1] as usize,
        source: |position| ids.get(position).map_or(usize::MAX, |&id: &u32| id as usize),
    };
    if reduction >= MAX {
        return terms.extremes(result, detail, reduction);
    }
    let counts = starts.windows(2).map(|bounds| (bounds[1] - bounds[0]) as i32);
    detail.iter_mut().zip(counts).for_each(|(detail, count)| *detail = count);
    terms.sum(result, |_| T::Wide::ONE, reduction == MEAN)
}

fn scatter_backward(call: &Call) -> Result<Vec<Tensor>> {
    let (values, detail): (&Tensor, &Tensor) = (call.get("values")?, call.get("detail")?);
    let (size, reduction) = (row_count(values)?, parse_reduction(call.get("reduce")?)?);
    let index = Index::new("index", call.get("index")?, size as usize)?.beside(values)?;
    let values = Values::floats("values", values, &[size])?;
    ensure_on(index.device(), "values", "detail", detail)?;
    ensure!(
        reduction != SUM
            && detail.dtype_name() == "int32"
            && detail.shape() == detail_shape(&values, index.limit, reduction),
        "detail must be that of a mean or an extreme with a result like values"
    );
    let (detail, is_mean) = (detail.packed()?, reduction < MAX);
    let mut result = values.empty_rows(index.shape(), values.kind)?;
    if result.numel() == 0 {
        return Ok(vec![result]);
    }
    if index.device() == Device::Cpu {
        let spread = if values.kind == Kind::Float { spread::<f32> } else { spread::<f64> };
        spread(&values, &index, detail.as_slice()?, is_mean, &mut result)?;
        return Ok(vec![result]);
    }
    let settings @ [_, width] = values.settings(&[&detail]);
    let units = values.channels / width as usize;
    let arguments = Spread {
        index: index.on_gpu(),
        values: DevicePtr::of(&values.tensor),
        detail: DevicePtr::of(&detail),
        result: DevicePtr::of(&result),
        units: units as u64,
        is_mean,
    };
    let grid = Grid::covering((index.length * units).div_ceil(ITEMS), THREADS);
    Stream::current(index.device())?.load(&PROGRAM, &settings)?.launch(
        spread_rows,
        grid,
        arguments,
    )?;
    Ok(vec![result])
}

fn spread<T: Real>(
    values: &Values,
    index: &Index,
    detail: &[i32],
    is_mean: bool,
    result: &mut Tensor,
) -> Result<()> {
    let (channels, limit, result) = (values.channels, index.limit, result.as_mut_slice::<T>()?);
    let (values, index): (&[T], _) = (values.tensor.as_slice()?, index.on_cpu()?);
    let (workers, rows) = (Workers::new(result.len() > 1 << 16), (1usize << 15).div_ceil(channels));
    workers.for_each(
        result.chunks_mut(rows * channels).zip((0..).step_by(rows)),
        |(result, first)| {
            vectorized(
                #[inline(always)]
                || {
                    for (position, result) in (first..).zip(result.chunks_exact_mut(channels)) {
                        prefetch_row(
                            values,
                            index.at(position + 16).wrapping_mul(channels),
                            channels,
                        );
                        let row = index.at(position);
                        if row >= limit {
                            result.fill(T::zero());
                            continue;
                        }
                        let shares = result.iter_mut().zip(&values[row * channels..][..channels]);
                        if is_mean {
                            let count = T::of_integer(detail[row].into());
                            shares.for_each(|(share, &value)| *share = value / count);
                            continue;
                        }
                        for ((share, &value), &source) in shares.zip(&detail[row * channels..]) {
                            *share = if source == position as i32 { value } else { T::zero() };
                        }
                    }
                },
            );
        },
    );
    Ok(())
}

kernel_struct! {
    struct Spread {
        index: DeviceIndex,
        values: DevicePtr<u8>,
        detail: DevicePtr<i32>,
        result: DevicePtr<u8>,
        units: u64,
        is_mean: bool,
    }
}

shared_constants! {
    const THREADS: u32 = 256;
    const ITEMS: usize = 2;
}

kernels! {
    spread_rows(Spread);
}

pub static PROGRAM: Program = Program {
    files: &["segments/spread.cu"],
    settings: &["VALUE", "WIDTH"],
    samples: &[&[0, 4], &[1, 1]],
    declares: &[constants, kernels],
};
