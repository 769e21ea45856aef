use std::collections::BTreeMap;
use std::ffi::c_char;

use super::arguments::*;
use super::guard::guard;
use super::operands::{operand, ports};
use super::relevance::{read_bounds, read_rule};
use super::{PX_NO_NODE, px_bool, px_lrp_options, px_node, px_status, px_tensor};
use crate::base::{Context, Result, check_free_memory, ensure};
use crate::graph::{Condition, Focus, MAX_NODES, MAX_PORTS, NodeId, RuleSettings};
use crate::model::{Classes, Request, Target};
use crate::ops::relevance::{Rule, RuleKind};

/// An explanation method: a PX_EXPLAIN_ constant. The five whose names begin with EPSILON are
/// composites of LRP rules. In all five, dense layers use the epsilon rule, activations pass
/// relevance through unchanged, and a batch norm is folded into the layer before it.
pub type px_explain_method = u32;

/// Chooses a method from the layers that lead to the output: CP-LRP with gamma if there is a
/// convolution, or else AttnLRP if there is an embedding, attention or SwiGLU, or else epsilon. If
/// `avoid_lrp` or a custom op rules out LRP, it chooses Grad-CAM for images, integrated gradients
/// for other inputs, and occlusion if a custom op has no gradient. If `rules` contains a box or flat
/// rule, it chooses a composite.
pub const PX_EXPLAIN_AUTO: px_explain_method = 0;
/// A composite in which convolutions also use the epsilon rule.
pub const PX_EXPLAIN_EPSILON: px_explain_method = 1;
/// A composite in which convolutions use the z-plus rule.
pub const PX_EXPLAIN_EPSILON_PLUS: px_explain_method = 2;
/// A composite in which convolutions use the z-plus rule, and the first dense layer or convolution
/// uses the flat rule.
pub const PX_EXPLAIN_EPSILON_PLUS_FLAT: px_explain_method = 3;
/// A composite in which the first convolution uses the box rule, and the other convolutions use the
/// gamma rule.
pub const PX_EXPLAIN_EPSILON_GAMMA_BOX: px_explain_method = 4;
/// A composite in which convolutions use the alpha-beta rule, with an alpha of 2 and a beta of 1.
pub const PX_EXPLAIN_EPSILON_ALPHA2_BETA1: px_explain_method = 5;
/// AttnLRP: the input times a modified gradient. An activation's derivative is replaced by
/// `f(x) / x`, a norm's divisor is treated as a constant, and a product of two activations gives
/// half of the relevance to each. Attention gives a quarter each to the queries and the keys, and
/// half to the values.
pub const PX_EXPLAIN_ATTN_LRP: px_explain_method = 6;
/// CP-LRP, which works like AttnLRP, except that attention gives all relevance to the values, and a
/// product gives all relevance to the factor that is gated. The gate is the factor that comes from a
/// sigmoid, or else the one that is broadcast, or else the one that comes from an activation, or
/// else the first.
pub const PX_EXPLAIN_CP_LRP: px_explain_method = 7;
pub const PX_EXPLAIN_GRADIENT: px_explain_method = 8;
pub const PX_EXPLAIN_INPUT_TIMES_GRADIENT: px_explain_method = 9;
/// Integrates the gradient along the straight line from the baselines to the inputs, by the
/// trapezoid rule.
pub const PX_EXPLAIN_INTEGRATED_GRADIENTS: px_explain_method = 10;
/// CP-LRP in which convolutions use the gamma rule with `conv_gamma`, and dense layers use it with
/// `dense_gamma`. The gamma rule is not applied to attention's input and output projections, or to
/// the layers that work on one vector after images or sequences have been pooled.
pub const PX_EXPLAIN_CP_LRP_GAMMA: px_explain_method = 11;
/// Grad-CAM: the positive part of the sum of a feature map's channels, each weighted by its mean
/// gradient. The map is upsampled bilinearly to the input's shape, and split equally among the
/// input's channels. Only the first input that leads to the feature map receives the map, and the
/// other inputs receive zeros.
pub const PX_EXPLAIN_GRAD_CAM: px_explain_method = 12;
/// SmoothGrad: the mean gradient over `steps` copies of the inputs with Gaussian noise. For tokens,
/// the noise is added to the embeddings, and the result is the mean gradient times the embedding.
pub const PX_EXPLAIN_SMOOTH_GRAD: px_explain_method = 13;
/// Occlusion: each window of the input is replaced by the baseline, and each element gets the mean
/// drop in the score over the windows that cover it. The method needs no gradient, and costs one
/// prediction per window.
pub const PX_EXPLAIN_OCCLUSION: px_explain_method = 14;
/// Explains the batch with each of up to ten methods and gammas that suit the model, scores their maps
/// as px_model_score_explanation does, and returns the one with the largest mean gain.
pub const PX_EXPLAIN_MOST_FAITHFUL: px_explain_method = 15;

/// A `target` of px_explain_options that selects the class with the largest output. As a `contrast`,
/// it selects the class with the largest output other than the target.
pub const PX_CLASS_TOP: i64 = -1;
/// A `contrast` of px_explain_options that means no contrast class.
pub const PX_CLASS_NONE: i64 = -2;

/// The options of an explanation. The score that is explained is the target class's output minus the
/// contrast class's. If `output_seed` is given, the score is instead the sum of the output times
/// `output_seed`. If `similar_to` is given, it is the cosine similarity between the output and
/// `similar_to`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_explain_options {
    pub struct_size: usize,
    /// The explanation method. Default: PX_EXPLAIN_AUTO.
    pub method: px_explain_method,
    /// The node to explain, or PX_NO_NODE for the first output that holds floats. To explain a
    /// class, the node must have shape (batch, classes) or (batch, length, classes), or consist of
    /// images if `pixel` is set. Default: PX_NO_NODE.
    pub output: px_node,
    /// The class to explain. Default: PX_CLASS_TOP.
    pub target: i64,
    /// The class whose output is subtracted from the target's. Default: PX_CLASS_NONE.
    pub contrast: i64,
    /// An integer tensor with a class for each sample, which replaces `target`. Default: NULL.
    pub targets: *const px_tensor,
    /// An integer tensor with a class for each sample, which replaces `contrast`. Default: NULL.
    pub contrasts: *const px_tensor,
    /// The position to explain in a sequence of outputs, where -1 means the last. Default: -1.
    pub position: i64,
    /// A float tensor of the output's shape, which weights the output in the score. Default: NULL.
    pub output_seed: *const px_tensor,
    /// For each relevance tensor, the node whose relevance it receives. NULL means the model's
    /// inputs. Default: NULL.
    pub nodes: *const px_node,
    /// The stabilizer of a composite's epsilon rule. Default: 1e-6.
    pub eps: f64,
    /// The stabilizer of every other division. Default: 1e-6.
    pub stabilizer: f64,
    /// The gamma of a composite's gamma rule, as in px_lrp_options. Default: 0.25.
    pub gamma: f64,
    /// The input's lower bound for a composite's box rule, as in px_lrp_options. Default: NaN.
    pub low: f64,
    /// The input's upper bound for a composite's box rule. Default: NaN.
    pub high: f64,
    /// A tensor of lower bounds that replaces `low`, as in px_lrp_options. Default: NULL.
    pub lows: *const px_tensor,
    /// A tensor of upper bounds that replaces `high`. Default: NULL.
    pub highs: *const px_tensor,
    /// Whether a composite leaves the bias out of its sums, as in px_lrp_options. Default: 0.
    pub ignore_bias: px_bool,
    /// The number of intervals for integrated gradients, and of noisy copies for SmoothGrad.
    /// Default: 32.
    pub steps: u32,
    /// The starting point of integrated gradients, and the values that replace a removed part of an
    /// input. It holds one tensor like each input, or is NULL for zeros. A token's embedding becomes
    /// zeros, unless the token is removed and a baseline gives another token, such as the mask
    /// token. Default: NULL.
    pub baselines: *const px_tensor,
    /// `rules[i]` replaces the method's rule in the dense layers and convolutions that the name
    /// `layers[i]` selects, as in px_model_freeze. Later entries take precedence. Gradient methods
    /// accept no rules, and AttnLRP and CP-LRP accept neither the box rule nor the flat rule.
    /// Default: none.
    pub layers: *const *const c_char,
    pub rules: *const *const px_lrp_options,
    pub rule_count: usize,
    /// The gamma of convolutions under PX_EXPLAIN_CP_LRP_GAMMA. Default: 1.
    pub conv_gamma: f64,
    /// The gamma of dense layers under PX_EXPLAIN_CP_LRP_GAMMA. Default: 0.05.
    pub dense_gamma: f64,
    /// Whether PX_EXPLAIN_AUTO and PX_EXPLAIN_MOST_FAITHFUL use only methods other than layer-wise
    /// relevance propagation. Requesting an LRP method is then an error. Default: 0.
    pub avoid_lrp: px_bool,
    /// The node that Grad-CAM uses as its feature map. PX_NO_NODE selects the last images that a
    /// layer with weights reads, or the sequence that the last attention reads, whichever comes
    /// later. Default: PX_NO_NODE.
    pub feature_map: px_node,
    /// The row and the column whose classes are explained, in an output of images. A value of -1 for
    /// both means no pixel. Default: -1.
    pub pixel: [i64; 2],
    /// The embeddings to compare the output with: a float tensor of the output's shape, or with one
    /// row for all samples. Default: NULL.
    pub similar_to: *const px_tensor,
    /// The standard deviation of SmoothGrad's noise, as a fraction of the range of a sample's
    /// values. Default: 0.15.
    pub noise: f64,
    /// The seed of SmoothGrad's noise. Copy `i` uses the Philox stream (seed, 0x80000010, i), whose
    /// draws go to the inputs in order. Default: 0.
    pub seed: u64,
    /// The side, in positions, of the windows that occlusion and px_model_score_explanation remove.
    /// A window includes all channels. If it is 0, an image has up to 14 windows along each side,
    /// and a row or a sequence has up to 1024. Default: 0.
    pub patch: i64,
    /// The step between the windows of occlusion, which is at most their side. A value of 0 means
    /// their side. Default: 0.
    pub stride: i64,
    /// The number of steps in which px_model_score_explanation removes all windows. Default: 16.
    pub removal_steps: u64,
    /// The conditions of concept relevance propagation. Entry `i` lets relevance pass through
    /// channel `condition_channels[i]` of the node `condition_nodes[i]`. Only relevance that passes
    /// through such a channel of every listed node reaches the earlier layers, so the listed nodes
    /// must follow each other. The channels are axis 1 of images, and the last axis of sequences.
    /// Occlusion accepts no conditions. Default: none.
    pub condition_nodes: *const px_node,
    pub condition_channels: *const i64,
    pub condition_count: usize,
}

growable!(px_explain_options: 280);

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
    conv_gamma: 1.0,
    dense_gamma: 0.05,
    avoid_lrp: 0,
    feature_map: PX_NO_NODE,
    pixel: NO_PIXEL,
    similar_to: std::ptr::null(),
    noise: 0.15,
    seed: 0,
    patch: 0,
    stride: 0,
    removal_steps: 16,
    condition_nodes: std::ptr::null(),
    condition_channels: std::ptr::null(),
    condition_count: 0,
};
const NO_PIXEL: [i64; 2] = [-1; 2];
const MAX_CONDITIONS: usize = 1 << 24;

/// Fills `options` with the default values. `size` is `sizeof *options`.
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

/// `counts` are those of the inputs and of the tensors of relevance.
pub(super) unsafe fn read_request<'a>(
    options: *const px_explain_options,
    [inputs, sites]: [usize; 2],
) -> Result<Request<'a>> {
    // SAFETY: the caller passes a struct or NULL.
    let options = &unsafe { read_struct("options", options, DEFAULTS) }?;
    let px_explain_options { eps, gamma, low, high, lows, highs, rule_count, nodes, .. } = *options;
    let ignores_bias = boolean("ignore_bias", options.ignore_bias)?;
    let baseline_count = if options.baselines.is_null() { 0 } else { inputs };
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
            avoids_lrp: boolean("avoid_lrp", options.avoid_lrp)?,
            settings: RuleSettings {
                composite: Rule { gamma, ignores_bias, ..Rule::new(RuleKind::Epsilon, eps) },
                gammas: [options.conv_gamma, options.dense_gamma],
                stabilizer: options.stabilizer,
            },
            bounds: read_bounds([low, high], [lows, highs])?,
            overrides: overrides.collect::<Result<_>>()?,
            output: node_of(options.output),
            target: read_target(options)?,
            sites: nodes.map(|nodes| nodes.iter().map(|&node| node as NodeId).collect()),
            conditions: read_conditions(options)?,
            feature_map: node_of(options.feature_map),
            steps: options.steps.into(),
            baselines: ports("baselines", options.baselines, baseline_count)?.into_vec(),
            noise: options.noise,
            seed: options.seed,
            patch: extent("patch", options.patch)?,
            stride: extent("stride", options.stride)?,
            removal_steps: options.removal_steps,
        })
    }
}

fn node_of(node: px_node) -> Option<NodeId> {
    (node != PX_NO_NODE).then_some(node as NodeId)
}

unsafe fn read_conditions(options: &px_explain_options) -> Result<Vec<Condition>> {
    let count = options.condition_count;
    // SAFETY: the caller passes options whose arrays have that count.
    let (nodes, channels) = unsafe {
        (
            array("condition_nodes", options.condition_nodes, count, MAX_CONDITIONS)?,
            array("condition_channels", options.condition_channels, count, MAX_CONDITIONS)?,
        )
    };
    check_free_memory(count * size_of::<Condition>())?;
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for (&node, &channel) in nodes.iter().zip(channels) {
        by_node.entry(node as NodeId).or_default().push(channel);
    }
    Ok(by_node.into_iter().map(|(node, channels)| Condition { node, channels }).collect())
}

unsafe fn read_target(options: &px_explain_options) -> Result<Target> {
    // SAFETY: the caller passes options whose pointers are NULL or lead to tensors.
    let [seed, other, targets, contrasts] =
        [options.output_seed, options.similar_to, options.targets, options.contrasts]
            .map(|tensor| unsafe { tensor.as_ref() });
    let (has_pixel, has_position) = (options.pixel != NO_PIXEL, options.position != -1);
    ensure!(
        !(has_pixel && has_position),
        Argument,
        "both pixel and position are set, expected at most one"
    );
    ensure!(
        seed.and(other).is_none(),
        Argument,
        "both output_seed and similar_to are set, expected at most one"
    );
    if let Some(tensor) = seed.or(other) {
        let name = if seed.is_some() { "output_seed" } else { "similar_to" };
        let has_classes = targets.or(contrasts).is_some()
            || (options.target, options.contrast) != (PX_CLASS_TOP, PX_CLASS_NONE);
        ensure!(
            !(has_classes || has_pixel || has_position),
            Argument,
            "{name} cannot be combined with a target, contrast, position or pixel"
        );
        let tensor = operand(name, Some(tensor))?.tensor();
        return Ok(if seed.is_some() { Target::Seed(tensor) } else { Target::Similarity(tensor) });
    }
    let classes = |name, tensor: Option<&px_tensor>, class| match tensor {
        None => Ok(Classes::All(class)),
        _ => operand(name, tensor).map(|held| Classes::Each(held.tensor())),
    };
    Ok(Target::Class {
        target: classes("targets", targets, options.target)?,
        contrast: classes("contrasts", contrasts, options.contrast)?,
        focus: if has_pixel {
            Focus::Pixel(options.pixel)
        } else {
            Focus::Position(options.position)
        },
    })
}
