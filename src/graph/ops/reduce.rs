//! Sums, extremes and the like over some axes.

use super::prelude::*;
use crate::base::Named;
use crate::ops::reduce::{Reduce, ReduceOp};

pub struct Reduction {
    pub op: ReduceOp,
    pub x: NodeId,
    /// None stands for all.
    pub axes: Vec<i32>,
    /// Whether they stay as axes of 1.
    pub keeps_axes: bool,
}

impl Reduction {
    /// Whether each axis is reduced.
    fn reduced(&self, x: &Shape) -> Result<Vec<bool>> {
        let mut is_reduced = vec![self.axes.is_empty(); x.len()];
        for &axis in &self.axes {
            let is_repeated = std::mem::replace(&mut is_reduced[x.axis(axis)?], true);
            ensure!(!is_repeated, Argument, "the axes are {:?}, expected no duplicates", self.axes);
        }
        Ok(is_reduced)
    }
}

impl Operator for Reduction {
    fn name(&self) -> &'static str {
        match self.op {
            ReduceOp::Min => "amin",
            ReduceOp::Max => "amax",
            op => op.name(),
        }
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (x, op) = (types.of(self.x), self.op);
        let dims = || Ok(x.shape.iter().zip(self.reduced(&x.shape)?));
        ensure!(
            matches!(op, ReduceOp::Sum | ReduceOp::Prod)
                || !dims()?.any(|(dim, own)| own && dim.is(0)),
            Shape,
            "the input has shape {}: {op} of an empty axis is undefined",
            x.shape
        );
        let rest = |(dim, is_reduced): (&Dim, bool)| match is_reduced {
            true => self.keeps_axes.then(|| 1.into()),
            false => Some(dim.clone()),
        };
        let dtype = match op {
            ReduceOp::ArgMin | ReduceOp::ArgMax => Dtype::I64,
            ReduceOp::Mean if !x.dtype.is_float() => types.dtype,
            ReduceOp::Sum | ReduceOp::Prod if !x.dtype.is_float() && x.dtype != Dtype::U64 => {
                Dtype::I64
            }
            _ => x.dtype,
        };
        Ok(x.resized(dims()?.filter_map(rest).collect()).with_dtype(dtype))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        let Ok(is_reduced) = self.reduced(&types.of(self.x).shape) else { return Axis::Mixed };
        let dropped = is_reduced[..axis].iter().filter(|&&own| own && !self.keeps_axes).count();
        Axis::kept_if(!is_reduced[axis], axis - dropped)
    }

    /// The reduced axes become one, the last, which is a view as a rule.
    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let is_index = matches!(self.op, ReduceOp::ArgMin | ReduceOp::ArgMax);
        let x = if is_index { lowering.value(self.x) } else { lowering.operand(self.x) };
        let shape = lowering.program.shape(x);
        let is_reduced = self.reduced(&shape.into())?;
        let (reduced, kept): (Vec<_>, Vec<_>) =
            (0..shape.len()).partition(|&axis| is_reduced[axis]);
        let x = lowering.permute(x, kept.iter().chain(&reduced).copied().collect());
        let length = reduced.iter().map(|&axis| shape[axis]).product();
        let rows: Dims = kept.iter().map(|&axis| shape[axis]).chain([length]).collect();
        let x = lowering.reshape(x, rows);
        let y = lowering.program.resized_like(x, lowering.dtype, rows.with_last(1));
        let reduced = Reduced { op: self.op, x, axis: kept.len(), y };
        if lowering.dtype.is_float() {
            lowering.record(reduced);
        } else {
            lowering.program.push(reduced.forward());
        }
        Ok(lowering.reshape(y, lowering.shape))
    }

    fn stored(&self) -> Kind {
        Kind::Reduce { op: self.op, axes: self.axes.clone(), keeps_axes: self.keeps_axes }
    }
}

impl Lowering<'_> {
    /// Of floats. The axis is kept as 1.
    pub fn sum_along(&mut self, x: ValueId, axis: usize) -> ValueId {
        let (dtype, shape) = (self.program[x].dtype, self.program.shape(x));
        let y = self.program.resized_like(x, dtype, shape.with(axis, 1));
        self.record(Reduced { op: ReduceOp::Sum, x, axis, y })
    }
}

impl Program {
    /// The axis is kept as 1.
    pub fn reduce(&mut self, op: ReduceOp, x: ValueId, axis: usize, dtype: Dtype) -> ValueId {
        let y = self.resized_like(x, dtype, self.shape(x).with(axis, 1));
        self.push(Reduced { op, x, axis, y }.forward());
        y
    }

    /// Adds up along the axes on which a value of that shape was broadcast to that of `x`. Sums of a
    /// half type come in f32.
    pub fn sum_to(&mut self, mut x: ValueId, shape: Dims) -> ValueId {
        let whole = self.shape(x);
        if whole == shape {
            return x;
        }
        let leading = whole.len() - shape.len();
        for axis in (0..whole.len()).filter(|&axis| whole[axis] != 1) {
            if axis < leading || shape[axis - leading] == 1 {
                x = self.reduce(ReduceOp::Sum, x, axis, self[x].dtype.computed());
            }
        }
        self.reshape(x, shape)
    }
}

/// The axis is kept as 1.
struct Reduced {
    op: ReduceOp,
    x: ValueId,
    axis: usize,
    y: ValueId,
}

impl Reduced {
    /// How often the condition holds in each row, as floats.
    fn count(&self, program: &mut Program, condition: ValueId) -> ValueId {
        program.reduce(ReduceOp::Sum, condition, self.axis, program[self.x].dtype.computed())
    }

    /// The product of the row's other elements, also where some are 0.
    fn slopes_of_product(&self, program: &mut Program) -> ValueId {
        let dtype = program[self.x].dtype;
        let [zero, one] = [0.0, 1.0].map(|number| program.number(number, dtype));
        let is_zero = program.compare(CompareOp::Eq, self.x, zero);
        let factors = program.choose(is_zero, one, self.x);
        let product = program.reduce(ReduceOp::Prod, factors, self.axis, dtype);
        let others = program.binary(BinaryOp::Div, product, factors);
        let (zeros, own) = (self.count(program, is_zero), program.cast(is_zero, dtype.computed()));
        let has_no_other_zero = program.compare(CompareOp::Eq, zeros, own);
        program.keep_where(has_no_other_zero, others)
    }
}

impl Computation for Reduced {
    fn forward(&self) -> Instruction {
        let Self { op, x, axis, y } = *self;
        instruction!(reads(x), writes(y), |ops| {
            ops.push(Reduce { op, x, axis: Some(axis), mode: WriteMode::Overwrite, out: y })
        })
    }

    fn gradient(&self, walk: &mut Walk, dy: ValueId) {
        let program = &mut *walk.program;
        let shape = program.shape(self.x);
        let dx = match self.op {
            ReduceOp::Sum => program.expand(dy, shape),
            ReduceOp::Mean => {
                let share = program.with_number(BinaryOp::Div, dy, shape[self.axis] as f64);
                program.expand(share, shape)
            }
            ReduceOp::Prod => {
                let slopes = self.slopes_of_product(program);
                program.binary(BinaryOp::Mul, slopes, dy)
            }
            // Equal extremes share it, as in PyTorch's `amax`.
            ReduceOp::Min | ReduceOp::Max => {
                let is_extreme = program.compare(CompareOp::Eq, self.x, self.y);
                let count = self.count(program, is_extreme);
                let share = program.share(Share::of(dy).over(count, 0.0));
                program.keep_where(is_extreme, share)
            }
            ReduceOp::ArgMin | ReduceOp::ArgMax => return,
        };
        walk.contribute(self.x, dx);
    }

    fn relevance(&self, explainer: &mut Explainer, flow: ValueId) -> Result {
        match self.op {
            ReduceOp::Sum | ReduceOp::Mean => explainer.by_gradient(self, flow, self.y),
            // All factors get the same, as the two of a gate do.
            ReduceOp::Prod => {
                let (whole, program) =
                    (explainer.relevance(flow, self.y), &mut *explainer.walk.program);
                let shape = program.shape(self.x);
                let share = program.with_number(BinaryOp::Div, whole, shape[self.axis] as f64);
                let shares = program.expand(share, shape);
                explainer.walk.contribute(self.x, shares);
            }
            ReduceOp::Min | ReduceOp::Max | ReduceOp::ArgMin | ReduceOp::ArgMax => {
                self.gradient(&mut explainer.walk, flow)
            }
        }
        Ok(())
    }

    fn sign(&self) -> Sign {
        Sign::AsOperands
    }
}
