//! The arguments that all searches take.

use anyhow::{Result, ensure};
use tch::{Kind, Tensor};

use super::capped::Search;
use crate::cells::Cells;
use crate::points::{Cloud, ensure_length, with_real};
use crate::torch::{Call, TensorExt, ensure_on};
use crate::walk::{Ball, Exclude, Metric, OPEN, Open, Radii};

pub fn outline(call: &Call) -> Result<Cloud> {
    Cloud::outline("points", call.get("points")?)?.with_batch("batch", call.get("batch")?)
}

pub struct Request {
    /// Only an outline.
    pub points: Cloud,
    queries: Option<Cloud>,
    pub ball: Ball,
    query_radii: Option<Tensor>,
    point_radii: Option<Tensor>,
    exclude: Exclude,
}

impl Request {
    /// For a search that takes whole balls.
    pub fn within_radius(call: &Call) -> Result<Self> {
        Self::whole(call, Metric::parse(call.get("metric")?)?, call.get("inclusive")?)
    }

    /// For one whose balls are always closed, and round.
    pub fn by_length(call: &Call) -> Result<Self> {
        Self::whole(call, Metric::L2, true)
    }

    fn whole(call: &Call, metric: Metric, inclusive: bool) -> Result<Self> {
        let radius: f64 = call.get("radius")?;
        match (call.optional("radii"), call.optional("point_radii")) {
            (None, None) => ensure_length("radius", radius)?,
            (None, Some(_)) => ensure!(
                radius.is_finite() && radius >= 0.0,
                "radius must be finite and not negative, got {radius}"
            ),
            (Some(_), _) => {}
        }
        let request = Self::new(call, radius, metric, inclusive)?;
        ensure!(
            call.optional("cell").is_none() || !request.search().radii.vary(),
            "radius must be a number with a cell, got one for each query"
        );
        Ok(request)
    }

    /// For one that keeps a few neighbours, and so may have an infinite radius.
    /// That comes as `None`, since AOTInductor cannot store it as a number.
    pub fn capped(call: &Call, inclusive: bool) -> Result<Self> {
        let radius = call.get::<Option<f64>>("radius")?.unwrap_or(f64::INFINITY);
        ensure!(
            radius > 0.0 || call.optional("radii").is_some(),
            "radius must be positive, got {radius}"
        );
        Self::new(call, radius, Metric::parse(call.get("metric")?)?, inclusive)
    }

    fn new(call: &Call, radius: f64, metric: Metric, inclusive: bool) -> Result<Self> {
        let exclude = if call.get("exclude_self")? { Exclude::Own } else { Exclude::Nothing };
        ensure!(
            exclude == Exclude::Nothing || call.get::<Option<&Tensor>>("queries")?.is_none(),
            "exclude_self must be False with queries, since no query is one of the points"
        );
        let points = outline(call)?;
        let queries = points.queries_of(call)?;
        let radii = |argument, name, of: &Cloud, each| {
            call.optional(argument).map(|radii| checked_radii(name, radii, of, each)).transpose()
        };
        Ok(Self {
            ball: with_real!(points, Ball::new(radius, metric, inclusive)),
            query_radii: radii("radii", "radius", queries.as_ref().unwrap_or(&points), "query")?,
            point_radii: radii("point_radii", "point_radii", &points, "point")?,
            points,
            queries,
            exclude,
        })
    }

    pub fn search(&self) -> Search<'_, Open> {
        let radii =
            Radii { of_queries: self.query_radii.as_ref(), of_points: self.point_radii.as_ref() };
        let Self { points, queries, ball, exclude, .. } = self;
        Search {
            points,
            queries: queries.as_ref(),
            space: OPEN,
            ball: *ball,
            radii,
            exclude: *exclude,
        }
    }

    /// The points, for a call whose argument `table` may hold them already. Given queries then read
    /// only that, so a few of them cost little in a large cloud.
    pub fn points_for(&self, call: &Call, table: &str) -> Result<Cloud> {
        if self.queries.is_some() && call.optional(table).is_some() {
            outline(call)
        } else {
            self.points.converted()
        }
    }

    /// Gives `run` a grid's cells, if the call has some that suit its radius. Otherwise the search's
    /// points are converted.
    pub fn with_stored_cells<T>(
        &self,
        call: &Call,
        run: impl for<'a> FnOnce(Search<'a, Open>, Option<Cells<'a>>) -> Result<T>,
    ) -> Result<T> {
        let points = self.points_for(call, "cells")?;
        match self.stored_cells(call, &points)? {
            None => run(Search { points: &points.converted()?, ..self.search() }, None),
            cells => run(Search { points: &points, ..self.search() }, cells),
        }
    }

    fn stored_cells<'a>(&self, call: &Call, points: &'a Cloud) -> Result<Option<Cells<'a>>> {
        let Some(stored) = call.get("cells")? else { return Ok(None) };
        let cell_width = call.get("cell_width")?;
        ensure_length("cell_width", cell_width)?;
        let cells = Cells::from_tensor(points, cell_width, stored)?;
        Ok((self.search().suits_cells() && cells.suits(self.ball)).then_some(cells))
    }

    pub fn clouds(&self, call: &Call) -> Result<usize> {
        let clouds: i64 = call
            .optional("clouds")
            .and_then(|it| it.shape().first())
            .map_or(1, |&rows| rows.max(1));
        let counts = [self.points.count, self.search().query_count()];
        ensure!(
            counts.iter().all(|count| count % clouds as usize == 0),
            "clouds must divide the numbers of points and queries, {counts:?}, got {clouds}"
        );
        let is_alone = !self.points.is_batched() && call.optional("cells").is_none();
        ensure!(clouds == 1 || is_alone, "clouds must be 1 with a batch or cells, got {clouds}");
        Ok(clouds as usize)
    }

    /// Makes that many clouds a batch.
    pub fn number_clouds(&mut self, clouds: usize) -> Result<()> {
        if clouds == 1 {
            return Ok(());
        }
        let items =
            Tensor::f_arange(clouds as i64, (Kind::Int64, self.points.device))?.f_unsqueeze(1)?;
        for cloud in std::iter::once(&mut self.points).chain(&mut self.queries) {
            let batch =
                items.f_expand([-1, (cloud.count / clouds) as i64], false)?.f_flatten(0, 1)?;
            *cloud = cloud.converted()?.with_batch("batch", Some(&batch))?;
        }
        Ok(())
    }
}

/// One for `each` row of a cloud, in its dtype.
fn checked_radii(name: &str, radii: &Tensor, cloud: &Cloud, each: &str) -> Result<Tensor> {
    let (count, shape) = (cloud.count, radii.size());
    ensure!(
        shape == [count as i64],
        "{name} must have shape [{count}], one for each {each}, got {shape:?}"
    );
    ensure!(
        matches!(
            radii.f_kind(),
            Ok(Kind::Half | Kind::BFloat16 | Kind::Float | Kind::Double)
                | Ok(Kind::Uint8 | Kind::Int8 | Kind::Int16 | Kind::Int | Kind::Int64)
        ),
        "{name} must be floats or integers, got {}",
        radii.dtype_name()
    );
    ensure_on(cloud.device, "points", name, radii)?;
    radii.f_to_kind(cloud.kind)?.packed()
}
