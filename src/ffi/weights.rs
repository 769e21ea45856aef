use std::ffi::{CString, c_char, c_void};

use super::arguments::*;
use super::guard::{call_back, guard};
use super::model::open_model;
use super::{px_model, px_status};
use crate::model::WeightsOptions;

/// A flag of px_weights_options: a parameter that is missing from the file keeps its values.
pub const PX_WEIGHTS_ALLOW_MISSING: u64 = 1;
/// A flag of px_weights_options: an entry of the file that matches no parameter is skipped.
pub const PX_WEIGHTS_ALLOW_UNEXPECTED: u64 = 2;

/// How a name differs between a model and a file of weights: PX_NAME_MISSING or PX_NAME_UNEXPECTED.
pub type px_name_mismatch = u32;

/// The model has the parameter, but the file does not.
pub const PX_NAME_MISSING: px_name_mismatch = 0;
/// The file has the entry, but the model does not.
pub const PX_NAME_UNEXPECTED: px_name_mismatch = 1;

/// Receives a missing or unexpected name. `name` is spelled as in the file, and is valid until the
/// callback returns. Any status other than PX_OK aborts the loading.
pub type px_name_callback = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        name: *const c_char,
        mismatch: px_name_mismatch,
    ) -> px_status,
>;

/// The options of px_model_load_weights.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_weights_options {
    pub struct_size: usize,
    /// A combination of PX_WEIGHTS_ flags. Default: 0.
    pub flags: u64,
    /// A prefix that every name in the file has, such as "module.". Default: NULL.
    pub prefix: *const c_char,
    /// A callback that receives each missing and each unexpected name, whether or not the flags
    /// allow it. Default: NULL.
    pub report: px_name_callback,
    /// The `user` argument of `report`. Default: NULL.
    pub report_user: *mut c_void,
}

growable!(px_weights_options: 40);

const DEFAULTS: px_weights_options = px_weights_options {
    struct_size: 0,
    flags: 0,
    prefix: std::ptr::null(),
    report: None,
    report_user: std::ptr::null_mut(),
};

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_weights_options_init(
    options: *mut px_weights_options,
    size: usize,
) -> px_status {
    guard("px_weights_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Loads the model's parameters, by name, from a PyTorch state dict. `path` is a safetensors file,
/// or a folder of shards with their index. Shapes must match, and any float dtype is cast. Fails
/// with PX_ERROR_NOT_FOUND if a name is missing or unexpected and the flags do not allow that, or if
/// the file has none of the model's parameters. If the call fails, the model is unchanged. To
/// guarantee that, the call holds a second copy of the parameters while it runs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_load_weights(
    model: *mut px_model,
    path: *const c_char,
    options: *const px_weights_options,
) -> px_status {
    guard("px_model_load_weights", || {
        // SAFETY: a string and a struct, as documented.
        let (path, options) =
            unsafe { (file_path(path)?, read_struct("options", options, DEFAULTS)?) };
        known_flags("flags", options.flags, 2 * PX_WEIGHTS_ALLOW_UNEXPECTED - 1)?;
        let report = |name: &str, mismatch| {
            let Some(report) = options.report else { return Ok(()) };
            let name = CString::new(name.replace('\0', "\\0")).unwrap_or_default();
            // SAFETY: the host gave this function for these arguments.
            call_back("report", || unsafe {
                report(options.report_user, name.as_ptr(), mismatch as px_name_mismatch)
            })
        };
        let options = WeightsOptions {
            // SAFETY: a string or NULL, as documented.
            prefix: unsafe { optional_text("prefix", options.prefix) }?.unwrap_or_default(),
            allows_missing: options.flags & PX_WEIGHTS_ALLOW_MISSING != 0,
            allows_unexpected: options.flags & PX_WEIGHTS_ALLOW_UNEXPECTED != 0,
            report: &report,
        };
        open_model(model)?.load_weights(path, &options)
    })
}
