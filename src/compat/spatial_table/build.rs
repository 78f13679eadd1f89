//! `build_spatial_hash_table`.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::layout::{DeviceItems, Items, MAX_BUCKETS, cells_per_unit, read_splits};
use crate::bucket_sort::cpu;
use crate::bucket_sort::cuda::{Sort, SortKeys};
use crate::cpu::make_room;
use crate::cuda::{DevicePtr, Program, Stream, kernel_struct, kernels};
use crate::points::{Cloud, DeviceCloud, Real, ensure_length, with_real};
use crate::torch::{Call, TensorExt, empty};

pub fn run(call: &Call) -> Result<Vec<Tensor>> {
    let radius = call.get("radius")?;
    ensure_length("radius", radius)?;
    let points = Cloud::in_3d("points", call.get("points")?)?;
    let name = "points_row_splits";
    let rows = read_splits(name, call.get(name)?, Kind::Int64, points.count, "points")?;
    let buckets = bucket_splits(
        &rows,
        call.get("hash_table_size_factor")?,
        call.get("max_hash_table_size")?,
    )?;
    let items = Items { rows: &rows, buckets: &buckets };

    let mut index = empty(&[points.count], Kind::Int, points.device)?;
    let mut cell_splits = empty(&[items.bucket_count() + 1], Kind::Int, points.device)?;
    with_real!(points, sort_by_bucket(&points, items, radius, &mut index, &mut cell_splits))?;
    Ok(vec![index, cell_splits, Tensor::f_from_slice::<i32>(bytemuck::cast_slice(&buckets))?])
}

fn bucket_splits(rows: &[u32], factor: f64, most: i64) -> Result<Vec<u32>> {
    ensure!(
        factor.is_finite() && factor >= 0.0,
        "hash_table_size_factor must be finite and not negative, got {factor}"
    );
    ensure!(most >= 1, "max_hash_table_size must be at least 1, got {most}");
    let mut splits = vec![0];
    make_room(&mut splits, rows.len() - 1);
    let mut total = 0usize;
    for item in rows.windows(2) {
        let size = (factor * f64::from(item[1] - item[0])) as i64;
        total += size.clamp(1, most) as usize;
        ensure!(
            total <= MAX_BUCKETS,
            "hash_table_size_factor and max_hash_table_size must give at most {MAX_BUCKETS} \
             buckets in all, got {total} or more"
        );
        splits.push(total as u32);
    }
    Ok(splits)
}

kernel_struct! {
    struct TableKeys {
        sort: SortKeys,
        points: DeviceCloud,
        items: DeviceItems,
        cells_per_unit: f64,
    }
}

kernels! {
    table_keys(TableKeys);
}

pub static PROGRAM: Program = Program {
    files: &["compat/spatial_table/build.cu"],
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declares: &[kernels],
};

fn sort_by_bucket<T: Real>(
    points: &Cloud,
    items: Items,
    radius: f64,
    index: &mut Tensor,
    cell_splits: &mut Tensor,
) -> Result<()> {
    let cells_per_unit = cells_per_unit::<T>(radius);
    if points.device == Device::Cpu {
        let (workers, cloud) = (cpu::workers(points.count), points.on_cpu::<T>()?);
        let keys = cpu::keys(&workers, points.count, &|rows, keys| {
            for (row, key) in rows.zip(keys) {
                *key = items.buckets_of(row).of_point(cloud.point(row), cells_per_unit);
            }
        })?;
        return cpu::sort(
            &workers,
            keys.as_slice()?,
            index.as_mut_slice()?,
            cell_splits.as_mut_slice()?,
        );
    }

    let kernels = Stream::current(points.device)?.load(&PROGRAM, &[points.real_bits()])?;
    let sort = Sort::new(points.device, points.count, items.bucket_count())?;
    let (items, _splits) = items.upload(points.device)?;
    sort.clear()?;
    let cells_per_unit = cells_per_unit.widened();
    let keys = TableKeys { sort: sort.keys(), points: points.on_gpu(), items, cells_per_unit };
    kernels.launch(table_keys, sort.keys_grid(), keys)?;
    sort.run(DevicePtr::of(index))?;
    sort.write_starts(DevicePtr::of(cell_splits))
}
