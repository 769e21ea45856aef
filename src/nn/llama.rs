//! Llama (Touvron et al. 2023) and its kin, with the options, defaults and names of transformers.

use super::architecture::{Transformers, UNLIMITED_CONTEXT, head};
use super::config::expect_multiple;
use super::{Architecture, Config, Layer};
use crate::base::{Context, Result, ensure};
use crate::graph::ops::*;
use crate::graph::{Graph, NodeId};
use crate::ops::attention::check_head_size;
use crate::ops::elementwise::UnaryOp;
use crate::ops::rope::{Pairing, Rotation};

pub const LLAMA: Architecture = Architecture {
    name: "llama",
    transformers: Some(Transformers {
        classes: ["LlamaForCausalLM", "LlamaModel"],
        prefix: "model.",
        embedding: "model.embed_tokens.weight",
        head_weight: "lm_head.weight",
    }),
    head: "lm_head.",
    transposed: &[],
    buffers: &[".rotary_emb.inv_freq"],
    add_layers,
};

fn add_layers(graph: &mut Graph, config: &mut Config) -> Result<NodeId> {
    let (vocabulary, context) =
        (config.size("vocab_size", 32000)?, config.size("max_position_embeddings", 2048)?);
    let (width, inner) =
        (config.size("hidden_size", 4096)?, config.size("intermediate_size", 11008)?);
    let (blocks, heads) =
        (config.blocks("num_hidden_layers", 32)?, config.size("num_attention_heads", 32)?);
    let (key_heads, head_size) =
        (config.size("num_key_value_heads", heads)?, config.size("head_dim", width / heads)?);
    expect_multiple(("num_attention_heads", heads), ("num_key_value_heads", key_heads))?;
    let (attention_bias, mlp_bias) =
        (config.flag("attention_bias", false)?, config.flag("mlp_bias", false)?);
    let dropout = config.dropout("attention_dropout", 0.0)?;
    let settings = AttentionSettings { heads, key_heads, causal: true, scale: 0.0, dropout };
    let activation = config.activation("hidden_act", "silu")?;
    let (rotation, context) = rotation(config, context)?;
    // A window that covers the whole context hides nothing.
    config.skip_if_at_least("sliding_window", context);
    check_head_size(head_size).and_then(|()| rotation.check(head_size)).within("head_dim")?;
    let norm = NormSettings::rms(config.real("rms_norm_eps", 1e-6)?);
    let deviation = config.real("initializer_range", 0.02)?;
    let padding = config.index("pad_token_id", vocabulary)?;
    // Slicing the projections, as tensor parallelism once did, gives the same sums.
    config.skip("pretraining_tp is_llama_config");

    let tokens = graph.add(Input::tokens(graph, context))?;
    let table = Layer::named("model.embed_tokens", tokens, false).table(
        graph,
        [vocabulary, width],
        deviation,
    )?;
    let mut stream = graph.add(Embedding { tokens, table, positions: None, padding })?;

    for block in 0..blocks {
        let name = |part: &str| format!("model.layers.{block}.{part}");
        let linear = |graph: &mut Graph, part: &str, x: NodeId, units: usize| {
            let has_bias = if part.starts_with("mlp") { mlp_bias } else { attention_bias };
            Layer::named(&name(part), x, has_bias).linear(graph, units, deviation)
        };

        let x = Layer::named(&name("input_layernorm"), stream, false).norm(graph, norm)?;
        let q = linear(graph, "self_attn.q_proj", x, heads * head_size)?;
        let q = graph.add(Rope { x: q, heads, rotation })?;
        let k = linear(graph, "self_attn.k_proj", x, key_heads * head_size)?;
        let k = graph.add(Rope { x: k, heads: key_heads, rotation })?;
        let v = linear(graph, "self_attn.v_proj", x, key_heads * head_size)?;
        let x =
            graph.add(Attention { q, keys_and_values: Some([k, v]), key_mask: None, settings })?;
        let x = linear(graph, "self_attn.o_proj", x, width)?;
        stream = graph.add(Arithmetic::sum(stream, x))?;

        let x = Layer::named(&name("post_attention_layernorm"), stream, false).norm(graph, norm)?;
        let (gate, up) =
            (linear(graph, "mlp.gate_proj", x, inner)?, linear(graph, "mlp.up_proj", x, inner)?);
        let x = match activation {
            UnaryOp::Silu => graph.add(Swiglu { gate, up })?,
            op => {
                let gate = graph.add(Activation::new(gate, op))?;
                graph.add(Arithmetic::product(gate, up))?
            }
        };
        let x = linear(graph, "mlp.down_proj", x, width)?;
        stream = graph.add(Arithmetic::sum(stream, x))?;
        graph.name_node(stream, &format!("model.layers.{block}"))?;
    }
    let x = Layer::named("model.norm", stream, false).norm(graph, norm)?;
    head(graph, "lm_head", x, table, config.flag("tie_word_embeddings", false)?, deviation)
}

/// Returns the rotation and the context, which stretching the rotation extends beyond `positions`.
/// Newer versions of transformers write `rope_parameters`, with theta inside. Where an option has two
/// spellings, this prefers the one that transformers does.
fn rotation(config: &mut Config, positions: usize) -> Result<(Rotation, usize)> {
    let mut inner = config.nested(if config.has("rope_scaling") {
        "rope_scaling"
    } else {
        "rope_parameters"
    })?;
    config.skip("rope_scaling rope_parameters");
    let outer_theta = config.positive("rope_theta", Some(10_000.0))?;
    let theta = inner.positive("rope_theta", Some(outer_theta))?;
    for options in [&mut *config, &mut inner] {
        let share = options.real("partial_rotary_factor", 1.0)?;
        if share != 1.0 {
            return Err(options.not_implemented("partial_rotary_factor", share));
        }
    }
    let plain = Rotation {
        pairing: Pairing::Halves,
        theta,
        channels: 0,
        stretch: 1.0,
        short_wavelength: 0.0,
        long_wavelength: 0.0,
    };
    // The positions on which the model was trained before it was stretched.
    let mut original = positions as f64;
    let rotation = match inner
        .text("rope_type")?
        .or(inner.text("type")?)
        .as_deref()
        .unwrap_or("default")
    {
        "default" => plain,
        "linear" => Rotation { stretch: inner.positive("factor", None)?, ..plain },
        "llama3" => {
            for options in [&mut inner, config] {
                original = options.positive("original_max_position_embeddings", Some(original))?;
            }
            let (low, high) = (
                inner.positive("low_freq_factor", None)?,
                inner.positive("high_freq_factor", None)?,
            );
            ensure!(
                0.0 < low && low < high,
                Format,
                "low_freq_factor is {low}, expected more than 0 and less than high_freq_factor, {high}"
            );
            Rotation {
                stretch: inner.positive("factor", None)?,
                short_wavelength: original / high,
                long_wavelength: original / low,
                ..plain
            }
        }
        other => return Err(inner.not_implemented("rope_type", format_args!("{other:?}"))),
    };
    let is_stretched_already = original < positions as f64;
    let stretched = if is_stretched_already { 0.0 } else { original * rotation.stretch };
    inner.finish().map(|()| (rotation, (stretched as usize).clamp(positions, UNLIMITED_CONTEXT)))
}
