use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor, px_write_mode};
use crate::ops::norm::{LayerNorm, LayerNormBackward, Residual};

/// Applies layer normalization over the last axis of the float tensor `x`:
/// `out = (x - mean) * rstd * weight + bias`, where `rstd = 1 / sqrt(variance + eps)`. Supports
/// in-place operation.
///
/// `weight` and `bias` are vectors with the length of that axis, and may be f32 if `x` is half
/// precision. `mean` and `rstd` receive one value per row, in any float dtype. Each of these four
/// may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_layer_norm(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    eps: f64,
    out: Option<&px_tensor>,
    mean: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
) -> px_status {
    guard("px_layer_norm", || {
        let held = &mut Holder::default();
        open_device(device)?.run(LayerNorm {
            centred: true,
            residual: None,
            x: held.operand("x", x)?,
            weight: held.optional("weight", weight)?,
            bias: held.optional("bias", bias)?,
            eps,
            out: held.operand("out", out)?,
            mean: held.optional("mean", mean)?,
            rstd: held.optional("rstd", rstd)?,
        })
    })
}

/// Computes the gradients of px_layer_norm from the `mean` and `rstd` that it wrote. `weight` and
/// each output may be NULL. `dweight` and `dbias` may be f32 if `x` is half precision. `dx` supports
/// in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_layer_norm_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    mean: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dweight: Option<&px_tensor>,
    dbias: Option<&px_tensor>,
) -> px_status {
    guard("px_layer_norm_backward", || {
        let held = &mut Holder::default();
        let mode = decode("mode", mode)?;
        open_device(device)?.run(LayerNormBackward {
            x: held.operand("x", x)?,
            weight: held.optional("weight", weight)?,
            mean: Some(held.operand("mean", mean)?),
            bypass: None,
            rstd: held.operand("rstd", rstd)?,
            dy: held.operand("dy", dy)?,
            mode,
            dx: held.optional("dx", dx)?,
            dweight: held.optional("dweight", dweight)?,
            dbias: held.optional("dbias", dbias)?,
        })
    })
}

/// Applies RMS normalization over the last axis of `x`: `out = x * rstd * weight`, where
/// `rstd = 1 / sqrt(mean(x^2) + eps)`. The operands follow the rules of px_layer_norm.
#[unsafe(no_mangle)]
pub extern "C" fn px_rms_norm(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    eps: f64,
    out: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
) -> px_status {
    guard("px_rms_norm", || {
        let held = &mut Holder::default();
        open_device(device)?.run(LayerNorm {
            centred: false,
            x: held.operand("x", x)?,
            residual: None,
            weight: held.optional("weight", weight)?,
            bias: None,
            eps,
            out: held.operand("out", out)?,
            mean: None,
            rstd: held.optional("rstd", rstd)?,
        })
    })
}

/// Computes the gradients of px_rms_norm. The operands follow the rules of px_layer_norm_backward.
#[unsafe(no_mangle)]
pub extern "C" fn px_rms_norm_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dweight: Option<&px_tensor>,
) -> px_status {
    guard("px_rms_norm_backward", || {
        let held = &mut Holder::default();
        let mode = decode("mode", mode)?;
        open_device(device)?.run(LayerNormBackward {
            x: held.operand("x", x)?,
            weight: held.optional("weight", weight)?,
            mean: None,
            rstd: held.operand("rstd", rstd)?,
            dy: held.operand("dy", dy)?,
            bypass: None,
            mode,
            dx: held.optional("dx", dx)?,
            dweight: held.optional("dweight", dweight)?,
            dbias: None,
        })
    })
}

/// Computes `sum = x + residual` and applies px_layer_norm to `sum`, in one pass. The results are
/// bit-identical to those of two separate calls. `sum` and `out` may each overwrite either input.
/// For the backward pass, call px_layer_norm_backward on `sum` and accumulate into the gradient of
/// `sum`, which is then the gradient of both inputs.
#[unsafe(no_mangle)]
pub extern "C" fn px_add_layer_norm(
    device: *mut px_device,
    x: Option<&px_tensor>,
    residual: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    eps: f64,
    sum: Option<&px_tensor>,
    out: Option<&px_tensor>,
    mean: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
) -> px_status {
    guard("px_add_layer_norm", || {
        let held = &mut Holder::default();
        open_device(device)?.run(LayerNorm {
            centred: true,
            x: held.operand("x", x)?,
            residual: Some(Residual {
                addend: held.operand("residual", residual)?,
                sum: held.operand("sum", sum)?,
            }),
            weight: held.optional("weight", weight)?,
            bias: held.optional("bias", bias)?,
            eps,
            out: held.operand("out", out)?,
            mean: held.optional("mean", mean)?,
            rstd: held.optional("rstd", rstd)?,
        })
    })
}

/// Computes `sum = x + residual` and applies px_rms_norm to `sum`, in one pass. The results are
/// bit-identical to those of two separate calls. `sum` and `out` may each overwrite either input.
/// For the backward pass, call px_rms_norm_backward on `sum` and accumulate into the gradient of
/// `sum`, which is then the gradient of both inputs.
#[unsafe(no_mangle)]
pub extern "C" fn px_add_rms_norm(
    device: *mut px_device,
    x: Option<&px_tensor>,
    residual: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    eps: f64,
    sum: Option<&px_tensor>,
    out: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
) -> px_status {
    guard("px_add_rms_norm", || {
        let held = &mut Holder::default();
        open_device(device)?.run(LayerNorm {
            centred: false,
            x: held.operand("x", x)?,
            residual: Some(Residual {
                addend: held.operand("residual", residual)?,
                sum: held.operand("sum", sum)?,
            }),
            weight: held.optional("weight", weight)?,
            bias: None,
            eps,
            out: held.operand("out", out)?,
            mean: None,
            rstd: held.optional("rstd", rstd)?,
        })
    })
}
