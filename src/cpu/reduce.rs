use std::ops::Range;

use super::Cpu;
use super::columns::{COLUMNS, Columns, LEAF_ROWS};
use super::element::{Element, with_element, with_real};
use super::pairwise::{Folds, fold};
use super::reducer::{ArgExtreme, ExactMean, Extreme, Product, Reducer, Sum};
use super::simd::{Real, Simd, Span, Vector, dispatch, sum_of};
use super::strip::{STAGE, Stage, Strip};
use super::walk::{Rows, Track, Walk};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::reduce::*;

impl Kernels for Cpu {
    fn reduce(&mut self, op: Checked<Reduce>) -> Result {
        let (terms, total) = (op.x.dtype(), op.out.dtype());
        match op.op {
            ReduceOp::Mean if total == Dtype::U64 => reduce::<ExactMean<u64>>(self, &op),
            ReduceOp::Mean if total.is_integer() => reduce::<ExactMean<i64>>(self, &op),
            ReduceOp::Sum | ReduceOp::Mean => {
                with_element!(total, T => reduce::<Sum<T>>(self, &op))
            }
            ReduceOp::Prod => with_element!(total, T => reduce::<Product<T>>(self, &op)),
            ReduceOp::Min => with_element!(terms, T => reduce::<Extreme<T, false>>(self, &op)),
            ReduceOp::Max => with_element!(terms, T => reduce::<Extreme<T, true>>(self, &op)),
            ReduceOp::ArgMin => {
                with_element!(terms, T => reduce::<ArgExtreme<T, false>>(self, &op))
            }
            ReduceOp::ArgMax => with_element!(terms, T => reduce::<ArgExtreme<T, true>>(self, &op)),
        }
    }

    fn dot(&mut self, op: Checked<Dot>) -> Result {
        let (simd, out) = (self.simd, Strip::whole(self.simd, &op.out));
        let dtype = if op.x.dtype().is_float() { op.x.dtype() } else { op.out.dtype() };
        with_element!(
            dtype, T => out.set(sum_pairs::<T, f64>(self, [&op.x, &op.y], &|x, y| dispatch!(simd, dot::<T>(x, y)))?),
            out.set(sum_pairs::<T, T>(self, [&op.x, &op.y], &|x, y| integer_dot(simd, x, y))?)
        );
        Ok(())
    }

    fn norm(&mut self, op: Checked<Norm>) -> Result {
        let norm = with_real!(op.x.dtype(), T => norm::<T>(self, &op.x)?);
        Strip::whole(self.simd, &op.out).set(norm);
        Ok(())
    }
}

fn sum_pairs<T: Element, Total: Element>(
    cpu: &mut Cpu,
    views: [&View; 2],
    kernel: &(dyn Fn(Span<T>, Span<T>) -> Total + Sync),
) -> Result<Total> {
    let walk = Walk::unordered(cpu.simd, views.map(Track::from));
    let leaf = |range| {
        let (first, second, mut sum) = (Stage::new(), Stage::new(), Total::ZERO);
        walk.for_each(range, STAGE, |_, [x, y]| {
            sum = sum.plus(kernel(x.read(first.span()), y.read(second.span())))
        });
        sum
    };
    fold(cpu, (walk.count(), 4 * STAGE, 1), &leaf, &Total::plus)
}

#[inline(always)]
fn dot<V: Vector>(x: Span<V::Lane>, y: Span<V::Lane>) -> f64 {
    let y = &y[..x.len()];
    sum_of(
        x.len(),
        #[inline(always)]
        |part| part.load::<V>(x) * part.load(y),
    )
}

fn integer_dot<T: Element>(simd: Simd, x: Span<T>, y: Span<T>) -> T {
    simd.vectorize(
        #[inline(always)]
        || x.iter().zip(y).fold(T::ZERO, |sum, (x, y)| sum.plus(x.get().times(y.get()))),
    )
}

/// Only when the plain squares overflowed or vanished does a second pass scale them by a power of two.
fn norm<T: Real>(cpu: &mut Cpu, x: &View) -> Result<f64> {
    let simd = cpu.simd;
    let mut squares = |scale| {
        sum_pairs::<T, f64>(cpu, [x, x], &|x, _| dispatch!(simd, scaled_squares::<T>(x, scale)))
    };
    let (too_small, shift) = if T::IS_F32 { (2f64.powi(-80), 90) } else { (2f64.powi(-900), 600) };
    let scale = match squares(1.0)? {
        f64::INFINITY => 2f64.powi(-shift),
        sum if sum < too_small => 2f64.powi(shift),
        sum => return Ok(sum.sqrt()),
    };
    Ok(squares(scale)?.sqrt() / scale)
}

#[inline(always)]
fn scaled_squares<V: Vector>(x: Span<V::Lane>, scale: f64) -> f64 {
    sum_of(
        x.len(),
        #[inline(always)]
        |part| {
            let scaled = part.load::<V>(x) * V::of(scale);
            scaled * scaled
        },
    )
}

fn reduce<R: Reducer>(cpu: &mut Cpu, op: &Reduce) -> Result {
    let (simd, x) = (cpu.simd, &op.x);
    if op.out.count() == 0 {
        return Ok(());
    }
    let Some(axis) = op.axis else {
        let by_index = matches!(op.op, ReduceOp::ArgMin | ReduceOp::ArgMax);
        let terms = if by_index {
            Walk::ordered(simd, [x.into()])
        } else {
            Walk::unordered(simd, [x.into()])
        };
        return fold_runs::<R>(cpu, op, &|_, range, visit| {
            terms.for_each(range, STAGE, |first, [strip]| visit(first, strip))
        });
    };

    let Some(columns) = Columns::new(simd, [x, &op.out], axis) else {
        let rows = Rows::new(simd, x, axis);
        return fold_runs::<R>(cpu, op, &|row, range, visit| {
            rows.row(row)
                .slice(range.clone())
                .pieces()
                .for_each(|(start, piece)| visit(range.start + start, piece));
        });
    };
    Folds {
        outputs: columns.blocks(),
        len: op.length(),
        leaf_len: LEAF_ROWS,
        cost: columns.width() + 16,
        leaf: &|output, rows| {
            let (stage, mut totals) = (Stage::new(), [R::NEUTRAL; COLUMNS]);
            let block = columns.block(output);
            for row in rows {
                let [strip, _] = block(row);
                let terms = strip.read(stage.span());
                simd.vectorize(
                    #[inline(always)]
                    || {
                        totals.iter_mut().zip(terms).for_each(|(total, term)| {
                            *total = R::merge(*total, R::lift(term.get(), row))
                        })
                    },
                );
            }
            totals
        },
        merge: &|a, b| std::array::from_fn(|column| R::merge(a[column], b[column])),
        finish: &|output, totals| {
            let [_, out] = columns.block(output)(0);
            (0..out.len())
                .for_each(|column| R::write(totals[column], op, &out.slice(column..column + 1)));
        },
    }
    .run(cpu)
}

/// Hands over a range of one output's terms as strips that fit a stage, each with its first index.
type Terms<'a> = &'a (dyn Fn(usize, Range<usize>, &mut dyn FnMut(usize, Strip)) + Sync);

fn fold_runs<R: Reducer>(cpu: &mut Cpu, op: &Reduce, terms: Terms) -> Result {
    let (simd, out) = (cpu.simd, Rows::singles(cpu.simd, &op.out));
    Folds {
        outputs: out.count(),
        len: op.length(),
        leaf_len: 4 * STAGE,
        cost: 1,
        leaf: &|output, range| {
            let (stage, mut total) = (Stage::new(), R::NEUTRAL);
            terms(output, range, &mut |first, strip| {
                let terms = strip.read(stage.span());
                total = R::merge(
                    total,
                    simd.vectorize(
                        #[inline(always)]
                        || R::fold(terms, first),
                    ),
                );
            });
            total
        },
        merge: &R::merge,
        finish: &|output, total| R::write(total, op, &out.row(output)),
    }
    .run(cpu)
}
