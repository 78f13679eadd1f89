//! Exact neighbour search.
//!
//! A [`Search`] walks the slots that a [`Source`] proposes for each query, and tests each against
//! the [`Ball`]. [`Cells`] is our own source, and Open3D's table is another.

mod ball;
pub mod cells;
pub mod cpu;
pub mod cuda;
mod operators;
mod pair_limit;
pub mod records;
pub mod warp_grid;

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};

use self::cpu::Runs;
use self::records::Records;
use crate::cuda::{CudaType, Program};
use crate::points::{Cloud, Real, with_real};
use crate::torch::{TensorExt, empty};

pub use ball::{Ball, Metric, Report};
pub use cells::Cells;
pub use operators::{OPERATORS, index_kind};
pub use pair_limit::PairLimit;

/// The most pairs of one search. Counting stops soon after this many.
const MAX_PAIRS: u64 = 1 << 36;
/// What a search may take beyond its results. The allocator's rounding brings it to at most 64.
const BYTES_PER_POINT: usize = 58;
/// Few walks make more masks than this.
const MAX_MASKS: usize = 32;

/// A table of points. `kernels/search/visit.cuh` says what its kernels must define.
pub trait Source {
    type OnGpu: CudaType + Copy + 'static;
    /// A program that ends with `search/lists.cu`.
    fn lists_program() -> &'static Program;
    fn records(&self) -> Records<'_>;
    /// A bound on [`Runs::bucket`].
    fn bucket_count(&self) -> usize;
    fn on_cpu<T: Real>(&self, ball: Ball) -> Result<Box<dyn Runs<T> + '_>>;
    fn on_gpu(&self, ball: Ball) -> Self::OnGpu;
    /// Whether the records came from outside, and so may not list each point once.
    fn is_untrusted(&self) -> bool;
    /// What a value of the kernels' `fault_of` means.
    fn describe_fault(_fault: u64) -> &'static str {
        "the table is damaged"
    }
}

/// Pairs to leave out.
#[derive(Clone, Copy, PartialEq)]
pub enum Exclude {
    Nothing,
    /// A point with itself, when the queries are the points.
    Own,
    /// Every point whose coordinates equal the query's.
    Coincident,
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

/// The lengths of a search's rows, before they are filled.
pub struct Counted {
    pub row_splits: Tensor,
    /// Int64, on the search's device: a `cuda::Status`, or on the CPU only its first word.
    status: Tensor,
    /// Masks of hits that the count saved, so that the fill need not test again.
    masks: Tensor,
}

/// The rows of a neighbour list.
pub struct Lists {
    pub index: Tensor,
    /// Empty unless asked for.
    pub distances: Tensor,
}

/// Rows of a fixed length.
pub struct Nearest {
    pub index: Tensor,
    pub counts: Tensor,
    pub distances: Tensor,
    pub truncated: Tensor,
}

/// Only [`Self::lists`] waits for the device.
pub struct Search<'a, S> {
    source: &'a S,
    /// `None` searches the points against themselves.
    queries: Option<&'a Cloud>,
    /// The queries by bucket, where they are enough to pay for a sort.
    query_order: Option<Tensor>,
    ball: Ball,
    exclude: Exclude,
}

impl<'a, S: Source> Search<'a, S> {
    /// The queries must have passed [`Cloud::ensure_matches`].
    pub fn new(
        source: &'a S,
        queries: Option<&'a Cloud>,
        ball: Ball,
        exclude: Exclude,
    ) -> Result<Self> {
        let mut search = Self { source, queries, query_order: None, ball, exclude };
        if let Some(queries) = queries.filter(|queries| queries.count >= 1 << 14) {
            let mut order = empty(&[queries.count], Kind::Int, queries.device)?;
            // Nearby buckets read much the same slots, so the last bits are not worth a pass.
            let groups = (queries.count / 4).next_power_of_two();
            let shift = source.bucket_count().div_ceil(groups).next_power_of_two().ilog2();
            if queries.device == Device::Cpu {
                with_real!(queries, cpu::order_queries(&search, groups, shift, &mut order))?;
            } else {
                cuda::order_queries(&search, groups, shift, &order)?;
            }
            search.query_order = Some(order);
        }
        Ok(search)
    }

    /// The index, the row splits and the distances.
    pub fn lists(&self, listing: Listing) -> Result<Vec<Tensor>> {
        let distance_bytes =
            listing.distances.map_or(0, |_| self.points().kind.elt_size_in_bytes());
        let limit = self.limit(listing.index_kind.elt_size_in_bytes() + distance_bytes);
        let mut counted = self.count(limit)?;
        let pairs = self.pairs(&counted, limit)?;
        let lists = self.fill(&mut counted, pairs, listing)?;
        Ok(vec![lists.index, counted.row_splits, lists.distances])
    }

    /// May give up, and leave short rows, once it is past the limit.
    fn count(&self, limit: PairLimit) -> Result<Counted> {
        let row_splits = empty(&[self.query_count() + 1], Kind::Int64, self.points().device)?;
        match self.points().device {
            Device::Cpu => with_real!(self.points(), cpu::count(self, row_splits, limit)),
            _ => cuda::count(self, row_splits, limit.most),
        }
    }

    /// The number of pairs, or an error if it is past the limit.
    fn pairs(&self, counted: &Counted, limit: PairLimit) -> Result<usize> {
        let status = cuda::Status::read(&counted.status)?;
        ensure!(status.fault == 0, S::describe_fault(status.fault));
        limit.check(status.pairs.max(status.pairs_so_far))?;
        Ok(status.pairs as usize)
    }

    /// The first `length` pairs. If there are fewer, the rest of the tensors is not written.
    fn fill(&self, counted: &mut Counted, length: usize, listing: Listing) -> Result<Lists> {
        let Cloud { kind, device, .. } = *self.points();
        let mut lists = Lists {
            index: result(&[length], listing.index_kind, device)?,
            distances: result(&[listing.distances.map_or(0, |_| length)], kind, device)?,
        };
        match device {
            _ if length == 0 => {}
            Device::Cpu => {
                with_real!(self.points(), cpu::fill(self, counted, listing, &mut lists))?
            }
            _ => cuda::fill(self, counted, listing, &lists)?,
        }
        Ok(lists)
    }

    fn points(&self) -> &'a Cloud {
        self.source.records().points
    }

    fn query_count(&self) -> usize {
        self.queries.unwrap_or(self.points()).count
    }

    /// The memory that is left for a count to save its masks in.
    fn spare_words_per_query(&self) -> usize {
        let (points, queries) = (self.points(), self.query_count());
        let used = self.source.records().words.addresses().len()
            + points.copied_bytes
            + self.queries.map_or(0, |queries| queries.copied_bytes)
            + self.query_order.as_ref().map_or(0, |order| order.addresses().len());
        // The smallest table is 32 KiB, however few the points.
        let allowed = BYTES_PER_POINT * points.count.max(queries) + (40 << 10);
        (allowed.saturating_sub(used) / (4 * queries.max(1))).min(MAX_MASKS)
    }

    fn limit(&self, pair_bytes: usize) -> PairLimit {
        PairLimit::new(MAX_PAIRS, pair_bytes, self.points().device)
    }
}

impl Search<'_, Cells<'_>> {
    /// The first `k` neighbours of each query in that order, padded with -1 and infinity.
    pub fn nearest(&self, k: usize, order: Order, report: Report) -> Result<Nearest> {
        let (Cloud { kind, device, .. }, rows) = (self.points(), self.query_count());
        self.limit(4 + kind.elt_size_in_bytes()).check((rows * k) as u64)?;
        let mut nearest = Nearest {
            index: result(&[rows, k], Kind::Int, *device)?,
            counts: result(&[rows], Kind::Int, *device)?,
            distances: result(&[rows, k], *kind, *device)?,
            truncated: result(&[rows], Kind::Bool, *device)?,
        };
        match device {
            Device::Cpu => {
                with_real!(self.points(), cpu::nearest(self, k, order, report, &mut nearest))?
            }
            _ => cuda::nearest(self, k, order, report, &nearest)?,
        }
        Ok(nearest)
    }
}

fn result(shape: &[usize], kind: Kind, device: Device) -> Result<Tensor> {
    empty(shape, kind, device).with_context(|| format!("no room for a result of shape {shape:?}"))
}
