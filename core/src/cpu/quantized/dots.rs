//! Each instruction set's dot products of bytes. A vector of f32 carries the bits here: four codes of
//! one row in each lane, or that row's sum as an integer.

use std::mem::transmute_copy as cast;

use crate::cpu::simd::{self, Isa, Real, Vector};

pub trait Dots {
    type Vector: Vector<Lane = f32>;

    /// Whether the instruction only takes codes without a sign, so that 128 is added to signed ones.
    const SHIFTS_SIGNED_CODES: bool;

    /// Whether the product is compiled once for each format. Scalar lanes would gain little for much code.
    const IS_SPECIALIZED: bool = true;

    /// Runs `work` in a function that is compiled for the instructions.
    ///
    /// # Safety
    /// The processor has them. The other functions are only called within `work`.
    unsafe fn enter<R>(work: impl FnOnce() -> R) -> R;

    /// Converts each lane's integer.
    unsafe fn to_float(integers: Self::Vector) -> Self::Vector;

    /// For each lane, `start` plus the products of its four codes in each vector with the next four
    /// bytes of `x`. No byte of `x` is -128. Codes of 8 bits are signed.
    unsafe fn sum(bits: u32, codes: &[Self::Vector], x: *const i32, start: i32) -> Self::Vector;

    /// Whether [`Self::add_narrow`] is worth using.
    const HAS_NARROW: bool = true;

    /// Adds to each lane the products of its four codes, which are from -64 to 64, with the bytes of
    /// `x`, which have no sign.
    #[inline(never)]
    unsafe fn add_narrow(mut sums: Self::Vector, codes: Self::Vector, x: i32) -> Self::Vector {
        for lane in 0..Self::Vector::LANES {
            // SAFETY: a vector is exactly its lanes.
            let (sum, codes) = unsafe {
                (
                    &mut *(&raw mut sums).cast::<i32>().add(lane),
                    *(&raw const codes).cast::<[i8; 4]>().add(lane),
                )
            };
            *sum += codes
                .into_iter()
                .zip(x.to_le_bytes())
                .map(|(code, x)| i32::from(code) * i32::from(x))
                .sum::<i32>();
        }
        sums
    }
}

/// Scalar lanes, which are also the twin of [`Vnni`].
pub struct Portable;

impl Dots for Portable {
    type Vector = <f32 as Real>::Vector<simd::Portable>;

    const SHIFTS_SIGNED_CODES: bool = true;
    const IS_SPECIALIZED: bool = false;

    unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
        simd::Portable::enter(work)
    }

    #[inline(always)]
    unsafe fn to_float(integers: Self::Vector) -> Self::Vector {
        // SAFETY: a vector is exactly its sixteen lanes.
        unsafe { cast(&cast::<_, [i32; 16]>(&integers).map(|integer| integer as f32)) }
    }

    #[inline(never)]
    unsafe fn sum(bits: u32, codes: &[Self::Vector], x: *const i32, start: i32) -> Self::Vector {
        let (mut sums, flip) = ([start; 16], if bits == 8 { 0x80 } else { 0 });
        for (index, codes) in codes.iter().enumerate() {
            // SAFETY: as above, and the caller vouches for `x`.
            let (codes, x): ([[u8; 4]; 16], [i8; 4]) =
                unsafe { (cast(codes), *x.add(index).cast()) };
            for (sum, codes) in sums.iter_mut().zip(codes) {
                for (code, x) in codes.into_iter().zip(x) {
                    *sum += i32::from(code ^ flip) * i32::from(x);
                }
            }
        }
        // SAFETY: as above.
        unsafe { cast(&sums) }
    }
}

#[cfg(target_arch = "x86_64")]
pub use x86::{Avx2, Vnni};

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::*;

    pub struct Avx2;

    impl Dots for Avx2 {
        type Vector = <f32 as Real>::Vector<simd::Avx2>;

        const SHIFTS_SIGNED_CODES: bool = false;

        #[inline(always)]
        unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
            simd::Avx2::enter(work)
        }

        #[inline(always)]
        unsafe fn to_float(integers: Self::Vector) -> Self::Vector {
            // SAFETY: all are vectors of 32 bytes, and the caller vouches for the instruction.
            unsafe { cast(&_mm256_cvtepi32_ps(cast(&integers))) }
        }

        /// `maddubs` adds pairs of products in 16 bits, where the sums of short codes have room for more.
        /// Shifted codes of 8 bits would saturate it, so those give their sign to `x` instead.
        #[inline(always)]
        unsafe fn sum(
            bits: u32,
            codes: &[Self::Vector],
            x: *const i32,
            start: i32,
        ) -> Self::Vector {
            let together = codes.len().min(1 << 7u32.saturating_sub(bits));
            // SAFETY: as above, and the caller vouches for `x`.
            unsafe {
                let mut sums = _mm256_set1_epi32(if bits == 8 { 0 } else { start });
                let mut pairs = _mm256_setzero_si256();
                for (index, codes) in codes.iter().enumerate() {
                    let (codes, x) = (cast(codes), _mm256_set1_epi32(*x.add(index)));
                    let products = match bits {
                        8 => {
                            _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes))
                        }
                        _ => _mm256_maddubs_epi16(codes, x),
                    };
                    pairs = _mm256_add_epi16(pairs, products);
                    if (index + 1) % together == 0 {
                        sums =
                            _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                        pairs = _mm256_setzero_si256();
                    }
                }
                cast(&sums)
            }
        }

        #[inline(always)]
        unsafe fn add_narrow(sums: Self::Vector, codes: Self::Vector, x: i32) -> Self::Vector {
            // SAFETY: as above.
            unsafe {
                let pairs = _mm256_maddubs_epi16(_mm256_set1_epi32(x), cast(&codes));
                cast(&_mm256_add_epi32(cast(&sums), _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))))
            }
        }
    }

    pub struct Vnni;

    impl Dots for Vnni {
        type Vector = <f32 as Real>::Vector<simd::Avx512>;

        const SHIFTS_SIGNED_CODES: bool = true;

        #[target_feature(
            enable = "avx512vnni,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt"
        )]
        unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
            work()
        }

        #[inline(always)]
        unsafe fn to_float(integers: Self::Vector) -> Self::Vector {
            // SAFETY: all are vectors of 64 bytes, and the caller vouches for the instruction.
            unsafe { cast(&_mm512_cvtepi32_ps(cast(&integers))) }
        }

        #[inline(always)]
        unsafe fn sum(
            bits: u32,
            codes: &[Self::Vector],
            x: *const i32,
            start: i32,
        ) -> Self::Vector {
            // SAFETY: as above, and the caller vouches for `x`.
            unsafe {
                let flip = _mm512_set1_epi8(if bits == 8 { i8::MIN } else { 0 });
                let mut sums = _mm512_set1_epi32(start);
                for (index, codes) in codes.iter().enumerate() {
                    let codes = _mm512_xor_si512(cast(codes), flip);
                    sums = _mm512_dpbusd_epi32(sums, codes, _mm512_set1_epi32(*x.add(index)));
                }
                cast(&sums)
            }
        }

        #[inline(always)]
        unsafe fn add_narrow(sums: Self::Vector, codes: Self::Vector, x: i32) -> Self::Vector {
            // SAFETY: as above.
            unsafe { cast(&_mm512_dpbusd_epi32(cast(&sums), _mm512_set1_epi32(x), cast(&codes))) }
        }
    }
}

#[cfg(target_arch = "aarch64")]
pub use arm::Neon;

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    use super::*;

    pub struct Neon;

    impl Dots for Neon {
        type Vector = <f32 as Real>::Vector<simd::Neon>;

        const SHIFTS_SIGNED_CODES: bool = false;

        /// Its dot product takes two factors with signs, and never saturates.
        const HAS_NARROW: bool = false;

        #[target_feature(enable = "dotprod")]
        unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
            work()
        }

        #[inline(always)]
        unsafe fn to_float(integers: Self::Vector) -> Self::Vector {
            // SAFETY: all are vectors of 16 bytes.
            unsafe { cast(&vcvtq_f32_s32(cast(&integers))) }
        }

        #[inline(always)]
        unsafe fn sum(_: u32, codes: &[Self::Vector], x: *const i32, start: i32) -> Self::Vector {
            // SAFETY: as above, and the caller vouches for the instruction and for `x`.
            unsafe {
                let mut sums = vdupq_n_s32(start);
                for (index, four) in codes.as_chunks::<4>().0.iter().enumerate() {
                    sums = add_products(sums, cast(four), vld1q_s32(x.add(4 * index)));
                }
                cast(&sums)
            }
        }
    }

    /// Multiplies each vector of codes by its own lane of `x`. The intrinsic is not stable.
    #[target_feature(enable = "dotprod")]
    #[inline]
    unsafe fn add_products(mut sums: int32x4_t, codes: [int32x4_t; 4], x: int32x4_t) -> int32x4_t {
        // SAFETY: the instructions only touch these registers.
        unsafe {
            std::arch::asm!(
                "sdot {sums:v}.4s, {a:v}.16b, {x:v}.4b[0]",
                "sdot {sums:v}.4s, {b:v}.16b, {x:v}.4b[1]",
                "sdot {sums:v}.4s, {c:v}.16b, {x:v}.4b[2]",
                "sdot {sums:v}.4s, {d:v}.16b, {x:v}.4b[3]",
                sums = inout(vreg) sums,
                a = in(vreg) codes[0],
                b = in(vreg) codes[1],
                c = in(vreg) codes[2],
                d = in(vreg) codes[3],
                x = in(vreg) x,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
        sums
    }
}

/// Evaluates the expression with `$D` as the best [`Dots`] that the level has.
macro_rules! with_dots {
    ($simd:expr, $D:ident => $body:expr) => {{
        use $crate::cpu::quantized::dots;
        use $crate::cpu::simd::SimdLevel as Level;
        match ($simd.level(), $simd.has_byte_dots()) {
            #[cfg(target_arch = "x86_64")]
            (Level::Avx512, true) => {
                type $D = dots::Vnni;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            (level, _)
                if level == Level::Avx2
                    || level == Level::Avx512 && !cfg!(feature = "avx512-twin") =>
            {
                type $D = dots::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            (Level::Neon, true) => {
                type $D = dots::Neon;
                $body
            }
            _ => {
                type $D = dots::Portable;
                $body
            }
        }
    }};
}
pub(super) use with_dots;
