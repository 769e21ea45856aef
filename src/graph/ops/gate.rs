//! SwiGLU: `silu(gate) * up`.

use super::prelude::*;
use crate::ops::gate::{self as kernels, SwigluBackward};

pub struct Swiglu {
    pub gate: NodeId,
    pub up: NodeId,
}

impl Operator for Swiglu {
    fn name(&self) -> &'static str {
        "swiglu"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["gate": self.gate, "up": self.up]
    }

    fn role(&self) -> Role {
        Role::Language
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let gate = types.floats("gate", self.gate)?;
        types.expect("up", self.up, &gate.shape)?;
        gate.combined(["gate", "up"], &types.of(self.up))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::Kept(axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let [gate, up] = lowering.elementwise_operands([self.gate, self.up]);
        let y = lowering.program.elementwise(lowering.dtype, &[gate, up]);
        Ok(lowering.record(Gated { gate, up, y }))
    }

    fn stored(&self) -> Kind {
        Kind::Swiglu
    }
}

struct Gated {
    gate: ValueId,
    up: ValueId,
    y: ValueId,
}

impl Computation for Gated {
    fn forward(&self) -> Instruction {
        let Self { gate, up, y } = *self;
        instruction!(reads(gate, up), writes(y), |ops| ops.push(kernels::Swiglu {
            gate,
            up,
            out: y
        }))
        .with_pitch(Pitch::Any)
        .replacing(y, gate)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let Self { gate, up, .. } = *self;
        walk.derive([gate, up], |[dgate, dup]| {
            let backward =
                instruction!(reads(gate, up, dy), writes(), may_write(dgate, dup), |ops| {
                    ops.push(SwigluBackward { gate, up, dy, mode: ops.mode, dgate, dup })
                });
            backward.with_pitch(Pitch::Any).replacing(dgate, gate).replacing(dup, up)
        });
    }

    fn relevance(&self, explainer: &mut Explainer, mut flow: ValueId) -> Result {
        if !explainer.holds_relevance() {
            // silu(gate) is gate * sigmoid(gate), of which the second counts as a constant.
            let opening = explainer.walk.program.unary(UnaryOp::Sigmoid, self.gate);
            flow = explainer.walk.program.binary(BinaryOp::Mul, flow, opening);
        }
        explainer.gated_product([self.gate, self.up], flow, self.y);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
