//! Rows of pixels that a kernel reads and writes where they lie, either in its own type or in bf16.

use std::cell::Cell;
use std::ops::Range;

use half::bf16;

use super::block::Block;
use super::matrix::{Dense, Matrix};
use super::simd::{Part, Real, Span, Vector, load_converted, store_as_bf16};
use crate::base::Dtype;

/// The lanes of the widest pair of vectors.
pub const WHOLE_LANES: usize = 32;

pub trait Pixels<T: Real>: Copy {
    type Element: Copy;

    /// Returns `channels`, in a form that lets the compiler drop the code for a partial last vector.
    fn whole(channels: usize) -> usize;
    /// The elements, and those from one row to the next.
    fn memory(&self) -> (Span<'_, Self::Element>, usize);

    /// # Safety
    /// The address is that of a part of [`Self::checked`] rows, of [`Self::whole`] channels.
    unsafe fn load_at<V: Vector<Lane = T>>(address: *const Self::Element, part: Part) -> V;
    /// # Safety
    /// As for [`Self::load_at`].
    unsafe fn store_at<V: Vector<Lane = T>>(address: *mut Self::Element, part: Part, value: V);

    /// Checks the bounds of all rows at once, for a loop that is too short to check each of them.
    #[inline(always)]
    fn checked(&self, rows: Range<usize>, channels: usize) -> Dense<Self::Element> {
        let (span, pitch) = self.memory();
        assert!(rows.is_empty() || (rows.end - 1) * pitch + channels <= span.len());
        Dense { first: span.as_ptr().cast_mut().cast(), pitch }.from(rows.start, 0)
    }

    /// Returns an address for prefetching. The row may lie past the end.
    #[inline(always)]
    fn address(&self, row: usize, part: Part) -> *const Self::Element {
        self.checked(0..0, 0).from(row, part.start).first
    }

    #[inline(always)]
    fn load<V: Vector<Lane = T>>(&self, row: usize, part: Part) -> V {
        let row = self.checked(row..row + 1, part.end());
        // SAFETY: the row reaches to the end of the part.
        unsafe { Self::load_at(row.first.add(part.start), part) }
    }

    #[inline(always)]
    fn store<V: Vector<Lane = T>>(&self, row: usize, part: Part, value: V) {
        let row = self.checked(row..row + 1, part.end());
        // SAFETY: as above.
        unsafe { Self::store_at(row.first.add(part.start), part, value) }
    }
}

impl<T: Real> Pixels<T> for Block<'_, T> {
    type Element = T;

    #[inline(always)]
    fn whole(channels: usize) -> usize {
        channels
    }

    #[inline(always)]
    fn memory(&self) -> (Span<'_, T>, usize) {
        (self.span, self.pitch())
    }

    #[inline(always)]
    unsafe fn load_at<V: Vector<Lane = T>>(address: *const T, part: Part) -> V {
        // SAFETY: the caller vouches for the elements.
        unsafe { part.load_at(address) }
    }

    #[inline(always)]
    unsafe fn store_at<V: Vector<Lane = T>>(address: *mut T, part: Part, value: V) {
        // SAFETY: as above, and they are cells.
        unsafe { part.store_at(address, value) }
    }
}

/// Rows of bf16 that are whole vectors. Converting them in registers spares a pass through a buffer.
#[derive(Clone, Copy)]
pub struct Bf16Pixels<'a> {
    span: Span<'a, bf16>,
    pitch: usize,
}

impl Bf16Pixels<'_> {
    /// The matrix, which is not empty, if its rows are of this kind.
    pub fn of(matrix: &Matrix) -> Option<Self> {
        let Dense { first, pitch } = matrix.stored_as::<Cell<bf16>>(Dtype::Bf16)?;
        let len = (matrix.rows - 1) * pitch + matrix.cols;
        // SAFETY: this spans the rows, which belong to an operand of the running op.
        let span = unsafe { std::slice::from_raw_parts(first, len) };
        matrix.cols.is_multiple_of(WHOLE_LANES).then_some(Self { span, pitch })
    }
}

impl<T: Real> Pixels<T> for Bf16Pixels<'_> {
    type Element = bf16;

    #[inline(always)]
    fn whole(channels: usize) -> usize {
        channels / WHOLE_LANES * WHOLE_LANES
    }

    #[inline(always)]
    fn memory(&self) -> (Span<'_, bf16>, usize) {
        (self.span, self.pitch)
    }

    #[inline(always)]
    unsafe fn load_at<V: Vector<Lane = T>>(address: *const bf16, part: Part) -> V {
        assert!(part.end() - part.start == V::LANES);
        // SAFETY: the caller vouches for the part, which is a whole vector.
        unsafe { load_converted(address) }
    }

    #[inline(always)]
    unsafe fn store_at<V: Vector<Lane = T>>(address: *mut bf16, part: Part, value: V) {
        assert!(part.end() - part.start == V::LANES);
        // SAFETY: as above, and they are cells.
        unsafe { store_as_bf16(value, address) }
    }
}
