//! Both passes go the same way: sum each channel over chunks of pixels, combine those sums in f64
//! into a few coefficients for each channel, and apply them.

mod kernels;

use std::ops::Range;

use self::kernels::{apply, gradient_sums, moments, scale};
use super::element::with_real;
use super::elementwise::store_gradient;
use super::images::{Images, Patch};
use super::rows::Rows;
use super::simd::{Real, Simd, Span, dispatch};
use super::strip::Strip;
use super::team::Team;
use super::workspace::{Slots, Workspace};
use super::{Cpu, Split, for_rows};
use crate::base::Result;
use crate::memory::View;
use crate::ops::channel_norm::*;
use crate::ops::{Checked, WriteMode};

/// Of a chunk.
const PIXELS: usize = 128;
const CHANNELS: usize = 256;
/// The chunks of so many channels are combined side by side.
const TOTALLED: usize = 32;
/// What computing one channel's coefficients costs, in elements of a vectorized loop.
const SCALAR_COST: usize = 256;

impl Kernels for Cpu {
    fn channel_norm(&mut self, op: Checked<ChannelNorm>) -> Result {
        with_real!(op.x.dtype(), T => forward::<T>(self, &op))
    }

    fn channel_norm_backward(&mut self, op: Checked<ChannelNormBackward>) -> Result {
        with_real!(op.x.dtype(), T => backward::<T>(self, &op))
    }
}

/// How the elements fall into chunks, and into the sets that share their statistics.
struct Shares {
    simd: Simd,
    /// A batch without pixels of its own is taken as one image.
    is_transposed: bool,
    samples: usize,
    channels: usize,
    pixels: usize,
    /// Of each sample, if its statistics are its own.
    groups: Option<usize>,
}

impl Shares {
    fn new(simd: Simd, statistics: Statistics, x: &View) -> Self {
        let groups = if let Statistics::Groups(groups) = statistics { Some(groups) } else { None };
        let (samples, channels, pixels) =
            (x.shape()[0], x.shape()[1], x.shape()[2..].iter().product());
        let is_transposed = pixels == 1 && groups.is_none();
        let (samples, pixels) = if is_transposed { (1, samples) } else { (samples, pixels) };
        Self { simd, is_transposed, samples, channels, pixels, groups }
    }

    fn images(&self, view: &View) -> Images {
        let images = Images::new(self.simd, view);
        if self.is_transposed { images.swapped(0, 2) } else { images }
    }

    fn chunks(&self) -> usize {
        self.pixels.div_ceil(PIXELS)
    }

    /// Those that have coefficients of their own.
    fn owners(&self) -> usize {
        if self.groups.is_some() { self.samples } else { 1 }
    }

    fn sets(&self) -> usize {
        self.groups.map_or(self.channels, |groups| self.samples * groups)
    }

    /// The samples of each owner.
    fn owned_samples(&self) -> usize {
        if self.groups.is_some() { 1 } else { self.samples }
    }

    /// The elements of one owner's channel.
    fn owned_pixels(&self) -> f64 {
        (self.owned_samples() * self.pixels) as f64
    }

    /// The owner and the channels of a set.
    fn set(&self, index: usize) -> (usize, Range<usize>) {
        let Some(groups) = self.groups else { return (0, index..index + 1) };
        let (sample, first, size) = (index / groups, index % groups, self.channels / groups);
        (sample, first * size..(first + 1) * size)
    }

    /// The numbers of an owner's chunks, each with its pixels.
    fn chunks_of(&self, owner: usize) -> impl Iterator<Item = (usize, f64)> {
        let count = self.owned_samples() * self.chunks();
        (owner * count..(owner + 1) * count)
            .map(|chunk| (chunk, PIXELS.min(self.pixels - chunk % self.chunks() * PIXELS) as f64))
    }
}

type VisitChunk<'a, T> = &'a (dyn Fn(usize, &Patch, [Span<T>; 2]) + Sync);

/// An op's working memory: four coefficients and two totals for each owner and channel, and two sums
/// for each chunk and channel.
struct Work<'a, T> {
    shares: &'a Shares,
    slots: Slots<'a, T>,
    totals: Slots<'a, f64>,
}

impl<'a, T: Real> Work<'a, T> {
    fn new(shares: &'a Shares, [memory, totals]: [&'a mut Workspace; 2]) -> Result<Self> {
        let rows = 4 * shares.owners() + 2 * shares.samples * shares.chunks();
        let totals = totals.slots(2 * shares.owners(), shares.channels)?;
        Ok(Self { shares, slots: memory.slots(rows, shares.channels)?, totals })
    }

    /// The mean, and the factors on `x` less the mean, on 1, and on `dy` or the residual.
    fn coefficients(&self, sample: usize) -> [Span<'_, T>; 4] {
        let owner = if self.shares.groups.is_some() { sample } else { 0 };
        [0, 1, 2, 3].map(|which| self.slots.get(4 * owner + which))
    }

    fn sums(&self, chunk: usize) -> [Span<'_, T>; 2] {
        [0, 1].map(|which| self.slots.get(4 * self.shares.owners() + 2 * chunk + which))
    }

    fn totals(&self, owner: usize, channel: usize) -> [f64; 2] {
        [0, 1].map(|which| self.totals.get(2 * owner + which)[channel].get())
    }

    /// Combines the sums of each owner's chunks. They are either means with their sums of squares, or plain.
    fn total_chunks(&self, team: &mut Team, are_moments: bool) {
        let (shares, blocks) = (self.shares, self.shares.channels.div_ceil(TOTALLED));
        let cost = 4 * TOTALLED * shares.owned_samples() * shares.chunks();
        for_each(team, shares.owners() * blocks, cost, &|index| {
            let (owner, first) = (index / blocks, index % blocks * TOTALLED);
            let channels = first..shares.channels.min(first + TOTALLED);
            let [mut firsts, mut seconds] = [[0.0; TOTALLED]; 2];
            for (chunk, pixels) in shares.chunks_of(owner) {
                let [own_firsts, own_seconds] = self.sums(chunk).map(|row| &row[channels.clone()]);
                let weight = if are_moments { pixels } else { 1.0 };
                for (total, own) in firsts.iter_mut().zip(own_firsts) {
                    *total += weight * own.get().to_f64();
                }
                for (total, own) in seconds.iter_mut().zip(own_seconds) {
                    *total += own.get().to_f64();
                }
            }
            if are_moments {
                firsts.iter_mut().for_each(|mean| *mean /= shares.owned_pixels());
                for (chunk, pixels) in shares.chunks_of(owner) {
                    let means = &self.sums(chunk)[0][channels.clone()];
                    for ((squares, mean), own) in seconds.iter_mut().zip(firsts).zip(means) {
                        *squares += pixels * (own.get().to_f64() - mean).powi(2);
                    }
                }
            }
            for (which, totals) in [firsts, seconds].iter().enumerate() {
                let out = &self.totals.get(2 * owner + which)[channels.clone()];
                out.iter().zip(totals).for_each(|(slot, &total)| slot.set(total));
            }
        });
    }

    fn set_coefficients(&self, owner: usize, channel: usize, values: [f64; 4]) {
        self.coefficients(owner)
            .iter()
            .zip(values)
            .for_each(|(row, value)| row[channel].set(T::from_f64(value)));
    }

    /// Visits each chunk's patches with its number.
    fn for_chunks(&self, team: &mut Team, memory: &mut Workspace, visit: VisitChunk<T>) -> Result {
        let Shares { samples, channels, pixels, .. } = *self.shares;
        let (chunks, blocks) = (self.shares.chunks(), channels.div_ceil(CHANNELS));
        for_rows::<T, 2>(
            team,
            memory,
            (samples * chunks * blocks, pixels.min(PIXELS) * channels.min(CHANNELS), 2),
            &|tasks, buffers| {
                for (chunk, first) in tasks.map(|task| (task / blocks, task % blocks * CHANNELS)) {
                    let start = chunk % chunks * PIXELS;
                    visit(
                        chunk,
                        &Patch {
                            sample: chunk / chunks,
                            pixels: start..pixels.min(start + PIXELS),
                            channels: first..channels.min(first + CHANNELS),
                        },
                        buffers,
                    );
                }
            },
        )
    }

    fn for_sets(&self, team: &mut Team, visit: &(dyn Fn(usize) + Sync)) {
        let Shares { channels, groups, .. } = *self.shares;
        for_each(
            team,
            self.shares.sets(),
            SCALAR_COST * groups.map_or(1, |own| channels / own),
            visit,
        );
    }

    /// Writes a patch of `out` from those of `x` and of the addend, which is `dy` or a residual.
    fn apply(
        &self,
        patch: &Patch,
        ([x, out], addend): ([&Images; 2], Option<&Images>),
        (mode, rectifies): (WriteMode, bool),
        buffers: [Span<T>; 2],
    ) {
        let (simd, rows) = (self.shares.simd, patch.pixels.len());
        let coefficients = self.coefficients(patch.sample).map(|row| &row[patch.channels.clone()]);
        let in_bf16 = || {
            let addend = addend.map_or(Some(None), |own| own.bf16_pixels::<T>(patch).map(Some))?;
            Some(([x.bf16_pixels::<T>(patch)?, out.bf16_pixels::<T>(patch)?], addend))
        };
        if let Some(operands) = in_bf16().filter(|_| mode == WriteMode::Overwrite) {
            return dispatch!(simd, apply::<T>(coefficients, operands, rectifies, rows));
        }
        let (x, addend) =
            (x.read(patch, buffers[0]), addend.map(|own| own.read(patch, buffers[1])));
        out.write(patch, mode, buffers, |&out| {
            dispatch!(simd, apply::<T>(coefficients, ([x, out], addend), rectifies, rows))
        });
    }
}

fn for_each(team: &mut Team, count: usize, cost: usize, visit: &(dyn Fn(usize) + Sync)) {
    let split = Split::new(team, count, cost);
    team.run(split.tasks, &|task, _| split.range(task).for_each(visit));
}

fn element(vector: &Option<Strip>, channel: usize) -> Option<Strip> {
    vector.map(|vector| vector.slice(channel..channel + 1))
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

    let saved = [op.mean, op.rstd].map(|view| view.map(|view| Rows::singles(simd, &view)));
    let [weight, bias, running_mean, running_variance] =
        [op.weight, op.bias, op.running_mean, op.running_variance]
            .map(|vector| vector.map(|view| Strip::whole(simd, &view)));
    work.for_sets(&mut cpu.team, &|set| {
        let (owner, channels) = shares.set(set);
        let running = [&running_mean, &running_variance].map(|vector| element(vector, set));
        let [mean, variance] = if op.statistics == Statistics::Running {
            running.map(|value| value.map_or(f64::NAN, |value| value.get()))
        } else {
            let (pixels, size) = (shares.owned_pixels(), channels.len() as f64);
            let parts = channels.clone().map(|channel| work.totals(owner, channel));
            let mean = parts.clone().map(|[mean, _]| mean).sum::<f64>() / size;
            let squares: f64 =
                parts.map(|[own, squares]| squares + pixels * (own - mean).powi(2)).sum();
            let unbiased = squares / (pixels * size - 1.0);
            for (running, new) in
                running.iter().zip([mean, unbiased]).filter(|_| squares.is_finite())
            {
                running.iter().for_each(|running| {
                    running.set(running.get::<f64>() * (1.0 - op.momentum) + new * op.momentum)
                });
            }
            [mean, squares / (pixels * size)]
        };
        let rstd = 1.0 / (variance + op.eps).sqrt();
        saved
            .iter()
            .zip([mean, rstd])
            .for_each(|(rows, value)| rows.iter().for_each(|rows| rows.row(set).set(value)));
        for channel in channels {
            let [weight, bias] = [(&weight, 1.0), (&bias, 0.0)]
                .map(|(vector, absent)| element(vector, channel).map_or(absent, |own| own.get()));
            work.set_coefficients(owner, channel, [mean, rstd * weight, bias, 1.0]);
        }
    });

    let residual = op.residual.map(|residual| shares.images(&residual));
    work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|_, patch, buffers| {
        let operands = ([&x, &out], residual.as_ref());
        work.apply(patch, operands, (WriteMode::Overwrite, op.rectifies), buffers);
    })
}

fn backward<T: Real>(cpu: &mut Cpu, op: &ChannelNormBackward) -> Result {
    let (simd, shares) = (cpu.simd, Shares::new(cpu.simd, op.statistics, &op.x));
    let (x, dy) = (shares.images(&op.x), shares.images(&op.dy));
    let work = Work::<T>::new(&shares, [&mut cpu.shared_workspace, &mut cpu.tables])?;
    let [means, rstds] = [&op.mean, &op.rstd].map(|view| Rows::singles(simd, view));
    let [weight, dweight, dbias] = [op.weight, op.dweight, op.dbias]
        .map(|vector| vector.map(|view| Strip::whole(simd, &view)));
    let weight = |channel| element(&weight, channel).map_or(1.0, |value| value.get());
    let is_constant = op.statistics == Statistics::Running;
    let has_parameters = dweight.or(dbias).is_some();
    work.for_sets(&mut cpu.team, &|set| {
        let ((owner, channels), mean, rstd) =
            (shares.set(set), means.row(set).get(), rstds.row(set).get::<f64>());
        channels.for_each(|channel| {
            work.set_coefficients(owner, channel, [mean, 0.0, 0.0, rstd * weight(channel)])
        });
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

    let count = if has_parameters { shares.channels } else { 0 };
    for_each(&mut cpu.team, count, SCALAR_COST * shares.owners(), &|channel| {
        let (mut of_weight, mut of_bias) = (0.0, 0.0);
        for owner in 0..shares.owners() {
            let set = shares
                .groups
                .map_or(channel, |groups| owner * groups + channel / (shares.channels / groups));
            let [plain, centred] = work.totals(owner, channel);
            of_weight += centred * rstds.row(set).get::<f64>();
            of_bias += plain;
        }
        for (out, value) in [(&dweight, of_weight), (&dbias, of_bias)] {
            element(out, channel).iter().for_each(|out| {
                store_gradient(simd, op.mode, &[value.into()], out, &[0f64.into()])
            });
        }
    });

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
    work.for_sets(&mut cpu.team, &|set| {
        let ((owner, channels), rstd) = (shares.set(set), rstds.row(set).get::<f64>());
        let (count, mut shift, mut tilt) =
            (shares.owned_pixels() * channels.len() as f64, 0.0, 0.0);
        for channel in channels.clone() {
            let ([plain, centred], weight) = (work.totals(owner, channel), weight(channel));
            (shift, tilt) = (shift + plain * weight, tilt + centred * weight);
        }
        let [on_x, offset] = [-tilt / count * rstd * rstd * rstd, -shift / count * rstd];
        for channel in channels {
            let [_, on_x_slot, offset_slot, _] = work.coefficients(owner).map(|row| &row[channel]);
            on_x_slot.set(T::from_f64(on_x));
            offset_slot.set(T::from_f64(offset));
        }
    });
    work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|_, patch, buffers| {
        work.apply(patch, ([&x, &dx], Some(&dy)), (op.mode, false), buffers);
    })
}
