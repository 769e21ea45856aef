use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor};
use crate::ops::resample::Resample;

/// Resizes or filters the float tensor `x` along `axis`. Position `o` of `out` is the sum over `t`
/// of `weights[o, t]` times position `indices[o, t]` of `x`.
///
/// `indices` and `weights` have shape (positions, taps). `indices` is i64, and an index that is out
/// of range, such as -1, ends the taps of its position. `weights` is f64 if `x` is f64, and f32
/// otherwise. `out` has the dtype of `x` or of `weights`. To compute the gradient, call this
/// function with the tables of the transposed map. px_model_resize builds such tables automatically.
#[unsafe(no_mangle)]
pub extern "C" fn px_resample(
    device: *mut px_device,
    x: Option<&px_tensor>,
    axis: i32,
    indices: Option<&px_tensor>,
    weights: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_resample", || {
        let held = &mut Holder::default();
        let (device, x) = (open_device(device)?, held.operand("x", x)?);
        device.run(Resample {
            x,
            axis: x.shape().axis(axis)?,
            indices: held.operand("indices", indices)?,
            weights: held.operand("weights", weights)?,
            out: held.operand("out", out)?,
        })
    })
}
