//! The unary ops and their derivatives on spans of floats, for ops and GEMM epilogues alike.

use std::f64::consts::FRAC_2_SQRT_PI;

use super::simd::{Real, Simd, Span, Vector, dispatch, map_vectors, math};
use crate::ops::elementwise::{Derivative, UnaryOp};

/// GELU's tanh form is `x sigmoid(x (LINEAR + CUBIC x^2))`.
const LINEAR: f64 = 1.595_769_121_605_730_7;
const CUBIC: f64 = LINEAR * 0.044_715;

/// The work for one element, where an addition costs 1.
pub fn cost(op: UnaryOp) -> usize {
    use UnaryOp::*;
    if matches!(op, Identity | Neg | Abs | Square | Relu | LeakyRelu) { 1 } else { 4 }
}

#[inline(never)]
pub fn activate<T: Real>(simd: Simd, op: UnaryOp, x: Span<T>, out: Span<T>) {
    dispatch!(simd, activate_with::<T>(op, x, out));
}

/// `dx = dy * derivative`.
#[inline(never)]
pub fn derive<T: Real>(
    simd: Simd,
    derivative: &Derivative,
    saved: Span<T>,
    dy: Span<T>,
    dx: Span<T>,
) {
    dispatch!(simd, derive_with::<T>(derivative.op, derivative.from_output, saved, dy, dx));
}

#[inline(always)]
fn activate_with<V: Vector>(op: UnaryOp, input: Span<V::Lane>, out: Span<V::Lane>) {
    macro_rules! map {
        (|$x:ident| $formula:expr) => {
            map_vectors(
                [input],
                out,
                #[inline(always)]
                |[$x]: [V::Wide; 1]| $formula,
            )
        };
    }
    match op {
        UnaryOp::Identity => map!(|x| x),
        UnaryOp::Neg => map!(|x| -x),
        UnaryOp::Abs => map!(|x| x.abs()),
        UnaryOp::Square => map!(|x| x * x),
        UnaryOp::Sqrt => map!(|x| x.sqrt()),
        UnaryOp::Exp => map!(|x| math::exp(x)),
        UnaryOp::Ln => map!(|x| math::ln(x)),
        UnaryOp::Relu => map!(|x| x.floored(Vector::of(0.0))),
        UnaryOp::Sigmoid => map!(|x| math::sigmoid(x)),
        UnaryOp::Tanh => map!(|x| math::tanh(x)),
        UnaryOp::Silu => map!(|x| gated(x, math::sigmoid(x))),
        UnaryOp::Softplus => map!(|x| math::softplus(x)),
        UnaryOp::Gelu => map!(|x| gated(x, math::normal_cdf_and_pdf(x).0)),
        UnaryOp::GeluTanh => map!(|x| gated(x, math::sigmoid(gelu_argument(x)))),
        UnaryOp::Erf => map!(|x| math::erf(x)),
        UnaryOp::LeakyRelu => map!(|x| where_positive(x, x, x * Vector::of(UnaryOp::LEAK))),
        UnaryOp::Elu => map!(|x| where_positive(-x, math::exp_minus_one(-x.abs()), x)),
        UnaryOp::HardSigmoid => map!(|x| hard_sigmoid(x)),
        UnaryOp::HardSwish => map!(|x| gated(x, hard_sigmoid(x))),
        UnaryOp::Sin => map!(|x| math::sin(x)),
        UnaryOp::Cos => map!(|x| math::cos(x)),
    }
}

#[inline(always)]
fn derive_with<V: Vector>(
    op: UnaryOp,
    from_output: bool,
    saved: Span<V::Lane>,
    dy: Span<V::Lane>,
    dx: Span<V::Lane>,
) {
    let (zero, one) = (V::of(0.0), V::of(1.0));
    macro_rules! map {
        (|$saved:pat_param, $dy:ident| $formula:expr) => {
            map!(V, |$saved, $dy| $formula)
        };
        ($vector:ty, |$saved:pat_param, $dy:ident| $formula:expr) => {
            map_vectors(
                [saved, dy],
                dx,
                #[inline(always)]
                |[$saved, $dy]: [$vector; 2]| $formula,
            )
        };
    }
    match (op, from_output) {
        (UnaryOp::Identity, _) => map!(|_, dy| dy),
        (UnaryOp::Neg, _) => map!(|_, dy| -dy),
        (UnaryOp::Relu, _) => map!(|x, dy| V::select(x.at_most(zero), zero, dy)),
        (UnaryOp::Abs, _) => {
            map!(|x, dy| dy * V::select(zero.less(x.abs()), one.with_sign_of(x), x))
        }
        (UnaryOp::Square, _) => map!(|x, dy| dy * (x + x)),
        (UnaryOp::Ln, _) => map!(|x, dy| dy / x),
        (UnaryOp::Sqrt, true) => map!(|y, dy| dy / (y + y)),
        (UnaryOp::Sqrt, false) => map!(|x, dy| dy / (x.sqrt() * V::of(2.0))),
        (UnaryOp::Exp, true) => map!(|y, dy| dy * y),
        (UnaryOp::Exp, false) => map!(|x, dy| dy * math::exp(x)),
        (UnaryOp::Sigmoid, true) => map!(|y, dy| dy * (y * (one - y))),
        (UnaryOp::Sigmoid, false) => map!(|x, dy| dy * math::sigmoid_slope(math::decay(x))),
        (UnaryOp::Tanh, true) => map!(|y, dy| dy * y.mul_add(-y, one)),
        (UnaryOp::Tanh, false) => {
            map!(|x, dy| dy * (math::sigmoid_slope(math::decay(x + x)) * V::of(4.0)))
        }
        (UnaryOp::Softplus, _) => map!(|x, dy| dy * math::sigmoid(x)),
        (UnaryOp::Erf, _) => map!(|x, dy| dy * (math::decay(x * x) * V::of(FRAC_2_SQRT_PI))),
        (UnaryOp::Silu, _) => map!(V::Wide, |x, dy| dy * silu_and_slope(x).1),
        (UnaryOp::GeluTanh, _) => map!(V::Wide, |x, dy| {
            let x = bounded(x);
            dy * gated_slope(
                gelu_argument(x),
                x * (x * x).mul_add(Vector::of(3.0 * CUBIC), Vector::of(LINEAR)),
            )
        }),
        (UnaryOp::Gelu, _) => map!(V::Wide, |x, dy| {
            let (cdf, pdf) = math::normal_cdf_and_pdf(x);
            dy * bounded(x).mul_add(pdf, cdf)
        }),
        (UnaryOp::LeakyRelu, _) => map!(|x, dy| where_positive(x, dy, dy * V::of(UnaryOp::LEAK))),
        (UnaryOp::Elu, _) => map!(|x, dy| dy * math::exp_of_negative(x.capped(zero))),
        (UnaryOp::HardSigmoid, _) => {
            map!(|x, dy| V::select(x.abs().less(V::of(3.0)), dy * V::of(1.0 / 6.0), zero))
        }
        (UnaryOp::HardSwish, _) => map!(|x, dy| {
            let slope =
                V::select(V::of(3.0).at_most(x), one, x.mul_add(V::of(1.0 / 3.0), V::of(0.5)));
            V::select(x.at_most(V::of(-3.0)), zero, dy * slope)
        }),
        (UnaryOp::Sin, _) => map!(|x, dy| dy * math::cos(x)),
        (UnaryOp::Cos, _) => map!(|x, dy| dy * -math::sin(x)),
    }
}

/// SiLU and its derivative, which share one exponential.
#[inline(always)]
pub fn silu_and_slope<V: Vector>(x: V) -> (V, V) {
    let decay = math::decay(x);
    let sigmoid = math::sigmoid_from(x, decay);
    (gated(x, sigmoid), bounded(x).mul_add(math::sigmoid_slope(decay), sigmoid))
}

#[inline(always)]
fn where_positive<V: Vector>(x: V, yes: V, no: V) -> V {
    V::select(V::of(0.0).less(x), yes, no)
}

#[inline(always)]
fn hard_sigmoid<V: Vector>(x: V) -> V {
    (x + V::of(3.0)).floored(V::of(0.0)).capped(V::of(6.0)) * V::of(1.0 / 6.0)
}

/// Every gate has saturated by here, and a finite factor keeps `infinity * 0` out of the result.
const SATURATED: f64 = 1e4;

#[inline(always)]
fn bounded<V: Vector>(x: V) -> V {
    x.floored(V::of(-SATURATED)).capped(V::of(SATURATED))
}

#[inline(always)]
fn gated<V: Vector>(x: V, gate: V) -> V {
    x.floored(V::of(-SATURATED)) * gate
}

/// The derivative of `x sigmoid(u)`, given `u` and `x du/dx`.
#[inline(always)]
fn gated_slope<V: Vector>(argument: V, growth: V) -> V {
    let decay = math::decay(argument);
    growth.mul_add(math::sigmoid_slope(decay), math::sigmoid_from(argument, decay))
}

#[inline(always)]
fn gelu_argument<V: Vector>(x: V) -> V {
    x * (x * x).mul_add(V::of(CUBIC), V::of(LINEAR))
}
