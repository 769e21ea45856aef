//! Conversations as tokens, and tokens as text while they arrive.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::handles::{self, Handle};
use super::{PX_TOKENIZER_NO_SPECIAL, px_bool, px_status, px_tokenizer};
use crate::base::{Lock, reserve};
use crate::tokenizer::{ChatOptions, Decoder, Ending};

/// The options of px_tokenizer_encode_chat.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_chat_options {
    pub struct_size: usize,
    /// Whether to end the tokens with the start of the model's reply. Set it to 0 for a finished
    /// conversation, as in training. Default: 1.
    pub add_generation_prompt: px_bool,
    /// Whether to leave the last message open, so that the model continues it. This overrides
    /// `add_generation_prompt`. Default: 0.
    pub continue_final_message: px_bool,
    /// A Jinja template to use in place of the tokenizer's own. Default: NULL.
    pub chat_template: *const c_char,
    /// A JSON object with more variables for the template, such as "tools" or "enable_thinking".
    /// Default: NULL.
    pub variables: *const c_char,
}

const DEFAULTS: px_chat_options = px_chat_options {
    struct_size: 0,
    add_generation_prompt: 1,
    continue_final_message: 0,
    chat_template: std::ptr::null(),
    variables: std::ptr::null(),
};

growable!(px_chat_options: 32);

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_chat_options_init(
    options: *mut px_chat_options,
    size: usize,
) -> px_status {
    guard("px_chat_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Encodes a conversation with the model's chat template. Each message has an entry in `roles`, such
/// as "system", "user" or "assistant", and an entry in `contents`. To pass messages with more
/// fields, such as tool calls, put them in the option `variables` as "messages", and set
/// `message_count` to 0. `tokens`, `capacity` and `token_count` work as in px_tokenizer_encode.
///
/// Only the template's text produces control tokens. Messages and variables are encoded as plain
/// text, even if they spell a control token. Fails with PX_ERROR_NOT_FOUND if the tokenizer has no
/// template, with PX_ERROR_DATA if the template rejects the conversation, and with PX_ERROR_FORMAT
/// if the template fails or takes too much time or memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_tokenizer_encode_chat(
    tokenizer: *mut px_tokenizer,
    roles: *const *const c_char,
    contents: *const *const c_char,
    message_count: usize,
    options: *const px_chat_options,
    tokens: *mut i32,
    capacity: usize,
    token_count: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_tokenizer_encode_chat", || {
        // SAFETY: two arrays of strings with their count, and a struct of strings, as documented.
        let (roles, contents, options) = unsafe {
            let given = read_struct("options", options, DEFAULTS)?;
            let opens = boolean("add_generation_prompt", given.add_generation_prompt)?;
            let options = ChatOptions {
                ending: match boolean("continue_final_message", given.continue_final_message)? {
                    true => Ending::OpenMessage,
                    false if opens => Ending::ReplyOpening,
                    false => Ending::LastMessage,
                },
                template: optional_text("chat_template", given.chat_template)?,
                variables: optional_text("variables", given.variables)?,
            };
            (
                texts("roles", roles, message_count)?,
                texts("contents", contents, message_count)?,
                options,
            )
        };
        let (token_count, mut messages) = (required("token_count", token_count)?, Vec::new());
        check_buffer("tokens", tokens, capacity)?;
        reserve(&mut messages, message_count)?;
        messages.extend(roles.into_iter().zip(contents).map(<[&str; 2]>::from));
        let ids = handles::get("tokenizer", tokenizer)?.encode_chat(&messages, &options)?;
        token_count.write(ids.len());
        // SAFETY: NULL, or room for `capacity`, as documented.
        unsafe { fill(&ids, tokens, capacity) }
    })
}

/// A streaming decoder, which converts tokens to text as they arrive, in whole UTF-8 characters.
pub struct px_decoder;

impl Handle for px_decoder {
    type Object = Lock<Decoder>;
    const KIND: usize = 10;
}

/// A flag of px_decoder_push: these are the last tokens, so no text is held back. Later tokens begin
/// a new text.
pub const PX_DECODER_END: u64 = 1;

/// Creates a streaming decoder for the tokens of `tokenizer`. The decoded text ends before the first
/// occurrence of any of `stop_strings`, which may be an empty array. `flags` is 0, or
/// PX_TOKENIZER_NO_SPECIAL to skip special tokens. Free the decoder with px_decoder_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_decoder_create(
    tokenizer: *mut px_tokenizer,
    stop_strings: *const *const c_char,
    stop_string_count: usize,
    flags: u64,
    out: Option<&mut MaybeUninit<*mut px_decoder>>,
) -> px_status {
    guard("px_decoder_create", || {
        // SAFETY: an array of strings with its count, as documented.
        let stop_strings = unsafe { texts("stop_strings", stop_strings, stop_string_count) }?;
        known_flags("flags", flags, PX_TOKENIZER_NO_SPECIAL)?;
        produce("out", out, || {
            let decoder =
                Decoder::new(handles::get("tokenizer", tokenizer)?, &stop_strings, flags == 0)?;
            handles::insert(Lock::new("decoder", decoder))
        })
    })
}

/// Frees a decoder.
#[unsafe(no_mangle)]
pub extern "C" fn px_decoder_free(decoder: *mut px_decoder) -> px_status {
    guard("px_decoder_free", || handles::free("decoder", decoder))
}

/// Adds `tokens` to the decoder, and returns the new text that is now final, which may be empty. The
/// decoder holds back an incomplete character, and any text that could be the beginning of a stop
/// string. The concatenated pieces equal the result of px_tokenizer_decode for all tokens, up to the
/// first stop string. `flags` is 0 or PX_DECODER_END.
///
/// `text`, `capacity` and `text_bytes` work as in px_tokenizer_decode. The tokens are consumed only
/// when their text has been written. After a call that only queries the length, or that fails with
/// PX_ERROR_BOUNDS, push the same tokens again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_decoder_push(
    decoder: *mut px_decoder,
    tokens: *const i32,
    token_count: usize,
    flags: u64,
    text: *mut c_char,
    capacity: usize,
    text_bytes: Option<&mut MaybeUninit<usize>>,
) -> px_status {
    guard("px_decoder_push", || {
        // SAFETY: an array with its count, as documented.
        let ids = unsafe {
            array("tokens", tokens, token_count, isize::MAX as usize / size_of::<i32>())
        }?;
        let text_bytes = required("text_bytes", text_bytes)?;
        check_buffer("text", text, capacity)?;
        known_flags("flags", flags, PX_DECODER_END)?;
        handles::get("decoder", decoder)?.take(|decoder| {
            let mut next = decoder.clone();
            let mut piece = next.push(ids)?;
            if flags == PX_DECODER_END {
                piece += &next.finish()?;
            }
            text_bytes.write(piece.len());
            // SAFETY: NULL, or room for `capacity`, as documented.
            unsafe { fill_text(piece, text, capacity) }?;
            if !text.is_null() {
                *decoder = next;
            }
            Ok(())
        })
    })
}

/// Returns whether the decoded text has reached a stop string. After that, the decoder produces no
/// more text.
#[unsafe(no_mangle)]
pub extern "C" fn px_decoder_stopped(
    decoder: *mut px_decoder,
    out: Option<&mut MaybeUninit<px_bool>>,
) -> px_status {
    guard("px_decoder_stopped", || {
        produce("out", out, || {
            handles::get("decoder", decoder)?.take(|decoder| Ok(decoder.has_stopped().into()))
        })
    })
}
