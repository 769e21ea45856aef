//! A model's passes over one batch.

use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::{guard, guard_inline};
use super::model::open_model;
use super::operands::{Tensors, operand, ports, push_operands};
use super::optimizer::open_optimizer;
use super::{px_bool, px_model, px_optimizer, px_status, px_tensor, px_write_mode};
use crate::base::{Result, ensure};
use crate::graph::{Batch, Loss, MAX_PORTS, Phase};

use crate::model::PassOptions;

/// A PX_LOSS_ constant: a loss on a model's first output that holds floats. It takes one tensor of
/// targets, unless it says otherwise.
/// px_model_set_loss_options changes its details.
pub type px_loss = u32;

/// px_mse_loss: half the sum of each sample's squared errors, averaged over the batch. PyTorch's
/// mse_loss averages over all elements instead. The targets have the output's shape, where a last axis of 1 may be left out, and
/// any dtype.
pub const PX_LOSS_MSE: px_loss = 0;
/// px_cross_entropy on logits. The targets are integer classes, or PX_IGNORE_INDEX. The classes lie
/// along the output's last axis, unless the output is images, as a convolution's is: then they are its
/// channels, and the targets are (batch, height, width). Targets that are floats of the output's shape are
/// the probabilities of the classes.
pub const PX_LOSS_CROSS_ENTROPY: px_loss = 1;
/// px_bce_with_logits, with targets as for PX_LOSS_MSE.
pub const PX_LOSS_BCE_WITH_LOGITS: px_loss = 2;
/// px_dqn_loss, with two: the actions, and the targets of their values. For this loss and the next two,
/// each has an element for every row of the output, and px_model_set_rl_loss_options gives the options.
pub const PX_LOSS_DQN: px_loss = 3;
/// px_policy_gradient_loss, with two: the actions and the returns.
pub const PX_LOSS_POLICY_GRADIENT: px_loss = 4;
/// px_ppo_loss, with three: the actions, the advantages and the old log-probabilities.
pub const PX_LOSS_PPO: px_loss = 5;
/// The mean absolute error over all elements, with targets as for PX_LOSS_MSE.
pub const PX_LOSS_L1: px_loss = 6;
/// PyTorch's huber_loss, averaged over all elements, with targets as for PX_LOSS_MSE.
pub const PX_LOSS_HUBER: px_loss = 7;
/// The weighted sum of the losses from px_model_set_output_loss. It takes one tensor of targets for each
/// output that has a loss, in the order of the outputs. The accuracy is that of the first of them.
pub const PX_LOSS_PER_OUTPUT: px_loss = 8;

/// A flag of passes that compute gradients: layers act as in a prediction, so dropout is off
/// and batch norm takes its running statistics.
pub const PX_PASS_INFERENCE: u64 = 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_evaluation {
    /// Set by the caller.
    pub struct_size: usize,
    pub loss: f64,
    /// For the cross entropy, the share of the rows that count whose largest logit is the
    /// target's; otherwise NaN.
    pub accuracy: f64,
}

growable!(px_evaluation: 24);

/// Computes every output for a batch of any size, into tensors of any float dtype whose shapes
/// px_model_infer_shapes gives. All are on the model's device, and have the batch as their first axis.
/// The first call with a shape compiles a plan; later ones allocate no tensor or workspace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_predict(
    model: *mut px_model,
    inputs: *const px_tensor,
    input_count: usize,
    outputs: *const px_tensor,
    output_count: usize,
) -> px_status {
    guard_inline("px_model_predict", || {
        let (mut given, mut wanted) = (Tensors::new(), Tensors::new());
        // SAFETY: arrays with their counts, as documented.
        unsafe {
            push_operands(&mut given, "inputs", (inputs, input_count), MAX_PORTS)?;
            push_operands(&mut wanted, "outputs", (outputs, output_count), MAX_PORTS)?;
        }
        open_model(model)?.predict(&given, &wanted)
    })
}

/// Scores the model on any number of rows, without changing it. It takes a limited number at a time,
/// unless the loss normalizes advantages over all of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_evaluate(
    model: *mut px_model,
    loss: px_loss,
    inputs: *const px_tensor,
    input_count: usize,
    targets: *const px_tensor,
    target_count: usize,
    out: *mut px_evaluation,
) -> px_status {
    guard("px_model_evaluate", || {
        // SAFETY: an array with its count, and a struct with its size set, as documented.
        let (data, out) = unsafe {
            (
                labelled(loss, (inputs, input_count), (targets, target_count))?,
                StructOut::new("out", out)?,
            )
        };
        let evaluation = open_model(model)?.evaluate(data.loss, data.batch())?;
        out.write(px_evaluation {
            struct_size: 0,
            loss: evaluation.loss,
            accuracy: evaluation.accuracy,
        });
        Ok(())
    })
}

/// Computes a batch's loss, and its gradient into the model's (see px_model_parameters). `flags` is
/// 0 or PX_PASS_INFERENCE. `loss_value` may be NULL, which spares a synchronization.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_loss_and_gradient(
    model: *mut px_model,
    loss: px_loss,
    inputs: *const px_tensor,
    input_count: usize,
    targets: *const px_tensor,
    target_count: usize,
    flags: u64,
    mode: px_write_mode,
    loss_value: Option<&mut MaybeUninit<f64>>,
) -> px_status {
    guard("px_model_loss_and_gradient", || {
        // SAFETY: an array with its count, as documented.
        let data = unsafe { labelled(loss, (inputs, input_count), (targets, target_count)) }?;
        let options = PassOptions { mode: decode("mode", mode)?, phase: phase(flags)? };
        let value = open_model(model)?.loss_and_gradient(
            data.loss,
            data.batch(),
            options,
            loss_value.is_some(),
        )?;
        provide(loss_value, value.unwrap_or(f64::NAN));
        Ok(())
    })
}

/// Like px_model_predict, but in training unless `flags` is PX_PASS_INFERENCE, and keeps what one
/// px_model_backward needs, copies of the inputs included. It ends any earlier forward pass.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_forward(
    model: *mut px_model,
    inputs: *const px_tensor,
    input_count: usize,
    flags: u64,
    outputs: *const px_tensor,
    output_count: usize,
) -> px_status {
    guard("px_model_forward", || {
        // SAFETY: arrays with their counts, as documented.
        let (inputs, outputs) = unsafe {
            (ports("inputs", inputs, input_count)?, ports("outputs", outputs, output_count)?)
        };
        open_model(model)?.forward(&inputs, phase(flags)?, &outputs)
    })
}

/// Takes the gradient of any loss with respect to each output of the last px_model_forward, and
/// computes the model's gradient, to which `mode` applies. Unless `input_count` is 0, it also
/// overwrites the gradient of each input. PX_ERROR_STATE if no forward pass awaits it, or the model
/// has been updated or frozen since. In the precision f16, a pass that overflows is repeated with a
/// smaller loss scale, as it is in px_model_loss_and_gradient.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_backward(
    model: *mut px_model,
    output_gradients: *const px_tensor,
    output_count: usize,
    mode: px_write_mode,
    input_gradients: *const px_tensor,
    input_count: usize,
) -> px_status {
    guard("px_model_backward", || {
        // SAFETY: arrays with their counts, as documented.
        let (seeds, results) = unsafe {
            (
                ports("output_gradients", output_gradients, output_count)?,
                ports("input_gradients", input_gradients, input_count)?,
            )
        };
        open_model(model)?.backward(&seeds, decode("mode", mode)?, &results)
    })
}

/// Sets whether the model's steps compute most activations a second time in the backward pass, instead of
/// keeping them. That saves memory and costs one more forward pass; the results keep their bits. Default: 0.
/// It does not apply to px_model_forward. Clones keep the setting, and checkpoints do not.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_set_recomputation(
    model: *mut px_model,
    recomputes: px_bool,
) -> px_status {
    guard("px_model_set_recomputation", || {
        open_model(model)?.set_recomputation(boolean("recomputes", recomputes)?)
    })
}

/// px_optimizer_step on the model's gradient and those of its parameters that are not frozen.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_update(model: *mut px_model, optimizer: *mut px_optimizer) -> px_status {
    guard("px_model_update", || open_model(model)?.update(&*open_optimizer(optimizer)?))
}

/// Computes a batch's gradient and updates the model; for L-BFGS, one iteration on that batch.
/// `loss_value`, which may be NULL, gets the loss before the update. A loss or gradient that is
/// not finite is PX_ERROR_DATA, and changes neither the weights nor the running statistics. If all
/// parameters are frozen, it is PX_ERROR_STATE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_train_step(
    model: *mut px_model,
    optimizer: *mut px_optimizer,
    loss: px_loss,
    inputs: *const px_tensor,
    input_count: usize,
    targets: *const px_tensor,
    target_count: usize,
    loss_value: Option<&mut MaybeUninit<f64>>,
) -> px_status {
    guard("px_model_train_step", || {
        // SAFETY: an array with its count, as documented.
        let (model, optimizer, data) = (open_model(model)?, open_optimizer(optimizer)?, unsafe {
            labelled(loss, (inputs, input_count), (targets, target_count))
        }?);
        let value = model.train_step(&optimizer, data.loss, data.batch(), loss_value.is_some())?;
        provide(loss_value, value.unwrap_or(f64::NAN));
        Ok(())
    })
}

fn phase(flags: u64) -> Result<Phase> {
    known_flags("flags", flags, PX_PASS_INFERENCE)?;
    Ok(if flags == 0 { Phase::Training } else { Phase::Inference })
}

/// A loss and the data for it.
pub(super) struct Labelled {
    pub loss: Loss,
    inputs: Tensors,
    targets: Tensors,
}

impl Labelled {
    pub(super) fn batch(&self) -> Batch<'_> {
        Batch { inputs: &self.inputs, targets: &self.targets }
    }
}

pub(super) unsafe fn labelled(
    loss: px_loss,
    (inputs, input_count): (*const px_tensor, usize),
    (targets, target_count): (*const px_tensor, usize),
) -> Result<Labelled> {
    let loss = read_loss(loss, target_count)?;
    // SAFETY: the caller passes arrays with their counts.
    let (inputs, given) = unsafe {
        (ports("inputs", inputs, input_count)?, array("targets", targets, target_count, MAX_PORTS)?)
    };
    let mut targets = Tensors::new();
    for (name, tensor) in loss.target_names().iter().cycle().zip(given) {
        targets.push(operand(name, Some(tensor))?.tensor());
    }
    Ok(Labelled { loss, inputs, targets })
}

pub(super) fn read_loss(loss: px_loss, target_count: usize) -> Result<Loss> {
    let loss: Loss = decode("loss", loss)?;
    let names = loss.target_names();
    ensure!(
        target_count == names.len() || loss == Loss::PerOutput && target_count > 0,
        Argument,
        "target_count is {target_count}, expected {} for this loss: {}",
        names.len(),
        names.join(", ")
    );
    Ok(loss)
}
