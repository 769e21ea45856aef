//! Judges every op of a device, through the C ABI, against the scalar reference.
//!
//! PULSATRIX_TEST_DEVICE names the device, by default "cpu", which runs at each SIMD level.
//! PULSATRIX_TEST_SMALL=1 leaves out the large cases, for a slow device.

#![allow(unsafe_code)]

#[path = "../reference/mod.rs"]
mod reference;
#[path = "../support/mod.rs"]
mod support;

mod accuracy;
mod amx;
mod attention;
mod cases;
mod cells;
mod channel_norm;
mod conv;
mod copy;
mod elementwise;
mod field;
mod gate;
mod images;
mod index;
mod judge;
mod linear;
mod logic;
mod loss;
mod matmul;
mod norm;
mod pool;
mod properties;
mod quantized;
mod random;
mod recurrent;
mod reduce;
mod relevance;
mod resample;
mod retention;
mod rl;
mod rope;
mod scan;
mod select;
mod softmax;
mod winograd;

mod prelude {
    pub use pulsatrix::*;

    pub use crate::cases::*;
    pub use crate::judge::*;
    pub(crate) use crate::reference::{self, Estimate, exact, sum};
    pub use crate::support::{Layout::*, *};

    pub const INFINITY: f64 = f64::INFINITY;
    pub const NAN: f64 = f64::NAN;
}
