//! Comparisons of whole vectors, in which an error counts against the largest element.

#[track_caller]
pub fn expect_close(what: &str, found: &[f64], expected: &[f64], tolerance: f64) {
    expect_within(what, found, expected, tolerance * largest(expected));
}

fn largest(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |most, value| most.max(value.abs()))
}

/// For an error that does not shrink with the expected values.
#[track_caller]
pub fn expect_within(what: &str, found: &[f64], expected: &[f64], bound: f64) {
    assert_eq!(found.len(), expected.len(), "{what}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!(
            (found - expected).abs() <= bound,
            "{what}[{index}] is {found:e}, expected {expected:e}"
        );
    }
}

/// Compares with central differences in f64. Their rounding error grows with the function's value.
#[track_caller]
pub fn expect_derivatives(
    what: &str,
    found: &[f64],
    point: &[f64],
    mut function: impl FnMut(&[f64]) -> f64,
) {
    const STEP: f64 = 1e-6;
    let rounding = 16.0 * f64::EPSILON * function(point).abs() / STEP;
    let mut moved = |index: usize, step: f64| {
        let mut point = point.to_vec();
        point[index] += step;
        function(&point)
    };
    let difference = |index| (moved(index, STEP) - moved(index, -STEP)) / (2.0 * STEP);
    let expected: Vec<f64> = (0..point.len()).map(difference).collect();
    let scale = largest(&expected);
    expect_within(what, found, &expected, (1e-7 * scale + rounding).min(1e-7 * scale.max(1.0)));
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn distance(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}
