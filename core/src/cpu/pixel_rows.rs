//! A matrix whose rows need not be evenly spaced, because they are the pixels of a batch of images.

use super::matrix::Matrix;
use super::simd::Simd;
use super::strip::Strip;
use crate::base::Dtype;

/// A row for each pixel, counted through the batch, and a column for each channel.
#[derive(Clone, Copy)]
pub struct PixelRows {
    pub simd: Simd,
    pub dtype: Dtype,
    pub rows: usize,
    pub cols: usize,
    address: usize,
    /// The bytes between channels, and between the pixels of a line.
    col_bytes: usize,
    row_bytes: usize,
    /// Unless all pixels are evenly spaced: the height and the width, and the bytes between images and lines.
    uneven: Option<([usize; 2], [usize; 2])>,
}

impl PixelRows {
    /// # Safety
    /// The address starts valid elements of (batch, channels, height, width) with these strides.
    pub unsafe fn new(
        (simd, dtype): (Simd, Dtype),
        address: usize,
        [batch, cols, height, width]: [usize; 4],
        strides: [usize; 4],
    ) -> Self {
        let [image, channel, line, pixel] = strides.map(|stride| stride.wrapping_mul(dtype.size()));
        let axes = [(width, pixel, 1), (height, line, width), (batch, image, height * width)];
        let row_bytes = axes.iter().find(|(len, ..)| *len > 1).map_or(0, |(_, bytes, _)| *bytes);
        let is_even = axes
            .iter()
            .all(|&(len, bytes, rows)| len <= 1 || bytes == rows.wrapping_mul(row_bytes));
        Self {
            simd,
            dtype,
            rows: batch * height * width,
            cols,
            address,
            col_bytes: if cols > 1 { channel } else { dtype.size() },
            row_bytes,
            uneven: (!is_even).then_some(([height, width], [image, line])),
        }
    }

    /// It may be asked for any row and column, as for prefetching.
    #[inline(always)]
    pub fn address(&self, row: usize, col: usize) -> usize {
        let offset = match self.uneven {
            None => row.wrapping_mul(self.row_bytes),
            Some(([height, width], [image, line])) => {
                let lines = row / width;
                (row % width)
                    .wrapping_mul(self.row_bytes)
                    .wrapping_add((lines % height).wrapping_mul(line))
                    .wrapping_add((lines / height).wrapping_mul(image))
            }
        };
        self.address.wrapping_add(offset).wrapping_add(col.wrapping_mul(self.col_bytes))
    }

    #[inline(always)]
    pub fn has_contiguous_rows(&self) -> bool {
        self.col_bytes == self.dtype.size()
    }

    /// The bytes between the rows, if they are contiguous and evenly spaced.
    #[inline(always)]
    pub fn pitch(&self) -> Option<usize> {
        (self.has_contiguous_rows() && self.uneven.is_none()).then_some(self.row_bytes)
    }

    pub fn row(&self, row: usize) -> Strip {
        assert!(row < self.rows);
        let stride = self.col_bytes / self.dtype.size();
        // SAFETY: these are the channels of a pixel.
        unsafe { Strip::new(self.simd, self.address(row, 0), self.dtype, stride, self.cols) }
    }

    /// The same as a plain matrix, if the rows are evenly spaced.
    pub fn as_matrix(&self) -> Option<Matrix> {
        let strides = [self.row_bytes, self.col_bytes].map(|bytes| bytes / self.dtype.size());
        // SAFETY: these are the same elements.
        self.uneven.is_none().then(|| unsafe {
            Matrix::new(self.simd, self.address, self.dtype, [self.rows, self.cols], strides)
        })
    }
}
