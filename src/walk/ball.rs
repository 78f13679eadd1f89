//! What "within the radius" means, down to the last bit.

use anyhow::{Result, bail};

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
        let [x, y, z] = [0, 1, 2].map(|axis| point[axis] - query[axis]);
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

/// The neighbourhood of a query. The points' dtype holds both numbers exactly.
#[derive(Clone, Copy)]
pub struct Ball {
    pub metric: Metric,
    /// A point is a neighbour if its measure is at most this.
    pub limit: f64,
    /// No neighbour is farther than this in exact arithmetic. It exceeds the radius, because the
    /// measure is rounded, and may underflow or overflow.
    pub reach: f64,
}

impl Ball {
    pub fn new<T: Real>(radius: f64, metric: Metric, inclusive: bool) -> Self {
        let (radius, smallest) = (T::of(radius), T::with_bits(1));
        let (limit, reach) = match metric {
            Metric::L2 => (radius * radius, (radius * radius + smallest + smallest).sqrt()),
            _ => (radius, radius),
        };
        let limit = if inclusive { limit } else { -(-limit).next_above() };
        let reach = reach * (T::one() + T::of(8.0) * T::epsilon());
        Self { metric, limit: limit.widened(), reach: reach.widened() }
    }
}
