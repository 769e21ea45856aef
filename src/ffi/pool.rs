use super::arguments::*;
use super::conv::read_window;
use super::device::open_device;
use super::guard::guard;
use super::operands::{Holder, run_op};
use super::{px_device, px_status, px_tensor, px_window_options, px_write_mode};
use crate::base::{Result, ensure};
use crate::ops::pool::{Pool, PoolBackward, PoolOp, Pooling};

/// A kind of pooling: a PX_POOL_ constant.
pub type px_pool_op = u32;

/// Max pooling, which ignores the padding. NaN counts as the largest value, and ties go to the first
/// element in row-major order.
pub const PX_POOL_MAX: px_pool_op = 0;
/// Average pooling, in which the padding counts as zeros.
pub const PX_POOL_AVERAGE: px_pool_op = 1;
/// The average over each whole image, which gives a height and width of 1. `window` must be NULL.
pub const PX_POOL_GLOBAL_AVERAGE: px_pool_op = 2;

/// A pooling flag: the output size is rounded up, as with PyTorch's ceil_mode.
pub const PX_POOLING_ROUND_UP: u64 = 1;
/// A pooling flag: the padding does not count toward an average.
pub const PX_POOLING_SKIP_PADDING: u64 = 2;

/// Applies 2D pooling to each channel of `x`, a float tensor of shape
/// (batch, channels, height, width). Windows may overlap, and the padding must be less than the
/// kernel size. `flags` is a combination of PX_POOLING_ flags.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_pool2d(
    device: *mut px_device,
    op: px_pool_op,
    x: Option<&px_tensor>,
    window: *const px_window_options,
    flags: u64,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_pool2d", || {
        // SAFETY: a struct, as documented.
        let pooling = unsafe { read_pooling(op, window, flags) }?;
        run_op!(device, Pool { pooling: pooling }, x, out)
    })
}

/// Computes the gradient of px_pool2d. Only PX_POOL_MAX needs the input `x`, in which it finds the
/// maxima again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_pool2d_backward(
    device: *mut px_device,
    op: px_pool_op,
    x: Option<&px_tensor>,
    window: *const px_window_options,
    flags: u64,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
) -> px_status {
    guard("px_pool2d_backward", || {
        let held = &mut Holder::default();
        // SAFETY: a struct, as documented.
        let pooling = unsafe { read_pooling(op, window, flags) }?;
        open_device(device)?.run(PoolBackward {
            pooling,
            x: held.optional("x", x)?,
            dy: held.operand("dy", dy)?,
            mode: decode("mode", mode)?,
            dx: held.operand("dx", dx)?,
        })
    })
}

pub(super) unsafe fn read_pooling(
    op: px_pool_op,
    window: *const px_window_options,
    flags: u64,
) -> Result<Pooling> {
    known_flags("flags", flags, PX_POOLING_ROUND_UP | PX_POOLING_SKIP_PADDING)?;
    let op = decode("op", op)?;
    ensure!(
        op != PoolOp::GlobalAverage || window.is_null(),
        Argument,
        "window must be NULL for global average pooling"
    );
    // SAFETY: the caller passes a struct or NULL.
    let window = unsafe { read_window(window, true) }?;
    Ok(Pooling {
        op,
        window,
        rounds_up: flags & PX_POOLING_ROUND_UP != 0,
        counts_padding: flags & PX_POOLING_SKIP_PADDING == 0,
    })
}
