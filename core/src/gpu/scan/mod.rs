pub mod conv;
pub mod mamba;
pub mod rwkv;

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::scan::*;

impl Kernels for Gpu {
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

/// `Grid` of `kernels/scan.cuh`: the last three axes of an operand. All zeros if it is absent.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Grid {
    address: usize,
    /// In bytes.
    strides: [usize; 3],
    dtype: u64,
}

fn grid(view: impl Into<Option<View>>) -> Grid {
    let Some(view) = view.into().filter(|view| view.count() > 0) else { return Grid::default() };
    let mut strides = [0; 3];
    for (slot, stride) in strides.iter_mut().rev().zip(view.strides().iter().rev()) {
        *slot = stride.wrapping_mul(view.dtype().size());
    }
    Grid { address: view.address(), strides, dtype: view.dtype() as u64 }
}

/// `Upstream` of the same.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Start {
    dy: Grid,
    y: Grid,
    eps: f64,
}

impl From<&Upstream> for Start {
    fn from(upstream: &Upstream) -> Self {
        let eps = upstream.rule.map_or(0.0, |rule| rule.eps);
        Self { dy: grid(upstream.dy), y: grid(upstream.y().copied()), eps }
    }
}

fn sizes_of(x: &View) -> [usize; 3] {
    [0, 1, 2].map(|axis| x.shape()[axis])
}
