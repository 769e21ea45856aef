//! What an explanation is of, and which rule each layer takes.

use crate::base::{Context, Dims, Result, ensure, named_enum};
use crate::graph::operator::Role;
use crate::graph::{Graph, NodeId};
use crate::ops::norm::check_eps;
use crate::ops::relevance::{Rule, RuleKind};

named_enum! {
    pub enum Method {
        Auto = "auto",
        Epsilon = "epsilon",
        EpsilonPlus = "epsilon-plus",
        EpsilonPlusFlat = "epsilon-plus-flat",
        EpsilonGammaBox = "epsilon-gamma-box",
        EpsilonAlpha2Beta1 = "epsilon-alpha2-beta1",
        AttnLrp = "AttnLRP",
        CpLrp = "CP-LRP",
        Gradient = "the gradient",
        InputTimesGradient = "input times gradient",
        IntegratedGradients = "integrated gradients",
    }
}

impl Method {
    fn chosen_for(self, graph: &Graph) -> Self {
        let has = |role: Role| graph.nodes.iter().any(|node| node.operator.role() == role);
        match self {
            Self::Auto if has(Role::Transformer) => Self::AttnLrp,
            Self::Auto if has(Role::Convolution) => Self::EpsilonPlusFlat,
            Self::Auto => Self::Epsilon,
            _ => self,
        }
    }

    /// Whether it follows the true gradient, and so has no rules.
    pub fn is_plain(self) -> bool {
        matches!(self, Self::Gradient | Self::InputTimesGradient | Self::IntegratedGradients)
    }

    /// Whether relevance flows between the layers; if not, a gradient does, which a value multiplies.
    pub fn is_composite(self) -> bool {
        !self.is_plain() && !matches!(self, Self::AttnLrp | Self::CpLrp)
    }

    /// `is_first` among the layers of its kind, and among both kinds.
    fn rule_for(self, is_conv: bool, is_first: [bool; 2]) -> Option<RuleKind> {
        Some(match self {
            _ if !self.is_composite() => return None,
            Self::EpsilonPlusFlat if is_first[1] => RuleKind::Flat,
            _ if !is_conv => RuleKind::Epsilon,
            Self::EpsilonPlus | Self::EpsilonPlusFlat => RuleKind::ZPlus,
            Self::EpsilonGammaBox if is_first[0] => RuleKind::ZBox,
            Self::EpsilonGammaBox => RuleKind::Gamma,
            Self::EpsilonAlpha2Beta1 => RuleKind::AlphaBeta,
            _ => RuleKind::Epsilon,
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct LayerRule {
    pub rule: Rule,
    /// Whose bounds the box has: 0 for the method's, or else those of that override, counted from 1.
    pub bounds: usize,
}

/// All of an explanation that its plan depends on.
#[derive(Clone, PartialEq)]
pub struct Policy {
    pub method: Method,
    /// For all divisions but those of the dense layers' epsilon rule.
    pub stabilizer: f64,
    /// Of each node.
    pub rules: Vec<Option<LayerRule>>,
    /// The shapes of each box's bounds, in the order of the nodes.
    pub bounds: Vec<[Dims; 2]>,
    pub output: NodeId,
    /// Where a sequence of outputs is explained, from its end if negative; `None` for all of the output.
    pub position: Option<i64>,
    /// The nodes whose relevance is wanted.
    pub sites: Vec<NodeId>,
}

impl Policy {
    /// `composite` has the parameters of a composite's rules. Later overrides win.
    pub fn new(
        graph: &Graph,
        method: Method,
        (composite, stabilizer): (Rule, f64),
        overrides: &mut dyn Iterator<Item = (Option<&str>, Rule)>,
    ) -> Result<Self> {
        check_eps(composite.eps)?;
        check_eps(stabilizer).within("the stabilizer")?;
        let mut policy = Self {
            method: method.chosen_for(graph),
            stabilizer,
            rules: vec![None; graph.nodes.len()],
            bounds: Vec::new(),
            output: graph.first_output(),
            position: None,
            sites: graph.inputs.clone(),
        };
        let mut seen = [false; 2];
        for (id, is_conv) in (0..graph.nodes.len()).filter_map(|id| Some((id, ruled(graph, id)?))) {
            let is_first = [!seen[usize::from(is_conv)], seen == [false; 2]];
            seen[usize::from(is_conv)] = true;
            policy.rules[id] = policy.method.rule_for(is_conv, is_first).map(|kind| {
                let eps = if kind == RuleKind::Epsilon { composite.eps } else { stabilizer };
                LayerRule { rule: Rule { kind, eps, ..composite }, bounds: 0 }
            });
        }
        for (index, (name, rule)) in overrides.enumerate() {
            policy.set_rule(graph, name, LayerRule { rule, bounds: index + 1 })?;
        }
        for (id, LayerRule { rule, .. }) in policy.layer_rules() {
            rule.check().within(graph.label(id))?;
        }
        Ok(policy)
    }

    pub fn layer_rules(&self) -> impl Iterator<Item = (NodeId, &LayerRule)> {
        self.rules.iter().enumerate().filter_map(|(id, rule)| Some((id, rule.as_ref()?)))
    }

    pub fn boxes(&self) -> impl Iterator<Item = (NodeId, &LayerRule)> {
        self.layer_rules().filter(|(_, own)| own.rule.kind == RuleKind::ZBox)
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
            "the rule {kind} does not fit {layer}, which is neither dense nor a convolution"
        );
        ensure!(
            method.is_composite() || !method.is_plain() && own.rule.is_proportional(),
            Argument,
            "the rule {kind} does not fit {layer} under {method}; it needs a composite"
        );
        layers.into_iter().for_each(|id| self.rules[id] = Some(own));
        Ok(())
    }
}

/// For a layer that takes a rule, whether it is a convolution.
fn ruled(graph: &Graph, id: NodeId) -> Option<bool> {
    match graph.nodes[id].operator.role() {
        Role::Dense => Some(false),
        Role::Convolution => Some(true),
        _ => None,
    }
}
