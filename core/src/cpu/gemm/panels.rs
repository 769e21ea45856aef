//! The right factor of a gathered product: a plain matrix, which is packed a block at a time, or
//! panels that were packed before.

use std::ops::Range;

use super::factors::Factors;
use super::pack::pack;
use super::tile::panel_cols;
use crate::cpu::block::Block;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::{Real, Simd, Span, Vector, dispatch};
use crate::cpu::strip::Stage;

/// So many rows of a panel are packed at once, which a stage holds if they must be converted.
const PACKED_ROWS: usize = 16;

/// A matrix as panels of a tile's columns, each row after row. The last panel is as few whole vectors
/// as hold its columns, and is padded with zeros.
#[derive(Clone, Copy)]
pub struct PackedPanels<'a, T> {
    simd: Simd,
    span: Span<'a, T>,
    factors: Factors,
    /// In steps of a tile.
    depth: usize,
    cols: usize,
}

impl<'a, T: Real> PackedPanels<'a, T> {
    /// The columns of a whole panel.
    pub fn width(simd: Simd) -> usize {
        dispatch!(simd, panel_cols::<T>())
    }

    pub fn len(simd: Simd, depth: usize, cols: usize) -> usize {
        depth.saturating_mul(cols.next_multiple_of(dispatch!(simd, lanes::<T>())))
    }

    pub fn new(simd: Simd, span: Span<'a, T>, depth: usize, cols: usize) -> Self {
        let span = &span[..Self::len(simd, depth, cols)];
        Self { simd, span, factors: Factors::Plain, depth, cols }
    }

    /// The same memory, with each row holding one step of that form.
    pub fn holding(self, factors: Factors) -> Self {
        Self { factors, ..self }
    }

    /// Some columns, which start a panel, and end one or the matrix.
    pub fn columns(&self, cols: Range<usize>) -> Self {
        Self::new(self.simd, &self.span[cols.start * self.depth..], self.depth, cols.len())
            .holding(self.factors)
    }

    /// The rows of a single panel, with their padding.
    pub fn rows(&self) -> Block<'a, T> {
        Block::new(self.span, self.span.len() / self.depth)
    }

    /// Writes a matrix of these sizes, whose rows are whole steps.
    pub fn fill(&self, matrix: &Matrix) {
        let stage = Stage::new();
        for cols in steps(self.cols, Self::width(self.simd)) {
            let panel = self.columns(cols.clone()).rows();
            let in_place = |matrix: &Matrix| self.factors.in_place::<T>(matrix);
            let is_direct = in_place(matrix).or(in_place(&matrix.transposed())).is_some();
            for rows in steps(self.depth, if is_direct { self.depth } else { PACKED_ROWS }) {
                let terms = self.factors.per_step();
                let part = matrix.block(rows.start * terms..rows.end * terms, cols.clone());
                self.factors.pack(
                    &part,
                    panel.pitch(),
                    stage.span(),
                    panel.from(rows.start, 0).span,
                );
            }
        }
    }
}

#[derive(Clone, Copy)]
pub enum Right<'a, T> {
    /// With a buffer for a block's panels, and one for converting.
    Plain(Matrix, [Span<'a, T>; 2]),
    Packed(PackedPanels<'a, T>),
}

/// Panels of one width, and the columns that they hold. The pitch is the distance between them.
pub struct EvenPanels<T> {
    pub first: Dense<T>,
    pub cols: Range<usize>,
}

impl<T: Real> Right<'_, T> {
    pub fn simd(&self) -> Simd {
        match self {
            Self::Plain(matrix, _) => matrix.simd,
            Self::Packed(panels) => panels.simd,
        }
    }

    pub fn factors(&self) -> Factors {
        match self {
            Self::Plain(..) => Factors::Plain,
            Self::Packed(panels) => panels.factors,
        }
    }

    pub fn depth(&self) -> usize {
        match self {
            Self::Plain(matrix, _) => matrix.rows,
            Self::Packed(panels) => panels.depth,
        }
    }

    pub fn cols(&self) -> usize {
        match self {
            Self::Plain(matrix, _) => matrix.cols,
            Self::Packed(panels) => panels.cols,
        }
    }

    pub fn panel_cols(&self) -> usize {
        PackedPanels::<T>::width(self.simd())
    }

    /// What reading a block touches, for prefetching. A narrower last panel is left out.
    pub fn memory_of(&self, rows: Range<usize>, cols: Range<usize>) -> Matrix {
        match self {
            Self::Plain(matrix, _) => matrix.block(rows, cols),
            Self::Packed(panels) => {
                let (width, span) = (self.panel_cols(), panels.columns(cols.clone()).span);
                let all =
                    Matrix::packed(panels.simd, span, cols.len() / width, panels.depth * width);
                all.block(0..all.rows, rows.start * width..rows.end * width)
            }
        }
    }

    /// The whole panels of a block, and then the narrower one. They last until the next call.
    pub fn panels_of(
        &self,
        rows: Range<usize>,
        cols: Range<usize>,
    ) -> impl Iterator<Item = EvenPanels<T>> {
        let (simd, width) = (self.simd(), self.panel_cols());
        let whole = cols.len() / width * width;
        let parts = [0..whole, whole..cols.len()].into_iter().filter(|part| !part.is_empty());
        parts.map(move |part| {
            let own = cols.start + part.start..cols.start + part.end;
            let width = width.min(PackedPanels::<T>::len(simd, 1, own.len()));
            let (span, depth) = match self {
                Self::Packed(panels) => {
                    (&panels.columns(own).span[rows.start * width..], panels.depth)
                }
                Self::Plain(matrix, [packed, staging]) => {
                    let block = matrix.block(rows.clone(), own);
                    let is_panel = |dense: &Dense<T>| dense.pitch == width && block.cols == width;
                    if block.direct().filter(is_panel).is_some() {
                        (Block::of(&block, &[]).span, 0)
                    } else {
                        pack(&block, width, staging, packed);
                        (*packed, rows.len())
                    }
                }
            };
            EvenPanels {
                first: Dense { first: span.as_ptr() as *mut T, pitch: depth * width },
                cols: part,
            }
        })
    }
}

pub fn lanes<V: Vector>() -> usize {
    V::LANES
}
