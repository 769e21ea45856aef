use super::element::{Element, with_real};
use super::elementwise::write_gradient;
use super::simd::{Real, Simd, Span, Vector, dispatch, map_vectors, math, max_of, sum_of};
use super::walk::Rows;
use super::{Cpu, for_rows};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::softmax::*;

impl Kernels for Cpu {
    fn softmax(&mut self, op: Checked<Softmax>) -> Result {
        with_real!(op.x.dtype(), T => softmax::<T>(self, &op))
    }

    fn softmax_backward(&mut self, op: Checked<SoftmaxBackward>) -> Result {
        with_real!(op.y.dtype(), T => softmax_backward::<T>(self, &op))
    }
}

fn softmax<T: Real>(cpu: &mut Cpu, op: &Softmax) -> Result {
    if op.x.count() == 0 {
        return Ok(());
    }
    let simd = cpu.simd;
    let [x, out] = [&op.x, &op.out].map(|view| Rows::new(simd, view, op.axis));
    for_rows::<T, 1>(
        &mut cpu.team,
        &mut cpu.workspace,
        (x.count(), x.len(), 4),
        &|rows, [buffer]| {
            for row in rows {
                let (x, out) = (x.row(row), out.row(row));
                let results = out.target(buffer);
                let exponentials = Exponentials::of(simd, x.read(buffer), results);
                scale(simd, results, exponentials.normalizer(), results);
                out.commit(results);
            }
        },
    )
}

/// The row's largest value, and the sum of `e^(x - largest)`.
pub struct Exponentials {
    pub largest: f64,
    pub sum: f64,
}

impl Exponentials {
    /// Also writes the terms of the sum. Those of a row of only -inf are 0.
    #[inline(never)]
    pub fn of<T: Real>(simd: Simd, x: Span<T>, terms: Span<T>) -> Self {
        dispatch!(simd, exponentiate::<T>(x, terms))
    }

    /// The factor that turns the terms into probabilities.
    pub fn normalizer(&self) -> f64 {
        if self.sum == 0.0 { 0.0 } else { 1.0 / self.sum }
    }
}

#[inline(always)]
fn exponentiate<V: Vector>(x: Span<V::Lane>, terms: Span<V::Lane>) -> Exponentials {
    let largest = max_of::<V>(x);
    let largest = if largest == V::Lane::LOWEST { V::Lane::ZERO } else { largest };
    let terms = &terms[..x.len()];
    let sum = sum_of(
        x.len(),
        #[inline(always)]
        |part| {
            let term = math::exp_of_negative(part.load::<V::Wide>(x) - Vector::splat(largest));
            part.store(terms, term);
            term
        },
    );
    Exponentials { largest: f64::from_stored(largest), sum }
}

#[inline(never)]
pub fn scale<T: Real>(simd: Simd, x: Span<T>, factor: f64, out: Span<T>) {
    #[inline(always)]
    fn scale_with<V: Vector>(x: Span<V::Lane>, factor: f64, out: Span<V::Lane>) {
        map_vectors(
            [x],
            out,
            #[inline(always)]
            |[x]: [V; 1]| x * V::of(factor),
        );
    }
    dispatch!(simd, scale_with::<T>(x, factor, out));
}

fn softmax_backward<T: Real>(cpu: &mut Cpu, op: &SoftmaxBackward) -> Result {
    if op.y.count() == 0 {
        return Ok(());
    }
    let simd = cpu.simd;
    let [y, dy, dx] = [&op.y, &op.dy, &op.dx].map(|view| Rows::new(simd, view, op.axis));
    for_rows::<T, 2>(
        &mut cpu.team,
        &mut cpu.workspace,
        (y.count(), y.len(), 2),
        &|rows, buffers| {
            for row in rows {
                let (y, dy) = (y.row(row), dy.row(row));
                write_gradient(simd, op.mode, &dx.row(row), buffers, |results| {
                    let (y, dy) = (y.read(buffers[0]), dy.read(buffers[1]));
                    dispatch!(simd, row_backward::<T>(y, dy, results));
                });
            }
        },
    )
}

#[inline(always)]
fn row_backward<V: Vector>(y: Span<V::Lane>, dy: Span<V::Lane>, dx: Span<V::Lane>) {
    let expected = V::of(sum_of(
        y.len(),
        #[inline(always)]
        |part| part.load::<V>(y) * part.load(dy),
    ));
    map_vectors(
        [y, dy],
        dx,
        #[inline(always)]
        |[y, dy]: [V; 2]| y * (dy - expected),
    );
}
