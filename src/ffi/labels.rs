//! The names of a model's classes.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::{px_model, px_status};

/// Gives the number of classes of the model's first output: the size of its last axis, or for images their
/// channels.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_class_count(
    model: *mut px_model,
    out: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_model_class_count", || {
        produce("out", out, || open_model(model)?.inspect(|graph| graph.classes()))
    })
}

/// Gives the name of a class of the model's first output: the one from px_model_set_labels, or else
/// the one in its folder's config.json, or else "LABEL_" and its number. `label_bytes` is set to the
/// name's length. With `label` NULL and `capacity` 0 that is all; otherwise the name is written with a
/// terminating 0, or the result is PX_ERROR_BOUNDS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_label(
    model: *mut px_model,
    index: i64,
    label: *mut c_char,
    capacity: usize,
    label_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_model_label", || {
        let label_bytes = required("label_bytes", label_bytes)?;
        check_buffer("label", label, capacity)?;
        let name = open_model(model)?.label(index)?;
        label_bytes.write(name.len());
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { fill_text(name, label, capacity) }
    })
}

/// Names the classes of the model's first output, with one UTF-8 label for each. Clones, checkpoints
/// and saved folders keep them. An empty array removes the labels that were set before.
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
