//! A left factor that all threads pack together, and that all tasks then read.

use std::ops::Range;

use super::choice::Depth;
use super::tile::Multiply;
use super::worker::GROUP_ROWS;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::Span;

/// The blocks of the depth follow one another, and each holds the bands of all rows.
#[derive(Clone, Copy)]
pub struct PackedLeft<'a, T> {
    span: Span<'a, T>,
    depth: Depth,
    /// In whole bands.
    rows: usize,
    first_row: usize,
}

impl<'a, T: Multiply> PackedLeft<'a, T> {
    pub fn len(a: &Matrix, depth: &Depth) -> usize {
        a.rows.next_multiple_of(T::tiling(a.simd).rows) * depth.factors.steps(depth.len)
    }

    pub fn new(span: Span<'a, T>, a: &Matrix, depth: Depth) -> Self {
        Self { span, depth, rows: a.rows.next_multiple_of(T::tiling(a.simd).rows), first_row: 0 }
    }

    /// The number of pieces, which different threads may pack.
    pub fn pieces(a: &Matrix, depth: &Depth) -> usize {
        a.rows.div_ceil(GROUP_ROWS) * depth.len.div_ceil(depth.block)
    }

    pub fn pack_piece(&self, a: &Matrix, piece: usize, staging: Span<T>) {
        let blocks = self.depth.len.div_ceil(self.depth.block);
        let row = piece / blocks * GROUP_ROWS;
        self.pack_block(a, row..a.rows.min(row + GROUP_ROWS), piece % blocks, staging);
    }

    /// Packs the whole depth of these rows, the first of which starts a band.
    pub fn pack_rows(&self, a: &Matrix, rows: Range<usize>, staging: Span<T>) {
        for row in rows.clone().step_by(GROUP_ROWS) {
            for block in 0..self.depth.len.div_ceil(self.depth.block) {
                self.pack_block(a, row..rows.end.min(row + GROUP_ROWS), block, staging);
            }
        }
    }

    #[inline(never)]
    fn pack_block(&self, a: &Matrix, rows: Range<usize>, block: usize, staging: Span<T>) {
        let (height, bands) = (T::tiling(a.simd).rows, self.starting_at(rows.start).bands(block));
        self.depth.factors.pack(
            &a.block(rows, self.terms(block)).transposed(),
            height,
            staging,
            bands,
        );
    }

    /// The rows from this one on, which starts a band.
    pub fn starting_at(&self, first_row: usize) -> Self {
        Self { first_row, ..*self }
    }

    /// The bands of one block of the depth.
    pub fn bands(&self, block: usize) -> Span<'a, T> {
        let steps = self.depth.factors.steps(self.terms(block).len());
        &self.span[block * self.depth.block_steps() * self.rows + self.first_row * steps..]
    }

    fn terms(&self, block: usize) -> Range<usize> {
        block * self.depth.block..self.depth.len.min((block + 1) * self.depth.block)
    }
}
