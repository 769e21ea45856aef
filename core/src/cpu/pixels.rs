//! Rows of pixels that a kernel reads and writes where they lie, either in its own type or in bf16.

use std::cell::Cell;

use half::bf16;

use super::block::Block;
use super::matrix::{Dense, Matrix};
use super::simd::{Part, Real, Span, Vector, load_converted, prefetch_for_now, store_as_bf16};
use crate::base::Dtype;

/// The lanes of the widest pair of vectors.
const WHOLE_LANES: usize = 32;

pub trait Pixels<T: Real>: Copy {
    /// The bytes of an element.
    const SIZE: usize;

    /// Returns `channels`, in a form that lets the compiler drop the code for a partial last vector.
    fn whole(channels: usize) -> usize;
    /// Returns an address for prefetching. The row may lie past the end.
    fn address(&self, row: usize, part: Part) -> *const u8;
    fn load<V: Vector<Lane = T>>(&self, row: usize, channels: usize, part: Part) -> V;
    fn store<V: Vector<Lane = T>>(&self, row: usize, channels: usize, part: Part, value: V);

    /// Prefetches one vector. The row may lie past the end.
    #[inline(always)]
    fn prefetch<V: Vector>(&self, row: usize, part: Part) {
        for line in 0..(V::LANES * Self::SIZE).div_ceil(64) {
            prefetch_for_now(self.address(row, part).wrapping_add(64 * line));
        }
    }
}

impl<T: Real> Pixels<T> for Block<'_, T> {
    const SIZE: usize = size_of::<T>();

    #[inline(always)]
    fn whole(channels: usize) -> usize {
        channels
    }

    #[inline(always)]
    fn address(&self, row: usize, part: Part) -> *const u8 {
        self.span.as_ptr().wrapping_add(row * self.pitch() + part.start).cast()
    }

    #[inline(always)]
    fn load<V: Vector<Lane = T>>(&self, row: usize, channels: usize, part: Part) -> V {
        part.load(self.row(row, channels))
    }

    #[inline(always)]
    fn store<V: Vector<Lane = T>>(&self, row: usize, channels: usize, part: Part, value: V) {
        part.store(self.row(row, channels), value);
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

    #[inline(always)]
    fn vector<V: Vector>(&self, row: usize, part: Part) -> *mut bf16 {
        self.span[row * self.pitch + part.start..][..V::LANES].as_ptr() as *mut bf16
    }
}

impl<T: Real> Pixels<T> for Bf16Pixels<'_> {
    const SIZE: usize = size_of::<bf16>();

    #[inline(always)]
    fn whole(channels: usize) -> usize {
        channels / WHOLE_LANES * WHOLE_LANES
    }

    #[inline(always)]
    fn address(&self, row: usize, part: Part) -> *const u8 {
        self.span.as_ptr().wrapping_add(row * self.pitch + part.start).cast()
    }

    #[inline(always)]
    fn load<V: Vector<Lane = T>>(&self, row: usize, _: usize, part: Part) -> V {
        // SAFETY: the vector's elements were sliced from the span.
        unsafe { load_converted(self.vector::<V>(row, part)) }
    }

    #[inline(always)]
    fn store<V: Vector<Lane = T>>(&self, row: usize, _: usize, part: Part, value: V) {
        // SAFETY: as above, and they are cells.
        unsafe { store_as_bf16(value, self.vector::<V>(row, part)) }
    }
}
