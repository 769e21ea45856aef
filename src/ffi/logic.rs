use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::ops::logic::*;

/// A fuzzy logic operation on truth values from 0 to 1: a PX_LOGIC_ constant.
pub type px_logic_op = u32;

pub const PX_LOGIC_AND: px_logic_op = 0;
pub const PX_LOGIC_OR: px_logic_op = 1;
/// `1 - a` under every t-norm. It has no second operand, and passes relevance through unchanged.
pub const PX_LOGIC_NOT: px_logic_op = 2;

/// The t-norm that defines "and" and "or" for values between 0 and 1: a PX_T_NORM_ constant.
pub type px_t_norm = u32;

/// "And" is `a b`, and distributes relevance by the bilinear rule. "Or" is `a + b - a b`, and its
/// operands get the shares `a (2 - b) / 2` and `b (2 - a) / 2`, divided by the stabilized result.
pub const PX_T_NORM_PRODUCT: px_t_norm = 0;
/// "And" is `max(0, a + b - 1)`, and "or" is `min(1, a + b)`. Their gradients are 0 where `a + b`
/// is 1. The operands get the shares `a` and `b` of the relevance, divided by their stabilized sum.
/// An "and" that is 0 passes on no relevance.
pub const PX_T_NORM_LUKASIEWICZ: px_t_norm = 1;
/// "And" is `min(a, b)`, and "or" is `max(a, b)`. In a tie, each operand gets half of the gradient.
/// The selected operand gets all relevance, and in a tie that is `a`.
pub const PX_T_NORM_GODEL: px_t_norm = 2;

/// Applies the fuzzy logic operation `op` elementwise, under the t-norm `norm`. The tensors have the
/// same shape, and are f32, f16 or bf16. `b` is NULL for PX_LOGIC_NOT. Values outside the range from
/// 0 to 1 go through the formulas unchecked. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_logic(
    device: *mut px_device,
    op: px_logic_op,
    norm: px_t_norm,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_logic", || logic(device, [op, norm], Way::Forward, [a, b, None, out, None]))
}

/// Computes the gradients of px_logic. Each of `da` and `db` may be NULL, and supports in-place
/// operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_logic_backward(
    device: *mut px_device,
    op: px_logic_op,
    norm: px_t_norm,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    da: Option<&px_tensor>,
    db: Option<&px_tensor>,
) -> px_status {
    guard("px_logic_backward", || {
        logic(device, [op, norm], Way::Gradient(decode("mode", mode)?), [a, b, dy, da, db])
    })
}

/// Propagates relevance backward through px_logic, using the rule of the t-norm and the stabilizer
/// of px_lrp_stabilized_divide. Relevance may be f32 if the operands are half precision. Each of
/// `out_a` and `out_b` may be NULL, and supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_logic_lrp(
    device: *mut px_device,
    op: px_logic_op,
    norm: px_t_norm,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    relevance: Option<&px_tensor>,
    eps: f64,
    out_a: Option<&px_tensor>,
    out_b: Option<&px_tensor>,
) -> px_status {
    guard("px_logic_lrp", || {
        logic(device, [op, norm], Way::Relevance(eps), [a, b, relevance, out_a, out_b])
    })
}

/// Computes the power mean `mean(x^p)^(1/p)` along `axis`, which serves as a fuzzy quantifier. `x`
/// is f32, f16 or bf16, and the axis must not be empty. `p` is any nonzero number. A large `p`
/// approaches the maximum ("there exists"), and a very negative `p` approaches the minimum ("for
/// all"). The intermediate powers never overflow or underflow. A negative element makes its mean
/// NaN. `out` either omits the axis or keeps it with size 1.
#[unsafe(no_mangle)]
pub extern "C" fn px_power_mean(
    device: *mut px_device,
    x: Option<&px_tensor>,
    axis: i32,
    p: f64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_power_mean", || power_mean(device, Way::Forward, axis, p, [x, None, out]))
}

/// Computes the gradient of px_power_mean. Where a mean is 0, the gradient is the limit as all zeros
/// in that mean grow at the same rate. In any other mean, an element of 0 has an infinite gradient
/// if `p` is between 0 and 1.
#[unsafe(no_mangle)]
pub extern "C" fn px_power_mean_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    axis: i32,
    p: f64,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
) -> px_status {
    guard("px_power_mean_backward", || {
        power_mean(device, Way::Gradient(decode("mode", mode)?), axis, p, [x, dy, dx])
    })
}

/// Distributes the relevance of each power mean among its elements, in proportion to `x^p`. The
/// relevance of a mean of 0 is split evenly among its zero elements. The total relevance is
/// conserved. Relevance may be f32 if `x` is half precision.
#[unsafe(no_mangle)]
pub extern "C" fn px_power_mean_lrp(
    device: *mut px_device,
    x: Option<&px_tensor>,
    axis: i32,
    p: f64,
    relevance: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_power_mean_lrp", || {
        power_mean(device, Way::Relevance(0.0), axis, p, [x, relevance, out])
    })
}

pub(super) fn read_formula([op, norm]: [u32; 2]) -> Result<Formula> {
    Ok(Formula { connective: decode("op", op)?, norm: decode("norm", norm)? })
}

#[inline(never)]
fn logic(
    device: *mut px_device,
    formula: [u32; 2],
    way: Way,
    [a, b, flow, first, second]: [Option<&px_tensor>; 5],
) -> Result {
    let (device, mut held, formula) =
        (open_device(device)?, Holder::default(), read_formula(formula)?);
    let (names, is_forward) = (Logic::output_names(way), way == Way::Forward);
    device.launch(&Logic {
        formula,
        way,
        a: held.operand("a", a)?,
        b: held.needed_if(formula.operand_count() == 2, "b", b)?,
        flow: held.needed_if(!is_forward, way.flow_name(), flow)?,
        outputs: [held.needed_if(is_forward, names[0], first)?, held.optional(names[1], second)?],
    })
}

#[inline(never)]
fn power_mean(
    device: *mut px_device,
    way: Way,
    axis: i32,
    p: f64,
    [x, flow, out]: [Option<&px_tensor>; 3],
) -> Result {
    let (device, mut held) = (open_device(device)?, Holder::default());
    let x = held.operand("x", x)?;
    device.launch(&PowerMean {
        way,
        x,
        axis: x.shape().axis(axis)?,
        p,
        flow: held.needed_if(way != Way::Forward, way.flow_name(), flow)?,
        out: held.operand(PowerMean::output_name(way), out)?,
    })
}
