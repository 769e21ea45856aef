//! Two vectors as one. A long formula is a chain in which each step waits for the last; with two
//! chains side by side the processor always has something to do.

use std::ops::{Add, Div, Mul, Neg, Sub};

use super::Vector;
use crate::cpu::element::Element;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pair<V>(V, V);

impl<V> Pair<V> {
    #[inline(always)]
    pub fn halves(self) -> [V; 2] {
        [self.0, self.1]
    }

    #[inline(always)]
    pub fn set_half(&mut self, index: usize, half: V) {
        *if index == 0 { &mut self.0 } else { &mut self.1 } = half;
    }
}

/// Methods that take vectors and give one, applied to each half.
macro_rules! halves {
    ($($method:ident($($other:ident),*)),+) => {$(
        #[inline(always)]
        fn $method(self $(, $other: Self)*) -> Self {
            Self(self.0.$method($($other.0),*), self.1.$method($($other.1),*))
        }
    )+};
}

macro_rules! operators {
    ($($trait:ident::$method:ident($($other:ident)?)),+) => {$(
        impl<V: Vector> $trait for Pair<V> {
            type Output = Self;

            halves!($method($($other)?));
        }
    )+};
}
operators!(Add::add(other), Sub::sub(other), Mul::mul(other), Div::div(other), Neg::neg());

macro_rules! comparisons {
    ($($method:ident),+) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self::Mask {
            (self.0.$method(other.0), self.1.$method(other.1))
        }
    )+};
}

impl<V: Vector> Vector for Pair<V> {
    type Lane = V::Lane;
    type Isa = V::Isa;
    type Mask = (V::Mask, V::Mask);
    type Wide = Self;

    const LANES: usize = 2 * V::LANES;

    halves!(
        mul_add(factor, term),
        sqrt(),
        abs(),
        and(other),
        or(other),
        capped(most),
        floored(least)
    );
    comparisons!(less, at_most, equal);

    #[inline(always)]
    fn splat(value: V::Lane) -> Self {
        Self(V::splat(value), V::splat(value))
    }

    #[inline(always)]
    fn load_partial(lanes: &[V::Lane]) -> Self {
        let (low, high) = lanes.split_at(lanes.len().min(V::LANES));
        Self(V::load_partial(low), V::load_partial(high))
    }

    #[inline(always)]
    fn store_partial(self, lanes: &mut [V::Lane]) {
        let (low, high) = lanes.split_at_mut(lanes.len().min(V::LANES));
        self.0.store_partial(low);
        self.1.store_partial(high);
    }

    #[inline(always)]
    fn scaled(self, exponent: Self) -> Option<Self> {
        Some(Self(self.0.scaled(exponent.0)?, self.1.scaled(exponent.1)?))
    }

    #[inline(always)]
    fn select(mask: Self::Mask, yes: Self, no: Self) -> Self {
        Self(V::select(mask.0, yes.0, no.0), V::select(mask.1, yes.1, no.1))
    }

    #[inline(always)]
    fn shift_words_left(self, bits: u32) -> Self {
        Self(self.0.shift_words_left(bits), self.1.shift_words_left(bits))
    }

    #[inline(always)]
    fn shift_words_right(self, bits: u32) -> Self {
        Self(self.0.shift_words_right(bits), self.1.shift_words_right(bits))
    }

    #[inline(always)]
    fn lane_numbers() -> Self {
        Self(V::lane_numbers(), V::lane_numbers() + V::of(V::LANES as f64))
    }

    #[inline(always)]
    fn sum(self) -> V::Lane {
        (self.0 + self.1).sum()
    }

    #[inline(always)]
    fn largest(self) -> V::Lane {
        self.0.largest().greater(self.1.largest())
    }
}
