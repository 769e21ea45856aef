//! The five types in which kernels compute, with the arithmetic that the ABI promises.

use float8::F8E4M3;
use half::{bf16, f16};

use crate::base::{Dtype, Scalar};

/// A type that a tensor stores, seen as each type that kernels compute in.
pub trait Stored: Copy {
    fn to_f32(self) -> f32;
    fn to_f64(self) -> f64;
    fn to_i32(self) -> i32;
    fn to_i64(self) -> i64;
    fn to_u64(self) -> u64;
}

pub trait Element: Stored + Default + PartialOrd + Send + Sync + 'static {
    const DTYPE: Dtype;
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    fn from_stored(value: impl Stored) -> Self;
    fn from_integer(value: i128) -> Self;
    fn to_i8(self) -> i8;
    fn to_u8(self) -> u8;
    fn to_i128(self) -> i128;
    /// As an f32 that rounds to a half type as the value itself would.
    fn narrowed(self) -> f32;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    /// An integer divided by zero gives 0; the caller reports it.
    fn over(self, other: Self) -> Self;

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        Self::from_stored(value)
    }

    fn from_scalar(value: Scalar) -> Self {
        match value {
            Scalar::Real(value) => Self::from_f64(value),
            Scalar::Integer(value) => Self::from_integer(value),
        }
    }

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// Prefers NaN, and `self` on a tie.
    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        if (self <= other) | self.is_nan() { self } else { other }
    }

    /// Prefers NaN, and `self` on a tie.
    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        if (self >= other) | self.is_nan() { self } else { other }
    }
}

macro_rules! casts {
    ($value:ident => $source:expr; $($method:ident: $target:ty),+) => {
        $(
            #[inline(always)]
            fn $method(self) -> $target {
                let $value = self;
                $source as $target
            }
        )+
    };
}

macro_rules! stored {
    ($($type:ty),+ => |$value:ident| $source:expr) => {
        $(impl Stored for $type {
            casts!($value => $source; to_f32: f32, to_f64: f64, to_i32: i32, to_i64: i64, to_u64: u64);
        })+
    };
}

/// A byte of a bool tensor, where anything but 0 is true.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Flag(pub u8);

stored!(f32, f64, i8, u8, i32, i64, u64 => |value| value);
stored!(Flag => |flag| u8::from(flag.0 != 0));
stored!(f16 => |value| f16_to_f32(value.to_bits()));
stored!(F8E4M3 => |value| f8_to_f32(value.to_bits()));
stored!(bf16 => |value| f32::from_bits(u32::from(value.to_bits()) << 16));

macro_rules! element {
    ($type:ty, $dtype:ident, $convert:ident, $range:expr, $plus:expr, $minus:expr, $times:expr, $over:expr) => {
        impl Element for $type {
            const DTYPE: Dtype = Dtype::$dtype;
            const ZERO: Self = 0 as Self;
            const ONE: Self = 1 as Self;
            const LOWEST: Self = $range.0;
            const HIGHEST: Self = $range.1;

            casts!(value => value; to_i8: i8, to_u8: u8, to_i128: i128);

            #[inline(always)]
            fn from_stored(value: impl Stored) -> Self {
                value.$convert()
            }

            #[inline(always)]
            fn from_integer(value: i128) -> Self {
                value as Self
            }

            #[inline(always)]
            fn narrowed(self) -> f32 {
                match Self::DTYPE {
                    Dtype::F32 => self.to_f32(),
                    Dtype::I64 | Dtype::U64 => round_to_odd(integer_to_odd(self.to_i128())),
                    _ => round_to_odd(self.to_f64()),
                }
            }

            element!(@ plus $plus, minus $minus, times $times, over $over);
        }
    };
    (@ $($method:ident $formula:expr),+) => {
        $(
            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                $formula(self, other)
            }
        )+
    };
    (float $type:ty, $dtype:ident, $convert:ident) => {
        element!(
            $type, $dtype, $convert, (Self::NEG_INFINITY, Self::INFINITY),
            std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul, std::ops::Div::div
        );
    };
    (integer $type:ty, $dtype:ident, $convert:ident) => {
        element!(
            $type, $dtype, $convert, (Self::MIN, Self::MAX),
            Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul,
            |a: Self, b: Self| if b == 0 { 0 } else { a.wrapping_div(b) }
        );
    };
}

element!(float f32, F32, to_f32);
element!(float f64, F64, to_f64);
element!(integer i32, I32, to_i32);
element!(integer i64, I64, to_i64);
element!(integer u64, U64, to_u64);

/// Without a branch or a call, so that a loop of it is vectorized.
#[inline(always)]
fn f16_to_f32(bits: u16) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7FFF));
    let value = match magnitude {
        ..0x400 => (magnitude as i32 as f32 / 16_777_216.0).to_bits(),
        0x7C00.. => magnitude << 13 | 0x7F80_0000,
        _ => (magnitude + (112 << 10)) << 13,
    };
    f32::from_bits(value | sign)
}

/// The same.
#[inline(always)]
fn f8_to_f32(bits: u8) -> f32 {
    let (sign, magnitude) = (u32::from(bits & 0x80) << 24, i32::from(bits & 0x7F));
    let value = match magnitude {
        ..8 => magnitude as f32 / 512.0,
        0x7F => f32::NAN,
        _ => f32::from_bits((magnitude as u32 + (120 << 3)) << 20),
    };
    f32::from_bits(value.to_bits() | sign)
}

/// Truncates, and marks an inexact result in its last bit, so that a second rounding is not misled.
#[inline(always)]
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    let back = f64::from(nearest);
    let truncated = nearest.to_bits() - u32::from(back.abs() > value.abs());
    f32::from_bits(truncated | u32::from(back != value))
}

/// The same for a 64-bit integer, which may have 11 bits more than an f64 holds.
#[inline(always)]
fn integer_to_odd(value: i128) -> f64 {
    let magnitude = value.unsigned_abs() as u64;
    let excess = if magnitude >> f64::MANTISSA_DIGITS == 0 { 0 } else { magnitude & 0x7FF };
    let odd = ((magnitude - excess) | u64::from(excess != 0) << 11) as f64;
    if value < 0 { -odd } else { odd }
}

/// Evaluates the expression with `$T` as the type in which `$dtype` is computed.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::cpu::element::with_element!($dtype, $T => $body, $body)
    };
    ($dtype:expr, $T:ident => $for_floats:expr, $for_integers:expr) => {
        match $dtype.computed() {
            $crate::base::Dtype::I32 => { type $T = i32; $for_integers }
            $crate::base::Dtype::I64 => { type $T = i64; $for_integers }
            $crate::base::Dtype::U64 => { type $T = u64; $for_integers }
            dtype => $crate::cpu::element::with_real!(dtype, $T => $for_floats),
        }
    };
}

/// The same for a dtype that an op's check found to be a float.
macro_rules! with_real {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::base::Dtype::F64 => {
                type $T = f64;
                $body
            }
            _ => {
                type $T = f32;
                $body
            }
        }
    };
}

pub(crate) use {with_element, with_real};
