//! A few rows read a quantized weight's blocks directly. More take the vendor's product, on tiles of it.

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{PACK, WIDEST_ACCESS};
use super::constants::{Collector, Streaming};
use super::driver::BLOCK;
use super::few_rows::Product;
use super::matrix::Matrix;
use super::programs::{SINGLE, family};
use crate::base::{Dtype, Result};
use crate::ops::Checked;
use crate::ops::quantized::*;

family!("quantized", variants: SINGLE, streaming: true, headers: ["matrix.cuh", "quantized.cuh"], Arguments: dequantize);

/// `Quantized` of `kernels/quantized.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Panels {
    address: usize,
    panel_bytes: usize,
    /// The format, and its bytes in a block, its f16 fields and its code for 0.
    pub format: [u8; 4],
    is_aligned: u32,
}

impl Panels {
    /// Stands for a weight that is not quantized.
    pub const DENSE: Self = Self {
        address: 0,
        panel_bytes: 0,
        format: [Format::Q6K as u8 + 1, 0, 0, 0],
        is_aligned: 0,
    };

    pub fn new(weight: &Quantized) -> Self {
        let (own, address) = (weight.format, weight.blocks.address());
        Self {
            address,
            panel_bytes: weight.panel_bytes(),
            format: [own as u8, own.block_bytes() as u8, own.halves() as u8, own.zero() as u8],
            is_aligned: address.is_multiple_of(WIDEST_ACCESS).into(),
        }
    }

    /// All but the address.
    pub fn form(&self) -> (usize, [u8; 4], u32) {
        (self.panel_bytes, self.format, self.is_aligned)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    weight: Panels,
    out: Matrix,
    indices: Matrix,
    weight_rows: usize,
    groups: usize,
    rows: usize,
    fault: usize,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.word(&self.weight.format);
        self.out.name_constants(constants);
        self.indices.name_constants(constants);
        constants.uses_pack(2 * PACK);
    }
}

impl Kernels for Gpu {
    fn dequantize(&mut self, op: Checked<Dequantize>) -> Result {
        let ([weight_rows, cols], rows) = (op.weight.shape, op.out.shape()[0]);
        let arguments = Arguments {
            weight: Panels::new(&op.weight),
            out: Matrix::new(&op.out),
            indices: Matrix::of(op.indices.as_ref()),
            weight_rows,
            groups: cols / GROUP,
            rows,
            fault: self.fault.address(),
        };
        let threads = rows.next_multiple_of(PANEL_ROWS) * arguments.groups;
        self.stream(&FAMILY, "dequantize", Dtype::F32, threads.div_ceil(BLOCK), &arguments)
    }

    fn quantized_linear(&mut self, op: Checked<QuantizedLinear>) -> Result {
        match Product::quantized(&op, &self.programs.target) {
            Some(product) => self.multiply_few_rows(&product),
            None => op.run_by_tiles(self),
        }
    }

    fn quantized_linear_backward(&mut self, op: Checked<QuantizedLinearBackward>) -> Result {
        op.run_by_tiles(self)
    }
}
