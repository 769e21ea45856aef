//! The builders. One that fails leaves the model as it was.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::model::open_model;
use super::tensor::read_shape;
use super::{px_dtype, px_model, px_status, px_unary_op};
use crate::base::{MAX_RANK, Result, ensure};
use crate::device::registry::MAX_CUSTOM_OPERANDS;
use crate::graph::ops::*;
use crate::graph::stored::Extent;
use crate::graph::{Graph, MAX_PORTS, NodeId, Operator};
use crate::nn::Layer;

/// A value in a model's graph. Each function that adds a layer stores the layer's result node in
/// `out`, which may be NULL. Any number of later layers may use a node as an input.
pub type px_node = u32;

/// Marks an optional node as absent.
pub const PX_NO_NODE: px_node = 0xFFFF_FFFF;

/// A flag of layers that have a bias by default: the layer is created without the bias.
pub const PX_LAYER_NO_BIAS: u64 = 1;

type NodeOut<'a> = Option<&'a mut MaybeUninit<px_node>>;

/// Adds an input to the model. `shape` is the shape of one sample. Calls pass the inputs in the
/// order in which they were added, each with the batch as an additional first axis. The data may
/// have any dtype, and is cast.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_input(
    model: *mut px_model,
    rank: u32,
    shape: *const i64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_input", || {
        // SAFETY: `shape` has `rank` entries.
        let shape = unsafe { read_shape(rank, shape) }?;
        add(model, out, |graph| graph.add(Input::samples(graph, shape)?))
    })
}

/// Adds an input of any `dtype` to the model. `shape` is the full shape, including the batch axis if
/// there is one. `name` is the input's name for px_model_find_node and for error messages, and may
/// be NULL.
///
/// `axis_names` is NULL or has `rank` entries, each of which is NULL or the name of a variable axis.
/// Axes with the same name must have the same size in a call. The other functions that add inputs
/// name their first axis "batch", and a fit requires the first axes of all inputs to have the same
/// name. For a named axis, `shape` gives its typical size, or 0 or -1 if it has none. A layer whose
/// parameters depend on an axis requires a typical size.
///
/// Calls may pass a float input in any dtype. They must pass any other input as integers or bool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_typed_input(
    model: *mut px_model,
    name: *const c_char,
    dtype: px_dtype,
    rank: u32,
    shape: *const i64,
    axis_names: *const *const c_char,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_typed_input", || {
        // SAFETY: a string or NULL, and arrays of `rank` entries, as documented.
        let (name, axes) =
            unsafe { (optional_text("name", name)?, read_axes(rank, shape, axis_names)?) };
        let extent = |(size, name): (i64, Option<&str>)| {
            let least = if name.is_some() { -1 } else { 1 };
            ensure!(
                size >= least,
                Argument,
                "shape has a size of {size}, expected at least 1, or -1 for a named axis"
            );
            Ok(Extent { size: size.max(0) as usize, name: name.map(str::to_owned) })
        };
        let (dtype, shape) =
            (decode("dtype", dtype)?, axes.into_iter().map(extent).collect::<Result<_>>()?);
        add_node(
            model,
            Input {
                name: name.map(str::to_owned),
                dtype,
                shape,
                max_length: None,
                channels_first: false,
            },
            out,
        )
    })
}

/// Adds a dense layer, which applies px_linear over the last axis of `input` and has `units`
/// outputs. Its parameters are "name.weight" and "name.bias". If `name` is NULL, the layer is named
/// with a number. The weights are initialized from a normal distribution with standard deviation
/// `1 / sqrt(inputs)`, times `sqrt(2)` for relu, and the biases to 0. `flags` is 0 or
/// PX_LAYER_NO_BIAS.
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

/// Adds a layer that applies px_layer_norm over the last axis of `input`. "name.weight" is
/// initialized to 1, and "name.bias" to 0. `name` and `flags` work as in px_model_dense.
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
        add(model, out, |graph| layer.norm(graph, NormSettings::layer(eps)))
    })
}

/// Adds a layer like px_model_layer_norm that normalizes along any one `axis`, such as axis 1 for
/// the channels of images.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_layer_norm_along(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    axis: i32,
    eps: f64,
    flags: u64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_layer_norm_along", || {
        // SAFETY: a string or NULL, as documented.
        let layer = unsafe { layer(name, input, flags) }?;
        add(model, out, |graph| {
            layer.norm(graph, NormSettings { axis, ..NormSettings::layer(eps) })
        })
    })
}

/// Adds a layer that applies px_rms_norm over the last axis of `input`. "name.weight" is initialized
/// to 1.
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
        add(model, out, |graph| layer.norm(graph, NormSettings::rms(eps)))
    })
}

/// Adds a layer that applies the px_unary function `op` to `input`. The result has the shape of
/// `input`.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_activation(
    model: *mut px_model,
    input: px_node,
    op: px_unary_op,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_activation", || {
        add_node(model, Activation::new(input as NodeId, decode("op", op)?), out)
    })
}

/// Adds a leaky ReLU layer, which multiplies the negative elements of `input` by `slope`.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_leaky_relu(
    model: *mut px_model,
    input: px_node,
    slope: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_leaky_relu", || {
        add_node(
            model,
            Activation { x: input as NodeId, function: Function::LeakyRelu(slope) },
            out,
        )
    })
}

/// Adds an ELU layer, which replaces each negative element `x` of `input` with
/// `alpha * (exp(x) - 1)`.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_elu(
    model: *mut px_model,
    input: px_node,
    alpha: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_elu", || {
        add_node(model, Activation { x: input as NodeId, function: Function::Elu(alpha) }, out)
    })
}

/// Adds a layer that clamps the floats of `input` to the range from `low` to `high`, either of which
/// may be infinite. The gradient passes through inside the range and on its bounds.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_clip(
    model: *mut px_model,
    input: px_node,
    low: f64,
    high: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_clip", || {
        add_node(model, Activation { x: input as NodeId, function: Function::Clip(low, high) }, out)
    })
}

/// Adds a layer that sums the nodes `a` and `b`, as in a residual connection or where branches
/// merge. The nodes must have the same shape. Use px_model_binary for broadcasting.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_add(
    model: *mut px_model,
    a: px_node,
    b: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_add", || add_node(model, Arithmetic::sum(a as NodeId, b as NodeId), out))
}

/// Adds a layer that multiplies the nodes `a` and `b` elementwise, as in a gate. The nodes must have
/// the same shape.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_multiply(
    model: *mut px_model,
    a: px_node,
    b: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_multiply", || {
        add_node(model, Arithmetic::product(a as NodeId, b as NodeId), out)
    })
}

/// Adds a layer that applies px_softmax over the last axis of `input`. PX_LOSS_CROSS_ENTROPY takes
/// logits and includes the softmax, so it does not need this layer.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_softmax(
    model: *mut px_model,
    input: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_softmax", || {
        add(model, out, |graph| {
            let shape = &graph.node(input as NodeId)?.result.shape;
            ensure!(
                shape.len() >= 2,
                Shape,
                "the input has shape {shape}, expected [batch, ..., features]"
            );
            graph.add(Softmax { x: input as NodeId, axis: -1 })
        })
    })
}

/// Adds a layer that applies px_softmax along any one `axis`, such as axis 1 for the channels of
/// images.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_softmax_along(
    model: *mut px_model,
    input: px_node,
    axis: i32,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_softmax_along", || add_node(model, Softmax { x: input as NodeId, axis }, out))
}

/// Adds a layer that applies px_logsumexp over the last axis of `input`. The result keeps that axis
/// with size 1.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_logsumexp(
    model: *mut px_model,
    input: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_logsumexp", || add_node(model, LogSumExp { x: input as NodeId }, out))
}

/// Adds a layer that applies px_dropout with `rate`, with a new mask in each training pass. In
/// predictions, in evaluations and under L-BFGS, the layer passes its input through unchanged.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_dropout(
    model: *mut px_model,
    input: px_node,
    rate: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_dropout", || add_node(model, Dropout { x: input as NodeId, rate }, out))
}

/// Adds a trainable parameter of the given `shape`, initialized from a normal distribution with
/// `mean` and the standard deviation `deviation`. The parameter has no batch axis. Its node can be
/// an operand of any layer, such as px_model_binary, px_model_matmul or px_model_custom, and layers
/// that use the same node share the parameter. If `name` is NULL, the node's number is the name.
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
        // SAFETY: a string or NULL, and `rank` entries, as documented.
        let (name, shape) = unsafe { (optional_text("name", name)?, read_shape(rank, shape)?) };
        add(model, out, |graph| {
            let name = name.map_or_else(|| graph.nodes().len().to_string(), str::to_owned);
            graph.add(Weight { name, shape, start: Start::Normal(mean, deviation) })
        })
    })
}

/// Adds a layer that runs the registered custom op `op`. `inputs` may be any nodes, and include the
/// layer's parameters. The op must also be registered in every process that loads the model.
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
            (text("op", op)?, array("inputs", inputs, input_count, MAX_CUSTOM_OPERANDS)?)
        };
        add(model, out, |graph| graph.add(Custom::find(graph, op, node_ids(inputs))?))
    })
}

/// Sets the model's outputs to the nodes in `outputs`, of which there may be up to 64. By default,
/// the only output is the node that was added last. A loss applies to the first output that holds
/// floats, except for PX_LOSS_PER_OUTPUT.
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

/// Each axis's size and name. `names` may be NULL, and so may each of its entries.
pub(super) unsafe fn read_axes<'a>(
    rank: u32,
    shape: *const i64,
    names: *const *const c_char,
) -> Result<Vec<(i64, Option<&'a str>)>> {
    let rank = rank as usize;
    ensure!(rank <= MAX_RANK, Shape, "the rank is {rank}, expected at most {MAX_RANK}");
    // SAFETY: the caller passes `rank` sizes, and NULL or as many strings, of which any may be NULL.
    unsafe {
        let name =
            |axis: usize| if names.is_null() { std::ptr::null() } else { names.add(axis).read() };
        let sizes = array("shape", shape, rank, MAX_RANK)?.iter().enumerate();
        sizes
            .map(|(axis, &size)| Ok((size, optional_text("an axis's name", name(axis))?)))
            .collect()
    }
}

pub(super) fn optional_node(node: px_node) -> Option<NodeId> {
    (node != PX_NO_NODE).then_some(node as NodeId)
}

pub(super) fn node_ids(nodes: &[px_node]) -> Vec<NodeId> {
    nodes.iter().map(|&node| node as NodeId).collect()
}

pub(super) fn add_node(model: *mut px_model, operator: impl Operator, out: NodeOut) -> Result {
    add(model, out, |graph| graph.add(operator))
}

pub(super) fn add(
    model: *mut px_model,
    out: NodeOut,
    build: impl FnOnce(&mut Graph) -> Result<NodeId>,
) -> Result {
    open_model(model)?.extend(Box::new(build)).map(|node| provide(out, node as px_node))
}
