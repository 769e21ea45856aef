//! The patches of images as the columns of a matrix, and back.

use std::ops::Range;

use crate::base::Result;
use crate::cpu::elementwise::{combine, store_gradient};
use crate::cpu::rows::Rows;
use crate::cpu::simd::Real;
use crate::cpu::{Cpu, for_rows};
use crate::ops::WriteMode;
use crate::ops::conv::{Col2Im, Im2Col};
use crate::ops::elementwise::BinaryOp;
use crate::ops::window::{Slide, slid_shape};

/// The outputs for which a tap lies within the image.
fn outputs_within(slide: &Slide, tap: usize, outputs: usize, size: usize) -> Range<usize> {
    Slide { kernel: outputs, stride: slide.dilation, dilation: slide.stride, ..*slide }
        .taps_within(tap, size)
}

/// The taps, each with its output, that read a position. It tries the taps or the outputs, whichever
/// are fewer.
fn reaching(
    slide: &Slide,
    outputs: usize,
    position: usize,
) -> impl Iterator<Item = (usize, usize)> {
    let (offset, taps, outputs) =
        (position + slide.padding, (slide.kernel, slide.dilation), (outputs, slide.stride));
    let near = |(count, step): (usize, usize), (others, other_step): (usize, usize)| {
        offset.saturating_sub((others - 1) * other_step).div_ceil(step)
            ..count.min(offset / step + 1)
    };
    let by_taps = near(taps, outputs).len() <= near(outputs, taps).len();
    let (tried, found) = if by_taps { (taps, outputs) } else { (outputs, taps) };
    near(tried, found).filter_map(move |index| {
        let rest = offset - index * tried.1;
        let pair = if by_taps { (index, rest / found.1) } else { (rest / found.1, index) };
        rest.is_multiple_of(found.1).then_some(pair)
    })
}

pub fn unfold<T: Real>(cpu: &mut Cpu, op: &Im2Col) -> Result {
    let ([down, across], shape) = (op.window, op.x.shape());
    let (slid, taps) = (slid_shape("x", shape, &op.window, false)?, down.kernel * across.kernel);
    let [x, columns] = [&op.x, &op.columns].map(|view| Rows::last(cpu.simd, view));
    for_rows::<T, 1>(
        &mut cpu.team,
        &mut cpu.workspace,
        (columns.count(), slid[3], slid[2]),
        &|rows, [zeros]| {
            zeros.iter().for_each(|slot| slot.set(T::ZERO));
            for row in rows {
                let (plane, tap_down, tap_across) =
                    (row / taps, row % taps / across.kernel, row % across.kernel);
                let (lines, cols) = (
                    outputs_within(&down, tap_down, slid[2], shape[2]),
                    outputs_within(&across, tap_across, slid[3], shape[3]),
                );
                for line in 0..slid[2] {
                    let out = columns.row(row).slice(line * slid[3]..(line + 1) * slid[3]);
                    let cols = if lines.contains(&line) { cols.clone() } else { 0..0 };
                    for padding in [0..cols.start, cols.end..slid[3]]
                        .into_iter()
                        .filter(|padding| !padding.is_empty())
                    {
                        out.slice(padding.clone()).store_from(&zeros[padding]);
                    }
                    if !cols.is_empty() {
                        let source = x.row(plane * shape[2] + down.position(line, tap_down));
                        out.slice(cols.clone()).copy_from(&source.every(
                            across.position(cols.start, tap_across),
                            across.stride,
                            cols.len(),
                        ));
                    }
                }
            }
        },
    )
}

/// Each row of the images gathers what belongs to it, so that it is written once.
pub fn fold<T: Real>(cpu: &mut Cpu, op: &Col2Im) -> Result {
    let (simd, [down, across], shape) = (cpu.simd, op.window, op.x.shape());
    let (slid, taps) = (slid_shape("x", shape, &op.window, false)?, down.kernel * across.kernel);
    let [x, columns] = [&op.x, &op.columns].map(|view| Rows::last(simd, view));
    for_rows::<T, 2>(&mut cpu.team, &mut cpu.workspace, (x.count(), x.len(), taps), &|rows,
                                                                                      [
        sums,
        buffer,
    ]| {
        for row in rows {
            sums.iter().for_each(|slot| slot.set(T::ZERO));
            let reaching = reaching(&down, slid[2], row % shape[2]).flat_map(|(tap, line)| {
                (tap * across.kernel..(tap + 1) * across.kernel).map(move |tap| (tap, line))
            });
            for (tap, line) in reaching {
                let cols = outputs_within(&across, tap % across.kernel, slid[3], shape[3]);
                if cols.is_empty() {
                    continue;
                }
                let terms = columns
                    .row(row / shape[2] * taps + tap)
                    .slice(line * slid[3] + cols.start..line * slid[3] + cols.end);
                let (terms, sums) =
                    (terms.read(buffer), &sums[across.position(cols.start, tap % across.kernel)..]);
                match across.stride {
                    1 => combine(
                        simd,
                        BinaryOp::Add,
                        &sums[..terms.len()],
                        terms,
                        &sums[..terms.len()],
                    ),
                    step => sums
                        .iter()
                        .step_by(step)
                        .zip(terms)
                        .for_each(|(sum, term)| sum.set(sum.get() + term.get())),
                }
            }
            store_gradient(simd, WriteMode::Accumulate, sums, &x.row(row), buffer);
        }
    })
}
