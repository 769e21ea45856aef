//! What each reduction does with its terms, apart from the order in which they are visited.

use std::cell::Cell;

use super::block::Block;
use super::element::Element;
use super::simd::{
    Real, Simd, Span, Vector, dispatch, each_part, keep_rounds_apart, prefetch_for_now, sum_lanes,
};
use super::strip::{Stage, Strip};
use crate::base::Dtype;
use crate::ops::WriteMode;
use crate::ops::reduce::{Reduce, ReduceOp};

pub trait Reducer {
    type Term: Element;
    type Total: Copy + Send + Sync;

    const NEUTRAL: Self::Total;
    /// Whether the loops are compiled for each SIMD level. Rare reductions are compiled only once.
    const IS_COMMON: bool = !matches!(Self::Term::DTYPE, Dtype::U64);

    fn lift(term: Self::Term, index: usize) -> Self::Total;
    /// `a` comes from the earlier terms.
    fn merge(a: Self::Total, b: Self::Total) -> Self::Total;
    /// `out` has an element for each total, and fits a stage.
    fn write(totals: &mut [Self::Total], op: &Reduce, out: &Strip);

    /// Sets each total from a row of `len` terms, whose indices count from `first`.
    #[inline(never)]
    fn fold_along(
        simd: Simd,
        terms: Block<Self::Term>,
        (first, len): (usize, usize),
        totals: &mut [Self::Total],
    ) {
        simd.vectorize_if(
            Self::IS_COMMON,
            #[inline(always)]
            move || {
                for (row, total) in totals.iter_mut().enumerate() {
                    *total = Self::fold(terms.row(row, len), first);
                }
            },
        );
    }

    /// Merges a column of `len` terms, whose indices count from `first`, into each total.
    #[inline(never)]
    fn fold_down(
        simd: Simd,
        terms: Block<Self::Term>,
        (first, len): (usize, usize),
        totals: &mut [Self::Total],
    ) {
        simd.vectorize_if(
            Self::IS_COMMON,
            #[inline(always)]
            move || {
                for row in 0..len {
                    let line = terms.row(row, totals.len());
                    for (total, term) in totals.iter_mut().zip(line) {
                        *total = Self::merge(*total, Self::lift(term.get(), first + row));
                    }
                }
            },
        );
    }

    /// Folds on many chains, which the compiler turns into vectors.
    #[inline(always)]
    fn fold(terms: Span<Self::Term>, first: usize) -> Self::Total {
        const CHAINS: usize = 32;
        let (chunks, mut rest) = terms.as_chunks::<CHAINS>();
        let mut chains = [Self::NEUTRAL; CHAINS];
        for chunk in chunks {
            keep_rounds_apart();
            for lane in 0..CHAINS {
                chains[lane] = Self::merge(chains[lane], Self::lift(chunk[lane].get(), first));
            }
        }
        // Each time that the chains are halved, they take as many of the remaining terms.
        macro_rules! halve {
            ($($half:literal)+) => {$(
                // The compiler would otherwise narrow the steps before to suit this one.
                if $half >= 8 {
                    std::hint::black_box(&mut chains);
                }
                for lane in 0..$half {
                    chains[lane] = Self::merge(chains[lane], chains[lane + $half]);
                }
                for chunk in rest.split_off(..$half).into_iter() {
                    for lane in 0..$half {
                        chains[lane] = Self::merge(chains[lane], Self::lift(chunk[lane].get(), first));
                    }
                }
            )+};
        }
        halve!(16 8 4 2 1);
        chains[0]
    }
}

fn cells<T>(values: &mut [T]) -> Span<'_, T> {
    Cell::from_mut(values).as_slice_of_cells()
}

#[inline(never)]
fn write_mapped<A: Copy, T: Element>(totals: &[A], out: &Strip, map: impl Fn(A) -> T) {
    let stage = Stage::new();
    let values = &stage.span()[..totals.len()];
    values.iter().zip(totals).for_each(|(value, &total)| value.set(map(total)));
    out.store_from(values);
}

macro_rules! plain_reducer {
    ($name:ident<T $(, const $flag:ident)?>, $neutral:expr, |$a:ident, $b:ident| $merge:expr, |$total:ident, $op:pat_param, $out:ident| $write:expr) => {
        pub struct $name<T $(, const $flag: bool)?>(T);

        impl<T: Element $(, const $flag: bool)?> Reducer for $name<T $(, $flag)?> {
            type Term = T;
            type Total = T;

            const NEUTRAL: T = $neutral;

            #[inline(always)]
            fn lift(term: T, _: usize) -> T {
                term
            }

            #[inline(always)]
            fn merge($a: T, $b: T) -> T {
                $merge
            }

            fn write($total: &mut [T], $op: &Reduce, $out: &Strip) {
                $write
            }
        }
    };
}

plain_reducer!(Sum<T>, T::ZERO, |a, b| a.plus(b), |totals, op, out| {
    if op.op == ReduceOp::Mean {
        let length = op.length() as f64;
        return write_mapped(totals, out, |total| total.to_f64() / length);
    }
    if op.mode == WriteMode::Accumulate {
        let stage = Stage::new();
        let present = out.read::<T>(stage.span());
        totals.iter_mut().zip(present).for_each(|(total, old)| *total = total.plus(old.get()));
    }
    out.store_from(cells(totals));
});
plain_reducer!(Product<T>, T::ONE, |a, b| a.times(b), |totals, _, out| out
    .store_from(cells(totals)));
plain_reducer!(
    Extreme<T, const MAX>,
    if MAX { T::LOWEST } else { T::HIGHEST },
    |a, b| if MAX { a.greater(b) } else { a.lesser(b) },
    |totals, _, out| out.store_from(cells(totals))
);

/// [`Sum`] with kernels of its own, as the most used.
pub struct RealSum<T>(T);

impl<T: Real> Reducer for RealSum<T> {
    type Term = T;
    type Total = T;

    const NEUTRAL: T = T::ZERO;

    fn lift(term: T, _: usize) -> T {
        term
    }

    #[inline(always)]
    fn merge(a: T, b: T) -> T {
        a + b
    }

    fn write(totals: &mut [T], op: &Reduce, out: &Strip) {
        Sum::write(totals, op, out);
    }

    fn fold_along(simd: Simd, terms: Block<T>, (_, len): (usize, usize), totals: &mut [T]) {
        dispatch!(simd, sum_along::<T>(terms, len, totals));
    }

    fn fold_down(simd: Simd, terms: Block<T>, (_, len): (usize, usize), totals: &mut [T]) {
        dispatch!(simd, sum_down::<T>(terms, len, cells(totals)));
    }
}

#[inline(always)]
fn sum_along<V: Vector>(terms: Block<V::Lane>, len: usize, totals: &mut [V::Lane]) {
    /// The bytes by which the prefetches lead. A vector that spans two cache lines is slow if it misses.
    const AHEAD: usize = 2048;
    for (row, total) in totals.iter_mut().enumerate() {
        let row = terms.row(row, len);
        *total = sum_lanes(
            0..len,
            #[inline(always)]
            |part| {
                if part.end() - part.start == V::LANES {
                    prefetch_for_now(
                        row.as_ptr().wrapping_add(part.start).wrapping_byte_add(AHEAD),
                    );
                }
                part.load::<V>(row)
            },
        );
    }
}

#[inline(always)]
fn sum_down<V: Vector>(terms: Block<V::Lane>, len: usize, totals: Span<V::Lane>) {
    const GROUP: usize = 8;
    let (width, whole) = (totals.len(), len / GROUP * GROUP);
    for first in (0..whole).step_by(GROUP) {
        let mut rows = [totals; GROUP];
        for (index, row) in rows.iter_mut().enumerate() {
            *row = terms.row(first + index, width);
        }
        each_part::<V>(
            width,
            #[inline(always)]
            |part| {
                let [a, b, c, d, e, f, g, h] = rows;
                let front = (part.load::<V>(a) + part.load(b)) + (part.load::<V>(c) + part.load(d));
                let back = (part.load::<V>(e) + part.load(f)) + (part.load::<V>(g) + part.load(h));
                part.store(totals, part.load::<V>(totals) + (front + back));
            },
        );
    }
    // The last rows go in pairs, because memory delivers several rows at once more quickly.
    for first in (whole..len - len % 2).step_by(2) {
        let [upper, lower] = [terms.row(first, width), terms.row(first + 1, width)];
        each_part::<V>(
            width,
            #[inline(always)]
            |part| part.store(totals, part.load::<V>(totals) + part.load(upper) + part.load(lower)),
        );
    }
    if len % 2 == 1 {
        let row = terms.row(len - 1, width);
        each_part::<V>(
            width,
            #[inline(always)]
            |part| part.store(totals, part.load::<V>(totals) + part.load(row)),
        );
    }
}

/// The mean of integers, whose sum does not wrap.
pub struct ExactMean<T>(T);

impl<T: Element> Reducer for ExactMean<T> {
    type Term = T;
    type Total = i128;

    const NEUTRAL: i128 = 0;
    const IS_COMMON: bool = false;

    #[inline(always)]
    fn lift(term: T, _: usize) -> i128 {
        term.to_i128()
    }

    #[inline(always)]
    fn merge(a: i128, b: i128) -> i128 {
        a + b
    }

    fn write(totals: &mut [i128], op: &Reduce, out: &Strip) {
        write_mapped(totals, out, |total| T::from_integer(total / op.length() as i128));
    }

    #[inline(always)]
    fn fold(terms: Span<T>, _: usize) -> i128 {
        terms.iter().map(|term| term.get().to_i128()).sum()
    }
}

pub struct ArgExtreme<T, const MAX: bool>(T);

impl<T: Element, const MAX: bool> Reducer for ArgExtreme<T, MAX> {
    type Term = T;
    type Total = (T, usize);

    const NEUTRAL: (T, usize) = (Extreme::<T, MAX>::NEUTRAL, usize::MAX);

    #[inline(always)]
    fn lift(term: T, index: usize) -> (T, usize) {
        (term, index)
    }

    #[inline(always)]
    fn merge(a: (T, usize), b: (T, usize)) -> (T, usize) {
        let holds = if MAX { a.0 >= b.0 } else { a.0 <= b.0 };
        if (holds | a.0.is_nan()) & (a.1 != usize::MAX) { a } else { b }
    }

    fn write(totals: &mut [(T, usize)], _: &Reduce, out: &Strip) {
        write_mapped(totals, out, |(_, index)| index as i64);
    }

    /// Finds the value first and then its place: both passes vectorize, and the terms are in cache.
    #[inline(always)]
    fn fold(terms: Span<T>, first: usize) -> (T, usize) {
        let best = Extreme::<T, MAX>::fold(terms, first);
        let is_best = |term: &Cell<T>| (term.get() == best) | term.get().is_nan();
        let chunks = terms.as_chunks::<32>().0.iter();
        let skipped = 32
            * chunks
                .take_while(|chunk| !chunk.iter().fold(false, |found, term| found | is_best(term)))
                .count();
        (best, first + skipped + terms[skipped..].iter().position(is_best).unwrap_or(0))
    }
}
