//! Generating tokens: for one prompt, on a lasting state, or for many prompts at once.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicU32, Ordering};

use super::arguments::*;
use super::guard::{guard, report_to};
use super::model::open_model;
use super::{handles, px_bool, px_model, px_state, px_status, px_stop_reason, px_tokenizer};
use crate::base::{Result, ensure, reserve};
use crate::io::tokenizer::Decoder;
use crate::model::{Event, GenerateOptions, Generation, Listener, Sampling};

/// A flag of px_generate_options: no token ends the text.
pub const PX_GENERATE_IGNORE_END: u64 = 1;
/// A flag of px_generate_options: the prompt follows the tokens that the state has, and may be empty.
pub const PX_GENERATE_APPEND: u64 = 2;

/// A new token of a reply, or the end of that reply. Its pointers last until the callback returns.
#[repr(C)]
pub struct px_generation_event {
    pub struct_size: usize,
    /// The index of the prompt.
    pub sequence: usize,
    /// The new token, or -1 in the last event of a reply.
    pub token: i32,
    /// PX_STOPPED_NOT_YET, except in the last event of a reply.
    pub stop_reason: px_stop_reason,
    /// What the reply's text has gained, as whole characters of UTF-8 with a terminating 0. It has no special
    /// tokens and no stop string, and is empty without a tokenizer.
    pub text: *const c_char,
    pub text_bytes: usize,
    /// The token's log-probability, if the options ask for it.
    pub log_probability: f64,
    /// The most likely tokens with their log-probabilities, in falling order.
    pub top_tokens: *const i32,
    pub top_log_probabilities: *const f64,
    pub top_count: usize,
}

/// Gets each new token of each reply, and then one last event for that reply. Returns PX_OK to go on or
/// PX_STOP to end that reply; anything else fails the generation. It may use the model, but not the state.
pub type px_event_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, event: *const px_generation_event) -> px_status>;

/// May change the logits before the next token of a reply is chosen; minus infinity rules a token out.
/// `sequence` is the index of the prompt, and `tokens` are those of the prompt and of the reply so far.
/// It returns what a px_event_callback does.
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

/// Gets each new token. Returns PX_OK to go on or PX_STOP to end the generation; anything else
/// fails it. It may use the model.
pub type px_token_callback =
    Option<unsafe extern "C" fn(user: *mut c_void, token: i32) -> px_status>;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_generate_options {
    pub struct_size: usize,
    /// Divides the logits before a token is drawn. 0, the default, takes the most likely token.
    pub temperature: f64,
    /// Only so many of the most likely tokens can be drawn; 0, the default, for all.
    pub top_k: i64,
    /// Of those, only the fewest most likely ones that hold this share of their probability; 1.
    pub top_p: f64,
    /// With a token's position, it decides the draw; 0.
    pub seed: u64,
    /// PX_GENERATE_ flags. Default: 0.
    pub flags: u64,
    /// The tokens after which to stop. Without any, as by default, the eos_token_id of the model's folder.
    pub end_tokens: *const i32,
    pub end_token_count: usize,
    /// May be NULL.
    pub on_token: px_token_callback,
    pub on_token_user: *mut c_void,
    /// Divides the positive logits, and multiplies the negative ones, of the tokens that the prompt or the
    /// reply has. It is applied first. Default: 1.
    pub repetition_penalty: f64,
    /// After `top_p`, drops the tokens that are less than this many times as likely as the best. Default: 0.
    pub min_p: f64,
    /// Whether to compute log-probabilities. They are those of the distribution that the token is drawn from,
    /// after all options; a greedy choice counts as a temperature of 1 without any cut. Default: 0.
    pub log_probabilities: px_bool,
    /// 0.
    pub reserved: u32,
    /// For how many of the most likely tokens each event has them. Above 0 it implies the former. Default: 0.
    pub top_log_probabilities: i64,
    /// Gives the events their text. Stop strings need it. Default: NULL.
    pub tokenizer: *mut px_tokenizer,
    /// A reply ends as soon as its text has one of these. Its text then ends before that string, while
    /// its tokens include it. Default: none.
    pub stop_strings: *const *const c_char,
    pub stop_string_count: usize,
    /// May be NULL.
    pub on_event: px_event_callback,
    pub on_event_user: *mut c_void,
    /// It is called after the repetition penalty and before the temperature. May be NULL.
    pub on_logits: px_logits_callback,
    pub on_logits_user: *mut c_void,
    /// A flag that another thread or a signal handler may set to 1, with an atomic store. All replies then
    /// end with PX_STOPPED_REQUEST, even within a prompt. Default: NULL.
    pub stop: *const px_bool,
    /// A seed for each prompt in place of `seed`, so that equal prompts get different replies. Default: none.
    pub seeds: *const u64,
    pub seed_count: usize,
    /// The most sequences that px_model_generate_batch runs at once, if it has no state. Default: 32.
    pub batch_size: i64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_generation {
    /// Set by the caller.
    pub struct_size: usize,
    pub stop_reason: px_stop_reason,
    pub reserved: u32,
    /// The new ones, an end token included.
    pub token_count: usize,
    /// Until the first token, and in all.
    pub prompt_seconds: f64,
    pub seconds: f64,
    /// The tokens of the prompt that did not have to be computed, because the cache had them.
    pub reused_token_count: usize,
    /// The sum over the new tokens, if the options ask for log-probabilities.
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

/// Sets the defaults. `size` is `sizeof *options`.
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

/// Continues a prompt by up to `max_tokens`, which go to `tokens` unless that is NULL. It stops
/// earlier after an end token, or when the context is full. `result` may be NULL.
///
/// The model takes only tokens and gives logits of (batch, length, vocabulary); its attention is
/// causal and unmasked, and it has no custom op. Keys and values are cached for this call, so each
/// token costs one position. An empty prompt, one past the context, and an id out of range are errors.
/// Several threads may generate with one model, taking turns by the token.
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

/// Does what px_model_generate does, on a state that keeps the prompt and the reply for the next call.
/// The prompt is the whole conversation. As far as it begins with the tokens that the state has, they are not
/// computed again, unless the model has changed; the state's other tokens are dropped. With
/// PX_GENERATE_APPEND the prompt instead follows all that the state has. With `max_tokens` 0 it only reads the prompt.
///
/// A prompt past the model's context or the state's `max_length` is PX_ERROR_SHAPE, and leaves the state as
/// it was. A reply that fills either ends with PX_STOPPED_CONTEXT.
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

/// Continues several prompts at once, which is faster than one by one. Each reply ends by itself, and is
/// what px_model_generate would give. `prompts` holds the tokens of all prompts end to end, and `lengths`
/// says how many each has. The reply to prompt `i` goes to `tokens + i * max_tokens`, and its result to
/// `results[i]`; either array may be NULL.
///
/// `state` may be NULL. Otherwise it keeps a sequence for each prompt, as in px_model_continue.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_generate_batch(
    model: *mut px_model,
    state: *mut px_state,
    prompts: *const i32,
    token_count: usize,
    lengths: *const i64,
    prompt_count: usize,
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
                array("lengths", lengths, prompt_count, MAX_TOKENS / 2)?,
                if prompt_count > 0 { StructOut::optional("results", results)? } else { None },
            )
        };
        let mut prompts = Vec::new();
        reserve(&mut prompts, prompt_count)?;
        for &length in lengths {
            prompts.extend(rest.split_off(..extent("a length", length)?));
        }
        ensure!(
            prompts.len() == prompt_count && rest.is_empty(),
            Argument,
            "the lengths do not add up to the token_count of {token_count}"
        );
        ensure!(
            tokens.is_null() || max_tokens.saturating_mul(prompt_count) <= MAX_TOKENS,
            Argument,
            "max_tokens is {max_tokens}, which no array has room for"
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
        "stop strings need the option tokenizer"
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
