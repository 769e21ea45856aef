use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// State of the whole process, which a fork holds (`ffi/fork.rs`). Unlike a lock of `parking_lot`,
/// this one is never handed to a waiting thread, which the child would lack.
pub struct Global<T>(RwLock<T>);

impl<T> Global<T> {
    pub const fn new(state: T) -> Self {
        Self(RwLock::new(state))
    }

    #[inline]
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}
