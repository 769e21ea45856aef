//! One interface over `pulp`'s f32 and f64 vectors, with operators, so that a formula is written once.

use std::ops::{Add, Div, Mul, Neg, Sub};

use bytemuck::cast;
use pulp::Simd;

use super::native;
use super::polynomials::{self, Polynomials};
use crate::cpu::element::Element;

pub trait Isa: Simd {
    /// Whether the processor has a fused multiply-add; in software it would be very slow.
    const FUSED: bool = true;
    /// The vectors across a product's tile. Six rows of them, a row of the right factor and a
    /// broadcast element fill the registers.
    const TILE_VECTORS: usize = 4;
    const HAS_AVX: bool = false;

    type Wide<V: Vector>: Vector<Lane = V::Lane>;

    fn token() -> Self;

    /// Runs `work` in a function that is compiled for this instruction set.
    fn enter<R>(work: impl FnOnce() -> R) -> R;
}

impl Isa for super::Portable {
    const FUSED: bool = false;
    const TILE_VECTORS: usize = if cfg!(feature = "avx512-twin") { 4 } else { 1 };

    type Wide<V: Vector> = V;

    #[inline(always)]
    fn token() -> Self {
        Self
    }

    #[inline(always)]
    fn enter<R>(work: impl FnOnce() -> R) -> R {
        work.run_portably()
    }
}

/// The functions that hold the kernels. The compiler builds a method with the module of its closure.
/// Free functions would all go into one unit, which any change to a kernel would compile again.
trait Kernel<R> {
    fn run_portably(self) -> R;
    #[cfg(target_arch = "x86_64")]
    unsafe fn run_avx2(self) -> R;
    #[cfg(target_arch = "x86_64")]
    unsafe fn run_avx512(self) -> R;
    #[cfg(target_arch = "aarch64")]
    unsafe fn run_neon(self) -> R;
}

/// The features are those that `pulp` detects for each of its levels.
impl<R, F: FnOnce() -> R> Kernel<R> for F {
    /// Inlined, the rarely used level would weigh on the callers of all the others.
    #[inline(never)]
    fn run_portably(self) -> R {
        self()
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,bmi1,bmi2,lzcnt,popcnt")]
    unsafe fn run_avx2(self) -> R {
        self()
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,popcnt")]
    unsafe fn run_avx512(self) -> R {
        self()
    }

    #[cfg(target_arch = "aarch64")]
    #[target_feature(enable = "neon")]
    unsafe fn run_neon(self) -> R {
        self()
    }
}

macro_rules! native_isa {
    ($architecture:literal, $isa:ty, $run:ident $(, $constant:ident: $type:ty = $value:expr)*) => {
        #[cfg(target_arch = $architecture)]
        impl Isa for $isa {
            $(const $constant: $type = $value;)*

            type Wide<V: Vector> = super::pair::Pair<V>;

            #[inline(always)]
            fn token() -> Self {
                // SAFETY: this type is chosen only from a `Simd`, which has detected its features.
                unsafe { Self::new_unchecked() }
            }

            #[inline(always)]
            fn enter<R>(work: impl FnOnce() -> R) -> R {
                // SAFETY: as for the token.
                unsafe { work.$run() }
            }
        }
    };
}
native_isa!("x86_64", super::Avx2, run_avx2, TILE_VECTORS: usize = 2, HAS_AVX: bool = true);
native_isa!("x86_64", super::Avx512, run_avx512, HAS_AVX: bool = true);
native_isa!("aarch64", super::Neon, run_neon);

pub trait Arithmetic:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
}

impl<T> Arithmetic for T where
    T: Copy
        + Add<Output = T>
        + Sub<Output = T>
        + Mul<Output = T>
        + Div<Output = T>
        + Neg<Output = T>
{
}

/// f32 or f64.
pub trait Real: Element + Arithmetic {
    type Vector<I: Isa>: Vector<Lane = Self>;

    const IS_F32: bool;
    const POLYNOMIALS: Polynomials;
}

pub trait Vector: Arithmetic {
    type Lane: Real;
    type Isa: Isa;
    type Mask: Copy;
    /// What a long formula runs best on.
    type Wide: Vector<Lane = Self::Lane>;

    const LANES: usize;

    fn splat(value: Self::Lane) -> Self;
    /// The first `lanes.len()` lanes; the rest are 0.
    fn load_partial(lanes: &[Self::Lane]) -> Self;
    fn store_partial(self, lanes: &mut [Self::Lane]);
    /// `self * factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// `self * 2^exponent`, where the processor has an instruction for it.
    fn scaled(self, exponent: Self) -> Option<Self>;
    fn sqrt(self) -> Self;
    fn less(self, other: Self) -> Self::Mask;
    fn at_most(self, other: Self) -> Self::Mask;
    fn equal(self, other: Self) -> Self::Mask;
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    /// Shifts each 32-bit word, also within an f64.
    fn shift_words_left(self, bits: u32) -> Self;
    fn shift_words_right(self, bits: u32) -> Self;
    /// 0, 1, 2 and so on.
    fn lane_numbers() -> Self;
    fn sum(self) -> Self::Lane;
    /// Unspecified if a lane is NaN.
    fn largest(self) -> Self::Lane;

    #[inline(always)]
    fn of(value: f64) -> Self {
        Self::splat(Self::Lane::from_f64(value))
    }

    /// # Safety
    /// `LANES` elements are readable at `address`.
    #[inline(always)]
    unsafe fn load(address: *const Self::Lane) -> Self {
        // SAFETY: a vector is exactly its lanes, and the caller vouches for them.
        unsafe { address.cast::<Self>().read_unaligned() }
    }

    /// # Safety
    /// `LANES` elements are writable at `address`.
    #[inline(always)]
    unsafe fn store(self, address: *mut Self::Lane) {
        // SAFETY: a vector is exactly its lanes, and the caller vouches for them.
        unsafe { address.cast::<Self>().write_unaligned(self) }
    }

    fn abs(self) -> Self;

    /// For a value whose own sign bit is clear.
    #[inline(always)]
    fn with_sign_of(self, other: Self) -> Self {
        self.or(other.and(Self::of(-0.0)))
    }

    /// Both keep a NaN in `self`.
    fn capped(self, most: Self) -> Self;
    fn floored(self, least: Self) -> Self;
}

macro_rules! operator {
    ($vector:ident, $trait:ident::$method:ident, $instruction:ident) => {
        impl<I: Isa> $trait for $vector<I> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(I::token().$instruction(self.0, other.0))
            }
        }
    };
}

macro_rules! vector {
    (
        $vector:ident, $lane:ident, $raw:ident, $mask:ident, $polynomials:expr,
        $add:ident $sub:ident $mul:ident $div:ident $neg:ident $abs:ident $splat:ident $load:ident $store:ident
        $mul_add:ident $sqrt:ident $less:ident $at_most:ident $equal:ident $select:ident $and:ident $or:ident
        $sum:ident $largest:ident $min:ident $max:ident
    ) => {
        #[derive(Clone, Copy)]
        #[repr(transparent)]
        pub struct $vector<I: Isa>(I::$raw);

        impl Real for $lane {
            type Vector<I: Isa> = $vector<I>;

            const IS_F32: bool = size_of::<Self>() == 4;
            const POLYNOMIALS: Polynomials = $polynomials;
        }

        operator!($vector, Add::add, $add);
        operator!($vector, Sub::sub, $sub);
        operator!($vector, Mul::mul, $mul);
        operator!($vector, Div::div, $div);

        impl<I: Isa> Neg for $vector<I> {
            type Output = Self;

            #[inline(always)]
            fn neg(self) -> Self {
                Self(I::token().$neg(self.0))
            }
        }

        impl<I: Isa> Vector for $vector<I> {
            type Lane = $lane;
            type Isa = I;
            type Mask = I::$mask;
            type Wide = I::Wide<Self>;

            const LANES: usize = size_of::<Self>() / size_of::<$lane>();

            #[inline(always)]
            fn splat(value: $lane) -> Self {
                Self(I::token().$splat(value))
            }

            #[inline(always)]
            fn load_partial(lanes: &[$lane]) -> Self {
                match native::load(lanes) {
                    Some(vector) => vector,
                    None => Self(I::token().$load(lanes)),
                }
            }

            #[inline(always)]
            fn store_partial(self, lanes: &mut [$lane]) {
                if !native::store(self, lanes) {
                    I::token().$store(lanes, self.0);
                }
            }

            #[inline(always)]
            fn scaled(self, exponent: Self) -> Option<Self> {
                native::scale(self, exponent)
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, term: Self) -> Self {
                if I::FUSED {
                    Self(I::token().$mul_add(self.0, factor.0, term.0))
                } else {
                    self * factor + term
                }
            }

            #[inline(always)]
            fn sqrt(self) -> Self {
                Self(I::token().$sqrt(self.0))
            }

            #[inline(always)]
            fn abs(self) -> Self {
                Self(I::token().$abs(self.0))
            }

            #[inline(always)]
            fn less(self, other: Self) -> Self::Mask {
                I::token().$less(self.0, other.0)
            }

            #[inline(always)]
            fn at_most(self, other: Self) -> Self::Mask {
                I::token().$at_most(self.0, other.0)
            }

            #[inline(always)]
            fn equal(self, other: Self) -> Self::Mask {
                I::token().$equal(self.0, other.0)
            }

            #[inline(always)]
            fn select(mask: Self::Mask, yes: Self, no: Self) -> Self {
                Self(I::token().$select(mask, yes.0, no.0))
            }

            #[inline(always)]
            fn and(self, other: Self) -> Self {
                Self(I::token().$and(self.0, other.0))
            }

            #[inline(always)]
            fn or(self, other: Self) -> Self {
                Self(I::token().$or(self.0, other.0))
            }

            #[inline(always)]
            fn shift_words_left(self, bits: u32) -> Self {
                let isa = I::token();
                Self(cast(isa.wrapping_dyn_shl_u32s(cast(self.0), isa.splat_u32s(bits))))
            }

            #[inline(always)]
            fn shift_words_right(self, bits: u32) -> Self {
                let isa = I::token();
                Self(cast(isa.wrapping_dyn_shr_u32s(cast(self.0), isa.splat_u32s(bits))))
            }

            #[inline(always)]
            fn lane_numbers() -> Self {
                const NUMBERS: [$lane; 16] =
                    [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
                // SAFETY: no vector has more than 16 lanes.
                unsafe { Self::load(NUMBERS.as_ptr()) }
            }

            // On x86 the instructions give their second operand if either is NaN.
            #[inline(always)]
            fn capped(self, most: Self) -> Self {
                match I::HAS_AVX {
                    true => Self(I::token().$min(most.0, self.0)),
                    false => Self::select(most.less(self), most, self),
                }
            }

            #[inline(always)]
            fn floored(self, least: Self) -> Self {
                match I::HAS_AVX {
                    true => Self(I::token().$max(least.0, self.0)),
                    false => Self::select(self.less(least), least, self),
                }
            }

            #[inline(always)]
            fn sum(self) -> $lane {
                I::token().$sum(self.0)
            }

            #[inline(always)]
            fn largest(self) -> $lane {
                I::token().$largest(self.0)
            }
        }
    };
}

vector! {
    F32s, f32, f32s, m32s, polynomials::F32,
    add_f32s sub_f32s mul_f32s div_f32s neg_f32s abs_f32s splat_f32s partial_load_f32s partial_store_f32s
    mul_add_f32s sqrt_f32s less_than_f32s less_than_or_equal_f32s equal_f32s select_f32s and_f32s or_f32s
    reduce_sum_f32s reduce_max_f32s min_f32s max_f32s
}

vector! {
    F64s, f64, f64s, m64s, polynomials::F64,
    add_f64s sub_f64s mul_f64s div_f64s neg_f64s abs_f64s splat_f64s partial_load_f64s partial_store_f64s
    mul_add_f64s sqrt_f64s less_than_f64s less_than_or_equal_f64s equal_f64s select_f64s and_f64s or_f64s
    reduce_sum_f64s reduce_max_f64s min_f64s max_f64s
}
