//! The losses on a model's outputs.

use super::head_loss::ChunkedHead;
use super::loss_terms::terms_of;
use super::prelude::*;
use crate::base::{Context, Scalar};
use crate::graph::bindings::slot;
use crate::graph::signature::Port;
use crate::graph::{Loss, Pass};
use crate::ops::elementwise::{Cast, Fill};
use crate::ops::loss::{Classified, CrossEntropy, Pointwise, PointwiseLoss};
use crate::ops::rl::ActionLoss;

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
    fn of(lowering: &mut Lowering, node: NodeId, loss: Loss, is_wide: bool) -> Result<Self> {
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

fn are_probabilities(lowering: &Lowering, output: Dims) -> bool {
    let Port { dtype, shape, .. } = lowering.next_port();
    dtype.is_float() && shape == output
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
    program.push(Instruction { in_place: Some((gradient, prediction)), pitch, ..instruction });
    if is_scored {
        program.report(slot::CLASSIFIED, terms);
    }
    Ok((prediction, gradient))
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
