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

/// A PX_EXPLAIN_ constant. The five that begin with EPSILON are composites: dense layers take the
/// epsilon rule, activations pass relevance on, and a batch norm is folded into the layer before it.
pub type px_explain_method = u32;

/// Chosen by the layers that lead to the output: CP-LRP with gamma if there is a convolution, or else
/// AttnLRP if there is an embedding, attention or SwiGLU, or else epsilon. Without LRP, because of
/// `avoid_lrp` or a custom op, it is Grad-CAM for images, integrated gradients for other inputs, and
/// occlusion if a custom op has no gradient. A box or flat rule among `rules` makes it a composite.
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
/// comes from a sigmoid, or else is broadcast, or else comes from an activation, or else is the first.
pub const PX_EXPLAIN_CP_LRP: px_explain_method = 7;
pub const PX_EXPLAIN_GRADIENT: px_explain_method = 8;
pub const PX_EXPLAIN_INPUT_TIMES_GRADIENT: px_explain_method = 9;
/// Along the straight line from the baselines to the inputs, by the trapezoid rule.
pub const PX_EXPLAIN_INTEGRATED_GRADIENTS: px_explain_method = 10;
/// CP-LRP in which convolutions take the gamma rule with `conv_gamma`, and dense layers with
/// `dense_gamma`. Left out are the projections into attention and out of it, and the layers that work
/// on one vector after images or sequences have been pooled.
pub const PX_EXPLAIN_CP_LRP_GAMMA: px_explain_method = 11;
/// The positive part of the sum of a feature map's channels, each weighted by its mean gradient. It is
/// enlarged bilinearly to the input's shape, and shared equally among the input's channels. Only the
/// first input that leads to the feature map gets it, and the others get zeros.
pub const PX_EXPLAIN_GRAD_CAM: px_explain_method = 12;
/// The mean gradient over `steps` copies of the inputs with normal noise. Tokens get the noise on their
/// embeddings, and their result is that gradient times the embedding.
pub const PX_EXPLAIN_SMOOTH_GRAD: px_explain_method = 13;
/// Each element gets the mean fall of the score over the windows that cover it, when a window is
/// replaced by the baseline. It needs no gradient, and costs a prediction for each window.
pub const PX_EXPLAIN_OCCLUSION: px_explain_method = 14;
/// Explains the batch with each of up to ten methods and gammas that suit the model, scores their maps
/// as px_model_score_explanation does, and returns the one with the largest mean gain.
pub const PX_EXPLAIN_MOST_FAITHFUL: px_explain_method = 15;

/// In px_explain_options, the class with the largest output; as a contrast, the largest but the target.
pub const PX_CLASS_TOP: i64 = -1;
/// As a contrast, none.
pub const PX_CLASS_NONE: i64 = -2;

/// The score that is explained is the target's output less the contrast's, or else the sum of the
/// output times `output_seed`, or else the output's cosine with `similar_to`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_explain_options {
    pub struct_size: usize,
    /// PX_EXPLAIN_AUTO.
    pub method: px_explain_method,
    /// The node to explain; PX_NO_NODE, the default, for the first output of floats. For
    /// classes it is (batch, classes) or (batch, length, classes), or with a `pixel` it is images.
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
    /// The intervals of integrated gradients, and the noisy copies of SmoothGrad; 32.
    pub steps: u32,
    /// Where integrated gradients start, and what replaces a part that is removed: a tensor like each
    /// input, or NULL for zeros. The embedding of a token becomes zeros, unless the token is removed and
    /// a baseline gives another, such as the mask token.
    pub baselines: *const px_tensor,
    /// `rules[i]` replaces the method's rule in the dense layers and convolutions that `layers[i]`
    /// selects, as px_model_freeze does; later ones win. Gradients take no rules, and AttnLRP and
    /// CP-LRP neither the box nor the flat one.
    pub layers: *const *const c_char,
    pub rules: *const *const px_lrp_options,
    pub rule_count: usize,
    /// The gamma of convolutions under PX_EXPLAIN_CP_LRP_GAMMA. Default: 1.
    pub conv_gamma: f64,
    /// That of dense layers. Default: 0.05.
    pub dense_gamma: f64,
    /// Whether PX_EXPLAIN_AUTO and PX_EXPLAIN_MOST_FAITHFUL keep to the methods that are not layer-wise
    /// relevance propagation. Any other method of that kind is then an error. Default: 0.
    pub avoid_lrp: px_bool,
    /// The node at which Grad-CAM looks. With PX_NO_NODE, the default, it is the last images that a layer
    /// with weights reads, or the sequence that the last attention reads, whichever comes later.
    pub feature_map: px_node,
    /// The row and the column whose classes are explained, in an output of images. Default: -1 for
    /// both, which is none.
    pub pixel: [i64; 2],
    /// Embeddings to compare the output with: floats of its shape, or with one row for all samples; or NULL.
    pub similar_to: *const px_tensor,
    /// The deviation of SmoothGrad's noise, as a share of the range of a sample's values; 0.15.
    pub noise: f64,
    /// Of that noise; 0. Copy `i` takes the stream (seed, 0x80000010, i), whose draws go to the inputs in turn.
    pub seed: u64,
    /// The side of the windows that occlusion and px_model_score_explanation remove, in positions, each
    /// with all its channels. With 0, the default, an image has up to 14 windows along each side, and a
    /// row or a sequence has up to 1024.
    pub patch: i64,
    /// The step between the windows of occlusion, at most their side. With 0, the default, it is their side.
    pub stride: i64,
    /// The steps in which px_model_score_explanation removes all windows; 16.
    pub removal_steps: u64,
    /// Concept relevance propagation. Entry `i` lets channel `condition_channels[i]` of the node
    /// `condition_nodes[i]` pass. Only what goes through such a channel of every node that is named
    /// reaches the layers before them, so those nodes must follow each other. The channels are axis 1 of
    /// images and the last axis of sequences. Occlusion takes no conditions.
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
    ensure!(!(has_pixel && has_position), Argument, "both a pixel and a position are given");
    ensure!(seed.and(other).is_none(), Argument, "both output_seed and similar_to are given");
    if let Some(tensor) = seed.or(other) {
        let name = if seed.is_some() { "output_seed" } else { "similar_to" };
        let has_classes = targets.or(contrasts).is_some()
            || (options.target, options.contrast) != (PX_CLASS_TOP, PX_CLASS_NONE);
        ensure!(
            !(has_classes || has_pixel || has_position),
            Argument,
            "{name} is given beside a target, a contrast, a position or a pixel"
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
