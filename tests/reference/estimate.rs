//! Running error analysis, to first order.

use std::ops::{Add, Div, Mul, Sub};

use crate::support::Dtype;

/// 4 ulp are at most 8 roundoffs.
pub const ELEMENTARY: f64 = 8.0;
/// The additions in a row that a blocked sum may make before its tree begins.
const BLOCK: f64 = 64.0;

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub value: f64,
    /// The absolute error, divided by the roundoff of the dtype that computes the value.
    pub error: f64,
}

pub fn exact(value: f64) -> Estimate {
    Estimate { value, error: 0.0 }
}

/// Adds with compensation, but allows the error of a blocked sum.
pub fn sum(terms: impl IntoIterator<Item = Estimate>) -> Estimate {
    let (mut total, mut lost, mut magnitude, mut error, mut count) =
        (0.0f64, 0.0, 0.0, 0.0, 0.0f64);
    for term in terms {
        let next = total + term.value;
        let taken = next - total;
        lost += (total - (next - taken)) + (term.value - taken);
        total = next;
        magnitude += term.value.abs();
        error += term.error;
        count += 1.0;
    }
    let value = if total.is_finite() { total + lost } else { total };
    Estimate { value, error: error + count.min(BLOCK + count.max(1.0).log2()) * magnitude }
}

impl Estimate {
    pub fn rounded(value: f64) -> Self {
        Self { value, error: value.abs() }
    }

    /// An elementary function's value at exact arguments.
    pub fn elementary(value: f64) -> Self {
        Self { value, error: ELEMENTARY * value.abs() }
    }

    /// A function of this, given its value, its slope and its own relative error.
    fn through(self, value: f64, slope: f64, own: f64) -> Self {
        let inherited =
            if slope == 0.0 || self.error == 0.0 { 0.0 } else { slope.abs() * self.error };
        Self { value, error: inherited + own * value.abs() }
    }

    pub fn exp(self) -> Self {
        let value = libm::exp(self.value);
        self.through(value, value, ELEMENTARY)
    }

    pub fn ln(self) -> Self {
        self.through(libm::log(self.value), 1.0 / self.value, ELEMENTARY)
    }

    pub fn sqrt(self) -> Self {
        self.through(self.value.sqrt(), 0.5 / self.value.sqrt(), ELEMENTARY)
    }

    /// As an intermediate that is kept in a tensor.
    pub fn stored(self, dtype: Dtype) -> Self {
        Self {
            error: self.error + 0.5 * dtype.ulp(self.value) / dtype.computed().roundoff(),
            ..self
        }
    }
}

impl Add for Estimate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let value = self.value + other.value;
        Self { value, error: self.error + other.error + value.abs() }
    }
}

impl Sub for Estimate {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self + Self { value: -other.value, ..other }
    }
}

impl Mul for Estimate {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let value = self.value * other.value;
        Self {
            value,
            error: self.error * other.value.abs() + other.error * self.value.abs() + value.abs(),
        }
    }
}

impl Div for Estimate {
    type Output = Self;

    /// Allows for a multiplication by the rounded reciprocal.
    fn div(self, other: Self) -> Self {
        let value = self.value / other.value;
        Self {
            value,
            error: (self.error + other.error * value.abs()) / other.value.abs() + 2.0 * value.abs(),
        }
    }
}
