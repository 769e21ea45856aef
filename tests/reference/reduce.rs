use pulsatrix::*;

use super::{Estimate, exact, sum};

/// The row-major positions of each line along an axis.
pub fn lines(shape: &[usize], axis: usize) -> Vec<Vec<usize>> {
    let (outer, len, inner): (usize, _, usize) =
        (shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product());
    let line =
        |line| (0..len).map(|index| (line / inner * len + index) * inner + line % inner).collect();
    (0..outer * inner).map(line).collect()
}

pub fn pick<T: Copy>(values: &[T], positions: &[usize]) -> Vec<T> {
    positions.iter().map(|&position| values[position]).collect()
}

/// The first NaN, or else the first of the best.
pub fn best_position<T: PartialOrd>(op: px_reduce_op, x: &[T]) -> usize {
    let beats =
        |a: &T, b: &T| if matches!(op, PX_REDUCE_MIN | PX_REDUCE_ARGMIN) { a < b } else { a > b };
    let nan = x.iter().position(|value| value.partial_cmp(value).is_none());
    nan.unwrap_or_else(|| {
        (0..x.len()).fold(0, |best, next| if beats(&x[next], &x[best]) { next } else { best })
    })
}

pub fn reduce(op: px_reduce_op, x: &[Estimate]) -> Estimate {
    match op {
        PX_REDUCE_SUM => sum(x.iter().copied()),
        PX_REDUCE_PROD => x.iter().fold(exact(1.0), |product, &factor| product * factor),
        PX_REDUCE_MEAN => sum(x.iter().copied()) / exact(x.len() as f64),
        _ => x[best_position(op, &x.iter().map(|x| x.value).collect::<Vec<_>>())],
    }
}

/// Before wrapping.
pub fn integer_reduce(op: px_reduce_op, x: &[i128]) -> i128 {
    match op {
        PX_REDUCE_SUM => x.iter().sum(),
        PX_REDUCE_PROD => x.iter().fold(1, |product, &factor| product.wrapping_mul(factor)),
        PX_REDUCE_MEAN => x.iter().sum::<i128>() / x.len() as i128,
        _ => x[best_position(op, x)],
    }
}

pub fn dot(x: &[Estimate], y: &[Estimate]) -> Estimate {
    sum(x.iter().zip(y).map(|(&x, &y)| x * y))
}

/// Before wrapping.
pub fn integer_dot(x: &[i128], y: &[i128]) -> i128 {
    x.iter().zip(y).fold(0, |total, (x, &y)| total.wrapping_add(x.wrapping_mul(y)))
}
