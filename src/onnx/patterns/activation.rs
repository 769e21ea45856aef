//! GELU, SiLU, hard swish, SwiGLU and the logarithm of the softmax.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::is_close;
use crate::onnx::prelude::*;
use crate::onnx::views::are_equal;

/// The most factors that are looked for in one product.
const MAX_FACTORS: usize = 4;
const GELU_CUBIC: f64 = 0.044715;

impl Builder {
    pub(super) fn gated_activation(&self, x: NodeId, gate: NodeId) -> Result<Option<NodeId>> {
        for (inner, fused) in
            [(UnaryOp::Sigmoid, UnaryOp::Silu), (UnaryOp::HardSigmoid, UnaryOp::HardSwish)]
        {
            if self.argument_of(gate, inner) == Some(x) {
                return self.unary(fused, x).map(Some);
            }
        }
        // The gated unit of a transformer's MLP has two dense layers.
        let is_dense = |node: NodeId| self.view(node, |_: &Linear| ()).is_some();
        let gate = self.argument_of(gate, UnaryOp::Silu).filter(|&gate| {
            is_dense(gate) && is_dense(x) && are_equal(&self.shape(gate), &self.shape(x))
        });
        gate.map(|gate| self.add(Swiglu { gate, up: x })).transpose()
    }

    /// `x - ln(sum(exp(x)))`.
    pub(super) fn log_softmax(&self, x: NodeId, logarithm: NodeId) -> Result<Option<NodeId>> {
        let axis = |sum: &Reduction| match (sum.op, &sum.axes[..], sum.keeps_axes) {
            (ReduceOp::Sum, &[axis], true) if self.argument_of(sum.x, UnaryOp::Exp) == Some(x) => {
                Some(axis)
            }
            _ => None,
        };
        let axis = self.argument_of(logarithm, UnaryOp::Ln).and_then(|sum| self.view(sum, axis)?);
        axis.map(|axis| self.add(LogSoftmax { x, axis })).transpose()
    }

    /// A product as a number times some nodes, however it is bracketed.
    fn factors(&self, node: NodeId) -> (f64, Vec<NodeId>) {
        let (mut scale, mut open, mut factors) = (1.0, vec![node], Vec::new());
        while let Some(next) = open.pop() {
            let (node, number) = self.unscaled(next);
            scale *= number;
            let power =
                self.operands_of(node, BinaryOp::Pow).map(|[x, power]| (x, self.literal(power)));
            match (self.operands_of(node, BinaryOp::Mul), power) {
                (Some(both), _) if open.len() + factors.len() < MAX_FACTORS => open.extend(both),
                (_, Some((x, Some(power @ (2.0 | 3.0))))) => {
                    factors.extend(vec![x; power as usize])
                }
                _ => factors.push(node),
            }
        }
        (scale, factors)
    }

    /// `x / 2 * (1 + erf(x / sqrt 2))`, or with `tanh(sqrt(2 / pi) * (x + 0.044715 x^3))` for the erf.
    pub(super) fn gelu(&self, product: NodeId) -> Result<Option<NodeId>> {
        let (scale, factors) = self.factors(product);
        let (&[a, b], true) = (&factors[..], is_close(scale, 0.5)) else { return Ok(None) };
        let kind = |(x, gate): (NodeId, NodeId)| {
            let (curve, _) = self.with_number(gate, BinaryOp::Add).filter(|own| own.1 == 1.0)?;
            if let Some(argument) = self.argument_of(curve, UnaryOp::Erf) {
                let (own, scale) = self.unscaled(argument);
                return (own == x && is_close(scale, FRAC_1_SQRT_2)).then_some((UnaryOp::Gelu, x));
            }
            let (sum, scale) = self.unscaled(self.argument_of(curve, UnaryOp::Tanh)?);
            let [first, second] = self.operands_of(sum, BinaryOp::Add)?;
            let (cubic, cubed) = self.factors(if first == x { second } else { first });
            let fits =
                (first == x || second == x) && cubed == [x; 3] && is_close(cubic, GELU_CUBIC);
            (fits && is_close(scale, FRAC_2_SQRT_PI * FRAC_1_SQRT_2))
                .then_some((UnaryOp::GeluTanh, x))
        };
        [(a, b), (b, a)].into_iter().find_map(kind).map(|(op, x)| self.unary(op, x)).transpose()
    }
}
