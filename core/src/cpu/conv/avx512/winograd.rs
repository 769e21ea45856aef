//! The forward pass and the input's gradient by Winograd's F(2 x 2, 3 x 3), with products of bf16.
//!
//! A task transforms the inputs of a few tiles. For each panel of outputs it then multiplies the sixteen
//! planes, and turns their products into outputs while they are still in cache.

use super::output::{Output, Sums};
use super::tile::{LEAST_ROWS, ROWS, STEPS, Tile, bands};
use super::windows::{Window, Windows};
use super::{PANEL, PLANES, panel_len, takes_tiles, transforms};
use crate::base::Result;
use crate::cpu::conv::correlate::Correlation;
use crate::cpu::conv::packing::Shared;
use crate::cpu::conv::weight_lanes::WeightLanes;
use crate::cpu::conv::winograd::{Lines, Small, both_ways, fits, inlined};
use crate::cpu::gemm::PairStep;
use crate::cpu::matrix::Dense;
use crate::cpu::simd::bf16::{Pairs, add_products, finish_streaming, stream, with_pairs};
use crate::cpu::simd::{Simd, Span, Vector, keep_rounds_apart, prefetch, prefetch_for_now};
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, Split};

const LANES: usize = Pairs::LANES;
/// The most tiles of a task.
const MAX_TILES: usize = 64;
/// The most bytes of their transformed inputs, which stay in the second-level cache.
const TRANSFORMED_BYTES: usize = 512 << 10;
/// A transformed weight of so many elements is quicker to write past the caches.
const STREAMED_ELEMENTS: usize = 400 << 10;
/// Names the transformed weight among the forms that are kept.
const FORM: usize = 16;

/// A correlation that takes this path.
pub struct TiledCorrelation<'a> {
    op: &'a Correlation<'a>,
    simd: Simd,
    source: Windows,
    out: Windows,
    output: Output,
}

impl<'a> TiledCorrelation<'a> {
    pub fn new(simd: Simd, op: &'a Correlation<'a>) -> Option<Self> {
        let [_, outputs, height, width] = op.out.shape;
        let suits = simd.has_bf16()
            && takes_tiles(op.math, &op.sweeps, &op.out)
            && fits(&op.sweeps, op.groups, [op.source.shape[1], outputs]);
        let source = suits.then(|| Windows::of_tiles(&op.source, op.sweeps, [height, width]))??;
        let (output, out) = Output::new(simd, op, 2)?;
        Some(Self { op, simd, source, out, output })
    }

    /// The steps along the depth, which are pairs of input channels.
    fn steps(&self) -> usize {
        self.op.source.shape[1] / 2
    }

    pub fn run(&self, cpu: &mut Cpu) -> Result {
        let ([batch, outputs, height, width], steps) = (self.op.out.shape, self.steps());
        let (tiles, threads) = (batch * height.div_ceil(2) * width.div_ceil(2), cpu.team.threads());
        let (panels, planes_len) = (outputs / PANEL, PLANES * panel_len(steps));
        let weight = WeightLanes::new(self.op, 0);
        let weights =
            Shared::new(self.op.kept_form(cpu, FORM, panels * planes_len, &|cpu, all| {
                let (split, all) = (Split::new(&cpu.team, panels, planes_len), Shared::new(all));
                cpu.team.run(split.tasks, &|task, _| {
                    for panel in split.range(task) {
                        let planes = &all.get()[panel * planes_len..][..planes_len];
                        // SAFETY: the processor has the instructions.
                        unsafe { with_pairs!(self.transform_weight(&weight, panel, planes)) };
                    }
                });
                Ok(())
            })?);

        // Each unit of tiles reads all of the weight, so a larger weight wants more tiles.
        let most = (TRANSFORMED_BYTES / (4 * PLANES * steps)).min(outputs / 2);
        let most = most.clamp(2 * ROWS, MAX_TILES).next_multiple_of(ROWS);
        let units = tiles.div_ceil(most);
        let units = if units > threads { units.next_multiple_of(threads) } else { units };
        let blocks = if units < threads { (threads / units).min(panels) } else { 1 };
        let pitches = [most * steps + LANES, panel_len(most + ROWS)];
        let lens = [PLANES * pitches[0], PLANES * pitches[1], PANEL, PANEL];
        let count = cpu.team.slots_for(units * blocks);
        let slots = cpu.workspace.slots::<f32>(count, carved_len(&lens))?;
        cpu.team.run(units * blocks, &|task, slot| {
            let [inputs, products, scales, biases] = carve(slots.get(slot), lens);
            let (unit, block) = (task / blocks, task % blocks);
            let start = |unit: usize| tiles.min(unit * tiles.div_ceil(ROWS) / units * ROWS);
            let (count, mut windows) =
                (start(unit + 1) - start(unit), [[Window::default(); MAX_TILES]; 2]);
            assert!(count <= most);
            self.source.list(start(unit), &mut windows[0][..count]);
            self.out.list(start(unit), &mut windows[1][..count]);
            let rows = |span: Span<f32>, pitch| Dense { first: span.as_ptr() as *mut f32, pitch };
            let (inputs, products) = (rows(inputs, pitches[0]), rows(products, pitches[1]));
            let work = Work { all: self, count, windows: &windows, inputs, products };
            // SAFETY: the processor has the instructions. The buffers hold whole bands of that many tiles.
            unsafe { with_pairs!(work.transform_inputs()) };
            for panel in block * panels / blocks..(block + 1) * panels / blocks {
                let weights = &weights.get()[panel * planes_len..][..planes_len];
                let channels = panel * PANEL..(panel + 1) * PANEL;
                let affine = self.op.finish.affine(self.simd, &channels, [scales, biases]);
                // SAFETY: as above.
                unsafe {
                    with_pairs!(work.multiply(weights, panel));
                    with_pairs!(work.finish(panel, affine));
                }
            }
        });
        Ok(())
    }

    /// Writes the sixteen planes of a panel of outputs.
    #[inline(always)]
    unsafe fn transform_weight(&self, weight: &WeightLanes, panel: usize, planes: Span<f32>) {
        let streams = self.op.out.shape[1] / PANEL * planes.len() >= STREAMED_ELEMENTS;
        let flipped = if self.op.is_transposed { 8 } else { 0 };
        let mut taps = [Pairs::of(0.0); LANES];
        for vector in 0..2 * self.steps() {
            let first = panel * PANEL + vector % 2 * LANES;
            let out = Dense {
                first: planes[vector * LANES..].as_ptr() as *mut f32,
                pitch: planes.len() / PLANES,
            };
            // SAFETY: the caller vouches for the instructions, and each plane has a row for this step.
            unsafe {
                weight.gather::<PairStep>(vector / 2, first..first + LANES, 0..9, &mut taps);
                transforms::weight(
                    #[inline(always)]
                    |tap| taps[tap.abs_diff(flipped)],
                    #[inline(always)]
                    |plane, value| match streams {
                        true => stream(value, out.from(plane, 0).first),
                        false => value.store(out.from(plane, 0).first),
                    },
                );
            }
        }
        // SAFETY: the caller vouches for the instructions.
        unsafe { finish_streaming() }
    }
}

/// A task. Its functions need the instructions, and buffers for whole bands of its tiles.
struct Work<'a> {
    all: &'a TiledCorrelation<'a>,
    count: usize,
    /// The tiles' windows in the source and in the output.
    windows: &'a [[Window; MAX_TILES]; 2],
    /// A row for each plane. It holds band after band, and a band holds its tiles' vectors for one panel
    /// of inputs after another.
    inputs: Dense<f32>,
    /// A row for each plane, with a panel of sums for each tile.
    products: Dense<f32>,
}

impl Work<'_> {
    #[inline(always)]
    unsafe fn transform_inputs(&self) {
        let (source, steps) = (&self.all.source, self.all.steps());
        let ahead = source.distance_below(self.count);
        for (band, tiles) in bands(self.count).enumerate() {
            for (row, &window) in self.windows[0][tiles].iter().enumerate() {
                for panel in 0..steps / LANES {
                    keep_rounds_apart();
                    for tap in [10, 11, 14, 15] {
                        prefetch_for_now(
                            source.address(window, tap, panel).wrapping_byte_add(ahead),
                        );
                    }
                    let place = (band * steps + panel * LANES) * ROWS + row * LANES;
                    // SAFETY: these are panels of the source, and of a band in each plane.
                    unsafe {
                        transforms::input(
                            #[inline(always)]
                            |tap| source.load(window, tap, panel),
                            #[inline(always)]
                            |plane, value| value.store(self.inputs.from(plane, place).first),
                        );
                    }
                }
            }
        }
    }

    /// Multiplies all planes by one panel's weights. Meanwhile it asks for the next plane's weights, and
    /// for the memory that [`Self::finish`] will touch.
    #[inline(always)]
    unsafe fn multiply(&self, weights: Span<f32>, panel: usize) {
        let steps = self.all.steps();
        let stride = (STEPS * PANEL).div_ceil(self.count.div_ceil(ROWS).max(1));
        for plane in 0..PLANES {
            let b = weights[plane * panel_len(steps)..].as_ptr().cast::<f32>();
            let mut ahead = b.wrapping_add(panel_len(steps));
            for (band, tiles) in bands(self.count).enumerate() {
                let tile = (tiles.start + plane / 2).min(tiles.end - 1);
                for tap in [plane % 2 * 2, plane % 2 * 2 + 1] {
                    self.all.output.prefetch::<PairStep>(self.all.out.address(
                        self.windows[1][tile],
                        tap,
                        panel,
                    ));
                }
                let factors = [self.inputs.from(plane, band * steps * ROWS).first.cast_const(), b];
                let first = self.products.from(plane, tiles.start * PANEL).first;
                let (out, ahead) = (Dense { first, pitch: PANEL }, (&mut ahead, stride));
                // SAFETY: the caller vouches for the buffers. The sums of missing rows are never read.
                unsafe {
                    match tiles.len() {
                        ROWS => multiply_band::<ROWS>(factors, steps, out, ahead),
                        7 => multiply_band::<7>(factors, steps, out, ahead),
                        _ => multiply_band::<LEAST_ROWS>(factors, steps, out, ahead),
                    }
                }
            }
        }
    }

    /// Turns the products into one panel of the outputs.
    #[inline(always)]
    unsafe fn finish(&self, panel: usize, affine: Option<[Span<f32>; 2]>) {
        for tile in 0..self.count {
            let (mut sums, mut spoilt) = ([[Pairs::of(0.0); 2]; 4], Pairs::of(0.0));
            for half in [0, 1] {
                let products = self.products.from(0, tile * PANEL + half * LANES);
                both_ways(
                    #[inline(always)]
                    // SAFETY: each plane has a panel for this tile.
                    |row, col| unsafe { Pairs::load(products.from(4 * row + col, 0).first) },
                    inlined!(Small::output),
                    #[inline(always)]
                    |row, col, sum| {
                        sums[2 * row + col][half] = sum;
                        spoilt = spoilt.or(sum * Pairs::of(0.0));
                    },
                );
            }
            // A pixel past the edge takes the place of the first one, which then overwrites it.
            let window = self.windows[1][tile];
            let places = [0, 1, 2, 3].map(|pixel| {
                self.all.out.address(window, if window.has(pixel) { pixel } else { 0 }, panel)
            });
            // SAFETY: this is one of the tiles, and one of the panels.
            unsafe {
                if spoilt.sum() != 0.0 {
                    sums = self.repaired(tile, panel);
                }
                self.all.output.store::<PairStep, 4>(sums, places, affine);
            }
        }
    }

    /// Takes the place of sums that are not finite, since the transforms may have made a NaN of two
    /// infinities, or overflowed on the way. It reads the weight where it lies, so it is several times
    /// slower.
    #[inline(always)]
    unsafe fn direct_sums(&self, tile: usize, panel: usize) -> Sums<4> {
        let TiledCorrelation { op, source, .. } = self.all;
        let (weight, window) = (WeightLanes::new(op, 0), self.windows[0][tile]);
        let (mut sums, mut taps) = ([[Pairs::of(0.0); 2]; 4], [Pairs::of(0.0); LANES]);
        for (pair, half) in (0..2 * self.all.steps()).map(|vector| (vector / 2, vector % 2)) {
            let first = panel * PANEL + half * LANES;
            // SAFETY: the caller vouches for the instructions, and the source has this pair of channels.
            unsafe {
                weight.gather::<PairStep>(pair, first..first + LANES, 0..9, &mut taps);
                for tap in 0..9 {
                    keep_rounds_apart();
                    let weights = taps[if op.is_transposed { 8 - tap } else { tap }];
                    for (pixel, sums) in sums.iter_mut().enumerate() {
                        let position = 4 * (pixel / 2 + tap / 3) + pixel % 2 + tap % 3;
                        let inputs =
                            Pairs::splat(source.source(window, position, 0).add(pair).read());
                        sums[half] = add_products(inputs, weights, sums[half]);
                    }
                }
            }
        }
        sums
    }

    #[cold]
    unsafe fn repaired(&self, tile: usize, panel: usize) -> Sums<4> {
        // SAFETY: the caller vouches for the instructions, the tile and the panel.
        unsafe { with_pairs!(self.direct_sums(tile, panel)) }
    }
}

/// One plane's product for a band. `ahead` is the next address to ask for, and the elements by which
/// it moves for each [`STEPS`] steps.
#[inline(always)]
unsafe fn multiply_band<const N: usize>(
    [mut a, mut b]: [*const f32; 2],
    steps: usize,
    out: Dense<f32>,
    (ahead, stride): (&mut *const f32, usize),
) {
    let mut tile = Tile::<N>::new();
    // SAFETY: the caller vouches for the band, the panel and the sums.
    unsafe {
        for index in 1..steps / STEPS + 1 {
            prefetch(*ahead);
            prefetch(ahead.wrapping_add(stride / 2));
            tile.advance::<PairStep>(|row, step| a.add(row * LANES + step), b);
            let ends_panel = index.is_multiple_of(LANES / STEPS);
            a = a.add(STEPS + if ends_panel { (ROWS - 1) * LANES } else { 0 });
            (b, *ahead) = (b.add(STEPS * PANEL), ahead.wrapping_add(stride));
        }
        tile.store(out, false);
    }
}
