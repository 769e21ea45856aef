//! The ulp bounds of the unary ops over the whole range of each float dtype.

use crate::prelude::*;
use crate::reference::elementwise::{error_scale, function};

/// Half types take every value. The others take bit patterns of all exponents, and more densely
/// the ranges in which the functions bend, underflow and overflow.
fn sweep(device: &Device, dtype: Dtype, density: usize) -> Vec<f64> {
    if dtype.size() == 2 {
        return (0..1 << 16)
            .step_by(((1 << 15) / density) | 1)
            .map(|bits| dtype.decode(bits))
            .collect();
    }
    let mut values = special_values(dtype);
    values.extend((0..2 * density).map(|_| dtype.decode(device.random_word())));
    let underflow = -dtype.ulp(0.0).ln() + 2.0;
    for (least, most) in
        [(-1.0, 1.0), (0.5, 2.0), (-6.0, 6.0), (-40.0, 40.0), (-1e4, 1e4), (-underflow, underflow)]
    {
        values.extend(device.random_reals(density, least, most));
    }
    for edge in [1.0, dtype.largest().ln(), dtype.least_normal().ln()] {
        values.extend((-100..100).map(|step| edge + f64::from(step) * dtype.ulp(edge)));
    }
    values
}

/// With `--nocapture` it prints the worst error of each function.
fn check_ulps(dtype: Dtype) {
    let bound = match dtype {
        F32 => 4.0,
        // The reference is computed in f64 too, and is itself up to 1 ulp off.
        F64 => 4.0 + 1.0,
        // 4 ulp of f32, and one rounding.
        _ => 0.5 + 4.0 * F32.roundoff() / dtype.roundoff(),
    };
    let density = if skips_large() { 200 } else { 40_000 };
    let mut failures = Vec::new();
    for device in devices() {
        let x = device.vector(dtype, &sweep(&device, dtype, density));
        let inputs = x.reals();
        for op in PX_UNARY_IDENTITY..=PX_UNARY_COS {
            let out = device.poisoned(dtype, &x.shape, Packed);
            ok(px_unary(device.handle, op, x.arg(), out.arg()));
            let errors = inputs
                .iter()
                .zip(out.reals())
                .map(|(&x, found)| (ulps(dtype, op, x, found), x, found));
            let (worst, x, found) = errors.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
            let report = format!("{dtype:?} op {op} of {x:e} is {found:e}, {worst:.3} ulp off");
            println!("worst error: {report}");
            if worst > bound {
                failures.push(report);
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

fn ulps(dtype: Dtype, op: px_unary_op, x: f64, found: f64) -> f64 {
    let expected = function(op, x);
    let rounded = dtype.round(expected);
    if found.is_nan() || expected.is_nan() {
        return if found.is_nan() == expected.is_nan() { 0.0 } else { INFINITY };
    }
    // The sign of relu(-0) is not promised.
    if x == 0.0 && expected == 0.0 && op != PX_UNARY_RELU {
        return if found.to_bits() == expected.to_bits() { 0.0 } else { INFINITY };
    }
    if found == rounded {
        return 0.0;
    }
    if x.is_infinite() {
        return INFINITY;
    }
    (found - expected).abs() / dtype.ulp(error_scale(op, x, expected))
}

#[test]
fn f32_is_within_4_ulp() {
    check_ulps(F32);
}

#[test]
fn f64_is_within_4_ulp() {
    check_ulps(F64);
}

#[test]
fn f16_rounds_the_f32_result() {
    check_ulps(F16);
}

#[test]
fn bf16_rounds_the_f32_result() {
    check_ulps(Bf16);
}

#[test]
fn derivatives_of_activations_saturate_and_pass_nan_on() {
    for device in devices() {
        for &dtype in FLOATS {
            let x = device
                .vector(dtype, &[-INFINITY, -dtype.largest(), dtype.largest(), INFINITY, NAN]);
            let dy = device.vector(dtype, &[1.0; 5]);
            for op in PX_UNARY_SIGMOID..=PX_UNARY_ERF {
                let dx = device.poisoned(dtype, &[5], Packed);
                ok(px_unary_backward(
                    device.handle,
                    op,
                    x.arg(),
                    None,
                    dy.arg(),
                    PX_OVERWRITE,
                    dx.arg(),
                ));
                let above = f64::from((PX_UNARY_SILU..=PX_UNARY_GELU_TANH).contains(&op));
                expect_close(&format!("op {op}"), &dx, &[0.0, 0.0, above, above, NAN].map(exact));
            }
        }
    }
}
