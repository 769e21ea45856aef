//! ONNX files, in both directions. The importer is a client of the graph: `ops` composes each op of
//! the graph's layers, and `patterns` recognizes the fused layers as their last part is added.

mod builder;
mod call;
mod evaluate;
mod export;
mod finish;
mod import;
mod limits;
mod ops;
mod patterns;
mod proto;
mod sizes;
mod tensor;
mod views;

pub use export::export;
pub use finish::Imported;
pub use import::{import_bytes, import_file};
pub use ops::names as op_names;

/// What nearly every file of the importer needs.
mod prelude {
    pub use super::builder::Builder;
    pub use super::call::Call;
    pub use super::sizes::Count;
    pub use crate::base::{Dims, Dtype, Result};
    pub(crate) use crate::base::{ensure, error};
    pub use crate::graph::Number;
    pub use crate::graph::ops::*;
    pub use crate::graph::stored::{PadMode, Rounding, Rule};
    pub use crate::graph::{Dim, NodeId, Shape};
    pub use crate::ops::elementwise::{BinaryOp, CompareOp, UnaryOp};
    pub use crate::ops::reduce::ReduceOp;
}
