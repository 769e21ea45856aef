//! The builders of Mamba and RWKV.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::layers::{add, layer};
use super::{px_model, px_node, px_status};
use crate::base::Result;
use crate::nn::{MambaBlock, RwkvBlock};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_mamba_options {
    pub struct_size: usize,
    /// The channels of the scan; 0, the default, for twice the input's.
    pub inner_channels: i64,
    /// Of each of those channels, up to 256; 16.
    pub states: i64,
    /// The taps of the convolution, up to 256; 4.
    pub kernel: i64,
    /// The width from which the steps are projected; 0, the default, for a sixteenth of the input's
    /// channels, rounded up.
    pub step_rank: i64,
    /// The channels' steps start evenly spaced in their logarithms between these two, 0.001 and 0.1.
    /// A channel remembers about the reciprocal of its step.
    pub min_step: f64,
    pub max_step: f64,
    /// Of the norm; 1e-5.
    pub eps: f64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_rwkv_options {
    pub struct_size: usize,
    /// The channels of the time mixing; 0, the default, for the input's.
    pub attention_channels: i64,
    /// Those of the channel mixing; 0, the default, for four times the input's.
    pub hidden_channels: i64,
    /// Of the norms; 1e-5.
    pub eps: f64,
    /// Its place in a stack, which sets how its decays and mixes start; 0 of 1.
    pub block: i64,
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

/// Sets the defaults. `size` is `sizeof *options`.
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

/// Sets the defaults. `size` is `sizeof *options`.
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

/// Adds px_causal_conv1d to (batch, length, channels), with "name.weight" of (channels, 1, kernel)
/// and "name.bias". `name` and `flags` are as for px_model_dense. Not for a model of f64.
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

/// Adds a block of Mamba, which keeps the shape (batch, length, channels): an RMS norm, a projection,
/// the causal convolution with SiLU, the selective scan, a SiLU gate and a projection back, all added
/// to the input. Its parameters are "name.norm.weight" and "name.mixer.*", as in transformers; a NULL
/// name becomes a number. Not for a model of f64.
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

/// Adds a block of RWKV-4, which keeps the shape (batch, length, channels): time mixing and then
/// channel mixing, each after a layer norm and added to its input. Its parameters are "name.ln1.*",
/// "name.attention.*", "name.ln2.*" and "name.feed_forward.*", as in transformers; a NULL name becomes
/// a number. Not for a model of f64.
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
