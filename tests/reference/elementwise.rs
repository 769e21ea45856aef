use std::cmp::Ordering;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI};

use libm::{erf, erfc, exp, expm1, log, log1p, tanh};
use pulsatrix::*;

use super::estimate::ELEMENTARY;
use super::{Estimate, exact};
use crate::support::*;

fn sigmoid(x: f64) -> f64 {
    if x < 0.0 { exp(x) / (1.0 + exp(x)) } else { 1.0 / (1.0 + exp(-x)) }
}

fn normal_cdf(x: f64) -> f64 {
    0.5 * erfc(-x * FRAC_1_SQRT_2)
}

fn gelu_argument(x: f64) -> f64 {
    FRAC_2_PI.sqrt() * (x + 0.044715 * x * x * x)
}

pub fn function(op: px_unary_op, x: f64) -> f64 {
    match op {
        PX_UNARY_IDENTITY => x,
        PX_UNARY_NEG => -x,
        PX_UNARY_ABS => x.abs(),
        PX_UNARY_SQUARE => x * x,
        PX_UNARY_SQRT => x.sqrt(),
        PX_UNARY_EXP => exp(x),
        PX_UNARY_LN => log(x),
        PX_UNARY_RELU => {
            if x < 0.0 {
                0.0
            } else {
                x
            }
        }
        PX_UNARY_SIGMOID => sigmoid(x),
        PX_UNARY_TANH => tanh(x),
        PX_UNARY_SILU | PX_UNARY_GELU | PX_UNARY_GELU_TANH if x == f64::NEG_INFINITY => -0.0,
        PX_UNARY_SILU => x * sigmoid(x),
        PX_UNARY_SOFTPLUS => x.max(0.0) + log1p(exp(-x.abs())),
        PX_UNARY_GELU => x * normal_cdf(x),
        PX_UNARY_GELU_TANH => x * (0.5 * (1.0 + tanh(gelu_argument(x)))),
        PX_UNARY_ERF => erf(x),
        PX_UNARY_LEAKY_RELU if x < 0.0 => 0.01 * x,
        PX_UNARY_ELU if x < 0.0 => expm1(x),
        PX_UNARY_LEAKY_RELU | PX_UNARY_ELU => x,
        PX_UNARY_HARD_SIGMOID => ((x + 3.0) / 6.0).clamp(0.0, 1.0),
        PX_UNARY_HARD_SWISH if x <= -3.0 => -0.0,
        PX_UNARY_HARD_SWISH => x * function(PX_UNARY_HARD_SIGMOID, x),
        // The system's functions, since the library falls back on those of `libm`.
        PX_UNARY_SIN => x.sin(),
        PX_UNARY_COS => x.cos(),
        _ => unreachable!(),
    }
}

/// What an op's ulps are measured at: the result, or for a composed op the larger of it and the input.
pub fn error_scale(op: px_unary_op, x: f64, y: f64) -> f64 {
    if (PX_UNARY_SILU..=PX_UNARY_GELU_TANH).contains(&op) { y.abs().max(x.abs()) } else { y.abs() }
}

pub fn unary(op: px_unary_op, x: Estimate) -> Estimate {
    let value = function(op, x.value);
    let own = match op {
        PX_UNARY_IDENTITY | PX_UNARY_NEG | PX_UNARY_ABS | PX_UNARY_RELU => 0.0,
        PX_UNARY_SQUARE => value,
        _ => ELEMENTARY * error_scale(op, x.value, value),
    };
    // An inexact input may fall on the other side of a kink.
    let inherited =
        if x.error == 0.0 { 0.0 } else { slope(op, x.value).value.abs().max(1.0) * x.error };
    Estimate { value, error: inherited + own }
}

/// For inputs of the order of 1. A derivative then has at most four elementary factors, and its
/// terms are no larger than 1 or itself.
pub fn slope(op: px_unary_op, x: f64) -> Estimate {
    let value = match op {
        PX_UNARY_IDENTITY => return exact(1.0),
        PX_UNARY_NEG => return exact(-1.0),
        PX_UNARY_ABS => return exact(if x == 0.0 { 0.0 } else { x.signum() }),
        PX_UNARY_RELU => return exact(f64::from(x > 0.0)),
        PX_UNARY_SQUARE => return exact(2.0 * x),
        PX_UNARY_SQRT => 0.5 / x.sqrt(),
        PX_UNARY_EXP => exp(x),
        PX_UNARY_LN => 1.0 / x,
        PX_UNARY_SIGMOID => sigmoid(x) * sigmoid(-x),
        PX_UNARY_TANH => 1.0 - tanh(x) * tanh(x),
        PX_UNARY_SILU => sigmoid(x) * (1.0 + x * sigmoid(-x)),
        PX_UNARY_SOFTPLUS => sigmoid(x),
        PX_UNARY_GELU => normal_cdf(x) + x * exp(-0.5 * x * x) * 0.5 * FRAC_2_PI.sqrt(),
        PX_UNARY_GELU_TANH => {
            let gate = tanh(gelu_argument(x));
            let growth = FRAC_2_PI.sqrt() * (1.0 + 3.0 * 0.044715 * x * x);
            0.5 * (1.0 + gate + x * (1.0 - gate * gate) * growth)
        }
        PX_UNARY_ERF => FRAC_2_SQRT_PI * exp(-x * x),
        PX_UNARY_LEAKY_RELU | PX_UNARY_ELU if x > 0.0 => 1.0,
        PX_UNARY_LEAKY_RELU => 0.01,
        PX_UNARY_ELU => exp(x),
        PX_UNARY_HARD_SIGMOID => f64::from(x.abs() < 3.0) / 6.0,
        PX_UNARY_HARD_SWISH if x.abs() < 3.0 => (2.0 * x + 3.0) / 6.0,
        PX_UNARY_HARD_SWISH => f64::from(x > 0.0),
        PX_UNARY_SIN => x.cos(),
        PX_UNARY_COS => -x.sin(),
        _ => unreachable!(),
    };
    Estimate { value, error: 4.0 * ELEMENTARY * value.abs().max(1.0) }
}

pub fn slope_from_output(op: px_unary_op, y: f64) -> Option<Estimate> {
    let (one, output) = (exact(1.0), exact(y));
    match op {
        PX_UNARY_IDENTITY | PX_UNARY_NEG | PX_UNARY_RELU => Some(slope(op, y)),
        PX_UNARY_SQRT => Some(exact(0.5) / output),
        PX_UNARY_EXP => Some(output),
        PX_UNARY_SIGMOID => Some(output * (one - output)),
        PX_UNARY_TANH => Some(one - output * output),
        _ => None,
    }
}

/// Before wrapping; `None` if the op takes no integers.
pub fn integer_unary(op: px_unary_op, x: i128) -> Option<i128> {
    match op {
        PX_UNARY_IDENTITY => Some(x),
        PX_UNARY_NEG => Some(-x),
        PX_UNARY_ABS => Some(x.abs()),
        PX_UNARY_SQUARE => Some(x.wrapping_mul(x)),
        PX_UNARY_RELU => Some(x.max(0)),
        _ => None,
    }
}

pub fn binary(op: px_binary_op, a: f64, b: f64) -> f64 {
    match op {
        PX_BINARY_ADD => a + b,
        PX_BINARY_SUB => a - b,
        PX_BINARY_MUL => a * b,
        PX_BINARY_DIV => a / b,
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        PX_BINARY_MIN => a.min(b),
        _ => a.max(b),
    }
}

/// Before wrapping.
pub fn integer_binary(op: px_binary_op, a: i128, b: i128) -> i128 {
    match op {
        PX_BINARY_ADD => a + b,
        PX_BINARY_SUB => a - b,
        PX_BINARY_MUL => a.wrapping_mul(b),
        PX_BINARY_DIV => a / b,
        PX_BINARY_MIN => a.min(b),
        _ => a.max(b),
    }
}

pub fn compare(op: px_compare_op, order: Option<Ordering>) -> bool {
    order.map_or(op == PX_COMPARE_NE, |order| match op {
        PX_COMPARE_EQ => order.is_eq(),
        PX_COMPARE_NE => order.is_ne(),
        PX_COMPARE_LT => order.is_lt(),
        PX_COMPARE_LE => order.is_le(),
        PX_COMPARE_GT => order.is_gt(),
        _ => order.is_ge(),
    })
}

/// For each element of `to`, the element of `from` that broadcasts to it.
pub fn broadcast(from: &[usize], to: &[usize]) -> Vec<usize> {
    let mut strides = vec![0; to.len() - from.len()];
    strides.extend(
        (0..from.len())
            .map(|axis| if from[axis] == 1 { 0 } else { from[axis + 1..].iter().product() }),
    );
    positions(to, &strides)
}

pub fn real_to_integer(dtype: Dtype, value: f64) -> i128 {
    let (least, most) = dtype.range();
    if dtype == Bool { (value != 0.0).into() } else { (value as i128).clamp(least, most) }
}

/// Rounds in integers, because a detour through f64 would round twice.
pub fn integer_to_real(dtype: Dtype, value: i128) -> f64 {
    let excess = (128 - value.unsigned_abs().leading_zeros() as i32 - dtype.format().0).max(0);
    let step = 1 << excess;
    let (below, rest) = (value.div_euclid(step), value.rem_euclid(step));
    let rounds_up = 2 * rest > step || 2 * rest == step && below % 2 != 0;
    dtype.round(((below + i128::from(rounds_up)) * step) as f64)
}
