//! One task's share of a product: its loops over blocks, and the packing that they need.

use std::cell::Cell;
use std::ops::Range;

use super::Product;
use super::choice::{Depth, Left};
use super::factors::Factors;
use super::first_band::multiply_and_pack;
use super::grid::share;
use super::left::PackedLeft;
use super::lookahead::Lookahead;
use super::narrow;
use super::pack::pack;
use super::tile::{Band, Multiply, Rounded, TILE_ROWS, Tiling};
use crate::base::Dtype;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::Span;
use crate::cpu::strip::Stage;
use crate::ops::matmul::Epilogue;

/// The rows of `a` that are packed at once: whole cache lines of a column-major `a`, in whole bands.
pub const GROUP_ROWS: usize = 48;
/// So many rows of a narrow product are finished together.
const NARROW_ROWS: usize = 144;
/// The rows and columns of `c` that are turned back together, in the first-level cache.
const TURNED_ROWS: usize = 16;
const TURNED_COLS: usize = 384;
pub const TURNED_BLOCK: usize = TURNED_ROWS * TURNED_COLS;
/// Rows that lie a multiple of so many bytes apart share too few sets of the cache to be read in place.
const CROWDED_PITCH: usize = 1024;

/// Is told of the rows and columns that are complete.
type Done<'a> = &'a dyn Fn(Range<usize>, Range<usize>);
/// Is given their sums too, row after row.
type Take<'a, T> = &'a dyn Fn(Range<usize>, Range<usize>, Span<T>);

/// `out = alpha * sums + beta * out + bias`.
pub struct Destination<'a, T> {
    out: Dense<T>,
    alpha: T,
    beta: T,
    bias: Option<Span<'a, T>>,
    /// If set, the results go here as bf16, and `out` holds only the partial sums.
    rounded: Option<Rounded>,
}

impl<T: Multiply> Destination<'_, T> {
    pub fn plain(sums: &Matrix) -> Self {
        Self {
            out: sums.direct().expect("sums are kept as they are computed"),
            alpha: T::ONE,
            beta: T::ZERO,
            bias: None,
            rounded: None,
        }
    }
}

/// One thread's buffers.
pub struct Worker<'a, T> {
    pub tiling: Tiling,
    pub depth: Depth,
    /// The most columns of `b` that are packed together.
    pub group_cols: usize,
    /// The task's rows of `a`, if they have been packed.
    pub packed_a: Option<PackedLeft<'a, T>>,
    /// The right factor of the task that this thread will probably take next.
    pub next_b: Option<Matrix>,
    pub b_panels: Span<'a, T>,
    pub a_panels: Span<'a, T>,
    pub staging: Span<'a, T>,
    pub sums: Span<'a, T>,
}

impl<T: Multiply> Worker<'_, T> {
    /// Computes a block of `c`, epilogue included.
    pub fn finish(&self, product: &Product) {
        let Product { op, a, b, c, .. } = product;
        let stage = Stage::new();
        let Some(out) = c.direct() else {
            let sums = Matrix::packed(c.simd, self.sums, c.rows, c.cols);
            if let rounded @ Some(_) = self.rounded(product) {
                let bias = product.padded_bias(self.tiling.cols, &stage);
                let destination = Destination { bias, rounded, ..Destination::plain(&sums) };
                return self.sum(a, b, &destination, &|_, _| {});
            }
            return self.sum(a, b, &Destination::plain(&sums), &|rows, cols| {
                let next = rows.end..c.rows.min(rows.end + TILE_ROWS);
                c.block(next, cols.clone()).prefetch_for_writing();
                let done = product.block(0..c.rows, cols.clone());
                rows.for_each(|row| done.finish_row(row, &self.sums[row * c.cols..][cols.clone()]));
            });
        };

        let bias = product.padded_bias(self.tiling.cols, &stage);
        let destination = Destination {
            out,
            alpha: T::from_f64(product.alpha),
            beta: T::from_f64(op.beta),
            bias,
            rounded: None,
        };
        self.sum(a, b, &destination, &|rows, cols| product.apply_epilogue::<T>(rows, cols));
    }

    /// The rows of `c`, if the tiles can write them. Of two NaNs they may keep another one than
    /// [`Product::finish_row`] does, so this depends on the whole product, and not on a task's share.
    fn rounded(&self, Product { op, c, alpha, .. }: &Product) -> Option<Rounded> {
        let whole = Matrix::of(c.simd, &op.c);
        let width = if whole.runs_down() { whole.rows } else { whole.cols };
        let suits = self.depth.factors == Factors::Bf16Pairs
            && matches!(op.epilogue, Epilogue::None)
            && *alpha == 1.0
            && [0.0, 1.0].contains(&op.beta)
            && (width | c.cols).is_multiple_of(self.tiling.lanes);
        let out = c.stored_as(Dtype::Bf16).filter(|_| suits)?;
        Some(Rounded { out, adds: op.beta == 1.0 })
    }

    /// Multiplies through `c' = b' a'`, and hands over some rows and columns of `c` at a time.
    pub fn sum_turned(&self, a: &Matrix, b: &Matrix, take: Take<T>) {
        let (sums, finished) = (Matrix::packed(a.simd, self.sums, b.cols, a.rows), Cell::new(0));
        self.sum(
            &b.transposed(),
            &a.transposed(),
            &Destination::plain(&sums),
            &|done, done_cols| {
                if done_cols.end < a.rows {
                    return;
                }
                let ready = if done.end == b.cols {
                    done.end
                } else {
                    done.end / TURNED_COLS * TURNED_COLS
                };
                let first = finished.replace(ready);
                for cols in steps(ready - first, TURNED_COLS) {
                    let cols = first + cols.start..first + cols.end;
                    for rows in steps(a.rows, TURNED_ROWS) {
                        let source = sums.block(cols.clone(), rows.clone());
                        pack(&source.transposed(), cols.len(), Stage::new().span(), self.staging);
                        take(rows.clone(), cols.clone(), &self.staging[..rows.len() * cols.len()]);
                    }
                }
            },
        );
    }

    /// Multiplies into the destination.
    pub fn sum(&self, a: &Matrix, b: &Matrix, to: &Destination<T>, done: Done) {
        // Without any depth, one empty block still scales the destination.
        let blocks = a.cols.div_ceil(self.depth.block).max(1);
        let spacing = if self.depth.is_spaced { blocks } else { 1 };
        let panels_ahead = if a.rows > TILE_ROWS { 1 } else { 2 };
        let of_block = |index: usize, factor: &Matrix| {
            let start = if self.depth.is_spaced { index } else { index * self.depth.block };
            let rest =
                factor.block(start.min(factor.rows)..factor.rows, 0..factor.cols).every(spacing);
            rest.block(0..rest.rows.min(self.depth.block), 0..rest.cols)
        };
        for index in 0..blocks {
            let last = index + 1 == blocks;
            let next_b = match self.next_b.filter(|_| last) {
                Some(next_b) => of_block(0, &next_b),
                None => of_block(index + 1, b),
            };
            // Packing a column-major `a` reads only a few lines of each column, and would wait for each.
            let next_a = of_block(index + 1, &a.transposed());
            let is_fetched = self.tiling.is_wide
                && self.depth.left == Left::Private
                && a.runs_down()
                && 2 * next_a.rows * next_a.cols * a.dtype().size() <= self.tiling.block_bytes;
            let ahead = &Lookahead::new(&next_a, usize::from(is_fetched));
            let (a, b) = (of_block(index, &a.transposed()).transposed(), of_block(index, b));
            let band = Band {
                next_b: ahead,
                rows: 0,
                cols: b.cols,
                factors: self.depth.factors,
                depth: self.depth.factors.steps(a.cols),
                a: self.packed_a.map_or(std::ptr::null(), |own| own.bands(index).as_ptr().cast()),
                a_row_stride: 1,
                a_step: self.tiling.rows,
                b: self.b_panels.as_ptr().cast(),
                b_panel_stride: 0,
                b_step: self.tiling.cols,
                b_ahead: if self.depth.is_spaced { panels_ahead * self.tiling.cols } else { 0 },
                alpha: to.alpha,
                beta: if index == 0 { to.beta } else { T::ONE },
                bias: to
                    .bias
                    .filter(|_| last)
                    .map_or(std::ptr::null(), |bias| bias.as_ptr().cast()),
                c: to.out,
                rounded: to.rounded.filter(|_| last),
            };
            let done: Done = if last { done } else { &|_, _| {} };
            if !self.depth.is_narrow || a.cols == 0 {
                self.by_groups(&a, &b, &next_b, &band, done);
                continue;
            }
            let copy = Matrix::packed(b.simd, self.b_panels, b.rows, b.cols);
            let b = if b.direct::<T>().is_some() {
                b
            } else {
                copy.copy_from::<f32>(&b);
                copy
            };
            for rows in steps(a.rows, NARROW_ROWS) {
                let band = Band { c: band.c.from(rows.start, 0), ..band };
                // SAFETY: these are rows of `a` and of the destination.
                unsafe { narrow::multiply(&a.block(rows.clone(), 0..a.cols), &b, &band) };
                done(rows, 0..b.cols);
            }
        }
    }

    /// [`Self::stream_a`] for each group of the columns of `b`.
    fn by_groups(&self, a: &Matrix, b: &Matrix, next_b: &Matrix, template: &Band<T>, done: Done) {
        let count = b.cols.div_ceil(self.group_cols);
        let group = |index: usize| share(b.cols, self.tiling.cols, count, index);
        for index in 0..count {
            let (cols, next) = match index + 1 < count {
                true => (group(index), b.block(0..b.rows, group(index + 1))),
                false => (
                    group(index),
                    next_b.block(0..next_b.rows, 0..next_b.cols.min(self.group_cols)),
                ),
            };
            let (own, template) =
                (b.block(0..b.rows, cols.clone()), template.for_cols(cols.clone()));
            self.stream_a(a, &own, &next, &template, &|rows, _| done(rows, cols.clone()));
        }
    }

    /// Packs `b`, and runs each band of `a` along it.
    fn stream_a(&self, a: &Matrix, b: &Matrix, next_b: &Matrix, template: &Band<T>, done: Done) {
        let whole = b.cols / self.tiling.cols * self.tiling.cols;
        if self.streams_b(a.rows) && (1..b.cols).contains(&whole) && b.direct::<T>().is_some() {
            // Only the last panel needs padding, and so a copy.
            for cols in [0..whole, whole..b.cols] {
                let part = b.block(0..b.rows, cols.clone());
                self.stream_a(a, &part, next_b, &template.for_cols(cols), &|_, _| {});
            }
            return done(0..a.rows, 0..b.cols);
        }
        let (panels, b_panel_stride, mut unpacked) = self.panels_of_b(a, b);
        let band_requests =
            b.cols.div_ceil(self.tiling.cols) * (template.depth / self.tiling.request_steps);
        // Fetched any sooner, the next block would be pushed out of the cache again by the rows of `a`.
        let late_rows = self.tiling.block_bytes / (template.depth.max(1) * size_of::<T>());
        let late_rows = late_rows.min(if self.depth.is_tall { a.rows / 16 } else { a.rows });
        // A single band has too little work to hide the fetch behind.
        let requests = if !self.streams_b(a.rows) {
            late_rows.div_ceil(self.tiling.rows) * band_requests
        } else {
            0
        };
        // What the caller fetches comes first, and both then go as fast as they can.
        let ahead = template.next_b;
        let fetches_groups = self.tiling.is_wide
            && self.depth.left == Left::Private
            && a.runs_down()
            && a.rows > GROUP_ROWS
            && !ahead.is_busy();
        let is_hurried = ahead.is_busy() || fetches_groups;
        let next_b = &Lookahead::new(next_b, if is_hurried { requests.min(1) } else { requests });
        let template = Band { b: panels.first, b_panel_stride, b_step: panels.pitch, ..*template };
        self.for_bands(a, template.a, &mut |rows, first, a_row_stride, a_step| {
            let c = template.c.from(rows.start, 0);
            if fetches_groups && rows.start.is_multiple_of(GROUP_ROWS) {
                let [start, end] =
                    [1, 2].map(|groups| a.rows.min(rows.start + groups * GROUP_ROWS));
                ahead.resume_at(
                    Lookahead::new(&a.block(start..end, 0..a.cols).transposed(), 1).cursor(),
                );
            }
            let next_a = &match self.depth.is_tall {
                true => Lookahead::new(
                    &a.block(rows.end..a.rows.min(rows.end + TILE_ROWS), 0..a.cols),
                    band_requests,
                ),
                false => Lookahead::default(),
            };
            let next_b = if rows.end + late_rows > a.rows { next_b } else { next_a };
            let next_b = if ahead.is_busy() { ahead } else { next_b };
            let rounded = template.rounded.map(|own| own.from(rows.start, 0));
            let band = Band {
                rows: rows.len(),
                a: first,
                a_row_stride,
                a_step,
                c,
                rounded,
                next_b,
                ..template
            };
            // SAFETY: the band is these rows of `a` and of the destination, and all of the panels.
            unsafe {
                match unpacked.take() {
                    None => T::multiply(a.simd, &band),
                    Some(source) => {
                        multiply_and_pack(&band, source);
                        let b = band.b.wrapping_add(whole / self.tiling.cols * b_panel_stride);
                        T::multiply(a.simd, &Band { b, ..band.for_cols(whole..band.cols) });
                    }
                }
            }
            done(rows, 0..b.cols);
        });
    }

    /// Whether so few rows share `b` that they read it where it lies.
    fn streams_b(&self, rows: usize) -> bool {
        rows <= TILE_ROWS || self.depth.is_spaced
    }

    /// The panels and the distance between them. `b` serves as it is if packing would not pay.
    /// It also returns `b` if the first band has yet to pack the whole panels.
    fn panels_of_b(&self, a: &Matrix, b: &Matrix) -> (Dense<T>, usize, Option<Dense<T>>) {
        let (width, rows) = (self.tiling.cols, a.rows);
        let fits_cache = |dense: &Dense<T>| {
            b.rows.saturating_mul(dense.pitch) <= (24 << 10) / size_of::<T>()
                && rows <= 4 * TILE_ROWS
        };
        // Wide tiles read whole cache lines, which stay in the second-level cache unless they share few sets.
        let spreads = |dense: &Dense<T>| {
            let bytes = dense.pitch * size_of::<T>();
            self.tiling.is_wide
                && (dense.first as usize | bytes).is_multiple_of(64)
                && !bytes.is_multiple_of(CROWDED_PITCH)
        };
        match b.direct().filter(|dense| {
            b.cols.is_multiple_of(width)
                && (self.streams_b(rows) || fits_cache(dense) || spreads(dense))
        }) {
            Some(dense) => (dense, width, None),
            None => {
                let packs_later =
                    T::DTYPE == Dtype::F32 && self.tiling.is_wide && rows >= 2 * TILE_ROWS;
                let unpacked = b.direct().filter(|_| packs_later);
                let panel_len = self.depth.factors.steps(b.rows) * width;
                let later = if unpacked.is_some() { b.cols / width } else { 0 };
                if later * width < b.cols {
                    let (rest, out) = (
                        b.block(0..b.rows, later * width..b.cols),
                        &self.b_panels[later * panel_len..],
                    );
                    self.depth.factors.pack(&rest, width, self.staging, out);
                }
                let first = self.b_panels.as_ptr() as *mut T;
                (Dense { first, pitch: width }, panel_len, unpacked)
            }
        }
    }

    /// Gives each band's rows, first element, row stride and step. `packed` is null, or the packed bands.
    fn for_bands(
        &self,
        a: &Matrix,
        packed: *const T,
        visit: &mut dyn FnMut(Range<usize>, *const T, usize, usize),
    ) {
        let (height, factors) = (self.tiling.rows, self.depth.factors);
        if !packed.is_null() {
            let depth = factors.steps(a.cols);
            return steps(a.rows, height).for_each(|rows| {
                visit(rows.clone(), packed.wrapping_add(rows.start * depth), 1, height)
            });
        }
        let together = if factors.in_place::<T>(a).is_some() { a.rows } else { GROUP_ROWS };
        for group in steps(a.rows, together) {
            let block = a.block(group.clone(), 0..a.cols);
            let shifted = |rows: Range<usize>| group.start + rows.start..group.start + rows.end;
            if block.runs_down() {
                factors.pack(&block.transposed(), height, self.staging, self.a_panels);
                for rows in steps(block.rows, height) {
                    visit(
                        shifted(rows.clone()),
                        self.a_panels[rows.start * factors.steps(a.cols)..].as_ptr().cast(),
                        1,
                        height,
                    );
                }
            } else {
                let dense = factors.read(&block, self.a_panels);
                for rows in even_bands(block.rows, height) {
                    visit(
                        shifted(rows.clone()),
                        dense.first.wrapping_add(rows.start * dense.pitch),
                        dense.pitch,
                        1,
                    );
                }
            }
        }
    }
}

/// A tile of one or two rows waits on its own sums, so the last two bands share their rows.
pub fn even_bands(rows: usize, height: usize) -> impl Iterator<Item = Range<usize>> {
    let shares = height == TILE_ROWS && rows > height && matches!(rows % height, 1 | 2);
    let whole = if shares { rows - rows % height - height } else { rows };
    let tail = [whole..whole + 4, whole + 4..rows];
    steps(whole, height).chain(tail.into_iter().filter(move |_| shares))
}
