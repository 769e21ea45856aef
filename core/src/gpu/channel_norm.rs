use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{group_width, streaming_pack};
use super::constants::{Collector, Streaming};
use super::driver::BLOCK;
use super::images::{Cells, Chunks, Divisor, Images, Owner};
use super::programs::{FLOATS, family};
use crate::base::{Dtype, Result};
use crate::memory::{Tensor, View};
use crate::ops::Checked;
use crate::ops::channel_norm::*;
use crate::ops::elementwise::UnaryOp;

family!("channel_norm", variants: FLOATS, streaming: true, headers: ["activation.cuh", "images.cuh", "chunks.cuh"], Arguments: channel_moments channel_statistics channel_gradient_sums channel_parameters channel_slopes channel_apply);

/// Of each owner and channel.
const COEFFICIENTS: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    chunks: Chunks,
    cells: Cells,
    x: Images,
    dy: Images,
    residual: Images,
    out: Images,
    /// The activation that a ReLU has saved, and the gradient from which it makes `dy`.
    relu: [Images; 2],
    weight: Images,
    bias: Images,
    /// The mean and rstd.
    saved: [Images; 2],
    running: [Images; 2],
    /// Of the weight and the bias.
    gradients: [Images; 2],
    sums: usize,
    coefficients: usize,
    set_channels: Divisor,
    owner_sets: Divisor,
    statistics: u64,
    chunk_count: usize,
    width: usize,
    accumulates: u64,
    rectifies: u64,
    eps: f64,
    momentum: f64,
    pack: usize,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        let pairs = [&self.relu, &self.saved, &self.running, &self.gradients].into_iter().flatten();
        for images in [&self.x, &self.dy, &self.residual, &self.out, &self.weight, &self.bias]
            .into_iter()
            .chain(pairs)
        {
            images.name_constants(constants);
        }
        constants.word(&self.statistics);
        constants.word(&self.accumulates);
        constants.word(&self.rectifies);
        constants.uses_op(UnaryOp::Relu as u64);
        constants.uses_pack(self.pack);
    }
}

impl Arguments {
    /// The sets that share their statistics, and the chunks' sums in each.
    fn sets(&self) -> (usize, usize) {
        (self.chunks.owners * self.owner_sets.value, self.set_channels.value * self.chunk_count)
    }
}

impl Kernels for Gpu {
    fn channel_norm(&mut self, op: Checked<ChannelNorm>) -> Result {
        let dtype = op.x.dtype();
        let (common, _workspace) = self.prepare_channel_norm(op.statistics, &op.x)?;
        let arguments = Arguments {
            residual: Images::streamed(&op.residual, common.pack),
            rectifies: op.rectifies.into(),
            out: Images::streamed(&op.out, common.pack),
            weight: Images::of(&op.weight),
            bias: Images::of(&op.bias),
            saved: [&op.mean, &op.rstd].map(Images::of),
            running: [&op.running_mean, &op.running_variance].map(Images::of),
            eps: op.eps,
            momentum: op.momentum,
            ..common
        };
        if op.statistics != Statistics::Running {
            self.stream(&FAMILY, "channel_moments", dtype, arguments.chunks.tasks, &arguments)?;
        }
        self.combine_sums("channel_statistics", dtype, arguments.sets(), &arguments)?;
        self.stream(&FAMILY, "channel_apply", dtype, arguments.cells.blocks(), &arguments)
    }

    fn channel_norm_backward(&mut self, op: Checked<ChannelNormBackward>) -> Result {
        let (dtype, is_constant) = (op.x.dtype(), op.statistics == Statistics::Running);
        let (common, _workspace) = self.prepare_channel_norm(op.statistics, &op.x)?;
        let mut arguments = Arguments {
            dy: Images::streamed(&op.dy, common.pack),
            out: Images::streamed(&op.dx, common.pack),
            weight: Images::of(&op.weight),
            saved: [&op.mean, &op.rstd].map(Images::of),
            gradients: [&op.dweight, &op.dbias].map(Images::of),
            accumulates: op.mode as u64,
            ..common
        };
        let (chunks, has_parameters) = (arguments.chunks, op.dweight.or(op.dbias).is_some());
        if has_parameters || !is_constant {
            let relu =
                self.take_relu_backward(&op.dy, &op.x).map_or_else(Default::default, |views| {
                    views.map(|view| Images::streamed(&view, common.pack))
                });
            let summing = Arguments { relu, ..arguments };
            self.stream(&FAMILY, "channel_gradient_sums", dtype, chunks.tasks, &summing)?;
        }
        if has_parameters {
            let channels = (op.x.shape()[1], chunks.owners * chunks.count());
            self.combine_sums("channel_parameters", dtype, channels, &arguments)?;
        }
        if op.dx.is_none() {
            return Ok(());
        }
        self.combine_sums("channel_slopes", dtype, arguments.sets(), &arguments)?;
        if is_constant {
            arguments.x = Images::default();
        }
        self.stream(&FAMILY, "channel_apply", dtype, arguments.cells.blocks(), &arguments)
    }
}

impl Gpu {
    /// What both passes have in common, with their workspace.
    fn prepare_channel_norm(
        &mut self,
        statistics: Statistics,
        x: &View,
    ) -> Result<(Arguments, [Tensor; 2])> {
        let (channels, dtype) = (x.shape()[1], x.dtype().computed());
        let (code, owner, owner_sets) = match statistics {
            Statistics::Batch => (0, Owner::Batch, channels),
            Statistics::Running => (1, Owner::Batch, channels),
            Statistics::Groups(groups) => (2, Owner::Sample, groups),
        };
        let pack = streaming_pack(dtype, x.dtype().is_half());
        let chunks = Chunks::in_packs(x.shape(), owner, pack);
        let coefficients = [chunks.owners, COEFFICIENTS, channels.next_multiple_of(pack)];
        let sums = [chunks.owners, channels, chunks.count(), 2];
        let workspace = self.temporaries([(dtype, coefficients.into()), (dtype, sums.into())])?;
        let arguments = Arguments {
            chunks,
            cells: Cells::in_packs(x.shape(), pack),
            x: Images::streamed(x, pack),
            coefficients: workspace[0].address(),
            sums: workspace[1].address(),
            pack,
            set_channels: Divisor::new(channels / owner_sets),
            owner_sets: Divisor::new(owner_sets),
            statistics: code,
            chunk_count: chunks.count(),
            ..Default::default()
        };
        Ok((arguments, workspace))
    }

    /// With a group of threads for each task.
    fn combine_sums(
        &mut self,
        kernel: &'static str,
        dtype: Dtype,
        (tasks, terms): (usize, usize),
        arguments: &Arguments,
    ) -> Result {
        let width = group_width(terms);
        let blocks = tasks.div_ceil(BLOCK / width);
        self.stream(&FAMILY, kernel, dtype, blocks, &Arguments { width, ..*arguments })
    }
}
