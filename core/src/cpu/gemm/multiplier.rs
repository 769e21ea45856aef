//! Products of blocks that are in cache, for kernels that do their own tiling.

use std::mem::MaybeUninit;

use super::amx::{self, Form, SIDE, Side};
use super::factors::{Factors, as_f32};
use super::lookahead::Lookahead;
use super::tile::{Band, Multiply, TILE_ROWS, Tiling};
use super::worker::even_bands;
use crate::base::Dtype;
use crate::cpu::block::{Block, LANES};
use crate::cpu::element::Element;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::{Simd, Span, bf16};

/// So much of a panel stays in the first-level cache.
const PANEL_DEPTH: usize = 256;

/// A right factor, whose rows are padded.
#[derive(Clone, Copy)]
pub struct Panels<'a, T> {
    span: Span<'a, T>,
    /// `None` for the strips of AMX.
    factors: Option<Factors>,
    stride: usize,
    step: usize,
}

#[derive(Clone, Copy)]
pub struct Multiplier {
    simd: Simd,
    tiling: Tiling,
    /// `None` where the products run on AMX.
    factors: Option<Factors>,
}

impl Multiplier {
    /// For right factors that are stored in `dtype`. Where they are packed as pairs of bf16, the left
    /// factors are rounded to bf16 too.
    pub fn new<T: Multiply>(simd: Simd, dtype: Dtype) -> Self {
        let tiling = T::tiling(simd);
        match dtype == Dtype::Bf16 && simd.has_amx() {
            true => {
                Self { simd, tiling: Tiling { rows: SIDE, cols: SIDE, ..tiling }, factors: None }
            }
            false => Self { simd, tiling, factors: Some(Factors::for_dtype(simd, dtype)) },
        }
    }

    /// The rows that are best multiplied together.
    pub fn band_rows(&self) -> usize {
        self.tiling.rows
    }

    /// The columns of a panel.
    pub fn panel_cols(&self) -> usize {
        self.tiling.cols
    }

    /// The most elements that [`Self::pack`] writes, and those of its staging.
    pub fn packed_lens(&self, rows: usize, cols: usize) -> [usize; 2] {
        let strips = if self.factors.is_none() { Form::Bf16.packed_len(cols, rows) } else { 0 };
        let panels = rows * cols.next_multiple_of(self.tiling.cols);
        [panels.max(strips), (rows * self.tiling.cols).max(cols)]
    }

    pub fn pack<'a, T: Element>(
        &self,
        matrix: &Matrix,
        staging: Span<T>,
        span: Span<'a, T>,
    ) -> Panels<'a, T> {
        let (step, factors) = (self.tiling.cols, self.factors);
        let Some(form) = factors else {
            Form::Bf16.pack(&matrix.transposed(), Side::Right, as_f32(span));
            return Panels { span, factors, stride: Form::Bf16.packed_len(1, matrix.rows), step };
        };
        form.pack(matrix, step, staging, span);
        Panels { span, factors, stride: form.steps(matrix.rows) * step, step }
    }

    /// A block with padded rows that is multiplied only once. It stays where it lies, except that AMX
    /// needs it packed into the buffer.
    pub fn for_one_use<'a, T: Element>(
        &self,
        block: &Block<'a, T>,
        [rows, cols]: [usize; 2],
        buffer: Span<'a, T>,
    ) -> Panels<'a, T> {
        match self.factors {
            None => self.pack(&block.matrix(self.simd, rows, cols), &[], buffer),
            Some(_) => self.unpacked(block),
        }
    }

    /// A block with padded rows, where it lies. The products do not run on AMX.
    pub fn unpacked<'a, T>(&self, block: &Block<'a, T>) -> Panels<'a, T> {
        assert!(block.strides[1] == 1 && self.factors.is_some());
        Panels {
            span: block.span,
            factors: Some(Factors::Plain),
            stride: self.tiling.cols,
            step: block.strides[0],
        }
    }

    /// `c = alpha a b + beta c`, where `c` has padded rows, whose padding may be overwritten.
    pub fn multiply<T: Multiply>(
        &self,
        sizes: [usize; 3],
        factors: (T, &Block<T>, &Panels<T>),
        sums: (T, &Block<T>),
    ) {
        self.multiply_fetching(sizes, factors, sums, &Lookahead::default());
    }

    /// The same, while it asks for memory that the caller will need soon.
    pub fn multiply_fetching<T: Multiply>(
        &self,
        [rows, cols, depth]: [usize; 3],
        (alpha, a, b): (T, &Block<T>, &Panels<T>),
        (beta, c): (T, &Block<T>),
        next_b: &Lookahead,
    ) {
        if rows == 0 || cols == 0 || depth == 0 {
            return;
        }
        let Some(factors) = b.factors else {
            let a = a.matrix(self.simd, rows, depth);
            let c = Block { span: as_f32(c.span), strides: c.strides };
            let b = (as_f32(b.span), b.stride, cols);
            return amx::multiply_cached((alpha.to_f32(), &a), b, (beta.to_f32(), &c), next_b);
        };
        let width = self.tiling.cols;
        let cols = cols.next_multiple_of(LANES.min(width));
        let b_end = (cols - 1) / width * b.stride
            + (factors.steps(depth) - 1) * b.step
            + (cols - 1) % width;
        assert!(
            a.holds(rows, depth)
                && b_end < b.span.len()
                && c.holds(rows, cols)
                && c.strides[1] == 1
        );
        for rows in steps(rows, self.tiling.rows) {
            let band = Band {
                rows: rows.len(),
                cols,
                factors,
                depth,
                a: a.from(rows.start, 0).span.as_ptr().cast(),
                a_row_stride: a.strides[0],
                a_step: a.strides[1],
                b: b.span.as_ptr().cast(),
                b_panel_stride: b.stride,
                b_step: b.step,
                b_ahead: 0,
                alpha,
                beta,
                bias: std::ptr::null(),
                c: Dense {
                    first: c.from(rows.start, 0).span.as_ptr() as *mut T,
                    pitch: c.strides[0],
                },
                rounded: None,
                next_b,
            };
            // SAFETY: the three spans hold these sizes, as asserted above.
            unsafe { self.multiply_band(&band) };
        }
    }

    /// `c = a b + beta c` for a few rows and some columns of a large `b`, which [`Self::pack`] has
    /// written. They start a panel. Each panel goes down all bands while the next one is fetched.
    pub fn multiply_down<T: Multiply>(
        &self,
        [rows, cols, depth]: [usize; 3],
        (a, b, first_col): (&Block<T>, Span<T>, usize),
        (beta, c): (T, &Block<T>),
    ) {
        if rows == 0 || cols == 0 || depth == 0 {
            return;
        }
        let Tiling { rows: height, cols: width, .. } = self.tiling;
        let Some(factors) = self.factors else {
            let span = &b[Form::Bf16.packed_len(first_col, depth)..];
            let b = Panels {
                span,
                factors: None,
                stride: Form::Bf16.packed_len(1, depth),
                step: width,
            };
            return self.multiply([rows, cols, depth], (T::ONE, a, &b), (beta, c));
        };
        let b = &b[first_col * factors.steps(depth)..];
        let cols = cols.next_multiple_of(LANES.min(width));
        assert!(
            a.holds(rows, depth)
                && cols.next_multiple_of(width) * factors.steps(depth) <= b.len()
                && c.holds(rows, cols)
                && c.strides[1] == 1
        );
        let first_c = Dense { first: c.span.as_ptr() as *mut T, pitch: c.strides[0] };
        for cols in steps(cols, width) {
            for part in steps(depth, PANEL_DEPTH * factors.per_step()) {
                let [all, before, own] =
                    [depth, part.start, part.len()].map(|len| factors.steps(len));
                let (panel, rest) = b[cols.start * all + before * width..].split_at(own * width);
                let next = Matrix::packed(self.simd, rest, 1, rest.len().min(PANEL_DEPTH * width));
                let next_b = &Lookahead::new(
                    &next,
                    rows.div_ceil(height) * (own / self.tiling.request_steps),
                );
                for rows in even_bands(rows, height) {
                    let band = Band {
                        rows: rows.len(),
                        cols: cols.len(),
                        factors,
                        depth: part.len(),
                        a: a.from(rows.start, part.start).span.as_ptr().cast(),
                        a_row_stride: a.strides[0],
                        a_step: a.strides[1],
                        b: panel.as_ptr().cast(),
                        b_panel_stride: 0,
                        b_step: width,
                        b_ahead: 0,
                        alpha: T::ONE,
                        beta: if part.start == 0 { beta } else { T::ONE },
                        bias: std::ptr::null(),
                        c: first_c.from(rows.start, cols.start),
                        rounded: None,
                        next_b,
                    };
                    // SAFETY: the three spans hold these sizes, as asserted above.
                    unsafe { self.multiply_band(&band) };
                }
            }
        }
    }

    /// The band's `a` and depth are in elements of `T`, also where `b` is in pairs.
    unsafe fn multiply_band<T: Multiply>(&self, band: &Band<T>) {
        if band.factors == Factors::Plain {
            // SAFETY: the caller vouches for the band.
            return unsafe { T::multiply(self.simd, band) };
        }
        assert!(T::DTYPE == Dtype::F32 && band.a_step == 1);
        // No power of two, so that the rows fall into different sets of the cache.
        const PITCH: usize = PANEL_DEPTH + LANES;
        let mut pairs = [MaybeUninit::<f32>::uninit(); TILE_ROWS * PITCH];
        let pairs = pairs.as_mut_ptr().cast::<f32>();
        for part in steps(band.depth, 2 * PANEL_DEPTH) {
            let rounded = Band {
                depth: part.len().div_ceil(2),
                a: pairs.cast_const().cast(),
                a_row_stride: PITCH,
                b: band.b.wrapping_add(part.start / 2 * band.b_step),
                beta: if part.start == 0 { band.beta } else { T::ONE },
                ..*band
            };
            // SAFETY: pairs are chosen only where the processor has their instructions. Those of a
            // part of a row of `a` fit a row of the buffer.
            unsafe {
                bf16::enter(
                    #[inline(always)]
                    || {
                        for row in 0..band.rows {
                            let first = band.a.add(row * band.a_row_stride + part.start).cast();
                            let values = std::slice::from_raw_parts(first, part.len());
                            bf16::round_to_pairs(values, pairs.add(row * PITCH));
                        }
                    },
                );
                T::multiply(self.simd, &rounded);
            }
        }
    }
}
