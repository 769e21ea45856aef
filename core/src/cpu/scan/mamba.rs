//! The selective scan, a chunk at a time.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::block::{Block, Blocks, Panel, Totals};
use super::selective::{Gradients, Steps};
use super::tile::{self, STEPS, Tile, WIDTH};
use crate::base::Result;
use crate::cpu::activation::{activate, derive};
use crate::cpu::{Cpu, Split};
use crate::memory::View;
use crate::ops::WriteMode::Overwrite;
use crate::ops::elementwise::{Derivative, UnaryOp};
use crate::ops::scan::*;

/// The gradient of `a` is summed in f32 over so many chunks, and from then on in f64.
const SUMMED_CHUNKS: usize = 8;

/// Some steps of a block.
#[derive(Clone, Copy)]
struct Chunk<'a> {
    x: Tile<'a>,
    z: Tile<'a>,
    steps: Steps<'a>,
}

impl<'a> Chunk<'a> {
    /// The rows that it takes.
    fn rows(states: usize) -> usize {
        states + 4 * STEPS + 2 * rows_per_state(states)
    }

    /// `grows` is set if a decay is above 1.
    fn new(block: Block, inputs: &MambaInputs, memory: Tile<'a>, grows: &AtomicBool) -> Self {
        let (a, rest) = memory.split_at(inputs.states());
        let (tiles, rest) = rest.split_at(4 * STEPS);
        let [x, z, delta, u] = [0, 1, 2, 3].map(|index| &tiles[index * STEPS..][..STEPS]);
        let (b, c) = rest.as_flattened().split_at(rest.len() / 2 * WIDTH);
        block.load(&inputs.a.transposed(), 0, a);
        if tile::any(a, |rate| rate > 0.0) {
            grows.store(true, Relaxed);
        }
        Self { x, z, steps: Steps { block, a, delta, u, b, c } }
    }

    /// Loads the steps into the start of this memory.
    fn at(&self, inputs: &MambaInputs, steps: Range<usize>) -> Self {
        let Steps { block, a, delta, u, b, c } = self.steps;
        let states = a.len();
        let [x, z, delta, u] = [self.x, self.z, delta, u].map(|tile| &tile[..steps.len()]);
        let [b, c] = [(b, &inputs.b), (c, &inputs.c)].map(|(span, view)| {
            let span = &span[..steps.len() * states];
            Panel::of(block.simd, view, block.sample).load(steps.start, span, states);
            span
        });
        block.load(&inputs.x, steps.start, x);
        block.load(&inputs.z, steps.start, z);
        activate(block.simd, UnaryOp::Softplus, z.as_flattened(), delta.as_flattened());
        tile::multiply(block.simd, delta, x, u);
        Self { x, z, steps: Steps { block, a, delta, u, b, c } }
    }
}

/// That hold a value for each state of each step.
fn rows_per_state(states: usize) -> usize {
    (STEPS * states).div_ceil(WIDTH)
}

/// With the states as rows.
fn turned(state: Option<View>) -> Option<View> {
    state.map(|state| state.transposed())
}

pub fn forward(cpu: &mut Cpu, op: &Mamba) -> Result {
    let (inputs, blocks) = (&op.inputs, Blocks::of(cpu.simd, &op.inputs.x));
    let (states, grows) = (inputs.states(), AtomicBool::new(false));
    let (initial_state, final_state) = (turned(inputs.initial_state), turned(op.final_state));
    let (memory, rows) =
        ((&mut cpu.team, &mut cpu.workspace), [Chunk::rows(states), states, 1, STEPS]);
    blocks.run(memory, 8 + 4 * states, rows, &|block, [staged, h, d, y]| {
        let staged = Chunk::new(block, inputs, staged, &grows);
        block.load(&initial_state, 0, h);
        block.load(&inputs.d, 0, d);
        for index in 0..blocks.chunks() {
            let steps = blocks.steps(index);
            let (chunk, y) = (staged.at(inputs, steps.clone()), &y[..steps.len()]);
            block.prefetch([&inputs.x, &inputs.z], blocks.steps(index + 1));
            block.prefetch([&op.y], steps.clone());
            tile::clear(y);
            chunk.steps.advance(h, Some(y));
            if inputs.d.is_some() {
                tile::add_scaled(block.simd, chunk.x, &d[0], y);
            }
            block.store(y, Overwrite, &op.y, steps.start);
        }
        block.store(h, Overwrite, &final_state, 0);
    })?;
    if grows.into_inner() { Err(growing_mamba_fault()) } else { Ok(()) }
}

/// A pass forward saves the states at the start of each chunk. From those, the pass back computes
/// one chunk's states at a time.
pub fn backward(cpu: &mut Cpu, op: &MambaBackward) -> Result {
    let (inputs, simd, blocks) = (&op.inputs, cpu.simd, Blocks::of(cpu.simd, &op.inputs.x));
    let (states, grows, needs_states) =
        (inputs.states(), AtomicBool::new(false), op.needs_states());
    let [initial_state, dfinal_state, dinitial_state] =
        [inputs.initial_state, op.dfinal_state, op.dinitial_state].map(turned);
    let saved_chunks = if needs_states { blocks.chunks() } else { 0 };
    let learns = needs_states || op.dd.is_some();
    let totals =
        Totals::new(blocks, &mut cpu.shared_workspace, if learns { states + 1 } else { 0 })?;
    // Each block's terms of `db` and of `dc`, chunk after chunk.
    let chunk_len = 2 * STEPS * states;
    let shares = cpu.tables.slots::<f32>(blocks.count(), saved_chunks.saturating_mul(chunk_len))?;
    let slope = Derivative { op: UnaryOp::Softplus, saved: inputs.z, from_output: false };

    let rows =
        [Chunk::rows(states), saved_chunks.saturating_mul(states), states, states, 1, 3 * STEPS];
    let memory = (&mut cpu.team, &mut cpu.workspace);
    blocks.run(memory, 16 + 12 * states, rows, &|block, [staged, saved, dh, da, d, tiles]| {
        let (staged, totals) = (Chunk::new(block, inputs, staged, &grows), totals.cleared(block));
        let state_at = |index: usize| &saved[index * states..][..states];
        for index in 0..saved_chunks {
            let Some(before) = index.checked_sub(1) else {
                block.load(&initial_state, 0, state_at(0));
                continue;
            };
            let chunk = staged.at(inputs, blocks.steps(before));
            block.prefetch([&inputs.x, &inputs.z], blocks.steps(index));
            tile::copy(state_at(before), state_at(index));
            chunk.steps.advance(state_at(index), None);
        }

        tile::clear(da);
        block.load(&dfinal_state, 0, dh);
        block.load(&inputs.d, 0, d);
        for index in (0..blocks.chunks()).rev() {
            let steps = blocks.steps(index);
            let chunk = staged.at(inputs, steps.clone());
            let [dy, du, ddelta] = [0, 1, 2].map(|tile| &tiles[tile * STEPS..][..steps.len()]);
            block.load_upstream(&op.upstream, steps.start, dy, du);
            let before = blocks.steps(index.saturating_sub(1));
            block.prefetch([&inputs.x, &inputs.z, &op.upstream.dy], before);
            block.prefetch(op.dx.iter().chain(&op.dz), steps.clone());
            tile::clear(du);
            if needs_states {
                let shares = &shares.get(block.number)[index * chunk_len..][..chunk_len];
                let (db, dc) = shares.split_at(chunk_len / 2);
                tile::clear(ddelta);
                let gradients = Gradients { dy, dh, du, ddelta, da, db, dc };
                chunk.steps.reverse(state_at(index), &gradients);
                if index.is_multiple_of(SUMMED_CHUNKS) {
                    tile::add_to_totals(simd, da, totals);
                    tile::clear(da);
                }

                let (ddelta, through_u) = (ddelta.as_flattened(), chunk.steps.u.as_flattened());
                tile::multiply(simd, du, chunk.x, chunk.steps.u);
                tile::add(simd, through_u, ddelta);
                derive(simd, &slope, chunk.z.as_flattened(), ddelta, ddelta);
                block.store(ddelta.as_chunks().0, op.mode, &op.dz, steps.start);
            } else {
                chunk.steps.reverse_input(dy, dh, du);
            }
            if op.dd.is_some() {
                tile::add_products(simd, dy, chunk.x, &totals[states]);
            }
            tile::multiply(simd, du, chunk.steps.delta, du);
            if inputs.d.is_some() {
                tile::add_scaled(simd, dy, &d[0], du);
            }
            if op.upstream.rule.is_some() {
                tile::multiply(simd, du, chunk.x, du);
            }
            block.store(du, op.mode, &op.dx, steps.start);
        }
        block.store(dh, op.mode, &dinitial_state, 0);
    })?;
    if grows.into_inner() {
        return Err(growing_mamba_fault());
    }

    totals.finish(&mut cpu.team, op.mode, &[(0, turned(op.da)), (states, op.dd)]);
    let split = Split::new(&cpu.team, blocks.batch * saved_chunks, blocks.per_sample() * chunk_len);
    cpu.team.run(split.tasks, &|task, _| {
        for (sample, index) in split.range(task).map(|at| (at / saved_chunks, at % saved_chunks)) {
            let share = |block: usize| {
                &shares.get(sample * blocks.per_sample() + block)[index * chunk_len..][..chunk_len]
            };
            (1..blocks.per_sample()).for_each(|block| tile::add(simd, share(block), share(0)));
            let steps = blocks.steps(index);
            for (sums, out) in share(0).chunks(chunk_len / 2).zip([&op.db, &op.dc]) {
                if let Some(out) = out {
                    let sums = &sums[..steps.len() * states];
                    Panel::of(simd, out, sample).store(sums, states, op.mode, steps.start);
                }
            }
        }
    });
    Ok(())
}
