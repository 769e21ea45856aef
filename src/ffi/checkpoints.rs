use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::model::{give_model, open_model};
use super::optimizer::open_optimizer;
use super::{handles, px_device, px_model, px_optimizer, px_status};
use crate::model::{Model, load_optimizer, save_optimizer};

/// Keeps a UTF-8 text of the caller's under a key, or with a NULL `value` forgets it. Clones and
/// checkpoints keep it too. There may be 4096, of 16 MiB in all. It may be set at any time, also from a
/// fit's callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_set_metadata(
    model: *mut px_model,
    key: *const c_char,
    value: *const c_char,
) -> px_status {
    guard("px_model_set_metadata", || {
        // SAFETY: a string, and a string or NULL, as documented.
        let (key, value) = unsafe { (text("key", key)?, optional_text("value", value)?) };
        open_model(model)?.set_metadata(key, value)
    })
}

/// Sets `value_bytes` to the length of that text, or is PX_ERROR_NOT_FOUND. With `value` NULL and
/// `capacity` 0 that is all; otherwise it is written with a terminating 0, or is PX_ERROR_BOUNDS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_get_metadata(
    model: *mut px_model,
    key: *const c_char,
    value: *mut c_char,
    capacity: usize,
    value_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_model_get_metadata", || {
        // SAFETY: a string, as documented.
        let (key, value_bytes) =
            (unsafe { text("key", key) }?, required("value_bytes", value_bytes)?);
        check_buffer("value", value, capacity)?;
        let stored = open_model(model)?.metadata(key)?;
        value_bytes.write(stored.len());
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { fill_text(stored, value, capacity) }
    })
}

/// Writes a checkpoint: one safetensors file with the graph, the parameters under their names, the
/// random state and, unless it is NULL, the optimizer. Whatever happens, the path then holds its
/// old content or all of the new.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_save(
    model: *mut px_model,
    optimizer: *mut px_optimizer,
    path: *const c_char,
) -> px_status {
    guard("px_model_save", || {
        let optimizer = (!optimizer.is_null()).then(|| open_optimizer(optimizer)).transpose()?;
        // SAFETY: a string, as documented.
        open_model(model)?.save(optimizer.as_deref(), unsafe { file_path(path) }?)
    })
}

/// Loads a checkpoint onto any device. Unless `optimizer` is NULL, it gets the stored optimizer, or
/// NULL if there is none. Free them with px_model_free and px_optimizer_free. A damaged file is
/// PX_ERROR_FORMAT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_load(
    device: *mut px_device,
    path: *const c_char,
    model: Option<&mut MaybeUninit<*mut px_model>>,
    optimizer: Option<&mut MaybeUninit<*mut px_optimizer>>,
) -> px_status {
    guard("px_model_load", || {
        // SAFETY: a string, as documented.
        let (device, path, model) =
            (open_device(device)?, unsafe { file_path(path) }?, required("model", model)?);
        let (loaded, stored) = Model::load(&device, path, optimizer.is_some())?;
        let stored = stored.map_or(Ok(std::ptr::null_mut()), handles::insert)?;
        model.write(give_model(loaded).inspect_err(|_| drop(handles::free("optimizer", stored)))?);
        provide(optimizer, stored);
        Ok(())
    })
}

/// Writes an optimizer alone to a safetensors file: its options, groups, counts and moments. The path then
/// holds its old content or all of the new.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_optimizer_save(
    optimizer: *mut px_optimizer,
    path: *const c_char,
) -> px_status {
    guard("px_optimizer_save", || {
        // SAFETY: a string, as documented.
        save_optimizer(&*open_optimizer(optimizer)?, unsafe { file_path(path) }?)
    })
}

/// Loads an optimizer onto any device, from a file of px_optimizer_save or from a checkpoint that has one.
/// It goes on exactly where the saved one stood. Free it with px_optimizer_free. A damaged file is
/// PX_ERROR_FORMAT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_optimizer_load(
    device: *mut px_device,
    path: *const c_char,
    out: Option<&mut MaybeUninit<*mut px_optimizer>>,
) -> px_status {
    guard("px_optimizer_load", || {
        // SAFETY: a string, as documented.
        let (device, path) = (open_device(device)?, unsafe { file_path(path) }?);
        produce("out", out, || handles::insert(load_optimizer(&device, path)?))
    })
}
