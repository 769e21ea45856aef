use std::ffi::c_char;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::operands::{operand, ports};
use super::relevance::{read_bounds, read_rule};
use super::{PX_NO_NODE, px_bool, px_lrp_options, px_model, px_node, px_status, px_tensor};
use crate::base::{Context, Result, ensure};
use crate::graph::{MAX_NODES, MAX_PORTS, NodeId};
use crate::model::{Classes, Request, Target};
use crate::ops::relevance::{Rule, RuleKind};

/// A PX_EXPLAIN_ constant. The five that begin with EPSILON are composites: dense layers take the
/// epsilon rule, activations pass relevance on, and a batch norm is folded into the layer before it.
pub type px_explain_method = u32;

/// AttnLRP for a model with an embedding, attention or SwiGLU; or else epsilon-plus-flat if it has a
/// convolution, and epsilon if not.
pub const PX_EXPLAIN_AUTO: px_explain_method = 0;
/// Convolutions take the epsilon rule too.
pub const PX_EXPLAIN_EPSILON: px_explain_method = 1;
/// They take z-plus.
pub const PX_EXPLAIN_EPSILON_PLUS: px_explain_method = 2;
/// The same, but the first dense layer or convolution is flat.
pub const PX_EXPLAIN_EPSILON_PLUS_FLAT: px_explain_method = 3;
/// They take gamma, and the first of them the box.
pub const PX_EXPLAIN_EPSILON_GAMMA_BOX: px_explain_method = 4;
/// They take alpha-beta with 2 and 1.
pub const PX_EXPLAIN_EPSILON_ALPHA2_BETA1: px_explain_method = 5;
/// Input times a gradient in which an activation's derivative is `f(x) / x`, a norm's divisor is a
/// constant, a product of two activations gives each half, and attention gives the queries and the
/// keys a quarter each and the values half.
pub const PX_EXPLAIN_ATTN_LRP: px_explain_method = 6;
/// The same, but the values get all, and so does what a product gates. The gate is the factor that
/// comes from an activation, or else the first.
pub const PX_EXPLAIN_CP_LRP: px_explain_method = 7;
pub const PX_EXPLAIN_GRADIENT: px_explain_method = 8;
pub const PX_EXPLAIN_INPUT_TIMES_GRADIENT: px_explain_method = 9;
/// Along the straight line from the baselines to the inputs, by the trapezoid rule.
pub const PX_EXPLAIN_INTEGRATED_GRADIENTS: px_explain_method = 10;

/// In px_explain_options, the class with the largest output; as a contrast, the largest but the target.
pub const PX_CLASS_TOP: i64 = -1;
/// As a contrast, none.
pub const PX_CLASS_NONE: i64 = -2;

/// The score that is explained is the target's output less the contrast's, or else the sum of the
/// output times `output_seed`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_explain_options {
    pub struct_size: usize,
    /// PX_EXPLAIN_AUTO.
    pub method: px_explain_method,
    /// The node to explain; PX_NO_NODE, the default, for the first output of floats. For
    /// classes it is (batch, classes) or (batch, length, classes).
    pub output: px_node,
    /// PX_CLASS_TOP.
    pub target: i64,
    /// PX_CLASS_NONE.
    pub contrast: i64,
    /// Where not NULL, they replace those two: an integer for each sample.
    pub targets: *const px_tensor,
    pub contrasts: *const px_tensor,
    /// In a sequence of outputs; -1, for the last.
    pub position: i64,
    /// Floats of the output's shape, or NULL.
    pub output_seed: *const px_tensor,
    /// For each tensor of relevance, the node whose it is. NULL stands for the inputs.
    pub nodes: *const px_node,
    /// Of a composite's epsilon rule; 1e-6.
    pub eps: f64,
    /// The eps of every other division; 1e-6.
    pub stabilizer: f64,
    /// For a composite, as in px_lrp_options.
    pub gamma: f64,
    pub low: f64,
    pub high: f64,
    pub lows: *const px_tensor,
    pub highs: *const px_tensor,
    pub ignore_bias: px_bool,
    /// The intervals of integrated gradients; 32.
    pub steps: u32,
    /// For integrated gradients, a tensor like each input, or NULL for zeros. The baseline of tokens is
    /// always an embedding of zeros.
    pub baselines: *const px_tensor,
    /// `rules[i]` replaces the method's rule in the dense layers and convolutions that `layers[i]`
    /// selects, as px_model_freeze does; later ones win. Gradients take no rules, and AttnLRP and
    /// CP-LRP neither the box nor the flat one.
    pub layers: *const *const c_char,
    pub rules: *const *const px_lrp_options,
    pub rule_count: usize,
}

/// Of one sample.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_explanation {
    /// Set by the caller in the first of an array, and taken for all.
    pub struct_size: usize,
    /// The classes that were explained, or PX_CLASS_NONE.
    pub target: i64,
    pub contrast: i64,
    /// For integrated gradients, less the baseline's.
    pub score: f64,
    /// Summed over all tensors of relevance.
    pub relevance: f64,
    /// `relevance / score`, or 0 if the score is 0.
    pub conserved: f64,
}

growable!(px_explain_options: 168, px_explanation: 48);

const DEFAULTS: px_explain_options = px_explain_options {
    struct_size: 0,
    method: PX_EXPLAIN_AUTO,
    output: PX_NO_NODE,
    target: PX_CLASS_TOP,
    contrast: PX_CLASS_NONE,
    targets: std::ptr::null(),
    contrasts: std::ptr::null(),
    position: -1,
    output_seed: std::ptr::null(),
    nodes: std::ptr::null(),
    eps: 1e-6,
    stabilizer: 1e-6,
    gamma: 0.25,
    low: f64::NAN,
    high: f64::NAN,
    lows: std::ptr::null(),
    highs: std::ptr::null(),
    ignore_bias: 0,
    steps: 32,
    baselines: std::ptr::null(),
    layers: std::ptr::null(),
    rules: std::ptr::null(),
    rule_count: 0,
};

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_explain_options_init(
    options: *mut px_explain_options,
    size: usize,
) -> px_status {
    guard("px_explain_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Says how much each element of the inputs, or of other nodes, adds to a score. Each of `relevance`
/// is floats of its node's shape; a token's is taken at its embedding, without its position's, and
/// summed over the channels. `explanations` has an entry for each sample, or is NULL with a count of 0.
///
/// Layers act as in a prediction, but in f32 or wider whatever the precision. The model and its
/// gradient stay as they are. It synchronizes. A class out of range, a rule that does not fit, and a
/// custom op without a relevance callback are errors that name the layer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_explain(
    model: *mut px_model,
    inputs: *const px_tensor,
    input_count: usize,
    options: *const px_explain_options,
    relevance: *const px_tensor,
    relevance_count: usize,
    explanations: *mut px_explanation,
    explanation_count: usize,
) -> px_status {
    guard("px_model_explain", || {
        // SAFETY: arrays with their counts, and structs, as documented.
        let (inputs, relevance, options, first) = unsafe {
            (
                ports("inputs", inputs, input_count)?,
                ports("relevance", relevance, relevance_count)?,
                read_struct("options", options, DEFAULTS)?,
                (explanation_count > 0)
                    .then(|| StructOut::new("explanations", explanations))
                    .transpose()?,
            )
        };
        let baseline_count = if options.baselines.is_null() { 0 } else { input_count };
        // SAFETY: the options' pointers are as documented.
        let baselines = unsafe { ports("baselines", options.baselines, baseline_count) }?;
        // SAFETY: as above.
        let request = Request {
            baselines: &baselines,
            ..unsafe { read_request(&options, relevance.len()) }?
        };
        let wanted = (explanation_count > 0).then_some(explanation_count);
        let samples = open_model(model)?.explain(&inputs, &request, &relevance, wanted)?;
        let Some(first) = first else { return Ok(()) };
        for (index, sample) in samples.into_iter().enumerate() {
            let class = |class: Option<usize>| class.map_or(PX_CLASS_NONE, |class| class as i64);
            // SAFETY: the array has an entry for each sample.
            unsafe { first.nth(index) }.write(px_explanation {
                struct_size: 0,
                target: class(sample.choice.target),
                contrast: class(sample.choice.contrast),
                score: sample.score,
                relevance: sample.relevance,
                conserved: if sample.score == 0.0 { 0.0 } else { sample.relevance / sample.score },
            });
        }
        Ok(())
    })
}

unsafe fn read_request<'a>(options: &px_explain_options, sites: usize) -> Result<Request<'a>> {
    let px_explain_options { eps, gamma, low, high, lows, highs, rule_count, nodes, .. } = *options;
    let ignores_bias = boolean("ignore_bias", options.ignore_bias)?;
    // SAFETY: the caller passes options whose pointers are as documented.
    unsafe {
        let layers = array("layers", options.layers, rule_count, MAX_NODES)?;
        let rules = array("rules", options.rules, rule_count, MAX_NODES)?;
        let overrides = layers.iter().zip(rules).enumerate().map(|(index, (&layer, &rule))| {
            let read = || Ok((optional_text("the layer", layer)?, read_rule("the rule", rule)?));
            read().within(format_args!("rules[{index}]"))
        });
        let nodes =
            (!nodes.is_null()).then(|| array("nodes", nodes, sites, MAX_PORTS)).transpose()?;
        Ok(Request {
            method: decode("method", options.method)?,
            composite: (
                Rule { gamma, ignores_bias, ..Rule::new(RuleKind::Epsilon, eps) },
                read_bounds([low, high], [lows, highs])?,
            ),
            stabilizer: options.stabilizer,
            overrides: overrides.collect::<Result<_>>()?,
            output: (options.output != PX_NO_NODE).then_some(options.output as NodeId),
            target: read_target(options)?,
            sites: nodes.map(|nodes| nodes.iter().map(|&node| node as NodeId).collect()),
            steps: options.steps as usize,
            baselines: &[],
        })
    }
}

unsafe fn read_target(options: &px_explain_options) -> Result<Target> {
    // SAFETY: the caller passes options whose pointers are NULL or lead to tensors.
    let [seed, targets, contrasts] = [options.output_seed, options.targets, options.contrasts]
        .map(|tensor| unsafe { tensor.as_ref() });
    if seed.is_some() {
        let has_classes = targets.or(contrasts).is_some()
            || (options.target, options.contrast, options.position)
                != (PX_CLASS_TOP, PX_CLASS_NONE, -1);
        ensure!(
            !has_classes,
            Argument,
            "output_seed is given beside a target, a contrast or a position"
        );
        return Ok(Target::Seed(operand("output_seed", seed)?.tensor()));
    }
    let classes = |name, tensor: Option<&px_tensor>, class| match tensor {
        None => Ok(Classes::All(class)),
        _ => operand(name, tensor).map(|held| Classes::Each(held.tensor())),
    };
    Ok(Target::Class {
        target: classes("targets", targets, options.target)?,
        contrast: classes("contrasts", contrasts, options.contrast)?,
        position: options.position,
    })
}
