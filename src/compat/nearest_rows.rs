//! The drop-ins' nearest neighbours where points are too wide for a tree, or too few: each query is
//! measured against every point of its item, from the left column to the right.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::cpu::{Scattered, Workers, make_room, vectorized};
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};
use crate::points::{DeviceMatrix, Matrix, Real, with_real};
use crate::search::row_length;
use crate::torch::{Call, Operator, TensorExt, empty, ensure_on};

pub const OPERATORS: &[Operator] = &[Operator {
    // Results are `[Q, k]`, by distance and then index. Distances are squared for L2. Padding is -1,
    // and a distance of 0, or NaN if the query is not finite. Without a batch, points and queries are
    // each `clouds` items of one size.
    schema: "_nearest_rows(Tensor points, Tensor queries, int k, Tensor? batch, \
             Tensor? query_batch, SymInt clouds, str metric, bool skip_same_index) \
             -> (Tensor index, Tensor distances)",
    waits: false,
    run: nearest_rows,
}];

kernel_struct! {
    /// The rows of each cloud.
    struct CloudRows {
        points: u32,
        queries: u32,
    }
}

struct Search {
    points: Matrix,
    queries: Matrix,
    k: usize,
    squared: bool,
    skips_same_index: bool,
    clouds: CloudRows,
    /// With a batch, four int64 vectors: the points and the queries in order of their items, and
    /// for each query in that order, where its item's points begin and end.
    items: Option<[Tensor; 4]>,
}

fn nearest_rows(call: &Call) -> Result<Vec<Tensor>> {
    let (k, given) = (row_length(call)?, call.get("queries")?);
    let (points, queries) =
        (Matrix::new("points", call.get("points")?)?, Matrix::new("queries", given)?);
    ensure_on(points.device, "points", "queries", given)?;
    ensure!(
        (queries.width, queries.kind) == (points.width, points.kind),
        "queries must have the dtype of points and their width, {}, got {} {:?}",
        points.width,
        given.dtype_name(),
        given.shape()
    );
    let batch = points.batch("batch", call.get("batch")?)?;
    let query_batch = queries.batch("query_batch", call.get("query_batch")?)?;
    ensure!(
        batch.is_some() == query_batch.is_some(),
        "batch and query_batch must both be given or neither"
    );
    let (clouds, counts): (i64, _) = (call.get("clouds")?, [points.count, queries.count]);
    ensure!(
        clouds == 1
            || (clouds > 1
                && batch.is_none()
                && counts.iter().all(|count| count % clouds as usize == 0)),
        "clouds must be 1 with a batch, and divide the numbers of rows, {counts:?}, got {clouds}"
    );
    let [of_points, of_queries] = counts.map(|count| (count / clouds as usize) as u32);
    let clouds = CloudRows { points: of_points, queries: of_queries };
    let items = batch.zip(query_batch).map(|(batch, of_queries)| by_item(&batch, &of_queries));
    let mut index = empty(&[queries.count, k], Kind::Int, points.device)?;
    let mut distances = empty(&[queries.count, k], points.kind, points.device)?;
    let (metric, skips_same_index): (&str, _) = (call.get("metric")?, call.get("skip_same_index")?);
    let squared = metric == "L2";
    ensure!(squared || metric == "L1", "metric must be \"L2\" or \"L1\", got {metric:?}");
    let search =
        Search { points, queries, k, squared, skips_same_index, clouds, items: items.transpose()? };
    match search.points.device {
        Device::Cpu => with_real!(search.points, on_cpu(&search, &mut index, &mut distances))?,
        _ => on_gpu(&search, &index, &distances)?,
    }
    Ok(vec![index, distances])
}

fn by_item(batch: &Tensor, query_batch: &Tensor) -> Result<[Tensor; 4]> {
    let (items, points) = batch.f_sort_stable(true, 0, false)?;
    let (wanted, queries) = query_batch.f_sort_stable(true, 0, false)?;
    Ok([
        points,
        queries,
        wanted.f_bucketize(&items, false, false)?,
        wanted.f_bucketize(&items, false, true)?,
    ])
}

/// The points that the CPU measures together.
const BLOCK: usize = 32;

fn on_cpu<T: Real>(search: &Search, index: &mut Tensor, distances: &mut Tensor) -> Result<()> {
    let &Search { k, squared, skips_same_index, clouds, .. } = search;
    let (points, queries) = (search.points.on_cpu::<T>()?, search.queries.on_cpu::<T>()?);
    let (count, width) = (search.points.count, points.width);
    let mut items: [&[i64]; 4] = [&[]; 4];
    for (slice, tensor) in items.iter_mut().zip(search.items.iter().flatten()) {
        *slice = tensor.as_slice()?;
    }
    let at = |vector: usize, place: usize, unbatched| {
        items[vector].get(place).map_or(unbatched, |&entry| entry as usize)
    };
    let workers = Workers::new((count * width).saturating_mul(search.queries.count) > 1 << 20);

    // Each block's columns. A point that is not finite becomes NaN, which is nobody's neighbour.
    let mut columns =
        empty(&[count.div_ceil(BLOCK), width, BLOCK], search.points.kind, Device::Cpu)?;
    let columns = columns.as_mut_slice::<T>()?.as_chunks_mut::<BLOCK>().0;
    for (block, columns) in columns.chunks_mut(width).enumerate() {
        for (lane, place) in (block * BLOCK..).take(BLOCK).enumerate() {
            let point = (place < count).then(|| at(0, place, place));
            let row = point.filter(|&point| points.is_finite(point)).map(|point| points.row(point));
            for (axis, column) in columns.iter_mut().enumerate() {
                column[lane] = row.map_or(T::nan(), |row| row[axis]);
            }
        }
    }

    let (index, distances) = (Scattered::<i32>::new(index)?, Scattered::<T>::new(distances)?);
    // A key is a distance's bits above an index.
    let distance_of = |key: u128| T::with_bits((key >> 64) as u64);
    let places = 0..search.queries.count;
    workers.for_each(places.clone().step_by(16), |first| {
        let mut kept = Vec::new();
        make_room(&mut kept, 2 * k + BLOCK);
        for place in first..places.end.min(first + 16) {
            let begin = place / clouds.queries as usize * clouds.points as usize;
            let range = at(2, place, begin)..at(3, place, begin + clouds.points as usize);
            let query = at(1, place, place);
            let (range, padding) =
                if queries.is_finite(query) { (range, T::zero()) } else { (0..0, T::nan()) };
            // Ties go to earlier points, so only a lower distance than the k-th can count.
            let mut bound = T::nan();
            kept.clear();
            for block in range.start / BLOCK..range.end.div_ceil(BLOCK) {
                let sums = measure(&columns[block * width..][..width], queries.row(query), squared);
                if sums.iter().fold(true, |all, &sum| all & (sum >= bound)) {
                    continue;
                }
                let bit =
                    |lane: usize| u32::from(sums[lane] >= bound || sums[lane].is_nan()) << lane;
                let mut lanes = !(0..BLOCK).fold(0, |lanes, lane| lanes | bit(lane));
                while lanes != 0 {
                    let lane = lanes.trailing_zeros() as usize;
                    let (place, sum) = (block * BLOCK + lane, sums[lane]);
                    lanes &= lanes - 1;
                    let point = at(0, place, place);
                    if range.contains(&place) && !(skips_same_index && point == query) {
                        kept.push(u128::from(sum.bits()) << 64 | point as u128);
                    }
                }
                if kept.len() >= 2 * k {
                    bound = distance_of(*kept.select_nth_unstable(k - 1).1);
                    kept.truncate(k);
                }
            }
            kept.sort_unstable();
            let row = query * k..(query + 1) * k;
            // SAFETY: each query has one place, and so one thread writes its rows.
            let (index, distances) = unsafe { (index.row(row.clone()), distances.row(row)) };
            for (slot, (index, distance)) in index.iter_mut().zip(distances).enumerate() {
                (*distance, *index) =
                    kept.get(slot).map_or((padding, -1), |&key| (distance_of(key), key as i32));
            }
        }
    });
    Ok(())
}

fn measure<T: Real>(columns: &[[T; BLOCK]], query: &[T], squared: bool) -> [T; BLOCK] {
    #[inline(always)]
    fn sum<T: Real>(columns: &[[T; BLOCK]], query: &[T], term: impl Fn(T) -> T) -> [T; BLOCK] {
        let mut sums = [T::zero(); BLOCK];
        for (column, &centre) in columns.iter().zip(query) {
            for lane in 0..BLOCK {
                sums[lane] = sums[lane] + term(column[lane] - centre);
            }
        }
        sums
    }
    vectorized(
        #[inline(always)]
        || if squared { sum(columns, query, |it| it * it) } else { sum(columns, query, T::abs) },
    )
}

shared_constants! {
    const THREADS: u32 = 256;
    const QUERIES_PER_WARP: u32 = 4;
    const POINT_THREADS: u32 = 128;
}

kernel_struct! {
    struct NearestRows: constants {
        points: DeviceMatrix,
        queries: DeviceMatrix,
        /// Those of `Search::items`, or null.
        point_order: DevicePtr<i64>,
        query_order: DevicePtr<i64>,
        firsts: DevicePtr<i64>,
        ends: DevicePtr<i64>,
        index: DevicePtr<i32>,
        distances: DevicePtr<u8>,
        clouds: CloudRows,
        k: u32,
        skips_same_index: bool,
    }
}

kernels! {
    find_nearest_rows(NearestRows);
    find_nearest_point(NearestRows);
}

pub static PROGRAM: Program = Program {
    files: &["compat/nearest_rows.cu"],
    settings: &["REAL_BITS", "SQUARED", "SLOTS"],
    samples: &[&[32, 1, 1], &[64, 0, 2]],
    declares: &[kernels],
};

pub static POINT_PROGRAM: Program = Program {
    files: &["compat/nearest_point.cu"],
    settings: &["REAL_BITS", "SQUARED"],
    samples: &[&[32, 1], &[64, 0]],
    declares: &[kernels],
};

fn on_gpu(search: &Search, index: &Tensor, distances: &Tensor) -> Result<()> {
    let slots = search.k.div_ceil(32).next_power_of_two().min(8) as u32;
    let variant = [search.points.real_bits(), search.squared.into(), slots];
    let stream = Stream::current(search.points.device)?;
    let [point_order, query_order, firsts, ends] = [0, 1, 2, 3]
        .map(|vector| DevicePtr::of_optional(search.items.as_ref().map(|all| &all[vector])));
    let job = NearestRows {
        points: search.points.on_gpu(),
        queries: search.queries.on_gpu(),
        point_order,
        query_order,
        firsts,
        ends,
        index: DevicePtr::of(index),
        distances: DevicePtr::of(distances),
        clouds: search.clouds,
        k: search.k as u32,
        skips_same_index: search.skips_same_index,
    };
    let Search { k, skips_same_index, clouds, .. } = *search;
    if k == 1 && search.points.width <= 3 && search.items.is_none() && !skips_same_index {
        let count = search.queries.count / clouds.queries.max(1) as usize;
        let blocks = count * clouds.queries.div_ceil(POINT_THREADS) as usize;
        let kernels = stream.load(&POINT_PROGRAM, &variant[..2])?;
        return kernels.launch(find_nearest_point, Grid { blocks, threads: POINT_THREADS }, job);
    }
    let kernels = stream.load(&PROGRAM, &variant)?;
    let blocks = search.queries.count.div_ceil((THREADS / 32 * QUERIES_PER_WARP) as usize);
    kernels.launch(find_nearest_rows, Grid { blocks, threads: THREADS }, job)
}
