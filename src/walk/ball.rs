//! What "within the radius" means, down to the last bit.

use anyhow::{Result, bail};
use tch::Tensor;

use crate::points::Real;

/// The discriminants are the values of the kernels' `METRIC` setting.
#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    L1 = 1,
    L2 = 2,
    Linf = 0,
}

impl Metric {
    pub fn parse(name: &str) -> Result<Self> {
        Ok(match name {
            "L1" => Self::L1,
            "L2" => Self::L2,
            "Linf" => Self::Linf,
            _ => bail!("metric must be \"L1\", \"L2\" or \"Linf\", got {name:?}"),
        })
    }

    /// The distance, or for L2 its square. The order of the sums is part of the contract.
    #[inline(always)]
    pub fn measure<T: Real>(self, point: [T; 3], query: [T; 3]) -> T {
        self.of_offset([0, 1, 2].map(|axis| point[axis] - query[axis]))
    }

    /// It never falls as an axis grows in magnitude, even with rounding.
    #[inline(always)]
    pub fn of_offset<T: Real>(self, [x, y, z]: [T; 3]) -> T {
        match self {
            Self::L1 => x.abs() + (y.abs() + z.abs()),
            Self::L2 => x * x + (y * y + z * z),
            Self::Linf => x.abs().max(y.abs().max(z.abs())),
        }
    }

    pub fn report(self, squared: bool) -> Report {
        match (self == Self::L2, squared) {
            (true, false) => Report::Root,
            (false, true) => Report::Square,
            _ => Report::Measure,
        }
    }
}

/// How a measure becomes the distance that the caller asked for.
#[derive(Clone, Copy)]
pub enum Report {
    Measure,
    Root,
    Square,
}

impl Report {
    #[inline(always)]
    pub fn of<T: Real>(self, measure: T) -> T {
        match self {
            Self::Measure => measure,
            Self::Root => measure.sqrt(),
            Self::Square => measure * measure,
        }
    }
}

/// The neighbourhood of a query. The points' dtype holds the numbers exactly.
#[derive(Clone, Copy)]
pub struct Ball {
    pub metric: Metric,
    pub radius: f64,
    pub inclusive: bool,
    /// A point is a neighbour if its measure is at most this.
    pub limit: f64,
    /// No neighbour is farther than this in exact arithmetic. It exceeds the radius, because the
    /// measure is rounded, and may underflow or overflow.
    pub reach: f64,
}

impl Ball {
    pub fn new<T: Real>(radius: f64, metric: Metric, inclusive: bool) -> Self {
        let (radius, smallest) = (T::of(radius), T::with_bits(1));
        let reach = match metric {
            Metric::L2 => (radius * radius + smallest + smallest).sqrt(),
            _ => radius,
        };
        let reach = (reach * (T::one() + T::of(8.0) * T::epsilon())).widened();
        let ball = Self { metric, radius: radius.widened(), inclusive, limit: 0.0, reach };
        Self { limit: ball.limit_of(radius).widened(), ..ball }
    }

    /// The limit of another radius. One that is negative or NaN holds nothing, and infinity all.
    #[inline(always)]
    pub fn limit_of<T: Real>(self, radius: T) -> T {
        let limit = if self.metric == Metric::L2 { radius * radius } else { radius };
        let is_open = !self.inclusive && radius < T::infinity();
        let limit = if is_open { -(-limit).next_above() } else { limit };
        if radius >= T::zero() { limit } else { -T::one() }
    }
}

/// Radii that vary, packed and in the points' dtype. A pair's is the sum of its query's, or else
/// the ball's, and its point's.
#[derive(Clone, Copy, Default)]
pub struct Radii<'a> {
    pub of_queries: Option<&'a Tensor>,
    pub of_points: Option<&'a Tensor>,
}

impl Radii<'_> {
    pub fn vary(self) -> bool {
        self.of_queries.is_some() || self.of_points.is_some()
    }
}
