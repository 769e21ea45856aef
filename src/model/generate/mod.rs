//! Continues sequences of tokens. The model is not locked between tokens, so generations on one model
//! take turns.
//!
//! Each prompt is read alone, into a free slot of the stream. The sequences that are running then make
//! their next tokens together. They keep to the first slots, so one that ends gives its slot to the next
//! prompt, or else to the last of them.

mod language;
mod reply;
mod sampling;

use std::ops::Range;
use std::time::Instant;

pub(super) use self::language::Language;
use self::reply::Reply;
use self::sampling::Sampler;
pub use self::sampling::Sampling;
use super::Model;
use super::stream::{Decoding, PROMPT_PIECE, Stream};
use crate::base::{Context, Result, ensure, reserve};
use crate::optim::StopReason;
use crate::tokenizer::Decoder;

/// A cache starts with room for so many new tokens, and then grows.
const EXPECTED_TOKENS: usize = 128;

/// The fields of `px_generate_options`, which documents them.
pub struct GenerateOptions<'a> {
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// One for all prompts, or one for each.
    pub seeds: &'a [u64],
    /// `None` for those of the model's folder.
    pub end_tokens: Option<&'a [i32]>,
    /// Each reply gets a copy.
    pub decoder: Option<Decoder>,
    pub appends: bool,
    pub batch_size: usize,
    pub stops: Option<&'a dyn Fn() -> bool>,
}

/// Hears of a generation as it goes. Its methods return whether that sequence should go on.
pub trait Listener {
    /// Only called if the sampling `edits_logits`.
    fn edit(&mut self, sequence: usize, tokens: &[i32], logits: &mut [f32]) -> Result<bool>;
    fn hear(&mut self, event: &Event) -> Result<bool>;
}

/// A new token of a reply, or the reply's end.
pub struct Event<'a> {
    pub sequence: usize,
    /// Of the reply so far.
    pub generation: &'a Generation,
    pub token: Option<i32>,
    pub log_probability: f64,
    pub top_tokens: &'a [i32],
    pub top_log_probabilities: &'a [f64],
    /// What the reply's text has gained.
    pub text: &'a str,
}

#[derive(Clone, Copy)]
pub struct Generation {
    pub stop_reason: StopReason,
    pub tokens: usize,
    pub reused_tokens: usize,
    pub log_probability: f64,
    pub prompt_seconds: f64,
    pub seconds: f64,
}

struct Generator<'a> {
    model: &'a Model,
    stream: &'a mut Stream,
    /// Whether the stream outlasts the call.
    is_lasting: bool,
    options: &'a GenerateOptions<'a>,
    listener: &'a mut dyn Listener,
    sampler: Sampler,
    end_tokens: &'a [i32],
    /// The most positions that a sequence may have.
    limit: usize,
    /// See `Sequence::made_by`.
    made_by: [u64; 2],
    started: Instant,
    /// Those of the first slots.
    replies: Vec<Reply>,
}

impl Model {
    /// A stream that is given has a sequence for each prompt, and keeps the replies.
    pub fn generate(
        &self,
        stream: Option<&mut Stream>,
        prompts: &[&[i32]],
        options: &GenerateOptions,
        listener: &mut dyn Listener,
    ) -> Result {
        let started = Instant::now();
        options.sampling.check()?;
        let (language, origin) =
            self.take(|state| Ok((Language::of(&state.graph)?, state.origin.clone())))?;
        let own_end_tokens =
            origin.map(|origin| origin.end_tokens()).transpose()?.unwrap_or_default();
        let is_lasting = stream.is_some();
        ensure!(is_lasting || !options.appends, Argument, "PX_GENERATE_APPEND needs a state");
        let Some(first) = prompts.first() else { return Ok(()) };

        // The plan that tells the stream its shape is one that will run anyway.
        let (stream, slots, len) = match stream {
            Some(stream) => (stream, prompts.len(), 1),
            None => (
                &mut Stream::new(&self.device, None)?,
                prompts.len().min(options.batch_size),
                first.len().clamp(1, PROMPT_PIECE.min(language.context)),
            ),
        };
        let (limit, made_by) = self.open(stream, [slots, len])?;
        let mut longest = 0;
        for (number, prompt) in prompts.iter().enumerate() {
            let earlier = if options.appends { stream.sequences[number].len() } else { 0 };
            longest = longest.max(earlier + prompt.len());
            let checked = language.check_prompt(prompt, earlier, limit).and_then(|()| {
                let has_token = !prompt.is_empty() || !stream.sequences[number].tokens.is_empty();
                ensure!(has_token, Argument, "after px_model_feed the prompt cannot be empty");
                Ok(())
            });
            if prompts.len() > 1 {
                checked.within(format_args!("prompt {number}"))
            } else {
                checked
            }?;
        }
        let (limit, mut replies) = (limit.min(language.context), Vec::new());
        stream.reserve(limit.min(longest + options.max_tokens.min(EXPECTED_TOKENS)))?;
        reserve(&mut replies, slots)?;
        let mut generator = Generator {
            model: self,
            stream,
            is_lasting,
            options,
            listener,
            sampler: Sampler::new(&self.device, options.sampling, [slots, language.logits])?,
            end_tokens: options.end_tokens.unwrap_or(&own_end_tokens),
            limit,
            made_by,
            started,
            replies,
        };
        generator.run(prompts)
    }
}

impl Generator<'_> {
    fn run(&mut self, prompts: &[&[i32]]) -> Result {
        let mut waiting = prompts.iter().enumerate();
        loop {
            while self.replies.len() < self.stream.sequences.len()
                && let Some((number, prompt)) = waiting.next()
            {
                self.begin(number, prompt)?;
            }
            if self.replies.is_empty() {
                return Ok(());
            }
            self.step(0..self.replies.len(), 1)?;
        }
    }

    /// Reads a prompt into the first free slot, and makes its first token.
    fn begin(&mut self, number: usize, prompt: &[i32]) -> Result {
        let (slot, stream) = (self.replies.len(), &mut *self.stream);
        if self.is_lasting {
            let own = stream.sequences.iter().position(|own| own.number == number);
            stream.swap(slot, own.expect("each prompt has a sequence"))?;
        }
        if self.options.appends {
            // The last token must be computed now, for its logits.
            stream.go_back(slot, stream.sequences[slot].len() + prompt.len() - 1)?;
            let sequence = &mut stream.sequences[slot];
            sequence.push(prompt)?;
            if sequence.made_by != self.made_by {
                sequence.made_by = if sequence.computed == 0 { self.made_by } else { [0; 2] };
            }
        } else {
            stream.replace(slot, prompt, self.made_by)?;
        }
        self.replies.push(Reply::new(number, &stream.sequences[slot], self.options)?);
        if self.options.max_tokens == 0 && !self.is_lasting {
            return self.end(slot, StopReason::Iterations);
        }

        // A reply that is drawn again starts before the prompt's last token.
        let takes_snapshot = self.is_lasting && self.stream.has_recurrence();
        loop {
            let waiting = self.stream.sequences[slot].waiting().len();
            let len = match takes_snapshot {
                true => (waiting - 1).clamp(1, PROMPT_PIECE),
                false => waiting.min(PROMPT_PIECE),
            };
            if len == waiting {
                if takes_snapshot && !prompt.is_empty() {
                    self.stream.take_snapshot(slot)?;
                }
                return self.step(slot..slot + 1, len);
            }
            let stops = self.options.stops.unwrap_or(&|| false);
            let decoding = Decoding { logits: &[], then: &|| Ok(()), stops };
            if !self.model.decode(self.stream, (slot..slot + 1, len), decoding)? {
                return self.end(slot, StopReason::Request);
            }
            // Otherwise a GPU would have the whole prompt in its queue before a request came.
            self.options.stops.iter().try_for_each(|_| self.model.device.synchronize())?;
        }
    }

    /// Computes the `len` waiting tokens of these slots, and draws the next one for each.
    fn step(&mut self, slots: Range<usize>, len: usize) -> Result {
        let (device, rows) = (&self.model.device, slots.len());
        let decoding = Decoding {
            logits: &[self.sampler.logits(rows)],
            then: &|| self.sampler.narrow(device, rows),
            stops: self.options.stops.unwrap_or(&|| false),
        };
        if !self.model.decode(self.stream, (slots.clone(), len), decoding)? {
            return slots.rev().try_for_each(|slot| self.end(slot, StopReason::Request));
        }
        self.sampler.fetch(device, rows)?;
        for (row, slot) in slots.clone().enumerate() {
            self.replies[slot].generation.stop_reason = self.extend(slot, row)?;
        }
        slots.rev().try_for_each(|slot| match self.replies[slot].generation.stop_reason {
            StopReason::Running => Ok(()),
            reason => self.end(slot, reason),
        })
    }

    /// Draws a slot's next token from a row of the logits, and says whether that ends its reply.
    fn extend(&mut self, slot: usize, row: usize) -> Result<StopReason> {
        let (reply, sequence) = (&mut self.replies[slot], &mut self.stream.sequences[slot]);
        if self.options.max_tokens == 0 {
            return Ok(StopReason::Iterations);
        }
        self.sampler.penalize(row, &sequence.tokens);
        if self.options.sampling.edits_logits
            && !self.listener.edit(reply.number, &sequence.tokens, self.sampler.row(row))?
        {
            return Ok(StopReason::Callback);
        }
        let drawn = self.sampler.draw(row, reply.seed, sequence.len())?;
        sequence.push(&[drawn.token])?;
        let goes_on = reply.add(&drawn, self.started, self.listener)?;
        Ok(match goes_on {
            _ if self.end_tokens.contains(&drawn.token) => StopReason::Token,
            _ if reply.has_met_stop_string() => StopReason::String,
            _ if reply.generation.tokens == self.options.max_tokens => StopReason::Iterations,
            _ if sequence.computed == self.limit => StopReason::Context,
            false => StopReason::Callback,
            true => StopReason::Running,
        })
    }

    fn end(&mut self, slot: usize, reason: StopReason) -> Result {
        self.replies.swap_remove(slot).finish(reason, self.started, self.listener)?;
        self.stream.swap(slot, self.replies.len())
    }
}
