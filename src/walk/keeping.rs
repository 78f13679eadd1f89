//! Rows that keep the first neighbours of each query.
//!
//! Walks of several sources may take turns at them. One that would take too long over a query
//! leaves its row *open*, for the next.

use anyhow::Result;
use tch::{Kind, Tensor};

use super::{MAX_PAIRS, Order, PairLimit, Report, result};
use crate::cuda::{Gate, shared_constants};
use crate::points::Cloud;

shared_constants! {
    /// The count of an open row.
    pub const OPEN_ROW: u32 = u32::MAX;
}

/// Rows of a fixed length, padded with -1 and infinity.
pub struct Nearest {
    pub index: Tensor,
    pub counts: Tensor,
    pub distances: Tensor,
    pub truncated: Tensor,
}

impl Nearest {
    pub fn new(points: &Cloud, [rows, k]: [usize; 2], index_kind: Kind) -> Result<Self> {
        let Cloud { kind, device, .. } = *points;
        let pair_bytes = index_kind.elt_size_in_bytes() + kind.elt_size_in_bytes();
        PairLimit::new(MAX_PAIRS, pair_bytes, device).check((rows * k) as u64)?;
        Ok(Self {
            index: result(&[rows, k], index_kind, device)?,
            counts: result(&[rows], Kind::Int, device)?,
            distances: result(&[rows, k], kind, device)?,
            truncated: result(&[rows], Kind::Bool, device)?,
        })
    }

    pub fn into_results(self) -> Vec<Tensor> {
        vec![self.index, self.counts, self.distances, self.truncated]
    }
}

/// Which rows are open.
pub(super) enum OpenRows {
    All,
    /// On the CPU.
    Marked,
    /// On a GPU, where this word is zero if none is marked.
    MarkedIf(Tensor),
    None,
}

pub struct Keeping {
    pub rows: Nearest,
    pub k: usize,
    /// Where the rows' counts stop. It is at least `k`.
    pub(super) most_counted: usize,
    pub order: Order,
    pub(super) report: Report,
    /// For *ragged* rows, which have neither padding nor distances.
    pub(super) splits: Option<Tensor>,
    pub(super) open: OpenRows,
}

impl Keeping {
    pub fn new(rows: Nearest, order: Order, report: Report) -> Self {
        let k = rows.index.size()[1] as usize;
        Self { rows, k, most_counted: k, order, report, splits: None, open: OpenRows::All }
    }

    /// Only for the counts, up to `most`. The nearest neighbour is kept since it ends a walk soonest.
    pub(super) fn counting(points: &Cloud, rows: usize, most: usize) -> Result<Self> {
        let rows = Nearest::new(points, [rows, 1], Kind::Int)?;
        Ok(Self { most_counted: most, ..Self::new(rows, Order::Distance, Report::Measure) })
    }

    /// The lowest indices, in the rows of a count that had the cap `k`.
    pub fn ragged(points: &Cloud, k: usize, splits: &Tensor, index: Tensor) -> Result<Self> {
        let device = points.device;
        let rows = Nearest {
            index,
            counts: result(&[splits.numel() - 1], Kind::Int, device)?,
            distances: result(&[0], points.kind, device)?,
            truncated: result(&[0], Kind::Bool, device)?,
        };
        let (splits, open) = (Some(splits.shallow_clone()), OpenRows::All);
        Ok(Self {
            rows,
            k,
            most_counted: k,
            order: Order::Index,
            report: Report::Measure,
            splits,
            open,
        })
    }

    /// As far as the host knows.
    pub fn is_done(&self) -> bool {
        matches!(self.open, OpenRows::None)
    }

    /// Whether only the device knows if a row is open.
    pub fn may_be_done(&self) -> bool {
        matches!(self.open, OpenRows::MarkedIf(_))
    }

    /// A word that is zero if no row is open.
    pub fn gate(&self) -> Gate {
        match &self.open {
            OpenRows::MarkedIf(word) => Gate::of(word),
            _ => Gate::OPEN,
        }
    }
}
