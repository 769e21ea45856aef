//! One task's share of a product, for one block of the depth.

use std::ops::Range;

use super::layout::{AVX2, Form, RowTerms};
use super::left::pack_band;
use super::right::pack_panel;
use super::tile;
use crate::cpu::block::Block;
use crate::cpu::gemm::Product;
use crate::cpu::gemm::factors::Factors;
use crate::cpu::gemm::lookahead::Lookahead;
use crate::cpu::gemm::pack::pack;
use crate::cpu::gemm::tile::{Band, Multiply};
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::Span;
use crate::cpu::strip::{STAGE, Stage};

/// A row of a task's results fits a stage.
const MOST_PANELS: usize = STAGE / AVX2.panel_cols;
/// The next block of `b` is fetched during the last rows of `a`, which have so many elements. If it came
/// any sooner, those rows would push it out of the cache again.
const LATE_ELEMENTS: usize = 128 << 10;

pub struct Task<'a> {
    pub form: Form,
    /// The task's rows and columns.
    pub product: &'a Product<'a>,
    pub terms: Range<usize>,
    /// The bands of these rows and terms, and whether an earlier task has packed them.
    pub bands: Span<'a, f32>,
    pub has_bands: bool,
    pub panels: Span<'a, f32>,
    /// It holds a group of rows of a column-major `a`.
    pub turned: Span<'a, f32>,
    /// The block of `b` that this thread will probably take next.
    pub next_b: Matrix,
}

impl Task<'_> {
    pub fn run(&self) {
        let (product @ Product { op, c, .. }, depth) = (self.product, self.terms.len());
        let (a, width) = (product.a.block(0..c.rows, self.terms.clone()), self.form.panel_cols);
        let in_place = match a.has_contiguous_rows() {
            true => Block::<f32>::of(&a, &[]),
            false => Block::of(&a.transposed(), &[]).transposed(),
        };
        let (is_last, stage) = (self.terms.end == product.a.cols, Stage::<f32>::new());
        let bias = product.padded_bias(width, &stage).filter(|_| is_last);
        let idle = &Lookahead::idle(self.panels.as_ptr());
        let whole = Band {
            rows: 0,
            cols: c.cols,
            factors: Factors::Plain,
            depth,
            a: std::ptr::null(),
            a_row_stride: in_place.strides[0],
            a_step: in_place.strides[1],
            b: std::ptr::null(),
            b_panel_stride: 0,
            b_step: width,
            b_ahead: 0,
            alpha: product.alpha as f32,
            beta: if self.terms.start == 0 { op.beta as f32 } else { 1.0 },
            bias: bias.map_or(std::ptr::null(), |bias| bias.as_ptr().cast()),
            c: c.direct().expect("the chooser has checked it"),
            rounded: None,
            next_b: idle,
        };

        let is_scaled = self.pack_panels();
        let late_rows = (LATE_ELEMENTS / depth).min(c.rows);
        let tiles = late_rows.div_ceil(self.form.band_rows) * c.cols.div_ceil(width);
        let requests = depth / self.form.chunk * self.form.requests;
        let next_b = Lookahead::new(&self.next_b, tiles * requests);
        let mut next_a = Lookahead::default();
        for (rows, band) in
            steps(c.rows, self.form.band_rows).zip(self.bands.chunks(self.form.band_len(depth)))
        {
            if !self.has_bands
                && let Some(next) = self.pack_band(&a, &rows, band)
            {
                next_a = Lookahead::new(&next, 1);
            }
            let is_late = rows.end + late_rows > c.rows;
            for (index, cols) in steps(c.cols, width).enumerate() {
                let wanted = [Some(&next_a), is_late.then_some(&next_b)].into_iter().flatten();
                let ordinary = Band {
                    rows: rows.len(),
                    a: in_place.from(rows.start, 0).span.as_ptr().cast(),
                    b: self.panel(index).as_ptr().cast(),
                    c: whole.c.from(rows.start, cols.start),
                    next_b: { wanted }.find(|own| own.is_busy()).unwrap_or(idle),
                    ..whole.for_cols(cols.clone())
                };
                let a_ahead = if index == 0 { band.len() } else { 0 };
                // SAFETY: these are the band's rows and the panel's columns, in the form that each takes.
                unsafe {
                    match is_scaled[index] {
                        true => tile::multiply(a.simd, &ordinary, band.as_ptr().cast(), a_ahead),
                        false => f32::multiply(a.simd, &ordinary),
                    }
                }
            }
            // SAFETY: a band starts with these.
            let infinite_rows = unsafe { (*band.as_ptr().cast::<RowTerms>()).infinite_rows };
            for row in rows.clone().filter(|row| infinite_rows >> (row - rows.start) & 1 == 1) {
                self.add_infinite_terms(&in_place, row, is_scaled);
            }
            if is_last {
                product.apply_epilogue::<f32>(rows, 0..c.cols);
            }
        }
    }

    fn panel(&self, index: usize) -> Span<'_, f32> {
        &self.panels[index * self.form.panel_len(self.terms.len())..]
    }

    /// Returns whether each panel is scaled. The others are packed for the ordinary tiles.
    fn pack_panels(&self) -> [bool; MOST_PANELS] {
        let (b, width, mut is_scaled) =
            (&self.product.b, self.form.panel_cols, [false; MOST_PANELS]);
        for (index, (cols, is_scaled)) in steps(b.cols, width).zip(&mut is_scaled).enumerate() {
            let columns = b.block(self.terms.clone(), cols.clone());
            let is_whole = columns.cols == width && columns.rows >= self.form.chunk;
            *is_scaled = is_whole && pack_panel(&columns, self.panel(index));
            if !*is_scaled {
                pack(&columns, width, Stage::new().span(), self.panel(index));
            }
        }
        is_scaled
    }

    /// Packs the next rows of `a`. If it has read from `a`, it returns what it will read next.
    fn pack_band(&self, a: &Matrix, rows: &Range<usize>, band: Span<f32>) -> Option<Matrix> {
        let from = |first: usize, count: usize| {
            a.block(first.min(a.rows)..a.rows.min(first + count), 0..a.cols)
        };
        let (source, next) = match a.direct() {
            Some(dense) => (dense.from(rows.start, 0), Some(from(rows.end, self.form.band_rows))),
            None => {
                let turned = Block::new(self.turned, Block::<f32>::pitch_for(a.cols + 1));
                let within = rows.start % self.form.group_rows();
                if within == 0 {
                    turned.load(&from(rows.start, self.form.group_rows()));
                }
                let own = turned.from(within, 0).matrix(a.simd, rows.len(), a.cols);
                let next = (within == 0)
                    .then(|| from(rows.start + self.form.group_rows(), self.form.group_rows()));
                (own.direct().expect("its rows are contiguous"), next)
            }
        };
        // SAFETY: the source has these rows.
        unsafe { pack_band(a.simd, source, [rows.len(), a.cols], band) };
        next
    }

    /// The tiles have taken a row with an infinity as zeros. Its results are infinite or NaN, and so
    /// follow from the terms that are not finite.
    #[cold]
    fn add_infinite_terms(&self, a: &Block<f32>, row: usize, is_scaled: [bool; MOST_PANELS]) {
        let (Product { b, c, alpha, .. }, stage) = (self.product, Stage::<f32>::new());
        let sums = Block::<f32>::of(c, &[]).row(row, c.cols);
        for (index, term) in self.terms.clone().enumerate() {
            let factor = a.from(row, index).span[0].get();
            if factor.is_finite() {
                continue;
            }
            for (col, (sum, other)) in sums.iter().zip(b.row(term).read(stage.span())).enumerate() {
                if is_scaled[col / self.form.panel_cols] {
                    sum.set(sum.get() + factor * other.get() * *alpha as f32);
                }
            }
        }
    }
}
