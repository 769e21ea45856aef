use bytemuck::{Pod, Zeroable};

use super::{Grid, Start, grid, sizes_of};
use crate::base::{Dtype, Result};
use crate::gpu::Gpu;
use crate::gpu::driver::BLOCK;
use crate::gpu::programs::{SINGLE, family};
use crate::ops::scan::*;

family!("rwkv", variants: SINGLE, headers: ["activation.cuh", "scan.cuh"], Arguments: rwkv rwkv_backward);

const STEPS: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    sizes: [usize; 3],
    /// r, k, v, w, u and the initial state.
    inputs: [Grid; 6],
    /// y or dv, dr and dk.
    outputs: [Grid; 3],
    /// The final state or its gradient, and the initial state's gradient.
    ends: [Grid; 2],
    upstream: Start,
    accumulates: u64,
    /// (batch, chunks, 3, channels), and (batch, 2, channels) for dw and du.
    saved: usize,
    partials: usize,
    fault: usize,
}

impl Arguments {
    fn new(gpu: &Gpu, inputs: &RwkvInputs) -> Self {
        let RwkvInputs { r, k, v, w, u, initial_state } = *inputs;
        Self {
            sizes: sizes_of(&k),
            inputs: [r, Some(k), Some(v), Some(w), Some(u), initial_state].map(grid),
            fault: gpu.fault.address(),
            ..Default::default()
        }
    }

    fn launch(&self, gpu: &mut Gpu, kernel: &'static str) -> Result {
        gpu.launch(
            &FAMILY,
            kernel,
            Dtype::F32,
            (self.sizes[0] * self.sizes[2]).div_ceil(BLOCK),
            self,
        )
    }
}

pub fn forward(gpu: &mut Gpu, op: &Rwkv) -> Result {
    let arguments = Arguments {
        outputs: [Some(op.y), None, None].map(grid),
        ends: [op.final_state, None].map(grid),
        ..Arguments::new(gpu, &op.inputs)
    };
    arguments.launch(gpu, "rwkv")
}

pub fn backward(gpu: &mut Gpu, op: &RwkvBackward) -> Result {
    let [batch, length, channels] = sizes_of(&op.inputs.k);
    let shapes = [[batch, length.div_ceil(STEPS), 3, channels].into(), [batch, 2, channels].into()];
    let [saved, partials] = gpu.temporaries(shapes.map(|shape| (Dtype::F32, shape)))?;
    let arguments = Arguments {
        outputs: [op.dv, op.dr, op.dk].map(grid),
        ends: [op.dfinal_state, op.dinitial_state].map(grid),
        upstream: (&op.upstream).into(),
        accumulates: op.mode as u64,
        saved: saved.address(),
        partials: partials.address(),
        ..Arguments::new(gpu, &op.inputs)
    };
    arguments.launch(gpu, "rwkv_backward")?;
    for (row, out) in [op.dw, op.du].iter().enumerate() {
        out.iter().try_for_each(|out| {
            gpu.add_up(&partials.swapped(0, 1).at(row), Some(0), op.mode, out)
        })?;
    }
    Ok(())
}
