//! The builders of a convolutional network's layers.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::{decode, size};
use super::conv::read_window;
use super::guard::guard;
use super::layers::{add, add_node, layer};
use super::pool::read_pooling;
use super::{px_model, px_node, px_pool_op, px_status, px_unary_op, px_window_options};
use crate::graph::NodeKind;
use crate::nn::{activate, deviation_for};

/// Adds an input of (batch, channels, height, width). Unlike px_model_input it takes any height and
/// width that the later layers can; those given are the usual ones, with which they are built.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_images(
    model: *mut px_model,
    channels: i64,
    height: i64,
    width: i64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_images", || {
        let (channels, height, width) =
            (size("channels", channels)?, size("height", height)?, size("width", width)?);
        add_node(model, NodeKind::Images { channels, height, width }, &[], out)
    })
}

/// Adds px_conv2d and an activation. `window` must give the kernel. `name`, `flags` and the parameters'
/// start are as for px_model_dense, with all that one output reads as its inputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_conv2d(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    outputs: i64,
    window: *const px_window_options,
    groups: i64,
    activation: px_unary_op,
    flags: u64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_conv2d", || {
        // SAFETY: a string or NULL, and a struct, as documented.
        let (layer, window) = unsafe { (layer(name, input, flags)?, read_window(window, false)?) };
        let (outputs, activation) = (size("outputs", outputs)?, decode("activation", activation)?);
        add(model, out, |graph| {
            let conv = layer.conv(graph, outputs, (window, size("groups", groups)?), |inputs| {
                deviation_for(activation, inputs)
            })?;
            activate(graph, conv, activation)
        })
    })
}

/// Adds px_pool2d to images of (batch, channels, height, width), with its `window` and `flags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_pool2d(
    model: *mut px_model,
    input: px_node,
    op: px_pool_op,
    window: *const px_window_options,
    flags: u64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_pool2d", || {
        // SAFETY: a struct, as documented.
        add_node(model, NodeKind::Pool(unsafe { read_pooling(op, window, flags) }?), &[input], out)
    })
}

/// Adds px_batch_norm, with "name.weight" and "name.bias". "name.running_mean" and "name.running_var"
/// count among the parameters, and are always frozen. A training pass takes the batch's statistics
/// and moves the running ones, once its step has succeeded. L-BFGS sets them to those of its batch.
/// Predictions, passes with PX_PASS_INFERENCE and a layer whose weight is frozen use the running
/// statistics. A pass does not move them if none of its results depends on the layer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_batch_norm(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    eps: f64,
    momentum: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_batch_norm", || {
        // SAFETY: a string or NULL, as documented.
        let layer = unsafe { layer(name, input, 0) }?;
        add(model, out, |graph| {
            layer.channel_norm(graph, NodeKind::BatchNorm { eps, momentum }, 1.0)
        })
    })
}

/// Adds px_group_norm, with "name.weight" starting at 1 and "name.bias" at 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_group_norm(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    groups: i64,
    eps: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_group_norm", || {
        // SAFETY: a string or NULL, as documented.
        let layer = unsafe { layer(name, input, 0) }?;
        add(model, out, |graph| {
            layer.channel_norm(
                graph,
                NodeKind::GroupNorm { groups: size("groups", groups)?, eps },
                1.0,
            )
        })
    })
}

/// Makes each sample one row, in row-major order.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_flatten(
    model: *mut px_model,
    input: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_flatten", || add_node(model, NodeKind::Flatten, &[input], out))
}
