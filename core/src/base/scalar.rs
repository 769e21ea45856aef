use std::fmt;

use super::{Dtype, Result, error};

/// A number on its way into a kernel; integers stay exact.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    Real(f64),
    Integer(i128),
}

impl Scalar {
    pub fn real(self) -> f64 {
        match self {
            Self::Real(value) => value,
            Self::Integer(value) => value as f64,
        }
    }

    pub fn integer(self) -> i128 {
        match self {
            Self::Real(value) => value as i128,
            Self::Integer(value) => value,
        }
    }

    /// Floats round; an integer type must hold the value exactly.
    pub fn check_fits(self, name: &str, dtype: Dtype) -> Result {
        let whole = matches!(self, Self::Integer(_)) || self.real().fract() == 0.0;
        match dtype.integer_range() {
            Some((least, most)) if !whole || !(least..=most).contains(&self.integer()) => {
                Err(error!(Argument, "{name} is {self}, which {dtype} cannot hold exactly"))
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Real(value) => write!(f, "{value:?}"),
            Self::Integer(value) => write!(f, "{value}"),
        }
    }
}
