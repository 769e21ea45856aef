//! Dropout.

use super::prelude::*;
use crate::graph::Phase;
use crate::ops::random::{self, check_rate};

pub struct Dropout {
    pub x: NodeId,
    pub rate: f64,
}

impl Operator for Dropout {
    fn name(&self) -> &'static str {
        "dropout"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Identity
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        check_rate(self.rate).and_then(|()| types.floats("the input", self.x))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::Kept(axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let x = lowering.value(self.x);
        if lowering.pass.phase() != Phase::Training || self.rate == 0.0 {
            return Ok(lowering.pass_on(x));
        }
        Ok(lowering.dropped(x, self.rate))
    }

    fn stored(&self) -> Kind {
        Kind::Dropout { rate: self.rate }
    }
}

impl Lowering<'_> {
    /// `x` after dropout with this node's random numbers, or `x` itself outside training.
    pub(super) fn dropped(&mut self, x: ValueId, rate: f64) -> ValueId {
        if self.pass.phase() != Phase::Training || rate == 0.0 {
            return x;
        }
        let x = self.converted(x, self.dtype, self.program[x].layout.densified());
        let (stage, y) = (self.random_stage(), self.program.like(x));
        self.record(Dropped { rate, stage, x, y })
    }
}

struct Dropped {
    rate: f64,
    stage: u32,
    x: ValueId,
    y: ValueId,
}

impl Computation for Dropped {
    /// The mask follows the order of the elements in memory, which a value shares with its gradient.
    fn forward(&self) -> Instruction {
        let Self { rate, stage, x, y } = *self;
        instruction!(reads(x), writes(y), |ops| {
            let [x, out] = [x, y].map(|view| view.part(0, Layout::packed([view.count()].into())));
            let (stream, item_offset) = ops.random_stream(stage);
            ops.push(random::Dropout { x, rate, stream, item_offset, first: 0, out })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        walk.derive(self.x, |dx| Self { x: dy, y: dx, ..*self }.forward());
    }

    /// It is linear in its input.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        explainer.by_gradient(self, flow, self.y);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}
