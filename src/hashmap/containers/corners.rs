//! The corners of each point's unit cell, and their weights in a multilinear blend.
//!
//! Corner `k` adds bit `D - 1 - a` of `k` to axis `a`, so the last axis varies fastest.

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use num_traits::{AsPrimitive, Bounded};
use tch::{Device, Kind, Tensor};

use crate::cpu::Workers;
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};
use crate::hashmap::key::{KeyFormat, MAX_KEY_DIM};
use crate::points::Real;
use crate::segments::Values;
use crate::torch::{Call, Operator, TensorExt, empty, ensure_on};

/// The points of one CPU task.
const CHUNK: usize = 2048;

/// `keys` is `[N * K, D]`, like `key_buffer`, and `weights` is `[N, K]`. `mask` is false, and the keys
/// zeros, for a point that is not finite or has a corner beyond that dtype. Weights are finite.
pub const CELL_CORNERS: Operator = Operator {
    schema: "_cell_corners(Tensor points, Tensor key_buffer) \
             -> (Tensor keys, Tensor mask, Tensor weights)",
    waits: false,
    run: cell_corners,
};

/// The gradient in `points`, from that in `weights`.
pub const CELL_CORNERS_BACKWARD: Operator = Operator {
    schema: "_cell_corners_backward(Tensor gradient, Tensor points) -> Tensor",
    waits: false,
    run: backward,
};

/// With their number, and their axes as channels.
fn checked_points(call: &Call) -> Result<(Values, usize)> {
    let points: &Tensor = call.get("points")?;
    match *points.shape() {
        [count, dims] if (1..=MAX_KEY_DIM as i64).contains(&dims) => {
            Ok((Values::floats("points", points, &[count])?, count as usize))
        }
        _ => bail!(
            "points must have shape [N, D] with D of 1 to {MAX_KEY_DIM}, got {:?}",
            points.shape()
        ),
    }
}

fn cell_corners(call: &Call) -> Result<Vec<Tensor>> {
    let ((points, count), like) = (checked_points(call)?, call.get::<&Tensor>("key_buffer")?);
    let (dims, device) = (points.channels, like.place());
    ensure_on(device, "the embedding", "points", &points.tensor)?;
    let format = KeyFormat::new(like.dtype_name(), dims as i64, ["key_buffer", "points"])?;
    let mut results = [
        empty(&[count << dims, dims], format.kind, device)?,
        empty(&[count << dims], Kind::Bool, device)?,
        empty(&[count, 1 << dims], points.kind, device)?,
    ];
    if device == Device::Cpu {
        let write = match (points.kind, format.kind) {
            (Kind::Float, Kind::Int16) => write_on_cpu::<f32, i16>,
            (Kind::Float, Kind::Int) => write_on_cpu::<f32, i32>,
            (Kind::Float, _) => write_on_cpu::<f32, i64>,
            (_, Kind::Int16) => write_on_cpu::<f64, i16>,
            (_, Kind::Int) => write_on_cpu::<f64, i32>,
            _ => write_on_cpu::<f64, i64>,
        };
        write(&points, &mut results)?;
    } else {
        let [keys, mask, weights] = results.each_ref().map(DevicePtr::of);
        let job = Corners {
            points: DevicePtr::of(&points.tensor),
            keys,
            mask,
            weights,
            count: count as u64,
        };
        let variant = [points.settings(&[])[0], dims as u32, format.element_bytes() as u32];
        let kernels = Stream::current(device)?.load(&PROGRAM, &variant)?;
        kernels.launch(write_corners, Grid::covering(count << dims, THREADS), job)?;
    }
    Ok(results.into())
}

/// On each axis: the floor, and the shares of the corners below and above.
#[inline(always)]
fn cell_of<T: Real>(point: &[T]) -> ([f64; MAX_KEY_DIM], [[T; 2]; MAX_KEY_DIM]) {
    let (mut floors, mut shares) = ([0.0; _], [[T::zero(); 2]; _]);
    for ((&value, floor), shares) in point.iter().zip(&mut floors).zip(&mut shares) {
        let above = if value.is_finite() { value - value.floor() } else { T::zero() };
        (*floor, *shares) = (value.floor().widened(), [T::one() - above, above]);
    }
    (floors, shares)
}

fn write_on_cpu<T: Real, Key>(
    points: &Values,
    [keys, mask, weights]: &mut [Tensor; 3],
) -> Result<()>
where
    Key: Pod + Bounded + Send + AsPrimitive<f64>,
    i64: AsPrimitive<Key>,
{
    let (dims, corners, points) =
        (points.channels, 1 << points.channels, points.tensor.as_slice::<T>()?);
    let range = Key::min_value().as_()..Key::max_value().as_();
    let tasks = (points.chunks(CHUNK * dims))
        .zip(keys.as_mut_slice::<Key>()?.chunks_mut(CHUNK * corners * dims))
        .zip(mask.as_mut_slice::<u8>()?.chunks_mut(CHUNK * corners))
        .zip(weights.as_mut_slice::<T>()?.chunks_mut(CHUNK * corners));
    Workers::new(points.len() > 2 * CHUNK * dims).for_each(
        tasks,
        |(((points, keys), mask), weights)| {
            let mut places = keys.chunks_exact_mut(dims).zip(mask).zip(weights);
            for point in points.chunks_exact(dims) {
                let (floors, shares) = cell_of(point);
                let fits = floors.iter().all(|floor| range.contains(floor));
                let floors = floors.map(|floor| floor as i64);
                for (corner, ((key, flag), weight)) in (0..corners).zip(&mut places) {
                    (*flag, *weight) = (fits.into(), T::one());
                    for (axis, part) in key.iter_mut().enumerate().take(MAX_KEY_DIM) {
                        let side = corner >> (dims - 1 - axis) & 1;
                        *part = if fits { floors[axis] + side as i64 } else { 0 }.as_();
                        *weight = *weight * shares[axis][side];
                    }
                }
            }
        },
    );
    Ok(())
}

fn backward(call: &Call) -> Result<Vec<Tensor>> {
    let ((points, count), gradient) = (checked_points(call)?, call.get::<&Tensor>("gradient")?);
    let (dims, device) = (points.channels, points.tensor.place());
    ensure!(gradient.place() == device, "gradient must be on the device of points");
    let gradient = points.companion("gradient", gradient, &[count as i64, 1 << dims])?;
    let mut result = empty(&[count, dims], points.kind, device)?;
    if device == Device::Cpu {
        let run =
            if points.kind == Kind::Float { slopes_on_cpu::<f32> } else { slopes_on_cpu::<f64> };
        run(&points, &gradient, &mut result)?;
    } else {
        let job = Slopes {
            points: DevicePtr::of(&points.tensor),
            gradient: DevicePtr::of(&gradient),
            result: DevicePtr::of(&result),
            count: count as u64,
        };
        // The width of a key does not matter here, and this one is the most likely to be compiled.
        let variant = [points.settings(&[])[0], dims as u32, 4];
        let kernels = Stream::current(device)?.load(&PROGRAM, &variant)?;
        kernels.launch(write_slopes, Grid::covering(count, THREADS), job)?;
    }
    Ok(vec![result])
}

fn slopes_on_cpu<T: Real>(points: &Values, gradient: &Tensor, result: &mut Tensor) -> Result<()> {
    let (dims, corners, points) =
        (points.channels, 1 << points.channels, points.tensor.as_slice::<T>()?);
    let tasks = (points.chunks(CHUNK * dims))
        .zip(gradient.as_slice::<T>()?.chunks(CHUNK * corners))
        .zip(result.as_mut_slice::<T>()?.chunks_mut(CHUNK * dims));
    Workers::new(points.len() > 2 * CHUNK * dims).for_each(
        tasks,
        |((points, gradient), result)| {
            let rows = points.chunks_exact(dims).zip(gradient.chunks_exact(corners));
            for ((point, gradient), result) in rows.zip(result.chunks_exact_mut(dims)) {
                let shares = cell_of(point).1;
                for (axis, slope) in result.iter_mut().enumerate() {
                    *slope = gradient.iter().enumerate().fold(T::zero(), |sum, (corner, &term)| {
                        let factors =
                            (0..dims).map(|other| match corner >> (dims - 1 - other) & 1 {
                                side if other != axis => shares[other][side],
                                0 => -T::one(),
                                _ => T::one(),
                            });
                        sum + factors.fold(term, T::mul)
                    });
                }
            }
        },
    );
    Ok(())
}

kernel_struct! {
    struct Corners {
        points: DevicePtr<u8>,
        keys: DevicePtr<u8>,
        mask: DevicePtr<u8>,
        weights: DevicePtr<u8>,
        count: u64,
    }
}

kernel_struct! {
    struct Slopes {
        points: DevicePtr<u8>,
        gradient: DevicePtr<u8>,
        result: DevicePtr<u8>,
        count: u64,
    }
}

shared_constants! {
    const THREADS: u32 = 256;
}

kernels! {
    write_corners(Corners);
    write_slopes(Slopes);
}

pub static PROGRAM: Program = Program {
    files: &["hashmap/corners.cu"],
    settings: &["VALUE", "KEY_DIM", "ELEMENT_BYTES"],
    samples: &[&[0, 3, 4], &[1, 6, 8], &[0, 1, 2]],
    declares: &[constants, kernels],
};
