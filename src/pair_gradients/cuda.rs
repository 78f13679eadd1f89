//! The terms are added by atomics, to a record for each point that fills one or two sectors.
//!
//! Floats add up differently in each order. So a deterministic pass visits the pairs twice: first
//! for the largest term of each point, and then to add the terms as integers, in a unit that leaves
//! room for all the pairs there are.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::{Distances, Strain, Vectors};
use crate::cuda::{DevicePtr, Grid, Kernels, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::DeviceCloud;
use crate::segments::{DeviceIndex, DeviceRows, Index};
use crate::torch::{empty, is_deterministic};
use crate::walk::Metric;

shared_constants! {
    const THREADS: u32 = 256;
    /// What a thread takes: pairs of a search, couples of pairs of a list, and pairs for a lattice.
    const DISTANCE_ITEMS: usize = 4;
    const VECTOR_ITEMS: usize = 2;
    const STRAIN_ITEMS: usize = 16;
    const L1: u32 = Metric::L1 as u32;
    const L2: u32 = Metric::L2 as u32;
}

kernel_struct! {
    struct Totals {
        records: DevicePtr<u8>,
        /// For a deterministic pass, each point's largest exponent of a finite term, as in float64.
        peaks: DevicePtr<u32>,
        result: DevicePtr<u8>,
        count: u32,
        dims: u32,
        /// The bits that a term may have, for any number of them to fit 63.
        term_bits: i32,
        finds_peaks: bool,
    }
}

kernel_struct! {
    struct DistanceTerms {
        totals: Totals,
        cloud: DeviceCloud,
        index: DeviceIndex,
        rows: DeviceRows,
        /// The cloud with four numbers for each point, which then takes one load.
        padded: DevicePtr<u8>,
        gradient: DevicePtr<u8>,
        metric: u32,
        squared: bool,
    }
}

kernel_struct! {
    struct VectorTerms {
        totals: Totals,
        i: DeviceIndex,
        j: DeviceIndex,
        gradient: DevicePtr<u8>,
    }
}

kernel_struct! {
    struct StrainTerms {
        totals: Totals,
        i: DeviceIndex,
        batch: DeviceIndex,
        shifts: DevicePtr<i32>,
        gradient: DevicePtr<u8>,
    }
}

kernels! {
    pad_points(DistanceTerms);
    add_distance_terms(DistanceTerms);
    add_vector_terms(VectorTerms);
    add_strain_terms(StrainTerms);
    write_totals(Totals);
    write_wide_totals(Totals);
}

pub static PROGRAM: Program = Program {
    files: &["pair_gradients/terms.cu"],
    settings: &["REAL_BITS", "DETERMINISTIC"],
    samples: &[&[32, 0], &[32, 1], &[64, 1]],
    declares: &[constants, kernels],
};

fn load(device: Device, kind: Kind) -> Result<(Kernels, bool)> {
    let deterministic = is_deterministic();
    let variant = [8 * kind.elt_size_in_bytes() as u32, deterministic.into()];
    Ok((Stream::current(device)?.load(&PROGRAM, &variant)?, deterministic))
}

/// `[count, dims]`: the sums of what `add` launches. The program is that of `real`.
fn totals(
    ([count, dims], kind, device): ([usize; 2], Kind, Device),
    (real, pairs): (Kind, usize),
    add: impl Fn(Kernels, Totals, bool) -> Result<()>,
) -> Result<Tensor> {
    let (kernels, deterministic) = load(device, real)?;
    let record_bytes = kind.elt_size_in_bytes() * if deterministic { 8 } else { 4 };
    let result = empty(&[count, dims], kind, device)?;
    let bytes = count * (record_bytes + if deterministic { 4 } else { 0 });
    let records = empty(&[bytes], Kind::Uint8, device)?;
    let totals = Totals {
        records: DevicePtr::of(&records),
        peaks: DevicePtr::<u8>::of(&records).offset(count * record_bytes),
        result: DevicePtr::of(&result),
        count: count as u32,
        dims: dims as u32,
        term_bits: (2 * pairs as u64 + 1).leading_zeros() as i32 - 2,
        finds_peaks: false,
    };
    kernels.stream.zero(totals.records, bytes)?;
    if deterministic {
        add(kernels, Totals { finds_peaks: true, ..totals }, true)?;
    }
    add(kernels, totals, !deterministic)?;
    let write = if kind == real { write_totals } else { write_wide_totals };
    kernels.launch(write, Grid::covering(count * dims, THREADS), totals)?;
    Ok(result)
}

fn tiles(pairs: usize, items: usize) -> Grid {
    Grid::covering(pairs.div_ceil(items), THREADS)
}

pub(super) fn distances(job: &Distances) -> Result<Tensor> {
    let (points, pairs) = (&job.points, job.index.length);
    let padded = empty(&[points.count, 4], points.kind, points.device)?;
    let result = ([points.count, points.dims], points.kind, points.device);
    totals(result, (points.kind, pairs), |kernels, totals, is_first| {
        let terms = DistanceTerms {
            totals,
            cloud: points.on_gpu(),
            index: job.index.on_gpu(),
            rows: job.rows.on_gpu(),
            padded: DevicePtr::of(&padded),
            gradient: DevicePtr::of(&job.gradient),
            metric: job.metric as u32,
            squared: job.squared,
        };
        if is_first {
            kernels.launch(pad_points, Grid::covering(points.count, THREADS), terms)?;
        }
        kernels.launch(add_distance_terms, tiles(pairs, DISTANCE_ITEMS), terms)
    })
}

pub(super) fn vectors(job: &Vectors, j: &Index) -> Result<Tensor> {
    let Vectors { gradient, i } = job;
    let result = ([j.limit, gradient.channels], gradient.kind, j.device());
    totals(result, (gradient.kind, j.length), |kernels, totals, _| {
        let gradient = DevicePtr::of(&gradient.tensor);
        let terms = VectorTerms { totals, i: i.on_gpu(), j: j.on_gpu(), gradient };
        kernels.launch(add_vector_terms, tiles(j.length, 2 * VECTOR_ITEMS), terms)
    })
}

/// Float64 `[boxes * dims, dims]`.
pub(super) fn strain(job: &Strain) -> Result<Tensor> {
    let Vectors { gradient, i } = &job.vectors;
    let result = ([job.boxes * gradient.channels, gradient.channels], Kind::Double, i.device());
    totals(result, (gradient.kind, i.length), |kernels, totals, _| {
        let terms = StrainTerms {
            totals,
            i: i.on_gpu(),
            batch: job.batch.as_ref().map_or(DeviceIndex::NONE, Index::on_gpu),
            shifts: DevicePtr::of(&job.shifts),
            gradient: DevicePtr::of(&gradient.tensor),
        };
        kernels.launch(add_strain_terms, tiles(i.length, STRAIN_ITEMS), terms)
    })
}
