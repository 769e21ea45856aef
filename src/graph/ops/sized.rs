//! The layers whose settings are calculations on sizes. Once a plan knows those numbers, most of them
//! are the layer with fixed settings.

use super::prelude::*;
use super::{Pad, Slice};
use crate::base::reserve;
use crate::graph::stored::{PadMode, Real};

/// A [`Slice`] whose start, end and step are calculations.
pub struct Crop {
    pub x: NodeId,
    pub axis: i32,
    pub bounds: [NodeId; 3],
}

impl Crop {
    fn slice(&self, bounds: [f64; 3]) -> Slice {
        let [start, end, step] = bounds.map(|bound| bound as i64);
        Slice { x: self.x, axis: self.axis, start, end, step }
    }
}

impl Operator for Crop {
    fn name(&self) -> &'static str {
        "slice"
    }

    fn operands(&self) -> Vec<Operand> {
        let [start, end, step] = self.bounds;
        operands!["the input": self.x, "start": start, "end": end, "step": step]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        use Number::*;
        self.bounds.iter().try_for_each(|&bound| types.require_number(bound))?;
        let x = types.of(self.x);
        let axis = x.shape.axis(self.axis)?;
        let dim = &x.shape[axis];
        let count = match self.bounds.map(|bound| types.number(bound)) {
            [Exact(start), Exact(end), Exact(step)] => {
                return self.slice([start, end, step]).infer(types);
            }
            [Exact(0.0), Size(end), Exact(1.0)] if end.equals(dim) => end,
            [Exact(0.0), Size(end), Exact(1.0)] if end.is_never_negative() => {
                end.mapped(|end| end.min(dim.usual()), format_args!("min({end}, {dim})"))
            }
            _ => Dim::unknown(),
        };
        Ok(x.resized(x.shape.with(axis, count)))
    }

    fn map_axis(&self, types: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(types.of(self.x).shape.axis(self.axis).ok() != Some(axis), axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        self.slice(self.bounds.map(|bound| lowering.number(bound))).lower(lowering)
    }

    fn stored(&self) -> Kind {
        Kind::Crop { axis: self.axis }
    }
}

/// A [`Pad`] of one axis, whose amounts before and after are calculations.
pub struct Extend {
    pub x: NodeId,
    pub axis: usize,
    pub amounts: [NodeId; 2],
    pub mode: PadMode,
    pub value: f64,
}

impl Extend {
    fn pad(&self, rank: usize, amounts: [usize; 2]) -> Pad {
        let mut pads = vec![[0; 2]; rank - self.axis];
        pads[rank - self.axis - 1] = amounts;
        Pad { x: self.x, pads, mode: self.mode, value: self.value }
    }
}

impl Operator for Extend {
    fn name(&self) -> &'static str {
        "pad"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the input": self.x, "before": self.amounts[0], "after": self.amounts[1]]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        let (x, axis) = (types.of(self.x), self.axis);
        ensure!(axis < x.shape.len(), Shape, "axis {axis} is out of range for shape {}", x.shape);
        let (before, after) = (types.size(self.amounts[0])?, types.size(self.amounts[1])?);
        match before.fixed().zip(after.fixed()) {
            Some(amounts) => self.pad(x.shape.len(), amounts.into()).infer(types),
            None => Ok(x.resized(x.shape.with(axis, x.shape[axis].plus(&before).plus(&after)))),
        }
    }

    fn map_axis(&self, _: &Types, _: Operand, axis: usize) -> Axis {
        Axis::kept_if(axis != self.axis, axis)
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let amounts = self.amounts.map(|amount| lowering.number(amount) as usize);
        self.pad(lowering.shape.len(), amounts).lower(lowering)
    }

    fn stored(&self) -> Kind {
        Kind::Extend { axis: self.axis, mode: self.mode, value: Real(self.value) }
    }
}

/// The integers from 0 up to a calculation.
pub struct Arange {
    pub count: NodeId,
}

impl Operator for Arange {
    fn name(&self) -> &'static str {
        "arange"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the count": self.count]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        Ok(Type::new(Dtype::I64, [types.size(self.count)?]))
    }

    fn map_axis(&self, _: &Types, _: Operand, _: usize) -> Axis {
        Axis::Mixed
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let (count, mut integers) = (lowering.shape[0], Vec::new());
        reserve(&mut integers, count)?;
        integers.extend(0..count as i64);
        lowering.program.table(Dtype::I64, lowering.shape, &integers)
    }

    fn stored(&self) -> Kind {
        Kind::Arange
    }
}

/// The first of two values if a calculation is not 0, and else the second. A plan leaves out the
/// other one, which need not even fit its sizes.
pub struct Branch {
    pub condition: NodeId,
    pub values: [NodeId; 2],
}

impl Branch {
    pub fn chosen(&self, condition: f64) -> NodeId {
        self.values[usize::from(condition == 0.0)]
    }
}

impl Operator for Branch {
    fn name(&self) -> &'static str {
        "if"
    }

    fn operands(&self) -> Vec<Operand> {
        operands!["the condition": self.condition, "then": self.values[0], "else": self.values[1]]
    }

    fn role(&self) -> Role {
        Role::Other
    }

    fn infer(&self, types: &Types) -> Result<Type> {
        types.require_number(self.condition)?;
        if let Some(condition) = types.number(self.condition).exact() {
            return Ok(types.of(self.chosen(condition)));
        }
        let [a, b] = self.values.map(|value| types.of(value));
        ensure!(
            a.dtype == b.dtype && a.shape.len() == b.shape.len(),
            Unsupported,
            "one branch returns {} {} and the other {} {}, expected the same dtype and rank",
            a.dtype,
            a.shape,
            b.dtype,
            b.shape
        );
        let common = |(a, b): (&Dim, &Dim)| if a.equals(b) { a.clone() } else { Dim::unknown() };
        Ok(a.resized(a.shape.iter().zip(b.shape.iter()).map(common).collect()))
    }

    fn map_axis(&self, _: &Types, _: Operand, _: usize) -> Axis {
        Axis::Mixed
    }

    fn lower(&self, lowering: &mut Lowering) -> Result<ValueId> {
        let value = lowering.value(self.chosen(lowering.number(self.condition)));
        Ok(lowering.reshape(value, lowering.shape))
    }

    fn stored(&self) -> Kind {
        Kind::Branch
    }
}
