//! The builders of a transformer's layers.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use super::arguments::*;
use super::attention::read_attention_options;
use super::guard::guard;
use super::layers::{add, add_node, layer};
use super::rope::read_rotation;
use super::{
    PX_LAYER_NO_BIAS, PX_NO_NODE, px_attention_options, px_model, px_node, px_rope_options,
    px_status,
};
use crate::graph::{Heads, NodeKind};

/// Adds an input of integers, for token ids or a key mask. Calls pass it as (batch, length), with
/// any length from 1 to `max_length`. Its gradient is 0.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_tokens(
    model: *mut px_model,
    max_length: i64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_tokens", || {
        add_node(model, NodeKind::Tokens { max_length: size("max_length", max_length)? }, &[], out)
    })
}

/// Adds px_encoder, which gives (batch, length, channels). Its tables start normal with deviation
/// 0.02: "name.weight" of (vocabulary, channels) and, unless `position_name` is NULL, one of
/// (max_length, channels) under that name.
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

/// Adds px_linear without a bias, whose weight is a parameter that the model already has, such as an
/// embedding's table. The gradients of both uses add up.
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
            graph.add(NodeKind::Linear, &[input as usize, graph.parameter(weight)?.node])
        })
    })
}

/// Adds px_swiglu of two nodes of one shape.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_swiglu(
    model: *mut px_model,
    gate: px_node,
    up: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_swiglu", || add_node(model, NodeKind::Swiglu, &[gate, up], out))
}

/// Adds px_rope to (batch, length, heads * channels).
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
        add_node(model, NodeKind::Rope { heads: size("heads", heads)?, rotation }, &[input], out)
    })
}

/// Adds px_attention, without projections. `q` and the result are (batch, queries, heads * channels),
/// and `k` and `v` (batch, keys, key_heads * channels). If those two are PX_NO_NODE, `q` holds all
/// three side by side. `key_mask` is PX_NO_NODE or from px_model_tokens. Dropout acts in training only.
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
        let px_attention_options { scale, dropout, causal, .. } =
            unsafe { read_attention_options(options) }?;
        let (heads, key_heads) = (size("heads", heads)?, size("key_heads", key_heads)?);
        let (causal, masked) = (causal == 1, key_mask != PX_NO_NODE);
        let mut inputs = if [k, v] == [PX_NO_NODE; 2] { vec![q] } else { vec![q, k, v] };
        inputs.extend(masked.then_some(key_mask));
        add_node(
            model,
            NodeKind::Attention(Heads { heads, key_heads, causal, masked, scale, dropout }),
            &inputs,
            out,
        )
    })
}
