//! The models that a `config.json` can describe, and how their folders store them.

use super::encoder::Encoder;
use super::{Config, Layer, bert, gpt2, llama, mamba, resnet, rwkv, staged_resnet, vit};
use crate::base::{Result, error};
use crate::graph::ops::Linear;
use crate::graph::{Graph, NodeId};

/// Of a model whose memory does not grow with the length.
pub const UNLIMITED_CONTEXT: usize = i32::MAX as usize;

pub struct Architecture {
    /// The `model_type` of transformers, or the `architecture` of timm.
    pub name: &'static str,
    pub transformers: Option<Transformers>,
    /// For the text and image encoders of transformers.
    pub encoder: Option<Encoder>,
    /// Which of Llama's kin it is, if any.
    pub family: Option<llama::Family>,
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
    pub fn of(config: &mut Config) -> Result<&'static Self> {
        let (key, name) = match (config.text("model_type")?, config.text("architecture")?) {
            (Some(name), _) => ("model_type", name),
            (None, Some(name)) => ("architecture", name),
            (None, None) => {
                return Err(error!(Format, "model_type is missing, and so is timm's architecture"));
            }
        };
        let all = [&gpt2::GPT2]
            .into_iter()
            .chain(llama::FAMILIES)
            .chain([&mamba::MAMBA, &rwkv::RWKV])
            .chain(bert::FAMILIES)
            .chain(vit::FAMILIES)
            .chain([&staged_resnet::RESNET])
            .chain(resnet::RESNETS);
        let mut known = all.filter(|known| known.is_from_timm() == (key == "architecture"));
        let names = known.clone().map(|known| known.name).collect::<Vec<_>>().join(", ");
        let found = known.find(|known| known.name == name);
        let found = found.ok_or_else(|| {
            config
                .not_implemented(key, format_args!("{name:?}"))
                .advising(format_args!("there are {names}"))
        })?;
        let classes = config.texts("architectures")?;
        let head_of = |class: &str| found.encoder.as_ref()?.head_of(class);
        config.head = classes.first().and_then(|class| head_of(class)).unwrap_or_default();
        let fits = |class: &str| {
            found.transformers.as_ref().is_some_and(|own| own.classes.contains(&class))
                || head_of(class).is_some()
        };
        match classes.iter().find(|class| !fits(class)) {
            Some(class) => Err(config.not_implemented("architectures", format_args!("{class:?}"))),
            None => Ok(found),
        }
    }

    fn is_from_timm(&self) -> bool {
        self.transformers.is_none() && self.encoder.is_none()
    }

    /// The name of a parameter in a folder or an adapter that is of the model with another head.
    pub fn other_name(&self, name: &str) -> Option<String> {
        match (&self.transformers, &self.encoder) {
            (Some(own), _) => name.strip_prefix(own.prefix).map(str::to_owned),
            (_, encoder) => encoder.as_ref().map(|own| own.other_name(name)),
        }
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
        let own =
            self.transformers.as_ref().filter(|own| graph.parameter(own.head_weight).is_err());
        own.map(|own| [own.head_weight, own.embedding])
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
