//! What an explanation is of, and by which method and rules it is computed.

use super::NodeId;
use crate::base::{Dims, named_enum};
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
        CpLrpGamma = "CP-LRP with gamma",
        GradCam = "Grad-CAM",
        SmoothGrad = "SmoothGrad",
        Occlusion = "occlusion",
        MostFaithful = "the most faithful",
    }
}

impl Method {
    /// Whether it propagates relevance by rules. The others follow the true gradient, or need none.
    pub fn is_lrp(self) -> bool {
        self.is_composite() || self == Self::AttnLrp || self.holds_gates()
    }

    /// Whether relevance flows between the layers; if not, a gradient does, which a value multiplies.
    pub fn is_composite(self) -> bool {
        matches!(
            self,
            Self::Epsilon
                | Self::EpsilonPlus
                | Self::EpsilonPlusFlat
                | Self::EpsilonGammaBox
                | Self::EpsilonAlpha2Beta1
        )
    }

    /// Whether the plan's result is the gradient itself.
    pub fn gives_gradient(self) -> bool {
        matches!(self, Self::Gradient | Self::SmoothGrad | Self::IntegratedGradients)
    }

    /// Whether gates and the weights of attention count as constants.
    pub fn holds_gates(self) -> bool {
        matches!(self, Self::CpLrp | Self::CpLrpGamma)
    }
}

/// Which elements of the output node are explained.
#[derive(Clone, Copy, PartialEq)]
pub enum Focus {
    All,
    /// The classes at a position of a sequence, from its end if negative.
    Position(i64),
    /// The classes at a row and a column of images.
    Pixel([i64; 2]),
    /// The cosine between each sample's output and its row of the last port.
    Similarity,
}

/// A node, and its channels that pass.
#[derive(Clone, PartialEq)]
pub struct Condition {
    pub node: NodeId,
    pub channels: Vec<i64>,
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
    pub focus: Focus,
    /// The nodes whose relevance is wanted.
    pub sites: Vec<NodeId>,
    /// Of Grad-CAM.
    pub feature_map: Option<NodeId>,
    pub conditions: Vec<Condition>,
    /// The lookups that the plan changes. Each has a port after the inputs: for SmoothGrad with noise
    /// for each of its elements, and else with the share of each integer's floats that is removed.
    pub perturbed: Vec<NodeId>,
}

impl Policy {
    /// The nodes at which the walk looks, each of which needs a value of its own.
    pub fn watched(&self) -> impl Iterator<Item = NodeId> {
        let conditioned = self.conditions.iter().map(|condition| condition.node);
        self.sites.iter().copied().chain(self.feature_map).chain(conditioned)
    }

    pub fn layer_rules(&self) -> impl Iterator<Item = (NodeId, &LayerRule)> {
        self.rules.iter().enumerate().filter_map(|(id, rule)| Some((id, rule.as_ref()?)))
    }

    pub fn boxes(&self) -> impl Iterator<Item = (NodeId, &LayerRule)> {
        self.layer_rules().filter(|(_, own)| own.rule.kind == RuleKind::ZBox)
    }
}
