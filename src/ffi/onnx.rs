use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::model::{give_model, open_model};
use super::{px_device, px_model, px_status};
use crate::model::Model;

/// Loads an ONNX file as an ordinary model, which you can run, train, explain and save. The model's
/// inputs and outputs keep the file's order, names, dtypes and variable axes, and the file's weights
/// become parameters under the same names. External data must be inside the file's folder. Free the
/// model with px_model_free.
///
/// Fails with PX_ERROR_UNSUPPORTED if the file uses unsupported ops, and the message lists all of
/// them. Fails with PX_ERROR_FORMAT if the file is damaged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_load_onnx(
    device: *mut px_device,
    path: *const c_char,
    out: Option<&mut MaybeUninit<*mut px_model>>,
) -> px_status {
    guard("px_model_load_onnx", || {
        // SAFETY: a string, as documented.
        let (device, path) = (open_device(device)?, unsafe { file_path(path) }?);
        produce("out", out, || give_model(Model::load_onnx(&device, path)?))
    })
}

/// Loads an ONNX model from the `bytes` bytes at `data`, as px_model_load_onnx does from a file. The
/// memory is not used after the call. Such a model cannot have external data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_load_onnx_bytes(
    device: *mut px_device,
    data: *const c_void,
    bytes: usize,
    out: Option<&mut MaybeUninit<*mut px_model>>,
) -> px_status {
    guard("px_model_load_onnx_bytes", || {
        // SAFETY: an array with its count, as documented.
        let data = unsafe { array("data", data.cast::<u8>(), bytes, i32::MAX as usize) }?;
        let device = open_device(device)?;
        produce("out", out, || give_model(Model::load_onnx_bytes(&device, data)?))
    })
}

/// Writes the model to an ONNX file of opset 20, which computes the same predictions. Variable axes
/// stay variable. Half-precision and quantized weights are written as f32. The file is replaced
/// atomically: whatever happens, `path` holds either its old content or all of the new. Fails with
/// PX_ERROR_UNSUPPORTED if ONNX cannot express a layer, such as a custom op, and the message names
/// that layer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_save_onnx(
    model: *mut px_model,
    path: *const c_char,
) -> px_status {
    guard("px_model_save_onnx", || {
        // SAFETY: a string, as documented.
        open_model(model)?.save_onnx(unsafe { file_path(path) }?)
    })
}

/// Returns the names of the ONNX ops that can be loaded, one per line. `text_bytes` receives the
/// length of the text, and `text` receives the text with a terminating 0. To query only the length,
/// pass NULL for `text` and a `capacity` of 0. Fails with PX_ERROR_BOUNDS if `capacity` is too
/// small.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_onnx_supported_ops(
    text: *mut c_char,
    capacity: usize,
    text_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_onnx_supported_ops", || {
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe {
            give_text(("text", text), capacity, ("text_bytes", text_bytes), || {
                Ok(crate::onnx::op_names().join("\n"))
            })
        }
    })
}

/// Returns the name of the input at `index`. The name comes from the ONNX file or from the call that
/// added the input, and is otherwise `input_0`, `input_1` and so on. `text_bytes` receives the
/// length of the name, and `text` receives the name with a terminating 0. To query only the length,
/// pass NULL for `text` and a `capacity` of 0. Fails with PX_ERROR_BOUNDS if `capacity` is too
/// small.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_input_name(
    model: *mut px_model,
    index: usize,
    text: *mut c_char,
    capacity: usize,
    text_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_model_input_name", || {
        let name = || open_model(model)?.inspect(|graph| graph.input_name(index));
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { give_text(("text", text), capacity, ("text_bytes", text_bytes), name) }
    })
}

/// Returns the name of the output at `index`, as px_model_input_name does for an input. Outputs
/// whose nodes have no name are called `output_0`, `output_1` and so on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_output_name(
    model: *mut px_model,
    index: usize,
    text: *mut c_char,
    capacity: usize,
    text_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_model_output_name", || {
        let name = || open_model(model)?.inspect(|graph| graph.output_name(index));
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { give_text(("text", text), capacity, ("text_bytes", text_bytes), name) }
    })
}
