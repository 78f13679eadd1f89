//! The search behind the drop-ins for torch_cluster and PyTorch3D, with their rules: points of any
//! width, squares summed from left to right, a strict test, and a cap that keeps the lowest indices.
//!
//! The first three axes are the walk's, and the rest are tested on what its source proposes.

use anyhow::{Result, bail, ensure};
use tch::{Kind, Tensor};

use crate::cells::Cells;
use crate::cuda::{DevicePtr, Program, kernel_struct};
use crate::points::{Cloud, MAX_POINTS, Real, with_real};
use crate::search::capped::{self, Search};
use crate::segments::edges::edge_index;
use crate::torch::{Call, Operator, TensorExt, empty};
use crate::walk::cpu::{Coordinate, HostSpace, Query};
use crate::walk::{
    self, Ball, Cap, Exclude, Keeping, Lowest, Metric, OPEN, PairLimit, Radii, Space,
};

pub const OPERATORS: &[Operator] = &[Operator {
    // The result is int64 [2, E]: the query and the point, ascending.
    schema: "_first_within(Tensor points, Tensor? queries, float radius, bool rounds_radius, \
             SymInt most, Tensor? batch, Tensor? query_batch, bool skip_same_index) -> Tensor",
    waits: true,
    run: first_within,
}];

const MAX_PAIRS: u64 = 1 << 34;
/// In the result, and in the list that it is made from.
const BYTES_PER_PAIR: usize = 16 + 4;

/// Points of any width.
struct Wide {
    /// The first three axes in reverse, since a search sums from right to left.
    head: Cloud,
    /// The other axes, contiguous and in the head's dtype.
    tail: Tensor,
}

impl Wide {
    fn new(name: &str, points: &Tensor, batch_name: &str, batch: Option<&Tensor>) -> Result<Self> {
        let [rows, width @ 1..=i64::MAX] = points.size()[..] else {
            bail!("{name} must have shape [N, F] with F at least 1, got {:?}", points.size());
        };
        ensure!(
            rows as usize <= MAX_POINTS,
            "{name} must have at most {MAX_POINTS} rows, got {rows}"
        );
        let split = width.min(3);
        let head = Cloud::new(name, &points.f_narrow(1, 0, split)?.f_flip([1])?)?;
        let tail = points.f_narrow(1, split, width - split)?.f_to_kind(head.kind)?.packed()?;
        Ok(Self { head: head.with_batch(batch_name, batch)?, tail })
    }

    fn tail_width(&self) -> usize {
        self.tail.size()[1] as usize
    }
}

/// The space of the axes after the third.
struct Columns<'a> {
    points: &'a Wide,
    queries: &'a Wide,
    limit: f64,
}

impl Space for Columns<'_> {
    type OnGpu = DeviceColumns;

    fn on_cpu<T: Coordinate>(&self) -> Result<Option<Box<dyn HostSpace<T> + '_>>> {
        Ok(Some(Box::new(HostColumns {
            of_points: self.points.tail.as_slice()?,
            of_queries: self.queries.tail.as_slice()?,
            width: self.points.tail_width(),
            limit: T::of(self.limit),
        })))
    }

    fn on_gpu(&self) -> DeviceColumns {
        DeviceColumns {
            of_points: DevicePtr::of(&self.points.tail),
            of_queries: DevicePtr::of(&self.queries.tail),
            width: self.points.tail_width() as u64,
        }
    }
}

struct HostColumns<'a, T> {
    of_points: &'a [T],
    of_queries: &'a [T],
    width: usize,
    limit: T,
}

impl<T: Real> HostSpace<T> for HostColumns<'_, T> {
    fn confirm(&self, query: &Query<T>, mut squared: T, index: usize) -> bool {
        let theirs = &self.of_points[index * self.width..][..self.width];
        theirs.iter().zip(&self.of_queries[query.index * self.width..]).all(|(&a, &b)| {
            squared = squared + (a - b) * (a - b);
            squared <= self.limit
        })
    }
}

kernel_struct! {
    struct DeviceColumns {
        of_points: DevicePtr<u8>,
        of_queries: DevicePtr<u8>,
        width: u64,
    }
}

impl walk::cuda::Part for DeviceColumns {
    const FILE: &str = "compat/columns.cuh";
}

impl walk::cuda::SpaceOnGpu for DeviceColumns {
    const SAMPLES: &[&[u32]] = &[&[32, Metric::L2 as u32, 1, Exclude::SameIndex as u32, 0, 1, 0]];
}

pub fn walk_programs() -> Vec<Program> {
    walk::cuda::programs::<Cells, Columns>()
        .into_iter()
        .chain(capped::programs::<Columns>())
        .collect()
}

fn first_within(call: &Call) -> Result<Vec<Tensor>> {
    let points = Wide::new("points", call.get("points")?, "batch", call.get("batch")?)?;
    let queries = call.get::<Option<&Tensor>>("queries")?;
    let queries = queries
        .map(|queries| Wide::new("queries", queries, "query_batch", call.get("query_batch")?))
        .transpose()?;
    if let Some(queries) = &queries {
        let [ours, theirs] = [queries, &points].map(|wide| wide.head.dims + wide.tail_width());
        ensure!(ours == theirs, "queries must have the width of points, {theirs}, got {ours}");
        queries.head.ensure_matches(&points.head)?;
        ensure!(
            queries.head.is_batched() == points.head.is_batched(),
            "batch and query_batch must both be given or neither"
        );
    }
    let (most, skip_same_index): (i64, bool) = (call.get("most")?, call.get("skip_same_index")?);
    ensure!(most >= 0, "the most neighbours must not be negative, got {most}");
    let (most, device) = (points.head.count.min(most as usize), points.head.device);
    let ball = with_real!(points.head, open_ball(call.get("radius")?, call.get("rounds_radius")?));
    let Some(ball) = ball.filter(|_| most > 0) else {
        return Ok(vec![empty(&[2, 0], Kind::Int64, device)?]);
    };

    let exclude = match (skip_same_index, &queries) {
        (false, _) => Exclude::Nothing,
        (true, None) => Exclude::Own,
        (true, Some(_)) => Exclude::SameIndex,
    };
    let heads = queries.as_ref().map(|queries| &queries.head);
    let (head, radii) = (&points.head, Radii::default());
    let edges = if points.tail_width() == 0 {
        lowest(Search { points: head, queries: heads, space: OPEN, ball, radii, exclude }, most)
    } else {
        let queries = queries.as_ref().unwrap_or(&points);
        let space = &Columns { points: &points, queries, limit: ball.limit };
        lowest(Search { points: head, queries: heads, space, ball, radii, exclude }, most)
    };
    Ok(vec![edges?])
}

fn lowest(search: Search<impl Space>, most: usize) -> Result<Tensor> {
    let cells = Cells::build(search.points, search.ball.reach)?;
    let limit = PairLimit::new(MAX_PAIRS, BYTES_PER_PAIR, search.points.device);
    let budget = search.budget(capped::cost_of_lowest(most), false);
    let cap = Cap { most, budget, count_open: &|counts| search.descend(counts) };
    let Lowest { splits, mut index, is_filled } = search.walk(&cells)?.lowest(cap, limit)?;
    if is_filled {
        drop(cells);
    } else {
        let mut keeping = Keeping::ragged(search.points, most, &splits, index)?;
        search.scan(&mut keeping, 1)?;
        search.finish(&mut keeping, Some(cells))?;
        index = keeping.rows.index;
    }
    edge_index(&index, &splits, true)
}

/// `None` if it is empty. PyTorch3D rounds the radius to `T`, and torch_cluster only its square.
fn open_ball<T: Real>(radius: f64, rounds_radius: bool) -> Option<Ball> {
    let bound = if rounds_radius { T::of(radius) * T::of(radius) } else { T::of(radius * radius) };
    (bound > T::zero()).then(|| Ball {
        limit: (-(-bound).next_above()).widened(),
        ..Ball::new::<T>(bound.sqrt().next_above().min(T::max_value()).widened(), Metric::L2, true)
    })
}
