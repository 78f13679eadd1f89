//! State that a forked child must not inherit.

use std::marker::PhantomData;
use std::sync::atomic::{AtomicPtr, Ordering};

/// A static that starts afresh in a forked child, such as a DataLoader worker. The child has none
/// of its parent's threads, so an inherited pool would hang, and so would a lock that one of them held.
pub struct PerProcess<T> {
    current: AtomicPtr<(u32, T)>,
    shared: PhantomData<T>,
}

impl<T: Default + Sync + 'static> PerProcess<T> {
    pub const fn new() -> Self {
        Self { current: AtomicPtr::new(std::ptr::null_mut()), shared: PhantomData }
    }

    pub fn get(&self) -> &'static T {
        let process = std::process::id();
        loop {
            let seen = self.current.load(Ordering::Acquire);
            // SAFETY: the pointer is null or comes from `Box::into_raw` below, and is never freed.
            if let Some((owner, value)) = unsafe { seen.as_ref() }
                && *owner == process
            {
                return value;
            }
            // The parent's value leaks, since dropping it would signal threads that are gone.
            let fresh = Box::into_raw(Box::new((process, T::default())));
            let _ = self.current.compare_exchange(seen, fresh, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}
