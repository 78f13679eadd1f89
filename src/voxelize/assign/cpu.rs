//! On the CPU, a hash map numbers the voxels.
//!
//! No key is free to mean "no voxel", so a point that is not finite borrows the key of the first
//! finite one. That adds no voxel and changes no voxel's number.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{Assigned, Voxels};
use crate::bucket_sort::cpu::{CHUNK, workers};
use crate::hashmap;
use crate::points::{Cloud, Real, is_finite};
use crate::torch::{TensorExt, Value, empty};

pub fn assign<T: Real>(points: &Cloud, voxel_size: [f64; 3]) -> Result<Assigned> {
    let (cloud, dims) = (points.on_cpu::<T>()?, points.dims);
    let Some(first_finite) = (0..points.count).find(|&index| is_finite(cloud.point(index))) else {
        let inverse = empty(&[points.count], Kind::Int, Device::Cpu)?.f_fill_(-1)?;
        return Ok(Assigned::Voxels(Voxels::allocate(points, 0, inverse)?));
    };

    let (width, voxel_size) = (dims + usize::from(points.is_batched()), voxel_size.map(T::of));
    let mut keys = empty(&[points.count, width], Kind::Int, Device::Cpu)?;
    let first_beyond = AtomicUsize::new(usize::MAX);
    let chunks = keys.as_mut_slice::<i32>()?.chunks_mut(CHUNK * width).enumerate();
    workers(points.count)?.for_each(chunks, |(chunk, keys)| {
        for (index, key) in (chunk * CHUNK..).zip(keys.chunks_exact_mut(width)) {
            let index = if is_finite(cloud.point(index)) { index } else { first_finite };
            let point = cloud.point(index);
            for (axis, part) in key.iter_mut().enumerate() {
                let wide = if axis < dims {
                    (point[axis] / voxel_size[axis]).floored_within(1e10)
                } else {
                    cloud.item(index)
                };
                *part = wide as i32;
                if i64::from(*part) != wide {
                    first_beyond.fetch_min(index, Relaxed);
                    return;
                }
            }
        }
    });
    if let point @ ..usize::MAX = first_beyond.into_inner() {
        return Ok(Assigned::Beyond { point: point as i64 });
    }

    let [inverse, key_buffer] = number_keys(&keys)?;
    let count = inverse.as_slice::<i32>()?.iter().copied().fold(0, i32::max) as usize + 1;
    let mut voxels = Voxels::allocate(points, count, inverse)?;
    let counts = voxels.counts.as_mut_slice::<i32>()?;
    counts.fill(0);
    for (index, voxel) in voxels.inverse.as_mut_slice::<i32>()?.iter_mut().enumerate() {
        if *voxel == 0 && !is_finite(cloud.point(index)) {
            *voxel = -1;
        } else {
            counts[*voxel as usize] += 1;
        }
    }
    let keys = key_buffer.f_narrow(0, 0, count as i64)?;
    voxels.coords.f_copy_(&keys.f_narrow(1, 0, dims as i64)?)?;
    if points.is_batched() {
        voxels.batch.f_copy_(&keys.f_select(1, dims as i64)?)?;
    }
    Ok(Assigned::Voxels(voxels))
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
    let [table, key_buffer] = hashmap::CREATE.call(arguments)?;
    let arguments = vec![
        ("table", Value::Tensor(table)),
        ("key_buffer", tensor(&key_buffer)),
        ("keys", tensor(keys)),
        ("value_buffer", Value::None),
        ("values", Value::None),
    ];
    let [rows, _] = hashmap::INSERT.call(arguments)?;
    Ok([rows, key_buffer])
}
