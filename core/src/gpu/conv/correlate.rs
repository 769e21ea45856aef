//! The forward pass and the input's gradient, which `kernels/conv.cu` treats alike.

use bytemuck::{Pod, Zeroable};

use super::tiles::{BUSY_BLOCKS, SHORTEST_PART, SLAB, Tiles, are_tiny};
use crate::base::Result;
use crate::gpu::Gpu;
use crate::gpu::arguments::PACK;
use crate::gpu::driver::BLOCK;
use crate::gpu::images::{Cells, Divisor, Images, Pixels};
use crate::gpu::programs::{FLOATS, family};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::conv::{Conv, ConvBackward};
use crate::ops::elementwise::UnaryOp;
use crate::ops::window::Slide;

family!("conv", variants: FLOATS, headers: ["activation.cuh", "images.cuh", "conv_groups.cuh", "conv_tiles.cuh"], Arguments: pack_weight correlate_directly correlate_64_64 correlate_128_64 correlate_128_128 finish_parts);

const TILED: [&str; 3] = ["correlate_64_64", "correlate_128_64", "correlate_128_128"];

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Sweep {
    phases: Divisor,
    tap_step: Divisor,
    offset: i64,
    dilation: i64,
    position_step: i64,
    stride: usize,
    kernel: usize,
    source_size: usize,
    out_size: usize,
}

impl Sweep {
    fn forward(slide: &Slide, source_size: usize, out_size: usize) -> Self {
        Self {
            phases: Divisor::new(1),
            tap_step: Divisor::new(1),
            offset: -(slide.padding as i64),
            dilation: slide.dilation as i64,
            position_step: slide.dilation as i64,
            stride: slide.stride,
            kernel: slide.kernel,
            source_size,
            out_size,
        }
    }

    fn backward(slide: &Slide, source_size: usize, out_size: usize) -> Self {
        let common = greatest_common_divisor(slide.stride, slide.dilation);
        Self {
            phases: Divisor::new(slide.stride),
            tap_step: Divisor::new(slide.stride / common),
            offset: slide.padding as i64,
            dilation: -(slide.dilation as i64),
            position_step: -((slide.dilation / common) as i64),
            stride: 1,
            kernel: slide.kernel,
            source_size,
            out_size,
        }
    }
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    source: Images,
    weight: Images,
    scale: Images,
    bias: Images,
    residual: Images,
    out: Images,
    sweeps: [Sweep; 2],
    cells: Cells,
    steps: Pixels,
    /// The tiles across and down, the phases across and down, and the parts.
    task_axes: [Divisor; 5],
    samples: usize,
    tasks: usize,
    part_depth: usize,
    columns: Divisor,
    channels: usize,
    groups: usize,
    weight_group_stride: usize,
    packed: usize,
    pitch: Divisor,
    group_pitch: Divisor,
    packed_channels: usize,
    activation: u64,
}

impl Arguments {
    /// Without the epilogue.
    fn storing_sums_in(self, out: Images) -> Self {
        let [scale, bias, residual] = [Images::default(); 3];
        Self { scale, bias, residual, activation: UnaryOp::Identity as u64, out, ..self }
    }
}

impl Gpu {
    pub(super) fn correlate_forward(&mut self, op: &Conv) -> Result {
        let (x, out) = (op.x.shape(), op.out.shape());
        let arguments = Arguments {
            weight: Images::of(&op.weight),
            scale: Images::of(&op.scale),
            bias: Images::of(&op.bias),
            residual: Images::of(&op.residual),
            sweeps: [2, 3].map(|axis| Sweep::forward(&op.window[axis - 2], x[axis], out[axis])),
            groups: op.groups,
            weight_group_stride: group_stride(&op.weight, op.groups),
            activation: op.activation as u64,
            ..Default::default()
        };
        self.correlate(&op.x, &op.out, arguments)
    }

    pub(super) fn correlate_backward(&mut self, op: &ConvBackward, dx: &View) -> Result {
        let (dy, x) = (op.dy.shape(), dx.shape());
        let arguments = Arguments {
            weight: Images::of(&op.weight.swapped(0, 1)),
            residual: Images::of((op.mode == WriteMode::Accumulate).then_some(dx)),
            sweeps: [2, 3].map(|axis| Sweep::backward(&op.window[axis - 2], dy[axis], x[axis])),
            groups: op.groups,
            weight_group_stride: group_stride(&op.weight, op.groups),
            activation: UnaryOp::Identity as u64,
            ..Default::default()
        };
        self.correlate(&op.dy, dx, arguments)
    }

    /// `given` holds the weight, the geometry and the epilogue.
    fn correlate(&mut self, source: &View, out: &View, given: Arguments) -> Result {
        let (dtype, samples, Arguments { groups, sweeps, .. }) =
            (out.dtype(), out.shape()[0], given);
        let [channels, columns] = [source, out].map(|images| images.shape()[1] / groups);
        let is_direct = are_tiny(groups, channels, columns);
        let [packed_channels, group_pitch] =
            [channels, columns].map(|size| size.next_multiple_of(if is_direct { 1 } else { PACK }));
        let pitch = (groups * group_pitch).next_multiple_of(PACK);

        let steps = sweeps.map(|sweep| sweep.out_size.div_ceil(sweep.phases.value));
        let phases = sweeps.map(|sweep| sweep.out_size.min(sweep.phases.value));
        let taps = sweeps.map(|sweep| sweep.kernel.div_ceil(sweep.tap_step.value));
        let (products, depth) =
            (groups * phases[0] * phases[1], taps[0] * taps[1] * packed_channels);
        let tiles = Tiles::choose(dtype, [samples * steps[0] * steps[1], columns], products);
        let parts = if is_direct { 1 } else { count_parts(tiles.count() * products, depth) };

        let packed = sweeps[0].kernel * sweeps[1].kernel * packed_channels * pitch;
        let summed_samples = if parts > 1 { parts * samples } else { 0 };
        let sums = [summed_samples, out.shape()[2], out.shape()[3], out.shape()[1]];
        let [packed, sums] = self
            .temporaries([[packed].into(), sums.into()].map(|shape| (dtype.computed(), shape)))?;
        let arguments = Arguments {
            source: Images::of(source),
            out: Images::of(out),
            cells: Cells::of(out.shape()),
            steps: Pixels::new(steps),
            task_axes: [tiles.across, tiles.down, phases[1], phases[0], parts].map(Divisor::new),
            samples,
            tasks: tiles.count() * products * parts,
            part_depth: depth.div_ceil(parts).next_multiple_of(SLAB),
            columns: Divisor::new(columns),
            channels,
            packed: packed.address(),
            pitch: Divisor::new(pitch),
            group_pitch: Divisor::new(group_pitch),
            packed_channels,
            ..given
        };
        let blocks = (packed_channels * pitch).div_ceil(BLOCK);
        self.launch(&FAMILY, "pack_weight", dtype, blocks, &arguments)?;
        let (kernel, blocks) = match is_direct {
            true => ("correlate_directly", arguments.cells.blocks()),
            false => (TILED[tiles.kernel], arguments.tasks),
        };
        if parts == 1 {
            return self.launch(&FAMILY, kernel, dtype, blocks, &arguments);
        }
        let sums = Images::of(&sums.swapped(1, 3).swapped(2, 3));
        self.launch(&FAMILY, kernel, dtype, blocks, &arguments.storing_sums_in(sums))?;
        let blocks = arguments.cells.blocks();
        self.launch(
            &FAMILY,
            "finish_parts",
            dtype,
            blocks,
            &Arguments { source: sums, ..arguments },
        )
    }
}

/// Of the depth, so that the few tiles of a small batch still occupy the card.
fn count_parts(tiles: usize, depth: usize) -> usize {
    (2 * BUSY_BLOCKS / tiles).min(depth / SHORTEST_PART).max(1)
}

fn group_stride(weight: &View, groups: usize) -> usize {
    weight.shape()[0] / groups * weight.strides()[0]
}
