//! Reductions, running sums and the softmax.

use ReduceOp::*;

use super::ops;
use super::shapes::flatten;
use crate::onnx::prelude::*;
use crate::onnx::views::END;

ops! { |b, call|
    "ArgMax"(1) => position(b, call, ArgMax),
    "ArgMin"(1) => position(b, call, ArgMin),
    "CumSum"(2) => running_sum(b, call),
    "Hardmax"(1) => along_axis(b, call, hardmax),
    "LogSoftmax"(1) => along_axis(b, call, |b, x, axis| b.add(LogSoftmax { x, axis: axis as i32 })),
    "ReduceL1"(2) => reduction(b, call, |x, over| over(Sum, b.unary(UnaryOp::Abs, x)?)),
    "ReduceL2"(2) => reduction(b, call, |x, over| b.unary(UnaryOp::Sqrt, over(Sum, squares(b, b.as_floats(x)?)?)?)),
    "ReduceLogSum"(2) => reduction(b, call, |x, over| b.unary(UnaryOp::Ln, over(Sum, b.as_floats(x)?)?)),
    "ReduceLogSumExp"(2) => reduction(b, call, |x, over| log_sum_exp(b, b.as_floats(x)?, over)),
    "ReduceMax"(2) => reduction(b, call, |x, over| over(Max, x)),
    "ReduceMean"(2) => reduction(b, call, |x, over| over(Mean, x)),
    "ReduceMin"(2) => reduction(b, call, |x, over| over(Min, x)),
    "ReduceProd"(2) => reduction(b, call, |x, over| over(Prod, x)),
    "ReduceSum"(2) => reduction(b, call, |x, over| over(Sum, x)),
    "ReduceSumSquare"(2) => reduction(b, call, |x, over| over(Sum, squares(b, x)?)),
    "Softmax"(1) => along_axis(b, call, |b, x, axis| b.add(Softmax { x, axis: axis as i32 })),
}

/// Reduces the op's axes of a value, and keeps them.
type Over<'a> = &'a dyn Fn(ReduceOp, NodeId) -> Result<NodeId>;

fn squares(b: &Builder, x: NodeId) -> Result<NodeId> {
    b.unary(UnaryOp::Square, x)
}

fn reduction(
    b: &Builder,
    call: &Call,
    formula: impl Fn(NodeId, Over) -> Result<NodeId>,
) -> Result<NodeId> {
    let (x, rank) = (call.input(0)?, b.rank(call.input(0)?));
    let mut axes = call.list(b, "axes", 1)?.unwrap_or_default();
    if !call.flag("noop_with_empty_axes", false)? && axes.is_empty() {
        axes = (0..rank).map(Count::from).collect();
    }
    let marks = b.marks(rank, &axes)?;
    let y = b.cast(formula(x, &|op, x| reduce_marked(b, op, x, &marks))?, b.dtype(x))?;
    if call.flag("keepdims", true)? { Ok(y) } else { b.squeeze(y, &marks, axes.len()) }
}

/// Where an input decides, each axis is split into a part that stays and one that is reduced.
fn reduce_marked(b: &Builder, op: ReduceOp, x: NodeId, marks: &[Count]) -> Result<NodeId> {
    if marks.iter().all(|mark| mark.fixed().is_some()) {
        let axes: Vec<_> = (0..marks.len()).filter(|&axis| marks[axis].is(1.0)).collect();
        return b.reduce(op, x, &axes);
    }
    marks.iter().enumerate().try_fold(x, |x, (axis, &mark)| {
        let size = b.size(x, axis)?;
        let parts = [b.either(mark, 1.0, size)?, b.either(mark, size, 1.0)?];
        let reduced = b.reduce(op, b.replace_axes(x, axis..axis + 1, &parts)?, &[axis + 1])?;
        b.replace_axes(reduced, axis..axis + 2, &parts[..1])
    })
}

fn log_sum_exp(b: &Builder, x: NodeId, over: Over) -> Result<NodeId> {
    let most = over(Max, x)?;
    let is_finite = b.compare(CompareOp::Lt, b.unary(UnaryOp::Abs, most)?, f64::INFINITY)?;
    let shift = b.choose(is_finite, most, 0.0)?;
    b.plus(b.unary(UnaryOp::Ln, over(Sum, b.unary(UnaryOp::Exp, b.minus(x, shift)?)?)?)?, shift)
}

fn position(b: &Builder, call: &Call, op: ReduceOp) -> Result<NodeId> {
    let x = call.input(0)?;
    let axis = call.axis(0, b.rank(x))?;
    let y = if call.flag("select_last_index", false)? {
        let reversed = b.slice(x, axis, [-1.0, -END, -1.0].map(Count::from))?;
        let last = b.value(b.difference(b.size(x, axis)?, 1.0)?, Dtype::I64)?;
        b.minus(last, b.reduce(op, reversed, &[axis])?)?
    } else {
        b.reduce(op, x, &[axis])?
    };
    if call.flag("keepdims", true)? { Ok(y) } else { b.replace_axes(y, axis..axis + 1, &[]) }
}

fn running_sum(b: &Builder, call: &Call) -> Result<NodeId> {
    let (x, reverse) = (call.input(0)?, call.flag("reverse", false)?);
    let (sizes, marks) = (b.sizes(x)?, b.marks(b.rank(x), &[call.number(b, "the axis", 1)?])?);
    // The axes before it, the axis itself, and those after it.
    let (mut parts, mut has_passed) = ([Count::Fixed(1.0); 3], Count::Fixed(0.0));
    for (&mark, &size) in marks.iter().zip(&sizes) {
        let is_before = b.difference(b.difference(1.0, mark)?, has_passed)?;
        for (part, belongs) in parts.iter_mut().zip([is_before, mark, has_passed]) {
            *part = b.product(*part, b.either(belongs, size, 1.0)?)?;
        }
        has_passed = b.sum(has_passed, mark)?;
    }
    let mut terms = b.reshape(x, &parts)?;
    if call.flag("exclusive", false)? {
        let shift = if reverse { [-1.0, 1.0] } else { [1.0, -1.0] };
        terms = b.pad(terms, 1, shift.map(Count::from), (PadMode::Constant, 0.0))?;
    }
    b.reshape(b.add(CumulativeSum { x: terms, axis: 1, reverse })?, &sizes)
}

/// Before opset 13, the axes from `axis` on count as one.
fn along_axis(
    b: &Builder,
    call: &Call,
    op: fn(&Builder, NodeId, usize) -> Result<NodeId>,
) -> Result<NodeId> {
    let (x, rank) = (call.input(0)?, b.rank(call.input(0)?));
    let axis = call.axis(if call.opset < 13 { 1 } else { -1 }, rank)?;
    if call.opset >= 13 || axis + 1 == rank {
        return op(b, x, axis);
    }
    b.reshape(op(b, flatten(b, x, axis as i64)?, 1)?, &b.sizes(x)?)
}

fn hardmax(b: &Builder, x: NodeId, axis: usize) -> Result<NodeId> {
    let positions = b.ramp(b.size(x, axis)?, axis, b.rank(x))?;
    b.cast(b.compare(CompareOp::Eq, positions, b.reduce(ArgMax, x, &[axis])?)?, b.dtype(x))
}
