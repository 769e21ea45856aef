use super::arguments::*;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_bool, px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::ops::channel_norm::{ChannelNorm, ChannelNormBackward, Statistics};

/// `out = (x - mean) * rstd * weight + bias` for each channel of floats of (batch, channels), with up
/// to two further axes, where `rstd = 1 / sqrt(variance + eps)`. In place.
///
/// With `training` 0 the statistics are the running ones. With 1 they are the batch's, and the running
/// ones, unless NULL, move by `momentum` of the way to its mean and unbiased variance; a channel where
/// those are not finite keeps its own. All other operands are (channels), and may be f32 beside a half
/// `x`. `weight` and `bias` may be NULL, and so may `mean` and `rstd`, which the backward pass needs.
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
            out: held.operand("out", out)?,
            mean: held.optional("mean", mean)?,
            rstd: held.optional("rstd", rstd)?,
        })
    })
}

/// The gradients of px_batch_norm, from the `mean` and `rstd` that it wrote with the same `training`.
/// `weight` and each output may be NULL. `dx` works in place.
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

/// Like px_batch_norm, with the statistics of each sample's `groups` groups of neighbouring channels.
/// `mean` and `rstd` are (batch, groups).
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
            out: held.operand("out", out)?,
            mean: held.optional("mean", mean)?,
            rstd: held.optional("rstd", rstd)?,
        })
    })
}

/// The gradients of px_group_norm, with operands as in px_batch_norm_backward.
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
