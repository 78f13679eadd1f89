//! Moving values along indices: `gather`, its counterpart `scatter`, and the sums of `gather_sum`.
//!
//! `torch_ops/rules.cpp` says which of these operators is the derivative of which.

pub mod edges;
pub mod fixed_point;
pub mod gather;
pub mod gather_sum;
pub mod groups;
mod in_order;
pub mod index;
pub mod reduce;
mod rows;
pub mod scatter;
mod values;

pub use in_order::{Bins, add_in_order};
pub use index::{DeviceIndex, HostIndex, Index};
pub use rows::{DeviceRows, HostRows, Rows};
pub use values::Values;

use crate::torch::Operator;

pub const OPERATORS: &[Operator] = &[
    gather::GATHER,
    scatter::SCATTER,
    scatter::SCATTER_BACKWARD,
    gather_sum::GATHER_SUM,
    gather_sum::GATHER_SUM_TRANSPOSED,
    gather_sum::PAIR_DOTS,
    groups::GROUP_INDICES,
    edges::EDGE_INDEX,
    edges::EDGE_INDEX_PADDED,
];
