//! Apart from the rest of reinforcement learning, because it also takes f64.

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::{Frame, Operand, Shape, address_of, whole};
use super::constants::{Collector, Streaming};
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::elementwise::{Cast, Kernels};
use crate::ops::rl::PolyakBlend;

family!("polyak", variants: FLOATS, streaming: true, headers: ["master.cuh"], Arguments: polyak_blend);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    shape: Shape,
    /// The destination, the source and the master copy.
    operands: [Operand; 3],
    tau: f64,
    /// 0 unless a pending fault suppresses the blend.
    fault: usize,
    gate: usize,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        constants.frame(&self.shape, &self.operands);
    }
}

impl Gpu {
    pub(super) fn blend(&mut self, op: &PolyakBlend) -> Result {
        let PolyakBlend { source, tau, destination, master, is_update, gate } = *op;
        if tau == 1.0 && master.is_none() && !is_update && gate.is_none() {
            return self
                .cast(Checked::new(&Cast { src: source, dst: destination }, source.device())?);
        }
        let Frame { shape, operands } =
            Frame::unordered([whole(&destination), whole(&source), whole(&master)])
                .streaming(destination.dtype());
        let fault = if is_update { self.fault.address() } else { 0 };
        let (blocks, arguments) = (
            if tau == 0.0 { 0 } else { shape.blocks() },
            Arguments { shape, operands, tau, fault, gate: address_of(gate) },
        );
        self.stream(&FAMILY, "polyak_blend", destination.dtype(), blocks, &arguments)
    }
}
