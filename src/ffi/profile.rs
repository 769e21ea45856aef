use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::handles::{self, Handle};
use super::{px_device, px_status};
use crate::base::ensure;
use crate::device::Profile;
use crate::io::profile::{table, write_trace};

/// An immutable record of the ops that a device ran between px_profile_start and px_profile_stop.
pub struct px_profile;

impl Handle for px_profile {
    type Object = OpenProfile;
    const KIND: usize = 9;
}

/// A profile, and the strings that it lends.
pub(super) struct OpenProfile {
    profile: Profile,
    table: CString,
    names: Vec<[CString; 2]>,
}

/// The totals over all calls of one op with the same operand dtypes and shapes. The strings are
/// meant for display, may differ between versions, and are valid as long as the profile is.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_profile_row {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    pub op: *const c_char,
    pub operands: *const c_char,
    pub calls: u64,
    pub seconds: f64,
    /// The nominal number of multiplications and additions of a matrix product, convolution,
    /// attention or recurrent layer. It is 0 for other ops.
    pub flops: f64,
    /// The size of the operands in bytes, with each operand counted once per call.
    pub bytes: f64,
}

growable!(px_profile_row: 56);

/// Starts timing every op on the device, including the ops of a model's passes and of an optimizer's
/// steps. Profiling does not change any result. The call synchronizes the device. While it is
/// profiled, a GPU waits for each op and does not replay captured graphs. Fails with PX_ERROR_STATE
/// if the device is already being profiled.
#[unsafe(no_mangle)]
pub extern "C" fn px_profile_start(device: *mut px_device) -> px_status {
    guard("px_profile_start", || open_device(device)?.start_profile())
}

/// Stops profiling the device, and returns the profile. Free it with px_profile_free. Fails with
/// PX_ERROR_STATE if the device is not being profiled.
#[unsafe(no_mangle)]
pub extern "C" fn px_profile_stop(
    device: *mut px_device,
    out: Option<&mut MaybeUninit<*mut px_profile>>,
) -> px_status {
    guard("px_profile_stop", || {
        let device = open_device(device)?;
        produce("out", out, || handles::insert(OpenProfile::new(device.stop_profile()?)))
    })
}

/// Frees a profile and its strings.
#[unsafe(no_mangle)]
pub extern "C" fn px_profile_free(profile: *mut px_profile) -> px_status {
    guard("px_profile_free", || handles::free("profile", profile))
}

/// Returns the number of rows in a profile. Once there are 4,096 rows, all further shapes of an op
/// share one row.
#[unsafe(no_mangle)]
pub extern "C" fn px_profile_row_count(
    profile: *mut px_profile,
    out: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_profile_row_count", || {
        let open = handles::get("profile", profile)?;
        produce("out", out, || Ok(open.names.len()))
    })
}

/// Returns row `index` of a profile. The rows are sorted by time, longest first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_profile_describe_row(
    profile: *mut px_profile,
    index: usize,
    out: *mut px_profile_row,
) -> px_status {
    guard("px_profile_describe_row", || {
        let open = handles::get("profile", profile)?;
        // SAFETY: a struct with its size set, as documented.
        let (out, count) = (unsafe { StructOut::new("out", out) }?, open.names.len());
        ensure!(index < count, Argument, "index is {index}, but the profile has {count} rows");
        let index = open.profile.order[index];
        let (row, [op, operands]) = (&open.profile.rows[index], &open.names[index]);
        out.write(px_profile_row {
            struct_size: 0,
            op: op.as_ptr(),
            operands: operands.as_ptr(),
            calls: row.calls,
            seconds: row.seconds,
            flops: row.flops,
            bytes: row.bytes,
        });
        Ok(())
    })
}

/// Returns a profile as a printable table, with each row's share of the time, arithmetic rate and
/// bandwidth. The text is valid as long as the profile is.
#[unsafe(no_mangle)]
pub extern "C" fn px_profile_text(
    profile: *mut px_profile,
    out: Option<&mut MaybeUninit<*const c_char>>,
) -> px_status {
    guard("px_profile_text", || {
        let open = handles::get("profile", profile)?;
        produce("out", out, || Ok(open.table.as_ptr()))
    })
}

/// Writes the first 1,048,576 calls of a profile to `path` in the Trace Event format, a JSON format
/// that Perfetto opens. The file is replaced atomically.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_profile_write_trace(
    profile: *mut px_profile,
    path: *const c_char,
) -> px_status {
    guard("px_profile_write_trace", || {
        let open = handles::get("profile", profile)?;
        // SAFETY: a string, as documented.
        write_trace(unsafe { file_path(path) }?, &open.profile)
    })
}

impl OpenProfile {
    fn new(profile: Profile) -> Self {
        let terminated = |text: &str| CString::new(text).unwrap_or_default();
        let names = profile.rows.iter().map(|row| [terminated(&row.op), terminated(&row.operands)]);
        Self { table: terminated(&table(&profile)), names: names.collect(), profile }
    }
}
