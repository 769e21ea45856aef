//! Recognizes the layers that exporters spell out as small ops. The fused layers are faster, and the
//! rules of relevance belong to them.

mod activation;
mod attention;
mod dense;
mod mask;
mod norm;
mod ramp;

pub use mask::hides;
pub use ramp::Ramps;

use super::builder::Source;
use super::prelude::*;

/// Exporters round their constants to f32, or print them with fewer digits still.
fn is_close(number: f64, expected: f64) -> bool {
    (number - expected).abs() <= 2e-6 * expected.abs()
}

impl Builder {
    /// A layer that computes the same as `plain`, which is `op` on the operands.
    pub(super) fn recognize(
        &self,
        plain: NodeId,
        op: BinaryOp,
        [a, b]: [NodeId; 2],
    ) -> Result<Option<NodeId>> {
        if self.dtype(plain) != self.floats || self.source(plain) < Source::Parameters {
            return Ok(None);
        }
        let neutral = if matches!(op, BinaryOp::Add | BinaryOp::Sub) { 0.0 } else { 1.0 };
        let is_extreme = matches!(op, BinaryOp::Min | BinaryOp::Max);
        if self.literal(b) == Some(neutral) && !is_extreme && self.dtype(a) == self.floats {
            return Ok(Some(a));
        }
        type Pattern = fn(&Builder, NodeId, NodeId) -> Result<Option<NodeId>>;
        let patterns: &[Pattern] = match op {
            BinaryOp::Add => &[Self::dense_with_bias, Self::norm_with_bias],
            BinaryOp::Mul => &[
                Self::norm_with_weight,
                Self::norm_by_reciprocal,
                Self::gated_activation,
                Self::quantized_dense,
            ],
            BinaryOp::Div => return self.norm_by_deviation(a, b),
            BinaryOp::Sub => return self.log_softmax(a, b),
            _ => &[],
        };
        for pattern in patterns {
            for (a, b) in [(a, b), (b, a)] {
                if let Some(fused) = pattern(self, a, b)? {
                    return Ok(Some(fused));
                }
            }
        }
        if op == BinaryOp::Mul { self.gelu(plain) } else { Ok(None) }
    }

    /// The operands, if the node is that op.
    pub fn operands_of(&self, node: NodeId, op: BinaryOp) -> Option<[NodeId; 2]> {
        self.view(node, |own: &Arithmetic| (own.op == op).then_some([own.a, own.b]))?
    }

    /// The other operand and the number, if the node is a sum or product with a number.
    fn with_number(&self, node: NodeId, op: BinaryOp) -> Option<(NodeId, f64)> {
        let [a, b] = self.operands_of(node, op)?;
        self.literal(b).map(|number| (a, number)).or_else(|| Some((b, self.literal(a)?)))
    }

    fn argument_of(&self, node: NodeId, op: UnaryOp) -> Option<NodeId> {
        self.view(node, |own: &Activation| {
            matches!(own.function, Function::Unary(own) if own == op).then_some(own.x)
        })?
    }

    /// The node without the numbers that multiply or divide it, and their product.
    fn unscaled(&self, mut node: NodeId) -> (NodeId, f64) {
        let mut scale = 1.0;
        loop {
            let quotient = self.operands_of(node, BinaryOp::Div);
            let divided = quotient.and_then(|[a, b]| Some((a, 1.0 / self.literal(b)?)));
            match self.with_number(node, BinaryOp::Mul).or(divided) {
                Some((inner, factor)) if self.dtype(inner).is_float() => {
                    (node, scale) = (inner, scale * factor)
                }
                _ => return (node, scale),
            }
        }
    }

    /// If `vector` does not depend on the inputs, and broadcasts against `x` with one element for
    /// each position of the axis: those elements.
    fn vector_for(&self, vector: NodeId, x: NodeId, axis: usize) -> Result<Option<NodeId>> {
        let (shape, own) = (self.shape(x), self.fixed_shape(vector));
        let fits = own.zip(shape[axis].fixed()).is_some_and(|(own, size)| {
            let position = (own.len() + axis).checked_sub(shape.len());
            own.len() <= shape.len()
                && own.count() == size
                && position.is_some_and(|at| own[at] == size)
        });
        (fits && self.source(vector) < Source::Inputs).then(|| self.flat(vector)).transpose()
    }
}
