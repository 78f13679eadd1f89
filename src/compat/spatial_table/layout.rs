//! Open3D's table: which buckets a batch item owns, and which of them holds a point.
//! `kernels/compat/spatial_table/layout.cuh` is the same on the GPU.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::cpu::make_room;
use crate::cuda::{DevicePtr, kernel_struct, shared_constants};
use crate::points::Real;
use crate::torch::TensorExt;

pub const MAX_BUCKETS: usize = 1 << 30;
const MAX_ITEMS: usize = 1 << 26;

shared_constants! {
    const HASH_X: u32 = 73856096;
    const HASH_Y: u32 = 193649663;
    const HASH_Z: u32 = 83492791;
}

/// Cells are two radii wide.
pub fn cells_per_unit<T: Real>(radius: f64) -> T {
    (T::of(2.0) * T::of(radius)).recip()
}

/// The cell of a coordinate that is in units of cells. As in Open3D on x86, whatever int32 cannot
/// hold becomes its lowest value.
#[inline(always)]
pub fn cell_of<T: Real>(scaled: T) -> i32 {
    // The upper bound wraps to the lower one, which NaN gives too.
    scaled.floored_within(-(i32::MIN as f32)) as i32
}

/// The buckets of one batch item.
#[derive(Clone, Copy)]
pub struct Buckets {
    pub first: u32,
    pub count: u32,
}

impl Buckets {
    #[inline(always)]
    pub fn of_cell(self, cell: [i32; 3]) -> u32 {
        let [x, y, z] = cell.map(|coordinate| coordinate as u32);
        let hash = x.wrapping_mul(HASH_X) ^ y.wrapping_mul(HASH_Y) ^ z.wrapping_mul(HASH_Z);
        self.first + (hash as i32 as u64 % u64::from(self.count)) as u32
    }

    #[inline(always)]
    pub fn of_point<T: Real>(self, point: [T; 3], cells_per_unit: T) -> u32 {
        self.of_cell(point.map(|coordinate| cell_of(coordinate * cells_per_unit)))
    }
}

/// Reads splits that must rise from 0 to `total`, which is the number of `what`.
pub fn read_splits(
    name: &str,
    splits: &Tensor,
    kind: Kind,
    total: usize,
    what: &str,
) -> Result<Vec<u32>> {
    let dtype = if kind == Kind::Int { "int32" } else { "int64" };
    ensure!(
        splits.f_kind().ok() == Some(kind),
        "{name} must be {dtype}, got {}",
        splits.dtype_name()
    );
    let shape = splits.size();
    ensure!(
        matches!(shape[..], [length] if (1..=MAX_ITEMS + 1).contains(&(length as usize))),
        "{name} must have shape [B + 1], for at most {MAX_ITEMS} batch items, got {shape:?}"
    );
    let splits = splits.f_to_device(Device::Cpu)?.f_to_kind(Kind::Int64)?.packed()?;
    let splits: &[i64] = splits.as_slice()?;
    let (first, last) = (splits[0], splits[splits.len() - 1]);
    let rule = || format!("{name} must rise from 0 to the number of {what}, {total}");
    ensure!(first == 0 && last == total as i64, "{}, got {first} to {last}", rule());
    for (position, pair) in splits.windows(2).enumerate() {
        let (before, after) = (pair[0], pair[1]);
        ensure!(before <= after, "{}, got {before} at [{position}] and then {after}", rule());
    }
    let mut narrowed = vec![];
    make_room(&mut narrowed, splits.len());
    narrowed.extend(splits.iter().map(|&split| split as u32));
    Ok(narrowed)
}

/// The batch items: item `b` owns `rows[b]..rows[b + 1]` and `buckets[b]..buckets[b + 1]`.
#[derive(Clone, Copy)]
pub struct Items<'a> {
    pub rows: &'a [u32],
    /// No item is without a bucket.
    pub buckets: &'a [u32],
}

impl Items<'_> {
    pub fn bucket_count(self) -> usize {
        self.buckets[self.buckets.len() - 1] as usize
    }

    #[inline(always)]
    pub fn buckets_of(self, row: usize) -> Buckets {
        let item = self.rows[1..].partition_point(|&end| end as usize <= row);
        Buckets { first: self.buckets[item], count: self.buckets[item + 1] - self.buckets[item] }
    }

    /// The tensor must outlive the launches. A single item needs none.
    pub fn upload(self, device: Device) -> Result<(DeviceItems, Option<Tensor>)> {
        let count = self.rows.len() - 1;
        let splits = (count > 1).then(|| {
            let mut both: Vec<u32> = vec![];
            make_room(&mut both, 2 * self.rows.len());
            both.extend(self.rows.iter().chain(self.buckets));
            // The driver has read pageable memory by the time that even an asynchronous copy returns.
            Tensor::f_from_slice::<i32>(bytemuck::cast_slice(&both))?.f_to_device_(
                device,
                Kind::Int,
                true,
                false,
            )
        });
        let splits = splits.transpose()?;
        let items = DeviceItems {
            splits: DevicePtr::of_optional(splits.as_ref()),
            count: count as u32,
            bucket_count: self.bucket_count() as u32,
        };
        Ok((items, splits))
    }
}

kernel_struct! {
    pub struct DeviceItems: constants {
        /// The splits of the rows and then of the buckets, or null for a single item.
        splits: DevicePtr<u32>,
        count: u32,
        bucket_count: u32,
    }
}
