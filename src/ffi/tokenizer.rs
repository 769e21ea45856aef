use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::handles::{self, Handle};
use super::px_status;
use crate::base::Result;
use crate::io::tokenizer::{EncodeOptions, Tokenizer};

/// Turns text into token ids and back. It never changes, so threads use it without taking turns.
pub struct px_tokenizer;

impl Handle for px_tokenizer {
    type Object = Tokenizer;
    const KIND: usize = 5;
}

/// A flag of px_tokenizer_encode, which then adds no special tokens, such as one that begins a text;
/// and of px_tokenizer_decode, which leaves them out.
pub const PX_TOKENIZER_NO_SPECIAL: u64 = 1;
/// A flag of px_tokenizer_encode: text that spells a control token, such as "<|im_end|>", becomes that
/// token. Pass it only for text that you wrote yourself, such as the frame of a chat.
pub const PX_TOKENIZER_PARSE_SPECIAL: u64 = 2;

/// Loads a tokenizer.json, given its path or its folder's, or the tokenizer of a GGUF file. A folder may
/// instead have BERT's vocab.txt, or the vocab.json and merges.txt of GPT-2 or RoBERTa. Only
/// px_tokenizer_encode_batch pads and truncates, whatever the file says. Given a Llama's folder, it also follows `legacy` and `add_prefix_space` in
/// tokenizer_config.json, as transformers does. Free it with px_tokenizer_free.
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

/// Frees the tokenizer.
#[unsafe(no_mangle)]
pub extern "C" fn px_tokenizer_free(tokenizer: *mut px_tokenizer) -> px_status {
    guard("px_tokenizer_free", || handles::free("tokenizer", tokenizer))
}

/// Writes tokenizer.json into a folder, which is made if need be. If it came from a folder or from
/// GGUF, the files that transformers reads with it are written too. They replace all files of the
/// tokenizer that the folder held, in one step.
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

/// Encodes `text_bytes` of UTF-8, and sets `token_count` to the number of tokens. With `tokens` NULL and
/// `capacity` 0 that is all; otherwise they are written, or if there are more than `capacity` only
/// `token_count` is, with PX_ERROR_BOUNDS. `flags` are PX_TOKENIZER_ flags. By default the text
/// stays text, even where it spells a control token. Encoding takes up to 512 bytes of memory for each
/// byte of the text, so give a long one in pieces.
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

/// Decodes tokens to UTF-8, and sets `text_bytes` to its length. `text` and `capacity` are as in
/// px_tokenizer_encode, and need one byte more for the terminating 0. Tokens that end within a
/// character give U+FFFD for it. An id past the vocabulary, which a model with a padded table can emit,
/// gives no text; a negative one is PX_ERROR_DATA. `flags` is 0 or PX_TOKENIZER_NO_SPECIAL.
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
        let text_bytes = required("text_bytes", text_bytes)?;
        check_buffer("text", text, capacity)?;
        known_flags("flags", flags, PX_TOKENIZER_NO_SPECIAL)?;
        let decoded = handles::get("tokenizer", tokenizer)?.decode(ids, flags == 0)?;
        text_bytes.write(decoded.len());
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { fill_text(decoded, text, capacity) }
    })
}

pub(super) fn encode_options(flags: u64) -> Result<EncodeOptions> {
    known_flags("flags", flags, PX_TOKENIZER_NO_SPECIAL | PX_TOKENIZER_PARSE_SPECIAL)?;
    Ok(EncodeOptions {
        adds_special: flags & PX_TOKENIZER_NO_SPECIAL == 0,
        parses_control: flags & PX_TOKENIZER_PARSE_SPECIAL != 0,
    })
}
