//! The rayon pool, sized by `torch.get_num_threads()`.

use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::PerProcess;

static POOL: PerProcess<Mutex<Option<Arc<ThreadPool>>>> = PerProcess::new();

/// The threads for one call: the pool, or the calling thread alone. All parallel work goes through
/// here, because a bare `par_iter` would use rayon's global pool.
pub struct Workers {
    pool: Option<Arc<ThreadPool>>,
}

impl Workers {
    /// Torch's thread count if the job is `large`; a small one would only pay for waking threads.
    /// Call it on the operator's own thread, since that count is thread-local.
    pub fn new(large: bool) -> Result<Self> {
        let threads = if large { tch::get_num_threads().max(1) as usize } else { 1 };
        if threads == 1 {
            return Ok(Self { pool: None });
        }
        let mut cached = POOL.get().lock().unwrap_or_else(PoisonError::into_inner);
        if cached.as_ref().is_none_or(|pool| pool.current_num_threads() != threads) {
            let builder = ThreadPoolBuilder::new().num_threads(threads);
            // With no memory for threads the caller works alone: it may be midway through a change.
            *cached =
                builder.thread_name(|i| format!("spatial-hash-{i}")).build().ok().map(Arc::new);
        }
        Ok(Self { pool: cached.clone() })
    }

    pub fn count(&self) -> usize {
        self.pool.as_ref().map_or(1, |pool| pool.current_num_threads())
    }

    /// Runs `work` on each task, such as zipped chunks of slices. Tasks start in order, each on the
    /// next free thread, so one should take some tens of microseconds or more.
    pub fn for_each<T: Send>(
        &self,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        let Some(pool) = &self.pool else {
            return tasks.for_each(work);
        };
        let tasks = Mutex::new(tasks);
        let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
        let drain = || std::iter::from_fn(&next).for_each(&work);
        // The caller works too, so it loses nothing while the other threads wake.
        pool.in_place_scope(|scope| {
            for _ in 1..self.count() {
                scope.spawn(|_| drain());
            }
            drain();
        });
    }
}
