use super::expect::*;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::Result;
use crate::memory::View;

pub trait Kernels {
    fn softmax(&mut self, op: Checked<Softmax>) -> Result;
    fn softmax_backward(&mut self, op: Checked<SoftmaxBackward>) -> Result;
    fn logsumexp(&mut self, op: Checked<LogSumExp>) -> Result;
}

pub struct Softmax {
    pub x: View,
    pub axis: usize,
    pub out: View,
}

impl Op for Softmax {
    fn check(&self) -> Result {
        expect_float("x", &self.x)?;
        expect_rank_at_least("x", &self.x, self.axis + 1)?;
        expect_like("out", &self.out, &self.x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("x", &self.x), Operand::output("out", &self.out).may_equal(&["x"])]
    }
}

pub struct SoftmaxBackward {
    pub y: View,
    pub dy: View,
    pub axis: usize,
    pub mode: WriteMode,
    pub dx: View,
}

impl Op for SoftmaxBackward {
    fn check(&self) -> Result {
        expect_float("y", &self.y)?;
        expect_rank_at_least("y", &self.y, self.axis + 1)?;
        expect_like("dy", &self.dy, &self.y)?;
        expect_like("dx", &self.dx, &self.y)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("y", &self.y),
            Operand::input("dy", &self.dy),
            Operand::output("dx", &self.dx).may_equal(&["y", "dy"]),
        ]
    }
}

pub struct LogSumExp {
    pub x: View,
    pub axis: usize,
    pub out: View,
}

impl Op for LogSumExp {
    fn check(&self) -> Result {
        expect_float("x", &self.x)?;
        expect_rank_at_least("x", &self.x, self.axis + 1)?;
        expect_dtype_or_wider("out", &self.out, &self.x)?;
        expect_reduced("out", &self.out, &self.x, self.axis)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("x", &self.x), Operand::output("out", &self.out)]
    }
}
