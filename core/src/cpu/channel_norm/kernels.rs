//! The loops over one patch, with vectors across its channels.

use crate::cpu::block::Block;
use crate::cpu::matrix::steps;
use crate::cpu::pixels::Pixels;
use crate::cpu::simd::{Part, Span, Vector, each_part, map_vectors};

/// So many rows are read side by side, each in the order in which it lies.
const STREAMS: usize = 8;
/// Memory is asked for about so many bytes before it is needed.
const AHEAD: usize = 4096;

/// The rows by which the prefetches lead.
#[inline(always)]
fn lead<V: Vector, P: Pixels<V::Lane>>(_: &P, channels: usize) -> usize {
    (AHEAD / (channels * P::SIZE).max(1)).max(STREAMS)
}

#[inline(always)]
fn whole<V: Vector, P: Pixels<V::Lane>>(_: &P, channels: usize) -> usize {
    P::whole(channels)
}

/// Sums `N` terms down each column. `terms` gives them for a part of a row.
#[inline(always)]
fn sum_columns<V: Vector, const N: usize>(
    [rows, len]: [usize; 2],
    totals: [Span<V::Lane>; N],
    terms: impl Fn(usize, Part) -> [V; N],
) {
    for group in steps(rows, STREAMS) {
        each_part::<V>(
            len,
            #[inline(always)]
            |part| {
                let mut sums = terms(group.start, part);
                for row in group.start + 1..group.end {
                    for (sum, term) in sums.iter_mut().zip(terms(row, part)) {
                        *sum = *sum + term;
                    }
                }
                for (total, sum) in totals.into_iter().zip(sums) {
                    part.store(total, if group.start == 0 { sum } else { sum + part.load(total) });
                }
            },
        );
    }
}

/// Each column's mean, and its sum of squares about that.
#[inline(always)]
pub fn moments<V: Vector>(
    x: impl Pixels<V::Lane>,
    rows: usize,
    [means, squares]: [Span<V::Lane>; 2],
) {
    let (len, lead) = (whole::<V, _>(&x, means.len()), lead::<V, _>(&x, means.len()));
    sum_columns(
        [rows, len],
        [means],
        #[inline(always)]
        move |row, part| {
            x.prefetch::<V::Wide>(row + lead, part);
            [x.load::<V::Wide>(row, len, part)]
        },
    );
    map_vectors(
        [means],
        means,
        #[inline(always)]
        |[sum]: [V; 1]| sum / V::of(rows as f64),
    );
    sum_columns(
        [rows, len],
        [squares],
        #[inline(always)]
        move |row, part| {
            // This pass reads from the cache, which leaves the memory free for the next chunk.
            x.prefetch::<V::Wide>(row + rows, part);
            let deviation = x.load::<V::Wide>(row, len, part) - part.load(means);
            [deviation * deviation]
        },
    );
}

/// Writes each column's sum of `dy`, and its sum of `dy * (x - mean)`.
#[inline(always)]
pub fn gradient_sums<V: Vector>(
    [x, dy]: [impl Pixels<V::Lane>; 2],
    means: Span<V::Lane>,
    rows: usize,
    sums: [Span<V::Lane>; 2],
) {
    let (len, lead) = (whole::<V, _>(&x, means.len()), lead::<V, _>(&x, means.len()));
    sum_columns(
        [rows, len],
        sums,
        #[inline(always)]
        move |row, part| {
            x.prefetch::<V::Wide>(row + lead, part);
            dy.prefetch::<V::Wide>(row + lead, part);
            let dy = dy.load::<V::Wide>(row, len, part);
            [dy, (x.load::<V::Wide>(row, len, part) - part.load(means)) * dy]
        },
    );
}

/// Writes `(x - mean) * on_x + offset + addend * on_addend`. The addend is `dy` or a residual.
#[inline(always)]
pub fn apply<V: Vector>(
    coefficients: [Span<V::Lane>; 4],
    operands: ([impl Pixels<V::Lane>; 2], Option<impl Pixels<V::Lane>>),
    rectifies: bool,
    rows: usize,
) {
    let ([mean, on_x, offset, on_addend], ([x, out], addend)) = (coefficients, operands);
    let (len, lead) = (whole::<V, _>(&x, mean.len()), lead::<V, _>(&x, mean.len()));
    for row in 0..rows {
        each_part::<V::Wide>(
            len,
            #[inline(always)]
            |part| {
                x.prefetch::<V::Wide>(row + lead, part);
                out.prefetch::<V::Wide>(row + lead, part);
                let mut value = (x.load::<V::Wide>(row, len, part) - part.load(mean))
                    .mul_add(part.load(on_x), part.load(offset));
                if let Some(addend) = addend {
                    addend.prefetch::<V::Wide>(row + lead, part);
                    let term = addend.load::<V::Wide>(row, len, part);
                    value = term.mul_add(part.load(on_addend), value);
                }
                let value = if rectifies { value.floored(Vector::of(0.0)) } else { value };
                out.store(row, len, part, value);
            },
        );
    }
}

#[inline(always)]
pub fn scale<V: Vector>(
    factors: Span<V::Lane>,
    x: &Block<V::Lane>,
    rows: usize,
    out: &Block<V::Lane>,
) {
    for row in 0..rows {
        map_vectors(
            [x.row(row, factors.len()), factors],
            out.row(row, factors.len()),
            #[inline(always)]
            |[x, factor]: [V; 2]| x * factor,
        );
    }
}
