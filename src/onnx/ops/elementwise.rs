//! The ops on single elements.

use BinaryOp::*;
use CompareOp::*;
use UnaryOp::*;

use super::{MANY, ops};
use crate::onnx::prelude::*;
use crate::onnx::tensor::dtype_of;

ops! { |b, call|
    "Abs"(1) => b.unary(Abs, call.input(0)?),
    "Add"(2) => arithmetic(b, call, Add),
    "And"(2) => arithmetic(b, call, Min),
    "Cast"(1) => cast(b, call, dtype_of(call.int("to", 0)?)?),
    "CastLike"(2) => cast(b, call, b.dtype(call.input(1)?)),
    "Ceil"(1) => b.round(call.input(0)?, Rounding::Up),
    "Celu"(1) => celu(b, call.input(0)?, call.float("alpha", 1.0)?),
    "Clip"(3) => clip(b, call),
    "Cos"(1) => b.unary(Cos, call.input(0)?),
    "Cosh"(1) => hyperbolic(b, call.input(0)?, Add),
    "Div"(2) => arithmetic(b, call, Div),
    "Dropout"(3) => dropout(b, call),
    "Elu"(1) => activate(b, call, Function::Elu(call.float("alpha", 1.0)?)),
    "Equal"(2) => compare(b, call, Eq),
    "Erf"(1) => b.unary(Erf, b.as_floats(call.input(0)?)?),
    "Exp"(1) => b.unary(Exp, call.input(0)?),
    "Expm1"(1) => exp_minus_one(b, call.input(0)?),
    "Floor"(1) => b.round(call.input(0)?, Rounding::Down),
    "Gelu"(1) => b.unary(call.choice("approximate", &[("none", Gelu), ("tanh", GeluTanh)])?, call.input(0)?),
    "Greater"(2) => compare(b, call, Gt),
    "GreaterOrEqual"(2) => compare(b, call, Ge),
    "HardSigmoid"(1) => hard_sigmoid(b, call),
    "HardSwish"(1) => b.unary(HardSwish, call.input(0)?),
    "Identity"(1) => call.input(0),
    "IsInf"(1) => is_infinite(b, call),
    "IsNaN"(1) => b.compare(Ne, call.input(0)?, call.input(0)?),
    "LeakyRelu"(1) => leaky_relu(b, call),
    "Less"(2) => compare(b, call, Lt),
    "LessOrEqual"(2) => compare(b, call, Le),
    "Log"(1) => b.unary(Ln, call.input(0)?),
    "Log1p"(1) => log_of_one_plus(b, call.input(0)?),
    "Max"(MANY) => arithmetic(b, call, Max),
    "Mean"(MANY) => b.over(arithmetic(b, call, Add)?, call.inputs.len() as f64),
    "Min"(MANY) => arithmetic(b, call, Min),
    "Mish"(1) => b.times(call.input(0)?, b.unary(Tanh, b.unary(Softplus, call.input(0)?)?)?),
    "Mod"(2) => remainder(b, call),
    "Mul"(2) => arithmetic(b, call, Mul),
    "Neg"(1) => b.unary(Neg, call.input(0)?),
    "Not"(1) => b.compare(Eq, call.input(0)?, 0.0),
    "Or"(2) => arithmetic(b, call, Max),
    "PRelu"(2) => parametric_relu(b, call.input(0)?, call.input(1)?),
    "Pow"(2) => power(b, call.input(0)?, call.input(1)?),
    "Reciprocal"(1) => b.over(1.0, call.input(0)?),
    "Relu"(1) => b.unary(Relu, call.input(0)?),
    "Round"(1) => b.round(call.input(0)?, Rounding::Nearest),
    "Selu"(1) => selu(b, call),
    "Shrink"(1) => shrink(b, call),
    "Sigmoid"(1) => b.unary(Sigmoid, call.input(0)?),
    "Sign"(1) => sign(b, call.input(0)?),
    "Sin"(1) => b.unary(Sin, call.input(0)?),
    "Sinh"(1) => hyperbolic(b, call.input(0)?, Sub),
    "Softplus"(1) => b.unary(Softplus, call.input(0)?),
    "Softsign"(1) => b.over(call.input(0)?, b.plus(b.unary(Abs, call.input(0)?)?, 1.0)?),
    "Sqrt"(1) => b.unary(Sqrt, call.input(0)?),
    "Sub"(2) => arithmetic(b, call, Sub),
    "Sum"(MANY) => arithmetic(b, call, Add),
    "Swish"(1) => swish(b, call.input(0)?, call.float("alpha", 1.0)?),
    "Tan"(1) => b.over(b.unary(Sin, call.input(0)?)?, b.unary(Cos, call.input(0)?)?),
    "Tanh"(1) => b.unary(Tanh, call.input(0)?),
    "ThresholdedRelu"(1) => thresholded(b, call.input(0)?, call.float("alpha", 1.0)?),
    "Where"(3) => b.choose(call.input(0)?, call.input(1)?, call.input(2)?),
    "Xor"(2) => compare(b, call, Ne),
}

fn arithmetic(b: &Builder, call: &Call, op: BinaryOp) -> Result<NodeId> {
    let inputs = call.all_inputs()?;
    let least = if matches!(op, Sub | Mul | Div) { 2 } else { 1 };
    ensure!(inputs.len() >= least, Format, "input 1 is missing");
    inputs[1..].iter().try_fold(inputs[0], |all, &next| b.binary(op, all.into(), next.into()))
}

fn compare(b: &Builder, call: &Call, op: CompareOp) -> Result<NodeId> {
    b.compare(op, call.input(0)?, call.input(1)?)
}

fn activate(b: &Builder, call: &Call, function: Function) -> Result<NodeId> {
    b.add(Activation { x: call.input(0)?, function })
}

/// Floats that are narrower than the model's are rounded, and go on as the model's.
fn cast(b: &Builder, call: &Call, dtype: Dtype) -> Result<NodeId> {
    // They concern only the 8-bit floats.
    call.allow(&["saturate", "round_mode"]);
    let y =
        b.cast(call.input(0)?, if dtype.is_half() && b.widens_halves { b.floats } else { dtype })?;
    if dtype.is_float() && dtype != Dtype::F64 { b.cast(y, b.floats) } else { Ok(y) }
}

fn clip(b: &Builder, call: &Call) -> Result<NodeId> {
    let x = call.input(0)?;
    let bound = |name: &str, input: usize, open: f64| {
        let default = call.float(name, open)?;
        Ok(call.optional(input).map_or(Some(default), |node| b.literal(node)))
    };
    match (bound("min", 1, f64::NEG_INFINITY)?, bound("max", 2, f64::INFINITY)?) {
        (Some(0.0), Some(f64::INFINITY)) if b.dtype(x).is_float() => b.unary(Relu, x),
        (Some(low), Some(high)) if b.dtype(x).is_float() => b.clip(x, low.min(high), high),
        _ => {
            let x = call.optional(1).map_or(Ok(x), |low| b.most(x, low))?;
            call.optional(2).map_or(Ok(x), |high| b.least(x, high))
        }
    }
}

/// A model that was exported in training gets a dropout layer, which is active only in a fit.
fn dropout(b: &Builder, call: &Call) -> Result<Vec<NodeId>> {
    call.allow(&["seed", "ratio"]);
    let constant = |input: usize, default: f64| {
        call.optional(input).map_or(Some(default), |node| b.uniform(node))
    };
    let x = call.input(0)?;
    match (constant(2, 0.0), constant(1, 0.5)) {
        (Some(0.0), _) | (_, Some(0.0)) => {
            Ok(vec![x, b.expand(b.scalar(Dtype::Bool, 1.0)?, &b.sizes(x)?)?])
        }
        (Some(_), Some(rate)) => Ok(vec![b.add_once(None, b.source(x), Dropout { x, rate })?]),
        _ => Err(error!(Unsupported, "training_mode and ratio must be constants")),
    }
}

fn celu(b: &Builder, x: NodeId, alpha: f64) -> Result<NodeId> {
    ensure!(alpha > 0.0, Unsupported, "alpha is {alpha}, expected more than 0");
    b.times(b.unary(Elu, b.over(x, alpha)?)?, alpha)
}

fn selu(b: &Builder, call: &Call) -> Result<NodeId> {
    let elu = activate(b, call, Function::Elu(call.float("alpha", 1.673_263_192_176_818_8)?))?;
    b.times(elu, call.float("gamma", 1.050_701_022_148_132_3)?)
}

fn leaky_relu(b: &Builder, call: &Call) -> Result<NodeId> {
    // The usual slope has a kernel of its own, and the file has it rounded.
    let slope = call.float("alpha", UnaryOp::LEAK)?;
    let is_usual = slope as f32 == UnaryOp::LEAK as f32;
    activate(b, call, Function::LeakyRelu(if is_usual { UnaryOp::LEAK } else { slope }))
}

fn parametric_relu(b: &Builder, x: NodeId, slope: NodeId) -> Result<NodeId> {
    b.choose(b.compare(Gt, x, 0.0)?, x, b.times(x, slope)?)
}

fn hard_sigmoid(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, alpha, beta) = (call.input(0)?, call.float("alpha", 0.2)?, call.float("beta", 0.5)?);
    match (alpha as f32, beta) == (1.0 / 6.0, 0.5) {
        true => b.unary(HardSigmoid, x),
        false => b.clip(b.plus(b.times(x, alpha)?, beta)?, 0.0, 1.0),
    }
}

fn swish(b: &Builder, x: NodeId, alpha: f64) -> Result<NodeId> {
    b.times(x, b.unary(Sigmoid, b.times(x, alpha)?)?)
}

fn thresholded(b: &Builder, x: NodeId, alpha: f64) -> Result<NodeId> {
    b.choose(b.compare(Gt, x, alpha)?, x, 0.0)
}

fn shrink(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, bias) = (b.as_floats(call.input(0)?)?, call.float("bias", 0.0)?);
    let is_outside = b.compare(Gt, b.unary(Abs, x)?, call.float("lambd", 0.5)?)?;
    b.choose(is_outside, b.minus(x, b.times(sign(b, x)?, bias)?)?, 0.0)
}

fn sign(b: &Builder, x: NodeId) -> Result<NodeId> {
    let [above, below] = [Gt, Lt].map(|op| b.cast(b.compare(op, x, 0.0)?, b.dtype(x)));
    b.choose(b.compare(Eq, x, x)?, b.minus(above?, below?)?, x)
}

fn hyperbolic(b: &Builder, x: NodeId, op: BinaryOp) -> Result<NodeId> {
    let cosh = b.times(b.plus(b.unary(Exp, x)?, b.unary(Exp, b.unary(Neg, x)?)?)?, 0.5)?;
    // The difference of the exponentials would cancel near 0.
    if op == Add { Ok(cosh) } else { b.times(cosh, b.unary(Tanh, x)?) }
}

/// `tanh(x / 2) (exp(x) + 1)` does not cancel near 0. Below the precision of f64, the result is `x`.
fn exp_minus_one(b: &Builder, x: NodeId) -> Result<NodeId> {
    let y = b.times(b.unary(Tanh, b.times(x, 0.5)?)?, b.plus(b.unary(Exp, x)?, 1.0)?)?;
    b.choose(b.compare(Lt, b.unary(Abs, x)?, f64::EPSILON)?, x, y)
}

/// The rounding error of `1 + x` is put back, divided by the logarithm's argument.
fn log_of_one_plus(b: &Builder, x: NodeId) -> Result<NodeId> {
    let sum = b.plus(x, 1.0)?;
    let correction = b.over(b.minus(x, b.minus(sum, 1.0)?)?, sum)?;
    let is_number = b.compare(Eq, correction, correction)?;
    b.plus(b.unary(Ln, sum)?, b.choose(is_number, correction, 0.0)?)
}

fn is_infinite(b: &Builder, call: &Call) -> Result<NodeId> {
    let x = call.input(0)?;
    match (call.flag("detect_positive", true)?, call.flag("detect_negative", true)?) {
        (true, true) => b.compare(Eq, b.unary(Abs, x)?, f64::INFINITY),
        (true, false) => b.compare(Eq, x, f64::INFINITY),
        (false, true) => b.compare(Eq, x, f64::NEG_INFINITY),
        (false, false) => b.compare(Lt, x, x),
    }
}

fn power(b: &Builder, base: NodeId, exponent: NodeId) -> Result<NodeId> {
    let dtype = b.dtype(base);
    let wide = if dtype.is_float() { dtype } else { Dtype::F64 };
    let y = b.binary(Pow, b.cast(base, wide)?.into(), b.cast(exponent, wide)?.into())?;
    if dtype.is_float() || b.dtype(exponent).is_float() {
        return b.cast(y, dtype);
    }
    b.cast(b.round(y, Rounding::Nearest)?, dtype)
}

fn remainder(b: &Builder, call: &Call) -> Result<NodeId> {
    let (dtype, has_sign_of_dividend) = (b.dtype(call.input(0)?), call.flag("fmod", false)?);
    let wide = if dtype.is_float() { Dtype::F64 } else { dtype };
    let (x, divisor) = (b.cast(call.input(0)?, wide)?, b.cast(call.input(1)?, wide)?);
    let mut quotient = b.over(x, divisor)?;
    if dtype.is_float() {
        quotient = b.round(quotient, Rounding::TowardZero)?;
    }
    let mut rest = b.minus(x, b.times(quotient, divisor)?)?;
    if dtype.is_float() {
        // Nothing is left out of a finite number by an infinite divisor.
        rest = b.choose(b.compare(Eq, quotient, 0.0)?, x, rest)?;
    }
    if !has_sign_of_dividend {
        let signs_differ =
            b.compare(Ne, b.compare(Lt, rest, 0.0)?, b.compare(Lt, divisor, 0.0)?)?;
        let wraps = b.least(signs_differ, b.compare(Ne, rest, 0.0)?)?;
        rest = b.choose(wraps, b.plus(rest, divisor)?, rest)?;
    }
    b.cast(rest, dtype)
}
