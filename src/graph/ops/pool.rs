//! Pooling of images.

use super::Activated;
use super::conv::{images, slid, trial_size};
use super::prelude::*;
use crate::ops::pool::{self as kernels, PoolBackward, PoolOp, Pooling};

pub struct Pool {
    pub x: NodeId,
    pub pooling: Pooling,
}

impl Operator for Pool {
    fn name(&self) -> &'static str {
        match self.pooling.op {
            PoolOp::Max => "max_pool2d",
            PoolOp::Average => "average_pool2d",
            PoolOp::GlobalAverage => "global_average_pool2d",
        }
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (x, Pooling { op, window, rounds_up, .. }) = (images(types, self.x, 2)?, self.pooling);
        let [height, width] = [0, 1].map(|axis| trial_size(&x.shape[2 + axis], &window[axis]));
        let trial = self.pooling.output_shape(&[1, 1, height, width].into())?;
        let mut shape = x.shape.clone();
        for ((dim, slide), &size) in shape[2..].iter_mut().zip(&window).zip(&trial[2..]) {
            *dim = match (op, rounds_up) {
                (PoolOp::GlobalAverage, _) => 1.into(),
                (_, true) => {
                    let (reach, stride, padding) = (slide.reach(), slide.stride, slide.padding);
                    dim.mapped(
                        |_| size,
                        format_args!("pooled({dim}, {reach}, {stride}, {padding})"),
                    )
                }
                (_, false) => slid(dim, slide, size),
            };
        }
        Ok(x.resized(shape))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(axis < 2, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (x, y) = (lowering.operand(self.x), lowering.image_result());
        Ok(lowering.record(Pooled { pooling: self.pooling, x, y }))
    }

    fn stored(&self) -> Kind {
        Kind::Pool(self.pooling)
    }
}

struct Pooled {
    pooling: Pooling,
    x: ValueId,
    y: ValueId,
}

impl Computation for Pooled {
    fn forward(&self) -> Instruction {
        let Self { pooling, x, y } = *self;
        instruction!(reads(x), writes(y), |ops| ops.push(kernels::Pool { pooling, x, out: y }))
    }

    fn gradient(&self, walk: &mut Walk, mut dy: ValueId) {
        let (pooling, mut input) = (self.pooling, self.x);
        let x = Some(self.x).filter(|_| pooling.op == PoolOp::Max);
        // A maximum of activations is one of them, so their derivative can be taken on the smaller tensor.
        let activated = walk.previous.and_then(|previous| previous.computation_as::<Activated>());
        if let Some(own) = activated.filter(|own| Some(own.y) == x && own.op.derives_from_output())
        {
            (dy, input) = (walk.program.through_activation(own.op, self.y, dy), own.x);
        }
        walk.derive(input, |dx| {
            instruction!(reads(dy, x), writes(dx), |ops| ops.push(PoolBackward {
                pooling,
                x,
                dy,
                mode: ops.mode,
                dx
            }))
        });
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        match self.pooling.op {
            PoolOp::Max => self.gradient(&mut explainer.walk, flow),
            PoolOp::Average | PoolOp::GlobalAverage => explainer.by_gradient(self, flow, self.y),
        }
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}
