use std::ops::Range;

use super::Cpu;
use super::block::Block;
use super::columns::{COLUMNS, Columns, LEAF_ROWS};
use super::element::{Element, with_element, with_real};
use super::matrix::steps;
use super::pairwise::{Folds, fold};
use super::reducer::{ArgExtreme, ExactMean, Extreme, Product, RealSum, Reducer, Sum};
use super::rows::Rows;
use super::simd::{Real, Simd, Span, Vector, dispatch, prefetch_for_now, sum_of};
use super::strip::{STAGE, Stage, Strip};
use super::walk::{Track, Walk};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::reduce::*;

const WIDE_COLUMNS: usize = 512;

impl Kernels for Cpu {
    fn reduce(&mut self, op: Checked<Reduce>) -> Result {
        let (terms, total) = (op.x.dtype(), op.out.dtype());
        match op.op {
            ReduceOp::Mean if total == Dtype::U64 => reduce::<ExactMean<u64>>(self, &op),
            ReduceOp::Mean if total.is_integer() => reduce::<ExactMean<i64>>(self, &op),
            ReduceOp::Sum | ReduceOp::Mean => {
                with_element!(total, T => reduce::<RealSum<T>>(self, &op), reduce::<Sum<T>>(self, &op))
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
        move || x.iter().zip(y).fold(T::ZERO, |sum, (x, y)| sum.plus(x.get().times(y.get()))),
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
    /// The elements by which the prefetches lead.
    const AHEAD: usize = 1024;
    sum_of(
        x.len(),
        #[inline(always)]
        |part| {
            prefetch_for_now(x.as_ptr().wrapping_add(part.start + AHEAD));
            let scaled = part.load::<V>(x) * V::of(scale);
            scaled * scaled
        },
    )
}

/// A reducer's functions. Behind pointers, the loops below are compiled once for each type.
struct Steps<T, A> {
    neutral: A,
    merge: fn(&mut [A], &[A]),
    along: Fold<T, A>,
    down: Fold<T, A>,
    write: fn(&mut [A], &Reduce, &Strip),
}

type Fold<T, A> = fn(Simd, Block<T>, (usize, usize), &mut [A]);

impl<T, A: Copy> Steps<T, A> {
    fn merged<const N: usize>(&self, mut earlier: [A; N], later: [A; N]) -> [A; N] {
        (self.merge)(&mut earlier, &later);
        earlier
    }
}

fn reduce<R: Reducer>(cpu: &mut Cpu, op: &Reduce) -> Result {
    let reducer = Steps {
        neutral: R::NEUTRAL,
        merge: |totals, later| {
            totals
                .iter_mut()
                .zip(later)
                .for_each(|(total, &later)| *total = R::merge(*total, later))
        },
        along: R::fold_along,
        down: R::fold_down,
        write: R::write,
    };
    reduce_with(cpu, op, &reducer)
}

#[inline(never)]
fn reduce_with<T: Element, A: Copy + Send + Sync>(
    cpu: &mut Cpu,
    op: &Reduce,
    reducer: &Steps<T, A>,
) -> Result {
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
        return fold_runs(cpu, op, reducer, &|_, range, visit| {
            terms.for_each(range, STAGE, |first, [strip]| visit(first, strip))
        });
    };

    if let Some(columns) = Columns::new(simd, [x, &op.out], axis) {
        return fold_columns(cpu, op, reducer, columns);
    }
    let rows = Rows::new(simd, x, axis);
    if (1..=STAGE).contains(&rows.len()) {
        fold_short_rows(cpu, op, reducer, &rows);
        return Ok(());
    }
    fold_runs(cpu, op, reducer, &|row, range, visit| {
        rows.row(row)
            .slice(range.clone())
            .pieces()
            .for_each(|(start, piece)| visit(range.start + start, piece));
    })
}

fn fold_columns<T: Element, A: Copy + Send + Sync>(
    cpu: &mut Cpu,
    op: &Reduce,
    reducer: &Steps<T, A>,
    mut columns: Columns<2>,
) -> Result {
    let (simd, len, leaf_len) = (cpu.simd, op.length(), 4 * LEAF_ROWS);
    let fold = |columns: &Columns<2>, block: usize, rows: Range<usize>, totals: &mut [A]| {
        let (stage, matrix) = (Stage::new(), columns.matrix(block, rows.clone()));
        let is_direct = matrix.direct::<T>().is_some();
        for part in steps(rows.len(), if is_direct { rows.len() } else { STAGE / COLUMNS }) {
            let terms = Block::of(&matrix.block(part.clone(), 0..matrix.cols), stage.span());
            (reducer.down)(
                simd,
                terms,
                (rows.start + part.start, part.len()),
                &mut totals[..matrix.cols],
            );
        }
    };
    if len <= leaf_len && columns.matrix(0, 0..len).direct::<T>().is_some() {
        // Without a tree to climb, a block can be as wide as memory likes it.
        columns.widen(WIDE_COLUMNS);
        cpu.for_ranges(columns.blocks(), (len + 2) * columns.width() / 2, &|blocks| {
            for block in blocks {
                let (mut totals, [_, out]) =
                    ([reducer.neutral; WIDE_COLUMNS], columns.block(block)(0));
                fold(&columns, block, 0..len, &mut totals);
                (reducer.write)(&mut totals[..out.len()], op, &out);
            }
        });
        return Ok(());
    }
    Folds {
        outputs: columns.blocks(),
        len,
        leaf_len,
        cost: columns.width() / 2 + 4,
        is_interleaved: true,
        leaf: &|block, rows| {
            let mut totals = [reducer.neutral; COLUMNS];
            fold(&columns, block, rows, &mut totals);
            totals
        },
        merge: &|a, b| reducer.merged(a, b),
        finish: &|block, mut totals| {
            let [_, out] = columns.block(block)(0);
            (reducer.write)(&mut totals[..out.len()], op, &out);
        },
    }
    .run(cpu)
}

/// Many rows go through the kernel at once, since a call for each would cost more than its terms.
fn fold_short_rows<T: Element, A: Copy + Send + Sync>(
    cpu: &mut Cpu,
    op: &Reduce,
    reducer: &Steps<T, A>,
    rows: &Rows,
) {
    const TOGETHER: usize = 64;
    let (simd, len, out) = (cpu.simd, rows.len(), Walk::ordered(cpu.simd, [(&op.out).into()]));
    cpu.for_ranges(rows.count(), len / 2 + 8, &|range| {
        let (stage, mut totals) = (Stage::new(), [reducer.neutral; TOGETHER]);
        out.for_each(range, TOGETHER, |first, [out]| {
            let mut done = 0;
            while done < out.len() {
                let mut run = rows.run(first + done..first + out.len());
                if run.direct::<T>().is_none() {
                    run = run.block(0..run.rows.min(STAGE / len), 0..len);
                }
                let terms = Block::of(&run, stage.span());
                (reducer.along)(simd, terms, (0, len), &mut totals[done..][..run.rows]);
                done += run.rows;
            }
            (reducer.write)(&mut totals[..done], op, &out);
        });
    });
}

/// Hands over a range of one output's terms as strips that fit a stage, each with its first index.
type Terms<'a> = &'a (dyn Fn(usize, Range<usize>, &mut dyn FnMut(usize, Strip)) + Sync);

fn fold_runs<T: Element, A: Copy + Send + Sync>(
    cpu: &mut Cpu,
    op: &Reduce,
    reducer: &Steps<T, A>,
    terms: Terms,
) -> Result {
    let (simd, out) = (cpu.simd, Rows::singles(cpu.simd, &op.out));
    Folds {
        outputs: out.count(),
        len: op.length(),
        leaf_len: 4 * STAGE,
        cost: 1,
        is_interleaved: false,
        leaf: &|output, range| {
            let (stage, mut total) = (Stage::new(), [reducer.neutral]);
            terms(output, range, &mut |first, strip| {
                let (terms, mut piece) =
                    (Block::new(strip.read(stage.span()), 0), [reducer.neutral]);
                (reducer.along)(simd, terms, (first, strip.len()), &mut piece);
                total = reducer.merged(total, piece);
            });
            total
        },
        merge: &|a, b| reducer.merged(a, b),
        finish: &|output, mut total| (reducer.write)(&mut total, op, &out.row(output)),
    }
    .run(cpu)
}
