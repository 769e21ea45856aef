//! The layers that only change how elements are arranged or stored. Their results are views wherever
//! strides can say it, and `moved` has their gradients and relevance.

use super::prelude::*;
use crate::graph::stored::Size;

pub struct Reshape {
    pub x: NodeId,
    pub shape: Vec<Size>,
}

impl Reshape {
    /// Makes each sample one row.
    pub fn flatten(x: NodeId) -> Self {
        Self { x, shape: vec![Size::Same, Size::Rest] }
    }

    /// Makes one axis of the last two of (batch, length, heads, channels).
    pub fn merge_heads(x: NodeId) -> Self {
        Self { x, shape: vec![Size::Same, Size::Same, Size::Rest] }
    }
}

/// `same` is the operand's axis at this position. [`Size::Rest`] has no value of its own.
fn resolve(types: &Types, size: &Size, same: Option<&Dim>) -> Result<Option<Dim>> {
    Ok(match size {
        &Size::Number(size) => {
            ensure!(size > 0, Argument, "a size is 0, expected at least 1");
            Some(size.into())
        }
        Size::Named(name) => {
            Some(types.sizes.get(name).cloned().ok_or_else(|| {
                error!(Argument, "no input of the model has an axis named {name:?}")
            })?)
        }
        Size::Same => Some(same.cloned().ok_or_else(|| {
            error!(
                Shape,
                "the shape copies a size from the input, but the input has no axis at that position"
            )
        })?),
        Size::Rest => None,
        &Size::Calculated(node) if types.number(node).exact() == Some(-1.0) => None,
        &Size::Calculated(node) => Some(types.size(node)?),
    })
}

fn with_sizes(x: NodeId, shape: &[Size]) -> Vec<Operand> {
    let sizes = shape.iter().flat_map(|size| match *size {
        Size::Calculated(node) => operands!["a size": node],
        _ => Vec::new(),
    });
    operands!["the input": x].into_iter().chain(sizes).collect()
}

impl Operator for Reshape {
    fn name(&self) -> &'static str {
        "reshape"
    }

    fn operands(&self) -> Vec<Operand> {
        with_sizes(self.x, &self.shape)
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let x = types.of(self.x);
        let sizes = self
            .shape
            .iter()
            .enumerate()
            .map(|(axis, size)| resolve(types, size, x.shape.get(axis)));
        let sizes = sizes.collect::<Result<Vec<_>>>()?;
        let open = sizes.iter().filter(|size| size.is_none()).count();
        ensure!(open <= 1, Argument, "{open} sizes are -1, expected at most one");
        // Axes that both shapes have cancel first, so that -1 is found even if one of those is empty.
        let (mut elements, mut taken) = (x.shape.to_vec(), Vec::new());
        for dim in sizes.iter().flatten() {
            match elements.iter().position(|own| own.equals(dim) && (open == 1 || !dim.is(0))) {
                Some(position) => drop(elements.remove(position)),
                None => taken.push(dim),
            }
        }
        let (elements, taken) = (Dim::product(&elements), Dim::product(taken));
        let rest = if open == 1 && !taken.is(0) { elements.over(&taken) } else { 1.into() };
        let is_certain = elements.fixed().is_some() && taken.fixed().is_some();
        if is_certain && (rest.times(&taken).differs(&elements) || open == 1 && taken.is(0)) {
            let shown =
                sizes.iter().map(|size| size.as_ref().map_or("-1".to_owned(), Dim::to_string));
            let shown = shown.collect::<Vec<_>>().join(", ");
            return Err(error!(
                Shape,
                "the input has shape {}, which cannot be reshaped to [{shown}]", x.shape
            ));
        }
        let shape: Shape = sizes.into_iter().map(|size| size.unwrap_or(rest.clone())).collect();
        Ok(Type::new(x.dtype, shape))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        let (x, Ok(y)) = (types.of(self.x).shape, self.infer(types)) else { return Axis::Mixed };
        let before = Dim::product(&x[..axis]);
        // The axis must be free to take another length than the whole sequence's.
        let is_kept = |kept: usize| {
            let is_free =
                self.shape[kept] == Size::Rest || kept == axis && self.shape[kept] == Size::Same;
            is_free
                && y.shape[kept].equals(&x[axis])
                && Dim::product(&y.shape[..kept]).equals(&before)
        };
        (0..y.shape.len()).find(|&kept| is_kept(kept)).map_or(Axis::Mixed, Axis::Kept)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        Ok(lowering.reshape(lowering.value(self.x), lowering.shape))
    }

    fn stored(&self) -> Kind {
        Kind::Reshape { shape: self.shape.clone() }
    }
}

/// Repeats the axes of 1, and adds leading ones, as broadcasting does.
pub struct Expand {
    pub x: NodeId,
    pub shape: Vec<Size>,
}

impl Operator for Expand {
    fn name(&self) -> &'static str {
        "expand"
    }

    fn operands(&self) -> Vec<Operand> {
        with_sizes(self.x, &self.shape)
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let x = types.of(self.x);
        let dim = |(axis, size): (usize, &Size)| {
            let own = (axis + x.shape.len()).checked_sub(self.shape.len()).map(|own| &x.shape[own]);
            resolve(types, size, own)?.ok_or_else(|| {
                error!(Argument, "a size of -1 cannot be inferred when broadcasting")
            })
        };
        let shape = self.shape.iter().enumerate().map(dim).collect::<Result<Shape>>()?;
        let fits = x.shape.broadcast(&shape).is_some_and(|both| both.may_equal(&shape));
        ensure!(
            fits,
            Shape,
            "the input has shape {}, which does not broadcast to {shape}",
            x.shape
        );
        Ok(x.resized(shape))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        let kept = axis + self.shape.len() - types.of(self.x).shape.len();
        Axis::kept_if(self.shape[kept] == Size::Same, kept)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        Ok(lowering.expand(lowering.value(self.x), lowering.shape))
    }

    fn stored(&self) -> Kind {
        Kind::Expand { shape: self.shape.clone() }
    }
}

/// Adds an axis of 1, which has that position in the result.
pub struct Unsqueeze {
    pub x: NodeId,
    pub axis: i32,
}

impl Unsqueeze {
    fn axis_in(&self, x: &Shape) -> Result<usize> {
        x.iter().cloned().chain([1.into()]).collect::<Shape>().axis(self.axis)
    }
}

impl Operator for Unsqueeze {
    fn name(&self) -> &'static str {
        "unsqueeze"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let Type { dtype, mut shape, .. } = types.of(self.x);
        let axis = self.axis_in(&shape)?;
        shape.insert(axis, 1.into());
        Ok(Type::new(dtype, shape))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        let is_after = self.axis_in(&types.of(self.x).shape).is_ok_and(|new| new <= axis);
        Axis::Kept(axis + usize::from(is_after))
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        Ok(lowering.reshape(lowering.value(self.x), lowering.shape))
    }

    fn stored(&self) -> Kind {
        Kind::Unsqueeze { axis: self.axis }
    }
}

/// Axis `i` of the result is axis `axes[i]` of `x`.
pub struct Transpose {
    pub x: NodeId,
    pub axes: Vec<i32>,
}

impl Transpose {
    fn order(&self, x: &Shape) -> Result<Dims> {
        let order = self.axes.iter().map(|&axis| x.axis(axis)).collect::<Result<Vec<_>>>()?;
        ensure!(
            order.len() == x.len() && (0..x.len()).all(|axis| order.contains(&axis)),
            Shape,
            "the axes are {:?}, expected a permutation of the axes of shape {x}",
            self.axes
        );
        Dims::new(&order)
    }
}

impl Operator for Transpose {
    fn name(&self) -> &'static str {
        "transpose"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let x = types.of(self.x);
        let order = self.order(&x.shape)?;
        let shape = order.iter().map(|&axis| x.shape[axis].clone()).collect();
        Ok(Type { channels_first: x.channels_first && order[1] == 1, shape, ..x })
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        let order = self.order(&types.of(self.x).shape).unwrap_or_default();
        order.iter().position(|&own| own == axis).map_or(Axis::Mixed, Axis::Kept)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let x = lowering.value(self.x);
        let order = self.order(&lowering.program.shape(x).into())?;
        Ok(if order.is_sorted() {
            lowering.reshape(x, lowering.shape)
        } else {
            lowering.permute(x, order)
        })
    }

    fn stored(&self) -> Kind {
        Kind::Transpose { axes: self.axes.clone() }
    }
}

/// Python's `start:end:step` along an axis.
pub struct Slice {
    pub x: NodeId,
    pub axis: i32,
    pub start: i64,
    pub end: i64,
    pub step: i64,
}

impl Slice {
    /// So many channels of a sequence.
    pub fn channels(x: NodeId, first: usize, count: usize) -> Self {
        let [start, end] =
            [first, first.saturating_add(count)].map(|at| at.min(i64::MAX as usize) as i64);
        Self { x, axis: 2, start, end, step: 1 }
    }

    /// The first position and their number, for an axis of that size.
    pub fn positions(&self, size: usize) -> (usize, usize) {
        let (size, step) = (size as i128, i128::from(self.step));
        let (least, most) = if step > 0 { (0, size) } else { (-1, size - 1) };
        let [start, end] = [self.start, self.end]
            .map(|at| (i128::from(at) + if at < 0 { size } else { 0 }).clamp(least, most));
        let count =
            ((end - start) * step.signum()).max(0).unsigned_abs().div_ceil(step.unsigned_abs());
        (if count > 0 { start as usize } else { 0 }, count as usize)
    }

    fn count(&self, dim: &Dim) -> Dim {
        // No variable axis is longer than this, so a bound beyond it stands for an end.
        const FAR: i64 = i32::MAX as i64;
        let Self { start, end, step, .. } = *self;
        let count = |size: usize| self.positions(size).1;
        let ends = if step > 0 { (start, end) } else { (!start, !end) };
        let ends = (if ends.0 <= -FAR { 0 } else { ends.0 }, ends.1);
        match (dim.fixed(), ends) {
            (Some(size), _) => count(size).into(),
            (_, (0..FAR, ..0 | FAR..)) if ends.1 > -FAR => {
                let dropped = i128::from(ends.0) - i128::from(ends.1.min(0));
                let step = step.unsigned_abs() as usize;
                dim.offset(step as i128 - 1 - dropped).over(&step.into())
            }
            _ if count(FAR as usize) == 1 && count(FAR as usize / 2) == 1 => 1.into(),
            _ => {
                let most = count(FAR as usize);
                let own = dim.mapped(count, format_args!("min({dim}, {most})"));
                if dim.given().is_some() { own } else { own.with_usual(most) }
            }
        }
    }
}

impl Operator for Slice {
    fn name(&self) -> &'static str {
        "slice"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        ensure!(self.step != 0, Argument, "step is 0, expected a nonzero value");
        let x = types.of(self.x);
        let axis = x.shape.axis(self.axis)?;
        Ok(x.resized(x.shape.with(axis, self.count(&x.shape[axis]))))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(types.of(self.x).shape.axis(self.axis).ok() != Some(axis), axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (x, axis) = (lowering.value(self.x), lowering.shape.axis(self.axis)?);
        let (start, count) = self.positions(lowering.program.shape(x)[axis]);
        if self.step > 0 || count <= 1 {
            let step = self.step.unsigned_abs() as usize;
            return Ok(lowering.slice(x, Span { axis, start, count, step }));
        }
        // A stride cannot be negative.
        lowering.pick(x, axis, (0..count).map(|at| start as i64 + at as i64 * self.step))
    }

    fn stored(&self) -> Kind {
        let Self { axis, start, end, step, .. } = *self;
        Kind::Slice { axis, start, end, step }
    }
}

/// One position of an axis, which is dropped. A negative one counts from the end.
pub struct Select {
    pub x: NodeId,
    pub axis: i32,
    pub index: i64,
}

impl Operator for Select {
    fn name(&self) -> &'static str {
        "select"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (Type { dtype, shape, .. }, index) = (types.of(self.x), self.index);
        let axis = shape.axis(self.axis)?;
        ensure!(
            shape[axis].fixed().is_none_or(|size| (-(size as i64)..size as i64).contains(&index)),
            Shape,
            "index {index} is out of range for axis {axis} of the shape {shape}"
        );
        Ok(Type::new(dtype, shape.without(axis)))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        match types.of(self.x).shape.axis(self.axis) {
            Ok(own) if own != axis => Axis::Kept(axis - usize::from(own < axis)),
            _ if self.index == -1 => Axis::Last,
            _ => Axis::Mixed,
        }
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let x = lowering.value(self.x);
        let shape = lowering.program.shape(x);
        let axis = shape.axis(self.axis)?;
        let y = lowering
            .slice(x, Span::run(axis, self.index.rem_euclid(shape[axis] as i64) as usize, 1));
        Ok(lowering.reshape(y, lowering.shape))
    }

    fn stored(&self) -> Kind {
        Kind::Select { axis: self.axis, index: self.index }
    }
}

pub struct Convert {
    pub x: NodeId,
    pub dtype: Dtype,
}

impl Operator for Convert {
    fn name(&self) -> &'static str {
        "cast"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let dtype = self.dtype;
        ensure!(dtype.is_ordered(), Dtype, "the dtype is {dtype}, which is only for storage");
        Ok(types.of(self.x).with_dtype(dtype))
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::Kept(axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let y = lowering.operand(self.x);
        Ok(if y == lowering.value(self.x) { lowering.reshape(y, lowering.shape) } else { y })
    }

    fn stored(&self) -> Kind {
        Kind::Cast { dtype: self.dtype }
    }
}
