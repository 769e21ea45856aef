//! The losses on a model's outputs.

use super::head_loss::ChunkedHead;
use super::loss_operands::{IGNORE_INDEX, Prediction, are_probabilities, open_targets};
use super::loss_terms::terms_of;
use super::prelude::*;
use crate::base::{Context, Scalar};
use crate::graph::program::slot;
use crate::graph::{Loss, Pass};
use crate::ops::elementwise::Fill;
use crate::ops::loss::{Classified, CrossEntropy, Pointwise, PointwiseLoss};
use crate::ops::rl::ActionLoss;

/// Returns each value that the loss reads, with its gradient.
pub(in crate::graph) fn append_losses(
    lowering: &mut Lowering,
    loss: Loss,
) -> Result<Vec<(ValueId, ValueId)>> {
    if loss == Loss::PerOutput {
        return append_weighted_sum(lowering);
    }
    let (node, options) = (lowering.graph.first_output(), &lowering.graph.losses.options);
    options.check_for(loss)?;
    let output = lowering.program.shape(lowering.value(node));
    if options.is_plain(loss)
        && !(loss == Loss::CrossEntropy && are_probabilities(lowering, output))
    {
        let seed = match ChunkedHead::of(lowering).filter(|_| loss == Loss::CrossEntropy) {
            Some(head) => head.append(lowering),
            None => append_kernel(lowering, loss),
        };
        return Ok(vec![seed?]);
    }
    let prediction = Prediction::of(lowering, node, loss, true)?;
    let terms = terms_of(lowering, (loss, options), &prediction, true)?;
    let (value, gradient) = terms.reduced(&mut lowering.program, 1.0);
    lowering.program.report(slot::TERMS, terms.count);
    lowering.program.report(slot::LOSS, value);
    Ok(vec![(prediction.value, gradient)])
}

/// The losses of several outputs. Their sum counts as a mean over the rows of the batch.
fn append_weighted_sum(lowering: &mut Lowering) -> Result<Vec<(ValueId, ValueId)>> {
    let (graph, given) = (lowering.graph, lowering.ports_left());
    let (losses, dtype) = (&graph.losses.outputs, graph.dtype.computed());
    ensure!(
        given == losses.len(),
        Argument,
        "target_count is {given}, but {} outputs have a loss",
        losses.len()
    );
    let rows = lowering.next_port().shape.first().copied().unwrap_or(1);
    let (mut total, mut seeds) = (lowering.program.number(0.0, dtype), Vec::new());
    for (own, node) in losses.iter().zip(graph.outputs_under(Loss::PerOutput)?) {
        let mut append = || {
            let prediction = Prediction::of(lowering, node, own.loss, true)?;
            let terms =
                terms_of(lowering, (own.loss, &own.options), &prediction, seeds.is_empty())?;
            Result::Ok((prediction.value, terms.reduced(&mut lowering.program, own.weight)))
        };
        let (prediction, (value, gradient)) =
            append().within(format_args!("output {}", own.output))?;
        total = lowering.program.binary(BinaryOp::Add, total, value);
        seeds.push((prediction, gradient));
    }
    let program = &mut lowering.program;
    let terms = program
        .number(if graph.losses.adds_up(Loss::PerOutput) { 1.0 } else { rows as f64 }, dtype);
    program.report(slot::TERMS, terms);
    program.report(slot::LOSS, total);
    Ok(seeds)
}

/// A loss without options, of which one kernel gives the value and the gradient.
fn append_kernel(lowering: &mut Lowering, loss: Loss) -> Result<(ValueId, ValueId)> {
    let output = Prediction::of(lowering, lowering.graph.first_output(), loss, false)?;
    let mut targets = [None; 3];
    for (index, slot) in targets.iter_mut().enumerate().take(loss.target_names().len()) {
        *slot = Some(open_targets(lowering, loss, index, &output)?);
    }

    let (program, prediction) = (&mut lowering.program, output.value);
    let gradient = program.like(prediction);
    let (value, terms) = (program.slot(slot::LOSS), program.slot(slot::TERMS));
    let is_scored = lowering.pass == Pass::Evaluate(Loss::CrossEntropy);
    let correct = is_scored.then(|| program.slot(slot::CORRECT));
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
    program.push(instruction.with_pitch(pitch).replacing(gradient, prediction));
    if is_scored {
        program.report(slot::CLASSIFIED, terms);
    }
    Ok((prediction, gradient))
}
