//! Attention: `softmax(scale * q k' + mask) v`, on values of (batch, heads, length, channels), or
//! without the heads.

use super::mask::{Mask, Scores, hides};
use crate::onnx::prelude::*;

/// The most masks and factors between the product and the softmax.
const MAX_STEPS: usize = 4;

impl Builder {
    /// If `weights` is the softmax of such scores, and their mask is one that the kernel has.
    pub(super) fn attention(&self, weights: NodeId, values: NodeId) -> Result<Option<NodeId>> {
        let (weights, rank) = (self.without_nan_guard(weights), self.rank(values));
        let is_last = |own: &Softmax| (own.axis + 1 == rank as i32).then_some(own.x);
        let Some(scores) = self.view(weights, is_last).flatten().filter(|_| matches!(rank, 3 | 4))
        else {
            return Ok(None);
        };
        let shape = self.shape(scores);
        let Some(([queries, keys], scale, mask)) = self.split_scores(scores, &shape, MAX_STEPS)
        else {
            return Ok(None);
        };
        let ((queries, a), (keys, b)) = (self.unscaled(queries), self.unscaled(keys));
        let mut parts = [queries, keys, values];
        if parts.iter().chain([&scores]).any(|&own| self.rank(own) != rank) {
            return Ok(None);
        }
        parts[1] = self.swap_last_axes(keys)?;
        let is_broadcast =
            |axis: usize| parts.iter().any(|&own| self.shape(own)[axis].is(1) != shape[axis].is(1));
        let channels =
            self.shape(queries).width().fixed().filter(|&own| self.shape(values).width().is(own));
        let heads = if rank == 4 { shape[1].fixed() } else { Some(1) };
        let (scale, is_plain) = (scale * a * b, !(0..rank - 2).any(is_broadcast));
        let (Some(heads), Some(channels), true) = (heads, channels, is_plain && scale > 0.0) else {
            return Ok(None);
        };

        let mut key_heads = heads;
        if let [Some(keys), Some(values)] = [parts[1], parts[2]].map(|own| self.unrepeated(own))
            && let Some(count) =
                self.shape(keys)[1].fixed().filter(|&own| self.shape(values)[1].is(own))
        {
            (parts[1], parts[2], key_heads) = (keys, values, count);
        }
        let [q, k, v] = parts.map(|part| if rank == 4 { self.merge_heads(part) } else { Ok(part) });
        let (q, k, v) = (q?, k?, v?);
        let key_mask = self.key_mask(&mask, k)?;
        let settings = AttentionSettings {
            heads,
            key_heads,
            causal: mask.is_causal,
            window: 0,
            scale,
            dropout: 0.0,
        };
        let (q, keys_and_values) =
            self.packed([q, k, v]).map_or((q, Some([k, v])), |all| (all, None));
        // What the kernel does not take, such as a very large head, stays as it is spelled.
        let Ok(y) = self.add(Attention { q, keys_and_values, key_mask, settings }) else {
            return Ok(None);
        };
        if rank == 3 {
            return Ok(Some(y));
        }
        self.move_axis(self.replace_axes(y, 2..3, &[heads.into(), channels.into()])?, 2, 1)
            .map(Some)
    }

    /// PyTorch gives zeros to a query that sees no key, as the kernel does.
    fn without_nan_guard(&self, weights: NodeId) -> NodeId {
        let guarded = self.view(weights, |own: &Choice| {
            let is_nan =
                |test: &Comparison| (test.op, test.a, test.b) == (CompareOp::Ne, own.b, own.b);
            (self.view(own.condition, is_nan)? && self.uniform(own.a) == Some(0.0)).then_some(own.b)
        });
        guarded.flatten().unwrap_or(weights)
    }

    /// The two factors of the scores, their scale and their mask.
    fn split_scores(
        &self,
        node: NodeId,
        shape: &Scores,
        steps: usize,
    ) -> Option<([NodeId; 2], f64, Mask)> {
        let (node, scale) = self.unscaled(node);
        if let Some(factors) = self.view(node, |own: &Matmul| [own.a, own.b]) {
            return Some((factors, scale, Mask::default()));
        }
        let steps = steps.checked_sub(1).filter(|_| scale == 1.0)?;
        let masked = |inner: NodeId, mask: &dyn Fn() -> Option<Mask>| {
            let (factors, scale, earlier) = self.split_scores(inner, shape, steps)?;
            Some((factors, scale, earlier.and(mask()?)))
        };
        if let Some([a, b]) = self.operands_of(node, BinaryOp::Add) {
            let added = |(inner, mask)| masked(inner, &|| self.additive_mask(mask, shape));
            return [(a, b), (b, a)].into_iter().find_map(added);
        }
        let (condition, a, b) = self.view(node, |own: &Choice| (own.condition, own.a, own.b))?;
        let chosen = |(inner, other, shows): (NodeId, NodeId, bool)| {
            self.uniform(other).filter(|&own| hides(own))?;
            masked(inner, &|| self.boolean_mask(condition, shows, shape))
        };
        [(a, b, true), (b, a, false)].into_iter().find_map(chosen)
    }

    /// The keys or values from before each head was repeated for a group of queries.
    fn unrepeated(&self, x: NodeId) -> Option<NodeId> {
        let groups = self.view(x, |own: &Reshape| own.x)?;
        let single = self.view(groups, |own: &Expand| own.x)?;
        let (own, all, shape) = (self.shape(single), self.shape(groups), self.shape(x));
        let fits = own.len() == 5
            && all.len() == 5
            && shape.len() == 4
            && own[2].is(1)
            && [0, 1, 3, 4].iter().all(|&axis| own[axis].equals(&all[axis]))
            && own[3].equals(&shape[2])
            && own[4].equals(&shape[3])
            && own[0].equals(&shape[0]);
        fits.then(|| self.replace_axes(single, 2..3, &[]).ok())?
    }

    fn merge_heads(&self, x: NodeId) -> Result<NodeId> {
        let x = self.move_axis(x, 1, 2)?;
        self.replace_axes(x, 2..4, &[self.product_of(&self.sizes(x)?[2..])?])
    }

    /// The value that has the three side by side, if they are its slices.
    fn packed(&self, parts: [NodeId; 3]) -> Option<NodeId> {
        let (whole, mut end) = (self.view(parts[0], |own: &Slice| own.x)?, 0);
        let width = self.shape(whole).width().fixed()?;
        for part in parts {
            let span = |own: &Slice| {
                ((own.x, own.axis, own.step) == (whole, 2, 1)).then(|| own.positions(width))
            };
            end += self.view(part, span)?.filter(|own| own.0 == end)?.1;
        }
        (end == width).then_some(whole)
    }
}
