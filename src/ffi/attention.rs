use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_bool, px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::base::philox::Stream;
use crate::ops::attention::{Attended, Attention, AttentionBackward};

/// The options of scaled dot-product attention.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct px_attention_options {
    pub struct_size: usize,
    /// The factor on the attention scores, where 0 means `1 / sqrt(channels)`. Default: 0.
    pub scale: f64,
    /// The dropout rate of the attention weights. Default: 0.
    pub dropout: f64,
    /// The seed of the dropout's random stream (seed, stage, item). The mask is the one that
    /// px_dropout draws for the tensor of attention weights with a `first` of 0. An attention layer
    /// uses its model's stream instead. Default: 0.
    pub seed: u64,
    /// The item of the dropout's random stream. Default: 0.
    pub item: u64,
    /// The stage of the dropout's random stream. Default: 0.
    pub stage: u32,
    /// Whether to apply a causal mask. Query `t` then attends to the keys up to
    /// `t + keys - queries`, so the last query attends to all keys. Default: 0.
    pub causal: px_bool,
    /// The size of a sliding window: a causal query attends only to the last `window` of the keys
    /// that the causal mask allows. A value of 0 means no window. Default: 0.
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

/// Fills `options` with the default values. `size` is `sizeof *options`.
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

/// Computes scaled dot-product attention, `out = softmax(scale * q k^T) v`, for each head. Its
/// memory use is linear in the sequence length.
///
/// `q` and `out` are float tensors of shape (batch, queries, heads, channels), with up to 256
/// channels. `k` and `v` have shape (batch, keys, key heads, channels). The number of heads is a
/// multiple of the number of key heads, and adjacent heads share a key head. Use views for other
/// layouts: for a packed projection, reshape it to (batch, length, heads + 2 * key heads, channels)
/// and slice the head axis.
///
/// `key_mask` is NULL, or a bool or integer tensor of shape (batch, keys) in which 0 masks a key.
/// Masked values have no effect, even if they are NaN. A query whose keys are all masked gives 0.
///
/// `lse` receives the log-sum-exp of each query's scores, which the backward pass needs. It has
/// shape (batch, heads, queries), and is f32, or f64 for f64 inputs. `weights` receives the softmax
/// after dropout. It has shape (batch, heads, queries, keys) and the dtype of `q`, or f32 if `q` is
/// half precision. Each of the two may be NULL.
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

/// Computes the gradients of px_attention. Pass the inputs and options of the forward pass, its
/// output `y` and its `lse`. Each of `dq`, `dk` and `dv` may be NULL, and they may be slices of one
/// packed tensor.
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
