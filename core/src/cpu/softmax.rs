use std::cell::Cell;

use super::columns::{COLUMNS, Columns, Lines, sum_down};
use super::element::{Element, with_real};
use super::elementwise::{combine, write_gradient};
use super::rows::Rows;
use super::simd::{
    Real, Simd, Span, Vector, dispatch, each_part, map_vectors, math, max_of, sum_of,
};
use super::strip::{Stage, Strip};
use super::{Cpu, for_rows};
use crate::base::Result;
use crate::memory::View;
use crate::ops::elementwise::BinaryOp;
use crate::ops::softmax::*;
use crate::ops::{Checked, WriteMode};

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
    if let Some(columns) = broad_columns(cpu, [&op.x, &op.out], op.axis) {
        cpu.for_ranges(columns.blocks(), 8 * columns.rows() * columns.width(), &|blocks| {
            blocks.for_each(|block| {
                softmax_columns::<T>(simd, columns.rows(), &columns.block(block))
            });
        });
        return Ok(());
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

/// [`Exponentials`] for each line: the largest values, and the sums. With `keeps`, the second operand
/// gets the terms.
fn exponentials_down<T: Real>(
    simd: Simd,
    rows: usize,
    row: &dyn Fn(usize) -> [Strip; 2],
    keeps: bool,
) -> [Lines<T>; 2] {
    let (stage, tops) = (Stage::<T>::new(), [const { Cell::new(T::LOWEST) }; COLUMNS]);
    let largest = &tops[..row(0)[0].len()];
    (0..rows).for_each(|index| {
        combine(simd, BinaryOp::Max, largest, row(index)[0].read(stage.span()), largest)
    });
    largest.iter().filter(|top| top.get() == T::LOWEST).for_each(|top| top.set(T::ZERO));
    let sums = sum_down(rows, &|index, sums| {
        let [x, out] = row(index);
        let terms = if keeps { out.target(stage.span()) } else { stage.span() };
        add_terms(simd, x.read(stage.span()), largest, [terms, sums]);
    });
    [tops, sums]
}

/// Writes `e^(x - largest)` to the terms, and adds it to the sums.
#[inline(never)]
fn add_terms<T: Real>(simd: Simd, x: Span<T>, largest: Span<T>, outputs: [Span<T>; 2]) {
    #[inline(always)]
    fn with<V: Vector>(x: Span<V::Lane>, largest: Span<V::Lane>, outputs: [Span<V::Lane>; 2]) {
        let [largest, terms, sums] = [largest, outputs[0], outputs[1]].map(|span| &span[..x.len()]);
        each_part::<V::Wide>(
            x.len(),
            #[inline(always)]
            |part| {
                let term = math::exp_of_negative(part.load::<V::Wide>(x) - part.load(largest));
                part.store(terms, term);
                part.store(sums, term + part.load(sums));
            },
        );
    }
    dispatch!(simd, with::<T>(x, largest, outputs));
}

/// Where the output cannot keep the exponentials as they are, they are computed twice.
fn softmax_columns<T: Real>(simd: Simd, rows: usize, row: &dyn Fn(usize) -> [Strip; 2]) {
    let ([stage, unused], first) = ([Stage::<T>::new(), Stage::new()], row(0)[1]);
    let keeps = first.direct::<T>().is_some();
    let [largest, factors] = exponentials_down::<T>(simd, rows, row, keeps);
    let factors = &factors[..first.len()];
    factors
        .iter()
        .for_each(|sum| sum.set(if sum.get() == T::ZERO { T::ZERO } else { T::ONE / sum.get() }));
    unused.span()[..first.len()].iter().for_each(|slot| slot.set(T::ZERO));
    for [x, out] in (0..rows).map(row) {
        let results = out.target(stage.span());
        if !keeps {
            add_terms(simd, x.read(stage.span()), &largest, [results, unused.span()]);
        }
        combine(simd, BinaryOp::Mul, results, factors, results);
        out.commit(results);
    }
}

fn backward_columns<T: Real>(
    simd: Simd,
    mode: WriteMode,
    rows: usize,
    row: &dyn Fn(usize) -> [Strip; 3],
) {
    #[inline(always)]
    fn add_products<V: Vector>(y: Span<V::Lane>, dy: Span<V::Lane>, sums: Span<V::Lane>) {
        map_vectors(
            [y, dy, sums],
            sums,
            #[inline(always)]
            |[y, dy, sum]: [V; 3]| y.mul_add(dy, sum),
        );
    }
    #[inline(always)]
    fn centre<V: Vector>(
        y: Span<V::Lane>,
        dy: Span<V::Lane>,
        expected: Span<V::Lane>,
        dx: Span<V::Lane>,
    ) {
        map_vectors(
            [y, dy, expected],
            dx,
            #[inline(always)]
            |[y, dy, expected]: [V; 3]| y * (dy - expected),
        );
    }

    let stages = [Stage::<T>::new(), Stage::new()];
    let [first, second] = stages.each_ref().map(Stage::span);
    let expected = sum_down(rows, &|index, sums| {
        let [y, dy, _] = row(index);
        let (y, dy) = (y.read(first), dy.read(second));
        dispatch!(simd, add_products::<T>(y, dy, &sums[..y.len()]));
    });
    for [y, dy, dx] in (0..rows).map(row) {
        write_gradient(simd, mode, &dx, [first, second], |results| {
            let (y, dy) = (y.read(first), dy.read(second));
            dispatch!(simd, centre::<T>(y, dy, &expected[..y.len()], results));
        });
    }
}
