//! Attention with several heads, without its projections.

use super::prelude::*;
use crate::base::Scalar;
use crate::graph::Phase;
use crate::graph::program::Emitter;
use crate::graph::stored::Heads;
use crate::ops::attention::{
    self as kernels, Attended, AttentionBackward, check_head_size, check_settings, check_window,
};
use crate::ops::elementwise::{BinaryScalar, Fill};
use crate::ops::index::ScatterRows;

pub struct Attention {
    /// Without keys and values of their own, it holds all three side by side.
    pub q: NodeId,
    pub keys_and_values: Option<[NodeId; 2]>,
    pub key_mask: Option<NodeId>,
    pub settings: AttentionSettings,
}

#[derive(Clone, Copy)]
pub struct AttentionSettings {
    pub heads: usize,
    pub key_heads: usize,
    pub causal: bool,
    pub window: usize,
    pub scale: f64,
    pub dropout: f64,
}

impl Attention {
    /// Whether it can take a sequence in pieces, with a cache of the earlier ones.
    fn is_stepwise(&self) -> bool {
        self.settings.causal && self.key_mask.is_none()
    }
}

pub(super) fn head_size(name: &str, shape: &Shape, heads: usize) -> Result<usize> {
    let channels = shape.size_of(name, 2)?;
    ensure!(
        shape.len() == 3 && heads > 0 && channels.is_multiple_of(heads),
        Shape,
        "{name} has shape {shape}, expected [batch, length, channels] with channels \
         divisible by {heads} heads"
    );
    check_head_size(channels / heads).map(|()| channels / heads)
}

/// (batch, length, channels) as (batch, length, heads, channels).
pub(super) fn in_heads(view: View, heads: usize) -> View {
    let shape = view.shape();
    view.reshaped([shape[0], shape[1], heads, shape[2] / heads].into())
}

impl Operator for Attention {
    fn name(&self) -> &'static str {
        "attention"
    }

    fn operands(&self) -> Vec<Operand> {
        let [k, v] = [0, 1].map(|which| self.keys_and_values.map(|both| both[which]));
        operands!["q": self.q, "k": k, "v": v, "key_mask": self.key_mask]
    }

    fn role(&self) -> Role {
        Role::Attention
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let AttentionSettings { heads, key_heads, scale, dropout, .. } = self.settings;
        check_settings(heads, key_heads, scale, dropout)?;
        check_window(self.settings.window, self.settings.causal)?;
        let q = types.floats("q", self.q)?.shape;
        let (keys, size) = match self.keys_and_values {
            None => (
                q.clone(),
                head_size("qkv", &q, heads.saturating_add(key_heads.saturating_mul(2)))?,
            ),
            Some([k, v]) => {
                let (size, keys) = (head_size("q", &q, heads)?, types.of(k).shape);
                let length = keys.get(1).cloned().unwrap_or(1.into());
                types.expect("k", k, [q[0].clone(), length, (key_heads * size).into()])?;
                types.expect("v", v, &keys)?;
                (keys, size)
            }
        };
        if let Some(Type { dtype, shape, .. }) = self.key_mask.map(|mask| types.of(mask)) {
            ensure!(
                !dtype.is_float(),
                Dtype,
                "key_mask has dtype {dtype}, expected an integer dtype or bool"
            );
            shape.expect("key_mask", keys.without(2))?;
        }
        Ok(Type::new(types.dtype, q.with_last(heads * size)))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::of_sequence(axis, self.is_stepwise())
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (AttentionSettings { heads, key_heads, .. }, shape) = (self.settings, lowering.shape);
        // With a cache, the layer works in the cache's dtype.
        let (has_cache, dtype) =
            (lowering.pass.is_streamed() && self.is_stepwise(), lowering.dtype);
        if has_cache && dtype == lowering.activations {
            lowering.dtype = lowering.graph.cache_dtype();
        }
        let mut floats = [Some(lowering.packed_operand(self.q)), None, None];
        for (slot, &node) in floats[1..].iter_mut().zip(self.keys_and_values.iter().flatten()) {
            *slot = Some(lowering.packed_operand(node));
        }
        let cached = [key_heads, shape.width() / heads];
        let cache = has_cache.then(|| lowering.cache_heads(cached)).transpose()?;
        let dropout =
            if lowering.pass.phase() == Phase::Training { self.settings.dropout } else { 0.0 };
        let stage = if dropout > 0.0 { lowering.random_stage() } else { 0 };
        let attending =
            Attending { settings: AttentionSettings { dropout, ..self.settings }, stage };
        let (key_mask, y) = (self.key_mask.map(|mask| lowering.value(mask)), lowering.result());
        let lse = lowering.program.value(lowering.dtype.computed(), [shape[0], heads, shape[1]]);
        let y = lowering.record(Weighted { attending, cache, floats, key_mask, y, lse });
        Ok(lowering.cast(y, dtype))
    }

    fn stored(&self) -> Kind {
        let AttentionSettings { heads, key_heads, causal, window, scale, dropout } = self.settings;
        Kind::Attention(Heads {
            heads,
            key_heads,
            causal,
            window,
            masked: self.key_mask.is_some(),
            scale,
            dropout,
        })
    }
}

#[derive(Clone, Copy)]
struct Attending {
    /// With the dropout of this pass.
    settings: AttentionSettings,
    stage: u32,
}

impl Attending {
    /// Queries, keys and values in heads, from three views or from one that packs them.
    fn split(&self, views: [Option<View>; 3], is_packed: bool) -> [Option<View>; 3] {
        let AttentionSettings { heads, key_heads, .. } = self.settings;
        let ends = [0, heads, heads + key_heads, heads + 2 * key_heads];
        [0, 1, 2].map(|which| {
            let range = ends[which]..ends[which + 1];
            match is_packed {
                true => views[0].map(|packed| in_heads(packed, ends[3]).narrowed(2, range)),
                false => views[which].map(|view| in_heads(view, range.len())),
            }
        })
    }

    fn attended(
        &self,
        ops: &Emitter,
        floats: [Option<View>; 3],
        key_mask: Option<View>,
    ) -> Attended {
        let AttentionSettings { causal, window, scale, dropout, .. } = self.settings;
        let [q, k, v] =
            self.split(floats, floats[1].is_none()).map(|view| view.expect("all are there"));
        let (stream, item_offset) = ops.random_stream(self.stage);
        Attended { q, k, v, key_mask, causal, window, scale, dropout, stream, item_offset }
    }
}

struct Weighted {
    attending: Attending,
    /// Where its keys and values start among a token's elements in the cache.
    cache: Option<usize>,
    /// Queries, keys and values, or only the first.
    floats: [Option<ValueId>; 3],
    key_mask: Option<ValueId>,
    y: ValueId,
    lse: ValueId,
}

impl Weighted {
    /// The gradients of the queries, the keys and the values are each multiplied by their share.
    fn backward(&self, walk: &mut Walk, dy: ValueId, shares: [f64; 3]) {
        let Self { attending, floats, key_mask, y, lse, .. } = *self;
        walk.derive(floats, |gradients| {
            instruction!(
                reads(dy, y, lse, floats, key_mask),
                writes(),
                may_write(gradients),
                |ops| {
                    let [dy, y] = [dy, y].map(|view| in_heads(view, attending.settings.heads));
                    let gradients = attending.split(gradients, floats[1].is_none());
                    let [dq, dk, dv] =
                        [0, 1, 2].map(|which| gradients[which].filter(|_| shares[which] != 0.0));
                    let inputs = attending.attended(ops, floats, key_mask);
                    ops.push(AttentionBackward { inputs, y, lse, dy, mode: ops.mode, dq, dk, dv })?;
                    gradients.into_iter().zip(shares).try_for_each(|pair| match pair {
                        (None, _) | (_, 1.0) => Ok(()),
                        (Some(out), 0.0) => ops.push(Fill::zeros(out)),
                        (Some(out), share) => ops.push(BinaryScalar {
                            op: BinaryOp::Mul,
                            a: out,
                            b: Scalar::Real(share),
                            out,
                        }),
                    })
                }
            )
        });
    }
}

/// Adds a piece's keys and values to the cache, and puts all of the cache in their place. Returns how
/// many positions that holds of each sequence.
fn remember(ops: &mut Emitter, inputs: &mut Attended, start: usize) -> Result<View> {
    let cache = ops.bindings.cache.expect("a stream has its cache");
    let (heads, channels) = (inputs.k.shape()[2], inputs.k.shape().width());
    for (rows, start) in [(&mut inputs.k, start), (&mut inputs.v, start + heads * channels)] {
        let [table, whole] = cache.heads(start, [heads, channels]);
        let (indices, mode) = (cache.places, WriteMode::Overwrite);
        ops.push(ScatterRows { rows: *rows, indices, are_distinct: true, mode, table })?;
        *rows = whole;
    }
    Ok(cache.used)
}

impl Computation for Weighted {
    fn forward(&self) -> Instruction {
        let Self { attending, cache, floats, key_mask, y, lse } = *self;
        instruction!(reads(floats, key_mask), writes(y), may_write(lse), |ops| {
            let mut inputs = attending.attended(ops, floats, key_mask);
            let used_keys = cache.map(|start| remember(ops, &mut inputs, start)).transpose()?;
            let out = in_heads(y, attending.settings.heads);
            ops.push(kernels::Attention { inputs, used_keys, out, lse, weights: None })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        self.backward(walk, dy, [1.0; 3]);
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        let (dy, shares) = (explainer.gradient(flow, self.y), explainer.attention_shares());
        self.backward(&mut explainer.walk, dy, shares);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::Any
    }
}
