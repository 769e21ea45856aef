//! What every layer implements. Neither trait has a default method, so a layer that lacks a part
//! does not compile.
//!
//! The traits are handed builders, which in turn record and call computations, so they share this
//! folder: a [`Lowering`] for the forward pass, a [`Walk`] for gradients, and an [`Explainer`] for
//! relevance. The families in `ops` add methods of their own to these.

mod explainer;
mod lowering;
mod moved;
mod narrow;
mod survey;
mod walk;

use std::any::Any;

pub use self::explainer::Explainer;
pub use self::lowering::{Lowering, Recorded};
pub use self::moved::Span;
pub use self::survey::Survey;
pub use self::walk::{Store, Walk};
use super::NodeId;
use super::program::{Instruction, ValueId};
use super::stored::Kind;
use super::types::{Type, Types};
use crate::base::Result;

/// A node of a graph: its settings, and the nodes that it reads.
pub trait Operator: Any + Send + Sync {
    /// What messages and the model's description call it.
    fn name(&self) -> &'static str;

    /// In the order in which a checkpoint lists them.
    fn operands(&self) -> Vec<Operand>;

    fn role(&self) -> Role;

    /// Checks the settings and the operands, and gives the type of the result.
    fn infer(&self, types: &Types) -> Result<Type>;

    /// Says what becomes of one axis of an operand. [`Self::infer`] has accepted these types.
    fn map_axis(&self, types: &Types, operand: Operand, axis: usize) -> Axis;

    /// Records the computations that give its value. A composite layer records those of others.
    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId>;

    /// Its form in a checkpoint.
    fn stored(&self) -> Kind;
}

/// One step of a forward pass, on values of actual sizes. Recording one is the only way for an
/// operator to compute floats from floats, so every layer has a gradient and a rule of relevance.
pub trait Computation: Any {
    /// The first value that it writes is its result.
    fn forward(&self) -> Instruction;

    /// Adds to the gradients of its operands, given that of its result.
    fn gradient(&self, walk: &mut Walk, dy: ValueId);

    /// Does the same for an explanation. A rule either passes the flow on as it comes, or asks the
    /// explainer for it as a gradient or as relevance.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result;

    fn sign(&self) -> Sign;
}

#[derive(Clone, Copy)]
pub struct Operand {
    /// As messages call it.
    pub name: &'static str,
    pub node: NodeId,
    /// Whether it is a running statistic, which the layer changes.
    pub is_statistic: bool,
}

/// Lists the operands that are present, each a `NodeId` or an `Option` of one.
macro_rules! operands {
    ($($name:literal: $node:expr),* $(,)?) => {{
        let nodes: &[(&'static str, Option<$crate::graph::NodeId>)] = &[$(($name, $node.into())),*];
        $crate::graph::operator::present(nodes)
    }};
}
pub(super) use operands;

pub fn present(nodes: &[(&'static str, Option<NodeId>)]) -> Vec<Operand> {
    let operand =
        |&(name, node): &(_, Option<_>)| Some(Operand { name, node: node?, is_statistic: false });
    nodes.iter().filter_map(operand).collect()
}

/// What the choice of an explanation's method and rules needs to know of a layer.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Dense,
    Convolution,
    Attention,
    /// A layer that language models have, with or without attention.
    Language,
    /// It passes its input on unchanged when the model predicts.
    Identity,
    Other,
}

/// What becomes of an operand's axis in the result.
#[derive(Clone, Copy, PartialEq)]
pub enum Axis {
    /// Each of its positions is computed alone, and is the same position of that axis of the result.
    Kept(usize),
    /// It stays the same axis, but a position also depends on its number or on earlier positions.
    /// The layer remembers those when a sequence is fed in pieces.
    Causal,
    /// Only its last position is read.
    Last,
    /// Anything else.
    Mixed,
}

impl Axis {
    pub fn kept_if(is_kept: bool, axis: usize) -> Self {
        if is_kept { Self::Kept(axis) } else { Self::Mixed }
    }

    /// For a layer on sequences of (batch, length, channels).
    pub fn of_sequence(axis: usize, is_causal: bool) -> Self {
        if axis == 1 && is_causal { Self::Causal } else { Self::kept_if(axis == 0, axis) }
    }

    /// For an operand that broadcasts with all the others.
    pub fn broadcast(types: &Types, all: &[Operand], operand: Operand, axis: usize) -> Self {
        let rank = |operand: &Operand| types.of(operand.node).shape.len();
        Self::Kept(axis + all.iter().map(rank).max().unwrap_or(0) - rank(&operand))
    }
}

/// What is known of a result's sign. A rule needs half of the work on an input that is never negative.
#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Any,
    NonNegative,
    /// It is not negative if no operand of floats is.
    AsOperands,
}
