//! The thread pool. Workers spin briefly between kernels and then park, so an idle process uses no CPU.

use crate::error::Result;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*};
use std::sync::{LazyLock, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// Long enough to bridge the gap between two kernels or two calls.
const SPIN: Duration = Duration::from_micros(200);
const MAX_THREADS: usize = 256;

/// The number of threads that the program has set, or 0.
static ASKED: AtomicUsize = AtomicUsize::new(0);
static CORE_LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

/// The number of threads that share a kernel on the CPU: what [`set_num_threads`] has said, or else the environment
/// variable `SPORECAST_THREADS`, or else one for each core.
#[inline]
pub fn num_threads() -> usize {
    static DEFAULTS: LazyLock<(Option<NonZero<usize>>, usize)> = LazyLock::new(|| {
        let named = std::env::var("SPORECAST_THREADS").ok().and_then(|count| count.parse().ok());
        (named, thread::available_parallelism().map_or(1, usize::from))
    });
    if crate::platform::IS_BARE {
        return 1;
    }
    let (named, cores) = *DEFAULTS;
    let asked = NonZero::new(ASKED.load(Relaxed)).or(named);
    asked.map_or_else(|| cores.min(CORE_LIMIT.load(Relaxed)), NonZero::get).min(MAX_THREADS)
}

/// Sets the number of threads that share a kernel on the CPU, the calling one included, for the whole process and from the
/// next operation on. It is at most 256, and 0 brings back the default.
///
/// ```
/// sporecast::set_num_threads(1);
/// assert_eq!(sporecast::num_threads(), 1);
/// ```
pub fn set_num_threads(threads: usize) {
    ASKED.store(threads, Relaxed);
}

/// Says that other processes need all of the machine's cores but so many.
#[cfg(feature = "mpi")]
pub(crate) fn limit_threads(cores: usize) {
    CORE_LIMIT.store(cores.max(1), Relaxed);
}

/// How many tasks to cut a kernel into, when less than `grain` of its `work` is not worth handing to another thread.
#[inline(never)]
pub(crate) fn tasks_for(work: usize, grain: usize) -> usize {
    (work / grain).clamp(1, num_threads())
}

/// The part of `0..len` that task `task` of `tasks` takes.
#[inline(never)]
pub(crate) fn share(len: usize, task: usize, tasks: usize) -> std::ops::Range<usize> {
    let edge = |task: usize| len / tasks * task + task.min(len % tasks);
    edge(task)..edge(task + 1)
}

/// Calls `task` with each of `0..tasks` and waits for them all.
///
/// Each thread starts on its own [`share`], so kernels that split their rows alike find them in their own cache, and
/// then helps the others. While the pool serves another caller, this one runs its tasks itself; results must
/// therefore depend on `tasks` alone, never on which thread ran what.
pub(crate) fn run(tasks: usize, task: &(dyn Fn(usize) + Sync)) {
    let threads = if tasks <= 1 { 1 } else { num_threads().min(tasks) };
    if threads == 1 || POOL.taken.swap(true, Acquire) {
        return (0..tasks).for_each(task);
    }
    let job = Job { task, tasks, threads, panicked: AtomicBool::new(false) };
    for (thread, cursor) in POOL.cursors[..threads].iter().enumerate() {
        cursor.0.store(share(tasks, thread, threads).start, Relaxed);
    }
    POOL.job.store(std::ptr::from_ref(&job).cast_mut().cast(), SeqCst);
    POOL.round.fetch_add(1, SeqCst);
    // Waking a thread that is awake costs one atomic operation.
    workers(threads).for_each(Thread::unpark);
    job.work(0);
    POOL.job.store(std::ptr::null_mut(), SeqCst);
    let mut spins = 0u32;
    while POOL.inside.0.load(SeqCst) != 0 {
        spins = spins.saturating_add(1);
        if spins < 1 << 12 { std::hint::spin_loop() } else { thread::yield_now() }
    }
    POOL.taken.store(false, Release);
    if job.panicked.load(Relaxed) {
        resume_unwind(Box::new("a kernel panicked"));
    }
}

/// As [`run`], for tasks that can fail. Returns the error of one that did.
pub(crate) fn try_run(tasks: usize, task: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    if tasks == 1 {
        return task(0);
    }
    let failure = OnceLock::new();
    run(tasks, &|index| _ = task(index).map_err(|error| failure.set(error)));
    failure.into_inner().map_or(Ok(()), Err)
}

#[repr(align(64))]
struct Line(AtomicUsize);

struct Pool {
    taken: AtomicBool,
    job: AtomicPtr<Job<'static>>,
    /// Counts jobs, so that a worker can tell when there is a new one.
    round: AtomicUsize,
    /// The workers that may be looking at the job.
    inside: Line,
    /// For each thread, the next task of its share.
    cursors: [Line; MAX_THREADS],
}

static POOL: Pool = Pool {
    taken: AtomicBool::new(false),
    job: AtomicPtr::new(std::ptr::null_mut()),
    round: AtomicUsize::new(0),
    inside: Line(AtomicUsize::new(0)),
    cursors: [const { Line(AtomicUsize::new(0)) }; MAX_THREADS],
};

struct Job<'a> {
    task: &'a (dyn Fn(usize) + Sync),
    tasks: usize,
    threads: usize,
    panicked: AtomicBool,
}

impl Job<'_> {
    fn work(&self, thread: usize) {
        let drain = || {
            for owner in (thread..self.threads).chain(0..thread) {
                let (cursor, end) = (&POOL.cursors[owner].0, share(self.tasks, owner, self.threads).end);
                while let Ok(task) = cursor.fetch_update(Relaxed, Relaxed, |task| (task < end).then_some(task + 1)) {
                    (self.task)(task);
                }
            }
        };
        if thread < self.threads && catch_unwind(AssertUnwindSafe(drain)).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// The workers for a job of so many threads, as far as the system lets us start them. The caller does the share of any
/// that are missing.
fn workers(threads: usize) -> impl Iterator<Item = &'static Thread> {
    static WORKERS: [OnceLock<Option<Thread>>; MAX_THREADS] = [const { OnceLock::new() }; MAX_THREADS];
    let start = |thread| thread::Builder::new().name(format!("sporecast-{thread}")).spawn(move || serve(thread)).ok();
    (1..threads).filter_map(move |thread| {
        WORKERS[thread].get_or_init(|| start(thread).map(|handle| handle.thread().clone())).as_ref()
    })
}

fn serve(thread: usize) {
    let mut seen = 0;
    loop {
        seen = next_round(seen, thread);
        POOL.inside.0.fetch_add(1, SeqCst);
        // SAFETY: `run` clears the pointer and then waits for `inside` to reach zero before the job goes away.
        if let Some(job) = unsafe { POOL.job.load(SeqCst).as_ref() } {
            job.work(thread);
        }
        POOL.inside.0.fetch_sub(1, SeqCst);
    }
}

fn next_round(seen: usize, thread: usize) -> usize {
    let mut deadline = Instant::now() + SPIN;
    loop {
        // One that is no longer wanted would otherwise spin along with every job.
        if thread >= num_threads() {
            thread::park();
        }
        for _ in 0..64 {
            match POOL.round.load(SeqCst) {
                round if round == seen => std::hint::spin_loop(),
                round => return round,
            }
        }
        if Instant::now() > deadline {
            thread::park();
            deadline = Instant::now() + SPIN;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once_for_callers_side_by_side_and_nested() {
        let exercise = || {
            for tasks in (0..40).cycle().take(400) {
                let counts: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
                run(tasks, &|task| run(3, &|_| _ = counts[task].fetch_add(1, Relaxed)));
                assert!(counts.iter().all(|count| count.load(Relaxed) == 3));
            }
        };
        thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(exercise)));
    }
}
