//! The names of a model's classes.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::{px_model, px_status};

/// Returns the number of classes of the model's first output that holds floats. That is the size of
/// its last axis, or the number of channels if the output consists of images.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_class_count(
    model: *mut px_model,
    out: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_model_class_count", || {
        produce("out", out, || open_model(model)?.inspect(|graph| graph.classes()))
    })
}

/// Returns the name of class `index` of the model's first output that holds floats. The name comes
/// from px_model_set_labels, or else from the config.json of the model's folder, and is otherwise
/// "LABEL_" followed by the index. `label_bytes` receives the length of the name, and `label`
/// receives the name with a terminating 0. To query only the length, pass NULL for `label` and a
/// `capacity` of 0. Fails with PX_ERROR_BOUNDS if `capacity` is too small.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_label(
    model: *mut px_model,
    index: usize,
    label: *mut c_char,
    capacity: usize,
    label_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_model_label", || {
        let name = || open_model(model)?.label(index);
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { give_text(("label", label), capacity, ("label_bytes", label_bytes), name) }
    })
}

/// Sets the names of the classes of the model's first output that holds floats. `labels` has one
/// UTF-8 string for each class, or is empty to remove the labels that were set before. Clones,
/// checkpoints and saved folders keep the labels.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_set_labels(
    model: *mut px_model,
    labels: *const *const c_char,
    label_count: usize,
) -> px_status {
    guard("px_model_set_labels", || {
        // SAFETY: an array of strings with its count, as documented.
        open_model(model)?.set_labels(&unsafe { texts("labels", labels, label_count) }?)
    })
}
