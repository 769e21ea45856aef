//! Padding, with a constant or with the input's own elements.

use super::prelude::*;
use crate::base::Scalar;
use crate::graph::stored::{PadMode, Real};
use crate::ops::elementwise::{Cast, Fill};

const MAX_PADDING: usize = i32::MAX as usize;

pub struct Pad {
    pub x: NodeId,
    /// Before and after, for the last axis, then for the one before it, and so on.
    pub pads: Vec<[usize; 2]>,
    pub mode: PadMode,
    pub value: f64,
}

impl Pad {
    /// The axes that get some padding.
    fn axes(&self, rank: usize) -> impl Iterator<Item = (usize, [usize; 2])> {
        (0..rank).rev().zip(self.pads.iter().copied()).filter(|(_, pads)| *pads != [0; 2])
    }

    /// The position of the input that stands at `at`, which may lie outside `0..size`.
    fn source(&self, at: i64, size: i64) -> i64 {
        match self.mode {
            PadMode::Reflect => size - 1 - (size - 1 - at.abs()).abs(),
            PadMode::Circular => at.rem_euclid(size),
            PadMode::Replicate | PadMode::Constant => at.clamp(0, size - 1),
        }
    }
}

impl Operator for Pad {
    fn name(&self) -> &'static str {
        "pad"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (x, count, mode) = (types.of(self.x), self.pads.len(), self.mode);
        let mut shape = x.shape.clone();
        ensure!(
            count <= shape.len(),
            Shape,
            "there are pads for {count} axes, but the input has shape {shape}"
        );
        Scalar::Real(self.value).check_fits("value", x.dtype)?;
        for (axis, [before, after]) in self.axes(shape.len()) {
            let widest = before.max(after);
            ensure!(
                widest <= MAX_PADDING,
                Argument,
                "a pad is {widest}, expected at most {MAX_PADDING}"
            );
            let least = match mode {
                PadMode::Constant => 0,
                PadMode::Reflect => widest + 1,
                PadMode::Replicate | PadMode::Circular => 1,
            };
            ensure!(
                shape[axis].fixed().is_none_or(|size| size >= least),
                Shape,
                "the input has shape {}, but {mode} padding of {widest} needs a size of at least {least} along axis {axis}",
                x.shape
            );
            shape[axis] = shape[axis].offset((before + after) as i128);
        }
        Ok(x.resized(shape))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(self.axes(types.of(self.x).shape.len()).all(|(own, _)| own != axis), axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let mut x = lowering.operand(self.x);
        let shape = lowering.program.shape(x);
        if self.mode == PadMode::Constant || shape == lowering.shape {
            let spans = self
                .axes(shape.len())
                .map(|(axis, [before, _])| Span::run(axis, before, shape[axis]));
            let y = lowering.program.resized_like(x, lowering.dtype, lowering.shape);
            return Ok(lowering.record(Padded { x, spans: spans.collect(), value: self.value, y }));
        }
        for (axis, [before, after]) in self.axes(shape.len()) {
            let source = |at: usize| self.source(at as i64 - before as i64, shape[axis] as i64);
            x = lowering.pick(x, axis, (0..before + shape[axis] + after).map(source))?;
        }
        Ok(x)
    }

    fn stored(&self) -> Kind {
        Kind::Pad { pads: self.pads.clone(), mode: self.mode, value: Real(self.value) }
    }
}

struct Padded {
    x: ValueId,
    /// Where `x` lies in `y`.
    spans: Vec<Span>,
    value: f64,
    y: ValueId,
}

impl Computation for Padded {
    fn forward(&self) -> Instruction {
        let (x, y, spans, value) = (self.x, self.y, self.spans.clone(), Scalar::Real(self.value));
        instruction!(reads(x), writes(y), |ops| {
            let mut inner = y;
            for span in &spans {
                let borders = [0..span.start, span.start + span.count..inner.shape()[span.axis]];
                for border in borders.into_iter().filter(|border| !border.is_empty()) {
                    ops.push(Fill { value, out: inner.narrowed(span.axis, border) })?;
                }
                inner = span.of(&inner);
            }
            ops.push(Cast { src: x, dst: inner })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let inner = self.spans.iter().fold(dy, |part, &span| walk.program.slice(part, span));
        walk.contribute(self.x, inner);
    }

    /// The constant keeps its share, as a bias does.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        self.gradient(&mut explainer.walk, flow);
        Ok(())
    }

    fn sign(&self) -> Sign {
        if self.value >= 0.0 { Sign::AsOperands } else { Sign::Any }
    }
}
