//! The operators behind `radius_search`, `radius_knn`, `radius_count`, `knn`, `HashGrid` and
//! `PointTree`. Saved TorchScript models call them, so their schemas may only gain arguments that
//! have defaults.

pub mod capped;
mod in_order;
pub mod request;
pub mod whole;

use anyhow::{Result, bail, ensure};
use tch::{Kind, Tensor};

use self::capped::Search;
use self::request::{Request, outline};
use self::whole::{Table, with_source};
use crate::cells::Cells;
use crate::compat::warp_grid;
use crate::cuda::Gate;
use crate::periodic::{self, Periodic};
use crate::points::{Cloud, ensure_length};
use crate::torch::{Call, Operator, TensorExt, ensure_on};
use crate::tree::{Tree, descend::descend};
use crate::walk::{Keeping, Listing, Metric, Nearest, Order};

/// On a GPU, keeping a row sorted costs time in proportion to its length for every batch of hits.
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
                 Tensor? cells=None, float cell_width=0.0, Tensor? radii=None, \
                 Tensor? point_radii=None) -> (Tensor index, Tensor row_splits, Tensor distances)",
        waits: true,
        run: radius_search,
    },
    // With `clouds`, the points and the queries are each as many items as it has rows, of one size
    // and in order. A trace would fix an integer.
    Operator {
        schema: "_radius_knn_v2(Tensor points, float? radius, int k, Tensor? queries, Tensor? batch, \
                 Tensor? query_batch, str metric, bool inclusive, bool exclude_self, str keep, \
                 bool squared, Tensor? cells=None, float cell_width=0.0, Tensor? radii=None, \
                 Tensor? clouds=None) \
                 -> (Tensor index, Tensor counts, Tensor distances, Tensor truncated)",
        waits: false,
        run: radius_knn,
    },
    Operator {
        schema: "_knn(Tensor points, int k, Tensor? queries, Tensor? batch, Tensor? query_batch, \
                 str metric, bool exclude_self, bool squared, ScalarType index_dtype, \
                 Tensor? tree=None, float? radius=None, Tensor? radii=None) \
                 -> (Tensor index, Tensor counts, Tensor distances, Tensor truncated)",
        waits: false,
        run: knn,
    },
    Operator {
        schema: "_point_tree_build(Tensor points, Tensor? batch) -> Tensor tree",
        waits: false,
        run: |call| {
            Ok(vec![Tree::build(&outline(call)?.converted()?, None, Gate::OPEN)?.into_tensor()?])
        },
    },
    Operator {
        schema: "_radius_count(Tensor points, float radius, Tensor? queries, Tensor? batch, \
                 Tensor? query_batch, str metric, bool inclusive, bool exclude_self, Tensor? cell, \
                 int[] pbc, Tensor? pbc_tensor, Tensor? radii=None) -> Tensor",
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
    // In place of a build of as many points, whose copies into the grid would take longer than it.
    Operator {
        schema: "_hash_grid_rebuild(Tensor points, float cell_width, Tensor(a!) cells, \
                 Tensor(b!) copy) -> ()",
        waits: false,
        run: rebuild_grid,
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

fn rebuild_grid(call: &Call) -> Result<Vec<Tensor>> {
    let (given, cells, copy): (&Tensor, &Tensor, &Tensor) =
        (call.get("points")?, call.get("cells")?, call.get("copy")?);
    let (points, cell_width) = (Cloud::new("points", given)?, call.get("cell_width")?);
    ensure_length("cell_width", cell_width)?;
    ensure_on(points.device, "points", "copy", copy)?;
    ensure!(
        copy.shape() == given.shape() && copy.has_dtype_of(given),
        "copy must have the shape and dtype of points"
    );
    ensure!(
        cells.is_packed(16) && copy.is_packed(copy.element_bytes()),
        "cells and copy must be contiguous and aligned"
    );
    ensure!(
        !cells.overlaps(copy) && !cells.overlaps(given),
        "cells must share no memory with points or copy"
    );
    Cells::from_tensor(&points, cell_width, cells)?.rebuild(cell_width, given, copy)?;
    Ok(vec![])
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

fn radius_search(call: &Call) -> Result<Vec<Tensor>> {
    let order = match call.get("sort")? {
        None => None,
        Some("index") => Some(Order::Index),
        Some("distance") => Some(Order::Distance),
        Some(other) => bail!("sort must be None, \"index\" or \"distance\", got {other:?}"),
    };
    let (index_kind, request) = (index_kind(call)?, Request::within_radius(call)?);
    let report = request.ball.metric.report(call.get("squared")?);
    let distances = call.get::<bool>("return_distances")?.then_some(report);
    let listing = Listing { index_kind, distances, order };
    let (splits, lists) = request.with_stored_cells(call, |search, cells| {
        let table = cells.map_or_else(|| search.table(), |cells| Ok(Table::Cells(cells)))?;
        with_source!(table, |source| search.walk(source)?.lists(listing))
    })?;
    Ok(vec![lists.index, splits, lists.distances])
}

fn empty_rows(call: &Call, request: &Request, index_kind: Kind, order: Order) -> Result<Keeping> {
    let shape = [request.search().query_count(), row_length(call)?];
    let rows = Nearest::new(&request.points, shape, index_kind)?;
    Ok(Keeping::new(rows, order, request.ball.metric.report(call.get("squared")?)))
}

fn radius_knn(call: &Call) -> Result<Vec<Tensor>> {
    let order = match call.get("keep")? {
        "first" => Order::Index,
        "nearest" => Order::Distance,
        other => bail!("keep must be \"nearest\" or \"first\", got {other:?}"),
    };
    let mut request = Request::capped(call, call.get("inclusive")?)?;
    let mut keeping = empty_rows(call, &request, Kind::Int, order)?;
    let clouds = request.clouds(call)?;
    if call.get::<Option<&Tensor>>("cells")?.is_none() {
        request.search().scan(&mut keeping, clouds)?;
    }
    if !keeping.is_done() {
        request.number_clouds(clouds)?;
        request.with_stored_cells(call, |search, cells| search.finish(&mut keeping, cells))?;
    }
    Ok(keeping.rows.into_results())
}

fn knn(call: &Call) -> Result<Vec<Tensor>> {
    let request = Request::capped(call, true)?;
    let mut keeping = empty_rows(call, &request, index_kind(call)?, Order::Distance)?;
    let points = request.points_for(call, "tree")?;
    let tree = match call.get("tree")? {
        Some(stored) => Tree::from_tensor(&points, stored)?,
        None => Tree::build(&points, None, Gate::OPEN)?,
    };
    descend(&request.search().walk(&tree)?, &mut keeping)?;
    Ok(keeping.rows.into_results())
}

fn radius_count(call: &Call) -> Result<Vec<Tensor>> {
    let request = Request::within_radius(call)?;
    let points = request.points.converted()?;
    let search = Search { points: &points, ..request.search() };
    if call.get::<Option<&Tensor>>("cell")?.is_none() {
        return Ok(vec![with_source!(search.table()?, |it| search.walk(it)?.lengths()?.0)]);
    }
    let Search { queries, ball, exclude, .. } = search;
    ensure!(
        ball.metric == Metric::L2,
        "metric must be \"L2\" with a cell, got {:?}",
        call.get::<&str>("metric")?
    );
    let space = Periodic::new(call, periodic::OF_POINTS, &points, queries)?;
    Ok(vec![periodic::flagged(space.walk(exclude, |walk| walk.lengths())?, -1)?])
}
