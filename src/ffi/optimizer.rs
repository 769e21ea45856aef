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

/// A method and its state, for the one set of parameters that it is first used with.
pub struct px_optimizer;

impl Handle for px_optimizer {
    type Object = Optimizer;
    const KIND: usize = 4;
}

/// A PX_OPTIMIZER_ constant.
pub type px_optimizer_method = u32;

/// `v = momentum * v - rate * g; w += v`. A fit gives it all rows in each step.
pub const PX_OPTIMIZER_GD: px_optimizer_method = 0;
/// `v = momentum * v + g; w -= rate * v`, as in PyTorch.
pub const PX_OPTIMIZER_SGD: px_optimizer_method = 1;
/// Its bias correction counts each parameter's own updates, so a layer can be unfrozen at any time.
pub const PX_OPTIMIZER_ADAM: px_optimizer_method = 2;
pub const PX_OPTIMIZER_ADAMW: px_optimizer_method = 3;
/// It finds its steps by a line search, so it ignores the rate and refuses schedules, clipping,
/// decay and accumulation. A fit gives it all rows in each step.
pub const PX_OPTIMIZER_LBFGS: px_optimizer_method = 4;

/// A PX_LINE_SEARCH_ constant.
pub type px_line_search = u32;

pub const PX_LINE_SEARCH_ARMIJO: px_line_search = 0;
pub const PX_LINE_SEARCH_STRONG_WOLFE: px_line_search = 1;

/// A PX_STOPPED_ constant: why a fit, a minimization or a generation ended.
pub type px_stop_reason = u32;

/// It is still running.
pub const PX_STOPPED_NOT_YET: px_stop_reason = 0;
/// It ran all its iterations or epochs, or made all its tokens.
pub const PX_STOPPED_ITERATIONS: px_stop_reason = 1;
pub const PX_STOPPED_EVALUATIONS: px_stop_reason = 2;
pub const PX_STOPPED_GRADIENT_TOLERANCE: px_stop_reason = 3;
pub const PX_STOPPED_LOSS_TOLERANCE: px_stop_reason = 4;
/// L-BFGS found no better point, even along the gradient: usually a minimum, to within rounding.
pub const PX_STOPPED_NO_PROGRESS: px_stop_reason = 5;
pub const PX_STOPPED_CALLBACK: px_stop_reason = 6;
/// It made one of the tokens that end a text.
pub const PX_STOPPED_END_TOKEN: px_stop_reason = 7;
/// The model's context is full.
pub const PX_STOPPED_CONTEXT: px_stop_reason = 8;
/// The validation loss did not improve for `patience` epochs.
pub const PX_STOPPED_PATIENCE: px_stop_reason = 9;
/// The generated text reached one of the stop strings.
pub const PX_STOPPED_STRING: px_stop_reason = 10;
/// The flag `stop` of the generation's options was set.
pub const PX_STOPPED_REQUEST: px_stop_reason = 11;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_optimizer_options {
    pub struct_size: usize,
    pub method: px_optimizer_method,
    /// Of L-BFGS; Armijo by default.
    pub line_search: px_line_search,
    /// 0.001 for Adam and AdamW, and otherwise 0.01.
    pub learning_rate: f64,
    /// Of GD and SGD; 0.9.
    pub momentum: f64,
    /// Of Adam and AdamW; 0.9, 0.999 and 1e-8.
    pub beta1: f64,
    pub beta2: f64,
    pub eps: f64,
    /// AdamW shrinks the weights by `rate * weight_decay`, 0.01 by default. The others add
    /// `weight_decay * w` to the gradient, 0 by default.
    pub weight_decay: f64,
    /// A longer gradient is scaled down to this norm. 0, the default, never clips.
    pub max_gradient_norm: f64,
    /// The number of gradients that are averaged for each update. Default: 1. A model's gradients are
    /// weighted by their rows, or by their targets that are not ignored, so the update is that of one
    /// large batch.
    pub accumulation_steps: u64,
    /// Update `t`, from 1, has `t / warmup_steps` of the rate until that is all of it; 0.
    pub warmup_steps: u64,
    /// After the warm-up, the rate falls along a cosine to `min_learning_rate` in so many updates,
    /// and stays there. 0, the default, keeps it. Once a schedule has brought the rate to 0, a further
    /// fit, minimization or step of a model is PX_ERROR_STATE.
    pub cosine_steps: u64,
    pub min_learning_rate: f64,
    /// After every so many epochs the rate is multiplied by `decay_factor`; 0 (never) and 0.1.
    pub decay_epochs: u64,
    pub decay_factor: f64,
    /// The pairs that L-BFGS keeps, 1 to 1024; 16.
    pub history_size: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_optimizer_summary {
    /// Set by the caller.
    pub struct_size: usize,
    /// Updates applied.
    pub steps: u64,
    pub epochs: u64,
    /// Of the next update, with the schedules applied.
    pub learning_rate: f64,
}

growable!(px_optimizer_options: 128, px_optimizer_summary: 32);

/// Sets the method and its defaults. `size` is `sizeof *options`.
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

/// Makes an optimizer; NULL options give Adam. Free it with px_optimizer_free.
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

/// Frees the optimizer.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_free(optimizer: *mut px_optimizer) -> px_status {
    guard("px_optimizer_free", || handles::free("optimizer", optimizer))
}

/// Updates float `parameters`, of any shape, from their gradient in one pass; with accumulation,
/// only every so many calls. A gradient that is not finite is PX_ERROR_DATA and changes nothing.
/// Parameters of a half type get a master copy in f32, in which small updates add up.
/// L-BFGS is PX_ERROR_UNSUPPORTED. For a model, px_model_update also heeds what is frozen.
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

/// Counts an epoch for `decay_epochs`, in a loop of the caller's own. A fit does this itself, and a
/// minimization for each iteration.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_end_epoch(optimizer: *mut px_optimizer) -> px_status {
    guard("px_optimizer_end_epoch", || {
        open_optimizer(optimizer)?.change(|state| {
            state.end_epoch();
            Ok(())
        })
    })
}

/// Replaces `learning_rate`, to which the schedules still apply. A fit's callback may call it.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_set_learning_rate(
    optimizer: *mut px_optimizer,
    learning_rate: f64,
) -> px_status {
    guard("px_optimizer_set_learning_rate", || {
        open_optimizer(optimizer)?.state.take(|state| state.set_learning_rate(learning_rate))
    })
}

/// Gives the model's parameters that `pattern` names their own learning rate and weight decay. Their rate is
/// the optimizer's, with its schedules, times `rate_factor`. The pattern must match whole parts of a name
/// between its dots, and `*` stands for any text: "bias", "classifier", "encoder.layer.0" and "*norm*" are
/// patterns. Where several match, the one that was set last counts. There may be 1024 groups.
///
/// A pattern that matches no parameter makes the next step or fit fail with PX_ERROR_NOT_FOUND, before
/// anything changes. Groups need the names of a model, so px_optimizer_step and px_optimizer_minimize refuse
/// them, and so does L-BFGS. Checkpoints keep them.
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

/// Removes all groups, so that every parameter has the optimizer's own rate and weight decay again.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_clear_groups(optimizer: *mut px_optimizer) -> px_status {
    guard("px_optimizer_clear_groups", || {
        open_optimizer(optimizer)?.change(|state| {
            state.clear_groups();
            Ok(())
        })
    })
}

/// Forgets all state and counts, so that the optimizer can serve other parameters or objectives. Its options
/// and groups stay.
#[unsafe(no_mangle)]
pub extern "C" fn px_optimizer_reset(optimizer: *mut px_optimizer) -> px_status {
    guard("px_optimizer_reset", || {
        open_optimizer(optimizer)?.change(|state| {
            state.reset();
            Ok(())
        })
    })
}

/// Reports how far the optimizer has come, counting all calls, and those before a checkpoint too.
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
