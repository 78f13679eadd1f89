//! The map on the CPU. Threads share the table through atomics, as CUDA's do.
//!
//! Each pass ends when its threads join, and within a pass a word is only ever interpreted alone.
//! So relaxed ordering is enough, except for a block's progress, the slab pool's counters and a
//! chain's lock.

mod batch;
mod election;
mod flat;
mod heap;
mod lookup;
mod maintenance;
mod slab;
mod slab_pool;
mod slots;
mod update;

pub use batch::BLOCK;
pub use lookup::{find, find_neighbors};
pub use maintenance::{count_by_home, mark_live_rows, rebuild};
pub use update::{erase, insert};

use std::ops::Range;

/// The bytes of a section that is measured in 32-bit words.
fn bytes(words: &Range<usize>) -> Range<usize> {
    4 * words.start..4 * words.end
}
