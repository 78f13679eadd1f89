//! The runs of slots that a ball touches, on the CPU. `kernels/cells/runs.cuh` is the same on
//! the GPU.

use super::layout::{
    Axis, Layout, MAX_CELLS_IN_ROW, MAX_ROWS, Scale, bucket_count, scale_down, wrap,
};
use crate::cpu::prefetch;
use crate::points::{Real, is_finite};
use crate::walk::Metric;
use crate::walk::cpu::{Query, Run, Runs};

/// A layout at one scale, in a table of one size.
pub struct Buckets<T> {
    layout: Layout,
    x: Axis<T>,
    across: Axis<T>,
    count: u32,
}

impl<T: Real> Buckets<T> {
    pub fn new(layout: Layout, scale: Scale, points: usize) -> Self {
        let (x, across) = (scale.axis(layout.x_shift()), scale.axis(0));
        Self { layout, x, across, count: bucket_count(points) as u32 }
    }

    /// How far a slice is from its row's start.
    #[inline(always)]
    fn along_row(&self, slice: i64) -> u32 {
        let count = i64::from(self.count);
        // Most slices need no division.
        if (-count..count).contains(&slice) {
            return wrap((slice + count) as u32, self.count);
        }
        slice.rem_euclid(count) as u32
    }

    #[inline(always)]
    pub fn of_point(&self, point: [T; 3], item: i64) -> u32 {
        if !is_finite(point) {
            return self.count;
        }
        let row = self.layout.row(self.across.cell(point[1]), self.across.cell(point[2]), item);
        wrap(scale_down(row, self.count) + self.along_row(self.x.cell(point[0])), self.count)
    }
}

/// The first cell within reach of an interval, and how many follow it.
#[inline(always)]
fn cells_near<T: Real>(axis: Axis<T>, [low, high]: [T; 2], reach: T) -> (i64, u32) {
    let (below, above, largest) = (low - reach, high + reach, T::max_value());
    let first = axis.cell(if below < -largest { -largest } else { below });
    (first, (axis.cell(if above > largest { largest } else { above }) - first) as u32)
}

/// The cells of one axis that a ball may touch, numbered from zero.
struct Span {
    first: i64,
    last: u32,
    /// The query lies between these, allowing for its rounding and its neighbours'.
    low: f32,
    high: f32,
}

impl Span {
    #[inline(always)]
    fn new<T: Real>(axis: Axis<T>, coordinate: T, reach: T) -> Self {
        let (first, last) = cells_near(axis, [coordinate; 2], reach);
        let scaled = coordinate * axis.cells_per_unit;
        let error = (scaled.abs() * T::epsilon()).widened() as f32;
        if error >= 0.5 {
            return Self { first, last, low: 0.0, high: last as f32 + 1.0 };
        }
        let (centre, slack) =
            ((scaled - T::of_integer(first)).widened() as f32, 1.5 * error + 1e-4);
        Self { first, last, low: centre - slack, high: centre + slack }
    }

    /// No point of the cell is nearer than this, in cells.
    #[inline(always)]
    fn gap(&self, cell: u32) -> f32 {
        let edge = cell as i32 as f32;
        larger(larger(edge - self.high, self.low - (edge + 1.0)), 0.0)
    }
}

/// One instruction, unlike `f32::max`, which handles NaN.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

/// Rows that are trimmed at once, in the vectors that every x86-64 has.
const LANES: usize = 4;

pub struct HostCells<'a, T> {
    pub buckets: Buckets<T>,
    pub starts: &'a [u32],
    pub metric: Metric,
    /// Zero on the axes that the cloud lacks.
    pub reach: [T; 3],
    pub reach_in_cells: f32,
}

impl<T: Real> HostCells<'_, T> {
    /// For each of some rows, the first slice that the ball touches and the number of them. Inlined,
    /// the compiler turns its vectors into branches.
    #[inline(never)]
    fn trim(&self, x: &Span, y_gaps: [f32; LANES], z_gap: f32) -> ([u32; LANES], [u32; LANES]) {
        let (reach, slices) = (self.reach_in_cells, (1 << self.buckets.layout.x_shift()) as f32);
        // Half the ball's length within the row, or a negative number if it misses the row.
        let halves = match self.metric {
            Metric::L1 => y_gaps.map(|y_gap| reach - y_gap - z_gap),
            Metric::L2 => y_gaps.map(|y_gap| {
                let rest = reach * reach - z_gap * z_gap - y_gap * y_gap;
                rest.abs().sqrt().copysign(rest)
            }),
            Metric::Linf => [reach; LANES],
        };
        let last = f32::from(x.last as u16);
        let slice_at = |position: f32| {
            let within = smaller(larger(position, 0.0), last);
            // SAFETY: the comparisons leave a value from 0 to 2^16, for NaN too.
            unsafe { within.to_int_unchecked::<i32>() as u32 }
        };
        let firsts = halves.map(|half| slice_at(x.low - half * slices));
        let ends = halves.map(|half| slice_at(x.high + half * slices) + 1);
        let length = |lane: usize| if halves[lane] >= 0.0 { ends[lane] - firsts[lane] } else { 0 };
        (firsts, std::array::from_fn(length))
    }

    /// Appends `length` buckets of a row, from the one that is `along_row + skipped` past its start, and
    /// returns their end.
    #[inline(always)]
    fn list_row(
        &self,
        row: u64,
        [along_row, skipped, length]: [u32; 3],
        runs: &mut Vec<Run>,
    ) -> u32 {
        let count = self.buckets.count;
        let begin = wrap(scale_down(row, count) + along_row, count) + skipped;
        if begin + length <= count {
            runs.push([begin, begin + length].map(|bucket| self.starts[bucket as usize]));
        } else {
            self.list_wrapped(begin, begin + length, runs);
        }
        begin + length
    }

    /// For buckets that go past the table's end.
    #[cold]
    fn list_wrapped(&self, begin: u32, end: u32, runs: &mut Vec<Run>) {
        let count = self.buckets.count;
        for buckets in [[begin.min(count), count], [begin.saturating_sub(count), end - count]] {
            runs.push(buckets.map(|bucket| self.starts[bucket as usize]));
        }
    }
}

impl<T: Real> Runs<T> for HostCells<'_, T> {
    fn bucket(&self, query: &Query<T>) -> u32 {
        self.buckets.of_point(query.point, query.item)
    }

    fn list(&self, query: &Query<T>, runs: &mut Vec<Run>) {
        if query.is_lumped {
            let bucket = self.buckets.of_point([T::zero(); 3], query.item) as usize;
            return runs.push([self.starts[bucket], self.starts[bucket + 1]]);
        }
        let Buckets { layout, across, .. } = self.buckets;
        let x = Span::new(self.buckets.x, query.point[0], self.reach[0]);
        let [y, z] = [1, 2].map(|axis| Span::new(across, query.point[axis], self.reach[axis]));
        debug_assert!(y.last < MAX_ROWS && z.last < MAX_ROWS);
        let along_row = self.buckets.along_row(x.first);
        let mut layer = layout.row(y.first, z.first, query.item);
        let y_gaps = |first: u32| std::array::from_fn(|lane| y.gap(first + lane as u32));
        // Most balls touch no more rows than these.
        let first_y_gaps = y_gaps(0);
        for z_cell in 0..z.last + 1 {
            let (mut row, mut left, mut gaps) = (layer, y.last + 1, first_y_gaps);
            loop {
                let (firsts, lengths) = self.trim(&x, gaps, z.gap(z_cell));
                for (first, length) in firsts.into_iter().zip(lengths).take(left as usize) {
                    self.list_row(row, [along_row, first, length], runs);
                    row = row.wrapping_add(layout.y_stride);
                }
                if left <= LANES as u32 {
                    break;
                }
                left -= LANES as u32;
                gaps = y_gaps(y.last + 1 - left);
            }
            layer = layer.wrapping_add(layout.z_stride);
        }
    }

    fn cell_width(&self) -> Option<T> {
        Some(self.buckets.across.cells_per_unit.recip()).filter(|width| width.is_finite())
    }

    fn list_box(&self, [low, high]: [[T; 3]; 2], item: i64, runs: &mut Vec<Run>) -> bool {
        let Buckets { layout, x, across, .. } = self.buckets;
        let [(x, x_last), (y, y_last), (z, z_last)] = [(0, x), (1, across), (2, across)]
            .map(|(i, axis)| cells_near(axis, [low[i], high[i]], self.reach[i]));
        // Beyond these, rows may overlap in the table.
        if x_last >= (MAX_CELLS_IN_ROW << layout.x_shift()) + 4 || y_last.max(z_last) >= MAX_ROWS {
            return false;
        }
        let slices = [self.buckets.along_row(x), 0, x_last + 1];
        for z in z..=z + i64::from(z_last) {
            for y in y..=y + i64::from(y_last) {
                let end = self.list_row(layout.row(y, z, item), slices, runs);
                // The next box goes on along the row.
                prefetch(self.starts, (end + x_last) as usize);
            }
        }
        true
    }
}
