//! Chooses the default method from the layers of a model.

use crate::graph::operator::Role;
use crate::graph::ops::Custom;
use crate::graph::policy::Method;
use crate::graph::{Graph, NodeId};

/// What the layers that lead to an output have, as far as it decides which methods suit them.
#[derive(Clone, Copy)]
pub struct Traits {
    pub has_convolution: bool,
    pub has_attention: bool,
    /// An embedding or SwiGLU.
    pub has_language_layer: bool,
    /// Whether Grad-CAM applies: the first input is images, and some layer is a feature map.
    pub has_feature_map: bool,
    /// These are false if a custom op lacks that callback.
    pub has_relevance: bool,
    pub has_gradient: bool,
}

impl Traits {
    pub fn of(graph: &Graph, output: NodeId) -> Self {
        let (varies, is_needed) = (graph.varying(), graph.needed_for([output]));
        let ids = || (0..=output).filter(|&id| is_needed[id] && varies[id]);
        let has = |role: Role| ids().any(|id| graph.role(id) == role);
        let customs = || ids().filter_map(|id| graph.nodes[id].operator_as::<Custom>());
        let takes_images = graph.nodes[graph.inputs[0]].result.shape.len() == 4;
        Self {
            has_convolution: has(Role::Convolution),
            has_attention: ids().any(|id| graph.attended(id, &varies).is_some()),
            has_language_layer: has(Role::Language),
            has_feature_map: takes_images && graph.last_feature_map(output).is_some(),
            has_relevance: customs().all(Custom::has_relevance),
            has_gradient: customs().all(Custom::has_backward),
        }
    }

    /// The default. `needs_composite` if the caller has given a rule that only composites take.
    pub fn default_method(self, avoids_lrp: bool, needs_composite: bool) -> Method {
        let is_transformer = self.has_attention || self.has_language_layer;
        match self {
            _ if needs_composite && self.has_convolution => Method::EpsilonPlusFlat,
            _ if needs_composite => Method::Epsilon,
            _ if self.has_relevance && !avoids_lrp => match self.has_convolution {
                true => Method::CpLrpGamma,
                false if is_transformer => Method::AttnLrp,
                false => Method::Epsilon,
            },
            Self { has_gradient: false, .. } => Method::Occlusion,
            Self { has_feature_map: true, .. } => Method::GradCam,
            _ => Method::IntegratedGradients,
        }
    }
}
