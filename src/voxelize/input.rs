//! Points or voxels with their batch items. Unlike a search's points, they may be integers.

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use tch::{Device, Kind, Tensor};

use crate::cuda::{DevicePtr, kernel_struct};
use crate::segments::HostIndex;
use crate::torch::{TensorExt, empty, ensure_on};

/// The hash map's limit on keys.
pub const MAX_ROWS: usize = 1_000_000_000;
/// In the order of the kernels' `COORDINATE` setting.
const KINDS: [Kind; 4] = [Kind::Float, Kind::Double, Kind::Int, Kind::Int64];

/// Contiguous, and in one of `KINDS`.
pub struct Input {
    coordinates: Tensor,
    /// Int32 or int64.
    batch: Option<Tensor>,
    pub count: usize,
    pub dims: usize,
    pub kind: Kind,
    pub device: Device,
}

impl Input {
    pub fn new(name: &str, given: &Tensor, batch: Option<&Tensor>) -> Result<Self> {
        let &[rows, dims @ 1..=3] = given.shape() else {
            bail!("{name} must have shape [N, D] with D of 1 to 3, got {:?}", given.shape());
        };
        let (count, dims, device) = (rows as usize, dims as usize, given.place());
        ensure!(count <= MAX_ROWS, "{name} must have at most {MAX_ROWS} rows, got {count}");
        let kind = match given.dtype_name() {
            "float16" | "bfloat16" | "float32" => Kind::Float,
            "float64" => Kind::Double,
            other => match integer_kind(other) {
                Some(kind) => kind,
                None => bail!(
                    "{name} must be float16, bfloat16, float32, float64 or integers that fit \
                     int64, got {other}"
                ),
            },
        };
        let batch = batch.map(|batch| {
            let (shape, dtype) = (batch.shape(), batch.dtype_name());
            ensure!(shape == [rows], "batch must have shape [{rows}], got {shape:?}");
            let Some(kind) = integer_kind(dtype) else {
                bail!("batch must be uint8, int8, int16, int32 or int64, got {dtype}");
            };
            ensure_on(device, name, "batch", batch)?;
            packed_as(batch, kind)
        });
        let batch = batch.transpose()?;
        Ok(Self { coordinates: packed_as(given, kind)?, batch, count, dims, kind, device })
    }

    pub fn is_batched(&self) -> bool {
        self.batch.is_some()
    }

    pub fn is_integer(&self) -> bool {
        matches!(self.kind, Kind::Int | Kind::Int64)
    }

    /// The value of a program's `COORDINATE` setting.
    pub fn setting(&self) -> u32 {
        KINDS.iter().position(|&kind| kind == self.kind).unwrap_or_default() as u32
    }

    /// Unwritten `coords` and `batch` for voxels of this input.
    pub fn empty_voxels(&self, count: usize) -> Result<[Tensor; 2]> {
        let items = if self.is_batched() { count } else { 0 };
        Ok([
            empty(&[count, self.dims], Kind::Int, self.device)?,
            empty(&[items], Kind::Int, self.device)?,
        ])
    }

    /// A row's coordinates, for a message. Raises instead if its item is beyond int32.
    pub fn describe(&self, what: &str, row: usize) -> Result<String> {
        let item = self.batch.as_ref().map_or(Ok(0), |batch| batch.f_int64_value(&[row as i64]))?;
        ensure!(
            i32::try_from(item).is_ok(),
            "batch must lie within int32, got {item} for {what} {row}"
        );
        let coordinates = self.coordinates.f_get(row as i64)?;
        Ok(if self.is_integer() {
            format!(
                "{what} {row} at {:?}",
                Vec::<i64>::try_from(coordinates.f_to_kind(Kind::Int64)?)?
            )
        } else {
            format!(
                "{what} {row} at {:?}",
                Vec::<f64>::try_from(coordinates.f_to_kind(Kind::Double)?)?
            )
        })
    }

    pub fn on_cpu<T: Pod>(&self) -> Result<HostInput<'_, T>> {
        let batch = match &self.batch {
            None => None,
            Some(batch) if batch.element_bytes() == 8 => Some(HostIndex::Wide(batch.as_slice()?)),
            Some(batch) => Some(HostIndex::Narrow(batch.as_slice()?)),
        };
        Ok(HostInput { coordinates: self.coordinates.as_slice()?, batch, dims: self.dims })
    }

    pub fn on_gpu(&self) -> DeviceInput {
        DeviceInput {
            coordinates: DevicePtr::of(&self.coordinates),
            batch: DevicePtr::of_optional(self.batch.as_ref()),
            count: self.count as u32,
            dims: self.dims as u32,
            batch_is_wide: self.batch.as_ref().is_some_and(|batch| batch.element_bytes() == 8),
        }
    }
}

fn integer_kind(dtype: &str) -> Option<Kind> {
    match dtype {
        "uint8" | "int8" | "uint16" | "int16" | "int32" => Some(Kind::Int),
        "uint32" | "int64" => Some(Kind::Int64),
        _ => None,
    }
}

fn packed_as(tensor: &Tensor, kind: Kind) -> Result<Tensor> {
    if tensor.element_bytes() == kind.elt_size_in_bytes() {
        tensor.packed()
    } else {
        tensor.f_to_kind(kind)?.packed()
    }
}

#[derive(Clone, Copy)]
pub struct HostInput<'a, T> {
    coordinates: &'a [T],
    batch: Option<HostIndex<'a>>,
    dims: usize,
}

impl<'a, T> HostInput<'a, T> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [T] {
        &self.coordinates[row * self.dims..][..self.dims]
    }

    #[inline(always)]
    pub fn rows<const DIMS: usize>(&self) -> &'a [[T; DIMS]] {
        self.coordinates.as_chunks().0
    }

    pub fn is_batched(&self) -> bool {
        self.batch.is_some()
    }

    /// Zero without a batch.
    #[inline(always)]
    pub fn item(&self, row: usize) -> i64 {
        self.batch.map_or(0, |batch| batch.at(row) as i64)
    }
}

kernel_struct! {
    /// `kernels/voxelize/input.cuh` reads it.
    pub struct DeviceInput {
        coordinates: DevicePtr<u8>,
        batch: DevicePtr<u8>,
        count: u32,
        dims: u32,
        batch_is_wide: bool,
    }
}
