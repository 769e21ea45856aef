//! Products of blocks that are in cache, for kernels that do their own tiling.

use super::lookahead::Lookahead;
use super::pack::pack;
use super::tile::{Band, Multiply, Tiling};
use super::worker::even_bands;
use crate::cpu::block::{Block, LANES};
use crate::cpu::element::Element;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::{Simd, Span};

/// So much of a panel stays in the first-level cache.
const PANEL_DEPTH: usize = 256;

/// A right factor, whose rows are padded.
#[derive(Clone, Copy)]
pub struct Panels<'a, T> {
    span: Span<'a, T>,
    stride: usize,
    step: usize,
}

#[derive(Clone, Copy)]
pub struct Multiplier {
    simd: Simd,
    tiling: Tiling,
}

impl Multiplier {
    pub fn new<T: Multiply>(simd: Simd) -> Self {
        Self { simd, tiling: T::tiling(simd) }
    }

    /// The rows that are best multiplied together.
    pub fn band_rows(&self) -> usize {
        self.tiling.rows
    }

    /// The columns of a panel.
    pub fn panel_cols(&self) -> usize {
        self.tiling.cols
    }

    /// The elements that [`Self::pack`] writes, and those of its staging.
    pub fn packed_lens(&self, rows: usize, cols: usize) -> [usize; 2] {
        [rows * cols.next_multiple_of(self.tiling.cols), (rows * self.tiling.cols).max(cols)]
    }

    pub fn pack<'a, T: Element>(
        &self,
        matrix: &Matrix,
        staging: Span<T>,
        span: Span<'a, T>,
    ) -> Panels<'a, T> {
        let step = self.tiling.cols;
        pack(matrix, step, staging, span);
        Panels { span, stride: matrix.rows * step, step }
    }

    /// A block with padded rows, where it lies.
    pub fn unpacked<'a, T>(&self, block: &Block<'a, T>) -> Panels<'a, T> {
        assert!(block.strides[1] == 1);
        Panels { span: block.span, stride: self.tiling.cols, step: block.strides[0] }
    }

    /// `c = alpha a b + beta c`, where `c` has padded rows, whose padding may be overwritten.
    pub fn multiply<T: Multiply>(
        &self,
        [rows, cols, depth]: [usize; 3],
        (alpha, a, b): (T, &Block<T>, &Panels<T>),
        (beta, c): (T, &Block<T>),
    ) {
        if rows == 0 || cols == 0 || depth == 0 {
            return;
        }
        let width = self.tiling.cols;
        let cols = cols.next_multiple_of(LANES.min(width));
        let b_end = (cols - 1) / width * b.stride + (depth - 1) * b.step + (cols - 1) % width;
        assert!(
            a.holds(rows, depth)
                && b_end < b.span.len()
                && c.holds(rows, cols)
                && c.strides[1] == 1
        );
        let next_b = &Lookahead::default();
        for rows in steps(rows, self.tiling.rows) {
            let band = Band {
                bands: 1,
                rows: rows.len(),
                cols,
                depth,
                a: a.from(rows.start, 0).span.as_ptr().cast(),
                a_row_stride: a.strides[0],
                a_step: a.strides[1],
                b: b.span.as_ptr().cast(),
                b_panel_stride: b.stride,
                b_step: b.step,
                alpha,
                beta,
                bias: std::ptr::null(),
                c: Dense {
                    first: c.from(rows.start, 0).span.as_ptr() as *mut T,
                    pitch: c.strides[0],
                },
                next_b,
            };
            // SAFETY: the three spans hold these sizes, as asserted above.
            unsafe { T::multiply(self.simd, &band) };
        }
    }

    /// `c = a b + beta c` for a few rows and a large `b`, which is in panels of this depth. Each panel
    /// goes down all bands while the next one is fetched.
    pub fn multiply_down<T: Multiply>(
        &self,
        [rows, cols, depth]: [usize; 3],
        (a, b): (&Block<T>, Span<T>),
        (beta, c): (T, &Block<T>),
    ) {
        if rows == 0 || cols == 0 || depth == 0 {
            return;
        }
        let Tiling { rows: height, cols: width, .. } = self.tiling;
        let cols = cols.next_multiple_of(LANES.min(width));
        assert!(
            a.holds(rows, depth)
                && cols.next_multiple_of(width) * depth <= b.len()
                && c.holds(rows, cols)
                && c.strides[1] == 1
        );
        let first_c = Dense { first: c.span.as_ptr() as *mut T, pitch: c.strides[0] };
        for cols in steps(cols, width) {
            for part in steps(depth, PANEL_DEPTH) {
                let (panel, rest) =
                    b[cols.start * depth + part.start * width..].split_at(part.len() * width);
                let next = Matrix::packed(self.simd, rest, 1, rest.len().min(PANEL_DEPTH * width));
                let next_b = &Lookahead::new(
                    &next,
                    rows.div_ceil(height) * (part.len() / self.tiling.request_steps),
                );
                for rows in even_bands(rows, height) {
                    let band = Band {
                        bands: 1,
                        rows: rows.len(),
                        cols: cols.len(),
                        depth: part.len(),
                        a: a.from(rows.start, part.start).span.as_ptr().cast(),
                        a_row_stride: a.strides[0],
                        a_step: a.strides[1],
                        b: panel.as_ptr().cast(),
                        b_panel_stride: 0,
                        b_step: width,
                        alpha: T::ONE,
                        beta: if part.start == 0 { beta } else { T::ONE },
                        bias: std::ptr::null(),
                        c: first_c.from(rows.start, cols.start),
                        next_b,
                    };
                    // SAFETY: the three spans hold these sizes, as asserted above.
                    unsafe { T::multiply(self.simd, &band) };
                }
            }
        }
    }
}
