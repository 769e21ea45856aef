//! The norms. Most are spelled out, and the patterns make the fused layer of them where it serves.

use super::ops;
use crate::onnx::builder::{Parameter, Training};
use crate::onnx::call::axis_in;
use crate::onnx::prelude::*;
use crate::onnx::views::are_equal;

ops! { |b, call|
    "BatchNormalization"(5) => batch_norm(b, call),
    "GroupNormalization"(3) => group_norm(b, call),
    "InstanceNormalization"(3) => instance_norm(b, call),
    "LayerNormalization"(3) => layer_norm(b, call, true),
    "LpNormalization"(1) => unit_norm(b, call),
    "MeanVarianceNormalization"(1) => standard_scores(b, call),
    "RMSNormalization"(2) => layer_norm(b, call, false),
}

fn epsilon(call: &Call) -> Result<f64> {
    call.allow(&["stash_type"]);
    call.float("epsilon", 1e-5f32.into())
}

/// The result, the mean and the deviation.
fn standardize(
    b: &Builder,
    x: NodeId,
    axes: &[usize],
    eps: f64,
    centred: bool,
) -> Result<[NodeId; 3]> {
    let mean = b.reduce(ReduceOp::Mean, x, axes)?;
    let x = if centred { b.minus(x, mean)? } else { x };
    let variance =
        b.reduce(ReduceOp::Mean, b.binary(BinaryOp::Pow, x.into(), 2.0.into())?, axes)?;
    let (op, eps) = (BinaryOp::Add, b.scalar(b.floats, eps)?);
    let deviation =
        b.unary(UnaryOp::Sqrt, b.add(Arithmetic { op, a: variance, b: eps, broadcasts: true })?)?;
    Ok([b.over(x, deviation)?, mean, deviation])
}

fn layer_norm(b: &Builder, call: &Call, centred: bool) -> Result<Vec<NodeId>> {
    let (x, sizes) = (call.input(0)?, b.sizes(call.input(0)?)?);
    let axis = call.axis(-1, sizes.len())?;
    let rows = b.replace_axes(x, axis..sizes.len(), &[b.product_of(&sizes[axis..])?])?;
    let [y, mean, deviation] = standardize(b, rows, &[axis], epsilon(call)?, centred)?;
    let y = b.times(b.reshape(y, &sizes)?, call.input(1)?)?;
    let mut outputs = vec![call.optional(2).map_or(Ok(y), |bias| b.plus(y, bias))?];
    if call.wants(1) || call.wants(2) {
        for statistic in [mean, b.over(1.0, deviation)?] {
            outputs.push(b.replace_axes(
                statistic,
                axis..axis + 1,
                &vec![1.0.into(); sizes.len() - axis],
            )?);
        }
    }
    Ok(outputs)
}

/// Applies inputs 1 and 2 as the weight and the bias of each channel.
fn affine(b: &Builder, call: &Call, y: NodeId) -> Result<NodeId> {
    let [weight, bias] = [1, 2].map(|input| b.along(call.input(input)?, 1, b.rank(y)));
    b.plus(b.times(y, weight?)?, bias?)
}

fn in_groups(b: &Builder, x: NodeId, groups: Count, eps: f64) -> Result<NodeId> {
    let sizes = b.sizes(x)?;
    ensure!(
        sizes.len() >= 2,
        Format,
        "the input has shape {}, expected a channel axis",
        b.shape(x)
    );
    if let (Some(channels), Some(groups), ..=4) =
        (b.shape(x)[1].fixed(), groups.fixed(), sizes.len())
    {
        let [weight, bias] = [1.0, 0.0].map(|number| b.filled(b.floats, [channels], number));
        return b.add(ChannelNorm {
            x,
            weight: weight?,
            bias: bias?,
            eps,
            over: Over::Groups(groups as usize),
        });
    }
    let rows = b.reshape(x, &[sizes[0], groups, Count::REST])?;
    b.reshape(standardize(b, rows, &[2], eps, true)?[0], &sizes)
}

fn group_norm(b: &Builder, call: &Call) -> Result<NodeId> {
    ensure!(call.opset >= 21, Unsupported, "the op is supported from opset 21 on");
    affine(
        b,
        call,
        in_groups(b, call.input(0)?, call.positive("num_groups", 0)?.into(), epsilon(call)?)?,
    )
}

/// PyTorch spells group norm as an instance norm of the groups, which has no weights of its own.
fn instance_norm(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, eps) = (call.input(0)?, epsilon(call)?);
    let (shape, groups) = (b.shape(x), b.size(x, 1)?);
    let is_bare = [b.uniform(call.input(1)?), b.uniform(call.input(2)?)] == [Some(1.0), Some(0.0)];
    let has_groups = |&whole: &NodeId| {
        let own = b.shape(whole);
        let counts = own.get(1).and_then(Dim::fixed).zip(shape[1].fixed());
        is_bare
            && counts.is_some_and(|(channels, groups)| channels.is_multiple_of(groups))
            && are_equal(&own[..1], &shape[..1])
    };
    match b.view(x, |own: &Reshape| own.x).filter(has_groups) {
        Some(whole) => b.reshape(in_groups(b, whole, groups, eps)?, &b.sizes(x)?),
        None => affine(b, call, in_groups(b, x, groups, eps)?),
    }
}

fn batch_norm(b: &Builder, call: &Call) -> Result<NodeId> {
    call.require_int("training_mode", 0, 0)?;
    call.require_int("spatial", 1, 1)?;
    let (x, eps, momentum) = (call.input(0)?, epsilon(call)?, 1.0 - call.float("momentum", 0.9)?);
    let (mean, variance, rank) = (call.input(3)?, call.input(4)?, b.rank(x));
    if let ([Some(mean), Some(variance)], 2..=4) =
        ([mean, variance].map(|own| b.parameter(own)), rank)
    {
        let statistic = |own: Parameter| {
            let shape = [own.stored.shape.count()].into();
            b.weight(Parameter { state: Training::Frozen, ..own }, shape, Start::Statistic(0.0))
        };
        let over = Over::Batch {
            running_mean: statistic(mean)?,
            running_variance: statistic(variance)?,
            momentum,
        };
        return b.add(ChannelNorm { x, weight: call.input(1)?, bias: call.input(2)?, eps, over });
    }
    let deviation = b.unary(UnaryOp::Sqrt, b.plus(variance, eps)?)?;
    affine(b, call, b.over(b.minus(x, b.along(mean, 1, rank)?)?, b.along(deviation, 1, rank)?)?)
}

fn unit_norm(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, p) = (call.input(0)?, call.int("p", 2)?);
    ensure!(matches!(p, 1 | 2), Format, "p is {p}, expected 1 or 2");
    let terms = b.unary(if p == 1 { UnaryOp::Abs } else { UnaryOp::Square }, x)?;
    let sum = b.reduce(ReduceOp::Sum, terms, &[call.axis(-1, b.rank(x))?])?;
    let sum = b.choose(b.compare(CompareOp::Eq, sum, 0.0)?, 1.0, sum)?;
    b.over(x, if p == 1 { sum } else { b.unary(UnaryOp::Sqrt, sum)? })
}

fn standard_scores(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, axes) = (call.input(0)?, call.ints("axes")?.unwrap_or(&[0, 2, 3]));
    let axes = axes.iter().map(|&axis| axis_in(axis, b.rank(x))).collect::<Result<Vec<_>>>()?;
    let [_, mean, deviation] = standardize(b, x, &axes, 0.0, true)?;
    b.over(b.minus(x, mean)?, b.plus(deviation, call.float("epsilon", 1e-9)?)?)
}
