//! What the text and image encoders of transformers share: their heads, and how folders name them.

use serde_json::Value;

use super::{Config, Head, Json, Layer};
use crate::base::{Result, ensure};
use crate::graph::ops::{Attention, AttentionSettings, Dropout, Reshape, Slice};
use crate::graph::stored::Size;
use crate::graph::{Graph, NodeId};

/// The layers between an encoder and its classifier. A new head keeps those that the folder has.
const INNER_HEADS: [&str; 3] = ["pooler.", "pre_classifier.", "classifier.dense."];
/// The heads that only serve pretraining. No model here has them, and only some have the pooler.
const PRETRAINING_HEADS: [&str; 6] =
    ["cls.", "lm_head.", "vocab_transform.", "vocab_layer_norm.", "vocab_projector.", "pooler."];
/// The heads that a new one replaces.
const TASK_HEADS: [&str; 3] = ["classifier.", "pre_classifier.", "qa_outputs."];

pub struct Encoder {
    /// How the names of its classes in transformers begin.
    pub class: &'static str,
    /// What a model with a head puts before the names of the encoder's parameters.
    pub prefix: &'static str,
    pub takes_images: bool,
    /// Parts of the stored names, and what transformers 5 calls them once it has loaded a folder.
    pub renamed: &'static [(&'static str, &'static str)],
}

/// The head that a folder names, and what follows from it.
pub(super) struct Task {
    pub head: Head,
    pub classes: usize,
    pub prefix: &'static str,
}

impl Encoder {
    pub fn class_with(&self, head: Head) -> String {
        let ending = match head {
            Head::None => "Model",
            Head::Sample if self.takes_images => "ForImageClassification",
            Head::Sample => "ForSequenceClassification",
            Head::Tokens => "ForTokenClassification",
        };
        format!("{}{ending}", self.class)
    }

    /// A model that is stored with its head for pretraining loads without it.
    pub fn head_of(&self, class: &str) -> Option<Head> {
        match (class.strip_prefix(self.class)?, self.takes_images) {
            ("Model", _) | ("ForMaskedLM" | "ForPreTraining", false) => Some(Head::None),
            ("ForImageClassification", true) | ("ForSequenceClassification", false) => {
                Some(Head::Sample)
            }
            ("ForTokenClassification", false) => Some(Head::Tokens),
            _ => None,
        }
    }

    pub fn head_in(&self, config: &Json) -> Head {
        let class = config.get("architectures").and_then(|classes| classes[0].as_str());
        class.and_then(|class| self.head_of(class)).unwrap_or_default()
    }

    /// Rewrites the options for a new head, which is of the folder's kind unless it is `for_tokens`.
    pub fn set_classes(&self, config: &mut Json, classes: usize, for_tokens: bool) -> Result {
        ensure!(
            !(for_tokens && self.takes_images),
            Argument,
            "PX_PRETRAINED_CLASSIFY_TOKENS is set, but the model takes images"
        );
        let is_for_tokens = for_tokens || self.head_in(config) == Head::Tokens;
        let head = if is_for_tokens { Head::Tokens } else { Head::Sample };
        for name in ["id2label", "label2id", "_num_labels", "problem_type", "finetuning_task"] {
            config.remove(name);
        }
        config.insert("architectures".into(), vec![self.class_with(head)].into());
        config.insert("num_labels".into(), classes.into());
        Ok(())
    }

    /// Whether the parameter belongs to a head that is trained along with an adapter, as in peft.
    pub fn is_task_head(&self, name: &str) -> bool {
        self.is_among(name, &TASK_HEADS)
    }

    pub fn is_inner_head(&self, name: &str) -> bool {
        self.is_among(name, &INNER_HEADS)
    }

    /// Whether a stored weight that the model has no place for may be left out.
    pub fn may_drop(&self, name: &str, has_new_head: bool) -> bool {
        self.is_among(name, &PRETRAINING_HEADS) || has_new_head && self.is_among(name, &TASK_HEADS)
    }

    fn is_among(&self, name: &str, layers: &[&str]) -> bool {
        let name = name.strip_prefix(self.prefix).unwrap_or(name);
        layers.iter().any(|layer| name.starts_with(layer))
    }

    pub(super) fn task(&self, config: &mut Config) -> Result<Task> {
        let named = config.peek("id2label").and_then(Value::as_object).map(Json::len);
        let stated = config.count("num_labels", 2)?;
        let (head, classes) = (config.head, named.unwrap_or(stated));
        ensure!(classes > 0 || head == Head::None, Format, "the model has a head, but no labels");
        Ok(Task { head, classes, prefix: if head == Head::None { "" } else { self.prefix } })
    }
}

pub(super) fn dense(
    graph: &mut Graph,
    name: &str,
    x: NodeId,
    (units, deviation): (usize, f64),
) -> Result<NodeId> {
    Layer::named(name, x, true).linear(graph, units, deviation)
}

pub(super) fn dropout(graph: &mut Graph, x: NodeId, rate: f64) -> Result<NodeId> {
    if rate > 0.0 { graph.add(Dropout { x, rate }) } else { Ok(x) }
}

/// Some positions of a sequence.
pub(super) fn positions(graph: &mut Graph, x: NodeId, start: i64, end: i64) -> Result<NodeId> {
    graph.add(Slice { x, axis: 1, start, end, step: 1 })
}

/// Repeats a sequence as the graph's last node, which is its output.
pub(super) fn as_last_node(graph: &mut Graph, x: NodeId) -> Result<NodeId> {
    graph.add(Reshape { x, shape: vec![Size::Same; 3] })
}

/// Attention of `queries` to all of `x`, with the three projections of those names before it.
pub(super) struct SelfAttention {
    pub heads: usize,
    pub width: usize,
    pub has_bias: bool,
    pub dropout: f64,
    pub deviation: f64,
}

impl SelfAttention {
    pub fn add(
        &self,
        graph: &mut Graph,
        names: [String; 3],
        [queries, x]: [NodeId; 2],
        key_mask: Option<NodeId>,
    ) -> Result<NodeId> {
        let Self { heads, width, has_bias, dropout, deviation } = *self;
        let mut project = |which: usize, x: NodeId| {
            Layer::named(&names[which], x, has_bias).linear(graph, width, deviation)
        };
        let (q, keys_and_values) = (project(0, queries)?, Some([project(1, x)?, project(2, x)?]));
        let (key_heads, causal) = (heads, false);
        let settings =
            AttentionSettings { heads, key_heads, causal, window: 0, scale: 0.0, dropout };
        graph.add(Attention { q, keys_and_values, key_mask, settings })
    }
}
