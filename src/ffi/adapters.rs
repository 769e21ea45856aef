//! Low-rank adapters.

use std::ffi::c_char;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::{px_model, px_status};
use crate::graph::AdapterSettings;

/// The options of px_model_add_lora.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_lora_options {
    pub struct_size: usize,
    /// The rank of each adapter. Default: 8.
    pub rank: i64,
    /// The adapter's output is scaled by `alpha / rank`. Default: 8, as in peft.
    pub alpha: f64,
    /// The dropout rate on the adapter's input, in training. Default: 0.
    pub dropout: f64,
}

const DEFAULTS: px_lora_options =
    px_lora_options { struct_size: 0, rank: 8, alpha: 8.0, dropout: 0.0 };

growable!(px_lora_options: 32);

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_lora_options_init(
    options: *mut px_lora_options,
    size: usize,
) -> px_status {
    guard("px_lora_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Adds a low-rank adapter (LoRA) to each dense layer whose name ends in one of `targets`, such as
/// "q_proj" or "attention.self.query". The target "all-linear" selects every dense layer except the
/// last. The layers' weights may be quantized. Fails with PX_ERROR_NOT_FOUND if a target matches no
/// layer.
///
/// Each selected layer gains the parameters "lora_A.weight" and "lora_B.weight" under its name. B is
/// initialized to 0, so the model's outputs do not change at first. All other parameters are frozen,
/// except for a new head from `classes` of px_pretrained_options, which is trained in full and gets
/// no adapter. The call clears the model's gradient, and the model needs a new optimizer afterwards.
/// If the call fails, the model is unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_add_lora(
    model: *mut px_model,
    targets: *const *const c_char,
    target_count: usize,
    options: *const px_lora_options,
) -> px_status {
    guard("px_model_add_lora", || {
        // SAFETY: an array of strings with its count, and a struct, as documented.
        let (targets, options) = unsafe {
            (texts("targets", targets, target_count)?, read_struct("options", options, DEFAULTS)?)
        };
        let settings = AdapterSettings { alpha: options.alpha, dropout: options.dropout };
        open_model(model)?.add_lora(&targets, size("rank", options.rank)?, settings)
    })
}

/// Writes the model's adapter to the folder `path`, as the files adapter_config.json and
/// adapter_model.safetensors, which peft can load. A new head, and any other parameter that is not
/// frozen, is stored in full along with the adapter. The folder is created if necessary, and both
/// files are replaced in one step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_save_adapter(
    model: *mut px_model,
    path: *const c_char,
) -> px_status {
    guard("px_model_save_adapter", || {
        // SAFETY: a string, as documented.
        open_model(model)?.save_adapter(unsafe { file_path(path) }?)
    })
}

/// Loads a LoRA adapter from the peft folder `path`, along with the layers that the folder stores in
/// full, such as a head. The adapter and those layers can then be trained further, and all other
/// parameters are frozen. If the model already has an adapter with the same layers and ranks, the
/// new adapter replaces it, and the layers that only the old one stored get their base values back.
///
/// Fails with PX_ERROR_STATE if the model has a different adapter, and with PX_ERROR_UNSUPPORTED for
/// variants such as DoRA. If the call fails, the model is unchanged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_load_adapter(
    model: *mut px_model,
    path: *const c_char,
) -> px_status {
    guard("px_model_load_adapter", || {
        // SAFETY: a string, as documented.
        open_model(model)?.load_adapter(unsafe { file_path(path) }?)
    })
}

/// Merges the adapter into the weights and removes it, so that the model runs at its original speed
/// and can be saved as a folder. An adapted weight that was quantized is converted to floats,
/// because rounding would lose most of the adapter's change. px_model_quantize can quantize it
/// again. Frozen parameters stay frozen. The call clears the model's gradient, and detaches earlier
/// views from px_model_parameters from the model.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_merge_adapter(model: *mut px_model) -> px_status {
    guard("px_model_merge_adapter", || open_model(model)?.merge_adapter())
}
