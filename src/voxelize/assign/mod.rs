//! Gives each point its voxel, and has `scatter` reduce their features.

mod canvas;
mod cpu;
pub mod cuda;

use anyhow::{Result, bail};
use tch::{Device, Kind, Tensor};

use self::canvas::Canvas;
use super::input::Input;
use crate::segments::groups::count_argument;
use crate::segments::reduce::parse_reduction;
use crate::segments::{Index, Values, scatter::scatter};
use crate::torch::{Call, empty, empty_as, ensure_on};

struct Task<'a> {
    points: &'a Input,
    canvas: Canvas,
    /// With it, a point whose key does not fit is in no voxel.
    max_voxels: Option<usize>,
    /// Whether `inverse` is wanted twice.
    copies: bool,
}

enum Assigned {
    Voxels(Voxels),
    /// The first point on the canvas whose key does not fit int32.
    Beyond {
        point: usize,
    },
}

struct Voxels {
    count: usize,
    /// `coords` and `batch`.
    keys: [Tensor; 2],
    counts: Tensor,
    /// `inverse`, and its copy or an empty tensor.
    inverses: [Tensor; 2],
}

impl Task<'_> {
    fn ints(&self, length: usize) -> Result<Tensor> {
        empty(&[length], Kind::Int, self.points.device)
    }

    fn assign(&self, sizes: &[f64]) -> Result<Voxels> {
        let assigned = match (self.points.device, self.points.kind) {
            (Device::Cpu, Kind::Float) => cpu::assign::<f32>(self)?,
            (Device::Cpu, Kind::Double) => cpu::assign::<f64>(self)?,
            (Device::Cpu, Kind::Int) => cpu::assign::<i32>(self)?,
            (Device::Cpu, _) => cpu::assign::<i64>(self)?,
            _ => cuda::assign(self)?,
        };
        match assigned {
            Assigned::Voxels(voxels) => Ok(voxels),
            Assigned::Beyond { point } => bail!(
                "points / voxel_size must lie within int32, got {} with voxel_size {sizes:?}",
                self.points.describe("point", point)?
            ),
        }
    }
}

pub fn run(call: &Call, is_fixed: bool) -> Result<Vec<Tensor>> {
    let max_voxels = is_fixed.then(|| count_argument(call, "max_voxels")).transpose()?;
    let points = Input::new("points", call.get("points")?, call.get("batch")?)?;
    let sizes = call.get("voxel_size")?;
    let canvas = Canvas::new(&points, sizes, [call.get("low")?, call.get("high")?])?;
    let features = call.get::<Option<&Tensor>>("features")?.map(|features| {
        ensure_on(points.device, "points", "features", features)?;
        let values = Values::new("features", features, &[points.count as i64])?;
        anyhow::Ok((values, parse_reduction(call.get("reduce")?)?))
    });
    let features = features.transpose()?;
    let task = Task { points: &points, canvas, max_voxels, copies: features.is_some() };
    let Voxels { count, keys: [coords, batch], counts, inverses: [inverse, index] } =
        task.assign(sizes)?;
    let [result, detail] = match features {
        Some((values, reduction)) => {
            scatter(&values, &Index::new("index", &index, count)?, reduction)?
        }
        None => [empty_as(&[0], call.get("points")?, points.device)?, task.ints(0)?],
    };
    Ok(vec![coords, batch, inverse, counts, result, detail, index])
}

pub fn run_released(call: &Call) -> Result<Vec<Tensor>> {
    let points = Input::new("points", call.get("points")?, call.get("batch")?)?;
    let sizes = call.get("voxel_size")?;
    let canvas = Canvas::new(&points, sizes, [None, None])?;
    let Voxels { keys: [coords, batch], counts, inverses: [inverse, _], .. } =
        Task { points: &points, canvas, max_voxels: None, copies: false }.assign(sizes)?;
    Ok(vec![coords, batch, inverse, counts])
}
