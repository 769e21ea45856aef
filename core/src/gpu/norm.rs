use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, per_row, whole};
use super::constants::{Collector, Streaming};
use super::driver::BLOCK;
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::norm::*;

family!("norm", variants: FLOATS, streaming: true, headers: ["activation.cuh", "normalizer.cuh"], Arguments: layer_norm layer_norm_backward layer_norm_parameters);

const PART_ROWS: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// x, dy, the output, weight, bias, mean, rstd, the residual or bypass, and the sum.
    operands: [Operand; 9],
    eps: f64,
    centred: u64,
    accumulates: u64,
    width: usize,
    partials: usize,
    part_rows: usize,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        constants.word(&self.centred);
        constants.word(&self.accumulates);
        constants.word(&self.width);
    }
}

impl Arguments {
    fn new(
        x: &View,
        centred: bool,
        [dy, out, weight, bias, mean, rstd, addend, sum]: [Option<&View>; 8],
    ) -> Self {
        let axis = x.rank() - 1;
        let placed = [
            whole(x),
            whole(dy),
            whole(out),
            whole(weight),
            whole(bias),
            per_row(mean, x, axis),
            per_row(rstd, x, axis),
            whole(addend),
            whole(sum),
        ];
        let Frame { shape, operands } = Frame::rows(axis, placed).streaming(x.dtype());
        Self {
            shape,
            operands,
            centred: centred.into(),
            width: shape.width(),
            ..Default::default()
        }
    }
}

impl Gpu {
    pub(super) fn normalize_rows(&mut self, op: &LayerNorm) -> Result {
        let arguments = Arguments::new(
            &op.x,
            op.centred,
            [
                None,
                Some(&op.out),
                op.weight.as_ref(),
                op.bias.as_ref(),
                op.mean.as_ref(),
                op.rstd.as_ref(),
                op.addend(),
                op.sum(),
            ],
        );
        self.stream(
            &FAMILY,
            "layer_norm",
            op.x.dtype(),
            arguments.shape.group_blocks(),
            &Arguments { eps: op.eps, ..arguments },
        )
    }
}

impl Kernels for Gpu {
    fn layer_norm(&mut self, op: Checked<LayerNorm>) -> Result {
        if self.gather_norm(&op)? { Ok(()) } else { self.normalize_rows(&op) }
    }

    fn layer_norm_backward(&mut self, op: Checked<LayerNormBackward>) -> Result {
        let (dtype, length) = (op.x.dtype(), op.x.shape().width());
        let arguments = Arguments::new(
            &op.x,
            op.mean.is_some(),
            [
                Some(&op.dy),
                op.dx.as_ref(),
                op.weight.as_ref(),
                None,
                op.mean.as_ref(),
                Some(&op.rstd),
                op.bypass.as_ref(),
                None,
            ],
        );
        // First, because `dx` may replace what this reads.
        if op.dweight.or(op.dbias).is_some() {
            let parts = op.x.shape().without_last(1).count().div_ceil(PART_ROWS);
            let partials = self.temporary(dtype.computed(), [parts, 2, length])?;
            let blocks = (parts * length.div_ceil(arguments.shape.pack())).div_ceil(BLOCK);
            self.stream(
                &FAMILY,
                "layer_norm_parameters",
                dtype,
                blocks,
                &Arguments { partials: partials.address(), part_rows: PART_ROWS, ..arguments },
            )?;
            for (which, out) in [op.dweight, op.dbias].iter().enumerate() {
                out.iter().try_for_each(|out| {
                    self.add_up(&partials.swapped(0, 1).at(which), Some(0), op.mode, out)
                })?;
            }
        }
        let blocks = if op.dx.is_some() { arguments.shape.group_blocks() } else { 0 };
        self.stream(
            &FAMILY,
            "layer_norm_backward",
            dtype,
            blocks,
            &Arguments { accumulates: op.mode as u64, ..arguments },
        )
    }
}
