//! `Attention` of `kernels/attention.cuh`, which all its kernels take.

use bytemuck::{Pod, Zeroable};

use crate::gpu::arguments::address_of;
use crate::gpu::constants::Collector;
use crate::gpu::random::Draws;
use crate::memory::View;
use crate::ops::attention::{Attended, Attention, AttentionBackward, Sizes};

/// All zeros if it is absent.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Heads {
    address: usize,
    /// In bytes, between samples, positions, heads and channels.
    strides: [usize; 4],
}

impl Heads {
    /// The axes that the view lacks, and those of one element, get a stride of 0.
    fn new(view: impl Into<Option<View>>) -> Self {
        let Some(view) = view.into() else { return Self::default() };
        let strides = std::array::from_fn(|axis| match view.shape().get(axis) {
            Some(2..) => view.strides()[axis].wrapping_mul(view.dtype().size()),
            _ => 0,
        });
        Self { address: view.address(), strides }
    }

    fn is_in_runs(&self, element: usize, run_bytes: usize) -> bool {
        let [between @ .., step] = self.strides;
        let is_aligned = |bytes: &usize| bytes.is_multiple_of(run_bytes);
        self.address == 0
            || step == element && is_aligned(&self.address) && between.iter().all(is_aligned)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Arguments {
    /// q, k, v, y, dy, dq, dk and dv.
    vectors: [Heads; 8],
    key_mask: Heads,
    lse: Heads,
    weights: Heads,
    /// The batch, queries, keys, heads, key heads, and the heads that share a key head.
    sizes: [usize; 6],
    /// 0 unless it hides some key.
    pub window: usize,
    channels: u32,
    dtype: u32,
    mask_bytes: u32,
    weights_dtype: u32,
    causal: u32,
    accumulates: u32,
    in_runs: u32,
    pub width: u32,
    scale: f64,
    keep_scale: f64,
    keep_threshold: u64,
    stream: Draws,
    used_keys: usize,
    pub workspace: usize,
}

impl Arguments {
    pub fn forward(op: &Attention) -> Self {
        Self {
            weights: Heads::new(op.weights.map(|weights| weights.swapped(1, 2))),
            weights_dtype: op.weights.map_or(0, |weights| weights.dtype() as u32),
            used_keys: address_of(op.used_keys),
            ..Self::new(&op.inputs, op.lse, [Some(op.out), None, None, None, None])
        }
    }

    pub fn backward(op: &AttentionBackward) -> Self {
        Self {
            accumulates: op.mode as u32,
            ..Self::new(&op.inputs, Some(op.lse), [Some(op.y), Some(op.dy), op.dq, op.dk, op.dv])
        }
    }

    fn new(inputs: &Attended, lse: Option<View>, [y, dy, dq, dk, dv]: [Option<View>; 5]) -> Self {
        let Sizes { batch, queries, keys, heads, key_heads, channels } = inputs.sizes();
        let dtype = inputs.q.dtype();
        let mut arguments = Self {
            vectors: [Some(inputs.q), Some(inputs.k), Some(inputs.v), y, dy, dq, dk, dv]
                .map(Heads::new),
            key_mask: Heads::new(inputs.key_mask),
            lse: Heads::new(lse.map(|lse| lse.swapped(1, 2))),
            sizes: [batch, queries, keys, heads, key_heads, heads / key_heads],
            window: if inputs.window < keys { inputs.window } else { 0 },
            channels: channels as u32,
            dtype: dtype as u32,
            mask_bytes: inputs.key_mask.map_or(0, |mask| mask.dtype().size() as u32),
            causal: inputs.causal.into(),
            scale: inputs.score_scale(),
            keep_scale: inputs.keep_scale(),
            keep_threshold: inputs.keep_threshold(),
            stream: Draws::new(inputs.stream, inputs.item_offset),
            ..Default::default()
        };
        arguments.in_runs = arguments.is_in_runs(dtype.size(), super::span(dtype)).into();
        arguments
    }

    /// Fixes the dtype, the size of a head, and how its channels are loaded.
    pub fn name_constants(&self, constants: &mut Collector) {
        for field in [&self.dtype, &self.mask_bytes, &self.causal, &self.in_runs] {
            constants.word(field);
        }
    }

    /// The most bytes between neighbouring positions of any operand.
    pub fn largest_pitch(&self) -> usize {
        let operands = self.vectors.iter().chain([&self.key_mask, &self.lse]);
        operands.map(|heads| heads.strides[1]).max().unwrap_or(0)
    }

    /// Whether every vector consists of aligned runs of `count` neighbouring elements of that size.
    pub fn is_in_runs(&self, element: usize, count: usize) -> bool {
        (self.channels as usize).is_multiple_of(count)
            && self.vectors.iter().all(|heads| heads.is_in_runs(element, count * element))
    }
}
