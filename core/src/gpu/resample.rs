use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, whole};
use super::constants::{Collector, Streaming};
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::resample::*;

family!("resample", variants: FLOATS, streaming: true, headers: [], Arguments: resample);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// The output, and the three of [`Resample::starts`].
    operands: [Operand; 4],
    extent: usize,
    taps: usize,
    /// In bytes: from one position of `x` to the next, and from one index and weight to the next.
    steps: [usize; 3],
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
    }
}

impl Kernels for Gpu {
    fn resample(&mut self, op: Checked<Resample>) -> Result {
        if op.out.count() == 0 {
            return Ok(());
        }
        let (dtype, [x, indices, weights]) = (op.x.dtype(), op.starts());
        let Frame { shape, mut operands } =
            Frame::unordered([&op.out, &x, &indices, &weights].map(whole)).streaming(dtype);
        let extent = op.x.shape()[op.axis];
        // An axis of one position may have any stride.
        operands[1].allow_step(if extent > 1 { op.x.strides()[op.axis] } else { 0 }, shape.pack());
        let step =
            |view: &View, axis: usize| view.strides()[axis].wrapping_mul(view.dtype().size());
        let steps = [step(&op.x, op.axis), step(&op.indices, 1), step(&op.weights, 1)];
        let arguments = Arguments { shape, operands, extent, taps: op.taps(), steps };
        self.stream(&FAMILY, "resample", dtype, shape.blocks(), &arguments)
    }
}
