//! Low-rank adapters.

use std::ffi::c_char;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::{px_model, px_status};
use crate::graph::AdapterSettings;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_lora_options {
    pub struct_size: usize,
    /// The rank of each adapter. Default: 8.
    pub rank: i64,
    /// The adapter's product is scaled by `alpha / rank`. Default: 8, as in peft.
    pub alpha: f64,
    /// The rate of dropout on the adapter's input in training. Default: 0.
    pub dropout: f64,
}

const DEFAULTS: px_lora_options =
    px_lora_options { struct_size: 0, rank: 8, alpha: 8.0, dropout: 0.0 };

growable!(px_lora_options: 32);

/// Sets the defaults. `size` is `sizeof *options`.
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

/// Gives a low-rank adapter (LoRA) to each dense layer whose name ends in one of `targets`, such as
/// "q_proj" or "attention.self.query". The target "all-linear" selects every dense layer but the last.
/// A target that selects none is PX_ERROR_NOT_FOUND. The weights may be quantized.
///
/// Each layer gains the parameters "lora_A.weight" and "lora_B.weight" under its name. B starts at 0,
/// so the model computes what it did before. All other parameters are frozen, except for a new head from
/// `classes` of px_pretrained_options, which is trained whole and gets no adapter. The model's gradient is
/// cleared, and it needs a new optimizer. After an error the model is as it was.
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

/// Writes the model's adapter to a folder that peft loads: adapter_config.json and
/// adapter_model.safetensors. A new head, and any other parameter that is not frozen, is stored whole
/// beside it. The folder is made if need be, and both files are replaced in one step.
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

/// Loads a LoRA adapter from a folder of peft, along with the layers that it stores whole, such as a head.
/// Those and the adapter can then be trained further, and the rest is frozen. If the model already has an
/// adapter with the same layers and ranks, the new one replaces it; any other is PX_ERROR_STATE. Variants
/// such as DoRA are PX_ERROR_UNSUPPORTED. After an error the model is as it was.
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

/// Adds the adapter to the weights and removes it, so that the model runs at its former speed and can be
/// saved as a folder. An adapted weight that was quantized becomes floats, because rounding would lose most
/// of the change; px_model_quantize quantizes it again. Frozen parameters stay frozen. The gradient is
/// cleared, and views from px_model_parameters no longer belong to the model.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_merge_adapter(model: *mut px_model) -> px_status {
    guard("px_model_merge_adapter", || open_model(model)?.merge_adapter())
}
