use bytemuck::{Pod, Zeroable};

use super::{Grid, Start, grid, sizes_of};
use crate::base::{Dtype, Result};
use crate::gpu::Gpu;
use crate::gpu::driver::BLOCK;
use crate::gpu::programs::{SINGLE, family};
use crate::memory::View;
use crate::ops::scan::*;

family!(
    "causal_conv", variants: SINGLE, headers: ["scan.cuh"],
    Arguments: causal_conv causal_conv_state causal_conv_backward causal_conv_taps
);

const RUN: usize = 8;
const PART_STEPS: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    sizes: [usize; 3],
    kernel: usize,
    filters: usize,
    is_mixes: u64,
    accumulates: u64,
    /// x, the weight, the bias and the initial state.
    inputs: [Grid; 4],
    /// y or dx.
    out: Grid,
    /// The final state or its gradient, and the initial state's gradient.
    ends: [Grid; 2],
    upstream: Start,
    /// From one filter to the next in y, and in dy; in bytes.
    filter_strides: [usize; 2],
    partials: usize,
}

impl Arguments {
    fn new(inputs: &ConvInputs, outputs: [Option<&View>; 2]) -> Self {
        let (weight, is_mixes) = match inputs.taps {
            Taps::Weights { weight, .. } => (weight.transposed(), false),
            Taps::Mixes(mu) => (mu, true),
        };
        let filter_stride = |view: &View| view.strides()[0].wrapping_mul(view.dtype().size());
        Self {
            sizes: sizes_of(&inputs.x),
            kernel: inputs.kernel(),
            filters: inputs.filters(),
            is_mixes: is_mixes.into(),
            inputs: [Some(inputs.x), Some(weight), inputs.bias().copied(), inputs.initial_state]
                .map(grid),
            filter_strides: outputs.map(|view| view.map_or(0, filter_stride)),
            ..Default::default()
        }
    }

    /// With a thread for each of so many rows of each sample's channels.
    fn launch(&self, gpu: &mut Gpu, kernel: &'static str, rows: usize) -> Result {
        let blocks = (self.sizes[0] * self.sizes[2]).saturating_mul(rows).div_ceil(BLOCK);
        gpu.launch(&FAMILY, kernel, Dtype::F32, blocks, self)
    }
}

pub fn forward(gpu: &mut Gpu, op: &CausalConv) -> Result {
    let arguments = Arguments {
        out: grid(op.y),
        ends: [op.final_state, None].map(grid),
        ..Arguments::new(&op.inputs, [Some(&op.y), None])
    };
    arguments.launch(gpu, "causal_conv", arguments.sizes[1].div_ceil(RUN))?;
    // Afterwards, because it may replace the initial state.
    arguments.launch(gpu, "causal_conv_state", op.final_state.is_some().into())
}

pub fn backward(gpu: &mut Gpu, op: &CausalConvBackward) -> Result {
    let arguments = Arguments {
        accumulates: op.mode as u64,
        out: grid(op.dx),
        ends: [op.dfinal_state, op.dinitial_state].map(grid),
        upstream: (&op.upstream).into(),
        ..Arguments::new(&op.inputs, [op.upstream.y(), Some(&op.upstream.dy)])
    };
    let ([batch, length, channels], kernel) = (arguments.sizes, arguments.kernel);
    if op.dx.or(op.dinitial_state).is_some() {
        arguments.launch(gpu, "causal_conv_backward", (length + kernel - 1).div_ceil(RUN))?;
    }
    if op.dweight.or(op.dbias).is_none() {
        return Ok(());
    }
    let is_mixes = arguments.is_mixes == 1;
    let (parts, rows) =
        (length.div_ceil(PART_STEPS), if is_mixes { arguments.filters } else { kernel + 1 });
    let partials = gpu.temporary(Dtype::F32, [batch * parts, rows, channels])?;
    Arguments { partials: partials.address(), ..arguments }.launch(
        gpu,
        "causal_conv_taps",
        parts * rows,
    )?;
    if let Some(dweight) = &op.dweight {
        let terms =
            if is_mixes { partials.view() } else { partials.narrowed(1, 0..kernel).transposed() };
        gpu.add_up(&terms, Some(0), op.mode, dweight)?;
    }
    op.dbias.iter().try_for_each(|dbias| {
        gpu.add_up(&partials.swapped(0, 1).at(kernel), Some(0), op.mode, dbias)
    })
}
