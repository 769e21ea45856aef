//! The models that a `config.json` can describe, and how their folders store them.

use super::encoder::Encoder;
use super::{Config, Layer};
use crate::base::Result;
use crate::graph::ops::Linear;
use crate::graph::{Graph, NodeId};

/// Of a model whose memory does not grow with the length.
pub const UNLIMITED_CONTEXT: usize = i32::MAX as usize;

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Llama,
    /// It may have a sliding window.
    Mistral,
    /// Its queries, keys and values have biases.
    Qwen2,
    /// Each head's queries and keys are normalized.
    Qwen3,
}

pub struct Architecture {
    /// The `model_type` of transformers, or the `architecture` of timm.
    pub name: &'static str,
    pub transformers: Option<Transformers>,
    /// For the text and image encoders of transformers.
    pub encoder: Option<Encoder>,
    /// Which of Llama's kin it is, if any.
    pub family: Option<Family>,
    /// How the names of the last layer's parameters begin.
    pub head: &'static str,
    /// The endings of the weights that are stored as (inputs, outputs).
    pub transposed: &'static [&'static str],
    /// The endings of stored tensors that have no effect, or only repeat what the options say.
    pub buffers: &'static [&'static str],
    pub add_layers: fn(&mut Graph, &mut Config) -> Result<NodeId>,
}

/// What a language model of transformers has besides.
pub struct Transformers {
    /// With the head that predicts tokens, and without it.
    pub classes: [&'static str; 2],
    /// Of the names of the second class's parameters within the first.
    pub prefix: &'static str,
    /// The table of tokens, to which the head may be tied.
    pub embedding: &'static str,
    pub head_weight: &'static str,
}

impl Architecture {
    /// The name of a parameter in a folder or an adapter that is of the model with another head.
    pub fn other_name(&self, name: &str) -> Option<String> {
        let prefix = match &self.transformers {
            Some(own) => own.prefix,
            None => self.encoder.as_ref()?.prefix,
        };
        Some(name.strip_prefix(prefix).map_or_else(|| [prefix, name].concat(), str::to_owned))
    }

    /// The name that a parameter or a layer has within transformers, which is the one that peft uses.
    pub fn module_name(&self, stored: &str) -> String {
        let renamed = self.encoder.iter().flat_map(|own| own.renamed);
        renamed.fold(stored.to_owned(), |name, (old, new)| name.replacen(old, new, 1))
    }

    pub fn build(&self, graph: &mut Graph, mut config: Config) -> Result {
        // Of the options that transformers reads for every model, only this one may act when it is off.
        let is_causal = self.encoder.is_none();
        if config.flag("is_causal", is_causal)? != is_causal {
            return Err(config.not_implemented("is_causal", !is_causal));
        }
        (self.add_layers)(graph, &mut config)?;
        config.finish()
    }

    pub fn is_transposed(&self, name: &str) -> bool {
        self.transposed.iter().any(|ending| name.ends_with(ending))
    }

    pub fn is_buffer(&self, name: &str) -> bool {
        self.buffers.iter().any(|ending| name.ends_with(ending))
    }

    /// The names of the head's weight and of the table, if the graph has only the second.
    pub fn tied_head(&self, graph: &Graph) -> Option<[&'static str; 2]> {
        let names = self.transformers.as_ref().map(|own| [own.head_weight, own.embedding]);
        names.filter(|names| names.map(|name| graph.parameter(name).is_ok()) == [false, true])
    }
}

/// The logits, from the table of tokens or from a weight like it.
pub fn head(
    graph: &mut Graph,
    name: &str,
    x: NodeId,
    table: NodeId,
    is_tied: bool,
    deviation: f64,
) -> Result<NodeId> {
    match is_tied {
        true => graph.add(Linear { x, weight: table, bias: None }),
        false => Layer::named(name, x, false).linear(graph, graph.shape(table)?[0], deviation),
    }
}
