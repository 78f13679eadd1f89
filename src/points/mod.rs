//! Point clouds as operators take them: checked, packed, and viewed from either device.

mod matrix;
mod real;

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use crate::cpu::prefetch;
use crate::cuda::{DevicePtr, kernel_struct};
use crate::torch::{Call, TensorExt, ensure_on};

pub use matrix::{DeviceMatrix, HostMatrix, Matrix};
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
    /// Each point's batch item, as int64.
    batch: Option<Tensor>,
    is_converted: bool,
    pub count: usize,
    pub dims: usize,
    pub kind: Kind,
    pub device: Device,
    /// The memory of the copies that had to be made.
    pub copied_bytes: usize,
}

impl Cloud {
    /// Takes `[N, D]` of any float dtype. Half types become float32.
    pub fn new(name: &str, points: &Tensor) -> Result<Self> {
        Self::outline(name, points)?.converted()
    }

    /// Checks the points, and leaves them as they are. It gives no access to them until it is
    /// [`Self::converted`], which a search of stored cells for given queries does without.
    pub fn outline(name: &str, points: &Tensor) -> Result<Self> {
        let shape = points.size();
        let [count, dims @ 1..=3] = shape[..] else {
            bail!("{name} must have shape [N, D] with D of 1 to 3, got {shape:?}");
        };
        let (count, dims) = (count as usize, dims as usize);
        let kind = computed_kind(name, points)?;
        ensure!(count <= MAX_POINTS, "{name} must have at most {MAX_POINTS} rows, got {count}");
        let (coordinates, device) = (points.shallow_clone(), points.device());
        Ok(Self {
            coordinates,
            batch: None,
            is_converted: false,
            count,
            dims,
            kind,
            device,
            copied_bytes: 0,
        })
    }

    pub fn converted(&self) -> Result<Self> {
        let (coordinates, copied) = packed_as(&self.coordinates, self.kind)?;
        let batch = self.batch.as_ref().map(|batch| packed_as(batch, Kind::Int64)).transpose()?;
        let copied_bytes = self.copied_bytes + copied + batch.as_ref().map_or(0, |batch| batch.1);
        Ok(Self {
            coordinates,
            batch: batch.map(|batch| batch.0),
            is_converted: true,
            copied_bytes,
            ..*self
        })
    }

    /// Other float64 coordinates for the same points.
    pub fn moved_to(&self, coordinates: Tensor) -> Self {
        let batch = self.batch.as_ref().map(Tensor::shallow_clone);
        Self { coordinates, batch, kind: Kind::Double, ..*self }
    }

    /// Takes what Open3D's operators take: `[N, 3]`, float32 or float64.
    pub fn in_3d(name: &str, points: &Tensor) -> Result<Self> {
        let shape = points.size();
        ensure!(matches!(shape[..], [_, 3]), "{name} must have shape [N, 3], got {shape:?}");
        ensure!(
            matches!(points.f_kind(), Ok(Kind::Float | Kind::Double)),
            "{name} must be float32 or float64, got {}",
            points.dtype_name()
        );
        Self::new(name, points)
    }

    /// Adds an integer for each point, if there is one.
    pub fn with_batch(mut self, name: &str, batch: Option<&Tensor>) -> Result<Self> {
        let Some(batch) = batch else {
            return Ok(self);
        };
        ensure_batch(name, batch, self.count, self.device)?;
        self.batch = Some(batch.shallow_clone());
        if self.is_converted { self.converted() } else { Ok(self) }
    }

    /// The arguments `queries` and `query_batch`, for these points.
    pub fn queries_of(&self, call: &Call) -> Result<Option<Self>> {
        let query_batch: Option<&Tensor> = call.get("query_batch")?;
        let Some(queries) = call.get("queries")? else {
            ensure!(query_batch.is_none(), "query_batch must be None without queries");
            return Ok(None);
        };
        let queries = Self::new("queries", queries)?;
        queries.ensure_matches(self)?;
        ensure!(
            query_batch.is_some() == self.is_batched(),
            "with queries, batch and query_batch must both be given or neither, got only {}",
            if query_batch.is_some() { "query_batch" } else { "batch" }
        );
        queries.with_batch("query_batch", query_batch).map(Some)
    }

    /// Checks that these queries can be compared with the points.
    pub fn ensure_matches(&self, points: &Self) -> Result<()> {
        ensure_on(points.device, "points", "queries", &self.coordinates)?;
        ensure!(
            self.kind == points.kind,
            "queries must have the dtype of points, {}, got {}",
            if points.is_double() { "float64" } else { "float32" },
            self.coordinates.dtype_name()
        );
        ensure!(
            self.dims == points.dims,
            "queries must have shape [Q, {}], like points, got {:?}",
            points.dims,
            self.coordinates.size()
        );
        Ok(())
    }

    pub fn is_batched(&self) -> bool {
        self.batch.is_some()
    }

    pub fn is_double(&self) -> bool {
        self.kind == Kind::Double
    }

    /// The value of a program's `REAL_BITS` setting.
    pub fn real_bits(&self) -> u32 {
        if self.is_double() { 64 } else { 32 }
    }

    pub fn on_cpu<T: Real>(&self) -> Result<HostCloud<'_, T>> {
        assert!(self.is_converted);
        Ok(HostCloud {
            coordinates: self.coordinates.as_slice()?,
            batch: self.batch.as_ref().map_or(Ok(&[][..]), TensorExt::as_slice)?,
            dims: self.dims,
        })
    }

    pub fn on_gpu(&self) -> DeviceCloud {
        assert!(self.is_converted);
        DeviceCloud {
            coordinates: DevicePtr::of(&self.coordinates),
            batch: DevicePtr::of_optional(self.batch.as_ref()),
            count: self.count as u32,
            dims: self.dims as u32,
        }
    }
}

/// The dtype that points are computed in.
fn computed_kind(name: &str, points: &Tensor) -> Result<Kind> {
    match points.f_kind() {
        Ok(Kind::Double) => Ok(Kind::Double),
        Ok(Kind::Float | Kind::Half | Kind::BFloat16) => Ok(Kind::Float),
        _ => {
            bail!(
                "{name} must be float16, bfloat16, float32 or float64, got {}",
                points.dtype_name()
            )
        }
    }
}

fn ensure_batch(name: &str, batch: &Tensor, count: usize, device: Device) -> Result<()> {
    let (shape, dtype) = (batch.size(), batch.dtype_name());
    ensure!(shape == [count as i64], "{name} must have shape [{count}], got {shape:?}");
    ensure!(
        matches!(
            batch.f_kind(),
            Ok(Kind::Uint8 | Kind::Int8 | Kind::Int16 | Kind::Int | Kind::Int64)
        ),
        "{name} must be uint8, int8, int16, int32 or int64, got {dtype}"
    );
    ensure_on(device, "points", name, batch)
}

/// Also returns the bytes that it copied.
fn packed_as(tensor: &Tensor, kind: Kind) -> Result<(Tensor, usize)> {
    let packed =
        if tensor.kind() == kind { tensor.packed()? } else { tensor.f_to_kind(kind)?.packed()? };
    let copied = if packed.data_ptr() == tensor.data_ptr() { 0 } else { packed.addresses().len() };
    Ok((packed, copied))
}

#[inline(always)]
pub fn is_finite<T: Real>(point: [T; 3]) -> bool {
    point[0].is_finite() & point[1].is_finite() & point[2].is_finite()
}

#[derive(Clone, Copy)]
pub struct HostCloud<'a, T> {
    coordinates: &'a [T],
    batch: &'a [i64],
    dims: usize,
}

impl<T: Real> HostCloud<'_, T> {
    /// Axes that the cloud lacks are zero.
    #[inline(always)]
    pub fn point(&self, index: usize) -> [T; 3] {
        let given = &self.coordinates[index * self.dims..][..self.dims];
        [0, 1, 2].map(|axis| given.get(axis).copied().unwrap_or(T::zero()))
    }

    /// Zero without a batch.
    #[inline(always)]
    pub fn item(&self, index: usize) -> i64 {
        self.batch.get(index).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub fn prefetch(&self, index: usize) {
        prefetch(self.coordinates, index * self.dims);
    }
}

kernel_struct! {
    /// `kernels/points.cuh` reads it.
    pub struct DeviceCloud {
        coordinates: DevicePtr<u8>,
        batch: DevicePtr<i64>,
        count: u32,
        dims: u32,
    }
}
