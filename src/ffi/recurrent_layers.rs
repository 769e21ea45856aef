//! The builders of recurrent and retention layers. Their inputs are (batch, length, channels).

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::layers::{add, add_node, layer, optional_node};
use super::retention::read_decays;
use super::{PX_NO_NODE, px_bool, px_cell, px_model, px_node, px_status};
use crate::base::Result;
use crate::graph::NodeId;
use crate::graph::ops::{Input, LastStep, Reshape, Retention};
use crate::nn::Stack;

/// The options of px_model_recurrent.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_recurrent_options {
    pub struct_size: usize,
    /// The number of stacked layers. Default: 1.
    pub layers: i64,
    /// Whether each layer also runs in reverse, and concatenates the results of both directions.
    /// Default: 0.
    pub bidirectional: px_bool,
    /// A node from px_model_lengths, or PX_NO_NODE if every sample has the full length.
    /// Default: PX_NO_NODE.
    pub lengths: px_node,
    /// The dropout rate between the layers, in training. Default: 0.
    pub dropout: f64,
    /// Either 0 or PX_LAYER_NO_BIAS. Default: 0.
    pub flags: u64,
}

growable!(px_recurrent_options: 40);

const DEFAULTS: px_recurrent_options = px_recurrent_options {
    struct_size: 0,
    layers: 1,
    bidirectional: 0,
    lengths: PX_NO_NODE,
    dropout: 0.0,
    flags: 0,
};

/// Fills `options` with the default values. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_recurrent_options_init(
    options: *mut px_recurrent_options,
    size: usize,
) -> px_status {
    guard("px_recurrent_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// Adds an input of float sequences. Calls pass it with shape (batch, length, channels), and may use
/// any length.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_sequences(
    model: *mut px_model,
    channels: i64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_sequences", || {
        let channels = size("channels", channels)?;
        add(model, out, |graph| graph.add(Input::sequences(graph, channels)))
    })
}

/// Adds an input that holds the length of each sample. Calls pass it as an integer tensor of shape
/// (batch). A call fails with PX_ERROR_DATA if a length is negative or exceeds the length of the
/// sequences. The input's gradient and relevance are 0.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_lengths(
    model: *mut px_model,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_lengths", || add_node(model, Input::lengths(), out))
}

/// Adds an RNN, LSTM or GRU as PyTorch defines it, with an initial state of zeros. See
/// px_recurrent_forward for the computation. `input` has shape (batch, length, channels), and the
/// result has shape (batch, length, directions * hidden).
///
/// The parameters of the first layer are "name.weight_ih_l0", "name.weight_hh_l0", "name.bias_ih_l0"
/// and "name.bias_hh_l0". Other layers have their own number in place of the 0, and the second
/// direction appends "_reverse". All are initialized from a normal distribution with standard
/// deviation `1 / sqrt(3 hidden)`. px_model_feed supports the layer unless it is bidirectional or
/// has lengths.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_recurrent(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    cell: px_cell,
    hidden: i64,
    options: *const px_recurrent_options,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_recurrent", || {
        // SAFETY: a struct, as documented.
        let options = unsafe { read_struct("options", options, DEFAULTS) }?;
        // SAFETY: a string or NULL, as documented.
        let layer = unsafe { layer(name, input, options.flags) }?;
        let stack = Stack {
            cell: decode("cell", cell)?,
            hidden: size("hidden", hidden)?,
            layers: size("layers", options.layers)?,
            bidirectional: boolean("bidirectional", options.bidirectional)?,
            dropout: options.dropout,
            lengths: optional_node(options.lengths),
        };
        add(model, out, |graph| layer.recurrent(graph, &stack))
    })
}

/// Adds a layer that selects the last step of each sample. `input` has shape
/// (batch, length, channels), and the result has shape (batch, channels). A sample of length 0 gives
/// zeros. `lengths` is PX_NO_NODE or a node from px_model_lengths. If `bidirectional` is 1, the
/// second half of the channels comes from the first step, where the reverse direction ends.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_last_step(
    model: *mut px_model,
    input: px_node,
    lengths: px_node,
    bidirectional: px_bool,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_last_step", || {
        let bidirectional = boolean("bidirectional", bidirectional)?;
        add_node(
            model,
            LastStep { x: input as NodeId, lengths: optional_node(lengths), bidirectional },
            out,
        )
    })
}

/// Adds a layer that applies px_retnet_forward, without any projections. `q` and `k` have shape
/// (batch, length, heads * key channels). `v` and the result have shape
/// (batch, length, heads * value channels). `decays` works as in px_retnet_forward.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_retention(
    model: *mut px_model,
    q: px_node,
    k: px_node,
    v: px_node,
    heads: i64,
    decays: *const f64,
    decay_count: usize,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_retention", || {
        // SAFETY: an array with its count, as documented.
        let decays = unsafe { listed((decays, decay_count), heads) }?;
        let [q, k, v] = [q, k, v].map(|node| node as NodeId);
        add(model, out, |graph| {
            let retained = graph.add(Retention { q, k, v, decays })?;
            graph.add(Reshape::merge_heads(retained))
        })
    })
}

/// Adds a RetNet block, whose input and result have shape (batch, length, channels). The block
/// applies gated retention with rotary positions and then an MLP, each with an RMS norm before it
/// and a residual connection around it. The number of channels per head must be even and at
/// most 256. `decays` works as in px_retnet_forward. The parameters are named "name.PART.weight",
/// where PART is retention_norm, q_proj, k_proj, v_proj, head_norm, g_proj, out_proj, mlp_norm,
/// up_proj or down_proj.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_retnet_block(
    model: *mut px_model,
    name: *const c_char,
    input: px_node,
    heads: i64,
    decays: *const f64,
    decay_count: usize,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_retnet_block", || {
        // SAFETY: a string or NULL, and an array, as documented.
        let (layer, decays) =
            unsafe { (layer(name, input, 0)?, listed((decays, decay_count), heads)?) };
        add(model, out, |graph| layer.retnet_block(graph, decays))
    })
}

unsafe fn listed(decays: (*const f64, usize), heads: i64) -> Result<Vec<f64>> {
    let heads = size("heads", heads)?;
    // SAFETY: the caller passes an array with its count.
    unsafe { read_decays(decays, heads) }.map(|decays| decays.0[..heads].to_vec())
}
