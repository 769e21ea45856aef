//! What the targets share. A panic in the library, a leak and a broken round trip all count as faults.

// Handles are tokens, which nothing follows.
#![allow(clippy::not_unsafe_ptr_arg_deref)]

pub mod calls;
pub mod host;
pub mod json;
pub mod model;
