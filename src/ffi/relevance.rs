use super::arguments::*;
use super::conv::read_conv_window;
use super::device::open_device;
use super::guard::guard;
use super::operands::{Holder, operand};
use super::pool::read_pooling;
use super::{px_bool, px_device, px_pool_op, px_status, px_tensor, px_window_options};
use crate::base::Result;
use crate::device::{Applied, Bound};

use crate::ops::relevance::{LinearMap, Rule};

/// The sign that a gating element must have for relevance to pass: a PX_LRP_GATE_ constant.
pub type px_lrp_gate = u32;

pub const PX_LRP_GATE_NONE: px_lrp_gate = 0;
pub const PX_LRP_GATE_POSITIVE: px_lrp_gate = 1;
pub const PX_LRP_GATE_NEGATIVE: px_lrp_gate = 2;

/// A rule of layer-wise relevance propagation (LRP): a PX_LRP_RULE_ constant. It decides how a dense
/// layer or a convolution distributes an output's relevance among its inputs. Each input has a term,
/// and its share is that term divided by the stabilized sum of all terms and a part of the bias.
pub type px_lrp_rule = u32;

/// Each term is the input times its weight, `x w`.
pub const PX_LRP_RULE_EPSILON: px_lrp_rule = 0;
/// Terms that have the sign of the output are weighted by `1 + gamma`.
pub const PX_LRP_RULE_GAMMA: px_lrp_rule = 1;
/// The positive terms share `alpha` times the relevance, and the negative terms share `-beta` times
/// the relevance.
pub const PX_LRP_RULE_ALPHA_BETA: px_lrp_rule = 2;
/// The positive terms share all of the relevance.
pub const PX_LRP_RULE_Z_PLUS: px_lrp_rule = 3;
/// The rule for bounded inputs, such as pixels. Each term is
/// `(x - low) max(w, 0) + (x - high) min(w, 0)`, and the bias is ignored.
pub const PX_LRP_RULE_Z_BOX: px_lrp_rule = 4;
/// Every term is 1, and the bias is ignored.
pub const PX_LRP_RULE_FLAT: px_lrp_rule = 5;

/// An LRP rule and its settings.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_lrp_options {
    pub struct_size: usize,
    /// The rule to apply. Default: PX_LRP_RULE_EPSILON.
    pub rule: px_lrp_rule,
    /// Whether to leave the bias out of the sums, so that it absorbs no relevance. Default: 0.
    pub ignore_bias: px_bool,
    /// The stabilizer of the divisions. Default: 1e-6.
    pub eps: f64,
    /// The gamma of the gamma rule, which must be at least 0. Default: 0.25.
    pub gamma: f64,
    /// The alpha of the alpha-beta rule. `alpha - beta` must be 1. Default: 2.
    pub alpha: f64,
    /// The beta of the alpha-beta rule, which must be at least 0. Default: 1.
    pub beta: f64,
    /// The lower bound of the input. The box rule rejects NaN, so it requires both bounds to be set.
    /// Default: NaN.
    pub low: f64,
    /// The upper bound of the input. Default: NaN.
    pub high: f64,
    /// A float tensor of lower bounds that broadcasts to the input, and replaces `low`.
    /// Default: NULL.
    pub lows: *const px_tensor,
    /// A float tensor of upper bounds that broadcasts to the input, and replaces `high`.
    /// Default: NULL.
    pub highs: *const px_tensor,
}

growable!(px_lrp_options: 80);

const DEFAULTS: px_lrp_options = px_lrp_options {
    struct_size: 0,
    rule: PX_LRP_RULE_EPSILON,
    ignore_bias: 0,
    eps: 1e-6,
    gamma: 0.25,
    alpha: 2.0,
    beta: 1.0,
    low: f64::NAN,
    high: f64::NAN,
    lows: std::ptr::null(),
    highs: std::ptr::null(),
};

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_lrp_options_init(
    options: *mut px_lrp_options,
    size: usize,
) -> px_status {
    guard("px_lrp_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Computes `out = relevance / stab(z)` for float tensors of the same shape. `stab(z)` is `z + eps`
/// for `z >= 0`, and `z - eps` otherwise. Where `stab(z)` is 0, the result is 0. If `gate` selects a
/// sign, the result is exactly 0 wherever `gating` does not have that sign. `gating` has the shape
/// and dtype of `z`, and must be NULL without a gate. Supports in-place operation.
///
/// In all px_lrp_ functions, both input and output relevance may be f32 if the activations are half
/// precision.
#[unsafe(no_mangle)]
pub extern "C" fn px_lrp_stabilized_divide(
    device: *mut px_device,
    relevance: Option<&px_tensor>,
    z: Option<&px_tensor>,
    eps: f64,
    gate: px_lrp_gate,
    gating: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_lrp_stabilized_divide", || {
        let held = &mut Holder::default();
        open_device(device)?.stabilized_divide(
            [held.operand("relevance", relevance)?, held.operand("z", z)?],
            eps,
            (decode("gate", gate)?, held.optional("gating", gating)?),
            held.operand("out", out)?,
        )
    })
}

/// Propagates relevance backward through px_linear. `relevance` belongs to the layer's outputs
/// before any activation, and `out` receives the relevance of `x`. `bias` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_lrp_linear(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    options: *const px_lrp_options,
    relevance: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_lrp_linear", || {
        let held = &mut Holder::default();
        open_device(device)?.layer_relevance(
            Applied {
                map: LinearMap::Dense,
                x: held.operand("x", x)?,
                weight: held.operand("weight", weight)?,
                bias: held.optional("bias", bias)?,
            },
            // SAFETY: a struct, as documented.
            unsafe { read_rule("options", options) }?,
            held.operand("relevance", relevance)?,
            held.operand("out", out)?,
        )
    })
}

/// Propagates relevance backward through px_conv2d. `relevance` belongs to the convolution's
/// outputs, and `out` receives the relevance of `x`. `bias` may be NULL. The padding receives no
/// relevance, and is left out of all sums.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_lrp_conv2d(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    window: *const px_window_options,
    groups: i64,
    options: *const px_lrp_options,
    relevance: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_lrp_conv2d", || {
        let held = &mut Holder::default();
        let (device, weight) = (open_device(device)?, held.operand("weight", weight)?);
        // SAFETY: two structs, as documented.
        let (window, rule) =
            unsafe { (read_conv_window(window, &weight)?, read_rule("options", options)?) };
        device.layer_relevance(
            Applied {
                map: LinearMap::Conv { window, groups: size("groups", groups)? },
                x: held.operand("x", x)?,
                weight,
                bias: held.optional("bias", bias)?,
            },
            rule,
            held.operand("relevance", relevance)?,
            held.operand("out", out)?,
        )
    })
}

/// Computes the relevance of one term of a sum: `out = summand * relevance / stab(sum)`. Supports
/// in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_lrp_residual(
    device: *mut px_device,
    summand: Option<&px_tensor>,
    sum: Option<&px_tensor>,
    relevance: Option<&px_tensor>,
    eps: f64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_lrp_residual", || {
        let held = &mut Holder::default();
        open_device(device)?.residual_relevance(
            [
                held.operand("summand", summand)?,
                held.operand("sum", sum)?,
                held.operand("relevance", relevance)?,
            ],
            eps,
            held.operand("out", out)?,
        )
    })
}

/// A flag of px_lrp_bilinear: the product is a matrix product. `a` has shape (..., m, k), and `b`
/// has shape (..., k, n) with the same leading axes.
pub const PX_LRP_MATRIX_PRODUCT: u64 = 1;

/// Propagates relevance backward through the product of two activations `a` and `b`, which is
/// elementwise by default. Each factor receives its terms times `relevance / stab(2 * product)`.
/// Either of `out_a` and `out_b` may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_lrp_bilinear(
    device: *mut px_device,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    flags: u64,
    relevance: Option<&px_tensor>,
    eps: f64,
    out_a: Option<&px_tensor>,
    out_b: Option<&px_tensor>,
) -> px_status {
    guard("px_lrp_bilinear", || {
        let held = &mut Holder::default();
        known_flags("flags", flags, PX_LRP_MATRIX_PRODUCT)?;
        open_device(device)?.bilinear_relevance(
            flags == PX_LRP_MATRIX_PRODUCT,
            [held.operand("a", a)?, held.operand("b", b)?, held.operand("relevance", relevance)?],
            eps,
            [held.optional("out_a", out_a)?, held.optional("out_b", out_b)?],
        )
    })
}

/// Propagates relevance backward through px_softmax: `out = x * (relevance - y * sum(relevance))`,
/// with the sum along `axis`. `y` is the softmax of `x`. The result is 0 wherever `y` is 0. Supports
/// in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_lrp_softmax(
    device: *mut px_device,
    x: Option<&px_tensor>,
    y: Option<&px_tensor>,
    axis: i32,
    relevance: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_lrp_softmax", || {
        let held = &mut Holder::default();
        let (device, x) = (open_device(device)?, held.operand("x", x)?);
        device.softmax_relevance(
            [x, held.operand("y", y)?, held.operand("relevance", relevance)?],
            x.shape().axis(axis)?,
            held.operand("out", out)?,
        )
    })
}

/// Propagates relevance backward through px_pool2d, from its outputs to `x`. Max pooling gives all
/// relevance to the largest element, and average pooling uses the epsilon rule.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_lrp_pool2d(
    device: *mut px_device,
    op: px_pool_op,
    x: Option<&px_tensor>,
    window: *const px_window_options,
    flags: u64,
    relevance: Option<&px_tensor>,
    eps: f64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_lrp_pool2d", || {
        let held = &mut Holder::default();
        open_device(device)?.pool_relevance(
            // SAFETY: a struct, as documented.
            unsafe { read_pooling(op, window, flags) }?,
            [held.operand("x", x)?, held.operand("relevance", relevance)?],
            eps,
            held.operand("out", out)?,
        )
    })
}

pub(super) unsafe fn read_rule(
    name: &str,
    options: *const px_lrp_options,
) -> Result<(Rule, [Bound; 2])> {
    // SAFETY: the caller passes a struct or NULL.
    let options = unsafe { read_struct(name, options, DEFAULTS) }?;
    let px_lrp_options { eps, gamma, alpha, beta, low, high, lows, highs, .. } = options;
    let (kind, ignores_bias) =
        (decode("rule", options.rule)?, boolean("ignore_bias", options.ignore_bias)?);
    // SAFETY: its pointers are NULL or lead to tensors.
    let bounds = unsafe { read_bounds([low, high], [lows, highs]) }?;
    Ok((Rule { kind, eps, gamma, alpha, beta, ignores_bias }, bounds))
}

pub(super) unsafe fn read_bounds(
    numbers: [f64; 2],
    tensors: [*const px_tensor; 2],
) -> Result<[Bound; 2]> {
    let bound = |name: &str, which: usize| {
        // SAFETY: the caller passes tensors or NULL.
        Ok(match unsafe { tensors[which].as_ref() } {
            None => Bound::Number(numbers[which]),
            tensor => Bound::Tensor(operand(name, tensor)?.tensor()),
        })
    };
    Ok([bound("lows", 0)?, bound("highs", 1)?])
}
