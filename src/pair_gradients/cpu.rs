//! Consecutive pairs mostly share a point, which gets the sum of their terms at once.

use std::array::from_fn;
use std::ops::Range;

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{Distances, Strain, Vectors};
use crate::points::Real;
use crate::segments::{Bins, Index, add_in_order};
use crate::torch::{TensorExt, empty};
use crate::walk::Metric;

const LOOKAHEAD: usize = 32;

/// Axes that the points lack are zero.
type Vector<T> = [T; 3];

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
    let mut totals = empty(&[count, 3], kind, Device::Cpu)?;
    add_in_order((totals.as_mut_slice::<T>()?, 3), pairs, emit, |total, term| {
        (0..3).for_each(|axis| total[axis] = total[axis] + term[axis]);
    })?;
    if dims == 3 { Ok(totals) } else { totals.f_narrow(1, 0, dims as i64)?.packed_copy() }
}

/// The gradient of a distance in its offset, times `scale`. Equal axes share that of Linf.
#[inline(always)]
fn slope<T: Real>(metric: Metric, squared: bool, offset: Vector<T>, scale: T) -> Vector<T> {
    let (zero, two) = (T::zero(), T::of(2.0));
    if metric == Metric::L2 && squared {
        return offset.map(|axis| axis * (two * scale));
    }
    let measure = metric.measure(offset, [zero; 3]);
    if measure == zero {
        return [zero; 3];
    }
    if metric == Metric::L2 {
        let inverse = measure.sqrt().recip();
        return offset.map(|axis| axis * inverse * scale);
    }
    let counts =
        offset.map(|axis| if metric == Metric::L1 { axis != zero } else { axis.abs() == measure });
    let sharers = if metric == Metric::L1 { 1 } else { counts.map(i64::from).iter().sum() };
    let scale = if squared { two * measure * scale } else { scale } / T::of_integer(sharers);
    from_fn(|axis| if counts[axis] { offset[axis].signum() * scale } else { zero })
}

pub fn distances<T: Real>(job: &Distances) -> Result<Tensor> {
    let (points, gradient) = (job.points.on_cpu::<T>()?, job.gradient.as_slice::<T>()?);
    let (index, rows, count) = (job.index.on_cpu()?, job.rows.on_cpu()?, job.points.count);
    let (first_query, metric, squared) = (job.first_query(), job.metric, job.squared);
    totals([count, job.points.dims], gradient.len(), |tile, bins| {
        for (row, pairs) in rows.pieces(tile).filter(|(_, pairs)| !pairs.is_empty()) {
            let (query, mut own) = (points.point(first_query + row), [T::zero(); 3]);
            for pair in pairs {
                points.prefetch(index.at(pair + LOOKAHEAD).min(count));
                let point = index.at(pair);
                if point < count {
                    let term =
                        slope(metric, squared, minus(points.point(point), query), gradient[pair]);
                    bins.add(point, term);
                    own = minus(own, term);
                }
            }
            bins.add(first_query + row, own);
        }
    })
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
            run = Some((from, minus(run.map_or([T::zero(); 3], |(_, own)| own), term)));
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
            if shift == [0; 3] {
                continue;
            }
            let lattice = batch.map_or(0, |batch| batch.at(i.at(pair)));
            if lattice < *boxes {
                flush(run.take_if(|(other, _)| *other != lattice));
                let (_, sums) = run.get_or_insert((lattice, [[0.0; 3]; 3]));
                let term = vector_at(gradient, dims, pair).map(T::widened);
                *sums =
                    from_fn(|row| from_fn(|it| sums[row][it] + f64::from(shift[row]) * term[it]));
            }
        }
        flush(run);
    })
}
