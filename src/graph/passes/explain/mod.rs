//! An explanation's backward half: the reverse walk under a policy, without any parameter's gradient.

mod conditions;
mod forward;
mod grad_cam;
mod method;
mod policy;
mod rules;
mod structure;
mod survey;

use std::collections::HashMap;

pub use conditions::Condition;
pub use method::{Method, Traits};
pub use policy::{Focus, Policy, RuleSettings};
pub use rules::Layer;

use self::conditions::Filter;
use self::survey::Survey;
use super::lower::Lookup;
use super::{Lowering, Recorded, Walk};
use crate::base::{Context, Dims, Dtype, Layout, Result, ensure};
use crate::graph::NodeId;
use crate::graph::instruction::instruction;
use crate::graph::ops::Share;
use crate::graph::program::{Place, ValueId};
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
    node: NodeId,
    /// Between the layers.
    held: Currency,
    /// Within the rule at hand.
    used: Currency,
    /// Of each box.
    bounds: Vec<[ValueId; 2]>,
    zeros: Vec<ValueId>,
    /// The conditions that the walk has not yet come to.
    filters: Vec<Filter>,
}

/// The forward half gives what is explained. The seeds are the weight of each of its elements in the
/// score, and the boxes' bounds.
///
/// The results are each site's relevance, and then each sample's score and total relevance. For
/// integrated gradients they are each site's gradient and the score, and the sites are outputs too.
/// Occlusion has no backward half.
pub fn append(lowering: &mut Lowering, policy: &Policy) -> Result {
    let explained = lowering.explained(policy).within(lowering.graph.label(policy.output))?;
    let sites: Vec<_> = policy.sites.iter().map(|&site| lowering.value(site)).collect();
    let features = policy.feature_map.map(|node| (node, lowering.value(node)));
    let mask = features.and(lowering.graph.padding_mask());
    let mask = mask.map(|input| lowering.value(lowering.graph.inputs()[input]));
    let filters = policy.conditions.iter().map(|own| own.lower(lowering)).collect::<Result<_>>()?;
    let nodes = policy.sites.iter().copied().chain(policy.feature_map).chain([policy.output]);
    let values: Vec<_> = nodes.map(|node| (node, lowering.value(node))).collect();
    let Lowering { program, graph, tape, lookups, extra_ports, .. } = lowering;
    program.ports.append(extra_ports);
    let batch = program.shape(program.ports[0]).first().copied();
    for (node, value) in values {
        let is_parameter = matches!(program[value].place, Place::Weight(_));
        ensure!(
            !is_parameter && batch.is_some() && program.shape(value).first().copied() == batch,
            Argument,
            "node {node} is a parameter or has no batch axis, so it has no relevance"
        );
    }
    program.outputs = vec![explained];
    if policy.method == Method::Occlusion {
        return Ok(());
    }
    let seed = program.like(explained);
    let bounds: Vec<_> = (policy.bounds.iter())
        .map(|shapes| shapes.map(|shape| program.value(Dtype::F64, shape)))
        .collect();
    program.seeds = [&[seed], bounds.as_flattened()].concat();
    if policy.method == Method::IntegratedGradients {
        program.outputs.extend(&sites);
    }

    program.is_reversing = true;
    let held = if policy.method.is_composite() { Currency::Relevance } else { Currency::Gradient };
    let mut explainer = Explainer {
        survey: Survey::new(program, tape, explained),
        walk: Walk::new(program, graph, false),
        policy,
        lookups,
        node: policy.output,
        held,
        used: held,
        bounds,
        zeros: Vec::new(),
        filters,
    };
    let weighted = explainer.walk.program.binary(BinaryOp::Mul, seed, explained);
    explainer.walk.contribute(explained, if held == Currency::Relevance { weighted } else { seed });
    for (index, recorded) in tape.iter().enumerate().rev() {
        explainer.filter(recorded.result, index)?;
        explainer.step(recorded).within(graph.label(recorded.node))?;
    }
    while let Some(of_input) = explainer.filters.last() {
        explainer.filter(of_input.value, 0)?;
    }
    let maps = match features {
        Some(features) => explainer.grad_cam(features, mask, &sites)?,
        None => explainer.maps(&sites)?,
    };
    explainer.walk.program.input_gradients = explainer.with_totals(maps, weighted);
    Ok(())
}

impl Explainer<'_> {
    fn step(&mut self, recorded: &Recorded) -> Result {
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

    fn maps(&mut self, sites: &[ValueId]) -> Result<Vec<ValueId>> {
        let (method, mut results) = (self.policy.method, Vec::new());
        for (&node, &site) in self.policy.sites.iter().zip(sites) {
            results.push(match self.walk.gradients[site.0] {
                None => self.walk.zeros_for(site),
                Some(flow) if !self.walk.program[site].dtype.is_float() => {
                    ensure!(
                        method != Method::Gradient,
                        Argument,
                        "{}: tokens have no gradient; explain the node of their embedding instead",
                        self.walk.graph.label(node)
                    );
                    flow
                }
                Some(flow) if method.gives_gradient() => flow,
                Some(flow) => self.converted(flow, site, self.held, Currency::Relevance),
            });
        }
        Ok(results)
    }

    /// Appends each sample's score, and the sum of its maps.
    fn with_totals(&mut self, mut maps: Vec<ValueId>, weighted: ValueId) -> Vec<ValueId> {
        let totals: Vec<_> = maps.iter().map(|&map| self.sum(map, 1)).collect();
        maps.push(self.sum(weighted, 1));
        if self.policy.method != Method::IntegratedGradients {
            let program = &mut *self.walk.program;
            maps.extend(totals.into_iter().reduce(|a, b| program.binary(BinaryOp::Add, a, b)));
        }
        maps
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
    fn sum(&mut self, x: ValueId, kept: usize) -> ValueId {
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
}
