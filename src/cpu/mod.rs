//! What the CPU paths share: the threads, and ways to touch memory from them.

mod cgroup;
mod memory;
mod per_process;
mod scattered;
mod team;
mod vectors;
mod workers;

pub use memory::{
    OutOfMemory, atomic_u32, atomic_u64, ensure_room, filled, make_room, physical_memory,
    prefer_huge_pages, prefetch, prefetch_row,
};
pub use per_process::{PerProcess, count_forks};
pub use scattered::Scattered;
pub use team::end_threads_before_forks;
pub use vectors::{LANES, Vectors, set_lanes, vectorized, whole, with_vectors};
pub use workers::Workers;
