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

/// A flag of px_pretrained_options: no weights are read, and the model is initialized randomly.
pub const PX_PRETRAINED_FROM_SCRATCH: u64 = 1;
/// A flag of px_pretrained_options: all dropout rates are 0.
pub const PX_PRETRAINED_NO_DROPOUT: u64 = 2;
/// A flag of px_pretrained_options: a setting in config.json that transformers or timm would apply,
/// but that this library does not implement, is ignored instead of being an error. The results may
/// then differ from those of transformers or timm.
pub const PX_PRETRAINED_IGNORE_UNKNOWN: u64 = 4;
/// A flag of px_pretrained_options: the weight files are memory-mapped instead of read, which saves
/// a copy. If a file is truncated during the call, the operating system terminates the process.
pub const PX_PRETRAINED_MAP_WEIGHTS: u64 = 8;
/// A flag of px_pretrained_options: on the CPU, a weight that is stored in the model's dtype and
/// layout stays in its memory-mapped file. Loading then copies nothing, and processes share the
/// memory. Training never changes the file. Nothing else may rewrite the file in place while the
/// model exists, because the operating system terminates a process whose mapped file is truncated.
/// Replacing the file, as saving does, or deleting it is safe.
pub const PX_PRETRAINED_KEEP_MAPPED: u64 = 16;
/// A flag of px_pretrained_options: the new head from `classes` classifies each token instead of the
/// whole text, as in named entity recognition.
pub const PX_PRETRAINED_CLASSIFY_TOKENS: u64 = 32;

/// The options of px_model_load_pretrained.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_pretrained_options {
    pub struct_size: usize,
    /// The model's seed, as in px_model_options. Default: 0.
    pub seed: u64,
    /// The dtype to which the weights are cast, as in px_model_options. A half-precision dtype
    /// halves the memory of a model that only generates. Default: PX_DTYPE_F32.
    pub dtype: px_dtype,
    /// The precision in which the model computes, as in px_model_options. For training, prefer mixed
    /// precision to a half-precision dtype. Default: PX_PRECISION_FULL.
    pub precision: px_precision,
    /// A combination of PX_PRETRAINED_ flags. Default: 0.
    pub flags: u64,
    /// If nonzero, a text encoder or an image model gets a new, randomly initialized head with this
    /// many outputs, for fine-tuning. The head is named "classifier", or "fc" in a model from timm.
    /// Default: 0.
    pub classes: i64,
    /// The format to which float matrices are quantized as they are read, with the same result as
    /// px_model_quantize. A new head stays in floats, so that it can be trained.
    /// Default: PX_QUANTIZATION_NONE.
    pub quantization: px_quantization,
    /// Reserved. Must be 0.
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

/// Fills `options` with the default values. `size` is `sizeof *options`.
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

/// Loads a pretrained model from a Hugging Face folder, which holds a config.json and the weights in
/// one or more safetensors files. `path` may also be a GGUF file, or any part of a split one, with
/// the architecture llama, qwen2 or qwen3. A GGUF file's quantized weights stay quantized, the file
/// is never memory-mapped, and the parameters get the names that transformers uses.
///
/// The transformers model types gpt2, llama, mistral, qwen2, qwen3, mamba and rwkv take tokens, and
/// output logits of shape (batch, length, vocabulary). A ResNet, ResNeXt or Wide ResNet from timm
/// takes images of any size, and outputs logits of shape (batch, classes). Parameters keep their
/// names, and every dense weight has shape (outputs, inputs), even in GPT-2.
///
/// The text encoders bert, distilbert, roberta and xlm-roberta take token ids and a mask, as
/// px_tokenizer_encode_batch returns them. They also take token types if the model has more than one
/// type. The image models vit, dinov2 and resnet take images of any size. Each of these models
/// outputs the logits of the classifier that its folder names, or its last hidden state if there is
/// no classifier. A sentence-transformers model outputs the pooled embedding of each text. A head
/// for masked language modelling is not loaded. A llama, mistral, qwen2 or qwen3 model whose folder
/// or GGUF file names a pooling also takes token ids and a mask, and outputs embeddings. If the
/// folder contains an adapter too, it is loaded as by px_model_load_adapter.
///
/// A setting that is not implemented is an error, and so is a weight that is missing, unexpected or
/// of the wrong shape. The message names the setting or the weight. A setting that the model's
/// original library never reads is ignored and logged. Free the model with px_model_free.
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

/// Writes the model to the folder `path`, in a form that transformers or timm can load. The model
/// must come from px_model_load_pretrained, either directly or through clones and checkpoints. The
/// folder receives model.safetensors, config.json, and any settings that the model has for
/// generation, image preprocessing or sentence-transformers. Quantized weights are written as f32.
/// The folder is created if necessary. All model files that it held are replaced in one step, and
/// its other files are kept. Fails with PX_ERROR_STATE if the folder contains an adapter.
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
