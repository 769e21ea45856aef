//! What generating needs of a model, and of its prompts.

use crate::base::{Result, ensure, error};
use crate::graph::Graph;
use crate::graph::ops::Embedding;

/// The sizes of a model that can generate.
pub struct Language {
    pub context: usize,
    /// The ids that it takes, and those that it gives logits for.
    ids: usize,
    pub logits: usize,
}

impl Language {
    pub fn of(graph: &Graph) -> Result<Self> {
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

    /// `earlier` tokens come before the prompt, and `limit` is the state's.
    pub fn check_prompt(&self, prompt: &[i32], earlier: usize, limit: usize) -> Result {
        let (len, Self { context, ids, .. }) = (earlier + prompt.len(), self);
        let whole = if earlier == 0 { "the prompt has" } else { "the state and the prompt have" };
        ensure!(len > 0, Argument, "the prompt is empty, expected at least one token");
        ensure!(
            len <= *context,
            Shape,
            "{whole} {len} tokens, more than the model's context of {context}"
        );
        ensure!(
            len <= limit,
            Shape,
            "{whole} {len} tokens, more than the state's max_length of {limit}"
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
