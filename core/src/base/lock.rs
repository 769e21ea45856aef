use std::cell::RefCell;

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::waits::{self, Holder};
use super::{Result, error};

/// A lock around an object's state. It is fair, so a loop of steps starves no other thread. Callbacks
/// may run while it is held, so a wait that can never end returns an error instead.
pub struct Lock<T> {
    owner: &'static str,
    holder: Holder,
    state: ReentrantMutex<RefCell<T>>,
}

impl<T> Lock<T> {
    pub fn new(owner: &'static str, state: T) -> Self {
        Self { owner, holder: Holder::default(), state: ReentrantMutex::new(RefCell::new(state)) }
    }

    #[inline]
    pub fn take<R>(&self, work: impl FnOnce(&mut T) -> Result<R>) -> Result<R> {
        self.lock(|state| {
            let mut state = state.try_borrow_mut().map_err(|_| {
                let owner = self.owner;
                error!(Busy, "the {owner} is in use by the call that invoked this callback")
            })?;
            work(&mut state)
        })
    }

    /// [`Self::take`], unless that would wait or fail. `work` neither waits nor calls the host.
    #[inline]
    pub fn try_take<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let guard = self.state.try_lock()?;
        let mut state = guard.try_borrow_mut().ok()?;
        Some(work(&mut state))
    }

    /// Keeps other threads out while `work` takes the lock several times.
    pub fn hold<R>(&self, work: impl FnOnce() -> Result<R>) -> Result<R> {
        self.lock(|_| work())
    }

    #[inline(always)]
    fn lock<R>(&self, work: impl FnOnce(&RefCell<T>) -> Result<R>) -> Result<R> {
        let guard = match self.state.try_lock() {
            Some(guard) => guard,
            None => self.wait()?,
        };
        let _claim = self.holder.claim();
        work(&guard)
    }

    #[cold]
    fn wait(&self) -> Result<ReentrantMutexGuard<'_, RefCell<T>>> {
        waits::for_lock(self.owner, &self.holder, || self.state.lock())
    }

    /// Takes two distinct locks, always in the same order, so that opposite calls cannot deadlock.
    pub fn take_both<R>(
        &self,
        other: &Self,
        work: impl FnOnce(&mut T, &mut T) -> Result<R>,
    ) -> Result<R> {
        if std::ptr::from_ref(self) < std::ptr::from_ref(other) {
            self.take(|own| other.take(|theirs| work(own, theirs)))
        } else {
            other.take(|theirs| self.take(|own| work(own, theirs)))
        }
    }
}
