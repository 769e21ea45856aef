//! A convolution with a kernel of one tap as a plain product, which can take Winograd's inner product.
//! The choice ignores whether a packed weight is kept, because that must not change any bit.

use super::sweep;
use crate::base::{Dtype, Layout, Result};
use crate::cpu::Cpu;
use crate::cpu::images::Images;
use crate::cpu::simd::Simd;
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::conv::{Conv, ConvBackward};
use crate::ops::elementwise::{Derivative, UnaryOp};
use crate::ops::matmul::{Epilogue, Gemm, MathMode};
use crate::ops::window::Window;

/// With fewer inputs or outputs, the time goes into moving the images, and either way is as quick.
const LEAST_CHANNELS: usize = 128;
/// The input's gradient usually goes on through ReLU, for whose output a shallower product would wait.
const LEAST_BACKWARD_DEPTH: usize = 256;
/// With fewer inputs, copying the pixels of a stride takes as long as the product saves.
const LEAST_COPIED_CHANNELS: usize = 512;
/// With fewer pixels, a weight that has been packed before is quicker.
const LEAST_PIXELS: usize = 256;

/// (pixels, channels), if the strides allow it and the channels are contiguous.
pub fn rows(images: &View) -> Option<View> {
    images.swapped(1, 2).swapped(2, 3).as_rows().filter(|rows| rows.strides()[1] == 1)
}

pub fn is_pointwise(window: &Window) -> bool {
    window.iter().all(|slide| (slide.kernel, slide.stride, slide.padding) == (1, 1, 0))
}

/// `out = images weight'`, or `out = images weight` on the way back, if that is quicker than gathering.
fn product(
    simd: Simd,
    [images, weight, out]: [&View; 3],
    is_backward: bool,
    math: MathMode,
) -> Option<Gemm> {
    let sizes = [weight.shape()[0], weight.shape()[1]];
    let is_quicker = simd.has_wide_spare_adders()
        && weight.dtype() == Dtype::F32
        && math != MathMode::Exact
        && sizes.iter().all(|&size| size >= LEAST_CHANNELS)
        && weight.is_packed();
    let images =
        is_quicker.then(|| rows(images))?.filter(|rows| rows.shape()[0] >= LEAST_PIXELS)?;
    let weight = weight.reshaped(sizes.into());
    let weight = if is_backward { weight } else { weight.transposed() };
    Some(Gemm { math, ..Gemm::product(images, weight, WriteMode::Overwrite, rows(out)?) })
}

/// With a stride, the pixels that it keeps are copied together first, until the op ends.
pub fn forward(cpu: &mut Cpu, op: &Conv) -> Result<Option<Gemm>> {
    let is_plain = op.scale.or(op.residual).is_none() && op.activation == UnaryOp::Identity;
    let has_one_tap = op.window.iter().all(|slide| (slide.kernel, slide.padding) == (1, 0));
    let suits = is_plain && has_one_tap && op.groups == 1 && op.out.count() > 0;
    let simd = cpu.simd;
    let product = |x: &View| {
        let product = product(simd, [x, &op.weight, &op.out], false, op.math)?;
        Some(Gemm { bias: op.bias, ..product })
    };
    if !suits || is_pointwise(&op.window) {
        return Ok(suits.then(|| product(&op.x)).flatten());
    }
    // The output has as many pixels, so it shows whether a copy would be taken.
    if op.x.shape()[1] < LEAST_COPIED_CHANNELS || product(&op.out).is_none() {
        return Ok(None);
    }
    let layout = Layout::channels_last(op.out.shape().with(1, op.x.shape()[1]));
    let region =
        cpu.outer_workspace.region(layout.shape.count().saturating_mul(size_of::<f32>()))?;
    let copy = View::new(region, 0, Dtype::F32, layout)?;
    cpu.copy(sweep(Images::new(simd, &op.x), &op.window).0.into(), (&copy).into());
    Ok(product(&copy))
}

pub fn input_gradient(simd: Simd, op: &ConvBackward, dx: &View) -> Option<Gemm> {
    let suits =
        is_pointwise(&op.window) && op.groups == 1 && op.weight.shape()[0] >= LEAST_BACKWARD_DEPTH;
    let product = suits.then(|| product(simd, [&op.dy, &op.weight, dx], true, op.math))??;
    let epilogue = match op.relu_backward().zip(rows(&op.x)) {
        Some((relu, saved)) => Epilogue::Derive(Derivative { saved, ..relu.derivative }),
        None => Epilogue::None,
    };
    Some(Gemm { epilogue, beta: f64::from(op.mode == WriteMode::Accumulate), ..product })
}
