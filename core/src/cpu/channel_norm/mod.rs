//! Both passes go the same way: sum each channel over chunks of pixels, combine those sums in f64
//! into a few coefficients for each channel, and apply them.

mod kernels;
mod work;

use self::kernels::{gradient_sums, moments, scale};
use self::work::{Numbers, Shares, Work, Writing};
use super::Cpu;
use super::element::with_real;
use super::elementwise::store_gradient;
use super::simd::{Real, Simd, Span, dispatch};
use super::strip::{STAGE, Stage, Strip};
use super::walk::Walk;
use crate::base::Result;
use crate::memory::View;
use crate::ops::channel_norm::*;
use crate::ops::{Checked, WriteMode};

/// An output of so many elements does not stay in the second-level cache.
const STREAMED_ELEMENTS: usize = 1 << 20;

impl Kernels for Cpu {
    fn channel_norm(&mut self, op: Checked<ChannelNorm>) -> Result {
        with_real!(op.x.dtype(), T => forward::<T>(self, &op))
    }

    fn channel_norm_backward(&mut self, op: Checked<ChannelNormBackward>) -> Result {
        with_real!(op.x.dtype(), T => backward::<T>(self, &op))
    }
}

/// Gives the strips of a small operand, each with its part of the numbers.
fn for_parts(simd: Simd, view: &View, numbers: Span<f64>, visit: &dyn Fn(Strip, Span<f64>)) {
    Walk::ordered(simd, [view.into()]).for_each(0..view.count(), STAGE, |start, [strip]| {
        visit(strip, &numbers[start..][..strip.len()]);
    });
}

fn load(simd: Simd, view: Option<&View>, absent: f64, numbers: Span<f64>) {
    match view {
        Some(view) => for_parts(simd, view, numbers, &|strip, part| strip.load_into(part)),
        None => numbers.iter().for_each(|slot| slot.set(absent)),
    }
}

fn store(simd: Simd, mode: WriteMode, numbers: Span<f64>, view: Option<&View>) {
    let Some(view) = view else { return };
    for_parts(simd, view, numbers, &|strip, part| {
        store_gradient(simd, mode, part, &strip, Stage::new().span());
    });
}

fn set_coefficients<T: Real>(coefficients: [Span<T>; 4], channel: usize, values: [f64; 4]) {
    coefficients.iter().zip(values).for_each(|(row, value)| row[channel].set(T::from_f64(value)));
}

fn forward<T: Real>(cpu: &mut Cpu, op: &ChannelNorm) -> Result {
    let (simd, shares) = (cpu.simd, Shares::new(cpu.simd, op.statistics, &op.x));
    let (x, out) = (shares.images(&op.x), shares.images(&op.out));
    let work = Work::<T>::new(&shares, [&mut cpu.shared_workspace, &mut cpu.tables])?;
    if op.statistics != Statistics::Running {
        work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|chunk, patch, [buffer, _]| {
            let sums = work.sums(chunk).map(|sums| &sums[patch.channels.clone()]);
            match x.bf16_pixels::<T>(patch) {
                Some(x) => dispatch!(simd, moments::<T>(x, patch.pixels.len(), sums)),
                None => {
                    let x = x.read(patch, buffer);
                    dispatch!(simd, moments::<T>(x, patch.pixels.len(), sums));
                }
            }
        })?;
        work.total_chunks(&mut cpu.team, true);
    }

    let Numbers { means, rstds, weights, biases, results: running, .. } = work.numbers();
    let running_views = [op.running_mean.as_ref(), op.running_variance.as_ref()];
    load(simd, op.weight.as_ref(), 1.0, weights);
    load(simd, op.bias.as_ref(), 0.0, biases);
    running_views.into_iter().zip(running).for_each(|(view, own)| load(simd, view, f64::NAN, own));
    work.for_sets(&mut cpu.team, |numbers, set, channels, coefficients| {
        let [mean, variance] = if op.statistics == Statistics::Running {
            numbers.results.map(|running| running[set].get())
        } else {
            let (pixels, size) = (shares.owned_pixels(), channels.len() as f64);
            let parts =
                channels.clone().map(|channel| numbers.totals.map(|all| all[channel].get()));
            let mean = parts.clone().map(|[mean, _]| mean).sum::<f64>() / size;
            let squares: f64 =
                parts.map(|[own, squares]| squares + pixels * (own - mean).powi(2)).sum();
            if op.statistics == Statistics::Batch && squares.is_finite() {
                for (running, new) in numbers.results.iter().zip([mean, squares / (pixels - 1.0)]) {
                    running[set].update(|old| old * (1.0 - op.momentum) + new * op.momentum);
                }
            }
            [mean, squares / (pixels * size)]
        };
        let rstd = 1.0 / (variance + op.eps).sqrt();
        numbers.means[set].set(mean);
        numbers.rstds[set].set(rstd);
        for channel in channels {
            let (weight, bias) = (numbers.weights[channel].get(), numbers.biases[channel].get());
            set_coefficients(coefficients, channel, [mean, rstd * weight, bias, 1.0]);
        }
    });
    store(simd, WriteMode::Overwrite, means, op.mean.as_ref());
    store(simd, WriteMode::Overwrite, rstds, op.rstd.as_ref());
    if op.statistics == Statistics::Batch {
        running_views
            .into_iter()
            .zip(running)
            .for_each(|(view, own)| store(simd, WriteMode::Overwrite, own, view));
    }

    // Training keeps each output in memory of its own, which would otherwise be fetched first.
    let streams = op.mean.is_some() && op.out.count() >= STREAMED_ELEMENTS;
    let residual = op.residual.map(|residual| shares.images(&residual));
    work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|_, patch, buffers| {
        let operands = ([&x, &out], residual.as_ref());
        work.apply(
            patch,
            operands,
            Writing { mode: WriteMode::Overwrite, rectifies: op.rectifies, streams },
            buffers,
        );
    })
}

fn backward<T: Real>(cpu: &mut Cpu, op: &ChannelNormBackward) -> Result {
    let (simd, shares) = (cpu.simd, Shares::new(cpu.simd, op.statistics, &op.x));
    let (x, dy) = (shares.images(&op.x), shares.images(&op.dy));
    let work = Work::<T>::new(&shares, [&mut cpu.shared_workspace, &mut cpu.tables])?;
    let Numbers { means, rstds, weights, results, .. } = work.numbers();
    load(simd, Some(&op.mean), f64::NAN, means);
    load(simd, Some(&op.rstd), f64::NAN, rstds);
    load(simd, op.weight.as_ref(), 1.0, weights);
    let is_constant = op.statistics == Statistics::Running;
    let has_parameters = op.dweight.or(op.dbias).is_some();
    work.for_sets(&mut cpu.team, |numbers, set, channels, coefficients| {
        let (mean, rstd) = (numbers.means[set].get(), numbers.rstds[set].get());
        for channel in channels {
            let on_dy = rstd * numbers.weights[channel].get();
            set_coefficients(coefficients, channel, [mean, 0.0, 0.0, on_dy]);
        }
    });
    if !is_constant || has_parameters {
        work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|chunk, patch, [first, second]| {
            let means = &work.coefficients(patch.sample)[0][patch.channels.clone()];
            let sums = work.sums(chunk).map(|sums| &sums[patch.channels.clone()]);
            let rows = patch.pixels.len();
            match x.bf16_pixels::<T>(patch).zip(dy.bf16_pixels::<T>(patch)) {
                Some((x, dy)) => dispatch!(simd, gradient_sums::<T>([x, dy], means, rows, sums)),
                None => {
                    let both = [x.read(patch, first), dy.read(patch, second)];
                    dispatch!(simd, gradient_sums::<T>(both, means, rows, sums));
                }
            }
        })?;
        // The totals are the sums of `dy` and of `dy * (x - mean)`.
        work.total_chunks(&mut cpu.team, false);
    }

    if has_parameters {
        parameter_gradients(&shares, &work.numbers());
        store(simd, op.mode, results[0], op.dweight.as_ref());
        store(simd, op.mode, results[1], op.dbias.as_ref());
    }

    let Some(dx) = op.dx.map(|dx| shares.images(&dx)) else { return Ok(()) };
    if is_constant {
        // Only `dy` counts, so what `x` holds must not show.
        return work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|_, patch, buffers| {
            let dy = dy.read(patch, buffers[1]);
            let on_dy = &work.coefficients(patch.sample)[3][patch.channels.clone()];
            dx.write(patch, op.mode, buffers, |dx| {
                dispatch!(simd, scale::<T>(on_dy, &dy, patch.pixels.len(), dx))
            });
        });
    }
    work.for_sets(&mut cpu.team, |numbers, set, channels, [_, on_xs, offsets, _]| {
        let rstd = numbers.rstds[set].get();
        let (count, mut shift, mut tilt) =
            (shares.owned_pixels() * channels.len() as f64, 0.0, 0.0);
        for channel in channels.clone() {
            let [plain, centred] = numbers.totals.map(|all| all[channel].get());
            let weight = numbers.weights[channel].get();
            (shift, tilt) = (shift + plain * weight, tilt + centred * weight);
        }
        let [on_x, offset] = [-tilt / count * rstd * rstd * rstd, -shift / count * rstd];
        for channel in channels {
            on_xs[channel].set(T::from_f64(on_x));
            offsets[channel].set(T::from_f64(offset));
        }
    });
    work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|_, patch, buffers| {
        work.apply(
            patch,
            ([&x, &dx], Some(&dy)),
            Writing { mode: op.mode, rectifies: false, streams: false },
            buffers,
        );
    })
}

/// Adds up the owners' totals to the gradients of the weight and of the bias.
fn parameter_gradients(shares: &Shares, Numbers { totals, rstds, results, .. }: &Numbers) {
    let (channels, [of_weight, of_bias]) = (shares.channels, results);
    results.iter().copied().flatten().for_each(|sum| sum.set(0.0));
    let size = shares.groups.map_or(1, |groups| channels / groups);
    let mut rstds = rstds.iter().flat_map(|rstd| std::iter::repeat_n(rstd.get(), size));
    for (plain, centred) in totals[0].chunks(channels).zip(totals[1].chunks(channels)) {
        for (channel, rstd) in (0..channels).zip(&mut rstds) {
            of_weight[channel].update(|sum| sum + centred[channel].get() * rstd);
            of_bias[channel].update(|sum| sum + plain[channel].get());
        }
    }
}
