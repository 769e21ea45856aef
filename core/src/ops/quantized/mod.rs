//! Matrices of quantized weights: their values, and dense layers on them.

mod format;

use std::ops::Range;

pub use self::format::{Format, GROUP, PANEL_ROWS};
use super::compose::Composer;
use super::elementwise::Cast;
use super::expect::*;
use super::matmul::{Gemm, MathMode};
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Dtype, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn dequantize(&mut self, op: Checked<Dequantize>) -> Result;
    fn quantized_linear(&mut self, op: Checked<QuantizedLinear>) -> Result;
    fn quantized_linear_backward(&mut self, op: Checked<QuantizedLinearBackward>) -> Result;
}

/// The most weights that are dequantized at once for an ordinary product.
const TILE_WEIGHTS: usize = 16 << 20;

/// A matrix in the panels of a [`Format`].
#[derive(Clone, Copy)]
pub struct Quantized {
    pub format: Format,
    pub shape: [usize; 2],
    /// Contiguous bytes.
    pub blocks: View,
}

impl Quantized {
    pub fn check(&self) -> Result {
        let blocks = &self.blocks;
        expect_dtype("blocks", blocks, Dtype::U8)?;
        expect_shape("blocks", blocks, &[self.format.bytes(self.shape)?].into())?;
        ensure!(
            blocks.is_packed() && blocks.address().is_multiple_of(4),
            Argument,
            "blocks must be contiguous, and start at a multiple of 4 bytes"
        );
        Ok(())
    }

    pub fn panel_bytes(&self) -> usize {
        PANEL_ROWS * self.format.row_bytes(self.shape[1])
    }

    /// Some rows, of which the first starts a panel.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        let [start, end] = [rows.start, rows.end].map(|row| row.div_ceil(PANEL_ROWS));
        let blocks = self.blocks.slice(start * self.panel_bytes()..end * self.panel_bytes());
        Self { shape: [rows.len(), self.shape[1]], blocks, ..*self }
    }

    /// Ranges of rows with about so many weights each, in multiples of `unit` rows.
    pub fn pieces(
        [rows, cols]: [usize; 2],
        weights: usize,
        unit: usize,
    ) -> impl Iterator<Item = Range<usize>> + Clone {
        let step = (weights / cols / unit).max(1) * unit;
        (0..rows).step_by(step).map(move |start| start..rows.min(start + step))
    }

    fn tiles(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        Self::pieces(self.shape, TILE_WEIGHTS, PANEL_ROWS)
    }
}

/// `out` gets the matrix, or for each of the `indices` that row of it.
pub struct Dequantize {
    pub weight: Quantized,
    /// A vector of tokens.
    pub indices: Option<View>,
    pub out: View,
}

impl Op for Dequantize {
    fn check(&self) -> Result {
        let [rows, cols] = self.weight.shape;
        self.weight.check()?;
        expect_narrow_float("out", &self.out)?;
        if let Some(indices) = &self.indices {
            expect_integer("indices", indices)?;
            expect_shape("indices", indices, &[indices.count()].into())?;
        }
        let rows = self.indices.map_or(rows, |indices| indices.count());
        expect_shape("out", &self.out, &[rows, cols].into())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("blocks", &self.weight.blocks),
            Operand::input("indices", &self.indices),
            Operand::output("out", &self.out),
        ]
    }
}

/// `out = x weight' + bias` for the rows of `x`.
pub struct QuantizedLinear {
    pub x: View,
    pub weight: Quantized,
    /// Where what a kernel finds out about the weight may be kept between calls.
    pub forms: Option<std::sync::Arc<crate::memory::PackedForms>>,
    pub bias: Option<View>,
    /// Otherwise each group of `x` may be rounded to 8 bits.
    pub is_exact: bool,
    pub out: View,
}

impl Op for QuantizedLinear {
    fn flops(&self) -> f64 {
        2.0 * self.x.count() as f64 * self.weight.shape[0] as f64
    }

    fn check(&self) -> Result {
        let Self { x, weight, bias, out, .. } = self;
        let (rows, [outputs, inputs]) = (x.shape().first().copied().unwrap_or(0), weight.shape);
        weight.check()?;
        expect_narrow_float("x", x)?;
        expect_shape("x", x, &[rows, inputs].into())?;
        expect_dtype_or_wider("bias", bias, x)?;
        expect_shape("bias", bias, &[outputs].into())?;
        expect_dtype_or_wider("out", out, x)?;
        expect_shape("out", out, &[rows, outputs].into())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("blocks", &self.weight.blocks),
            Operand::input("bias", &self.bias),
            Operand::output("out", &self.out),
        ]
    }
}

impl QuantizedLinear {
    /// As ordinary products with dequantized tiles of the weight.
    pub fn run_by_tiles(&self, kernels: &mut dyn super::Kernels) -> Result {
        let Self { x, weight, bias, out, .. } = *self;
        let mut composer = Composer { kernels, device: x.device() };
        let math = if self.is_exact { MathMode::Exact } else { MathMode::Tf32 };
        weight.tiles().try_for_each(|rows| {
            let weight = weight.rows(rows.clone());
            let tile = composer.scratch(x.dtype(), weight.shape.into())?;
            composer.run(Dequantize { weight, indices: None, out: tile })?;
            let (bias, out) = (bias.map(|bias| bias.slice(rows.clone())), out.narrowed(1, rows));
            let product = Gemm::product(x, tile.transposed(), WriteMode::Overwrite, out);
            composer.run(Gemm { bias, math, ..product })
        })
    }
}

/// `dx = dy weight`, which is the gradient of [`QuantizedLinear`] as if it were exact.
pub struct QuantizedLinearBackward {
    pub dy: View,
    pub weight: Quantized,
    pub math: MathMode,
    pub mode: WriteMode,
    pub dx: View,
}

impl Op for QuantizedLinearBackward {
    fn flops(&self) -> f64 {
        2.0 * self.dy.count() as f64 * self.weight.shape[1] as f64
    }

    fn check(&self) -> Result {
        let Self { dy, weight, dx, .. } = self;
        let (rows, [outputs, inputs]) = (dy.shape().first().copied().unwrap_or(0), weight.shape);
        weight.check()?;
        ensure!(outputs > 0, Shape, "dy has shape {}, expected at least one output", dy.shape());
        expect_narrow_float("dy", dy)?;
        expect_shape("dy", dy, &[rows, outputs].into())?;
        expect_dtype("dx", dx, dy.dtype())?;
        expect_shape("dx", dx, &[rows, inputs].into())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("dy", &self.dy),
            Operand::input("blocks", &self.weight.blocks),
            Operand::output("dx", &self.dx),
        ]
    }
}

impl QuantizedLinearBackward {
    /// As ordinary products with dequantized tiles of the weight, whose results add up in f32.
    pub fn run_by_tiles(&self, kernels: &mut dyn super::Kernels) -> Result {
        let Self { dy, weight, math, mode, dx } = *self;
        let mut composer = Composer { kernels, device: dy.device() };
        let largest = weight.tiles().next().expect("the weight has rows").len();
        let tile = Some((dy.dtype(), [largest, weight.shape[1]].into()));
        let needs_sums = largest < weight.shape[0] && dx.dtype().is_half();
        let [tile, sums, ..] = composer.scratches([
            tile,
            needs_sums.then_some((Dtype::F32, *dx.shape())),
            None,
            None,
        ])?;
        if let (Some(dst), WriteMode::Accumulate) = (sums, mode) {
            composer.run(Cast { src: dx, dst })?;
        }
        for rows in weight.tiles() {
            let out = tile.expect("it was asked for").slice(0..rows.len());
            composer.run(Dequantize { weight: weight.rows(rows.clone()), indices: None, out })?;
            let mode = if rows.start == 0 { mode } else { WriteMode::Accumulate };
            let product = Gemm::product(dy.narrowed(1, rows), out, mode, sums.unwrap_or(dx));
            composer.run(Gemm { math, ..product })?;
        }
        sums.map_or(Ok(()), |src| composer.run(Cast { src, dst: dx }))
    }
}
