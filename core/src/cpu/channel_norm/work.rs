//! The chunks of a channel norm, and the sums and coefficients that its passes hand to one another.

use std::ops::Range;

use super::kernels::{AnyStore, apply, apply_natively};
use crate::base::{Dtype, Result};
use crate::cpu::gemm::as_f32;
use crate::cpu::images::{Images, Patch};
use crate::cpu::pixels::WHOLE_LANES;
use crate::cpu::simd::{Real, Simd, Span, dispatch};
use crate::cpu::team::Team;
use crate::cpu::workspace::{Slots, Workspace, carve, carved_len};
use crate::cpu::{Split, for_rows};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::channel_norm::Statistics;

/// The pixels of a chunk, and the most channels of one of its patches.
const PIXELS: usize = 128;
const CHANNELS: usize = 256;
const BF16_CHANNELS: usize = 1024;
/// The chunks of so many channels are combined side by side.
const TOTALLED: usize = 32;
/// What computing one channel's coefficients costs, in elements of a vectorized loop.
const SCALAR_COST: usize = 8;

/// Whether the kernels take the pixels as bf16, and so need no buffer.
fn is_read_in_place(x: &View) -> bool {
    x.dtype() == Dtype::Bf16 && x.strides()[1] == 1 && x.shape()[1].is_multiple_of(WHOLE_LANES)
}

/// How the elements fall into chunks, and into the sets that share their statistics.
pub struct Shares {
    simd: Simd,
    /// A batch without pixels of its own is taken as one image.
    is_transposed: bool,
    samples: usize,
    pub channels: usize,
    pixels: usize,
    /// The most channels of a patch.
    block: usize,
    /// Of each sample, if its statistics are its own.
    pub groups: Option<usize>,
}

impl Shares {
    pub fn new(simd: Simd, statistics: Statistics, x: &View) -> Self {
        let groups = if let Statistics::Groups(groups) = statistics { Some(groups) } else { None };
        let (samples, channels, pixels) =
            (x.shape()[0], x.shape()[1], x.shape()[2..].iter().product());
        let is_transposed = pixels == 1 && groups.is_none();
        let (samples, pixels) = if is_transposed { (1, samples) } else { (samples, pixels) };
        let block = if is_read_in_place(x) { BF16_CHANNELS } else { CHANNELS };
        Self { simd, is_transposed, samples, channels, pixels, block, groups }
    }

    pub fn images(&self, view: &View) -> Images {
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
    pub fn owned_pixels(&self) -> f64 {
        (self.owned_samples() * self.pixels) as f64
    }

    /// The lengths of the fields of [`Numbers`].
    fn number_counts(&self) -> [usize; 8] {
        let (totals, sets, channels) = (self.owners() * self.channels, self.sets(), self.channels);
        [totals, totals, sets, sets, channels, channels, channels, channels]
    }

    #[inline(never)]
    fn numbers<'a>(&self, memory: Span<'a, f64>) -> Numbers<'a> {
        let counts = self.number_counts();
        let buffers = carve(memory, counts);
        let [first, second, means, rstds, weights, biases, third, fourth] =
            std::array::from_fn(|index| &buffers[index][..counts[index]]);
        Numbers { totals: [first, second], means, rstds, weights, biases, results: [third, fourth] }
    }

    /// The numbers of an owner's chunks, each with its pixels.
    fn chunks_of(&self, owner: usize) -> impl Iterator<Item = (usize, f64)> {
        let count = self.owned_samples() * self.chunks();
        (owner * count..(owner + 1) * count)
            .map(|chunk| (chunk, PIXELS.min(self.pixels - chunk % self.chunks() * PIXELS) as f64))
    }
}

#[derive(Clone, Copy)]
pub struct Writing {
    pub mode: WriteMode,
    pub rectifies: bool,
    /// Whether the output may be written past the caches.
    pub streams: bool,
}

type VisitChunk<'a, T> = &'a (dyn Fn(usize, &Patch, [Span<T>; 2]) + Sync);

/// An op's working memory: four coefficients for each owner and channel, two sums for each chunk and
/// channel, and the [`Numbers`].
pub struct Work<'a, T> {
    shares: &'a Shares,
    slots: Slots<'a, T>,
    numbers: Slots<'a, f64>,
}

/// The small operands and the totals, in f64.
pub struct Numbers<'a> {
    /// Each has the channels of one owner after another.
    pub totals: [Span<'a, f64>; 2],
    /// These have an element for each set.
    pub means: Span<'a, f64>,
    pub rstds: Span<'a, f64>,
    /// These have an element for each channel.
    pub weights: Span<'a, f64>,
    pub biases: Span<'a, f64>,
    /// The running statistics in the forward pass, and the parameters' gradients in the backward pass.
    pub results: [Span<'a, f64>; 2],
}

impl<'a, T: Real> Work<'a, T> {
    pub fn new(shares: &'a Shares, [memory, numbers]: [&'a mut Workspace; 2]) -> Result<Self> {
        let rows = 4 * shares.owners() + 2 * shares.samples * shares.chunks();
        let numbers = numbers.slots(1, carved_len(&shares.number_counts()))?;
        Ok(Self { shares, slots: memory.slots(rows, shares.channels)?, numbers })
    }

    pub fn numbers(&self) -> Numbers<'_> {
        self.shares.numbers(self.numbers.get(0))
    }

    /// The mean, and the factors on `x` less the mean, on 1, and on `dy` or the residual.
    pub fn coefficients(&self, sample: usize) -> [Span<'_, T>; 4] {
        let owner = if self.shares.groups.is_some() { sample } else { 0 };
        [0, 1, 2, 3].map(|which| self.slots.get(4 * owner + which))
    }

    pub fn sums(&self, chunk: usize) -> [Span<'_, T>; 2] {
        [0, 1].map(|which| self.slots.get(4 * self.shares.owners() + 2 * chunk + which))
    }

    /// Combines the sums of each owner's chunks. They are either means with their sums of squares, or plain.
    pub fn total_chunks(&self, team: &mut Team, are_moments: bool) {
        let (shares, blocks) = (self.shares, self.shares.channels.div_ceil(TOTALLED));
        let cost = 4 * TOTALLED * shares.owned_samples() * shares.chunks();
        for_ranges(team, shares.owners() * blocks, cost, &|indices| {
            let totals = self.numbers().totals;
            for (owner, first) in indices.map(|index| (index / blocks, index % blocks * TOTALLED)) {
                let channels = first..shares.channels.min(first + TOTALLED);
                let combined = self.total_block(owner, channels.clone(), are_moments);
                for (all, own) in totals.iter().zip(&combined) {
                    let out = &all[owner * shares.channels..][channels.clone()];
                    out.iter().zip(own).for_each(|(slot, &total)| slot.set(total));
                }
            }
        });
    }

    fn total_block(
        &self,
        owner: usize,
        channels: Range<usize>,
        are_moments: bool,
    ) -> [[f64; TOTALLED]; 2] {
        let shares = self.shares;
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
                for ((squares, mean), own) in seconds.iter_mut().zip(&firsts).zip(means) {
                    *squares += pixels * (own.get().to_f64() - mean).powi(2);
                }
            }
        }
        [firsts, seconds]
    }

    /// Visits each chunk's patches with its number.
    pub fn for_chunks(
        &self,
        team: &mut Team,
        memory: &mut Workspace,
        visit: VisitChunk<T>,
    ) -> Result {
        let Shares { samples, channels, pixels, block, .. } = *self.shares;
        let (chunks, blocks) = (self.shares.chunks(), channels.div_ceil(block));
        for_rows::<T, 2>(
            team,
            memory,
            (samples * chunks * blocks, pixels.min(PIXELS) * channels.min(block), 2),
            &|tasks, buffers| {
                for (chunk, first) in tasks.map(|task| (task / blocks, task % blocks * block)) {
                    let start = chunk % chunks * PIXELS;
                    visit(
                        chunk,
                        &Patch {
                            sample: chunk / chunks,
                            pixels: start..pixels.min(start + PIXELS),
                            channels: first..channels.min(first + block),
                        },
                        buffers,
                    );
                }
            },
        )
    }

    /// Visits each set with its channels, and with its owner's totals and coefficients.
    #[inline(always)]
    pub fn for_sets(
        &self,
        team: &mut Team,
        visit: impl Fn(&Numbers, usize, Range<usize>, [Span<T>; 4]) + Sync,
    ) {
        let Shares { channels, groups, .. } = *self.shares;
        let (per_owner, size) = groups.map_or((channels, 1), |own| (own, channels / own));
        for_ranges(team, self.shares.sets(), SCALAR_COST * size, &|sets| {
            for owner in sets.start / per_owner..sets.end.div_ceil(per_owner) {
                let (mut numbers, first) = (self.numbers(), owner * per_owner);
                numbers.totals = numbers.totals.map(|all| &all[owner * channels..]);
                let coefficients = self.coefficients(owner);
                for set in sets.start.max(first)..sets.end.min(first + per_owner) {
                    let start = (set - first) * size;
                    visit(&numbers, set, start..start + size, coefficients);
                }
            }
        });
    }

    /// Writes a patch of `out` from those of `x` and of the addend, which is `dy` or a residual.
    pub fn apply(
        &self,
        patch: &Patch,
        ([x, out], addend): ([&Images; 2], Option<&Images>),
        Writing { mode, rectifies, streams }: Writing,
        buffers: [Span<T>; 2],
    ) {
        let (simd, rows) = (self.shares.simd, patch.pixels.len());
        let coefficients = self.coefficients(patch.sample).map(|row| &row[patch.channels.clone()]);
        let has_addend = addend.is_some();
        let in_bf16 = || {
            let [x, out, addend] =
                [x, out, addend.unwrap_or(x)].map(|own| own.bf16_pixels::<T>(patch));
            Some([x?, out?, addend?])
        };
        if let Some(operands) = in_bf16().filter(|_| mode == WriteMode::Overwrite) {
            let operands = (operands, has_addend);
            if simd.has_bf16() {
                // SAFETY: the processor has the instructions.
                return unsafe {
                    apply_natively(coefficients.map(as_f32), operands, rectifies, rows, streams)
                };
            }
            return dispatch!(simd, apply::<T>(coefficients, operands, rectifies, rows, AnyStore));
        }
        let x = x.read(patch, buffers[0]);
        let addend = addend.map_or(x, |own| own.read(patch, buffers[1]));
        out.write(patch, mode, buffers, |&out| {
            dispatch!(
                simd,
                apply::<T>(coefficients, ([x, out, addend], has_addend), rectifies, rows, AnyStore)
            )
        });
    }
}

fn for_ranges(team: &mut Team, count: usize, cost: usize, visit: &(dyn Fn(Range<usize>) + Sync)) {
    let split = Split::new(team, count, cost);
    team.run(split.tasks, &|task, _| visit(split.range(task)));
}
