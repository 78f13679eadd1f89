//! Choosing the sources of a search that keeps only the first neighbours of each query.
//!
//! Which is fastest depends on how many points a ball holds, and the host may not wait to learn
//! that. So they take turns, each leaving open the rows that would cost it too much: the plain scan,
//! then cells, and last the tree, which is built only if a row is left for it.

use anyhow::Result;
use tch::Device;

use super::in_order::{self, InOrder};
use crate::cells::Cells;
use crate::cuda::Program;
use crate::points::Cloud;
use crate::tree::{Tree, descend};
use crate::walk::cuda::{KeepOwn, program};
use crate::walk::{Ball, Exclude, Keeping, MIN_SORTED_QUERIES, Order, Radii, Source, Space, Walk};

/// Building a tree costs as much as testing this many candidates for each point.
const TREE_COST: usize = 16;
/// One warp or lane takes all of a query's candidates, and over more would hold up the device.
const MAX_BUDGET: usize = 1 << 15;
/// A GPU tests this many pairs in less time than the host takes to queue a tree.
const FEW_PAIRS: usize = 1 << 27;

/// Where the scan may have left no row, fewer queries are not worth the host's time to queue a sort.
const MIN_SORTED_UNSEEN_QUERIES: usize = 1 << 17;

/// What the tree takes for a query's `k` lowest indices, in candidates. No box is too far to enter.
pub fn cost_of_lowest(k: usize) -> usize {
    32 * k + 256
}

/// All of a search but its source.
pub struct Search<'a, P> {
    /// An outline will do.
    pub points: &'a Cloud,
    pub queries: Option<&'a Cloud>,
    pub space: &'a P,
    pub ball: Ball,
    pub radii: Radii<'a>,
    pub exclude: Exclude,
}

pub fn programs<P: Space>() -> impl Iterator<Item = Program> {
    let others = [in_order::scan_program::<P>(), program::<Cells, P, KeepOwn>()];
    descend::programs::<P>().into_iter().chain(others)
}

impl<P: Space> Search<'_, P> {
    pub fn walk<'b, S: Source>(&'b self, source: &'b S) -> Result<Walk<'b, S, P>> {
        Ok(Walk::new((source, self.space), self.queries, self.ball, self.exclude)?
            .with_radii(self.radii))
    }

    pub fn query_count(&self) -> usize {
        self.queries.unwrap_or(self.points).count
    }

    /// Whether every pair has one finite radius.
    pub fn suits_cells(&self) -> bool {
        !self.radii.vary() && self.ball.radius.is_finite()
    }

    /// The first turn, where it can help. The points and the queries are each `clouds` clouds of one
    /// size, one after the other.
    pub fn scan(&self, keeping: &mut Keeping, clouds: usize) -> Result<()> {
        if keeping.order == Order::Distance || self.points.is_batched() {
            return Ok(());
        }
        let points = self.points.converted()?;
        let source = InOrder::new(&points, self.query_count(), clouds)?;
        in_order::scan(&self.walk(&source)?, keeping)
    }

    /// The remaining turns. `cells` suit the ball. Without them, the points must be converted.
    pub fn finish<'b>(&'b self, keeping: &mut Keeping, cells: Option<Cells<'b>>) -> Result<()> {
        if !keeping.is_done() && self.suits_cells() {
            let built = || Cells::build(self.points, self.ball.reach);
            self.keep_in(cells.map_or_else(built, Ok)?, keeping)?;
        }
        self.descend(keeping)
    }

    /// The second turn.
    fn keep_in(&self, cells: Cells, keeping: &mut Keeping) -> Result<()> {
        let many =
            if keeping.may_be_done() { MIN_SORTED_UNSEEN_QUERIES } else { MIN_SORTED_QUERIES };
        let walk =
            Walk::sorting_from(many, (&cells, self.space), self.queries, self.ball, self.exclude)?;
        let of_query = match keeping.order {
            // A lane that keeps its own row takes a candidate at less cost.
            Order::Distance if walk.own_places_in_runs(keeping.k).is_some() => 32 * keeping.k + 256,
            Order::Distance => (8 * keeping.k + 192).min(2048),
            Order::Index => cost_of_lowest(keeping.k).min(4096),
        };
        walk.keep(keeping, self.budget(of_query, cells.is_untrusted()))
    }

    /// The last turn.
    pub fn descend(&self, keeping: &mut Keeping) -> Result<()> {
        if keeping.is_done() {
            return Ok(());
        }
        let points = self.points.converted()?;
        descend::descend(&self.walk(&Tree::build(&points, None, keeping.gate())?)?, keeping)
    }

    /// The most candidates for which cells beat the tree, or `None` if they always do. `of_query` is
    /// what the tree would take for a query, in candidates.
    pub fn budget(&self, of_query: usize, are_stored: bool) -> Option<usize> {
        let (points, queries) = (self.points.count, self.query_count().max(1));
        let budget = of_query.max((TREE_COST * points / queries).min(MAX_BUDGET));
        // A few queries in a large grid must not pay even for a tree that is not built.
        let is_small =
            points * queries <= FEW_PAIRS || (are_stored && TREE_COST * queries < points);
        (budget < points && !(is_small && self.points.device != Device::Cpu)).then_some(budget)
    }
}
