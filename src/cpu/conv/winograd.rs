//! F(2 x 2, 3 x 3) of Lavin and Gray (2016): a tile of four outputs takes 16 products for each pair
//! of channels instead of 36. Its transforms only add and halve, so it is about as accurate as the
//! direct sum; larger tiles are not.

use std::ops::Range;

use super::correlate::{COLS, Correlation, FINISHED};
use super::staging::{Staging, Sweep, WHOLE_ROW};
use crate::base::Result;
use crate::cpu::block::Block;
use crate::cpu::element::Element;
use crate::cpu::gemm::Gathered;
use crate::cpu::images::Patch;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Real, Simd, Span, Vector, dispatch, each_part};
use crate::cpu::workspace::{Slots, carve, carved_len};
use crate::cpu::{Cpu, Split};

/// The tiles that are multiplied together.
const TILES: usize = 60;
/// With fewer channels, or with fewer tiles in all than channels, the transforms measured as long
/// as the products that they save.
const CHANNELS: Range<usize> = 64..513;
const LEAST_TILES: usize = 96;

/// The steps along one transformed tile's channels.
static IN_ORDER: [usize; CHANNELS.end] = {
    let (mut steps, mut index) = ([0; CHANNELS.end], 0);
    while index < steps.len() {
        steps[index] = index;
        index += 1;
    }
    steps
};

pub fn suits<T: Real>(op: &Correlation) -> bool {
    let [batch, outputs, height, width] = op.out.shape;
    T::IS_F32
        && op.groups == 1
        && op.sweeps.iter().all(|sweep| (sweep.taps, sweep.stride, sweep.dilation) == (3, 1, 1))
        && [op.source.shape[1], outputs].iter().all(|channels| CHANNELS.contains(channels))
        && height.min(width) >= 4
        && width.div_ceil(2) <= WHOLE_ROW
        && batch * (height / 2) * (width / 2) >= LEAST_TILES.max(op.source.shape[1].min(outputs))
}

pub fn run<T: Real>(op: &Correlation, cpu: &mut Cpu) -> Result {
    let (simd, inputs, [_, outputs, height, width]) = (cpu.simd, op.source.shape[1], op.out.shape);
    let (weights, panel) =
        (op.arrange_weights::<T>(cpu, false, false)?, Gathered::<T>::panel_cols(simd));
    let panels = cpu.tables.slots::<T>(outputs.div_ceil(panel), 16 * inputs * panel)?;
    let split = Split::new(&cpu.team, outputs.div_ceil(panel), 16 * inputs * panel);
    cpu.team.run(split.tasks, &|task, _| {
        for index in split.range(task) {
            let own =
                weights.block(0..weights.rows, index * panel..outputs.min((index + 1) * panel));
            dispatch!(
                simd,
                transform_weights::<T>(
                    &Block::of(&own, &[]),
                    op.is_transposed,
                    own.cols,
                    &Block::new(panels.get(index), panel),
                    inputs
                )
            );
        }
    });

    let (sweeps, across) =
        (op.sweeps.map(|sweep| Sweep { stride: 2, taps: 4, ..sweep }), width.div_ceil(2));
    let staging =
        Staging::with_pixels(op.source, sweeps, [height.div_ceil(2), across], inputs, TILES);
    let blocks = cpu.team.threads().div_ceil(staging.units()).max(outputs.div_ceil(COLS));
    let cols = outputs.div_ceil(blocks).next_multiple_of(panel);
    let (blocks, pitch, buffer) =
        (outputs.div_ceil(cols), Block::<T>::pitch_for(cols), Gathered::<T>::buffer_len(simd));
    let tiles = staging.pixels().min(TILES);
    let lens = [
        staging.len(),
        16 * plane_len(tiles, inputs),
        16 * plane_len(tiles, pitch),
        4 * staging.pixels() * pitch,
        buffer,
        buffer,
        FINISHED,
        FINISHED,
        FINISHED,
    ];
    let tasks = staging.units() * blocks;
    let slots = cpu.workspace.slots::<T>(cpu.team.slots_for(tasks), carved_len(&lens))?;

    cpu.team.run(tasks, &|task, slot| {
        let [staged, transformed, products, sums, packed, unpacked, scales, biases, spare] =
            carve(slots.get(slot), lens);
        let (unit, first) = (staging.unit(task / blocks), task % blocks * cols);
        let (channels, sums) = (first..outputs.min(first + cols), Block::new(sums, pitch));
        staging.stage(&unit, 0..inputs, staged);
        for range in steps(staging.pixels_of(&unit), TILES) {
            let tiles = Tiles {
                simd,
                staging: &staging,
                staged,
                inputs,
                range,
                across,
                channels: channels.clone(),
                products,
                pitch,
                buffers: [packed, unpacked],
            };
            tiles.multiply(&panels, transformed);
            // Unlike a task's channels, panels do not depend on the threads.
            for cols in steps(channels.len(), panel) {
                let sums = sums.from(0, cols.start);
                if !dispatch!(simd, transform_products::<T>(&tiles, cols.clone(), &sums)) {
                    tiles.multiply_directly(&weights, op.is_transposed, cols, &sums);
                }
            }
        }

        let affine = op.finish.repeated_affine(simd, &channels, pitch, [scales, biases]);
        let rows = unit.samples.clone().flat_map(|sample| {
            (2 * unit.rows.start..2 * unit.rows.end).map(move |row| (sample, row))
        });
        for (line, (sample, row)) in rows.enumerate().filter(|(_, (_, row))| *row < height) {
            let patch = Patch {
                sample,
                pixels: row * width..(row + 1) * width,
                channels: channels.clone(),
            };
            op.store(simd, &patch, (&sums.from(line * 2 * across, 0), false), affine, spare);
        }
    });
    Ok(())
}

/// One of the 16 matrices. An odd number of cache lines keeps them in different sets of the cache.
fn plane_len(tiles: usize, pitch: usize) -> usize {
    16 * ((tiles * pitch).div_ceil(16) | 1)
}

/// Some tiles of a unit, and some output channels.
struct Tiles<'a, T> {
    simd: Simd,
    staging: &'a Staging,
    staged: Span<'a, T>,
    inputs: usize,
    range: Range<usize>,
    /// The tiles in a row of the image.
    across: usize,
    channels: Range<usize>,
    products: Span<'a, T>,
    pitch: usize,
    buffers: [Span<'a, T>; 2],
}

impl<T: Real> Tiles<'_, T> {
    /// The row of the sums that has one of a tile's four pixels.
    #[inline(always)]
    fn pixel(&self, tile: usize, corner: usize) -> usize {
        (2 * (tile / self.across) + corner / 2) * 2 * self.across
            + 2 * (tile % self.across)
            + corner % 2
    }

    #[inline(always)]
    fn plane(&self, index: usize) -> Block<'_, T> {
        Block::new(&self.products[index * plane_len(self.range.len(), self.pitch)..], self.pitch)
    }

    fn multiply(&self, panels: &Slots<T>, transformed: Span<T>) {
        let (simd, count, width) =
            (self.simd, self.range.len(), Gathered::<T>::panel_cols(self.simd));
        dispatch!(simd, transform_inputs::<T>(self, transformed));
        let rows: [usize; TILES] = std::array::from_fn(|tile| tile * self.inputs);
        for index in 0..16 {
            let a = Gathered {
                span: &transformed[index * plane_len(count, self.inputs)..],
                rows: &rows[..count],
                steps: &IN_ORDER[..self.inputs],
            };
            for cols in steps(self.channels.len(), width) {
                let b = Block::new(panels.get((self.channels.start + cols.start) / width), width)
                    .from(index * self.inputs, 0);
                let products = self.plane(index).from(0, cols.start);
                a.multiply(
                    &b.matrix(simd, self.inputs, cols.len()),
                    false,
                    &products,
                    self.buffers,
                );
            }
        }
    }

    fn multiply_directly(
        &self,
        weights: &Matrix,
        is_flipped: bool,
        cols: Range<usize>,
        sums: &Block<T>,
    ) {
        let origins: [usize; TILES] =
            std::array::from_fn(|tile| self.staging.origin(self.range.start + tile));
        let (plane, len) = (self.plane(0).from(0, cols.start), cols.len());
        let first = self.channels.start + cols.start;
        for corner in 0..4 {
            for tap in 0..9 {
                let span =
                    &self.staged[self.staging.offset(corner / 2 + tap / 3, corner % 2 + tap % 3)..];
                let b = weights
                    .block(if is_flipped { 8 - tap } else { tap }..weights.rows, first..first + len)
                    .every(9);
                Gathered {
                    span,
                    rows: &origins[..self.range.len()],
                    steps: &IN_ORDER[..self.inputs],
                }
                .multiply(&b, tap > 0, &plane, self.buffers);
            }
            for (row, tile) in self.range.clone().enumerate() {
                sums.row(self.pixel(tile, corner), len)
                    .iter()
                    .zip(plane.row(row, len))
                    .for_each(|(slot, sum)| slot.set(sum.get()));
            }
        }
    }
}

/// Applies a transform of a line down the columns of a square, and then along its rows.
#[inline(always)]
fn both_ways<V: Vector, const FROM: usize, const TO: usize>(
    element: impl Fn(usize, usize) -> V,
    line: impl Fn([V; FROM]) -> [V; TO],
    mut store: impl FnMut(usize, V),
) {
    let mut half = [[V::of(0.0); FROM]; TO];
    for col in 0..FROM {
        let mut column = [V::of(0.0); FROM];
        for (row, value) in column.iter_mut().enumerate() {
            *value = element(row, col);
        }
        for (row, value) in half.iter_mut().zip(line(column)) {
            row[col] = value;
        }
    }
    for (row, values) in half.into_iter().enumerate() {
        for (col, value) in line(values).into_iter().enumerate() {
            store(row * TO + col, value);
        }
    }
}

/// From nine rows for each input channel to 16 matrices with one.
#[inline(always)]
fn transform_weights<V: Vector>(
    weights: &Block<V::Lane>,
    is_flipped: bool,
    cols: usize,
    out: &Block<V::Lane>,
    inputs: usize,
) {
    for input in 0..inputs {
        each_part::<V>(
            cols,
            #[inline(always)]
            |part| {
                both_ways(
                    #[inline(always)]
                    |row, col| {
                        part.load::<V>(weights.row(
                            9 * input + if is_flipped { 8 - 3 * row - col } else { 3 * row + col },
                            cols,
                        ))
                    },
                    #[inline(always)]
                    |[a, b, c]: [V; 3]| [a, (a + c + b) * V::of(0.5), (a + c - b) * V::of(0.5), c],
                    #[inline(always)]
                    |index, value| part.store(out.row(index * inputs + input, cols), value),
                )
            },
        );
    }
}

#[inline(always)]
fn transform_inputs<V: Vector>(tiles: &Tiles<V::Lane>, out: Span<V::Lane>) {
    let (len, plane) = (tiles.inputs, plane_len(tiles.range.len(), tiles.inputs));
    let [down, across] = [tiles.staging.offset(1, 0), tiles.staging.offset(0, 1)];
    for (row, tile) in tiles.range.clone().enumerate() {
        let (staged, out) = (&tiles.staged[tiles.staging.origin(tile)..], &out[row * len..]);
        each_part::<V>(
            len,
            #[inline(always)]
            |part| {
                both_ways(
                    #[inline(always)]
                    |row, col| part.load::<V>(&staged[row * down + col * across..]),
                    #[inline(always)]
                    |[a, b, c, d]: [V; 4]| [a - c, b + c, c - b, b - d],
                    #[inline(always)]
                    |index, value| part.store(&out[index * plane..], value),
                )
            },
        );
    }
}

/// Says whether all stayed finite. Otherwise the transforms may have spread a NaN, made one of two
/// infinities, or overflowed on the way.
#[inline(always)]
fn transform_products<V: Vector>(
    tiles: &Tiles<V::Lane>,
    cols: Range<usize>,
    sums: &Block<V::Lane>,
) -> bool {
    let (len, plane) = (cols.len(), plane_len(tiles.range.len(), tiles.pitch));
    let mut spoilt = V::of(0.0);
    for (row, tile) in tiles.range.clone().enumerate() {
        let (products, corners) = (
            &tiles.products[row * tiles.pitch + cols.start..],
            [0, 1, 2, 3].map(|corner| sums.row(tiles.pixel(tile, corner), len)),
        );
        each_part::<V>(
            len,
            #[inline(always)]
            |part| {
                both_ways(
                    #[inline(always)]
                    |row, col| part.load::<V>(&products[(4 * row + col) * plane..]),
                    #[inline(always)]
                    |[a, b, c, d]: [V; 4]| [a + b + c, b - c - d],
                    #[inline(always)]
                    |corner, value: V| {
                        spoilt = spoilt.or(value * V::of(0.0));
                        part.store(corners[corner], value);
                    },
                )
            },
        );
    }
    spoilt.sum() == V::Lane::ZERO
}
