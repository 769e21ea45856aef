//! The lock that each thread waits for. Callbacks take locks in any order, so only this can tell a
//! deadlock from a queue. A wait that is merely long is never given up.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::{Global, Result, ensure};

/// How often a waiting thread looks for a deadlock.
const REVIEW: Duration = Duration::from_millis(50);

type Thread = usize;

static WAITS: Global<Vec<(Thread, Holder)>> = Global::new(Vec::new());

thread_local! {
    /// Its address stands for the thread.
    static MARK: u8 = const { 0 };
}

#[inline]
fn this_thread() -> Thread {
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

/// The thread that holds a lock, or 0. It is read under the lock of [`WAITS`], which orders it with
/// that thread's own waits.
#[derive(Clone, Default)]
pub struct Holder(Arc<AtomicUsize>);

/// Dropped before the lock is given up.
pub struct Claim<'a>(&'a AtomicUsize, Thread);

impl Holder {
    #[inline]
    pub fn claim(&self) -> Claim<'_> {
        let outer = self.thread();
        self.0.store(this_thread(), Relaxed);
        Claim(&self.0, outer)
    }

    #[inline]
    fn thread(&self) -> Thread {
        self.0.load(Relaxed)
    }
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.store(self.1, Relaxed);
    }
}

/// Tries for a lock again and again, each time for so long, unless it can never come.
#[cold]
pub fn for_lock(owner: &str, holder: &Holder, attempt: &mut dyn FnMut(Duration) -> bool) -> Result {
    // Nearly every wait is over by then.
    if attempt(REVIEW) {
        return Ok(());
    }
    WAITS.write().push((this_thread(), holder.clone()));
    loop {
        let has_lock = attempt(REVIEW);
        // Under one lock, so that only one thread of a ring gives up.
        let mut waits = WAITS.write();
        let outlook = if has_lock { Ok(()) } else { review(owner, holder, &waits) };
        if has_lock || outlook.is_err() {
            waits.retain(|(thread, _)| *thread != this_thread());
            return outlook;
        }
    }
}

fn review(owner: &str, holder: &Holder, waits: &[(Thread, Holder)]) -> Result {
    let mut thread = holder.thread();
    // The chain may lead into a ring of other threads.
    for _ in waits {
        let Some((_, next)) = waits.iter().find(|(own, _)| *own == thread) else { break };
        thread = next.thread();
        ensure!(
            thread != this_thread(),
            Busy,
            "the {owner} is in use by another thread that is waiting for this one, so waiting would deadlock"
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
