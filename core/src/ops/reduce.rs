use super::expect::*;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Dtype, Result, ensure, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn reduce(&mut self, op: Checked<Reduce>) -> Result;
    fn dot(&mut self, op: Checked<Dot>) -> Result;
    fn norm(&mut self, op: Checked<Norm>) -> Result;
}

named_enum! {
    pub enum ReduceOp {
        Sum = "sum",
        Prod = "prod",
        Min = "min",
        Max = "max",
        Mean = "mean",
        ArgMin = "argmin",
        ArgMax = "argmax",
    }
}

pub struct Reduce {
    pub op: ReduceOp,
    pub x: View,
    /// `None` reduces every axis.
    pub axis: Option<usize>,
    /// Only a sum of floats accumulates.
    pub mode: WriteMode,
    pub out: View,
}

impl Reduce {
    /// How many elements go into each output.
    pub fn length(&self) -> usize {
        self.axis.map_or(self.x.count(), |axis| self.x.shape()[axis])
    }
}

impl Op for Reduce {
    fn variant(&self) -> Option<&'static str> {
        Some(crate::base::Named::name(self.op))
    }

    fn check(&self) -> Result {
        let Self { op, x, out, .. } = self;
        expect_accepted("x", x, op, x.dtype().is_ordered())?;
        match op {
            ReduceOp::ArgMin | ReduceOp::ArgMax => expect_dtype("out", out, Dtype::I64)?,
            ReduceOp::Min | ReduceOp::Max => expect_dtype("out", out, x.dtype())?,
            ReduceOp::Sum | ReduceOp::Prod | ReduceOp::Mean => expect_total(out, x)?,
        }
        match self.axis {
            Some(axis) => expect_reduced("out", out, x, axis)?,
            None => expect_single("out", out)?,
        }
        let has_identity = matches!(op, ReduceOp::Sum | ReduceOp::Prod);
        ensure!(
            has_identity || self.length() > 0,
            Shape,
            "x has shape {}: {op} of an empty axis is undefined",
            x.shape()
        );
        let adds = *op == ReduceOp::Sum && out.dtype().is_float();
        ensure!(
            self.mode == WriteMode::Overwrite || adds,
            Argument,
            "{op} cannot accumulate into out; only a floating-point sum can"
        );
        Ok(())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("x", &self.x), Operand::output("out", &self.out)]
    }
}

/// A total has the dtype of its terms, or a wider one.
fn expect_total(out: &View, x: &View) -> Result {
    let (terms, total) = (x.dtype(), out.dtype());
    let allowed = match total {
        Dtype::F64 => true,
        Dtype::F32 => terms != Dtype::F64,
        Dtype::I64 => !terms.is_float() && terms != Dtype::U64,
        Dtype::I32 => terms.computed() == Dtype::I32,
        _ => total == terms && terms.is_number(),
    };
    ensure!(
        allowed,
        Dtype,
        "out has dtype {total}, expected a numeric dtype at least as wide as x's {terms}"
    );
    Ok(())
}

/// The sum of the products of all elements.
pub struct Dot {
    pub x: View,
    pub y: View,
    pub out: View,
}

impl Op for Dot {
    fn check(&self) -> Result {
        expect_accepted("x", &self.x, "dot", self.x.dtype().is_number())?;
        expect_like("y", &self.y, &self.x)?;
        expect_single("out", &self.out)?;
        ensure!(
            self.x.dtype().is_float() || self.out.dtype().is_integer(),
            Dtype,
            "out has dtype {}, expected an integer dtype like x",
            self.out.dtype()
        );
        expect_total(&self.out, &self.x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("y", &self.y),
            Operand::output("out", &self.out),
        ]
    }
}

/// The Euclidean norm of all elements.
pub struct Norm {
    pub x: View,
    pub out: View,
}

impl Op for Norm {
    fn check(&self) -> Result {
        expect_float("x", &self.x)?;
        expect_single("out", &self.out)?;
        expect_total(&self.out, &self.x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("x", &self.x), Operand::output("out", &self.out)]
    }
}
