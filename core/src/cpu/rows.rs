use std::ops::Range;

use super::matrix::Matrix;
use super::simd::Simd;
use super::strip::Strip;
use super::walk::{Track, Walk};
use crate::memory::View;

/// The rows of an operand along one axis, numbered in row-major order.
#[derive(Clone)]
pub struct Rows {
    starts: Walk<1>,
    stride: usize,
    len: usize,
}

impl Rows {
    pub fn new(simd: Simd, view: &View, axis: usize) -> Self {
        let starts = Walk::ordered(simd, [Track::without(view, axis)]);
        Self { starts, stride: view.strides()[axis], len: view.shape()[axis] }
    }

    pub fn last(simd: Simd, view: &View) -> Self {
        Self::new(simd, view, view.rank() - 1)
    }

    /// Rows of one, for an operand that has an element for each row of `x`.
    pub fn singles(simd: Simd, view: &View) -> Self {
        Self { starts: Walk::ordered(simd, [view.into()]), stride: 1, len: 1 }
    }

    pub fn count(&self) -> usize {
        self.starts.count
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The first of these rows, for as long as they are evenly spaced.
    pub fn run(&self, rows: Range<usize>) -> Matrix {
        let Walk { simd, dtypes: [dtype], .. } = self.starts;
        let ([address], inner) = (self.starts.addresses(rows.start), self.starts.axes[0]);
        let count = rows.len().min(inner.extent - rows.start % inner.extent);
        // SAFETY: these rows lie along the innermost axis of the starts.
        unsafe {
            Matrix::new(simd, address, dtype, [count, self.len], [inner.strides[0], self.stride])
        }
    }

    #[inline]
    pub fn row(&self, index: usize) -> Strip {
        let [address] = self.starts.addresses(index);
        // SAFETY: the address starts a row of the operand, which has this stride and length.
        unsafe {
            Strip::new(self.starts.simd, address, self.starts.dtypes[0], self.stride, self.len)
        }
    }
}
