//! What the CPU paths share: the thread pool, and ways to touch memory from it.

mod cgroup;
mod memory;
mod per_process;
mod workers;

pub use memory::{
    OutOfMemory, atomic_u64, ensure_room, make_room, physical_memory, prefer_huge_pages, prefetch,
    prefetch_address,
};
pub use per_process::PerProcess;
pub use workers::Workers;
