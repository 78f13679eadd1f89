//! Which row each entry of an index belongs to: by row splits, or by its last dimension.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use super::Index;
use crate::cuda::{DevicePtr, kernel_struct};
use crate::torch::{TensorExt, ensure_on};

/// The most rows of one call. A kernel numbers them in 32 bits.
const MAX_ROWS: usize = 1 << 31;

/// On CUDA the splits are not known to be good, so kernels keep within the pairs whatever they say.
pub struct Rows {
    splits: Option<Tensor>,
    /// Of every row, if there are no splits.
    width: usize,
    /// The leading dimensions of a tensor with something for each row.
    pub shape: Vec<i64>,
    pub count: usize,
    pub pairs: usize,
}

impl Rows {
    pub fn new(index: &Index, splits: Option<&Tensor>) -> Result<Self> {
        let (shape, width) = match (splits, index.shape()) {
            (None, [shape @ .., width]) => (shape.to_vec(), *width as usize),
            (None, []) => bail!("index must have shape [Q, K], got []"),
            (Some(splits), [_]) => match *splits.shape() {
                [length] if length > 0 => (vec![length - 1], 0),
                _ => bail!("row_splits must have shape [Q + 1], got {:?}", splits.shape()),
            },
            (_, shape) => bail!("index must have shape [E] with row_splits, got {shape:?}"),
        };
        let count = shape.iter().product::<i64>() as usize;
        ensure!(count <= MAX_ROWS, "index must have at most {MAX_ROWS} rows, got {count}");
        let splits = splits.map(|splits| checked_splits(splits, index)).transpose()?;
        Ok(Self { splits, width, shape, count, pairs: index.length })
    }

    /// The length that every row has, if it is known.
    pub fn width(&self) -> Option<usize> {
        self.splits.is_none().then_some(self.width)
    }

    pub fn on_cpu(&self) -> Result<HostRows<'_>> {
        Ok(match &self.splits {
            Some(splits) => HostRows::Split(splits.as_slice()?),
            None => HostRows::Even(self.width),
        })
    }

    pub fn on_gpu(&self) -> DeviceRows {
        DeviceRows {
            splits: DevicePtr::of_optional(self.splits.as_ref()),
            width: self.width as u64,
            pairs: self.pairs as u64,
            count: self.count as u32,
        }
    }
}

fn checked_splits(splits: &Tensor, index: &Index) -> Result<Tensor> {
    ensure_on(index.device(), "index", "row_splits", splits)?;
    let splits = match splits.dtype_name() {
        "int64" => splits.packed()?,
        "int32" => splits.f_to_kind(Kind::Int64)?.packed()?,
        other => bail!("row_splits must be int32 or int64, got {other}"),
    };
    let pairs = index.length as i64;
    let rule = || format!("row_splits must rise from 0 to the length of index, {pairs}");
    ensure!(splits.shape() != [1] || pairs == 0, "{}, got only one", rule());
    if index.device() == Device::Cpu {
        let splits: &[i64] = splits.as_slice()?;
        let (first, last) = (splits[0], splits[splits.len() - 1]);
        ensure!((first, last) == (0, pairs), "{}, got {first} to {last}", rule());
        if let Some(fall) = splits.windows(2).find(|two| two[0] > two[1]) {
            bail!("{}, got {} after {}", rule(), fall[1], fall[0]);
        }
    }
    Ok(splits)
}

#[derive(Clone, Copy)]
pub enum HostRows<'a> {
    Split(&'a [i64]),
    Even(usize),
}

impl HostRows<'_> {
    #[inline(always)]
    pub fn pairs_of(self, row: usize) -> Range<usize> {
        match self {
            Self::Split(splits) => splits[row] as usize..splits[row + 1] as usize,
            Self::Even(width) => row * width..(row + 1) * width,
        }
    }

    /// Each row that owns some of `pairs`, which is not empty, and those that it owns.
    #[inline(always)]
    pub fn pieces(self, pairs: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let row_of = |pair: usize| match self {
            Self::Split(splits) => splits[1..].partition_point(|&end| end as usize <= pair),
            Self::Even(width) => pair / width,
        };
        (row_of(pairs.start)..row_of(pairs.end - 1) + 1).map(move |row| {
            let Range { start, end } = self.pairs_of(row);
            (row, start.max(pairs.start)..end.min(pairs.end))
        })
    }
}

kernel_struct! {
    /// `kernels/segments/rows.cuh` reads it.
    pub struct DeviceRows {
        splits: DevicePtr<i64>,
        width: u64,
        pairs: u64,
        count: u32,
    }
}

impl DeviceRows {
    pub fn split(splits: &Tensor, pairs: usize) -> Self {
        let count = splits.shape()[0] as u32 - 1;
        Self { splits: DevicePtr::of(splits), width: 0, pairs: pairs as u64, count }
    }

    pub fn even(count: usize, width: usize) -> Self {
        Self { width: width as u64, pairs: (count * width) as u64, ..Self::counting(count) }
    }

    /// For a kernel that has the rows' bounds from elsewhere.
    pub fn counting(count: usize) -> Self {
        Self { splits: DevicePtr::NULL, width: 0, pairs: 0, count: count as u32 }
    }
}
