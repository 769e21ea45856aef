//! The innermost kernel: a band of rows times a panel.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg_attr(not(all(target_arch = "x86_64", not(feature = "avx512-twin"))), path = "twin.rs")]
mod avx512;

use std::mem::MaybeUninit;

use super::layout::{Lanes, RowTerms, with_rows};
use crate::cpu::gemm::tile::{Band, TILE_ROWS};
use crate::cpu::simd::{Simd, prefetch_for_writing};

/// Computes a tile from a scaled band in place of its `a`, and from a scaled panel as its `b`. With
/// AVX-512, it prefetches the memory that lies `ahead` elements after the band.
///
/// # Safety
/// The pointers are valid for the tile's sizes, whose depth is at least a chunk.
pub unsafe fn multiply(simd: Simd, tile: &Band<f32>, band: *const f32, ahead: usize) {
    // SAFETY: the caller vouches for the tile.
    unsafe { with_rows!(simd, multiply_tile(tile, band, ahead)) }
}

#[inline(always)]
unsafe fn multiply_tile<V: Lanes, const VECTORS: usize>(
    tile: &Band<f32>,
    band: *const f32,
    ahead: usize,
) {
    for row in 0..tile.rows {
        for vector in 0..VECTORS {
            prefetch_for_writing(tile.c.from(row, (vector + 1) * V::LANES - 1).first);
        }
    }
    let mut sums = MaybeUninit::<[[V; VECTORS]; TILE_ROWS]>::uninit();
    // SAFETY: the caller vouches for the tile, and `add_terms` writes the sums of its rows.
    unsafe {
        match V::IS_AVX2 {
            #[cfg(target_arch = "x86_64")]
            true => avx2::add_terms(tile, band, sums.as_mut_ptr().cast()),
            _ => avx512::add_terms(tile, band, ahead, sums.as_mut_ptr().cast()),
        }
        finish::<V, VECTORS>(tile, &*band.cast(), sums.as_ptr().cast());
    }
}

/// Takes the excess and the scales out of the sums, and writes `c`.
#[inline(always)]
unsafe fn finish<V: Lanes, const VECTORS: usize>(
    tile: &Band<f32>,
    terms: &RowTerms,
    sums: *const [V; VECTORS],
) {
    let Band { rows, b, alpha, beta, bias, c, .. } = *tile;
    // SAFETY: the caller vouches for the tile. A panel starts with its excess and its sizes.
    unsafe {
        let [excess, sizes] = b.cast::<[[V; VECTORS]; 2]>().read();
        for row in 0..rows {
            let (mut sums, out) =
                (sums.add(row).read(), c.from(row, 0).first.cast::<[V; VECTORS]>());
            let (own, size) = (terms.excess[row], V::splat(terms.size[row]));
            for (index, sum) in sums.iter_mut().enumerate() {
                *sum = (*sum - V::splat(own[index % 2]) - excess[index])
                    * sizes[index]
                    * size
                    * V::splat(alpha);
            }
            if beta != 0.0 {
                for (sum, old) in sums.iter_mut().zip(out.read_unaligned()) {
                    *sum = old.mul_add(V::splat(beta), *sum);
                }
            }
            if !bias.is_null() {
                for (index, sum) in sums.iter_mut().enumerate() {
                    *sum = *sum + V::load(bias.add(index * V::LANES));
                }
            }
            out.write_unaligned(sums);
        }
    }
}
