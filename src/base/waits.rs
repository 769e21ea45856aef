//! What each thread waits for: a turn, or a callback's return. Callbacks take turns in any order,
//! and may wait for the host's other threads, so only this can tell a deadlock from a queue.

use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Global, Result, ensure};

/// What a callback itself waits for cannot be seen, so after this long its turn is given up on.
const PATIENCE: Duration = Duration::from_secs(10);
const REVIEW: Duration = Duration::from_millis(50);

type Thread = usize;

enum Wait {
    Turn(Holder),
    /// Called from within so many others.
    Callback {
        since: Instant,
        depth: usize,
    },
}

/// A thread's last entry is its present wait.
static WAITS: Global<Vec<(Thread, Wait)>> = Global::new(Vec::new());

thread_local! {
    /// The callbacks that this thread is within. Its address stands for the thread.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
}

#[inline]
fn this_thread() -> Thread {
    DEPTH.with(|depth| std::ptr::from_ref(depth).addr())
}

/// The thread that has a turn, or 0, and its depth when it took it. They are read under the lock of
/// [`WAITS`], which orders them with that thread's own waits.
#[derive(Clone, Default)]
pub struct Holder(Arc<[AtomicUsize; 2]>);

/// Dropped before the turn is given up.
pub struct Claim<'a>(&'a AtomicUsize, Thread);

impl Holder {
    #[inline]
    pub fn claim(&self) -> Claim<'_> {
        let ([thread, depth], outer) = (&*self.0, self.thread());
        if outer == 0 {
            depth.store(DEPTH.get(), Relaxed);
        }
        thread.store(this_thread(), Relaxed);
        Claim(thread, outer)
    }

    #[inline]
    fn thread(&self) -> Thread {
        self.0[0].load(Relaxed)
    }
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(self.1, Relaxed);
    }
}

fn leave(waits: &mut Vec<(Thread, Wait)>) {
    if let Some(own) = waits.iter().rposition(|(thread, _)| *thread == this_thread()) {
        waits.remove(own);
    }
}

/// Runs the host's code, which does not unwind.
pub fn for_callback<R>(callback: impl FnOnce() -> R) -> R {
    #[inline(never)]
    fn enter() {
        let (since, depth) = (Instant::now(), DEPTH.replace(DEPTH.get() + 1));
        WAITS.write().push((this_thread(), Wait::Callback { since, depth }));
    }
    enter();
    let result = callback();
    DEPTH.set(DEPTH.get() - 1);
    leave(&mut WAITS.write());
    result
}

/// Tries for a turn again and again, each time for so long, unless it might never come.
#[cold]
pub fn for_turn(owner: &str, holder: &Holder, attempt: &mut dyn FnMut(Duration) -> bool) -> Result {
    // Nearly every wait is over by then.
    if attempt(REVIEW) {
        return Ok(());
    }
    WAITS.write().push((this_thread(), Wait::Turn(holder.clone())));
    loop {
        let has_turn = attempt(REVIEW);
        // Under one lock, so that only one thread of a ring gives up.
        let mut waits = WAITS.write();
        let outlook = if has_turn { Ok(()) } else { review(owner, holder, &waits) };
        if has_turn || outlook.is_err() {
            leave(&mut waits);
            return outlook;
        }
    }
}

fn review(owner: &str, holder: &Holder, waits: &[(Thread, Wait)]) -> Result {
    let wait_of = |thread| waits.iter().rfind(|(own, _)| *own == thread).map(|(_, wait)| wait);
    let mut thread = holder.thread();
    // A turn that a callback took for a call of its own ends before the callback does.
    let is_overdue = matches!(wait_of(thread), Some(&Wait::Callback { since, depth })
        if depth >= holder.0[1].load(Relaxed) && since.elapsed() > PATIENCE);
    ensure!(
        !is_overdue,
        Busy,
        "the {owner} is in use by a call whose callback has run for {PATIENCE:?}, and may be waiting for this thread"
    );
    // The chain may lead into a ring of other threads.
    for _ in waits {
        let Some(Wait::Turn(next)) = wait_of(thread) else { break };
        thread = next.thread();
        ensure!(
            thread != this_thread(),
            Busy,
            "the {owner} is in use by another thread, which waits for something that this one has"
        );
    }
    Ok(())
}

pub fn lock_for_fork() -> impl Any {
    WAITS.write()
}

/// In the child of a fork, whose new threads may get the addresses of those that it lacks.
pub fn forget_other_threads() {
    WAITS.write().retain(|(thread, _)| *thread == this_thread());
}
