//! Sums rows into the places that their indices name, which is the transpose of a gather.

use super::prelude::*;
use crate::ops::elementwise::Fill;
use crate::ops::index::{GatherRows, ScatterRows};

/// A row of the result that no index names is 0.
pub struct ScatterSum {
    /// Of (indices, channels).
    pub rows: NodeId,
    pub indices: NodeId,
    /// A calculation: the rows of the result.
    pub count: NodeId,
}

impl Operator for ScatterSum {
    fn name(&self) -> &'static str {
        "scatter_sum"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the rows": self.rows, "indices": self.indices, "the count": self.count]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let Type { dtype, shape, .. } = types.floats("the rows", self.rows)?;
        ensure!(shape.len() == 2, Shape, "the rows have shape {shape}, expected a matrix");
        types.integers("indices", self.indices)?.shape.expect("indices", [shape[0].clone()])?;
        Ok(Type::new(dtype, shape.with(0, types.size(self.count)?)))
    }

    fn map_axis(&self, _: &Types, operand: Operand, axis: usize) -> Axis {
        Axis::kept_if(operand.name == "the rows" && axis == 1, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (rows, indices) = (lowering.operand(self.rows), lowering.value(self.indices));
        let y = lowering.result();
        Ok(lowering.record(Scattered { rows, indices, y }))
    }

    fn stored(&self) -> Kind {
        Kind::ScatterSum
    }
}

struct Scattered {
    rows: ValueId,
    indices: ValueId,
    y: ValueId,
}

impl Computation for Scattered {
    fn forward(&self) -> Instruction {
        let Self { rows, indices, y } = *self;
        instruction!(reads(rows, indices), writes(y), |ops| {
            ops.push(Fill::zeros(y))?;
            ops.push(ScatterRows {
                rows,
                indices,
                are_distinct: false,
                mode: WriteMode::Overwrite,
                table: y,
            })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let indices = self.indices;
        walk.derive(self.rows, |out| {
            instruction!(reads(dy, indices), writes(out), |ops| {
                ops.push(GatherRows { table: dy, indices, out })
            })
        });
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        explainer.by_gradient(self, flow, self.y);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}
