//! Rayon's workers, as many as `torch.get_num_threads()`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use rayon::ThreadPoolBuilder;

use super::team;

/// How long a thread with no more tasks spins for the others. Rayon would put it to sleep at once, and
/// the job would then have to wake it in order to end.
const PATIENCE: Duration = Duration::from_micros(500);

/// The threads for one call. All parallel work goes through here, because a bare `par_iter` would use
/// rayon's global pool.
pub struct Workers {
    count: usize,
}

impl Workers {
    /// Torch's thread count if the job is `large`; a small one would only pay for waking threads.
    /// Call it on the operator's own thread, since that count is thread-local.
    pub fn new(large: bool) -> Self {
        Self { count: if large { tch::get_num_threads().max(1) as usize } else { 1 } }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    /// Runs `work` on each task, such as zipped chunks of slices. Tasks start in order, each on the
    /// next free thread, so one should take some tens of microseconds or more.
    pub fn for_each<T: Send>(
        &self,
        tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(T) + Sync,
    ) {
        self.for_each_with(tasks, || (), |(), task| work(task));
    }

    /// As `for_each`, with state that each thread makes once and keeps for its tasks.
    pub fn for_each_with<T, State>(
        &self,
        tasks: impl Iterator<Item = T> + Send,
        start: impl Fn() -> State + Sync,
        work: impl Fn(&mut State, T) + Sync,
    ) {
        let threads = tasks.size_hint().1.map_or(self.count, |most| most.min(self.count));
        let tasks = Mutex::new(tasks);
        let drain = || {
            let mut state = start();
            let next = || tasks.lock().unwrap_or_else(PoisonError::into_inner).next();
            std::iter::from_fn(next).for_each(|task| work(&mut state, task));
        };
        if threads <= 1 { drain() } else { Self::on_each_thread(threads, &drain) }
    }

    /// The pool lasts for this one job, since it only borrows its threads.
    fn on_each_thread(threads: usize, work: &(dyn Fn() + Sync)) {
        let mut workers = Vec::new();
        let builder = ThreadPoolBuilder::new().num_threads(threads - 1).spawn_handler(|worker| {
            workers.push(worker);
            Ok(())
        });
        let pool = builder.build().expect("no thread is started");
        let (workers, finished) = (Mutex::new(workers), AtomicUsize::new(0));
        let lead = |helpers: usize| {
            let work_and_wait = || {
                work();
                finished.fetch_add(1, Relaxed);
                let start = Instant::now();
                while finished.load(Relaxed) <= helpers && start.elapsed() < PATIENCE {
                    std::hint::spin_loop();
                }
            };
            pool.in_place_scope(|scope| {
                (0..helpers).for_each(|_| scope.spawn(|_| work_and_wait()));
                work_and_wait();
            });
            // This ends the workers, which gives torch its threads back.
            drop(pool);
        };
        let next_worker = || workers.lock().unwrap_or_else(PoisonError::into_inner).pop();
        team::run(threads, lead, || next_worker().expect("one for each helper").run());
    }
}
