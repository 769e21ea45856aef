use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::model::{give_model, open_model};
use super::quantized::optional_format;
use super::{
    PX_DTYPE_F32, PX_PRECISION_FULL, PX_QUANTIZATION_NONE, px_device, px_dtype, px_model,
    px_precision, px_quantization, px_status,
};
use crate::base::ensure;
use crate::model::{Model, PretrainedOptions};

/// A flag of px_pretrained_options: no weights are read, and the model starts from random ones.
pub const PX_PRETRAINED_FROM_SCRATCH: u64 = 1;
/// A flag of px_pretrained_options: all dropout rates are 0.
pub const PX_PRETRAINED_NO_DROPOUT: u64 = 2;
/// A flag of px_pretrained_options: an option of config.json that transformers or timm would follow, but
/// that is not implemented here, is ignored instead of refused. The results may then differ from theirs.
pub const PX_PRETRAINED_IGNORE_UNKNOWN: u64 = 4;
/// A flag of px_pretrained_options: the weights are mapped instead of read, which spares a copy. The
/// system then ends the process if something shortens a file during the call.
pub const PX_PRETRAINED_MAP_WEIGHTS: u64 = 8;
/// A flag of px_pretrained_options: on the CPU, a weight that is stored in the model's dtype and layout
/// stays in its mapped file. Loading then copies nothing, and processes share the memory. Training never
/// changes the file. Nothing else may rewrite it in place while the model lives: the system ends a
/// process whose mapped file is shortened. Replacing or deleting the file, as saving does, is safe.
pub const PX_PRETRAINED_KEEP_MAPPED: u64 = 16;
/// A flag of px_pretrained_options: the new head of `classes` classifies each token of a text, as for
/// named entities, and not the whole text.
pub const PX_PRETRAINED_CLASSIFY_TOKENS: u64 = 32;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_pretrained_options {
    pub struct_size: usize,
    /// These three are as in px_model_options. The weights are cast to `dtype`, f32 by default: a
    /// half type halves a model that only generates, and a half precision suits one that trains.
    pub seed: u64,
    pub dtype: px_dtype,
    pub precision: px_precision,
    /// PX_PRETRAINED_ flags; 0.
    pub flags: u64,
    /// Unless 0, the default, a text encoder or an image model gets a new random head with so many
    /// outputs, for fine-tuning. It is called "classifier", or "fc" in a model from timm.
    pub classes: i64,
    /// Unless PX_QUANTIZATION_NONE, the default, matrices of floats are quantized as they are read, with
    /// the result of px_model_quantize. A new head is left in floats, so that it can be trained.
    pub quantization: px_quantization,
    /// 0.
    pub reserved: u32,
}

growable!(px_pretrained_options: 48);

const DEFAULTS: px_pretrained_options = px_pretrained_options {
    struct_size: 0,
    seed: 0,
    dtype: PX_DTYPE_F32,
    precision: PX_PRECISION_FULL,
    flags: 0,
    classes: 0,
    quantization: PX_QUANTIZATION_NONE,
    reserved: 0,
};

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_pretrained_options_init(
    options: *mut px_pretrained_options,
    size: usize,
) -> px_status {
    guard("px_pretrained_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Loads a Hugging Face folder: a config.json, and its weights in safetensors, sharded or not. The path may
/// also be a GGUF file, or any part of a split one, with the architecture llama, qwen2 or qwen3. Its quantized
/// weights stay quantized, it is never mapped, and its parameters get the names of transformers.
///
/// From transformers, the model_type gpt2, llama, mistral, qwen2, qwen3, mamba or rwkv takes tokens and gives
/// logits of (batch, length, vocabulary). From timm, a ResNet, ResNeXt or Wide ResNet takes images
/// of any size and gives logits of (batch, classes). Parameters keep their names, and every dense
/// weight is (outputs, inputs), also in GPT-2.
///
/// The text encoders bert, distilbert, roberta and xlm-roberta take token ids and a mask, as
/// px_tokenizer_encode_batch gives them, and token types if the model has more than one. The image models
/// vit, dinov2 and resnet take images of any size. Each gives the logits of the classifier that its folder
/// names, and without one its last hidden state. A folder of sentence-transformers gives the pooled
/// embedding of each text. A head for masked language modelling is left out.
///
/// An option that is not implemented, and a weight that is missing, misshapen or left over, is an error
/// that names it. An option that the model's own library never reads is ignored, and logged.
/// Free the model with px_model_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_load_pretrained(
    device: *mut px_device,
    path: *const c_char,
    options: *const px_pretrained_options,
    out: Option<&mut MaybeUninit<*mut px_model>>,
) -> px_status {
    guard("px_model_load_pretrained", || {
        // SAFETY: a string and a struct, as documented.
        let (path, options) =
            unsafe { (file_path(path)?, read_struct("options", options, DEFAULTS)?) };
        known_flags("flags", options.flags, 2 * PX_PRETRAINED_CLASSIFY_TOKENS - 1)?;
        known_flags("reserved", options.reserved.into(), 0)?;
        let has = |flag: u64| options.flags & flag != 0;
        ensure!(
            options.classes != 0 || !has(PX_PRETRAINED_CLASSIFY_TOKENS),
            Argument,
            "PX_PRETRAINED_CLASSIFY_TOKENS is set, but classes is 0"
        );
        let options = PretrainedOptions {
            classifies_tokens: has(PX_PRETRAINED_CLASSIFY_TOKENS),
            seed: options.seed,
            dtype: decode("dtype", options.dtype)?,
            precision: decode("precision", options.precision)?,
            has_weights: !has(PX_PRETRAINED_FROM_SCRATCH),
            has_dropout: !has(PX_PRETRAINED_NO_DROPOUT),
            ignores_unknown: has(PX_PRETRAINED_IGNORE_UNKNOWN),
            classes: extent("classes", options.classes)?,
            quantization: optional_format(options.quantization)?,
            maps: has(PX_PRETRAINED_MAP_WEIGHTS),
            keeps_mapped: has(PX_PRETRAINED_KEEP_MAPPED),
        };
        produce("out", out, || {
            give_model(Model::load_pretrained(&open_device(device)?, path, &options)?)
        })
    })
}

/// Writes a model that came from px_model_load_pretrained, also by way of clones and checkpoints, to
/// a folder that transformers or timm loads: model.safetensors, config.json, and the options for
/// generation, pictures or sentence-transformers that the model has. The folder is made if need be.
/// The files replace all files of the model
/// that it held, in one step; its other files stay. Quantized weights are written as f32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_save_pretrained(
    model: *mut px_model,
    path: *const c_char,
) -> px_status {
    guard("px_model_save_pretrained", || {
        // SAFETY: a string, as documented.
        open_model(model)?.save_pretrained(unsafe { file_path(path) }?)
    })
}
