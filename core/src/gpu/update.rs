use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, address_of, whole};
use super::constants::{Collector, Streaming};
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::update::*;

family!(
    "update", variants: FLOATS, streaming: true,
    headers: ["activation.cuh", "coefficients.cuh", "master.cuh"], Arguments: update
);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// The weights, the gradient, the master copy and the two moments.
    operands: [Operand; 5],
    gate: usize,
    coefficients: usize,
    gradient_norm: usize,
    gradient_scale: usize,
    fault: usize,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
    }
}

impl Kernels for Gpu {
    fn update(&mut self, op: Checked<Update>) -> Result {
        assert!(op.half_copy.is_none());
        let dtype = op.weights.dtype();
        let placed = [
            whole(&op.weights),
            whole(&op.gradient),
            whole(&op.master),
            whole(&op.first),
            whole(&op.second),
        ];
        let Frame { shape, operands } = Frame::unordered(placed).streaming(dtype);
        let arguments = Arguments {
            shape,
            operands,
            gate: op.gate.address(),
            coefficients: op.coefficients.address(),
            gradient_norm: op.gradient_norm.address(),
            gradient_scale: address_of(op.gradient_scale),
            fault: self.fault.address(),
        };
        self.stream(&FAMILY, "update", dtype, shape.blocks(), &arguments)
    }
}
