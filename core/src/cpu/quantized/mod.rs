//! Quantized weights. All kernels have one row of a panel in each lane.

mod dots;
mod fit;
mod pack;
mod product;
mod unpack;
mod whole_rows;

use std::ops::Range;

use self::dots::{Dots, with_dots};
pub use self::pack::quantize_panel;
use self::unpack::unpack;
use super::Cpu;
use super::index::{FirstFault, Indices};
use super::matrix::{Matrix, steps};
use super::simd::{Span, Vector};
use super::strip::{STAGE, Stage};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::quantized::*;

impl Kernels for Cpu {
    fn dequantize(&mut self, op: Checked<Dequantize>) -> Result {
        let (out, weight) = (Matrix::of(self.simd, &op.out), op.weight);
        let Some(indices) = op.indices else {
            self.for_ranges(out.rows.div_ceil(PANEL_ROWS), 2 * PANEL_ROWS * out.cols, &|panels| {
                for first in panels.map(|panel| panel * PANEL_ROWS) {
                    let rows = first..out.rows.min(first + PANEL_ROWS);
                    write_rows(&weight, first, &out.block(rows, 0..out.cols));
                }
            });
            return Ok(());
        };
        let (indices, fault) =
            (Indices::new(self.simd, &indices, weight.shape[0]), FirstFault::default());
        self.for_ranges(out.rows, PANEL_ROWS * out.cols, &|positions| {
            for position in positions {
                match indices.get(position, "encoder: token id") {
                    Ok(row) => {
                        write_rows(&weight, row, &out.block(position..position + 1, 0..out.cols))
                    }
                    Err(error) => return fault.raise(position, error),
                }
            }
        });
        fault.into_result()
    }

    fn quantized_linear(&mut self, op: Checked<QuantizedLinear>) -> Result {
        match op.out.count() {
            0 => Ok(()),
            _ if op.is_exact => op.run_by_tiles(self),
            _ => with_dots!(self.simd, D => {
                let totals = if D::HAS_NARROW { whole_rows::totals_of(self, &op)? } else { None };
                // SAFETY: the level has these instructions.
                unsafe {
                    match totals {
                        Some(totals) => whole_rows::run::<D>(self, &op, totals),
                        None => product::run::<D>(self, &op),
                    }
                }
            }),
        }
    }

    fn quantized_linear_backward(&mut self, op: Checked<QuantizedLinearBackward>) -> Result {
        op.run_by_tiles(self)
    }
}

/// Fills `out` with rows of one panel, from the row `first` on.
fn write_rows(weight: &Quantized, first: usize, out: &Matrix) {
    let (simd, lane, stages) = (out.simd, first % PANEL_ROWS, [Stage::new(), Stage::new()]);
    let panel = (weight.blocks.address() + first / PANEL_ROWS * weight.panel_bytes()) as *const u8;
    for cols in steps(out.cols, STAGE / PANEL_ROWS) {
        let (groups, values) = (cols.start / GROUP..cols.end / GROUP, stages[0].span());
        // SAFETY: the level has the instructions, and the panel has these groups, which fit the stage.
        with_dots!(simd, D => unsafe {
            D::enter(#[inline(always)] || write_columns::<D>(weight.format, panel, groups, values))
        });
        let columns = Matrix::packed(simd, values, cols.len(), PANEL_ROWS);
        let mut rows = columns.transposed().block(lane..lane + out.rows, 0..cols.len());
        let out = out.block(0..out.rows, cols);
        // Only f32 is transposed by vectors.
        if out.direct::<f32>().is_none() {
            let turned = Matrix::packed(simd, stages[1].span(), out.rows, out.cols);
            turned.copy_from::<f32>(&std::mem::replace(&mut rows, turned));
        }
        out.copy_from::<f32>(&rows);
    }
}

/// Writes each column of the groups as the sixteen values of the panel's rows.
#[inline(always)]
unsafe fn write_columns<D: Dots>(
    format: Format,
    panel: *const u8,
    groups: Range<usize>,
    out: Span<f32>,
) {
    // A code is converted from the top of a word, where a signed one keeps its sign.
    let (top_byte, unit) = (f32::from_bits(0xFF00_0000), 1.0 / f64::from(1 << 24));
    let zero = D::Vector::of(-f64::from(format.zero()));
    for (group, out) in groups.zip(out.chunks_exact(GROUP * PANEL_ROWS)) {
        for lane in (0..PANEL_ROWS).step_by(D::Vector::LANES) {
            // SAFETY: the caller vouches for the group and the instructions, and `out` has its columns.
            unsafe {
                let weights = unpack::<D>(format, panel, group, lane);
                for col in 0..GROUP {
                    let raised = weights.codes[col / 4].shift_words_left(24 - 8 * (col % 4) as u32);
                    let code = D::to_float(raised.and(D::Vector::splat(top_byte)));
                    let scaled =
                        code.mul_add(D::Vector::of(unit), zero) * weights.scales[2 * col / GROUP];
                    let value = if format.has_offset() { scaled + weights.offset } else { scaled };
                    value.store(out.as_ptr().add(col * PANEL_ROWS + lane) as *mut f32);
                }
            }
        }
    }
}
