//! `edge_index`: a list of pairs as int64 `[2, E]`, the entries above their rows.

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use super::{DeviceIndex, DeviceRows, Index, Rows};
use crate::cpu::Workers;
use crate::cuda::{DevicePtr, Grid, Kernels, Program, Stream};
use crate::cuda::{kernel_struct, kernels, shared_constants};
use crate::torch::{Call, Operator, TensorExt, empty, ensure_on};

/// For a list that has no padding, so that the result's size is known.
pub const EDGE_INDEX: Operator = Operator {
    schema: "_edge_index(Tensor index, Tensor row_splits) -> Tensor",
    waits: false,
    run: |call| Ok(vec![edge_index(call.get("index")?, call.get("row_splits")?, false)?]),
};

/// Drops the padding. `index` is `[Q, K]`, or `[E]` with the row of each entry in `rows`.
pub const EDGE_INDEX_PADDED: Operator = Operator {
    schema: "_edge_index_padded(Tensor index, Tensor? rows) -> Tensor",
    waits: true,
    run: edge_index_padded,
};

/// The pairs of one task on the CPU.
const TASK: usize = 1 << 15;

/// With this limit, only a negative entry is no row.
fn any_rows(name: &str, index: &Tensor) -> Result<Index> {
    Index::new(name, index, i64::MAX as usize)
}

/// With `rows_first`, the rows are above the entries.
pub fn edge_index(index: &Tensor, row_splits: &Tensor, rows_first: bool) -> Result<Tensor> {
    let index = any_rows("index", index)?;
    let (rows, device) = (Rows::new(&index, Some(row_splits))?, index.device());
    let mut edges = empty(&[2, index.length], Kind::Int64, device)?;
    if device != Device::Cpu {
        let mut job = Edges::new(&index, rows.on_gpu(), None).writing(&edges);
        if rows_first {
            std::mem::swap(&mut job.entries, &mut job.owners);
        }
        load(device)?.launch(write_edges, tiles(&index), job)?;
        return Ok(edges);
    }
    let (above, below) = edges.as_mut_slice::<i64>()?.split_at_mut(index.length);
    let (entries, owners) = if rows_first { (below, above) } else { (above, below) };
    let (workers, rows, index) = (workers(&index), rows.on_cpu()?, index.on_cpu()?);
    let tasks = entries.chunks_mut(TASK).zip(owners.chunks_mut(TASK)).zip((0..).step_by(TASK));
    workers.for_each(tasks, |((entries, owners), first)| {
        entries.iter_mut().zip(first..).for_each(|(entry, pair)| *entry = index.at(pair) as i64);
        for (row, pairs) in rows.pieces(first..first + owners.len()) {
            owners[pairs.start - first..pairs.end - first].fill(row as i64);
        }
    });
    Ok(edges)
}

/// Int64 `[E]`, on a GPU.
pub fn row_of_each_pair(index: &Index, rows: &Rows) -> Result<Tensor> {
    let owners = empty(&[index.length], Kind::Int64, index.device())?;
    let job = Edges { owners: DevicePtr::of(&owners), ..Edges::new(index, rows.on_gpu(), None) };
    load(index.device())?.launch(write_edges, tiles(index), job)?;
    Ok(owners)
}

fn edge_index_padded(call: &Call) -> Result<Vec<Tensor>> {
    let index = any_rows("index", call.get("index")?)?;
    let (shape, device) = (index.shape(), index.device());
    let listed = match call.get::<Option<&Tensor>>("rows")? {
        Some(rows) => {
            ensure_on(device, "j", "i", rows)?;
            ensure!(
                shape.len() == 1 && rows.shape() == shape,
                "i and j must have one shape [E], got {:?} and {shape:?}",
                rows.shape()
            );
            Some(any_rows("i", rows)?)
        }
        None => {
            ensure!(shape.len() == 2, "index must have shape [Q, K], got {shape:?}");
            None
        }
    };
    let edges = match device {
        _ if index.length == 0 => empty(&[2, 0], Kind::Int64, device)?,
        Device::Cpu => compact_on_cpu(&index, listed.as_ref())?,
        _ => compact_on_gpu(&index, listed.as_ref())?,
    };
    Ok(vec![edges])
}

fn workers(index: &Index) -> Workers {
    Workers::new(index.length > 2 * TASK)
}

fn compact_on_cpu(index: &Index, listed: Option<&Index>) -> Result<Tensor> {
    let (workers, length, limit) = (workers(index), index.length, index.limit);
    let rows = Rows::new(index, None)?;
    let (rows, listed, index) =
        (rows.on_cpu()?, listed.map(Index::on_cpu).transpose()?, index.on_cpu()?);
    let tasks = || (0..length).step_by(TASK).map(|first| first..length.min(first + TASK));
    let is_kept = |pair: &usize| index.at(*pair) < limit;
    let mut counts = vec![0; length.div_ceil(TASK)];
    workers.for_each(counts.iter_mut().zip(tasks()), |(count, pairs)| {
        *count = pairs.filter(is_kept).count();
    });

    let total = counts.iter().sum();
    let mut edges = empty(&[2, total], Kind::Int64, Device::Cpu)?;
    let mut halves: [_; 2] = edges.as_mut_slice::<i64>()?.split_at_mut(total).into();
    let parts = counts.iter().map(|&count| {
        halves.each_mut().map(|half| half.split_off_mut(..count).expect("the counts add up"))
    });
    workers.for_each(parts.zip(tasks()), |([entries, owners], pairs)| {
        let mut slots = entries.iter_mut().zip(owners);
        for (row, pairs) in rows.pieces(pairs) {
            for (pair, (entry, owner)) in pairs.filter(is_kept).zip(&mut slots) {
                *entry = index.at(pair) as i64;
                *owner = listed.map_or(row, |rows| rows.at(pair)) as i64;
            }
        }
    });
    Ok(edges)
}

fn compact_on_gpu(index: &Index, listed: Option<&Index>) -> Result<Tensor> {
    let (device, grid) = (index.device(), tiles(index));
    let kernels = load(device)?;
    ensure!(
        !kernels.stream.is_capturing()?,
        "the number of pairs decides the result's size, so a CUDA graph cannot capture the call"
    );
    let counts = empty(&[grid.blocks], Kind::Int64, device)?;
    let job = Edges::new(index, Rows::new(index, None)?.on_gpu(), listed);
    let counting = Edges { tile_counts: DevicePtr::of(&counts), ..job };
    // Most lists have no padding, so theirs is written as it is counted.
    let whole = listed.map(|_| empty(&[2, index.length], Kind::Int64, device)).transpose()?;
    kernels.launch(
        write_edges,
        grid,
        whole.as_ref().map_or(counting, |it| counting.writing(it)),
    )?;
    let ends = counts.f_cumsum(0, Kind::Int64)?;
    let total = ends.f_int64_value(&[grid.blocks as i64 - 1])? as usize;
    if let Some(whole) = whole.filter(|_| total == index.length) {
        return Ok(whole);
    }
    let edges = empty(&[2, total], Kind::Int64, device)?;
    kernels.launch(
        write_kept_edges,
        grid,
        Edges { tile_counts: DevicePtr::of(&ends), ..job.writing(&edges) },
    )?;
    Ok(edges)
}

kernel_struct! {
    struct Edges {
        index: DeviceIndex,
        rows: DeviceRows,
        /// If there is one, it stands for `rows`.
        listed: DeviceIndex,
        /// These three may be null.
        entries: DevicePtr<i64>,
        owners: DevicePtr<i64>,
        /// The pairs of each tile that are no padding. `write_kept_edges` reads their running sums.
        tile_counts: DevicePtr<u64>,
    }
}

impl Edges {
    fn new(index: &Index, rows: DeviceRows, listed: Option<&Index>) -> Self {
        Self {
            index: index.on_gpu(),
            rows,
            listed: listed.map_or(DeviceIndex::NONE, Index::on_gpu),
            entries: DevicePtr::NULL,
            owners: DevicePtr::NULL,
            tile_counts: DevicePtr::NULL,
        }
    }

    fn writing(self, edges: &Tensor) -> Self {
        let entries = DevicePtr::<i64>::of(edges);
        Self { entries, owners: entries.offset(edges.shape()[1] as usize), ..self }
    }
}

shared_constants! {
    const THREADS: u32 = 256;
    const ITEMS: usize = 8;
}

kernels! {
    write_edges(Edges);
    write_kept_edges(Edges);
}

pub static PROGRAM: Program = Program {
    files: &["segments/edges.cu"],
    settings: &[],
    samples: &[&[]],
    declares: &[constants, kernels],
};

fn load(device: Device) -> Result<Kernels> {
    Stream::current(device)?.load(&PROGRAM, &[])
}

/// There is a block even for no pairs, to check the splits.
fn tiles(index: &Index) -> Grid {
    Grid::covering(index.length.div_ceil(ITEMS).max(1), THREADS)
}
