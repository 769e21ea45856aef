//! The builders of a transformer's layers.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::attention::read_attention_options;
use super::guard::guard;
use super::layers::{add, add_node, layer, optional_node};
use super::rope::read_rotation;
use super::{
    PX_LAYER_NO_BIAS, PX_NO_NODE, px_attention_options, px_model, px_node, px_rope_options,
    px_status,
};
use crate::graph::NodeId;
use crate::graph::ops::{Attention, AttentionSettings, Input, Linear, Rope, Swiglu};

/// Adds an integer input, for token ids or a key mask. Calls pass it with shape (batch, length),
/// where the length is from 1 to `max_length`. Its gradient is 0.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_tokens(
    model: *mut px_model,
    max_length: i64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_tokens", || {
        let max_length = size("max_length", max_length)?;
        add(model, out, |graph| graph.add(Input::tokens(graph, max_length)))
    })
}

/// Adds an embedding layer, which applies px_encoder to `tokens` and has a result of shape
/// (batch, length, channels). The token table is "name.weight", with shape (vocabulary, channels).
/// Unless `position_name` is NULL, the layer also has a position table under that name, with shape
/// (max_length, channels). Both are initialized from a normal distribution with standard deviation
/// 0.02.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_embedding(
    model: *mut px_model,
    name: *const c_char,
    position_name: *const c_char,
    tokens: px_node,
    vocabulary: i64,
    channels: i64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_embedding", || {
        // SAFETY: strings or NULL, as documented.
        let (layer, position_name) = unsafe {
            (layer(name, tokens, PX_LAYER_NO_BIAS)?, optional_text("position_name", position_name)?)
        };
        let (vocabulary, channels) = (size("vocabulary", vocabulary)?, size("channels", channels)?);
        add(model, out, |graph| layer.embedding(graph, [vocabulary, channels], position_name))
    })
}

/// Adds a dense layer with tied weights, which applies px_linear without a bias. `weight` is the
/// name of an existing parameter, such as an embedding table. The gradients from both uses of the
/// parameter are summed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_tied_dense(
    model: *mut px_model,
    input: px_node,
    weight: *const c_char,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_tied_dense", || {
        // SAFETY: a string, as documented.
        let weight = unsafe { text("weight", weight) }?;
        add(model, out, |graph| {
            graph.add(Linear {
                x: input as NodeId,
                weight: graph.parameter(weight)?.node,
                bias: None,
            })
        })
    })
}

/// Adds a layer that applies px_swiglu to the nodes `gate` and `up`, which have the same shape.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_swiglu(
    model: *mut px_model,
    gate: px_node,
    up: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_swiglu", || {
        add_node(model, Swiglu { gate: gate as NodeId, up: up as NodeId }, out)
    })
}

/// Adds a layer that applies px_rope to `input`, which has shape (batch, length, heads * channels).
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_rope(
    model: *mut px_model,
    input: px_node,
    heads: i64,
    options: *const px_rope_options,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_rope", || {
        // SAFETY: a struct, as documented.
        let rotation = unsafe { read_rotation(options) }?;
        add_node(model, Rope { x: input as NodeId, heads: size("heads", heads)?, rotation }, out)
    })
}

/// Adds a layer that applies px_attention, without any projections. `q` and the result have shape
/// (batch, queries, heads * channels). `k` and `v` have shape (batch, keys, key_heads * channels).
/// If both are PX_NO_NODE, `q` holds the queries, keys and values, concatenated along its last axis.
/// `key_mask` is PX_NO_NODE, or an integer or bool node of shape (batch, keys). Dropout is applied
/// only in training.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_attention(
    model: *mut px_model,
    q: px_node,
    k: px_node,
    v: px_node,
    key_mask: px_node,
    heads: i64,
    key_heads: i64,
    options: *const px_attention_options,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_attention", || {
        // SAFETY: a struct, as documented.
        let px_attention_options { scale, dropout, causal, window, .. } =
            unsafe { read_attention_options(options) }?;
        let (heads, key_heads) = (size("heads", heads)?, size("key_heads", key_heads)?);
        let (causal, window) = (causal == 1, extent("window", window)?);
        let settings = AttentionSettings { heads, key_heads, causal, window, scale, dropout };
        let keys_and_values = ([k, v] != [PX_NO_NODE; 2]).then_some([k as NodeId, v as NodeId]);
        add_node(
            model,
            Attention {
                q: q as NodeId,
                keys_and_values,
                key_mask: optional_node(key_mask),
                settings,
            },
            out,
        )
    })
}
