//! A band of AVX-512 that reads `b` where it lies, and packs it for the other bands on the way. With few rows,
//! a separate pass for packing would take a fifth of the time.

use super::tile::{Band, MAX_TILE_COLS, TILE_ROWS};
use crate::cpu::block::LANES;
use crate::cpu::matrix::Dense;
use crate::cpu::simd::bf16::{Level, Pairs as Wide};
use crate::cpu::simd::{Isa, Vector, prefetch_for_now};

const VECTORS: usize = MAX_TILE_COLS / LANES;
/// The rows of `b` by which the prefetches lead.
const AHEAD: usize = 8;

/// Computes a band of [`TILE_ROWS`] rows and of whole panels, and fills those panels from `source`.
///
/// # Safety
/// The processor has AVX-512, and the band is valid, with plain factors of f32 and contiguous rows of `a`.
/// The source has the band's depth and columns.
pub unsafe fn multiply_and_pack<T: Copy>(band: &Band<T>, source: Dense<T>) {
    // SAFETY: the caller vouches for all of it.
    unsafe {
        let band = &*std::ptr::from_ref(band).cast::<Band<f32>>();
        Level::enter(
            #[inline(always)]
            || {
                for panel in 0..band.cols / MAX_TILE_COLS {
                    multiply_panel(band, source.cast(), panel);
                }
            },
        )
    }
}

#[inline(always)]
unsafe fn multiply_panel(band: &Band<f32>, source: Dense<f32>, panel: usize) {
    let (col, mut sums) = (panel * MAX_TILE_COLS, [[Wide::of(0.0); VECTORS]; TILE_ROWS]);
    let rows: [_; TILE_ROWS] = std::hint::black_box(std::array::from_fn(|row| {
        band.a.wrapping_add(row * band.a_row_stride)
    }));
    let (mut from, lead) = (source.from(0, col), AHEAD * source.pitch);
    let mut to = band.b.wrapping_add(panel * band.b_panel_stride).cast_mut();
    // SAFETY: these are elements of both factors, of the panel, of the bias and of `c`.
    unsafe {
        for step in 0..band.depth {
            let mut terms = [Wide::of(0.0); VECTORS];
            prefetch_for_now(from.first.wrapping_add(lead + MAX_TILE_COLS - 1));
            for (index, vector) in terms.iter_mut().enumerate() {
                prefetch_for_now(from.first.wrapping_add(lead + index * LANES));
                *vector = Wide::load(from.first.add(index * LANES));
                vector.store(to.add(index * LANES));
            }
            for (row, sums) in rows.iter().zip(&mut sums) {
                let factor = Wide::splat(row.add(step * band.a_step).read());
                for (sum, vector) in sums.iter_mut().zip(terms) {
                    *sum = factor.mul_add(vector, *sum);
                }
            }
            (from, to) = (from.from(1, 0), to.add(MAX_TILE_COLS));
        }
        let finished = std::hint::black_box(sums);
        for (index, &sum) in std::hint::black_box(finished.as_flattened()).iter().enumerate() {
            let col = col + index % VECTORS * LANES;
            let out = band.c.from(index / VECTORS, col).first;
            let mut sum = if band.alpha == 1.0 { sum } else { sum * Wide::splat(band.alpha) };
            if band.beta != 0.0 {
                sum = Wide::load(out).mul_add(Wide::splat(band.beta), sum);
            }
            if !band.bias.is_null() {
                sum = sum + Wide::load(band.bias.add(col));
            }
            sum.store(out);
        }
    }
}
