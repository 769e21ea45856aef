use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::handles::{self, Handle};
use super::operands::operand;

use super::{px_device, px_status, px_tensor};
use crate::base::Result;
use crate::optim::{Group, Method, Optimizer, Settings};

/// An optimization method and its state. An optimizer is bound to the set of parameters that it is
/// first used with.
pub struct px_optimizer;

impl Handle for px_optimizer {
    type Object = Optimizer;
    const KIND: usize = 4;
}

/// An optimization method: a PX_OPTIMIZER_ constant.
pub type px_optimizer_method = u32;

/// Full-batch gradient descent: `v = momentum * v - rate * g; w += v`. A fit uses all rows in each
/// step.
pub const PX_OPTIMIZER_GD: px_optimizer_method = 0;
/// Stochastic gradient descent as in PyTorch: `v = momentum * v + g; w -= rate * v`.
pub const PX_OPTIMIZER_SGD: px_optimizer_method = 1;
/// Adam. The bias correction counts the updates of each parameter separately, so a layer can be
/// unfrozen at any time.
pub const PX_OPTIMIZER_ADAM: px_optimizer_method = 2;
pub const PX_OPTIMIZER_ADAMW: px_optimizer_method = 3;
/// L-BFGS. A line search finds the step size, so the learning rate is ignored, and schedules,
/// clipping, weight decay and accumulation are errors. A fit uses all rows in each step.
pub const PX_OPTIMIZER_LBFGS: px_optimizer_method = 4;

/// The line search of L-BFGS: a PX_LINE_SEARCH_ constant.
pub type px_line_search = u32;

pub const PX_LINE_SEARCH_ARMIJO: px_line_search = 0;
pub const PX_LINE_SEARCH_STRONG_WOLFE: px_line_search = 1;

/// Why a fit, a minimization or a generation ended: a PX_STOPPED_ constant.
pub type px_stop_reason = u32;

/// The call is still running.
pub const PX_STOPPED_NOT_YET: px_stop_reason = 0;
/// The call reached its limit of iterations, epochs or tokens.
pub const PX_STOPPED_ITERATIONS: px_stop_reason = 1;
pub const PX_STOPPED_EVALUATIONS: px_stop_reason = 2;
pub const PX_STOPPED_GRADIENT_TOLERANCE: px_stop_reason = 3;
pub const PX_STOPPED_LOSS_TOLERANCE: px_stop_reason = 4;
/// L-BFGS found no better point, even along the gradient: usually a minimum, to within rounding.
pub const PX_STOPPED_NO_PROGRESS: px_stop_reason = 5;
pub const PX_STOPPED_CALLBACK: px_stop_reason = 6;
/// The model generated an end-of-text token.
pub const PX_STOPPED_END_TOKEN: px_stop_reason = 7;
/// The model's context is full.
pub const PX_STOPPED_CONTEXT: px_stop_reason = 8;
/// The validation loss did not improve for `patience` epochs.
pub const PX_STOPPED_PATIENCE: px_stop_reason = 9;
/// The generated text reached one of the stop strings.
pub const PX_STOPPED_STRING: px_stop_reason = 10;
/// The `stop` flag in the generation's options was set.
pub const PX_STOPPED_REQUEST: px_stop_reason = 11;

/// The options of a new optimizer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_optimizer_options {
    pub struct_size: usize,
    /// The optimization method, which px_optimizer_options_init sets.
    pub method: px_optimizer_method,
    /// The line search of L-BFGS. Default: PX_LINE_SEARCH_ARMIJO.
    pub line_search: px_line_search,
    /// The learning rate, before any schedule. Default: 0.001 for Adam and AdamW, and 0.01
    /// otherwise.
    pub learning_rate: f64,
    /// The momentum of GD and SGD. Default: 0.9.
    pub momentum: f64,
    /// The decay rate of the first moment in Adam and AdamW. Default: 0.9.
    pub beta1: f64,
    /// The decay rate of the second moment in Adam and AdamW. Default: 0.999.
    pub beta2: f64,
    /// The term that Adam and AdamW add to the denominator. Default: 1e-8.
    pub eps: f64,
    /// The weight decay. AdamW shrinks the weights by the fraction `rate * weight_decay`, and the
    /// other methods add `weight_decay * w` to the gradient. Default: 0.01 for AdamW, and 0
    /// otherwise.
    pub weight_decay: f64,
    /// A gradient with a larger norm is scaled down to this norm. A value of 0 turns clipping off.
    /// Default: 0.
    pub max_gradient_norm: f64,
    /// The number of gradients that are averaged for each update. A model's gradients are weighted
    /// by their number of rows, or of targets that are not ignored, so the update equals that of one
    /// large batch. Default: 1.
    pub accumulation_steps: u64,
    /// The number of updates in the linear warm-up. Update `t`, counted from 1, uses the fraction
    /// `t / warmup_steps` of the learning rate, until that fraction reaches 1. Default: 0.
    pub warmup_steps: u64,
    /// The number of updates, after the warm-up, over which the learning rate falls along a cosine
    /// to `min_learning_rate`, where it then stays. A value of 0 turns this schedule off. Once a
    /// schedule has brought the rate to 0, any further fit, minimization or training step of a model
    /// fails with PX_ERROR_STATE. Default: 0.
    pub cosine_steps: u64,
    /// The learning rate at the end of the cosine schedule. Default: 0.
    pub min_learning_rate: f64,
    /// The number of epochs between multiplications of the learning rate by `decay_factor`. A value
    /// of 0 turns this schedule off. Default: 0.
    pub decay_epochs: u64,
    /// The factor by which the learning rate is multiplied every `decay_epochs` epochs.
    /// Default: 0.1.
    pub decay_factor: f64,
    /// The number of correction pairs that L-BFGS keeps, from 1 to 1024. Default: 16.
    pub history_size: u64,
}

/// The progress of an optimizer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_optimizer_summary {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    /// The number of updates applied.
    pub steps: u64,
    /// The number of epochs finished.
    pub epochs: u64,
    /// The learning rate of the next update, with the schedules applied.
    pub learning_rate: f64,
}

growable!(px_optimizer_options: 128, px_optimizer_summary: 32);

/// Fills `options` with `method` and that method's default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_optimizer_options_init(
    options: *mut px_optimizer_options,
    size: usize,
    method: px_optimizer_method,
) -> px_status {
    guard("px_optimizer_options_init", || {
        let defaults = defaults(decode("method", method)?);
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, defaults) }
    })
}

/// Creates an optimizer on `device`. If `options` is NULL, the method is Adam. Free the optimizer
/// with px_optimizer_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_optimizer_create(
    device: *mut px_device,
    options: *const px_optimizer_options,
    out: Option<&mut MaybeUninit<*mut px_optimizer>>,
) -> px_status {
    guard("px_optimizer_create", || {
        // SAFETY: a struct, as documented. Fields that it lacks take the defaults of its method.
        let options = unsafe {
            let method = read_struct("options", options, defaults(Method::Adam))?.method;
            read_struct("options", options, defaults(decode("method", method)?))?
        };
        produce("out", out, || {
            handles::insert(Optimizer::new(open_device(device)?, options.decode()?)?)
        })
    })
}

/// Frees an optimizer.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_free(optimizer: *mut px_optimizer) -> px_status {
    guard("px_optimizer_free", || handles::free("optimizer", optimizer))
}

/// Updates `parameters`, a float tensor of any shape, from `gradient` in one pass. With gradient
/// accumulation, only one call in `accumulation_steps` applies an update. Half-precision parameters
/// get an f32 master copy, so that small updates are not lost. For a model, use px_model_update,
/// which also respects frozen parameters.
///
/// Fails with PX_ERROR_DATA, and changes nothing, if the gradient is not finite. Fails with
/// PX_ERROR_UNSUPPORTED for L-BFGS.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_step(
    optimizer: *mut px_optimizer,
    gradient: Option<&px_tensor>,
    parameters: Option<&px_tensor>,
) -> px_status {
    guard("px_optimizer_step", || {
        let (optimizer, gradient, parameters) = (
            open_optimizer(optimizer)?,
            operand("gradient", gradient)?,
            operand("parameters", parameters)?,
        );
        optimizer.change(|state| state.step_whole(&parameters, &gradient))
    })
}

/// Counts one epoch for the `decay_epochs` schedule. Call it in your own training loop. A fit counts
/// its epochs automatically, and a minimization counts each iteration as an epoch.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_end_epoch(optimizer: *mut px_optimizer) -> px_status {
    guard("px_optimizer_end_epoch", || {
        open_optimizer(optimizer)?.change(|state| {
            state.end_epoch();
            Ok(())
        })
    })
}

/// Sets the base learning rate to `learning_rate`. The schedules still apply on top of it. A fit's
/// callback may call this function.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_set_learning_rate(
    optimizer: *mut px_optimizer,
    learning_rate: f64,
) -> px_status {
    guard("px_optimizer_set_learning_rate", || {
        open_optimizer(optimizer)?.state.take(|state| state.set_learning_rate(learning_rate))
    })
}

/// Defines a parameter group: the model's parameters that match `pattern` get their own learning
/// rate and `weight_decay`. Their learning rate is the optimizer's scheduled rate times
/// `rate_factor`. The pattern must match whole dot-separated parts of a name, and `*` matches any
/// text. Examples are "bias", "classifier", "encoder.layer.0" and "*norm*". If several patterns
/// match a parameter, the one that was set last applies. An optimizer can have up to 1024 groups.
///
/// If a pattern matches no parameter, the next step or fit fails with PX_ERROR_NOT_FOUND before it
/// changes anything. Groups rely on a model's parameter names, so px_optimizer_step and
/// px_optimizer_minimize reject them. L-BFGS rejects them too. Checkpoints keep the groups.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_optimizer_set_group(
    optimizer: *mut px_optimizer,
    pattern: *const c_char,
    rate_factor: f64,
    weight_decay: f64,
) -> px_status {
    guard("px_optimizer_set_group", || {
        // SAFETY: a string, as documented.
        let pattern = unsafe { text("pattern", pattern) }?;
        let group = Group::new(pattern, rate_factor, weight_decay)?;
        open_optimizer(optimizer)?.change(|state| state.set_group(group))
    })
}

/// Removes all parameter groups, so that every parameter uses the optimizer's learning rate and
/// weight decay again.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_clear_groups(optimizer: *mut px_optimizer) -> px_status {
    guard("px_optimizer_clear_groups", || {
        open_optimizer(optimizer)?.change(|state| {
            state.clear_groups();
            Ok(())
        })
    })
}

/// Clears the optimizer's state and counters, so that it can be used with other parameters or
/// objectives. Its options and parameter groups are kept.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_reset(optimizer: *mut px_optimizer) -> px_status {
    guard("px_optimizer_reset", || {
        open_optimizer(optimizer)?.change(|state| {
            state.reset();
            Ok(())
        })
    })
}

/// Returns the optimizer's progress. The counters cover all calls, including those made before the
/// optimizer was saved and loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_optimizer_summarize(
    optimizer: *mut px_optimizer,
    out: *mut px_optimizer_summary,
) -> px_status {
    guard("px_optimizer_summarize", || {
        // SAFETY: a struct with its size set, as documented.
        let out = unsafe { StructOut::new("out", out) }?;
        open_optimizer(optimizer)?.state.take(|state| {
            state.settle()?;
            out.write(px_optimizer_summary {
                struct_size: 0,
                steps: state.progress.steps,
                epochs: state.progress.epochs,
                learning_rate: state.rate(),
            });
            Ok(())
        })
    })
}

pub(super) fn open_optimizer(optimizer: *mut px_optimizer) -> Result<Arc<Optimizer>> {
    handles::get("optimizer", optimizer)
}

fn defaults(method: Method) -> px_optimizer_options {
    px_optimizer_options {
        struct_size: 0,
        method: method as px_optimizer_method,
        line_search: PX_LINE_SEARCH_ARMIJO,
        learning_rate: if matches!(method, Method::Adam | Method::AdamW) { 0.001 } else { 0.01 },
        momentum: 0.9,
        beta1: 0.9,
        beta2: 0.999,
        eps: 1e-8,
        weight_decay: if method == Method::AdamW { 0.01 } else { 0.0 },
        max_gradient_norm: 0.0,
        accumulation_steps: 1,
        warmup_steps: 0,
        cosine_steps: 0,
        min_learning_rate: 0.0,
        decay_epochs: 0,
        decay_factor: 0.1,
        history_size: 16,
    }
}

impl px_optimizer_options {
    fn decode(&self) -> Result<Settings> {
        Ok(Settings {
            method: decode("method", self.method)?,
            learning_rate: self.learning_rate,
            momentum: self.momentum,
            beta1: self.beta1,
            beta2: self.beta2,
            eps: self.eps,
            weight_decay: self.weight_decay,
            max_gradient_norm: self.max_gradient_norm,
            accumulation_steps: self.accumulation_steps,
            warmup_steps: self.warmup_steps,
            cosine_steps: self.cosine_steps,
            min_learning_rate: self.min_learning_rate,
            decay_epochs: self.decay_epochs,
            decay_factor: self.decay_factor,
            history_size: self.history_size as usize,
            line_search: decode("line_search", self.line_search)?,
        })
    }
}
