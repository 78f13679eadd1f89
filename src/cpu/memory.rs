//! Slices that several threads write, prefetching, and what the system says about memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, AtomicU64};

use anyhow::Result;
use tch::TchError;

/// Lets threads write anywhere in a slice. Relaxed loads and stores are plain moves.
pub fn atomic_u64(words: &mut [u64]) -> &[AtomicU64] {
    const { assert!(align_of::<u64>() == align_of::<AtomicU64>()) };
    // SAFETY: the types have one size and alignment, and the borrow excludes non-atomic access.
    unsafe { &*(std::ptr::from_mut(words) as *const [AtomicU64]) }
}

/// As `atomic_u64`.
pub fn atomic_u32(words: &mut [u32]) -> &[AtomicU32] {
    // SAFETY: the types have one size and alignment, and the borrow excludes non-atomic access.
    unsafe { &*(std::ptr::from_mut(words) as *const [AtomicU32]) }
}

/// Starts loading the cache line of `items[index]`. Any index is harmless.
#[inline(always)]
pub fn prefetch<T>(items: &[T], index: usize) {
    prefetch_address(items.as_ptr().wrapping_add(index));
}

/// As `prefetch`, for `length` items from `start`.
#[inline(always)]
pub fn prefetch_row<T>(items: &[T], start: usize, length: usize) {
    prefetch_row_at(items.as_ptr().wrapping_add(start), length);
}

/// Any address is harmless. The processor itself follows a long row.
#[inline(always)]
pub(super) fn prefetch_row_at<T>(first: *const T, length: usize) {
    let (first, bytes) = (first.cast::<u8>(), length * size_of::<T>());
    for line in 0..bytes.div_ceil(64).min(8) {
        prefetch_address(first.wrapping_add(64 * line));
    }
}

/// Any address is harmless.
#[inline(always)]
pub fn prefetch_address<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch never faults, and every x86-64 has the instruction.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// What [`make_room`] unwinds with. The call then raises torch's `OutOfMemoryError`.
pub struct OutOfMemory {
    pub bytes: usize,
}

/// `Vec::reserve` for a length that follows the input, where that would abort the process for want
/// of memory. This unwinds instead, from any worker, so it is not for a call that changes a map.
#[inline]
pub fn make_room<T>(items: &mut Vec<T>, additional: usize) {
    if items.capacity() - items.len() < additional {
        grow(items, additional);
    }
}

#[cold]
fn grow<T>(items: &mut Vec<T>, additional: usize) {
    let bytes = (items.len() + additional) * size_of::<T>();
    if ensure_room(bytes).is_err() || items.try_reserve(additional).is_err() {
        std::panic::resume_unwind(Box::new(OutOfMemory { bytes }));
    }
    let start = items.as_ptr().addr();
    prefer_huge_pages(start..start + items.capacity() * size_of::<T>());
}

/// `vec![item; length]`, through [`make_room`].
pub fn filled<T: Clone>(length: usize, item: T) -> Vec<T> {
    let mut items = Vec::new();
    make_room(&mut items, length);
    items.resize(length, item);
    items
}

/// Refuses new host memory that the process's container has no room for.
pub fn ensure_room(bytes: usize) -> Result<()> {
    // Less is not worth the time of asking.
    const LARGE: usize = 16 << 20;
    match (bytes >= LARGE).then(super::cgroup::room).flatten() {
        Some(room) if bytes > room => Err(TchError::Torch(format!(
            "out of memory: tried to allocate {bytes} bytes on the host, where the process's \
             cgroup has room for {room}"
        ))
        .into()),
        _ => Ok(()),
    }
}

/// The machine's memory, in bytes.
pub fn physical_memory() -> usize {
    // SAFETY: `sysconf` only reads the system's settings.
    let read = |name| unsafe { libc::sysconf(name) } as usize;
    static BYTES: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    *BYTES.get_or_init(|| read(libc::_SC_PHYS_PAGES).saturating_mul(read(libc::_SC_PAGESIZE)))
}

/// Asks for large pages for new memory. With small ones, the faults of a first write and the misses
/// of random access take longer than the work itself.
pub fn prefer_huge_pages(addresses: Range<usize>) {
    const HUGE_PAGE: usize = 2 << 20;
    let (start, end) =
        (addresses.start.next_multiple_of(HUGE_PAGE), addresses.end / HUGE_PAGE * HUGE_PAGE);
    #[cfg(target_os = "linux")]
    if start < end {
        // SAFETY: this advice changes no byte of any range, and a refusal does no harm.
        unsafe { libc::madvise(start as _, end - start, libc::MADV_HUGEPAGE) };
    }
}
