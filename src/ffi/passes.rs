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

/// A loss function: a PX_LOSS_ constant. The loss applies to the model's first output that holds
/// floats, and takes one target tensor unless its description says otherwise.
/// px_model_set_loss_options sets its options.
pub type px_loss = u32;

/// The loss of px_mse_loss: half the sum of each sample's squared errors, averaged over the batch.
/// PyTorch's mse_loss averages over all elements instead. The targets may have any dtype. They have
/// the output's shape, but may omit a last axis of size 1.
pub const PX_LOSS_MSE: px_loss = 0;
/// The loss of px_cross_entropy, on logits. The targets are integer classes or PX_IGNORE_INDEX. The
/// classes lie along the output's last axis, unless the output consists of images, as a
/// convolution's does. In that case the classes are the channels, and the targets have shape
/// (batch, height, width). Float targets with the output's shape are class probabilities.
pub const PX_LOSS_CROSS_ENTROPY: px_loss = 1;
/// The loss of px_bce_with_logits, with targets as for PX_LOSS_MSE.
pub const PX_LOSS_BCE_WITH_LOGITS: px_loss = 2;
/// The loss of px_dqn_loss. It takes two target tensors: the actions, and the targets for their
/// Q-values. For this loss, PX_LOSS_POLICY_GRADIENT and PX_LOSS_PPO, each target tensor has one
/// element per row of the output, and px_model_set_rl_loss_options sets the options.
pub const PX_LOSS_DQN: px_loss = 3;
/// The loss of px_policy_gradient_loss. It takes two target tensors: the actions and the returns.
pub const PX_LOSS_POLICY_GRADIENT: px_loss = 4;
/// The loss of px_ppo_loss. It takes three target tensors: the actions, the advantages and the old
/// log-probabilities.
pub const PX_LOSS_PPO: px_loss = 5;
/// The mean absolute error over all elements, with targets as for PX_LOSS_MSE.
pub const PX_LOSS_L1: px_loss = 6;
/// PyTorch's huber_loss, averaged over all elements, with targets as for PX_LOSS_MSE.
pub const PX_LOSS_HUBER: px_loss = 7;
/// The weighted sum of the losses set with px_model_set_output_loss. It takes one target tensor for
/// each output that has a loss, in the order of the outputs. The reported accuracy is that of the
/// first such output.
pub const PX_LOSS_PER_OUTPUT: px_loss = 8;

/// A flag of passes that compute gradients: layers behave as in a prediction, so dropout is off and
/// batch norm uses its running statistics.
pub const PX_PASS_INFERENCE: u64 = 1;

/// The result of px_model_evaluate.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_evaluation {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    pub loss: f64,
    /// For the cross entropy, the fraction of rows whose largest logit is the target class, not
    /// counting ignored rows. It is NaN for other losses.
    pub accuracy: f64,
}

growable!(px_evaluation: 24);

/// Runs the model in inference mode on a batch of any size, and writes every output. `outputs` may
/// have any float dtype, and px_model_infer_shapes gives their shapes. All tensors are on the
/// model's device, and have the batch as their first axis. The first call with a given shape
/// compiles an execution plan. Later calls with that shape allocate no tensors or workspace.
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

/// Computes the model's loss and accuracy on `inputs` and `targets`, without changing the model. The
/// data may have any number of rows. They are processed in batches of limited size, unless the loss
/// normalizes advantages over all rows.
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

/// Computes the loss on a batch, and its gradient with respect to the model's parameters. The
/// gradient is stored in the model according to `mode`, and px_model_parameters gives access to it.
/// `flags` is 0 or PX_PASS_INFERENCE. `loss_value` receives the loss, and may be NULL to avoid a
/// synchronization.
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

/// Runs a forward pass, and keeps what one call of px_model_backward needs, including copies of the
/// inputs. `inputs` and `outputs` work as in px_model_predict. The pass runs in training mode unless
/// `flags` is PX_PASS_INFERENCE. Any earlier forward pass is discarded.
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

/// Runs the backward pass for the last call of px_model_forward. `output_gradients` holds the
/// gradient of any loss with respect to each output. The gradient of the parameters is stored in the
/// model according to `mode`. Unless `input_gradients` is empty, the call also overwrites its
/// tensors with the gradient of each input. With f16 precision, a pass that overflows is repeated
/// with a smaller loss scale, as in px_model_loss_and_gradient.
///
/// Fails with PX_ERROR_STATE if no forward pass is pending, or if the model has been updated or
/// frozen since that pass.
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

/// Sets whether training steps recompute most activations in the backward pass instead of keeping
/// them, which is also known as gradient checkpointing. This saves memory at the cost of one more
/// forward pass, and the results are bit-identical. It is off by default, and does not apply to
/// px_model_forward. Clones keep the setting, but checkpoints do not.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_set_recompute(model: *mut px_model, recompute: px_bool) -> px_status {
    guard("px_model_set_recompute", || {
        open_model(model)?.set_recomputation(boolean("recompute", recompute)?)
    })
}

/// Updates the model's parameters from its stored gradient, as px_optimizer_step does with
/// `optimizer`. Frozen parameters are left unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_update(model: *mut px_model, optimizer: *mut px_optimizer) -> px_status {
    guard("px_model_update", || open_model(model)?.update(&*open_optimizer(optimizer)?))
}

/// Runs one training step: it computes the gradient on a batch, and updates the model with
/// `optimizer`. With L-BFGS, the step is one iteration on that batch. `loss_value`, which may be
/// NULL, receives the loss before the update.
///
/// Fails with PX_ERROR_DATA if the loss or the gradient is not finite, and then changes neither the
/// weights nor the running statistics. Fails with PX_ERROR_STATE if all parameters are frozen.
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
