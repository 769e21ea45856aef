//! GPT-2 (Radford et al. 2019), with the options, defaults and names of transformers.

use super::architecture::{Transformers, head};
use super::config::expect_multiple;
use super::{Architecture, Config, Layer};
use crate::base::{Context, Result};
use crate::graph::ops::*;
use crate::graph::{Graph, NodeId};
use crate::ops::attention::check_head_size;

pub const GPT2: Architecture = Architecture {
    name: "gpt2",
    transformers: Some(Transformers {
        classes: ["GPT2LMHeadModel", "GPT2Model"],
        prefix: "transformer.",
        embedding: "transformer.wte.weight",
        head_weight: "lm_head.weight",
    }),
    encoder: None,
    family: None,
    head: "lm_head.",
    transposed: &[".c_attn.weight", ".c_proj.weight", ".c_fc.weight"],
    buffers: &[".attn.bias", ".attn.masked_bias"],
    add_layers,
};

fn add_layers(graph: &mut Graph, config: &mut Config) -> Result<NodeId> {
    let (vocabulary, context) = (
        config.size("vocab_size", 50257)?,
        config.size("n_positions max_position_embeddings", 1024)?,
    );
    let (width, heads) =
        (config.size("n_embd hidden_size", 768)?, config.size("n_head num_attention_heads", 12)?);
    let (blocks, inner) =
        (config.blocks("n_layer num_hidden_layers", 12)?, config.size("n_inner", 4 * width)?);
    expect_multiple(("n_embd", width), ("n_head", heads))?;
    check_head_size(width / heads).within("n_embd / n_head")?;
    let activation = config.activation("activation_function", "gelu_new")?;
    let norm = NormSettings::layer(config.real("layer_norm_epsilon", 1e-5)?);
    let residual_dropout = config.dropout("resid_pdrop", 0.1)?;
    let dropout = config.dropout("attn_pdrop", 0.1)?;
    let scale = if config.flag("scale_attn_weights", true)? {
        1.0 / ((width / heads) as f64).sqrt()
    } else {
        1.0
    };
    let scales_by_depth = config.flag("scale_attn_by_inverse_layer_idx", false)?;
    let deviation = config.real("initializer_range", 0.02)?;
    // Each block adds twice to the residual stream, whose variance should not grow with the depth.
    let residual_deviation = deviation / (2.0 * blocks as f64).sqrt();
    // Scores are in f32 in any case, and the summary is another task's head.
    config.skip("reorder_and_upcast_attn n_ctx n_special predict_special_tokens");
    config.skip("summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout");

    let tokens = graph.add(Input::tokens(graph, context))?;
    let table = Layer::named("transformer.wte", tokens, false).table(
        graph,
        [vocabulary, width],
        deviation,
    )?;
    let positions =
        Layer::named("transformer.wpe", tokens, false).table(graph, [context, width], deviation)?;
    let embedded =
        graph.add(Embedding { tokens, table, positions: Some(positions), padding: None })?;
    let mut stream =
        graph.add(Dropout { x: embedded, rate: config.dropout("embd_pdrop", 0.1)? })?;

    for block in 0..blocks {
        let name = |part: &str| format!("transformer.h.{block}.{part}");
        let project_onto = |graph: &mut Graph, stream: NodeId, part: &str, x: NodeId| {
            let projected =
                Layer::named(&name(part), x, true).linear(graph, width, residual_deviation)?;
            let dropped = graph.add(Dropout { x: projected, rate: residual_dropout })?;
            graph.add(Arithmetic::sum(stream, dropped))
        };
        let scale = if scales_by_depth { scale / (block + 1) as f64 } else { scale };
        let settings =
            AttentionSettings { heads, key_heads: heads, causal: true, window: 0, scale, dropout };

        let x = Layer::named(&name("ln_1"), stream, true).norm(graph, norm)?;
        let x = Layer::named(&name("attn.c_attn"), x, true).linear(graph, 3 * width, deviation)?;
        let x = graph.add(Attention { q: x, keys_and_values: None, key_mask: None, settings })?;
        stream = project_onto(graph, stream, "attn.c_proj", x)?;

        let x = Layer::named(&name("ln_2"), stream, true).norm(graph, norm)?;
        let x = Layer::named(&name("mlp.c_fc"), x, true).linear(graph, inner, deviation)?;
        let x = graph.add(Activation::new(x, activation))?;
        stream = project_onto(graph, stream, "mlp.c_proj", x)?;
        graph.name_node(stream, &format!("transformer.h.{block}"))?;
    }
    let x = Layer::named("transformer.ln_f", stream, true).norm(graph, norm)?;
    head(graph, "lm_head", x, table, config.flag("tie_word_embeddings", true)?, deviation)
}
