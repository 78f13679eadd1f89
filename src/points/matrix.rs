//! Points of any width, for the calls that scan every column.

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use super::{Cloud, DeviceCloud, MAX_POINTS, Real, computed_kind, ensure_batch, packed_as};
use crate::cuda::{CudaType, Declarations, DevicePtr, kernel_struct};
use crate::torch::TensorExt;

/// Contiguous float32 or float64 rows.
pub struct Matrix {
    values: Tensor,
    pub count: usize,
    pub width: usize,
    pub kind: Kind,
    pub device: Device,
}

impl Matrix {
    /// Takes `[N, F]` of any float dtype. Half types become float32.
    pub fn new(name: &str, points: &Tensor) -> Result<Self> {
        let &[count, width @ 1..=0x4000_0000] = points.shape() else {
            bail!("{name} must have shape [N, F] with F of 1 to 2^30, got {:?}", points.shape());
        };
        let (count, width, kind) = (count as usize, width as usize, computed_kind(name, points)?);
        ensure!(count <= MAX_POINTS, "{name} must have at most {MAX_POINTS} rows, got {count}");
        Ok(Self { values: packed_as(points, kind)?.0, count, width, kind, device: points.device() })
    }

    /// Checks an integer for each row, and gives them as int64.
    pub fn batch(&self, name: &str, batch: Option<&Tensor>) -> Result<Option<Tensor>> {
        let packed = |batch| {
            ensure_batch(name, batch, self.count, self.device)?;
            Ok(packed_as(batch, Kind::Int64)?.0)
        };
        batch.map(packed).transpose()
    }

    /// For up to three columns.
    pub fn as_cloud(&self) -> Result<Cloud> {
        Cloud::new("points", &self.values)
    }

    pub fn is_double(&self) -> bool {
        self.kind == Kind::Double
    }

    /// The value of a program's `REAL_BITS` setting.
    pub fn real_bits(&self) -> u32 {
        if self.is_double() { 64 } else { 32 }
    }

    pub fn on_cpu<T: Real>(&self) -> Result<HostMatrix<'_, T>> {
        Ok(HostMatrix { values: self.values.as_slice()?, width: self.width })
    }

    pub fn on_gpu(&self) -> DeviceMatrix {
        let (count, width) = (self.count as u32, self.width as u32);
        DeviceMatrix { values: DevicePtr::of(&self.values), count, width }
    }
}

#[derive(Clone, Copy)]
pub struct HostMatrix<'a, T> {
    values: &'a [T],
    pub width: usize,
}

impl<'a, T: Real> HostMatrix<'a, T> {
    #[inline(always)]
    pub fn row(&self, index: usize) -> &'a [T] {
        &self.values[index * self.width..][..self.width]
    }

    #[inline(always)]
    pub fn is_finite(&self, index: usize) -> bool {
        self.row(index).iter().fold(true, |all, value| all & value.is_finite())
    }
}

/// The file that defines `Real` reads clouds too.
fn declare_cloud(declarations: &mut Declarations) {
    DeviceCloud::declare(declarations);
}

kernel_struct! {
    /// `kernels/matrix.cuh` reads it.
    pub struct DeviceMatrix: declare_cloud {
        values: DevicePtr<u8>,
        count: u32,
        width: u32,
    }
}
