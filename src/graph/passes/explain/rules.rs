//! The rules of relevance that several families of layers share. Those of transformers follow
//! Achtibat et al. 2024.

use std::cmp::Reverse;

use super::Explainer;
use crate::base::{Dims, Result, ensure};
use crate::graph::instruction::instruction;
use crate::graph::operator::Computation;
use crate::graph::ops::{Activated, Share};
use crate::graph::program::ValueId;
use crate::ops::elementwise::UnaryOp;
use crate::ops::relevance::{LayerRelevance, LinearMap, Rule, RuleKind, Scratch};

/// A dense layer or a convolution, as its rule sees it.
#[derive(Clone, Copy)]
pub struct Layer {
    pub map: LinearMap,
    pub x: ValueId,
    pub weight: ValueId,
    pub bias: Option<ValueId>,
    pub y: ValueId,
    /// Whether `x` has an axis of 1 before its last that the layer's node does not have.
    pub has_extra_axis: bool,
}

impl Explainer<'_> {
    /// The epsilon rule through the computation's own derivative.
    pub fn by_gradient(&mut self, computation: &dyn Computation, flow: ValueId, y: ValueId) {
        let dy = self.gradient(flow, y);
        computation.gradient(&mut self.walk, dy);
    }

    /// The identity rule: the operands that depend on the model's inputs share the relevance of each
    /// element equally.
    pub fn unchanged(&mut self, operands: &[ValueId], flow: ValueId, y: ValueId) {
        let varying: Vec<_> =
            operands.iter().filter(|&&own| self.walk.program[own].varies).collect();
        let mut share = self.relevance(flow, y);
        if varying.len() > 1 {
            share = self.walk.program.share(Share::of(share).scaled(1.0 / varying.len() as f64));
        }
        varying.into_iter().for_each(|&operand| self.walk.contribute(operand, share));
    }

    /// For `y = gate * up`, where both vary. Each gets half; under CP-LRP the gate gets nothing and
    /// the other all.
    pub fn gated_product(&mut self, [gate, up]: [ValueId; 2], flow: ValueId, y: ValueId) {
        let program = &mut *self.walk.program;
        if self.held == super::Currency::Relevance {
            let half = Share::of(flow).over(y, self.policy.stabilizer / 2.0).scaled(0.5).times(y);
            let half = program.share(half);
            return [gate, up].into_iter().for_each(|factor| self.walk.contribute(factor, half));
        }
        let stops_gate = self.policy.method.holds_gates();
        let share = Share::of(flow).scaled(if stops_gate { 1.0 } else { 0.5 });
        let [for_up, for_gate] = [gate, up].map(|other| program.share(share.times(other)));
        self.walk.contribute(up, for_up);
        if !stops_gate {
            self.walk.contribute(gate, for_gate);
        }
    }

    /// The two factors of a product with its gate first. That is the one that a sigmoid made, or else
    /// the one that is broadcast, as in squeeze and excitation, or else the one that an activation made.
    pub fn gate_first(&self, [a, b]: [ValueId; 2]) -> [ValueId; 2] {
        let [first, second] = [a, b].map(|factor| {
            let op = self.survey.origin::<Activated>(factor).map(|own| own.op);
            let is_sigmoid = matches!(op, Some(UnaryOp::Sigmoid | UnaryOp::HardSigmoid));
            (is_sigmoid, Reverse(self.walk.program.shape(factor).count()), op.is_some())
        });
        if second > first { [b, a] } else { [a, b] }
    }

    /// What attention and its like give their queries, keys and values.
    pub fn attention_shares(&self) -> [f64; 3] {
        if self.policy.method.holds_gates() { [0.0, 0.0, 1.0] } else { [0.25, 0.25, 0.5] }
    }

    /// The rule that the policy has for the layer at hand, or else the epsilon rule.
    pub fn by_rule(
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
        if let Some(norm) = self.survey.norm_after(y).filter(|_| map.can_fold_norm(&shape)) {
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
        self.used = self.held;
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
