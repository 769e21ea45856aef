//! Rotary position embedding.

use super::attention::{head_size, in_heads};
use super::prelude::*;
use crate::ops::rope::{self as kernels, Rotation};

/// On (batch, length, heads * channels).
pub struct Rope {
    pub x: NodeId,
    pub heads: usize,
    pub rotation: Rotation,
}

impl Operator for Rope {
    fn name(&self) -> &'static str {
        "rope"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let x = types.layer_input("the input", self.x)?;
        self.rotation.check(head_size("the input", &x.shape, self.heads)?)?;
        Ok(Type::new(x.dtype, x.shape))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::of_sequence(axis, true)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (x, y) = (lowering.packed_operand(self.x), lowering.result());
        Ok(lowering.record(Rotated {
            heads: self.heads,
            rotation: self.rotation,
            inverse: false,
            x,
            y,
        }))
    }

    fn stored(&self) -> Kind {
        Kind::Rope { heads: self.heads, rotation: self.rotation }
    }
}

struct Rotated {
    heads: usize,
    rotation: Rotation,
    inverse: bool,
    x: ValueId,
    y: ValueId,
}

impl Computation for Rotated {
    fn forward(&self) -> Instruction {
        let Self { heads, rotation, inverse, x, y } = *self;
        instruction!(reads(x), writes(y), |ops| {
            let [x, out] = [x, y].map(|view| in_heads(view, heads));
            ops.push(kernels::Rope { x, positions: ops.positions(), rotation, inverse, out })
        })
        .replacing(y, x)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        walk.derive(self.x, |dx| Self { inverse: true, x: dy, y: dx, ..*self }.forward());
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        explainer.by_gradient(self, flow, self.y);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
