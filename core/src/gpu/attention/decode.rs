//! The forward pass for a few queries.

use bytemuck::{Pod, Zeroable};

use super::arguments::Arguments;
use crate::base::Result;
use crate::gpu::constants::{Collector, Streaming};
use crate::gpu::driver::BLOCK;
use crate::gpu::programs::{FLOATS, family};
use crate::gpu::{Gpu, MAX_BLOCKS};
use crate::ops::attention::{Attended, Sizes};

family!(
    "attention_decode", variants: FLOATS, streaming: true,
    headers: ["activation.cuh", "philox.cuh", "attention.cuh"],
    Decoding: attention_stretches attention_merge
);

const MAX_QUERIES: usize = 8;
/// The keys that a block takes.
const STRETCH: usize = BLOCK;
/// The queries that can share one reading of the keys.
const MAX_ROWS: usize = 4;
const LANE_CHANNELS: usize = 8;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Decoding {
    attention: Arguments,
    block_rows: u32,
    has_stretches: u32,
}

impl Streaming for Decoding {
    fn name_constants(&self, constants: &mut Collector) {
        self.attention.name_constants(constants);
        constants.word(&self.block_rows);
    }
}

/// The blocks that there would be with one query in each.
fn tasks(inputs: &Attended) -> usize {
    let Sizes { batch, queries, keys, heads, .. } = inputs.sizes();
    (batch * heads * queries).saturating_mul(keys.div_ceil(STRETCH))
}

pub fn suits(inputs: &Attended) -> bool {
    let Sizes { queries, keys, .. } = inputs.sizes();
    queries <= MAX_QUERIES
        && keys > MAX_QUERIES
        && inputs.dropout == 0.0
        && tasks(inputs) <= MAX_BLOCKS
}

impl Gpu {
    pub(super) fn decode(&mut self, inputs: &Attended, mut attention: Arguments) -> Result {
        let Sizes { batch, queries, keys, heads, key_heads, channels } = inputs.sizes();
        let (dtype, stretches) = (inputs.q.dtype().computed(), keys.div_ceil(STRETCH));
        let partials = self.temporary(dtype, [batch, heads, queries, stretches, channels + 2])?;
        attention.workspace = partials.address();
        attention.width = channels.div_ceil(LANE_CHANNELS).next_power_of_two() as u32;
        // Sharing the keys saves traffic, which only counts once the card is full.
        let rows = heads / key_heads * queries;
        let is_full = tasks(inputs) > MAX_ROWS * self.programs.multiprocessors;
        let block_rows = if is_full { rows.next_power_of_two().min(MAX_ROWS) } else { 1 };
        let has_stretches = stretches > 1;
        let arguments = Decoding {
            attention,
            block_rows: block_rows as u32,
            has_stretches: has_stretches.into(),
        };
        let blocks = batch * key_heads * rows.div_ceil(block_rows) * stretches;
        self.stream(&FAMILY, "attention_stretches", dtype, blocks, &arguments)?;
        let blocks = if has_stretches { inputs.q.count().div_ceil(BLOCK) } else { 0 };
        self.stream(&FAMILY, "attention_merge", dtype, blocks, &arguments)
    }
}
