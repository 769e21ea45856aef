use super::arguments::extent;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor};

use crate::ops::select::TopK;

/// Finds the `k` largest elements of the float tensor `x` along `axis`, in descending order. NaN
/// counts as the largest value, and ties go to the lowest index. `values` has the dtype of `x`, and
/// `indices` is i64. Both have the shape of `x` with size `k` along the axis, and either may be
/// NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_top_k(
    device: *mut px_device,
    x: Option<&px_tensor>,
    k: i64,
    axis: i32,
    values: Option<&px_tensor>,
    indices: Option<&px_tensor>,
) -> px_status {
    guard("px_top_k", || {
        let held = &mut Holder::default();
        let (device, x) = (open_device(device)?, held.operand("x", x)?);
        device.run(TopK {
            x,
            k: extent("k", k)?,
            axis: x.shape().axis(axis)?,
            values: held.optional("values", values)?,
            indices: held.optional("indices", indices)?,
        })
    })
}
