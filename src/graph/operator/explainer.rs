//! What a computation calls to pass relevance on, with the rules that several families share. Those of
//! transformers follow Achtibat et al. 2024.

use std::collections::HashMap;

use super::lowering::Lookup;
use super::survey::Survey;
use super::{Computation, Recorded, Walk};
use crate::base::{Dims, Layout, Result, ensure};
use crate::graph::NodeId;
use crate::graph::policy::{Method, Policy};
use crate::graph::program::{Share, ValueId, instruction};
use crate::ops::WriteMode;
use crate::ops::elementwise::BinaryOp;
use crate::ops::reduce::{Reduce, ReduceOp};

/// What flows backward. A value's relevance is the value times its gradient.
#[derive(Clone, Copy, PartialEq)]
enum Currency {
    Relevance,
    Gradient,
}

pub struct Explainer<'a> {
    pub walk: Walk<'a>,
    pub policy: &'a Policy,
    pub survey: Survey<'a>,
    lookups: &'a HashMap<ValueId, Lookup>,
    /// The node of the computation at hand.
    pub node: NodeId,
    /// Between the layers.
    held: Currency,
    /// Within the rule at hand.
    used: Currency,
    /// Of each box.
    pub bounds: Vec<[ValueId; 2]>,
    zeros: Vec<ValueId>,
}

impl<'a> Explainer<'a> {
    pub fn new(
        walk: Walk<'a>,
        policy: &'a Policy,
        tape: &'a [Recorded],
        lookups: &'a HashMap<ValueId, Lookup>,
        explained: ValueId,
        bounds: Vec<[ValueId; 2]>,
    ) -> Self {
        let held =
            if policy.method.is_composite() { Currency::Relevance } else { Currency::Gradient };
        let survey = Survey::new(walk.program, tape, explained);
        let (node, zeros) = (policy.output, Vec::new());
        Self { walk, policy, survey, lookups, node, held, used: held, bounds, zeros }
    }

    /// Passes the flow at a computation's result on to its operands.
    pub fn step(&mut self, recorded: &Recorded) -> Result {
        let Some(flow) = self.walk.gradients[recorded.result.0] else { return Ok(()) };
        self.node = recorded.node;
        if let Some(&lookup) = self.lookups.get(&recorded.result) {
            return self.credit(lookup, recorded.result, flow);
        }
        // Integers are only moved about, and what flows to them is always relevance.
        if !self.policy.method.is_lrp() || !self.walk.program[recorded.result].dtype.is_float() {
            recorded.computation.gradient(&mut self.walk, flow);
            return Ok(());
        }
        // What the rule gives each operand is set apart, in case it must be converted.
        let mut reads = recorded.reads.clone();
        reads.sort_unstable();
        reads.dedup();
        let earlier: Vec<_> = reads.iter().map(|read| self.walk.gradients[read.0].take()).collect();
        self.used = self.held;
        recorded.computation.relevance(self, flow)?;
        for (read, earlier) in reads.into_iter().zip(earlier) {
            if let Some(given) = std::mem::replace(&mut self.walk.gradients[read.0], earlier) {
                let given = self.converted(given, read, self.used, self.held);
                self.walk.contribute(read, given);
            }
        }
        Ok(())
    }

    /// Gives integers the relevance of the floats that stand for them.
    fn credit(
        &mut self,
        Lookup { integers, share }: Lookup,
        floats: ValueId,
        flow: ValueId,
    ) -> Result {
        if self.policy.method == Method::IntegratedGradients {
            // Beside tokens that move, what is derived from them, such as their positions, stays.
            ensure!(
                !self.policy.perturbed.is_empty(),
                Unsupported,
                "integrated gradients supports integer inputs only if they feed an embedding directly"
            );
            return Ok(());
        }
        let relevance = match share {
            None => self.converted(flow, floats, self.held, Currency::Relevance),
            Some(share) => {
                let gradient = self.converted(flow, floats, self.held, Currency::Gradient);
                self.walk.program.binary(BinaryOp::Mul, gradient, share)
            }
        };
        let sums = self.sum(relevance, self.walk.program.shape(integers).len());
        self.walk.contribute(integers, sums);
        Ok(())
    }

    /// Whether relevance flows between the layers. If not, a modified gradient does.
    pub fn holds_relevance(&self) -> bool {
        self.held == Currency::Relevance
    }

    /// The flow at `y` as its gradient. What the rule then contributes counts as gradients.
    pub fn gradient(&mut self, flow: ValueId, y: ValueId) -> ValueId {
        self.gradient_with(self.policy.stabilizer, flow, y)
    }

    /// The same with a stabilizer of the rule's own.
    pub fn gradient_with(&mut self, eps: f64, flow: ValueId, y: ValueId) -> ValueId {
        self.used = Currency::Gradient;
        if self.holds_relevance() {
            self.walk.program.share(Share::of(flow).over(y, eps))
        } else {
            flow
        }
    }

    /// The flow at `y` as its relevance. What the rule then contributes counts as relevance.
    pub fn relevance(&mut self, flow: ValueId, y: ValueId) -> ValueId {
        self.used = Currency::Relevance;
        self.converted(flow, y, self.held, self.used)
    }

    fn converted(
        &mut self,
        flow: ValueId,
        value: ValueId,
        from: Currency,
        to: Currency,
    ) -> ValueId {
        match to {
            _ if from == to => flow,
            Currency::Relevance => self.walk.program.binary(BinaryOp::Mul, flow, value),
            Currency::Gradient => {
                self.walk.program.share(Share::of(flow).over(value, self.policy.stabilizer))
            }
        }
    }

    /// Over all axes but the first few.
    pub fn sum(&mut self, x: ValueId, kept: usize) -> ValueId {
        let (own, program) = (self.walk.program[x], &mut *self.walk.program);
        let shape = own.layout.shape;
        // A sample's elements may lie in any order, as long as they lie together.
        let is_together = kept == 1 && own.layout == Layout::channels_last(shape);
        let x =
            if is_together { x } else { program.converted(x, own.dtype, Layout::packed(shape)) };
        let sums =
            program.value(own.dtype.computed(), shape[..kept].iter().copied().collect::<Dims>());
        program.push(instruction!(reads(x), writes(sums), |ops| {
            let rows = sums.count();
            ops.push(Reduce {
                op: ReduceOp::Sum,
                x: x.part(0, Layout::packed([rows, x.count() / rows.max(1)].into())),
                axis: Some(1),
                mode: WriteMode::Overwrite,
                out: sums.reshaped([rows].into()),
            })
        }));
        sums
    }

    /// All who ask for zeros of one layout share them.
    pub fn zeros_like(&mut self, like: ValueId) -> ValueId {
        let program = &mut *self.walk.program;
        let (dtype, layout) = (program[like].dtype, program[like].layout.densified());
        let known = self.zeros.iter().copied().find(|&zeros| program[zeros].layout == layout);
        known.unwrap_or_else(|| {
            let zeros = program.zeros(dtype, layout);
            self.zeros.push(zeros);
            zeros
        })
    }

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
        if self.held == Currency::Relevance {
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

    /// What attention and its like give their queries, keys and values.
    pub fn attention_shares(&self) -> [f64; 3] {
        if self.policy.method.holds_gates() { [0.0, 0.0, 1.0] } else { [0.25, 0.25, 0.5] }
    }

    /// For a rule that has asked for relevance, but contributes what flows between the layers.
    pub fn skip_conversion(&mut self) {
        self.used = self.held;
    }
}
