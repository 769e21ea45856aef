//! The products of small models in f32. The vendor's library takes two or three launches for one, and for
//! some shapes it picks a very slow kernel: 50 microseconds for 128 x 128 x 10 on an H100.

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::constants::{Collector, Streaming};
use super::epilogue::Steps;
use super::matrix::Matrix;
use super::programs::{SINGLE, family};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::matmul::{Gemm, MathMode};

family!("small_product", variants: SINGLE, streaming: true, headers: ["activation.cuh", "epilogue.cuh", "matrix.cuh"], Arguments: small_product);

const TILE: usize = 16;
const MAX_MULTIPLY_ADDS: usize = 1 << 24;
/// One block goes through the whole depth.
const MAX_DEPTH: usize = 1024;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    /// a, b, c, the epilogue's operand and the bias.
    operands: [Matrix; 5],
    steps: Steps,
    /// The rows, the columns, the depth, and the tiles in a row of the result.
    sizes: [u32; 4],
    are_transposed: [u32; 2],
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        self.operands.iter().for_each(|matrix| matrix.name_constants(constants));
        self.steps.name_constants(constants);
        constants.word(&self.are_transposed);
    }
}

/// Only a model's layers take it. A single op is a call of the vendor's library whatever its size.
pub fn suits(op: &Gemm) -> bool {
    matches!(op.math, MathMode::Layer | MathMode::Tf32)
        && op.c.rank() == 2
        && [op.a, op.b].iter().all(|factor| factor.dtype() == Dtype::F32)
        && (1..=MAX_DEPTH).contains(&op.depth())
        && op.c.count() <= MAX_MULTIPLY_ADDS / op.depth().max(TILE)
}

impl Gpu {
    pub(super) fn multiply_small(&mut self, op: &Gemm) -> Result {
        let (rows, cols) = (op.c.shape()[0], op.c.shape()[1]);
        let factors = [op.a, op.b.transposed()];
        let is_transposed = |factor: View| factor.strides()[0] < factor.strides()[1];
        let [a, b] = factors.map(|own| if is_transposed(own) { own.transposed() } else { own });
        let arguments = Arguments {
            operands: [Some(&a), Some(&b), Some(&op.c), op.companion(), op.bias.as_ref()]
                .map(Matrix::of),
            steps: Steps::of(op),
            sizes: [rows, cols, op.depth(), cols.div_ceil(TILE)].map(|size| size as u32),
            are_transposed: factors.map(|factor| is_transposed(factor).into()),
        };
        let blocks = rows.div_ceil(TILE) * cols.div_ceil(TILE);
        self.stream(&FAMILY, "small_product", Dtype::F32, blocks, &arguments)
    }
}
