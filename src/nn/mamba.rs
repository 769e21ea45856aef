//! Mamba (Gu and Dao 2023), with the options, defaults and names of transformers.

use super::architecture::{Transformers, UNLIMITED_CONTEXT, head};
use super::layer::parameter;
use super::{Architecture, Config, Layer, activate};
use crate::base::{Context, Result, ensure};
use crate::graph::ops::*;
use crate::graph::stored::{Curve, Ramp};
use crate::graph::{Graph, NodeId};
use crate::ops::elementwise::UnaryOp;
use crate::ops::scan::{check_kernel_size, check_state_size};

pub const MAMBA: Architecture = Architecture {
    name: "mamba",
    transformers: Some(Transformers {
        classes: ["MambaForCausalLM", "MambaModel"],
        prefix: "backbone.",
        embedding: "backbone.embeddings.weight",
        head_weight: "lm_head.weight",
    }),
    encoder: None,
    family: None,
    head: "lm_head.",
    transposed: &[],
    buffers: &[],
    add_layers,
};

/// `x + mixer(rms_norm(x))`. `px_mamba_options` documents the fields.
#[derive(Clone, Copy)]
pub struct MambaBlock {
    pub inner_channels: usize,
    pub states: usize,
    pub kernel: usize,
    pub step_rank: usize,
    pub eps: f64,
    /// The least and the most that a step starts at.
    pub steps: [f64; 2],
    pub activation: UnaryOp,
    pub has_bias: bool,
    pub has_conv_bias: bool,
    /// Of the projections that follow the norm and the convolution; by default they keep the variance.
    pub deviation: Option<f64>,
    /// The mean and the deviation of the steps' projection, times the root of their rank.
    pub step_weights: [f64; 2],
    pub output_gain: f64,
}

/// Of a uniform distribution from -1 to 1.
const UNIFORM_DEVIATION: f64 = 0.577_350_269_189_625_8;

impl MambaBlock {
    pub fn with_defaults(channels: usize) -> Self {
        Self {
            inner_channels: channels.saturating_mul(2),
            states: 16,
            kernel: 4,
            step_rank: channels.div_ceil(16),
            eps: 1e-5,
            steps: [0.001, 0.1],
            activation: UnaryOp::Silu,
            has_bias: false,
            has_conv_bias: true,
            deviation: None,
            step_weights: [0.0, UNIFORM_DEVIATION],
            output_gain: 1.0,
        }
    }

    pub fn add(&self, graph: &mut Graph, name: &str, stream: NodeId) -> Result<NodeId> {
        let Self { inner_channels: inner, states, step_rank: rank, steps: [least, most], .. } =
            *self;
        let channels = graph.sequence_channels(stream)?;
        check_state_size(states)?;
        ensure!(
            1e-30 <= least && least <= most && most <= 1e30,
            Argument,
            "min_step is {least} and max_step is {most}, expected 1e-30 <= min_step <= max_step <= 1e30"
        );
        let own = |part: &str| format!("{name}.mixer.{part}");
        let over_root = |gain: f64, inputs: usize| gain / (inputs as f64).sqrt();
        let deviation = |inputs: usize| self.deviation.unwrap_or(over_root(1.0, inputs));
        let part = |graph: &mut Graph, x: NodeId, first: usize, count: usize| {
            graph.add(Slice::channels(x, first, count))
        };

        let x = Layer::named(&format!("{name}.norm"), stream, false)
            .norm(graph, NormSettings::rms(self.eps))?;
        let both = Layer::named(&own("in_proj"), x, self.has_bias).linear(
            graph,
            inner.saturating_mul(2),
            deviation(channels),
        )?;
        let x = part(graph, both, 0, inner)?;
        let x =
            Layer::named(&own("conv1d"), x, self.has_conv_bias).causal_conv(graph, self.kernel)?;
        let x = activate(graph, x, self.activation)?;

        let selected = Layer::named(&own("x_proj"), x, false).linear(
            graph,
            rank.saturating_add(2 * states),
            deviation(inner),
        )?;
        let [mean, spread] = self.step_weights.map(|value| over_root(value, rank));
        let steps = Ramp { from: least.ln(), to: most.ln(), power: 1.0, curve: Curve::Step };
        let step_sizes = Linear {
            x: part(graph, selected, 0, rank)?,
            weight: parameter(
                graph,
                own("dt_proj.weight"),
                &[inner, rank],
                Start::Normal(mean, spread),
            )?,
            bias: Some(parameter(graph, own("dt_proj.bias"), &[inner], Start::Ramp(steps))?),
        };
        let rates = Ramp { from: 1.0, to: states as f64, power: 1.0, curve: Curve::Log };
        let scan = Scan::Mamba {
            x,
            z: graph.add(step_sizes)?,
            log_a: parameter(graph, own("A_log"), &[inner, states], Start::Ramp(rates))?,
            b: part(graph, selected, rank, states)?,
            c: part(graph, selected, rank + states, states)?,
            d: parameter(graph, own("D"), &[inner], Start::Normal(1.0, 0.0))?,
        };
        let y = graph.add(scan)?;

        let gate = part(graph, both, inner, inner)?;
        let y = graph.add(Swiglu { gate, up: y })?;
        let deviation = over_root(self.output_gain * UNIFORM_DEVIATION, inner);
        let y =
            Layer::named(&own("out_proj"), y, self.has_bias).linear(graph, channels, deviation)?;
        graph.add(Arithmetic::sum(stream, y))
    }
}

impl Layer<'_> {
    /// Its weight starts as that of PyTorch's `Conv1d` does, but normal.
    pub fn causal_conv(&self, graph: &mut Graph, kernel: usize) -> Result<NodeId> {
        check_kernel_size(kernel)?;
        let shape = [graph.sequence_channels(self.input)?, 1, kernel];
        let start = Start::Normal(0.0, UNIFORM_DEVIATION / (kernel as f64).sqrt());
        let (weight, bias) = self.weight_and_bias(graph, shape.into(), start, shape[0])?;
        graph.add(Scan::CausalConv { x: self.input, weight, bias })
    }
}

fn add_layers(graph: &mut Graph, config: &mut Config) -> Result<NodeId> {
    let (vocabulary, width) = (config.size("vocab_size", 50280)?, config.size("hidden_size", 768)?);
    let (blocks, deviation) =
        (config.blocks("num_hidden_layers", 32)?, config.real("initializer_range", 0.1)?);
    let block = MambaBlock { deviation: Some(deviation), ..read_block(config, width, blocks)? };
    // The first are the names that the authors' code has for the options above, and its choice of
    // kernels; transformers reads none of them.
    config.skip("d_model d_inner n_layer pad_vocab_size_multiple fused_add_norm");
    config.skip("use_mambapy use_associative_scan residual_in_fp32");
    if !config.flag("rms_norm", true)? {
        return Err(config.not_implemented("rms_norm", false));
    }

    let tokens = graph.add(Input::tokens(graph, UNLIMITED_CONTEXT))?;
    let table = Layer::named("backbone.embeddings", tokens, false).table(
        graph,
        [vocabulary, width],
        deviation,
    )?;
    let mut stream = graph.add(Embedding { tokens, table, positions: None, padding: None })?;
    for index in 0..blocks {
        let name = format!("backbone.layers.{index}");
        stream = block.add(graph, &name, stream)?;
        graph.name_node(stream, &name)?;
    }
    let x =
        Layer::named("backbone.norm_f", stream, false).norm(graph, NormSettings::rms(block.eps))?;
    head(graph, "lm_head", x, table, config.flag("tie_word_embeddings", true)?, deviation)
}

fn read_block(config: &mut Config, width: usize, blocks: usize) -> Result<MambaBlock> {
    let defaults = MambaBlock::with_defaults(width);
    let expanded = config.size("expand", 2)? * width;
    let (floor, scale) =
        (config.real("time_step_floor", 1e-4)?, config.real("time_step_scale", 1.0)?);
    let steps = [
        config.positive("time_step_min", Some(defaults.steps[0]))?.max(floor),
        config.positive("time_step_max", Some(defaults.steps[1]))?.max(floor),
    ];
    let step_weights = match config.text("time_step_init_scheme")?.as_deref() {
        None | Some("random") => [0.0, scale * UNIFORM_DEVIATION],
        Some("constant") => [scale, 0.0],
        Some(other) => {
            return Err(config.not_implemented("time_step_init_scheme", format_args!("{other:?}")));
        }
    };
    config.skip_if("time_step_rank", "auto");
    let rescales = config.flag("rescale_prenorm_residual", false)?;
    let block = MambaBlock {
        inner_channels: config.size("intermediate_size", expanded)?,
        states: config.size("state_size", defaults.states)?,
        kernel: config.size("conv_kernel", defaults.kernel)?,
        step_rank: config.size("time_step_rank", defaults.step_rank)?,
        eps: config.real("layer_norm_epsilon", defaults.eps)?,
        steps,
        activation: config.activation("hidden_act", "silu")?,
        has_bias: config.flag("use_bias", defaults.has_bias)?,
        has_conv_bias: config.flag("use_conv_bias", defaults.has_conv_bias)?,
        deviation: None,
        step_weights,
        output_gain: if rescales { (blocks as f64).sqrt().recip() } else { 1.0 },
    };
    check_state_size(block.states).within("state_size")?;
    check_kernel_size(block.kernel).within("conv_kernel").map(|()| block)
}
