//! The builders of Mamba and RWKV.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::layers::{add, layer};
use super::{px_model, px_node, px_status};
use crate::base::Result;
use crate::nn::{MambaBlock, RwkvBlock};

/// The options of px_model_mamba_block.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_mamba_options {
    pub struct_size: usize,
    /// The number of channels in the scan, where 0 means twice the input's channels. Default: 0.
    pub inner_channels: i64,
    /// The number of states for each channel of the scan, up to 256. Default: 16.
    pub states: i64,
    /// The kernel size of the convolution, up to 256. Default: 4.
    pub kernel: i64,
    /// The rank of the projection that computes the step sizes, where 0 means a sixteenth of the
    /// input's channels, rounded up. Default: 0.
    pub step_rank: i64,
    /// The smallest initial step size. The channels' initial step sizes are spaced evenly on a log
    /// scale from `min_step` to `max_step`. A channel remembers about `1 / step` positions.
    /// Default: 0.001.
    pub min_step: f64,
    /// The largest initial step size. Default: 0.1.
    pub max_step: f64,
    /// The epsilon of the RMS norm. Default: 1e-5.
    pub eps: f64,
}

/// The options of px_model_rwkv_block.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_rwkv_options {
    pub struct_size: usize,
    /// The number of channels in the time mixing, where 0 means the input's channels. Default: 0.
    pub attention_channels: i64,
    /// The number of channels in the channel mixing, where 0 means four times the input's channels.
    /// Default: 0.
    pub hidden_channels: i64,
    /// The epsilon of the layer norms. Default: 1e-5.
    pub eps: f64,
    /// The index of this block in its stack, which determines the initial decays and mixes.
    /// Default: 0.
    pub block: i64,
    /// The number of blocks in the stack. Default: 1.
    pub blocks: i64,
}

growable!(px_mamba_options: 64, px_rwkv_options: 48);

const MAMBA_DEFAULTS: px_mamba_options = px_mamba_options {
    struct_size: 0,
    inner_channels: 0,
    states: 16,
    kernel: 4,
    step_rank: 0,
    min_step: 0.001,
    max_step: 0.1,
    eps: 1e-5,
};

const RWKV_DEFAULTS: px_rwkv_options = px_rwkv_options {
    struct_size: 0,
    attention_channels: 0,
    hidden_channels: 0,
    eps: 1e-5,
    block: 0,
    blocks: 1,
};

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_mamba_options_init(
    options: *mut px_mamba_options,
    size: usize,
) -> px_status {
    guard("px_mamba_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, MAMBA_DEFAULTS) }
    })
}

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_rwkv_options_init(
    options: *mut px_rwkv_options,
    size: usize,
) -> px_status {
    guard("px_rwkv_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, RWKV_DEFAULTS) }
    })
}

/// Adds a layer that applies px_causal_conv1d to `input`, which has shape (batch, length, channels).
/// Its parameters are "name.weight", of shape (channels, 1, kernel), and "name.bias". `name` and
/// `flags` work as in px_model_dense. The model's dtype must not be f64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_causal_conv1d(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    kernel: i64,
    flags: u64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_causal_conv1d", || {
        // SAFETY: a string or NULL, as documented.
        let (layer, kernel) = (unsafe { layer(name, input, flags) }?, size("kernel", kernel)?);
        add(model, out, |graph| layer.causal_conv(graph, kernel))
    })
}

/// Adds a Mamba block, whose input and result have shape (batch, length, channels). The block
/// applies an RMS norm, a projection, the causal convolution with SiLU, the selective scan, a SiLU
/// gate and an output projection, and adds the result to its input. Its parameters are
/// "name.norm.weight" and "name.mixer.*", as in transformers. If `name` is NULL, the block is named
/// with a number. The model's dtype must not be f64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_mamba_block(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    options: *const px_mamba_options,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_mamba_block", || {
        // SAFETY: a string or NULL, and a struct, as documented.
        let (layer, options) =
            unsafe { (layer(name, input, 0)?, read_struct("options", options, MAMBA_DEFAULTS)?) };
        add(model, out, |graph| {
            let defaults = MambaBlock::with_defaults(graph.shape(layer.input)?.width());
            let block = MambaBlock {
                inner_channels: size_or(
                    "inner_channels",
                    options.inner_channels,
                    defaults.inner_channels,
                )?,
                states: size("states", options.states)?,
                kernel: size("kernel", options.kernel)?,
                step_rank: size_or("step_rank", options.step_rank, defaults.step_rank)?,
                steps: [options.min_step, options.max_step],
                eps: options.eps,
                ..defaults
            };
            block.add(graph, &layer.name(graph), layer.input)
        })
    })
}

/// Adds an RWKV-4 block, whose input and result have shape (batch, length, channels). The block
/// applies time mixing and then channel mixing, each with a layer norm before it and a residual
/// connection around it. Its parameters are "name.ln1.*", "name.attention.*", "name.ln2.*" and
/// "name.feed_forward.*", as in transformers. If `name` is NULL, the block is named with a number.
/// The model's dtype must not be f64.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_rwkv_block(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    options: *const px_rwkv_options,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_rwkv_block", || {
        // SAFETY: a string or NULL, and a struct, as documented.
        let (layer, options) =
            unsafe { (layer(name, input, 0)?, read_struct("options", options, RWKV_DEFAULTS)?) };
        add(model, out, |graph| {
            let channels = graph.shape(layer.input)?.width();
            let block = RwkvBlock {
                attention_channels: size_or(
                    "attention_channels",
                    options.attention_channels,
                    channels,
                )?,
                hidden_channels: size_or(
                    "hidden_channels",
                    options.hidden_channels,
                    channels.saturating_mul(4),
                )?,
                eps: options.eps,
                block: extent("block", options.block)?,
                blocks: extent("blocks", options.blocks)?,
            };
            block.add(graph, &layer.name(graph), layer.input)
        })
    })
}

fn size_or(name: &str, value: i64, default: usize) -> Result<usize> {
    if value == 0 { Ok(default) } else { size(name, value) }
}
