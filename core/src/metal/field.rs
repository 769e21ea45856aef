//! Solves on packed copies of the operands, in batches of rounds. The output is written last.

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

use super::Metal;
use super::shaders::Shader;
use crate::base::{Dtype, Result, ensure};
use crate::ops::field::{Costs, Field};

const TILE: usize = 32;
const GROUP: usize = 4 * TILE;
const MAX_BATCH: u32 = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: [u32; 3],
    costs: [u32; 3],
    round: u32,
}

impl Metal {
    pub(super) fn field(&self, op: &Field) -> Result {
        let (shape, Costs { step, diag, via }) = (*op.out.shape(), op.costs());
        let [layers, height, width] = [shape[0], shape[1], shape[2]];
        let stacks = height.div_ceil(TILE) * width.div_ceil(TILE);
        if shape.count() == 0 {
            return Ok(());
        }
        let state_len = 1 + (layers + 1) * stacks + height * width;
        let most = self.queue.max_binding / size_of::<u32>();
        ensure!(
            shape.count().max(state_len) <= most,
            OutOfMemory,
            "a grid of shape {shape} is too large for the device, whose limit is about {most} cells"
        );
        let flags = self.temporary(Dtype::U8, [2 * layers + 1, height, width])?;
        let costs = self.temporary(Dtype::I32, shape)?;
        let state = self.temporary(Dtype::I32, [state_len])?;
        self.copy(&op.pass, &flags.slice(0..layers))?;
        self.copy(&op.target, &flags.slice(layers..2 * layers))?;
        op.vias().map_or(Ok(()), |vias| self.copy(&vias, &flags.at(2 * layers)))?;

        let places = [&flags, &costs, &state].map(|tensor| self.buffers.locate(tensor));
        let run = |launch, rounds: std::ops::Range<u32>, bound: usize| {
            self.queue.submit(|encoder| {
                rounds.into_iter().try_for_each(|round| {
                    let shape = [layers, height, width].map(|extent| extent as u32);
                    let arguments = Arguments { shape, costs: [step, diag, via], round };
                    self.record(encoder, launch, bytemuck::bytes_of(&arguments), &places[..bound])
                })
            })
        };
        let cell_groups = shape.count().div_ceil(GROUP);
        run((Shader::FieldLoad, cell_groups), 0..1, 3)?;
        // The latest round for which a tile has been woken.
        let (mut queued, mut wanted) = (0, 0u32);
        while wanted >= queued {
            let batch = queued..queued + queued.clamp(4, MAX_BATCH);
            queued = batch.end;
            run((Shader::FieldRound, layers * stacks), batch, 3)?;
            self.copy_out(&state.slice(0..1), bytemuck::bytes_of_mut(&mut wanted))?;
        }
        op.rounds.store(wanted + 1, Relaxed);
        run((Shader::FieldStore, cell_groups), 0..1, 2)?;
        self.copy(&costs, &op.out)
    }
}
