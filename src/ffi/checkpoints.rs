use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::model::{give_model, open_model};
use super::optimizer::open_optimizer;
use super::{handles, px_device, px_model, px_optimizer, px_status};
use crate::model::{Model, load_optimizer, save_optimizer};

/// Stores the UTF-8 text `value` in the model under `key`. A NULL `value` removes the entry. Clones
/// and checkpoints keep the metadata. A model can hold up to 4096 entries, with 16 MiB in total. You
/// may set metadata at any time, including from a fit's callback.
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

/// Returns the model's metadata under `key`. `value_bytes` receives the length of the text, and
/// `value` receives the text with a terminating 0. To query only the length, pass NULL for `value`
/// and a `capacity` of 0. Fails with PX_ERROR_NOT_FOUND if there is no such key, and with
/// PX_ERROR_BOUNDS if `capacity` is too small.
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
        let key = unsafe { text("key", key) }?;
        let stored = || open_model(model)?.metadata(key);
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { give_text(("value", value), capacity, ("value_bytes", value_bytes), stored) }
    })
}

/// Writes a checkpoint to `path`. The checkpoint is one safetensors file with the graph, the
/// parameters under their names, the random state, and `optimizer` unless that is NULL. The file is
/// replaced atomically: whatever happens, `path` holds either its old content or all of the new.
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

/// Loads a checkpoint onto `device`, which may be any device. `model` receives the model. Unless
/// `optimizer` is NULL, it receives the stored optimizer, or NULL if the checkpoint has none. Free
/// them with px_model_free and px_optimizer_free. Fails with PX_ERROR_FORMAT if the file is damaged.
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

/// Writes an optimizer, without its model, to a safetensors file. The file holds the options,
/// parameter groups, counters and moments, and is replaced atomically.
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

/// Loads an optimizer onto `device`, which may be any device. `path` is a file from
/// px_optimizer_save, or a checkpoint that contains an optimizer. The optimizer continues exactly
/// where the saved one stopped. Free it with px_optimizer_free. Fails with PX_ERROR_FORMAT if the
/// file is damaged.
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
