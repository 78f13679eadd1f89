//! The map on the CPU. No two threads write the same slots, so there is no election.
//!
//! A batch that changes the map is taken a *window* at a time. Each thread deals a *stretch* of the
//! window's keys to the *parts* of the table that hold their homes. Then each thread serves one part,
//! in the batch's order, so that a key's first occurrence comes first.

mod bucket_scan;
mod crew;
mod erase;
mod flat;
mod heap;
mod insert;
mod key_loops;
mod lookup;
mod maintenance;
mod new_keys;
mod owners;
mod part;
mod slab;
mod slab_pool;
mod slots;
mod window;

pub use erase::erase;
pub use insert::insert;
pub use lookup::{find, find_neighbors};
pub use maintenance::{count_by_home, mark_live_rows, rebuild};
