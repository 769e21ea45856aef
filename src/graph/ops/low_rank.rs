//! What an adapter adds to its dense layer. See `graph/adapters.rs`.

use super::linear::input_gradient;
use super::norm::Normalized;
use super::prelude::*;
use super::rows::rows;
use crate::graph::parameters::Adapter;
use crate::ops::elementwise::Cast;
use crate::ops::matmul::Gemm;

impl Lowering<'_> {
    /// `base + scale * dropout(x) A' B'`, where `base` is the result of the layer without the adapter.
    pub(super) fn adapted(&mut self, adapter: Adapter, x: ValueId, base: ValueId) -> ValueId {
        let [a, b] = self.factors_of(adapter);
        let x = self.dropped(x, adapter.settings.dropout);
        let thin = self.program.value(self.dtype, self.shape.with_last(adapter.rank));
        let y = self.program.like(base);
        let norm = Normalized::writer_of(&self.program, x);
        self.record(Adapted { x, norm, base, a, b, scale: adapter.scale(), thin, y })
    }

    /// `weight + scale * B A`. The rules of relevance are not linear in the weight, so they need this sum.
    pub(super) fn merged(&mut self, adapter: Adapter, weight: ValueId) -> ValueId {
        let ([a, b], alpha) = (self.factors_of(adapter), adapter.scale());
        let sum = self.program.value(self.dtype, self.program.shape(weight));
        self.program.push(instruction!(reads(weight, a, b), writes(sum), |ops| {
            ops.push(Cast { src: weight, dst: sum })?;
            ops.push(Gemm { alpha, ..Gemm::product(b, a, WriteMode::Accumulate, sum) })
        }));
        sum
    }

    fn factors_of(&mut self, adapter: Adapter) -> [ValueId; 2] {
        adapter.factors.map(|index| {
            let layout = Layout::packed(self.graph.parameters[index].shape);
            if self.graph.precision.half() == Some(self.dtype) {
                return self.program.placed(self.dtype, layout, Place::HalfWeight(index));
            }
            let stored = self.program.placed(self.graph.dtype, layout, Place::Weight(index));
            self.cast(stored, self.dtype)
        })
    }
}

#[derive(Clone, Copy)]
struct Adapted {
    x: ValueId,
    /// The norm whose result `x` is. With a frozen weight, nothing else would keep `x` in memory.
    norm: Option<Normalized>,
    base: ValueId,
    a: ValueId,
    b: ValueId,
    scale: f64,
    /// `scale * x A'`.
    thin: ValueId,
    y: ValueId,
}

/// `out = scale * left right`, or with the transpose of `left`, which sums over all rows.
fn product(scale: f64, [left, right]: [ValueId; 2], sums_rows: bool, out: ValueId) -> Instruction {
    let product = instruction!(reads(left, right), writes(out), |ops| {
        let left = if sums_rows { rows(left).transposed() } else { rows(left) };
        let plain = Gemm::product(left, rows(right), ops.mode, rows(out));
        ops.push(Gemm { alpha: scale, math: ops.math, ..plain })
    });
    product.with_pitch(Pitch::Aligned)
}

impl Computation for Adapted {
    /// The result usually takes over the memory of `base`, and the second product then adds to it in place.
    fn forward(&self) -> Instruction {
        let Self { x, base, a, b, scale, thin, y, .. } = *self;
        let products = instruction!(reads(x, base, a, b), writes(y, thin), |ops| {
            let down = Gemm::product(rows(x), a.transposed(), WriteMode::Overwrite, rows(thin));
            ops.push(Gemm { alpha: scale, math: ops.math, ..down })?;
            if base.address() != y.address() {
                ops.push(Cast { src: base, dst: y })?;
            }
            let up = Gemm::product(rows(thin), b.transposed(), WriteMode::Accumulate, rows(y));
            ops.push(Gemm { math: ops.math, ..up })
        });
        products.with_pitch(Pitch::Aligned).replacing(y, base)
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let Self { x, base, a, b, scale, thin, .. } = *self;
        walk.contribute(base, dy);
        walk.derive(b, |db| product(1.0, [dy, thin], true, db).accumulating());
        let dthin = walk.program.like(thin);
        walk.program.push(product(scale, [dy, b], false, dthin));
        let input = self.norm.map_or(x, |norm| norm.recomputed(walk));
        walk.derive(a, |da| product(1.0, [dthin, input], true, da).accumulating());
        input_gradient(walk, x, dthin, a);
    }

    /// It is linear in its inputs.
    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        explainer.by_gradient(self, flow, self.y);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
