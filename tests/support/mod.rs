//! What every test binary needs to drive the C ABI: devices, guarded tensors and expectations.

// Each binary uses a part.
#![allow(dead_code, unused_imports)]

mod device;
mod discovery;
mod dtype;
mod expect;
mod tensor;

pub use self::{device::*, discovery::*, dtype::*, expect::*, tensor::*};
