use super::expect::*;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::Result;
use crate::memory::View;

pub trait Kernels {
    fn swiglu(&mut self, op: Checked<Swiglu>) -> Result;
    fn swiglu_backward(&mut self, op: Checked<SwigluBackward>) -> Result;
}

/// `out = silu(gate) * up`.
pub struct Swiglu {
    pub gate: View,
    pub up: View,
    pub out: View,
}

impl Op for Swiglu {
    fn check(&self) -> Result {
        expect_float("gate", &self.gate)?;
        expect_like("up", &self.up, &self.gate)?;
        expect_like("out", &self.out, &self.gate)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("gate", &self.gate),
            Operand::input("up", &self.up),
            Operand::output("out", &self.out).may_equal(&["gate", "up"]),
        ]
    }
}

pub struct SwigluBackward {
    pub gate: View,
    pub up: View,
    pub dy: View,
    pub mode: WriteMode,
    pub dgate: Option<View>,
    pub dup: Option<View>,
}

impl Op for SwigluBackward {
    fn check(&self) -> Result {
        expect_float("gate", &self.gate)?;
        expect_like("up", &self.up, &self.gate)?;
        expect_like("dy", &self.dy, &self.gate)?;
        expect_like("dgate", &self.dgate, &self.gate)?;
        expect_like("dup", &self.dup, &self.gate)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("gate", &self.gate),
            Operand::input("up", &self.up),
            Operand::input("dy", &self.dy),
            Operand::output("dgate", &self.dgate).may_equal(&["gate", "up", "dy"]),
            Operand::output("dup", &self.dup).may_equal(&["gate", "up", "dy"]),
        ]
    }
}
