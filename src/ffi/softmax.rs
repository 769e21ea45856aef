use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor, px_write_mode};
use crate::ops::softmax::{LogSumExp, Softmax, SoftmaxBackward};

/// Computes the softmax of the float tensor `x` along `axis`. A row that contains only -inf gives
/// zeros. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_softmax(
    device: *mut px_device,
    x: Option<&px_tensor>,
    axis: i32,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_softmax", || {
        let held = &mut Holder::default();
        let (device, x, out) =
            (open_device(device)?, held.operand("x", x)?, held.operand("out", out)?);
        device.run(Softmax { x, axis: x.shape().axis(axis)?, out })
    })
}

/// Computes the gradient of px_softmax from its output `y`: `dx = y * (dy - sum(y * dy))`, with the
/// sum along `axis`. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_softmax_backward(
    device: *mut px_device,
    y: Option<&px_tensor>,
    axis: i32,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
) -> px_status {
    guard("px_softmax_backward", || {
        let held = &mut Holder::default();
        let (device, y, dy, dx) = (
            open_device(device)?,
            held.operand("y", y)?,
            held.operand("dy", dy)?,
            held.operand("dx", dx)?,
        );
        device.run(SoftmaxBackward {
            y,
            dy,
            axis: y.shape().axis(axis)?,
            mode: decode("mode", mode)?,
            dx,
        })
    })
}

/// Computes `ln(sum(exp(x)))` along `axis` of a float tensor, without overflow. An empty axis gives
/// -inf. `out` either omits the axis or keeps it with size 1, and may be f32 if `x` is half
/// precision. The gradient is px_softmax of `x`.
#[unsafe(no_mangle)]
pub extern "C" fn px_logsumexp(
    device: *mut px_device,
    x: Option<&px_tensor>,
    axis: i32,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_logsumexp", || {
        let held = &mut Holder::default();
        let (device, x) = (open_device(device)?, held.operand("x", x)?);
        device.run(LogSumExp { x, axis: x.shape().axis(axis)?, out: held.operand("out", out)? })
    })
}
