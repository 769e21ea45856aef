//! Compares what a device wrote with the reference.

use crate::prelude::*;

pub fn exacts(tensor: &Tensor) -> Vec<Estimate> {
    tensor.reals().into_iter().map(exact).collect()
}

#[track_caller]
pub fn expect_close(what: &str, found: &Tensor, expected: &[Estimate]) {
    expect_close_in(found.dtype.computed(), what, found, expected);
}

/// Allows the error of computing in `computed`, that of the reference, and the final rounding.
#[track_caller]
pub fn expect_close_in(computed: Dtype, what: &str, found: &Tensor, expected: &[Estimate]) {
    expect_reals_close([computed, found.dtype], what, &found.reals(), expected);
}

/// The same for values that were read from a tensor of `dtype`.
#[track_caller]
pub fn expect_reals_close(
    [computed, dtype]: [Dtype; 2],
    what: &str,
    found: &[f64],
    expected: &[Estimate],
) {
    let roundoff = computed.roundoff().max(dtype.computed().roundoff()) + F64.roundoff();
    assert_eq!(found.len(), expected.len(), "{what}");
    for (index, (&found, expected)) in found.iter().zip(expected).enumerate() {
        let Estimate { value, error } = *expected;
        let slack = if value.is_finite() { error * roundoff } else { 0.0 };
        assert!(
            slack.is_finite(),
            "{what}[{index}] has no bound on its error, so any value would pass"
        );
        // Rounding is monotonic, so it keeps a result between the rounded ends of its interval.
        let is_close = (dtype.round(value - slack)..=dtype.round(value + slack)).contains(&found);
        assert!(
            is_close || found.is_nan() && value.is_nan(),
            "{what}[{index}] of {dtype:?} is {found:e}, expected {value:e} within {slack:e}"
        );
    }
}

#[track_caller]
pub fn expect_wrapped(what: &str, found: &Tensor, expected: &[i128]) {
    let wrapped: Vec<_> = expected.iter().map(|&value| found.dtype.wrap(value)).collect();
    expect_same_integers(what, &found.integers(), &wrapped);
}

/// The sum of `out * weights`, whose gradient with respect to `out` is `weights`.
pub fn weighted_sum(out: &Tensor, weights: &Tensor) -> f64 {
    reference::reduce::dot(&exacts(out), &exacts(weights)).value
}

/// Compares an f64 gradient with central differences of an objective of the order of 1 to 100.
#[track_caller]
pub fn expect_finite_differences(
    what: &str,
    x: &Tensor,
    gradient: &Tensor,
    objective: &dyn Fn() -> f64,
) {
    const STEP: f64 = 1e-5;
    // Truncation costs STEP^2 / 6 of the third derivative, and rounding 1e-16 / STEP of the
    // objective: under 1e-8 each while both stay below 600.
    const TOLERANCE: f64 = 2e-8;
    let centre = x.reals();
    for (index, found) in gradient.reals().into_iter().enumerate() {
        let [above, below] = [STEP, -STEP].map(|step| {
            let mut moved = centre.clone();
            moved[index] += step;
            x.set_reals(&moved);
            objective()
        });
        let expected = (above - below) / (2.0 * STEP);
        assert!(
            (found - expected).abs() <= TOLERANCE,
            "{what}[{index}] is {found}, but differences give {expected}"
        );
    }
    x.set_reals(&centre);
}

/// The same for a reference's own slopes.
#[track_caller]
pub fn expect_slopes(point: &[f64], slopes: &[f64], function: &dyn Fn(&[f64]) -> f64) {
    for (index, found) in slopes.iter().enumerate() {
        let [above, below] = [1e-5, -1e-5].map(|step| {
            let mut moved = point.to_vec();
            moved[index] += step;
            function(&moved)
        });
        let expected = (above - below) / 2e-5;
        assert!((found - expected).abs() <= 2e-8, "slope {index} is {found}, not {expected}");
    }
}

/// Zeros, subnormals, the ends of the range, infinities and NaN.
pub fn special_values(dtype: Dtype) -> Vec<f64> {
    let least = dtype.ulp(0.0);
    let magnitudes =
        [0.0, least, 3.0 * least, dtype.least_normal(), 0.5, 1.0, 3.0, dtype.largest(), INFINITY];
    magnitudes.into_iter().flat_map(|value| [value, -value]).chain([NAN]).collect()
}
