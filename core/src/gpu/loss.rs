use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, address_of, per_row, whole};
use super::constants::{Collector, Streaming};
use super::programs::{FLOATS, family};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::loss::*;
use crate::ops::{Checked, WriteMode};

family!(
    "loss", variants: FLOATS, streaming: true, headers: ["activation.cuh", "exponentials.cuh"],
    PointwiseArguments: pointwise_loss, RowArguments: count_targets cross_entropy
);

/// Enough to fill any card; each leaves one partial sum.
const POINTWISE_BLOCKS: usize = 8192;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct PointwiseArguments {
    shape: Shape,
    /// The prediction, the target and the gradient.
    operands: [Operand; 3],
    is_bce: u64,
    scale: f64,
    gradient_scale: usize,
    partials: usize,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct RowArguments {
    shape: Shape,
    /// The logits, targets, row losses, probabilities, gradient and row gradients.
    operands: [Operand; 6],
    ignore_index: i64,
    gradient_scale: usize,
    accumulates: u64,
    tallies: u64,
    width: usize,
    counted: usize,
    partials: usize,
    fault: usize,
}

impl Streaming for PointwiseArguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        constants.word(&self.is_bce);
    }
}

impl Streaming for RowArguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        constants.word(&self.accumulates);
        constants.word(&self.tallies);
        constants.word(&self.width);
    }
}

impl Gpu {
    fn row_arguments(
        &self,
        rows: &Classified,
        [losses, probabilities, gradient, weights]: [Option<&View>; 4],
    ) -> RowArguments {
        let (x, axis) = (&rows.logits, rows.logits.rank() - 1);
        let placed = [
            whole(x),
            per_row(&rows.targets, x, axis),
            per_row(losses, x, axis),
            whole(probabilities),
            whole(gradient),
            per_row(weights, x, axis),
        ];
        let Frame { shape, operands } = Frame::rows(axis, placed).streaming(x.dtype());
        RowArguments {
            shape,
            operands,
            ignore_index: rows.ignore_index,
            width: shape.width(),
            fault: self.fault.address(),
            ..Default::default()
        }
    }
}

impl Kernels for Gpu {
    fn pointwise_loss(&mut self, op: Checked<PointwiseLoss>) -> Result {
        let Frame { shape, operands } =
            Frame::ordered([whole(&op.prediction), whole(&op.target), whole(&op.gradient)])
                .streaming(op.prediction.dtype());
        let partials = self.temporary(Dtype::F64, [shape.blocks().min(POINTWISE_BLOCKS)])?;
        let is_bce = (op.kind == Pointwise::BceWithLogits).into();
        let arguments = PointwiseArguments {
            shape,
            operands,
            is_bce,
            scale: op.scale(),
            gradient_scale: address_of(op.gradient_scale),
            partials: partials.address(),
        };
        self.stream(
            &FAMILY,
            "pointwise_loss",
            op.prediction.dtype(),
            partials.count(),
            &arguments,
        )?;
        op.loss.iter().try_for_each(|loss| self.add_up(&partials, None, WriteMode::Overwrite, loss))
    }

    fn cross_entropy(&mut self, op: Checked<CrossEntropy>) -> Result {
        let (dtype, rows) = (op.rows.logits.dtype(), op.rows.targets.count());
        let [partials, counted] = self.temporaries(
            [[2, rows].into(), [rows.min(1)].into()].map(|shape| (Dtype::F64, shape)),
        )?;
        let arguments = RowArguments {
            gradient_scale: address_of(op.gradient_scale),
            tallies: op.correct.is_some().into(),
            counted: counted.address(),
            partials: partials.address(),
            ..self.row_arguments(
                &op.rows,
                [op.row_losses.as_ref(), op.probabilities.as_ref(), op.gradient.as_ref(), None],
            )
        };
        self.stream(&FAMILY, "count_targets", dtype, rows.min(1), &arguments)?;
        self.stream(&FAMILY, "cross_entropy", dtype, arguments.shape.group_blocks(), &arguments)?;
        let totals =
            [(partials.at(0), op.loss), (counted.view(), op.counted), (partials.at(1), op.correct)];
        totals.iter().try_for_each(|(terms, out)| {
            out.iter().try_for_each(|out| self.add_up(terms, None, WriteMode::Overwrite, out))
        })
    }

    fn cross_entropy_backward(&mut self, op: Checked<CrossEntropyBackward>) -> Result {
        let arguments =
            self.row_arguments(&op.rows, [None, None, Some(&op.dlogits), Some(&op.row_gradients)]);
        let arguments = RowArguments { accumulates: op.mode as u64, ..arguments };
        self.stream(
            &FAMILY,
            "cross_entropy",
            op.dlogits.dtype(),
            arguments.shape.group_blocks(),
            &arguments,
        )
    }
}
