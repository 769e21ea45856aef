//! What follows a product's sums, in the own kernel or in a pass after the vendor's.

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, address_of, scalar_bits, whole};
use super::constants::{Collector, Streaming};
use super::programs::{FLOATS, family};
use crate::base::{Dtype, Result, Scalar};
use crate::memory::View;
use crate::ops::conv::Conv;
use crate::ops::elementwise::UnaryOp;
use crate::ops::matmul::{Epilogue, Gemm};

family!("epilogue", variants: FLOATS, streaming: true, headers: ["activation.cuh", "epilogue.cuh"], Arguments: finish_product, ConvArguments: finish_convolution);

/// `Epilogue` of `kernels/epilogue.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Steps {
    alpha_beta: [u64; 2],
    scales: [usize; 2],
    kind: u16,
    op: u16,
    accumulates: u16,
    is_scaled: u16,
}

impl Steps {
    pub fn name_constants(&self, constants: &mut Collector) {
        constants.word(&self.kind);
        constants.uses_op(self.op.into());
    }

    pub fn of(op: &Gemm) -> Self {
        let (kind, unary) = match op.epilogue {
            Epilogue::None => (0, UnaryOp::Identity),
            Epilogue::Activate { op, .. } => (1, op),
            Epilogue::Derive(derivative) => (2 + u16::from(derivative.from_output), derivative.op),
        };
        // A beta that vanishes in f32 must not bring in what `c` held either.
        let is_f32 = op.a.dtype().computed() == Dtype::F32;
        let is_nonzero_beta = if is_f32 { op.beta as f32 != 0.0 } else { op.beta != 0.0 };
        Self {
            alpha_beta: [op.alpha, op.beta]
                .map(|scalar| scalar_bits(Scalar::Real(scalar), op.a.dtype())),
            scales: op.scales.map(address_of),
            kind,
            op: unary as u16,
            accumulates: is_nonzero_beta.into(),
            is_scaled: (op.alpha != 1.0 || op.scales.iter().any(Option::is_some)).into(),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// c, the sums, the epilogue's operand and the bias.
    operands: [Operand; 4],
    steps: Steps,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        self.steps.name_constants(constants);
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct ConvArguments {
    shape: Shape,
    /// The output, the sums, the scale, the bias and the residual.
    operands: [Operand; 5],
    op: u64,
}

impl Streaming for ConvArguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        constants.word(&self.op);
        constants.uses_op(self.op);
    }
}

impl Gpu {
    /// Does all of `op` but to multiply its factors, whose product `sums` holds.
    pub(super) fn finish_product(&mut self, op: &Gemm, sums: &View) -> Result {
        let Frame { shape, operands } =
            Frame::unordered([whole(&op.c), whole(sums), whole(op.companion()), whole(&op.bias)])
                .streaming(op.c.dtype());
        let arguments = Arguments { shape, operands, steps: Steps::of(op) };
        self.stream(&FAMILY, "finish_product", op.c.dtype(), shape.blocks(), &arguments)
    }

    /// The same for a convolution.
    pub(super) fn finish_convolution(&mut self, op: &Conv, sums: &View) -> Result {
        let channels_last = |images: View| images.swapped(1, 2).swapped(2, 3);
        let [out, sums, residual] =
            [Some(op.out), Some(*sums), op.residual].map(|images| images.map(channels_last));
        let placed = [&out, &sums, &op.scale, &op.bias, &residual].map(whole);
        let Frame { shape, operands } = Frame::unordered(placed).streaming(op.out.dtype());
        let arguments = ConvArguments { shape, operands, op: op.activation as u64 };
        self.stream(&FAMILY, "finish_convolution", op.out.dtype(), shape.blocks(), &arguments)
    }
}
