//! The weight's gradient with large tiles. For each of the 36 planes it is the product of the transformed
//! inputs and the transformed gradients of the outputs, summed over all tiles.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use super::transforms::{Large, Lines, Square, inlined, transform_channels};
use super::{IN_ORDER, TRANSFORM_COST, fits, odd_pitch, staged_square, staging_for};
use crate::base::Result;
use crate::cpu::block::{Block, LANES};
use crate::cpu::conv::staging::{Staging, Sweep};
use crate::cpu::conv::sweep;
use crate::cpu::elementwise::store_gradient;
use crate::cpu::gemm::{Factors, Gathered, Right, Target};
use crate::cpu::images::Images;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Span, Vector, dispatch};
use crate::cpu::strip::Strip;
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, Split};
use crate::memory::View;
use crate::ops::conv::ConvBackward;

const PLANES: usize = 36;
/// The tiles of a unit, and about so many are transformed before their products are taken.
const UNIT_TILES: usize = 32;
const ROUND_TILES: usize = 256;
/// What writing a plane's sum and transforming it costs, in multiplications.
const SUM_COST: usize = 24;

/// Says whether it has written `dweight`. It does not where the direct sums are quicker, or where a
/// result is not finite, which the transforms might have caused.
pub fn weight_gradient(cpu: &mut Cpu, op: &ConvBackward, dweight: &View) -> Result<bool> {
    let (simd, dy) = (cpu.simd, Images::new(cpu.simd, &op.dy));
    let ((x, sweeps), [batch, outputs, height, width]) =
        (sweep(Images::new(simd, &op.x), &op.window), dy.shape);
    let (inputs, all_tiles) = (x.shape[1], batch * height.div_ceil(4) * width.div_ceil(4));
    let pairs = inputs * outputs;
    let per_plane =
        || pairs * (all_tiles + SUM_COST) + 2 * all_tiles * (inputs + outputs) * TRANSFORM_COST;
    let suits = op.math.allows_large_tiles()
        && fits(&sweeps, op.groups, [inputs, outputs])
        && dweight.is_packed();
    let direct_steps = Factors::for_dtype(simd, op.x.dtype()).steps(batch * height * width);
    if !suits || PLANES * per_plane() >= 8 * pairs * direct_steps {
        return Ok(false);
    }

    // Both have the same units, since those follow from the tiles alone.
    let of_x = staging_for((x, sweeps), [height, width], 4, UNIT_TILES);
    let quarters = [Sweep { first: 0, stride: 4, taps: 4, dilation: 1 }; 2];
    let of_dy = Staging::with_pixels(
        dy,
        quarters,
        [height.div_ceil(4), width.div_ceil(4)],
        outputs,
        UNIT_TILES,
    );
    let round_units = (ROUND_TILES / of_x.pixels()).clamp(1, of_x.units());
    let round_units = of_x.units().div_ceil(of_x.units().div_ceil(round_units));
    let [x_pitch, dy_pitch] = [inputs, outputs].map(odd_pitch);
    let round_tiles = round_units * of_x.pixels();
    let plane_lens =
        [round_tiles * x_pitch, round_tiles * dy_pitch, inputs * dy_pitch].map(odd_pitch);
    let shared =
        cpu.shared_workspace.slots::<f32>(1, carved_len(&plane_lens.map(|len| PLANES * len)))?;
    let planes = || carve(shared.get(0), plane_lens.map(|len| PLANES * len));
    let [packed, converted] = Gathered::<f32>::buffer_lens(simd);
    let lens = [of_x.len().max(of_dy.len()).max(2 * 9 * inputs * LANES) + LANES, packed, converted];
    let slots = cpu.workspace.slots::<f32>(cpu.team.threads(), carved_len(&lens))?;
    let tile_offsets = cpu.tables.table::<usize>(round_tiles)?;
    tile_offsets.iter_mut().enumerate().for_each(|(tile, offset)| *offset = tile * x_pitch);
    let is_spoilt = AtomicBool::new(false);

    for units in steps(of_x.units(), round_units) {
        let tiles_before = |end: usize| {
            (units.start..end).map(|unit| of_x.pixels_of(&of_x.unit(unit))).sum::<usize>()
        };
        cpu.team.run(2 * units.len(), &|task, slot| {
            let ([staged, ..], index, is_x) =
                (carve(slots.get(slot), lens), units.start + task / 2, task % 2 == 0);
            let (staging, channels, pitch) =
                if is_x { (&of_x, inputs, x_pitch) } else { (&of_dy, outputs, dy_pitch) };
            let (unit, first) = (staging.unit(index), tiles_before(index));
            staging.stage(&unit, 0..channels, staged);
            let out = Square::listed(planes()[task % 2].as_ptr().cast(), 6, plane_lens[task % 2]);
            let tiles = first..first + staging.pixels_of(&unit);
            assert!(tiles.end <= round_tiles);
            // SAFETY: each plane has a row of that pitch for each of the round's tiles.
            unsafe {
                dispatch!(
                    simd,
                    transform_tiles::<f32>(
                        (staging, staged),
                        is_x,
                        channels,
                        tiles.clone(),
                        (out, pitch)
                    )
                )
            };
        });
        let count = tiles_before(units.end);
        cpu.team.run(PLANES, &|plane, slot| {
            let [_, packed, converted] = carve(slots.get(slot), lens);
            let part =
                |index: usize, plane: usize| &planes()[index][plane % PLANES * plane_lens[index]..];
            let right = |plane: usize| {
                Right::Plain(
                    Block::new(part(1, plane), dy_pitch).matrix(simd, count, outputs),
                    [packed, converted],
                )
            };
            let sums = Block::new(part(2, plane), dy_pitch);
            let left = Gathered {
                span: part(0, plane),
                rows: &IN_ORDER[..inputs],
                steps: &tile_offsets[..count],
            };
            left.multiply(
                &right(plane),
                &Target::plain(sums, units.start > 0),
                Some(&right(plane + 1)),
            );
            if units.end == of_x.units() && !sums.is_finite(simd, inputs, outputs) {
                is_spoilt.store(true, Ordering::Relaxed);
            }
        });
    }
    if is_spoilt.into_inner() {
        return Ok(false);
    }

    let split = Split::new(&cpu.team, outputs.div_ceil(LANES), PLANES * inputs * LANES);
    cpu.team.run(split.tasks, &|task, slot| {
        let [buffer, spare, _] = carve(slots.get(slot), lens);
        let (taps, turned) = buffer.split_at(9 * inputs * LANES);
        for own in split.range(task).map(|index| index * LANES..outputs.min((index + 1) * LANES)) {
            let sums = Square::listed(planes()[2][own.start..].as_ptr().cast(), 6, plane_lens[2]);
            // SAFETY: each plane has a row for each input, with whole vectors, and `taps` has nine.
            unsafe {
                dispatch!(simd, transform_sums::<f32>((sums, dy_pitch), [inputs, own.len()], taps))
            };
            let rows = Matrix::packed(simd, turned, own.len(), 9 * inputs);
            rows.copy_from::<f32>(
                &Block::new(taps, LANES).matrix(simd, 9 * inputs, own.len()).transposed(),
            );
            let all = dweight.reshaped([dweight.count()].into());
            for (output, row) in own.zip(turned.chunks(9 * inputs)) {
                let out =
                    Strip::whole(simd, &all).slice(output * row.len()..(output + 1) * row.len());
                store_gradient(simd, op.mode, row, &out, spare);
            }
        }
    });
    Ok(true)
}

/// Writes the planes of a unit's inputs, or of its outputs' gradients, into those rows.
#[inline(always)]
unsafe fn transform_tiles<V: Vector<Lane = f32>>(
    (staging, staged): (&Staging, Span<f32>),
    is_input: bool,
    channels: usize,
    rows: Range<usize>,
    (out, pitch): (Square<f32>, usize),
) {
    for (tile, row) in rows.enumerate() {
        let from = staged_square(staging, staged, tile, if is_input { 6 } else { 4 }, channels);
        // SAFETY: the caller vouches for the planes.
        unsafe {
            match is_input {
                true => transform_channels::<V, 6, 6>(
                    channels,
                    from,
                    inlined!(Large::input),
                    out.shifted(row * pitch),
                ),
                false => transform_channels::<V, 4, 6>(
                    channels,
                    from,
                    inlined!(Large::output_gradient),
                    out.shifted(row * pitch),
                ),
            }
        }
    }
}

/// From the planes' sums for some output channels to nine rows of [`LANES`] for each input channel.
#[inline(always)]
unsafe fn transform_sums<V: Vector<Lane = f32>>(
    (sums, pitch): (Square<f32>, usize),
    [inputs, outputs]: [usize; 2],
    taps: Span<f32>,
) {
    for (input, rows) in taps.chunks_exact(9 * LANES).take(inputs).enumerate() {
        let to = Square::listed(rows.as_ptr().cast(), 3, LANES);
        // SAFETY: the caller vouches for the planes.
        unsafe {
            transform_channels::<V, 6, 3>(
                outputs,
                sums.shifted(input * pitch),
                inlined!(Large::weight_gradient),
                to,
            )
        };
    }
}
