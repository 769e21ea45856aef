use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor};
use crate::ops::WriteMode;
use crate::ops::reduce::Reduce;

/// A reduction: a PX_REDUCE_ constant.
pub type px_reduce_op = u32;

pub const PX_REDUCE_SUM: px_reduce_op = 0;
pub const PX_REDUCE_PROD: px_reduce_op = 1;
pub const PX_REDUCE_MIN: px_reduce_op = 2;
pub const PX_REDUCE_MAX: px_reduce_op = 3;
/// With an integer output, the result is the exact mean rounded toward zero.
pub const PX_REDUCE_MEAN: px_reduce_op = 4;
pub const PX_REDUCE_ARGMIN: px_reduce_op = 5;
pub const PX_REDUCE_ARGMAX: px_reduce_op = 6;

/// An `axis` of px_reduce that reduces all axes, as if the tensor were flattened in row-major order.
pub const PX_ALL_AXES: i32 = 2147483647;

/// Reduces `x`, which may have any dtype, along `axis`. `out` either omits the axis or keeps it with
/// size 1. With PX_ALL_AXES, `out` is any tensor with a single element.
///
/// Argmin and argmax write i64 indices. They pick the first NaN if there is one, and otherwise the
/// first of equal values. Sum, prod and mean are computed in the dtype of `out`, which may be an
/// i32, i64, f32 or f64 that is wider than the dtype of `x`. For a bool `x` it must be one of those
/// four. Over an empty axis the sum is 0, the product is 1, and the other reductions are an error.
#[unsafe(no_mangle)]
pub extern "C" fn px_reduce(
    device: *mut px_device,
    op: px_reduce_op,
    x: Option<&px_tensor>,
    axis: i32,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_reduce", || {
        let held = &mut Holder::default();
        let (device, x, out) =
            (open_device(device)?, held.operand("x", x)?, held.operand("out", out)?);
        let axis = (axis != PX_ALL_AXES).then(|| x.shape().axis(axis)).transpose()?;
        device.run(Reduce { op: decode("op", op)?, x, axis, mode: WriteMode::Overwrite, out })
    })
}
