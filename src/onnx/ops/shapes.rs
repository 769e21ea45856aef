//! Constants, shapes, and the ops that rearrange elements.

use super::{MANY, ops};
use crate::onnx::call::axis_in;
use crate::onnx::prelude::*;
use crate::onnx::tensor::Stored;
use crate::onnx::views::END;

ops! { |b, call|
    "Concat"(MANY) => b.concat(call.all_inputs()?, call.axis(i64::MAX, b.rank(call.input(0)?))?),
    "Constant"(0) => b.constant(&constant(call)?),
    "ConstantOfShape"(1) => constant_of_shape(b, call),
    "DepthToSpace"(1) => depth_to_space(b, call),
    "Expand"(2) => b.expand(call.input(0)?, &b.deciding("the shape", call.input(1)?)?),
    "Flatten"(1) => flatten(b, call.input(0)?, call.int("axis", 1)?),
    // Its branches are graphs, so the importer reads them itself.
    "If"(1) => Ok(Vec::new()),
    "Pad"(4) => pad(b, call),
    "Range"(3) => range(b, call),
    "Reshape"(2) => reshape(b, call),
    "Shape"(1) => shape(b, call),
    "Size"(1) => b.value(b.product_of(&b.sizes(call.input(0)?)?)?, Dtype::I64),
    "Slice"(5) => slice(b, call),
    "SpaceToDepth"(1) => space_to_depth(b, call),
    "Split"(2) => split(b, call),
    "Squeeze"(2) => squeeze(b, call),
    "Tile"(2) => tile(b, call),
    "Transpose"(1) => transpose(b, call),
    "Unsqueeze"(2) => unsqueeze(b, call),
}

fn constant(call: &Call) -> Result<Stored> {
    let list = |dtype: Dtype, count: usize, bytes: &[u8]| {
        Stored::held(dtype, [count].into(), bytes.to_vec())
    };
    if let Some(number) = call.optional_int("value_int")? {
        return Ok(Stored::held(Dtype::I64, Dims::SCALAR, number.to_le_bytes().to_vec()));
    } else if let Some(number) = call.optional_float("value_float")? {
        return Stored::of_numbers(Dtype::F32, Dims::SCALAR, [number]);
    } else if let Some(numbers) = call.ints("value_ints")? {
        return Ok(list(Dtype::I64, numbers.len(), bytemuck::cast_slice(numbers)));
    } else if let Some(numbers) = call.floats("value_floats")? {
        return Ok(list(Dtype::F32, numbers.len(), bytemuck::cast_slice(numbers)));
    }
    call.tensor("value")?
        .ok_or_else(|| error!(Unsupported, "only dense numeric constants are supported"))
}

fn constant_of_shape(b: &Builder, call: &Call) -> Result<NodeId> {
    let value = match call.tensor("value")? {
        Some(value) => b.reshape(b.constant(&value)?, &[])?,
        None => b.scalar(b.floats, 0.0)?,
    };
    b.expand(value, &b.deciding("the shape", call.input(0)?)?)
}

fn shape(b: &Builder, call: &Call) -> Result<NodeId> {
    let sizes = b.sizes(call.input(0)?)?;
    let rank = sizes.len() as i64;
    let bound = |at: i64| (if at < 0 { at + rank } else { at }).clamp(0, rank) as usize;
    let (start, end) = (bound(call.int("start", 0)?), bound(call.int("end", rank)?));
    if start >= end {
        return b.filled(Dtype::I64, [0], 0.0);
    }
    let entries = sizes[start..end].iter().map(|&size| b.flat(b.value(size, Dtype::I64)?));
    b.concat(entries.collect::<Result<_>>()?, 0)
}

fn range(b: &Builder, call: &Call) -> Result<NodeId> {
    call.allow(&["stash_type"]);
    let [start, limit, step] =
        [("start", 0), ("limit", 1), ("delta", 2)].map(|(name, at)| call.number(b, name, at));
    let (start, step, dtype) = (start?, step?, b.dtype(call.input(0)?));
    let count = b.whole(b.ratio(b.difference(limit?, start)?, step)?, Rounding::Up)?;
    let mut y = b.cast(b.ramp(b.larger(count, 0.0)?, 0, 1)?, dtype)?;
    if !step.is(1.0) {
        y = b.times(y, b.value(step, dtype)?)?;
    }
    if start.is(0.0) { Ok(y) } else { b.plus(y, b.value(start, dtype)?) }
}

/// A size that is computed from other sizes is taken as it is, also if it is 0.
fn reshape(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, mut sizes) = (call.input(0)?, call.required_list(b, "shape", 1)?);
    if !call.flag("allowzero", false)? {
        for (axis, size) in sizes.iter_mut().enumerate().take(b.rank(x)) {
            if !matches!(b.number(*size), Number::Size(_)) {
                *size = b.either(*size, *size, b.size(x, axis)?)?;
            }
        }
    }
    // A last axis is being split into heads. Their number is taken to be fixed even if the file
    // spells the other sizes in a way that does not cancel here; each plan checks that.
    if let [outer @ .., heads @ Count::Fixed(-1.0), Count::Fixed(size @ 1.0..)] = &mut sizes[..]
        && let Some(channels) = b.shape(x).width().fixed().map(|own| own as f64)
        && outer.len() + 1 == b.rank(x)
        && outer
            .iter()
            .zip(b.shape(x).iter())
            .all(|(size, dim)| size.fixed() == dim.fixed().map(|own| own as f64))
        && channels > *size
        && channels % *size == 0.0
    {
        *heads = Count::Fixed(channels / *size);
    }
    b.reshape(x, &sizes)
}

pub(super) fn flatten(b: &Builder, x: NodeId, axis: i64) -> Result<NodeId> {
    let sizes = b.sizes(x)?;
    let axis = if axis == sizes.len() as i64 { sizes.len() } else { axis_in(axis, sizes.len())? };
    b.reshape(x, &[b.product_of(&sizes[..axis])?, b.product_of(&sizes[axis..])?])
}

/// Without axes, it drops those that are 1 for every input.
fn squeeze(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, shape) = (call.input(0)?, b.shape(call.input(0)?));
    let ones = (0..shape.len()).filter(|&axis| shape[axis].is(1)).map(Count::from);
    let axes = call.list(b, "axes", 1)?.unwrap_or_else(|| ones.collect());
    b.squeeze(x, &b.marks(shape.len(), &axes)?, axes.len())
}

fn unsqueeze(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, axes) = (call.input(0)?, call.required_list(b, "axes", 1)?);
    let (own, mut sizes, mut position) = (b.sizes(x)?, Vec::new(), Count::Fixed(0.0));
    let rank = own.len() + axes.len();
    ensure!(rank <= crate::base::MAX_RANK, Unsupported, "the result would have a rank of {rank}");
    for is_new in b.marks(rank, &axes)? {
        let at = |found, (axis, &size)| b.either(b.are_equal(position, axis)?, size, found);
        sizes.push(b.either(is_new, 1.0, own.iter().enumerate().try_fold(1.0.into(), at)?)?);
        position = b.sum(position, b.difference(1.0, is_new)?)?;
    }
    b.reshape(x, &sizes)
}

fn transpose(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, rank) = (call.input(0)?, b.rank(call.input(0)?));
    let given =
        call.ints("perm")?.map(|axes| axes.iter().map(|&axis| axis_in(axis, rank)).collect());
    b.transpose(x, &given.unwrap_or_else(|| Ok((0..rank).rev().collect::<Vec<_>>()))?)
}

fn slice(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, starts) = (call.input(0)?, call.required_list(b, "starts", 1)?);
    let axes =
        call.list(b, "axes", 3)?.unwrap_or_else(|| (0..starts.len()).map(Count::from).collect());
    let steps = call.list(b, "steps", 4)?.unwrap_or_else(|| vec![1.0.into(); starts.len()]);
    let spread = |values: &[Count], default| b.for_each_axis(b.rank(x), &axes, values, default);
    let (starts, steps) = (spread(&starts, 0.0)?, spread(&steps, 1.0)?);
    let ends = spread(&call.required_list(b, "ends", 2)?, END)?;
    (0..b.rank(x)).try_fold(x, |x, axis| b.slice(x, axis, [starts[axis], ends[axis], steps[axis]]))
}

fn split(b: &Builder, call: &Call) -> Result<Vec<NodeId>> {
    let (x, count) = (call.input(0)?, call.is_read.len());
    let axis = call.axis(0, b.rank(x))?;
    call.require_int("num_outputs", count as i64, count as i64)?;
    let equal = b.quotient(b.sum(b.size(x, axis)?, count.max(1) - 1)?, count.max(1))?;
    let sizes = call.list(b, "split", 1)?.unwrap_or_else(|| vec![equal; count]);
    ensure!(sizes.len() == count, Format, "there are {} sizes for {count} outputs", sizes.len());
    let mut end = Count::Fixed(0.0);
    let part = |size| {
        let start = end;
        end = b.sum(start, size)?;
        b.part(x, axis, start, end)
    };
    sizes.into_iter().map(part).collect()
}

impl Builder {
    /// Makes `count` copies of an axis. They follow each other whole, or position by position.
    pub fn repeat(&self, x: NodeId, axis: usize, count: Count, is_whole: bool) -> Result<NodeId> {
        if count.is(1.0) {
            return Ok(x);
        }
        let new = axis_in(axis as i64, self.rank(x))? + usize::from(!is_whole);
        let mut sizes = vec![Count::Fixed(1.0); self.rank(x) + 1];
        sizes[new] = count;
        let copies = self.expand(self.unsqueeze(x, new)?, &sizes)?;
        self.replace_axes(copies, axis..axis + 2, &[self.product(self.size(x, axis)?, count)?])
    }
}

fn tile(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, repeats) = (call.input(0)?, b.deciding("repeats", call.input(1)?)?);
    ensure!(repeats.len() == b.rank(x), Format, "repeats does not have an entry for each axis");
    repeats.iter().enumerate().try_fold(x, |x, (axis, &count)| b.repeat(x, axis, count, true))
}

fn pad(b: &Builder, call: &Call) -> Result<NodeId> {
    use PadMode::*;
    let modes =
        [("constant", Constant), ("reflect", Reflect), ("edge", Replicate), ("wrap", Circular)];
    let (x, mode, pads) =
        (call.input(0)?, call.choice("mode", &modes)?, call.required_list(b, "pads", 1)?);
    let rank = b.rank(x);
    let axes = call.list(b, "axes", 3)?.unwrap_or_else(|| (0..rank).map(Count::from).collect());
    let (before, after) = pads.split_at(pads.len() / 2);
    let (before, after) =
        (b.for_each_axis(rank, &axes, before, 0.0)?, b.for_each_axis(rank, &axes, after, 0.0)?);
    let padded = |x: NodeId, value: f64| {
        (0..rank).try_fold(x, |x, axis| b.pad(x, axis, [before[axis], after[axis]], (mode, value)))
    };
    let value = call.optional(2).filter(|&own| mode == Constant && !b.shape(own).width().is(0));
    match value.map(|node| (node, b.uniform(node))) {
        None => padded(x, call.float("value", 0.0)?),
        Some((_, Some(number))) => padded(x, number),
        Some((node, None)) => {
            let is_inside = padded(b.expand(b.scalar(Dtype::Bool, 1.0)?, &b.sizes(x)?)?, 0.0)?;
            b.choose(is_inside, padded(x, 0.0)?, node)
        }
    }
}

/// The sizes of an image, the side of a block, and whether a block's position comes before the channel.
fn blocks(b: &Builder, call: &Call) -> Result<([Count; 4], Count, bool)> {
    let sizes = b.sizes(call.input(0)?)?.try_into().map_err(|_| {
        error!(Format, "the input does not have the 4 axes [batch, channels, height, width]")
    })?;
    Ok((
        sizes,
        call.positive("blocksize", 0)?.into(),
        call.choice("mode", &[("DCR", true), ("CRD", false)])?,
    ))
}

fn depth_to_space(b: &Builder, call: &Call) -> Result<NodeId> {
    let ([batch, depth, height, width], side, is_block_first) = blocks(b, call)?;
    let channels = b.quotient(depth, b.product(side, side)?)?;
    let (parts, order) = match is_block_first {
        true => ([side, side, channels], [0, 3, 4, 1, 5, 2]),
        false => ([channels, side, side], [0, 1, 4, 2, 5, 3]),
    };
    let y = b.transpose(b.replace_axes(call.input(0)?, 1..2, &parts)?, &order)?;
    b.reshape(y, &[batch, channels, b.product(height, side)?, b.product(width, side)?])
}

fn space_to_depth(b: &Builder, call: &Call) -> Result<NodeId> {
    let ([batch, channels, height, width], side, is_block_first) = blocks(b, call)?;
    let (rows, columns) = (b.quotient(height, side)?, b.quotient(width, side)?);
    let parts = b.replace_axes(call.input(0)?, 2..4, &[rows, side, columns, side])?;
    let y =
        b.transpose(parts, if is_block_first { &[0, 3, 5, 1, 2, 4] } else { &[0, 1, 3, 5, 2, 4] })?;
    b.reshape(y, &[batch, b.product_of(&[channels, side, side])?, rows, columns])
}
