//! What the CPU paths share: the threads, and ways to touch memory from them.

mod cgroup;
mod memory;
mod per_process;
mod scattered;
mod team;
mod workers;

pub use memory::{
    OutOfMemory, atomic_u32, atomic_u64, ensure_room, filled, make_room, physical_memory,
    prefer_huge_pages, prefetch, prefetch_row,
};
pub use per_process::{PerProcess, count_forks};
pub use scattered::Scattered;
pub use workers::Workers;

/// Runs `work` with the widest vectors that are sure to pay. Only what is inlined into it gains, so
/// mark the closure `#[inline(always)]`. Results are the same, since Rust fuses no operations.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
        #[target_feature(enable = "avx2,popcnt")]
        fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: the processor has the instructions.
        return unsafe { with_avx2(work) };
    }
    work()
}
