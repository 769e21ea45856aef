use super::arguments::{array, decode};
use super::device::open_device;
use super::guard::guard;
use super::operands::{Holder, run_op};
use super::{px_device, px_status, px_tensor, px_write_mode};
use crate::base::{Result, ensure};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::retention::*;

/// Computes RetNet's retention for each head: `S[t] = decay S[t-1] + k[t]^T v[t]` and
/// `y[t] = q[t] S[t]`. Time and memory are linear in the sequence length. A step never affects
/// earlier steps, even if it is NaN.
///
/// `q` and `k` are float tensors of shape (batch, length, heads, key channels), with up to 64 heads.
/// `v` and `y` have shape (batch, length, heads, value channels). `decays` is a host array with a
/// value from 0 to 1 for each head. If it is empty, the decays are `1 - 2^(-5 - head)`.
/// `initial_state` may be NULL, which means zeros. `final_state` may be NULL, and may overwrite
/// `initial_state`. Both states have shape (batch, heads, key channels, value channels) and the
/// dtype of `q`, or f32 if `q` is half precision.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_retnet_forward(
    device: *mut px_device,
    q: Option<&px_tensor>,
    k: Option<&px_tensor>,
    v: Option<&px_tensor>,
    decays: *const f64,
    decay_count: usize,
    initial_state: Option<&px_tensor>,
    y: Option<&px_tensor>,
    final_state: Option<&px_tensor>,
) -> px_status {
    guard("px_retnet_forward", || {
        let (device, held) = (open_device(device)?, &mut Holder::default());
        device.run(Retention {
            // SAFETY: an array, as documented.
            inputs: unsafe { retained(held, [q, k, v, initial_state], (decays, decay_count)) }?,
            y: held.operand("y", y)?,
            last: held.optional("final_state", final_state)?,
        })
    })
}

/// Computes the gradients of px_retnet_forward from the inputs of the forward pass. `dfinal_state`
/// may be NULL, which means zeros. Each output may be NULL. All gradients have the dtype of `q`, or
/// f32 if `q` is half precision.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_retnet_backward(
    device: *mut px_device,
    q: Option<&px_tensor>,
    k: Option<&px_tensor>,
    v: Option<&px_tensor>,
    decays: *const f64,
    decay_count: usize,
    initial_state: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    dfinal_state: Option<&px_tensor>,
    mode: px_write_mode,
    dq: Option<&px_tensor>,
    dk: Option<&px_tensor>,
    dv: Option<&px_tensor>,
    dinitial_state: Option<&px_tensor>,
) -> px_status {
    guard("px_retnet_backward", || {
        let (device, held) = (open_device(device)?, &mut Holder::default());
        device.run(RetentionBackward {
            // SAFETY: an array, as documented.
            inputs: unsafe { retained(held, [q, k, v, initial_state], (decays, decay_count)) }?,
            relevance: None,
            dy: held.operand("dy", dy)?,
            dlast: held.optional("dfinal_state", dfinal_state)?,
            mode: decode("mode", mode)?,
            outputs: held.optionals(["dq", "dk", "dv"], [dq, dk, dv])?,
            dinitial: held.optional("dinitial_state", dinitial_state)?,
        })
    })
}

/// Propagates relevance backward through px_retnet_forward, given the inputs of the forward pass and
/// its output `y`. The readout uses the bilinear rule, `r_y / stab(2 y)`, and each score's relevance
/// is split equally between its query and its key. The initial state is treated as a constant. Each
/// output may be NULL. Relevance has the dtype of `q`, or f32 if `q` is half precision.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_retnet_lrp(
    device: *mut px_device,
    q: Option<&px_tensor>,
    k: Option<&px_tensor>,
    v: Option<&px_tensor>,
    decays: *const f64,
    decay_count: usize,
    initial_state: Option<&px_tensor>,
    y: Option<&px_tensor>,
    r_y: Option<&px_tensor>,
    eps: f64,
    r_q: Option<&px_tensor>,
    r_k: Option<&px_tensor>,
    r_v: Option<&px_tensor>,
) -> px_status {
    guard("px_retnet_lrp", || {
        let (device, held) = (open_device(device)?, &mut Holder::default());
        device.run(RetentionBackward {
            // SAFETY: an array, as documented.
            inputs: unsafe { retained(held, [q, k, v, initial_state], (decays, decay_count)) }?,
            relevance: Some((held.operand("y", y)?, eps)),
            dy: held.operand("r_y", r_y)?,
            dlast: None,
            mode: WriteMode::Overwrite,
            outputs: held.optionals(["r_q", "r_k", "r_v"], [r_q, r_k, r_v])?,
            dinitial: None,
        })
    })
}

/// Computes the retention scores for inspection. This is the first half of the parallel form of
/// px_retnet_forward. `scores` has shape (batch, heads, length, length) and the dtype of `q`, or f32
/// if `q` is half precision. The entry in row t and column s is `decay^(t - s) q[t].k[s]` for s up
/// to t, and 0 otherwise.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_retnet_scores(
    device: *mut px_device,
    q: Option<&px_tensor>,
    k: Option<&px_tensor>,
    decays: *const f64,
    decay_count: usize,
    scores: Option<&px_tensor>,
) -> px_status {
    guard("px_retnet_scores", || {
        let (device, held) = (open_device(device)?, &mut Holder::default());
        let q = held.operand("q", q)?;
        device.run(RetentionScores {
            q,
            k: held.operand("k", k)?,
            // SAFETY: an array, as documented.
            decays: unsafe { decays_for(&q, (decays, decay_count)) }?,
            scores: held.operand("scores", scores)?,
        })
    })
}

/// Computes `y = scores v` for each head, which is the second half of the parallel form of
/// retention. All three tensors have the same dtype.
#[unsafe(no_mangle)]
pub extern "C" fn px_retnet_readout(
    device: *mut px_device,
    scores: Option<&px_tensor>,
    v: Option<&px_tensor>,
    y: Option<&px_tensor>,
) -> px_status {
    guard("px_retnet_readout", || run_op!(device, RetentionReadout {}, scores, v, y))
}

pub(super) unsafe fn read_decays(
    (first, count): (*const f64, usize),
    heads: usize,
) -> Result<Decays> {
    check_heads(heads)?;
    if count == 0 {
        return Ok(Decays::standard());
    }
    ensure!(
        count == heads,
        Argument,
        "decay_count is {count}, expected 0 or the number of heads ({heads})"
    );
    // SAFETY: the caller passes an array with its count.
    Decays::new(unsafe { array("decays", first, count, MAX_HEADS) }?)
}

unsafe fn decays_for(q: &View, decays: (*const f64, usize)) -> Result<Decays> {
    expect_steps("q", q)?;
    // SAFETY: the caller passes an array with its count.
    unsafe { read_decays(decays, q.shape()[2]) }
}

unsafe fn retained(
    held: &mut Holder,
    [q, k, v, initial_state]: [Option<&px_tensor>; 4],
    decays: (*const f64, usize),
) -> Result<Retained> {
    let q = held.operand("q", q)?;
    Ok(Retained {
        q,
        k: held.operand("k", k)?,
        v: held.operand("v", v)?,
        // SAFETY: the caller passes an array with its count.
        decays: unsafe { decays_for(&q, decays) }?,
        initial: held.optional("initial_state", initial_state)?,
    })
}
