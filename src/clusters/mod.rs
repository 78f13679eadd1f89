//! `dbscan`, in three walks that store no pair. The first counts, and so finds the core points. The
//! second joins neighbouring ones in a forest. The third gives each other point the lowest cluster
//! that reaches it.

mod cpu;
pub mod cuda;
mod forest;

use anyhow::{Result, ensure};
use tch::{Device, Kind, Tensor};

use crate::cells::Cells;
use crate::periodic::{self, Periodic};
use crate::points::{Cloud, ensure_length, with_real};
use crate::torch::{Call, Operator, empty};
use crate::walk::cuda::SpaceOnGpu;
use crate::walk::{Ball, Exclude, Metric, OPEN, Space, Walk};

pub const OPERATORS: &[Operator] = &[Operator {
    schema: "_dbscan(Tensor points, float radius, int min_points, Tensor? batch, Tensor? cell, \
             int[] pbc, Tensor? pbc_tensor) -> Tensor",
    waits: false,
    run: dbscan,
}];

fn dbscan(call: &Call) -> Result<Vec<Tensor>> {
    let (radius, min_points): (f64, i64) = (call.get("radius")?, call.get("min_points")?);
    ensure_length("radius", radius)?;
    ensure!(min_points >= 1, "min_points must be at least 1, got {min_points}");
    // No count is that high.
    let min_points = min_points.min(1 << 31) as u32;
    let points =
        Cloud::new("points", call.get("points")?)?.with_batch("batch", call.get("batch")?)?;
    if call.get::<Option<&Tensor>>("cell")?.is_some() {
        let space = Periodic::new(call, periodic::OF_POINTS, &points, None)?;
        return Ok(vec![space.walk(Exclude::Nothing, |walk| label(walk, min_points))?]);
    }
    let ball = with_real!(points, Ball::new(radius, Metric::L2, true));
    let cells = Cells::build(&points, ball.reach)?;
    Ok(vec![label(&Walk::new((&cells, OPEN), None, ball, Exclude::Nothing)?, min_points)?])
}

/// Which points are core points: those with enough neighbours or, with no counts, all finite ones.
struct Cores {
    counts: Option<Tensor>,
    min_points: u32,
}

fn label<P: Space>(walk: &Walk<Cells, P>, min_points: u32) -> Result<Tensor> {
    let points = walk.points();
    // The count also brings a GPU's fault.
    let needs_count = min_points > 1 || P::OnGpu::HAS_VIEWS;
    let (counts, is_faulty) = needs_count.then(|| walk.lengths()).transpose()?.unzip();
    let (cores, mut labels) =
        (Cores { counts, min_points }, empty(&[points.count], Kind::Int, points.device)?);
    match points.device {
        Device::Cpu => with_real!(points, cpu::label(walk, &cores, &mut labels))?,
        _ => cuda::label(walk, &cores, &labels)?,
    }
    periodic::flagged((labels, is_faulty.flatten()), -2)
}
