//! The options of a model's losses.

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::{px_loss, px_model, px_status};
use crate::base::{Result, ensure, reserve};
use crate::graph::{LossOptions, OutputLoss};

/// A checkpoint's description must be able to hold them.
const MAX_CLASS_WEIGHTS: usize = 1 << 19;

/// How the terms of a loss are reduced to one number: a PX_REDUCTION_ constant.
pub type px_reduction = u32;

/// The mean, except that PX_LOSS_MSE is half the sum of each sample's squared errors, averaged over
/// the batch.
pub const PX_REDUCTION_DEFAULT: px_reduction = 0;
/// The mean as PyTorch computes it, also for PX_LOSS_MSE.
pub const PX_REDUCTION_MEAN: px_reduction = 1;
/// The sum over the batch, as in PyTorch. An evaluation returns the sum over all its rows. A fit
/// reports the mean of its batches' sums. Gradients are still averaged across accumulation steps and
/// across ranks.
pub const PX_REDUCTION_SUM: px_reduction = 2;

/// The options of a loss. Setting an option that does not apply to the loss is an error when the
/// loss is used.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_loss_options {
    pub struct_size: usize,
    /// How the terms of the loss are reduced to one number. Default: PX_REDUCTION_DEFAULT.
    pub reduction: px_reduction,
    /// Reserved. Must be 0.
    pub reserved: u32,
    /// A weight for each class, like PyTorch's `weight`. The mean of a cross entropy with integer
    /// targets is then divided by the sum of the targets' weights. For PX_LOSS_BCE_WITH_LOGITS,
    /// there is a weight for each label. Default: none.
    pub class_weights: *const f64,
    pub class_weight_count: usize,
    /// The fraction of each cross entropy target that is spread evenly over all classes. Default: 0.
    pub label_smoothing: f64,
    /// The weight of the positive examples in PX_LOSS_BCE_WITH_LOGITS, like PyTorch's `pos_weight`.
    /// Default: 1.
    pub positive_weight: f64,
    /// A weight of the positive examples for each label, which is multiplied by `positive_weight`.
    /// Default: none.
    pub positive_weights: *const f64,
    pub positive_weight_count: usize,
    /// The error at which PX_LOSS_HUBER changes from quadratic to linear. Default: 1.
    pub huber_delta: f64,
}

const DEFAULTS: px_loss_options = px_loss_options {
    struct_size: 0,
    reduction: PX_REDUCTION_DEFAULT,
    reserved: 0,
    class_weights: std::ptr::null(),
    class_weight_count: 0,
    label_smoothing: 0.0,
    positive_weight: 1.0,
    positive_weights: std::ptr::null(),
    positive_weight_count: 0,
    huber_delta: 1.0,
};

growable!(px_loss_options: 72);

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_loss_options_init(
    options: *mut px_loss_options,
    size: usize,
) -> px_status {
    guard("px_loss_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Sets the options of the loss on the model's first output that holds floats, for training and for
/// evaluation. Passing NULL restores the defaults. The arrays in the options are copied. Clones and
/// checkpoints keep the options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_set_loss_options(
    model: *mut px_model,
    options: *const px_loss_options,
) -> px_status {
    guard("px_model_set_loss_options", || {
        // SAFETY: a struct, as documented.
        let options = unsafe { read_options(options) }?;
        open_model(model)?.change_losses(|losses| losses.options = options)
    })
}

/// Sets the `loss`, its `weight` and its options for the output at `index`. PX_LOSS_PER_OUTPUT is
/// the weighted sum of these losses. A `weight` of 0 removes the output's loss, so that the output
/// takes no targets. Clones and checkpoints keep the losses. Fails with PX_ERROR_UNSUPPORTED for the
/// reinforcement learning losses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_set_output_loss(
    model: *mut px_model,
    index: usize,
    loss: px_loss,
    weight: f64,
    options: *const px_loss_options,
) -> px_status {
    guard("px_model_set_output_loss", || {
        // SAFETY: a struct, as documented.
        let (model, options) = (open_model(model)?, unsafe { read_options(options) }?);
        let term = OutputLoss { output: index, loss: decode("loss", loss)?, weight, options };
        let count = model.inspect(|graph| Ok(graph.outputs().len()))?;
        ensure!(
            index < count || weight == 0.0,
            Argument,
            "index is {index}, but the model has {count} outputs"
        );
        model.change_losses(|losses| {
            losses.outputs.retain(|own| own.output != index);
            losses.outputs.extend((weight != 0.0).then_some(term));
            losses.outputs.sort_by_key(|own| own.output);
        })
    })
}

unsafe fn read_options(options: *const px_loss_options) -> Result<LossOptions> {
    // SAFETY: the caller passes NULL or a struct.
    let options = unsafe { read_struct("options", options, DEFAULTS) }?;
    known_flags("reserved", options.reserved.into(), 0)?;
    let copy = |name: &str, first: *const f64, count: usize| {
        // SAFETY: the struct holds arrays with their counts.
        let (given, mut weights) =
            (unsafe { array(name, first, count, MAX_CLASS_WEIGHTS) }?, Vec::new());
        reserve(&mut weights, count)?;
        weights.extend_from_slice(given);
        Result::Ok(weights)
    };
    Ok(LossOptions {
        reduction: decode("reduction", options.reduction)?,
        class_weights: copy("class_weights", options.class_weights, options.class_weight_count)?,
        label_smoothing: options.label_smoothing,
        positive_weight: options.positive_weight,
        positive_weights: copy(
            "positive_weights",
            options.positive_weights,
            options.positive_weight_count,
        )?,
        huber_delta: options.huber_delta,
    })
}
