//! Farthest point sampling. Every path gives the sequential method's samples, index for index.

mod cpu;
pub mod cuda;

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use crate::points::{Cloud, MAX_POINTS, Matrix, with_real};
use crate::segments::Index;
use crate::segments::groups::{Groups, count_argument};
use crate::torch::{Call, Operator, TensorExt, Value, empty, ensure_on, fill};

pub const OPERATORS: &[Operator] = &[
    Operator {
        schema: "_farthest_points(Tensor points, SymInt count, Tensor? batch, SymInt batch_size, \
                 Tensor? start) -> Tensor",
        waits: false,
        run: |call| farthest_points(call, Some(count_argument(call, "batch_size")?)),
    },
    Operator {
        // For items up to the highest in `batch`.
        schema: "_farthest_points_of_items(Tensor points, SymInt count, Tensor batch, \
                 Tensor? start) -> Tensor",
        waits: true,
        run: |call| farthest_points(call, None),
    },
    Operator {
        // The drop-ins' form: any width, summed from the left. The result is `[total]`, of which
        // item `b` fills `splits[b]:splits[b + 1]`. With a seed, each starts at random.
        schema: "_farthest_rows(Tensor points, Tensor? batch, Tensor splits, SymInt total, \
                 Tensor? seed) -> Tensor",
        waits: false,
        run: farthest_rows,
    },
];

/// A checked call.
struct Job {
    points: Matrix,
    /// Whether squares are summed from the last column to the first.
    is_reversed: bool,
    batch: Option<Tensor>,
    items: usize,
    /// One for all items, or one for each.
    start: Option<Tensor>,
    /// One int64, from which each item draws its start.
    seed: Option<Tensor>,
    /// Where each item's samples begin in the result. Without them, items share it evenly.
    splits: Option<Tensor>,
    total: usize,
}

fn farthest_points(call: &Call, batch_size: Option<usize>) -> Result<Vec<Tensor>> {
    let (given, count) = (call.get("points")?, count_argument(call, "count")?);
    Cloud::outline("points", given)?;
    let points = Matrix::new("points", given)?;
    let batch = points.batch("batch", call.get("batch")?)?;
    let items = match (&batch, batch_size) {
        (None, Some(items @ (0 | 2..))) => bail!("batch_size must be 1 without batch, got {items}"),
        (_, Some(items)) => items,
        (Some(batch), None) if points.count > 0 => {
            let highest = batch.f_max()?.f_int64_value(&[])?;
            ensure!(
                (0..MAX_POINTS as i64).contains(&highest),
                "batch must be from 0 to {}, got {highest}",
                MAX_POINTS - 1
            );
            highest as usize + 1
        }
        _ => 0,
    };
    let shape = if batch.is_some() { vec![items, count] } else { vec![count] };
    let start = starts(call, &points, items)?;
    let total = items * count;
    Job { points, is_reversed: true, batch, items, start, seed: None, splits: None, total }
        .run(&shape)
}

fn farthest_rows(call: &Call) -> Result<Vec<Tensor>> {
    let (points, total) = (Matrix::new("points", call.get("points")?)?, call.get::<i64>("total")?);
    ensure!(total >= 0, "total must not be negative, got {total}");
    let (batch, splits) = (points.batch("batch", call.get("batch")?)?, call.get("splits")?);
    ensure_on(points.device, "points", "splits", splits)?;
    let items = match (splits.shape(), splits.dtype_name()) {
        (&[length @ 1..=0x4000_0001], "int64") if batch.is_some() || length == 2 => length - 1,
        (shape, dtype) => bail!("splits must be int64 [B + 1], got {dtype} {shape:?}"),
    };
    let (items, total, splits) = (items as usize, total as usize, Some(splits.packed()?));
    let seed = call.get::<Option<&Tensor>>("seed")?;
    if let Some(seed) = seed {
        ensure_on(points.device, "points", "seed", seed)?;
        let (shape, dtype) = (seed.shape(), seed.dtype_name());
        ensure!(shape == [1] && dtype == "int64", "seed must be int64 [1], got {dtype} {shape:?}");
    }
    let seed = seed.map(TensorExt::packed).transpose()?;
    Job { points, is_reversed: false, batch, items, start: None, seed, splits, total }.run(&[total])
}

/// The argument `start`, as int64.
fn starts(call: &Call, points: &Matrix, items: usize) -> Result<Option<Tensor>> {
    let Some(start) = call.get::<Option<&Tensor>>("start")? else {
        return Ok(None);
    };
    let (shape, dtype) = (start.shape(), start.dtype_name());
    ensure!(
        shape == [items as i64] || shape == [1],
        "start must have shape [{items}], an index for each item, got {shape:?}"
    );
    ensure!(
        ["uint8", "int8", "int16", "int32", "int64"].contains(&dtype),
        "start must be uint8, int8, int16, int32 or int64, got {dtype}"
    );
    ensure_on(points.device, "points", "start", start)?;
    start.f_to_kind(Kind::Int64)?.packed().map(Some)
}

impl Job {
    fn run(&self, shape: &[usize]) -> Result<Vec<Tensor>> {
        let mut result = empty(shape, Kind::Int, self.points.device)?;
        fill(&mut result, &Value::Int(-1))?;
        match self.points.device {
            Device::Cpu => with_real!(self.points, cpu::sample(self, &mut result))?,
            _ => cuda::sample(self, &result)?,
        }
        Ok(vec![result])
    }

    /// Each item's points. Those of no item follow the last.
    fn groups(&self) -> Result<Option<Groups>> {
        let group = |batch| Groups::new(&Index::new("batch", batch, self.items)?);
        self.batch.as_ref().map(group).transpose()
    }

    /// The samples of each item, where there are no splits.
    fn share(&self) -> usize {
        self.total / self.items.max(1)
    }
}
