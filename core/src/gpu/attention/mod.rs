//! Chooses among attention's kernels. Each kind is a program of its own, so that a first call
//! compiles only what it runs.

mod arguments;
pub mod decode;

use self::arguments::Arguments;
use super::driver::BLOCK;
use super::programs::{FLOATS, Family, Target, Variant, family};
use super::{Gpu, MAX_BLOCKS};
use crate::base::{Dtype, Result};
use crate::ops::Checked;
use crate::ops::attention::*;

const PORTABLE: &[Variant] = &[
    Variant::with_head(Dtype::F32, 64),
    Variant::with_head(Dtype::F32, 128),
    Variant::with_head(Dtype::F64, 64),
];
const TENSOR: &[Variant] = &[
    Variant::with_head(Dtype::F16, 64),
    Variant::with_head(Dtype::F16, 128),
    Variant::with_head(Dtype::Bf16, 64),
    Variant::with_head(Dtype::Bf16, 128),
];

macro_rules! attention_family {
    ($module:ident: $name:literal, $variants:ident, [$($header:literal),*], $($kernel:ident)+) => {
        pub mod $module {
            use super::*;
            family!(
                $name, variants: $variants,
                headers: ["activation.cuh", "philox.cuh", "attention.cuh" $(, $header)*],
                Arguments: $($kernel)+
            );
        }
    };
}

attention_family!(portable: "attention", PORTABLE, ["attention_tiles.cuh"], attention);
attention_family!(
    portable_backward: "attention_backward", PORTABLE,
    ["attention_tiles.cuh", "attention_statistics.cuh"],
    attention_statistics attention_query_gradients attention_key_gradients
);
attention_family!(
    hopper: "attention_hopper", TENSOR,
    ["ptx.cuh", "attention_fragments.cuh", "attention_warpgroups.cuh"], attention
);
attention_family!(
    hopper_backward: "attention_hopper_backward", TENSOR,
    ["ptx.cuh", "attention_fragments.cuh", "attention_warpgroups.cuh", "attention_statistics.cuh"],
    attention_query_gradients attention_key_gradients
);
attention_family!(tensor: "attention_tensor", TENSOR, ["ptx.cuh", "attention_fragments.cuh"], attention);
attention_family!(
    tensor_backward: "attention_tensor_backward", TENSOR,
    ["ptx.cuh", "attention_fragments.cuh", "attention_statistics.cuh"],
    attention_statistics attention_query_gradients attention_key_gradients
);
attention_family!(weights: "attention_weights", FLOATS, ["attention_tiles.cuh"], attention_weights);

const TENSOR_BLOCK_ROWS: usize = 128;
/// The channels of one asynchronous copy.
const TENSOR_RUN: usize = 8;
/// Those kernels hold sums of positions, and pitches, in an i32.
const TENSOR_MAX_COUNT: usize = 1 << 29;
const HOPPER_BLOCKS_PER_MULTIPROCESSOR: usize = 2;
/// The threads that share a row, in the portable tiles and for the statistics.
const LANES: usize = 16;
const STATISTICS_TILE: usize = 64;

/// The channels that a portable kernel takes at a time.
fn span(dtype: Dtype) -> usize {
    16 / dtype.computed().size()
}

/// The instruction wgmma exists only on Hopper, and needs a target of its own.
pub fn has_wgmma(target: &Target) -> bool {
    target.option.as_ref().is_some_and(|option| option.ends_with("sm_90a"))
}

/// How the tiled kernels share out a problem.
struct Tiling {
    forward: &'static Family,
    backward: &'static Family,
    variant: Variant,
    rows: usize,
    /// The blocks that share a head's channels.
    parts: usize,
    /// On Hopper, where a block takes one task after another, the number of multiprocessors.
    multiprocessors: Option<usize>,
}

impl Tiling {
    fn tasks(&self, batch: usize, heads: usize, length: usize) -> usize {
        (batch * heads).saturating_mul(length.div_ceil(self.rows) * self.parts)
    }

    /// If there are more tasks than blocks, the blocks take them in pairs. Results do not depend on
    /// which block takes a task.
    fn blocks(&self, batch: usize, heads: usize, length: usize) -> usize {
        let tasks = self.tasks(batch, heads, length);
        match self.multiprocessors.map(|count| count * HOPPER_BLOCKS_PER_MULTIPROCESSOR) {
            Some(most) if tasks > most => most.min(self.tasks(batch, heads, length.div_ceil(2))),
            _ => tasks,
        }
    }
}

impl Gpu {
    fn tiling(&self, inputs: &Attended, arguments: &Arguments) -> Tiling {
        let Sizes { batch, queries, keys, heads, channels, .. } = inputs.sizes();
        let (dtype, length) = (inputs.q.dtype(), queries.max(keys));
        let head = if channels > 64 && dtype != Dtype::F64 { 128 } else { 64 };
        let on_tensor_cores = Tiling {
            forward: &tensor::FAMILY,
            backward: &tensor_backward::FAMILY,
            variant: Variant::with_head(dtype, head),
            rows: TENSOR_BLOCK_ROWS,
            parts: 1,
            multiprocessors: None,
        };
        // They take the scale out of the softmax, which needs it to be a normal f32.
        if TENSOR.contains(&on_tensor_cores.variant)
            && on_tensor_cores.variant.suits(&self.programs.target)
            && channels <= head
            && arguments.window == 0
            && arguments.is_in_runs(dtype.size(), TENSOR_RUN)
            && length.max(arguments.largest_pitch()) <= TENSOR_MAX_COUNT
            && on_tensor_cores.tasks(batch, heads, length) <= MAX_BLOCKS
            && (1e-30..1e30).contains(&inputs.score_scale())
        {
            // Drawing the random numbers of dropout takes longer than the products.
            let may_use_wgmma = self.programs.is_experimental && has_wgmma(&self.programs.target);
            if !may_use_wgmma || inputs.dropout != 0.0 {
                return on_tensor_cores;
            }
            return Tiling {
                forward: &hopper::FAMILY,
                backward: &hopper_backward::FAMILY,
                multiprocessors: Some(self.programs.multiprocessors),
                ..on_tensor_cores
            };
        }
        Tiling {
            forward: &portable::FAMILY,
            backward: &portable_backward::FAMILY,
            variant: Variant::with_head(dtype.computed(), head),
            rows: LANES * span(dtype),
            parts: channels.div_ceil(head),
            multiprocessors: None,
        }
    }
}

impl Kernels for Gpu {
    fn attention(&mut self, op: Checked<Attention>) -> Result {
        let (inputs, arguments, dtype) = (&op.inputs, Arguments::forward(&op), op.out.dtype());
        let Sizes { batch, queries, heads, .. } = inputs.sizes();
        if decode::suits(inputs) {
            self.decode(inputs, arguments)?;
        } else {
            let tiling = self.tiling(inputs, &arguments);
            let blocks = tiling.blocks(batch, heads, queries);
            self.launch_variant(tiling.forward, "attention", tiling.variant, blocks, &arguments)?;
        }
        let blocks =
            op.weights.map_or(0, |_| batch * heads * queries.div_ceil(LANES * span(dtype)));
        self.launch(&weights::FAMILY, "attention_weights", dtype, blocks, &arguments)
    }

    fn attention_backward(&mut self, op: Checked<AttentionBackward>) -> Result {
        let (inputs, mut arguments) = (&op.inputs, Arguments::backward(&op));
        let Sizes { batch, queries, keys, heads, key_heads, .. } = inputs.sizes();
        let statistics = [batch, heads, queries.next_multiple_of(STATISTICS_TILE), 2];
        let statistics = self.temporary(op.lse.dtype(), statistics)?;
        arguments.workspace = statistics.address();
        let tiling = self.tiling(inputs, &arguments);
        let (any, dk_or_dv) = (op.dq.or(op.dk).or(op.dv), op.dk.or(op.dv));
        // On Hopper the kernel for `dq` writes the statistics, and does only that without `dq`.
        let (for_statistics, for_dq) =
            if tiling.multiprocessors.is_some() { (None, any) } else { (any, op.dq) };
        let launches = [
            ("attention_statistics", for_statistics, op.lse.count().div_ceil(BLOCK / LANES)),
            ("attention_query_gradients", for_dq, tiling.blocks(batch, heads, queries)),
            ("attention_key_gradients", dk_or_dv, tiling.blocks(batch, key_heads, keys)),
        ];
        for (kernel, _, blocks) in launches.iter().filter(|(_, wanted, _)| wanted.is_some()) {
            self.launch_variant(tiling.backward, kernel, tiling.variant, *blocks, &arguments)?;
        }
        Ok(())
    }
}
