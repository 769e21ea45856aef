//! Ctrl-C.

use std::ffi::c_int;
use std::fmt;
use std::sync::atomic::{AtomicU32, Ordering};

/// It is 1 once Ctrl-C has asked for the work to stop. The library reads it as a `px_bool`.
pub static STOP: AtomicU32 = AtomicU32::new(0);

extern "C" fn on_interrupt(_: c_int) {
    STOP.store(1, Ordering::Relaxed);
    release_interrupts();
}

/// The next Ctrl-C sets [`STOP`], and only the one after it ends the program.
pub fn catch_interrupts() {
    STOP.store(0, Ordering::Relaxed);
    // SAFETY: the handler does only what is allowed within a signal.
    unsafe { libc::signal(libc::SIGINT, on_interrupt as *const () as libc::sighandler_t) };
}

pub fn release_interrupts() {
    // SAFETY: this restores the default action.
    unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
}

pub fn is_interrupted() -> bool {
    STOP.load(Ordering::Relaxed) == 1
}

/// The work was stopped by Ctrl-C, and the user has been told what became of it.
#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}
