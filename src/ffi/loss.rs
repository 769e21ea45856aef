use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::ops::loss::*;

/// The target class that a model's cross entropy ignores, as in PyTorch.
pub const PX_IGNORE_INDEX: i64 = -100;

/// Computes half the sum of `(prediction - target)^2`, divided by the size of the first axis. The
/// loss is 0 if that axis is empty. This differs from PyTorch's default, the mean over all elements:
/// it equals that mean times half the number of elements in a sample.
///
/// `loss` is a single element of any float dtype. `gradient` receives the gradient with respect to
/// `prediction`, and may overwrite `prediction`. Either output may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_mse_loss(
    device: *mut px_device,
    prediction: Option<&px_tensor>,
    target: Option<&px_tensor>,
    loss: Option<&px_tensor>,
    gradient: Option<&px_tensor>,
) -> px_status {
    guard("px_mse_loss", || {
        pointwise_loss(device, Pointwise::SquaredError, [prediction, target, loss, gradient])
    })
}

/// Computes the binary cross entropy between `sigmoid(prediction)` and the probabilities in
/// `target`, averaged over all elements. `loss` and `gradient` work as in px_mse_loss.
#[unsafe(no_mangle)]
pub extern "C" fn px_bce_with_logits(
    device: *mut px_device,
    prediction: Option<&px_tensor>,
    target: Option<&px_tensor>,
    loss: Option<&px_tensor>,
    gradient: Option<&px_tensor>,
) -> px_status {
    guard("px_bce_with_logits", || {
        pointwise_loss(device, Pointwise::BceWithLogits, [prediction, target, loss, gradient])
    })
}

fn pointwise_loss(
    device: *mut px_device,
    kind: Pointwise,
    [prediction, target, loss, gradient]: [Option<&px_tensor>; 4],
) -> Result {
    let held = &mut Holder::default();
    open_device(device)?.run(PointwiseLoss {
        kind,
        prediction: held.operand("prediction", prediction)?,
        target: held.operand("target", target)?,
        loss: held.optional("loss", loss)?,
        gradient: held.optional("gradient", gradient)?,
        gradient_scale: None,
    })
}

/// Computes the softmax over the last axis of `logits` and the negative log-likelihood, in one pass.
/// `targets` holds an integer class for each row. A row whose class is `ignore_index` has a loss and
/// a gradient of 0. Fails with PX_ERROR_DATA if any other class is out of range.
///
/// Each output may be NULL. `loss` is a single element, which receives the mean over the rows that
/// are not ignored, or 0 if all are ignored. `row_losses` has one element per row. Both may have any
/// float dtype. `gradient` receives the gradient of `loss`. Either `probabilities` or `gradient` may
/// overwrite `logits`.
#[unsafe(no_mangle)]
pub extern "C" fn px_cross_entropy(
    device: *mut px_device,
    logits: Option<&px_tensor>,
    targets: Option<&px_tensor>,
    ignore_index: i64,
    loss: Option<&px_tensor>,
    row_losses: Option<&px_tensor>,
    probabilities: Option<&px_tensor>,
    gradient: Option<&px_tensor>,
) -> px_status {
    guard("px_cross_entropy", || {
        let held = &mut Holder::default();
        open_device(device)?.run(CrossEntropy {
            rows: Classified {
                logits: held.operand("logits", logits)?,
                targets: held.operand("targets", targets)?,
                ignore_index,
            },
            loss: held.optional("loss", loss)?,
            row_losses: held.optional("row_losses", row_losses)?,
            probabilities: held.optional("probabilities", probabilities)?,
            gradient: held.optional("gradient", gradient)?,
            gradient_scale: None,
            counted: None,
            correct: None,
        })
    })
}

/// Computes the gradient of `sum(row_gradients * row_losses)` with respect to `logits`, where the
/// row losses are those of px_cross_entropy. `row_gradients` has one value per row, in any float
/// dtype. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_cross_entropy_backward(
    device: *mut px_device,
    logits: Option<&px_tensor>,
    targets: Option<&px_tensor>,
    ignore_index: i64,
    row_gradients: Option<&px_tensor>,
    mode: px_write_mode,
    dlogits: Option<&px_tensor>,
) -> px_status {
    guard("px_cross_entropy_backward", || {
        let held = &mut Holder::default();
        open_device(device)?.run(CrossEntropyBackward {
            rows: Classified {
                logits: held.operand("logits", logits)?,
                targets: held.operand("targets", targets)?,
                ignore_index,
            },
            row_gradients: held.operand("row_gradients", row_gradients)?,
            mode: decode("mode", mode)?,
            dlogits: held.operand("dlogits", dlogits)?,
        })
    })
}
