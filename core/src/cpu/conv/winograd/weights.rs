//! Transforms a weight into a packed matrix for each plane.

use std::ops::Range;

use super::transforms::{Large, Lines, Small, Square, both_ways, inlined, transform_channels};
use crate::base::{Dtype, Result};
use crate::cpu::block::{Block, LANES};
use crate::cpu::conv::correlate::Correlation;
use crate::cpu::conv::packing::Shared;
use crate::cpu::conv::weight_lanes::WeightLanes;
use crate::cpu::gemm::{PackedPanels, PlainStep};
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::bf16::{Level, Pairs, finish_streaming, stream};
use crate::cpu::simd::{Isa, SimdLevel, Span, Vector, dispatch, keep_rounds_apart};
use crate::cpu::{Cpu, Split};

/// So many input channels of a weight are transformed together, in the first-level cache.
const TRANSFORMED_INPUTS: usize = 16;
/// A transform of so many elements is quicker to write past the caches, which spares reading its old
/// contents.
const STREAMED_ELEMENTS: usize = 2 << 20;

/// The planes for tiles of that side, which lie `plane_len` elements apart.
pub fn transformed<'a>(
    cpu: &mut Cpu,
    op: &Correlation,
    side: usize,
    plane_len: usize,
) -> Result<Span<'a, f32>> {
    let (len, width) = ((side + 2).pow(2) * plane_len, PackedPanels::<f32>::width(cpu.simd));
    let (inputs, outputs) = (op.source.shape[1], op.out.shape[1]);
    let streams = cpu.simd.level() == SimdLevel::Avx512
        && op.weight.dtype == Dtype::F32
        && (side == 4 && len >= STREAMED_ELEMENTS)
        && outputs.is_multiple_of(width);
    if !streams {
        return op.packed_form(cpu, (side, len), &|cpu, matrix, span| {
            transform_weights(cpu, (matrix, op.is_transposed), side, (Shared::new(span), plane_len))
        });
    }
    op.kept_form(cpu, side, len, &|cpu, span| {
        let (weight, all) = (WeightLanes::new(op, 0), Shared::new(span));
        let split = Split::new(&cpu.team, outputs / width, 64 * inputs * width);
        cpu.team.run(split.tasks, &|task, _| {
            for first in split.range(task).map(|panel| panel * width) {
                let out = Square::listed(all.get()[first * inputs..].as_ptr().cast(), 6, plane_len);
                Level::enter(
                    // SAFETY: the processor has AVX-512, and each plane has this panel.
                    #[inline(always)]
                    || unsafe { stream_panel(op, &weight, first..first + width, out) },
                );
            }
        });
        Ok(())
    })
}

/// Writes one panel of each plane of the large tile, straight from the weight.
#[inline(always)]
unsafe fn stream_panel(
    op: &Correlation,
    weight: &WeightLanes,
    outputs: Range<usize>,
    mut out: Square<f32>,
) {
    /// So many vectors of a plane are written together, which memory takes quicker.
    const RUN: usize = 4;
    let (mut taps, flipped) = ([Pairs::of(0.0); LANES], if op.is_transposed { 8 } else { 0 });
    let (mut planes, vectors) = ([[Pairs::of(0.0); RUN + 1]; 36], outputs.len() / LANES);
    // SAFETY: the caller vouches for the instructions and the panel, whose vectors are aligned.
    unsafe {
        for run in steps(op.source.shape[1] * vectors, RUN) {
            for (place, vector) in run.clone().enumerate() {
                let first = outputs.start + vector % vectors * LANES;
                weight.gather::<PlainStep>(vector / vectors, first..first + LANES, 0..9, &mut taps);
                both_ways(
                    #[inline(always)]
                    |row, col| taps[(3 * row + col).abs_diff(flipped)],
                    inlined!(Large::weight),
                    #[inline(always)]
                    |row, col, value| planes[6 * row + col][place % RUN] = value,
                );
            }
            for (plane, values) in planes.iter().enumerate() {
                for (place, &value) in values[..run.len()].iter().enumerate() {
                    keep_rounds_apart();
                    stream(value, out.at(0, plane).add(place * LANES));
                }
            }
            out = out.shifted(run.len() * LANES);
        }
        finish_streaming();
    }
}

/// From nine rows for each input channel to a packed matrix for each plane.
fn transform_weights(
    cpu: &mut Cpu,
    (matrix, is_flipped): (&Matrix, bool),
    side: usize,
    (all, plane_len): (Shared<f32>, usize),
) {
    #[inline(always)]
    fn transform<V: Vector<Lane = f32>>(
        side: usize,
        taps: &Block<f32>,
        is_flipped: bool,
        out: Square<f32>,
    ) {
        let (width, mut from) =
            (taps.pitch(), Square::listed(taps.span.as_ptr().cast::<f32>(), 3, taps.pitch()));
        if is_flipped {
            from = Square {
                first: from.at(2, 2),
                down: from.down.wrapping_neg(),
                across: from.across.wrapping_neg(),
            };
        }
        for input in 0..taps.span.len() / (9 * width) {
            let (from, to) = (from.shifted(9 * input * width), out.shifted(input * width));
            // SAFETY: the block has nine rows for this input, and each plane's panel has one.
            unsafe {
                match side {
                    2 => transform_channels::<V, 3, 4>(width, from, inlined!(Small::weight), to),
                    _ => transform_channels::<V, 3, 6>(width, from, inlined!(Large::weight), to),
                }
            }
        }
    }
    let (simd, inputs, width) = (cpu.simd, matrix.rows / 9, PackedPanels::<f32>::width(cpu.simd));
    let split = Split::new(&cpu.team, matrix.cols.div_ceil(width), 64 * inputs * width);
    assert!(all.get().len() == (side + 2).pow(2) * plane_len);
    cpu.team.run(split.tasks, &|task, _| {
        let buffer = [const { std::cell::Cell::new(0.0) }; 9 * TRANSFORMED_INPUTS * 4 * LANES];
        for cols in
            split.range(task).map(|panel| panel * width..matrix.cols.min((panel + 1) * width))
        {
            let panel = PackedPanels::new(simd, all.get(), inputs, matrix.cols)
                .columns(cols.clone())
                .rows();
            for own in steps(inputs, TRANSFORMED_INPUTS) {
                let taps = PackedPanels::new(simd, &buffer[..], 9 * own.len(), cols.len());
                taps.fill(&matrix.block(9 * own.start..9 * own.end, cols.clone()));
                let out = Square::listed(
                    panel.from(own.start, 0).span.as_ptr().cast(),
                    side + 2,
                    plane_len,
                );
                dispatch!(simd, transform::<f32>(side, &taps.rows(), is_flipped, out));
            }
        }
    });
}
