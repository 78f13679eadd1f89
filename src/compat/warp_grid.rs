//! The four arrays of Warp's `HashGrid`: a dense table of buckets onto which all of space wraps.
//! They are for users' own kernels. Searches use [`crate::cells::Cells`], which no shape of cloud slows.

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use crate::bucket_sort::cpu::{self, CHUNK};
use crate::bucket_sort::cuda::{Sort, SortKeys};
use crate::cuda::{DevicePtr, Grid, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::{Cloud, DeviceCloud, Real, with_real};
use crate::torch::{TensorExt, empty, number};

const MAX_BUCKETS: i64 = i32::MAX as i64;

shared_constants! {
    const LAST_CELL: i32 = i32::MAX - 1;
    const BOUNDS_THREADS: u32 = 256;
}

struct Arrays {
    point_ids: Tensor,
    point_cells: Tensor,
    cell_starts: Tensor,
    cell_ends: Tensor,
}

pub fn build(
    points: &Cloud,
    cell_width: f64,
    batch: Option<&Tensor>,
    dims: &[i64],
) -> Result<Vec<Tensor>> {
    let &[x @ 1..=MAX_BUCKETS, y @ 1..=MAX_BUCKETS, z @ 1..=MAX_BUCKETS] = dims else {
        bail!("dims must be three positive integers, got {dims:?}");
    };
    let buckets = (x * y).saturating_mul(z);
    ensure!(
        buckets <= MAX_BUCKETS,
        "dims must have a product of at most {MAX_BUCKETS}, got {dims:?}"
    );
    let dims = [x, y, z].map(|dim| dim as i32);
    // Within a bucket Warp orders by group, read as unsigned, and then by index.
    let low_word = number(u32::MAX.into())?;
    let by_group = batch.map(|batch| {
        let groups = batch.f_to_kind(Kind::Int64)?.f_bitwise_and_tensor(&low_word)?;
        groups.f_argsort_stable(true, 0, false)?.f_to_kind(Kind::Int)
    });
    let by_group = by_group.transpose()?;

    let array = |length: usize| empty(&[length], Kind::Int, points.device);
    let mut arrays = Arrays {
        point_ids: array(points.count)?,
        point_cells: array(points.count)?,
        cell_starts: array(buckets as usize)?,
        cell_ends: array(buckets as usize)?,
    };
    let sorter = Sorter { points, cell_width, dims, by_group: by_group.as_ref() };
    match points.device {
        Device::Cpu => with_real!(points, sort_on_cpu(&sorter, &mut arrays))?,
        _ => with_real!(points, sort_on_gpu(&sorter, &arrays))?,
    }
    let Arrays { mut point_ids, point_cells, cell_starts, cell_ends } = arrays;
    if let Some(by_group) = by_group {
        point_ids = by_group.f_index_select(0, &point_ids)?;
    }
    Ok(vec![point_ids, point_cells, cell_starts, cell_ends])
}

struct Sorter<'a> {
    points: &'a Cloud,
    cell_width: f64,
    dims: [i32; 3],
    /// The order in which the points enter the stable sort.
    by_group: Option<&'a Tensor>,
}

fn sort_on_cpu<T: Real>(sorter: &Sorter, arrays: &mut Arrays) -> Result<()> {
    let (cloud, count, dims) = (sorter.points.on_cpu::<T>()?, sorter.points.count, sorter.dims);
    let cells_per_unit = T::of(sorter.cell_width).recip();
    let by_group: &[u32] = sorter.by_group.map_or(Ok(&[][..]), |order| order.as_slice())?;
    let workers = cpu::workers(count.max(arrays.cell_ends.numel()));
    let keys = cpu::keys(&workers, count, &|positions, keys| {
        for (position, key) in positions.zip(keys) {
            let point = cloud.point(by_group.get(position).map_or(position, |&i| i as usize));
            let [x, y, z] = [0, 1, 2].map(|axis| {
                let cell = (point[axis] * cells_per_unit).floored();
                (cell.clamp(i32::MIN.into(), LAST_CELL.into()) as i32).rem_euclid(dims[axis])
            });
            *key = (x + dims[0] * (y + dims[1] * z)) as u32;
        }
    })?;
    let mut splits = empty(&[arrays.cell_ends.numel() + 1], Kind::Int, Device::Cpu)?;
    let (keys, splits) = (keys.as_slice()?, splits.as_mut_slice()?);
    let ids = arrays.point_ids.as_mut_slice()?;
    cpu::sort(&workers, keys, ids, splits)?;

    let cells = arrays.point_cells.as_mut_slice::<u32>()?.chunks_mut(CHUNK);
    workers.for_each(cells.zip(ids.chunks(CHUNK)), |(cells, ids)| {
        cells.iter_mut().zip(ids).for_each(|(cell, &id)| *cell = keys[id as usize]);
    });
    let starts = arrays.cell_starts.as_mut_slice::<u32>()?.chunks_mut(CHUNK);
    let ends = arrays.cell_ends.as_mut_slice::<u32>()?.chunks_mut(CHUNK);
    workers.for_each(starts.zip(ends).enumerate(), |(chunk, (starts, ends))| {
        for ((start, end), split) in
            starts.iter_mut().zip(ends).zip(splits[chunk * CHUNK..].windows(2))
        {
            (*start, *end) = if split[0] == split[1] { (0, 0) } else { (split[0], split[1]) };
        }
    });
    Ok(())
}

kernel_struct! {
    struct WrappedKeys {
        sort: SortKeys,
        points: DeviceCloud,
        by_group: DevicePtr<u32>,
        cells_per_unit: f64,
        dims: [i32; 3],
    }
}

kernel_struct! {
    struct BucketBounds {
        sorted_keys: DevicePtr<u32>,
        point_cells: DevicePtr<u32>,
        starts: DevicePtr<u32>,
        ends: DevicePtr<u32>,
        count: u32,
    }
}

kernels! {
    wrapped_keys(WrappedKeys);
    bucket_bounds(BucketBounds);
}

pub static PROGRAM: Program = Program {
    files: &["compat/warp_grid.cu"],
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declares: &[constants, kernels],
};

fn sort_on_gpu<T: Real>(sorter: &Sorter, arrays: &Arrays) -> Result<()> {
    let (points, buckets) = (sorter.points, arrays.cell_ends.numel());
    let kernels = Stream::current(points.device)?.load(&PROGRAM, &[points.real_bits()])?;
    let sort = Sort::new(points.device, points.count, buckets)?;
    let keys = WrappedKeys {
        sort: sort.keys(),
        points: points.on_gpu(),
        by_group: DevicePtr::of_optional(sorter.by_group),
        cells_per_unit: T::of(sorter.cell_width).recip().widened(),
        dims: sorter.dims,
    };
    sort.clear()?;
    kernels.launch(wrapped_keys, sort.keys_grid(), keys)?;
    sort.run(DevicePtr::of(&arrays.point_ids))?;

    let bounds = BucketBounds {
        sorted_keys: sort.sorted_keys(),
        point_cells: DevicePtr::of(&arrays.point_cells),
        starts: DevicePtr::of(&arrays.cell_starts),
        ends: DevicePtr::of(&arrays.cell_ends),
        count: points.count as u32,
    };
    kernels.stream.zero(bounds.starts, buckets)?;
    kernels.stream.zero(bounds.ends, buckets)?;
    kernels.launch(bucket_bounds, Grid::covering(points.count, BOUNDS_THREADS), bounds)
}
