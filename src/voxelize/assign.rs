//! Gives each point its voxel.
//!
//! No key is free to mean "no voxel", so a point that is not finite borrows the key of the first
//! finite one. That adds no voxel and changes no voxel's number.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use crate::bucket_sort::cpu::{CHUNK, workers};
use crate::cuda::{DevicePtr, Grid, Kernels, Program, Stream};
use crate::cuda::{kernel_files, kernel_struct, shared_constants};
use crate::points::{Cloud, DeviceCloud, Real, ensure_length, is_finite, with_real};
use crate::torch::{Call, TensorExt, Value, call_operator, empty};

/// The hash map's limit on keys.
const MAX_POINTS: usize = 1_000_000_000;

shared_constants! {
    const THREADS: u32 = 256;
    /// The words of the status. These three are the complement of the first such point, or 0.
    const FIRST_FINITE: usize = 0;
    const FIRST_FAR: usize = 1;
    const FIRST_WIDE_ITEM: usize = 2;
    const VOXELS: usize = 3;
    const STATUS_WORDS: usize = 4;
}

kernel_struct! {
    struct Assign {
        points: DeviceCloud,
        voxel_size: [f64; 3],
        keys: DevicePtr<i32>,
        inverse: DevicePtr<i32>,
        /// After it, room for the count of as many voxels as there are points.
        status: DevicePtr<u32>,
    }
}

kernel_struct! {
    struct WriteVoxels {
        key_buffer: DevicePtr<i32>,
        status: DevicePtr<u32>,
        coords: DevicePtr<i32>,
        /// Null without a batch.
        batch: DevicePtr<i32>,
        counts: DevicePtr<u32>,
        dims: u32,
    }
}

pub static PROGRAM: Program = Program {
    name: "voxelize_assign",
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declarations: || {
        [constants(), DeviceCloud::declaration(), Assign::declaration(), WriteVoxels::declaration()]
            .concat()
    },
    files: kernel_files!["points.cuh", "voxelize/assign.cu"],
};

pub fn run(call: &Call) -> Result<Vec<Tensor>> {
    let given: &Tensor = call.get("points")?;
    let rows = given.size().first().map_or(0, |&rows| rows as usize);
    ensure!(rows <= MAX_POINTS, "points must have at most {MAX_POINTS} rows, got {rows}");
    let points = Cloud::new("points", given)?.with_batch("batch", call.get("batch")?)?;
    let voxel_size = with_real!(points, per_axis(call.get("voxel_size")?, points.dims))?;
    let (dims, device) = (points.dims, points.device);

    // A key is the voxel's coordinates, and then its batch item.
    let mut keys = empty(&[points.count, key_width(&points)], Kind::Int, device)?;
    let mut words = empty(&[STATUS_WORDS + points.count], Kind::Int, device)?;
    let [inverse, key_buffer] = if device == Device::Cpu {
        with_real!(points, assign_on_cpu(&points, voxel_size, &mut keys, &mut words))?
    } else {
        assign_on_gpu(&points, voxel_size, &keys, &words)?
    };

    let status = words.f_narrow(0, 0, STATUS_WORDS as i64)?.f_to_device(Device::Cpu)?;
    let status: &[u32] = status.as_slice()?;
    let first = |word: usize| (status[word] != 0).then_some(!status[word]);
    if let Some(point) = first(FIRST_FAR) {
        let coordinates =
            Vec::<f64>::try_from(given.f_get(point.into())?.f_to_kind(Kind::Double)?)?;
        bail!(
            "points / voxel_size must lie within int32, got point {point} at {coordinates:?} with \
             voxel_size {:?}",
            call.get::<&[f64]>("voxel_size")?
        );
    }
    if let Some(point) = first(FIRST_WIDE_ITEM) {
        let item = call.get::<&Tensor>("batch")?.f_int64_value(&[point.into()])?;
        bail!("batch must lie within int32, got {item} for point {point}");
    }

    let voxels = status[VOXELS] as usize;
    let mut coords = empty(&[voxels, dims], Kind::Int, device)?;
    let mut batch = empty(&[if points.is_batched() { voxels } else { 0 }], Kind::Int, device)?;
    let mut counts = empty(&[voxels], Kind::Int, device)?;
    if device == Device::Cpu {
        let keys = key_buffer.f_narrow(0, 0, voxels as i64)?;
        coords.f_copy_(&keys.f_narrow(1, 0, dims as i64)?)?;
        if points.is_batched() {
            batch.f_copy_(&keys.f_select(1, dims as i64)?)?;
        }
        counts.f_copy_(&words.f_narrow(0, STATUS_WORDS as i64, voxels as i64)?)?;
    } else {
        let arguments = WriteVoxels {
            key_buffer: DevicePtr::of(&key_buffer),
            status: DevicePtr::of(&words),
            coords: DevicePtr::of(&coords),
            batch: DevicePtr::of_optional(points.is_batched().then_some(&batch)),
            counts: DevicePtr::of(&counts),
            dims: dims as u32,
        };
        kernels(&points)?.launch("write_voxels", Grid::covering(voxels, THREADS), arguments)?;
    }
    Ok(vec![coords, batch, inverse, counts])
}

fn per_axis<T: Real>(sizes: &[f64], dims: usize) -> Result<[f64; 3]> {
    ensure!(
        sizes.len() == 1 || sizes.len() == dims,
        "voxel_size must be one number or one for each of the {dims} axes, got {sizes:?}"
    );
    for &size in sizes {
        ensure_length("voxel_size", size)?;
        ensure!(
            T::of(size).is_finite() && T::of(size) > T::zero(),
            "voxel_size must be positive and finite in the dtype of points, got {size:e}"
        );
    }
    Ok([0, 1, 2].map(|axis| sizes[axis % sizes.len()]))
}

fn key_width(points: &Cloud) -> usize {
    points.dims + usize::from(points.is_batched())
}

fn kernels(points: &Cloud) -> Result<Kernels> {
    Stream::current(points.device)?.load(&PROGRAM, &[points.real_bits()])
}

/// Each key's row in a new map, and that map's key buffer.
fn number_keys(keys: &Tensor) -> Result<[Tensor; 2]> {
    let tensor = |tensor: &Tensor| Value::Tensor(tensor.shallow_clone());
    let arguments = vec![
        ("fresh", tensor(keys)),
        ("capacity", Value::Int(keys.shape()[0])),
        ("key_dim", Value::Int(keys.shape()[1])),
        ("backend", Value::Str(b"flat")),
    ];
    let [table, key_buffer] = call_operator("hashmap_create", arguments)?;
    let arguments = vec![
        ("table", Value::Tensor(table)),
        ("key_buffer", tensor(&key_buffer)),
        ("keys", tensor(keys)),
        ("value_buffer", Value::None),
        ("values", Value::None),
    ];
    let [rows, _] = call_operator("hashmap_insert", arguments)?;
    Ok([rows, key_buffer])
}

/// Fills `words` with the status and the counts. Returns the inverse and the voxels' keys.
fn assign_on_gpu(
    points: &Cloud,
    voxel_size: [f64; 3],
    keys: &Tensor,
    words: &Tensor,
) -> Result<[Tensor; 2]> {
    let (kernels, grid) = (kernels(points)?, Grid::covering(points.count, THREADS));
    let job = Assign {
        points: points.on_gpu(),
        voxel_size,
        keys: DevicePtr::of(keys),
        inverse: DevicePtr::NULL,
        status: DevicePtr::of(words),
    };
    kernels.stream.zero(job.status, STATUS_WORDS + points.count)?;
    kernels.launch("voxel_keys", grid, job)?;
    kernels.launch("borrow_first_key", grid, job)?;
    let [inverse, key_buffer] = number_keys(keys)?;
    kernels.launch("count_points", grid, Assign { inverse: DevicePtr::of(&inverse), ..job })?;
    Ok([inverse, key_buffer])
}

/// As [`assign_on_gpu`].
fn assign_on_cpu<T: Real>(
    points: &Cloud,
    voxel_size: [f64; 3],
    keys: &mut Tensor,
    words: &mut Tensor,
) -> Result<[Tensor; 2]> {
    words.as_mut_slice::<u32>()?[..STATUS_WORDS].fill(0);
    keys_on_cpu::<T>(
        points,
        voxel_size,
        keys.as_mut_slice()?,
        words.atomics(0..4 * STATUS_WORDS)?,
    )?;
    let [mut inverse, key_buffer] = number_keys(keys)?;

    let (status, counts) = words.as_mut_slice::<u32>()?.split_at_mut(STATUS_WORDS);
    let (cloud, rows) = (points.on_cpu::<T>()?, inverse.as_mut_slice::<i32>()?);
    if status[FIRST_FINITE] != 0 {
        status[VOXELS] = rows.iter().copied().fold(0, i32::max) as u32 + 1;
    }
    counts[..status[VOXELS] as usize].fill(0);
    for (index, voxel) in rows.iter_mut().enumerate() {
        if *voxel == 0 && !is_finite(cloud.point(index)) {
            *voxel = -1;
        } else {
            counts[*voxel as usize] += 1;
        }
    }
    Ok([inverse, key_buffer])
}

fn keys_on_cpu<T: Real>(
    points: &Cloud,
    voxel_size: [f64; 3],
    keys: &mut [i32],
    firsts: &[AtomicU32],
) -> Result<()> {
    let (cloud, width, voxel_size) =
        (points.on_cpu::<T>()?, key_width(points), voxel_size.map(T::of));
    let (dims, any_skipped) = (points.dims, AtomicU32::new(0));
    let note = |word: usize, index: usize| {
        if firsts[word].load(Relaxed) < !(index as u32) {
            firsts[word].fetch_max(!(index as u32), Relaxed);
        }
    };
    workers(points.count)?.for_each(keys.chunks_mut(CHUNK * width).enumerate(), |(chunk, keys)| {
        let mut skipped = false;
        for (index, key) in (chunk * CHUNK..).zip(keys.chunks_exact_mut(width)) {
            let point = cloud.point(index);
            if !is_finite(point) {
                key.fill(0);
                skipped = true;
                continue;
            }
            note(FIRST_FINITE, index);
            for (axis, part) in key.iter_mut().enumerate() {
                let wide = if axis < dims {
                    (point[axis] / voxel_size[axis]).floored()
                } else {
                    cloud.item(index)
                };
                *part = wide as i32;
                if i64::from(*part) != wide {
                    note(if axis < dims { FIRST_FAR } else { FIRST_WIDE_ITEM }, index);
                }
            }
        }
        any_skipped.fetch_or(skipped.into(), Relaxed);
    });

    let first = !firsts[FIRST_FINITE].load(Relaxed) as usize;
    if any_skipped.into_inner() != 0 && first < points.count {
        let borrowed = keys[first * width..][..width].to_vec();
        for (index, key) in keys.chunks_exact_mut(width).enumerate() {
            if !is_finite(cloud.point(index)) {
                key.copy_from_slice(&borrowed);
            }
        }
    }
    Ok(())
}
