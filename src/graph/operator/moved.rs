//! Views and copies, which change no element. Every family gets its operands through these.

use super::{Computation, Explainer, Lowering, Sign, Walk};
use crate::base::{Dims, Dtype, Layout, Result, Scalar, ensure};
use crate::graph::program::{Instruction, Place, Program, ValueId, instruction};
use crate::memory::View;
use crate::ops::elementwise::{Cast, Fill};

/// `y` is a view of `x`, or a copy in another dtype or layout.
pub struct Moved {
    pub x: ValueId,
    y: ValueId,
    is_copy: bool,
    way: Way,
}

#[derive(Clone, Copy)]
enum Way {
    /// `y` has the shape of `x`, or one to which that broadcasts.
    Broadcast,
    Reshape,
    /// Axis `i` of `y` is that axis of `x`.
    Permute(Dims),
    Slice(Span),
}

/// Evenly spaced positions along an axis.
#[derive(Clone, Copy)]
pub struct Span {
    pub axis: usize,
    pub start: usize,
    pub count: usize,
    pub step: usize,
}

impl Span {
    pub fn run(axis: usize, start: usize, count: usize) -> Self {
        Self { axis, start, count, step: 1 }
    }

    /// Its first element and its layout within another.
    fn within(self, whole: &Layout) -> (usize, Layout) {
        let stride = whole.strides[self.axis];
        let strides =
            whole.strides.with(self.axis, stride * if self.count > 1 { self.step } else { 1 });
        (self.start * stride, Layout { shape: whole.shape.with(self.axis, self.count), strides })
    }

    pub fn of(self, whole: &View) -> View {
        let (offset, layout) = self.within(whole.layout());
        whole.part(offset, layout)
    }
}

/// Of the layouts that reach the same elements, the one that other values have.
fn canonical(layout: Layout) -> Layout {
    let (packed, images) = (Layout::packed(layout.shape), Layout::channels_last(layout.shape));
    let usual =
        [packed, images].into_iter().find(|usual| layout != images && layout.is_like(usual));
    usual.unwrap_or(layout)
}

/// These record nothing, so they serve the backward half.
impl Program {
    fn view(&mut self, x: ValueId, offset: usize, layout: Layout) -> ValueId {
        let earlier = if let Place::View { offset, .. } = self[x].place { offset } else { 0 };
        let place = Place::View { base: self.base_of(x), offset: earlier + offset };
        self.placed(self[x].dtype, layout, place)
    }

    /// A view if that serves, and else a value for a copy. `layout` is dense.
    fn target(&mut self, x: ValueId, dtype: Dtype, layout: Layout) -> (ValueId, bool) {
        match self[x].dtype == dtype && self[x].layout.is_like(&layout) {
            true => (self.view(x, 0, layout), false),
            false => (self.dense(dtype, layout), true),
        }
    }

    /// `x` in that dtype and dense layout.
    pub fn converted(&mut self, x: ValueId, dtype: Dtype, layout: Layout) -> ValueId {
        if (self[x].dtype, self[x].layout) == (dtype, layout) {
            return x;
        }
        let (y, is_copy) = self.target(x, dtype, layout);
        self.push(Moved { x, y, is_copy, way: Way::Broadcast }.forward());
        y
    }

    pub fn cast(&mut self, x: ValueId, dtype: Dtype) -> ValueId {
        if self[x].dtype == dtype {
            x
        } else {
            self.converted(x, dtype, self[x].layout.densified())
        }
    }

    pub fn reshape(&mut self, mut x: ValueId, shape: Dims) -> ValueId {
        let layout = self[x].layout.reshaped(shape).unwrap_or_else(|| {
            x = self.converted(x, self[x].dtype, Layout::packed(self.shape(x)));
            Layout::packed(shape)
        });
        self.view(x, 0, canonical(layout))
    }

    pub fn permute(&mut self, x: ValueId, axes: &[usize]) -> ValueId {
        self.view(x, 0, canonical(self[x].layout.permuted(axes)))
    }

    pub fn slice(&mut self, x: ValueId, span: Span) -> ValueId {
        let (offset, layout) = span.within(&self[x].layout);
        self.view(x, offset, canonical(layout))
    }

    pub fn expand(&mut self, x: ValueId, shape: Dims) -> ValueId {
        self.view(x, 0, canonical(self[x].layout.stretched(&shape)))
    }

    /// A new value of another shape, whose axes lie in the same order as those of `x`.
    pub fn resized_like(&mut self, x: ValueId, dtype: Dtype, shape: Dims) -> ValueId {
        let own = self[x].layout;
        let layout = if own == Layout::packed(own.shape) || !own.is_dense() {
            Layout::packed(shape)
        } else if own == Layout::channels_last(own.shape) {
            Layout::channels_last(shape)
        } else {
            let mut order: Dims = (0..shape.len()).collect();
            order.sort_by_key(|&axis| std::cmp::Reverse(own.strides[axis]));
            Layout::packed(order.iter().map(|&axis| shape[axis]).collect())
                .permuted(&inverse(&order))
        };
        self.dense(dtype, canonical(layout))
    }

    pub fn zeros(&mut self, dtype: Dtype, layout: Layout) -> ValueId {
        let zeros = self.dense(dtype, layout);
        self.push(instruction!(reads(), writes(zeros), |ops| ops.push(Fill::zeros(zeros))));
        zeros
    }

    /// A scalar. An integer dtype must hold it.
    pub fn number(&mut self, number: f64, dtype: Dtype) -> ValueId {
        let (out, value) = (self.value(dtype, Dims::SCALAR), Scalar::Real(number));
        self.push(instruction!(reads(), writes(out), |ops| ops.push(Fill { value, out })));
        self.values[out.0].literal = Some(number).filter(|_| dtype.is_float());
        self.values[out.0].is_nonnegative = number >= 0.0;
        out
    }
}

fn inverse(axes: &Dims) -> Dims {
    axes.iter().enumerate().fold(*axes, |inverse, (position, &axis)| inverse.with(axis, position))
}

/// The same for the forward half.
impl Lowering<'_> {
    /// `x` in that dtype and dense layout. Nothing flows back between floats and integers, except that
    /// bytes count as data to an explanation, since they are pixels as a rule.
    pub fn converted(&mut self, x: ValueId, dtype: Dtype, layout: Layout) -> ValueId {
        let own = self.program[x];
        if (own.dtype, own.layout) == (dtype, layout) {
            return x;
        }
        if let Some(number) = own.literal.filter(|_| dtype.is_float()) {
            return self.program.number(number, dtype);
        }
        let is_data = own.dtype == Dtype::U8 && dtype.is_float();
        if own.dtype.is_float() != dtype.is_float() && !is_data {
            return self.program.converted(x, dtype, layout);
        }
        let (y, is_copy) = self.program.target(x, dtype, layout);
        self.record(Moved { x, y, is_copy, way: Way::Broadcast });
        if is_data {
            self.note_lookup(y, x, None);
        }
        y
    }

    pub fn cast(&mut self, x: ValueId, dtype: Dtype) -> ValueId {
        let own = self.program[x];
        if own.dtype == dtype { x } else { self.converted(x, dtype, own.layout.densified()) }
    }

    pub fn packed(&mut self, x: ValueId) -> ValueId {
        self.converted(x, self.program[x].dtype, Layout::packed(self.program.shape(x)))
    }

    /// A view if the strides allow it, and else a view of a copy.
    pub fn reshape(&mut self, x: ValueId, shape: Dims) -> ValueId {
        let x = if self.program[x].layout.reshaped(shape).is_some() { x } else { self.packed(x) };
        let y = self.program.reshape(x, shape);
        self.record(Moved { x, y, is_copy: false, way: Way::Reshape })
    }

    /// With a new axis of 1 at that position.
    pub fn unsqueeze(&mut self, x: ValueId, axis: usize) -> ValueId {
        let shape = self.program.shape(x);
        self.reshape(x, shape[..axis].iter().chain(&[1]).chain(&shape[axis..]).copied().collect())
    }

    pub fn permute(&mut self, x: ValueId, axes: Dims) -> ValueId {
        if axes.is_sorted() {
            return x;
        }
        let y = self.program.permute(x, &axes);
        self.record(Moved { x, y, is_copy: false, way: Way::Permute(axes) })
    }

    /// Takes an axis out, and puts it back so that it becomes axis `to`.
    pub fn move_axis(&mut self, x: ValueId, from: usize, to: usize) -> ValueId {
        let mut axes: Vec<_> =
            (0..self.program.shape(x).len()).filter(|&axis| axis != from).collect();
        axes.insert(to, from);
        self.permute(x, axes.into_iter().collect())
    }

    pub fn slice(&mut self, x: ValueId, span: Span) -> ValueId {
        let y = self.program.slice(x, span);
        self.record(Moved { x, y, is_copy: false, way: Way::Slice(span) })
    }

    pub fn expand(&mut self, x: ValueId, shape: Dims) -> ValueId {
        let y = self.program.expand(x, shape);
        self.record(Moved { x, y, is_copy: false, way: Way::Broadcast })
    }

    /// One position of a sequence, whose axis is kept. A negative one counts from the end.
    pub fn position(&mut self, x: ValueId, position: i64) -> Result<ValueId> {
        let length = self.program.shape(x)[1];
        let at = position.wrapping_add(if position < 0 { length as i64 } else { 0 }) as usize;
        ensure!(
            at < length,
            Argument,
            "position is {position}, out of range for a length of {length}"
        );
        Ok(if length == 1 { x } else { self.slice(x, Span::run(1, at, 1)) })
    }
}

impl Computation for Moved {
    fn forward(&self) -> Instruction {
        let Self { x, y, .. } = *self;
        match self.is_copy {
            true => instruction!(reads(x), writes(y), |ops| ops.push(Cast { src: x, dst: y })),
            false => Instruction { reads: vec![x], writes: vec![y], ..Default::default() },
        }
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let dx = match self.way {
            Way::Broadcast => dy,
            Way::Reshape => walk.program.reshape(dy, walk.program.shape(self.x)),
            Way::Permute(axes) => walk.program.permute(dy, &inverse(&axes)),
            Way::Slice(span) => return walk.derive(self.x, |dx| scatter(span, dy, dx)),
        };
        walk.contribute(self.x, dx);
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        self.gradient(&mut explainer.walk, flow);
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}

/// Zeros, with `dy` at the span's positions.
fn scatter(span: Span, dy: ValueId, dx: ValueId) -> Instruction {
    instruction!(reads(dy), writes(dx), |ops| {
        let extent = dx.shape()[span.axis];
        let rest = match span.step {
            1 => [0..span.start, span.start + span.count..extent],
            _ => [0..extent, 0..0],
        };
        for range in rest.into_iter().filter(|range| !range.is_empty()) {
            ops.push(Fill::zeros(dx.narrowed(span.axis, range)))?;
        }
        ops.push(Cast { src: dy, dst: span.of(&dx) })
    })
}
