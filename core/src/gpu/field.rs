//! Queues rounds in batches, and asks only after each batch whether any tile is left.

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::driver::BLOCK;
use super::programs::{Variant, family};
use crate::base::{Dtype, Result, ensure};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::field::*;

family!("field", variants: &[Variant::of(Dtype::I32)], headers: [], Arguments: field_load field_round field_store);

const TILE: usize = BLOCK / 4;
/// Enough to fill a card; they share out a round's list.
const ROUND_BLOCKS: usize = 1024;
const MAX_BATCH: u32 = 64;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Cells {
    first: usize,
    strides: [usize; 3],
}

impl Cells {
    fn of(view: &View) -> Self {
        let mut strides = [0; 3];
        strides[3 - view.rank()..].copy_from_slice(view.strides());
        Self { first: view.address(), strides }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    /// `pass`, the vias, `target`, `out` and the costs so far.
    cells: [Cells; 5],
    shape: [usize; 3],
    costs: [u32; 3],
    round: u32,
    progress: usize,
    tiles: usize,
}

impl Kernels for Gpu {
    fn field(&mut self, op: Checked<Field>) -> Result {
        let (shape, Costs { step, diag, via }) = (op.out.shape(), op.costs());
        let tiles = shape[0] * shape[1].div_ceil(TILE) * shape[2].div_ceil(TILE);
        if tiles == 0 {
            return Ok(());
        }
        ensure!(
            tiles <= i32::MAX as usize,
            OutOfMemory,
            "a grid of shape {shape} is too large for the device"
        );
        let [costs, state] =
            self.temporaries([(Dtype::I32, *shape), (Dtype::I32, [4 + 3 * tiles].into())])?;
        let views = [Some(op.pass), op.vias(), Some(op.target), Some(op.out), Some(costs.view())];
        let mut arguments = Arguments {
            cells: views.map(|view| view.as_ref().map(Cells::of).unwrap_or_default()),
            shape: [shape[0], shape[1], shape[2]],
            costs: [step, diag, via],
            round: 0,
            progress: state.address(),
            tiles: state.at(4).address(),
        };
        let cell_blocks = op.out.count().div_ceil(BLOCK);
        self.launch(&FAMILY, "field_load", Dtype::I32, cell_blocks, &arguments)?;
        loop {
            for _ in 0..arguments.round.clamp(4, MAX_BATCH) {
                self.launch(
                    &FAMILY,
                    "field_round",
                    Dtype::I32,
                    tiles.min(ROUND_BLOCKS),
                    &arguments,
                )?;
                arguments.round += 1;
            }
            let mut progress = [0u32; 4];
            self.peek(&state.slice(0..4), bytemuck::cast_slice_mut(&mut progress))?;
            if progress[arguments.round as usize % 3] == 0 {
                op.rounds.store(progress[3], Relaxed);
                return self.launch(&FAMILY, "field_store", Dtype::I32, cell_blocks, &arguments);
            }
        }
    }
}
