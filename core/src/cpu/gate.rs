use super::Cpu;
use super::activation::{activate, derive};
use super::element::with_real;
use super::elementwise::{combine, store_gradient};
use super::simd::{Real, Simd};
use super::strip::{Stage, Strip};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::elementwise::{BinaryOp, Derivative, UnaryOp};
use crate::ops::gate::*;

impl Kernels for Cpu {
    fn swiglu(&mut self, op: Checked<Swiglu>) -> Result {
        let simd = self.simd;
        self.for_strips(
            [&op.out, &op.gate, &op.up],
            5,
            &|strips| with_real!(op.out.dtype(), T => forward::<T>(simd, strips)),
        );
        Ok(())
    }

    fn swiglu_backward(&mut self, op: Checked<SwigluBackward>) -> Result {
        let (simd, [dgate, dup]) =
            (self.simd, [op.dgate, op.dup].map(|view| view.unwrap_or(op.dy)));
        self.for_strips(
            [&op.dy, &op.gate, &op.up, &dgate, &dup],
            10,
            &|strips| with_real!(op.dy.dtype(), T => backward::<T>(simd, &op, strips)),
        );
        Ok(())
    }
}

fn forward<T: Real>(simd: Simd, [out, gate, up]: [Strip; 3]) {
    let stages = [Stage::<T>::new(), Stage::new()];
    let (opened, results) = (&stages[0].span()[..out.len()], out.target(stages[0].span()));
    activate(simd, UnaryOp::Silu, gate.read(opened), opened);
    combine(simd, BinaryOp::Mul, opened, up.read(stages[1].span()), results);
    out.commit(results);
}

/// Both gradients are complete before either is stored, because each may replace any input.
fn backward<T: Real>(simd: Simd, op: &SwigluBackward, [dy, gate, up, dgate, dup]: [Strip; 5]) {
    let stages = [Stage::<T>::new(), Stage::new(), Stage::new(), Stage::new()];
    let [first, second, of_gate, of_up] = stages.each_ref().map(|stage| &stage.span()[..dy.len()]);
    let (dy, gate) = (dy.read(first), gate.read(second));
    let silu = Derivative { op: UnaryOp::Silu, saved: op.gate, from_output: false };
    derive(simd, &silu, gate, dy, of_gate);
    combine(simd, BinaryOp::Mul, of_gate, up.read(of_up), of_gate);
    activate(simd, UnaryOp::Silu, gate, of_up);
    combine(simd, BinaryOp::Mul, of_up, dy, of_up);
    for (wanted, out, gradient) in
        [(op.dgate.is_some(), dgate, of_gate), (op.dup.is_some(), dup, of_up)]
    {
        if wanted {
            store_gradient(simd, op.mode, gradient, &out, first);
        }
    }
}
