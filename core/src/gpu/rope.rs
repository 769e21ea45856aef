use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::PACK;
use super::driver::BLOCK;
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::rope::*;

family!("rope", variants: FLOATS, headers: ["turn.cuh"], Arguments: rope);

/// The frequencies travel with the launch, whose arguments must stay small enough not to allocate.
pub const MAX_PAIRS: usize = 64;
const HEADS_PER_THREAD: usize = 4;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Heads {
    address: usize,
    strides: [usize; 4],
}

impl Heads {
    fn new(view: View) -> Self {
        let strides = std::array::from_fn(|axis| view.strides().get(axis).copied().unwrap_or(0));
        Self { address: view.address(), strides }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    /// x, the output and the positions.
    operands: [Heads; 3],
    dtype: u32,
    positions_dtype: u32,
    /// The batch, the length and the heads.
    sizes: [usize; 3],
    first_pair: u32,
    pairs: u32,
    half: usize,
    turns: [f64; MAX_PAIRS],
}

/// The turns from one position to the next, of the pairs from that one on. Those past the last are 0.
pub fn turns_from(op: &Rope, first_pair: usize) -> [f64; MAX_PAIRS] {
    let (channels, direction) = (op.x.shape().width(), if op.inverse { -1.0 } else { 1.0 });
    let mut all = [0.0; MAX_PAIRS];
    for (turns, pair) in all.iter_mut().zip(first_pair..op.rotation.turned(channels) / 2) {
        *turns = direction * op.rotation.turns(pair, channels);
    }
    all
}

impl Kernels for Gpu {
    fn rope(&mut self, op: Checked<Rope>) -> Result {
        if self.follow(|products| products.turn(&op)) {
            return Ok(());
        }
        let (shape, dtype) = (op.x.shape(), op.x.dtype());
        let (batch, length, heads, channels) = (shape[0], shape[1], shape[2], shape[3]);
        let turned = op.rotation.turned(channels);
        let positions = op.positions.map(|view| view.stretched(&shape.without_last(2)));
        for first_pair in (0..turned / 2).step_by(MAX_PAIRS) {
            let pairs = MAX_PAIRS.min(turned / 2 - first_pair);
            let arguments = Arguments {
                operands: [Some(op.x), Some(op.out), positions]
                    .map(|view| view.map(Heads::new).unwrap_or_default()),
                dtype: dtype as u32,
                positions_dtype: positions.map_or(0, |view| view.dtype() as u32),
                sizes: [batch, length, heads],
                first_pair: first_pair as u32,
                pairs: pairs as u32,
                half: if op.rotation.pairing == Pairing::Halves { turned / 2 } else { 0 },
                turns: turns_from(&op, first_pair),
            };
            let threads = batch * length * heads.div_ceil(HEADS_PER_THREAD) * pairs.div_ceil(PACK);
            self.launch(&FAMILY, "rope", dtype, threads.div_ceil(BLOCK), &arguments)?;
        }
        if turned == channels || op.out.address() == op.x.address() {
            return Ok(());
        }
        let [x, out] = [op.x, op.out].map(|view| view.swapped(0, 3).slice(turned..channels));
        self.copy_elements(&x, &out)
    }
}
