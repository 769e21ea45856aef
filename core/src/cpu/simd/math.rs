//! Elementary functions and activations on vectors, without branches or tables.

use std::f64::consts::{FRAC_1_PI, FRAC_1_SQRT_2, LN_2, LOG2_E, SQRT_2};

use super::{Isa, Real, Vector};
use crate::cpu::element::Element;

/// A long formula is inlined, except at the portable level: there it is four times the code, and
/// all kernels call one copy.
macro_rules! long {
    ($x:ident => $result:ty, $body:block) => {{
        #[inline(never)]
        fn shared<V: Vector>($x: V) -> $result $body
        if V::Isa::FUSED $body else { shared($x) }
    }};
}

/// Picks the constant for the lane type.
#[inline(always)]
fn either<V: Vector>(for_f32: f64, for_f64: f64) -> V {
    V::of(if V::Lane::IS_F32 { for_f32 } else { for_f64 })
}

#[inline(always)]
fn horner<V: Vector>(x: V, coefficients: &[f64]) -> V {
    let mut sum = V::of(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        sum = sum.mul_add(x, V::of(coefficient));
    }
    sum
}

/// [`horner`] in `x^2`, over pairs of terms, which halves the chain of a long polynomial.
#[inline(always)]
fn horner_in_pairs<V: Vector>(x: V, coefficients: &[f64]) -> V {
    let ((first, pairs), square) = (coefficients.split_at(2 - coefficients.len() % 2), x * x);
    let mut sum = horner(x, first);
    for pair in pairs.as_chunks::<2>().0 {
        sum = sum.mul_add(square, horner(x, pair));
    }
    sum
}

/// The significand's bits in the word that also holds the exponent.
const fn word_bits<V: Vector>() -> u32 {
    if V::Lane::IS_F32 { 23 } else { 20 }
}

/// `x * factor`, rounded to the nearest integer.
#[inline(always)]
pub fn round_product<V: Vector>(x: V, factor: f64) -> V {
    let shifter = either::<V>(12_582_912.0, 6_755_399_441_055_744.0);
    x.mul_add(V::of(factor), shifter) - shifter
}

/// `2^n` for an integer `n` in the normal range: the sum puts the biased exponent into the low bits
/// of the top word, and the shift moves it into place.
#[inline(always)]
fn power_of_two<V: Vector>(n: V) -> V {
    (n + either::<V>(8_388_608.0 + 127.0, 1_048_576.0 + 1023.0)).shift_words_left(word_bits::<V>())
}

/// ln 2 as a short part, whose multiples are exact, and the rest.
#[inline(always)]
fn split_ln_2<V: Vector>() -> (V, V) {
    const HIGH_F32: f64 = 0.693_359_375;
    (
        either(HIGH_F32, 0.693_147_180_369_123_8),
        either(LN_2 - HIGH_F32, 1.908_214_929_270_587_7e-10),
    )
}

/// `(n, q)` with `e^x = 2^n (1 + q)`.
#[inline(always)]
fn reduce_exp<V: Vector>(x: V) -> (V, V) {
    let n = round_product(x, LOG2_E);
    let (high, low) = split_ln_2::<V>();
    let r = n.mul_add(-low, n.mul_add(-high, x));
    (n, horner(r, V::Lane::POLYNOMIALS.exp_tail).mul_add(r * r, r))
}

#[inline(always)]
pub fn exp<V: Vector>(x: V) -> V {
    long!(x => V, {
        let (n, q) = reduce_exp(x.floored(either(-105.0, -747.0)).capped(either(89.0, 710.0)));
        if let Some(result) = (q + V::of(1.0)).scaled(n) {
            return result;
        }
        // Two factors reach the subnormals and infinity, which one cannot.
        let half = round_product(n, 0.5);
        let first = power_of_two(half);
        q.mul_add(first, first) * power_of_two(n - half)
    })
}

/// [`exp`] for `x <= 0`, where one constant factor reaches the subnormals.
#[inline(always)]
pub fn exp_of_negative<V: Vector>(x: V) -> V {
    long!(x => V, {
        let (n, q) = reduce_exp(x.floored(either(-105.0, -747.0)));
        if let Some(result) = (q + V::of(1.0)).scaled(n) {
            return result;
        }
        let raised = power_of_two(n + V::of(64.0));
        q.mul_add(raised, raised) * V::of(1.0 / 18_446_744_073_709_551_616.0)
    })
}

/// `2^x` for f32 and `x <= 0`, in fewer steps than [`exp`]: a subnormal result may be 0.
#[inline(always)]
pub fn exp2_of_negative<V: Vector<Lane = f32>>(x: V) -> V {
    // The sum rounds `x`, and has the biased exponent in its low bits.
    let (x, shifter) = (x.floored(V::of(-127.0)), V::of(12_582_912.0 + 127.0));
    let biased = x + shifter;
    let fraction = x - (biased - shifter);
    // The series of `exp` in `fraction ln 2`, by pairs of terms, which shortens the chain.
    const TAIL: &[f64] = <f32 as Real>::POLYNOMIALS.exp_tail;
    const { assert!(TAIL.len() == 5) };
    let (square, scale) = (fraction * fraction, biased.shift_words_left(word_bits::<V>()));
    let high = horner(fraction, &[TAIL[0] * LN_2.powi(6), TAIL[1] * LN_2.powi(5)]);
    let middle = horner(fraction, &[TAIL[2] * LN_2.powi(4), TAIL[3] * LN_2.powi(3)]);
    let low = horner(fraction, &[TAIL[4] * LN_2.powi(2), LN_2]);
    high.mul_add(square, middle).mul_add(square, low).mul_add(fraction, V::of(1.0)) * scale
}

/// `ln(1 + f) + exponent * ln 2`, for `1 + f` between `sqrt(1/2)` and `sqrt(2)`.
#[inline(always)]
fn ln_reduced<V: Vector>(f: V, exponent: V) -> V {
    let s = f / (f + V::of(2.0));
    let square = s * s;
    let near_one = (horner(square, V::Lane::POLYNOMIALS.ln_tail).mul_add(square, -f)).mul_add(s, f);
    let (high, low) = split_ln_2::<V>();
    exponent.mul_add(high, exponent.mul_add(low, near_one))
}

#[inline(always)]
pub fn ln<V: Vector>(x: V) -> V {
    long!(x => V, {
        let (zero, one, infinity) = (V::of(0.0), V::of(1.0), V::of(f64::INFINITY));
        let subnormal = x.less(either(f64::from(f32::MIN_POSITIVE), f64::MIN_POSITIVE));
        let normal = V::select(subnormal, x * V::of(18_446_744_073_709_551_616.0), x);

        let carrier = either::<V>(8_388_608.0, 1_048_576.0);
        let biased = normal.and(infinity).shift_words_right(word_bits::<V>()).or(carrier) - carrier;
        let exponent = biased - either(127.0, 1023.0) - V::select(subnormal, V::of(64.0), zero);
        let fraction_bits =
            either(f64::from(f32::from_bits((1 << 23) - 1)), f64::from_bits((1 << 52) - 1));
        let significand = normal.and(fraction_bits).or(one);

        let large = V::of(SQRT_2).less(significand);
        let f = V::select(large, significand * V::of(0.5), significand) - one;
        let result = ln_reduced(f, V::select(large, exponent + one, exponent));
        let result = V::select(x.less(infinity), result, x);
        V::select(x.at_most(zero), V::select(x.equal(zero), -infinity, V::of(f64::NAN)), result)
    })
}

#[inline(always)]
pub fn tanh<V: Vector>(x: V) -> V {
    long!(x => V, {
        let magnitude = x.abs().capped(either(10.0, 20.0));
        // The latency of this chain limits the speed, so it is shorter than that of `reduce_exp`. One part
        // of ln 2 is enough, because the result saturates faster than the error grows with `n`.
        let n = round_product(magnitude, 2.0 * LOG2_E);
        let r = n.mul_add(V::of(-LN_2), magnitude + magnitude);
        let q = horner_in_pairs(r, V::Lane::POLYNOMIALS.exp_tail).mul_add(r * r, r);
        let scale = power_of_two(n);
        let exp_minus_one = q.mul_add(scale, scale - V::of(1.0));
        (exp_minus_one / (exp_minus_one + V::of(2.0))).with_sign_of(x)
    })
}

/// `e^x - 1` for `x <= 0`, accurate near 0 too.
#[inline(always)]
pub fn exp_minus_one<V: Vector>(x: V) -> V {
    long!(x => V, {
        let (n, q) = reduce_exp(x.floored(V::of(-40.0)));
        let scale = power_of_two(n);
        q.mul_add(scale, scale - V::of(1.0))
    })
}

/// `e^-|x|`, from which the logistic functions follow without overflow.
#[inline(always)]
pub fn decay<V: Vector>(x: V) -> V {
    exp_of_negative(x.or(V::of(-0.0)))
}

#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    sigmoid_from(x, decay(x))
}

#[inline(always)]
pub fn sigmoid_from<V: Vector>(x: V, decay: V) -> V {
    V::select(x.less(V::of(0.0)), decay, V::of(1.0)) / (decay + V::of(1.0))
}

/// The derivative of the sigmoid.
#[inline(always)]
pub fn sigmoid_slope<V: Vector>(decay: V) -> V {
    let sum = decay + V::of(1.0);
    decay / (sum * sum)
}

/// `ln(1 + x)` for `x` from 0 to 1.
#[inline(always)]
pub fn ln_1p<V: Vector>(x: V) -> V {
    long!(x => V, {
        let large = V::of(SQRT_2 - 1.0).less(x);
        let f = V::select(large, x.mul_add(V::of(0.5), V::of(-0.5)), x);
        ln_reduced(f, V::select(large, V::of(1.0), V::of(0.0)))
    })
}

#[inline(always)]
pub fn softplus<V: Vector>(x: V) -> V {
    x.floored(V::of(0.0)) + ln_1p(decay(x))
}

/// `erfc(|x|)`, and the `e^(-x^2)` that it is made from.
#[inline(always)]
fn erfc_of_magnitude<V: Vector>(x: V) -> (V, V) {
    long!(x => (V, V), {
        let a = x.abs().capped(V::of(28.0));
        let gaussian = exp_of_negative(-(a * a));
        let inverse = V::of(1.0) / (a + V::of(2.0));
        let scaled = horner_in_pairs((a - V::of(2.0)) * inverse, V::Lane::POLYNOMIALS.scaled_erfc);
        (gaussian * (scaled * inverse), gaussian)
    })
}

#[inline(always)]
pub fn erf<V: Vector>(x: V) -> V {
    let small = x * horner(x * x, V::Lane::POLYNOMIALS.erf_over_x);
    let large = (V::of(1.0) - erfc_of_magnitude(x).0).with_sign_of(x);
    V::select(x.abs().less(V::of(1.0)), small, large)
}

/// The standard normal distribution function, and its density.
#[inline(always)]
pub fn normal_cdf_and_pdf<V: Vector>(x: V) -> (V, V) {
    let (erfc, gaussian) = erfc_of_magnitude(x * V::of(FRAC_1_SQRT_2));
    let tail = erfc * V::of(0.5);
    (
        V::select(x.less(V::of(0.0)), tail, V::of(1.0) - tail),
        gaussian * V::of(0.398_942_280_401_432_7),
    )
}

#[inline(always)]
pub fn sin<V: Vector>(x: V) -> V {
    long!(x => V, { V::select(x.equal(V::of(0.0)), x, wave(x, 0.0, libm::sin)) })
}

#[inline(always)]
pub fn cos<V: Vector>(x: V) -> V {
    long!(x => V, { wave(x, 0.5, libm::cos) })
}

/// `sin(x + phase * pi)`. The nearest zero is subtracted in four parts of pi, the first three so short
/// that their multiples are exact (Cody and Waite). Lanes too large for that go to `exact`.
#[inline(always)]
fn wave<V: Vector>(x: V, phase: f64, exact: fn(f64) -> f64) -> V {
    let parts: [V; 4] = [
        either(3.140_625, 3.141_592_621_803_283_7),
        either(9.675_025_939_941_406e-4, 3.178_650_942_459_171_3e-8),
        either(1.509_906_724_095_344_5e-7, 1.224_646_786_410_718_9e-16),
        either(5.126_688_303_189_038e-12, 1.273_663_432_702_19e-24),
    ];
    let n = round_product(x.mul_add(V::of(FRAC_1_PI), V::of(phase)), 1.0);
    let mut rest = x;
    for part in parts {
        rest = (V::of(phase) - n).mul_add(part, rest);
    }
    let is_even = (round_product(n, 0.5) * V::of(2.0)).equal(n);
    let rest = V::select(is_even, rest, -rest);
    let square = rest * rest;
    let result = (horner(square, V::Lane::POLYNOMIALS.sine_tail) * square).mul_add(rest, rest);

    let (zero, limit) = (V::of(0.0), either::<V>(8192.0, 16_777_216.0));
    let large = V::select(limit.less(x.abs()), x, zero);
    if large.abs().largest() == V::Lane::ZERO {
        return result;
    }
    let mut lanes = [V::Lane::ZERO; 32];
    large.store_partial(&mut lanes[..V::LANES]);
    map_lanes(&mut lanes[..V::LANES], exact);
    V::select(limit.less(x.abs()), V::load_partial(&lanes[..V::LANES]), result)
}

#[cold]
#[inline(never)]
fn map_lanes<T: Real>(lanes: &mut [T], function: fn(f64) -> f64) {
    lanes.iter_mut().for_each(|lane| *lane = T::from_f64(function(lane.to_f64())));
}

/// `cos(2 pi turns)` for `turns` from 0 to 1.
#[inline(always)]
pub fn cos_turns<V: Vector>(turns: V) -> V {
    sin_quarter_turn((turns - V::of(0.5)).abs() - V::of(0.25))
}

/// The cosine and the sine of `2 pi turns`, for any `turns`; exactly 1 and 0 at whole ones.
#[inline(always)]
pub fn cos_and_sin_turns<V: Vector>(turns: V) -> (V, V) {
    // Past the range of the rounding, what is left is no fraction any more.
    let rest = (turns - round_product(turns, 1.0)).floored(V::of(-0.5)).capped(V::of(0.5));
    let (size, quarter) = (rest.abs(), V::of(0.25));
    let cosine = V::select(size.equal(V::of(0.0)), V::of(1.0), sin_quarter_turn(quarter - size));
    (cosine, sin_quarter_turn(size.capped(V::of(0.5) - size)).with_sign_of(rest))
}

/// `sin(2 pi t)` for `t` from -1/4 to 1/4.
#[inline(always)]
fn sin_quarter_turn<V: Vector>(t: V) -> V {
    long!(t => V, {
        t * horner(t * t, V::Lane::POLYNOMIALS.sine_over_turns)
    })
}
