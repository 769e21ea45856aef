//! The forward pass and the input's gradient as direct sums, on the pixels where they lie.
//!
//! A task's block of the weight stays in the second-level cache while bands of pixels pass by. A tile runs
//! through the whole depth, and meanwhile asks for the next band and for the next task's block.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::output::Output;
use super::tile::{LEAST_ROWS, ROWS, STEPS, Tile, bands};
use super::windows::{LINE, MAX_CHANNELS, Window, Windows};
use super::{PANEL, panel_len};
use crate::base::{Dtype, Result};
use crate::cpu::block::Block;
use crate::cpu::conv::correlate::Correlation;
use crate::cpu::conv::packing::Shared;
use crate::cpu::conv::weight_lanes::WeightLanes;
use crate::cpu::gemm::{Factors, PairStep, PlainStep, Step};
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::bf16::{Pairs, with_pairs};
use crate::cpu::simd::{Simd, Span, Vector, keep_rounds_apart, prefetch, prefetch_for_now};
use crate::cpu::strip::Stage;
use crate::cpu::{Cpu, Split, TASK_COST};

const LANES: usize = Pairs::LANES;
/// The most pixels of a task.
const PIXELS: usize = 512;
/// The most elements of a task's block of the weight, unless a single panel has more.
const BLOCK: usize = 64 << 10;
/// The most channels of such a block.
const BLOCK_CHANNELS: usize = 512;
/// The most steps of f32 that a tile sums in one chain. A longer one would add up more rounding errors.
const CHAIN: usize = 512;
/// Names the packed weight among the forms that are kept.
const FORM: usize = 17;

/// A correlation that takes this path.
pub struct DirectCorrelation<'a> {
    op: &'a Correlation<'a>,
    simd: Simd,
    factors: Factors,
    source: Windows,
    out: Windows,
    output: Output,
}

impl<'a> DirectCorrelation<'a> {
    pub fn new(simd: Simd, op: &'a Correlation<'a>) -> Option<Self> {
        // Outside of a model's layers, a weight of f32 is used once, and is quicker to pack within each task.
        let suits = simd.has_bf16()
            && (op.weight.dtype == Dtype::Bf16 || op.math.allows_large_tiles())
            && op.groups == 1
            && op.source.shape[1] <= MAX_CHANNELS;
        let sizes = [op.out.shape[2], op.out.shape[3]];
        let source = suits.then(|| Windows::new(&op.source, op.sweeps, sizes))??;
        let (output, out) = Output::new(simd, op, 1)?;
        Some(Self {
            op,
            simd,
            factors: Factors::for_dtype(simd, op.weight.dtype),
            source,
            out,
            output,
        })
    }

    fn steps_per_tap(&self) -> usize {
        self.factors.steps(self.op.source.shape[1])
    }

    /// The steps along the depth, which takes one tap after another.
    fn steps(&self) -> usize {
        self.source.taps() * self.steps_per_tap()
    }

    pub fn run(&self, cpu: &mut Cpu) -> Result {
        let ([batch, outputs, height, width], steps) = (self.op.out.shape, self.steps());
        let (pixels, panels, pitch) = (batch * height * width, outputs / PANEL, panel_len(steps));

        // Threads share out the larger factor. Otherwise each keeps to its pixels, which the layer before
        // has left in its cache.
        let products = ((pixels + ROWS) * outputs).saturating_mul(steps + 32);
        let threads = cpu.team.threads().min(products / (16 * TASK_COST)).max(1);
        let blocks = panels.div_ceil((BLOCK / pitch).clamp(1, BLOCK_CHANNELS / PANEL));
        let shares_weights = outputs > pixels && blocks > 1;
        let (all_bands, units) = (pixels.div_ceil(ROWS), pixels.div_ceil(PIXELS));
        let (units, blocks) = match shares_weights {
            true => (units, blocks.next_multiple_of(threads).min(panels)),
            false => (
                units.next_multiple_of(if threads > 1 { 2 * threads } else { 1 }).min(all_bands),
                blocks,
            ),
        };
        let part_of = |task: usize| {
            let (unit, block) = match shares_weights {
                true => (task % units, task / units),
                false => (task / blocks, task % blocks),
            };
            let start = |unit: usize| pixels.min(unit * all_bands / units * ROWS);
            (start(unit)..start(unit + 1), block * panels / blocks..(block + 1) * panels / blocks)
        };

        // A block that is not kept and has a single reader need never leave that task's cache.
        let is_private = steps == 0 || self.op.forms.is_none() && units == 1;
        let packer = (steps > 0).then(|| self.packer(cpu)).transpose()?;
        let pack = |panels: Range<usize>, out: Span<f32>| {
            for (panel, out) in panels.zip(out.chunks(pitch)) {
                packer.as_ref().inspect(|packer| self.pack(packer, panel, out));
            }
        };
        let fill = |cpu: &mut Cpu, all: Span<f32>| {
            let (split, all) = (Split::new(&cpu.team, panels, pitch), Shared::new(all));
            cpu.team.run(split.tasks, &|task, _| {
                pack(split.range(task), &all.get()[split.range(task).start * pitch..])
            });
            Ok(())
        };
        let shared = (!is_private).then(|| self.op.kept_form(cpu, FORM, panels * pitch, &fill));
        let shared = shared.transpose()?.map(Shared::new);
        let private_len = if is_private { panels.div_ceil(blocks) * pitch } else { 0 };
        let slots = cpu.workspace.slots::<f32>(cpu.team.slots_for(units * blocks), private_len)?;

        let run = |task: usize, slot: usize| {
            let ((own, panels), (_, next)) =
                (part_of(task), part_of((task + 1) % (units * blocks)));
            let mut windows = [[Window::default(); PIXELS + ROWS]; 2];
            let listed = (own.len() + ROWS).min(pixels - own.start);
            self.source.list(own.start, &mut windows[0][..listed]);
            self.out.list(own.start, &mut windows[1][..listed]);
            let channels = panels.start * PANEL..panels.end * PANEL;
            let stages = [Stage::new(), Stage::new()];
            let buffers = stages.each_ref().map(|stage| &stage.span()[..channels.len()]);
            let block =
                |panels: &Range<usize>| shared.map(|all| &all.get()[panels.start * pitch..]);
            let weights = block(&panels).unwrap_or_else(|| {
                pack(panels.clone(), slots.get(slot));
                slots.get(slot)
            });
            let next_block = match block(&next) {
                Some(span) => Some(span.as_ptr().cast()),
                None => packer.as_ref().and_then(|(weight, _)| weight.start_of(next.start * PANEL)),
            };
            let task = Task {
                all: self,
                windows: &windows,
                weights: weights.as_ptr().cast(),
                next_block: next_block.filter(|_| next != panels),
                panels,
                affine: self.op.finish.affine(self.simd, &channels, buffers),
            };
            // SAFETY: the processor has the instructions, and these are pixels and panels of the output.
            unsafe {
                match self.factors {
                    Factors::Plain => with_pairs!(task.run::<PlainStep>(own.len())),
                    Factors::Bf16Pairs => with_pairs!(task.run::<PairStep>(own.len())),
                }
            }
        };
        match threads {
            1 => (0..units * blocks).for_each(|task| run(task, 0)),
            _ => cpu.team.run(units * blocks, &run),
        }
        Ok(())
    }

    /// The weight as its lanes, and as a matrix if it is one.
    fn packer(&self, cpu: &mut Cpu) -> Result<Packer> {
        let is_matrix = self.source.taps() == 1 && self.op.weight.layout.is_packed();
        let matrix = is_matrix.then(|| self.op.weight_matrix::<f32>(cpu)).transpose()?;
        Ok((WeightLanes::new(self.op, 0), matrix))
    }

    /// Writes the weights of one panel of outputs.
    fn pack(&self, (weight, matrix): &Packer, panel: usize, out: Span<f32>) {
        let outputs = panel * PANEL..(panel + 1) * PANEL;
        let Some(matrix) = matrix else {
            let (out, distances) = (Block::new(out, PANEL), [1, self.steps_per_tap()]);
            // SAFETY: the processor has the instructions.
            return unsafe { weight.fill_panel(outputs, &out, distances) };
        };
        let is_staged =
            matrix.runs_down() && self.factors.in_place::<f32>(&matrix.transposed()).is_none();
        for terms in steps(matrix.rows, if is_staged { PACKED_TERMS } else { matrix.rows }) {
            let out = &out[self.factors.steps(terms.start) * PANEL..];
            self.factors.pack(
                &matrix.block(terms, outputs.clone()),
                PANEL,
                Stage::new().span(),
                out,
            );
        }
    }
}

type Packer = (WeightLanes, Option<Matrix>);

/// So many terms of a panel fit a stage, through which they go if their pairs are not aligned.
const PACKED_TERMS: usize = 32;

/// Some pixels, and a block of their channels.
struct Task<'a> {
    all: &'a DirectCorrelation<'a>,
    /// The pixels' windows in the source and in the output. A band of the next task's pixels follows,
    /// for the prefetches.
    windows: &'a [[Window; PIXELS + ROWS]; 2],
    /// The task's block of the weight, and what the next task will read if it has another block.
    weights: *const f32,
    next_block: Option<*const f32>,
    panels: Range<usize>,
    affine: Option<[Span<'a, f32>; 2]>,
}

impl Task<'_> {
    #[inline(always)]
    unsafe fn run<S: Step>(&self, pixels: usize) {
        let mut ahead = (self.next_block.unwrap_or(self.weights), 0);
        for band in bands(pixels) {
            // A band asks for an eighth of a block.
            if self.next_block.is_some() && band.start + 8 * ROWS >= pixels {
                ahead.1 = LINE;
            }
            // SAFETY: the caller vouches for the instructions and the pixels.
            unsafe {
                match band.len() {
                    ROWS => self.multiply_band::<S, ROWS>(band, &mut ahead),
                    7 => self.multiply_band::<S, 7>(band, &mut ahead),
                    _ => self.multiply_band::<S, LEAST_ROWS>(band, &mut ahead),
                }
            }
        }
    }

    /// A band of up to `N` pixels times each panel. `ahead` is the next address of the weight to ask for,
    /// and the bytes by which it moves.
    #[inline(always)]
    unsafe fn multiply_band<S: Step, const N: usize>(
        &self,
        band: Range<usize>,
        ahead: &mut (*const f32, usize),
    ) {
        let DirectCorrelation { op, source, out, .. } = self.all;
        let (taps, per_tap, output) = (source.taps(), self.all.steps_per_tap(), self.all.output);
        // A short band repeats its last pixel.
        let pixel = |row: usize| (band.start + row).min(band.end - 1);
        let next = self.windows.each_ref().map(|windows| &windows[band.end..][..ROWS]);
        let (mut weights_ahead, stride) = *ahead;
        let mut earlier = [[MaybeUninit::<Pairs>::uninit(); 2]; N];
        for panel in self.panels.clone() {
            let mut b =
                self.weights.wrapping_add((panel - self.panels.start) * panel_len(taps * per_tap));
            let (mut tile, mut requested) = (Tile::<N>::new(), next[1].iter());
            let (mut chain, mut has_earlier) = (0, false);
            for tap in 0..taps {
                let tap = if op.is_transposed { taps - 1 - tap } else { tap };
                let rows: [_; N] =
                    std::array::from_fn(|row| source.source(self.windows[0][pixel(row)], tap, 0));
                // Each of two neighbouring panels asks for half of the next band, a cache line in each round.
                let upcoming: [_; LANES / STEPS] = std::array::from_fn(|row| {
                    source.source(next[0][panel % 2 * (LANES / STEPS) + row], tap, 0)
                });
                for part in steps(
                    per_tap / STEPS,
                    if S::TAKES_PAIRS { MAX_CHANNELS } else { CHAIN / STEPS },
                ) {
                    chain += part.len() * STEPS;
                    if !S::TAKES_PAIRS && chain > CHAIN {
                        let earlier = Dense { first: earlier.as_mut_ptr().cast(), pitch: PANEL };
                        // SAFETY: it has a panel for each row.
                        unsafe {
                            std::mem::replace(&mut tile, Tile::new()).store(earlier, has_earlier)
                        };
                        (chain, has_earlier) = (part.len() * STEPS, true);
                    }
                    for round in part {
                        keep_rounds_apart();
                        prefetch_for_now(
                            upcoming[round % upcoming.len()].wrapping_add(round * STEPS),
                        );
                        prefetch(weights_ahead);
                        if let Some(&window) = requested.next() {
                            output.prefetch::<S>(out.address(window, 0, panel));
                        }
                        // SAFETY: these are channels of the pixels, or zeros, and steps of the panel.
                        unsafe {
                            tile.advance::<S>(|row, step| rows[row].add(round * STEPS + step), b);
                        }
                        (b, weights_ahead) = (
                            b.wrapping_add(STEPS * PANEL),
                            weights_ahead.wrapping_byte_add(stride),
                        );
                    }
                }
            }
            let mut sums = tile.sums();
            if has_earlier {
                for (sum, earlier) in sums.as_flattened_mut().iter_mut().zip(earlier.as_flattened())
                {
                    // SAFETY: a tile has stored them all.
                    *sum = *sum + unsafe { earlier.assume_init() };
                }
            }
            requested.for_each(|&window| output.prefetch::<S>(out.address(window, 0, panel)));
            let places =
                std::array::from_fn(|row| out.address(self.windows[1][pixel(row)], 0, panel));
            let first = (panel - self.panels.start) * PANEL;
            let affine = self.affine.map(|[scales, biases]| [&scales[first..], &biases[first..]]);
            // SAFETY: the caller vouches for the instructions, and these are pixels of the output.
            unsafe { output.store::<S, N>(sums, places, affine) };
        }
        ahead.0 = weights_ahead;
    }
}
