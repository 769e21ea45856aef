//! An explanation's backward half: the reverse walk under a policy, without any parameter's gradient.

mod conditions;
mod forward;
mod grad_cam;
mod method;
mod rules;
mod structure;

pub use method::Traits;
pub use rules::RuleSettings;

use crate::base::{Context, Dtype, Result, ensure};
use crate::graph::operator::{Explainer, Lowering, Walk};
use crate::graph::policy::{Method, Policy};
use crate::graph::program::{Place, ValueId};
use crate::ops::elementwise::BinaryOp;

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
    let mut filters: Vec<_> =
        policy.conditions.iter().map(|own| own.lower(lowering)).collect::<Result<_>>()?;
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
    let walk = Walk::new(program, graph, false);
    let mut explainer = Explainer::new(walk, policy, tape, lookups, explained, bounds);
    let weighted = explainer.walk.program.binary(BinaryOp::Mul, seed, explained);
    let flow = if explainer.holds_relevance() { weighted } else { seed };
    explainer.walk.contribute(explained, flow);
    for (index, recorded) in tape.iter().enumerate().rev() {
        explainer.filter(&mut filters, recorded.result, index)?;
        explainer.step(recorded).within(graph.label(recorded.node))?;
    }
    while let Some(&of_input) = filters.last() {
        explainer.filter(&mut filters, of_input.value, 0)?;
    }
    let maps = match features {
        Some(features) => explainer.grad_cam(features, mask, &sites)?,
        None => explainer.maps(&sites)?,
    };
    explainer.walk.program.input_gradients = explainer.with_totals(maps, weighted);
    Ok(())
}

impl Explainer<'_> {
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
                Some(flow) => self.relevance(flow, site),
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
}
