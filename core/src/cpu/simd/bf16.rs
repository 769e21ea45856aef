//! The dot products of AVX512-BF16. A lane holds two neighbouring bf16 of a sum's terms, so a kernel
//! moves such pairs as if they were f32, and does twice the arithmetic in each step.

use super::{Real, Vector};

#[cfg(all(target_arch = "x86_64", not(feature = "avx512-twin")))]
pub use self::native::*;
#[cfg(not(all(target_arch = "x86_64", not(feature = "avx512-twin"))))]
pub use self::twin::*;

/// The vector that [`enter`] runs on.
pub type Pairs = <f32 as Real>::Vector<Level>;

/// As many lanes of f32 as one vector of bf16 has.
pub type Widened = super::pair::Pair<Pairs>;

/// Compiles a call of an inlined function for these instructions. It is as unsafe as [`enter`].
macro_rules! with_pairs {
    ($call:expr) => {
        $crate::cpu::simd::bf16::enter(
            #[inline(always)]
            || $call,
        )
    };
}
pub(crate) use with_pairs;

/// The lower and the upper number of each pair, as f32.
#[inline(always)]
pub fn halves(pairs: Pairs) -> [Pairs; 2] {
    [pairs.shift_words_left(16), pairs.and(Pairs::splat(f32::from_bits(0xFFFF_0000)))]
}

/// Rounds the lanes to bf16, and makes pairs of them. It is the opposite of [`halves`].
///
/// # Safety
/// It runs within [`enter`].
#[inline(always)]
pub unsafe fn join(lower: Pairs, upper: Pairs) -> Pairs {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let both = round(lower, upper);
        select_words(both, both, &ZIPPED[2])
    }
}

/// Like [`round`], but keeps subnormal numbers.
///
/// # Safety
/// It runs within [`enter`].
#[inline(always)]
pub unsafe fn round_exactly(values: Widened) -> Pairs {
    let [front, back] = values.halves();
    // SAFETY: the caller vouches for the instructions, and thirty-two bf16 fill a vector.
    unsafe {
        if !has_subnormals(front, back) {
            return round(front, back);
        }
        rarely();
        let mut rounded = Pairs::of(0.0);
        super::store_as_bf16(values, std::ptr::from_mut(&mut rounded).cast());
        rounded
    }
}

/// Tells the compiler that a branch is rarely taken.
#[cold]
#[inline]
fn rarely() {}

/// Makes pairs of two rows of 32 bf16, for the first or the second `half` of their columns.
///
/// # Safety
/// It runs within [`enter`].
#[inline(always)]
pub unsafe fn interleave(lower: Pairs, upper: Pairs, half: usize) -> Pairs {
    // SAFETY: the caller vouches for the instructions.
    unsafe { select_words(lower, upper, &ZIPPED[half % 2]) }
}

/// Transposes a square in registers, by four perfect shuffles of its lanes.
///
/// # Safety
/// It runs within [`enter`].
#[inline(always)]
pub unsafe fn transpose(mut rows: [Pairs; 16]) -> [Pairs; 16] {
    for _ in 0..4 {
        let before = rows;
        for (index, row) in rows.iter_mut().enumerate() {
            let (first, second) = (before[index / 2], before[index / 2 + 8]);
            // SAFETY: the caller vouches for the instructions.
            *row = unsafe { select_words(first, second, &ZIPPED[3 + index % 2]) };
        }
    }
    rows
}

/// Index tables that interleave two runs of sixteen among the 64 words of two vectors. The first three
/// interleave single words, and the last two interleave lanes of two words.
const ZIPPED: [[u16; 32]; 5] =
    [zip([0, 32], 1), zip([16, 48], 1), zip([0, 16], 1), zip([0, 32], 2), zip([16, 48], 2)];

const fn zip(starts: [u16; 2], turn: usize) -> [u16; 32] {
    let (mut words, mut index) = ([0; 32], 0);
    while index < words.len() {
        words[index] = starts[index / turn % 2] + (index / (2 * turn) * turn + index % turn) as u16;
        index += 1;
    }
    words
}

/// Rounds f32 to bf16 and writes them as pairs. The last vector is filled up with zeros.
///
/// # Safety
/// It runs within [`enter`], and `pairs` has room for whole vectors.
#[inline(always)]
pub unsafe fn round_to_pairs(values: &[f32], pairs: *mut f32) {
    let (whole, rest) = values.as_chunks::<{ 2 * Pairs::LANES }>();
    // SAFETY: each load is within its chunk, and the caller vouches for the rest.
    unsafe {
        for (index, chunk) in whole.iter().enumerate() {
            let [front, back] = [chunk.as_ptr(), chunk.as_ptr().add(Pairs::LANES)];
            round(Pairs::load(front), Pairs::load(back)).store(pairs.add(index * Pairs::LANES));
        }
        if !rest.is_empty() {
            let (front, back) = rest.split_at(rest.len().min(Pairs::LANES));
            round(Pairs::load_partial(front), Pairs::load_partial(back))
                .store(pairs.add(whole.len() * Pairs::LANES));
        }
    }
}

#[cfg(all(target_arch = "x86_64", not(feature = "avx512-twin")))]
mod native {
    use std::arch::x86_64::*;
    use std::mem::transmute_copy as cast;

    use super::Pairs;

    pub type Level = crate::cpu::simd::Avx512;

    /// Intel's processors have the instruction too, but take longer for it than for two of f32.
    pub fn is_quick() -> bool {
        let is_amd = __cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
        is_amd && is_x86_feature_detected!("avx512bf16")
    }

    /// Runs `work` in a function that is compiled for these instructions.
    ///
    /// # Safety
    /// [`crate::cpu::simd::Simd::has_bf16`] or [`crate::cpu::simd::Simd::has_amx`] holds.
    #[target_feature(enable = "avx512bf16,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")]
    pub unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    /// Adds the products of both halves of each lane to the sums. Subnormal numbers count as zero.
    ///
    /// # Safety
    /// It runs within [`enter`].
    #[inline(always)]
    pub unsafe fn add_products(a: Pairs, b: Pairs, sums: Pairs) -> Pairs {
        // SAFETY: all of these are vectors of 64 bytes, and the caller vouches for the instruction.
        unsafe { cast(&_mm512_dpbf16_ps(cast(&sums), cast(&a), cast(&b))) }
    }

    /// Rounds 32 floats to bf16. Subnormal numbers become zero.
    #[inline(always)]
    pub unsafe fn round(front: Pairs, back: Pairs) -> Pairs {
        // SAFETY: as above. The instruction puts its second operand first.
        unsafe { cast(&_mm512_cvtne2ps_pbh(cast(&back), cast(&front))) }
    }

    /// Whether a lane of either vector is subnormal.
    #[inline(always)]
    pub unsafe fn has_subnormals(front: Pairs, back: Pairs) -> bool {
        const SUBNORMAL: i32 = 0x20;
        // SAFETY: as above.
        unsafe {
            _mm512_fpclass_ps_mask::<SUBNORMAL>(cast(&front))
                | _mm512_fpclass_ps_mask::<SUBNORMAL>(cast(&back))
                != 0
        }
    }

    /// Stores past the caches. [`finish_streaming`] must follow before the memory is used.
    ///
    /// # Safety
    /// It runs within [`enter`], and the address is that of an aligned vector.
    #[inline(always)]
    pub unsafe fn stream(vector: Pairs, address: *mut f32) {
        // SAFETY: the caller vouches for both.
        unsafe { _mm512_stream_ps(address, cast(&vector)) }
    }

    #[inline(always)]
    pub unsafe fn finish_streaming() {
        // SAFETY: SSE is part of x86-64.
        unsafe { _mm_sfence() }
    }

    /// Picks among the 64 words of both vectors.
    #[inline(always)]
    pub(super) unsafe fn select_words(first: Pairs, second: Pairs, indices: &[u16; 32]) -> Pairs {
        // SAFETY: as above.
        unsafe { cast(&_mm512_permutex2var_epi16(cast(&first), cast(indices), cast(&second))) }
    }
}

/// The same results from scalar code, so that the kernels can be tested on any processor.
#[cfg(any(test, not(target_arch = "x86_64"), feature = "avx512-twin"))]
#[cfg_attr(test, allow(dead_code))]
mod twin {
    use std::mem::transmute_copy as cast;

    use half::bf16;

    use super::Pairs;

    pub type Level = crate::cpu::simd::Portable;

    pub fn is_quick() -> bool {
        cfg!(feature = "avx512-twin")
    }

    #[inline(never)]
    pub unsafe fn enter<R>(work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    pub fn flushed(value: f32) -> f32 {
        if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value }
    }

    pub unsafe fn add_products(a: Pairs, b: Pairs, sums: Pairs) -> Pairs {
        // SAFETY: a vector is exactly its sixteen lanes.
        let (a, b, mut sums): ([u32; 16], [u32; 16], [f32; 16]) =
            unsafe { (cast(&a), cast(&b), cast(&sums)) };
        for ((sum, a), b) in sums.iter_mut().zip(a).zip(b) {
            // The upper halves come first. A product is exact in f64, as it is in the instruction.
            for halves in [[a & 0xFFFF_0000, b & 0xFFFF_0000], [a << 16, b << 16]] {
                let [a, b] = halves.map(|bits| f64::from(flushed(f32::from_bits(bits))));
                *sum = flushed((a * b + f64::from(flushed(*sum))) as f32);
            }
        }
        // SAFETY: as above.
        unsafe { cast(&sums) }
    }

    pub unsafe fn round(front: Pairs, back: Pairs) -> Pairs {
        // SAFETY: as above, and thirty-two bf16 fill a vector.
        unsafe {
            let values: [f32; 32] = cast(&[front, back]);
            cast(&values.map(|value| bf16::from_f32(flushed(value))))
        }
    }

    pub unsafe fn has_subnormals(front: Pairs, back: Pairs) -> bool {
        // SAFETY: as above.
        let values: [f32; 32] = unsafe { cast(&[front, back]) };
        values.iter().any(|value| value.is_subnormal())
    }

    pub unsafe fn stream(vector: Pairs, address: *mut f32) {
        assert!((address as usize).is_multiple_of(size_of::<Pairs>()));
        // SAFETY: the caller vouches for the address.
        unsafe { address.cast::<Pairs>().write_unaligned(vector) }
    }

    pub unsafe fn finish_streaming() {}

    pub(super) unsafe fn select_words(first: Pairs, second: Pairs, indices: &[u16; 32]) -> Pairs {
        // SAFETY: as above.
        unsafe {
            let words: [u16; 64] = cast(&[first, second]);
            cast(&indices.map(|index| words[usize::from(index)]))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cpu::simd::{Simd, SimdLevel};

    fn vector(lane: impl Fn(usize) -> f32) -> Pairs {
        let lanes: [f32; 16] = std::array::from_fn(lane);
        // SAFETY: these are sixteen lanes.
        unsafe { Pairs::load(lanes.as_ptr()) }
    }

    fn lanes(vector: Pairs) -> [f32; 16] {
        // SAFETY: a vector is exactly its lanes.
        unsafe { std::mem::transmute_copy(&vector) }
    }

    /// Small whole numbers, whose sums are exact in any order, and a subnormal factor in the first lane.
    #[test]
    fn the_instructions_and_their_twins_multiply_neighbours_and_flush_subnormals() {
        let left = |index: usize| if index == 0 { 1e-39 } else { index as f32 };
        let right = |index: usize| if index == 0 { 1e38 } else { 40.0 - index as f32 };
        let product = |index: usize| if index == 0 { 0.0 } else { left(index) * right(index) };
        let expected = lanes(vector(|lane| 0.5 + product(2 * lane) + product(2 * lane + 1)));
        let [a, b] = [&left as &dyn Fn(usize) -> f32, &right]
            .map(|value| [vector(value), vector(|lane| value(16 + lane))]);
        let start = vector(|_| 0.5);

        // SAFETY: the twins need no instruction.
        let sums =
            unsafe { twin::add_products(twin::round(a[0], a[1]), twin::round(b[0], b[1]), start) };
        assert_eq!(lanes(sums), expected);
        if !Simd::best().has_bf16() && Simd::best().chosen_level() != SimdLevel::Amx {
            return eprintln!("skipped: the bf16 instructions, which this processor lacks");
        }
        // SAFETY: the processor has the instructions.
        let sums = unsafe { enter(|| add_products(round(a[0], a[1]), round(b[0], b[1]), start)) };
        assert_eq!(lanes(sums), expected);
    }
}
