//! Winograd's convolution for kernels of 3 x 3 (Lavin and Gray 2016). For each pair of channels, a tile of
//! 2 x 2 outputs takes 16 products instead of 36, and one of 4 x 4 takes 36 instead of 144.
//!
//! The small tile is about as accurate as the direct sum. The error of the large one is a few times
//! that, and is relative to the largest input of the tile, so only the layers of a model take it.

mod gradient;
mod transforms;
mod weights;

use std::ops::{Range, RangeInclusive};

pub use gradient::weight_gradient;
pub(super) use transforms::{Lines, Small, both_ways, inlined};

use self::transforms::{Large, Square, transform_channels};
use super::correlate::{Correlation, FINISHED};
use super::packing::Shared;
use super::staging::{Staging, Sweep, Unit};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::block::{Block, LANES};
use crate::cpu::gemm::{Factors, Finishing, Gathered, PackedPanels, Right, Target};
use crate::cpu::images::{Images, Patch};
use crate::cpu::matrix::steps;
use crate::cpu::simd::{Simd, Span, Vector, dispatch, keep_rounds_apart};
use crate::cpu::workspace::{carve, carved_len};

/// The most tiles that are multiplied together, and the least that pay for reading the weight.
const TILES: usize = 64;
const LEAST_TILES: usize = 28;
/// The most tiles whose outputs are finished together.
const FINISHED_TILES: usize = 4;
const CHANNELS: RangeInclusive<usize> = 16..=512;
/// With so few inputs and outputs together, the transforms take longer than the products save.
const FEW_CHANNELS: usize = 48;
/// What transforming an element costs, in multiplications.
const TRANSFORM_COST: usize = 8;

/// The steps along one transformed tile's channels.
static IN_ORDER: [usize; *CHANNELS.end()] = {
    let (mut steps, mut index) = ([0; *CHANNELS.end()], 0);
    while index < steps.len() {
        steps[index] = index;
        index += 1;
    }
    steps
};

pub fn fits(sweeps: &[Sweep; 2], groups: usize, channels: [usize; 2]) -> bool {
    groups == 1
        && sweeps.iter().all(|sweep| (sweep.taps, sweep.stride, sweep.dilation) == (3, 1, 1))
        && channels.iter().all(|count| CHANNELS.contains(count))
}

/// The side of the tiles that are quickest, unless the direct sums are. It depends on the shapes and the
/// mode alone, so a weight gives the same bits whether or not its transform is kept.
pub fn tile_side(op: &Correlation, direct_factors: Factors) -> Option<usize> {
    let (inputs, [batch, outputs, height, width]) = (op.source.shape[1], op.out.shape);
    if !fits(&op.sweeps, op.groups, [inputs, outputs]) || inputs + outputs <= FEW_CHANNELS {
        return None;
    }
    // Reading a weight from memory takes as long as multiplying so many rows by it. A single call
    // must also make its transform.
    let (sides, weight_rows): (&[_], _) = match op.math.allows_large_tiles() {
        false => (&[2], 128),
        true => (&[2, 4], 10),
    };
    let products =
        |planes: usize, rows: usize| (planes * (inputs + 8) * outputs).saturating_mul(rows);
    let cost = |side: &usize| {
        let (planes, tiles) =
            ((side + 2).pow(2), batch * height.div_ceil(*side) * width.div_ceil(*side));
        let transforms = (planes * (inputs + outputs) * TRANSFORM_COST).saturating_mul(tiles);
        products(planes, tiles + weight_rows).saturating_add(transforms)
    };
    let direct = (9 * direct_factors.steps(inputs) * outputs)
        .saturating_mul(batch * height * width + weight_rows.min(10));
    sides.iter().copied().min_by_key(cost).filter(|side| cost(side) < direct / 10 * 9)
}

/// The units of tiles of that side, with about so many tiles in each.
fn staging_for(
    (source, sweeps): (Images, [Sweep; 2]),
    outputs: [usize; 2],
    side: usize,
    tiles: usize,
) -> Staging {
    let sweeps = sweeps.map(|sweep| Sweep { stride: side, taps: side + 2, ..sweep });
    Staging::with_pixels(
        source,
        sweeps,
        outputs.map(|size| size.div_ceil(side)),
        source.shape[1],
        tiles,
    )
}

/// An odd number of cache lines keeps rows of this pitch in different sets of the cache.
fn odd_pitch(len: usize) -> usize {
    LANES * (len.div_ceil(LANES) | 1)
}

pub fn run(op: &Correlation, side: usize, cpu: &mut Cpu) -> Result {
    let (simd, inputs, [batch, outputs, height, width]) =
        (cpu.simd, op.source.shape[1], op.out.shape);
    let (planes, panel) = ((side + 2).pow(2), PackedPanels::<f32>::width(simd));
    let plane_len = odd_pitch(PackedPanels::<f32>::len(simd, inputs, outputs));
    let weights = Shared::new(weights::transformed(cpu, op, side, plane_len)?);

    // A unit reads all of the weight, so a larger weight wants more tiles.
    let (threads, all_tiles) =
        (cpu.team.threads(), batch * height.div_ceil(side) * width.div_ceil(side));
    let together = (inputs.min(outputs) / 2).clamp(LEAST_TILES, TILES);
    let together = together.min((all_tiles / threads).max(LEAST_TILES));
    let staging = staging_for((op.source, op.sweeps), [height, width], side, together);
    let blocks =
        if staging.units() >= 4 * threads { 1 } else { threads / gcd(threads, staging.units()) };
    let cols = outputs.div_ceil(blocks).next_multiple_of(panel);
    let (blocks, pitch) = (outputs.div_ceil(cols), Block::<f32>::pitch_for(cols));
    // A product takes the place of the plane before its own, which has been used.
    let slot_len = odd_pitch(inputs.max(cols));
    let (tiles, tile_pitch) = (staging.pixels().min(TILES), odd_pitch((planes + 1) * slot_len));
    let [packed, converted] = Gathered::<f32>::buffer_lens(simd);
    let sums_len = side * side * FINISHED_TILES * pitch;
    let lens = [
        staging.len() + LANES,
        tiles * tile_pitch,
        sums_len,
        pitch,
        pitch,
        FINISHED,
        packed,
        converted,
    ];
    let tasks = staging.units() * blocks;
    let slots = cpu.workspace.slots::<f32>(cpu.team.slots_for(tasks), carved_len(&lens))?;
    let rows: [usize; TILES] = std::array::from_fn(|tile| tile * tile_pitch);

    cpu.team.run(tasks, &|task, slot| {
        let [staged, transformed, sums, scales, biases, spare, packed, converted] =
            carve(slots.get(slot), lens);
        let (unit, first) = (staging.unit(task % staging.units()), task / staging.units() * cols);
        let channels = first..outputs.min(first + cols);
        staging.stage(&unit, 0..inputs, staged);
        let work = Work {
            op,
            simd,
            side,
            staging: &staging,
            unit: &unit,
            staged,
            transformed: Block::new(transformed, tile_pitch),
            slot_len,
            affine: op.finish.affine(simd, &channels, [scales, biases]),
            channels: channels.clone(),
            sums: Block::new(sums, pitch),
            spare,
            buffers: [packed, converted],
        };
        let right = |plane: usize| {
            let all = PackedPanels::new(
                simd,
                &weights.get()[plane % planes * plane_len..],
                inputs,
                outputs,
            );
            Right::Packed(all.columns(channels.clone()))
        };
        let count = staging.pixels_of(&unit);
        for tiles in steps(count, count.div_ceil(count.div_ceil(TILES))) {
            dispatch!(simd, transform_inputs::<f32>(&work, tiles.clone()));
            for plane in 0..planes {
                let [products, factors] =
                    [plane, plane + 1].map(|slot| work.transformed.from(0, slot * slot_len));
                let a = Gathered {
                    span: factors.span,
                    rows: &rows[..tiles.len()],
                    steps: &IN_ORDER[..inputs],
                };
                a.multiply(&right(plane), &Target::plain(products, false), Some(&right(plane + 1)));
            }
            work.finish(tiles);
        }
    });
    Ok(())
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// A task: the tiles of one unit, for some output channels.
struct Work<'a> {
    op: &'a Correlation<'a>,
    simd: Simd,
    side: usize,
    staging: &'a Staging,
    unit: &'a Unit,
    staged: Span<'a, f32>,
    /// A row for each tile at hand, with a slot of channels for each plane, and one before them.
    transformed: Block<'a, f32>,
    slot_len: usize,
    channels: Range<usize>,
    affine: Option<[Span<'a, f32>; 2]>,
    /// The outputs of a few tiles side by side, a row for each pixel.
    sums: Block<'a, f32>,
    spare: Span<'a, f32>,
    buffers: [Span<'a, f32>; 2],
}

impl Work<'_> {
    /// The planes of one of the tiles at hand, from that slot on.
    #[inline(always)]
    fn planes(&self, row: usize, slot: usize) -> Square<f32> {
        let (side, len) = (self.side + 2, self.slot_len);
        let slots = &self.transformed.from(row, slot * len).span[..side * side * len];
        Square::listed(slots.as_ptr().cast(), side, len)
    }

    /// The first row of the sums for a line of pixels of one of the tiles that are being finished.
    fn line(&self, tile: usize, row: usize) -> Block<'_, f32> {
        self.sums.from((row * FINISHED_TILES + tile) * self.side, 0)
    }

    /// Turns the products of the tiles at hand into outputs.
    fn finish(&self, tiles: Range<usize>) {
        let (&Self { op, side, unit, .. }, [.., height, width]) = (self, self.op.out.shape);
        let mut first = tiles.start;
        while first < tiles.end {
            let (line, col) = (first / unit.cols.len(), first % unit.cols.len());
            let count = FINISHED_TILES.min(tiles.end - first).min(unit.cols.len() - col);
            let is_finite =
                dispatch!(self.simd, transform_products::<f32>(self, first - tiles.start, count));
            let sample = unit.samples.start + line / unit.rows.len();
            let (top, left) =
                (side * (unit.rows.start + line % unit.rows.len()), side * (unit.cols.start + col));
            for tile in 0..count {
                if side == 4 {
                    let size = [height - top, width - left - tile * side].map(|own| own.min(side));
                    self.restore_zeros(first + tile, tile, size);
                }
                if !is_finite {
                    self.repair(first + tile, tile);
                }
            }
            for row in top..height.min(top + side) {
                let pixels = row * width + left..row * width + width.min(left + count * side);
                let patch = Patch { sample, pixels, channels: self.channels.clone() };
                op.store(self.simd, &patch, &self.line(0, row - top), self.spare);
            }
            first += count;
        }
    }

    /// An output whose inputs are all zero must be exactly its bias. A large tile leaves the rounding errors
    /// of its neighbours there, and a relu behind a bias of zero would then pass gradients at random.
    fn restore_zeros(&self, tile: usize, position: usize, [height, width]: [usize; 2]) {
        let (inputs, staged) = (self.op.source.shape[1], &self.staged[self.staging.origin(tile)..]);
        let is_blank = |row: usize, col: usize| {
            let bits = |part: Span<f32>| part.iter().fold(0, |all, own| all | own.get().to_bits());
            let pixel = &staged[self.staging.offset(row, col)..][..inputs];
            bits(&pixel[..*CHANNELS.start()]) << 1 == 0 && bits(pixel) << 1 == 0
        };
        for row in 0..height {
            for col in 0..width {
                // The middle comes first, since it is no padding.
                if !is_blank(row + 1, col + 1)
                    || !(0..9).all(|tap| is_blank(row + tap / 3, col + tap % 3))
                {
                    continue;
                }
                let sums = &self.line(position, row).from(col, 0).span[..self.channels.len()];
                for (index, sum) in sums.iter().enumerate().filter(|(_, own)| own.get().is_finite())
                {
                    sum.set(self.affine.map_or(0.0, |[_, biases]| biases[index].get()));
                }
            }
        }
    }

    /// Replaces by direct sums those panels of a tile that are not finite. The transforms may have spread
    /// a NaN, made one of two infinities, or overflowed on the way. Unlike tasks, panels do not depend on
    /// the number of threads.
    #[cold]
    fn repair(&self, tile: usize, position: usize) {
        let Self { op, simd, side, staging, .. } = *self;
        let rows: [usize; 4] = std::array::from_fn(|col| staging.offset(0, col));
        for cols in steps(self.channels.len(), PackedPanels::<f32>::width(simd)) {
            let line = |row: usize| self.line(position, row).from(0, cols.start);
            if (0..side).all(|row| line(row).is_finite(simd, side, cols.len())) {
                continue;
            }
            let own = self.channels.start + cols.start..self.channels.start + cols.end;
            for (row, tap) in (0..side).flat_map(|row| (0..9).map(move |tap| (row, tap))) {
                let flipped = if op.is_transposed { 8 - tap } else { tap };
                let weights = op.weights_of_tap(simd, [flipped / 3, flipped % 3]);
                let span =
                    &self.staged[staging.origin(tile) + staging.offset(row + tap / 3, tap % 3)..];
                let affine = self.affine.map(|both| both.map(|vector| &vector[cols.start..]));
                let finishing = (tap == 8).then(|| Finishing {
                    affine,
                    residual: None,
                    rectifies: false,
                    mask: None,
                    out: line(row).matrix(simd, side, Block::<f32>::pitch_for(cols.len())),
                });
                Gathered { span, rows: &rows[..side], steps: &IN_ORDER[..weights.rows] }.multiply(
                    &Right::Plain(weights.block(0..weights.rows, own.clone()), self.buffers),
                    &Target { sums: line(row), adds: tap > 0, finishing },
                    None,
                );
            }
        }
    }
}

/// The staged inputs of a tile. A vector of its last channels may reach past them, into the next pixel.
#[inline(always)]
fn staged_square(
    staging: &Staging,
    staged: Span<f32>,
    tile: usize,
    side: usize,
    channels: usize,
) -> Square<f32> {
    let [down, across] = [staging.offset(1, 0), staging.offset(0, 1)];
    let len = (side - 1) * (down + across) + channels.next_multiple_of(LANES);
    Square { first: staged[staging.origin(tile)..][..len].as_ptr() as *mut f32, down, across }
}

#[inline(always)]
fn transform_inputs<V: Vector<Lane = f32>>(work: &Work, tiles: Range<usize>) {
    let channels = work.op.source.shape[1];
    for (row, tile) in tiles.enumerate() {
        let (from, to) = (
            staged_square(work.staging, work.staged, tile, work.side + 2, channels),
            work.planes(row, 1),
        );
        // SAFETY: both squares were cut from their spans with whole vectors.
        unsafe {
            match work.side {
                2 => transform_channels::<V, 4, 4>(channels, from, inlined!(Small::input), to),
                _ => transform_channels::<V, 6, 6>(channels, from, inlined!(Large::input), to),
            }
        }
    }
}

/// Writes the sums of some tiles, with their scale and bias. Says whether all are finite.
#[inline(always)]
fn transform_products<V: Vector<Lane = f32>>(work: &Work, first: usize, count: usize) -> bool {
    #[inline(always)]
    fn with<V: Vector<Lane = f32>, L: Lines<OUT, IN>, const OUT: usize, const IN: usize>(
        work: &Work,
        first: usize,
        count: usize,
    ) -> bool {
        let (pitch, mut spoilt) = (work.sums.pitch(), V::of(0.0));
        let sums = work.sums.whole(OUT * OUT * FINISHED_TILES).as_ptr() as *mut f32;
        let sums = Square { first: sums, down: OUT * FINISHED_TILES * pitch, across: pitch };
        for (tile, start) in (0..count).flat_map(|tile| {
            (0..work.channels.len()).step_by(V::LANES).map(move |start| (tile, start))
        }) {
            let (from, to) = (
                work.planes(first + tile, 0).shifted(start),
                sums.shifted(tile * OUT * pitch + start),
            );
            let [scale, bias] = match work.affine {
                // SAFETY: each slice is a whole vector.
                Some([scales, biases]) => unsafe {
                    [
                        V::load(scales[start..][..V::LANES].as_ptr().cast()),
                        V::load(biases[start..][..V::LANES].as_ptr().cast()),
                    ]
                },
                None => [V::of(1.0), V::of(-0.0)],
            };
            keep_rounds_apart();
            both_ways(
                #[inline(always)]
                // SAFETY: each slot has whole vectors for the task's channels.
                |row, col| unsafe { V::load(from.at(row, col)) },
                inlined!(L::output),
                #[inline(always)]
                |row, col, sum: V| {
                    let value = sum.mul_add(scale, bias);
                    spoilt = spoilt.or(value * V::of(0.0));
                    // SAFETY: so has each row of the sums.
                    unsafe { value.store(to.at(row, col)) };
                },
            );
        }
        spoilt.sum() == 0.0
    }
    match work.side {
        2 => with::<V, Small, 2, 4>(work, first, count),
        _ => with::<V, Large, 4, 6>(work, first, count),
    }
}
