//! What the CPU paths share: the thread pool, and ways to touch memory from it.

mod memory;
mod per_process;
mod workers;

pub use memory::{atomic_u32, atomic_u64, prefetch};
pub use per_process::PerProcess;
pub use workers::Workers;
