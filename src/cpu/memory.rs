//! Slices that several threads write, and prefetching.

use std::sync::atomic::{AtomicU32, AtomicU64};

/// Lets threads write anywhere in a slice. Relaxed loads and stores are plain moves.
pub fn atomic_u32(words: &mut [u32]) -> &[AtomicU32] {
    // SAFETY: the types have one size and alignment, and the borrow excludes non-atomic access.
    unsafe { &*(std::ptr::from_mut(words) as *const [AtomicU32]) }
}

/// As [`atomic_u32`].
pub fn atomic_u64(words: &mut [u64]) -> &[AtomicU64] {
    const { assert!(align_of::<u64>() == align_of::<AtomicU64>()) };
    // SAFETY: the types have one size and alignment, and the borrow excludes non-atomic access.
    unsafe { &*(std::ptr::from_mut(words) as *const [AtomicU64]) }
}

/// Starts loading the cache line of `items[index]`. Any index is harmless.
#[inline(always)]
pub fn prefetch<T>(items: &[T], index: usize) {
    let address = items.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
