use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, whole};
use super::constants::{Collector, Streaming};
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::elementwise::UnaryOp;
use crate::ops::gate::*;

family!("gate", variants: FLOATS, streaming: true, headers: ["activation.cuh"], Arguments: swiglu swiglu_backward);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// gate, up, dy, the output or dgate, and dup.
    operands: [Operand; 5],
    accumulates: u64,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        constants.word(&self.accumulates);
        constants.uses_op(UnaryOp::Silu as u64);
    }
}

impl Kernels for Gpu {
    fn swiglu(&mut self, op: Checked<Swiglu>) -> Result {
        if self.follow(|products| products.gate(&op)) {
            return Ok(());
        }
        let Frame { shape, operands } =
            Frame::unordered([whole(&op.gate), whole(&op.up), None, whole(&op.out), None])
                .streaming(op.gate.dtype());
        let arguments = Arguments { shape, operands, accumulates: 0 };
        self.stream(&FAMILY, "swiglu", op.gate.dtype(), shape.blocks(), &arguments)
    }

    fn swiglu_backward(&mut self, op: Checked<SwigluBackward>) -> Result {
        let placed =
            [whole(&op.gate), whole(&op.up), whole(&op.dy), whole(&op.dgate), whole(&op.dup)];
        let Frame { shape, operands } = Frame::unordered(placed).streaming(op.gate.dtype());
        let arguments = Arguments { shape, operands, accumulates: op.mode as u64 };
        self.stream(&FAMILY, "swiglu_backward", op.gate.dtype(), shape.blocks(), &arguments)
    }
}
