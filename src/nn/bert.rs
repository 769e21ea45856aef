//! BERT (Devlin et al. 2019), DistilBERT, RoBERTa and XLM-RoBERTa, with the options, defaults and names
//! of transformers.

use super::config::expect_multiple;
use super::encoder::*;
use super::{Architecture, Config, Layer, activate};
use super::{Head, Surroundings};
use crate::base::{Context, Dims, Dtype, Result, ensure};
use crate::graph::ops::*;
use crate::graph::{Graph, NodeId};
use crate::ops::attention::check_head_size;
use crate::ops::elementwise::{BinaryOp, CompareOp, UnaryOp};

#[derive(Clone, Copy, PartialEq)]
enum Family {
    Bert,
    /// It has no token types and no pooler.
    DistilBert,
    /// Its positions count the tokens that are not padding.
    Roberta,
}

macro_rules! family {
    ($family:ident, $name:literal, $class:literal, $prefix:literal) => {{
        const ENCODER: Encoder =
            Encoder { class: $class, prefix: $prefix, takes_images: false, renamed: &[] };
        Architecture {
            name: $name,
            transformers: None,
            encoder: Some(ENCODER),
            family: None,
            head: "classifier.",
            transposed: &[],
            buffers: &["embeddings.position_ids", "embeddings.token_type_ids"],
            add_layers: |graph, config| {
                Options::read(Family::$family, &ENCODER, config)?.add_layers(graph)
            },
        }
    }};
}

pub const FAMILIES: &[Architecture] = &[
    family!(Bert, "bert", "Bert", "bert."),
    family!(DistilBert, "distilbert", "DistilBert", "distilbert."),
    family!(Roberta, "roberta", "Roberta", "roberta."),
    family!(Roberta, "xlm-roberta", "XLMRoberta", "roberta."),
];

/// What a family calls the parts of a block.
struct Names {
    blocks: &'static str,
    projections: [&'static str; 3],
    /// A dense layer and the norm after it.
    attention_output: [&'static str; 2],
    inner: &'static str,
    output: [&'static str; 2],
}

const BERT_NAMES: Names = Names {
    blocks: "encoder.layer",
    projections: ["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: ["attention.output.dense", "attention.output.LayerNorm"],
    inner: "intermediate.dense",
    output: ["output.dense", "output.LayerNorm"],
};

const DISTILBERT_NAMES: Names = Names {
    blocks: "transformer.layer",
    projections: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention_output: ["attention.out_lin", "sa_layer_norm"],
    inner: "ffn.lin1",
    output: ["ffn.lin2", "output_layer_norm"],
};

struct Options {
    family: Family,
    task: Task,
    surroundings: Surroundings,
    vocabulary: usize,
    positions: usize,
    token_types: usize,
    padding: Option<usize>,
    blocks: usize,
    inner: usize,
    attention: SelfAttention,
    activation: UnaryOp,
    norm: NormSettings,
    dropout: f64,
    head_dropout: f64,
}

impl Options {
    fn read(family: Family, encoder: &Encoder, config: &mut Config) -> Result<Self> {
        let (task, is_distilled) = (encoder.task(config)?, family == Family::DistilBert);
        let either = |bert, distilled| if is_distilled { distilled } else { bert };
        let vocabulary =
            config.size("vocab_size", if family == Family::Roberta { 50_265 } else { 30_522 })?;
        let width = config.size(either("hidden_size", "dim hidden_size"), 768)?;
        let heads =
            config.size(either("num_attention_heads", "n_heads num_attention_heads"), 12)?;
        expect_multiple(("hidden_size", width), ("num_attention_heads", heads))?;
        check_head_size(width / heads).within("hidden_size / num_attention_heads")?;
        let blocks = either("num_hidden_layers", "n_layers num_hidden_layers");
        let has_padding = !config.is_null("pad_token_id");
        let padding = config.index("pad_token_id", vocabulary)?;

        let dropout = config.dropout(either("hidden_dropout_prob", "dropout"), 0.1)?;
        let head_dropout = match (is_distilled, task.head) {
            (true, Head::Sample) => config.dropout("seq_classif_dropout", 0.2)?,
            (true, _) => dropout,
            (false, _) => config.dropout("classifier_dropout", dropout)?,
        };
        let attention_dropout = either("attention_probs_dropout_prob", "attention_dropout");
        config.skip_if("position_embedding_type", "absolute");
        config.refuse(|name| ["position_embedding_type", "is_decoder"].contains(&name))?;
        // Sinusoids only differ in how the stored table of positions began. The rest is for other heads.
        config.skip("sinusoidal_pos_embds seq_classif_dropout qa_dropout");
        config.skip("tie_weights_ tie_word_embeddings sbert_ce_default_activation_function");
        Ok(Self {
            family,
            surroundings: config.surroundings,
            task,
            vocabulary,
            positions: config.size("max_position_embeddings", 512)?,
            token_types: if is_distilled { 0 } else { config.size("type_vocab_size", 2)? },
            padding: padding.or(has_padding.then_some(usize::from(family == Family::Roberta))),
            blocks: config.blocks(blocks, if is_distilled { 6 } else { 12 })?,
            inner: config.size(either("intermediate_size", "hidden_dim"), 3072)?,
            attention: SelfAttention {
                heads,
                width,
                has_bias: true,
                dropout: config.dropout(attention_dropout, 0.1)?,
                deviation: config.real("initializer_range", 0.02)?,
            },
            activation: config.activation(either("hidden_act", "activation"), "gelu")?,
            norm: NormSettings::layer(match is_distilled {
                true => 1e-12,
                false => config.real("layer_norm_eps", 1e-12)?,
            }),
            dropout,
            head_dropout,
        })
    }

    fn add_layers(&self, graph: &mut Graph) -> Result<NodeId> {
        let (prefix, names) = (self.task.prefix, self.names());
        let (mut x, mask) = self.embed(graph)?;
        for block in 0..self.blocks {
            let name = format!("{prefix}{}.{block}", names.blocks);
            // A classifier of whole texts reads only the first token, so the last block computes no other.
            let is_narrow = self.task.head == Head::Sample && block + 1 == self.blocks;
            let queries = if is_narrow { positions(graph, x, 0, 1)? } else { x };
            x = self.add_block(graph, &name, [queries, x], mask)?;
            graph.name_node(x, &name)?;
        }
        match self.task.head {
            Head::None => self.add_features(graph, x, mask),
            Head::Sample => self.add_text_head(graph, x),
            Head::Tokens => self.add_classifier(graph, "classifier", x),
        }
    }

    fn names(&self) -> &'static Names {
        if self.family == Family::DistilBert { &DISTILBERT_NAMES } else { &BERT_NAMES }
    }

    fn units(&self, units: usize) -> (usize, f64) {
        (units, self.attention.deviation)
    }

    /// Adds the inputs. Returns their embedding, and the mask.
    fn embed(&self, graph: &mut Graph) -> Result<(NodeId, NodeId)> {
        let Self { padding, attention: SelfAttention { width, deviation, .. }, .. } = *self;
        let counts_after = (self.family == Family::Roberta).then(|| padding.unwrap_or(1));
        let context = self.positions.saturating_sub(counts_after.map_or(0, |token| token + 1));
        ensure!(context > 0, Format, "max_position_embeddings is too small for even one token");
        let shape = Input::tokens(graph, context).shape;
        let mut input = |name: &str| {
            let (name, shape) = (Some(name.to_owned()), shape.clone());
            graph.add(Input { name, shape, ..Input::tokens(graph, context) })
        };
        let (tokens, mask) = (input("input_ids")?, input("attention_mask")?);
        let types = (self.token_types > 1).then(|| input("token_type_ids")).transpose()?;

        let name = |part: &str| format!("{}embeddings.{part}", self.task.prefix);
        let table = |graph: &mut Graph, part: &str, rows: usize| {
            Layer::named(&name(part), tokens, false).table(graph, [rows, width], deviation)
        };
        let look_up = |graph: &mut Graph, tokens, table, padding| {
            graph.add(Embedding { tokens, table, positions: None, padding })
        };
        let words = table(graph, "word_embeddings", self.vocabulary)?;
        let places = table(graph, "position_embeddings", self.positions)?;
        let positions = Some(places).filter(|_| counts_after.is_none());
        let mut x = graph.add(Embedding { tokens, table: words, positions, padding })?;
        if let Some(padding) = counts_after {
            let numbers = position_ids(graph, tokens, padding)?;
            let b = look_up(graph, numbers, places, Some(padding))?;
            x = graph.add(Arithmetic::sum(x, b))?;
        }
        if self.token_types > 0 {
            let table = table(graph, "token_type_embeddings", self.token_types)?;
            // With only one type, the table is a row that every token gets.
            let b = types.map_or(Ok(table), |types| look_up(graph, types, table, None))?;
            x = graph.add(Arithmetic { op: BinaryOp::Add, a: x, b, broadcasts: true })?;
        }
        let x = Layer::named(&name("LayerNorm"), x, true).norm(graph, self.norm)?;
        let x = dropout(graph, x, self.dropout)?;
        graph.name_node(x, &format!("{}embeddings", self.task.prefix))?;
        Ok((x, mask))
    }

    fn add_block(
        &self,
        graph: &mut Graph,
        block: &str,
        [queries, x]: [NodeId; 2],
        mask: NodeId,
    ) -> Result<NodeId> {
        let (names, name) = (self.names(), |part: &str| format!("{block}.{part}"));
        let add_onto = |graph: &mut Graph, stream, [linear, norm]: [&str; 2], x, rate| {
            let x = dense(graph, &name(linear), x, self.units(self.attention.width))?;
            let x = dropout(graph, x, rate)?;
            let sum = graph.add(Arithmetic::sum(stream, x))?;
            Layer::named(&name(norm), sum, true).norm(graph, self.norm)
        };
        let x = self.attention.add(graph, names.projections.map(name), [queries, x], Some(mask))?;
        let rate = if self.family == Family::DistilBert { 0.0 } else { self.dropout };
        let stream = add_onto(graph, queries, names.attention_output, x, rate)?;
        let x = dense(graph, &name(names.inner), stream, self.units(self.inner))?;
        let x = activate(graph, x, self.activation)?;
        add_onto(graph, stream, names.output, x, self.dropout)
    }

    /// The output is the last hidden state, or a sentence's embedding.
    fn add_features(&self, graph: &mut Graph, x: NodeId, mask: NodeId) -> Result<NodeId> {
        graph.name_node(x, "last_hidden_state")?;
        if self.surroundings.has_pooler && self.family != Family::DistilBert {
            let first = graph.add(Select { x, axis: 1, index: 0 })?;
            let pooled = self.add_inner_head(graph, "pooler.dense", first, UnaryOp::Tanh)?;
            graph.name_node(pooled, "pooler")?;
        }
        match self.surroundings.sentences {
            Some(pooling) => pooling.add(graph, x, mask),
            None => as_last_node(graph, x),
        }
    }

    fn add_text_head(&self, graph: &mut Graph, x: NodeId) -> Result<NodeId> {
        let mut x = graph.add(Select { x, axis: 1, index: 0 })?;
        let (inner, activation, last) = match self.family {
            Family::Bert => ("bert.pooler.dense", UnaryOp::Tanh, "classifier"),
            Family::DistilBert => ("pre_classifier", UnaryOp::Relu, "classifier"),
            Family::Roberta => {
                x = dropout(graph, x, self.head_dropout)?;
                ("classifier.dense", UnaryOp::Tanh, "classifier.out_proj")
            }
        };
        let x = self.add_inner_head(graph, inner, x, activation)?;
        self.add_classifier(graph, last, x)
    }

    fn add_inner_head(
        &self,
        graph: &mut Graph,
        name: &str,
        x: NodeId,
        activation: UnaryOp,
    ) -> Result<NodeId> {
        let x = dense(graph, name, x, self.units(self.attention.width))?;
        activate(graph, x, activation)
    }

    fn add_classifier(&self, graph: &mut Graph, name: &str, x: NodeId) -> Result<NodeId> {
        let x = dropout(graph, x, self.head_dropout)?;
        dense(graph, name, x, self.units(self.task.classes))
    }
}

/// RoBERTa numbers the tokens that are not padding, from `padding + 1` on. Padding gets its own id.
fn position_ids(graph: &mut Graph, tokens: NodeId, padding: usize) -> Result<NodeId> {
    let (dtype, bytes) = (Dtype::I32, (padding as i32).to_ne_bytes().into());
    let padding = graph.add(Constant { dtype, shape: Dims::SCALAR, bytes })?;
    let is_token = graph.add(Comparison { op: CompareOp::Ne, a: tokens, b: padding })?;
    let ones = graph.add(Convert { x: is_token, dtype })?;
    let counts = graph.add(CumulativeSum { x: ones, axis: 1, reverse: false })?;
    let a = graph.add(Arithmetic { op: BinaryOp::Mul, a: counts, b: ones, broadcasts: true })?;
    graph.add(Arithmetic { op: BinaryOp::Add, a, b: padding, broadcasts: true })
}
