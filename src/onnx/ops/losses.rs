//! The losses over classes, for models that were exported with theirs.

use super::ops;
use crate::onnx::prelude::*;

ops! { |b, call|
    "NegativeLogLikelihoodLoss"(3) => negative_log_likelihood(b, call, call.input(0)?),
    "SoftmaxCrossEntropyLoss"(3) => cross_entropy(b, call),
}

fn cross_entropy(b: &Builder, call: &Call) -> Result<Vec<NodeId>> {
    let logarithms = b.add(LogSoftmax { x: call.input(0)?, axis: 1 })?;
    Ok(vec![negative_log_likelihood(b, call, logarithms)?, logarithms])
}

fn negative_log_likelihood(b: &Builder, call: &Call, logarithms: NodeId) -> Result<NodeId> {
    let targets = call.input(1)?;
    let counts = match call.optional_int("ignore_index")? {
        Some(ignored) => b.compare(CompareOp::Ne, targets, ignored as f64)?,
        None => b.compare(CompareOp::Eq, targets, targets)?,
    };
    let targets = b.choose(counts, targets, 0.0)?;
    let weights = call
        .optional(2)
        .map_or_else(|| b.scalar(b.floats, 1.0), |own| b.gather(own, targets, 0))?;
    let weights = b.choose(counts, weights, 0.0)?;
    let picked = b.gather_elements(logarithms, b.unsqueeze(targets, 1)?, 1)?;
    let terms = b.times(b.unary(UnaryOp::Neg, b.replace_axes(picked, 1..2, &[])?)?, weights)?;
    let terms = b.choose(counts, terms, 0.0)?;
    let total = |x| b.add(Reduction { op: ReduceOp::Sum, x, axes: Vec::new(), keeps_axes: false });
    match call.choice("reduction", &[("mean", Some(true)), ("sum", Some(false)), ("none", None)])? {
        Some(true) => b.over(total(terms)?, total(weights)?),
        Some(false) => total(terms),
        None => Ok(terms),
    }
}
