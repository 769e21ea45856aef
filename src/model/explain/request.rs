//! What a caller asks of an explanation, and the policy that follows from it for a graph.

use super::target::Target;
use crate::base::{Context, Result, ensure, error};
use crate::device::{Bound, Device};
use crate::graph::{Condition, Graph, Method, NodeId, Policy, RuleSettings, Traits};
use crate::memory::Tensor;
use crate::ops::relevance::Rule;
use crate::ops::{Operand, bind};

const MAX_STEPS: u64 = 1 << 20;

/// With the bounds that the box rule reads.
type BoundedRule = (Rule, [Bound; 2]);

#[derive(Clone)]
pub struct Request<'a> {
    pub method: Method,
    pub avoids_lrp: bool,
    pub settings: RuleSettings,
    /// Of the method's box.
    pub bounds: [Bound; 2],
    /// For the layers under a name, or for all.
    pub overrides: Vec<(Option<&'a str>, BoundedRule)>,
    /// `None` for the first output.
    pub output: Option<NodeId>,
    pub target: Target,
    /// `None` for the inputs.
    pub sites: Option<Vec<NodeId>>,
    pub conditions: Vec<Condition>,
    /// Of Grad-CAM; `None` for the last.
    pub feature_map: Option<NodeId>,
    /// Of integrated gradients and of SmoothGrad.
    pub steps: u64,
    /// One for each input, or none.
    pub baselines: Vec<Tensor>,
    /// Of SmoothGrad.
    pub noise: f64,
    pub seed: u64,
    /// The side of the parts that are removed, and the step of occlusion; 0 to have them chosen.
    pub patch: usize,
    pub stride: usize,
    pub removal_steps: u64,
}

pub(super) fn check_steps(name: &str, steps: u64) -> Result<usize> {
    ensure!(
        (1..=MAX_STEPS).contains(&steps),
        Argument,
        "{name} is {steps}, expected 1 to {MAX_STEPS}"
    );
    Ok(steps as usize)
}

impl Request<'_> {
    pub(super) fn output_in(&self, graph: &Graph) -> Result<NodeId> {
        let output = self.output.unwrap_or_else(|| graph.first_output());
        let dtype = graph.node(output)?.result.dtype;
        ensure!(
            dtype.is_float(),
            Dtype,
            "node {output} has dtype {dtype}, expected a floating-point dtype"
        );
        Ok(output)
    }

    pub(super) fn sites_in(&self, graph: &Graph) -> Result<Vec<NodeId>> {
        let sites = self.sites.as_deref().unwrap_or(graph.inputs());
        ensure!(!sites.is_empty(), Argument, "relevance_count is 0, expected at least 1");
        sites.iter().try_for_each(|&node| graph.node(node).map(drop))?;
        Ok(sites.to_vec())
    }

    /// The position of the input whose map is scored: the first site if that is one, or else the first input.
    pub(super) fn scored_input(&self, graph: &Graph) -> usize {
        let first = self.sites.as_ref().and_then(|sites| sites.first());
        graph.inputs().iter().position(|input| Some(input) == first).unwrap_or(0)
    }

    /// Whether it gives a rule that only composites take.
    pub(super) fn needs_composite(&self) -> bool {
        self.overrides.iter().any(|(_, (rule, _))| !rule.is_proportional())
    }

    /// With the lower and upper bound of each box.
    pub(super) fn policy(&self, graph: &Graph, device: &Device) -> Result<(Policy, Vec<&Bound>)> {
        let output = self.output_in(graph)?;
        let method = match self.method {
            Method::Auto => {
                let has_rules = !self.overrides.is_empty();
                let traits = Traits::of(graph, output);
                let traits = Traits {
                    // Grad-CAM gives one map, of the first input.
                    has_feature_map: traits.has_feature_map
                        && self.sites_in(graph)? == graph.inputs()[..1],
                    has_relevance: traits.has_relevance || has_rules,
                    ..traits
                };
                traits.default_method(self.avoids_lrp, self.needs_composite() && !self.avoids_lrp)
            }
            method => method,
        };
        ensure!(
            !(self.avoids_lrp && method.is_lrp()),
            Argument,
            "avoid_lrp is set, but the method is {method}"
        );
        let overrides = &mut self.overrides.iter().map(|&(name, (rule, _))| (name, rule));
        let mut policy = Policy::new(graph, (method, output), &self.settings, overrides)?;
        (policy.focus, policy.sites) = (self.target.focus(), self.sites_in(graph)?);
        if method == Method::GradCam {
            let found = self.feature_map.or_else(|| graph.last_feature_map(output));
            policy.feature_map = Some(found.ok_or_else(|| {
                error!(
                    Unsupported,
                    "Grad-CAM found no convolution or attention layer; set feature_map"
                )
            })?);
        }
        ensure!(
            self.conditions.is_empty() || method != Method::Occlusion,
            Argument,
            "occlusion does not propagate through the layers, so it takes no conditions"
        );
        policy.conditions = self.conditions.clone();
        policy.watched().try_for_each(|node| graph.node(node).map(drop))?;

        let mut bounds = Vec::new();
        for (node, own) in policy.boxes() {
            let pair =
                own.bounds.checked_sub(1).map_or(&self.bounds, |index| &self.overrides[index].1.1);
            Bound::check(pair).within(graph.label(node))?;
            for bound in pair {
                if let Bound::Tensor(tensor) = bound {
                    bind(&[Operand::input("a bound", &**tensor)], device.id())?;
                }
            }
            bounds.push(pair);
        }
        policy.bounds = bounds.iter().map(|pair| pair.each_ref().map(Bound::shape)).collect();
        Ok((policy, bounds.into_iter().flatten().collect()))
    }
}
