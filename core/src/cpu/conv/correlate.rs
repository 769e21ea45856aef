//! The forward pass, and each phase of the input's gradient.

use std::ops::Range;

use super::avx512::{DirectCorrelation, TiledCorrelation};
use super::packing::Shared;
use super::staging::{Staging, Sweep, Unit};
use super::{depthwise, in_place, winograd};
use crate::base::{Dtype, Result};
use crate::cpu::activation::activate;
use crate::cpu::block::Block;
use crate::cpu::gemm::amx::Form;
use crate::cpu::gemm::{Factors, Finishing, Gathered, PackedPanels, Right, Target, as_f32};
use crate::cpu::images::{Images, Patch};
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Real, Simd, Span, Vector, dispatch, map_vectors};
use crate::cpu::strip::Strip;
use crate::cpu::walk::Track;
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, TASK_COST};
use crate::memory::{PackedForms, View};
use crate::ops::elementwise::UnaryOp;
use crate::ops::matmul::MathMode;

/// The most output channels of a task.
const COLS: usize = 256;
/// Many threads get smaller units, down to so many pixels.
const LEAST_PIXELS: usize = 56;
/// So many sums go through the epilogue together, in the first-level cache.
pub const FINISHED: usize = 2048;
/// The most elements of a weight that every thread may as well read.
const LIGHT_WEIGHT: usize = 96 << 10;
/// Reading a weight from memory takes as long as multiplying so many pixels by it.
const WEIGHT_PIXELS: usize = 8;
/// With more units than this, packing the weight once beats packing it in each task.
const REPACKED_UNITS: usize = 2;

pub struct Finish {
    pub scale: Option<View>,
    pub bias: Option<View>,
    pub residual: Option<Images>,
    pub activation: UnaryOp,
    /// The output of ReLU, if the results are gradients that go on through it; see [`crate::cpu::relu_mask`].
    /// There is then one group, and AMX is not used.
    pub mask: Option<Images>,
}

pub struct Correlation<'a> {
    pub source: Images,
    pub sweeps: [Sweep; 2],
    pub groups: usize,
    /// The convolution's weight, with only the taps of the sweeps.
    pub weight: Track,
    pub forms: Option<&'a PackedForms>,
    /// Whether this runs from the convolution's outputs to its inputs.
    pub is_transposed: bool,
    pub math: MathMode,
    pub finish: Finish,
    pub out: Images,
}

impl Correlation<'_> {
    /// The form of the direct sums' factors. If the source lies as pairs, it comes with a channel for each.
    fn factors(&self, simd: Simd) -> (Factors, Option<Images>) {
        let inputs = self.source.shape[1] / self.groups;
        match Factors::for_dtype(simd, self.weight.dtype) {
            Factors::Bf16Pairs if inputs > 1 => {
                (Factors::Bf16Pairs, self.source.as_pairs().filter(|_| inputs.is_multiple_of(2)))
            }
            _ => (Factors::Plain, None),
        }
    }

    pub fn is_depthwise(&self) -> bool {
        self.groups > 1 && [self.source.shape[1], self.out.shape[1]] == [self.groups; 2]
    }

    pub fn run<T: Real>(&self, cpu: &mut Cpu) -> Result {
        let (simd, [batch, channels, height, width]) = (cpu.simd, self.out.shape);
        if batch == 0 {
            return Ok(());
        }
        if let Some(tiled) = TiledCorrelation::new(simd, self) {
            return tiled.run(cpu);
        }
        let (factors, pairs) = self.factors(simd);
        let source = pairs.unwrap_or(self.source);
        let joins_channels = factors == Factors::Bf16Pairs && pairs.is_none();
        // Winograd's tiles save more time than AMX does in f32, but not in bf16.
        let form = self.form_on_amx(simd);
        let side =
            winograd::tile_side(self, factors).filter(|_| T::IS_F32 && form != Some(Form::Bf16));
        // Direct sums of pairs are about as quick as Winograd's tiles of f32, whose operands must be
        // converted.
        let prefers_direct = side.is_none() || factors == Factors::Bf16Pairs;
        if let Some(direct) = prefers_direct.then(|| DirectCorrelation::new(simd, self)).flatten() {
            return direct.run(cpu);
        }
        if let Some(side) = side {
            return winograd::run(self, side, cpu);
        }
        if let Some(form) = form {
            return self.run_on_amx(cpu, form);
        }
        let (inputs, outputs) = (source.shape[1] / self.groups, channels / self.groups);
        // Channels that keep to themselves are taken side by side, as one group.
        let is_depthwise = self.is_depthwise();
        if is_depthwise && in_place::suits::<T>(cpu, self) {
            return in_place::run::<T>(cpu, self);
        }
        let (groups, outputs) = if is_depthwise { (1, channels) } else { (self.groups, outputs) };
        let staged_channels = if is_depthwise { channels.min(depthwise::CHANNELS) } else { inputs };
        let steps = if joins_channels { inputs.div_ceil(2) } else { inputs };
        let depth = steps * self.sweeps[0].taps * self.sweeps[1].taps;
        let products =
            ((batch * height * width + WEIGHT_PIXELS) * channels).saturating_mul(depth + 32);
        let threads = cpu.team.threads().min(products / (16 * TASK_COST)).max(1);
        // With a small weight each thread keeps to its pixels, which the layer before left in its cache.
        let is_light = depth.saturating_mul(outputs) <= LIGHT_WEIGHT;
        let copies = if is_light && !is_depthwise { 1 } else { channels.div_ceil(64) };
        let shared = (batch * height * width * copies / threads).max(LEAST_PIXELS);
        let pixels = Staging::usual_pixels(self.sweeps, staged_channels).min(shared);
        let staging =
            Staging::with_pixels(source, self.sweeps, [height, width], staged_channels, pixels)
                .in_place_if_possible::<T>();
        let units = staging.units() * groups;

        let packs_once = !is_depthwise
            && depth > 0
            && (self.forms.is_some()
                || factors != Factors::Plain
                || staging.units() > REPACKED_UNITS);
        let panels =
            packs_once.then(|| self.panels::<T>(cpu, factors, depth)).transpose()?.map(Shared::new);
        let plain = (!packs_once).then(|| self.weight_matrix::<T>(cpu)).transpose()?;

        let cols = match is_depthwise {
            true => staged_channels,
            false => task_cols(outputs, PackedPanels::<T>::width(simd), units, threads),
        };
        let (blocks, pitch) = (outputs.div_ceil(cols), Block::<T>::pitch_for(cols));
        let [packed, converted] =
            if packs_once { [0; 2] } else { Gathered::<T>::buffer_lens(simd) };
        let lens =
            [staging.len(), staging.pixels() * pitch, packed, converted, pitch, pitch, FINISHED];
        let count = if threads > 1 { cpu.team.slots_for(units * blocks) } else { 1 };
        let slots = cpu.workspace.slots::<T>(count, carved_len(&lens))?;
        let [pixels, taps] = staging.tables(&mut cpu.tables, self.is_transposed)?;

        // A thread takes neighbouring tasks, which share the larger of the two factors.
        let shares_weights = outputs > batch * height * width && !is_light;
        let part_of = |task: usize| {
            let (unit, block) = if shares_weights {
                (task % units, task / units)
            } else {
                (task / blocks, task % blocks)
            };
            (unit / groups, unit % groups, block * cols..outputs.min((block + 1) * cols))
        };
        let run = |task: usize, slot: usize| {
            let [staged, sums, packed, converted, scales, biases, spare] =
                carve(slots.get(slot), lens);
            let right = |(_, group, own): (usize, usize, Range<usize>)| match (panels, plain) {
                (Some(all), _) => {
                    let span = &all.get()[group * (all.get().len() / groups)..];
                    let panels = PackedPanels::new(simd, span, depth, outputs);
                    Right::Packed(panels.holding(factors).columns(own))
                }
                (_, plain) => {
                    let matrix =
                        self.weights_of_group(&plain.expect("there is one or the other"), group);
                    Right::Plain(matrix.block(0..depth, own), [packed, converted])
                }
            };
            let (unit, group, own) = part_of(task);
            let (unit, sums) = (staging.unit(unit), Block::new(sums, pitch));
            let out_channels = group * outputs + own.start..group * outputs + own.end;
            let sources =
                if is_depthwise { own.clone() } else { group * inputs..(group + 1) * inputs };
            let patches = Gathered {
                span: if depth > 0 { staging.stage(&unit, sources, staged) } else { &[] },
                rows: &pixels[..staging.pixels_of(&unit)],
                steps: &taps[..depth],
            };
            if joins_channels && depth > 0 {
                staging.join_channels(as_f32(staged));
            }
            let affine = self.finish.affine(simd, &out_channels, [scales, biases]);

            if depth == 0 || is_depthwise {
                match plain.filter(|_| depth > 0) {
                    Some(matrix) => {
                        let weights = Block::of(&matrix.block(0..depth, own.clone()), &[]);
                        depthwise::correlate(simd, &patches, &weights, own.len(), &sums);
                    }
                    None => sums.clear(patches.rows.len()),
                }
                affine.iter().for_each(|&affine| {
                    dispatch!(simd, apply_affine::<T>(&sums, patches.rows.len(), affine))
                });
            } else {
                let direct =
                    self.finishing((simd, factors), &staging, &unit, &out_channels, affine);
                let out = sums.matrix(simd, patches.rows.len(), pitch);
                let in_sums =
                    Finishing { affine, residual: None, rectifies: false, mask: None, out };
                let target =
                    Target { sums, adds: false, finishing: Some(direct.unwrap_or(in_sums)) };
                let next = Some(task + 1)
                    .filter(|&next| next < units * blocks)
                    .map(|next| right(part_of(next)));
                patches.multiply(&right(part_of(task)), &target, next.as_ref());
                if let Some(Finishing { out, .. }) = direct {
                    return activate_in_place::<T>(self.finish.activation, &out);
                }
            }
            for (row, patch) in staging.patches(&unit, out_channels) {
                self.store(simd, &patch, &sums.from(row, 0), spare);
            }
        };
        match threads {
            1 => (0..units * blocks).for_each(|task| run(task, 0)),
            _ => cpu.team.run(units * blocks, &run),
        }
        Ok(())
    }

    /// How a tile can finish a unit's outputs by itself, if it can address their rows and the residual's.
    fn finishing<'a, T: Real>(
        &self,
        (simd, factors): (Simd, Factors),
        staging: &Staging,
        unit: &Unit,
        channels: &Range<usize>,
        affine: Option<[Span<'a, T>; 2]>,
    ) -> Option<Finishing<'a, T>> {
        let Finish { residual, activation, mask, .. } = self.finish;
        let is_simple = matches!(activation, UnaryOp::Identity | UnaryOp::Relu);
        let fits_vectors = channels.len() == PackedPanels::<T>::len(simd, 1, channels.len())
            || Gathered::<T>::masks_last_vector(simd, factors, self.out.dtype());
        // Any other activation is applied afterwards, to sums that must not have been rounded.
        let is_simple = is_simple || self.out.pitches::<T>().is_some();
        let (_, first) =
            staging.patches(unit, channels.clone()).next().filter(|_| is_simple && fits_vectors)?;
        let rows = |images: Images| images.evenly_spaced(&first, unit.samples.len());
        let out = rows(self.out).filter(|own| [T::DTYPE, Dtype::Bf16].contains(&own.dtype()))?;
        let like_out = |own: Images| rows(own).filter(|own| own.dtype() == out.dtype());
        let residual = residual.map_or(Some(None), |own| like_out(own).map(Some))?;
        let mask = mask.map_or(Some(None), |own| like_out(own).map(Some))?;
        Some(Finishing { affine, residual, mask, rectifies: activation == UnaryOp::Relu, out })
    }

    /// Adds the residual to a patch's sums, applies the activation, and writes them out.
    pub fn store<T: Real>(&self, simd: Simd, patch: &Patch, sums: &Block<T>, spare: Span<T>) {
        for rows in steps(patch.pixels.len(), FINISHED / sums.pitch()) {
            let patch = Patch {
                pixels: patch.pixels.start + rows.start..patch.pixels.start + rows.end,
                ..patch.clone()
            };
            let block = sums.from(rows.start, 0);
            self.finish.residual.iter().for_each(|residual| residual.add_to(&patch, &block, spare));
            if self.finish.activation != UnaryOp::Identity {
                let whole = block.whole(rows.len());
                activate(simd, self.finish.activation, whole, whole);
            }
            self.out.store(&patch, &block);
            self.finish.mask.inspect(|mask| self.out.pass_through_relu(&patch, mask));
        }
    }
}

/// Applies an activation that a tile does not, to rows that it has just written.
fn activate_in_place<T: Real>(op: UnaryOp, out: &Matrix) {
    if !matches!(op, UnaryOp::Identity | UnaryOp::Relu) {
        let block = Block::<T>::of(out, &[]);
        let (count, len) =
            if block.pitch() == out.cols { (1, out.rows * out.cols) } else { (out.rows, out.cols) };
        (0..count).for_each(|row| activate(out.simd, op, block.row(row, len), block.row(row, len)));
    }
}

#[inline(always)]
fn apply_affine<V: Vector>(
    sums: &Block<V::Lane>,
    rows: usize,
    [scales, biases]: [Span<V::Lane>; 2],
) {
    for row in sums.whole(rows).chunks(sums.pitch()) {
        map_vectors(
            [row, scales, biases],
            row,
            #[inline(always)]
            |[sum, scale, bias]: [V; 3]| sum.mul_add(scale, bias),
        );
    }
}

impl Finish {
    /// The scales and biases of the channels, in buffers that they fill with padding.
    pub fn affine<'a, T: Real>(
        &self,
        simd: Simd,
        channels: &Range<usize>,
        buffers: [Span<'a, T>; 2],
    ) -> Option<[Span<'a, T>; 2]> {
        self.scale.or(self.bias)?;
        for ((vector, absent), buffer) in
            [(self.scale, T::ONE), (self.bias, T::ZERO)].into_iter().zip(buffers)
        {
            buffer.iter().for_each(|slot| slot.set(absent));
            if let Some(vector) = vector {
                Strip::whole(simd, &vector)
                    .slice(channels.clone())
                    .load_into(&buffer[..channels.len()]);
            }
        }
        Some(buffers)
    }
}

/// Each block of columns reads its unit again, so they are only as narrow as sharing the work needs.
fn task_cols(outputs: usize, panel: usize, units: usize, threads: usize) -> usize {
    let wanted = if threads > 1 { (4 * threads).div_ceil(units) } else { 1 };
    let least = if units * outputs.div_ceil(4 * panel) >= threads { 4 * panel } else { panel };
    let blocks = wanted.max(outputs.div_ceil(COLS));
    let cols = outputs.div_ceil(blocks).next_multiple_of(panel).max(least).min(COLS);
    // A single unit is shared evenly.
    let blocks = outputs.div_ceil(cols);
    let blocks = if units == 1 && blocks > threads { blocks / threads * threads } else { blocks };
    outputs.div_ceil(blocks).next_multiple_of(panel).min(COLS).min(outputs)
}
