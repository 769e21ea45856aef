//! One kernel goes forward, and notes each step's weights, so that the way back needs no exponential.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::block::{Block, Blocks, Totals};
use super::tile::{self, STEPS, Tile, columns, load, store};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::activation::{activate, derive};
use crate::cpu::simd::{Vector, dispatch, math};
use crate::ops::WriteMode::Overwrite;
use crate::ops::elementwise::{Derivative, UnaryOp};
use crate::ops::scan::*;

/// The numerator, the denominator and their exponent.
const STATE_ROWS: usize = 3;

/// Some steps of a block.
struct Chunk<'a> {
    block: Block,
    /// `w` and `u`.
    parameters: Tile<'a>,
    k: Tile<'a>,
    v: Tile<'a>,
    wkv: Tile<'a>,
    /// The state before each step.
    numerator: Tile<'a>,
    denominator: Tile<'a>,
    /// The weights of the state and of `v`: in `wkv`, and in the next state.
    read_past: Tile<'a>,
    read_present: Tile<'a>,
    keep_past: Tile<'a>,
    keep_present: Tile<'a>,
}

const CHUNK_ROWS: usize = 2 + 9 * STEPS;

impl<'a> Chunk<'a> {
    /// `grows` is set if a decay is above 1.
    fn prepare(block: Block, inputs: &RwkvInputs, memory: Tile, grows: &AtomicBool) {
        block.load(&inputs.w, 0, &memory[..1]);
        block.load(&inputs.u, 0, &memory[1..2]);
        if tile::any(&memory[..1], |w| w < 0.0) {
            grows.store(true, Relaxed);
        }
    }

    /// Moves `state` to the end of the steps, in memory that was prepared.
    #[inline(never)]
    fn run(
        block: Block,
        inputs: &RwkvInputs,
        memory: Tile<'a>,
        steps: Range<usize>,
        state: Tile,
    ) -> Self {
        let (parameters, tiles) = memory.split_at(2);
        let [k, v, wkv, numerator, denominator, read_past, read_present, keep_past, keep_present] =
            std::array::from_fn(|index| &tiles[index * STEPS..][..steps.len()]);
        block.load(&inputs.k, steps.start, k);
        block.load(&inputs.v, steps.start, v);
        let chunk = Self {
            block,
            parameters,
            k,
            v,
            wkv,
            numerator,
            denominator,
            read_past,
            read_present,
            keep_past,
            keep_present,
        };
        dispatch!(block.simd, advance::<f32>(&chunk, state));
        chunk
    }
}

/// Where nothing has been seen, the exponent must not outweigh any key.
fn set_empty_exponents(state: Tile, exponent: f32) {
    for (denominator, slot) in state[1].iter().zip(&state[2]) {
        slot.set(if denominator.get() == 0.0 { exponent } else { slot.get() });
    }
}

fn load_state(block: Block, inputs: &RwkvInputs, state: Tile) {
    block.load(&inputs.initial_state, 0, state);
    set_empty_exponents(state, f32::MIN);
}

pub fn forward(cpu: &mut Cpu, op: &Rwkv) -> Result {
    let (inputs, blocks) = (&op.inputs, Blocks::of(cpu.simd, &op.inputs.k));
    let (memory, grows) = ((&mut cpu.team, &mut cpu.workspace), AtomicBool::new(false));
    blocks.run(memory, 20, [CHUNK_ROWS, STATE_ROWS], &|block, [staged, state]| {
        Chunk::prepare(block, inputs, staged, &grows);
        load_state(block, inputs, state);
        for index in 0..blocks.chunks() {
            let steps = blocks.steps(index);
            block.prefetch(inputs.r.iter().chain([&inputs.k, &inputs.v]), blocks.steps(index + 1));
            let Chunk { k: gate, wkv, .. } =
                Chunk::run(block, inputs, staged, steps.clone(), state);
            if let Some(r) = &inputs.r {
                block.load(r, steps.start, gate);
                activate(block.simd, UnaryOp::Sigmoid, gate.as_flattened(), gate.as_flattened());
                tile::multiply(block.simd, wkv, gate, wkv);
            }
            block.store(wkv, Overwrite, &op.y, steps.start);
        }
        set_empty_exponents(state, 0.0);
        block.store(state, Overwrite, &op.final_state, 0);
    })?;
    if grows.into_inner() { Err(growing_rwkv_fault()) } else { Ok(()) }
}

/// A pass forward saves the state at the start of each chunk, which the pass back computes again.
pub fn backward(cpu: &mut Cpu, op: &RwkvBackward) -> Result {
    let (inputs, simd, blocks) = (&op.inputs, cpu.simd, Blocks::of(cpu.simd, &op.inputs.k));
    let (totals, grows) =
        (Totals::new(blocks, &mut cpu.shared_workspace, 2)?, AtomicBool::new(false));
    let slope = Derivative { op: UnaryOp::Sigmoid, saved: inputs.k, from_output: false };
    let rows = [CHUNK_ROWS, blocks.chunks().saturating_mul(STATE_ROWS), 2, 2, STEPS, STEPS];
    let memory = (&mut cpu.team, &mut cpu.workspace);
    blocks.run(memory, 50, rows, &|block, [staged, saved, dstate, dparameters, dy, spare]| {
        let totals = totals.cleared(block);
        let state_at = |index: usize| &saved[index * STATE_ROWS..][..STATE_ROWS];
        Chunk::prepare(block, inputs, staged, &grows);
        load_state(block, inputs, state_at(0));
        for index in 1..blocks.chunks() {
            block.prefetch([&inputs.k, &inputs.v], blocks.steps(index));
            tile::copy(state_at(index - 1), state_at(index));
            Chunk::run(block, inputs, staged, blocks.steps(index - 1), state_at(index));
        }

        block.load(&op.dfinal_state, 0, dstate);
        for index in (0..blocks.chunks()).rev() {
            let (steps, before) = (blocks.steps(index), blocks.steps(index.saturating_sub(1)));
            block.prefetch(inputs.r.iter().chain([&inputs.k, &inputs.v, &op.upstream.dy]), before);
            let chunk = Chunk::run(block, inputs, staged, steps.clone(), state_at(index));
            let (dy, spare, r) = (&dy[..steps.len()], &spare[..steps.len()], chunk.k);
            block.load_upstream(&op.upstream, steps.start, dy, spare);
            if let Some(view) = &inputs.r {
                block.load(view, steps.start, r);
                if op.dr.is_some() {
                    tile::multiply(simd, dy, chunk.wkv, spare);
                    derive(
                        simd,
                        &slope,
                        r.as_flattened(),
                        spare.as_flattened(),
                        spare.as_flattened(),
                    );
                    block.store(spare, op.mode, &op.dr, steps.start);
                }
                activate(simd, UnaryOp::Sigmoid, r.as_flattened(), r.as_flattened());
                tile::multiply(simd, dy, r, dy);
            }
            let (dk, dv) = (chunk.k, spare);
            dispatch!(simd, reverse::<f32>(&chunk, dy, dstate, [dk, dv, dparameters]));
            tile::add_to_totals(simd, dparameters, totals);
            if op.upstream.rule.is_some() {
                tile::multiply(simd, dv, chunk.v, dv);
            }
            block.store(dk, op.mode, &op.dk, steps.start);
            block.store(dv, op.mode, &op.dv, steps.start);
        }
        block.store(dstate, op.mode, &op.dinitial_state, 0);
    })?;
    if grows.into_inner() {
        return Err(growing_rwkv_fault());
    }
    totals.finish(&mut cpu.team, op.mode, &[(0, op.dw), (1, op.du)]);
    Ok(())
}

#[inline(always)]
fn advance<V: Vector<Lane = f32>>(chunk: &Chunk, state: Tile) {
    let (zero, one) = (V::Wide::of(0.0), V::Wide::of(1.0));
    for column in columns::<V::Wide>(chunk.block.width) {
        let get = load::<V::Wide>;
        let (w, u) = (get(&chunk.parameters[0], column), get(&chunk.parameters[1], column));
        let (mut numerator, mut denominator) = (get(&state[0], column), get(&state[1], column));
        let mut exponent = get(&state[2], column);
        for t in 0..chunk.k.len() {
            let (k, v) = (get(&chunk.k[t], column), get(&chunk.v[t], column));
            let lead = (exponent - k) - u;
            let (lesser, trails) = (math::decay(lead), lead.less(zero));
            let (past, present) =
                (Vector::select(trails, lesser, one), Vector::select(trails, one, lesser));
            let scale = one / denominator.mul_add(past, present);
            let (past, present) = (past * scale, present * scale);
            store(&chunk.wkv[t], column, numerator.mul_add(past, present * v));
            store(&chunk.read_past[t], column, past);
            store(&chunk.read_present[t], column, present);
            store(&chunk.numerator[t], column, numerator);
            store(&chunk.denominator[t], column, denominator);

            // The weight of the past makes up for the rounding of the new exponent.
            let next = (exponent - w).floored(k).floored(V::Wide::of(f32::MIN.into()));
            let past = math::exp_of_negative(((exponent - next) - w).capped(one));
            let present = math::exp_of_negative(k - next);
            store(&chunk.keep_past[t], column, past);
            store(&chunk.keep_present[t], column, present);
            numerator = numerator.mul_add(past, present * v);
            denominator = denominator.mul_add(past, present);
            exponent = next;
        }
        store(&state[0], column, numerator);
        store(&state[1], column, denominator);
        store(&state[2], column, exponent);
    }
}

/// Takes `dstate` from the end of the chunk to its start.
#[inline(always)]
fn reverse<V: Vector<Lane = f32>>(
    chunk: &Chunk,
    dwkv: Tile,
    dstate: Tile,
    [dk, dv, dparameters]: [Tile; 3],
) {
    for column in columns::<V::Wide>(chunk.block.width) {
        let get = load::<V::Wide>;
        let (mut dnumerator, mut ddenominator) = (get(&dstate[0], column), get(&dstate[1], column));
        let (mut dw, mut du) = (V::Wide::of(0.0), V::Wide::of(0.0));
        for t in (0..dwkv.len()).rev() {
            let (v, wkv, dwkv) =
                (get(&chunk.v[t], column), get(&chunk.wkv[t], column), get(&dwkv[t], column));
            let (read, kept) =
                (dwkv * get(&chunk.read_present[t], column), get(&chunk.keep_present[t], column));
            let dbonus = read * (v - wkv);
            du = du + dbonus;
            store(&dv[t], column, dnumerator.mul_add(kept, read));
            store(&dk[t], column, dnumerator.mul_add(v, ddenominator).mul_add(kept, dbonus));

            let (read, kept) =
                (dwkv * get(&chunk.read_past[t], column), get(&chunk.keep_past[t], column));
            (dnumerator, ddenominator) = (dnumerator * kept, ddenominator * kept);
            let (numerator, denominator) =
                (get(&chunk.numerator[t], column), get(&chunk.denominator[t], column));
            dw = dw - dnumerator.mul_add(numerator, ddenominator * denominator);
            (dnumerator, ddenominator) = (dnumerator + read, ddenominator - read * wkv);
        }
        store(&dstate[0], column, dnumerator);
        store(&dstate[1], column, ddenominator);
        store(&dparameters[0], column, dw);
        store(&dparameters[1], column, du);
    }
}
