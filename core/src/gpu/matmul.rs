//! A product goes to the vendor's library where that takes its dtype and strides, and otherwise to
//! the kernel in `kernels/matmul.cu`.

use bytemuck::{Pod, Zeroable};

use super::arguments::{Frame, Operand, Shape, whole};
use super::epilogue::Steps;
use super::few_rows::Product;
use super::programs::{NUMBERS, family};
use super::{Gpu, small_product};
use crate::base::{Layout, Result};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::matmul::*;

family!("matmul", variants: NUMBERS, f8: true, headers: ["activation.cuh", "epilogue.cuh"], Arguments: gemm);

const TILE: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    batch: Shape,
    /// a, b, c and the epilogue's operand.
    operands: [Operand; 4],
    bias: Operand,
    strides: [[usize; 2]; 4],
    sizes: [usize; 3],
    steps: Steps,
}

impl Kernels for Gpu {
    fn gemm(&mut self, op: Checked<Gemm>) -> Result {
        if op.c.count() == 0 {
            return Ok(());
        }
        if let Some(product) = Product::dense(&op) {
            self.multiply_few_rows(&product)
        } else if small_product::suits(&op) {
            self.multiply_small(&op)
        } else if self.vendor_takes_factors(&op) {
            self.multiply_by_vendor(&op)
        } else {
            self.multiply_by_own_kernel(&op)
        }
    }
}

impl Gpu {
    pub(super) fn multiply_by_own_kernel(&mut self, op: &Gemm) -> Result {
        let (rows, cols) = last_two(op.c.shape());
        let views = [Some(&op.a), Some(&op.b), Some(&op.c), op.companion()];
        let Frame { shape: batch, operands } =
            Frame::singles(views.map(|view| view.map(|view| (view, batch_layout(view, &op.c)))));
        let arguments = Arguments {
            batch,
            operands,
            bias: op
                .bias
                .map_or(Operand::default(), |bias| Frame::ordered([whole(&bias)]).operands[0]),
            strides: views.map(|view| view.map_or((0, 0), |view| last_two(view.strides())).into()),
            sizes: [rows, cols, op.depth()],
            steps: match op.depth() {
                0 => Steps::of(&Gemm { alpha: 1.0, scales: [None; 2], ..*op }),
                _ => Steps::of(op),
            },
        };
        let blocks = batch.strips * rows.div_ceil(TILE) * cols.div_ceil(TILE);
        self.launch(&FAMILY, "gemm", op.a.dtype(), blocks, &arguments)
    }
}

pub fn batch_layout(view: &View, c: &View) -> Layout {
    view.layout().without_last(2).stretched(&c.shape().without_last(2))
}

pub fn last_two(dims: &[usize]) -> (usize, usize) {
    (dims[dims.len() - 2], dims[dims.len() - 1])
}
