//! What x86 does in one instruction, where `pulp` has none or calls a function for it.

use super::{Isa, SimdLevel, Vector};

/// The first lanes, and 0 in the others.
#[inline(always)]
pub fn load<V: Vector>(lanes: &[V::Lane]) -> Option<V> {
    #[cfg(target_arch = "x86_64")]
    if V::Isa::HAS_AVX {
        use std::arch::x86_64::*;
        use std::mem::transmute_copy;
        let (words, address) = (size_of_val(lanes) / 4, lanes.as_ptr().cast::<f32>());
        // SAFETY: the vector type proves the instructions, which touch only the words in the mask.
        return Some(unsafe {
            if size_of::<V>() == 64 {
                transmute_copy(&_mm512_maskz_loadu_ps(first_words(words), address))
            } else {
                let numbers = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
                let mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(words.min(8) as i32), numbers);
                transmute_copy(&_mm256_maskload_ps(address, mask))
            }
        });
    }
    let _ = (lanes, V::Isa::HAS_AVX);
    None
}

/// Says whether it stored. The masked store of AVX2 is slower on AMD than a call.
#[inline(always)]
pub fn store<V: Vector>(value: V, lanes: &mut [V::Lane]) -> bool {
    #[cfg(target_arch = "x86_64")]
    if V::Isa::HAS_AVX && size_of::<V>() == 64 {
        let (mask, address) = (first_words(size_of_val(lanes) / 4), lanes.as_mut_ptr().cast());
        // SAFETY: as for `load`.
        unsafe {
            std::arch::x86_64::_mm512_mask_storeu_ps(
                address,
                mask,
                std::mem::transmute_copy(&value),
            )
        };
        return true;
    }
    let _ = (value, lanes);
    false
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn first_words(count: usize) -> u16 {
    ((1u32 << count.min(16)) - 1) as u16
}

/// `value * 2^exponent` for a whole exponent, rounded once.
#[inline(always)]
pub fn scale<V: Vector>(value: V, exponent: V) -> Option<V> {
    #[cfg(target_arch = "x86_64")]
    if V::Isa::HAS_AVX && size_of::<V>() == 64 {
        use std::arch::x86_64::{_mm512_scalef_pd, _mm512_scalef_ps};
        use std::mem::transmute_copy as cast;
        // SAFETY: the vector type proves the instructions, and has their size.
        return Some(unsafe {
            match size_of::<V::Lane>() {
                4 => cast(&_mm512_scalef_ps(cast(&value), cast(&exponent))),
                _ => cast(&_mm512_scalef_pd(cast(&value), cast(&exponent))),
            }
        });
    }
    let _ = (value, exponent);
    None
}

/// The number of lanes that are at least those of `least`, and so not NaN.
#[inline(always)]
pub fn count_at_least<V: Vector<Lane = f32>>(value: V, least: V) -> usize {
    #[cfg(target_arch = "x86_64")]
    if V::Isa::HAS_AVX && size_of::<V>() == 64 {
        use std::arch::x86_64::{_CMP_GE_OQ, _mm512_cmp_ps_mask};
        use std::mem::transmute_copy as cast;
        // SAFETY: the vector type proves the instruction, and has its size.
        let mask = unsafe { _mm512_cmp_ps_mask::<_CMP_GE_OQ>(cast(&value), cast(&least)) };
        return mask.count_ones() as usize;
    }
    #[cfg(target_arch = "x86_64")]
    if V::Isa::HAS_AVX && size_of::<V>() == 32 {
        use std::arch::x86_64::{_CMP_GE_OQ, _mm256_cmp_ps, _mm256_movemask_ps};
        use std::mem::transmute_copy as cast;
        // SAFETY: as above.
        let mask =
            unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(cast(&value), cast(&least))) };
        return mask.count_ones() as usize;
    }
    V::select(least.at_most(value), V::of(1.0), V::of(0.0)).sum() as usize
}

/// Whether this is AMD's Zen 5 or later with AVX-512, or Zen 3 with AVX2. The twins take both anywhere.
pub fn has_spare_adders(level: SimdLevel) -> bool {
    #[cfg(all(target_arch = "x86_64", not(feature = "avx512-twin")))]
    {
        use std::arch::x86_64::__cpuid;
        let signature = __cpuid(1).eax;
        let family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
        match level {
            SimdLevel::Avx512 => family >= 0x1A && super::bf16::is_quick(),
            // Zen 4 is of the same family. There, users choose AVX2 to get the ordinary rounding.
            SimdLevel::Avx2 => {
                family == 0x19
                    && __cpuid(0).ebx.to_le_bytes() == *b"Auth"
                    && !is_x86_feature_detected!("avx512f")
            }
            _ => false,
        }
    }
    #[cfg(not(all(target_arch = "x86_64", not(feature = "avx512-twin"))))]
    (cfg!(feature = "avx512-twin") && matches!(level, SimdLevel::Avx2 | SimdLevel::Avx512))
}

/// The sum of each vector's lanes. With AVX, the four share their shuffles.
#[inline(always)]
pub fn sums_of_four<V: Vector<Lane = f32>>(vectors: [V; 4]) -> [f32; 4] {
    #[cfg(target_arch = "x86_64")]
    if V::Isa::HAS_AVX {
        use std::arch::x86_64::*;
        // SAFETY: the vector type vouches for AVX, and a vector is exactly its lanes.
        return unsafe {
            let mut eights = [_mm256_setzero_ps(); 4];
            for (eight, vector) in eights.iter_mut().zip(&vectors) {
                let lanes = std::ptr::from_ref(vector).cast::<f32>();
                *eight = _mm256_loadu_ps(lanes);
                for first in (8..V::LANES).step_by(8) {
                    *eight = _mm256_add_ps(*eight, _mm256_loadu_ps(lanes.add(first)));
                }
            }
            let [a, b, c, d] = eights;
            let front = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let back = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let even = _mm256_shuffle_ps::<0x44>(front, back);
            let both = _mm256_add_ps(even, _mm256_shuffle_ps::<0xEE>(front, back));
            bytemuck::cast(_mm_add_ps(
                _mm256_castps256_ps128(both),
                _mm256_extractf128_ps::<1>(both),
            ))
        };
    }
    [vectors[0].sum(), vectors[1].sum(), vectors[2].sum(), vectors[3].sum()]
}
