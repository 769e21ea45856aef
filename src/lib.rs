//! Pulsatrix trains, runs and explains neural networks behind a C ABI, which is this crate's only public
//! surface. Each module imports only from those declared above it.

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("Pulsatrix needs a 64-bit little-endian target");

mod base;

#[allow(unsafe_code)]
mod system;

#[allow(unsafe_code)]
mod memory;

mod ops;

#[allow(unsafe_code)]
mod cpu;
#[allow(unsafe_code)]
mod gpu;
#[cfg(feature = "metal")]
#[allow(unsafe_code)]
mod metal;

mod device;

mod graph;

mod io;
mod nn;
mod onnx;
mod optim;

mod model;

#[allow(unsafe_code)]
mod ffi;

pub use ffi::*;
