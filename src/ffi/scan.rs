use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::ops::WriteMode;
use crate::ops::scan::*;

impl Holder {
    fn mamba(&mut self, [x, z, a, b, c, d, state]: [Option<&px_tensor>; 7]) -> Result<MambaInputs> {
        Ok(MambaInputs {
            x: self.operand("x", x)?,
            z: self.operand("z", z)?,
            a: self.operand("a", a)?,
            b: self.operand("b", b)?,
            c: self.operand("c", c)?,
            d: self.optional("d", d)?,
            initial_state: self.optional("initial_state", state)?,
        })
    }

    fn rwkv(&mut self, [r, k, v, w, u, state]: [Option<&px_tensor>; 6]) -> Result<RwkvInputs> {
        Ok(RwkvInputs {
            r: self.optional("r", r)?,
            k: self.operand("k", k)?,
            v: self.operand("v", v)?,
            w: self.operand("w", w)?,
            u: self.operand("u", u)?,
            initial_state: self.optional("initial_state", state)?,
        })
    }

    fn conv(&mut self, [x, weight, bias, state]: [Option<&px_tensor>; 4]) -> Result<ConvInputs> {
        Ok(ConvInputs {
            x: self.operand("x", x)?,
            taps: Taps::Weights {
                weight: self.operand("weight", weight)?,
                bias: self.optional("bias", bias)?,
            },
            initial_state: self.optional("initial_state", state)?,
        })
    }

    fn shift(&mut self, [x, mu, state]: [Option<&px_tensor>; 3]) -> Result<ConvInputs> {
        Ok(ConvInputs {
            x: self.operand("x", x)?,
            taps: Taps::Mixes(self.operand("mu", mu)?),
            initial_state: self.optional("initial_state", state)?,
        })
    }

    fn relevance(&mut self, [y, relevance]: [Option<&px_tensor>; 2], eps: f64) -> Result<Upstream> {
        let rule = Some(EpsilonRule { y: self.operand("y", y)?, eps });
        Ok(Upstream { dy: self.operand("relevance", relevance)?, rule })
    }
}

/// Computes Mamba's selective scan. For each channel, with `delta = softplus(z)`, it computes
/// `h[t] = exp(delta[t] a) h[t-1] + delta[t] b[t] x[t]` and `y[t] = c[t].h[t] + d x[t]`.
///
/// `x`, `z` and `y` have shape (batch, length, channels). `b` and `c` have shape
/// (batch, length, states), with 1 to 256 states. All five are f32, f16 or bf16. `a` has shape
/// (channels, states), and `d` has shape (channels) or is NULL. `a` and `d` may be f32 if `x` is
/// half precision. Fails with PX_ERROR_DATA if an element of `a` is positive.
///
/// `initial_state` and `final_state` are f32 tensors of shape (batch, channels, states). As in every
/// scan, `initial_state` may be NULL, which means zeros and starts a new sequence. `final_state` may
/// be NULL, and may overwrite `initial_state`. Processing a sequence in chunks gives bit-identical
/// results to processing it whole.
#[unsafe(no_mangle)]
pub extern "C" fn px_mamba_forward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    z: Option<&px_tensor>,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    c: Option<&px_tensor>,
    d: Option<&px_tensor>,
    initial_state: Option<&px_tensor>,
    y: Option<&px_tensor>,
    final_state: Option<&px_tensor>,
) -> px_status {
    guard("px_mamba_forward", || {
        let held = &mut Holder::default();
        open_device(device)?.run(Mamba {
            inputs: held.mamba([x, z, a, b, c, d, initial_state])?,
            y: held.operand("y", y)?,
            final_state: held.optional("final_state", final_state)?,
        })
    })
}

/// Computes the gradients of px_mamba_forward. Each gradient has the shape and dtype of its operand,
/// but `da` and `dd` may be f32 if `x` is half precision. Each output may be NULL. `dfinal_state` is
/// NULL, or the `dinitial_state` of the following chunk. The states are recomputed, so the forward
/// pass need not have run.
#[unsafe(no_mangle)]
pub extern "C" fn px_mamba_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    z: Option<&px_tensor>,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    c: Option<&px_tensor>,
    d: Option<&px_tensor>,
    initial_state: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    dfinal_state: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dz: Option<&px_tensor>,
    da: Option<&px_tensor>,
    db: Option<&px_tensor>,
    dc: Option<&px_tensor>,
    dd: Option<&px_tensor>,
    dinitial_state: Option<&px_tensor>,
) -> px_status {
    guard("px_mamba_backward", || {
        let (mode, held) = (decode("mode", mode)?, &mut Holder::default());
        open_device(device)?.run(MambaBackward {
            inputs: held.mamba([x, z, a, b, c, d, initial_state])?,
            upstream: Upstream::gradient(held.operand("dy", dy)?),
            dfinal_state: held.optional("dfinal_state", dfinal_state)?,
            mode,
            dx: held.optional("dx", dx)?,
            dz: held.optional("dz", dz)?,
            da: held.optional("da", da)?,
            db: held.optional("db", db)?,
            dc: held.optional("dc", dc)?,
            dd: held.optional("dd", dd)?,
            dinitial_state: held.optional("dinitial_state", dinitial_state)?,
        })
    })
}

/// Computes the relevance of `x` from the relevance of `y`, the output of px_mamba_forward. `delta`,
/// `a`, `b` and `c` are treated as constants (MambaLRP, Jafari et al. 2024). `y` is then a sum of
/// terms that are linear in `x`, and each term receives its value times `relevance / stab(y)`. The
/// contribution of an initial state to `y` absorbs its share. `relevance` and `out` have the shape
/// and dtype of `x`, but may be f32 if `x` is half precision. `eps` must be at least 0.
#[unsafe(no_mangle)]
pub extern "C" fn px_mamba_lrp(
    device: *mut px_device,
    x: Option<&px_tensor>,
    z: Option<&px_tensor>,
    a: Option<&px_tensor>,
    b: Option<&px_tensor>,
    c: Option<&px_tensor>,
    d: Option<&px_tensor>,
    y: Option<&px_tensor>,
    relevance: Option<&px_tensor>,
    eps: f64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_mamba_lrp", || {
        let held = &mut Holder::default();
        open_device(device)?.run(MambaBackward {
            inputs: held.mamba([x, z, a, b, c, d, None])?,
            upstream: held.relevance([y, relevance], eps)?,
            dfinal_state: None,
            mode: WriteMode::Overwrite,
            dx: Some(held.operand("out", out)?),
            dz: None,
            da: None,
            db: None,
            dc: None,
            dd: None,
            dinitial_state: None,
        })
    })
}

/// Computes a causal depthwise convolution, which filters each channel separately:
/// `y[t] = bias + sum(weight[j] x[t - (kernel - 1) + j])`.
///
/// `x` and `y` have shape (batch, length, channels), and are f32, f16 or bf16. `weight` has shape
/// (channels, kernel), with a kernel size from 1 to 256, and `bias` has shape (channels) or is NULL.
/// Both may be f32 if `x` is half precision. The states hold the latest steps of the input. They are
/// f32 tensors of shape (batch, kernel - 1, channels), and work as in px_mamba_forward.
#[unsafe(no_mangle)]
pub extern "C" fn px_causal_conv1d(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    initial_state: Option<&px_tensor>,
    y: Option<&px_tensor>,
    final_state: Option<&px_tensor>,
) -> px_status {
    guard("px_causal_conv1d", || {
        let held = &mut Holder::default();
        open_device(device)?.run(CausalConv {
            inputs: held.conv([x, weight, bias, initial_state])?,
            y: held.operand("y", y)?,
            final_state: held.optional("final_state", final_state)?,
        })
    })
}

/// Computes the gradients of px_causal_conv1d. The operands follow the rules of px_mamba_backward.
#[unsafe(no_mangle)]
pub extern "C" fn px_causal_conv1d_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    initial_state: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    dfinal_state: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dweight: Option<&px_tensor>,
    dbias: Option<&px_tensor>,
    dinitial_state: Option<&px_tensor>,
) -> px_status {
    guard("px_causal_conv1d_backward", || {
        let (mode, held) = (decode("mode", mode)?, &mut Holder::default());
        open_device(device)?.run(CausalConvBackward {
            inputs: held.conv([x, weight, None, initial_state])?,
            upstream: Upstream::gradient(held.operand("dy", dy)?),
            dfinal_state: held.optional("dfinal_state", dfinal_state)?,
            mode,
            dx: held.optional("dx", dx)?,
            dweight: held.optional("dweight", dweight)?,
            dbias: held.optional("dbias", dbias)?,
            dinitial_state: held.optional("dinitial_state", dinitial_state)?,
        })
    })
}

/// Computes RWKV's token shift, `y[m, :, t] = mu[m] x[t] + (1 - mu[m]) x[t-1]`, for each mix `m`,
/// such as the mixes for r, k and v.
///
/// `x` has shape (batch, length, channels), and `y` has shape (mixes, batch, length, channels). Both
/// are f32, f16 or bf16. `mu` has shape (mixes, channels), with at least one mix, and may be f32 if
/// `x` is half precision. The states hold the latest step of the input. They are f32 tensors of
/// shape (batch, 1, channels), and work as in px_mamba_forward.
#[unsafe(no_mangle)]
pub extern "C" fn px_rwkv_token_shift(
    device: *mut px_device,
    x: Option<&px_tensor>,
    mu: Option<&px_tensor>,
    initial_state: Option<&px_tensor>,
    y: Option<&px_tensor>,
    final_state: Option<&px_tensor>,
) -> px_status {
    guard("px_rwkv_token_shift", || {
        let held = &mut Holder::default();
        open_device(device)?.run(CausalConv {
            inputs: held.shift([x, mu, initial_state])?,
            y: held.operand("y", y)?,
            final_state: held.optional("final_state", final_state)?,
        })
    })
}

/// Computes the gradients of px_rwkv_token_shift. `dx` is summed over the mixes. The operands follow
/// the rules of px_mamba_backward.
#[unsafe(no_mangle)]
pub extern "C" fn px_rwkv_token_shift_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    mu: Option<&px_tensor>,
    initial_state: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    dfinal_state: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dmu: Option<&px_tensor>,
    dinitial_state: Option<&px_tensor>,
) -> px_status {
    guard("px_rwkv_token_shift_backward", || {
        let (mode, held) = (decode("mode", mode)?, &mut Holder::default());
        open_device(device)?.run(CausalConvBackward {
            inputs: held.shift([x, mu, initial_state])?,
            upstream: Upstream::gradient(held.operand("dy", dy)?),
            dfinal_state: held.optional("dfinal_state", dfinal_state)?,
            mode,
            dx: held.optional("dx", dx)?,
            dweight: held.optional("dmu", dmu)?,
            dbias: None,
            dinitial_state: held.optional("dinitial_state", dinitial_state)?,
        })
    })
}

/// Computes the relevance of `x` from the relevance of `y`, the output of px_rwkv_token_shift. It
/// uses the epsilon rule, and sums over the mixes. The other rules are those of px_mamba_lrp.
#[unsafe(no_mangle)]
pub extern "C" fn px_rwkv_token_shift_lrp(
    device: *mut px_device,
    x: Option<&px_tensor>,
    mu: Option<&px_tensor>,
    y: Option<&px_tensor>,
    relevance: Option<&px_tensor>,
    eps: f64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_rwkv_token_shift_lrp", || {
        let held = &mut Holder::default();
        open_device(device)?.run(CausalConvBackward {
            inputs: held.shift([x, mu, None])?,
            upstream: held.relevance([y, relevance], eps)?,
            dfinal_state: None,
            mode: WriteMode::Overwrite,
            dx: Some(held.operand("out", out)?),
            dweight: None,
            dbias: None,
            dinitial_state: None,
        })
    })
}

/// Computes the time mixing of RWKV-4. Each step outputs `y[t] = sigmoid(r[t]) (a + e^(u + k[t])
/// v[t]) / (b + e^(u + k[t]))`, and then updates `a = e^-w a + e^k[t] v[t]` and
/// `b = e^-w b + e^k[t]`. The exponentials never overflow.
///
/// `r`, `k`, `v` and `y` have shape (batch, length, channels), and are f32, f16 or bf16. If `r` is
/// NULL, the output is not gated. `w` and `u` have shape (channels), and may be f32 if `k` is half
/// precision. Fails with PX_ERROR_DATA if an element of `w` is negative.
///
/// The states are f32 tensors of shape (batch, 3, channels), and work as in px_mamba_forward. Their
/// three rows are `a e^-p`, `b e^-p` and a running maximum `p`. A `b` of 0 means that no step has
/// been processed.
#[unsafe(no_mangle)]
pub extern "C" fn px_rwkv_forward(
    device: *mut px_device,
    r: Option<&px_tensor>,
    k: Option<&px_tensor>,
    v: Option<&px_tensor>,
    w: Option<&px_tensor>,
    u: Option<&px_tensor>,
    initial_state: Option<&px_tensor>,
    y: Option<&px_tensor>,
    final_state: Option<&px_tensor>,
) -> px_status {
    guard("px_rwkv_forward", || {
        let held = &mut Holder::default();
        open_device(device)?.run(Rwkv {
            inputs: held.rwkv([r, k, v, w, u, initial_state])?,
            y: held.operand("y", y)?,
            final_state: held.optional("final_state", final_state)?,
        })
    })
}

/// Computes the gradients of px_rwkv_forward. The operands follow the rules of px_mamba_backward,
/// and `dr` requires `r`. The gradient of a state has shape (batch, 2, channels). It covers the
/// state's first two rows, with `p` held constant.
#[unsafe(no_mangle)]
pub extern "C" fn px_rwkv_backward(
    device: *mut px_device,
    r: Option<&px_tensor>,
    k: Option<&px_tensor>,
    v: Option<&px_tensor>,
    w: Option<&px_tensor>,
    u: Option<&px_tensor>,
    initial_state: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    dfinal_state: Option<&px_tensor>,
    mode: px_write_mode,
    dr: Option<&px_tensor>,
    dk: Option<&px_tensor>,
    dv: Option<&px_tensor>,
    dw: Option<&px_tensor>,
    du: Option<&px_tensor>,
    dinitial_state: Option<&px_tensor>,
) -> px_status {
    guard("px_rwkv_backward", || {
        let (mode, held) = (decode("mode", mode)?, &mut Holder::default());
        open_device(device)?.run(RwkvBackward {
            inputs: held.rwkv([r, k, v, w, u, initial_state])?,
            upstream: Upstream::gradient(held.operand("dy", dy)?),
            dfinal_state: held.optional("dfinal_state", dfinal_state)?,
            mode,
            dr: held.optional("dr", dr)?,
            dk: held.optional("dk", dk)?,
            dv: held.optional("dv", dv)?,
            dw: held.optional("dw", dw)?,
            du: held.optional("du", du)?,
            dinitial_state: held.optional("dinitial_state", dinitial_state)?,
        })
    })
}

/// Computes the relevance of `v` from the relevance of `y`, the output of px_rwkv_forward for the
/// same operands. `v` is the only input that receives relevance. The other rules are those of
/// px_mamba_lrp.
#[unsafe(no_mangle)]
pub extern "C" fn px_rwkv_lrp(
    device: *mut px_device,
    r: Option<&px_tensor>,
    k: Option<&px_tensor>,
    v: Option<&px_tensor>,
    w: Option<&px_tensor>,
    u: Option<&px_tensor>,
    initial_state: Option<&px_tensor>,
    y: Option<&px_tensor>,
    relevance: Option<&px_tensor>,
    eps: f64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_rwkv_lrp", || {
        let held = &mut Holder::default();
        open_device(device)?.run(RwkvBackward {
            inputs: held.rwkv([r, k, v, w, u, initial_state])?,
            upstream: held.relevance([y, relevance], eps)?,
            dfinal_state: None,
            mode: WriteMode::Overwrite,
            dr: None,
            dk: None,
            dv: Some(held.operand("out", out)?),
            dw: None,
            du: None,
            dinitial_state: None,
        })
    })
}
