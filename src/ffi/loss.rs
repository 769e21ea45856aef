use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::ops::loss::*;

/// The class that models leave out of the cross entropy, as in PyTorch.
pub const PX_IGNORE_INDEX: i64 = -100;

/// Half the sum of `(prediction - target)^2`, divided by the extent of the first axis; 0 if that
/// is empty. This is not PyTorch's default, the mean over all elements: it is that times half the
/// number of elements in a sample. `loss` is a single element of any float dtype. `gradient`, with respect to the
/// prediction, may replace it in place. Either output may be NULL.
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

/// The binary cross entropy of `sigmoid(prediction)` against probabilities in `target`, as a mean
/// over all elements. The outputs are those of px_mse_loss.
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

/// Softmax over the last axis of `logits` and the negative log-likelihood, in one pass. `targets`
/// holds an integer class for each row. A row whose class is `ignore_index` has loss and gradient
/// 0; any other class out of range is PX_ERROR_DATA.
///
/// Each output may be NULL. `loss` is a single element, the mean over the rows that count or 0 if
/// none does, and `row_losses` has one per row, both in any float dtype. `probabilities` or
/// `gradient`, which is that of `loss`, may replace the logits in place.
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

/// The gradient of `sum(row_gradients * row_losses)` of px_cross_entropy. `row_gradients` has one
/// value per row, in any float dtype. In place.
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
