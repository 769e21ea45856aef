//! The logarithm of the softmax, accurate also for a probability that rounds to 1.

use super::prelude::*;
use crate::ops::elementwise::Binary;
use crate::ops::reduce::ReduceOp;

pub struct LogSoftmax {
    pub x: NodeId,
    pub axis: i32,
}

impl Operator for LogSoftmax {
    fn name(&self) -> &'static str {
        "log_softmax"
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

    /// After the maximum is subtracted, the sum of the exponentials is 1 plus a rest. That rest is
    /// summed apart, and the error of adding the 1 is put back after the logarithm.
    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        use BinaryOp::*;
        let (axis, dtype) = (lowering.shape.axis(self.axis)?, lowering.dtype.computed());
        let x = lowering.cast(lowering.value(self.x), dtype);
        if lowering.shape.count() == 0 {
            return Ok(lowering.reshape(x, lowering.shape));
        }
        let program = &mut lowering.program;
        let most = program.reduce(ReduceOp::Max, x, axis, dtype);
        let shifted = program.binary(Sub, x, most);
        let (is_most, terms) =
            (program.compare(CompareOp::Eq, x, most), program.unary(UnaryOp::Exp, shifted));
        let smaller = program.zero_where(is_most, terms);
        let [ones, smaller] =
            [is_most, smaller].map(|own| program.reduce(ReduceOp::Sum, own, axis, dtype));
        let sum = program.binary(Add, ones, smaller);
        let kept = program.binary(Sub, sum, ones);
        let lost = program.binary(Sub, smaller, kept);
        let (logarithm, correction) =
            (program.unary(UnaryOp::Ln, sum), program.binary(Div, lost, sum));
        let (logarithm, y) = (program.binary(Add, logarithm, correction), program.like(x));
        lowering.record(Normalized { x, axis, shifted, logarithm, y });
        Ok(lowering.cast(y, lowering.dtype))
    }

    fn stored(&self) -> Kind {
        Kind::LogSoftmax { axis: self.axis }
    }
}

struct Normalized {
    x: ValueId,
    axis: usize,
    shifted: ValueId,
    logarithm: ValueId,
    y: ValueId,
}

impl Computation for Normalized {
    fn forward(&self) -> Instruction {
        let Self { x, shifted: a, logarithm: b, y, .. } = *self;
        let difference = instruction!(reads(a, b), writes(y), |ops| ops.push(Binary {
            op: BinaryOp::Sub,
            a,
            b,
            out: y
        }));
        difference.derived_from(x)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let program = &mut *walk.program;
        let total = program.reduce(ReduceOp::Sum, dy, self.axis, program[dy].dtype);
        let probabilities = program.unary(UnaryOp::Exp, self.y);
        let shares = program.binary(BinaryOp::Mul, probabilities, total);
        let dx = program.binary(BinaryOp::Sub, dy, shares);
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
