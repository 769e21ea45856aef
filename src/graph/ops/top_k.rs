//! The positions of the largest elements. A gather then gives the elements, with their gradient.

use super::prelude::*;
use crate::ops::select::TopK;

pub struct TopIndices {
    pub x: NodeId,
    /// A calculation.
    pub k: NodeId,
    pub axis: i32,
}

impl Operator for TopIndices {
    fn name(&self) -> &'static str {
        "top_k"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "k": self.k]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (shape, k) = (types.floats("the input", self.x)?.shape, types.size(self.k)?);
        let axis = shape.axis(self.axis)?;
        let fits = k.fixed().zip(shape[axis].fixed()).is_none_or(|(k, size)| k <= size);
        ensure!(fits, Shape, "k is {k}, more than the size of axis {axis} in shape {shape}");
        Ok(Type::new(Dtype::I64, shape.with(axis, k)))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(types.of(self.x).shape.axis(self.axis).ok() != Some(axis), axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (x, axis) = (lowering.value(self.x), lowering.shape.axis(self.axis)?);
        let (k, y) = (lowering.shape[axis], lowering.result());
        lowering.program.push(instruction!(reads(x), writes(y), |ops| {
            ops.push(TopK { x, k, axis, values: None, indices: Some(y) })
        }));
        Ok(y)
    }

    fn stored(&self) -> Kind {
        Kind::TopIndices { axis: self.axis }
    }
}
