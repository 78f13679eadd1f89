//! The operators behind `radius_search`, `radius_knn`, `radius_count` and `HashGrid`. Saved
//! TorchScript models call them, so their schemas may only gain arguments that have defaults.

use anyhow::{Result, bail, ensure};
use tch::{Kind, Tensor};

use crate::cells::Cells;
use crate::compat::warp_grid;
use crate::periodic::{self, Periodic};
use crate::points::{Cloud, ensure_length, with_real};
use crate::torch::{Call, Operator};
use crate::walk::{Ball, Exclude, Listing, Metric, OPEN, Open, Order, Walk};

/// Keeping a row sorted costs time in proportion to its length for every 32 hits.
const MAX_K: i64 = 1 << 16;

pub const OPERATORS: &[Operator] = &[
    Operator {
        schema: "_radius_search(Tensor points, float radius, Tensor? queries, Tensor? batch, \
                 Tensor? query_batch, str metric, bool inclusive, bool exclude_self, \
                 bool return_distances, bool squared, str? sort, ScalarType index_dtype, \
                 Tensor? cells=None, float cell_width=0.0) \
                 -> (Tensor index, Tensor row_splits, Tensor distances)",
        waits: true,
        run: radius_search,
    },
    Operator {
        schema: "_radius_knn(Tensor points, float radius, int k, Tensor? queries, Tensor? batch, \
                 Tensor? query_batch, str metric, bool inclusive, bool exclude_self, str keep, \
                 bool squared, Tensor? cells=None, float cell_width=0.0) \
                 -> (Tensor index, Tensor counts, Tensor distances, Tensor truncated)",
        waits: false,
        run: radius_knn,
    },
    // The same with gradients, which saved models add to the two above themselves.
    Operator {
        schema: "_radius_search_v2(Tensor points, float radius, Tensor? queries, Tensor? batch, \
                 Tensor? query_batch, str metric, bool inclusive, bool exclude_self, \
                 bool return_distances, bool squared, str? sort, ScalarType index_dtype, \
                 Tensor? cells=None, float cell_width=0.0) \
                 -> (Tensor index, Tensor row_splits, Tensor distances)",
        waits: true,
        run: radius_search,
    },
    Operator {
        schema: "_radius_knn_v2(Tensor points, float radius, int k, Tensor? queries, Tensor? batch, \
                 Tensor? query_batch, str metric, bool inclusive, bool exclude_self, str keep, \
                 bool squared, Tensor? cells=None, float cell_width=0.0) \
                 -> (Tensor index, Tensor counts, Tensor distances, Tensor truncated)",
        waits: false,
        run: radius_knn,
    },
    Operator {
        schema: "_radius_count(Tensor points, float radius, Tensor? queries, Tensor? batch, \
                 Tensor? query_batch, str metric, bool inclusive, bool exclude_self, Tensor? cell, \
                 int[] pbc, Tensor? pbc_tensor) -> Tensor",
        waits: false,
        run: radius_count,
    },
    Operator {
        schema: "_hash_grid_build(Tensor points, float cell_width, Tensor? batch) -> Tensor cells",
        waits: false,
        run: |call| {
            let (points, cell_width) = grid_arguments(call)?;
            Ok(vec![Cells::build(&points, cell_width)?.into_tensor()])
        },
    },
    Operator {
        schema: "_hash_grid_buckets(Tensor points, float cell_width, Tensor? batch, int[] dims) \
                 -> (Tensor point_ids, Tensor point_cells, Tensor cell_starts, Tensor cell_ends)",
        waits: false,
        run: |call| {
            let (points, cell_width) = grid_arguments(call)?;
            warp_grid::build(&points, cell_width, call.get("batch")?, call.get("dims")?)
        },
    },
];

fn outline(call: &Call) -> Result<Cloud> {
    Cloud::outline("points", call.get("points")?)?.with_batch("batch", call.get("batch")?)
}

/// The argument `k`, of a call that keeps that many neighbours.
pub fn row_length(call: &Call) -> Result<usize> {
    let k: i64 = call.get("k")?;
    ensure!((1..=MAX_K).contains(&k), "k must be from 1 to {MAX_K}, got {k}");
    Ok(k as usize)
}

fn grid_arguments(call: &Call) -> Result<(Cloud, f64)> {
    let cell_width = call.get("cell_width")?;
    ensure_length("cell_width", cell_width)?;
    Ok((outline(call)?.converted()?, cell_width))
}

/// The argument `index_dtype`, which arrives as torch's code for it.
pub fn index_kind(call: &Call) -> Result<Kind> {
    const NAMES: [&str; 8] =
        ["uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"];
    match NAMES.get(call.get::<i64>("index_dtype")? as usize).copied() {
        Some("int32") => Ok(Kind::Int),
        Some("int64") => Ok(Kind::Int64),
        name => {
            bail!("index_dtype must be int32 or int64, got {}", name.unwrap_or("another dtype"))
        }
    }
}

/// The arguments that all searches take.
struct Request {
    /// Only an outline.
    points: Cloud,
    queries: Option<Cloud>,
    ball: Ball,
    exclude: Exclude,
}

impl Request {
    fn new(call: &Call) -> Result<Self> {
        let (radius, metric) = (call.get("radius")?, Metric::parse(call.get("metric")?)?);
        ensure_length("radius", radius)?;
        let exclude = if call.get("exclude_self")? { Exclude::Own } else { Exclude::Nothing };
        ensure!(
            exclude == Exclude::Nothing || call.get::<Option<&Tensor>>("queries")?.is_none(),
            "exclude_self must be False with queries, since no query is one of the points"
        );
        let points = outline(call)?;
        let ball = with_real!(points, Ball::new(radius, metric, call.get("inclusive")?));
        Ok(Self { queries: points.queries_of(call)?, points, ball, exclude })
    }

    /// Walks a grid's cells if they suit the radius, and otherwise new ones.
    fn walk<R>(&self, call: &Call, sink: impl Fn(&Walk<Cells, Open>) -> Result<R>) -> Result<R> {
        let walk = |cells: &Cells| {
            sink(&Walk::new((cells, OPEN), self.queries.as_ref(), self.ball, self.exclude)?)
        };
        let Some(stored) = call.get("cells")? else {
            return walk(&Cells::build(&self.points.converted()?, self.ball.reach)?);
        };
        let cell_width = call.get("cell_width")?;
        ensure_length("cell_width", cell_width)?;
        // Given queries read only the cells, so a few of them cost little in a large grid.
        let converted = self.queries.is_none().then(|| self.points.converted()).transpose()?;
        let points = converted.as_ref().unwrap_or(&self.points);
        match Cells::from_tensor(points, cell_width, stored)? {
            cells if cells.suits(self.ball) => walk(&cells),
            _ => walk(&Cells::build(&points.converted()?, self.ball.reach)?),
        }
    }
}

fn radius_search(call: &Call) -> Result<Vec<Tensor>> {
    let order = match call.get("sort")? {
        None => None,
        Some("index") => Some(Order::Index),
        Some("distance") => Some(Order::Distance),
        Some(other) => bail!("sort must be None, \"index\" or \"distance\", got {other:?}"),
    };
    let (index_kind, request) = (index_kind(call)?, Request::new(call)?);
    let report = request.ball.metric.report(call.get("squared")?);
    let distances = call.get::<bool>("return_distances")?.then_some(report);
    let (splits, lists) =
        request.walk(call, |walk| walk.lists(Listing { index_kind, distances, order }))?;
    Ok(vec![lists.index, splits, lists.distances])
}

fn radius_knn(call: &Call) -> Result<Vec<Tensor>> {
    let order = match call.get("keep")? {
        "first" => Order::Index,
        "nearest" => Order::Distance,
        other => bail!("keep must be \"nearest\" or \"first\", got {other:?}"),
    };
    let (k, request) = (row_length(call)?, Request::new(call)?);
    let report = request.ball.metric.report(call.get("squared")?);
    let nearest = request.walk(call, |walk| walk.nearest(k, order, report))?;
    Ok(vec![nearest.index, nearest.counts, nearest.distances, nearest.truncated])
}

fn radius_count(call: &Call) -> Result<Vec<Tensor>> {
    let Request { points, queries, ball, exclude } = Request::new(call)?;
    let (points, queries) = (points.converted()?, queries.as_ref());
    if call.get::<Option<&Tensor>>("cell")?.is_none() {
        let cells = Cells::build(&points, ball.reach)?;
        return Ok(vec![Walk::new((&cells, OPEN), queries, ball, exclude)?.lengths()?.0]);
    }
    ensure!(
        ball.metric == Metric::L2,
        "metric must be \"L2\" with a cell, got {:?}",
        call.get::<&str>("metric")?
    );
    let space = Periodic::new(call, periodic::OF_POINTS, &points, queries)?;
    Ok(vec![periodic::flagged(space.walk(exclude, |walk| walk.lengths())?, -1)?])
}
