use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::model::{give_model, open_model};
use super::optimizer::open_optimizer;
use super::tensor::give;
use super::{handles, px_device, px_model, px_optimizer, px_status, px_tensor};
use crate::io::load_tensor;
use crate::model::Model;

/// Loads an IDX file, gzipped or not, with a NULL `name`; or an entry of a safetensors file, whose
/// `name` may be NULL if it is the only one. The content tells the format. The dtype is the file's,
/// but i32 for IDX's 16-bit integers. Free `out->buffer` with px_buffer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tensor_load(
    device: *mut px_device,
    path: *const c_char,
    name: *const c_char,
    out: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_tensor_load", || {
        // SAFETY: a string, and a string or NULL, as documented.
        let (device, (path, name)) =
            (open_device(device)?, unsafe { (file_path(path)?, optional_text("name", name)?) });
        produce("out", out, || give(&device, &load_tensor(&device, path, name)?))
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
/// NULL if there is none. The caller frees both.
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
