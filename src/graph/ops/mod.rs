//! The layers. A file holds all of one family: its types, its lowering, its gradient, its relevance,
//! and its rules of fusion.

mod activation;
mod arithmetic;
mod attention;
mod calculation;
mod channel_norm;
mod choice;
mod concat;
mod conv;
mod conv_transposed;
mod cumulative;
mod custom;
mod dropout;
mod embedding;
mod gate;
mod gather;
mod head_loss;
mod input;
mod layer_rules;
mod linear;
mod log_softmax;
mod logic;
mod loss;
mod loss_operands;
mod loss_terms;
mod low_rank;
mod matmul;
mod norm;
mod pad;
mod pool;
mod quantized;
mod ramp;
mod recurrent;
mod reduce;
mod resize;
mod retention;
mod rope;
mod round;
mod rows;
mod sample;
mod scan;
mod scatter;
mod sized;
mod softmax;
mod top_k;
mod view;
mod weight;

pub use self::{
    activation::*, arithmetic::*, attention::*, channel_norm::*, choice::*, concat::*, conv::*,
    conv_transposed::*, custom::*, dropout::*, embedding::*, gate::*, gather::*, input::*,
    linear::*, logic::*, matmul::*, norm::*, pad::*, pool::*, recurrent::*, reduce::*, resize::*,
    retention::*, rope::*, scan::*, softmax::*, view::*, weight::*,
};
pub use self::{
    calculation::*, cumulative::*, log_softmax::*, round::*, sample::*, scatter::*, sized::*,
    top_k::*,
};

pub(super) use self::loss::append_losses;
pub use self::loss_operands::IGNORE_INDEX;
use super::program::{Instruction, Pair};

pub(super) const FUSIONS: [fn(&Pair) -> Option<Instruction>; 9] = [
    linear::fuse_activation,
    linear::fuse_derivative,
    linear::fuse_sum,
    conv::fuse_epilogue,
    conv::fuse_sum,
    conv::fuse_relu,
    channel_norm::fuse_epilogue,
    norm::fuse_residual,
    norm::fuse_bypass,
];

/// What nearly every family needs.
mod prelude {
    pub use crate::base::{Dims, Dtype, Layout, Result};
    pub(crate) use crate::base::{ensure, error};
    pub use crate::graph::NodeId;
    pub use crate::graph::dim::Dim;
    pub(in crate::graph) use crate::graph::operator::operands;
    pub use crate::graph::operator::{
        Axis, Computation, Explainer, Lowering, Operand, Operator, Role, Sign, Span, Walk,
    };
    pub(in crate::graph) use crate::graph::program::instruction;
    pub use crate::graph::program::{
        Instruction, Pair, Pitch, Place, Program, Share, SteadyWeight, ValueId,
    };
    pub use crate::graph::stored::Kind;
    pub use crate::graph::types::{Number, Shape, Type, Types};
    pub use crate::memory::View;
    pub use crate::ops::WriteMode;
    pub use crate::ops::elementwise::{BinaryOp, CompareOp, UnaryOp};
}
