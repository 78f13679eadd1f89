//! The threads that run a job: torch's own, wherever they exist.
//!
//! Torch's OpenMP threads spin for some milliseconds after each of its operators. Other threads would
//! fight them for the cores, and these need no waking.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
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
    fn fegetenv(environment: *mut FloatEnvironment) -> c_int;
    fn fesetenv(environment: *const FloatEnvironment) -> c_int;
}

thread_local! {
    /// Whether a job has run on this thread's OpenMP team since the last fork.
    static HAS_TEAM: Cell<bool> = const { Cell::new(false) };
}

/// Call it once, as the library loads. GNU OpenMP hangs in a child whose parent had threads, so those
/// that a job may have started are ended before a fork. The next parallel region starts new ones.
pub fn end_threads_before_forks() {
    extern "C" fn end_threads() {
        const SOFT: c_int = 1;
        if !HAS_TEAM.replace(false) {
            return;
        }
        // SAFETY: the name is a C string. It is looked up since torch's build chooses the runtime.
        let pause = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"omp_pause_resource_all".as_ptr()) };
        // SAFETY: OpenMP 5 gives the function this type, and null becomes `None`.
        let pause: Option<extern "C" fn(c_int) -> c_int> = unsafe { std::mem::transmute(pause) };
        pause.map(|pause| pause(SOFT));
    }
    // SAFETY: the handler runs in the parent, before anything is copied.
    unsafe { libc::pthread_atfork(Some(end_threads), None, None) };
}

/// C's `fenv_t`, with room for that of any processor.
#[repr(C)]
struct FloatEnvironment([u64; 8]);

impl FloatEnvironment {
    fn current() -> Self {
        let mut environment = Self([0; 8]);
        // SAFETY: it is large enough.
        unsafe { fegetenv(&mut environment) };
        environment
    }

    fn during(&self, work: impl FnOnce()) {
        let own = Self::current();
        // SAFETY: both come from `fegetenv`, and the job runs in this one on its first thread anyway.
        unsafe { fesetenv(self) };
        work();
        // SAFETY: as above.
        unsafe { fesetenv(&own) };
    }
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

    HAS_TEAM.set(true);
    // `torch.set_flush_denormal` sets only one thread, and a count must agree with its fill.
    let environment = FloatEnvironment::current();
    let (lead, outcome) = (Mutex::new(Some(lead)), Mutex::new(Ok(())));
    let share = |first: usize, length: usize| {
        if first > 0 {
            return environment.during(&help);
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
