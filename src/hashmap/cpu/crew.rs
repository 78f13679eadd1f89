//! Threads that stay together for all steps of one call.
//!
//! A window's steps are short, and each reads what the last one wrote. So a thread keeps its *seat*,
//! and with it the same part of the table in its cache, and waits for the next step by spinning.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, RwLock, TryLockError};
use std::thread::{self, ThreadId};

use crate::cpu::Workers;

type Step<'a> = &'a (dyn Fn(usize) + Sync);

const DISMISSED: usize = usize::MAX;

pub struct Crew {
    size: usize,
    /// A thread holds the lock to read while it takes part in the step.
    step: RwLock<Option<Step<'static>>>,
    /// The steps begun, or `DISMISSED`.
    steps: AtomicUsize,
}

impl Crew {
    /// Runs `lead` on this thread, with up to `size - 1` of the workers to help.
    pub fn gather<R>(workers: &Workers, size: usize, lead: impl FnOnce(&Self) -> R) -> R {
        let crew = Self { size, step: RwLock::new(None), steps: AtomicUsize::new(0) };
        if size == 1 {
            return lead(&crew);
        }
        let (mut lead, mut result) = (Some(lead), None);
        let mut lead_once = || {
            let _dismiss = OnExit(|| crew.steps.store(DISMISSED, Release));
            result = lead.take().map(|lead| lead(&crew));
        };
        let lead = Local { owner: thread::current().id(), work: Mutex::new(&mut lead_once) };
        let (mut own, mut others) = (0..1, 1..size);
        let seats = std::iter::from_fn(|| if lead.is_here() { own.next() } else { others.next() });
        workers.for_each(
            seats.take(size),
            |seat| if seat == 0 { lead.run() } else { crew.help(seat) },
        );
        result.expect("the calling thread takes a task")
    }

    /// Task `i` goes to seat `i % size`, unless another thread is free before that one starts it.
    pub fn for_each<T: Send>(&self, tasks: impl Iterator<Item = T>, work: impl Fn(T) + Sync) {
        if self.size == 1 {
            return tasks.for_each(work);
        }
        let tasks: Vec<_> = tasks.map(|task| Mutex::new(Some(task))).collect();
        let step = |seat: usize| {
            let own = tasks.iter().skip(seat).step_by(self.size);
            let all = own.chain(tasks.iter().skip(seat)).chain(tasks.iter().take(seat));
            all.filter_map(|task| task.try_lock().ok()?.take()).for_each(&work);
        };
        let _withdraw = OnExit(|| self.post(None));
        // SAFETY: `_withdraw` takes the step back, and waits for those who run it, before it is dropped.
        self.post(Some(unsafe { std::mem::transmute::<Step<'_>, Step<'static>>(&step) }));
        self.steps.fetch_add(1, Release);
        step(0);
    }

    /// Waits until no thread is in the last step.
    fn post(&self, step: Option<Step<'static>>) {
        *spin_for(|| match self.step.try_write() {
            Ok(posted) => Some(posted),
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }) = step;
    }

    fn help(&self, seat: usize) {
        let mut seen = 0;
        while seen != DISMISSED {
            if let Ok(posted) = self.step.try_read() {
                posted.inspect(|step| step(seat));
            }
            seen = spin_for(|| Some(self.steps.load(Acquire)).filter(|&steps| steps != seen));
        }
    }
}

/// Soon yields between attempts, in case the thread that it waits for needs this core.
fn spin_for<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut attempts = 0u64;
    loop {
        match attempt() {
            Some(found) => return found,
            None if attempts < 2000 => std::hint::spin_loop(),
            None => thread::yield_now(),
        }
        attempts += 1;
    }
}

struct OnExit<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnExit<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Work that holds tensors, which only their thread may use.
struct Local<'a> {
    owner: ThreadId,
    work: Mutex<&'a mut dyn FnMut()>,
}

// SAFETY: `run` lets no other thread reach `work`.
unsafe impl Sync for Local<'_> {}

impl Local<'_> {
    fn is_here(&self) -> bool {
        thread::current().id() == self.owner
    }

    fn run(&self) {
        assert!(self.is_here());
        self.work.lock().expect("it runs once")();
    }
}
