//! The threads that run a job: torch's own, wherever they exist.
//!
//! Torch's OpenMP threads spin for some milliseconds after each of its operators. Other threads would
//! fight them for the cores, and these need no waking.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;

use super::per_process::is_forked;

unsafe extern "C" {
    /// `at::parallel_for`, from torch's stable C interface.
    fn torch_parallel_for(
        begin: i64,
        end: i64,
        grain_size: i64,
        task: extern "C" fn(begin: i64, end: i64, context: *const c_void),
        context: *const c_void,
    ) -> i32;
}

/// Runs `lead` on this thread and, at the same time, `help` on up to `threads - 1` others. `lead` is
/// told their number, which is zero within one of torch's parallel regions.
pub fn run(threads: usize, lead: impl FnOnce(usize) + Send, help: impl Fn() + Sync) {
    // OpenMP would wait for ever for its parent's threads.
    if is_forked() {
        return std::thread::scope(|scope| {
            let start = |_| std::thread::Builder::new().spawn_scoped(scope, &help).ok();
            lead((1..threads).map_while(start).count());
        });
    }

    let (lead, outcome) = (Mutex::new(Some(lead)), Mutex::new(Ok(())));
    let share = |first: usize, length: usize| {
        if first > 0 {
            return help();
        }
        let lead = lead.lock().unwrap().take().expect("one share is the first");
        let helpers = threads.div_ceil(length) - 1;
        *outcome.lock().unwrap() = catch_unwind(AssertUnwindSafe(|| lead(helpers)));
    };
    share_among_torch_threads(threads, &share);
    outcome.into_inner().unwrap().unwrap_or_else(|panic| resume_unwind(panic));
}

/// Cuts `0..count` into equal shares, one for each thread, and gives `share` the start and length of each.
fn share_among_torch_threads<F: Fn(usize, usize) + Sync>(count: usize, share: &F) {
    extern "C" fn task<F: Fn(usize, usize)>(begin: i64, end: i64, share: *const c_void) {
        // SAFETY: this is the reference below, which outlives the parallel region.
        let share = unsafe { &*share.cast::<F>() };
        share(begin as usize, (end - begin) as usize);
    }
    let context = std::ptr::from_ref(share).cast();
    // SAFETY: `task` is given the context that it expects, and `F` may be shared between threads.
    let error = unsafe { torch_parallel_for(0, count as i64, 1, task::<F>, context) };
    assert_eq!(error, 0, "torch could not start its threads");
}
