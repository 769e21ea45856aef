use std::ffi::{CStr, CString, c_char, c_void};
use std::sync::Arc;

use super::guard::{User, as_host, guard, last_message};
use crate::base::log::{self, Sink};

/// The result of a call: PX_OK or a PX_ERROR_ constant.
pub type px_status = i32;

/// The call succeeded.
pub const PX_OK: px_status = 0;
/// An argument is NULL, an unknown constant or flag, or a number outside its range.
pub const PX_ERROR_ARGUMENT: px_status = 1;
/// A handle has been freed, is of the wrong type, or was never valid.
pub const PX_ERROR_HANDLE: px_status = 2;
/// A tensor has a shape that the call does not accept.
pub const PX_ERROR_SHAPE: px_status = 3;
/// A tensor has a dtype that the call does not accept.
pub const PX_ERROR_DTYPE: px_status = 4;
/// An operand belongs to another device.
pub const PX_ERROR_WRONG_DEVICE: px_status = 5;
/// A view reaches outside its buffer.
pub const PX_ERROR_BOUNDS: px_status = 6;
/// An output overlaps itself or another operand.
pub const PX_ERROR_OVERLAP: px_status = 7;
/// The host or the device has too little free memory.
pub const PX_ERROR_OUT_OF_MEMORY: px_status = 8;
/// The request is valid, but this device, processor or library version does not support it.
pub const PX_ERROR_UNSUPPORTED: px_status = 9;
/// The device or its back end is not available.
pub const PX_ERROR_UNAVAILABLE: px_status = 10;
/// The data is invalid: for example, an index is out of range, an integer is divided by zero, or a
/// loss or gradient is not finite. The outputs are unspecified, no update is applied, and the device
/// remains usable.
pub const PX_ERROR_DATA: px_status = 11;
/// The operating system could not read or write a file.
pub const PX_ERROR_IO: px_status = 12;
/// A file is damaged or has the wrong format.
pub const PX_ERROR_FORMAT: px_status = 13;
/// No op, parameter or entry has the given name.
pub const PX_ERROR_NOT_FOUND: px_status = 14;
/// The call is not valid in the state that earlier calls have left.
pub const PX_ERROR_STATE: px_status = 15;
/// The object is in use by a fit, or by the call that invoked the current callback. This error also
/// occurs if waiting for the object could deadlock, for example when the call that has locked it has
/// been in a callback for 10 seconds.
pub const PX_ERROR_BUSY: px_status = 16;
/// A callback failed. The error message includes the status that it returned.
pub const PX_ERROR_CALLBACK: px_status = 17;
/// A vendor's driver or library failed. The error message includes the vendor's error code.
pub const PX_ERROR_BACKEND: px_status = 18;
/// The device has stopped working. Every later call on the device reports this error.
pub const PX_ERROR_DEVICE_LOST: px_status = 19;
/// The library has an internal bug.
pub const PX_ERROR_INTERNAL: px_status = 20;
/// A callback returns this status to end a fit or a generation early. It is not an error, and the
/// library never returns it.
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

/// A boolean, which is 0 or 1. Any other value is an error.
pub type px_bool = u32;

/// The severity of a log message: a PX_LOG_ constant.
pub type px_log_level = u32;

pub const PX_LOG_WARNING: px_log_level = 0;
pub const PX_LOG_INFO: px_log_level = 1;

/// Receives a log message. The callback may run on any thread, and must not call the library.
/// `message` is valid until the callback returns.
pub type px_log_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, level: px_log_level, message: *const c_char)>;

/// Returns the UTF-8 message of the last failed call on this thread, or an empty string if no call
/// has failed. The string is valid until the next failure on this thread.
#[unsafe(no_mangle)]
pub extern "C" fn px_last_error() -> *const c_char {
    last_message()
}

/// Returns the name of the constant for `status`, or "unknown status". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn px_status_name(status: px_status) -> *const c_char {
    let other = if status == PX_STOP { c"PX_STOP" } else { c"unknown status" };
    NAMES.get(status as usize).copied().unwrap_or(other).as_ptr()
}

/// Sends the library's log messages to `callback`. If `callback` is NULL, messages are discarded,
/// which is the initial setting. A message that another thread is already logging may still reach
/// the previous callback.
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
