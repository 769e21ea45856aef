//! The transposed convolution. Its forward pass is a convolution's backward pass, and the other way round.

use super::conv::images;
use super::layer_rules::Layer;
use super::prelude::*;
use crate::ops::conv::{self as kernels, ConvBackward};
use crate::ops::relevance::LinearMap;
use crate::ops::window::Window;

pub struct ConvTransposed {
    pub x: NodeId,
    /// Of (channels, outputs / groups, kernel height, kernel width).
    pub weight: NodeId,
    pub bias: Option<NodeId>,
    pub window: Window,
    /// Further rows and columns at the far sides of the result.
    pub output_padding: [usize; 2],
    pub groups: usize,
}

impl Operator for ConvTransposed {
    fn name(&self) -> &'static str {
        "conv_transpose2d"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "the weight": self.weight, "the bias": self.bias]
    }

    fn role(&self) -> Role {
        Role::Convolution
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (x, groups) = (images(types, self.x, 2)?, self.groups);
        let mut shape = x.shape.clone();
        for (axis, name) in [(2, "height"), (3, "width")] {
            let (slide, extra) = (self.window[axis - 2], self.output_padding[axis - 2]);
            slide.check(name)?;
            ensure!(
                extra < slide.stride,
                Argument,
                "output_padding is {extra}, expected less than the stride, {}",
                slide.stride
            );
            let growth =
                (slide.reach() + extra) as i128 - (slide.stride + 2 * slide.padding) as i128;
            shape[axis] = shape[axis].times(&slide.stride.into()).offset(growth);
            ensure!(
                !x.shape[axis].is(0) && shape[axis].given() != Some(0),
                Shape,
                "the input has shape {}, so the output's {name} would be empty with a padding of {}",
                x.shape,
                slide.padding
            );
        }
        let weight = types.floats("the weight", self.weight)?.shape;
        let [channels, outputs] = [0, 1].map(|axis| weight.get(axis).map_or(1, Dim::usual));
        let kernel = self.window.map(|slide| Dim::from(slide.kernel));
        weight.expect(
            "the weight",
            [x.shape[1].clone(), outputs.into(), kernel[0].clone(), kernel[1].clone()],
        )?;
        ensure!(
            groups > 0 && channels.is_multiple_of(groups),
            Shape,
            "groups is {groups}, which does not divide the {channels} channels"
        );
        shape[1] = outputs.saturating_mul(groups).into();
        types.expect("the bias", self.bias, [shape[1].clone()])?;
        Ok(x.resized(shape))
    }

    fn map_axis(&self, _: &Types, operand: Operand, axis: usize) -> Axis {
        Axis::kept_if(operand.name == "the input" && axis == 0, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (x, weight) = (lowering.operand(self.x), lowering.factor(self.weight));
        let (bias, y) = (self.bias.map(|bias| lowering.factor(bias)), lowering.image_result());
        Ok(lowering.record(Spread {
            x,
            weight,
            steady: lowering.steady_weight(weight),
            bias,
            window: self.window,
            groups: self.groups,
            y,
        }))
    }

    fn stored(&self) -> Kind {
        let Self { window, output_padding, groups, .. } = *self;
        Kind::ConvTransposed { window, output_padding, groups }
    }
}

struct Spread {
    x: ValueId,
    weight: ValueId,
    steady: SteadyWeight,
    bias: Option<ValueId>,
    window: Window,
    groups: usize,
    y: ValueId,
}

impl Computation for Spread {
    fn forward(&self) -> Instruction {
        let Self { x, weight, steady, bias, window, groups, y } = *self;
        instruction!(reads(x, weight, bias), writes(y), |ops| {
            let (mode, math, forms) = (WriteMode::Overwrite, ops.math, ops.packed_forms(steady));
            kernels::ConvTransposed { x, weight, forms, bias, window, groups, mode, math, out: y }
                .lower(&mut ops.sequence())
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let Self { x, weight, steady, window, groups, .. } = *self;
        if let Some(bias) = self.bias {
            let channels_last = walk.program.permute(dy, &[0, 2, 3, 1]);
            walk.contribute(bias, channels_last);
        }
        walk.derive(weight, |dweight| {
            instruction!(reads(dy, x, weight), writes(dweight), |ops| {
                let (mode, math, dweight) = (ops.mode, ops.math, Some(dweight));
                ops.push(ConvBackward {
                    through_relu: false,
                    forms: None,
                    x: dy,
                    weight,
                    window,
                    groups,
                    dy: x,
                    mode,
                    math,
                    dx: None,
                    dweight,
                    dbias: None,
                })
            })
        });
        walk.derive(x, |dx| {
            instruction!(reads(dy, weight), writes(dx), |ops| {
                ops.push(kernels::Conv {
                    forms: ops.packed_forms(steady),
                    x: dy,
                    weight,
                    window,
                    groups,
                    scale: None,
                    bias: None,
                    residual: None,
                    activation: UnaryOp::Identity,
                    math: ops.math,
                    out: dx,
                })
            })
        });
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let Self { x, weight, bias, window, groups, y, .. } = *self;
        let map = LinearMap::ConvTransposed { window, groups };
        explainer.by_rule(self, Layer { map, x, weight, bias, y, has_extra_axis: false }, flow)
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
