//! A device's threads. The caller works too and never waits for a helper to wake. A woken helper
//! keeps watching for the next op for a moment, because waking it again costs more than most ops.

use std::cell::Cell;
use std::num::NonZero;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::FloatMode;
use crate::base::log::{Level, log};

/// How long a helper watches for more work before it goes back to sleep in the pool.
const WATCH: Duration = Duration::from_micros(200);

/// See [`Team::for_cores`].
const PLANNED_THREADS: usize = 8;

/// `Board::state` counts the helpers inside the job below this bit, and the jobs above it.
const OPEN: u64 = 1 << 16;
const NEXT_JOB: u64 = OPEN << 1;

/// Takes the task's number, and the slot of the thread, which no other running task has.
type Task<'a> = &'a (dyn Fn(usize, usize) + Sync);

thread_local! {
    static IS_HELPER: Cell<bool> = const { Cell::new(false) };
}

pub fn is_helper_thread() -> bool {
    IS_HELPER.get()
}

/// Changes in the child of a `fork`, which inherits no threads.
static FORKS: AtomicU64 = AtomicU64::new(0);

pub fn note_fork() {
    FORKS.fetch_add(1, Relaxed);
}

pub struct Team {
    /// The number of threads for which the work is divided.
    threads: usize,
    /// The number of threads that do it, which may be fewer.
    workers: usize,
    helpers: Option<Helpers>,
}

struct Helpers {
    pool: ThreadPool,
    board: Arc<Board>,
    forks: u64,
}

/// Each thread starts on its own share of the tasks, which tends to be the memory that it worked
/// on in the op before, and then takes from the others.
#[derive(Default)]
#[repr(align(128))]
struct Share {
    next: AtomicUsize,
    end: AtomicUsize,
}

/// How the tasks of a job are dealt out to the threads at its start.
#[derive(Clone, Copy)]
pub struct Shares {
    tasks: usize,
    sharers: usize,
}

impl Shares {
    fn new(tasks: usize, threads: usize) -> Self {
        Self { tasks, sharers: tasks.min(threads).max(1) }
    }

    fn start(&self, slot: usize) -> usize {
        (self.tasks * slot / self.sharers).min(self.tasks)
    }

    /// The task that the same thread probably takes next. Prefetching for another thread's task would
    /// force that thread to take the cache lines back before it could write them.
    pub fn after(&self, task: usize) -> Option<usize> {
        let first_later_slot = ((task + 1) * self.sharers).div_ceil(self.tasks);
        (self.start(first_later_slot) != task + 1).then_some(task + 1)
    }
}

struct Board {
    state: AtomicU64,
    task: AtomicPtr<Task<'static>>,
    shares: Box<[Share]>,
    awake: AtomicUsize,
    panicked: AtomicBool,
}

impl Team {
    pub fn new(threads: usize) -> Self {
        Self { threads, workers: threads, helpers: None }
    }

    /// Many more threads than cores would only take time from each other, so then one is started for
    /// each core. A few more are still planned for, so that a small machine can check that their
    /// number changes no result.
    pub fn for_cores(threads: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(threads, NonZero::get);
        let workers = if threads <= cores + 1 { threads } else { cores };
        Self { threads: threads.min(workers.max(PLANNED_THREADS)), workers, helpers: None }
    }

    pub fn threads(&self) -> usize {
        self.threads
    }

    /// The slots that so many tasks are given.
    pub fn slots_for(&self, count: usize) -> usize {
        count.min(self.threads)
    }

    pub fn shares(&self, count: usize) -> Shares {
        Shares::new(count, self.workers)
    }

    /// Runs tasks `0..count` and returns when all are done.
    pub fn run(&mut self, count: usize, task: Task) {
        let is_few = count < self.threads;
        match (count > 1).then(|| self.helpers()).flatten() {
            Some(helpers) if is_few => helpers.run(count, &|index, _| task(index, index)),
            Some(helpers) => helpers.run(count, task),
            None => (0..count).for_each(|index| task(index, 0)),
        }
    }

    /// Runs `own` on the calling thread and `other` on a helper, or without one first.
    pub fn beside(&mut self, own: &mut dyn FnMut(), other: &mut (dyn FnMut() + Send)) {
        let Some(helpers) = self.helpers() else {
            other();
            return own();
        };
        helpers.pool.in_place_scope(|scope| {
            scope.spawn(|_| other());
            own();
        });
    }

    /// Starts the threads on first use.
    fn helpers(&mut self) -> Option<&Helpers> {
        self.forget_if_forked();
        if self.helpers.is_none() && self.workers > 1 {
            match Helpers::start(self.workers) {
                Ok(helpers) => self.helpers = Some(helpers),
                Err(error) => {
                    log(
                        Level::Warning,
                        format_args!("cannot start threads, so one does all the work: {error}"),
                    );
                    (self.threads, self.workers) = (1, 1);
                }
            }
        }
        self.helpers.as_ref()
    }

    /// Dropping an inherited pool would wait on locks that its lost threads may hold.
    fn forget_if_forked(&mut self) {
        std::mem::forget(self.helpers.take_if(|helpers| helpers.forks != FORKS.load(Relaxed)));
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        self.forget_if_forked();
    }
}

impl Helpers {
    fn start(threads: usize) -> Result<Self, rayon::ThreadPoolBuildError> {
        let pool = ThreadPoolBuilder::new()
            .num_threads(threads - 1)
            .thread_name(|index| format!("pulsatrix-{index}"))
            .start_handler(|_| {
                IS_HELPER.set(true);
                FloatMode::STANDARD.install();
            })
            .build()?;
        let board = Board {
            state: AtomicU64::new(0),
            task: AtomicPtr::default(),
            shares: (0..threads).map(|_| Share::default()).collect(),
            awake: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
        };
        Ok(Self { pool, board: Arc::new(board), forks: FORKS.load(Relaxed) })
    }

    fn run(&self, count: usize, task: Task) {
        let board = &*self.board;
        let shares = Shares::new(count, board.shares.len());
        for (slot, share) in board.shares.iter().enumerate() {
            share.next.store(shares.start(slot), Relaxed);
            share.end.store(shares.start(slot + 1), Relaxed);
        }
        board.task.store(std::ptr::from_ref(&task).cast_mut().cast(), Relaxed);
        board.state.fetch_add(NEXT_JOB | OPEN, Release);
        for _ in board.awake.load(Relaxed)..shares.sharers - 1 {
            board.awake.fetch_add(1, Relaxed);
            let board = Arc::clone(&self.board);
            self.pool.spawn(move || board.watch());
        }

        board.work(task, 0);

        board.state.fetch_and(!OPEN, AcqRel);
        let mut rounds = 0;
        while !board.state.load(Acquire).is_multiple_of(OPEN) {
            pause(&mut rounds);
        }
        if board.panicked.swap(false, Relaxed) {
            resume_unwind(Box::new("a kernel panicked"));
        }
    }
}

impl Board {
    fn watch(&self) {
        let slot = rayon::current_thread_index().map_or(0, |index| index + 1);
        let (mut last_job, mut idle_since, mut rounds) = (0, Instant::now(), 0);
        loop {
            let state = self.state.load(Relaxed);
            if state & OPEN == 0 || state / NEXT_JOB == last_job {
                if pause(&mut rounds) && idle_since.elapsed() > WATCH {
                    self.awake.fetch_sub(1, Relaxed);
                    return;
                }
            } else if self.state.compare_exchange_weak(state, state + 1, Acquire, Relaxed).is_ok() {
                // SAFETY: the job was open when this thread entered it, and the caller, whose stack
                // holds the task, waits until every thread that entered has left.
                self.work(unsafe { *self.task.load(Relaxed) }, slot);
                self.state.fetch_sub(1, Release);
                (last_job, idle_since, rounds) = (state / NEXT_JOB, Instant::now(), 0);
            }
        }
    }

    fn work(&self, task: Task, slot: usize) {
        let (before, after) = self.shares.split_at(slot);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            for share in after.iter().chain(before) {
                let end = share.end.load(Relaxed);
                while share.next.load(Relaxed) < end {
                    let index = share.next.fetch_add(1, Relaxed);
                    if index < end {
                        task(index, slot);
                    }
                }
            }
        }));
        if outcome.is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

/// Spins, and now and then gives up the core, in case there are more threads than cores. Says
/// whether it did.
fn pause(rounds: &mut u32) -> bool {
    *rounds = rounds.wrapping_add(1);
    let yields = rounds.is_multiple_of(256);
    if yields {
        std::thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    yields
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_has_a_successor_unless_it_ends_a_share() {
        for (tasks, threads) in (1..40).flat_map(|tasks| (1..10).map(move |own| (tasks, own))) {
            let shares = Shares::new(tasks, threads);
            let ends: Vec<_> = (1..=threads).map(|slot| shares.start(slot)).collect();
            for task in 0..tasks {
                let expected = Some(task + 1).filter(|next| !ends.contains(next));
                assert_eq!(shares.after(task), expected, "{tasks} tasks on {threads} threads");
            }
        }
    }
}
