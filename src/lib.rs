//! Pulsatrix trains, runs and explains neural networks behind a C ABI, which is this crate's only public
//! surface. This crate plans the work that `pulsatrix_core` does, and is built for size. Each module
//! imports only from those declared above it.

use pulsatrix_core::{base, cpu, device, gpu, io, memory, ops, system};

mod heatmap;
mod tokenizer;

mod graph;

mod nn;
mod onnx;
mod optim;

mod model;

#[allow(unsafe_code)]
mod ffi;

pub use ffi::*;
