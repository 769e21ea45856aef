//! Llama (Touvron et al. 2023) and its kin, with the options, defaults and names of transformers.

use super::architecture::Family;
use super::architecture::{Transformers, head};
use super::config::expect_multiple;
use super::positions::Positions;
use super::{Architecture, Config, Layer, SentencePooling};
use crate::base::{Context, Result, ensure};
use crate::graph::ops::*;
use crate::graph::stored::Size;
use crate::graph::{Graph, NodeId};
use crate::ops::attention::check_head_size;
use crate::ops::elementwise::UnaryOp;

macro_rules! family {
    ($family:ident, $name:literal) => {
        Architecture {
            name: $name,
            transformers: Some(Transformers {
                classes: [
                    concat!(stringify!($family), "ForCausalLM"),
                    concat!(stringify!($family), "Model"),
                ],
                prefix: "model.",
                embedding: "model.embed_tokens.weight",
                head_weight: "lm_head.weight",
            }),
            encoder: None,
            family: Some(Family::$family),
            head: "lm_head.",
            transposed: &[],
            buffers: &[".rotary_emb.inv_freq"],
            add_layers: |graph, config| Options::read(Family::$family, config)?.add_layers(graph),
        }
    };
}

pub const FAMILIES: &[Architecture] = &[
    family!(Llama, "llama"),
    family!(Mistral, "mistral"),
    family!(Qwen2, "qwen2"),
    family!(Qwen3, "qwen3"),
];

pub struct Options {
    pub family: Family,
    pub vocabulary: usize,
    pub width: usize,
    pub inner: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_size: usize,
    pub positions: Positions,
    /// For each block, the keys that a query sees; 0 for all.
    pub windows: Vec<usize>,
    pub eps: f64,
    pub activation: UnaryOp,
    pub attention_bias: bool,
    mlp_bias: bool,
    dropout: f64,
    deviation: f64,
    padding: Option<usize>,
    is_tied: bool,
    /// An embedding model has it in place of the head.
    pub pooling: Option<SentencePooling>,
}

impl Options {
    pub fn read(family: Family, config: &mut Config) -> Result<Self> {
        let (vocabulary, inner, positions) = match family {
            Family::Llama => (32_000, 11_008, 2048),
            Family::Mistral => (32_000, 14_336, 131_072),
            Family::Qwen2 | Family::Qwen3 => (151_936, 22_016, 32_768),
        };
        let (vocabulary, width) =
            (config.size("vocab_size", vocabulary)?, config.size("hidden_size", 4096)?);
        let (blocks, heads) =
            (config.blocks("num_hidden_layers", 32)?, config.size("num_attention_heads", 32)?);
        let key_heads = match family {
            _ if config.is_null("num_key_value_heads") => heads,
            Family::Llama => heads,
            Family::Mistral => 8,
            Family::Qwen2 | Family::Qwen3 => 32,
        };
        let key_heads = config.size("num_key_value_heads", key_heads)?;
        expect_multiple(("num_attention_heads", heads), ("num_key_value_heads", key_heads))?;
        let head_size =
            config.size("head_dim", if family == Family::Qwen3 { 128 } else { width / heads })?;
        check_head_size(head_size).within("head_dim")?;
        let positions = config.size("max_position_embeddings", positions)?;
        let positions = Positions::read(config, positions, head_size)?;
        positions.rotation.check(head_size).within("head_dim")?;
        // Slicing the projections, as tensor parallelism once did, gives the same sums.
        config.skip("pretraining_tp is_llama_config");
        Ok(Self {
            family,
            vocabulary,
            width,
            inner: config.size("intermediate_size", inner)?,
            heads,
            key_heads,
            head_size,
            windows: windows(family, config, blocks, positions.context)?,
            positions,
            eps: config.real("rms_norm_eps", 1e-6)?,
            activation: config.activation("hidden_act", "silu")?,
            attention_bias: matches!(family, Family::Llama | Family::Qwen3)
                && config.flag("attention_bias", false)?,
            mlp_bias: family == Family::Llama && config.flag("mlp_bias", false)?,
            dropout: config.dropout("attention_dropout", 0.0)?,
            deviation: config.real("initializer_range", 0.02)?,
            padding: config.index("pad_token_id", vocabulary)?,
            is_tied: config.flag("tie_word_embeddings", false)?,
            pooling: config.surroundings.sentences,
        })
    }

    fn add_layers(&self, graph: &mut Graph) -> Result<NodeId> {
        let Self { vocabulary, width, deviation, padding, .. } = *self;
        let context = self.positions.context;
        // An embedding model has the names and the inputs that transformers gives a model without a head.
        let (prefix, tokens, mask) = if self.pooling.is_some() {
            let shape = Input::tokens(graph, context).shape;
            let mut input = |name: &str| {
                let (name, shape) = (Some(name.to_owned()), shape.clone());
                graph.add(Input { name, shape, ..Input::tokens(graph, context) })
            };
            ("", input("input_ids")?, Some(input("attention_mask")?))
        } else {
            ("model.", graph.add(Input::tokens(graph, context))?, None)
        };
        let table = Layer::named(&format!("{prefix}embed_tokens"), tokens, false).table(
            graph,
            [vocabulary, width],
            deviation,
        )?;
        let mut stream = graph.add(Embedding { tokens, table, positions: None, padding })?;
        for (block, &window) in self.windows.iter().enumerate() {
            let name = format!("{prefix}layers.{block}");
            let x = self.norm(graph, &format!("{name}.input_layernorm"), stream)?;
            let x = self.attention(graph, &format!("{name}.self_attn"), x, window, mask)?;
            stream = graph.add(Arithmetic::sum(stream, x))?;
            let x = self.norm(graph, &format!("{name}.post_attention_layernorm"), stream)?;
            let x = self.feed_forward(graph, &format!("{name}.mlp"), x)?;
            stream = graph.add(Arithmetic::sum(stream, x))?;
            graph.name_node(stream, &name)?;
        }
        let x = self.norm(graph, &format!("{prefix}norm"), stream)?;
        match self.pooling.zip(mask) {
            Some((pooling, mask)) => pooling.add(graph, x, mask),
            None => head(graph, "lm_head", x, table, self.is_tied, deviation),
        }
    }

    fn norm(&self, graph: &mut Graph, name: &str, x: NodeId) -> Result<NodeId> {
        Layer::named(name, x, false).norm(graph, NormSettings::rms(self.eps))
    }

    fn attention(
        &self,
        graph: &mut Graph,
        name: &str,
        x: NodeId,
        window: usize,
        key_mask: Option<NodeId>,
    ) -> Result<NodeId> {
        let Self { heads, key_heads, head_size, dropout, deviation, .. } = *self;
        let Positions { rotation, magnitude, .. } = self.positions;
        let has_bias = self.attention_bias || self.family == Family::Qwen2;
        let project = |graph: &mut Graph, letter: char, heads: usize| {
            Layer::named(&format!("{name}.{letter}_proj"), x, has_bias).linear(
                graph,
                heads * head_size,
                deviation,
            )
        };
        let rotated = |graph: &mut Graph, letter: char, heads: usize| {
            let mut x = project(graph, letter, heads)?;
            if self.family == Family::Qwen3 {
                let shape =
                    vec![Size::Same, Size::Same, Size::Number(heads), Size::Number(head_size)];
                x = graph.add(Reshape { x, shape })?;
                x = self.norm(graph, &format!("{name}.{letter}_norm"), x)?;
                x = graph.add(Reshape::merge_heads(x))?;
            }
            graph.add(Rope { x, heads, rotation })
        };
        let (q, k) = (rotated(graph, 'q', heads)?, rotated(graph, 'k', key_heads)?);
        let keys_and_values = Some([k, project(graph, 'v', key_heads)?]);
        let scale =
            if magnitude == 1.0 { 0.0 } else { magnitude.powi(2) / (head_size as f64).sqrt() };
        let settings = AttentionSettings { heads, key_heads, causal: true, window, scale, dropout };
        let x = graph.add(Attention { q, keys_and_values, key_mask, settings })?;
        Layer::named(&format!("{name}.o_proj"), x, self.attention_bias)
            .linear(graph, self.width, deviation)
    }

    fn feed_forward(&self, graph: &mut Graph, name: &str, x: NodeId) -> Result<NodeId> {
        let linear = |graph: &mut Graph, part: &str, x: NodeId, units: usize| {
            Layer::named(&format!("{name}.{part}"), x, self.mlp_bias).linear(
                graph,
                units,
                self.deviation,
            )
        };
        let (gate, up) =
            (linear(graph, "gate_proj", x, self.inner)?, linear(graph, "up_proj", x, self.inner)?);
        let x = match self.activation {
            UnaryOp::Silu => graph.add(Swiglu { gate, up })?,
            op => {
                let gate = graph.add(Activation::new(gate, op))?;
                graph.add(Arithmetic::product(gate, up))?
            }
        };
        linear(graph, "down_proj", x, self.width)
    }
}

/// A window that covers the whole context hides nothing, and counts as none.
fn windows(
    family: Family,
    config: &mut Config,
    blocks: usize,
    context: usize,
) -> Result<Vec<usize>> {
    if family == Family::Llama {
        config.skip_if_at_least("sliding_window", context);
        return Ok(vec![0; blocks]);
    }
    let window =
        if config.is_null("sliding_window") { 0 } else { config.size("sliding_window", 4096)? };
    let window = if window < context { window } else { 0 };
    if family == Family::Mistral {
        config.refuse(|name| name == "layer_types")?;
        return Ok(vec![window; blocks]);
    }
    let window = if config.flag("use_sliding_window", false)? { window } else { 0 };
    let (first, kinds) = (config.count("max_window_layers", 28)?, config.texts("layer_types")?);
    ensure!(
        kinds.is_empty() || kinds.len() == blocks,
        Format,
        "layer_types has {} entries, but num_hidden_layers is {blocks}",
        kinds.len()
    );
    let of_block = |block: usize| match kinds.get(block).map(String::as_str) {
        None => Ok(if block >= first { window } else { 0 }),
        Some("sliding_attention") => Ok(window),
        Some("full_attention") => Ok(0),
        Some(other) => Err(config.not_implemented("layer_types", format_args!("{other:?}"))),
    };
    (0..blocks).map(of_block).collect()
}
