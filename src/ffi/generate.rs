//! Generating tokens: for one prompt, on a lasting state, or for many prompts at once.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use super::arguments::*;
use super::guard::{guard, report_to};
use super::model::open_model;
use super::{handles, px_bool, px_model, px_state, px_status, px_stop_reason, px_tokenizer};
use crate::base::{Result, ensure, reserve};
use crate::model::{Event, GenerateOptions, Generation, Listener, Sampling};
use crate::tokenizer::Decoder;

/// A flag of px_generate_options: generation does not stop at end-of-text tokens.
pub const PX_GENERATE_IGNORE_END: u64 = 1;
/// A flag of px_generate_options: the prompt is appended to the tokens in the state, and may be
/// empty.
pub const PX_GENERATE_APPEND: u64 = 2;

/// A new token of a reply, or the end of that reply. The pointers are valid until the callback
/// returns.
#[repr(C)]
pub struct px_generation_event {
    pub struct_size: usize,
    /// The index of the prompt.
    pub sequence: usize,
    /// The new token, or -1 in the last event of a reply.
    pub token: i32,
    /// PX_STOPPED_NOT_YET, except in the last event of a reply.
    pub stop_reason: px_stop_reason,
    /// The text that this event adds to the reply, as whole UTF-8 characters with a terminating 0.
    /// It excludes special tokens and stop strings, and is empty if the options have no tokenizer.
    pub text: *const c_char,
    pub text_bytes: usize,
    /// The token's log-probability, if the options ask for it.
    pub log_probability: f64,
    /// The `top_count` most likely tokens, in descending order of probability.
    pub top_tokens: *const i32,
    /// The log-probabilities of `top_tokens`.
    pub top_log_probabilities: *const f64,
    pub top_count: usize,
}

/// Receives each new token of each reply, and then one final event for that reply. The callback
/// returns PX_OK to continue, or PX_STOP to end that reply. Any other status makes the generation
/// fail. The callback may use the model, but not the state.
pub type px_event_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, event: *const px_generation_event) -> px_status>;

/// Can modify `logits` before the next token of a reply is chosen. A logit of minus infinity
/// excludes its token. `sequence` is the index of the prompt, and `tokens` holds the prompt and the
/// reply so far. The return value has the same meaning as that of a px_event_callback.
pub type px_logits_callback = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        sequence: usize,
        tokens: *const i32,
        token_count: usize,
        logits: *mut f32,
        logit_count: usize,
    ) -> px_status,
>;

/// Receives each new token. The callback returns PX_OK to continue, or PX_STOP to end the
/// generation. Any other status makes the generation fail. The callback may use the model.
pub type px_token_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, token: i32) -> px_status>;

/// The options of text generation.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_generate_options {
    pub struct_size: usize,
    /// The logits are divided by this value before a token is sampled. A value of 0 always picks the
    /// most likely token. Default: 0.
    pub temperature: f64,
    /// Limits sampling to this many of the most likely tokens, where 0 means no limit. Default: 0.
    pub top_k: i64,
    /// After `top_k`, limits sampling to the smallest set of most likely tokens that holds this
    /// fraction of the remaining probability. Default: 1.
    pub top_p: f64,
    /// The seed for sampling. The seed and a token's position together determine its random draw.
    /// Default: 0.
    pub seed: u64,
    /// A combination of PX_GENERATE_ flags. Default: 0.
    pub flags: u64,
    /// The tokens after which generation stops. If there are none, the eos_token_id from the model's
    /// folder is used. Default: none.
    pub end_tokens: *const i32,
    pub end_token_count: usize,
    /// A callback that receives each new token. Default: NULL.
    pub on_token: px_token_callback,
    /// The `user` argument of `on_token`. Default: NULL.
    pub on_token_user: *mut c_void,
    /// A penalty on the tokens that occur in the prompt or the reply. Their positive logits are
    /// divided by this value, and their negative logits are multiplied by it. It is applied before
    /// all other options. Default: 1.
    pub repetition_penalty: f64,
    /// After `top_p`, drops the tokens whose probability is less than this fraction of the most
    /// likely token's. Default: 0.
    pub min_p: f64,
    /// Whether to compute log-probabilities. They refer to the distribution that the token is
    /// sampled from, after all options are applied. For greedy decoding, they use a temperature of 1
    /// and no filtering. Default: 0.
    pub log_probabilities: px_bool,
    /// Reserved. Must be 0.
    pub reserved: u32,
    /// The number of most likely tokens that each event reports with their log-probabilities. A
    /// value above 0 implies `log_probabilities`. Default: 0.
    pub top_log_probabilities: i64,
    /// The tokenizer that decodes the text of the events. Stop strings require it. Default: NULL.
    pub tokenizer: *mut px_tokenizer,
    /// A reply ends as soon as its text contains one of these strings. The reply's text then ends
    /// before that string, but its tokens include the string. Default: none.
    pub stop_strings: *const *const c_char,
    pub stop_string_count: usize,
    /// A callback that receives each new token with its text, and the end of each reply.
    /// Default: NULL.
    pub on_event: px_event_callback,
    /// The `user` argument of `on_event`. Default: NULL.
    pub on_event_user: *mut c_void,
    /// A callback that can modify the logits, after the repetition penalty and before the
    /// temperature. Default: NULL.
    pub on_logits: px_logits_callback,
    /// The `user` argument of `on_logits`. Default: NULL.
    pub on_logits_user: *mut c_void,
    /// A flag that another thread or a signal handler may set to 1 with an atomic store. All replies
    /// then end with PX_STOPPED_REQUEST, even while a prompt is being processed. Default: NULL.
    pub stop: *const px_bool,
    /// One seed for each prompt, used instead of `seed`, so that equal prompts get different
    /// replies. Default: none.
    pub seeds: *const u64,
    pub seed_count: usize,
    /// The maximum number of sequences that px_model_generate_batch runs at once, if it is called
    /// without a state. Default: 32.
    pub batch_size: i64,
}

/// The result of generating one reply.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_generation {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    pub stop_reason: px_stop_reason,
    pub reserved: u32,
    /// The number of new tokens, including an end token.
    pub token_count: usize,
    /// The time until the first token.
    pub prompt_seconds: f64,
    /// The total time.
    pub seconds: f64,
    /// The number of prompt tokens that were found in the cache, and did not have to be computed.
    pub reused_token_count: usize,
    /// The sum of the new tokens' log-probabilities, if the options ask for log-probabilities.
    pub log_probability: f64,
}

growable!(px_generate_options: 200, px_generation: 56);

const DEFAULTS: px_generate_options = px_generate_options {
    struct_size: 0,
    temperature: 0.0,
    top_k: 0,
    top_p: 1.0,
    seed: 0,
    flags: 0,
    end_tokens: null(),
    end_token_count: 0,
    on_token: None,
    on_token_user: null_mut(),
    repetition_penalty: 1.0,
    min_p: 0.0,
    log_probabilities: 0,
    reserved: 0,
    top_log_probabilities: 0,
    tokenizer: null_mut(),
    stop_strings: null(),
    stop_string_count: 0,
    on_event: None,
    on_event_user: null_mut(),
    on_logits: None,
    on_logits_user: null_mut(),
    stop: null(),
    seeds: null(),
    seed_count: 0,
    batch_size: 32,
};

const MAX_TOKENS: usize = isize::MAX as usize / size_of::<i32>();

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_generate_options_init(
    options: *mut px_generate_options,
    size: usize,
) -> px_status {
    guard("px_generate_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Generates up to `max_tokens` tokens that continue `prompt`, and writes them to `tokens` unless
/// that is NULL. Generation stops early after an end token, or when the context is full. `result`
/// may be NULL.
///
/// The model must take only tokens, and output logits of shape (batch, length, vocabulary). Its
/// attention must be causal and have no key mask, and it must not contain a custom op. Keys and
/// values are cached for the duration of the call, so each new token computes only one position. An
/// empty prompt, a prompt longer than the context, and a token id out of range are errors. Several
/// threads may generate with one model, which is locked for one token at a time.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_generate(
    model: *mut px_model,
    prompt: *const i32,
    prompt_count: usize,
    max_tokens: usize,
    options: *const px_generate_options,
    tokens: *mut i32,
    result: *mut px_generation,
) -> px_status {
    guard("px_model_generate", || {
        // SAFETY: the arguments are as documented.
        unsafe {
            let prompt = array("prompt", prompt, prompt_count, MAX_TOKENS)?;
            let results = StructOut::optional("result", result)?;
            generate(model, None, &[prompt], max_tokens, options, tokens, results)
        }
    })
}

/// Generates tokens like px_model_generate, and caches the prompt and the reply in `state` for the
/// next call. `prompt` is the whole conversation. The prefix that it shares with the tokens in the
/// state is not recomputed, unless the model has changed, and the state's other tokens are dropped.
/// With PX_GENERATE_APPEND, the prompt is instead appended to all tokens in the state. If
/// `max_tokens` is 0, the call only processes the prompt.
///
/// Fails with PX_ERROR_SHAPE, and leaves the state unchanged, if the prompt exceeds the model's
/// context or the state's `max_length`. A reply that reaches either limit ends with
/// PX_STOPPED_CONTEXT.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_continue(
    model: *mut px_model,
    state: *mut px_state,
    prompt: *const i32,
    prompt_count: usize,
    max_tokens: usize,
    options: *const px_generate_options,
    tokens: *mut i32,
    result: *mut px_generation,
) -> px_status {
    guard("px_model_continue", || {
        // SAFETY: the arguments are as documented.
        unsafe {
            let prompt = array("prompt", prompt, prompt_count, MAX_TOKENS)?;
            let results = StructOut::optional("result", result)?;
            generate(model, Some(state), &[prompt], max_tokens, options, tokens, results)
        }
    })
}

/// Generates replies to several prompts at once, which is faster than one at a time. Each reply ends
/// independently, and equals what px_model_generate would return. `prompts` holds the
/// `token_count` concatenated tokens of all prompts, and `lengths` holds the number of tokens in each
/// of the `sequence_count` prompts. The reply to prompt `i` is written to `tokens + i * max_tokens`,
/// and its result to `results[i]`. Either array may be NULL.
///
/// `state` may be NULL. Otherwise it caches one sequence for each prompt, as in px_model_continue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_generate_batch(
    model: *mut px_model,
    state: *mut px_state,
    prompts: *const i32,
    token_count: usize,
    lengths: *const i64,
    sequence_count: usize,
    max_tokens: usize,
    options: *const px_generate_options,
    tokens: *mut i32,
    results: *mut px_generation,
) -> px_status {
    guard("px_model_generate_batch", || {
        // SAFETY: arrays with their counts, as documented.
        let (mut rest, lengths, results) = unsafe {
            (
                array("prompts", prompts, token_count, MAX_TOKENS)?,
                array("lengths", lengths, sequence_count, MAX_TOKENS / 2)?,
                if sequence_count > 0 { StructOut::optional("results", results)? } else { None },
            )
        };
        let mut prompts = Vec::new();
        reserve(&mut prompts, sequence_count)?;
        for &length in lengths {
            prompts.extend(rest.split_off(..extent("a length", length)?));
        }
        ensure!(
            prompts.len() == sequence_count && rest.is_empty(),
            Argument,
            "the lengths do not add up to the token_count of {token_count}"
        );
        ensure!(
            tokens.is_null() || max_tokens.saturating_mul(sequence_count) <= MAX_TOKENS,
            Argument,
            "max_tokens is {max_tokens}, which is too large for the tokens array"
        );
        let state = Some(state).filter(|own| !own.is_null());
        // SAFETY: the arguments are as documented.
        unsafe { generate(model, state, &prompts, max_tokens, options, tokens, results) }
    })
}

/// # Safety
/// `options` is as documented, and `tokens` and `results` have room for each prompt's reply.
unsafe fn generate(
    model: *mut px_model,
    state: Option<*mut px_state>,
    prompts: &[&[i32]],
    max_tokens: usize,
    options: *const px_generate_options,
    tokens: *mut i32,
    results: Option<StructOut<px_generation>>,
) -> Result {
    // SAFETY: a struct, whose arrays come with their counts.
    let (given, end_tokens, stop_strings, seeds) = unsafe {
        let given = read_struct("options", options, DEFAULTS)?;
        (
            given,
            array("end_tokens", given.end_tokens, given.end_token_count, MAX_TOKENS)?,
            texts("stop_strings", given.stop_strings, given.stop_string_count)?,
            array("seeds", given.seeds, given.seed_count, MAX_TOKENS / 2)?,
        )
    };
    known_flags("flags", given.flags, PX_GENERATE_IGNORE_END | PX_GENERATE_APPEND)?;
    known_flags("reserved", given.reserved.into(), 0)?;
    ensure!(
        seeds.is_empty() || seeds.len() == prompts.len(),
        Argument,
        "seed_count is {}, but there are {} prompts",
        seeds.len(),
        prompts.len()
    );
    let has_text = !given.tokenizer.is_null();
    ensure!(
        has_text || stop_strings.is_empty(),
        Argument,
        "stop_strings needs the option tokenizer"
    );
    let decoder =
        || Decoder::new(handles::get("tokenizer", given.tokenizer)?, &stop_strings, false);
    // SAFETY: the flag lasts as long as the call, and others only change it atomically.
    let stops =
        || unsafe { AtomicU32::from_ptr(given.stop.cast_mut()) }.load(Ordering::Relaxed) != 0;
    let options = GenerateOptions {
        max_tokens,
        sampling: sampling_of(&given)?,
        seeds: if seeds.is_empty() { &[given.seed] } else { seeds },
        end_tokens: match given.flags & PX_GENERATE_IGNORE_END {
            0 => (!end_tokens.is_empty()).then_some(end_tokens),
            _ => Some(&[]),
        },
        decoder: has_text.then(decoder).transpose()?,
        appends: given.flags & PX_GENERATE_APPEND != 0,
        batch_size: size("batch_size", given.batch_size)?,
        stops: if given.stop.is_null() { None } else { Some(&stops) },
    };
    let (model, host) =
        (open_model(model)?, &mut Host { options: given, max_tokens, tokens, results });
    match state {
        Some(state) => handles::get("state", state)?
            .take(|stream| model.generate(Some(stream), prompts, &options, host)),
        None => model.generate(None, prompts, &options, host),
    }
}

fn sampling_of(options: &px_generate_options) -> Result<Sampling> {
    let px_generate_options { temperature, top_p, min_p, repetition_penalty, .. } = *options;
    let top = extent("top_log_probabilities", options.top_log_probabilities)?;
    let is_wanted = boolean("log_probabilities", options.log_probabilities)? || top > 0;
    Ok(Sampling {
        temperature,
        top_k: extent("top_k", options.top_k)?,
        top_p,
        min_p,
        repetition_penalty,
        edits_logits: options.on_logits.is_some(),
        log_probabilities: is_wanted.then_some(top),
    })
}

/// The caller's callbacks, and its arrays, which have room for each prompt's reply.
struct Host {
    options: px_generate_options,
    max_tokens: usize,
    tokens: *mut i32,
    results: Option<StructOut<px_generation>>,
}

impl Listener for Host {
    fn edit(&mut self, sequence: usize, tokens: &[i32], logits: &mut [f32]) -> Result<bool> {
        self.options.on_logits.map_or(Ok(true), |callback| {
            let user = self.options.on_logits_user;
            // SAFETY: the host gave this function for these arguments.
            report_to("on_logits", || unsafe {
                callback(
                    user,
                    sequence,
                    tokens.as_ptr(),
                    tokens.len(),
                    logits.as_mut_ptr(),
                    logits.len(),
                )
            })
        })
    }

    fn hear(&mut self, event: &Event) -> Result<bool> {
        let Event { sequence, generation, token, .. } = *event;
        let mut goes_on = true;
        if let Some(token) = token {
            if !self.tokens.is_null() {
                // SAFETY: each reply has room for `max_tokens`, and no more are made.
                unsafe {
                    self.tokens.add(sequence * self.max_tokens + generation.tokens - 1).write(token)
                };
            }
            if let Some(callback) = self.options.on_token {
                // SAFETY: the host gave this function for these arguments.
                goes_on = report_to("on_token", || unsafe {
                    callback(self.options.on_token_user, token)
                })?;
            }
        } else if let Some(results) = &self.results {
            // SAFETY: there is a result for each prompt.
            unsafe { results.nth(sequence) }.write(result_of(generation));
        }
        let Some(callback) = self.options.on_event else { return Ok(goes_on) };
        let text: smallvec::SmallVec<[u8; 64]> = event.text.bytes().chain([0]).collect();
        let event = px_generation_event {
            struct_size: size_of::<px_generation_event>(),
            sequence,
            token: token.unwrap_or(-1),
            stop_reason: generation.stop_reason as px_stop_reason,
            text: text.as_ptr().cast(),
            text_bytes: event.text.len(),
            log_probability: event.log_probability,
            top_tokens: event.top_tokens.as_ptr(),
            top_log_probabilities: event.top_log_probabilities.as_ptr(),
            top_count: event.top_tokens.len(),
        };
        // SAFETY: the host gave this function for these arguments.
        Ok(report_to("on_event", || unsafe { callback(self.options.on_event_user, &event) })?
            && goes_on)
    }
}

fn result_of(generation: &Generation) -> px_generation {
    px_generation {
        struct_size: 0,
        stop_reason: generation.stop_reason as px_stop_reason,
        reserved: 0,
        token_count: generation.tokens,
        prompt_seconds: generation.prompt_seconds,
        seconds: generation.seconds,
        reused_token_count: generation.reused_tokens,
        log_probability: generation.log_probability,
    }
}
