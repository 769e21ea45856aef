//! The transforms of F(2 x 2, 3 x 3) and F(4 x 4, 3 x 3), on vectors across the channels.
//!
//! The smaller tile interpolates at 0 and ±1, so it only adds and halves. The larger one interpolates at
//! 0, ±5/8 and ±3/2, where its error is several times smaller than at the textbook's ±1 and ±2.

use crate::cpu::simd::{Vector, keep_rounds_apart};

const A: f64 = 0.625;
const B: f64 = 1.5;
/// One over the product of the distances from the point ±A, ±B or 0 to all the other finite points.
const AT_A: f64 = 1.0 / (2.0 * A * A * (A * A - B * B));
const AT_B: f64 = 1.0 / (2.0 * B * B * (B * B - A * A));
const AT_ZERO: f64 = 1.0 / (A * A * B * B);

/// `factor * x + term`.
#[inline(always)]
fn plus<V: Vector>(factor: f64, x: V, term: V) -> V {
    x.mul_add(V::of(factor), term)
}

/// The transforms of one line, for `OUT` outputs from `IN` inputs.
pub trait Lines<const OUT: usize, const IN: usize> {
    fn input<V: Vector>(line: [V; IN]) -> [V; IN];
    fn weight<V: Vector>(line: [V; 3]) -> [V; IN];
    fn output<V: Vector>(line: [V; IN]) -> [V; OUT];
}

pub struct Small;

impl Lines<2, 4> for Small {
    #[inline(always)]
    fn input<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 4] {
        [a - c, b + c, c - b, b - d]
    }

    #[inline(always)]
    fn weight<V: Vector>([a, b, c]: [V; 3]) -> [V; 4] {
        [a, (a + c + b) * V::of(0.5), (a + c - b) * V::of(0.5), c]
    }

    #[inline(always)]
    fn output<V: Vector>([a, b, c, d]: [V; 4]) -> [V; 2] {
        [a + b + c, b - c - d]
    }
}

pub struct Large;

impl Lines<4, 6> for Large {
    #[inline(always)]
    fn input<V: Vector>(d: [V; 6]) -> [V; 6] {
        let (even_a, odd_a) = (plus(-B * B, d[2], d[4]), plus(-B * B, d[1], d[3]));
        let (even_b, odd_b) = (plus(-A * A, d[2], d[4]), plus(-A * A, d[1], d[3]));
        [
            plus(-A * A, plus(-B * B, d[0], d[2]), even_a),
            plus(A, odd_a, even_a),
            plus(-A, odd_a, even_a),
            plus(B, odd_b, even_b),
            plus(-B, odd_b, even_b),
            plus(-A * A, odd_a, plus(-B * B, d[3], d[5])),
        ]
    }

    #[inline(always)]
    fn weight<V: Vector>([g0, g1, g2]: [V; 3]) -> [V; 6] {
        let (even_a, even_b) = (plus(A * A, g2, g0), plus(B * B, g2, g0));
        [
            g0 * V::of(AT_ZERO),
            plus(A, g1, even_a) * V::of(AT_A),
            plus(-A, g1, even_a) * V::of(AT_A),
            plus(B, g1, even_b) * V::of(AT_B),
            plus(-B, g1, even_b) * V::of(AT_B),
            g2,
        ]
    }

    #[inline(always)]
    fn output<V: Vector>(m: [V; 6]) -> [V; 4] {
        let (sum_a, gap_a, sum_b, gap_b) = (m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]);
        [
            m[0] + sum_a + sum_b,
            plus(A, gap_a, gap_b * V::of(B)),
            plus(A * A, sum_a, sum_b * V::of(B * B)),
            plus(A * A * A, gap_a, plus(B * B * B, gap_b, m[5])),
        ]
    }
}

impl Large {
    /// The transpose of [`Lines::output`], for the gradient of the outputs.
    #[inline(always)]
    pub fn output_gradient<V: Vector>(y: [V; 4]) -> [V; 6] {
        let (even_a, odd_a) = (plus(A * A, y[2], y[0]), plus(A * A, y[3], y[1]));
        let (even_b, odd_b) = (plus(B * B, y[2], y[0]), plus(B * B, y[3], y[1]));
        [
            y[0],
            plus(A, odd_a, even_a),
            plus(-A, odd_a, even_a),
            plus(B, odd_b, even_b),
            plus(-B, odd_b, even_b),
            y[3],
        ]
    }

    /// The transpose of [`Lines::weight`], which gives the gradient of the weights.
    #[inline(always)]
    pub fn weight_gradient<V: Vector>(u: [V; 6]) -> [V; 3] {
        let (sum_a, gap_a, sum_b, gap_b) = (u[1] + u[2], u[1] - u[2], u[3] + u[4], u[3] - u[4]);
        [
            plus(AT_A, sum_a, plus(AT_B, sum_b, u[0] * V::of(AT_ZERO))),
            plus(AT_A * A, gap_a, gap_b * V::of(AT_B * B)),
            plus(AT_A * A * A, sum_a, plus(AT_B * B * B, sum_b, u[5])),
        ]
    }
}

/// Vectors at `first + row * down + col * across`. A step may be negative, as a wrapped number.
#[derive(Clone, Copy)]
pub struct Square<T> {
    pub first: *mut T,
    pub down: usize,
    pub across: usize,
}

impl<T> Square<T> {
    /// With rows of `side` vectors, all evenly spaced.
    #[inline(always)]
    pub fn listed(first: *const T, side: usize, spacing: usize) -> Self {
        Self { first: first.cast_mut(), down: side * spacing, across: spacing }
    }

    #[inline(always)]
    pub fn shifted(self, elements: usize) -> Self {
        Self { first: self.first.wrapping_add(elements), ..self }
    }

    #[inline(always)]
    pub fn at(&self, row: usize, col: usize) -> *mut T {
        self.first
            .wrapping_add(row.wrapping_mul(self.down))
            .wrapping_add(col.wrapping_mul(self.across))
    }
}

/// Applies a transform of a line down the columns of a square, and then along its rows.
#[inline(always)]
pub fn both_ways<V: Vector, const FROM: usize, const TO: usize>(
    element: impl Fn(usize, usize) -> V,
    line: impl Fn([V; FROM]) -> [V; TO],
    mut store: impl FnMut(usize, usize, V),
) {
    let mut half = [[V::of(0.0); FROM]; TO];
    for col in 0..FROM {
        let mut column = [V::of(0.0); FROM];
        for (row, value) in column.iter_mut().enumerate() {
            *value = element(row, col);
        }
        for (row, value) in half.iter_mut().zip(line(column)) {
            row[col] = value;
        }
    }
    for (row, values) in half.into_iter().enumerate() {
        for (col, value) in line(values).into_iter().enumerate() {
            store(row, col, value);
        }
    }
}

/// [`both_ways`] from memory to memory, for each vector of so many channels.
///
/// # Safety
/// Both squares have whole vectors for the channels at each of their places.
#[inline(always)]
pub unsafe fn transform_channels<V: Vector, const FROM: usize, const TO: usize>(
    channels: usize,
    from: Square<V::Lane>,
    line: impl Fn([V; FROM]) -> [V; TO] + Copy,
    to: Square<V::Lane>,
) {
    for start in (0..channels).step_by(V::LANES) {
        let (from, to) = (from.shifted(start), to.shifted(start));
        keep_rounds_apart();
        both_ways(
            #[inline(always)]
            // SAFETY: the caller vouches for the place.
            |row, col| unsafe { V::load(from.at(row, col)) },
            line,
            #[inline(always)]
            // SAFETY: the same.
            |row, col, value| unsafe { value.store(to.at(row, col)) },
        );
    }
}

/// A transform as a closure. Passed by its name, it would be called outside the instruction set's entry
/// point.
macro_rules! inlined {
    ($transform:path) => {
        std::convert::identity(
            #[inline(always)]
            |line| $transform(line),
        )
    };
}
pub(in crate::cpu::conv) use inlined;
