//! Kernels are written once over [`Vector`], and [`dispatch!`] picks the instruction set at run time.
//!
//! Code gets an instruction set only by being inlined into its entry point, which is why every
//! function and closure on the way carries `#[inline(always)]`.

pub mod amx;
pub mod bf16;
mod lanes;
pub mod math;
mod native;
mod pair;
mod polynomials;
mod transpose;
mod vector;
mod widen;

pub use lanes::{
    Part, Span, each_part, map_chunks, map_vectors, max_of, sum_lanes, sum_of, sum_rows,
};
pub use native::{count_at_least, sums_of_four};
pub use pair::Pair;
pub use transpose::{
    LINE_WORDS, TRANSPOSE_BYTES, transpose_bf16, transpose_lines, transpose_square,
};
pub use vector::{Isa, Real, Vector};
pub use widen::{Widen, load_converted, store_as_bf16};

use crate::base::{Named, Result, ensure, named_enum};

named_enum! {
    pub enum SimdLevel { Portable = "portable", Avx2 = "avx2", Avx512 = "avx512", Neon = "neon", Amx = "amx" }
}

/// A level that this processor runs.
#[derive(Clone, Copy)]
pub struct Simd {
    /// The level of the vector kernels, which is never AMX.
    level: SimdLevel,
    wants_amx: bool,
    has_bf16: bool,
    has_byte_dots: bool,
    has_spare_adders: bool,
}

impl Simd {
    pub fn new(level: SimdLevel) -> Result<Self> {
        ensure!(
            Self::runs(level),
            Unsupported,
            "this processor does not support the SIMD level {level}"
        );
        Ok(Self::at(level))
    }

    fn at(level: SimdLevel) -> Self {
        let wants_amx = level == SimdLevel::Amx;
        let level = if wants_amx { SimdLevel::Avx512 } else { level };
        let has_byte_dots = match level {
            #[cfg(all(target_arch = "x86_64", not(feature = "avx512-twin")))]
            SimdLevel::Avx512 => is_x86_feature_detected!("avx512vnni"),
            #[cfg(target_arch = "aarch64")]
            SimdLevel::Neon => std::arch::is_aarch64_feature_detected!("dotprod"),
            _ => false,
        };
        let has_bf16 = level == SimdLevel::Avx512 && bf16::is_quick();
        let has_spare_adders = !wants_amx && native::has_spare_adders(level);
        Self { level, wants_amx, has_bf16, has_byte_dots, has_spare_adders }
    }

    pub fn best() -> Self {
        let mut levels = SimdLevel::ALL.iter().copied();
        Self::at(levels.rfind(|&level| Self::runs(level)).unwrap_or(SimdLevel::Portable))
    }

    fn runs(level: SimdLevel) -> bool {
        match level {
            SimdLevel::Portable => true,
            SimdLevel::Amx => Self::runs(SimdLevel::Avx512) && amx::is_present(),
            SimdLevel::Avx512 if cfg!(feature = "avx512-twin") => true,
            #[cfg(target_arch = "x86_64")]
            SimdLevel::Avx2 => pulp::x86::V3::is_available() && is_x86_feature_detected!("f16c"),
            #[cfg(target_arch = "x86_64")]
            SimdLevel::Avx512 => pulp::x86::V4::is_available() && is_x86_feature_detected!("f16c"),
            #[cfg(target_arch = "aarch64")]
            SimdLevel::Neon => pulp::aarch64::Neon::is_available(),
            _ => false,
        }
    }

    /// The level of the vector kernels. With AMX, that is AVX-512.
    #[inline(always)]
    pub fn level(self) -> SimdLevel {
        self.level
    }

    /// The level as users choose it.
    pub fn chosen_level(self) -> SimdLevel {
        if self.wants_amx { SimdLevel::Amx } else { self.level }
    }

    /// Whether products may take the instructions in [`amx`]. The first call asks the system for
    /// them, so check everything else first.
    #[inline(always)]
    pub fn has_amx(self) -> bool {
        self.wants_amx && amx::is_permitted()
    }

    /// Whether products of bf16 take the instructions in [`bf16`].
    #[inline(always)]
    pub fn has_bf16(self) -> bool {
        self.has_bf16
    }

    /// Whether one instruction adds four products of bytes: AVX-512's VNNI, or NEON's dot product.
    #[inline(always)]
    pub fn has_byte_dots(self) -> bool {
        self.has_byte_dots
    }

    /// Whether the processor adds two vectors in each cycle, beside two multiply-adds.
    #[inline(always)]
    pub fn has_spare_adders(self) -> bool {
        self.has_spare_adders
    }

    /// The same with AVX-512, where the gain is large enough to run convolutions as plain products.
    #[inline(always)]
    pub fn has_wide_spare_adders(self) -> bool {
        self.has_spare_adders && self.level == SimdLevel::Avx512
    }

    /// Compiles plain loops once per level, for the compiler to vectorize. `work` should own what
    /// it captures: for all that the compiler knows, a store could change what a reference points to.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        match self.level {
            #[cfg(target_arch = "x86_64")]
            SimdLevel::Avx2 => Avx2::enter(work),
            #[cfg(all(target_arch = "x86_64", not(feature = "avx512-twin")))]
            SimdLevel::Avx512 => Avx512::enter(work),
            _ => work(),
        }
    }

    /// The same if the condition, which is a constant, holds. Otherwise the loops are compiled only once.
    #[inline(always)]
    pub fn vectorize_if<R>(self, condition: bool, work: impl FnOnce() -> R) -> R {
        if condition { self.vectorize(work) } else { work() }
    }
}

/// Sixteen scalar lanes, so that the logic of AVX-512 also runs where that is absent.
pub type Portable = pulp::Scalar512b;
#[cfg(target_arch = "aarch64")]
pub use pulp::aarch64::Neon;
#[cfg(target_arch = "x86_64")]
pub use pulp::x86::{V3 as Avx2, V4 as Avx512};

/// Calls `kernel::<V>(...)` with the vector of `$real` at the given level. It is the only way in
/// which a vector type is chosen, so holding one proves that the processor runs it.
macro_rules! dispatch {
    ($simd:expr, $kernel:ident::<$real:ty>($($argument:expr),* $(,)?)) => {{
        use $crate::cpu::simd::{self as levels, SimdLevel as Level};
        match $simd.level() {
            #[cfg(target_arch = "x86_64")]
            Level::Avx2 => levels::dispatch!(@ levels::Avx2, $kernel, $real, $($argument),*),
            #[cfg(all(target_arch = "x86_64", not(feature = "avx512-twin")))]
            Level::Avx512 => levels::dispatch!(@ levels::Avx512, $kernel, $real, $($argument),*),
            #[cfg(target_arch = "aarch64")]
            Level::Neon => levels::dispatch!(@ levels::Neon, $kernel, $real, $($argument),*),
            _ => levels::dispatch!(@ levels::Portable, $kernel, $real, $($argument),*),
        }
    }};
    (@ $isa:ty, $kernel:ident, $real:ty, $($argument:expr),*) => {
        <$isa as $crate::cpu::simd::Isa>::enter(
            #[inline(always)]
            || $kernel::<<$real as $crate::cpu::simd::Real>::Vector<$isa>>($($argument),*),
        )
    };
}
pub(crate) use dispatch;

/// Belongs in a loop whose body is a whole vector already. With AVX-512 the compiler would otherwise
/// vectorize across its rounds too, by gathers that are many times slower.
#[inline(always)]
pub fn keep_rounds_apart() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it is no instruction.
    unsafe {
        std::arch::asm!("", options(nomem, nostack, preserves_flags));
    }
}

/// Asks for a cache line early. Any address is allowed.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no register.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// The same for a line that is needed so soon that it may go to the first-level cache.
#[inline(always)]
pub fn prefetch_for_now<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

/// Asks for a cache line that is about to be written, which also takes it away from the other cores.
#[inline(always)]
pub fn prefetch_for_writing<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults. Intel's processors before Broadwell skip this instruction.
    unsafe {
        std::arch::asm!("prefetchw [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no register.
    unsafe {
        std::arch::asm!("prfm pstl2keep, [{0}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

#[inline]
pub fn prefetch_bytes(start: usize, bytes: usize) {
    let mut line = start & !63;
    while line < start.saturating_add(bytes) {
        prefetch(line as *const u8);
        line = line.saturating_add(64);
    }
}

/// Copies with non-temporal stores where the processor has them. Other threads see the result as usual.
///
/// # Safety
/// Both ranges are valid, and disjoint.
pub unsafe fn copy_past_caches(from: *const u8, to: *mut u8, bytes: usize) {
    let is_aligned = cfg!(target_arch = "x86_64") && (to as usize).is_multiple_of(16);
    let streamed = if is_aligned { bytes / 16 * 16 } else { 0 };
    // SAFETY: the pieces and the rest make up the ranges. SSE2 is part of x86-64.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            for start in (0..streamed).step_by(16) {
                _mm_stream_si128(to.add(start).cast(), _mm_loadu_si128(from.add(start).cast()));
            }
            _mm_sfence();
        }
        from.add(streamed).copy_to_nonoverlapping(to.add(streamed), bytes - streamed);
    }
}
