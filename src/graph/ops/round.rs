//! Rounding to whole numbers.

use super::prelude::*;
use crate::graph::stored::Rounding;
use crate::ops::elementwise::Cast;

impl Rounding {
    pub fn apply(self, number: f64) -> f64 {
        match self {
            Self::Nearest => number.round_ties_even(),
            Self::Down => number.floor(),
            Self::Up => number.ceil(),
            Self::TowardZero => number.trunc(),
        }
    }
}

pub struct Round {
    pub x: NodeId,
    pub rounding: Rounding,
    /// Whether gradients pass as if nothing were rounded, which is how a quantizer is trained.
    pub is_straight_through: bool,
}

impl Operator for Round {
    fn name(&self) -> &'static str {
        "round"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        types.floats("the input", self.x)
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::Kept(axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let x = lowering.operand(self.x);
        let whole = lowering.program.rounded(x, self.rounding);
        let (y, is_straight_through) = (lowering.program.like(x), self.is_straight_through);
        Ok(lowering.record(Rounded { x, whole, is_straight_through, y }))
    }

    fn stored(&self) -> Kind {
        Kind::Round { rounding: self.rounding, is_straight_through: self.is_straight_through }
    }
}

impl Program {
    /// From a certain power of two on, all floats are whole. So adding that power to a smaller
    /// magnitude rounds it, to the nearest even number in a tie.
    fn rounded(&mut self, x: ValueId, rounding: Rounding) -> ValueId {
        let dtype = self[x].dtype.computed();
        let power = if dtype == Dtype::F64 { 1u64 << 52 } else { 1 << 23 };
        let [zero, power] = [0.0, power as f64].map(|number| self.number(number, dtype));
        let x = self.cast(x, dtype);
        let magnitude = self.unary(UnaryOp::Abs, x);
        let raised = self.binary(BinaryOp::Add, magnitude, power);
        let lowered = self.binary(BinaryOp::Sub, raised, power);
        let is_small = self.compare(CompareOp::Lt, magnitude, power);
        let mut whole = self.choose(is_small, lowered, magnitude);
        if rounding == Rounding::TowardZero {
            whole = self.stepped(whole, magnitude, CompareOp::Gt, BinaryOp::Sub);
        }
        let (is_negative, negated) =
            (self.compare(CompareOp::Lt, x, zero), self.unary(UnaryOp::Neg, whole));
        let whole = self.choose(is_negative, negated, whole);
        match rounding {
            Rounding::Down => self.stepped(whole, x, CompareOp::Gt, BinaryOp::Sub),
            Rounding::Up => self.stepped(whole, x, CompareOp::Lt, BinaryOp::Add),
            Rounding::Nearest | Rounding::TowardZero => whole,
        }
    }

    /// Moves `whole` by 1 where it lies on the wrong side of `x`.
    fn stepped(&mut self, whole: ValueId, x: ValueId, side: CompareOp, step: BinaryOp) -> ValueId {
        let is_wrong = self.compare(side, whole, x);
        let ones = self.cast(is_wrong, self[x].dtype);
        self.binary(step, whole, ones)
    }
}

struct Rounded {
    x: ValueId,
    whole: ValueId,
    is_straight_through: bool,
    y: ValueId,
}

impl Computation for Rounded {
    fn forward(&self) -> Instruction {
        let Self { x, whole, y, .. } = *self;
        instruction!(reads(whole), writes(y), |ops| ops.push(Cast { src: whole, dst: y }))
            .derived_from(x)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        if self.is_straight_through {
            walk.contribute(self.x, dy);
        }
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        explainer.unchanged(&[self.x], flow, self.y);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
