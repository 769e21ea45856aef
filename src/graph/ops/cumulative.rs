//! Running sums along an axis.

use super::prelude::*;
use crate::ops::elementwise::{Binary, Cast};

pub struct CumulativeSum {
    pub x: NodeId,
    pub axis: i32,
    /// Whether the sums start at the last position.
    pub reverse: bool,
}

impl Operator for CumulativeSum {
    fn name(&self) -> &'static str {
        "cumsum"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let x = types.of(self.x);
        ensure!(
            x.dtype.is_number(),
            Dtype,
            "the input has dtype {}, expected a numeric dtype",
            x.dtype
        );
        x.shape.axis(self.axis).map(|_| x)
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(types.of(self.x).shape.axis(self.axis).ok() != Some(axis), axis)
    }

    /// Each round doubles the number of terms in every sum (Hillis and Steele, 1986).
    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (axis, reverse) = (lowering.shape.axis(self.axis)?, self.reverse);
        let x = lowering.value(self.x);
        let mut x = lowering.cast(x, lowering.dtype.computed());
        let mut distance = 1;
        while distance < lowering.shape[axis] {
            let y = lowering.program.like(x);
            x = lowering.record(Doubled { x, axis, distance, reverse, y });
            distance *= 2;
        }
        let y = lowering.cast(x, lowering.dtype);
        Ok(lowering.reshape(y, lowering.shape))
    }

    fn stored(&self) -> Kind {
        Kind::CumulativeSum { axis: self.axis, reverse: self.reverse }
    }
}

/// Adds to each position the one at a distance before it, or after it.
#[derive(Clone, Copy)]
struct Doubled {
    x: ValueId,
    axis: usize,
    distance: usize,
    reverse: bool,
    y: ValueId,
}

impl Computation for Doubled {
    fn forward(&self) -> Instruction {
        let Self { x, axis, distance, reverse, y } = *self;
        instruction!(reads(x), writes(y), |ops| {
            let rest = x.shape()[axis] - distance;
            let [kept, own, other] = if reverse { [rest, 0, distance] } else { [0, distance, 0] };
            let kept = Span::run(axis, kept, distance);
            let [own, other] = [own, other].map(|start| Span::run(axis, start, rest));
            ops.push(Cast { src: kept.of(&x), dst: kept.of(&y) })?;
            ops.push(Binary { op: BinaryOp::Add, a: own.of(&x), b: other.of(&x), out: own.of(&y) })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        walk.derive(self.x, |dx| Self { x: dy, reverse: !self.reverse, y: dx, ..*self }.forward());
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        explainer.by_gradient(self, flow, self.y);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}
