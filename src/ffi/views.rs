use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::operands::operand;
use super::tensor::{describe, read_shape};
use super::{px_status, px_tensor};
use crate::base::{Result, ensure};
use crate::memory::View;

/// Returns a view of `count` positions along `axis`, beginning at `start`. Like the other view
/// functions, it copies nothing: the result shares `tensor->buffer`, and `out` may point to
/// `tensor`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_view_slice(
    tensor: *const px_tensor,
    axis: i32,
    start: i64,
    count: i64,
    out: *mut px_tensor,
) -> px_status {
    let slice = |view: &View| {
        let axis = view.shape().axis(axis)?;
        let extent = view.shape()[axis] as i64;
        let within = (0..=extent).contains(&start) && (0..=extent - start).contains(&count);
        ensure!(
            within,
            Bounds,
            "{count} elements starting at {start} are out of bounds for an axis of size {extent}"
        );
        Ok(view.narrowed(axis, start as usize..(start + count) as usize))
    };
    // SAFETY: two structs, as documented.
    guard("px_view_slice", || unsafe { derive_view(tensor, out, slice) })
}

/// Returns a view of `tensor` with `first_axis` and `second_axis` swapped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_view_transpose(
    tensor: *const px_tensor,
    first_axis: i32,
    second_axis: i32,
    out: *mut px_tensor,
) -> px_status {
    let swap = |view: &View| {
        Ok(view.swapped(view.shape().axis(first_axis)?, view.shape().axis(second_axis)?))
    };
    // SAFETY: two structs, as documented.
    guard("px_view_transpose", || unsafe { derive_view(tensor, out, swap) })
}

/// Returns a view of a contiguous `tensor` with a new `shape`, which must have the same number of
/// elements.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_view_reshape(
    tensor: *const px_tensor,
    rank: u32,
    shape: *const i64,
    out: *mut px_tensor,
) -> px_status {
    let reshape = |view: &View| {
        // SAFETY: `shape` has `rank` entries.
        let shape = unsafe { read_shape(rank, shape) }?;
        ensure!(
            shape.bytes(view.dtype().size())? == view.bytes(),
            Shape,
            "shape {shape} does not have the same number of elements as {}",
            view.shape()
        );
        ensure!(
            view.is_packed(),
            Shape,
            "the tensor has strides {}, expected a contiguous tensor",
            view.strides()
        );
        Ok(view.reshaped(shape))
    };
    // SAFETY: two structs, as documented.
    guard("px_view_reshape", || unsafe { derive_view(tensor, out, reshape) })
}

unsafe fn derive_view(
    tensor: *const px_tensor,
    out: *mut px_tensor,
    derive: impl FnOnce(&View) -> Result<View>,
) -> Result {
    // SAFETY: the input is copied before the output, which may be the same struct, is borrowed.
    let (given, out) = unsafe {
        (*required("tensor", tensor.as_ref())?, out.cast::<MaybeUninit<px_tensor>>().as_mut())
    };
    let source = operand("tensor", Some(&given))?;
    produce("out", out, || {
        Ok(describe(given.buffer, source.buffer().region.address(), &derive(&source)?))
    })
}
