use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, address_of, whole};
use super::constants::{Collector, Streaming};
use super::programs::{FLOATS, family};
use crate::base::philox::Stream;
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::random::*;

family!("random", variants: FLOATS, streaming: true, headers: ["philox.cuh"], Arguments: random_bits random_uniform random_normal dropout);

/// `Stream` of `kernels/philox.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Draws {
    key: [u32; 2],
    item: u64,
    item_offset: usize,
}

impl Draws {
    pub fn new(Stream { key, item }: Stream, item_offset: Option<View>) -> Self {
        Self { key, item, item_offset: address_of(item_offset) }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// The input, which only dropout reads, and the output.
    operands: [Operand; 2],
    stream: Draws,
    first: u64,
    parameter: u64,
    mean: f64,
    scale: f64,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
    }
}

impl Arguments {
    fn new(stream: Draws, first: u64, x: &View, out: &View) -> Self {
        let Frame { shape, operands } =
            Frame::ordered([whole(x), whole(out)]).streaming(out.dtype());
        Self { shape, operands, stream, first, ..Default::default() }
    }
}

impl Kernels for Gpu {
    fn random(&mut self, op: Checked<Random>) -> Result {
        let (plain, dtype) = (
            Arguments::new(Draws::new(op.stream, None), op.first, &op.out, &op.out),
            op.out.dtype(),
        );
        let bits = dtype.precision();
        let (kernel, dtype, arguments) = match op.distribution {
            Distribution::Bits => ("random_bits", Dtype::F32, plain),
            Distribution::Uniform => (
                "random_uniform",
                dtype,
                Arguments { parameter: bits.into(), scale: 0.5f64.powi(bits as i32), ..plain },
            ),
            Distribution::Normal { mean, deviation } => {
                ("random_normal", dtype, Arguments { mean, scale: deviation, ..plain })
            }
        };
        self.stream(&FAMILY, kernel, dtype, plain.shape.blocks(), &arguments)
    }

    fn dropout(&mut self, op: Checked<Dropout>) -> Result {
        let arguments = Arguments {
            parameter: keep_threshold(op.rate),
            scale: keep_scale(op.rate),
            ..Arguments::new(Draws::new(op.stream, op.item_offset), op.first, &op.x, &op.out)
        };
        self.stream(&FAMILY, "dropout", op.x.dtype(), arguments.shape.blocks(), &arguments)
    }
}
