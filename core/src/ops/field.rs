use std::sync::atomic::AtomicU32;

use super::expect::*;
use super::{Checked, Op, Operand};
use crate::base::{Dtype, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn field(&mut self, op: Checked<Field>) -> Result;
}

/// The cost of what cannot be reached.
pub const FAR: u32 = i32::MAX as u32 / 4;
/// What solvers keep in a blocked cell. As a signed number it is below every cost, so no minimum
/// replaces it; as an unsigned one it is above [`FAR`], also with a cost added, so it offers nothing.
pub const BLOCKED: u32 = 1 << 31;

/// Each cell's cheapest cost to a target.
pub struct Field {
    pub pass: View,
    pub via_pass: Option<View>,
    pub target: View,
    pub step: i32,
    pub diag: i32,
    pub via: i32,
    pub out: View,
    /// The solver sets it.
    pub rounds: AtomicU32,
}

/// None is above [`FAR`], so no sum overflows.
#[derive(Clone, Copy)]
pub struct Costs {
    pub step: u32,
    pub diag: u32,
    pub via: u32,
}

impl Field {
    pub fn costs(&self) -> Costs {
        let [step, diag, via] = [self.step, self.diag, self.via].map(|cost| (cost as u32).min(FAR));
        Costs { step, diag, via }
    }

    /// The places of vias, if there is another layer for them to reach.
    pub fn vias(&self) -> Option<View> {
        self.via_pass.filter(|_| self.pass.shape()[0] > 1)
    }
}

impl Op for Field {
    fn check(&self) -> Result {
        let shape = self.pass.shape();
        ensure!(
            shape.len() == 3,
            Shape,
            "pass has shape {shape}, expected [layers, height, width]"
        );
        expect_dtype("pass", &self.pass, Dtype::U8)?;
        expect_dtype("via_pass", &self.via_pass, Dtype::U8)?;
        expect_shape("via_pass", &self.via_pass, &shape.without(0))?;
        expect_like("target", &self.target, &self.pass)?;
        for (name, cost) in [("step", self.step), ("diag", self.diag), ("via", self.via)] {
            ensure!(cost >= 0, Argument, "{name} is {cost}, expected a cost of at least 0");
        }
        expect_dtype("out", &self.out, Dtype::I32)?;
        expect_shape("out", &self.out, shape)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("pass", &self.pass),
            Operand::input("via_pass", &self.via_pass),
            Operand::input("target", &self.target),
            Operand::output("out", &self.out),
        ]
    }
}
