use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, bits_type, scalar_bits, whole};
use super::chain::{Formula, takes_cast};
use super::constants::{Collector, Streaming};
use super::programs::{NUMBERS, family};
use crate::base::{Axes, Dtype, Result, Scalar};
use crate::memory::View;
use crate::ops::elementwise::*;
use crate::ops::{Checked, WriteMode};

family!("elementwise", variants: NUMBERS, f8: true, streaming: true, headers: [], Map: cast transpose fill compare, Choice: choose);

const TRANSPOSE_SIDE: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Map {
    shape: Shape,
    /// The output, and up to two inputs.
    operands: [Operand; 3],
    relations: u64,
    scalar: u64,
}

impl Streaming for Map {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
        constants.word(&self.relations);
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Choice {
    shape: Shape,
    /// The output, the condition, and the two inputs.
    operands: [Operand; 4],
}

impl Streaming for Choice {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
    }
}

impl Gpu {
    fn map(
        &mut self,
        kernel: &'static str,
        dtype: Dtype,
        out: &View,
        inputs: [Option<&View>; 2],
        rest: Map,
    ) -> Result {
        let Frame { shape, operands } =
            Frame::unordered([whole(out), whole(inputs[0]), whole(inputs[1])]).streaming(dtype);
        self.stream(&FAMILY, kernel, dtype, shape.blocks(), &Map { shape, operands, ..rest })
    }

    pub(super) fn copy_elements(&mut self, src: &View, dst: &View) -> Result {
        let placed = [whole(dst), whole(src), None];
        let mut axes = Axes::unordered([dst.layout(), src.layout(), dst.layout()]);
        let is_long = |index: usize| axes[index].extent >= TRANSPOSE_SIDE / 2;
        let crossing = axes
            .iter()
            .position(|axis| axis.strides[1] == 1)
            .filter(|&index| index > 0 && is_long(index) && is_long(0) && dst.count() > 0);
        let (mut frame, tiles) = match crossing {
            None if takes_cast(src.dtype(), dst.dtype()) => {
                let identity = Formula::Unary(UnaryOp::Identity);
                return self.chain_op(identity, src, WriteMode::Overwrite, dst);
            }
            None => (Frame::unordered(placed), None),
            Some(index) => {
                let (down, across) = (axes.remove(index), axes.remove(0));
                let outer: smallvec::SmallVec<[_; 8]> =
                    [down].into_iter().chain(axes.iter().copied()).collect();
                let frame = Frame::with_strip(&placed, across, &outer);
                let tiles =
                    across.extent.div_ceil(TRANSPOSE_SIDE) * down.extent.div_ceil(TRANSPOSE_SIDE);
                let all_tiles = tiles * (frame.shape.strips / down.extent);
                (frame, Some(all_tiles))
            }
        };
        let mut dtype = src.dtype();
        if dtype == dst.dtype() {
            frame.operands = frame.operands.map(|operand| operand.as_bits(dtype));
            dtype = bits_type(dtype);
        }
        let Frame { shape, operands } = frame.streaming(dtype);
        let (kernel, blocks) = tiles.map_or(("cast", shape.blocks()), |tiles| ("transpose", tiles));
        self.stream(&FAMILY, kernel, dtype, blocks, &Map { shape, operands, ..Default::default() })
    }

    pub(super) fn fill_with(&mut self, value: Scalar, carrier: Dtype, out: &View) -> Result {
        let rest = Map { scalar: scalar_bits(value, carrier), ..Default::default() };
        self.map("fill", carrier, out, [None; 2], rest)
    }
}

impl Kernels for Gpu {
    fn cast(&mut self, op: Checked<Cast>) -> Result {
        if self.follow(|products| products.cast(&op)) {
            return Ok(());
        }
        self.copy_elements(&op.src, &op.dst)
    }

    fn fill(&mut self, op: Checked<Fill>) -> Result {
        self.fill_with(op.value, op.carrier(), &op.out)
    }

    fn unary(&mut self, op: Checked<Unary>) -> Result {
        if op.op == UnaryOp::Identity {
            return self.copy_elements(&op.x, &op.out);
        }
        self.chain_op(Formula::Unary(op.op), &op.x, WriteMode::Overwrite, &op.out)
    }

    fn unary_backward(&mut self, op: Checked<UnaryBackward>) -> Result {
        let formula = Formula::Derive(&op.derivative, &op.dy);
        self.chain_op(formula, &op.derivative.saved, op.mode, &op.dx)
    }

    fn binary(&mut self, op: Checked<Binary>) -> Result {
        self.chain_op(Formula::Binary(op.op, &op.b), &op.a, WriteMode::Overwrite, &op.out)
    }

    fn binary_scalar(&mut self, op: Checked<BinaryScalar>) -> Result {
        self.chain_op(Formula::WithScalar(op.op, op.b, None), &op.a, WriteMode::Overwrite, &op.out)
    }

    fn compare(&mut self, op: Checked<Compare>) -> Result {
        let [less, equal, greater, unordered] = [1, 2, 4, 8];
        let relations = match op.op {
            CompareOp::Eq => equal,
            CompareOp::Ne => less | greater | unordered,
            CompareOp::Lt => less,
            CompareOp::Le => less | equal,
            CompareOp::Gt => greater,
            CompareOp::Ge => greater | equal,
        };
        self.map(
            "compare",
            op.a.dtype(),
            &op.out,
            [Some(&op.a), Some(&op.b)],
            Map { relations, ..Default::default() },
        )
    }

    fn choose(&mut self, op: Checked<Where>) -> Result {
        let (placed, dtype) = ([&op.out, &op.condition, &op.a, &op.b].map(whole), op.a.dtype());
        let Frame { shape, operands } = Frame::unordered(placed).streaming(dtype);
        self.stream(&FAMILY, "choose", dtype, shape.blocks(), &Choice { shape, operands })
    }

    fn axpy(&mut self, op: Checked<Axpy>) -> Result {
        let formula =
            Formula::WithScalar(BinaryOp::Mul, Scalar::Real(op.alpha), op.factor.as_ref());
        self.chain_op(formula, &op.x, WriteMode::Accumulate, &op.y)
    }
}
