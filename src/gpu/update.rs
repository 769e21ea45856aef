use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, whole};
use super::programs::{FLOATS, family};
use crate::base::{Dtype, Result};
use crate::ops::Checked;
use crate::ops::update::*;

family!(
    "update", variants: FLOATS, headers: ["activation.cuh", "master.cuh"],
    FiniteArguments: require_finite, WeighArguments: weigh_gradient, UpdateArguments: update
);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct WeighArguments {
    terms: usize,
    weighing: usize,
    is_first: u64,
    fault: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct FiniteArguments {
    loss: usize,
    gradient_norm: usize,
    passes: usize,
    fault: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct UpdateArguments {
    shape: Shape,
    /// The weights, the gradient, the master copy and the two moments.
    operands: [Operand; 5],
    coefficients: usize,
    gradient_norm: usize,
    gradient_scale: usize,
    fault: usize,
}

impl Kernels for Gpu {
    fn require_finite(&mut self, op: Checked<RequireFinite>) -> Result {
        let (loss, gradient_norm) =
            (op.loss.map_or(0, |loss| loss.address()), op.gradient_norm.address());
        self.launch(
            &FAMILY,
            "require_finite",
            Dtype::F32,
            1,
            &FiniteArguments {
                loss,
                gradient_norm,
                passes: op.passes.map_or(0, |passes| passes.address()),
                fault: self.fault.address(),
            },
        )
    }

    fn weigh_gradient(&mut self, op: Checked<WeighGradient>) -> Result {
        let arguments = WeighArguments {
            terms: op.terms.map_or(0, |terms| terms.address()),
            weighing: op.weighing.address(),
            is_first: op.is_first.into(),
            fault: self.fault.address(),
        };
        self.launch(&FAMILY, "weigh_gradient", Dtype::F32, 1, &arguments)
    }

    fn update(&mut self, op: Checked<Update>) -> Result {
        let Frame { shape, operands } = Frame::unordered([
            whole(&op.weights),
            whole(&op.gradient),
            whole(&op.master),
            whole(&op.first),
            whole(&op.second),
        ]);
        let (coefficients, gradient_norm, fault) =
            (op.coefficients.address(), op.gradient_norm.address(), self.fault.address());
        let gradient_scale = op.gradient_scale.map_or(0, |scale| scale.address());
        self.launch(
            &FAMILY,
            "update",
            op.weights.dtype(),
            shape.blocks(),
            &UpdateArguments {
                shape,
                operands,
                coefficients,
                gradient_norm,
                gradient_scale,
                fault,
            },
        )
    }
}
