use pulsatrix::*;

use super::elementwise::unary;
use super::softmax::{shifted, softmax};
use super::{Estimate, exact, sum};

/// One term, and its derivative.
pub fn squared_error(prediction: Estimate, target: Estimate) -> (Estimate, Estimate) {
    let difference = prediction - target;
    (exact(0.5) * difference * difference, difference)
}

/// One term, and its derivative.
pub fn bce_with_logits(logit: Estimate, target: Estimate) -> (Estimate, Estimate) {
    (unary(PX_UNARY_SOFTPLUS, logit) - target * logit, unary(PX_UNARY_SIGMOID, logit) - target)
}

/// A row's loss, and its gradient. An ignored row has no class.
pub fn cross_entropy(logits: &[Estimate], class: Option<usize>) -> (Estimate, Vec<Estimate>) {
    let Some(class) = class else { return (exact(0.0), vec![exact(0.0); logits.len()]) };
    let (shifted, mut gradient) = (shifted(logits), softmax(logits));
    gradient[class] = gradient[class] - exact(1.0);
    (sum(shifted.iter().map(|logit| logit.exp())).ln() - shifted[class], gradient)
}
