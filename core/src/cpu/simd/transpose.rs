use std::array::from_fn;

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

/// The words in a cache line.
pub const LINE_WORDS: usize = 16;

/// Transposes a square of [`LINE_WORDS`] words on a side, perhaps in place. It is quick only with AVX-512.
/// The source's pitch is in bytes, and the other in words.
///
/// # Safety
/// The square at `source` is readable, and the one at `out` is writable.
#[inline(always)]
pub unsafe fn transpose_lines<V: Vector>(
    source: *const f32,
    pitch: usize,
    out: *mut f32,
    out_pitch: usize,
) {
    // SAFETY: the caller vouches for both squares, and the vector type for the instructions.
    unsafe {
        if V::Isa::HAS_AVX && size_of::<V>() == 64 {
            #[cfg(target_arch = "x86_64")]
            return avx::transpose_lines(source, pitch, out, out_pitch);
        }
        let lines: [[u32; LINE_WORDS]; LINE_WORDS] = from_fn(|row| {
            source.byte_add(row * pitch).cast::<[u32; LINE_WORDS]>().read_unaligned()
        });
        for col in 0..LINE_WORDS {
            *out.add(col * out_pitch).cast() = lines.map(|line| line[col]);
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

    #[inline(always)]
    pub unsafe fn transpose_lines(
        source: *const f32,
        pitch: usize,
        out: *mut f32,
        out_pitch: usize,
    ) {
        // SAFETY: the caller vouches for both squares. All loads come before the first store.
        unsafe {
            // Each half of a register is loaded from its own row, which saves one round of shuffles.
            let mut loaded = [[_mm512_setzero_ps(); 4]; 4];
            for (part, rows) in loaded.iter_mut().enumerate() {
                for (index, row) in rows.iter_mut().enumerate() {
                    let upper = source.byte_add((part % 2 * 8 + index) * pitch + part / 2 * 32);
                    let halves =
                        [_mm256_loadu_ps(upper), _mm256_loadu_ps(upper.byte_add(4 * pitch))];
                    *row = _mm512_insertf32x8::<1>(_mm512_castps256_ps512(halves[0]), halves[1]);
                }
            }
            for rows in &mut loaded {
                let [a, b, c, d] = *rows;
                let front = [_mm512_unpacklo_ps(a, b), _mm512_unpacklo_ps(c, d)];
                let back = [_mm512_unpackhi_ps(a, b), _mm512_unpackhi_ps(c, d)];
                for (index, [upper, lower]) in [(0, front), (2, back)] {
                    rows[index] = _mm512_shuffle_ps::<0x44>(upper, lower);
                    rows[index + 1] = _mm512_shuffle_ps::<0xEE>(upper, lower);
                }
            }
            for half in 0..2 {
                for (index, (&upper, &lower)) in
                    loaded[2 * half].iter().zip(&loaded[2 * half + 1]).enumerate()
                {
                    let line = out.add((8 * half + index) * out_pitch);
                    _mm512_storeu_ps(line, _mm512_shuffle_f32x4::<0x88>(upper, lower));
                    _mm512_storeu_ps(
                        line.add(4 * out_pitch),
                        _mm512_shuffle_f32x4::<0xDD>(upper, lower),
                    );
                }
            }
        }
    }
}
