//! The search behind the drop-ins for torch_cluster and PyTorch3D, with their rules: points of any
//! width, squares summed from left to right, a strict test, and a cap that keeps the lowest indices.
//!
//! The first three axes are sorted into [`Cells`], and the rest are tested on what those propose.

mod cpu;
pub mod cuda;

use anyhow::{Result, bail, ensure};
use tch::{Device, Kind, Tensor};

use crate::points::{Cloud, MAX_POINTS, Real, with_real};
use crate::search::{Ball, Cells, Exclude, Metric, Order, PairLimit, Report, Search};
use crate::torch::{Call, Operator, TensorExt, empty, number};

pub const OPERATORS: &[Operator] = &[Operator {
    // The result is int64 [2, E]: the query and the point, ascending.
    schema: "_first_within(Tensor points, Tensor? queries, float radius, bool rounds_radius, \
             SymInt most, Tensor? batch, Tensor? query_batch, bool skip_same_index) -> Tensor",
    waits: true,
    run: first_within,
}];

const MAX_PAIRS: u64 = 1 << 34;
/// In the result, and in the lists that the CPU copies it from.
const BYTES_PER_PAIR: usize = 16 + 8;
/// Up to this cap, and this many padded entries in all, the padded search is the faster way.
const MAX_PADDED_ROW: usize = 256;
const MAX_PADDED: usize = 1 << 28;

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

struct Job<'a> {
    points: &'a Wide,
    queries: &'a Wide,
    cells: &'a Cells<'a>,
    ball: Ball,
    most: usize,
    skip_same_index: bool,
    limit: PairLimit,
}

impl Job<'_> {
    fn result(&self, pairs: u64) -> Result<Tensor> {
        empty(&[2, self.limit.check(pairs)?], Kind::Int64, self.points.head.device)
    }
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

    let cells = Cells::build(&points.head, ball.reach)?;
    let rows = queries.as_ref().unwrap_or(&points).head.count;
    let is_plain = points.tail_width() == 0 && !(skip_same_index && queries.is_some());
    if is_plain && most <= MAX_PADDED_ROW && rows * most <= MAX_PADDED {
        let exclude = if skip_same_index { Exclude::Own } else { Exclude::Nothing };
        let search =
            Search::new(&cells, queries.as_ref().map(|queries| &queries.head), ball, exclude)?;
        return Ok(vec![without_padding(
            &search.nearest(most, Order::Index, Report::Measure)?.index,
        )?]);
    }
    let limit = PairLimit::new(MAX_PAIRS, BYTES_PER_PAIR, device);
    let queries = queries.as_ref().unwrap_or(&points);
    let job = Job { points: &points, queries, cells: &cells, ball, most, skip_same_index, limit };
    Ok(vec![if device == Device::Cpu {
        with_real!(points.head, cpu::search(&job))?
    } else {
        cuda::search(&job)?
    }])
}

/// `None` if it is empty. PyTorch3D rounds the radius to `T`, and torch_cluster only its square.
fn open_ball<T: Real>(radius: f64, rounds_radius: bool) -> Option<Ball> {
    let bound = if rounds_radius { T::of(radius) * T::of(radius) } else { T::of(radius * radius) };
    (bound > T::zero()).then(|| Ball {
        limit: (-(-bound).next_above()).widened(),
        ..Ball::new::<T>(bound.sqrt().next_above().min(T::max_value()).widened(), Metric::L2, true)
    })
}

fn without_padding(index: &Tensor) -> Result<Tensor> {
    let kept = index.f_view([-1])?.f_ge_tensor(&number(0)?)?.f_nonzero()?.f_view([-1])?;
    let points = index.f_view([-1])?.f_index_select(0, &kept)?.f_to_kind(Kind::Int64)?;
    Ok(Tensor::f_stack(&[kept.f_floor_divide(&number(index.size()[1])?)?, points], 0)?)
}
