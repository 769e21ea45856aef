//! Each layer's rule of relevance. Those of transformers follow Achtibat et al. 2024.

use std::f64::consts::FRAC_2_SQRT_PI;
use std::sync::Arc;

use super::{Currency, Explainer, Method};
use crate::base::{Result, ensure};
use crate::graph::NodeId;
use crate::graph::action::{Action, Ruling, Sharing};
use crate::graph::program::{Instruction, ValueId};
use crate::ops::channel_norm::Statistics;
use crate::ops::elementwise::{BinaryOp, UnaryOp};
use crate::ops::logic::Way;
use crate::ops::pool::PoolOp;
use crate::ops::relevance::{LinearMap, Room, Rule, RuleKind};

impl Explainer<'_> {
    /// Passes `flow` from the instruction's output to its inputs. A rule either takes it as it comes,
    /// or asks for it as [`Self::gradient`] or [`Self::relevance`].
    ///
    /// There is no catch-all arm, so that a new action does not compile without a rule.
    pub(super) fn relate(
        &mut self,
        instruction: &Instruction,
        flow: ValueId,
        node: NodeId,
        origins: &[NodeId],
    ) -> Result {
        let (inputs, outputs) =
            (&instruction.inputs[..], &instruction.written().collect::<Vec<_>>()[..]);
        let (x, y, eps) = (inputs[0], outputs[0], self.policy.stabilizer);
        let holds_relevance = self.held == Currency::Relevance;
        match &instruction.action {
            Action::Linear(_) | Action::Conv(_) => match self.policy.rules[node] {
                Some(own) => self.apply_rule(instruction, own.rule, flow, node)?,
                None => self.by_gradient(instruction, flow),
            },
            Action::Unary(_) if holds_relevance => self.walk.contribute(x, flow),
            Action::Unary(UnaryOp::Relu | UnaryOp::Neg) => {
                self.walk.differentiate(instruction, flow)
            }
            &Action::Unary(op) => {
                let sharing = secant_at_zero(op).map_or(Sharing::over(eps), |at_zero| Sharing {
                    at_zero,
                    ..Sharing::over(0.0)
                });
                self.walk.derive(&[x], Action::Share(sharing), &[y, x, flow]);
            }
            Action::Binary(BinaryOp::Add) if holds_relevance => {
                for &summand in inputs {
                    self.walk.derive(
                        &[summand],
                        Action::Share(Sharing::over(eps)),
                        &[flow, y, summand],
                    );
                }
            }
            Action::Binary(BinaryOp::Mul)
                if inputs.iter().all(|&input| self.survey.of(input).varies) =>
            {
                self.gated_product(instruction, flow)
            }
            Action::Swiglu => self.gated_product(instruction, flow),
            Action::Softmax if holds_relevance => {
                let (dx, sums) = (self.walk.program.like(x), self.walk.program.values[x].shape);
                let outputs = [dx, self.room(sums.with_last(1))];
                self.walk.push(Action::SoftmaxRelevance, &[x, y, flow], &outputs);
                self.walk.contribute(x, dx);
            }
            // A norm's divisor is a constant. The kernels drop its term when told that the input was 0.
            &Action::Norm { centred, .. } => {
                let (dy, zeros) = (self.gradient(flow, y), self.zeros_like(x));
                let mean = centred.then(|| self.zeros_like(outputs[2]));
                let inputs = [&[zeros, inputs[1], dy, outputs[1]], mean.as_slice()].concat();
                self.walk.derive(&[x], Action::NormBackward { centred }, &inputs);
            }
            &Action::ChannelNorm { statistics: statistics @ Statistics::Groups(_), .. } => {
                let (dy, zeros) = (self.gradient(flow, y), self.zeros_like(x));
                let inputs = [zeros, inputs[1], dy, self.zeros_like(outputs[1]), outputs[2]];
                self.walk.derive(&[x], Action::ChannelNormBackward(statistics), &inputs);
            }
            Action::ChannelNorm { .. } => {
                let facts = self.survey.of(x);
                let layer = facts.norm.and(facts.producer).map(|producer| origins[producer]);
                if holds_relevance || layer.is_some_and(|layer| self.policy.rules[layer].is_some())
                {
                    let relevance = self.relevance(flow, y);
                    self.walk.contribute(x, relevance);
                } else {
                    self.by_gradient(instruction, flow);
                }
            }
            &Action::Attention(attending) => {
                let shares = if self.policy.method == Method::CpLrp {
                    [0.0, 0.0, 1.0]
                } else {
                    [0.25, 0.25, 0.5]
                };
                let dy = self.gradient(flow, y);
                self.walk.derive(
                    &inputs[..inputs.len() - usize::from(attending.heads.masked)],
                    Action::AttentionBackward(attending, shares),
                    &[&[dy, y, outputs[1]], inputs].concat(),
                );
            }
            &Action::Scan { scan, .. } => {
                let dy = self.gradient(flow, y);
                self.walk.explain_scan(scan, inputs, dy);
            }
            &Action::Fuzzy(own, _) => {
                let read = [inputs, &[self.relevance(flow, y)]].concat();
                self.walk.derive(inputs, Action::Fuzzy(own, Way::Relevance(eps)), &read);
            }
            // These only move elements.
            Action::Pool(pooling) if pooling.op == PoolOp::Max => {
                self.walk.differentiate(instruction, flow)
            }
            Action::Cast | Action::Position(_) | Action::Channels(_) => {
                self.walk.differentiate(instruction, flow)
            }
            Action::Binary(_)
            | Action::Pool(_)
            | Action::Softmax
            | Action::LogSumExp
            | Action::Rope { .. } => self.by_gradient(instruction, flow),
            Action::Embedding { .. } => {}
            Action::Recurrent(own) => self.relate_recurrence(own, (inputs, outputs), flow),
            Action::Custom(op, name) => {
                let relevance = self.relevance(flow, y);
                let action = Action::CustomRelevance(Arc::clone(op), name.clone());
                self.walk.derive(inputs, action, &[&[y, relevance], inputs].concat());
            }
            Action::Dropout { .. } | Action::Loss(_) | Action::Scale { .. } => {
                unreachable!("only training has this")
            }
            Action::InputGradient(_)
            | Action::WeightGradient
            | Action::BiasGradient
            | Action::UnaryBackward(_)
            | Action::SoftmaxBackward
            | Action::NormBackward { .. }
            | Action::TableGradient { .. }
            | Action::PositionGradient
            | Action::SwigluBackward
            | Action::ScanBackward(_)
            | Action::ChannelsBackward(_)
            | Action::AttentionBackward(..)
            | Action::ConvInputGradient(_)
            | Action::ConvWeightGradient(_)
            | Action::PoolBackward(_)
            | Action::ChannelNormBackward(_)
            | Action::PositionBackward(_)
            | Action::ChannelsToEnd { .. }
            | Action::CustomBackward(..)
            | Action::CustomRelevance(..)
            | Action::Share(_)
            | Action::Sum
            | Action::FoldNorm { .. }
            | Action::LayerRelevance(_)
            | Action::SoftmaxRelevance
            | Action::Store => unreachable!("no node lowers to this action"),
        }
        Ok(())
    }

    /// The epsilon rule through the layer's own derivative.
    fn by_gradient(&mut self, instruction: &Instruction, flow: ValueId) {
        let dy = self.gradient(flow, instruction.outputs[0].expect("it has a flow"));
        self.walk.differentiate(instruction, dy);
    }

    /// Each factor gets half; under CP-LRP the gate gets nothing and the other all.
    fn gated_product(&mut self, instruction: &Instruction, flow: ValueId) {
        let (mut gate, mut up) = (instruction.inputs[0], instruction.inputs[1]);
        let y = instruction.outputs[0].expect("it has a flow");
        if self.held == Currency::Relevance {
            let sharing = Sharing { scale: 0.5, ..Sharing::over(self.policy.stabilizer / 2.0) };
            let half = self.share(sharing, &[flow, y, y]);
            return [gate, up].into_iter().for_each(|factor| self.walk.contribute(factor, half));
        }
        let mut flow = flow;
        if let Action::Swiglu = instruction.action {
            // silu(gate) is gate * sigmoid(gate), of which the second is a constant.
            let opening = self.walk.compute(Action::Unary(UnaryOp::Sigmoid), &[gate], gate);
            flow = self.product(flow, opening);
        } else if self.survey.is_activated(up) && !self.survey.is_activated(gate) {
            (gate, up) = (up, gate);
        }
        let stops_gate = self.policy.method == Method::CpLrp;
        let action = Action::Share(Sharing::scaled(if stops_gate { 1.0 } else { 0.5 }));
        self.walk.derive(&[up], action.clone(), &[flow, gate]);
        if !stops_gate {
            self.walk.derive(&[gate], action, &[flow, up]);
        }
    }

    fn apply_rule(
        &mut self,
        layer: &Instruction,
        rule: Rule,
        flow: ValueId,
        node: NodeId,
    ) -> Result {
        let (x, weight, mut bias) =
            (layer.inputs[0], layer.inputs[1], layer.inputs.get(2).copied());
        let (mut y, mut scale) = (layer.outputs[0].expect("it has a flow"), None);
        let relevance = self.relevance(flow, y);
        let outputs = [self.walk.program.values[weight].shape[0]].into();
        if let Some(norm) = self.survey.of(y).norm.map(|norm| &self.survey.forward[norm]) {
            let Action::ChannelNorm { eps, .. } = norm.action else { unreachable!("it is a norm") };
            let folded = [(); 3].map(|()| self.room(outputs));
            let vectors = [&norm.inputs[1..], bias.as_slice()].concat();
            self.walk.push(Action::FoldNorm { eps }, &vectors, &folded);
            (y, scale, bias) =
                (norm.outputs[0].expect("it had a flow"), Some(folded[0]), Some(folded[1]));
        }

        let mut inputs = vec![relevance, x, weight];
        inputs.extend([bias, scale, rule.reads_output().then_some(y)].into_iter().flatten());
        if rule.kind == RuleKind::ZBox {
            let index = self.policy.boxes().position(|(own, _)| own == node).expect("it is a box");
            let shape = self.walk.program.values[x].shape;
            for bound in self.policy.bounds[index] {
                ensure!(
                    bound.broadcast(&shape) == Some(shape),
                    Shape,
                    "a bound has shape {bound}, which does not broadcast to the input's {shape}"
                );
            }
            inputs.extend(self.bounds[index]);
        }
        let mut results = [x, x, y].map(|like| self.walk.program.like(like)).to_vec();
        results.push(self.room(outputs));
        results.extend(
            Room::holds_weight(&rule, scale.is_some()).then(|| self.walk.program.like(weight)),
        );
        let ruling = Ruling {
            map: match layer.action {
                Action::Conv(conv) => LinearMap::Conv { window: conv.window, groups: conv.groups },
                _ => LinearMap::Dense,
            },
            rule,
            is_nonnegative: self.survey.of(x).is_nonnegative,
            has_bias: bias.is_some(),
            is_scaled: scale.is_some(),
        };
        self.walk.push(Action::LayerRelevance(ruling), &inputs, &results);
        self.walk.contribute(x, results[0]);
        Ok(())
    }
}

/// The limit of `f(x) / x`, where `f(0)` is 0. Where the two sides differ or diverge, it counts as 0.
fn secant_at_zero(op: UnaryOp) -> Option<f64> {
    match op {
        UnaryOp::Identity | UnaryOp::Tanh => Some(1.0),
        UnaryOp::Neg => Some(-1.0),
        UnaryOp::Abs | UnaryOp::Square | UnaryOp::Sqrt | UnaryOp::Relu => Some(0.0),
        UnaryOp::Silu | UnaryOp::Gelu | UnaryOp::GeluTanh => Some(0.5),
        UnaryOp::Erf => Some(FRAC_2_SQRT_PI),
        UnaryOp::Sin => Some(1.0),
        UnaryOp::HardSwish => Some(0.5),
        UnaryOp::LeakyRelu | UnaryOp::Elu => Some(1.0),
        UnaryOp::Exp | UnaryOp::Ln | UnaryOp::Sigmoid | UnaryOp::Softplus => None,
        UnaryOp::HardSigmoid | UnaryOp::Cos => None,
    }
}
