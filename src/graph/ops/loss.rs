//! The loss on a model's first output. One kernel gives its value and its gradient.

use super::prelude::*;
use crate::base::Scalar;
use crate::graph::bindings::slot;
use crate::graph::signature::Port;
use crate::graph::{Loss, Pass};
use crate::ops::elementwise::Fill;
use crate::ops::loss::{Classified, CrossEntropy, Pointwise, PointwiseLoss};
use crate::ops::rl::ActionLoss;

const IGNORE_INDEX: i64 = -100;

/// Returns the value that the loss reads, and its gradient.
pub(in crate::graph) fn append_loss(
    lowering: &mut Lowering,
    loss: Loss,
) -> Result<(ValueId, ValueId)> {
    let (graph, mut prediction) = (lowering.graph, lowering.value(lowering.graph.first_output()));
    let (own, shape) = (lowering.program[prediction].dtype, lowering.program.shape(prediction));
    ensure!(own.is_float(), Dtype, "the first output holds {own}, but {loss} takes floats");
    ensure!(
        loss.objective().is_none() || graph.dtype != Dtype::F64,
        Dtype,
        "the model's dtype is f64, but {loss} takes f32, f16 or bf16"
    );
    // As in PyTorch, the classes of a pixel are its channels.
    let has_channels = loss.is_per_row() && graph.nodes[graph.first_output()].result.channels_first;
    if has_channels {
        prediction = lowering.move_axis(prediction, 1, shape.len() - 1);
    }
    // Targets that are numbers are not to be rounded to half precision.
    let dtype = if loss.is_per_row() { own } else { graph.dtype };
    let prediction =
        lowering.converted(prediction, dtype, Layout::packed(lowering.program.shape(prediction)));
    let mut targets = [None; 3];
    for (index, slot) in targets.iter_mut().enumerate().take(loss.target_names().len()) {
        *slot =
            Some(open_targets(lowering, loss, index, prediction, has_channels.then_some(shape))?);
    }

    let program = &mut lowering.program;
    let gradient = program.like(prediction);
    let mut number =
        |slot| program.placed(Dtype::F64, Layout::packed(Dims::SCALAR), Place::Slot(slot));
    let (value, terms) = (number(slot::LOSS), number(slot::TERMS));
    let correct =
        (lowering.pass == Pass::Evaluate(Loss::CrossEntropy)).then(|| number(slot::CORRECT));
    let instruction = instruction!(
        reads(prediction, targets),
        writes(value, terms, correct),
        may_write(gradient),
        |ops| {
            let (storage, first) = (ops.bindings.storage, targets[0].expect("a loss has targets"));
            let (value, gradient_scale) = (Some(value), storage.loss_factor(false));
            if loss == Loss::CrossEntropy {
                return ops.push(CrossEntropy {
                    rows: Classified {
                        logits: prediction,
                        targets: first,
                        ignore_index: IGNORE_INDEX,
                    },
                    loss: value,
                    row_losses: None,
                    probabilities: None,
                    gradient,
                    gradient_scale,
                    counted: Some(terms),
                    correct,
                });
            }
            ops.push(Fill {
                value: Scalar::Real(loss.terms(prediction.shape()) as f64),
                out: terms,
            })?;
            if let Some((objective, second)) = loss.objective().zip(targets[1]) {
                let plain =
                    ActionLoss::new(objective, storage.loss_settings, [prediction, first, second]);
                return ops.push(ActionLoss {
                    old_log_probabilities: targets[2],
                    loss: value,
                    gradient,
                    gradient_scale,
                    ..plain
                });
            }
            let kind = if loss == Loss::SquaredError {
                Pointwise::SquaredError
            } else {
                Pointwise::BceWithLogits
            };
            let target = first.reshaped(*prediction.shape());
            ops.push(PointwiseLoss {
                kind,
                prediction,
                target,
                loss: value,
                gradient,
                gradient_scale,
            })
        }
    );
    let pitch = if loss.objective().is_none() { Pitch::Any } else { Pitch::Packed };
    program.push(Instruction { in_place: Some((gradient, prediction)), pitch, ..instruction });
    Ok((prediction, gradient))
}

/// `images` is the output's shape, if its channels have been moved to the end of `prediction`.
fn open_targets(
    lowering: &mut Lowering,
    loss: Loss,
    index: usize,
    prediction: ValueId,
    images: Option<Dims>,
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
