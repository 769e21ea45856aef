//! The builders of a convolutional network's layers.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::conv::read_window;
use super::guard::guard;
use super::layers::{add, add_node, layer, optional_node};
use super::pool::read_pooling;
use super::{
    PX_NO_NODE, px_bool, px_model, px_node, px_pool_op, px_status, px_unary_op, px_window_options,
};
use crate::base::ensure;
use crate::graph::NodeId;
use crate::graph::ops::{Input, Pool, Reshape, Resize, Sliding};
use crate::graph::stored::NewSize;
use crate::nn::{activate, deviation_for};

/// Adds an image input of shape (batch, channels, height, width). Unlike px_model_input, it accepts
/// any height and width that the later layers can handle. `height` and `width` are the typical
/// sizes, for which those layers are built.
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
        add(model, out, |graph| graph.add(Input::images(graph, [channels, height, width])?))
    })
}

/// Adds a layer that applies px_conv2d with `outputs` output channels, followed by `activation`.
/// `window` must specify the kernel size. `name`, `flags` and the initialization work as in
/// px_model_dense, where the number of inputs is the number of elements that one output reads.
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
            let conv = layer.conv(
                graph,
                outputs,
                (Sliding::Plane(window), size("groups", groups)?),
                |inputs| deviation_for(activation, inputs),
            )?;
            activate(graph, conv, activation)
        })
    })
}

/// Adds a 1D convolution along the last axis of `input`, which has shape (batch, channels, length),
/// followed by `activation`. It works like px_model_conv2d, but uses only the first entry of each of
/// the window's fields. The weight has shape (outputs, channels / groups, kernel).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_conv1d(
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
    guard("px_model_conv1d", || {
        // SAFETY: a string or NULL, and a struct, as documented.
        let (layer, [slide, _]) =
            unsafe { (layer(name, input, flags)?, read_window(window, false)?) };
        let (outputs, activation) = (size("outputs", outputs)?, decode("activation", activation)?);
        let sliding = (Sliding::Line(slide), size("groups", groups)?);
        add(model, out, |graph| {
            let conv =
                layer.conv(graph, outputs, sliding, |inputs| deviation_for(activation, inputs))?;
            activate(graph, conv, activation)
        })
    })
}

/// Adds a transposed convolution, which upsamples images by its stride, followed by `activation`.
/// The weight has shape (channels, outputs / groups, kernel height, kernel width). Along each axis,
/// the result has `(size - 1) * stride - 2 * padding + dilation * (kernel - 1) + output_padding + 1`
/// pixels. `output_padding` must be less than the stride. The other arguments work as in
/// px_model_conv2d.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_conv_transpose2d(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    outputs: i64,
    window: *const px_window_options,
    output_padding: i64,
    groups: i64,
    activation: px_unary_op,
    flags: u64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_conv_transpose2d", || {
        // SAFETY: a string or NULL, and a struct, as documented.
        let (layer, window) = unsafe { (layer(name, input, flags)?, read_window(window, false)?) };
        let (outputs, activation) = (size("outputs", outputs)?, decode("activation", activation)?);
        let geometry =
            (window, [extent("output_padding", output_padding)?; 2], size("groups", groups)?);
        add(model, out, |graph| {
            let conv = layer.conv_transposed(graph, outputs, geometry, |inputs| {
                deviation_for(activation, inputs)
            })?;
            activate(graph, conv, activation)
        })
    })
}

/// How px_model_resize interpolates: a PX_RESIZE_ constant.
pub type px_resize_mode = u32;

pub const PX_RESIZE_NEAREST: px_resize_mode = 0;
/// For an input of shape (batch, channels, length), this is linear interpolation.
pub const PX_RESIZE_BILINEAR: px_resize_mode = 1;
pub const PX_RESIZE_BICUBIC: px_resize_mode = 2;

/// The options of px_model_resize. Set at most one of `size`, `scale` and `like`. If none is set,
/// the size is doubled.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_resize_options {
    pub struct_size: usize,
    /// The new height and width. For a 1D input, the first entry is the new length. Default: 0.
    pub size: [i64; 2],
    /// A factor by which the size is multiplied. The product is rounded down. Default: 0.
    pub scale: f64,
    /// A node whose height and width the result gets, such as a U-Net's skip connection.
    /// Default: PX_NO_NODE.
    pub like: px_node,
    /// Whether to align the centres of the corner pixels, instead of their outer corners. It cannot
    /// be used with PX_RESIZE_NEAREST. Default: 0.
    pub align_corners: px_bool,
}

growable!(px_resize_options: 40);

const RESIZE_DEFAULTS: px_resize_options = px_resize_options {
    struct_size: 0,
    size: [0; 2],
    scale: 0.0,
    like: PX_NO_NODE,
    align_corners: 0,
};

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_resize_options_init(
    options: *mut px_resize_options,
    size: usize,
) -> px_status {
    guard("px_resize_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, RESIZE_DEFAULTS) }
    })
}

/// Adds a layer that resizes the float node `input`, as PyTorch's `interpolate` does without
/// antialiasing. `input` has shape (batch, channels, height, width) or (batch, channels, length).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_resize(
    model: *mut px_model,
    input: px_node,
    mode: px_resize_mode,
    options: *const px_resize_options,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_resize", || {
        // SAFETY: a struct, as documented.
        let options = unsafe { read_struct("options", options, RESIZE_DEFAULTS) }?;
        let (like, sizes) = (
            optional_node(options.like),
            [extent("size", options.size[0])?, extent("size", options.size[1])?],
        );
        let given = [
            (sizes != [0; 2]).then_some(NewSize::Fixed(sizes)),
            (options.scale != 0.0).then_some(NewSize::Scaled(options.scale)),
            like.map(|_| NewSize::Like),
        ];
        ensure!(
            given.iter().flatten().count() <= 1,
            Argument,
            "options sets more than one of size, scale and like"
        );
        let size = given.into_iter().flatten().next().unwrap_or(NewSize::Scaled(2.0));
        let (interpolation, aligns_corners) =
            (decode("mode", mode)?, boolean("align_corners", options.align_corners)?);
        add_node(
            model,
            Resize { x: input as NodeId, like, size, interpolation, aligns_corners },
            out,
        )
    })
}

/// Adds a layer that applies px_pool2d to `input`, which has shape (batch, channels, height, width).
/// `window` and `flags` have the same meaning as in that function.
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
        let pooling = unsafe { read_pooling(op, window, flags) }?;
        add_node(model, Pool { x: input as NodeId, pooling }, out)
    })
}

/// Adds a layer that applies px_batch_norm, with the parameters "name.weight" and "name.bias". The
/// running statistics "name.running_mean" and "name.running_var" also count as parameters, and are
/// always frozen.
///
/// A training pass normalizes with the batch's statistics, and updates the running statistics once
/// its step has succeeded. L-BFGS sets the running statistics to those of its batch. Predictions,
/// passes with PX_PASS_INFERENCE, and a layer whose weight is frozen normalize with the running
/// statistics. A pass does not update them if none of its results depends on the layer.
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
        add(model, out, |graph| layer.batch_norm(graph, eps, momentum, 1.0))
    })
}

/// Adds a layer that applies px_group_norm with `groups` groups. "name.weight" is initialized to 1,
/// and "name.bias" to 0.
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
        add(model, out, |graph| layer.group_norm(graph, size("groups", groups)?, eps))
    })
}

/// Adds a layer that flattens each sample of `input` into one row, in row-major order.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_flatten(
    model: *mut px_model,
    input: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_flatten", || add_node(model, Reshape::flatten(input as NodeId), out))
}
