//! Rows of numbers, as the reductions take them.

use std::num::Wrapping;
use std::ops::{Add, Mul};

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use tch::{Kind, Tensor};

use crate::torch::{TensorExt, empty, ensure_on};

/// In the order of the kernels' `VALUE` setting.
const KINDS: [Kind; 3] = [Kind::Float, Kind::Double, Kind::Int64];

pub struct Values {
    pub tensor: Tensor,
    pub kind: Kind,
    /// The dimensions after the leading ones, and their product.
    pub row_shape: Vec<i64>,
    pub channels: usize,
}

impl Values {
    /// A row for each element of `leading`, with which the shape must begin.
    pub fn new(name: &str, tensor: &Tensor, leading: &[i64]) -> Result<Self> {
        let Some(row_shape) = tensor.shape().strip_prefix(leading).map(<[i64]>::to_vec) else {
            bail!(
                "{name} must have a shape that begins with {leading:?}, got {:?}",
                tensor.shape()
            );
        };
        let kind = match tensor.dtype_name() {
            "float32" => Kind::Float,
            "float64" => Kind::Double,
            "int64" => Kind::Int64,
            other => bail!("{name} must be float32, float64 or int64, got {other}"),
        };
        let channels = row_shape.iter().product::<i64>() as usize;
        Ok(Self { tensor: tensor.packed()?, kind, row_shape, channels })
    }

    /// As `new`, without the integers.
    pub fn floats(name: &str, tensor: &Tensor, leading: &[i64]) -> Result<Self> {
        let dtype = tensor.dtype_name();
        ensure!(matches!(dtype, "float32" | "float64"), "{name} must be floats, got {dtype}");
        Self::new(name, tensor, leading)
    }

    /// Another argument, which must have this dtype and device, and exactly `shape`.
    pub fn companion(&self, name: &str, tensor: &Tensor, shape: &[i64]) -> Result<Tensor> {
        ensure_on(self.tensor.place(), "values", name, tensor)?;
        let (ours, theirs) = (self.tensor.dtype_name(), tensor.dtype_name());
        ensure!(ours == theirs, "{name} must have the dtype of values, {ours}, got {theirs}");
        ensure!(
            tensor.shape() == shape,
            "{name} must have shape {shape:?}, got {:?}",
            tensor.shape()
        );
        tensor.packed()
    }

    /// A new tensor with rows of this shape.
    pub fn empty_rows(&self, leading: &[i64], kind: Kind) -> Result<Tensor> {
        empty(&extents(&[leading, &self.row_shape]), kind, self.tensor.place())
    }

    /// The settings `VALUE` and `WIDTH`. A thread takes 16 bytes of a row, if the rows of these
    /// values and of `others` are aligned for it, and otherwise one channel.
    pub fn settings(&self, others: &[&Tensor]) -> [u32; 2] {
        let width = 16 / self.kind.elt_size_in_bytes();
        let is_aligned = self.channels.is_multiple_of(width)
            && self.tensor.is_packed(16)
            && others.iter().all(|other| other.is_packed(16));
        let value = KINDS.iter().position(|&kind| kind == self.kind).unwrap_or_default();
        [value as u32, if is_aligned { width as u32 } else { 1 }]
    }
}

/// The dimensions of several shapes, one after another.
pub fn extents(shapes: &[&[i64]]) -> Vec<usize> {
    shapes.iter().copied().flatten().map(|&extent| extent as usize).collect()
}

/// The number of rows of the argument `values`.
pub fn row_count(values: &Tensor) -> Result<i64> {
    match values.shape() {
        [rows, ..] => Ok(*rows),
        [] => bail!("values must have shape [N, ...], got []"),
    }
}

pub trait Value: Pod + Default + PartialOrd + Send + Sync {
    /// What `scatter` sums in.
    type Wide: Sum<Self>;
}

/// A type that values of `T` are summed in.
pub trait Sum<T>: Copy + Default + Add<Output = Self> + Mul<Output = Self> {
    const ONE: Self;
    fn of(value: T) -> Self;
    fn total(self) -> T;
    /// By at least 1.
    fn divided(self, count: usize) -> Self;
}

macro_rules! float_sums {
    ($($value:ty => $sum:ty),*) => {$(
        impl Sum<$value> for $sum {
            const ONE: Self = 1.0;

            #[inline(always)]
            fn of(value: $value) -> Self {
                value.into()
            }

            #[inline(always)]
            fn total(self) -> $value {
                self as $value
            }

            #[inline(always)]
            fn divided(self, count: usize) -> Self {
                self / count.max(1) as Self
            }
        }
    )*};
}

float_sums!(f32 => f32, f32 => f64, f64 => f64);

impl Sum<i64> for Wrapping<i64> {
    const ONE: Self = Wrapping(1);

    #[inline(always)]
    fn of(value: i64) -> Self {
        Wrapping(value)
    }

    #[inline(always)]
    fn total(self) -> i64 {
        self.0
    }

    fn divided(self, _: usize) -> Self {
        unreachable!("integers have no mean")
    }
}

impl Value for f32 {
    type Wide = f64;
}

impl Value for f64 {
    type Wide = f64;
}

impl Value for i64 {
    type Wide = Wrapping<i64>;
}
