use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_bool, px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::base::philox::Stream;
use crate::ops::attention::{Attended, Attention, AttentionBackward};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_attention_options {
    pub struct_size: usize,
    /// On the scores; 0, the default, for `1 / sqrt(channels)`.
    pub scale: f64,
    /// The rate at which weights are dropped; 0.
    pub dropout: f64,
    /// The stream of the dropout. The mask is the one that px_dropout draws for the tensor of the
    /// weights with `first` 0. A layer takes its model's stream instead.
    pub seed: u64,
    pub item: u64,
    pub stage: u32,
    /// With 1, query `t` sees the keys up to `t + keys - queries`: the last query sees all. 0 by default.
    pub causal: px_bool,
    /// Unless 0, the default, a causal query sees only the last so many of those keys.
    pub window: i64,
}

growable!(px_attention_options: 56);

const DEFAULTS: px_attention_options = px_attention_options {
    struct_size: 0,
    scale: 0.0,
    dropout: 0.0,
    seed: 0,
    item: 0,
    stage: 0,
    causal: 0,
    window: 0,
};

/// Sets the defaults. `size` is `sizeof *options`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_attention_options_init(
    options: *mut px_attention_options,
    size: usize,
) -> px_status {
    guard("px_attention_options_init", || {
        // SAFETY: the struct has `size` bytes.
        unsafe { initialize(options, size, DEFAULTS) }
    })
}

/// `out = softmax(scale * q k') v` for each head, in memory that is linear in the length.
///
/// `q` and `out` are floats of (batch, queries, heads, channels), with up to 256 channels; `k` and `v`
/// are (batch, keys, key heads, channels). The heads are a multiple of the key heads, and neighbouring
/// heads share one. Other layouts are views: for a packed projection, reshape it to (batch, length,
/// heads + 2 * key heads, channels) and slice that axis.
///
/// `key_mask` is NULL, or bool or integers of (batch, keys), where 0 hides a key. What the masks hide
/// has no effect, even if it is NaN, and a query that sees no key gives 0.
///
/// `lse`, which the backward pass needs, is NULL or f32 (f64 for f64) of (batch, heads, queries): the
/// log-sum-exp of each query's scores. `weights` is NULL or (batch, heads, queries, keys), of `q`'s
/// dtype or f32 beside a half one: the softmax after dropout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_attention(
    device: *mut px_device,
    q: Option<&px_tensor>,
    k: Option<&px_tensor>,
    v: Option<&px_tensor>,
    key_mask: Option<&px_tensor>,
    options: *const px_attention_options,
    out: Option<&px_tensor>,
    lse: Option<&px_tensor>,
    weights: Option<&px_tensor>,
) -> px_status {
    guard("px_attention", || {
        let held = &mut Holder::default();
        // SAFETY: a struct, as documented.
        let (device, inputs) =
            (open_device(device)?, unsafe { attended(held, [q, k, v, key_mask], options) }?);
        device.run(Attention {
            inputs,
            used_keys: None,
            out: held.operand("out", out)?,
            lse: held.optional("lse", lse)?,
            weights: held.optional("weights", weights)?,
        })
    })
}

/// The gradients of px_attention, from the same inputs and options, its output `y` and its `lse`.
/// Each may be NULL, and they may be slices of one packed tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_attention_backward(
    device: *mut px_device,
    q: Option<&px_tensor>,
    k: Option<&px_tensor>,
    v: Option<&px_tensor>,
    key_mask: Option<&px_tensor>,
    options: *const px_attention_options,
    y: Option<&px_tensor>,
    lse: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dq: Option<&px_tensor>,
    dk: Option<&px_tensor>,
    dv: Option<&px_tensor>,
) -> px_status {
    guard("px_attention_backward", || {
        let held = &mut Holder::default();
        // SAFETY: a struct, as documented.
        let (device, inputs) =
            (open_device(device)?, unsafe { attended(held, [q, k, v, key_mask], options) }?);
        device.run(AttentionBackward {
            inputs,
            y: held.operand("y", y)?,
            lse: held.operand("lse", lse)?,
            dy: held.operand("dy", dy)?,
            mode: decode("mode", mode)?,
            dq: held.optional("dq", dq)?,
            dk: held.optional("dk", dk)?,
            dv: held.optional("dv", dv)?,
        })
    })
}

pub(super) unsafe fn read_attention_options(
    options: *const px_attention_options,
) -> Result<px_attention_options> {
    // SAFETY: the caller passes a struct or NULL.
    let options = unsafe { read_struct("options", options, DEFAULTS) }?;
    boolean("causal", options.causal).map(|_| options)
}

unsafe fn attended(
    held: &mut Holder,
    [q, k, v, key_mask]: [Option<&px_tensor>; 4],
    options: *const px_attention_options,
) -> Result<Attended> {
    // SAFETY: the caller passes a struct or NULL.
    let options = unsafe { read_attention_options(options) }?;
    Ok(Attended {
        q: held.operand("q", q)?,
        k: held.operand("k", k)?,
        v: held.operand("v", v)?,
        key_mask: held.optional("key_mask", key_mask)?,
        causal: options.causal == 1,
        window: extent("window", options.window)?,
        scale: options.scale,
        dropout: options.dropout,
        stream: Stream::new(options.seed, options.stage, options.item),
        item_offset: None,
    })
}
