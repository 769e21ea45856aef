//! The weight's gradient, summed in parts of the output's pixels that a second pass adds.

use bytemuck::{Pod, Zeroable};

use super::tiles::{BUSY_BLOCKS, SHORTEST_PART, Tiles, are_tiny};
use crate::base::Result;
use crate::gpu::Gpu;
use crate::gpu::arguments::PACK;
use crate::gpu::images::{Chunks, Divisor, Images, Owner, Slide};
use crate::gpu::programs::{FLOATS, family};
use crate::memory::View;
use crate::ops::conv::ConvBackward;

family!("conv_weight", variants: FLOATS, headers: ["images.cuh", "chunks.cuh", "window.cuh", "conv_groups.cuh", "conv_tiles.cuh"], Arguments: weight_gradient_directly weight_gradient_64_64 weight_gradient_128_64 weight_gradient_128_128);

const TILED: [&str; 3] =
    ["weight_gradient_64_64", "weight_gradient_128_64", "weight_gradient_128_128"];

/// In pixels. A longer part would lose accuracy.
const LONGEST_PART: usize = 2048;
/// Parts grow longer where together they would have more elements than this.
const WORKSPACE_ELEMENTS: usize = 32 << 20;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    /// x, dy and the parts.
    images: [Images; 3],
    slides: [Slide; 2],
    chunks: Chunks,
    /// A group's channels, those in whole packs, its outputs, and the taps across.
    sizes: [Divisor; 4],
    /// The tiles across and down, and the groups.
    task_axes: [Divisor; 3],
    tasks: usize,
}

impl Gpu {
    pub(super) fn weight_gradient(&mut self, op: &ConvBackward, dweight: &View) -> Result {
        let (dtype, groups, shape) = (op.x.dtype(), op.groups, dweight.shape());
        let (outputs, channels, taps) = (shape[0] / groups, shape[1], shape[2] * shape[3]);
        let (padded, is_direct) =
            (channels.next_multiple_of(PACK), are_tiny(groups, channels, outputs));
        let chunks = Chunks::of(op.dy.shape(), Owner::Batch);
        let pixels = chunks.owner_pixels;
        let most_products = groups * pixels.div_ceil(SHORTEST_PART);
        let tiles = Tiles::choose(dtype, [taps * padded, outputs], most_products);
        let length = match is_direct {
            true => chunks.length(),
            false => (pixels * tiles.count() * groups / (4 * BUSY_BLOCKS))
                .clamp(SHORTEST_PART, LONGEST_PART),
        };
        let most_parts = (WORKSPACE_ELEMENTS / dweight.count()).max(1);
        let chunks = chunks.cut(length.max(pixels.div_ceil(most_parts)), taps * channels);

        let count = chunks.count();
        let parts = self.temporary(dtype.computed(), [count, taps, channels, shape[0]])?;
        let arguments = Arguments {
            images: [&op.x, &op.dy, &parts.swapped(1, 3).swapped(2, 3)].map(Images::of),
            slides: Slide::both(&op.window, op.x.shape(), op.dy.shape()),
            chunks,
            sizes: [channels, padded, outputs, shape[3]].map(Divisor::new),
            task_axes: [tiles.across, tiles.down, groups].map(Divisor::new),
            tasks: tiles.count() * groups * count,
        };
        let (kernel, blocks) = match is_direct {
            true => ("weight_gradient_directly", chunks.tasks),
            false => (TILED[tiles.kernel], arguments.tasks),
        };
        self.launch(&FAMILY, kernel, dtype, blocks, &arguments)?;
        let parts = parts.reshaped([count, shape[2], shape[3], channels, shape[0]].into());
        self.add_up(&parts.swapped(1, 4).swapped(2, 3).swapped(3, 4), Some(0), op.mode, dweight)
    }
}
