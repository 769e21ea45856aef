//! The rules of relevance for dense layers and convolutions.

use super::NormalizedChannels;
use super::prelude::*;
use crate::ops::relevance::{LayerRelevance, LinearMap, Rule, RuleKind, Scratch};

/// A dense layer or a convolution, as its rule sees it.
#[derive(Clone, Copy)]
pub(super) struct Layer {
    pub map: LinearMap,
    pub x: ValueId,
    pub weight: ValueId,
    pub bias: Option<ValueId>,
    pub y: ValueId,
    /// Whether `x` has an axis of 1 before its last that the layer's node does not have.
    pub has_extra_axis: bool,
}

impl Explainer<'_> {
    /// The rule that the policy has for the layer at hand, or else the epsilon rule.
    pub(super) fn by_rule(
        &mut self,
        computation: &dyn Computation,
        layer: Layer,
        flow: ValueId,
    ) -> Result {
        match self.policy.rules[self.node] {
            Some(own) => self.apply_rule(layer, own.rule, flow)?,
            None => self.by_gradient(computation, flow, layer.y),
        }
        Ok(())
    }

    fn apply_rule(&mut self, layer: Layer, rule: Rule, flow: ValueId) -> Result {
        let Layer { map, x, weight, mut bias, mut y, .. } = layer;
        let relevance = self.relevance(flow, y);
        let bounds = self.bounds_for(layer, rule)?;
        let program = &mut *self.walk.program;
        let (shape, mut scale) = (program.shape(y), None);
        let outputs = if matches!(map, LinearMap::Dense) { shape.width() } else { shape[1] };
        if let Some(norm) =
            NormalizedChannels::after(&self.survey, y).filter(|_| map.can_fold_norm(&shape))
        {
            let [factor, shift] = norm.folded(program, bias);
            (y, scale, bias) = (norm.y, Some(factor), Some(shift));
        }

        let output = rule.reads_output().then_some(y);
        let [out, like_input, like_output] = [x, x, y].map(|like| program.like(like));
        let like_bias = program.value(program[y].dtype, [outputs]);
        let like_weight =
            Scratch::holds_weight(&rule, scale.is_some()).then(|| program.like(weight));
        let is_nonnegative = program[x].is_nonnegative;
        program.push(instruction!(
            reads(relevance, x, weight, bias, scale, output, bounds),
            writes(out, like_input, like_output, like_bias, like_weight),
            |ops| LayerRelevance {
                map,
                math: ops.math,
                rule,
                x,
                is_nonnegative,
                weight,
                scale,
                bias,
                output,
                bounds: bounds[0].zip(bounds[1]).map(Into::into),
                relevance,
                scratch: Scratch { like_input, like_weight, like_bias, like_output },
                out,
            }
            .lower(&mut ops.sequence())
        ));
        if self.holds_relevance() {
            self.walk.contribute(x, out);
            return Ok(());
        }
        // The rule has multiplied by the input, so dividing by it again needs no stabilizer.
        self.skip_conversion();
        let gradient = self.walk.program.share(Share::of(out).over_or(x, 0.0));
        self.walk.contribute(x, gradient);
        Ok(())
    }

    /// The lower and the upper bound of the layer's input, if its rule is the box.
    fn bounds_for(&mut self, layer: Layer, rule: Rule) -> Result<[Option<ValueId>; 2]> {
        if rule.kind != RuleKind::ZBox {
            return Ok([None; 2]);
        }
        let index = self.policy.boxes().position(|(own, _)| own == self.node).expect("it is a box");
        let program = &mut *self.walk.program;
        let shape = program.shape(layer.x);
        let shape = if layer.has_extra_axis { shape.without(2) } else { shape };
        for bound in self.policy.bounds[index] {
            ensure!(
                bound.broadcast(&shape) == Some(shape),
                Shape,
                "a bound has shape {bound}, which does not broadcast to the input's {shape}"
            );
        }
        Ok(self.bounds[index].map(|bound| {
            let own = program.shape(bound);
            if !layer.has_extra_axis || own.is_empty() {
                return Some(bound);
            }
            let widened: Dims = own.with_last(1).iter().copied().chain([own.width()]).collect();
            Some(program.reshape(bound, widened))
        }))
    }
}
