//! What happens to finished sums while they are still in cache.

use std::ops::Range;

use super::Product;
use super::tile::{Multiply, TILE_ROWS};
use crate::cpu::activation::{activate, cost, derive};
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Real, Simd, Span, map_chunks};
use crate::cpu::strip::{STAGE, Stage, Strip};
use crate::ops::elementwise::Derivative;
use crate::ops::matmul::Epilogue;

const SHORT_ROW: usize = 128;

/// Short rows go through a costly activation together, which spares calls and ragged vectors.
pub fn apply<T: Real>(epilogue: &Epilogue, values: &Matrix, companion: &Matrix) {
    let (simd, cols) = (values.simd, values.cols);
    let op = match epilogue {
        Epilogue::None => return,
        Epilogue::Activate { op, .. } | Epilogue::Derive(Derivative { op, .. }) => *op,
    };
    if cost(op) == 1 || cols >= SHORT_ROW || values.rows == 1 {
        return (0..values.rows).for_each(|row| {
            apply_to_row::<T>(simd, epilogue, values.row(row).read(&[]), &companion.row(row))
        });
    }
    let stages = [Stage::<T>::new(), Stage::new()];
    for rows in steps(values.rows, STAGE / cols) {
        let [values, companion] =
            [values, companion].map(|whole| whole.block(rows.clone(), 0..cols));
        let [sums, saved] = stages.each_ref().map(|stage| &stage.span()[..rows.len() * cols]);
        let as_rows = |span| Matrix::packed(simd, span, rows.len(), cols);
        as_rows(sums).copy_from::<T>(&values);
        match epilogue {
            Epilogue::Derive(derivative) => {
                as_rows(saved).copy_from::<T>(&companion);
                derive(simd, derivative, saved, sums, sums);
            }
            Epilogue::Activate { preactivation: Some(_), .. } => {
                companion.copy_from::<T>(&values);
                activate(simd, op, sums, sums);
            }
            _ => activate(simd, op, sums, sums),
        }
        values.copy_from::<T>(&as_rows(sums));
    }
}

#[inline]
pub fn apply_to_row<T: Real>(simd: Simd, epilogue: &Epilogue, values: Span<T>, companion: &Strip) {
    match epilogue {
        Epilogue::None => {}
        Epilogue::Activate { op, preactivation } => {
            if preactivation.is_some() {
                companion.store_from(values);
            }
            activate(simd, *op, values, values);
        }
        Epilogue::Derive(derivative) => {
            derive(simd, derivative, companion.read(Stage::new().span()), values, values)
        }
    }
}

impl Product<'_> {
    /// The product of some rows of `a` and some columns of `b`, and the bias of those columns.
    pub fn block(&self, rows: Range<usize>, cols: Range<usize>) -> Self {
        let depth = 0..self.a.cols;
        Self {
            a: self.a.block(rows.clone(), depth.clone()),
            b: self.b.block(depth, cols.clone()),
            bias: self.bias.map(|bias| bias.slice(cols.clone())),
            c: self.c.block(rows.clone(), cols.clone()),
            companion: self.companion.block(rows, cols),
            ..*self
        }
    }

    /// The bias in a stage, followed by zeros up to a multiple of this width.
    pub fn padded_bias<'s, T: Multiply>(
        &self,
        width: usize,
        stage: &'s Stage<T>,
    ) -> Option<Span<'s, T>> {
        self.bias.map(|bias| {
            let padded = &stage.span()[..self.c.cols.next_multiple_of(width)];
            padded[self.c.cols..].iter().for_each(|slot| slot.set(T::ZERO));
            bias.load_into(&padded[..self.c.cols]);
            padded
        })
    }

    /// Applies the epilogue to a band that the tiles have written to `c`, and prefetches for the next band.
    pub fn apply_epilogue<T: Multiply>(&self, rows: Range<usize>, cols: Range<usize>) {
        let Self { op, c, companion, .. } = self;
        if matches!(op.epilogue, Epilogue::None) {
            return;
        }
        let next = companion.block(rows.end..c.rows.min(rows.end + TILE_ROWS), cols.clone());
        match op.epilogue {
            Epilogue::Activate { preactivation: Some(_), .. } => next.prefetch_for_writing(),
            Epilogue::Derive(_) => (0..next.rows).for_each(|row| next.row(row).prefetch()),
            _ => {}
        }
        let [c, companion] = [c, companion].map(|whole| whole.block(rows.clone(), cols.clone()));
        T::apply(&op.epilogue, &c, &companion);
    }

    /// Writes a row of `c`, which fits a stage, from its plain sums. They are overwritten.
    pub fn finish_row<T: Multiply>(&self, row: usize, sums: Span<T>) {
        let (simd, out, stage) = (self.c.simd, self.c.row(row), Stage::new());
        let (alpha, beta) = (T::from_f64(self.alpha), T::from_f64(self.op.beta));
        if beta != T::ZERO {
            map_chunks(sums, out.read(stage.span()), sums, |sum, old| {
                alpha.times(sum).plus(beta.times(old))
            });
        } else if alpha != T::ONE {
            map_chunks(sums, sums, sums, |sum, _| alpha.times(sum));
        }
        if let Some(bias) = &self.bias {
            map_chunks(sums, bias.read(stage.span()), sums, T::plus);
        }
        T::apply_to_row(simd, &self.op.epilogue, sums, &self.companion.row(row));
        out.store_from(sums);
    }
}
