//! The lower half of Pulsatrix: tensors, the ops and their kernels, devices, and the readers of files.
//! It is built for speed. Each module imports only from those declared above it.

// This crate has no outside users, so an `is_empty` beside each `len` would be dead code.
#![allow(clippy::len_without_is_empty)]

#[cfg(not(all(target_pointer_width = "64", target_endian = "little")))]
compile_error!("Pulsatrix needs a 64-bit little-endian target");

pub mod base;

#[allow(unsafe_code)]
pub mod system;

#[allow(unsafe_code)]
pub mod memory;

pub mod ops;

#[allow(unsafe_code)]
pub mod cpu;
#[allow(unsafe_code)]
pub mod gpu;
#[cfg(feature = "metal")]
#[allow(unsafe_code)]
mod metal;

pub mod device;

pub mod io;
