//! Reading rows. Values are only bytes here, so any dtype serves.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result};
use tch::{Device, Tensor};

use super::values::{extents, row_count};
use super::{DeviceIndex, HostIndex, Index};
use crate::cpu::{Workers, prefetch_row, vectorized};
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};
use crate::torch::{IndexError, Operator, TensorExt, Value, empty_as, fill};

/// How many rows ahead of its copy a row is prefetched.
const LOOKAHEAD: usize = 32;

/// Unless it is `strict`, any entry that is no row reads as `fill`.
pub const GATHER: Operator = Operator {
    schema: "_gather(Tensor values, Tensor index, Scalar fill, bool strict) -> Tensor",
    waits: false,
    run: |call| {
        let values = call.get("values")?;
        let mut index =
            Index::new("index", call.get("index")?, row_count(values)? as usize)?.beside(values)?;
        if call.get("strict")? {
            index = index.strict_as_read();
        }
        Ok(vec![gather(values, &index, call.get("fill")?)?])
    },
};

/// The limit of `index` is the number of rows of `values`.
pub fn gather(values: &Tensor, index: &Index, filler: &Value) -> Result<Tensor> {
    let (row_shape, device) = (&values.shape()[1..], values.place());
    let mut result = empty_as(&extents(&[index.shape(), row_shape]), values, device)?;
    let bytes = result.addresses().len();
    if bytes == 0 {
        index.check().map_err(IndexError)?;
        index.assert_on_device()?;
        return Ok(result);
    }
    let (row_bytes, pattern) = (bytes / index.length, pattern(values, filler)?);
    let (span, stride) = span_of_rows(values, row_bytes)?;
    if device == Device::Cpu {
        let rows = HostGather {
            span: span.as_slice()?,
            index: index.on_cpu()?,
            limit: index.limit,
            stride,
            pattern,
        };
        if !rows.copy(result.as_mut_slice()?, row_bytes)? {
            index.check().map_err(IndexError)?;
        }
        return Ok(result);
    }

    let unit = 1 << (row_bytes | stride | span.addresses().start | 16).trailing_zeros();
    let arguments = Gather {
        index: index.on_gpu(),
        values: DevicePtr::of(&span),
        result: DevicePtr::of(&result),
        pattern: bytemuck::cast(pattern),
        row_units: (row_bytes / unit) as u64,
        stride_units: (stride / unit) as u64,
    };
    let kernels = Stream::current(device)?.load(&PROGRAM, &[unit as u32])?;
    kernels.launch(
        gather_rows,
        Grid::covering((bytes / unit).div_ceil(ITEMS), THREADS),
        arguments,
    )?;
    Ok(result)
}

/// 16 bytes of elements that are `filler`, as torch converts it.
fn pattern(values: &Tensor, filler: &Value) -> Result<[u8; 16]> {
    if matches!(filler, Value::Int(0) | Value::Bool(false)) {
        return Ok([0; 16]);
    }
    let mut elements = empty_as(&[16 / values.element_bytes()], values, Device::Cpu)?;
    fill(&mut elements, filler)
        .with_context(|| format!("the default or fill must fit {}", values.dtype_name()))?;
    Ok(elements.as_slice::<u8>()?.try_into()?)
}

/// Contiguous memory that holds the rows, and the bytes from one to the next. Rows that are whole,
/// such as some columns of a table, are not copied, so that a few of many cost little.
fn span_of_rows(values: &Tensor, row_bytes: usize) -> Result<(Tensor, usize)> {
    let element = values.element_bytes();
    if values.is_packed(1) || !values.f_select(0, 0)?.is_packed(element) {
        return Ok((values.packed()?, row_bytes));
    }
    let (rows, stride) = (values.shape()[0], values.stride()[0]);
    let length = (rows - 1) * stride + (row_bytes / element) as i64;
    Ok((values.f_as_strided([length], [1], None)?, stride as usize * element))
}

#[derive(Clone, Copy)]
struct HostGather<'a> {
    span: &'a [u8],
    index: HostIndex<'a>,
    limit: usize,
    stride: usize,
    pattern: [u8; 16],
}

impl HostGather<'_> {
    /// Returns whether every entry was a row or -1.
    fn copy(&self, result: &mut [u8], row_bytes: usize) -> Result<bool> {
        let workers = Workers::new(result.len() / row_bytes * (row_bytes + 64) >= 1 << 20);
        let (rows, is_good) = ((1usize << 19).div_ceil(row_bytes + 64), AtomicBool::new(true));
        let tasks = result.chunks_mut(rows * row_bytes).zip((0..).step_by(rows));
        workers.for_each(tasks, |(result, first)| {
            let all_good = match self.index {
                HostIndex::Narrow(entries) => {
                    self.copy_any_rows(result, &entries[first..], row_bytes)
                }
                HostIndex::Wide(entries) => {
                    self.copy_any_rows(result, &entries[first..], row_bytes)
                }
            };
            is_good.fetch_and(all_good, Relaxed);
        });
        Ok(is_good.into_inner())
    }

    /// A constant width turns each copy from a call into moves.
    fn copy_any_rows(
        &self,
        result: &mut [u8],
        entries: &[impl Copy + Into<i64>],
        width: usize,
    ) -> bool {
        macro_rules! by_width {
            ($($width:literal)*) => {
                match width {
                    $($width if self.stride == $width => self.copy_packed::<$width>(result, entries),)*
                    4 => self.copy_rows(result, entries, 4),
                    8 => self.copy_rows(result, entries, 8),
                    12 => self.copy_rows(result, entries, 12),
                    _ => self.copy_rows(result, entries, width),
                }
            };
        }
        by_width!(1 2 4 8 12 16 24 32 64 128)
    }

    /// With rows as arrays, one comparison tells both padding and the end of the values.
    fn copy_packed<const WIDTH: usize>(
        &self,
        result: &mut [u8],
        entries: &[impl Copy + Into<i64>],
    ) -> bool {
        let (rows, mut is_good) = (self.span.as_chunks::<WIDTH>().0, true);
        let filler: [u8; WIDTH] = std::array::from_fn(|byte| self.pattern[byte % 16]);
        vectorized(
            #[inline(always)]
            || {
                let results = result.as_chunks_mut().0.iter_mut().zip(entries);
                for (position, (result, &entry)) in results.enumerate() {
                    if let Some(&ahead) = entries.get(position + LOOKAHEAD).filter(|_| WIDTH > 16) {
                        prefetch_row(rows, ahead.into() as usize, 1);
                    }
                    match rows.get(entry.into() as usize) {
                        Some(row) => *result = *row,
                        None => (*result, is_good) = (filler, is_good & (entry.into() == -1)),
                    }
                }
                is_good
            },
        )
    }

    #[inline(always)]
    fn copy_rows(
        &self,
        result: &mut [u8],
        entries: &[impl Copy + Into<i64>],
        width: usize,
    ) -> bool {
        let (Self { span, limit, stride, pattern, .. }, mut is_good) = (*self, true);
        for (position, (result, &entry)) in result.chunks_exact_mut(width).zip(entries).enumerate()
        {
            // The processor's own lookahead reaches as far for short rows.
            if let Some(&ahead) = entries.get(position + LOOKAHEAD).filter(|_| width > 16) {
                prefetch_row(span, (ahead.into() as usize).wrapping_mul(stride), width);
            }
            let row = entry.into() as usize;
            if row < limit {
                result.copy_from_slice(&span[row * stride..][..width]);
            } else {
                result.chunks_mut(16).for_each(|it| it.copy_from_slice(&pattern[..it.len()]));
                is_good &= row == usize::MAX;
            }
        }
        is_good
    }
}

kernel_struct! {
    struct Gather {
        pattern: [u64; 2],
        index: DeviceIndex,
        values: DevicePtr<u8>,
        result: DevicePtr<u8>,
        row_units: u64,
        stride_units: u64,
    }
}

shared_constants! {
    const THREADS: u32 = 256;
    const ITEMS: usize = 4;
}

kernels! {
    gather_rows(Gather);
}

pub static PROGRAM: Program = Program {
    files: &["segments/gather.cu"],
    settings: &["UNIT_BYTES"],
    samples: &[&[1], &[16]],
    declares: &[constants, kernels],
};
