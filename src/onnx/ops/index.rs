//! The ops that pick or place elements by their positions.

use super::ops;
use crate::onnx::call::axis_in;
use crate::onnx::prelude::*;
use crate::onnx::tensor::dtype_of;

ops! { |b, call|
    "EyeLike"(1) => eye(b, call),
    "Gather"(2) => b.look_up(call.input(0)?, call.input(1)?, call.axis(0, b.rank(call.input(0)?))?),
    "GatherElements"(2) => b.gather_elements(call.input(0)?, call.input(1)?, call.axis(0, b.rank(call.input(0)?))?),
    "GatherND"(2) => gather_slices(b, call),
    "OneHot"(3) => one_hot(b, call),
    "ScatterElements"(3) => scatter_elements(b, call),
    "ScatterND"(3) => scatter_slices(b, call),
    "TopK"(2) => top_k(b, call),
    "Trilu"(2) => triangle(b, call),
}

impl Builder {
    /// A gather, as the layer that suits its operands.
    pub fn look_up(&self, x: NodeId, indices: NodeId, axis: usize) -> Result<NodeId> {
        let plain = self.gather(x, indices, axis)?;
        let size = self.shape(x)[axis].fixed().map(|size| size as f64);
        let is_table = axis == 0 && self.rank(x) == 2 && self.parameter(x).is_some();
        let source = self.view(indices, |own: &Reshape| own.x).unwrap_or(indices);
        match (self.literal(indices), size) {
            _ if self.stored(plain).is_some() => Ok(plain),
            (Some(at), Some(size)) if (-size..size).contains(&at) => {
                self.select(x, axis, at.rem_euclid(size) as usize)
            }
            (Some(index), None) => self.add(Select { x, axis: axis as i32, index: index as i64 }),
            _ if is_table
                && self.rank(indices) == 2
                && self.view(source, |_: &Input| ()).is_some() =>
            {
                self.add(Embedding { tokens: indices, table: x, positions: None, padding: None })
            }
            _ => Ok(plain),
        }
    }

    /// Indices into an axis, counted from its start. A gather does that, and reports one out of range.
    fn checked_indices(&self, indices: NodeId, size: Count) -> Result<NodeId> {
        self.gather(self.ramp(size, 0, 1)?, indices, 0)
    }

    /// The row-major position among axes of these sizes, from the index for each.
    fn flat_indices(
        &self,
        sizes: &[Count],
        index: impl Fn(usize) -> Result<NodeId>,
    ) -> Result<NodeId> {
        (1..sizes.len()).try_fold(index(0)?, |outer, axis| {
            self.plus(self.times(outer, self.value(sizes[axis], Dtype::I64)?)?, index(axis)?)
        })
    }

    fn element_positions(&self, x: NodeId, indices: NodeId, axis: usize) -> Result<NodeId> {
        let (sizes, counts) = (self.sizes(x)?, self.sizes(indices)?);
        ensure!(
            sizes.len() == counts.len(),
            Format,
            "the indices do not have the rank of the data"
        );
        self.flat_indices(&sizes, |own| {
            let index =
                if own == axis { indices } else { self.ramp(counts[own], own, sizes.len())? };
            self.checked_indices(index, sizes[own])
        })
    }

    pub fn gather_elements(&self, x: NodeId, indices: NodeId, axis: usize) -> Result<NodeId> {
        self.gather(self.flat(x)?, self.element_positions(x, indices, axis)?, 0)
    }

    /// The positions that tuples of indices name, and how many of the data's axes they span.
    fn slice_positions(&self, x: NodeId, indices: NodeId, batch: usize) -> Result<(NodeId, usize)> {
        let (sizes, rank) = (self.sizes(x)?, self.rank(indices));
        let tuple = self.shape(indices).last().and_then(Dim::fixed).filter(|&own| own > 0);
        let axes = tuple
            .map(|own| own.saturating_add(batch))
            .filter(|&own| own <= sizes.len() && batch < rank);
        let axes = axes.ok_or_else(|| {
            error!(
                Unsupported,
                "the indices have shape {}, which is not valid for data of shape {}",
                self.shape(indices),
                self.shape(x)
            )
        })?;
        let positions = self.flat_indices(&sizes[..axes], |axis| match axis.checked_sub(batch) {
            Some(entry) => {
                self.checked_indices(self.select(indices, rank - 1, entry)?, sizes[axis])
            }
            None => self.ramp(sizes[axis], axis, rank - 1),
        });
        Ok((positions?, axes))
    }
}

fn gather_slices(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, batch) = (call.input(0)?, call.int("batch_dims", 0)? as usize);
    let (positions, axes) = b.slice_positions(x, call.input(1)?, batch)?;
    let y = b.gather(
        b.replace_axes(x, 0..axes, &[b.product_of(&b.sizes(x)?[..axes])?])?,
        positions,
        0,
    )?;
    if batch == 0 && axes == b.rank(x) {
        let tuples = call.input(1)?;
        let indices = (0..axes)
            .map(|axis| b.select(tuples, b.rank(tuples) - 1, axis))
            .collect::<Result<_>>()?;
        b.state.borrow_mut().ramps.lookups.insert(y, (x, indices));
    }
    Ok(y)
}

/// `positions` count the slices after the first `axes` axes. Where one comes twice, its last update wins.
fn scatter(b: &Builder, call: &Call, positions: NodeId, axes: usize) -> Result<NodeId> {
    let (x, adds) = (call.input(0)?, call.choice("reduction", &[("none", false), ("add", true)])?);
    let (sizes, dtype, indices) = (b.sizes(x)?, b.dtype(x), b.flat(positions)?);
    let (count, width) = (b.product_of(&sizes[..axes])?, b.product_of(&sizes[axes..])?);
    let sum = |rows, indices| b.add(ScatterSum { rows, indices, count: b.calculation(count)? });
    let (table, length) = (b.reshape(x, &[count, width])?, b.size(indices, 0)?);
    let updates = b.reshape(call.input(2)?, &[length, width])?;
    let y = if adds {
        let wide = if dtype.is_float() { dtype } else { Dtype::F64 };
        b.plus(table, b.cast(sum(b.cast(updates, wide)?, indices)?, dtype)?)?
    } else {
        // The sort is stable, so the last update of a position ends a run of equal positions.
        let (keys, k) = (b.cast(indices, Dtype::F64)?, b.calculation(length)?);
        let order = b.add(TopIndices { x: keys, k, axis: 0 })?;
        let sorted = b.gather(indices, order, 0)?;
        let next = b.pad(sorted, 0, [(-1.0).into(), 1.0.into()], (PadMode::Constant, -1.0))?;
        // Each slice of the result is the table's own, or lies so far after it among the updates.
        let distance = b.minus(b.plus(order, b.value(count, Dtype::I64)?)?, sorted)?;
        let distance = b.choose(b.compare(CompareOp::Ne, sorted, next)?, distance, 0.0)?;
        let distances = sum(b.unsqueeze(b.cast(distance, Dtype::F64)?, 1)?, sorted)?;
        let sources = b.plus(b.cast(b.flat(distances)?, Dtype::I64)?, b.ramp(count, 0, 1)?)?;
        b.gather(b.concat(vec![table, updates], 0)?, sources, 0)?
    };
    b.reshape(y, &sizes)
}

fn scatter_elements(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, rank) = (call.input(0)?, b.rank(call.input(0)?));
    scatter(b, call, b.element_positions(x, call.input(1)?, call.axis(0, rank)?)?, rank)
}

fn scatter_slices(b: &Builder, call: &Call) -> Result<NodeId> {
    let (positions, axes) = b.slice_positions(call.input(0)?, call.input(1)?, 0)?;
    scatter(b, call, positions, axes)
}

fn top_k(b: &Builder, call: &Call) -> Result<Vec<NodeId>> {
    // Sorted results also serve where any order would.
    call.allow(&["sorted"]);
    let k = if call.opset < 10 { call.positive("k", 0)?.into() } else { call.number(b, "K", 1)? };
    let (x, k) = (call.input(0)?, b.calculation(k)?);
    let axis = call.axis(-1, b.rank(x))?;
    let mut ranked = if b.dtype(x).is_float() { x } else { b.cast(x, Dtype::F64)? };
    if !call.flag("largest", true)? {
        ranked = b.unary(UnaryOp::Neg, ranked)?;
    }
    let indices = b.add(TopIndices { x: ranked, k, axis: axis as i32 })?;
    Ok(vec![b.gather_elements(x, indices, axis)?, indices])
}

fn one_hot(b: &Builder, call: &Call) -> Result<NodeId> {
    let (indices, values) = (b.cast(call.input(0)?, Dtype::I64)?, call.input(2)?);
    let (depth, rank) =
        (b.whole(call.number(b, "depth", 1)?, Rounding::TowardZero)?, b.rank(indices) + 1);
    let axis = axis_in(call.int("axis", -1)?, rank)?;
    let wrapped = b.plus(indices, b.value(depth, Dtype::I64)?)?;
    let indices = b.choose(b.compare(CompareOp::Lt, indices, 0.0)?, wrapped, indices)?;
    let is_hot =
        b.compare(CompareOp::Eq, b.unsqueeze(indices, axis)?, b.ramp(depth, axis, rank)?)?;
    b.choose(is_hot, b.select(values, 0, 1)?, b.select(values, 0, 0)?)
}

/// Compares each column's number with its row's number plus an offset.
fn diagonals(b: &Builder, x: NodeId, op: CompareOp, offset: NodeId) -> Result<NodeId> {
    let [.., rows, columns] = b.sizes(x)?[..] else {
        return Err(error!(Format, "the input has shape {}, expected at least 2 axes", b.shape(x)));
    };
    b.compare(op, b.ramp(columns, 1, 2)?, b.plus(b.ramp(rows, 0, 2)?, offset)?)
}

fn triangle(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, offset) = (
        call.input(0)?,
        call.optional(1).map_or_else(|| b.scalar(Dtype::I64, 0.0), |k| b.reshape(k, &[]))?,
    );
    let op = if call.flag("upper", true)? { CompareOp::Ge } else { CompareOp::Le };
    b.choose(diagonals(b, x, op, offset)?, x, 0.0)
}

fn eye(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, offset) = (call.input(0)?, b.scalar(Dtype::I64, call.int("k", 0)? as f64)?);
    let dtype = call.optional_int("dtype")?.map_or(Ok(b.dtype(x)), dtype_of)?;
    b.cast(diagonals(b, x, CompareOp::Eq, offset)?, dtype)
}
