//! A few words that a kernel writes straight to the host's memory. The host can go on while that
//! kernel still runs, which it could not after a copy.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cudarc::driver::sys;

use super::gpu::{despite_capture, lock};
use super::{DevicePtr, Stream, kernel_struct};

/// After this long the host waits as torch does, which also learns if a kernel has failed.
const PATIENCE: Duration = Duration::from_millis(5);

/// What a word holds until it arrives. No word that is sent may have this value.
const AWAITED: u64 = u64::MAX;

type Words = [AtomicU64; 8];

/// Pinned memory is slow to allocate, so none is freed.
static SPARE: Mutex<Vec<&Words>> = Mutex::new(Vec::new());

kernel_struct! {
    /// For `deliver` of `kernels/mailbox.cuh`.
    pub struct Post {
        from: DevicePtr<u64>,
        to: DevicePtr<u64>,
        count: u32,
    }
}

impl Post {
    pub const NONE: Self = Self { from: DevicePtr::NULL, to: DevicePtr::NULL, count: 0 };
}

/// For one delivery of `N` words. One that is never opened is never reused, since the words may
/// yet arrive.
pub struct Mailbox<const N: usize> {
    stream: Stream,
    words: &'static Words,
}

impl<const N: usize> Mailbox<N> {
    pub fn new(stream: Stream) -> Result<Self> {
        const { assert!(N <= size_of::<Words>() / 8) };
        ensure!(
            !stream.is_capturing()?,
            "the call waits for the device, so a CUDA graph cannot capture it"
        );
        crate::torch::announce_wait()?;
        let spare = lock(&SPARE).pop();
        let words = spare.map_or_else(pinned_words, Ok)?;
        words.iter().for_each(|word| word.store(AWAITED, Relaxed));
        // Before the launch that the caller is about to queue.
        fence(SeqCst);
        Ok(Self { stream, words })
    }

    pub fn post(&self, from: DevicePtr<u64>) -> Post {
        // With unified addressing, pinned memory has the same address on every device.
        let to = DevicePtr::<u8>::NULL.offset(self.words.as_ptr() as usize);
        Post { from, to, count: N as u32 }
    }

    /// Waits for the kernel that has the post, which must have been queued.
    pub fn open(self) -> Result<[u64; N]> {
        let read = || -> [u64; N] { std::array::from_fn(|i| self.words[i].load(Relaxed)) };
        let (start, has_arrived) = (Instant::now(), || !read().contains(&AWAITED));
        while !has_arrived() && start.elapsed() < PATIENCE {
            std::hint::spin_loop();
        }
        if !has_arrived() {
            self.stream.wait()?;
            ensure!(has_arrived(), "internal error: no kernel wrote to the mailbox");
        }
        let words = read();
        lock(&SPARE).push(self.words);
        Ok(words)
    }
}

fn pinned_words() -> Result<&'static Words> {
    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
    let mut memory = std::ptr::null_mut();
    // SAFETY: the pointer is to a local.
    despite_capture(|| unsafe { sys::cuMemHostAlloc(&mut memory, size_of::<Words>(), flags) })?;
    // SAFETY: the memory is large enough, aligned for any type and never freed.
    Ok(unsafe {
        memory.cast::<Words>().write(Words::default());
        &*memory.cast()
    })
}
