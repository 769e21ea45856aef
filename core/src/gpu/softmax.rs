use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, per_row, whole};
use super::constants::{Collector, Streaming};
use super::programs::{FLOATS, family};
use crate::base::{Result, Scalar};
use crate::memory::View;
use crate::ops::softmax::*;
use crate::ops::{Checked, WriteMode};

family!("softmax", variants: FLOATS, streaming: true, headers: ["activation.cuh", "exponentials.cuh"], Arguments: softmax softmax_backward logsumexp);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// x, dy and the output.
    operands: [Operand; 3],
    accumulates: u64,
    width: usize,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        constants.word(&self.accumulates);
        constants.word(&self.width);
    }
}

impl Gpu {
    fn softmax_rows(
        &mut self,
        kernel: &'static str,
        axis: usize,
        x: &View,
        dy: Option<&View>,
        mode: WriteMode,
        out: &View,
    ) -> Result {
        let Frame { shape, operands } =
            Frame::rows(axis, [whole(x), whole(dy), whole(out)]).streaming(x.dtype());
        self.stream(
            &FAMILY,
            kernel,
            x.dtype(),
            shape.group_blocks(),
            &Arguments { shape, operands, accumulates: mode as u64, width: shape.width() },
        )
    }
}

impl Kernels for Gpu {
    fn logsumexp(&mut self, op: Checked<LogSumExp>) -> Result {
        let (x, axis) = (&op.x, op.axis);
        if x.count() == 0 {
            return self.fill_with(Scalar::Real(f64::NEG_INFINITY), x.dtype(), &op.out);
        }
        let Frame { shape, operands } =
            Frame::rows(axis, [whole(x), None, per_row(&op.out, x, axis)]).streaming(x.dtype());
        let arguments = Arguments { shape, operands, accumulates: 0, width: shape.width() };
        self.stream(&FAMILY, "logsumexp", x.dtype(), shape.group_blocks(), &arguments)
    }

    fn softmax(&mut self, op: Checked<Softmax>) -> Result {
        self.softmax_rows("softmax", op.axis, &op.x, None, WriteMode::Overwrite, &op.out)
    }

    fn softmax_backward(&mut self, op: Checked<SoftmaxBackward>) -> Result {
        self.softmax_rows("softmax_backward", op.axis, &op.y, Some(&op.dy), op.mode, &op.dx)
    }
}
