//! The gradients of the weight and the bias. The units are cut into parts by their number alone,
//! each part is summed apart, and the parts are then added.

use super::staging::Staging;
use super::{depthwise, sweep};
use crate::base::Result;
use crate::cpu::block::Block;
use crate::cpu::columns::{COLUMNS, sum_down};
use crate::cpu::elementwise::{combine, store_gradient};
use crate::cpu::gemm::{Factors, Gathered, PackedPanels, Right, Target, as_f32};
use crate::cpu::images::Images;
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Real, Simd, Span, Vector, dispatch, each_part, sum_rows};
use crate::cpu::strip::{Stage, Strip};
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, Split};
use crate::memory::View;
use crate::ops::conv::ConvBackward;
use crate::ops::elementwise::BinaryOp;

/// The rows of a task's sums, which are channels times taps.
const ROWS: usize = 288;
const MAX_PARTS: usize = 64;
/// Of the sums of all parts together, unless one part alone has more.
const MAX_SUMS: usize = 1 << 20;

pub fn gradients<T: Real>(cpu: &mut Cpu, op: &ConvBackward, dweight: Option<View>) -> Result {
    if dweight.or(op.dbias).is_none() {
        return Ok(());
    }
    let (simd, dy) = (cpu.simd, Images::new(cpu.simd, &op.dy));
    let ([batch, channels, height, width], (x, sweeps)) =
        (dy.shape, sweep(Images::new(simd, &op.x), &op.window));
    let (inputs, taps) = (op.weight.shape()[1], sweeps[0].taps * sweeps[1].taps);
    let is_depthwise = inputs == 1 && channels == op.groups && op.groups > 1;
    let (groups, outputs) =
        if is_depthwise { (1, channels) } else { (op.groups, channels / op.groups) };
    let cols = outputs.min(if is_depthwise { depthwise::CHANNELS } else { COLUMNS });
    let together = (ROWS / taps).clamp(1, inputs);
    let staging = (batch > 0).then(|| {
        Staging::new(x, sweeps, [height, width], if is_depthwise { cols } else { together })
    });
    let units = staging.as_ref().map_or(0, Staging::units);

    // For each part and block of columns: a row for each input channel and tap, and the bias's.
    let (rows, pitch) =
        (if dweight.is_some() { inputs * taps } else { 0 }, Block::<T>::pitch_for(cols));
    let (col_blocks, row_blocks) = (outputs.div_ceil(cols), rows.div_ceil(together * taps).max(1));
    let (blocks, block_len) = (groups * col_blocks, (rows + 1) * pitch);
    let parts = units.min((MAX_SUMS / (blocks * block_len)).clamp(1, MAX_PARTS));
    let partials = cpu.shared_workspace.slots::<T>(parts * blocks, block_len)?;
    let out_channels = |block: usize| {
        let (first, start) = (block / col_blocks * outputs, block % col_blocks * cols);
        first + start..first + outputs.min(start + cols)
    };

    if let Some(staging) = &staging {
        let (tasks, [packed, converted]) =
            (parts * blocks * row_blocks, Gathered::<T>::buffer_lens(simd));
        // With pairs of bf16, a step takes two neighbouring outputs.
        let takes_pairs = Factors::for_dtype(simd, dy.dtype()) == Factors::Bf16Pairs
            && rows > 0
            && !is_depthwise
            && staging.has_even_rows();
        let paired = if takes_pairs { staging.pixels() / 2 * pitch } else { 0 };
        let lens = [staging.len(), staging.pixels() * cols, packed.max(paired), converted];
        let slots = cpu.workspace.slots::<T>(cpu.team.slots_for(tasks), carved_len(&lens))?;
        let [pixels, offsets] = staging.tables(&mut cpu.tables, false)?;
        let even_pixels = cpu.outer_workspace.table::<usize>(pixels.len() / 2)?;
        even_pixels.iter_mut().zip(pixels.iter().step_by(2)).for_each(|(slot, &own)| *slot = own);
        cpu.team.run(tasks, &|task, slot| {
            let [staged, gradients, packed, unpacked] = carve(slots.get(slot), lens);
            let (part, block, first) = (
                task / row_blocks / blocks,
                task / row_blocks % blocks,
                task % row_blocks * together,
            );
            let (own, channels) = (first..inputs.min(first + together), out_channels(block));
            let whole = Block::new(partials.get(part * blocks + block), pitch);
            let (sums, offsets) =
                (whole.from(rows.min(own.start * taps), 0), &offsets[..rows.min(own.len() * taps)]);
            let biases = (first == 0 && op.dbias.is_some()).then(|| whole.from(rows, 0));
            sums.clear(offsets.len());
            biases.iter().for_each(|biases| biases.clear(1));

            for unit in
                (part * units / parts..(part + 1) * units / parts).map(|index| staging.unit(index))
            {
                let (count, buffer) = (staging.pixels_of(&unit), gradients);
                let mut gradients = Block::new(buffer, channels.len());
                let first_patch =
                    staging.patches(&unit, channels.clone()).next().filter(|_| takes_pairs);
                let in_bf16 =
                    first_patch.and_then(|(_, own)| dy.evenly_spaced(&own, unit.samples.len()));
                let is_widened = in_bf16.is_none() || biases.is_some();
                for (row, patch) in staging.patches(&unit, channels.clone()).filter(|_| is_widened)
                {
                    match unit.samples.len() {
                        1 => gradients = dy.read(&patch, buffer),
                        _ => dy.load(&patch, &gradients.from(row, 0)),
                    }
                }
                biases.iter().for_each(|biases| {
                    add_columns(simd, &gradients, count, biases.row(0, channels.len()))
                });
                let patches = Gathered { span: staged, rows: offsets, steps: &pixels[..count] };
                if rows > 0 && is_depthwise {
                    staging.stage(&unit, channels.clone(), staged);
                    depthwise::add_weight_gradient(
                        simd,
                        &patches,
                        &gradients,
                        channels.len(),
                        &sums,
                    );
                } else if rows > 0 {
                    let first = block / col_blocks * inputs;
                    staging.stage(&unit, first + own.start..first + own.end, staged);
                    let (patches, right) = match in_bf16 {
                        Some(matrix) => {
                            staging.join_outputs(simd, as_f32(staged));
                            let panels = PackedPanels::new(simd, packed, count / 2, channels.len())
                                .holding(Factors::Bf16Pairs);
                            panels.fill(&matrix);
                            (
                                Gathered { steps: &even_pixels[..count / 2], ..patches },
                                Right::Packed(panels),
                            )
                        }
                        None => {
                            let matrix = gradients.matrix(simd, count, channels.len());
                            (patches, Right::Plain(matrix, [packed, unpacked]))
                        }
                    };
                    patches.multiply(&right, &Target::plain(sums, true), None);
                }
            }
        });
    }

    let dweight = dweight.map(|view| Rows::new(simd, &view, 0));
    let count = blocks * (rows + 1);
    let split = Split::new(&cpu.team, count, (parts + 4) * cols);
    cpu.team.run(split.tasks, &|task, _| {
        for (block, row) in split.range(task).map(|index| (index / (rows + 1), index % (rows + 1)))
        {
            let out = if row < rows {
                dweight.as_ref().map(|rows| rows.row(row))
            } else {
                op.dbias.map(|view| Strip::whole(simd, &view))
            };
            let Some(out) = out.map(|out| out.slice(out_channels(block))) else { continue };
            let total = sum_down::<T>(parts, &|part, total| {
                let total = &total[..out.len()];
                combine(
                    simd,
                    BinaryOp::Add,
                    total,
                    &partials.get(part * blocks + block)[row * pitch..][..out.len()],
                    total,
                );
            });
            store_gradient(simd, op.mode, &total[..out.len()], &out, Stage::new().span());
        }
    });
    Ok(())
}

fn add_columns<T: Real>(simd: Simd, block: &Block<T>, rows: usize, totals: Span<T>) {
    #[inline(always)]
    fn with<V: Vector>(block: &Block<V::Lane>, rows: usize, totals: Span<V::Lane>) {
        each_part::<V>(
            totals.len(),
            #[inline(always)]
            |part| {
                let total = sum_rows(
                    rows,
                    #[inline(always)]
                    |row| part.load::<V>(block.row(row, totals.len())),
                );
                part.store(totals, total + part.load(totals));
            },
        );
    }
    dispatch!(simd, with::<T>(block, rows, totals));
}
