//! A few rows read a quantized weight's blocks directly. More take the vendor's product, on tiles of it.

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::driver::BLOCK;
use super::programs::{SINGLE, family};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::quantized::*;

family!("quantized", variants: SINGLE, headers: [], Arguments: dequantize quantized_linear);

/// The rows that a block multiplies together. Beyond a few such bands, dequantizing once is quicker.
const BAND_ROWS: usize = 4;
const MAX_DIRECT_ROWS: usize = 4 * BAND_ROWS;

/// A matrix, or a vector as one row. All zeros if it is absent.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Matrix {
    address: usize,
    pitch_bytes: usize,
    stride: usize,
    dtype: u64,
}

impl Matrix {
    fn new(view: Option<View>) -> Self {
        view.map_or_else(Self::default, |view| Self {
            address: view.address(),
            pitch_bytes: view.strides()[0].wrapping_mul(view.dtype().size()),
            stride: view.strides().width(),
            dtype: view.dtype() as u64,
        })
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    blocks: usize,
    weight_rows: usize,
    groups: usize,
    panel_bytes: usize,
    format: u32,
    block_bytes: u32,
    halves: u32,
    zero: i32,
    /// x, the output, the bias and the indices.
    operands: [Matrix; 4],
    rows: usize,
    fault: usize,
}

impl Gpu {
    fn quantized_arguments(
        &self,
        weight: &Quantized,
        out: View,
        rest: [Option<View>; 3],
    ) -> Arguments {
        let (Quantized { format, shape: [rows, cols], blocks }, [x, bias, indices]) =
            (*weight, rest);
        Arguments {
            blocks: blocks.address(),
            weight_rows: rows,
            groups: cols / GROUP,
            panel_bytes: weight.panel_bytes(),
            format: format as u32,
            block_bytes: format.block_bytes() as u32,
            halves: format.halves() as u32,
            zero: format.zero(),
            operands: [x, Some(out), bias, indices].map(Matrix::new),
            rows: out.shape()[0],
            fault: self.fault.address(),
        }
    }
}

impl Kernels for Gpu {
    fn dequantize(&mut self, op: Checked<Dequantize>) -> Result {
        let arguments = self.quantized_arguments(&op.weight, op.out, [None, None, op.indices]);
        let threads = arguments.rows.next_multiple_of(PANEL_ROWS) * arguments.groups;
        self.launch(&FAMILY, "dequantize", Dtype::F32, threads.div_ceil(BLOCK), &arguments)
    }

    fn quantized_linear(&mut self, op: Checked<QuantizedLinear>) -> Result {
        let arguments = self.quantized_arguments(&op.weight, op.out, [Some(op.x), op.bias, None]);
        if arguments.rows > MAX_DIRECT_ROWS {
            return op.run_by_tiles(self);
        }
        let blocks =
            arguments.weight_rows.div_ceil(PANEL_ROWS) * arguments.rows.div_ceil(BAND_ROWS);
        self.launch(&FAMILY, "quantized_linear", Dtype::F32, blocks, &arguments)
    }

    fn quantized_linear_backward(&mut self, op: Checked<QuantizedLinearBackward>) -> Result {
        op.run_by_tiles(self)
    }
}
