//! Records the lock that each thread waits for. Callbacks take locks in any order, so no lock order can
//! prevent a deadlock, and a timeout could not tell one from a long wait.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{Global, Result, ensure};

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

/// Runs `lock`, which blocks, unless the holder is waiting for this thread, directly or through others.
/// The last thread to join such a cycle always sees it, so no cycle is ever recorded.
#[cold]
pub fn for_lock<G>(owner: &str, holder: &Holder, lock: impl FnOnce() -> G) -> Result<G> {
    let mut waits = WAITS.write();
    let mut thread = holder.thread();
    while let Some((_, next)) = waits.iter().find(|(own, _)| *own == thread) {
        thread = next.thread();
        ensure!(
            thread != this_thread(),
            Busy,
            "the {owner} is in use by another thread that is waiting for this one, so waiting would deadlock"
        );
    }
    waits.push((this_thread(), holder.clone()));
    drop(waits);
    let guard = lock();
    WAITS.write().retain(|(thread, _)| *thread != this_thread());
    Ok(guard)
}

pub fn lock_for_fork() -> impl Any {
    WAITS.write()
}

/// In the child of a fork, whose new threads may get the addresses of those that it lacks.
pub fn forget_other_threads() {
    WAITS.write().retain(|(thread, _)| *thread == this_thread());
}
