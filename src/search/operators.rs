//! The operators behind `radius_search`, `radius_knn` and `HashGrid`. Saved TorchScript models call
//! them, so their schemas may only gain arguments that have defaults.

use anyhow::{Result, bail, ensure};
use tch::{Kind, Tensor};

use super::{Ball, Cells, Exclude, Listing, Metric, Order, Search, warp_grid};
use crate::points::{Cloud, ensure_length, with_real};
use crate::torch::{Call, Operator};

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

fn points(call: &Call) -> Result<Cloud> {
    Cloud::new("points", call.get("points")?)?.with_batch("batch", call.get("batch")?)
}

fn grid_arguments(call: &Call) -> Result<(Cloud, f64)> {
    let cell_width = call.get("cell_width")?;
    ensure_length("cell_width", cell_width)?;
    Ok((points(call)?, cell_width))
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

/// The arguments that both searches take.
struct Request {
    points: Cloud,
    queries: Option<Cloud>,
    ball: Ball,
    exclude: Exclude,
}

impl Request {
    fn new(call: &Call) -> Result<Self> {
        let (radius, metric) = (call.get("radius")?, Metric::parse(call.get("metric")?)?);
        ensure_length("radius", radius)?;
        let (points, query_batch) = (points(call)?, call.get("query_batch")?);
        let exclude = if call.get("exclude_self")? { Exclude::Own } else { Exclude::Nothing };
        let queries = match call.get("queries")? {
            Some(queries) => {
                ensure!(
                    exclude == Exclude::Nothing,
                    "exclude_self must be False with queries, since no query is one of the points"
                );
                let queries = Cloud::new("queries", queries)?;
                queries.ensure_matches(&points)?;
                Some(queries.with_batch("query_batch", query_batch)?)
            }
            None => None,
        };
        match &queries {
            Some(queries) => ensure!(
                queries.is_batched() == points.is_batched(),
                "with queries, batch and query_batch must both be given or neither, got only {}",
                if queries.is_batched() { "query_batch" } else { "batch" }
            ),
            None => ensure!(query_batch.is_none(), "query_batch must be None without queries"),
        }
        let ball = with_real!(points, Ball::new(radius, metric, call.get("inclusive")?));
        Ok(Self { points, queries, ball, exclude })
    }

    /// A grid's cells if they suit the radius, and otherwise new ones.
    fn cells(&self, call: &Call) -> Result<Cells<'_>> {
        if let Some(stored) = call.get("cells")? {
            let cell_width = call.get("cell_width")?;
            ensure_length("cell_width", cell_width)?;
            let cells = Cells::from_tensor(&self.points, cell_width, stored)?;
            if cells.suits(self.ball) {
                return Ok(cells);
            }
        }
        Cells::build(&self.points, self.ball.reach)
    }

    fn search<'a>(&'a self, cells: &'a Cells<'a>) -> Result<Search<'a, Cells<'a>>> {
        Search::new(cells, self.queries.as_ref(), self.ball, self.exclude)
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
    request.search(&request.cells(call)?)?.lists(Listing { index_kind, distances, order })
}

fn radius_knn(call: &Call) -> Result<Vec<Tensor>> {
    let order = match call.get("keep")? {
        "first" => Order::Index,
        "nearest" => Order::Distance,
        other => bail!("keep must be \"nearest\" or \"first\", got {other:?}"),
    };
    let k: i64 = call.get("k")?;
    ensure!((1..=MAX_K).contains(&k), "k must be from 1 to {MAX_K}, got {k}");
    let request = Request::new(call)?;
    let report = request.ball.metric.report(call.get("squared")?);
    let nearest = request.search(&request.cells(call)?)?.nearest(k as usize, order, report)?;
    Ok(vec![nearest.index, nearest.counts, nearest.distances, nearest.truncated])
}
