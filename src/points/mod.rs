//! Point clouds as operators take them: checked, packed, and viewed from either device.

mod real;

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::cuda::{DevicePtr, kernel_struct};
use crate::torch::TensorExt;

pub use real::Real;
pub(crate) use real::with_real;

/// The most points, or queries, of one call. Sums of two slots then stay within 32 bits.
pub const MAX_POINTS: usize = 1 << 30;

/// Checks a radius or a cell width.
pub fn ensure_length(name: &str, length: f64) -> Result<()> {
    ensure!(length.is_finite() && length > 0.0, "{name} must be positive and finite, got {length}");
    Ok(())
}

/// Contiguous float32 or float64 points of one to three dimensions.
pub struct Cloud {
    coordinates: Tensor,
    pub count: usize,
    pub dims: usize,
    pub kind: Kind,
    pub device: Device,
}

impl Cloud {
    /// Takes what Open3D's operators take: `[N, 3]`, float32 or float64.
    pub fn in_3d(name: &str, points: &Tensor) -> Result<Self> {
        let shape = points.size();
        ensure!(matches!(shape[..], [_, 3]), "{name} must have shape [N, 3], got {shape:?}");
        ensure!(
            matches!(points.f_kind(), Ok(Kind::Float | Kind::Double)),
            "{name} must be float32 or float64, got {}",
            points.dtype_name()
        );
        let (count, dims) = (shape[0] as usize, shape[1] as usize);
        ensure!(count <= MAX_POINTS, "{name} must have at most {MAX_POINTS} rows, got {count}");
        let (kind, device) = (points.kind(), points.device());
        Ok(Self { coordinates: points.packed()?, count, dims, kind, device })
    }

    pub fn is_double(&self) -> bool {
        self.kind == Kind::Double
    }

    /// The value of a program's `REAL_BITS` setting.
    pub fn real_bits(&self) -> u32 {
        if self.is_double() { 64 } else { 32 }
    }

    pub fn on_cpu<T: Real>(&self) -> Result<HostCloud<'_, T>> {
        Ok(HostCloud { coordinates: self.coordinates.as_slice()?, dims: self.dims })
    }

    pub fn on_gpu(&self) -> DeviceCloud {
        DeviceCloud {
            coordinates: DevicePtr::of(&self.coordinates),
            count: self.count as u32,
            dims: self.dims as u32,
        }
    }
}

#[derive(Clone, Copy)]
pub struct HostCloud<'a, T> {
    coordinates: &'a [T],
    dims: usize,
}

impl<T: Real> HostCloud<'_, T> {
    /// Axes that the cloud lacks are zero.
    #[inline(always)]
    pub fn point(&self, index: usize) -> [T; 3] {
        let given = &self.coordinates[index * self.dims..][..self.dims];
        [0, 1, 2].map(|axis| given.get(axis).copied().unwrap_or(T::zero()))
    }
}

kernel_struct! {
    /// `kernels/points.cuh` reads it.
    pub struct DeviceCloud {
        coordinates: DevicePtr<u8>,
        count: u32,
        dims: u32,
    }
}
