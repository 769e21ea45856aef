//! Where each channel has a kernel of its own there is no matrix product, and vectors run across
//! the channels of one pixel.

use crate::cpu::block::Block;
use crate::cpu::gemm::Gathered;
use crate::cpu::matrix::steps;
use crate::cpu::simd::{Real, Simd, Vector, dispatch, each_part};

/// The channels of a task.
pub const CHANNELS: usize = 64;
/// So many pixels are summed side by side, so that no step waits for the one before.
const PIXELS: usize = 4;

/// `out[pixel, c] = sum over taps of x[pixel + tap + c] * weights[tap, c]`.
pub fn correlate<T: Real>(
    simd: Simd,
    x: &Gathered<T>,
    weights: &Block<T>,
    channels: usize,
    out: &Block<T>,
) {
    #[inline(always)]
    fn with<V: Vector>(
        x: &Gathered<V::Lane>,
        weights: &Block<V::Lane>,
        channels: usize,
        out: &Block<V::Lane>,
    ) {
        for pixels in steps(x.rows.len(), PIXELS) {
            let pixels: [usize; PIXELS] =
                std::array::from_fn(|index| (pixels.start + index).min(pixels.end - 1));
            let starts = pixels.map(|pixel| x.rows[pixel]);
            each_part::<V>(
                channels,
                #[inline(always)]
                |part| {
                    let mut sums = [V::of(0.0); PIXELS];
                    for (tap, offset) in x.steps.iter().enumerate() {
                        let weight = part.load::<V>(weights.row(tap, channels));
                        for (sum, start) in sums.iter_mut().zip(starts) {
                            *sum = weight.mul_add(part.load(&x.span[start + offset..]), *sum);
                        }
                    }
                    for (pixel, sum) in pixels.into_iter().zip(sums) {
                        part.store(out.row(pixel, channels), sum);
                    }
                },
            );
        }
    }
    dispatch!(simd, with::<T>(x, weights, channels, out));
}

/// `out[tap, c] += sum over pixels of x[tap + pixel + c] * dy[pixel, c]`. The taps are the rows of `x`.
pub fn add_weight_gradient<T: Real>(
    simd: Simd,
    x: &Gathered<T>,
    dy: &Block<T>,
    channels: usize,
    out: &Block<T>,
) {
    let sums = [const { std::cell::Cell::new(T::ZERO) }; PIXELS * CHANNELS];
    for taps in steps(x.rows.len(), PIXELS) {
        let (sums, rows) = (Block::new(&sums[..], CHANNELS), &x.rows[taps.clone()]);
        correlate(simd, &Gathered { rows, ..*x }, dy, channels, &sums);
        for (row, tap) in taps.enumerate() {
            out.row(tap, channels)
                .iter()
                .zip(sums.row(row, channels))
                .for_each(|(total, sum)| total.set(total.get() + sum.get()));
        }
    }
}
