//! What happens to finished sums while they are still in cache.

use std::ops::Range;

use super::Product;
use super::tile::Multiply;
use crate::cpu::activation::{activate, derive};
use crate::cpu::simd::{Real, Simd, Span, map_chunks};
use crate::cpu::strip::{Stage, Strip};
use crate::ops::matmul::Epilogue;

pub fn apply<T: Real>(simd: Simd, epilogue: &Epilogue, values: Span<T>, companion: &Strip) {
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
        T::apply(simd, &self.op.epilogue, sums, &self.companion.row(row));
        out.store_from(sums);
    }
}
