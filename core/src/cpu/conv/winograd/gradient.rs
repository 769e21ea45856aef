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
use crate::cpu::elementwise::{combine, store_gradient};
use crate::cpu::gemm::{Factors, Gathered, Right, Target};
use crate::cpu::images::Images;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Span, Vector, dispatch};
use crate::cpu::strip::Strip;
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, Split};
use crate::memory::View;
use crate::ops::conv::ConvBackward;
use crate::ops::elementwise::BinaryOp;

const PLANES: usize = 36;
/// The tiles of a unit, and about so many are transformed before their products are taken.
const UNIT_TILES: usize = 32;
const ROUND_TILES: usize = 256;
/// What writing a plane's sum and transforming it costs, in multiplications.
const SUM_COST: usize = 24;

/// With at most so many sums in a plane, the tiles are cut into parts, each of which one thread takes.
const PART_SUMS: usize = 1536;
/// The least tiles of such a part, and the most parts.
const PART_TILES: usize = 256;
const MAX_PARTS: usize = 32;

/// Runs so many tasks, each of which takes its number and its thread's slot.
type RunTasks<'a> = &'a mut dyn FnMut(usize, &(dyn Fn(usize, usize) + Sync));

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
    let [x_pitch, dy_pitch] = [inputs, outputs].map(odd_pitch);
    // With few channels, moving the transforms between cores would take longer than multiplying them.
    let parts = match inputs * dy_pitch <= PART_SUMS {
        true => 1 << (all_tiles / PART_TILES).clamp(1, MAX_PARTS.min(of_x.units())).ilog2(),
        false => 1,
    };
    let most_tiles = if parts > 1 { 2 * UNIT_TILES } else { ROUND_TILES };
    let round_units = (most_tiles / of_x.pixels()).clamp(1, of_x.units());
    let round_units = of_x.units().div_ceil(of_x.units().div_ceil(round_units));
    let round_tiles = round_units * of_x.pixels();
    let plane_lens =
        [round_tiles * x_pitch, round_tiles * dy_pitch, inputs * dy_pitch].map(odd_pitch);
    let [x_len, dy_len, sums_len] = plane_lens.map(|len| PLANES * len);
    // Each part has its own sums. A single part's transforms are shared, and lie before them.
    let [shared_len, private_len] =
        if parts > 1 { [0, x_len + dy_len] } else { [x_len + dy_len, 0] };
    let shared = cpu.shared_workspace.slots::<f32>(parts, shared_len + sums_len)?;
    let sums_of = |part: usize| &shared.get(part)[shared_len..];
    let [packed, converted] = Gathered::<f32>::buffer_lens(simd);
    let staged_len = of_x.len().max(of_dy.len()).max(2 * 9 * inputs * LANES) + LANES;
    let lens = [staged_len, packed, converted, private_len];
    let slots = cpu.workspace.slots::<f32>(cpu.team.threads(), carved_len(&lens))?;
    let transforms = |slot: usize| {
        let all = if parts > 1 { carve(slots.get(slot), lens)[3] } else { shared.get(0) };
        carve(all, [x_len, dy_len])
    };
    let tile_offsets = cpu.tables.table::<usize>(round_tiles)?;
    tile_offsets.iter_mut().enumerate().for_each(|(tile, offset)| *offset = tile * x_pitch);
    let is_spoilt = AtomicBool::new(false);
    let check = |sums: Span<f32>| {
        if !Block::new(sums, dy_pitch).is_finite(simd, inputs, outputs) {
            is_spoilt.store(true, Ordering::Relaxed);
        }
    };

    let sum_part = |part: usize, run: RunTasks| {
        let [start, end] = [part, part + 1].map(|part| part * of_x.units() / parts);
        for units in steps(end - start, round_units).map(|own| start + own.start..start + own.end) {
            let tiles_before = |end: usize| {
                (units.start..end).map(|unit| of_x.pixels_of(&of_x.unit(unit))).sum::<usize>()
            };
            run(2 * units.len(), &|task, slot| {
                let ([staged, ..], index, is_x) =
                    (carve(slots.get(slot), lens), units.start + task / 2, task % 2 == 0);
                let (staging, channels, pitch) =
                    if is_x { (&of_x, inputs, x_pitch) } else { (&of_dy, outputs, dy_pitch) };
                let (unit, first) = (staging.unit(index), tiles_before(index));
                staging.stage(&unit, 0..channels, staged);
                let planes = transforms(slot)[task % 2];
                let out = Square::listed(planes.as_ptr().cast(), 6, plane_lens[task % 2]);
                let tiles = first..first + staging.pixels_of(&unit);
                assert!(tiles.end <= round_tiles);
                let (source, out) = ((staging, staged), (out, pitch));
                // SAFETY: each plane has a row of that pitch for each of the round's tiles.
                unsafe {
                    dispatch!(
                        simd,
                        transform_tiles::<f32>(source, is_x, channels, tiles.clone(), out)
                    )
                };
            });
            let count = tiles_before(units.end);
            run(PLANES, &|plane, slot| {
                let ([_, packed, converted, _], [of_x, of_dy]) =
                    (carve(slots.get(slot), lens), transforms(slot));
                let right = |plane: usize| {
                    let rows = Block::new(&of_dy[plane % PLANES * plane_lens[1]..], dy_pitch);
                    Right::Plain(rows.matrix(simd, count, outputs), [packed, converted])
                };
                let sums = &sums_of(part)[plane * plane_lens[2]..];
                let left = Gathered {
                    span: &of_x[plane * plane_lens[0]..],
                    rows: &IN_ORDER[..inputs],
                    steps: &tile_offsets[..count],
                };
                let target = Target::plain(Block::new(sums, dy_pitch), units.start > start);
                left.multiply(
                    &right(plane),
                    &target,
                    (parts == 1).then(|| right(plane + 1)).as_ref(),
                );
                if parts == 1 && units.end == end {
                    check(sums);
                }
            });
        }
    };
    if parts == 1 {
        sum_part(0, &mut |count, task| cpu.team.run(count, task));
    } else {
        cpu.team.run(parts, &|part, slot| {
            sum_part(part, &mut |count, task| (0..count).for_each(|index| task(index, slot)));
        });
        cpu.team.run(PLANES, &|plane, _| {
            let of_part =
                |part: usize| &sums_of(part)[plane * plane_lens[2]..][..inputs * dy_pitch];
            let total = of_part(0);
            (1..parts).for_each(|part| combine(simd, BinaryOp::Add, total, of_part(part), total));
            check(total);
        });
    }
    if is_spoilt.into_inner() {
        return Ok(false);
    }

    let split = Split::new(&cpu.team, outputs.div_ceil(LANES), PLANES * inputs * LANES);
    cpu.team.run(split.tasks, &|task, slot| {
        let [buffer, spare, ..] = carve(slots.get(slot), lens);
        let (taps, turned) = buffer.split_at(9 * inputs * LANES);
        for own in split.range(task).map(|index| index * LANES..outputs.min((index + 1) * LANES)) {
            let sums = Square::listed(sums_of(0)[own.start..].as_ptr().cast(), 6, plane_lens[2]);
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
