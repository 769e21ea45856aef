//! A task takes a block of one sample's channels through all steps. It stages a chunk of steps at a
//! time in tiles of f32, so the kernels see neither dtypes, strides nor ragged edges.

mod block;
mod conv;
mod mamba;
mod rwkv;
mod selective;
mod tile;

use super::Cpu;
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::scan::*;

impl Kernels for Cpu {
    fn causal_conv(&mut self, op: Checked<CausalConv>) -> Result {
        match op.inputs.x.count() {
            0 => keep_state(self, [op.inputs.initial_state, op.final_state]),
            _ => conv::forward(self, &op),
        }
    }

    fn causal_conv_backward(&mut self, op: Checked<CausalConvBackward>) -> Result {
        if op.inputs.x.count() == 0 { op.skip_steps(self) } else { conv::backward(self, &op) }
    }

    fn mamba(&mut self, op: Checked<Mamba>) -> Result {
        match op.inputs.x.count() {
            0 => keep_state(self, [op.inputs.initial_state, op.final_state]),
            _ => mamba::forward(self, &op),
        }
    }

    fn mamba_backward(&mut self, op: Checked<MambaBackward>) -> Result {
        if op.inputs.x.count() == 0 { op.skip_steps(self) } else { mamba::backward(self, &op) }
    }

    fn rwkv(&mut self, op: Checked<Rwkv>) -> Result {
        match op.inputs.k.count() {
            0 => keep_state(self, [op.inputs.initial_state, op.final_state]),
            _ => rwkv::forward(self, &op),
        }
    }

    fn rwkv_backward(&mut self, op: Checked<RwkvBackward>) -> Result {
        if op.inputs.k.count() == 0 { op.skip_steps(self) } else { rwkv::backward(self, &op) }
    }
}
