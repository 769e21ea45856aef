//! The softmax, and the logarithm of its denominator.

use super::linear::features;
use super::prelude::*;
use crate::ops::relevance::SoftmaxRelevance;
use crate::ops::softmax as kernels;

pub struct Softmax {
    pub x: NodeId,
    pub axis: i32,
}

impl Operator for Softmax {
    fn name(&self) -> &'static str {
        "softmax"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let x = types.floats("the input", self.x)?;
        x.shape.axis(self.axis).map(|_| x)
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(types.of(self.x).shape.axis(self.axis).ok() != Some(axis), axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let axis = lowering.shape.axis(self.axis)?;
        let x = match axis + 1 == lowering.shape.len() {
            true => lowering.packed_operand(self.x),
            false => lowering.operand(self.x),
        };
        let y = lowering.program.like(x);
        Ok(lowering.record(Softmaxed { x, axis, y }))
    }

    fn stored(&self) -> Kind {
        Kind::Softmax { axis: self.axis }
    }
}

pub(super) struct Softmaxed {
    x: ValueId,
    axis: usize,
    y: ValueId,
}

impl Computation for Softmaxed {
    fn forward(&self) -> Instruction {
        let Self { x, axis, y } = *self;
        instruction!(reads(x), writes(y), |ops| ops.push(kernels::Softmax { x, axis, out: y }))
            .with_pitch(Pitch::Any)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let Self { axis, y, .. } = *self;
        walk.derive(self.x, |dx| {
            let backward = instruction!(reads(y, dy), writes(dx), |ops| {
                ops.push(kernels::SoftmaxBackward { y, dy, axis, mode: ops.mode, dx })
            });
            backward.with_pitch(Pitch::Any)
        });
    }

    fn relevance(&self, explainer: &mut Explainer, relevance: ValueId) -> Result {
        let Self { x, axis, y } = *self;
        if !explainer.holds_relevance() {
            explainer.by_gradient(self, relevance, y);
            return Ok(());
        }
        let program = &mut *explainer.walk.program;
        let sums = program.value(program[y].dtype, program.shape(y).with(axis, 1));
        explainer.walk.derive(x, |out| {
            instruction!(reads(x, y, relevance), writes(out, sums), |ops| {
                SoftmaxRelevance { x, y, relevance, axis, sums, out }.lower(&mut ops.sequence())
            })
        });
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::NonNegative
    }
}

/// Over the last axis, which is kept as 1.
pub struct LogSumExp {
    pub x: NodeId,
}

impl Operator for LogSumExp {
    fn name(&self) -> &'static str {
        "logsumexp"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        features(types, self.x).map(|x| x.resized(x.shape.with_last(1)))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(axis + 1 < types.of(self.x).shape.len(), axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (x, y) = (lowering.packed_operand(self.x), lowering.result());
        Ok(lowering.record(SummedExponentials { x, axis: lowering.shape.len() - 1, y }))
    }

    fn stored(&self) -> Kind {
        Kind::LogSumExp
    }
}

struct SummedExponentials {
    x: ValueId,
    axis: usize,
    y: ValueId,
}

impl Computation for SummedExponentials {
    fn forward(&self) -> Instruction {
        let Self { x, axis, y } = *self;
        instruction!(reads(x), writes(y), |ops| ops.push(kernels::LogSumExp { x, axis, out: y }))
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let shares = walk.program.like(self.x);
        walk.program.push(Softmaxed { x: self.x, axis: self.axis, y: shares }.forward());
        let dx = walk.program.binary(BinaryOp::Mul, shares, dy);
        walk.contribute(self.x, dx);
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        explainer.by_gradient(self, flow, self.y);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
