//! Attention and rotary embedding. Attention is spelled out, and its pattern fuses what the kernel can do.

use super::ops;
use crate::onnx::prelude::*;

ops! { |b, call|
    "Attention"(7) => attention(b, call),
    "RotaryEmbedding"(4) => rotary(b, call),
}

/// As (batch, heads, length, channels). An input without an axis of heads has their number in an attribute.
fn in_heads(b: &Builder, call: &Call, input: usize, name: &str) -> Result<NodeId> {
    let x = call.input(input)?;
    match b.sizes(x)?[..] {
        [_, _, _, _] => {
            call.allow(&[name]);
            Ok(x)
        }
        [_, _, channels] => {
            let heads = call.positive(name, 0)?;
            b.move_axis(
                b.replace_axes(x, 2..3, &[heads.into(), b.quotient(channels, heads)?])?,
                2,
                1,
            )
        }
        _ => {
            Err(error!(Format, "input {input} has the shape {}, expected 3 or 4 axes", b.shape(x)))
        }
    }
}

/// The inverse of [`in_heads`] for the first input.
fn like_first_input(b: &Builder, call: &Call, y: NodeId) -> Result<NodeId> {
    if b.rank(call.input(0)?) == 4 {
        return Ok(y);
    }
    let y = b.move_axis(y, 1, 2)?;
    b.replace_axes(y, 2..4, &[b.product_of(&b.sizes(y)?[2..])?])
}

/// Adds the given mask, and hides the keys that the settings put out of a query's reach.
fn masked(b: &Builder, call: &Call, mut scores: NodeId) -> Result<NodeId> {
    let (queries, keys) = (b.size(scores, 2)?, b.size(scores, 3)?);
    let mut shown = Vec::new();
    if let Some(mask) = call.optional(3) {
        let (last, is_bool) = (b.rank(mask).max(1) - 1, b.dtype(mask) == Dtype::Bool);
        let missing = b.difference(keys, b.size(mask, last)?)?;
        let mask = b.pad(
            mask,
            last,
            [0.0.into(), missing],
            (PadMode::Constant, if is_bool { 0.0 } else { f64::NEG_INFINITY }),
        )?;
        if is_bool { shown.push(mask) } else { scores = b.plus(scores, mask)? }
    }
    // The queries are the last of the keys that came before, or of those that are not padding.
    let (key, lengths) =
        (b.ramp(keys, 1, 2)?, call.optional(6).map(|own| b.along(own, 0, 4)).transpose()?);
    let first = match (call.optional(4), lengths) {
        (Some(past), _) => b.value(b.size(past, 2)?, Dtype::I64)?,
        (_, Some(lengths)) => b.minus(lengths, b.value(queries, Dtype::I64)?)?,
        _ => b.scalar(Dtype::I64, 0.0)?,
    };
    let query = b.plus(b.ramp(queries, 0, 2)?, first)?;
    shown.extend(lengths.map(|lengths| b.compare(CompareOp::Lt, key, lengths)).transpose()?);
    if call.flag("is_causal", false)? {
        shown.push(b.compare(CompareOp::Le, key, query)?);
    }
    for (name, op, sign) in
        [("left_window_size", CompareOp::Ge, -1.0), ("right_window_size", CompareOp::Le, 1.0)]
    {
        if let size @ 0.. = call.int(name, -1)? {
            shown.push(b.compare(op, key, b.plus(query, sign * size as f64)?)?);
        }
    }
    shown.into_iter().try_fold(scores, |scores, shown| b.choose(shown, scores, f64::NEG_INFINITY))
}

fn attention(b: &Builder, call: &Call) -> Result<Vec<NodeId>> {
    call.allow(&["softmax_precision"]);
    let queries = in_heads(b, call, 0, "q_num_heads")?;
    let present = |input: usize| {
        let own = in_heads(b, call, input, "kv_num_heads")?;
        b.concat(call.optional(input + 3).into_iter().chain([own]).collect(), 2)
    };
    let (keys, values) = (present(1)?, present(2)?);
    let group = b.quotient(b.size(queries, 1)?, b.size(keys, 1)?)?;
    let scale = match call.optional_float("scale")? {
        Some(scale) => scale.into(),
        None => b.calculate(Rule::Binary(BinaryOp::Pow), &[b.size(queries, 3)?, (-0.5).into()])?,
    };
    let product = b.matmul(queries, b.swap_last_axes(b.repeat(keys, 1, group, false)?)?)?;
    let (scores, cap) = (b.times(product, b.value(scale, b.floats)?)?, call.float("softcap", 0.0)?);
    let capped = if cap > 0.0 {
        b.times(b.unary(UnaryOp::Tanh, b.over(scores, cap)?)?, cap)?
    } else {
        scores
    };
    let masked = masked(b, call, capped)?;
    let weights = b.add(Softmax { x: masked, axis: 3 })?;
    // A query that sees no key gets zeros.
    let weights = b.choose(b.compare(CompareOp::Ne, weights, weights)?, 0.0, weights)?;
    let y = like_first_input(b, call, b.matmul(weights, b.repeat(values, 1, group, false)?)?)?;
    let stage = [scores, capped, masked, weights]
        .get(call.int("qk_matmul_output_mode", 0)? as usize)
        .copied();
    Ok([y, keys, values].into_iter().chain(stage).collect())
}

fn rotary(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, is_interleaved) =
        (in_heads(b, call, 0, "num_heads")?, call.flag("interleaved", false)?);
    let channels = b.size(x, 3)?;
    let turned = match call.int("rotary_embedding_dim", 0)? {
        0 => channels,
        given => (given as f64).into(),
    };
    let half = b.quotient(turned, 2.0)?;
    let table = |input: usize| {
        let all = call.input(input)?;
        let rows = call.optional(3).map_or(Ok(all), |positions| b.gather(all, positions, 0))?;
        b.unsqueeze(b.part(rows, 2, 0.0, half)?, 1)
    };
    let (cos, sin) = (table(1)?, table(2)?);
    let (first, second) = match is_interleaved {
        true => (
            b.slice(x, 3, [0.0.into(), turned, 2.0.into()])?,
            b.slice(x, 3, [1.0.into(), turned, 2.0.into()])?,
        ),
        false => (b.part(x, 3, 0.0, half)?, b.part(x, 3, half, turned)?),
    };
    let real = b.minus(b.times(first, cos)?, b.times(second, sin)?)?;
    let imaginary = b.plus(b.times(first, sin)?, b.times(second, cos)?)?;
    let axis = 3 + usize::from(is_interleaved);
    let pairs = b.concat(vec![b.unsqueeze(real, axis)?, b.unsqueeze(imaginary, axis)?], axis)?;
    let y = b.replace_axes(pairs, 3..5, &[turned])?;
    let y =
        if turned == channels { y } else { b.concat(vec![y, b.part(x, 3, turned, channels)?], 3)? };
    like_first_input(b, call, y)
}
