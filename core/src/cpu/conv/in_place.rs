//! Depthwise convolution on images that have their channels together, which it reads and writes where
//! they lie. A pixel takes only the taps that meet the image, so nothing is padded.

use std::ops::Range;

use super::correlate::Correlation;
use super::packing::Shared;
use super::staging::Sweep;
use crate::base::Result;
use crate::cpu::activation::activate;
use crate::cpu::gemm::PackedPanels;
use crate::cpu::simd::{Isa, Real, SimdLevel, Span, Vector, dispatch, keep_rounds_apart};
use crate::cpu::{Cpu, Split};
use crate::ops::elementwise::UnaryOp;

/// Tells this form of a weight from the others.
const FORM: usize = usize::MAX;
/// Away from the borders, so many pixels share each load of the weights.
const PIXELS: usize = 3;

/// Whether it takes a depthwise correlation.
pub fn suits<T: Real>(cpu: &Cpu, op: &Correlation) -> bool {
    let channels = op.out.shape[1];
    cpu.simd.level() != SimdLevel::Portable
        && op.finish.residual.is_none()
        && op.sweeps.iter().all(|sweep| sweep.taps > 0)
        && channels >= PackedPanels::<T>::len(cpu.simd, 1, 1)
        && op.source.pitches::<T>().is_some()
        && op.out.pitches::<T>().is_some_and(|[pixel, ..]| pixel == channels)
}

/// One row of outputs.
struct Row<'a, T> {
    /// The sample's image, and the distances between its pixels and its rows.
    image: Span<'a, T>,
    pitches: [usize; 2],
    sizes: [usize; 2],
    sweeps: [Sweep; 2],
    row: usize,
    /// A row of channels for each tap.
    weights: Span<'a, T>,
    affine: Option<[Span<'a, T>; 2]>,
    rectifies: bool,
    channels: usize,
    out: Span<'a, T>,
}

pub fn run<T: Real>(cpu: &mut Cpu, op: &Correlation) -> Result {
    let (simd, [batch, channels, height, width]) = (cpu.simd, op.out.shape);
    let taps = op.sweeps[0].taps * op.sweeps[1].taps;
    let weights = op.packed_form::<T>(cpu, (FORM, taps * channels), &|_, matrix, span| {
        for (tap, row) in span.chunks(channels).enumerate() {
            matrix.row(if op.is_transposed { taps - 1 - tap } else { tap }).load_into(row);
        }
    });
    let (weights, vectors) = (Shared::new(weights?), cpu.workspace.slots::<T>(2, channels)?);
    let affine =
        op.finish.affine(simd, &(0..channels), [0, 1].map(|own| &vectors.get(own)[..channels]));
    let (affine, activation) = (affine.map(|both| both.map(Shared::new)), op.finish.activation);
    let [pixel, line, _] = op.source.pitches::<T>().expect("the images suit");
    let split = Split::new(&cpu.team, batch * height, width * channels * (taps + 4) / 4);
    cpu.team.run(split.tasks, &|task, _| {
        for (sample, row) in split.range(task).map(|index| (index / height, index % height)) {
            let row = Row {
                image: op.source.memory_from([sample, 0, 0, 0]),
                pitches: [line, pixel],
                sizes: [op.source.shape[2], op.source.shape[3]],
                sweeps: op.sweeps,
                row,
                weights: weights.get(),
                affine: affine.map(|both| both.map(|own| own.get())),
                rectifies: activation == UnaryOp::Relu,
                channels,
                out: &op.out.memory_from([sample, 0, row, 0])[..width * channels],
            };
            dispatch!(simd, correlate::<T>(&row));
            if !matches!(activation, UnaryOp::Identity | UnaryOp::Relu) {
                activate(simd, activation, row.out, row.out);
            }
        }
    });
    Ok(())
}

impl<T: Real> Row<'_, T> {
    /// Along an axis: the taps of an output that meet the image, and the offset of the first of them.
    #[inline(always)]
    fn taps(&self, axis: usize, output: usize) -> (Range<usize>, usize) {
        let (Sweep { first, stride, taps, dilation }, size) =
            (self.sweeps[axis], self.sizes[axis] as isize);
        let position = |tap: usize| first + (output * stride + tap * dilation) as isize;
        let begin = (0..taps).find(|&tap| position(tap) >= 0).unwrap_or(taps);
        let end = (begin..taps).rfind(|&tap| position(tap) < size).map_or(begin, |last| last + 1);
        (begin..end, (position(begin) as usize).wrapping_mul(self.pitches[axis]))
    }

    /// `N` vectors of channels from `channel` on, for `P` neighbouring pixels that have the same taps.
    #[inline(always)]
    fn sum<V: Vector<Lane = T>, const P: usize, const N: usize>(
        &self,
        taps: &[(Range<usize>, usize); 2],
        channel: usize,
        out: Span<T>,
    ) {
        let ([(down, top), (across, left)], channels) = (taps, self.channels);
        let steps = [0, 1].map(|axis| self.sweeps[axis].dilation.wrapping_mul(self.pitches[axis]));
        let apart = self.sweeps[1].stride.wrapping_mul(self.pitches[1]);
        let out = out[channel..][..(P - 1) * channels + N * V::LANES].as_ptr() as *mut T;
        let mut line = self
            .image
            .as_ptr()
            .cast::<T>()
            .wrapping_add(top.wrapping_add(*left).wrapping_add(channel));
        let mut sums = [[V::of(0.0); P]; N];
        // SAFETY: these taps lie within the image and the weights, and each has the channels that `out` has.
        unsafe {
            for row in down.clone() {
                let first = (row * self.sweeps[1].taps + across.start) * channels + channel;
                let (mut x, mut weights) =
                    (line, self.weights.as_ptr().cast::<T>().wrapping_add(first));
                for _ in across.clone() {
                    for (at, sums) in sums.iter_mut().enumerate() {
                        let weight = V::load(weights.add(at * V::LANES));
                        for (pixel, sum) in sums.iter_mut().enumerate() {
                            *sum =
                                weight.mul_add(V::load(x.add(pixel * apart + at * V::LANES)), *sum);
                        }
                    }
                    (x, weights) = (x.wrapping_add(steps[1]), weights.wrapping_add(channels));
                    keep_rounds_apart();
                }
                line = line.wrapping_add(steps[0]);
            }
            // Each stage is a loop of its own, short enough to be unrolled, so the sums stay in registers.
            if let Some([scales, biases]) = self.affine {
                for (at, sums) in sums.iter_mut().enumerate() {
                    let scale = V::load(scales.as_ptr().add(channel + at * V::LANES).cast());
                    let bias = V::load(biases.as_ptr().add(channel + at * V::LANES).cast());
                    for sum in sums {
                        *sum = sum.mul_add(scale, bias);
                    }
                }
            }
            if self.rectifies {
                for sum in sums.as_flattened_mut() {
                    *sum = sum.floored(V::of(0.0));
                }
            }
            for (at, sums) in sums.iter().enumerate() {
                for (pixel, sum) in sums.iter().enumerate() {
                    sum.store(out.add(pixel * channels + at * V::LANES));
                }
            }
        }
    }
}

#[inline(always)]
fn correlate<V: Vector>(row: &Row<V::Lane>) {
    if V::Isa::TILE_VECTORS == 1 {
        unreachable!("the portable level takes the general kernel");
    }
    let (down, channels, mut col) = (row.taps(0, row.row), row.channels, 0);
    let (Sweep { first, stride, taps, dilation }, width) =
        (row.sweeps[1], row.out.len() / channels);
    while col < width {
        let (out, mut channel) = (&row.out[col * channels..], 0);
        macro_rules! in_vectors {
            ($taps:expr, $pixels:expr, $($count:literal)+) => {{
                let taps = [down.clone(), $taps];
                $(while channel + $count * V::LANES <= channels {
                    row.sum::<V, { $pixels }, $count>(&taps, channel, out);
                    channel += $count * V::LANES;
                })+
                // A last vector overlaps the one before it.
                if channel < channels {
                    row.sum::<V, { $pixels }, 1>(&taps, channels - V::LANES, out);
                }
                col += $pixels;
            }};
        }
        let start = first + (col * stride) as isize;
        let last = start + ((PIXELS - 1) * stride + (taps - 1) * dilation) as isize;
        if col + PIXELS <= width && start >= 0 && last < row.sizes[1] as isize {
            in_vectors!((0..taps, start as usize * row.pitches[1]), PIXELS, 4 2 1);
        } else {
            in_vectors!(row.taps(1, col), 1, 8 4 2 1);
        }
    }
}
