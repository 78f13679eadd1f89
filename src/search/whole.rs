//! Choosing the source of a search that takes whole balls.

use anyhow::Result;

use super::capped::Search;
use crate::cells::Cells;
use crate::cuda::Gate;
use crate::tree::Tree;

pub enum Table<'a> {
    Cells(Cells<'a>),
    Tree(Tree<'a>),
}

impl<'a, P> Search<'a, P> {
    /// The points must be converted.
    pub fn table(&self) -> Result<Table<'a>> {
        Ok(if self.radii.vary() {
            Table::Tree(Tree::build(self.points, self.radii.of_points, Gate::OPEN)?)
        } else {
            Table::Cells(Cells::build(self.points, self.ball.reach)?)
        })
    }
}

/// Evaluates an expression with the source that a [`Table`] holds.
macro_rules! with_source {
    ($table:expr, |$source:ident| $result:expr) => {
        match &$table {
            $crate::search::whole::Table::Cells($source) => $result,
            $crate::search::whole::Table::Tree($source) => $result,
        }
    };
}
pub(crate) use with_source;
