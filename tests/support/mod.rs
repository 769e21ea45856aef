//! What every test binary needs to drive the C ABI: devices, guarded tensors and expectations.

// Each binary uses a part.
#![allow(dead_code, unused_imports)]

mod device;
mod dtype;
mod expect;
mod tensor;

pub use self::{device::*, dtype::*, expect::*, tensor::*};
