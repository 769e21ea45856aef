//! A model's life and its parameters.

use std::collections::BTreeMap;
use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::sync::Arc;

use parking_lot::Mutex;

use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::handles::{self, Handle, Lent};
use super::operands::operand;
use super::rl::{px_rl_loss_options, read_loss_settings};
use super::tensor::{describe, lend};
use super::{PX_DTYPE_F32, px_bool, px_buffer, px_device, px_dtype, px_status, px_tensor};
use crate::base::{Result, ensure};
use crate::graph::{Graph, NodeId};
use crate::memory::{Region, Tensor};
use crate::model::Model;

/// A graph of layers and its parameters, on one device. The first call that needs a parameter
/// draws it. A model that has been used or loaded takes further layers and other outputs, and keeps the
/// parameters that it has. Any thread may use it; calls take turns.
pub struct px_model;

impl Handle for px_model {
    type Object = OpenModel;
    const KIND: usize = 3;
}

/// A model, and what it has lent to the host.
pub(super) struct OpenModel {
    model: Model,
    /// Of the parameters and of the gradient.
    buffers: [Mutex<Vec<Loan>>; 2],
    /// Of the parameters that have been asked for. They stay when merging an adapter removes its parameters.
    names: Mutex<BTreeMap<String, CString>>,
}

/// Boxed, so that the code around it is compiled once and not for each layer.
type Builder<'a> = Box<dyn FnOnce(&mut Graph) -> Result<NodeId> + 'a>;

type Loan = (Arc<Region>, Lent<px_buffer>);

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
    /// 0, the default, or PX_MODEL_NO_FUSION.
    pub flags: u64,
}

/// A flag of px_model_options: no kernel does the work of several layers. That is slower, but a profile
/// then shows each layer's own ops. Clones keep the flag, and checkpoints do not.
pub const PX_MODEL_NO_FUSION: u64 = 1;

const DEFAULTS: px_model_options = px_model_options {
    struct_size: 0,
    seed: 0,
    dtype: PX_DTYPE_F32,
    precision: PX_PRECISION_FULL,
    flags: 0,
};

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

growable!(px_model_options: 32, px_model_summary: 72);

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
        known_flags("flags", options.flags, PX_MODEL_NO_FUSION)?;
        produce("out", out, || {
            let model =
                Model::new(open_device(device)?, decode("dtype", options.dtype)?, options.seed)?;
            model.set_precision(decode("precision", options.precision)?)?;
            model.set_fusion(options.flags & PX_MODEL_NO_FUSION == 0)?;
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
///
/// To only look at a parameter, prefer px_model_read_parameter. The model must assume that a viewed
/// parameter has changed before every call, and once any gradient is viewed, frozen parameters have
/// memory for theirs too.
///
/// Two things end earlier views, whose buffers are then PX_ERROR_HANDLE. Adding parameters ends those of
/// the gradient. Viewing the flat values ends those of the values if they lay in several blocks, as they do
/// once a used model has gained parameters, and with PX_PRETRAINED_KEEP_MAPPED.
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
        let [own_values, own_gradient] =
            model.parameters(name, [values.is_some(), gradient.is_some()])?;
        let lent_values = own_values.map(|own| model.lend(0, &own, name.is_none())).transpose()?;
        let lent_gradient = own_gradient.map(|own| model.lend(1, &own, true)).transpose()?;
        for (out, lent) in [(values, lent_values), (gradient, lent_gradient)] {
            lent.into_iter().zip(out).for_each(|(lent, out)| provide(Some(out), lent));
        }
        Ok(())
    })
}

/// Copies a parameter, or with a NULL name the flat vector of all, into `out`. That is a tensor of the
/// parameter's shape, in any float dtype and on any device. Unlike a view, this costs later calls nothing.
/// px_model_find_node and px_model_node_shape give the shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_read_parameter(
    model: *mut px_model,
    name: *const c_char,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_model_read_parameter", || {
        // SAFETY: a string or NULL, as documented.
        let (model, name) = (open_model(model)?, unsafe { optional_text("name", name) }?);
        let out = operand("out", out)?;
        model.read_parameter(name, out.device(), &out)
    })
}

/// The name of a parameter, counted in the order of the flat vector. It lasts as long as the model.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_parameter_name(
    model: *mut px_model,
    index: usize,
    out: Option<&mut MaybeUninit<*const c_char>>,
) -> px_status {
    guard("px_model_parameter_name", || {
        let model = open_model(model)?;
        produce("out", out, || {
            model.inspect(|graph| {
                let count = graph.parameters().len();
                ensure!(
                    index < count,
                    Argument,
                    "index is {index}, but the model has {count} parameters"
                );
                let (mut names, name) = (model.names.lock(), &graph.parameters()[index].name);
                let terminated = || CString::new(&**name).unwrap_or_default();
                Ok(names.entry(name.clone()).or_insert_with(terminated).as_ptr())
            })
        })
    })
}

/// With `frozen` 1, the model's steps leave a parameter alone; 0 undoes that. `name` is that of a
/// parameter, of a layer, or NULL for all. A frozen parameter's gradient is 0, and takes neither time nor
/// memory. An optimizer only has state for the parameters that it has trained.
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
    handles::insert(OpenModel { model, buffers: Default::default(), names: Mutex::default() })
}

impl OpenModel {
    /// Adds a layer. If that has parameters, the gradient will need more room, so its views end.
    pub(super) fn extend(&self, build: Builder) -> Result<NodeId> {
        let mut has_grown = false;
        let node = self.add_layer(|graph| {
            let before = graph.parameters().len();
            build(graph).inspect(|_| has_grown = graph.parameters().len() > before)
        })?;
        if has_grown {
            let ended = std::mem::take(&mut *self.buffers[1].lock());
            drop(ended);
        }
        Ok(node)
    }

    /// If the tensor's memory `is_all` that the model has of its kind, other loans of that kind end.
    fn lend(&self, kind: usize, tensor: &Tensor, is_all: bool) -> Result<px_tensor> {
        let is_own = |(region, _): &Loan| Arc::ptr_eq(region, tensor.region());
        let mut loans = self.buffers[kind].lock();
        if !loans.iter().any(is_own) {
            loans.push((Arc::clone(tensor.region()), lend(self.device(), tensor)?.0));
        }
        let ended: Vec<_> = loans.extract_if(.., |loan| is_all && !is_own(loan)).collect();
        let handle = loans.iter().find(|loan| is_own(loan)).expect("it has been lent").1.handle();
        // Freeing memory may call the host, so it comes after the lock.
        drop((loans, ended));
        Ok(describe(handle, tensor.region().address(), tensor))
    }
}
