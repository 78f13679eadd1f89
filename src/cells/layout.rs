//! From coordinates to cells, and from cells to buckets. `kernels/cells/layout.cuh` is the same on
//! the GPU.
//!
//! Cells are cubes, cut into slices along x. A *row* is the cells that share y, z and batch item.
//! It starts at a bucket that is linear in those three, and its slices take the following buckets,
//! wrapping at the end of the table. So the part of a row that a ball touches is one run of slots.
//!
//! Because the mapping is linear, the rows around any query lie as far apart as the rows around
//! every other. The strides keep them from overlapping, so no neighbour is met twice. Beyond that
//! they affect only speed: far points that share a bucket fail the distance test.

use bytemuck::{Pod, Zeroable};

use crate::cuda::{kernel_struct, shared_constants};
use crate::points::{HostCloud, Real, is_finite};

/// The most cells that a search's reach may span. A longer one needs wider cells.
pub const MAX_REACH: f64 = 2.01;

shared_constants! {
    /// The most rows along one axis that such a ball touches, with the worst rounding.
    pub const MAX_ROWS: u32 = 10;
    /// The most slices of one row that it touches is this for each slice of a cell, and 4 more.
    pub const MAX_CELLS_IN_ROW: u32 = 9;
    /// A cell has `1 << x_shift` slices.
    const MAX_X_SHIFT: u32 = 3;
    /// Fewer slices, since each is another bucket in which to meet far points.
    const SCATTERED_X_SHIFT: u32 = 1;
    /// Fractions of the table: the inverse powers of the plastic number, and of the golden ratio,
    /// whose multiples spread more evenly than random numbers do.
    const SCATTERED_Y: u64 = 0xc13f_a9a9_02a6_328f;
    const SCATTERED_Z: u64 = 0x91e1_0da5_c79e_7b1d;
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    /// The points whose bounds choose the layout.
    const SAMPLES: u32 = 512;
    const MIN_FINITE_SAMPLES: u32 = 64;
}

/// Buckets for finite points; one more holds the others. The count has no factor below 11, so that
/// evenly spaced points do not crowd into some of them.
pub fn bucket_count(points: usize) -> usize {
    (points + points / 2 + 8192) / 210 * 210 + 1
}

kernel_struct! {
    /// The size of the cells. The points' dtype holds both numbers exactly.
    pub struct Scale {
        pub cells_per_unit: f64,
        /// From here on neighbouring floats are about a cell apart, so each gets its own cell. No
        /// coordinate then overflows the cells, or has to share the outermost one.
        far: f64,
    }
}

impl Scale {
    pub fn new<T: Real>(cell_width: f64) -> Self {
        let widest = T::max_value().widened() * T::epsilon().widened() / 32.0;
        if cell_width > widest {
            return Self { cells_per_unit: 0.0, far: f64::INFINITY };
        }
        let cells_per_unit = T::of(cell_width.max(widest.recip()).recip());
        let far = (T::epsilon() * cells_per_unit).recip();
        Self { cells_per_unit: cells_per_unit.widened(), far: far.widened() }
    }

    /// For cells cut into `1 << shift` slices.
    pub fn axis<T: Real>(self, shift: u32) -> Axis<T> {
        let slices = f64::from(1 << shift);
        Axis { cells_per_unit: T::of(self.cells_per_unit * slices), far: T::of(self.far / slices) }
    }
}

#[derive(Clone, Copy)]
pub struct Axis<T> {
    pub cells_per_unit: T,
    far: T,
}

impl<T: Real> Axis<T> {
    /// It never falls as a finite coordinate rises, so the cells of two bounds enclose the cell of
    /// everything between them.
    #[inline(always)]
    pub fn cell(self, coordinate: T) -> i64 {
        let first_far = T::epsilon().recip().truncated();
        if coordinate.abs() < self.far {
            return (coordinate * self.cells_per_unit).floored_within(first_far as f32);
        }
        let cell = first_far + (coordinate.abs().bits() - self.far.bits()) as i64;
        if coordinate < T::zero() { -cell } else { cell }
    }
}

kernel_struct! {
    /// The strides are fractions of the table, in units of 2^-64.
    pub struct Layout {
        pub y_stride: u64,
        pub z_stride: u64,
        item_stride: u64,
        x_shift: u64,
    }
}

// SAFETY: it is four `u64` with no padding.
unsafe impl Zeroable for Layout {}
// SAFETY: as above.
unsafe impl Pod for Layout {}

impl Layout {
    const SCATTERED: Self = Self {
        y_stride: SCATTERED_Y,
        z_stride: SCATTERED_Z,
        item_stride: GOLDEN,
        x_shift: SCATTERED_X_SHIFT as u64,
    };

    /// A dense grid over the cloud if the table holds one, and scattered rows otherwise. A sample
    /// gives the bounds, since a few points beyond them only wrap.
    pub fn choose<T: Real>(cloud: HostCloud<T>, count: usize, dims: usize, scale: Scale) -> Self {
        let samples = (0..if count > 0 { SAMPLES } else { 0 })
            .map(|number| scale_down(GOLDEN.wrapping_mul(number.into()), count as u32) as usize)
            .map(|index| (cloud.point(index), cloud.item(index)))
            .filter(|&(point, _)| is_finite(point));
        let (mut low, mut high) = ([T::infinity(); 3], [T::neg_infinity(); 3]);
        let (mut first_item, mut last_item, mut finite) = (i64::MAX, i64::MIN, 0);
        for (point, item) in samples {
            low = [0, 1, 2].map(|axis| low[axis].min(point[axis]));
            high = [0, 1, 2].map(|axis| high[axis].max(point[axis]));
            (first_item, last_item, finite) =
                (first_item.min(item), last_item.max(item), finite + 1);
        }
        if finite < MIN_FINITE_SAMPLES {
            return Self::SCATTERED;
        }

        // With room for what the sample missed, and for the queries at the edge.
        let extent = |axis: usize, shift: u32| {
            let [first, last] = [low, high].map(|corner| scale.axis(shift).cell(corner[axis]));
            (last.abs_diff(first) as f64 * (1.0 + 1.0 / 64.0)).floor() + f64::from(2 << shift)
        };
        let rows = f64::from(MAX_ROWS);
        let ny = if dims > 1 { extent(1, 0).max(rows) } else { 1.0 };
        let nz = if dims > 2 { extent(2, 0) } else { 1.0 };
        let items = last_item.abs_diff(first_item) as f64 + 1.0;
        let layers = (nz * items).max(if dims > 2 { rows } else { 1.0 });
        let buckets = bucket_count(count) as u64;
        for x_shift in (0..=MAX_X_SHIFT).rev() {
            // A row's start is rounded, which takes 2 more.
            let nx = extent(0, x_shift).max(f64::from((MAX_CELLS_IN_ROW << x_shift) + 4 + 2));
            if nx * ny * layers <= buckets as f64 {
                let y_stride = u64::MAX / buckets * nx as u64;
                let z_stride = y_stride * ny as u64;
                let item_stride = z_stride * nz as u64;
                return Self { y_stride, z_stride, item_stride, x_shift: x_shift.into() };
            }
        }
        Self::SCATTERED
    }

    /// In range even if the layout is damaged.
    pub fn x_shift(self) -> u32 {
        self.x_shift.min(MAX_X_SHIFT.into()) as u32
    }

    /// Where a row starts, as a fraction of the table.
    #[inline(always)]
    pub fn row(self, y: i64, z: i64, item: i64) -> u64 {
        let terms = [(y, self.y_stride), (z, self.z_stride), (item, self.item_stride)];
        terms.iter().fold(0, |sum, &(n, stride)| sum.wrapping_add(stride.wrapping_mul(n as u64)))
    }
}

/// A fraction of `count`, rounded down.
#[inline(always)]
pub fn scale_down(fraction: u64, count: u32) -> u32 {
    (((fraction >> 32) * u64::from(count)) >> 32) as u32
}

/// A number below twice the bucket count, as a bucket.
#[inline(always)]
pub fn wrap(bucket: u32, buckets: u32) -> u32 {
    bucket.min(bucket.wrapping_sub(buckets))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scattered_rows_of_one_query_never_overlap() {
        let (buckets, rows) = (bucket_count(0) as u32, i64::from(MAX_ROWS));
        let run = (MAX_CELLS_IN_ROW << SCATTERED_X_SHIFT) + 4 + 2;
        for (y, z) in (1 - rows..rows).flat_map(|y| (1 - rows..rows).map(move |z| (y, z))) {
            let gap = scale_down(Layout::SCATTERED.row(y, z, 0), buckets);
            assert!(gap >= run || (y, z) == (0, 0), "rows {y}, {z} apart are {gap} buckets apart");
        }
    }
}
