//! A fork holds the locks of the whole process, so that its child finds them free and what they
//! guard whole, whatever the other threads were doing.

use std::any::Any;
use std::cell::Cell;

use super::handles;
use crate::base::{log, waits};
use crate::cpu::note_fork;
use crate::device::registry;

thread_local! {
    static HELD: Cell<Option<Box<dyn Any>>> = const { Cell::new(None) };
}

pub(super) fn watch_forks() {
    crate::system::settle_in([hold, release, release_in_child]);
}

/// Whoever holds one of these waits for no other.
extern "C" fn hold() {
    let locks = (
        handles::lock_for_fork(),
        registry::lock_for_fork(),
        log::lock_for_fork(),
        waits::lock_for_fork(),
    );
    _ = HELD.try_with(|held| held.set(Some(Box::new(locks))));
}

extern "C" fn release() {
    _ = HELD.try_with(Cell::take);
}

extern "C" fn release_in_child() {
    release();
    waits::forget_other_threads();
    note_fork();
}
