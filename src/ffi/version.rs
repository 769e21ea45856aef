use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::guard::guard;
use super::{PX_OK, px_device, px_device_open, px_device_options, px_status};
use crate::base::ensure;

/// The version of this header. A library is compatible with programs that were built for the same
/// major version and for the same or an earlier minor version.
pub const PX_VERSION_MAJOR: u32 = 0;
pub const PX_VERSION_MINOR: u32 = 2;
pub const PX_VERSION_PATCH: u32 = 0;

/// Returns the library's version as "major.minor.patch". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn px_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Checks that this library is compatible with a program that was built for the version given by
/// `major` and `minor`. Fails with PX_ERROR_UNSUPPORTED if it is not, and the message names both
/// versions. Language bindings should call this function first, with PX_VERSION_MAJOR and
/// PX_VERSION_MINOR.
#[unsafe(no_mangle)]
pub extern "C" fn px_version_check(major: u32, minor: u32) -> px_status {
    guard("px_version_check", || {
        ensure!(
            major == PX_VERSION_MAJOR && minor <= PX_VERSION_MINOR,
            Unsupported,
            "the program was built with the header of Pulsatrix {major}.{minor}, but the library is \
            {}: install version {major}.{minor} or a later {major}.x, or build the program again",
            env!("CARGO_PKG_VERSION")
        );
        Ok(())
    })
}

/// Checks the version with px_version_check, and then opens a device with px_device_open. In C and
/// C++, a macro turns each call of px_device_open into a call of this function with the header's
/// version.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_device_open_versioned(
    major: u32,
    minor: u32,
    name: *const c_char,
    options: *const px_device_options,
    out: Option<&mut MaybeUninit<*mut px_device>>,
) -> px_status {
    match px_version_check(major, minor) {
        // SAFETY: the arguments are those of that function.
        PX_OK => unsafe { px_device_open(name, options, out) },
        refusal => refusal,
    }
}
