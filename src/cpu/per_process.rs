//! State that a forked child must not inherit.

use std::marker::PhantomData;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering};

/// The forks between the loading of the library and this process. Asking the system for the process's
/// id instead would take a tenth of a small call's time.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Call it once, as the library loads.
pub fn count_forks() {
    extern "C" fn count() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only changes an atomic, which a forked child may do.
    unsafe { libc::pthread_atfork(None, None, Some(count)) };
}

/// Whether this process is a copy of another, made before or after the library was loaded.
pub fn is_forked() -> bool {
    static WAS_LOADED_IN_A_FORK: OnceLock<bool> = OnceLock::new();
    // Linux's `PF_FORKNOEXEC`, in the seventh field after the process's name.
    let read_flag = || {
        let status = std::fs::read_to_string("/proc/self/stat").ok()?;
        let flags = status.rsplit_once(')')?.1.split_whitespace().nth(6)?;
        Some(flags.parse::<u64>().ok()? & 0x40 != 0)
    };
    FORKS.load(Ordering::Relaxed) > 0
        || *WAS_LOADED_IN_A_FORK.get_or_init(|| read_flag().unwrap_or(true))
}

/// A static that starts afresh in a forked child, such as a DataLoader worker. The child has none
/// of its parent's threads, so a lock that one of them held would hang it.
pub struct PerProcess<T> {
    current: AtomicPtr<(u32, T)>,
    shared: PhantomData<T>,
}

impl<T: Default + Sync + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), shared: PhantomData }
    }

    pub fn get(&self) -> &'static T {
        let process = FORKS.load(Ordering::Relaxed);
        loop {
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from `Box::into_raw` below, and is never freed.
            if let Some((owner, value)) = unsafe { seen.as_ref() }
                && *owner == process
            {
                return value;
            }
            // The parent's value leaks, since one of its threads may have been changing it.
            let fresh = Box::into_raw(Box::new((process, T::default())));
            let _ = self.current.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}
