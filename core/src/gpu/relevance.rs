use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, whole};
use super::constants::{Collector, Streaming};
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::relevance::*;

family!("relevance", variants: FLOATS, streaming: true, headers: [], Arguments: apportion);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// The output, x, factor, offset, divisor, times and gating.
    operands: [Operand; 7],
    slopes: [f64; 2],
    eps: f64,
    at_zero: f64,
    gate_sign: f64,
    accumulates: u64,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        constants.word(&self.accumulates);
    }
}

impl Kernels for Gpu {
    fn apportion(&mut self, op: Checked<Apportion>) -> Result {
        let Frame { shape, operands } = Frame::unordered([
            whole(&op.out),
            whole(&op.x),
            whole(&op.factor),
            whole(&op.offset),
            whole(&op.divisor),
            whole(&op.times),
            whole(&op.gating),
        ])
        .streaming(op.computed());
        let arguments = Arguments {
            shape,
            operands,
            slopes: op.slopes,
            eps: op.eps,
            at_zero: op.at_zero,
            gate_sign: if op.gate == Gate::Positive { 1.0 } else { -1.0 },
            accumulates: op.mode as u64,
        };
        self.stream(&FAMILY, "apportion", op.computed(), shape.blocks(), &arguments)
    }
}
