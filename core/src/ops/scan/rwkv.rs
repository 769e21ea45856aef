use super::*;
use crate::ops::Op;

/// `y = sigmoid(r) (a + e^(u+k) v) / (b + e^(u+k))`, then `a = e^-w a + e^k v` and `b = e^-w b + e^k`.
#[derive(Clone, Copy)]
pub struct RwkvInputs {
    pub r: Option<View>,
    pub k: View,
    pub v: View,
    pub w: View,
    pub u: View,
    /// (batch, 3, channels): `a e^-p`, `b e^-p` and the exponent `p`, which is ignored where `b` is 0.
    pub initial_state: Option<View>,
}

impl RwkvInputs {
    /// A state has three rows, and its gradient two.
    fn state_shape(&self, rows: usize) -> [usize; 3] {
        [self.k.shape()[0], rows, self.k.shape()[2]]
    }

    fn check(&self) -> Result {
        let k = &self.k;
        expect_sequence("k", k)?;
        expect_like("r", &self.r, k)?;
        expect_like("v", &self.v, k)?;
        expect_parameter("w", Some(&self.w), k, &k.shape()[2..])?;
        expect_parameter("u", Some(&self.u), k, &k.shape()[2..])?;
        expect_state("initial_state", &self.initial_state, self.state_shape(3))
    }

    fn operands(&self) -> [Operand<'_>; 6] {
        [
            Operand::input("r", &self.r),
            Operand::input("k", &self.k),
            Operand::input("v", &self.v),
            Operand::input("w", &self.w),
            Operand::input("u", &self.u),
            Operand::input("initial_state", &self.initial_state),
        ]
    }
}

pub struct Rwkv {
    pub inputs: RwkvInputs,
    pub y: View,
    pub final_state: Option<View>,
}

impl Op for Rwkv {
    fn check(&self) -> Result {
        self.inputs.check()?;
        expect_like("y", &self.y, &self.inputs.k)?;
        expect_state("final_state", &self.final_state, self.inputs.state_shape(3))
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let outputs = [Operand::output("y", &self.y), final_state_operand(&self.final_state)];
        joined(&[&self.inputs.operands(), &outputs])
    }
}

/// A state's exponent only sets the scale of its two sums, so it counts as a constant.
pub struct RwkvBackward {
    pub inputs: RwkvInputs,
    pub upstream: Upstream,
    pub dfinal_state: Option<View>,
    pub mode: WriteMode,
    pub dr: Option<View>,
    pub dk: Option<View>,
    pub dv: Option<View>,
    pub dw: Option<View>,
    pub du: Option<View>,
    pub dinitial_state: Option<View>,
}

impl RwkvBackward {
    pub fn skip_steps(&self, kernels: &mut dyn crate::ops::Kernels) -> Result {
        let ends = [self.dfinal_state, self.dinitial_state];
        skip_steps(kernels, self.mode, ends, &[self.dw, self.du])
    }
}

impl Op for RwkvBackward {
    fn check(&self) -> Result {
        let k = &self.inputs.k;
        self.inputs.check()?;
        self.upstream.check(k.shape(), k, ("dv", self.dv.as_ref()))?;
        expect_state("dfinal_state", &self.dfinal_state, self.inputs.state_shape(2))?;
        ensure!(self.dr.is_none() || self.inputs.r.is_some(), Argument, "r is NULL, but dr is not");
        expect_like("dr", &self.dr, k)?;
        expect_like("dk", &self.dk, k)?;
        expect_parameter("dw", self.dw.as_ref(), k, &k.shape()[2..])?;
        expect_parameter("du", self.du.as_ref(), k, &k.shape()[2..])?;
        expect_state("dinitial_state", &self.dinitial_state, self.inputs.state_shape(2))
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let own = [
            Operand::input("dfinal_state", &self.dfinal_state),
            Operand::output("dr", &self.dr),
            Operand::output("dk", &self.dk),
            Operand::output("dw", &self.dw),
            Operand::output("du", &self.du),
            Operand::output("dinitial_state", &self.dinitial_state),
        ];
        joined(&[&self.inputs.operands(), &self.upstream.operands("dv", &self.dv), &own])
    }
}
