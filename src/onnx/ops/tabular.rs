//! The ops of `ai.onnx.ml` that surround the networks of scikit-learn.

use super::ops;
use crate::onnx::prelude::*;
use crate::onnx::tensor::Stored;

ops! { |b, call|
    "ArrayFeatureExtractor"(2) => features(b, call),
    "Scaler"(1) => scale(b, call),
    "ZipMap"(1) => without_labels(call),
}

fn features(b: &Builder, call: &Call) -> Result<NodeId> {
    let x = call.input(0)?;
    let x = if b.rank(x) < 2 { b.unsqueeze(b.flat(x)?, 0)? } else { x };
    b.gather(x, b.flat(call.input(1)?)?, b.rank(x) - 1)
}

fn scale(b: &Builder, call: &Call) -> Result<NodeId> {
    let vector = |name: &str, default: &[f32]| {
        let numbers = call.floats(name)?.unwrap_or(default);
        b.constant(&Stored::of_numbers(
            Dtype::F32,
            [numbers.len()].into(),
            numbers.iter().map(|&own| own.into()),
        )?)
    };
    b.times(
        b.minus(b.as_floats(call.input(0)?)?, vector("offset", &[0.0])?)?,
        vector("scale", &[1.0])?,
    )
}

/// The probabilities stay a tensor, with the classes in the order of their labels.
fn without_labels(call: &Call) -> Result<NodeId> {
    call.allow(&["classlabels_int64s", "classlabels_strings"]);
    call.input(0)
}
