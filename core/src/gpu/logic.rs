use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, per_row, whole};
use super::programs::{SINGLE, family};
use crate::base::{Dtype, Result};
use crate::ops::Checked;
use crate::ops::logic::*;

family!(
    "logic", variants: SINGLE, headers: ["activation.cuh"],
    LogicArguments: logic logic_backward, MeanArguments: power_mean
);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct LogicArguments {
    shape: Shape,
    /// a, b, the flow and both outputs.
    operands: [Operand; 5],
    connective: u64,
    norm: u64,
    way: usize,
    accumulates: u64,
    eps: f64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct MeanArguments {
    shape: Shape,
    /// x, the flow and the output.
    operands: [Operand; 3],
    p: f64,
    way: usize,
    accumulates: u64,
    width: usize,
}

impl Kernels for Gpu {
    fn logic(&mut self, op: Checked<Logic>) -> Result {
        let (way, [first, second]) = (op.way, &op.outputs);
        let Frame { shape, operands } = Frame::unordered([
            whole(&op.a),
            whole(&op.b),
            whole(&op.flow),
            whole(first),
            whole(second),
        ]);
        let arguments = LogicArguments {
            shape,
            operands,
            connective: op.formula.connective as u64,
            norm: op.formula.norm as u64,
            way: way.number(),
            accumulates: way.mode() as u64,
            eps: way.eps(),
        };
        let kernel = if way == Way::Forward { "logic" } else { "logic_backward" };
        self.launch(&FAMILY, kernel, Dtype::F32, shape.blocks(), &arguments)
    }

    fn power_mean(&mut self, op: Checked<PowerMean>) -> Result {
        let PowerMean { way, ref x, axis, p, .. } = *op;
        let out = if way == Way::Forward { per_row(&op.out, x, axis) } else { whole(&op.out) };
        let Frame { shape, operands } =
            Frame::rows(axis, [whole(x), per_row(&op.flow, x, axis), out]);
        let (accumulates, width) = (way.mode() as u64, shape.width());
        let arguments = MeanArguments { shape, operands, p, way: way.number(), accumulates, width };
        self.launch(&FAMILY, "power_mean", Dtype::F32, shape.group_blocks(), &arguments)
    }
}
