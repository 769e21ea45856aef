use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::handles::{self, Handle};
use super::px_status;
use crate::base::Result;
use crate::tokenizer::{EncodeOptions, Tokenizer};

/// A tokenizer, which converts text to token ids and back. It is immutable, so threads can use it
/// concurrently without locking.
pub struct px_tokenizer;

impl Handle for px_tokenizer {
    type Object = Tokenizer;
    const KIND: usize = 5;
}

/// A flag of px_tokenizer_encode and px_tokenizer_decode. Encoding then adds no special tokens, such
/// as a beginning-of-text token, and decoding skips special tokens.
pub const PX_TOKENIZER_NO_SPECIAL: u64 = 1;
/// A flag of px_tokenizer_encode: text that spells a control token, such as "<|im_end|>", is encoded
/// as that token. Use it only for text that you wrote yourself, such as the markup around chat
/// messages.
pub const PX_TOKENIZER_PARSE_SPECIAL: u64 = 2;

/// Loads a tokenizer. `path` is a tokenizer.json, a folder that contains one, or a GGUF file. A
/// folder may instead contain BERT's vocab.txt, or the vocab.json and merges.txt of GPT-2 or
/// RoBERTa. Whatever the file specifies, only px_tokenizer_encode_batch pads and truncates. For a
/// Llama folder, the tokenizer also applies `legacy` and `add_prefix_space` from
/// tokenizer_config.json, as transformers does. Free the tokenizer with px_tokenizer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tokenizer_load(
    path: *const c_char,
    out: Option<&mut MaybeUninit<*mut px_tokenizer>>,
) -> px_status {
    guard("px_tokenizer_load", || {
        // SAFETY: a string, as documented.
        let path = unsafe { file_path(path) }?;
        produce("out", out, || handles::insert(Tokenizer::load(path)?))
    })
}

/// Frees a tokenizer.
#[unsafe(no_mangle)]
pub extern "C" fn px_tokenizer_free(tokenizer: *mut px_tokenizer) -> px_status {
    guard("px_tokenizer_free", || handles::free("tokenizer", tokenizer))
}

/// Writes the tokenizer as tokenizer.json to the folder `path`, which is created if necessary. If
/// the tokenizer was loaded from a folder or a GGUF file, the accompanying files that transformers
/// reads are written too. All tokenizer files that the folder held are replaced in one step.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tokenizer_save(
    tokenizer: *mut px_tokenizer,
    path: *const c_char,
) -> px_status {
    guard("px_tokenizer_save", || {
        // SAFETY: a string, as documented.
        handles::get("tokenizer", tokenizer)?.save(unsafe { file_path(path) }?)
    })
}

/// Encodes `text_bytes` bytes of UTF-8 `text` into token ids. `token_count` receives the number of
/// tokens, and `tokens` receives the ids. To query only the number, pass NULL for `tokens` and a
/// `capacity` of 0. Fails with PX_ERROR_BOUNDS if there are more than `capacity` tokens, and then
/// sets only `token_count`.
///
/// `flags` is a combination of PX_TOKENIZER_ flags. By default, text that spells a control token is
/// encoded as plain text. Encoding needs up to 512 bytes of memory for each byte of text, so pass a
/// long text in chunks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tokenizer_encode(
    tokenizer: *mut px_tokenizer,
    text: *const c_char,
    text_bytes: usize,
    flags: u64,
    tokens: *mut i32,
    capacity: usize,
    token_count: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_tokenizer_encode", || {
        // SAFETY: an array with its count, as documented.
        let text = unsafe { array("text", text.cast::<u8>(), text_bytes, isize::MAX as usize) }?;
        let token_count = required("token_count", token_count)?;
        check_buffer("tokens", tokens, capacity)?;
        let options = encode_options(flags)?;
        let ids = handles::get("tokenizer", tokenizer)?.encode(text, options)?;
        token_count.write(ids.len());
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { fill(&ids, tokens, capacity) }
    })
}

/// Decodes `tokens` into UTF-8 text. `text_bytes` receives the length of the text. `text` and
/// `capacity` work like `tokens` and `capacity` in px_tokenizer_encode, but need one more byte for
/// the terminating 0. An incomplete character is decoded as U+FFFD. An id beyond the vocabulary,
/// which a model with a padded embedding table can produce, gives no text. `flags` is 0 or
/// PX_TOKENIZER_NO_SPECIAL. Fails with PX_ERROR_DATA if an id is negative.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tokenizer_decode(
    tokenizer: *mut px_tokenizer,
    tokens: *const i32,
    token_count: usize,
    flags: u64,
    text: *mut c_char,
    capacity: usize,
    text_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_tokenizer_decode", || {
        // SAFETY: an array with its count, as documented.
        let ids = unsafe {
            array("tokens", tokens, token_count, isize::MAX as usize / size_of::<i32>())
        }?;
        known_flags("flags", flags, PX_TOKENIZER_NO_SPECIAL)?;
        let decode = || handles::get("tokenizer", tokenizer)?.decode(ids, flags == 0);
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { give_text(("text", text), capacity, ("text_bytes", text_bytes), decode) }
    })
}

pub(super) fn encode_options(flags: u64) -> Result<EncodeOptions> {
    known_flags("flags", flags, PX_TOKENIZER_NO_SPECIAL | PX_TOKENIZER_PARSE_SPECIAL)?;
    Ok(EncodeOptions {
        adds_special: flags & PX_TOKENIZER_NO_SPECIAL == 0,
        parses_control: flags & PX_TOKENIZER_PARSE_SPECIAL != 0,
    })
}
