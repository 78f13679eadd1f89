//! Two launches with a thread for each query: one counts, and one fills the rows.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::Job;
use crate::cuda::{DevicePtr, Grid, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::DeviceCloud;
use crate::search::cells::DeviceCells;
use crate::search::cuda::{SETTINGS, l2_variant};
use crate::search::records::DeviceRecords;
use crate::search::{self, Source};
use crate::torch::TensorExt;

shared_constants! {
    const QUERY_THREADS: u32 = 64;
}

kernel_struct! {
    struct FirstWithin {
        source: DeviceCells,
        records: DeviceRecords,
        queries: DeviceCloud,
        tails: DevicePtr<u8>,
        query_tails: DevicePtr<u8>,
        /// After them, a lower bound on the pairs, which is all there is if the count gave up.
        row_splits: DevicePtr<u64>,
        result: DevicePtr<i64>,
        tail_width: u64,
        limit: f64,
        most_pairs: u64,
        most: u32,
        skip_same_index: bool,
    }
}

kernels! {
    count_rows(FirstWithin);
    fill_rows(FirstWithin);
}

pub static PROGRAM: Program = Program {
    file: "first_within/rows.cu",
    settings: SETTINGS,
    samples: &[&l2_variant(32, false), &l2_variant(64, true)],
    declares: &[constants, search::cuda::kernels_of_rows, kernels],
};

pub(super) fn search(job: &Job) -> Result<Tensor> {
    let queries = &job.queries.head;
    let variant = l2_variant(queries.real_bits(), queries.is_batched());
    let kernels = Stream::current(queries.device)?.load(&PROGRAM, &variant)?;
    let (rows, grid) = (queries.count as i64, Grid::covering(queries.count, QUERY_THREADS));
    let words = Tensor::f_zeros([rows + 2], (Kind::Int64, queries.device))?;
    let arguments = FirstWithin {
        source: job.cells.on_gpu(job.ball),
        records: job.cells.records().on_gpu(),
        queries: queries.on_gpu(),
        tails: DevicePtr::of(&job.points.tail),
        query_tails: DevicePtr::of(&job.queries.tail),
        row_splits: DevicePtr::of(&words),
        result: DevicePtr::NULL,
        tail_width: job.points.tail_width() as u64,
        limit: job.ball.limit,
        most_pairs: job.limit.most,
        most: job.most as u32,
        skip_same_index: job.skip_same_index,
    };
    kernels.launch(count_rows, grid, arguments)?;
    let _ = words.f_narrow(0, 0, rows + 1)?.f_cumsum_(0, Kind::Int64)?;
    let [pairs, so_far] =
        words.f_narrow(0, rows, 2)?.f_to_device(Device::Cpu)?.as_slice::<[u64; 2]>()?[0];
    let result = job.result(pairs.max(so_far))?;
    kernels.launch(fill_rows, grid, FirstWithin { result: DevicePtr::of(&result), ..arguments })?;
    Ok(result)
}
