//! The boundary in both directions: no panic leaves it, and each side keeps its floating-point mode.

use std::any::Any;
use std::cell::{Cell, UnsafeCell};
use std::ffi::{CStr, c_char, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use super::fork::watch_forks;
use super::{PX_OK, PX_STOP, px_status, px_status_name};
use crate::base::{Error, Result, error};
use crate::cpu::{FloatMode, is_helper_thread};

const MESSAGE_BYTES: usize = 1024;

static FIRST_CALL: Once = Once::new();

// Neither has a destructor, so both still work while the thread or the process exits.
thread_local! {
    static MESSAGE: UnsafeCell<[u8; MESSAGE_BYTES]> = const { UnsafeCell::new([0; MESSAGE_BYTES]) };
    static FAILURES: Cell<u64> = const { Cell::new(0) };
    /// The host's mode, while this thread is inside the library.
    static HOST_MODE: Cell<Option<FloatMode>> = const { Cell::new(None) };
}

#[inline(always)]
pub(super) fn guard(function: &str, body: impl FnOnce() -> Result) -> px_status {
    /// Unlike a closure's, its table has no second copy of the body.
    trait Body {
        fn run(&mut self) -> Result;
    }
    impl<F: FnOnce() -> Result> Body for Option<F> {
        fn run(&mut self) -> Result {
            self.take().map_or(Ok(()), |body| body())
        }
    }
    #[inline(never)]
    fn shared(function: &str, body: &mut dyn Body) -> px_status {
        guard_inline(function, || body.run())
    }
    shared(function, &mut Some(body))
}

/// A copy of the guard of its own, for a function whose calls may take only nanoseconds.
#[inline(always)]
pub(super) fn guard_inline(function: &str, body: impl FnOnce() -> Result) -> px_status {
    FIRST_CALL.call_once(settle_in);

    let host_mode = FloatMode::STANDARD.install();
    let slot = HOST_MODE.with(std::ptr::from_ref);
    // SAFETY: it has no destructor, so it lasts as long as this thread. It is looked up only once.
    let slot = unsafe { &*slot };
    let outer = slot.replace(Some(host_mode));
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    slot.set(outer);
    let status = match outcome {
        Ok(Ok(())) => PX_OK,
        Ok(Err(error)) => report(function, &error),
        Err(payload) => report(function, &describe_panic(&*payload)),
    };
    host_mode.restore();
    status
}

fn settle_in() {
    silence_own_panics();
    watch_forks();
}

/// A Rust host that links the library statically shares the hook, so its own panics still print.
fn silence_own_panics() {
    let previous = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if HOST_MODE.get().is_none() && !is_helper_thread() {
            previous(info);
        }
    }));
}

#[cold]
fn describe_panic(payload: &(dyn Any + Send)) -> Error {
    let text = payload
        .downcast_ref::<&str>()
        .copied()
        .or(payload.downcast_ref::<String>().map(String::as_str));
    error!(Internal, "a bug in the library: {}", text.unwrap_or("a panic"))
}

#[cold]
fn report(function: &str, error: &Error) -> px_status {
    let text = format!("{function}: {error}").replace('\0', "\\0");
    let mut message = [0; MESSAGE_BYTES];
    let len = text.floor_char_boundary(MESSAGE_BYTES - 1);
    message[..len].copy_from_slice(&text.as_bytes()[..len]);
    // SAFETY: only this thread reaches its message, and no reference to it is held.
    MESSAGE.with(|slot| unsafe { slot.get().write(message) });
    FAILURES.set(FAILURES.get() + 1);
    error.kind() as px_status
}

pub(super) fn last_message() -> *const c_char {
    MESSAGE.with(|slot| slot.get().cast_const().cast())
}

/// Runs the host's code in the host's floating-point mode.
pub(super) fn as_host<R>(callback: impl FnOnce() -> R) -> R {
    let host_mode = HOST_MODE.take();
    host_mode.map(FloatMode::install);
    let result = callback();
    if host_mode.is_some() {
        FloatMode::STANDARD.install();
    }
    HOST_MODE.set(host_mode);
    result
}

/// Runs a callback. If it fails after a call of its own failed, that call's message is passed on.
pub(super) fn call_back(name: &str, callback: impl FnOnce() -> px_status) -> Result {
    let failures = FAILURES.get();
    let status = as_host(callback);
    if status == PX_OK {
        return Ok(());
    }
    // SAFETY: both are terminated strings that outlive this function.
    let [status_name, cause] = [px_status_name(status), last_message()]
        .map(|text| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    let cause = if FAILURES.get() == failures { String::new() } else { format!(", after {cause}") };
    Err(error!(Callback, "the {name} callback returned {status} ({status_name}){cause}"))
}

/// [`call_back`] for a callback that may return `PX_STOP`. Says whether to go on.
pub(super) fn report_to(name: &str, callback: impl FnOnce() -> px_status) -> Result<bool> {
    let mut goes_on = true;
    call_back(name, || {
        let status = callback();
        goes_on = status != PX_STOP;
        if goes_on { status } else { PX_OK }
    })?;
    Ok(goes_on)
}

/// The host's `void *user`. Whether it may cross threads is the host's concern.
#[derive(Clone, Copy)]
pub(super) struct User(usize);

impl User {
    pub(super) fn new(pointer: *mut c_void) -> Self {
        Self(pointer as usize)
    }

    pub(super) fn pointer(self) -> *mut c_void {
        self.0 as *mut c_void
    }
}
