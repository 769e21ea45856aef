use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_bool, px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::ops::channel_norm::{ChannelNorm, ChannelNormBackward, Statistics};

/// Applies batch normalization to each channel of `x`: `out = (x - mean) * rstd * weight + bias`,
/// where `rstd = 1 / sqrt(variance + eps)`. `x` is a float tensor of shape (batch, channels), with
/// up to two further axes. Supports in-place operation.
///
/// If `training` is 0, the running statistics are used. If `training` is 1, the batch's statistics
/// are used, and `running_mean` and `running_variance`, unless they are NULL, move toward the
/// batch's mean and unbiased variance by the fraction `momentum`. A channel whose batch statistics
/// are not finite keeps its running statistics.
///
/// All operands except `x` and `out` have shape (channels), and may be f32 if `x` is half precision.
/// `weight` and `bias` may be NULL. The outputs `mean` and `rstd`, which the backward pass needs,
/// may also be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_batch_norm(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    eps: f64,
    training: px_bool,
    momentum: f64,
    running_mean: Option<&px_tensor>,
    running_variance: Option<&px_tensor>,
    out: Option<&px_tensor>,
    mean: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
) -> px_status {
    guard("px_batch_norm", || {
        let held = &mut Holder::default();
        open_device(device)?.run(ChannelNorm {
            statistics: batch_statistics(training)?,
            x: held.operand("x", x)?,
            weight: held.optional("weight", weight)?,
            bias: held.optional("bias", bias)?,
            eps,
            running_mean: held.optional("running_mean", running_mean)?,
            running_variance: held.optional("running_variance", running_variance)?,
            momentum,
            residual: None,
            rectifies: false,
            out: held.operand("out", out)?,
            mean: held.optional("mean", mean)?,
            rstd: held.optional("rstd", rstd)?,
        })
    })
}

/// Computes the gradients of px_batch_norm from the `mean` and `rstd` that it wrote. `training` must
/// be the same as in the forward pass. `weight` and each output may be NULL. `dx` supports in-place
/// operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_batch_norm_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    weight: Option<&px_tensor>,
    training: px_bool,
    mean: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dweight: Option<&px_tensor>,
    dbias: Option<&px_tensor>,
) -> px_status {
    guard("px_batch_norm_backward", || {
        let held = &mut Holder::default();
        open_device(device)?.run(ChannelNormBackward {
            statistics: batch_statistics(training)?,
            x: held.operand("x", x)?,
            weight: held.optional("weight", weight)?,
            mean: held.operand("mean", mean)?,
            rstd: held.operand("rstd", rstd)?,
            dy: held.operand("dy", dy)?,
            mode: decode("mode", mode)?,
            dx: held.optional("dx", dx)?,
            dweight: held.optional("dweight", dweight)?,
            dbias: held.optional("dbias", dbias)?,
        })
    })
}

/// Applies group normalization. It works like px_batch_norm, but splits each sample into `groups`
/// groups of adjacent channels, and normalizes each group with its own statistics. `mean` and `rstd`
/// have shape (batch, groups).
#[unsafe(no_mangle)]
pub extern "C" fn px_group_norm(
    device: *mut px_device,
    x: Option<&px_tensor>,
    groups: i64,
    weight: Option<&px_tensor>,
    bias: Option<&px_tensor>,
    eps: f64,
    out: Option<&px_tensor>,
    mean: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
) -> px_status {
    guard("px_group_norm", || {
        let held = &mut Holder::default();
        open_device(device)?.run(ChannelNorm {
            statistics: Statistics::Groups(size("groups", groups)?),
            x: held.operand("x", x)?,
            weight: held.optional("weight", weight)?,
            bias: held.optional("bias", bias)?,
            eps,
            running_mean: None,
            running_variance: None,
            momentum: 0.0,
            residual: None,
            rectifies: false,
            out: held.operand("out", out)?,
            mean: held.optional("mean", mean)?,
            rstd: held.optional("rstd", rstd)?,
        })
    })
}

/// Computes the gradients of px_group_norm. The operands follow the rules of px_batch_norm_backward.
#[unsafe(no_mangle)]
pub extern "C" fn px_group_norm_backward(
    device: *mut px_device,
    x: Option<&px_tensor>,
    groups: i64,
    weight: Option<&px_tensor>,
    mean: Option<&px_tensor>,
    rstd: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dweight: Option<&px_tensor>,
    dbias: Option<&px_tensor>,
) -> px_status {
    guard("px_group_norm_backward", || {
        let held = &mut Holder::default();
        open_device(device)?.run(ChannelNormBackward {
            statistics: Statistics::Groups(size("groups", groups)?),
            x: held.operand("x", x)?,
            weight: held.optional("weight", weight)?,
            mean: held.operand("mean", mean)?,
            rstd: held.operand("rstd", rstd)?,
            dy: held.operand("dy", dy)?,
            mode: decode("mode", mode)?,
            dx: held.optional("dx", dx)?,
            dweight: held.optional("dweight", dweight)?,
            dbias: held.optional("dbias", dbias)?,
        })
    })
}

fn batch_statistics(training: px_bool) -> Result<Statistics> {
    Ok(if boolean("training", training)? { Statistics::Batch } else { Statistics::Running })
}
