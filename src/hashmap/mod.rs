//! The hash map: integer-vector keys, each given a row of an index heap.
//!
//! On CUDA, with either backend, insert and erase are three passes:
//!
//! 1. *Elect.* Each key finds or claims its slot and leaves its position in the batch there. The
//!    lowest position stays, so the first occurrence wins whatever the order of the threads.
//! 2. *Rank.* A prefix sum numbers the winners, and the heap moves by their total.
//! 3. *Commit.* A winner's rank picks its row, and the slots take their final state.
//!
//! The CPU gives the same rows another way; see `cpu`. A backend only keeps the slots.
//! `docs/architecture.md` has the layouts and the reasons.

pub mod containers;
mod cpu;
pub mod cuda;
mod diagnostics;
mod key;
mod layout;
mod lifecycle;
mod map;
mod mask;
mod operators;
mod scratch;
pub mod values;

use crate::torch::Operator;

#[cfg(feature = "python")]
pub use layout::table_length_terms;

pub const OPERATORS: &[Operator] = &[
    operators::INSERT,
    operators::FIND,
    operators::FIND_NEIGHBORS,
    operators::ERASE,
    values::STORE,
    lifecycle::CREATE,
    lifecycle::RESERVE,
    lifecycle::CLEAR,
    diagnostics::SIZE,
    diagnostics::REFUSALS,
    diagnostics::ACTIVE_INDICES,
    diagnostics::ACTIVE_MASK,
    diagnostics::BUCKET_SIZES,
    diagnostics::SLABS_PER_SUPERBLOCK,
    diagnostics::CHECK,
];
