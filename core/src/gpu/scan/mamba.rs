use bytemuck::{Pod, Zeroable};

use super::{Grid, Start, grid, sizes_of};
use crate::base::{Dtype, Result};
use crate::gpu::Gpu;
use crate::gpu::programs::{SINGLE, family};
use crate::ops::scan::*;

family!("mamba", variants: SINGLE, headers: ["activation.cuh", "scan.cuh"], Arguments: mamba mamba_backward);

const WIDTH: usize = 64;
const STEPS: usize = 16;
const PASS_STATES: usize = 16;
/// More than a card runs at a time. Each has scratch memory of its own, and loops over tasks.
const MAX_BLOCKS: usize = 1024;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    sizes: [usize; 3],
    states: usize,
    /// x, z, a, b, c, d and the initial state.
    inputs: [Grid; 7],
    /// y or dx, and dz.
    outputs: [Grid; 2],
    /// The final state or its gradient, and the initial state's gradient.
    ends: [Grid; 2],
    upstream: Start,
    accumulates: u64,
    needs_states: u64,
    /// Each block's running states or their gradients, its saved ones, and its f64 sums for da.
    carried: usize,
    saved: usize,
    totals: usize,
    /// (batch, blocks, length, 2, states) for db and dc, and (batch, states + 1, channels) for da and dd.
    shares: usize,
    partials: usize,
    fault: usize,
}

impl Arguments {
    fn new(gpu: &Gpu, inputs: &MambaInputs) -> Self {
        let MambaInputs { x, z, a, b, c, d, initial_state } = *inputs;
        Self {
            sizes: sizes_of(&x),
            states: inputs.states(),
            inputs: [Some(x), Some(z), Some(a), Some(b), Some(c), d, initial_state].map(grid),
            fault: gpu.fault.address(),
            ..Default::default()
        }
    }

    fn blocks(&self) -> usize {
        MAX_BLOCKS.min(self.sizes[0] * self.sizes[2].div_ceil(WIDTH))
    }

    /// The elements of a block's states.
    fn state_len(&self) -> usize {
        self.states.next_multiple_of(PASS_STATES) * WIDTH
    }
}

pub fn forward(gpu: &mut Gpu, op: &Mamba) -> Result {
    let arguments = Arguments::new(gpu, &op.inputs);
    let carried = gpu.temporary(Dtype::F32, [arguments.blocks(), arguments.state_len()])?;
    let arguments = Arguments {
        outputs: [Some(op.y), None].map(grid),
        ends: [op.final_state, None].map(grid),
        carried: carried.address(),
        ..arguments
    };
    gpu.launch(&FAMILY, "mamba", Dtype::F32, arguments.blocks(), &arguments)
}

pub fn backward(gpu: &mut Gpu, op: &MambaBackward) -> Result {
    let arguments = Arguments::new(gpu, &op.inputs);
    let ([batch, length, channels], states) = (arguments.sizes, arguments.states);
    let (blocks, state_len) = (arguments.blocks(), arguments.state_len());
    let saved_steps = if op.needs_states() { length } else { 0 };
    let [carried, saved, totals, shares, partials] = gpu.temporaries(
        [
            [blocks, state_len].into(),
            [blocks, saved_steps.div_ceil(STEPS), state_len].into(),
            [blocks, 2 * state_len].into(),
            [batch, channels.div_ceil(WIDTH), saved_steps, 2, states].into(),
            [batch, states + 1, channels].into(),
        ]
        .map(|shape| (Dtype::F32, shape)),
    )?;
    let arguments = Arguments {
        outputs: [op.dx, op.dz].map(grid),
        ends: [op.dfinal_state, op.dinitial_state].map(grid),
        upstream: (&op.upstream).into(),
        accumulates: op.mode as u64,
        needs_states: op.needs_states().into(),
        carried: carried.address(),
        saved: saved.address(),
        totals: totals.address(),
        shares: shares.address(),
        partials: partials.address(),
        ..arguments
    };
    gpu.launch(&FAMILY, "mamba_backward", Dtype::F32, blocks, &arguments)?;
    let share = |which: usize| shares.swapped(2, 3).swapped(1, 2).swapped(0, 1).at(which);
    let sums = [
        (op.da, partials.narrowed(1, 0..states).transposed(), 0),
        (op.dd, partials.swapped(0, 1).at(states), 0),
        (op.db, share(0), 1),
        (op.dc, share(1), 1),
    ];
    sums.iter().try_for_each(|(out, terms, axis)| {
        out.iter().try_for_each(|out| gpu.add_up(terms, Some(*axis), op.mode, out))
    })
}
