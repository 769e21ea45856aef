//! The scalar twin of the loop for AVX-512.

use super::super::layout::{AVX512, BAND_HEADER, Form};
use crate::cpu::gemm::tile::Band;
use crate::cpu::simd::Vector;
use crate::cpu::simd::bf16::Pairs as Wide;

pub unsafe fn add_terms(tile: &Band<f32>, band: *const f32, _ahead: usize, sums: *mut f32) {
    let Form { lanes, panel_cols: cols, chunk, .. } = AVX512;
    let chunked = tile.depth / chunk * chunk;
    for first in (0..tile.rows * cols).step_by(lanes) {
        let (row, col) = (first / cols, first % cols);
        // SAFETY: the caller vouches for the band, the panel and the sums.
        unsafe {
            let a = |term: usize| {
                let line = BAND_HEADER + term / lanes * AVX512.band_line();
                Wide::splat(band.add(line + row * lanes + term % lanes).read())
            };
            let b = |step: usize| Wide::load(tile.b.add((2 + step) * cols + col));
            let mut sum = Wide::of(0.0);
            for step in (0..chunked).step_by(3) {
                let term = step / chunk * chunk + step % chunk / 3;
                let ([a0, a1], [b0, b1]) = ([a(term), a(term + lanes)], [b(step), b(step + 1)]);
                sum = match term % 2 {
                    0 => (a0 + b1).mul_add(b0 + a1, sum),
                    _ => (a0 - b1).mul_add(b0 - a1, sum),
                };
                sum = a(term + 2 * lanes).mul_add(b(step + 2), sum);
            }
            (chunked..tile.depth)
                .fold(sum, |sum, term| a(term).mul_add(b(term), sum))
                .store(sums.add(first));
        }
    }
    tile.next_b.resume_after(tile.next_b.cursor());
}
