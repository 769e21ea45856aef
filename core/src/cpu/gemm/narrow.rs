//! Products of f32 with at most two vectors of columns, for AVX-512. An ordinary tile would wait on its few
//! sums, so these have more rows. Neither factor is laid out in panels, and each sum takes the same steps.

use super::tile::{Band, TILE_ROWS};
use crate::base::Dtype;
use crate::cpu::block::LANES;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::bf16::{Level, Pairs as Wide};
use crate::cpu::simd::{Isa, SimdLevel, Vector, prefetch_for_now};

/// The rows of a tile of one vector, and of two.
const ROWS: [usize; 2] = [12, 9];

/// Only then can a tile ask for the next band, which many rows from memory need.
fn has_adjacent_rows(a: &Matrix, pitch: usize) -> bool {
    pitch <= a.cols + a.cols / 4
}

/// Whether [`multiply`] takes these factors, and is quicker.
pub fn suits(a: &Matrix, b: &Matrix) -> bool {
    let fills_tiles = b.cols <= LANES || 7 * a.rows.next_multiple_of(ROWS[1]) <= 8 * a.rows;
    a.dtype() == Dtype::F32
        && a.simd.level() == SimdLevel::Avx512
        && (1..2 * LANES).contains(&b.cols)
        && (a.rows > TILE_ROWS && a.cols > 0 && fills_tiles)
        && a.direct::<f32>()
            .is_some_and(|rows| a.rows <= 2 * ROWS[0] || has_adjacent_rows(a, rows.pitch))
}

/// Multiplies into the band's `c`, with its factors and bias.
///
/// # Safety
/// The factors are parts of ones that suit, `b` has contiguous rows of f32, and `c` has as many rows as `a`.
pub unsafe fn multiply<T>(a: &Matrix, b: &Matrix, band: &Band<T>) {
    // SAFETY: the sums are f32 and the processor has these vectors, because the factors suit.
    unsafe {
        let band = &*std::ptr::from_ref(band).cast::<Band<f32>>();
        Level::enter(
            #[inline(always)]
            || match b.cols <= LANES {
                true => multiply_tiles::<{ ROWS[0] }, 1>(a, b, band),
                false => multiply_tiles::<{ ROWS[1] }, 2>(a, b, band),
            },
        )
    }
}

#[inline(always)]
unsafe fn multiply_tiles<const ROWS: usize, const VECTORS: usize>(
    a: &Matrix,
    b: &Matrix,
    &Band { alpha, beta, bias, c, .. }: &Band<f32>,
) {
    let (depth, last_len) = (a.cols, b.cols - (VECTORS - 1) * LANES);
    let [left, right] = [a, b].map(|own| own.direct::<f32>().expect("the factors suit"));
    let len = |vector: usize| if vector + 1 == VECTORS { last_len } else { LANES };
    let stride = if has_adjacent_rows(a, left.pitch) { ROWS * left.pitch / depth + 1 } else { 0 };
    for band in steps(a.rows, ROWS) {
        // A short band repeats its last row. Seeing how the rows are related, the compiler would derive
        // them anew in every step.
        let rows: [_; ROWS] = std::hint::black_box(std::array::from_fn(|row| {
            left.from((band.start + row).min(band.end - 1), 0).first
        }));
        let (mut sums, mut ahead) =
            ([[Wide::of(0.0); VECTORS]; ROWS], left.from(band.end, 0).first);
        // SAFETY: these are elements of both factors, of the bias and of `c`.
        unsafe {
            for step in 0..depth {
                prefetch_for_now(ahead);
                ahead = ahead.wrapping_add(stride);
                for vector in 0..VECTORS {
                    let first = right.from(step, vector * LANES).first;
                    let terms = Wide::load_partial(std::slice::from_raw_parts(first, len(vector)));
                    for (row, sums) in rows.iter().zip(&mut sums) {
                        sums[vector] =
                            Wide::splat(row.add(step).read()).mul_add(terms, sums[vector]);
                    }
                }
            }
            let finished = std::hint::black_box(sums);
            for (row, sums) in band.zip(&finished) {
                for (vector, &sum) in sums.iter().enumerate() {
                    let first = c.from(row, vector * LANES).first;
                    let out = std::slice::from_raw_parts_mut(first, len(vector));
                    let mut sum = if alpha == 1.0 { sum } else { sum * Wide::splat(alpha) };
                    if beta != 0.0 {
                        sum = Wide::load_partial(out).mul_add(Wide::splat(beta), sum);
                    }
                    if !bias.is_null() {
                        sum = sum + Wide::load(bias.add(vector * LANES));
                    }
                    sum.store_partial(out);
                }
            }
        }
    }
}
