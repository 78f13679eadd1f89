//! The backward passes of distances and pair vectors. Each pair has a term, a vector that goes to
//! one of its points and, negated, to the other. Nothing is stored for a pair.

mod cpu;
pub mod cuda;

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::points::{Cloud, MAX_POINTS, with_real};
use crate::segments::groups::count_argument;
use crate::segments::{Index, Rows, Values};
use crate::torch::{Call, Operator, TensorExt, ensure_on};
use crate::walk::Metric;

pub const OPERATORS: &[Operator] = &[
    Operator {
        // The last of `points` are the queries, one for each row of `index`.
        schema: "_distances_backward(Tensor gradient, Tensor points, Tensor index, \
                 Tensor? row_splits, str metric, bool squared) -> Tensor",
        waits: false,
        run: distances_backward,
    },
    Operator {
        // Of `points[j] - points[i]`, for `size` points.
        schema: "_vectors_backward(Tensor gradient, Tensor i, Tensor j, SymInt size) -> Tensor",
        waits: false,
        run: vectors_backward,
    },
    Operator {
        // Of `shifts @ cell[batch[i]]`, for `size` boxes.
        schema: "_cell_backward(Tensor gradient, Tensor i, Tensor shifts, Tensor? batch, \
                 SymInt size) -> Tensor",
        waits: false,
        run: cell_backward,
    },
];

struct Distances {
    gradient: Tensor,
    points: Cloud,
    index: Index,
    rows: Rows,
    metric: Metric,
    squared: bool,
}

impl Distances {
    fn first_query(&self) -> usize {
        self.points.count - self.rows.count
    }
}

fn distances_backward(call: &Call) -> Result<Vec<Tensor>> {
    let (gradient, given): (&Tensor, &Tensor) = (call.get("gradient")?, call.get("points")?);
    let points = Cloud::new("points", given)?;
    let index = Index::new("index", call.get("index")?, points.count)?.beside(given)?;
    let rows = Rows::new(&index, call.get("row_splits")?)?;
    ensure!(rows.count <= points.count, "points must end with a query for each row of index");
    let job = Distances {
        gradient: Values::floats("points", given, &[])?.companion(
            "gradient",
            gradient,
            index.shape(),
        )?,
        metric: Metric::parse(call.get("metric")?)?,
        squared: call.get("squared")?,
        points,
        index,
        rows,
    };
    Ok(vec![match job.points.device {
        Device::Cpu => with_real!(job.points, cpu::distances(&job))?,
        _ => cuda::distances(&job)?,
    }])
}

/// The gradient of each pair's vector, and each pair's first point.
struct Vectors {
    gradient: Values,
    i: Index,
}

impl Vectors {
    fn new(call: &Call, points: usize) -> Result<Self> {
        let gradient = call.get("gradient")?;
        let i = Index::new("i", call.get("i")?, points)?.beside(gradient)?;
        let gradient = Values::floats("gradient", gradient, i.shape())?;
        ensure!(matches!(gradient.row_shape[..], [1..=3]), "gradient must have 1 to 3 axes");
        Ok(Self { gradient, i })
    }

    fn is_double(&self) -> bool {
        self.gradient.kind == Kind::Double
    }
}

fn vectors_backward(call: &Call) -> Result<Vec<Tensor>> {
    let vectors = Vectors::new(call, count_argument(call, "size")?)?;
    let j = Index::new("j", call.get("j")?, vectors.i.limit)?.beside(&vectors.gradient.tensor)?;
    ensure!(j.shape() == vectors.i.shape(), "j must have the shape of i");
    Ok(vec![match j.device() {
        Device::Cpu => with_real!(vectors, cpu::vectors(&vectors, &j))?,
        _ => cuda::vectors(&vectors, &j)?,
    }])
}

struct Strain {
    vectors: Vectors,
    shifts: Tensor,
    /// Each point's lattice. With none, all have the first.
    batch: Option<Index>,
    boxes: usize,
}

fn cell_backward(call: &Call) -> Result<Vec<Tensor>> {
    let (shifts, boxes): (&Tensor, _) = (call.get("shifts")?, count_argument(call, "size")?);
    let vectors = Vectors::new(call, MAX_POINTS)?;
    let Values { tensor: gradient, channels: dims, kind, .. } = &vectors.gradient;
    let (shape, kind, device) =
        ([boxes, *dims, *dims].map(|it| it as i64), *kind, gradient.place());
    ensure_on(device, "gradient", "shifts", shifts)?;
    ensure!(
        shifts.dtype_name() == "int32" && shifts.shape() == gradient.shape(),
        "shifts must be int32, with the shape of gradient"
    );
    let batch: Option<&Tensor> = call.get("batch")?;
    let batch =
        batch.map(|batch| Index::new("batch", batch, boxes)?.beside(gradient)).transpose()?;
    let job = Strain { shifts: shifts.packed()?, vectors, batch, boxes };
    let totals = match device {
        Device::Cpu => with_real!(job.vectors, cpu::strain(&job))?,
        _ => cuda::strain(&job)?,
    };
    Ok(vec![totals.f_view(shape)?.f_to_kind(kind)?])
}
