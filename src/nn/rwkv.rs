//! RWKV-4 (Peng et al. 2023), with the options, defaults and names of transformers.

use super::architecture::{Transformers, UNLIMITED_CONTEXT, head};
use super::layer::parameter;
use super::{Architecture, Config, Layer, activate};
use crate::base::{Result, ensure};
use crate::graph::ops::*;
use crate::graph::stored::{Curve, Ramp};
use crate::graph::{Graph, NodeId};
use crate::ops::elementwise::UnaryOp;

pub const RWKV: Architecture = Architecture {
    name: "rwkv",
    transformers: Some(Transformers {
        classes: ["RwkvForCausalLM", "RwkvModel"],
        prefix: "rwkv.",
        embedding: "rwkv.embeddings.weight",
        head_weight: "head.weight",
    }),
    encoder: None,
    family: None,
    head: "head.",
    transposed: &[],
    buffers: &[],
    add_layers,
};

/// Time mixing and then channel mixing, each after a layer norm and added to its input.
/// `px_rwkv_options` documents the fields.
pub struct RwkvBlock {
    pub attention_channels: usize,
    pub hidden_channels: usize,
    pub eps: f64,
    pub block: usize,
    pub blocks: usize,
}

impl RwkvBlock {
    /// Channels start with a range of decays and of mixes. Later blocks remember longer, and look
    /// less at the step before.
    pub fn add(&self, graph: &mut Graph, name: &str, stream: NodeId) -> Result<NodeId> {
        let Self { attention_channels: inner, block, blocks, .. } = *self;
        let channels = graph.sequence_channels(stream)?;
        ensure!(block < blocks, Argument, "block is {block}, expected less than blocks, {blocks}");
        let (depth, power) =
            (block as f64 / (blocks - 1).max(1) as f64, 1.0 - block as f64 / blocks as f64);
        let ramp = |from: f64, to: f64, power: f64| {
            Start::Ramp(Ramp { from, to, power, curve: Curve::Plain })
        };
        let own = |part: &str| format!("{name}.{part}");
        let norm = |graph: &mut Graph, part: &str, x: NodeId| {
            Layer::named(&own(part), x, true).norm(graph, NormSettings::layer(self.eps))
        };
        let dense = |graph: &mut Graph, part: &str, x: NodeId, units: usize| {
            Layer::named(&own(part), x, false).dense(graph, units, UnaryOp::Identity)
        };
        let shifted = |graph: &mut Graph,
                       [layer, part]: [&str; 2],
                       x: NodeId,
                       units: usize,
                       mix: Start| {
            let mix =
                parameter(graph, own(&format!("{layer}.time_mix_{part}")), &[1, 1, channels], mix)?;
            let x = graph.add(Scan::TokenShift { x, mix })?;
            dense(graph, &format!("{layer}.{part}"), x, units)
        };

        let x = norm(graph, "ln1", stream)?;
        let scan = Scan::Rwkv {
            r: shifted(graph, ["attention", "receptance"], x, inner, ramp(0.0, 1.0, power / 2.0))?,
            k: shifted(graph, ["attention", "key"], x, inner, ramp(0.0, 1.0, power))?,
            v: shifted(
                graph,
                ["attention", "value"],
                x,
                inner,
                ramp(0.3 * depth, 1.0 + 0.3 * depth, power),
            )?,
            log_w: parameter(
                graph,
                own("attention.time_decay"),
                &[inner],
                ramp(-5.0, 3.0, 0.7 + 1.3 * depth),
            )?,
            u: parameter(
                graph,
                own("attention.time_first"),
                &[inner],
                Start::Normal(0.3f64.ln(), 0.4),
            )?,
        };
        let y = graph.add(scan)?;
        let y = dense(graph, "attention.output", y, channels)?;
        let stream = graph.add(Arithmetic::sum(stream, y))?;

        let (x, mix) = (norm(graph, "ln2", stream)?, ramp(0.0, 1.0, power));
        let key = shifted(graph, ["feed_forward", "key"], x, self.hidden_channels, mix)?;
        let key = activate(graph, key, UnaryOp::Relu)?;
        let key = activate(graph, key, UnaryOp::Square)?;
        let value = dense(graph, "feed_forward.value", key, channels)?;
        let gate = shifted(graph, ["feed_forward", "receptance"], x, channels, mix)?;
        let gate = activate(graph, gate, UnaryOp::Sigmoid)?;
        let y = graph.add(Arithmetic::product(gate, value))?;
        graph.add(Arithmetic::sum(stream, y))
    }
}

/// So small that the first updates replace it; the norm that follows restores the scale.
const TABLE_DEVIATION: f64 = 1e-4;
/// In transformers, no option changes it.
const LAST_EPS: f64 = 1e-5;

fn add_layers(graph: &mut Graph, config: &mut Config) -> Result<NodeId> {
    let (vocabulary, width) =
        (config.size("vocab_size", 50277)?, config.size("hidden_size", 4096)?);
    let first = RwkvBlock {
        attention_channels: config.size("attention_hidden_size", width)?,
        hidden_channels: config.size("intermediate_size", 4 * width)?,
        eps: config.real("layer_norm_epsilon", 1e-5)?,
        block: 0,
        blocks: config.blocks("num_hidden_layers", 32)?,
    };
    // The first two bound a kernel of transformers. The third halves the stream every so many blocks
    // to suit f16, which the norms undo.
    config.skip("context_length max_position_embeddings rescale_every");

    let tokens = graph.add(Input::tokens(graph, UNLIMITED_CONTEXT))?;
    let table = Layer::named("rwkv.embeddings", tokens, false).table(
        graph,
        [vocabulary, width],
        TABLE_DEVIATION,
    )?;
    let x = graph.add(Embedding { tokens, table, positions: None, padding: None })?;
    let mut stream = Layer::named("rwkv.blocks.0.pre_ln", x, true)
        .norm(graph, NormSettings::layer(first.eps))?;
    for block in 0..first.blocks {
        let name = format!("rwkv.blocks.{block}");
        stream = RwkvBlock { block, ..first }.add(graph, &name, stream)?;
        graph.name_node(stream, &name)?;
    }
    let x = Layer::named("rwkv.ln_out", stream, true).norm(graph, NormSettings::layer(LAST_EPS))?;
    head(
        graph,
        "head",
        x,
        table,
        config.flag("tie_word_embeddings", false)?,
        0.5 / (width as f64).sqrt(),
    )
}
