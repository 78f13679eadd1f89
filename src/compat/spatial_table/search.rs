//! `fixed_radius_search`: Open3D's table as the source of a search.
//!
//! Open3D probes the cells of a query's corners, and loses neighbours when rounding puts those two
//! cells apart. This visits every cell between bounds that allow for rounding.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::layout::{DeviceItems, Items, MAX_BUCKETS, cell_of, cells_per_unit, read_splits};
use crate::bucket_sort::cpu::{CHUNK, workers};
use crate::cuda::{DevicePtr, Grid, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::points::{Cloud, Real, ensure_length, is_finite, with_real};
use crate::search::index_kind;
use crate::torch::{Call, TensorExt, empty, ensure_on};
use crate::walk::cpu::{Query, Run, Runs};
use crate::walk::records::{self, DeviceRecords, Records, index_of, point_of};
use crate::walk::{self, Ball, Exclude, Listing, Metric, OPEN, Open, Report, Source, Walk};

shared_constants! {
    /// Two cells along an axis are usual, and rounding adds up to two. A radius whose square
    /// overflows or underflows reaches more, and its queries scan their whole batch item.
    const MAX_CELLS: u32 = 4;
    const CHECK_THREADS: u32 = 256;
    const BAD_SPLITS: u64 = 1;
    const BAD_INDEX: u64 = 2;
    const MISPLACED: u64 = 4;
}

pub fn run(call: &Call) -> Result<Vec<Tensor>> {
    let (radius, metric) = (call.get("radius")?, Metric::parse(call.get("metric")?)?);
    ensure_length("radius", radius)?;
    let distances = call.get::<bool>("return_distances")?.then_some(Report::Measure);
    let listing = Listing { index_kind: index_kind(call)?, distances, order: None };
    let points = Cloud::in_3d("points", call.get("points")?)?;
    let queries = Cloud::in_3d("queries", call.get("queries")?)?;
    queries.ensure_matches(&points)?;

    let index = table_array(call, "hash_table_index", &points, points.count..=points.count)?;
    let cell_splits = table_array(call, "hash_table_cell_splits", &points, 1..=MAX_BUCKETS + 1)?;
    let splits = |name, kind, total, what| read_splits(name, call.get(name)?, kind, total, what);
    let point_rows = splits("points_row_splits", Kind::Int64, points.count, "points")?;
    let query_rows = splits("queries_row_splits", Kind::Int64, queries.count, "queries")?;
    let what = "buckets in hash_table_cell_splits";
    let buckets = splits("hash_table_splits", Kind::Int, cell_splits.numel() - 1, what)?;
    for (name, length) in
        [("queries_row_splits", query_rows.len()), ("hash_table_splits", buckets.len())]
    {
        let expected = point_rows.len();
        ensure!(
            length == expected,
            "{name} must be as long as points_row_splits, {expected}, got {length}"
        );
    }
    if let Some(item) = buckets.windows(2).position(|pair| pair[0] == pair[1]) {
        anyhow::bail!(
            "hash_table_splits must give each batch item a bucket, got none for item {item}"
        );
    }

    let mut words = empty(&[records::words(&points)], Kind::Int, points.device)?;
    records::gather(&points, &index, &mut words)?;
    let mut table = Table {
        records: Records { points: &points, words: &words },
        cell_splits: &cell_splits,
        query_items: Items { rows: &query_rows, buckets: &buckets },
        cells_per_unit: if points.is_double() {
            cells_per_unit(radius)
        } else {
            cells_per_unit::<f32>(radius).into()
        },
        on_gpu: None,
    };
    let point_items = Items { rows: &point_rows, buckets: &buckets };
    if points.device == Device::Cpu {
        let fault = with_real!(points, check_on_cpu(&table, point_items))?;
        ensure!(fault == 0, Table::describe_fault(fault));
    } else {
        table.on_gpu = Some(check_on_gpu(&table, point_items)?);
    }

    let ball = with_real!(points, Ball::new(radius, metric, true));
    let exclude =
        if call.get("ignore_query_point")? { Exclude::Coincident } else { Exclude::Nothing };
    let (splits, lists) =
        Walk::new((&table, OPEN), Some(&queries), ball, exclude)?.lists(listing)?;
    Ok(vec![lists.index, splits, lists.distances])
}

fn table_array(
    call: &Call,
    name: &str,
    points: &Cloud,
    lengths: std::ops::RangeInclusive<usize>,
) -> Result<Tensor> {
    let array: &Tensor = call.get(name)?;
    ensure_on(points.device, "points", name, array)?;
    ensure!(
        array.f_kind().ok() == Some(Kind::Int),
        "{name} must be int32, got {}",
        array.dtype_name()
    );
    let (shape, (least, most)) = (array.size(), lengths.clone().into_inner());
    ensure!(
        matches!(shape[..], [length] if lengths.contains(&(length as usize))),
        "{name} must have shape [{}], got {shape:?}",
        if least == most { least.to_string() } else { format!("{least} to {most}") }
    );
    array.packed()
}

struct Table<'a> {
    records: Records<'a>,
    cell_splits: &'a Tensor,
    query_items: Items<'a>,
    cells_per_unit: f64,
    /// With the tensors that it points to.
    on_gpu: Option<(DeviceTable, Tensor, Option<Tensor>)>,
}

impl Source for Table<'_> {
    type OnGpu = DeviceTable;

    fn records(&self) -> Records<'_> {
        self.records
    }

    fn bucket_count(&self) -> usize {
        self.query_items.bucket_count()
    }

    fn on_cpu<T: Real>(&self, ball: Ball) -> Result<Box<dyn Runs<T> + '_>> {
        Ok(Box::new(HostTable {
            cell_splits: self.cell_splits.as_slice()?,
            items: self.query_items,
            cells_per_unit: T::of(self.cells_per_unit),
            reach: T::of(ball.reach),
        }))
    }

    fn on_gpu(&self, ball: Ball) -> DeviceTable {
        let (table, ..) = self.on_gpu.as_ref().expect("the table was checked on the GPU");
        DeviceTable { reach: ball.reach, ..*table }
    }

    fn is_untrusted(&self) -> bool {
        true
    }

    fn describe_fault(fault: u64) -> &'static str {
        if fault & BAD_SPLITS != 0 {
            "hash_table_cell_splits must rise from 0 to the number of points"
        } else if fault & BAD_INDEX != 0 {
            "hash_table_index must list each row of points once"
        } else {
            "hash_table_index has a point in the wrong bucket: the table must be built from the \
             same points, radius and points_row_splits"
        }
    }
}

/// Its sum over the table's indices equals its sum over the slots if each point is listed once.
fn fingerprint(index: u32) -> u64 {
    let spread = u64::from(index).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (spread ^ spread >> 29).wrapping_mul(spread | 1)
}

/// A wrong table would silently lose neighbours, and checking it costs little beside the search.
fn check_on_cpu<T: Real>(table: &Table, items: Items) -> Result<u64> {
    let (records, splits) = (table.records.on_cpu::<T>()?, table.cell_splits.as_slice::<u32>()?);
    if splits[0] != 0 || splits[splits.len() - 1] as usize != records.count || !splits.is_sorted() {
        return Ok(BAD_SPLITS);
    }
    let (faults, balance) = (AtomicU64::new(0), AtomicU64::new(0));
    let cells_per_unit = T::of(table.cells_per_unit);
    let chunks = records.records[..records.count].chunks(CHUNK).enumerate();
    workers(records.count).for_each(chunks, |(chunk, own)| {
        let (mut fault, mut sum) = (0, 0u64);
        for (slot, record) in ((chunk * CHUNK) as u32..).zip(own) {
            let (index, point) = (index_of(record), point_of(record));
            sum = sum.wrapping_add(fingerprint(index)).wrapping_sub(fingerprint(slot));
            if index as usize >= records.count {
                fault |= BAD_INDEX;
            } else if is_finite(point) {
                let bucket =
                    items.buckets_of(index as usize).of_point(point, cells_per_unit) as usize;
                fault |= if (splits[bucket]..splits[bucket + 1]).contains(&slot) {
                    0
                } else {
                    MISPLACED
                };
            }
        }
        faults.fetch_or(fault, Relaxed);
        balance.fetch_add(sum, Relaxed);
    });
    Ok(faults.into_inner() | if balance.into_inner() == 0 { 0 } else { BAD_INDEX })
}

struct HostTable<'a, T> {
    cell_splits: &'a [u32],
    items: Items<'a>,
    cells_per_unit: T,
    reach: T,
}

impl<T: Real> HostTable<'_, T> {
    /// The cells that the ball touches along one axis, unless they are too many.
    fn cells(&self, coordinate: T) -> Option<([i32; MAX_CELLS as usize], usize)> {
        // Whatever lies beyond int32 is in one cell.
        let edge = T::of(2f64.powi(31));
        let bound = |offset: T| ((coordinate + offset) * self.cells_per_unit).max(-edge).min(edge);
        let (mut cell, last) = (T::of_integer(bound(-self.reach).floored()), bound(self.reach));
        let mut cells = [0; MAX_CELLS as usize];
        for count in 1..=cells.len() {
            cells[count - 1] = cell_of(cell);
            // Large floats skip integers.
            cell = (cell + T::one()).max(cell.next_above());
            if cell > last {
                return self.reach.is_finite().then_some((cells, count));
            }
        }
        None
    }
}

impl<T: Real> Runs<T> for HostTable<'_, T> {
    fn bucket(&self, query: &Query<T>) -> u32 {
        let corner = query.point.map(|coordinate| coordinate - self.reach);
        self.items.buckets_of(query.index).of_point(corner, self.cells_per_unit)
    }

    fn list(&self, query: &Query<T>, runs: &mut Vec<Run>) {
        let buckets = self.items.buckets_of(query.index);
        let run = |first: u32, count| [first, first + count].map(|k| self.cell_splits[k as usize]);
        let [Some(x), Some(y), Some(z)] = query.point.map(|coordinate| self.cells(coordinate))
        else {
            return runs.push(run(buckets.first, buckets.count));
        };
        for &z in &z.0[..z.1] {
            for &y in &y.0[..y.1] {
                for &x in &x.0[..x.1] {
                    // Two cells may share a bucket.
                    let run = run(buckets.of_cell([x, y, z]), 1);
                    if !runs.contains(&run) {
                        runs.push(run);
                    }
                }
            }
        }
    }
}

kernel_struct! {
    struct DeviceTable: constants {
        cell_splits: DevicePtr<u32>,
        /// The fault bits, and the balance of the fingerprints.
        findings: DevicePtr<u64>,
        items: DeviceItems,
        cells_per_unit: f64,
        reach: f64,
    }
}

kernel_struct! {
    struct CheckTable {
        table: DeviceTable,
        records: DeviceRecords,
    }
}

impl walk::cuda::Part for DeviceTable {
    const FILE: &str = "compat/spatial_table/runs.cuh";
}

pub fn walk_programs() -> Vec<Program> {
    walk::cuda::programs::<Table, Open>()
}

kernels! {
    check_table(CheckTable);
}

pub static CHECK_PROGRAM: Program = Program {
    files: &["compat/spatial_table/check.cu"],
    settings: &["REAL_BITS"],
    samples: &[&[32], &[64]],
    declares: &[kernels],
};

/// The count reads the findings, and passes them to the host with its total.
fn check_on_gpu(
    table: &Table,
    point_items: Items,
) -> Result<(DeviceTable, Tensor, Option<Tensor>)> {
    let points = table.records.points;
    let kernels = Stream::current(points.device)?.load(&CHECK_PROGRAM, &[points.real_bits()])?;
    let findings = empty(&[2], Kind::Int64, points.device)?;
    let (items, _point_splits) = point_items.upload(points.device)?;
    let of_points = DeviceTable {
        cell_splits: DevicePtr::of(table.cell_splits),
        findings: DevicePtr::of(&findings),
        items,
        cells_per_unit: table.cells_per_unit,
        reach: 0.0,
    };
    kernels.stream.zero(of_points.findings, 2)?;
    let blocks = points.count.max(table.cell_splits.numel()).div_ceil(CHECK_THREADS as usize);
    let grid =
        Grid { blocks: blocks.min(8 * kernels.stream.multiprocessors()), threads: CHECK_THREADS };
    kernels.launch(
        check_table,
        grid,
        CheckTable { table: of_points, records: table.records.on_gpu() },
    )?;
    let (items, query_splits) = table.query_items.upload(points.device)?;
    Ok((DeviceTable { items, ..of_points }, findings, query_splits))
}
