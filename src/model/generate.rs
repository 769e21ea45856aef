//! Continues a sequence of tokens. The cache belongs to the call, and no lock is held between
//! tokens, so generations on one model take turns.

use std::time::Instant;

use super::sampling::{Sampler, Sampling};
use super::stream::Stream;
use super::{Model, Needs};
use crate::base::{Result, ensure, error};
use crate::graph::ops::Embedding;
use crate::graph::{Batch, Graph, Pass};
use crate::optim::StopReason;

/// The tokens of a prompt that go through the model together, which bounds the activations.
const PROMPT_PIECE: usize = 256;

pub struct GenerateOptions<'a> {
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// `None` for those of the model's folder.
    pub end_tokens: Option<&'a [i32]>,
    /// Gets each new token, and returns whether to go on.
    pub report: &'a mut dyn FnMut(i32) -> Result<bool>,
}

pub struct Generation {
    pub stop_reason: StopReason,
    pub tokens: usize,
    pub prompt_seconds: f64,
    pub seconds: f64,
}

/// The sizes of a model that can generate.
struct Language {
    context: usize,
    /// The ids that it takes, and those that it gives logits for.
    ids: usize,
    logits: usize,
}

impl Language {
    fn of(graph: &Graph) -> Result<Self> {
        let tokens = graph
            .input_operators()
            .next()
            .filter(|own| own.is_sequence() && own.dtype.is_integer());
        let tokens = tokens.filter(|_| graph.inputs().len() == 1).ok_or_else(|| {
            error!(Unsupported, "generating needs a model whose only input is tokens")
        })?;
        let (context, head) =
            (tokens.max_length.unwrap_or(i32::MAX as usize), graph.first_output());
        let shape = &graph.nodes()[head].result.shape;
        let output = shape.usual();
        ensure!(
            graph.holds_floats(head)
                && output.len() == 3
                && output[0] == 1
                && i32::try_from(output[2]).is_ok()
                && graph.require_stepwise()? == Some(1),
            Unsupported,
            "the output has shape {shape}, but generating needs [batch, length, vocabulary]"
        );
        let mut ids = usize::MAX;
        for embedding in graph.nodes().iter().filter_map(|node| node.operator_as::<Embedding>()) {
            if embedding.tokens == graph.inputs()[0] {
                ids = ids.min(graph.shape(embedding.table)?[0]);
            }
        }
        Ok(Self { context, ids, logits: output[2] })
    }

    fn check_prompt(&self, prompt: &[i32]) -> Result {
        let (len, Self { context, ids, .. }) = (prompt.len(), self);
        ensure!(len > 0, Argument, "the prompt is empty, expected at least one token");
        ensure!(
            len <= *context,
            Shape,
            "the prompt has {len} tokens, past the model's context of {context}"
        );
        for (position, &id) in prompt.iter().enumerate() {
            ensure!(
                usize::try_from(id).is_ok_and(|id| id < *ids),
                Data,
                "the prompt's token {position} has the id {id}, out of range for a vocabulary of {ids}"
            );
        }
        Ok(())
    }
}

/// A sequence on its way through a model.
struct Decoder<'a> {
    model: &'a Model,
    stream: Stream,
    sampler: Sampler,
}

impl Model {
    pub fn generate(&self, prompt: &[i32], options: GenerateOptions) -> Result<Generation> {
        let started = Instant::now();
        options.sampling.check()?;
        let (language, origin) =
            self.take(|state| Ok((Language::of(&state.graph)?, state.origin.clone())))?;
        language.check_prompt(prompt)?;
        let own_end_tokens =
            origin.map(|origin| origin.end_tokens()).transpose()?.unwrap_or_default();
        let end_tokens = options.end_tokens.unwrap_or(&own_end_tokens);
        let mut generation = Generation {
            stop_reason: StopReason::Iterations,
            tokens: 0,
            prompt_seconds: 0.0,
            seconds: 0.0,
        };
        if options.max_tokens == 0 {
            return Ok(generation);
        }

        let capacity = prompt.len().saturating_add(options.max_tokens - 1).min(language.context);
        let mut decoder = Decoder {
            model: self,
            stream: Stream::new(&self.device, capacity)?,
            sampler: Sampler::new(&self.device, options.sampling, language.logits)?,
        };
        prompt.chunks(PROMPT_PIECE).try_for_each(|piece| decoder.feed(piece))?;
        generation.stop_reason = loop {
            let token = decoder.sampler.choose(&self.device, decoder.stream.length())? as i32;
            if generation.tokens == 0 {
                generation.prompt_seconds = started.elapsed().as_secs_f64();
            }
            generation.tokens += 1;
            match (options.report)(token)? {
                _ if end_tokens.contains(&token) => break StopReason::Token,
                _ if generation.tokens == options.max_tokens => break StopReason::Iterations,
                _ if decoder.stream.is_full() => break StopReason::Context,
                false => break StopReason::Callback,
                true => decoder.feed(&[token])?,
            }
        };
        Ok(Generation { seconds: started.elapsed().as_secs_f64(), ..generation })
    }
}

impl Decoder<'_> {
    /// Leaves the logits that follow the last of the tokens with the sampler.
    fn feed(&mut self, tokens: &[i32]) -> Result {
        let (model, device, len) = (self.model, &self.model.device, tokens.len());
        let needs =
            if self.stream.length() == 0 { Needs::Parameters } else { Needs::SameParameters };
        let batch = Batch { inputs: &[self.stream.aim(len, tokens)?], targets: &[] };
        model.take(|state| {
            let (graph, memory) = state.ready(device, needs)?;
            memory.runner.prepare(graph, Pass::Decode, batch)?;
            let cache = self.stream.advance(graph, &memory.runner, [1, len])?;
            device.sequence(|| {
                let logits = std::slice::from_ref(&self.sampler.logits);
                memory.runner.feed(&memory.storage, batch, &cache, logits)?;
                self.sampler.narrow(device)
            })
        })
    }
}
