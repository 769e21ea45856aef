//! A model's life and its parameters.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::sync::Arc;

use once_cell::sync::OnceCell;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::handles::{self, Handle, Lent};
use super::rl::{px_rl_loss_options, read_loss_settings};
use super::tensor::{describe, lend};
use super::{PX_DTYPE_F32, px_bool, px_buffer, px_device, px_dtype, px_status, px_tensor};
use crate::base::{Result, ensure};

use crate::memory::Tensor;
use crate::model::Model;

/// A graph of layers and its parameters, on one device. Add the layers first: the first call that
/// needs the parameters draws them and fixes the graph. Any thread may use it; calls take turns.
pub struct px_model;

impl Handle for px_model {
    type Object = OpenModel;
    const KIND: usize = 3;
}

/// A model, and what it has lent to the host for as long as it lives.
pub(super) struct OpenModel {
    model: Model,
    /// Of the parameters and of the gradient.
    buffers: [OnceCell<Lent<px_buffer>>; 2],
    names: OnceCell<Vec<CString>>,
}

impl std::ops::Deref for OpenModel {
    type Target = Model;

    fn deref(&self) -> &Model {
        &self.model
    }
}

/// A PX_PRECISION_ constant: how a model computes. All but the first need parameters of f32, which
/// stay f32, as their gradient does.
pub type px_precision = u32;

/// In the model's own dtype.
pub const PX_PRECISION_FULL: px_precision = 0;
/// Dense layers and convolutions multiply as with PX_MATH_TF32.
pub const PX_PRECISION_TF32: px_precision = 1;
/// Activations are bf16, and so is a working copy of the parameters, which is renewed when they
/// may have changed. Sums are f32, and custom ops get f32.
pub const PX_PRECISION_BF16: px_precision = 2;
/// The same with f16. Gradients are computed for the loss times a scale, and divided by it again.
/// An update whose gradient overflowed is skipped and halves the scale, which starts at 65536 and
/// doubles after 2000 good updates.
pub const PX_PRECISION_F16: px_precision = 3;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_model_options {
    pub struct_size: usize,
    /// Of the initial weights, the shuffling and the dropout masks. 0 by default.
    pub seed: u64,
    /// The float dtype of the parameters, and of the activations unless `precision` says otherwise;
    /// f32 by default.
    pub dtype: px_dtype,
    /// PX_PRECISION_FULL by default.
    pub precision: px_precision,
}

const DEFAULTS: px_model_options =
    px_model_options { struct_size: 0, seed: 0, dtype: PX_DTYPE_F32, precision: PX_PRECISION_FULL };

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_model_summary {
    /// Set by the caller.
    pub struct_size: usize,
    pub dtype: px_dtype,
    pub precision: px_precision,
    pub input_count: usize,
    pub output_count: usize,
    /// The named tensors, which px_model_parameter_name lists.
    pub parameter_count: usize,
    /// Their elements: the length of the flat vector.
    pub weight_count: usize,

    /// One for each new kind of pass and set of shapes, and again for one that was dropped.
    pub plans_compiled: u64,
    /// The present scale of PX_PRECISION_F16, or else 1; and the updates that it has skipped.
    pub loss_scale: f64,
    pub skipped_steps: u64,
}

growable!(px_model_options: 24, px_model_summary: 72);

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_options_init(
    options: *mut px_model_options,
    size: usize,
) -> px_status {
    guard("px_model_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Makes a model without layers. Free it with px_model_free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_create(
    device: *mut px_device,
    options: *const px_model_options,
    out: Option<&mut MaybeUninit<*mut px_model>>,
) -> px_status {
    guard("px_model_create", || {
        // SAFETY: a struct, as documented.
        let options = unsafe { read_struct("options", options, DEFAULTS) }?;
        produce("out", out, || {
            let model =
                Model::new(open_device(device)?, decode("dtype", options.dtype)?, options.seed)?;
            model.set_precision(decode("precision", options.precision)?)?;
            give_model(model)
        })
    })
}

/// Changes how the model computes from now on. It ends a forward pass that awaits its backward pass.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_set_precision(
    model: *mut px_model,
    precision: px_precision,
) -> px_status {
    guard("px_model_set_precision", || {
        open_model(model)?.set_precision(decode("precision", precision)?)
    })
}

/// Frees the model, and with it the views and names of its parameters.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_free(model: *mut px_model) -> px_status {
    guard("px_model_free", || handles::free("model", model))
}

/// Makes an independent copy on any device, with the same parameters and random state.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_clone(
    model: *mut px_model,
    device: *mut px_device,
    out: Option<&mut MaybeUninit<*mut px_model>>,
) -> px_status {
    guard("px_model_clone", || {
        produce("out", out, || give_model(open_model(model)?.clone_to(&open_device(device)?)?))
    })
}

/// Gives `model` the parameters of `source`, which has the same shapes on any device, in any dtype
/// and perhaps in a fit. No prediction or step of either sees half of the copy.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_copy_parameters(
    model: *mut px_model,
    source: *mut px_model,
) -> px_status {
    guard("px_model_copy_parameters", || {
        open_model(model)?.copy_parameters_from(&handles::get("source", source)?.model)
    })
}

/// px_polyak_blend on all parameters, running statistics and frozen ones included: it moves a target
/// network toward `source`, which has the same shapes on the same device. No prediction or step of
/// either sees half of it.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_polyak_blend(
    model: *mut px_model,
    source: *mut px_model,
    tau: f64,
) -> px_status {
    guard("px_model_polyak_blend", || {
        open_model(model)?.blend_parameters_from(&handles::get("source", source)?.model, tau)
    })
}

/// Sets the options of PX_LOSS_DQN, PX_LOSS_POLICY_GRADIENT and PX_LOSS_PPO; NULL restores the defaults.
/// Clones and checkpoints keep them, and a change between steps compiles no plan.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_set_rl_loss_options(
    model: *mut px_model,
    options: *const px_rl_loss_options,
) -> px_status {
    guard("px_model_set_rl_loss_options", || {
        // SAFETY: a struct, as documented.
        open_model(model)?.set_loss_settings(unsafe { read_loss_settings(options) }?)
    })
}

/// Counts what the model has so far.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_summarize(
    model: *mut px_model,
    out: *mut px_model_summary,
) -> px_status {
    guard("px_model_summarize", || {
        // SAFETY: a struct with its size set, as documented.
        let out = unsafe { StructOut::new("out", out) }?;
        let model = open_model(model)?;
        let activity = model.activity()?;
        let summary = model.inspect(|graph| {
            Ok(px_model_summary {
                struct_size: 0,
                dtype: graph.dtype() as px_dtype,
                input_count: graph.inputs().len(),
                output_count: graph.outputs().len(),
                parameter_count: graph.parameters().len(),
                weight_count: graph.parameter_count(),
                precision: graph.precision() as px_precision,

                plans_compiled: activity.plans_compiled,
                loss_scale: activity.loss_scale,
                skipped_steps: activity.skipped_steps,
            })
        });
        summary.map(|summary| out.write(summary))
    })
}

/// Views a parameter and its gradient, such as "hidden.weight" of shape (units, inputs); either
/// output may be NULL. With a NULL name, views the flat vectors of all parameters, end to end in
/// the order of their layers. The views may be read and written between other calls on the model.
/// Their buffers are the model's: do not free them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_parameters(
    model: *mut px_model,
    name: *const c_char,
    values: Option<&mut MaybeUninit<px_tensor>>,
    gradient: Option<&mut MaybeUninit<px_tensor>>,
) -> px_status {
    guard("px_model_parameters", || {
        // SAFETY: a string or NULL, as documented.
        let (model, name) = (open_model(model)?, unsafe { optional_text("name", name) }?);
        let (own_values, own_gradient) = model.parameters(name, gradient.is_some())?;
        let lent_values = model.lend(0, &own_values)?;
        if let Some(own) = own_gradient {
            provide(gradient, model.lend(1, &own)?);
        }
        provide(values, lent_values);
        Ok(())
    })
}

/// The name of a parameter, counted in the order of the flat vector. It lasts as long as the model.
/// Like px_model_parameters, this fixes the graph.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_parameter_name(
    model: *mut px_model,
    index: usize,
    out: Option<&mut MaybeUninit<*const c_char>>,
) -> px_status {
    guard("px_model_parameter_name", || {
        let model = open_model(model)?;
        produce("out", out, || {
            // The list is made once, so the graph must be fixed first.
            model.inspect_fixed(|graph| {
                let count = graph.parameters().len();
                ensure!(
                    index < count,
                    Argument,
                    "index is {index}, but the model has {count} parameters"
                );
                let names = model.names.get_or_init(|| {
                    let names = graph.parameters().iter().map(|own| CString::new(&*own.name));
                    names.map(Result::unwrap_or_default).collect()
                });
                Ok(names[index].as_ptr())
            })
        })
    })
}

/// With `frozen` 1, a parameter gets a gradient of 0, at no cost, and the model's steps leave it
/// alone; 0 undoes that. `name` is that of a parameter, of a layer, or NULL for all.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_freeze(
    model: *mut px_model,
    name: *const c_char,
    frozen: px_bool,
) -> px_status {
    guard("px_model_freeze", || {
        // SAFETY: a string or NULL, as documented.
        let (model, name) = (open_model(model)?, unsafe { optional_text("name", name) }?);
        model.freeze(name, boolean("frozen", frozen)?)
    })
}

pub(super) fn open_model(model: *mut px_model) -> Result<Arc<OpenModel>> {
    handles::get("model", model)
}

pub(super) fn give_model(model: Model) -> Result<*mut px_model> {
    handles::insert(OpenModel { model, buffers: Default::default(), names: OnceCell::new() })
}

impl OpenModel {
    fn lend(&self, buffer: usize, tensor: &Tensor) -> Result<px_tensor> {
        let loan = self.buffers[buffer]
            .get_or_try_init(|| lend(self.device(), tensor).map(|(loan, _)| loan))?;
        Ok(describe(loan.handle(), tensor.region().address(), tensor))
    }
}
