//! Joins values along an axis.

use super::prelude::*;
use crate::graph::types::promoted;
use crate::ops::elementwise::Cast;

pub const MAX_CONCATENATED: usize = 1024;

pub struct Concat {
    pub inputs: Vec<NodeId>,
    pub axis: i32,
}

impl Operator for Concat {
    fn name(&self) -> &'static str {
        "concat"
    }

    fn operands(&self) -> Vec<Operand> {
        self.inputs.iter().flat_map(|&input| operands!["an input": input]).collect()
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let count = self.inputs.len();
        ensure!(
            (1..=MAX_CONCATENATED).contains(&count),
            Argument,
            "there are {count} inputs, expected 1 to {MAX_CONCATENATED}"
        );
        let first = types.of(self.inputs[0]);
        let (axis, mut all) = (first.shape.axis(self.axis)?, first.clone());
        for (position, next) in self.inputs.iter().map(|&input| types.of(input)).enumerate().skip(1)
        {
            let others = next.shape.get(axis).map(|_| next.shape.without(axis));
            ensure!(
                others.is_some_and(|others| others.may_equal(&all.shape.without(axis))),
                Shape,
                "input {position} has shape {} and input 0 has shape {}, but they may differ \
                 only in axis {axis}",
                next.shape,
                first.shape
            );
            for (own, (dim, other)) in all.shape.iter_mut().zip(next.shape.iter()).enumerate() {
                if own == axis {
                    *dim = dim.plus(other);
                } else if other.fixed().is_some() {
                    *dim = other.clone();
                }
            }
            all.dtype = promoted(all.dtype, next.dtype);
            all.channels_first |= next.channels_first;
        }
        Ok(all)
    }

    fn map_axis(&self, types: &Types, operand: Operand, axis: usize) -> Axis {
        Axis::kept_if(types.of(operand.node).shape.axis(self.axis).ok() != Some(axis), axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let inputs: Vec<_> = self.inputs.iter().map(|&input| lowering.operand(input)).collect();
        let program = &mut lowering.program;
        let model = inputs.iter().find(|&&x| program[x].layout != Layout::packed(program.shape(x)));
        let y = program.resized_like(*model.unwrap_or(&inputs[0]), lowering.dtype, lowering.shape);
        let (axis, mut start) = (lowering.shape.axis(self.axis)?, 0);
        let spans = inputs.iter().map(|&x| {
            let count = program.shape(x)[axis];
            start += count;
            Span::run(axis, start - count, count)
        });
        let spans = spans.collect();
        Ok(lowering.record(Joined { inputs, spans, y }))
    }

    fn stored(&self) -> Kind {
        Kind::Concat { axis: self.axis }
    }
}

struct Joined {
    inputs: Vec<ValueId>,
    /// Where each lies in `y`.
    spans: Vec<Span>,
    y: ValueId,
}

impl Computation for Joined {
    fn forward(&self) -> Instruction {
        let (inputs, spans, y) = (self.inputs.clone(), self.spans.clone(), self.y);
        instruction!(reads(inputs), writes(y), |ops| {
            inputs
                .iter()
                .zip(&spans)
                .try_for_each(|(&src, span)| ops.push(Cast { src, dst: span.of(&y) }))
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        for (&x, &span) in self.inputs.iter().zip(&self.spans) {
            let part = walk.program.slice(dy, span);
            walk.contribute(x, part);
        }
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        self.gradient(&mut explainer.walk, flow);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}
