use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::Arc;

use super::guard::{User, as_host, guard, last_message};
use crate::base::log::{self, Sink};

/// PX_OK or a PX_ERROR_ constant.
pub type px_status = i32;

pub const PX_OK: px_status = 0;
/// NULL, an unknown constant or flag, or a number outside its range.
pub const PX_ERROR_ARGUMENT: px_status = 1;
/// A handle that has been freed, is of another kind, or never was one.
pub const PX_ERROR_HANDLE: px_status = 2;
pub const PX_ERROR_SHAPE: px_status = 3;
pub const PX_ERROR_DTYPE: px_status = 4;
/// An operand belongs to another device.
pub const PX_ERROR_WRONG_DEVICE: px_status = 5;
/// A view reaches outside its buffer.
pub const PX_ERROR_BOUNDS: px_status = 6;
/// An output overlaps itself or another operand.
pub const PX_ERROR_OVERLAP: px_status = 7;
pub const PX_ERROR_OUT_OF_MEMORY: px_status = 8;
/// The request is valid, but this device, processor or version cannot do it.
pub const PX_ERROR_UNSUPPORTED: px_status = 9;
/// The device or its back end is not there.
pub const PX_ERROR_UNAVAILABLE: px_status = 10;
/// A fault in the values: a bad index, an integer zero divisor, a loss or gradient that is not
/// finite. Outputs are unspecified, no update is applied, and the device goes on working.
pub const PX_ERROR_DATA: px_status = 11;
/// The system could not read or write a file.
pub const PX_ERROR_IO: px_status = 12;
/// A file is damaged, or of another format.
pub const PX_ERROR_FORMAT: px_status = 13;
/// No op, parameter or entry has that name.
pub const PX_ERROR_NOT_FOUND: px_status = 14;
/// The call does not fit what came before it.
pub const PX_ERROR_STATE: px_status = 15;
/// The object is in a fit, or in the call that this callback came from; or waiting for it could
/// deadlock, as when its call has been in a callback for 10 seconds.
pub const PX_ERROR_BUSY: px_status = 16;
/// A callback failed; the message has its status.
pub const PX_ERROR_CALLBACK: px_status = 17;
/// A vendor's driver or library failed; the message has its code.
pub const PX_ERROR_BACKEND: px_status = 18;
/// The device no longer works, and every later call on it says so.
pub const PX_ERROR_DEVICE_LOST: px_status = 19;
/// A bug in the library.
pub const PX_ERROR_INTERNAL: px_status = 20;
/// Not an error, and never returned by the library: a callback ends a fit or a generation with it.
pub const PX_STOP: px_status = -1;

const NAMES: [&CStr; 21] = [
    c"PX_OK",
    c"PX_ERROR_ARGUMENT",
    c"PX_ERROR_HANDLE",
    c"PX_ERROR_SHAPE",
    c"PX_ERROR_DTYPE",
    c"PX_ERROR_WRONG_DEVICE",
    c"PX_ERROR_BOUNDS",
    c"PX_ERROR_OVERLAP",
    c"PX_ERROR_OUT_OF_MEMORY",
    c"PX_ERROR_UNSUPPORTED",
    c"PX_ERROR_UNAVAILABLE",
    c"PX_ERROR_DATA",
    c"PX_ERROR_IO",
    c"PX_ERROR_FORMAT",
    c"PX_ERROR_NOT_FOUND",
    c"PX_ERROR_STATE",
    c"PX_ERROR_BUSY",
    c"PX_ERROR_CALLBACK",
    c"PX_ERROR_BACKEND",
    c"PX_ERROR_DEVICE_LOST",
    c"PX_ERROR_INTERNAL",
];

/// 0 or 1; any other value is refused.
pub type px_bool = u32;

/// A PX_LOG_ constant.
pub type px_log_level = u32;

pub const PX_LOG_WARNING: px_log_level = 0;
pub const PX_LOG_INFO: px_log_level = 1;

/// May run on any thread, and must not call the library. The message lasts for the call.
pub type px_log_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, level: px_log_level, message: *const c_char)>;

/// Describes this thread's last failure in UTF-8, or is empty if it had none. The text lasts until
/// the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn px_last_error() -> *const c_char {
    last_message()
}

/// The name of a status's constant, or "unknown status", in static storage.
#[unsafe(no_mangle)]
pub extern "C" fn px_status_name(status: px_status) -> *const c_char {
    let other = if status == PX_STOP { c"PX_STOP" } else { c"unknown status" };
    NAMES.get(status as usize).copied().unwrap_or(other).as_ptr()
}

/// Sends the library's notes to `callback`, or with NULL nowhere, as at the start. A note that
/// another thread has begun may still reach the old callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_set_log_callback(
    callback: px_log_callback,
    user: *mut c_void,
) -> px_status {
    guard("px_set_log_callback", || {
        let user = User::new(user);
        log::set_sink(callback.map(|callback| -> Sink {
            Arc::new(move |level, message| {
                let message = CString::new(message).unwrap_or_default();
                // SAFETY: the host gave this function for these arguments.
                as_host(|| unsafe {
                    callback(user.pointer(), level as px_log_level, message.as_ptr())
                });
            })
        }));
        Ok(())
    })
}
