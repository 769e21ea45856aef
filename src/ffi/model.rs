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

/// A graph of layers and its parameters, on one device. Each parameter is initialized by the first
/// call that needs it. You can add layers and change the outputs even after a model has been used or
/// loaded, and it keeps its existing parameters. Any thread may use a model, and concurrent calls
/// run one at a time.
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

/// The precision in which a model computes: a PX_PRECISION_ constant. All but full precision require
/// f32 parameters. The parameters and their gradient then stay in f32.
pub type px_precision = u32;

/// Computes in the model's dtype.
pub const PX_PRECISION_FULL: px_precision = 0;
/// Dense layers and convolutions multiply as with PX_MATH_TF32.
pub const PX_PRECISION_TF32: px_precision = 1;
/// Mixed precision with bf16. The activations are bf16, and so is a working copy of the parameters,
/// which is refreshed whenever they may have changed. Sums are accumulated in f32, and custom ops
/// receive f32.
pub const PX_PRECISION_BF16: px_precision = 2;
/// Mixed precision as for bf16, but with f16 and dynamic loss scaling. The loss is multiplied by a
/// scale, and the gradients are divided by it. If a gradient overflows, the update is skipped and
/// the scale is halved. The scale starts at 65536, and doubles after 2000 successful updates.
pub const PX_PRECISION_F16: px_precision = 3;

/// The options of a new model.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_model_options {
    pub struct_size: usize,
    /// The seed for the initial weights, the shuffling and the dropout masks. Default: 0.
    pub seed: u64,
    /// The float dtype of the parameters. The activations have this dtype too, unless `precision`
    /// says otherwise. Default: PX_DTYPE_F32.
    pub dtype: px_dtype,
    /// The precision in which the model computes. Default: PX_PRECISION_FULL.
    pub precision: px_precision,
    /// Either 0 or PX_MODEL_NO_FUSION. Default: 0.
    pub flags: u64,
}

/// A flag of px_model_options: turns off the fusion of several layers into one kernel. The model
/// runs more slowly, but a profile then shows the ops of each layer. Clones keep the flag, but
/// checkpoints do not.
pub const PX_MODEL_NO_FUSION: u64 = 1;

const DEFAULTS: px_model_options = px_model_options {
    struct_size: 0,
    seed: 0,
    dtype: PX_DTYPE_F32,
    precision: PX_PRECISION_FULL,
    flags: 0,
};

/// The sizes and counters of a model.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_model_summary {
    /// The caller sets this to the size of the struct.
    pub struct_size: usize,
    pub dtype: px_dtype,
    pub precision: px_precision,
    pub input_count: usize,
    pub output_count: usize,
    /// The number of named parameter tensors, which px_model_parameter_name lists.
    pub parameter_count: usize,
    /// The total number of elements in all parameters, which is the length of the flat parameter
    /// vector.
    pub weight_count: usize,

    /// The number of execution plans compiled so far. A plan is compiled for each new combination of
    /// pass and shapes, and again if it was evicted from the cache.
    pub plans_compiled: u64,
    /// The current loss scale with PX_PRECISION_F16, and 1 otherwise.
    pub loss_scale: f64,
    /// The number of updates that loss scaling has skipped.
    pub skipped_steps: u64,
}

growable!(px_model_options: 32, px_model_summary: 72);

/// Fills `options` with the default values. `size` is `sizeof *options`.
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

/// Creates an empty model on `device`. Free it with px_model_free.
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

/// Sets the precision in which the model computes from now on. A forward pass that is waiting for
/// its backward pass is discarded.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_set_precision(
    model: *mut px_model,
    precision: px_precision,
) -> px_status {
    guard("px_model_set_precision", || {
        open_model(model)?.set_precision(decode("precision", precision)?)
    })
}

/// Frees a model, which invalidates the views and the names of its parameters.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_free(model: *mut px_model) -> px_status {
    guard("px_model_free", || handles::free("model", model))
}

/// Creates an independent copy of a model on `device`, which may be any device. The copy has the
/// same parameters and random state.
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

/// Copies the parameters of `source` into the model. `source` must have the same parameter shapes,
/// but may be on any device, have any dtype, and be in the middle of a fit. The copy is atomic with
/// respect to the predictions and training steps of both models.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_copy_parameters(
    model: *mut px_model,
    source: *mut px_model,
) -> px_status {
    guard("px_model_copy_parameters", || {
        open_model(model)?.copy_parameters_from(&handles::get("source", source)?.model)
    })
}

/// Moves the parameters of the model, typically a target network, toward those of `source` by
/// applying px_polyak_blend with `tau`. Running statistics and frozen parameters are included.
/// `source` must have the same parameter shapes, and be on the same device. The update is atomic
/// with respect to the predictions and training steps of both models.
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

/// Sets the options of PX_LOSS_DQN, PX_LOSS_POLICY_GRADIENT and PX_LOSS_PPO. Passing NULL restores
/// the defaults. Clones and checkpoints keep the options, and changing them between steps does not
/// compile a new plan.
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

/// Returns the model's current sizes and counters.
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

/// Returns views of one parameter and of its gradient, in `values` and `gradient`. Either output may
/// be NULL. `name` is a parameter's name, such as "hidden.weight", whose shape is (units, inputs).
/// If `name` is NULL, the views are flat vectors of all parameters, concatenated in the order of
/// their layers. You may read and write the views between other calls on the model. Their buffers
/// belong to the model, so do not free them.
///
/// If you only need to read a parameter, prefer px_model_read_parameter. Before every call, the
/// model must assume that a viewed parameter has changed. Also, once any gradient is viewed,
/// gradient memory is allocated for frozen parameters too.
///
/// Two events invalidate earlier views, and using such a view fails with PX_ERROR_HANDLE. Adding
/// parameters invalidates the views of the gradient. Viewing the flat values invalidates earlier
/// views of the values if the parameters were stored in several blocks, as they are after parameters
/// are added to a model that has been used, and with PX_PRETRAINED_KEEP_MAPPED.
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

/// Copies the parameter `name` into `out`. If `name` is NULL, it copies the flat vector of all
/// parameters. `out` has the parameter's shape, and may have any float dtype and be on any device.
/// px_model_find_node and px_model_node_shape give that shape. Unlike a view, a copy does not slow
/// down later calls.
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

/// Returns the name of the parameter at `index`, in the order of the flat parameter vector. The
/// string is valid as long as the model is.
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

/// Freezes or unfreezes parameters. If `frozen` is 1, training steps leave them unchanged, and if
/// `frozen` is 0, they are trained again. `name` is the name of a parameter or of a layer, or NULL
/// for all parameters. A frozen parameter's gradient is 0, and takes no time or memory. An optimizer
/// keeps state only for the parameters that it has trained.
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
