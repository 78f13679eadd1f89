//! Which voxel a coordinate lies in. `kernels/voxelize/assign.cu` has the same arithmetic.

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use tch::Kind;

use crate::cpu::whole;
use crate::cuda::kernel_struct;
use crate::points::{Real, ensure_length};
use crate::voxelize::input::Input;

/// Sizes and bounds arrive as float64, which holds every whole number below this.
const WHOLE_LIMIT: f64 = (1u64 << 53) as f64;
/// An extent this close to a whole number of voxels, relatively, is that number.
const TOLERANCE: f64 = 1e-6;

kernel_struct! {
    pub struct Canvas {
        voxel_size: [f64; 3],
        /// Zeros without bounds.
        low: [f64; 3],
        high: [f64; 3],
        /// The highest voxel of floats, which rounding must not pass.
        last: [i64; 3],
        is_bounded: bool,
    }
}

impl Canvas {
    pub fn new(points: &Input, sizes: &[f64], bounds: [Option<&[f64]>; 2]) -> Result<Self> {
        let dims = points.dims;
        let rounded = |it: f64| if points.kind == Kind::Float { f64::from(it as f32) } else { it };
        let is_exact =
            |it: f64| !points.is_integer() || it.fract() == 0.0 && it.abs() < WHOLE_LIMIT;
        ensure!(
            sizes.len() == 1 || sizes.len() == dims,
            "voxel_size must be one number or one for each of the {dims} axes, got {sizes:?}"
        );
        for &size in sizes {
            ensure_length("voxel_size", size)?;
            ensure!(
                rounded(size).is_finite() && rounded(size) > 0.0,
                "voxel_size must be positive and finite in the dtype of points, got {size:e}"
            );
            ensure!(
                is_exact(size),
                "voxel_size must be whole and below 2^53 for integer points, got {size}"
            );
        }
        let mut canvas = Self {
            voxel_size: [0, 1, 2].map(|axis| sizes[axis % sizes.len()]),
            low: [0.0; 3],
            high: [0.0; 3],
            last: [i64::MAX; 3],
            is_bounded: false,
        };
        let (low, high) = match bounds {
            [None, None] => return Ok(canvas),
            [Some(low), Some(high)] if low.len() == dims && high.len() == dims => (low, high),
            _ => bail!(
                "bounds must be (low, high), each of {dims} numbers, got {:?}",
                bounds.map(Option::unwrap_or_default)
            ),
        };
        for (axis, (&from, &to)) in low.iter().zip(high).enumerate() {
            ensure!(
                rounded(from).is_finite() && rounded(to).is_finite() && rounded(from) < rounded(to),
                "bounds must be finite, with low below high in the dtype of points, got {low:?} \
                 and {high:?}"
            );
            ensure!(
                is_exact(from) && is_exact(to),
                "bounds must be whole and within 2^53 for integer points, got {low:?} and {high:?}"
            );
            let extent = (to - from) / canvas.voxel_size[axis];
            let is_whole = (extent - extent.round()).abs() <= TOLERANCE * extent.round();
            let voxels = if is_whole { extent.round() } else { extent.ceil() };
            (canvas.low[axis], canvas.high[axis]) = (from, to);
            canvas.last[axis] = (voxels as i64).max(1) - 1;
        }
        Ok(Self { is_bounded: true, ..canvas })
    }
}

/// Why a point has no voxel: it is off the canvas or not finite, or int32 does not hold its voxel.
pub const OUTSIDE: u32 = 1;
pub const BEYOND: u32 = 2;

pub trait Coordinate: Pod + Sync {
    /// A function from one axis's coordinates to their voxels and faults.
    fn placing(canvas: &Canvas, axis: usize) -> impl Fn(Self) -> (i32, u32);
}

#[inline(always)]
fn faults(is_in: bool, fits: bool) -> u32 {
    (u32::from(!is_in) * OUTSIDE) | (u32::from(!fits) * BEYOND)
}

macro_rules! coordinates {
    ($($float:ty, $integer:ty;)*) => {$(
        impl Coordinate for $float {
            /// It has no branch, so that a loop over points takes whole vectors.
            #[inline(always)]
            fn placing(canvas: &Canvas, axis: usize) -> impl Fn(Self) -> (i32, u32) {
                let (low, high) = (Self::of(canvas.low[axis]), Self::of(canvas.high[axis]));
                let (least, end) = if canvas.is_bounded { (low, high) } else { (Self::MIN, Self::INFINITY) };
                let (size, last) = (Self::of(canvas.voxel_size[axis]), canvas.last[axis] as f64);
                #[inline(always)]
                move |value| {
                    let voxel = ((value - low) / size).floor().widened();
                    let voxel = if voxel < last { voxel } else { last };
                    let fits = (voxel >= i32::MIN.into()) & (voxel <= i32::MAX.into());
                    (whole(voxel), faults((least <= value) & (value < end), fits))
                }
            }
        }

        impl Coordinate for $integer {
            #[inline(always)]
            fn placing(canvas: &Canvas, axis: usize) -> impl Fn(Self) -> (i32, u32) {
                let (low, high) = (canvas.low[axis] as i64, canvas.high[axis] as i64);
                let size = canvas.voxel_size[axis] as i64;
                move |value| {
                    let value = i64::from(value);
                    let voxel = value.wrapping_sub(low).div_euclid(size);
                    let is_in = !canvas.is_bounded || (low..high).contains(&value);
                    (voxel as i32, faults(is_in, i32::try_from(voxel).is_ok()))
                }
            }
        }
    )*};
}

coordinates! {
    f32, i32;
    f64, i64;
}
