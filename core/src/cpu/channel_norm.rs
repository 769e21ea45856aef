//! Both passes go the same way: sum each channel over chunks of pixels, combine those sums in f64
//! into a few coefficients for each channel, and apply them.

use std::ops::Range;

use super::block::Block;
use super::element::with_real;
use super::elementwise::store_gradient;
use super::images::{Images, Patch};
use super::matrix::steps;
use super::rows::Rows;
use super::simd::{Part, Real, Simd, Span, Vector, dispatch, each_part, map_vectors};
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
/// So many rows are read side by side, each in the order in which it lies.
const STREAMS: usize = 8;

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

    /// The owner, the samples and the channels of a set.
    fn set(&self, index: usize) -> (usize, Range<usize>, Range<usize>) {
        let Some(groups) = self.groups else { return (0, 0..self.samples, index..index + 1) };
        let (sample, first, size) = (index / groups, index % groups, self.channels / groups);
        (sample, sample..sample + 1, first * size..(first + 1) * size)
    }

    /// The numbers of the samples' chunks, each with its pixels.
    fn chunks_of(&self, samples: Range<usize>) -> impl Iterator<Item = (usize, f64)> + Clone {
        (samples.start * self.chunks()..samples.end * self.chunks())
            .map(|chunk| (chunk, PIXELS.min(self.pixels - chunk % self.chunks() * PIXELS) as f64))
    }
}

type VisitChunk<'a, T> = &'a (dyn Fn(usize, &Patch, [Span<T>; 2]) + Sync);

/// An op's working memory: four coefficients for each owner and channel, and two sums for each
/// chunk and channel.
struct Work<'a, T> {
    shares: &'a Shares,
    slots: Slots<'a, T>,
}

impl<'a, T: Real> Work<'a, T> {
    fn new(shares: &'a Shares, memory: &'a mut Workspace) -> Result<Self> {
        let rows = 4 * shares.owners() + 2 * shares.samples * shares.chunks();
        Ok(Self { shares, slots: memory.slots(rows, shares.channels)? })
    }

    /// The mean, and the factors on `x` less the mean, on 1, and on `dy` or the residual.
    fn coefficients(&self, sample: usize) -> [Span<'_, T>; 4] {
        let owner = if self.shares.groups.is_some() { sample } else { 0 };
        [0, 1, 2, 3].map(|which| self.slots.get(4 * owner + which))
    }

    fn sums(&self, chunk: usize) -> [Span<'_, T>; 2] {
        [0, 1].map(|which| self.slots.get(4 * self.shares.owners() + 2 * chunk + which))
    }

    fn sums_at(&self, chunk: usize, channel: usize) -> [f64; 2] {
        self.sums(chunk).map(|sums| sums[channel].get().to_f64())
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

    fn for_each(&self, team: &mut Team, count: usize, visit: &(dyn Fn(usize) + Sync)) {
        let Shares { samples, channels, .. } = *self.shares;
        let split = Split::new(
            team,
            count,
            64 + 16 * samples * self.shares.chunks() * channels / count.max(1),
        );
        team.run(split.tasks, &|task, _| split.range(task).for_each(visit));
    }

    fn apply(&self, patch: &Patch, x: &Block<T>, rest: Rest<T>, out: &Block<T>) {
        let coefficients = self.coefficients(patch.sample).map(|row| &row[patch.channels.clone()]);
        dispatch!(self.shares.simd, apply::<T>(coefficients, x, rest, patch.pixels.len(), out));
    }
}

/// What follows the terms of `x`: `dy` or a residual, which is added with its coefficient, and then ReLU.
#[derive(Clone, Copy)]
struct Rest<'a, T> {
    addend: Option<Block<'a, T>>,
    rectifies: bool,
}

fn element(simd: Simd, vector: &Option<View>, channel: usize) -> Option<Strip> {
    vector.map(|vector| Strip::whole(simd, &vector).slice(channel..channel + 1))
}

fn forward<T: Real>(cpu: &mut Cpu, op: &ChannelNorm) -> Result {
    let (simd, shares) = (cpu.simd, Shares::new(cpu.simd, op.statistics, &op.x));
    let (x, out, work) = (
        shares.images(&op.x),
        shares.images(&op.out),
        Work::<T>::new(&shares, &mut cpu.shared_workspace)?,
    );
    if op.statistics != Statistics::Running {
        work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|chunk, patch, [buffer, _]| {
            let sums = work.sums(chunk).map(|sums| &sums[patch.channels.clone()]);
            dispatch!(simd, moments::<T>(&x.read(patch, buffer), patch.pixels.len(), sums));
        })?;
    }

    let saved = [op.mean, op.rstd].map(|view| view.map(|view| Rows::singles(simd, &view)));
    work.for_each(&mut cpu.team, shares.sets(), &|set| {
        let (owner, samples, channels) = shares.set(set);
        let running =
            [&op.running_mean, &op.running_variance].map(|vector| element(simd, vector, set));
        let [mean, variance] = if op.statistics == Statistics::Running {
            running.map(|value| value.map_or(f64::NAN, |value| value.get()))
        } else {
            let count = (samples.len() * channels.len() * shares.pixels) as f64;
            let parts = shares.chunks_of(samples).flat_map(|(chunk, pixels)| {
                channels.clone().map(move |channel| (chunk, channel, pixels))
            });
            let parts =
                parts.map(|(chunk, channel, pixels)| (work.sums_at(chunk, channel), pixels));
            let mean = parts.clone().map(|([mean, _], pixels)| mean * pixels).sum::<f64>() / count;
            let squares: f64 = parts
                .map(|([own, squares], pixels)| squares + pixels * (own - mean) * (own - mean))
                .sum();
            for (running, new) in
                running.iter().zip([mean, squares / (count - 1.0)]).filter(|_| squares.is_finite())
            {
                running.iter().for_each(|running| {
                    running.set(running.get::<f64>() * (1.0 - op.momentum) + new * op.momentum)
                });
            }
            [mean, squares / count]
        };
        let rstd = 1.0 / (variance + op.eps).sqrt();
        saved
            .iter()
            .zip([mean, rstd])
            .for_each(|(rows, value)| rows.iter().for_each(|rows| rows.row(set).set(value)));
        for channel in channels {
            let [weight, bias] = [(&op.weight, 1.0), (&op.bias, 0.0)].map(|(vector, absent)| {
                element(simd, vector, channel).map_or(absent, |value| value.get())
            });
            work.set_coefficients(owner, channel, [mean, rstd * weight, bias, 1.0]);
        }
    });

    let residual = op.residual.map(|residual| shares.images(&residual));
    work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|_, patch, [first, second]| {
        let (x, addend) = (x.read(patch, first), residual.map(|own| own.read(patch, second)));
        out.write(patch, WriteMode::Overwrite, [first, &[]], |out| {
            work.apply(patch, &x, Rest { addend, rectifies: op.rectifies }, out)
        });
    })
}

fn backward<T: Real>(cpu: &mut Cpu, op: &ChannelNormBackward) -> Result {
    let (simd, shares) = (cpu.simd, Shares::new(cpu.simd, op.statistics, &op.x));
    let (x, dy, work) = (
        shares.images(&op.x),
        shares.images(&op.dy),
        Work::<T>::new(&shares, &mut cpu.shared_workspace)?,
    );
    let [means, rstds] = [&op.mean, &op.rstd].map(|view| Rows::singles(simd, view));
    let (is_constant, weight) = (op.statistics == Statistics::Running, |channel| {
        element(simd, &op.weight, channel).map_or(1.0, |value| value.get())
    });
    work.for_each(&mut cpu.team, shares.sets(), &|set| {
        let ((owner, _, channels), mean, rstd) =
            (shares.set(set), means.row(set).get(), rstds.row(set).get::<f64>());
        channels.for_each(|channel| {
            work.set_coefficients(owner, channel, [mean, 0.0, 0.0, rstd * weight(channel)])
        });
    });
    if !is_constant || op.dweight.or(op.dbias).is_some() {
        work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|chunk, patch, [first, second]| {
            let (means, sums) = (
                &work.coefficients(patch.sample)[0][patch.channels.clone()],
                work.sums(chunk).map(|sums| &sums[patch.channels.clone()]),
            );
            dispatch!(
                simd,
                gradient_sums::<T>(
                    &x.read(patch, first),
                    means,
                    &dy.read(patch, second),
                    patch.pixels.len(),
                    sums
                )
            );
        })?;
    }

    // Of `dy`, and of `dy` times `x` less the mean.
    let totals = |samples: Range<usize>, channel: usize| {
        shares
            .chunks_of(samples)
            .map(|(chunk, _)| work.sums_at(chunk, channel))
            .fold([0.0; 2], |total, sums| [total[0] + sums[0], total[1] + sums[1]])
    };
    work.for_each(
        &mut cpu.team,
        if op.dweight.or(op.dbias).is_some() { shares.channels } else { 0 },
        &|channel| {
            let (mut dweight, mut dbias) = (0.0, 0.0);
            for owner in 0..shares.owners() {
                let set = shares.groups.map_or(channel, |groups| {
                    owner * groups + channel / (shares.channels / groups)
                });
                let [plain, centred] = totals(shares.set(set).1, channel);
                (dweight, dbias) = (dweight + centred * rstds.row(set).get::<f64>(), dbias + plain);
            }
            for (out, value) in [(&op.dweight, dweight), (&op.dbias, dbias)] {
                element(simd, out, channel).iter().for_each(|out| {
                    store_gradient(simd, op.mode, &[value.into()], out, &[0f64.into()])
                });
            }
        },
    );

    let Some(dx) = op.dx.map(|dx| shares.images(&dx)) else { return Ok(()) };
    work.for_each(&mut cpu.team, if is_constant { 0 } else { shares.sets() }, &|set| {
        let ((owner, samples, channels), rstd) = (shares.set(set), rstds.row(set).get::<f64>());
        let (count, mut shift, mut tilt) =
            ((samples.len() * channels.len() * shares.pixels) as f64, 0.0, 0.0);
        for channel in channels.clone() {
            let [plain, centred] = totals(samples.clone(), channel);
            (shift, tilt) = (shift + plain * weight(channel), tilt + centred * weight(channel));
        }
        let (mean, on_x) = (means.row(set).get(), -tilt / count * rstd * rstd * rstd);
        channels.for_each(|channel| {
            work.set_coefficients(
                owner,
                channel,
                [mean, on_x, -shift / count * rstd, rstd * weight(channel)],
            )
        });
    });
    work.for_chunks(&mut cpu.team, &mut cpu.workspace, &|_, patch, buffers| {
        let dy = dy.read(patch, buffers[1]);
        if is_constant {
            // Only `dy` counts, so what `x` holds must not show.
            let [.., on_dy] =
                work.coefficients(patch.sample).map(|row| &row[patch.channels.clone()]);
            return dx.write(patch, op.mode, buffers, |dx| {
                dispatch!(simd, scale::<T>(on_dy, &dy, patch.pixels.len(), dx))
            });
        }
        let x = x.read(patch, buffers[0]);
        let rest = Rest { addend: Some(dy), rectifies: false };
        dx.write(patch, op.mode, buffers, |dx| work.apply(patch, &x, rest, dx));
    })
}

/// Sums `N` terms down each column. `terms` gives them for a part of a row.
#[inline(always)]
fn sum_columns<V: Vector, const N: usize>(
    rows: usize,
    totals: [Span<V::Lane>; N],
    terms: impl Fn(usize, Part) -> [V; N],
) {
    for group in steps(rows, STREAMS) {
        each_part::<V>(
            totals[0].len(),
            #[inline(always)]
            |part| {
                let mut sums = terms(group.start, part);
                for row in group.start + 1..group.end {
                    for (sum, term) in sums.iter_mut().zip(terms(row, part)) {
                        *sum = *sum + term;
                    }
                }
                for (total, sum) in totals.into_iter().zip(sums) {
                    part.store(total, if group.start == 0 { sum } else { sum + part.load(total) });
                }
            },
        );
    }
}

/// Each column's mean, and its sum of squares about that.
#[inline(always)]
fn moments<V: Vector>(x: &Block<V::Lane>, rows: usize, [means, squares]: [Span<V::Lane>; 2]) {
    let (x, len) = (*x, means.len());
    sum_columns(
        rows,
        [means],
        #[inline(always)]
        move |row, part| [part.load::<V::Wide>(x.row(row, len))],
    );
    map_vectors(
        [means],
        means,
        #[inline(always)]
        |[sum]: [V; 1]| sum / V::of(rows as f64),
    );
    sum_columns(
        rows,
        [squares],
        #[inline(always)]
        move |row, part| {
            let deviation = part.load::<V::Wide>(x.row(row, len)) - part.load(means);
            [deviation * deviation]
        },
    );
}

/// Of `dy`, and of `dy` times `x` less the mean.
#[inline(always)]
fn gradient_sums<V: Vector>(
    x: &Block<V::Lane>,
    means: Span<V::Lane>,
    dy: &Block<V::Lane>,
    rows: usize,
    sums: [Span<V::Lane>; 2],
) {
    let (x, dy, len) = (*x, *dy, means.len());
    sum_columns(
        rows,
        sums,
        #[inline(always)]
        move |row, part| {
            let dy = part.load::<V::Wide>(dy.row(row, len));
            [dy, (part.load::<V::Wide>(x.row(row, len)) - part.load(means)) * dy]
        },
    );
}

#[inline(always)]
fn apply<V: Vector>(
    [mean, on_x, offset, on_addend]: [Span<V::Lane>; 4],
    x: &Block<V::Lane>,
    Rest { addend, rectifies }: Rest<V::Lane>,
    rows: usize,
    out: &Block<V::Lane>,
) {
    let len = mean.len();
    for row in 0..rows {
        let (x, out) = (x.row(row, len), out.row(row, len));
        let addend = addend.map(|addend| addend.row(row, len));
        each_part::<V>(
            len,
            #[inline(always)]
            |part| {
                let mut value = (part.load::<V>(x) - part.load(mean))
                    .mul_add(part.load(on_x), part.load(offset));
                if let Some(addend) = addend {
                    value = part.load::<V>(addend).mul_add(part.load(on_addend), value);
                }
                part.store(out, if rectifies { value.floored(V::of(0.0)) } else { value });
            },
        );
    }
}

#[inline(always)]
fn scale<V: Vector>(factors: Span<V::Lane>, x: &Block<V::Lane>, rows: usize, out: &Block<V::Lane>) {
    for row in 0..rows {
        map_vectors(
            [x.row(row, factors.len()), factors],
            out.row(row, factors.len()),
            #[inline(always)]
            |[x, factor]: [V; 2]| x * factor,
        );
    }
}
