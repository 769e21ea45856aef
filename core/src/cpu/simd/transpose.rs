use half::bf16;

use super::{Isa, Vector};
use crate::cpu::element::Stored;

/// The side of the square that [`transpose_square`] turns, in bytes.
pub const TRANSPOSE_BYTES: usize = 32;

/// Writes the columns of a square as rows, first to last. Pitches count elements; every bit is kept.
///
/// # Safety
/// The square at `src` is readable, the one at `dst` is writable, and they are disjoint.
#[inline(always)]
pub unsafe fn transpose_square<V: Vector>(
    src: *const V::Lane,
    src_pitch: usize,
    dst: *mut V::Lane,
    dst_pitch: usize,
) {
    let side = TRANSPOSE_BYTES / size_of::<V::Lane>();
    // SAFETY: the caller vouches for both squares, and the vector type for the instructions.
    unsafe {
        if V::Isa::HAS_AVX {
            #[cfg(target_arch = "x86_64")]
            return match side {
                8 => avx::transpose_f32(src.cast(), src_pitch, dst.cast(), dst_pitch),
                _ => avx::transpose_f64(src.cast(), src_pitch, dst.cast(), dst_pitch),
            };
        }
        for row in 0..side {
            for column in 0..side {
                dst.add(row * dst_pitch + column).write(src.add(column * src_pitch + row).read());
            }
        }
    }
}

/// The same for 8 rows of 16 bf16, which become 16 rows of 8 f32. Neighbours move together as one word,
/// so this takes half the shuffles of widening first.
///
/// # Safety
/// As for [`transpose_square`], with those sizes.
#[inline(always)]
pub unsafe fn transpose_bf16<V: Vector>(
    src: *const bf16,
    src_pitch: usize,
    dst: *mut f32,
    dst_pitch: usize,
) {
    // SAFETY: the caller vouches for both blocks, and the vector type for the instructions.
    unsafe {
        if V::Isa::HAS_AVX {
            #[cfg(target_arch = "x86_64")]
            return avx::transpose_bf16(src, src_pitch, dst, dst_pitch);
        }
        for row in 0..16 {
            for column in 0..8 {
                dst.add(row * dst_pitch + column)
                    .write(Stored::to_f32(src.add(column * src_pitch + row).read()));
            }
        }
    }
}

/// The halves of a register are loaded from two rows, which saves the shuffles across halves.
#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::*;

    /// Gives each column of a square of 32-bit words, with its number. The pitch is in bytes.
    #[inline(always)]
    unsafe fn transpose_words(src: *const f32, pitch: usize, store: impl Fn(usize, __m256)) {
        for column in [0, 4] {
            // SAFETY: as for `transpose_square`.
            unsafe {
                let mut rows = [_mm256_setzero_ps(); 4];
                for (index, row) in rows.iter_mut().enumerate() {
                    let low = src.byte_add(index * pitch + 4 * column);
                    *row = _mm256_loadu2_m128(low.byte_add(4 * pitch), low);
                }
                let front =
                    [_mm256_unpacklo_ps(rows[0], rows[1]), _mm256_unpacklo_ps(rows[2], rows[3])];
                let back =
                    [_mm256_unpackhi_ps(rows[0], rows[1]), _mm256_unpackhi_ps(rows[2], rows[3])];
                for (index, [upper, lower]) in [(0, front), (2, back)] {
                    store(column + index, _mm256_shuffle_ps::<0x44>(upper, lower));
                    store(column + index + 1, _mm256_shuffle_ps::<0xEE>(upper, lower));
                }
            }
        }
    }

    #[inline(always)]
    pub unsafe fn transpose_f32(
        src: *const f32,
        src_pitch: usize,
        dst: *mut f32,
        dst_pitch: usize,
    ) {
        // SAFETY: as for `transpose_square`.
        unsafe {
            transpose_words(
                src,
                4 * src_pitch,
                #[inline(always)]
                |row, words| _mm256_storeu_ps(dst.add(row * dst_pitch), words),
            );
        }
    }

    #[inline(always)]
    pub unsafe fn transpose_bf16(
        src: *const half::bf16,
        src_pitch: usize,
        dst: *mut f32,
        dst_pitch: usize,
    ) {
        // SAFETY: as for the outer function. The levels with AVX have AVX2.
        unsafe {
            transpose_words(
                src.cast(),
                2 * src_pitch,
                #[inline(always)]
                |pair, words| {
                    let (out, words) = (dst.add(2 * pair * dst_pitch), _mm256_castps_si256(words));
                    _mm256_storeu_si256(out.cast(), _mm256_slli_epi32::<16>(words));
                    _mm256_storeu_si256(
                        out.add(dst_pitch).cast(),
                        _mm256_and_si256(words, _mm256_set1_epi32(-1 << 16)),
                    );
                },
            );
        }
    }

    #[inline(always)]
    pub unsafe fn transpose_f64(
        src: *const f64,
        src_pitch: usize,
        dst: *mut f64,
        dst_pitch: usize,
    ) {
        for column in [0, 2] {
            // SAFETY: as for `transpose_square`.
            unsafe {
                let top = src.add(column);
                let even = _mm256_loadu2_m128d(top.add(2 * src_pitch), top);
                let odd = _mm256_loadu2_m128d(top.add(3 * src_pitch), top.add(src_pitch));
                _mm256_storeu_pd(dst.add(column * dst_pitch), _mm256_unpacklo_pd(even, odd));
                _mm256_storeu_pd(dst.add((column + 1) * dst_pitch), _mm256_unpackhi_pd(even, odd));
            }
        }
    }
}
