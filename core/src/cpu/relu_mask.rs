//! The gradient through ReLU, applied in place to rows that another kernel has just written.

use std::cell::Cell;

use super::matrix::Matrix;
use super::simd::{keep_rounds_apart, prefetch_for_now};
use crate::base::Dtype;

pub const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::Bf16];

/// Clears the gradient wherever ReLU's output, which is never negative, is zero. Both have contiguous
/// rows of one of [`DTYPES`]. Meanwhile it asks for as many further rows of the output.
pub fn apply(gradient: &Matrix, output: &Matrix) {
    let dtype = gradient.dtype();
    assert!(
        DTYPES.contains(&dtype) && [gradient.rows, gradient.cols] == [output.rows, output.cols]
    );
    let [to, from] = [gradient, output]
        .map(|own| own.stored_as::<u8>(dtype).expect("the rows are contiguous, and of one type"));
    let (rows, cols, size) = (gradient.rows, gradient.cols, dtype.size());
    gradient.simd.vectorize(
        #[inline(always)]
        move || {
            for row in 0..rows {
                keep_rounds_apart();
                let [to, from_row] = [to.from(row * size, 0).first, from.from(row * size, 0).first];
                let upcoming = from.from((row + rows) * size, 0).first;
                for line in 0..(cols * size).div_ceil(64) {
                    keep_rounds_apart();
                    prefetch_for_now(upcoming.wrapping_add(64 * line));
                }
                // SAFETY: these are rows of both matrices, whose elements have that size.
                unsafe {
                    match size {
                        2 => clear_row::<u16>(to.cast(), from_row.cast(), cols, 0x7FFF),
                        _ => clear_row::<u32>(to.cast(), from_row.cast(), cols, 0x7FFF_FFFF),
                    }
                }
            }
        },
    );
}

/// `magnitude` has all bits but the sign.
#[inline(always)]
unsafe fn clear_row<T>(gradient: *const Cell<T>, output: *const T, len: usize, magnitude: T)
where
    T: Copy + Default + PartialEq + std::ops::BitAnd<Output = T>,
{
    // SAFETY: the caller vouches for both rows.
    let (gradient, output) = unsafe {
        (std::slice::from_raw_parts(gradient, len), std::slice::from_raw_parts(output, len))
    };
    for (slot, &value) in gradient.iter().zip(output) {
        slot.set(if value & magnitude == T::default() { T::default() } else { slot.get() });
    }
}
