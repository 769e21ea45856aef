//! All chunks of all heads are one batch for the products. Only the states' sum goes chunk by chunk.

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::driver::BLOCK;
use super::indexed::Indexed;
use super::programs::{FLOATS, family};
use crate::base::{Dims, Result};
use crate::memory::View;
use crate::ops::matmul::{Gemm, Kernels as _};
use crate::ops::retention::*;
use crate::ops::{Checked, WriteMode};

family!(
    "retention", variants: FLOATS, headers: ["indexed.cuh"],
    Retain: stage carry finish, Scores: decay_scores
);

const CHUNK: usize = 64;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Retain {
    sizes: [usize; 5],
    chunk: usize,
    chunks: usize,
    adjoint: u64,
    operands: [Indexed; 6],
    staged: [usize; 8],
    accumulates: u64,
    decays: [f64; MAX_HEADS],
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Scores {
    sizes: [usize; 4],
    scores: Indexed,
    decays: [f64; MAX_HEADS],
}

impl Kernels for Gpu {
    fn retain(&mut self, sweep: &Sweep) -> Result {
        let sizes @ [batch, length, heads, keys, values] = sweep.sizes();
        if batch * heads == 0 || length == 0 && sweep.last.is_none() {
            return Ok(());
        }
        let (dtype, chunk) = (sweep.q.dtype().computed(), length.clamp(1, CHUNK));
        let (chunks, count) = (length.div_ceil(chunk), batch * heads * length.div_ceil(chunk));
        let (by_key, by_value) = ([chunk, keys], [chunk, values]);
        let shapes =
            [by_key, by_key, by_key, by_value, [chunk; 2], [keys, values], by_value, by_value]
                .map(|[rows, cols]| Dims::from([count, rows, cols]));
        let staged = self.temporaries(shapes.map(|shape| (dtype, shape)))?;
        let [q, k, faded_k, v, scores, states, within, carried] = &staged;
        let inputs = [sweep.q, sweep.k, sweep.v].map(Some);
        let others = [&sweep.initial, &sweep.out, &sweep.last].map(Option::as_ref);
        let arguments = Retain {
            sizes,
            chunk,
            chunks,
            adjoint: sweep.adjoint.into(),
            operands: bytemuck::cast([inputs, others].map(|views| views.map(Indexed::of))),
            staged: staged.each_ref().map(|tensor| tensor.address()),
            accumulates: sweep.mode as u64,
            decays: sweep.decays.0,
        };
        let launch = |gpu: &mut Self, kernel, threads: usize| {
            gpu.launch(&FAMILY, kernel, dtype, threads.div_ceil(BLOCK), &arguments)
        };

        launch(self, "stage", q.count().max(v.count()))?;
        self.product(&faded_k.transposed(), v, states)?;
        launch(self, "carry", batch * heads * keys * values)?;
        if sweep.out.is_none() {
            return Ok(());
        }
        self.product(q, &k.transposed(), scores)?;
        let squares = scores.reshaped([batch, heads, chunks * chunk, chunk].into());
        self.decay_scores(&squares, sweep.decays)?;
        self.product(scores, v, within)?;
        self.product(q, states, carried)?;
        launch(self, "finish", v.count())
    }

    fn decay_scores(&mut self, scores: &View, decays: &Decays) -> Result {
        let sizes = std::array::from_fn(|axis| scores.shape()[axis]);
        let arguments = Scores { sizes, scores: scores.into(), decays: decays.0 };
        let blocks = scores.count().div_ceil(BLOCK);
        self.launch(&FAMILY, "decay_scores", scores.dtype(), blocks, &arguments)
    }
}

impl Gpu {
    fn product(&mut self, a: &View, b: &View, c: &View) -> Result {
        self.gemm(Checked::new(&Gemm::product(*a, *b, WriteMode::Overwrite, *c), c.device())?)
    }
}
