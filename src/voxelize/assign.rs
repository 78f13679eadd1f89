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
    /// The words of `firsts`. Each is the complement of the first such point, or 0 for none.
    const FIRST_FINITE: usize = 0;
    const FIRST_FAR: usize = 1;
    const FIRST_WIDE_ITEM: usize = 2;
    const FIRSTS: usize = 3;
}

kernel_struct! {
    struct VoxelKeys {
        points: DeviceCloud,
        voxel_size: [f64; 3],
        keys: DevicePtr<i32>,
        firsts: DevicePtr<u32>,
    }
}

kernel_struct! {
    struct CountPoints {
        points: DeviceCloud,
        inverse: DevicePtr<i32>,
        counts: DevicePtr<u32>,
    }
}

pub static PROGRAM: Program = Program {
    name: "voxelize_assign",
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declarations: || {
        [
            constants(),
            DeviceCloud::declaration(),
            VoxelKeys::declaration(),
            CountPoints::declaration(),
        ]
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
    let (dims, device) = (points.dims as i64, points.device);

    // A key is the voxel's coordinates, and then its batch item.
    let mut keys = empty(&[points.count, key_width(&points)], Kind::Int, device)?;
    let firsts = Tensor::f_zeros([FIRSTS as i64], (Kind::Int, device))?;
    if device == Device::Cpu {
        let firsts = firsts.atomics(0..4 * FIRSTS)?;
        with_real!(points, keys_on_cpu(&points, voxel_size, keys.as_mut_slice()?, firsts))?;
    } else {
        let (keys, firsts) = (DevicePtr::of(&keys), DevicePtr::of(&firsts));
        let arguments = VoxelKeys { points: points.on_gpu(), voxel_size, keys, firsts };
        let (kernels, grid) = kernels(&points)?;
        kernels.launch("voxel_keys", grid, arguments)?;
        kernels.launch("borrow_first_key", grid, arguments)?;
    }
    let [mut inverse, key_buffer, size] = number_keys(keys)?;

    let status = Tensor::f_cat(&[firsts, size.f_to_kind(Kind::Int)?.f_view([1])?], 0)?;
    let status = status.f_to_device(Device::Cpu)?;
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
    let voxels = first(FIRST_FINITE).map_or(0, |_| i64::from(status[FIRSTS]));

    let mut counts = Tensor::f_zeros([voxels], (Kind::Int, device))?;
    if device == Device::Cpu {
        with_real!(points, count_on_cpu(&points, inverse.as_mut_slice()?, counts.as_mut_slice()?))?;
    } else {
        let (inverse, counts) = (DevicePtr::of(&inverse), DevicePtr::of(&counts));
        let (kernels, grid) = kernels(&points)?;
        kernels.launch(
            "count_points",
            grid,
            CountPoints { points: points.on_gpu(), inverse, counts },
        )?;
    }
    let keys = key_buffer.f_narrow(0, 0, voxels)?;
    let mut coords = empty(&[voxels as usize, points.dims], Kind::Int, device)?;
    coords.f_copy_(&keys.f_narrow(1, 0, dims)?)?;
    let mut batch =
        empty(&[if points.is_batched() { voxels as usize } else { 0 }], Kind::Int, device)?;
    if points.is_batched() {
        batch.f_copy_(&keys.f_select(1, dims)?)?;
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

fn kernels(points: &Cloud) -> Result<(Kernels, Grid)> {
    let kernels = Stream::current(points.device)?.load(&PROGRAM, &[points.real_bits()])?;
    Ok((kernels, Grid::covering(points.count, THREADS)))
}

/// Each key's row in a new map, that map's key buffer, and its size.
fn number_keys(keys: Tensor) -> Result<[Tensor; 3]> {
    let (count, width) = keys.size2()?;
    let [table, key_buffer] = call_operator(
        "hashmap_create",
        vec![
            ("fresh", Value::Tensor(keys.shallow_clone())),
            ("capacity", Value::Int(count)),
            ("key_dim", Value::Int(width)),
            ("backend", Value::Str(b"flat")),
        ],
    )?;
    let map = || {
        vec![
            ("table", Value::Tensor(table.shallow_clone())),
            ("key_buffer", Value::Tensor(key_buffer.shallow_clone())),
        ]
    };
    let mut arguments = map();
    arguments.extend([
        ("keys", Value::Tensor(keys)),
        ("value_buffer", Value::None),
        ("values", Value::None),
    ]);
    let [rows, _] = call_operator("hashmap_insert", arguments)?;
    let [size] = call_operator("hashmap_size", map())?;
    Ok([rows, key_buffer, size])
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

fn count_on_cpu<T: Real>(points: &Cloud, inverse: &mut [i32], counts: &mut [i32]) -> Result<()> {
    let cloud = points.on_cpu::<T>()?;
    for (index, voxel) in inverse.iter_mut().enumerate() {
        if *voxel == 0 && !is_finite(cloud.point(index)) {
            *voxel = -1;
        } else {
            counts[*voxel as usize] += 1;
        }
    }
    Ok(())
}
