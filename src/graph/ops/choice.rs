//! Comparisons, and the choice between two operands by a condition.

use super::prelude::*;
use crate::base::Named;
use crate::ops::elementwise::{Compare, Where};

pub struct Comparison {
    pub op: CompareOp,
    pub a: NodeId,
    pub b: NodeId,
}

impl Operator for Comparison {
    fn name(&self) -> &'static str {
        self.op.name()
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["a": self.a, "b": self.b]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        Ok(types.of(self.a).combined(["a", "b"], &types.of(self.b))?.with_dtype(Dtype::Bool))
    }

    fn map_axis(&self, types: &Types, operand: Operand, axis: usize) -> Axis {
        Axis::broadcast(types, &self.operands(), operand, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let [a, b] = [self.a, self.b].map(|node| &lowering.graph.nodes()[node].result);
        let dtype = match a.combined(["a", "b"], b)?.dtype {
            // A half type would take neighbouring integers for equal.
            common if common.is_float() && a.dtype.is_float() != b.dtype.is_float() => Dtype::F64,
            common => lowering.computed_as(common),
        };
        let [a, b] = [self.a, self.b].map(|node| lowering.cast(lowering.value(node), dtype));
        Ok(lowering.program.compare(self.op, a, b))
    }

    fn stored(&self) -> Kind {
        Kind::Compare { op: self.op }
    }
}

/// `a` where the condition is not 0, and `b` elsewhere.
pub struct Choice {
    pub condition: NodeId,
    pub a: NodeId,
    pub b: NodeId,
}

impl Operator for Choice {
    fn name(&self) -> &'static str {
        "where"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the condition": self.condition, "a": self.a, "b": self.b]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let condition = types.of(self.condition);
        let given = condition.dtype;
        ensure!(
            !given.is_float(),
            Dtype,
            "the condition has dtype {given}, expected bool or an integer dtype"
        );
        let both = types.of(self.a).combined(["a", "b"], &types.of(self.b))?;
        Ok(condition.combined(["the condition", "the choices"], &both)?.with_dtype(both.dtype))
    }

    fn map_axis(&self, types: &Types, operand: Operand, axis: usize) -> Axis {
        Axis::broadcast(types, &self.operands(), operand, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let [a, b] = lowering.elementwise_operands([self.a, self.b]);
        let condition = lowering.value(self.condition);
        let condition = lowering.program.cast(condition, Dtype::Bool);
        let y = lowering.program.elementwise(lowering.dtype, &[a, b, condition]);
        Ok(lowering.record(Chosen { condition, a, b, y }))
    }

    fn stored(&self) -> Kind {
        Kind::Where
    }
}

impl Program {
    pub fn compare(&mut self, op: CompareOp, a: ValueId, b: ValueId) -> ValueId {
        let out = self.elementwise(Dtype::Bool, &[a, b]);
        self.push(instruction!(reads(a, b), writes(out), |ops| ops.push(Compare {
            op,
            a,
            b,
            out
        })));
        out
    }

    pub fn choose(&mut self, condition: ValueId, a: ValueId, b: ValueId) -> ValueId {
        let y = self.elementwise(self[a].dtype, &[a, b, condition]);
        self.push(Chosen { condition, a, b, y }.forward());
        y
    }

    pub fn zero_where(&mut self, condition: ValueId, x: ValueId) -> ValueId {
        let zero = self.number(0.0, self[x].dtype);
        self.choose(condition, zero, x)
    }

    pub fn keep_where(&mut self, condition: ValueId, x: ValueId) -> ValueId {
        let zero = self.number(0.0, self[x].dtype);
        self.choose(condition, x, zero)
    }
}

struct Chosen {
    condition: ValueId,
    a: ValueId,
    b: ValueId,
    y: ValueId,
}

impl Computation for Chosen {
    fn forward(&self) -> Instruction {
        let Self { condition, a, b, y } = *self;
        instruction!(reads(condition, a, b), writes(y), |ops| ops.push(Where {
            condition,
            a,
            b,
            out: y
        }))
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let da = walk.program.keep_where(self.condition, dy);
        walk.contribute(self.a, da);
        let db = walk.program.zero_where(self.condition, dy);
        walk.contribute(self.b, db);
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        self.gradient(&mut explainer.walk, flow);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}
