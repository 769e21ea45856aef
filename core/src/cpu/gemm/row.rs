//! One row times a `b` whose rows lie together. Memory is fastest with fewer streams than a tile reads.

use crate::cpu::block::Block;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Real, Span, Vector, dispatch, each_part};

const STREAMS: usize = 8;

/// `sums = a b` for the first row of `a`, if `b` can be read where it lies. Says whether it could.
pub fn multiply<T: Real>(a: &Matrix, b: &Matrix, sums: Span<T>) -> bool {
    if b.rows == 0 || b.direct::<T>().is_none() {
        return false;
    }
    let (factors, rows, spacing) = (a.row(0), Block::of(b, &[]), b.rows / STREAMS);
    let term = |row: usize| (factors.slice(row..row + 1).get::<T>(), rows.row(row, b.cols));
    sums.iter().for_each(|sum| sum.set(T::ZERO));
    // A group's rows lie far apart, so each continues the last group's as one long stream.
    for first in 0..spacing {
        let terms: [_; STREAMS] = std::array::from_fn(|stream| term(first + stream * spacing));
        dispatch!(b.simd, add::<T>(terms, sums));
    }
    for row in STREAMS * spacing..b.rows {
        dispatch!(b.simd, add::<T>([term(row)], sums));
    }
    true
}

#[inline(always)]
fn add<'a, V: Vector>(terms: impl AsRef<[(V::Lane, Span<'a, V::Lane>)]>, sums: Span<V::Lane>) {
    assert!(terms.as_ref().iter().all(|(_, row)| row.len() == sums.len()));
    each_part::<V>(
        sums.len(),
        #[inline(always)]
        |part| {
            let mut sum = V::of(0.0);
            for &(factor, row) in terms.as_ref() {
                sum = part.load::<V>(row).mul_add(V::splat(factor), sum);
            }
            part.store(sums, sum + part.load(sums));
        },
    );
}
