//! The causal convolution and the token shift. Both see the initial state and the input as one
//! extended sequence, of which step `t` of the output reads `t..t + kernel`.

use super::block::{Block, Blocks, Totals};
use super::tile::{self, STEPS, Tile};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::ops::WriteMode::Overwrite;
use crate::ops::scan::*;

pub fn forward(cpu: &mut Cpu, op: &CausalConv) -> Result {
    let (inputs, blocks) = (&op.inputs, Blocks::of(cpu.simd, &op.inputs.x));
    let (kernel, filters) = (inputs.kernel(), inputs.filters());
    let rows = [filters.saturating_mul(kernel), 1, kernel - 1 + STEPS, STEPS];
    let memory = (&mut cpu.team, &mut cpu.workspace);
    blocks.run(memory, 2 + kernel / 2, rows, &|block, [taps, bias, extended, y]| {
        load_taps(block, inputs, taps);
        block.load(inputs.bias(), 0, bias);
        for chunk in 0..blocks.chunks() {
            let steps = blocks.steps(chunk);
            let y = &y[..steps.len()];
            load_extended(block, inputs, steps.start, &extended[..kernel - 1 + y.len()]);
            block.prefetch([&inputs.x], blocks.steps(chunk + 1));
            for (filter, taps) in taps.chunks(kernel).enumerate() {
                y.chunks(1).for_each(|row| tile::copy(bias, row));
                for (tap, weights) in taps.iter().enumerate() {
                    tile::add_scaled(block.simd, &extended[tap..], weights, y);
                }
                block.store(y, Overwrite, &inputs.part(&op.y, filter), steps.start);
            }
        }
        let last = blocks.steps(blocks.chunks() - 1).len();
        block.store(&extended[last..][..kernel - 1], Overwrite, &op.final_state, 0);
    })
}

/// From the last chunk to the first. The gradient of the steps before a chunk is not complete, and
/// is carried into the chunk before, as that of a state would be.
pub fn backward(cpu: &mut Cpu, op: &CausalConvBackward) -> Result {
    let (inputs, simd, blocks) = (&op.inputs, cpu.simd, Blocks::of(cpu.simd, &op.inputs.x));
    let (kernel, past) = (inputs.kernel(), inputs.kernel() - 1);
    let all_taps = inputs.filters().saturating_mul(kernel);
    let learns = op.dweight.or(op.dbias).is_some();
    let totals = Totals::new(
        blocks,
        &mut cpu.shared_workspace,
        if learns { all_taps.saturating_add(1) } else { 0 },
    )?;
    let rows = [all_taps, past + STEPS, past + STEPS, STEPS, STEPS];
    let memory = (&mut cpu.team, &mut cpu.workspace);
    blocks.run(memory, 4 + kernel, rows, &|block, [taps, extended, dextended, dy, spare]| {
        let totals = totals.cleared(block);
        load_taps(block, inputs, taps);
        block.load(&op.dfinal_state, 0, &dextended[..past]);
        for chunk in (0..blocks.chunks()).rev() {
            let steps = blocks.steps(chunk);
            let (count, dy, spare) = (steps.len(), &dy[..steps.len()], &spare[..steps.len()]);
            tile::copy(&dextended[..past], &dextended[count..][..past]);
            tile::clear(&dextended[..count]);
            if learns || op.upstream.rule.is_some() {
                load_extended(block, inputs, steps.start, &extended[..past + count]);
            }
            for (filter, taps) in taps.chunks(kernel).enumerate() {
                let upstream = upstream_of(op, filter);
                block.load_upstream(&upstream, steps.start, dy, spare);
                block.prefetch([&upstream.dy, &inputs.x], blocks.steps(chunk.saturating_sub(1)));
                for (tap, weights) in taps.iter().enumerate() {
                    tile::add_scaled(simd, dy, weights, &dextended[tap..]);
                    if learns {
                        tile::add_products(
                            simd,
                            dy,
                            &extended[tap..],
                            &totals[filter * kernel + tap],
                        );
                    }
                }
            }
            if op.dbias.is_some() {
                spare.as_flattened().iter().for_each(|slot| slot.set(1.0));
                tile::add_products(simd, dy, spare, &totals[all_taps]);
            }
            let dx = &dextended[past..][..count];
            if op.upstream.rule.is_some() {
                tile::multiply(simd, dx, &extended[past..][..count], dx);
            }
            block.store(dx, op.mode, &op.dx, steps.start);
        }
        block.store(&dextended[..past], op.mode, &op.dinitial_state, 0);
        if let Taps::Mixes(_) = inputs.taps {
            for (dmu, [before, now]) in totals.iter().zip(totals.as_chunks().0) {
                (dmu.iter().zip(before).zip(now))
                    .for_each(|((dmu, before), now)| dmu.set(now.get() - before.get()));
            }
        }
    })?;
    let is_mixes = matches!(inputs.taps, Taps::Mixes(_));
    let dweight = op.dweight.map(|view| if is_mixes { view } else { view.transposed() });
    totals.finish(&mut cpu.team, op.mode, &[(0, dweight), (all_taps, op.dbias)]);
    Ok(())
}

fn upstream_of(op: &CausalConvBackward, filter: usize) -> Upstream {
    let rule =
        op.upstream.rule.map(|rule| EpsilonRule { y: op.inputs.part(&rule.y, filter), ..rule });
    Upstream { dy: op.inputs.part(&op.upstream.dy, filter), rule }
}

/// A row for each tap of each filter.
fn load_taps(block: Block, inputs: &ConvInputs, taps: Tile) {
    match &inputs.taps {
        Taps::Weights { weight, .. } => block.load(&weight.transposed(), 0, taps),
        Taps::Mixes(mu) => {
            for (mix, pair) in taps.chunks(2).enumerate() {
                block.load(mu, mix, &pair[1..]);
                pair[0].iter().zip(&pair[1]).for_each(|(rest, mu)| rest.set(1.0 - mu.get()));
            }
        }
    }
}

fn load_extended(block: Block, inputs: &ConvInputs, first: usize, tile: Tile) {
    let past = inputs.kernel() - 1;
    let (before, within) = tile.split_at(past.saturating_sub(first));
    block.load(&inputs.initial_state, first, before);
    block.load(&inputs.x, first.saturating_sub(past), within);
}
