//! The forward pass, and each phase of the input's gradient.

use std::ops::Range;

use super::staging::{Staging, Sweep};
use super::{depthwise, winograd};
use crate::base::{Layout, Result};
use crate::cpu::activation::activate;
use crate::cpu::block::Block;
use crate::cpu::gemm::Gathered;
use crate::cpu::images::{Images, Patch};
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Real, Simd, Span, Vector, dispatch, map_chunks, map_vectors};
use crate::cpu::strip::Strip;
use crate::cpu::walk::Track;
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, TASK_COST};
use crate::memory::View;
use crate::ops::elementwise::UnaryOp;

/// The most output channels of a task.
pub const COLS: usize = 128;
/// Many threads get smaller units, down to so many pixels, and then parts of a panel.
const LEAST_PIXELS: usize = 56;
const LEAST_COLS: usize = 16;
/// So many sums go through the epilogue together, in the first-level cache.
pub const FINISHED: usize = 2048;

pub struct Finish {
    pub scale: Option<View>,
    pub bias: Option<View>,
    pub residual: Option<Images>,
    pub activation: UnaryOp,
}

pub struct Correlation {
    pub source: Images,
    pub sweeps: [Sweep; 2],
    pub groups: usize,
    /// The convolution's weight, with only the taps of the sweeps.
    pub weight: Track,
    /// Whether this runs from the convolution's outputs to its inputs.
    pub is_transposed: bool,
    pub finish: Finish,
    pub out: Images,
}

impl Correlation {
    pub fn run<T: Real>(&self, cpu: &mut Cpu) -> Result {
        let (simd, [batch, channels, height, width]) = (cpu.simd, self.out.shape);
        if batch == 0 {
            return Ok(());
        }
        if winograd::suits::<T>(self) {
            return winograd::run::<T>(self, cpu);
        }
        let (inputs, outputs) = (self.source.shape[1] / self.groups, channels / self.groups);
        // Channels that keep to themselves are taken side by side, as one group.
        let is_depthwise = inputs == 1 && outputs == 1 && self.groups > 1;
        let (groups, outputs) = if is_depthwise { (1, channels) } else { (self.groups, outputs) };
        let staged_channels = if is_depthwise { channels.min(depthwise::CHANNELS) } else { inputs };
        let depth = inputs * self.sweeps[0].taps * self.sweeps[1].taps;
        let products = (batch * height * width * channels).saturating_mul(depth + 32);
        let threads = cpu.team.threads().min(products / (16 * TASK_COST)).max(1);
        let shared =
            (batch * height * width * channels.div_ceil(COLS / 2) / threads).max(LEAST_PIXELS);
        let pixels = Staging::usual_pixels(self.sweeps, staged_channels).min(shared);
        let staging = Staging::with_pixels(
            self.source,
            self.sweeps,
            [height, width],
            staged_channels,
            pixels,
        );
        let units = staging.units() * groups;
        let weights = self.arrange_weights::<T>(cpu, is_depthwise, true)?;

        let cols = if is_depthwise {
            staged_channels
        } else {
            task_cols(outputs, Gathered::<T>::panel_cols(simd), units, threads)
        };
        let (blocks, pitch, buffer) =
            (outputs.div_ceil(cols), Block::<T>::pitch_for(cols), Gathered::<T>::buffer_len(simd));
        let lens =
            [staging.len(), staging.pixels() * pitch, buffer, buffer, FINISHED, FINISHED, FINISHED];
        let count = if threads > 1 { cpu.team.slots_for(units * blocks) } else { 1 };
        let slots = cpu.workspace.slots::<T>(count, carved_len(&lens))?;
        let [pixels, taps] = staging.tables(&mut cpu.tables, self.is_transposed)?;

        let run = |task: usize, slot: usize| {
            let [staged, sums, packed, unpacked, scales, biases, spare] =
                carve(slots.get(slot), lens);
            let (unit, group, block) =
                (staging.unit(task / blocks / groups), task / blocks % groups, task % blocks);
            let own = block * cols..outputs.min((block + 1) * cols);
            let out_channels = group * outputs + own.start..group * outputs + own.end;
            // The output takes the sums itself where it can, so that its lines arrive behind the arithmetic.
            let in_place = (staging.patches(&unit, out_channels.clone()).next())
                .filter(|_| own.len() == pitch && self.finish.residual.is_none())
                .and_then(|(_, first)| self.out.contiguous(&first, unit.samples.len()));
            let sums = in_place.unwrap_or(Block::new(sums, pitch));
            let patches = Gathered {
                span: staged,
                rows: &pixels[..staging.pixels_of(&unit)],
                steps: &taps[..depth],
            };
            if depth == 0 {
                sums.clear(patches.rows.len());
            } else if is_depthwise {
                staging.stage(&unit, own.clone(), staged);
                depthwise::correlate(
                    simd,
                    &patches,
                    &Block::of(&weights.block(0..depth, own.clone()), &[]),
                    own.len(),
                    &sums,
                );
            } else {
                staging.stage(&unit, group * inputs..(group + 1) * inputs, staged);
                let weights = match self.is_transposed {
                    true => weights.block(group * depth..(group + 1) * depth, own),
                    false => weights.block(0..depth, out_channels.clone()),
                };
                patches.multiply(&weights, false, &sums, [packed, unpacked]);
            }
            let affine = self.finish.repeated_affine(simd, &out_channels, pitch, [scales, biases]);
            for (row, patch) in staging.patches(&unit, out_channels) {
                self.store(simd, &patch, (&sums.from(row, 0), in_place.is_some()), affine, spare);
            }
        };
        match threads {
            1 => (0..units * blocks).for_each(|task| run(task, 0)),
            _ => cpu.team.run(units * blocks, &run),
        }
        Ok(())
    }

    /// The right factor: a row for each source channel and tap. With `may_stay`, a contiguous weight
    /// serves the forward pass as it is. The matrix lasts until the shared workspace is next used.
    pub fn arrange_weights<T: Real>(
        &self,
        cpu: &mut Cpu,
        is_depthwise: bool,
        may_stay: bool,
    ) -> Result<Matrix> {
        let (simd, mut weight) = (cpu.simd, self.weight);
        let (shape, count) = (weight.layout.shape, weight.layout.shape.count());
        if may_stay && !is_depthwise && !self.is_transposed && weight.layout.is_packed() {
            // SAFETY: these are the weight's elements.
            return Ok(unsafe {
                Matrix::new(
                    simd,
                    weight.address,
                    weight.dtype,
                    [count / shape[0], shape[0]],
                    [1, count / shape[0]],
                )
            });
        }
        if is_depthwise || !self.is_transposed {
            weight.layout = weight.layout.swapped(0, 1);
        }
        weight.layout = weight.layout.swapped(1, 2).swapped(2, 3);
        let (arranged, cols) =
            (cpu.shared_workspace.table::<T>(count)?.as_mut_ptr() as usize, weight.layout.shape[3]);
        if count > 0 {
            cpu.copy(
                weight,
                Track {
                    address: arranged,
                    dtype: T::DTYPE,
                    layout: Layout::packed(weight.layout.shape),
                },
            );
        }
        // SAFETY: the workspace holds these elements.
        Ok(unsafe { Matrix::new(simd, arranged, T::DTYPE, [count / cols, cols], [cols, 1]) })
    }

    pub fn store<T: Real>(
        &self,
        simd: Simd,
        patch: &Patch,
        (sums, is_output): (&Block<T>, bool),
        affine: Option<[Span<T>; 2]>,
        spare: Span<T>,
    ) {
        #[inline(always)]
        fn apply<V: Vector>(sums: Span<V::Lane>, scales: Span<V::Lane>, biases: Span<V::Lane>) {
            map_vectors(
                [sums, scales, biases],
                sums,
                #[inline(always)]
                |[sum, scale, bias]: [V; 3]| sum.mul_add(scale, bias),
            );
        }
        for rows in steps(patch.pixels.len(), FINISHED / sums.pitch()) {
            let patch = Patch {
                pixels: patch.pixels.start + rows.start..patch.pixels.start + rows.end,
                ..patch.clone()
            };
            let block = sums.from(rows.start, 0);
            let whole = block.whole(rows.len());
            if let Some([scales, biases]) = affine {
                dispatch!(simd, apply::<T>(whole, &scales[..whole.len()], &biases[..whole.len()]));
            }
            self.finish.residual.iter().for_each(|residual| residual.add_to(&patch, &block, spare));
            if self.finish.activation != UnaryOp::Identity {
                activate(simd, self.finish.activation, whole, whole);
            }
            if !is_output {
                self.out.store(&patch, &block);
            }
        }
    }
}

impl Finish {
    /// The scales and biases of the channels, repeated like the rows of the sums.
    pub fn repeated_affine<'a, T: Real>(
        &self,
        simd: Simd,
        channels: &Range<usize>,
        pitch: usize,
        buffers: [Span<'a, T>; 2],
    ) -> Option<[Span<'a, T>; 2]> {
        self.scale.or(self.bias)?;
        for ((vector, absent), buffer) in
            [(self.scale, T::ONE), (self.bias, T::ZERO)].into_iter().zip(buffers)
        {
            let (first, rest) = buffer.split_at(pitch);
            first.iter().for_each(|slot| slot.set(absent));
            vector.iter().for_each(|vector| {
                Strip::whole(simd, vector)
                    .slice(channels.clone())
                    .load_into(&first[..channels.len()])
            });
            rest.chunks(pitch).for_each(|row| {
                map_chunks(&first[..row.len()], &first[..row.len()], row, |value, _| value)
            });
        }
        Some(buffers)
    }
}

/// Each block of columns stages its unit again, so they are only as narrow as sharing the work needs.
fn task_cols(outputs: usize, panel: usize, units: usize, threads: usize) -> usize {
    let wanted = if threads > 1 { (4 * threads).div_ceil(units) } else { 1 };
    let panel =
        if 2 * units * outputs.div_ceil(panel) <= threads { panel.min(LEAST_COLS) } else { panel };
    let least = if units * outputs.div_ceil(2 * panel) >= threads { 2 * panel } else { panel };
    let blocks = wanted.max(outputs.div_ceil(COLS));
    outputs.div_ceil(blocks).next_multiple_of(panel).max(least).min(COLS).min(outputs)
}
