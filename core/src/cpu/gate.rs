use super::Cpu;
use super::activation::silu_and_slope;
use super::element::with_real;
use super::elementwise::store_gradient;
use super::simd::{Real, Simd, Span, Vector, dispatch, each_part, map_vectors};
use super::strip::{Stage, Strip};
use crate::base::Result;
use crate::ops::gate::*;
use crate::ops::{Checked, WriteMode};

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
    #[inline(always)]
    fn with<V: Vector>(inputs: [Span<V::Lane>; 2], out: Span<V::Lane>) {
        map_vectors(
            inputs,
            out,
            #[inline(always)]
            |[gate, up]: [V::Wide; 2]| silu_and_slope(gate).0 * up,
        );
    }
    let stages = [Stage::<T>::new(), Stage::new()];
    let results = out.target(stages[0].span());
    dispatch!(simd, with::<T>([gate.read(stages[0].span()), up.read(stages[1].span())], results));
    out.commit(results);
}

/// An element's gradients are stored only after its inputs are loaded, because each may replace any input.
fn backward<T: Real>(simd: Simd, op: &SwigluBackward, [dy, gate, up, dgate, dup]: [Strip; 5]) {
    #[inline(always)]
    fn with<V: Vector>([dy, gate, up]: [Span<V::Lane>; 3], [dgate, dup]: [Span<V::Lane>; 2]) {
        each_part::<V::Wide>(
            dy.len(),
            #[inline(always)]
            |part| {
                let (dy, up) = (part.load::<V::Wide>(dy), part.load::<V::Wide>(up));
                let (opened, slope) = silu_and_slope(part.load::<V::Wide>(gate));
                part.store(dgate, dy * slope * up);
                part.store(dup, opened * dy);
            },
        );
    }
    let stages = [Stage::<T>::new(), Stage::new(), Stage::new()];
    let [first, second, third] = stages.each_ref().map(|stage| &stage.span()[..dy.len()]);
    let overwrites = op.mode == WriteMode::Overwrite;
    let outputs = [(op.dgate.is_some(), &dgate, first), (op.dup.is_some(), &dup, second)];
    let results = outputs.map(
        |(is_wanted, out, stage)| if is_wanted && overwrites { out.target(stage) } else { stage },
    );
    dispatch!(simd, with::<T>([dy.read(first), gate.read(second), up.read(third)], results));
    for ((is_wanted, out, _), gradient) in outputs.into_iter().zip(results) {
        match (is_wanted, overwrites) {
            (false, _) => {}
            (true, true) => out.commit(gradient),
            (true, false) => store_gradient(simd, op.mode, gradient, out, third),
        }
    }
}
