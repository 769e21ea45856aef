//! Convolution as products of gathered patches. A task copies a few padded rows of its images into
//! the cache, with the channels together, and all three passes read their patches from there.

mod amx;
mod amx_patches;
mod avx512;
mod columns;
mod correlate;
mod depthwise;
mod in_place;
mod packing;
mod patches;
mod pointwise;
mod scatter;
mod staging;
mod weight_lanes;
mod weights;
mod winograd;

pub use self::avx512::dense_weight_gradient;
use self::correlate::{Correlation, Finish};
use self::staging::Sweep;
use super::block::LANES;
use super::element::with_real;
use super::gemm::Factors;
use super::gemm::amx::SIDE;
use super::images::Images;
use super::relu_mask;
use super::simd::Real;
use super::walk::Track;
use super::{Cpu, SimdLevel};
use crate::base::{Dtype, Layout, Result};
use crate::memory::View;
use crate::ops::conv::*;
use crate::ops::elementwise::UnaryOp;
use crate::ops::matmul::Epilogue;
use crate::ops::window::{Slide, Window};
use crate::ops::{Checked, WriteMode, elementwise};

impl Kernels for Cpu {
    fn conv(&mut self, op: Checked<Conv>) -> Result {
        match pointwise::forward(self, &op)? {
            Some(product) => self.multiply(&product),
            None => with_real!(op.x.dtype(), T => forward::<T>(self, &op)),
        }
    }

    fn conv_backward(&mut self, op: Checked<ConvBackward>) -> Result {
        with_real!(op.x.dtype(), T => {
            let dweight = op.dweight.map_or(Ok(None), |dweight| by_products::<T>(self, &op, dweight))?;
            weights::gradients::<T>(self, &op, dweight)?;
        });
        let Some(dx) = &op.dx else { return Ok(()) };
        let has_passed_relu = match pointwise::input_gradient(self.simd, &op, dx) {
            Some(product) => {
                self.multiply(&product).map(|()| !matches!(product.epilogue, Epilogue::None))
            }
            None => {
                with_real!(dx.dtype(), T => input_gradient::<T>(self, &op, Images::new(self.simd, dx)))
            }
        }?;
        match op.relu_backward().filter(|_| !has_passed_relu) {
            Some(relu) => {
                elementwise::Kernels::unary_backward(self, Checked::new(&relu, dx.device())?)
            }
            None => Ok(()),
        }
    }

    fn im2col(&mut self, op: Checked<Im2Col>) -> Result {
        with_real!(op.x.dtype(), T => columns::unfold::<T>(self, &op))
    }

    fn col2im(&mut self, op: Checked<Col2Im>) -> Result {
        with_real!(op.x.dtype(), T => columns::fold::<T>(self, &op))
    }
}

fn forward<T: Real>(cpu: &mut Cpu, op: &Conv) -> Result {
    let images = |view| Images::new(cpu.simd, view);
    let (source, sweeps) = sweep(images(&op.x), &op.window);
    let finish = Finish {
        scale: op.scale,
        bias: op.bias,
        residual: op.residual.as_ref().map(images),
        activation: op.activation,
        mask: None,
    };
    Correlation {
        source,
        sweeps,
        groups: op.groups,
        weight: (&op.weight).into(),
        forms: op.forms.as_deref(),
        is_transposed: false,
        math: op.math,
        finish,
        out: images(&op.out),
    }
    .run::<T>(cpu)
}

/// Gives the weight's gradient back unless one of the paths for many channels has written it.
fn by_products<T: Real>(cpu: &mut Cpu, op: &ConvBackward, dweight: View) -> Result<Option<View>> {
    // Large tiles of f32 save the most, unless the factors can be pairs.
    let by_large_tiles = |cpu: &mut Cpu| match T::IS_F32 && !takes_amx(cpu, op) {
        true => winograd::weight_gradient(cpu, op, &dweight),
        false => Ok(false),
    };
    let is_bf16 = op.x.dtype() == Dtype::Bf16;
    let is_written = !is_bf16 && by_large_tiles(cpu)?
        || avx512::weight_gradient(cpu, op, &dweight)?
        || is_bf16 && by_large_tiles(cpu)?
        || patches::weight_gradient::<T>(cpu, op, &dweight)?;
    Ok(Some(dweight).filter(|_| !is_written))
}

/// A kernel of one tap leaves out the pixels that its stride skips.
fn sweep(mut x: Images, window: &Window) -> (Images, [Sweep; 2]) {
    let sweeps = [0, 1].map(|axis| {
        let Slide { kernel, mut stride, padding, dilation } = window[axis];
        if kernel == 1 && padding == 0 {
            x = x.stepped(2 + axis, 0, std::mem::replace(&mut stride, 1));
        }
        Sweep { first: -(padding as isize), stride, taps: kernel, dilation }
    });
    (x, sweeps)
}

/// The pixels with the same remainders by the strides meet the same taps, so each such phase is a
/// correlation of stride 1 over `dy`. It says whether it has also passed the gradient through ReLU.
fn input_gradient<T: Real>(cpu: &mut Cpu, op: &ConvBackward, dx: Images) -> Result<bool> {
    let has_quicker =
        T::IS_F32 && takes_large_tiles(op) || takes_amx(cpu, op) || takes_pairs(cpu, op);
    if scatter::suits(op) && !has_quicker {
        return scatter::run::<T>(cpu, op, dx).map(|()| false);
    }
    let has_rows = |images: &Images| images.pixel_rows().has_contiguous_rows();
    let mask = Some(Images::new(cpu.simd, &op.x)).filter(|x| {
        let is_dense = op.groups == 1 && cpu.simd.chosen_level() != SimdLevel::Amx;
        op.through_relu
            && is_dense
            && relu_mask::DTYPES.contains(&x.dtype())
            && has_rows(x)
            && has_rows(&dx)
    });
    let phases = |axis: usize| {
        (0..op.window[axis].stride.min(dx.shape[2 + axis]))
            .map(move |phase| (phase, Phase::new(&op.window[axis], phase)))
    };
    for ((row, down), (col, across)) in
        phases(0).flat_map(|down| phases(1).map(move |across| (down, across)))
    {
        let mut weight = Track::from(&op.weight);
        for (axis, phase) in [(2, down), (3, across)] {
            let Layout { shape, strides } = &mut weight.layout;
            weight.address += phase.first_tap * strides[axis] * weight.dtype.size();
            (shape[axis], strides[axis]) =
                (phase.sweep.taps, strides[axis].wrapping_mul(phase.tap_step));
        }
        let of_phase = |images: Images| {
            images.stepped(2, row, op.window[0].stride).stepped(3, col, op.window[1].stride)
        };
        let (out, mask) = (of_phase(dx), mask.map(of_phase));
        let residual = (op.mode == WriteMode::Accumulate).then_some(out);
        if residual.is_some() && mask.is_none() && down.sweep.taps * across.sweep.taps == 0 {
            continue;
        }
        let finish =
            Finish { scale: None, bias: None, residual, activation: UnaryOp::Identity, mask };
        let (source, sweeps) = (Images::new(cpu.simd, &op.dy), [down.sweep, across.sweep]);
        let (groups, forms, math) = (op.groups, op.forms.as_deref(), op.math);
        Correlation {
            source,
            sweeps,
            groups,
            weight,
            forms,
            is_transposed: true,
            math,
            finish,
            out,
        }
        .run::<T>(cpu)?;
    }
    Ok(mask.is_some())
}

/// In bf16, and with enough channels to fill its tiles, AMX beats the kernels that save multiplications
/// or packing.
fn takes_amx(cpu: &Cpu, op: &ConvBackward) -> bool {
    let channels = op.weight.shape()[1].min(op.weight.shape()[0] / op.groups);
    op.weight.dtype() == Dtype::Bf16 && channels >= SIDE / 2 && cpu.simd.has_amx()
}

/// Pairs of bf16 halve the multiplications, and their weight is quick to rearrange.
fn takes_pairs(cpu: &Cpu, op: &ConvBackward) -> bool {
    Factors::for_dtype(cpu.simd, op.weight.dtype()) == Factors::Bf16Pairs
        && op.weight.shape()[1] >= LANES
        && Images::new(cpu.simd, &op.dy).as_pairs().is_some()
}

fn takes_large_tiles(op: &ConvBackward) -> bool {
    let sweeps = op.window.map(|slide| Sweep {
        first: 0,
        stride: slide.stride,
        taps: slide.kernel,
        dilation: slide.dilation,
    });
    op.math.allows_large_tiles()
        && winograd::fits(&sweeps, op.groups, [op.x.shape()[1], op.dy.shape()[1]])
}

/// The taps that reach the inputs `phase`, `phase + stride` and so on. Later ones come from earlier outputs.
#[derive(Clone, Copy)]
struct Phase {
    first_tap: usize,
    tap_step: usize,
    sweep: Sweep,
}

impl Phase {
    fn new(slide: &Slide, phase: usize) -> Self {
        let output =
            |tap: usize| (phase + slide.padding) as isize - (tap * slide.dilation) as isize;
        let mut taps = (0..slide.kernel).filter(|&tap| output(tap) % slide.stride as isize == 0);
        let Some(first_tap) = taps.next() else {
            return Self {
                first_tap: 0,
                tap_step: 1,
                sweep: Sweep { first: 0, stride: 1, taps: 0, dilation: 1 },
            };
        };
        let tap_step = taps.next().map_or(slide.kernel, |second| second - first_tap);
        let count = (slide.kernel - first_tap).div_ceil(tap_step);
        let first = output(first_tap + (count - 1) * tap_step) / slide.stride as isize;
        Self {
            first_tap,
            tap_step,
            sweep: Sweep {
                first,
                stride: 1,
                taps: count,
                // A single tap has no neighbour, and any dilation but 0 will do.
                dilation: (tap_step * slide.dilation / slide.stride).max(1),
            },
        }
    }
}
