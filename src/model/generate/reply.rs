//! What a caller gets of one sequence: its tokens, its text and its totals.

use std::time::Instant;

use super::sampling::Drawn;
use super::{Event, GenerateOptions, Generation, Listener};
use crate::base::Result;
use crate::model::stream::Sequence;
use crate::optim::StopReason;
use crate::tokenizer::Decoder;

pub struct Reply {
    /// Of its prompt.
    pub number: usize,
    pub seed: u64,
    pub generation: Generation,
    decoder: Option<Decoder>,
}

impl Reply {
    pub fn new(number: usize, prompt: &Sequence, options: &GenerateOptions) -> Result<Self> {
        let generation = Generation {
            stop_reason: StopReason::Running,
            tokens: 0,
            reused_tokens: prompt.computed,
            log_probability: 0.0,
            prompt_seconds: 0.0,
            seconds: 0.0,
        };
        let decoder = options.decoder.as_ref().map(|own| own.after(&prompt.tokens)).transpose()?;
        Ok(Self { number, seed: options.seeds[number % options.seeds.len()], generation, decoder })
    }

    /// Returns whether the listener wants more.
    pub fn add(
        &mut self,
        drawn: &Drawn,
        started: Instant,
        listener: &mut dyn Listener,
    ) -> Result<bool> {
        let Drawn { token, log_probability, top_tokens, top_log_probabilities } = *drawn;
        if self.generation.tokens == 0 {
            self.generation.prompt_seconds = started.elapsed().as_secs_f64();
        }
        self.generation.tokens += 1;
        self.generation.log_probability += log_probability;
        let text = self.decoder.as_mut().map(|own| own.push(&[token])).transpose()?;
        listener.hear(&Event {
            sequence: self.number,
            generation: &self.generation,
            token: Some(token),
            log_probability,
            top_tokens,
            top_log_probabilities,
            text: text.as_deref().unwrap_or(""),
        })
    }

    pub fn has_met_stop_string(&self) -> bool {
        self.decoder.as_ref().is_some_and(Decoder::has_stopped)
    }

    pub fn finish(
        mut self,
        stop_reason: StopReason,
        started: Instant,
        listener: &mut dyn Listener,
    ) -> Result {
        let text = self.decoder.as_mut().map(Decoder::finish).transpose()?;
        let seconds = started.elapsed().as_secs_f64();
        let event = Event {
            sequence: self.number,
            generation: &Generation { stop_reason, seconds, ..self.generation },
            token: None,
            log_probability: 0.0,
            top_tokens: &[],
            top_log_probabilities: &[],
            text: text.as_deref().unwrap_or(""),
        };
        listener.hear(&event).map(drop)
    }
}
