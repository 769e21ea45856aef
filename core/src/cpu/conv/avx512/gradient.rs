//! The weight's gradient, as a sum of outer products over the pixels, or over Winograd's tiles.
//!
//! A task packs both factors for a chunk of the terms and for its own block of channels, in the second-level
//! cache. It does so between the multiplications of the chunk before.
//! The terms are cut into parts by the shapes alone, and the parts are added in order.

use super::chunk::Terms;
use super::gradient_task::{SUMS, Task, buffer_lens};
use super::{PANEL, takes_tiles};
use crate::base::{Dtype, Layout, Result};
use crate::cpu::conv::staging::Sweep;
use crate::cpu::conv::sweep;
use crate::cpu::elementwise::combine;
use crate::cpu::images::Images;
use crate::cpu::matrix::Dense;
use crate::cpu::strip::{STAGE, Strip};
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, Split, TASK_COST};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::conv::ConvBackward;
use crate::ops::elementwise::BinaryOp;
use crate::ops::matmul::{Epilogue, Gemm, MathMode};

/// The most channels of a block.
const CHANNELS: usize = 640;
/// The terms are only cut until there are so many tasks, and each part has at least so many pixels.
const TASKS: usize = 32;
const PART_PIXELS: usize = 3072;

/// The least channels and pixels for which Winograd's inner product pays.
const INNER_CHANNELS: usize = 256;
const INNER_PIXELS: usize = 1024;
/// With fewer terms, a dense layer's gradient waits for its stores, which the general product does quicker.
const LEAST_DENSE_TERMS: usize = 64;

/// Says whether the convolution is of this kind, and so has got its `dweight`.
pub fn weight_gradient(cpu: &mut Cpu, op: &ConvBackward, dweight: &View) -> Result<bool> {
    let (x, sweeps) = sweep(Images::new(cpu.simd, &op.x), &op.window);
    let dy = Images::new(cpu.simd, &op.dy);
    Ok(op.groups == 1
        && !prefers_inner_product(cpu, op)
        && sum(cpu, [dy, x], sweeps, op.math, (dweight, op.mode))?)
}

/// With many channels, Winograd's inner product is quicker for f32. A stride costs it a copy of the pixels.
fn prefers_inner_product(cpu: &Cpu, op: &ConvBackward) -> bool {
    let (weight, pixels) = (op.weight.shape(), op.dy.count() / op.dy.shape()[1]);
    (op.x.dtype() == Dtype::F32 && op.math != MathMode::Exact && cpu.simd.has_wide_spare_adders())
        && weight[2] * weight[3] == 1
        && weight[0].min(weight[1]) / op.window[0].stride >= INNER_CHANNELS
        && pixels >= INNER_PIXELS
}

/// [`weight_gradient`] for a product that has the form of a dense layer's gradient. Its terms are a row
/// of pixels.
pub fn dense_weight_gradient(cpu: &mut Cpu, op: &Gemm) -> Result<bool> {
    let suits = op.a.dtype() == Dtype::Bf16
        && [&op.a, &op.b, &op.c].iter().all(|view| view.rank() == 2)
        && (op.alpha == 1.0 && [0.0, 1.0].contains(&op.beta))
        && (op.bias.is_none() && matches!(op.epilogue, Epilogue::None))
        && op.depth() >= LEAST_DENSE_TERMS;
    if !suits {
        return Ok(false);
    }
    let factors = [op.a.transposed(), op.b].map(|rows| {
        let (shape, strides) = (rows.shape(), rows.strides());
        let (shape, strides) =
            ([1, shape[1], 1, shape[0]].into(), [0, strides[1], 0, strides[0]].into());
        Images::new(cpu.simd, &rows.part(0, Layout { shape, strides }))
    });
    let sweep = Sweep { first: 0, stride: 1, taps: 1, dilation: 1 };
    let mode = if op.beta == 0.0 { WriteMode::Overwrite } else { WriteMode::Accumulate };
    sum(cpu, factors, [sweep; 2], op.math, (&op.c, mode))
}

/// Says whether it takes these operands.
fn sum(
    cpu: &mut Cpu,
    [dy, x]: [Images; 2],
    sweeps: [Sweep; 2],
    math: MathMode,
    (dweight, mode): (&View, WriteMode),
) -> Result<bool> {
    let (simd, [batch, outputs, height, width]) = (cpu.simd, dy.shape);
    if !simd.has_bf16() || dweight.dtype() != Dtype::F32 || !dweight.is_packed() {
        return Ok(false);
    }
    let Some(pixels) = Terms::of_pixels([&dy, &x], sweeps) else { return Ok(false) };
    let tiles =
        takes_tiles(math, &sweeps, &dy).then(|| Terms::of_tiles([&dy, &x], sweeps)).flatten();

    let (channels, taps) = ([outputs, x.shape[1]], pixels.planes()[1]);
    let block = block_for(channels, tiles.as_ref().unwrap_or(&pixels).planes());
    let mut blocks = [0, 1].map(|side| channels[side].div_ceil(block[side]));
    // With tiles, a part is whole lines of them.
    let lines = if tiles.is_some() { height.div_ceil(2) } else { height * width };
    let parts = (TASKS / (blocks[0] * blocks[1])).min(batch * height * width / PART_PIXELS);
    let parts = 1 << parts.clamp(1, batch * lines).ilog2();
    let first_line = |part: usize| part * batch * lines / parts;
    let first_pixel = |part: usize| match (first_line(part), &tiles) {
        (line, Some(_)) => (line / lines * height + line % lines * 2) * width,
        (pixel, None) => pixel,
    };
    // Smaller blocks change no bit, except where a block gives up its tiles.
    let (panels, threads) = (channels.map(|own| own / PANEL), cpu.team.threads());
    let work = (batch * height * width).saturating_mul(dweight.count());
    let is_even = |tasks: usize| {
        tasks.is_multiple_of(threads) || tasks >= 8 * threads || work / tasks < 64 * TASK_COST
    };
    while tiles.is_none() && !is_even(parts * blocks[0] * blocks[1]) && blocks != panels {
        blocks[usize::from(panels[1] * blocks[0] > panels[0] * blocks[1])] += 1;
    }

    let lens = tiles.iter().fold(buffer_lens(&pixels, block), |lens, tiles| {
        std::array::from_fn(|index| lens[index].max(buffer_lens(tiles, block)[index]))
    });
    let (tasks, count) = (parts * blocks[0] * blocks[1], dweight.count());
    let slots = cpu.workspace.slots::<f32>(cpu.team.slots_for(tasks), carved_len(&lens))?;
    let partials = cpu.shared_workspace.slots::<f32>(parts - 1, count)?;
    let all = Strip::whole(simd, &dweight.reshaped([count].into()));
    let of_part = |part: usize| if part == 0 { all.read(&[]) } else { partials.get(part - 1) };
    cpu.team.run(tasks, &|task, slot| {
        let (part, index) = (task / (tasks / parts), task % (tasks / parts));
        let own = [(0, index / blocks[1]), (1, index % blocks[1])].map(|(side, index)| {
            index * panels[side] / blocks[side]..(index + 1) * panels[side] / blocks[side]
        });
        let out = &of_part(part)[(own[0].start * channels[1] + own[1].start) * PANEL * taps..];
        let task = Task {
            simd,
            block,
            panels: own,
            buffers: carve(slots.get(slot), lens),
            out: Dense { first: out.as_ptr() as *mut f32, pitch: channels[1] * taps },
            adds: part == 0 && mode == WriteMode::Accumulate,
        };
        let [start, end] = [part, part + 1].map(|part| first_line(part) * width.div_ceil(2));
        // SAFETY: the processor has the instructions, the buffers have the lengths that the terms ask
        // for, and `out` is the task's own block.
        unsafe {
            if !tiles.as_ref().is_some_and(|tiles| task.run(tiles, start..end)) {
                task.run(&pixels, first_pixel(part)..first_pixel(part + 1));
            }
        }
    });

    let pieces = if parts > 1 { count.div_ceil(STAGE) } else { 0 };
    let split = Split::new(&cpu.team, pieces, parts * STAGE);
    cpu.team.run(split.tasks, &|task, _| {
        for piece in split.range(task).map(|index| index * STAGE..count.min((index + 1) * STAGE)) {
            let total = &of_part(0)[piece.clone()];
            for part in 1..parts {
                combine(simd, BinaryOp::Add, total, &of_part(part)[piece.clone()], total);
            }
        }
    });
    Ok(true)
}

/// The channels of a task's block of each factor. It halves the factor that costs more to pack.
fn block_for(channels: [usize; 2], planes: [usize; 2]) -> [usize; 2] {
    let evenly = |side: usize, most: usize| {
        channels[side].div_ceil(channels[side].div_ceil(most)).next_multiple_of(PANEL)
    };
    let mut block = [0, 1].map(|side| evenly(side, CHANNELS));
    while planes[1] * block[0] * block[1] > SUMS {
        let is_right = planes[1] * block[1] >= planes[0] * block[0] && block[1] > 2 * PANEL;
        let side = usize::from(is_right || block[0] == PANEL);
        block[side] = evenly(side, (block[side] / 2).next_multiple_of(PANEL));
    }
    block
}
