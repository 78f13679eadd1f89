//! The one neighbour walk. A search is four choices:
//!
//! - a [`Source`] proposes runs of stored points for a query;
//! - a [`Space`] says from which places, its *views*, the query looks;
//! - the test is the [`Ball`], the batch, an [`Exclude`], and whatever the space adds;
//! - a sink takes the hits: a closure on the [`cpu`], and a [`cuda::Sink`] on a GPU.
//!
//! The sinks that count, list and keep the nearest are here, since every search needs them.

mod ball;
pub mod cpu;
pub mod cuda;
mod keeping;
mod pair_limit;
pub mod records;

use std::cell::OnceCell;

use anyhow::{Context, Result};
use tch::{Device, Kind, Tensor};

use self::cpu::{Coordinate, HostSpace, Runs};
use self::records::Records;
use crate::cuda::{Gate, kernel_struct};
use crate::points::{Cloud, Real, with_real};
use crate::torch::{TensorExt, empty};

pub use ball::{Ball, Metric, Radii, Report};
pub use keeping::{Keeping, Nearest};
pub use pair_limit::PairLimit;

/// The most pairs of one search. Counting stops soon after this many.
const MAX_PAIRS: u64 = 1 << 36;
/// What a search may take beyond its results. The allocator's rounding brings it to at most 64.
const BYTES_PER_POINT: usize = 58;

/// Enough to pay for a sort.
pub const MIN_SORTED_QUERIES: usize = 1 << 14;

/// With more points for each query, successive queries share too few of them.
pub const MAX_POINTS_PER_QUERY: usize = 8;

/// A table of points. `kernels/walk/visit.cuh` says what its file must define.
pub trait Source {
    type OnGpu: cuda::Part;
    fn records(&self) -> Records<'_>;
    /// A bound on [`Runs::bucket`].
    fn bucket_count(&self) -> usize;
    fn on_cpu<T: Real>(&self, ball: Ball) -> Result<Box<dyn Runs<T> + '_>>;
    fn on_gpu(&self, ball: Ball) -> Self::OnGpu;
    /// Whether the records came from outside, and so may not list each point once.
    fn is_untrusted(&self) -> bool;
    /// Where it is shut, the table was not built, and no query is left to walk it.
    fn gate(&self) -> Gate {
        Gate::OPEN
    }
    /// What a value of the kernels' `fault_of` means.
    fn describe_fault(_fault: u64) -> &'static str {
        "the table is damaged"
    }
}

/// `kernels/walk/visit.cuh` says what its file must define.
pub trait Space {
    type OnGpu: cuda::SpaceOnGpu;
    /// `None` if it has one view and no test.
    fn on_cpu<T: Coordinate>(&self) -> Result<Option<Box<dyn HostSpace<T> + '_>>>;
    fn on_gpu(&self) -> Self::OnGpu;
    /// Its test accepts every hit whose measure is at most this, and so is not asked.
    fn certain(&self) -> f64 {
        -1.0
    }
    /// What a value of the kernels' `fault_of` means, if the space has faults.
    fn describe_fault(&self, _fault: u64) -> Option<String> {
        None
    }
}

kernel_struct! {
    /// Plain space.
    pub struct Open {
        /// CUDA C++ gives an empty struct a byte too.
        unused: u8,
    }
}

pub const OPEN: &Open = &Open { unused: 0 };

impl Space for Open {
    type OnGpu = Self;

    fn on_cpu<T: Coordinate>(&self) -> Result<Option<Box<dyn HostSpace<T> + '_>>> {
        Ok(None)
    }

    fn on_gpu(&self) -> Self {
        *self
    }
}

impl cuda::Part for Open {
    const FILE: &str = "walk/open.cuh";
}

impl cuda::SpaceOnGpu for Open {
    const CONFIRMS: bool = false;
}

/// Pairs to leave out. The discriminants are the values of the kernels' `EXCLUDE` setting.
#[derive(Clone, Copy, PartialEq)]
pub enum Exclude {
    Nothing,
    /// Every point whose coordinates equal the query's.
    Coincident,
    /// The point whose index is the query's.
    SameIndex,
    /// From here on the queries are the points. This is a point with itself in its first view.
    Own,
    /// As `Own`, and one of each pair and its mirror, which halves the work.
    Mirrors,
    /// As `Own`, and of each pair and its mirror the one that leads to a lower index or, between a
    /// point and itself, to a lexicographically negative image.
    LowerIndex,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Index,
    /// Then by index.
    Distance,
}

/// What a neighbour list holds.
#[derive(Clone, Copy)]
pub struct Listing {
    pub index_kind: Kind,
    pub distances: Option<Report>,
    pub order: Option<Order>,
}

/// How rows are counted before they are filled.
#[derive(Clone, Copy)]
pub struct Counting {
    /// Counting may stop beyond this.
    pub limit: PairLimit,
    /// Otherwise the rows stay in the order of the walk, which is faster to write.
    pub by_query: bool,
}

/// The rows of a neighbour list.
pub struct Lists {
    pub index: Tensor,
    /// Empty unless asked for.
    pub distances: Tensor,
}

impl Lists {
    fn new(points: &Cloud, length: usize, listing: Listing) -> Result<Self> {
        Ok(Self {
            index: result(&[length], listing.index_kind, points.device)?,
            distances: result(
                &[listing.distances.map_or(0, |_| length)],
                points.kind,
                points.device,
            )?,
        })
    }
}

/// The most neighbours of a query.
#[derive(Clone, Copy)]
pub struct Cap<'a> {
    pub most: usize,
    /// A query with more candidates is *crowded*, and left to `count_open`.
    pub budget: Option<usize>,
    pub count_open: &'a dyn Fn(&mut Keeping) -> Result<()>,
}

/// Rows that a cap may have cut.
pub struct Lowest {
    pub splits: Tensor,
    /// Int32, ascending in each row.
    pub index: Tensor,
    /// Otherwise the rows are left to a [`Keeping`].
    pub is_filled: bool,
}

pub struct Walk<'a, S, P> {
    source: &'a S,
    space: &'a P,
    /// `None` searches the points against themselves.
    queries: Option<&'a Cloud>,
    /// The queries by bucket, where they are enough to pay for a sort.
    query_order: Option<Tensor>,
    ball: Ball,
    radii: Radii<'a>,
    exclude: Exclude,
    /// On a GPU, once a sink has needed them.
    further_views: OnceCell<Tensor>,
}

impl<'a, S: Source, P: Space> Walk<'a, S, P> {
    /// The queries must have passed [`Cloud::ensure_matches`].
    pub fn new(
        (source, space): (&'a S, &'a P),
        queries: Option<&'a Cloud>,
        ball: Ball,
        exclude: Exclude,
    ) -> Result<Self> {
        Self::sorting_from(MIN_SORTED_QUERIES, (source, space), queries, ball, exclude)
    }

    /// As `new`. The queries are sorted if there are at least `many`.
    pub fn sorting_from(
        many: usize,
        (source, space): (&'a S, &'a P),
        queries: Option<&'a Cloud>,
        ball: Ball,
        exclude: Exclude,
    ) -> Result<Self> {
        let (radii, further_views) = (Radii::default(), OnceCell::new());
        let mut walk =
            Self { source, space, queries, query_order: None, ball, radii, exclude, further_views };
        if let Some(queries) = queries.filter(|it| it.count >= many && source.bucket_count() > 1) {
            let mut order = empty(&[queries.count], Kind::Int, queries.device)?;
            // Nearby buckets read much the same slots, so the last bits are not worth a pass.
            let groups = (queries.count / 4).next_power_of_two();
            let shift = source.bucket_count().div_ceil(groups).next_power_of_two().ilog2();
            if queries.device == Device::Cpu {
                with_real!(queries, cpu::order_queries(&walk, groups, shift, &mut order))?;
            } else {
                walk.order_queries_on_gpu(groups, shift, &order)?;
            }
            walk.query_order = Some(order);
        }
        Ok(walk)
    }

    /// For a source whose runs follow each query's own radius, and those of its points.
    pub fn with_radii(self, radii: Radii<'a>) -> Self {
        Self { radii, ..self }
    }

    /// The same walk of the points against themselves, but for what it leaves out.
    pub fn excluding(&self, exclude: Exclude) -> Self {
        Self { queries: None, query_order: None, exclude, further_views: OnceCell::new(), ..*self }
    }

    /// The row splits and the rows. It waits for the device.
    pub fn lists(&self, listing: Listing) -> Result<(Tensor, Lists)> {
        let points = self.points();
        let distance_bytes = listing.distances.map_or(0, |_| points.kind.elt_size_in_bytes());
        let pair_bytes = listing.index_kind.elt_size_in_bytes() + distance_bytes;
        let limit = PairLimit::new(MAX_PAIRS, pair_bytes, points.device);
        match points.device {
            Device::Cpu => with_real!(points, cpu::lists(self, limit, listing)),
            _ => self.lists_on_gpu(limit, listing),
        }
    }

    /// The lowest indices of each row. It waits.
    pub fn lowest(&self, cap: Cap, limit: PairLimit) -> Result<Lowest> {
        match self.points().device {
            Device::Cpu => with_real!(self.points(), cpu::lowest(self, cap, limit)),
            _ => self.lowest_on_gpu(cap, limit),
        }
    }

    /// Int32: the length of each row. On a GPU, also whether the space had a fault.
    pub fn lengths(&self) -> Result<(Tensor, Option<Tensor>)> {
        let mut lengths = result(&[self.query_count()], Kind::Int, self.points().device)?;
        let is_faulty = match self.points().device {
            Device::Cpu => {
                with_real!(self.points(), cpu::lengths(self, &mut lengths)).map(|()| None)
            }
            _ => self.lengths_on_gpu(&lengths),
        };
        Ok((lengths, is_faulty?))
    }

    /// Fills the open rows, but for those whose query has more candidates than the `budget`.
    pub fn keep(&self, keeping: &mut Keeping, budget: Option<usize>) -> Result<()> {
        match self.points().device {
            Device::Cpu => with_real!(self.points(), cpu::keep(self, keeping, budget)),
            _ => self.keep_on_gpu(keeping, budget),
        }
    }

    pub fn has_queries(&self) -> bool {
        self.queries.is_some()
    }

    pub fn source(&self) -> &'a S {
        self.source
    }

    pub fn records(&self) -> Records<'a> {
        self.source.records()
    }

    pub fn points(&self) -> &'a Cloud {
        self.records().points
    }

    pub fn query_count(&self) -> usize {
        self.queries.unwrap_or(self.points()).count
    }

    /// The memory that is left for a count to save its hits in.
    fn spare_words(&self) -> usize {
        let (points, queries) = (self.points(), self.query_count());
        // A list with views takes 40 bytes for each pair, and promises no bound beside them.
        if <P::OnGpu as cuda::SpaceOnGpu>::HAS_VIEWS {
            return (1024 * queries).min(1 << 25).max(16 * queries);
        }
        let used = self.records().words.addresses().len()
            + points.copied_bytes
            + self.queries.map_or(0, |queries| queries.copied_bytes)
            + self.query_order.as_ref().map_or(0, |order| order.addresses().len());
        // The smallest table is 32 KiB, however few the points.
        (BYTES_PER_POINT * points.count.max(queries) + (40 << 10)).saturating_sub(used) / 4
    }
}

pub fn result(shape: &[usize], kind: Kind, device: Device) -> Result<Tensor> {
    empty(shape, kind, device).with_context(|| format!("no room for a result of shape {shape:?}"))
}
