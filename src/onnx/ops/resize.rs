//! Resize, one axis after the other.

use super::ops;
use crate::graph::stored::{Coordinates, Interpolation, Sampling};
use crate::onnx::prelude::*;

ops! { |b, call|
    "Resize"(4) => resize(b, call),
}

fn sampling(call: &Call) -> Result<Sampling> {
    use Interpolation::*;
    // It and the region of interest concern only tf_crop_and_resize, which is refused.
    call.allow(&["extrapolation_value"]);
    Ok(Sampling {
        interpolation: call
            .choice("mode", &[("nearest", Nearest), ("linear", Bilinear), ("cubic", Bicubic)])?,
        coordinates: call.named("coordinate_transformation_mode")?,
        nearest: call.named("nearest_mode")?,
        cubic: call.float("cubic_coeff_a", PYTORCH_CUBIC)?,
        excludes_outside: call.flag("exclude_outside", false)?,
        antialiases: call.flag("antialias", false)?,
    })
}

fn resize(b: &Builder, call: &Call) -> Result<NodeId> {
    ensure!(call.opset >= 11, Unsupported, "the op is supported from opset 11 on");
    let (x, sampling) = (call.input(0)?, sampling(call)?);
    let (dtype, from, rank) = (b.dtype(x), b.sizes(x)?, b.rank(x));
    let is_exact = dtype.is_float() || sampling.interpolation == Interpolation::Nearest;
    ensure!(is_exact, Unsupported, "integers are only resized in the mode \"nearest\"");
    let axes =
        call.list(b, "axes", usize::MAX)?.unwrap_or_else(|| (0..rank).map(Count::from).collect());
    let resized: Vec<_> = b
        .marks(rank, &axes)?
        .iter()
        .enumerate()
        .filter(|own| own.1.is(1.0))
        .map(|own| own.0)
        .collect();
    let policies = [
        ("stretch", None),
        ("not_larger", Some(BinaryOp::Min)),
        ("not_smaller", Some(BinaryOp::Max)),
    ];
    let policy = call.choice("keep_aspect_ratio_policy", &policies)?;

    let (mut to, mut scales) = (from.clone(), vec![Count::Fixed(1.0); rank]);
    if let Some(sizes) = call.list(b, "sizes", 3)?.filter(|own| !own.is_empty()) {
        let sizes = b.for_each_axis(rank, &axes, &sizes, 0.0)?;
        for &axis in resized.iter().filter(|&&axis| !b.is_size(sizes[axis], &b.shape(x)[axis])) {
            (to[axis], scales[axis]) = (sizes[axis], b.ratio(sizes[axis], from[axis])?);
        }
        if let (Some(op), Some(&first)) = (policy, resized.first()) {
            let common = resized.iter().try_fold(scales[first], |all, &axis| {
                b.calculate(Rule::Binary(op), &[all, scales[axis]])
            })?;
            for &axis in &resized {
                (to[axis], scales[axis]) =
                    (b.whole(b.sum(b.product(from[axis], common)?, 0.5)?, Rounding::Down)?, common);
            }
        }
    } else {
        scales = b.for_each_axis(rank, &axes, &call.required_list(b, "scales", 2)?, 1.0)?;
        // The standard's tests align the corners of the unrounded size, and runtimes those of the rounded one.
        let is_disputed = sampling.coordinates == Coordinates::AlignCorners
            && scales.iter().any(|own| own.fixed().is_none());
        ensure!(!is_disputed, Unsupported, "with align_corners, the scales must be constants");
        for &axis in &resized {
            to[axis] = b.whole(
                b.calculate(Rule::Single, &[b.product(from[axis], scales[axis])?])?,
                Rounding::Down,
            )?;
        }
        // Runtimes copy the input if the scales are too close to 1 to change any size.
        let may_keep = |own: &Count| own.fixed().is_none_or(|scale| (1.0..2.0).contains(&scale));
        if scales.iter().all(may_keep) && sampling.coordinates != Coordinates::AlignCorners {
            let changing: Vec<_> = resized.iter().filter(|&&axis| !scales[axis].is(1.0)).collect();
            let is_copy = changing.iter().try_fold(Count::Fixed(1.0), |all, &&axis| {
                b.product(all, b.are_equal(to[axis], from[axis])?)
            })?;
            for &axis in changing {
                scales[axis] = b.either(is_copy, 1.0, scales[axis])?;
            }
        }
    }

    // The pass over the rows moves long runs, so it is the one that gets the larger image.
    let mut order: Vec<_> = resized.into_iter().filter(|&axis| !scales[axis].is(1.0)).collect();
    if order.iter().all(|&axis| scales[axis].fixed().is_none_or(|scale| scale > 1.0)) {
        order.reverse();
    }
    let wide = if dtype.is_float() { x } else { b.cast(x, Dtype::F64)? };
    let y = order.into_iter().try_fold(wide, |x, axis| {
        b.add(Sample {
            x,
            axis,
            size: b.calculation(to[axis])?,
            scale: b.calculation(scales[axis])?,
            sampling,
        })
    });
    b.cast(y?, dtype)
}
