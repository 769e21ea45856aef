//! Texts as the padded inputs of a model.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::{self, *};
use super::device::open_device;
use super::guard::guard;
use super::tensor::give;
use super::tokenizer::encode_options;
use super::{handles, px_bool, px_device, px_status, px_tensor, px_tokenizer};
use crate::base::Dtype;
use crate::tokenizer::{BatchOptions, Padded};

/// The options of px_tokenizer_encode_batch.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_encode_options {
    pub struct_size: usize,
    /// A combination of PX_TOKENIZER_ flags, as for px_tokenizer_encode. Default: 0.
    pub flags: u64,
    /// The maximum number of tokens in a row, including special tokens. A value of 0 means the
    /// model's context length from the tokenizer's folder or, with `truncate`, the length to which
    /// sentence-transformers truncates. Default: 0.
    pub max_length: i64,
    /// Whether to cut off the end of a text that is too long, or its start if the folder sets
    /// `truncation_side` to "left". In a pair, the longer text is truncated first. Without
    /// truncation, encoding such a text fails with PX_ERROR_DATA. Default: 0.
    pub truncate: px_bool,
    /// Whether to pad to `max_length` instead of to the longest row. Default: 0.
    pub pad_to_max_length: px_bool,
    /// Whether the padding comes before the tokens. Default: 0.
    pub pad_left: px_bool,
    /// Reserved. Must be 0.
    pub reserved: u32,
}

const DEFAULTS: px_encode_options = px_encode_options {
    struct_size: 0,
    flags: 0,
    max_length: 0,
    truncate: 0,
    pad_to_max_length: 0,
    pad_left: 0,
    reserved: 0,
};

growable!(px_encode_options: 40);

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_encode_options_init(
    options: *mut px_encode_options,
    size: usize,
) -> px_status {
    guard("px_encode_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Encodes `texts` into the padded inputs of a text encoder. `ids` receives the token ids, `mask`
/// the attention mask, which is 0 for padding, and `token_types` the token types. Each is a new i32
/// tensor of shape (text_count, length) on `device`. `pairs` is empty, or holds a second text for
/// each row, as a reranker needs. Rows are padded with the tokenizer's padding token, or with its
/// end token if it has no padding token. `mask` and `token_types` may be NULL. Free the buffer of
/// each result with px_buffer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tokenizer_encode_batch(
    tokenizer: *mut px_tokenizer,
    device: *mut px_device,
    texts: *const *const c_char,
    text_count: usize,
    pairs: *const *const c_char,
    pair_count: usize,
    options: *const px_encode_options,
    ids: Option<&mut MaybeUninit<px_tensor>>,
    mask: Option<&mut MaybeUninit<px_tensor>>,
    token_types: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_tokenizer_encode_batch", || {
        // SAFETY: two arrays of strings with their counts, and a struct, as documented.
        let (texts, pairs, options) = unsafe {
            (
                arguments::texts("texts", texts, text_count)?,
                arguments::texts("pairs", pairs, pair_count)?,
                read_struct("options", options, DEFAULTS)?,
            )
        };
        known_flags("reserved", options.reserved.into(), 0)?;
        let options = BatchOptions {
            encode: encode_options(options.flags)?,
            max_length: Some(extent("max_length", options.max_length)?)
                .filter(|&length| length > 0),
            truncates: boolean("truncate", options.truncate)?,
            pads_to_max_length: boolean("pad_to_max_length", options.pad_to_max_length)?,
            pads_left: boolean("pad_left", options.pad_left)?,
        };
        let (tokenizer, device) = (handles::get("tokenizer", tokenizer)?, open_device(device)?);
        let outputs = [Some(required("ids", ids)?), mask, token_types];
        let Padded { length, columns } = tokenizer.encode_batch(&texts, &pairs, &options)?;
        let mut made = [None::<px_tensor>; 3];
        let outcome = (0..3).filter(|&index| outputs[index].is_some()).try_for_each(|index| {
            let tensor = device.tensor(Dtype::I32, [text_count, length])?;
            device.write(&tensor, &columns[index])?;
            give(&device, &tensor).map(|given| made[index] = Some(given))
        });
        for (out, tensor) in outputs.into_iter().zip(made) {
            match (tensor, &outcome) {
                (Some(tensor), Ok(())) => provide(out, tensor),
                (Some(tensor), Err(_)) => drop(handles::free("buffer", tensor.buffer)),
                (None, _) => {}
            }
        }
        outcome
    })
}
