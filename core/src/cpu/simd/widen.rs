//! Loads and stores that convert between half types and f32 in registers.

use half::{bf16, f16};

use super::{Isa, Real, Vector};
use crate::cpu::element::{Element, Stored};

/// The lanes of the widest pair of vectors.
const MAX_LANES: usize = 32;

/// A stored type that loads as vectors of `T`.
pub trait Widen<T: Real>: Stored {
    /// # Safety
    /// `V::LANES` elements are readable at `address`.
    unsafe fn load<V: Vector<Lane = T>>(address: *const Self) -> V;
}

impl<T: Real> Widen<T> for T {
    #[inline(always)]
    unsafe fn load<V: Vector<Lane = T>>(address: *const T) -> V {
        // SAFETY: the caller vouches for the elements.
        unsafe { V::load(address) }
    }
}

impl Widen<f32> for bf16 {
    #[inline(always)]
    unsafe fn load<V: Vector<Lane = f32>>(address: *const Self) -> V {
        // SAFETY: the caller vouches for the elements.
        unsafe { load_converted(address) }
    }
}

impl Widen<f32> for f16 {
    #[inline(always)]
    unsafe fn load<V: Vector<Lane = f32>>(address: *const Self) -> V {
        if V::Isa::HAS_AVX {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: the caller vouches for the elements, and the levels with AVX require F16C.
            return unsafe {
                let mut eighths = [std::arch::x86_64::_mm256_setzero_ps(); MAX_LANES / 8];
                for (index, eighth) in eighths[..V::LANES / 8].iter_mut().enumerate() {
                    *eighth = convert_eight(address.add(8 * index));
                }
                V::load(eighths.as_ptr().cast())
            };
        }
        // SAFETY: the caller vouches for the elements.
        unsafe { load_converted(address) }
    }
}

/// Rounds the lanes to the nearest bf16, as [`bf16::from_f32`] does, but without a branch.
///
/// # Safety
/// `V::LANES` elements are writable at `address`.
#[inline(always)]
pub unsafe fn store_as_bf16<V: Vector>(vector: V, address: *mut bf16) {
    let (mut lanes, mut halves) = ([V::Lane::ZERO; MAX_LANES], [0u16; MAX_LANES]);
    // SAFETY: the arrays have at least the vector's lanes, and the caller vouches for the elements.
    unsafe {
        vector.store(lanes.as_mut_ptr());
        for (half, lane) in halves.iter_mut().zip(&lanes[..V::LANES]) {
            let (value, bits) = (lane.to_f32(), lane.to_f32().to_bits());
            let rounded = bits.wrapping_add(0x7FFF + (bits >> 16 & 1));
            *half = (if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16;
        }
        address.cast::<u16>().copy_from_nonoverlapping(halves.as_ptr(), V::LANES);
    }
}

/// The compiler makes a few vector instructions of this.
///
/// # Safety
/// `V::LANES` elements are readable at `address`.
#[inline(always)]
pub unsafe fn load_converted<V: Vector, S: Stored>(address: *const S) -> V {
    let mut lanes = [V::Lane::ZERO; MAX_LANES];
    for (index, lane) in lanes[..V::LANES].iter_mut().enumerate() {
        // SAFETY: the caller vouches for the elements.
        *lane = V::Lane::from_stored(unsafe { address.add(index).read() });
    }
    // SAFETY: the array has at least the vector's lanes.
    unsafe { V::load(lanes.as_ptr()) }
}

/// The intrinsic would not be inlined into a kernel, whose features lack F16C.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
#[inline]
unsafe fn convert_eight(address: *const f16) -> std::arch::x86_64::__m256 {
    let converted;
    // SAFETY: the caller vouches for the eight elements and for the instruction.
    unsafe {
        std::arch::asm!("vcvtph2ps {0}, [{1}]", out(ymm_reg) converted, in(reg) address, options(pure, readonly, nostack, preserves_flags));
    }
    converted
}
