use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::model::{give_model, open_model};
use super::{px_device, px_model, px_status};
use crate::model::Model;

/// Loads an ONNX file as an ordinary model, which can predict, be trained, explained and saved. Its
/// inputs and outputs have the file's order, names, dtypes and variable axes, and its weights are
/// parameters under the file's names. External data must lie within the file's folder.
///
/// A file with ops that are not supported is PX_ERROR_UNSUPPORTED, and the message lists all of them.
/// A damaged file is PX_ERROR_FORMAT. Free the model with px_model_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_load_onnx(
    device: *mut px_device,
    path: *const c_char,
    model: Option<&mut MaybeUninit<*mut px_model>>,
) -> px_status {
    guard("px_model_load_onnx", || {
        // SAFETY: a string, as documented.
        let (device, path) = (open_device(device)?, unsafe { file_path(path) }?);
        produce("model", model, || give_model(Model::load_onnx(&device, path)?))
    })
}

/// Loads an ONNX model from the `bytes` bytes at `data`, as px_model_load_onnx does from a file. The
/// memory is not used after the call. Such a model cannot have external data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_load_onnx_bytes(
    device: *mut px_device,
    data: *const c_void,
    bytes: usize,
    model: Option<&mut MaybeUninit<*mut px_model>>,
) -> px_status {
    guard("px_model_load_onnx_bytes", || {
        // SAFETY: an array with its count, as documented.
        let data = unsafe { array("data", data.cast::<u8>(), bytes, i32::MAX as usize) }?;
        let device = open_device(device)?;
        produce("model", model, || give_model(Model::load_onnx_bytes(&device, data)?))
    })
}

/// Writes the model as an ONNX file of opset 20, in which it predicts as it does here. Variable axes
/// stay variable. Weights of a half type, and quantized ones, are written as f32. A layer that ONNX
/// cannot express, such as a custom op, is PX_ERROR_UNSUPPORTED, and the message names it. Whatever
/// happens, the path then holds its old content or all of the new.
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

/// Lists the ONNX ops that can be loaded, one on each line. It sets `text_bytes` to the length of that
/// text. With `text` NULL and `capacity` 0 that is all; otherwise the text is written with a
/// terminating 0, or the status is PX_ERROR_BOUNDS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_onnx_supported_ops(
    text: *mut c_char,
    capacity: usize,
    text_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_onnx_supported_ops", || {
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { give_text(text, capacity, text_bytes, || Ok(crate::onnx::op_names().join("\n"))) }
    })
}

/// Gives the name of an input: the one from its ONNX file or from its builder, or else `input_0`,
/// `input_1` and so on. It sets `text_bytes` to the name's length. With `text` NULL and `capacity` 0
/// that is all; otherwise the name is written with a terminating 0, or the status is PX_ERROR_BOUNDS.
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
        unsafe { give_text(text, capacity, text_bytes, name) }
    })
}

/// Gives the name of an output, as px_model_input_name does for an input. One whose node has no name
/// is `output_0`, `output_1` and so on.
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
        unsafe { give_text(text, capacity, text_bytes, name) }
    })
}

/// `text` must be NULL, or have room for `capacity` bytes.
unsafe fn give_text(
    text: *mut c_char,
    capacity: usize,
    text_bytes: Option<&mut MaybeUninit<usize>>,
    make: impl FnOnce() -> crate::base::Result<String>,
) -> crate::base::Result {
    let text_bytes = required("text_bytes", text_bytes)?;
    check_buffer("text", text, capacity)?;
    let made = make()?;
    text_bytes.write(made.len());
    // SAFETY: the caller's promise.
    unsafe { fill_text(made, text, capacity) }
}
