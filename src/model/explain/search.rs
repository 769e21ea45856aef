//! Tries the methods and gammas that suit a model on a batch, and explains with the most faithful.

use super::{Explaining, Explanation, Request};
use crate::base::{ErrorKind, Result, error, zeroed};
use crate::graph::{Method, RuleSettings, Traits};
use crate::memory::Tensor;

/// Of convolutions and of dense layers.
const GAMMAS: [[f64; 2]; 4] = [[0.05, 0.01], [0.25, 0.05], [1.0, 0.25], [4.0, 1.0]];

/// The default comes first, and so wins a tie.
fn candidates<'a>(request: &Request<'a>, traits: Traits) -> Vec<Request<'a>> {
    let by = |method| Request { method, ..request.clone() };
    let mut all = vec![by(Method::Auto)];
    if traits.has_relevance && !request.avoids_lrp {
        let is_transformer = traits.has_attention || traits.has_language_layer;
        let with = |gammas| Request {
            settings: RuleSettings { gammas, ..request.settings },
            ..by(Method::CpLrpGamma)
        };
        all.extend(GAMMAS.map(with));
        all.extend([Method::AttnLrp, Method::CpLrp].map(by).into_iter().filter(|_| is_transformer));
        all.extend(
            (traits.has_convolution && !is_transformer).then(|| by(Method::EpsilonPlusFlat)),
        );
    }
    // These take no rules.
    if traits.has_gradient && request.overrides.is_empty() {
        all.extend(traits.has_feature_map.then(|| by(Method::GradCam)));
        all.extend([Method::InputTimesGradient, Method::IntegratedGradients].map(by));
    }
    all.retain(|own| {
        own.method == Method::Auto || own.method.is_composite() || !request.needs_composite()
    });
    all
}

impl Explaining<'_> {
    pub(super) fn search(
        &mut self,
        request: &Request,
        relevance: &[Tensor],
    ) -> Result<Vec<Explanation>> {
        let graph = self.graph;
        let (output, input) = (request.output_in(graph)?, request.scored_input(graph));
        self.check_relevance(relevance, &self.shapes_of(&request.sites_in(graph)?)?)?;
        let map = [self.floats(*self.inputs[input].shape())?];

        let (mut tried, mut best) = (Vec::new(), None::<(f64, Vec<f64>, Request)>);
        for candidate in candidates(request, Traits::of(graph, output)) {
            let on_input =
                Request { sites: Some(vec![graph.inputs()[input]]), ..candidate.clone() };
            let policy = self.task(&on_input)?.policy;
            if tried.contains(&policy) {
                continue;
            }
            let scored = self.explain(&on_input, &map).and_then(|_| self.score(&on_input, &map[0]));
            // A method may not fit the model, or may overflow in it. What the caller got wrong shows in the first.
            let is_unfit =
                |kind| matches!(kind, ErrorKind::Unsupported | ErrorKind::Shape | ErrorKind::Data);
            let (is_first, method) = (tried.is_empty(), policy.method);
            tried.push(policy);
            let scored = match scored {
                Err(fault) if !is_first && is_unfit(fault.kind()) => continue,
                scored => scored?,
            };
            let mut gains = zeroed(self.rows)?;
            gains.iter_mut().zip(&scored).for_each(|(gain, own)| *gain = own.gain());
            let total: f64 = gains.iter().sum();
            if total.is_finite() && best.as_ref().is_none_or(|(most, ..)| total > *most) {
                best = Some((total, gains, Request { method, ..candidate }));
            }
        }
        let (_, gains, winner) =
            best.ok_or_else(|| error!(Data, "the model's scores are not finite"))?;
        let mut samples = self.explain(&winner, relevance)?;
        samples.iter_mut().zip(gains).for_each(|(sample, gain)| sample.gain = Some(gain));
        Ok(samples)
    }
}
