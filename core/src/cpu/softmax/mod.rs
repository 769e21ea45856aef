mod outer;

use std::cell::Cell;

use self::outer::{backward_columns, exponentials_down};
use super::columns::{COLUMNS, Columns};
use super::element::{Element, with_real};
use super::elementwise::write_gradient;
use super::rows::Rows;
use super::simd::{Real, Simd, Span, Vector, dispatch, map_vectors, math, max_of, sum_of};
use super::{Cpu, for_rows};
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::softmax::*;

impl Kernels for Cpu {
    fn softmax(&mut self, op: Checked<Softmax>) -> Result {
        with_real!(op.x.dtype(), T => softmax::<T>(self, &op))
    }

    fn softmax_backward(&mut self, op: Checked<SoftmaxBackward>) -> Result {
        with_real!(op.y.dtype(), T => softmax_backward::<T>(self, &op))
    }

    fn logsumexp(&mut self, op: Checked<LogSumExp>) -> Result {
        with_real!(op.x.dtype(), T => logsumexp::<T>(self, &op))
    }
}

fn broad_columns<const N: usize>(cpu: &Cpu, views: [&View; N], axis: usize) -> Option<Columns<N>> {
    let columns = Columns::new(cpu.simd, views, axis).filter(Columns::is_broad)?;
    Some(columns.shared_among(cpu.team.threads()))
}

fn softmax<T: Real>(cpu: &mut Cpu, op: &Softmax) -> Result {
    if op.x.count() == 0 {
        return Ok(());
    }
    let simd = cpu.simd;
    if let Some(columns) = Columns::new(simd, [&op.x, &op.out], op.axis).filter(Columns::is_broad) {
        return outer::softmax::<T>(cpu, columns);
    }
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

fn logsumexp<T: Real>(cpu: &mut Cpu, op: &LogSumExp) -> Result {
    let simd = cpu.simd;
    if let Some(columns) = broad_columns(cpu, [&op.x, &op.out], op.axis) {
        cpu.for_ranges(columns.blocks(), 5 * columns.rows() * columns.width(), &|blocks| {
            for row in blocks.map(|block| columns.block(block)) {
                let ([largest, sums], out) =
                    (exponentials_down::<T>(simd, columns.rows(), &row, false), row(0)[1]);
                let totals = std::array::from_fn::<_, COLUMNS, _>(|line| {
                    Cell::new(
                        Exponentials {
                            largest: largest[line].get().to_f64(),
                            sum: sums[line].get().to_f64(),
                        }
                        .log_sum(),
                    )
                });
                out.store_from(&totals[..out.len()]);
            }
        });
        return Ok(());
    }
    let (x, out) = (Rows::new(simd, &op.x, op.axis), Rows::singles(simd, &op.out));
    for_rows::<T, 1>(
        &mut cpu.team,
        &mut cpu.workspace,
        (x.count(), x.len(), 4),
        &|rows, [buffer]| {
            for row in rows {
                let strip = (x.len() > 0).then(|| x.row(row));
                let mut exponentials =
                    Exponentials::of(simd, strip.as_ref().map_or(&[], |x| x.read(buffer)), buffer);
                if let Some(x) = strip.filter(|_| exponentials.largest == f64::INFINITY) {
                    exponentials.largest = x
                        .read(buffer)
                        .iter()
                        .fold(T::LOWEST, |top, x| top.greater(x.get()))
                        .to_f64();
                }
                out.row(row).set(exponentials.log_sum());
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

    /// Beside +inf the sum is NaN, so a NaN among the values must show in `largest`.
    fn log_sum(&self) -> f64 {
        if self.largest == f64::INFINITY { self.largest } else { self.largest + self.sum.ln() }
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
    if let Some(columns) = broad_columns(cpu, [&op.y, &op.dy, &op.dx], op.axis) {
        cpu.for_ranges(columns.blocks(), 2 * columns.rows() * columns.width(), &|blocks| {
            blocks.for_each(|block| {
                backward_columns::<T>(simd, op.mode, columns.rows(), &columns.block(block))
            });
        });
        return Ok(());
    }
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
