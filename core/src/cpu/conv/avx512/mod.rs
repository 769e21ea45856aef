//! Convolutions of channels-last images with a multiple of [`PANEL`] channels, for AMD's processors with
//! AVX-512. A pixel's share of a panel is then one or two cache lines, so nothing has to be staged. The
//! factors are f32, or pairs of bf16.

mod chunk;
mod direct;
mod gradient;
mod gradient_task;
mod output;
mod tile;
mod transforms;
mod windows;
mod winograd;

pub use direct::DirectCorrelation;
pub use gradient::{dense_weight_gradient, weight_gradient};
pub use winograd::TiledCorrelation;

use super::staging::Sweep;
use crate::base::Dtype;
use crate::cpu::images::Images;
use crate::cpu::simd::Vector;
use crate::cpu::simd::bf16::Pairs;
use crate::ops::matmul::MathMode;

/// The channels that are multiplied together, as two vectors of sums.
const PANEL: usize = 2 * Pairs::LANES;
/// The matrices of Winograd's F(2 x 2, 3 x 3).
const PLANES: usize = 16;
/// With fewer tiles, the time goes into the weight, whose transform is nearly twice as large.
const LEAST_TILES: usize = 32;

/// Whether a convolution with these outputs takes Winograd's tiles on pairs. Their transforms are
/// rounded to bf16, which only the layers of a model may do.
fn takes_tiles(math: MathMode, sweeps: &[Sweep; 2], out: &Images) -> bool {
    let [batch, _, height, width] = out.shape;
    let tiles = batch * height.div_ceil(2) * width.div_ceil(2);
    math == MathMode::Half
        && out.dtype() == Dtype::Bf16
        && sweeps.iter().all(|sweep| (sweep.taps, sweep.stride, sweep.dilation) == (3, 1, 1))
        && tiles >= LEAST_TILES
        && 4 * PLANES * tiles <= 3 * 9 * batch * height * width
}

/// The elements from one panel of that depth to the next. The extra cache line keeps the same step of
/// neighbouring panels in different sets of the cache.
fn panel_len(steps: usize) -> usize {
    steps * PANEL + Pairs::LANES
}
