//! Chooses the rule that each layer takes.

use crate::base::{Context, Result, ensure};
use crate::graph::operator::Role;
use crate::graph::policy::{Focus, LayerRule, Method, Policy};
use crate::graph::{Graph, NodeId};
use crate::ops::norm::check_eps;
use crate::ops::relevance::{Rule, RuleKind};

/// The parameters of a method's rules.
#[derive(Clone, Copy)]
pub struct RuleSettings {
    pub composite: Rule,
    /// Under CP-LRP with gamma: that of convolutions, and that of dense layers.
    pub gammas: [f64; 2],
    pub stabilizer: f64,
}

impl RuleSettings {
    /// The rule of a layer that `is_first` among the layers of its kind, and among both kinds.
    fn rule_for(&self, method: Method, is_conv: bool, is_first: [bool; 2]) -> Option<Rule> {
        let Self { composite, gammas, stabilizer } = *self;
        let gamma =
            if method.is_composite() { composite.gamma } else { gammas[usize::from(!is_conv)] };
        let kind = match method {
            // A gamma of 0 is the gradient, which needs no rule.
            Method::CpLrpGamma if gamma != 0.0 => RuleKind::Gamma,
            _ if !method.is_composite() => return None,
            Method::EpsilonPlusFlat if is_first[1] => RuleKind::Flat,
            _ if !is_conv => RuleKind::Epsilon,
            Method::EpsilonPlus | Method::EpsilonPlusFlat => RuleKind::ZPlus,
            Method::EpsilonGammaBox if is_first[0] => RuleKind::ZBox,
            Method::EpsilonGammaBox => RuleKind::Gamma,
            Method::EpsilonAlpha2Beta1 => RuleKind::AlphaBeta,
            _ => RuleKind::Epsilon,
        };
        let eps = if kind == RuleKind::Epsilon { composite.eps } else { stabilizer };
        Some(Rule { kind, eps, gamma, ..composite })
    }
}

impl Policy {
    /// For the inputs' relevance to all of `output`. Later overrides win.
    pub fn new(
        graph: &Graph,
        (method, output): (Method, NodeId),
        settings: &RuleSettings,
        overrides: &mut dyn Iterator<Item = (Option<&str>, Rule)>,
    ) -> Result<Self> {
        check_eps(settings.composite.eps)?;
        check_eps(settings.stabilizer).within("the stabilizer")?;
        for (name, gamma) in ["conv_gamma", "dense_gamma"].into_iter().zip(settings.gammas) {
            Rule { gamma, ..Rule::new(RuleKind::Gamma, settings.stabilizer) }
                .check()
                .within(name)?;
        }
        let mut policy = Self {
            method,
            stabilizer: settings.stabilizer,
            rules: vec![None; graph.nodes.len()],
            bounds: Vec::new(),
            output,
            focus: Focus::All,
            sites: graph.inputs.clone(),
            feature_map: None,
            conditions: Vec::new(),
            perturbed: Vec::new(),
        };
        let exempt =
            if method == Method::CpLrpGamma { graph.without_gamma(output) } else { Vec::new() };
        let mut seen = [false; 2];
        for (id, is_conv) in (0..graph.nodes.len()).filter_map(|id| Some((id, ruled(graph, id)?))) {
            let is_first = [!seen[usize::from(is_conv)], seen == [false; 2]];
            seen[usize::from(is_conv)] = true;
            let rule = settings.rule_for(method, is_conv, is_first);
            policy.rules[id] = rule
                .filter(|_| exempt.get(id) != Some(&true))
                .map(|rule| LayerRule { rule, bounds: 0 });
        }
        for (index, (name, rule)) in overrides.enumerate() {
            policy.set_rule(graph, name, LayerRule { rule, bounds: index + 1 })?;
        }
        for (id, LayerRule { rule, .. }) in policy.layer_rules() {
            rule.check().within(graph.label(id))?;
        }
        Ok(policy)
    }

    fn set_rule(&mut self, graph: &Graph, name: Option<&str>, own: LayerRule) -> Result {
        let (method, kind) = (self.method, own.rule.kind);
        let (layers, others): (Vec<_>, Vec<_>) = (0..graph.nodes.len())
            .filter(|&id| graph.is_named(id, name))
            .partition(|&id| ruled(graph, id).is_some());
        let Some(&first) = layers.first().or(others.first()) else {
            ensure!(name.is_none(), NotFound, "the model has no layer {:?}", name.unwrap_or(""));
            return Ok(());
        };
        let layer = graph.label(first);
        ensure!(
            !layers.is_empty() || name.is_none(),
            Argument,
            "the rule {kind} does not apply to {layer}, which is neither dense nor a convolution"
        );
        ensure!(
            method.is_composite() || method.is_lrp() && own.rule.is_proportional(),
            Argument,
            "the rule {kind} cannot be used for {layer} with the method {method}; choose a composite method"
        );
        layers.into_iter().for_each(|id| self.rules[id] = Some(own));
        Ok(())
    }
}

/// For a layer that takes a rule, whether it is a convolution.
fn ruled(graph: &Graph, id: NodeId) -> Option<bool> {
    match graph.role(id) {
        Role::Dense => Some(false),
        Role::Convolution => Some(true),
        _ => None,
    }
}
