//! The prediction and the targets that a loss reads, and the results that it reports.

use super::prelude::*;
use crate::graph::losses::Loss;
use crate::graph::signature::Port;
use crate::ops::elementwise::Cast;

pub const IGNORE_INDEX: i64 = -100;

/// An output, in the form in which a loss reads it.
pub(super) struct Prediction {
    pub value: ValueId,
    /// The output's shape, if its channels have been moved to the end.
    pub images: Option<Dims>,
    pub class_axis: usize,
}

impl Prediction {
    /// `is_wide` asks for f32 or wider.
    pub fn of(lowering: &mut Lowering, node: NodeId, loss: Loss, is_wide: bool) -> Result<Self> {
        let (graph, mut value) = (lowering.graph, lowering.value(node));
        let (own, shape) = (lowering.program[value].dtype, lowering.program.shape(value));
        let which = if node == graph.first_output() { "the first output" } else { "the output" };
        ensure!(
            own.is_float(),
            Dtype,
            "{which} has dtype {own}, but {loss} needs a floating-point dtype"
        );
        ensure!(
            loss.objective().is_none() || graph.dtype != Dtype::F64,
            Dtype,
            "the model's dtype is f64, but {loss} takes f32, f16 or bf16"
        );
        // As in PyTorch, the classes of a pixel are its channels.
        let is_images = graph.nodes[node].result.channels_first;
        let images = Some(shape).filter(|_| loss.is_per_row() && is_images);
        if images.is_some() {
            value = lowering.move_axis(value, 1, shape.len() - 1);
        }
        // Targets that are numbers are not to be rounded to half precision.
        let dtype = match (is_wide, loss.is_per_row()) {
            (true, _) => graph.dtype.computed(),
            (_, true) => own,
            (_, false) => graph.dtype,
        };
        let value = lowering.converted(value, dtype, Layout::packed(lowering.program.shape(value)));
        let class_axis =
            if is_images && images.is_none() { 1 } else { shape.len().saturating_sub(1) };
        Ok(Self { value, images, class_axis })
    }

    /// Whether the next targets are a distribution over the classes for each row.
    pub fn takes_probabilities(&self, lowering: &Lowering) -> bool {
        are_probabilities(lowering, self.images.unwrap_or(lowering.program.shape(self.value)))
    }
}

pub(super) fn are_probabilities(lowering: &Lowering, output: Dims) -> bool {
    let Port { dtype, shape, .. } = lowering.next_port();
    dtype.is_float() && shape == output
}

pub(super) fn open_targets(
    lowering: &mut Lowering,
    loss: Loss,
    index: usize,
    &Prediction { value: prediction, images, .. }: &Prediction,
) -> Result<ValueId> {
    let (value, name) = (lowering.program[prediction], loss.target_names()[index]);
    let (shape, Port { dtype: given_dtype, shape: given, .. }) =
        (value.layout.shape, lowering.next_port());
    let is_per_row = loss.is_per_row();
    let expected = if is_per_row { shape.without_last(shape.len().min(1)) } else { shape };
    let one_per_row = !shape.is_empty()
        && if is_per_row {
            images.is_none() && given == shape.with_last(1)
        } else {
            shape.width() == 1 && given == shape.without_last(1)
        };
    ensure!(
        given == expected || one_per_row,
        Shape,
        "{name} has shape {given}, expected {expected} for {loss} on an output of shape {}",
        images.unwrap_or(shape)
    );
    let dtype = match (is_per_row, index) {
        (false, _) => value.dtype,
        (true, 1..) => Dtype::F32,
        (true, 0) => {
            let entries = if loss == Loss::CrossEntropy { "classes" } else { "actions" };
            ensure!(
                given_dtype.is_integer(),
                Dtype,
                "{name} has dtype {given_dtype}, expected integer {entries} for {loss}"
            );
            given_dtype
        }
    };
    Ok(lowering.open_port(dtype))
}

impl Program {
    /// One of the runner's results.
    pub(super) fn slot(&mut self, slot: usize) -> ValueId {
        self.placed(Dtype::F64, Layout::packed(Dims::SCALAR), Place::Slot(slot))
    }

    pub(super) fn report(&mut self, slot: usize, src: ValueId) {
        let dst = self.slot(slot);
        self.push(instruction!(reads(src), writes(dst), |ops| ops.push(Cast { src, dst })));
    }
}
