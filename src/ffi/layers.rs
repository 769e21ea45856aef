//! The builders. One that fails leaves the model as it was.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::tensor::read_shape;
use super::{px_model, px_status, px_unary_op};
use crate::base::Result;
use crate::device::registry::MAX_CUSTOM_OPERANDS;
use crate::graph::{Graph, MAX_PORTS, NodeId, NodeKind};
use crate::nn::Layer;

/// A value in a model's graph. Each builder stores its result's in `out`, which may be NULL, and
/// any number of later layers may read it.
pub type px_node = u32;

/// Stands for an optional node that is absent.
pub const PX_NO_NODE: px_node = 0xFFFF_FFFF;

/// A flag of layers that have a bias by default.
pub const PX_LAYER_NO_BIAS: u64 = 1;

type NodeOut<'a> = Option<&'a mut MaybeUninit<px_node>>;

/// Adds an input, given the shape of one sample. Calls pass the inputs in the order in which they
/// were added, each with the batch as an extra first axis, in any dtype, which is cast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_input(
    model: *mut px_model,
    rank: u32,
    shape: *const i64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_input", || {
        // SAFETY: `shape` has `rank` entries.
        add_node(model, NodeKind::Input { shape: unsafe { read_shape(rank, shape) }? }, &[], out)
    })
}

/// Adds px_linear over the last axis, with the parameters "name.weight" and "name.bias"; a NULL
/// name becomes a number. Weights start normal with deviation `1 / sqrt(inputs)`, times `sqrt(2)`
/// for relu, and biases at 0. `flags` is 0 or PX_LAYER_NO_BIAS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_dense(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    units: i64,
    activation: px_unary_op,
    flags: u64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_dense", || {
        let units = size("units", units)?;
        // SAFETY: a string or NULL, as documented.
        let (layer, activation) =
            (unsafe { layer(name, input, flags) }?, decode("activation", activation)?);
        add(model, out, |graph| layer.dense(graph, units, activation))
    })
}

/// Adds px_layer_norm over the last axis, with "name.weight" starting at 1 and "name.bias" at 0.
/// `name` and `flags` are as for px_model_dense.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_layer_norm(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    eps: f64,
    flags: u64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_layer_norm", || {
        // SAFETY: a string or NULL, as documented.
        let layer = unsafe { layer(name, input, flags) }?;
        add(model, out, |graph| layer.norm(graph, NodeKind::LayerNorm { eps }))
    })
}

/// Adds px_rms_norm over the last axis, with "name.weight" starting at 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_rms_norm(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    eps: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_rms_norm", || {
        // SAFETY: a string or NULL, as documented.
        let layer = unsafe { layer(name, input, PX_LAYER_NO_BIAS) }?;
        add(model, out, |graph| layer.norm(graph, NodeKind::RmsNorm { eps }))
    })
}

/// Adds px_unary, which keeps the shape.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_activation(
    model: *mut px_model,
    input: px_node,
    op: px_unary_op,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_activation", || {
        add_node(model, NodeKind::Unary { op: decode("op", op)? }, &[input], out)
    })
}

/// Adds the sum of two nodes of one shape: a residual connection, or branches that meet.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_add(
    model: *mut px_model,
    a: px_node,
    b: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_add", || add_node(model, NodeKind::Add, &[a, b], out))
}

/// Adds the elementwise product of two nodes of one shape: a gate.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_multiply(
    model: *mut px_model,
    a: px_node,
    b: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_multiply", || add_node(model, NodeKind::Multiply, &[a, b], out))
}

/// Adds px_softmax over the last axis. PX_LOSS_CROSS_ENTROPY has its own, and takes logits.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_softmax(
    model: *mut px_model,
    input: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_softmax", || add_node(model, NodeKind::Softmax, &[input], out))
}

/// Adds px_logsumexp over the last axis, which is kept as 1.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_logsumexp(
    model: *mut px_model,
    input: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_logsumexp", || add_node(model, NodeKind::LogSumExp, &[input], out))
}

/// Adds px_dropout, with a new mask in each training pass. Predictions, evaluations and L-BFGS
/// pass the input on unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_dropout(
    model: *mut px_model,
    input: px_node,
    rate: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_dropout", || add_node(model, NodeKind::Dropout { rate }, &[input], out))
}

/// Adds a parameter for px_model_custom, which starts normal with that mean and deviation. It has
/// no batch axis. Layers that read the same node share it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_custom_parameter(
    model: *mut px_model,
    name: *const c_char,
    rank: u32,
    shape: *const i64,
    mean: f64,
    deviation: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_custom_parameter", || {
        // SAFETY: a string, and `rank` entries, as documented.
        let (name, shape) = unsafe { (text("name", name)?.to_owned(), read_shape(rank, shape)?) };
        add_node(model, NodeKind::Parameter { name, shape, mean, deviation, ramp: None }, &[], out)
    })
}

/// Adds a registered op as a layer. Its inputs are any nodes, its parameters among them. The op
/// must also be registered wherever the model is loaded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_custom(
    model: *mut px_model,
    op: *const c_char,
    inputs: *const px_node,
    input_count: usize,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_custom", || {
        // SAFETY: a string, and an array with its count, as documented.
        let (op, inputs) = unsafe {
            (text("op", op)?.to_owned(), array("inputs", inputs, input_count, MAX_CUSTOM_OPERANDS)?)
        };
        add_node(model, NodeKind::Custom { op }, inputs, out)
    })
}

/// Chooses up to 64 outputs, instead of the node that was added last. A loss applies to the first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_set_outputs(
    model: *mut px_model,
    outputs: *const px_node,
    output_count: usize,
) -> px_status {
    guard("px_model_set_outputs", || {
        // SAFETY: an array with its count, as documented.
        open_model(model)?
            .set_outputs(&node_ids(unsafe { array("outputs", outputs, output_count, MAX_PORTS) }?))
    })
}

pub(super) unsafe fn layer<'a>(
    name: *const c_char,
    input: px_node,
    flags: u64,
) -> Result<Layer<'a>> {
    known_flags("flags", flags, PX_LAYER_NO_BIAS)?;
    // SAFETY: the caller passes a string or NULL.
    let name = unsafe { optional_text("name", name) }?;
    Ok(Layer { name, input: input as NodeId, has_bias: flags == 0 })
}

fn node_ids(nodes: &[px_node]) -> Vec<NodeId> {
    nodes.iter().map(|&node| node as NodeId).collect()
}

pub(super) fn add_node(
    model: *mut px_model,
    kind: NodeKind,
    inputs: &[px_node],
    out: NodeOut,
) -> Result {
    let inputs = node_ids(inputs);
    add(model, out, |graph| graph.add(kind, &inputs))
}

pub(super) fn add(
    model: *mut px_model,
    out: NodeOut,
    build: impl FnOnce(&mut Graph) -> Result<NodeId>,
) -> Result {
    open_model(model)?.add_layer(build).map(|node| provide(out, node as px_node))
}
