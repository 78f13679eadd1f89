//! Consecutive pairs mostly share a point, which gets the sum of their terms at once.

use std::array::from_fn;
use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{Distances, Strain, Vectors};
use crate::cpu::{Workers, prefetch};
use crate::points::{Cloud, Real};
use crate::segments::{Bins, HostIndex, HostRows, Index, add_in_order};
use crate::torch::{TensorExt, empty};
use crate::walk::Metric;

const LOOKAHEAD: usize = 32;

/// Axes that the points lack are zero. With four, one takes a register and never two cache lines.
type Vector<T> = [T; 4];

#[inline(always)]
fn minus<T: Real>(first: Vector<T>, second: Vector<T>) -> Vector<T> {
    from_fn(|axis| first[axis] - second[axis])
}

#[inline(always)]
fn vector_at<T: Copy + Default>(rows: &[T], dims: usize, row: usize) -> Vector<T> {
    let given = &rows[row * dims..][..dims];
    from_fn(|axis| given.get(axis).copied().unwrap_or_default())
}

/// `[count, dims]`: the sums of what `emit` adds.
fn totals<T: Real>(
    [count, dims]: [usize; 2],
    pairs: usize,
    emit: impl Fn(Range<usize>, &mut Bins<Vector<T>>) + Sync,
) -> Result<Tensor> {
    let kind = if size_of::<T>() == 8 { Kind::Double } else { Kind::Float };
    let mut totals = empty(&[count, 4], kind, Device::Cpu)?;
    add_in_order((totals.as_mut_slice::<Vector<T>>()?, || 1), pairs, emit, |total, term| {
        total[0] = from_fn(|axis| total[0][axis] + term[axis]);
    })?;
    totals.f_narrow(1, 0, dims as i64)?.packed_copy()
}

/// The gradient of a distance in its offset, times `scale`. Equal axes share that of Linf.
#[inline(always)]
fn slope<T: Real>(metric: Metric, squared: bool, offset: Vector<T>, scale: T) -> Vector<T> {
    let (zero, two) = (T::zero(), T::of(2.0));
    if metric == Metric::L2 && squared {
        return from_fn(|axis| offset[axis] * (two * scale));
    }
    let measure = metric.measure([offset[0], offset[1], offset[2]], [zero; 3]);
    if metric == Metric::L2 {
        let (inverse, scale) =
            if measure == zero { (zero, zero) } else { (measure.sqrt().recip(), scale) };
        return from_fn(|axis| offset[axis] * inverse * scale);
    }
    let counts = offset.map(|axis| axis != zero && (metric == Metric::L1 || axis.abs() == measure));
    let sharers = if metric == Metric::L1 { 1 } else { counts.map(i64::from).iter().sum() };
    let scale = if squared { two * measure * scale } else { scale } / T::of_integer(sharers);
    from_fn(|axis| if counts[axis] { offset[axis].signum() * scale } else { zero })
}

pub fn distances<T: Real>(job: &Distances) -> Result<Tensor> {
    let Cloud { count, dims, kind, .. } = job.points;
    // Unlike the points, this copy lies in huge pages.
    let (mut padded, given) = (empty(&[count, 4], kind, Device::Cpu)?, job.points.on_cpu::<T>()?);
    let points = padded.as_mut_slice::<Vector<T>>()?;
    Workers::new(count > 1 << 16).for_each(
        points.chunks_mut(1 << 14).zip((0..).step_by(1 << 14)),
        |(points, first)| {
            for (point, index) in points.iter_mut().zip(first..) {
                let [x, y, z] = given.point(index);
                *point = [x, y, z, T::zero()];
            }
        },
    );
    let (points, gradient, first_query) =
        (&*points, job.gradient.as_slice::<T>()?, job.first_query());
    let terms = Terms { points, gradient, rows: job.rows.on_cpu()?, first_query };
    let (index, metric, squared) = (job.index.on_cpu()?, job.metric, job.squared);
    // The usual case gets a loop of its own, with no branch.
    totals([count, dims], gradient.len(), |tile, bins| match (index, metric, squared) {
        (HostIndex::Narrow(entries), Metric::L2, false) => {
            let point_at =
                |pair| entries.get(pair).map_or(usize::MAX, |&point: &i32| point as usize);
            terms.emit(tile, bins, point_at, |offset, scale| {
                slope(Metric::L2, false, offset, scale)
            });
        }
        _ => terms.emit(
            tile,
            bins,
            |pair| index.at(pair),
            |offset, scale| slope(metric, squared, offset, scale),
        ),
    })
}

#[derive(Clone, Copy)]
struct Terms<'a, T> {
    points: &'a [Vector<T>],
    gradient: &'a [T],
    rows: HostRows<'a>,
    first_query: usize,
}

impl<T: Real> Terms<'_, T> {
    fn emit(
        self,
        tile: Range<usize>,
        bins: &mut Bins<Vector<T>>,
        point_at: impl Fn(usize) -> usize,
        slope: impl Fn(Vector<T>, T) -> Vector<T>,
    ) {
        let Self { points, gradient, rows, first_query } = self;
        for (row, pairs) in rows.pieces(tile).filter(|(_, pairs)| !pairs.is_empty()) {
            let (query, mut own) = (points[first_query + row], [T::zero(); 4]);
            for (pair, &scale) in pairs.clone().zip(&gradient[pairs]) {
                prefetch(points, point_at(pair + LOOKAHEAD).min(points.len()));
                if let Some(&point) = points.get(point_at(pair)) {
                    let term = slope(minus(point, query), scale);
                    bins.add(point_at(pair), term);
                    own = minus(own, term);
                }
            }
            bins.add(first_query + row, own);
        }
    }
}

pub fn vectors<T: Real>(job: &Vectors, j: &Index) -> Result<Tensor> {
    let (gradient, dims) = (job.gradient.tensor.as_slice::<T>()?, job.gradient.channels);
    let (length, count, i, j) = (j.length, j.limit, job.i.on_cpu()?, j.on_cpu()?);
    totals([count, dims], length, |mut tile, bins| {
        let mut run: Option<(usize, Vector<T>)> = None;
        while let Some(pair) = tile.next() {
            let (from, to) = (i.at(pair), j.at(pair));
            if from.max(to) >= count {
                continue;
            }
            let mut term = vector_at(gradient, dims, pair);
            // In a full list its mirror follows a pair.
            if !tile.is_empty() && (i.at(pair + 1), j.at(pair + 1)) == (to, from) {
                term = minus(term, vector_at(gradient, dims, pair + 1));
                tile.next();
            }
            bins.add(to, term);
            if let Some((point, own)) = run.take_if(|(point, _)| *point != from) {
                bins.add(point, own);
            }
            run = Some((from, minus(run.map_or([T::zero(); 4], |(_, own)| own), term)));
        }
        run.into_iter().for_each(|(point, own)| bins.add(point, own));
    })
}

/// Float64 `[boxes * dims, dims]`. A lattice's sums run over many more pairs than a point's.
pub fn strain<T: Real>(job: &Strain) -> Result<Tensor> {
    let Strain { vectors: Vectors { gradient, i }, boxes, .. } = job;
    let (dims, gradient) = (gradient.channels, gradient.tensor.as_slice::<T>()?);
    let (length, i, shifts) = (i.length, i.on_cpu()?, job.shifts.as_slice::<i32>()?);
    let batch = job.batch.as_ref().map(Index::on_cpu).transpose()?;
    totals([boxes * dims, dims], length, |tile, bins| {
        let mut flush = |run: Option<(usize, [Vector<f64>; 3])>| {
            if let Some((lattice, sums)) = run {
                (0..dims).for_each(|axis| bins.add(lattice * dims + axis, sums[axis]));
            }
        };
        let mut run = None;
        for pair in tile {
            let shift = vector_at(shifts, dims, pair);
            if shift == [0; 4] {
                continue;
            }
            let lattice = batch.map_or(0, |batch| batch.at(i.at(pair)));
            if lattice < *boxes {
                flush(run.take_if(|(other, _)| *other != lattice));
                let (_, sums) = run.get_or_insert((lattice, [[0.0; 4]; 3]));
                let term = vector_at(gradient, dims, pair).map(T::widened);
                *sums =
                    from_fn(|row| from_fn(|it| sums[row][it] + f64::from(shift[row]) * term[it]));
            }
        }
        flush(run);
    })
}
