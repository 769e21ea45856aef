use super::*;
use crate::ops::Op;

const MAX_STATE_SIZE: usize = 256;

pub fn check_state_size(size: usize) -> Result {
    ensure!(
        (1..=MAX_STATE_SIZE).contains(&size),
        Shape,
        "the state size is {size}, expected 1 to {MAX_STATE_SIZE}"
    );
    Ok(())
}

/// With `delta = softplus(z)`: `h[t] = exp(delta a) h[t-1] + delta b[t] x[t]` and `y[t] = c[t].h[t] + d x[t]`.
#[derive(Clone, Copy)]
pub struct MambaInputs {
    pub x: View,
    pub z: View,
    /// (channels, states).
    pub a: View,
    /// Both are (batch, length, states).
    pub b: View,
    pub c: View,
    pub d: Option<View>,
    /// (batch, channels, states).
    pub initial_state: Option<View>,
}

impl MambaInputs {
    pub fn states(&self) -> usize {
        self.a.shape().width()
    }

    fn state_shape(&self) -> [usize; 3] {
        [self.x.shape()[0], self.x.shape()[2], self.states()]
    }

    fn check(&self) -> Result {
        let x = &self.x;
        expect_sequence("x", x)?;
        expect_like("z", &self.z, x)?;
        expect_parameter("a", Some(&self.a), x, &self.state_shape()[1..])?;
        check_state_size(self.states())?;
        expect_dtype("b", &self.b, x.dtype())?;
        expect_shape("b", &self.b, &x.shape().with_last(self.states()))?;
        expect_like("c", &self.c, &self.b)?;
        expect_parameter("d", self.d.as_ref(), x, &x.shape()[2..])?;
        expect_state("initial_state", &self.initial_state, self.state_shape())
    }

    fn operands(&self) -> [Operand<'_>; 7] {
        [
            Operand::input("x", &self.x),
            Operand::input("z", &self.z),
            Operand::input("a", &self.a),
            Operand::input("b", &self.b),
            Operand::input("c", &self.c),
            Operand::input("d", &self.d),
            Operand::input("initial_state", &self.initial_state),
        ]
    }
}

pub struct Mamba {
    pub inputs: MambaInputs,
    pub y: View,
    pub final_state: Option<View>,
}

impl Op for Mamba {
    fn check(&self) -> Result {
        self.inputs.check()?;
        expect_like("y", &self.y, &self.inputs.x)?;
        expect_state("final_state", &self.final_state, self.inputs.state_shape())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let outputs = [Operand::output("y", &self.y), final_state_operand(&self.final_state)];
        joined(&[&self.inputs.operands(), &outputs])
    }
}

pub struct MambaBackward {
    pub inputs: MambaInputs,
    pub upstream: Upstream,
    pub dfinal_state: Option<View>,
    pub mode: WriteMode,
    pub dx: Option<View>,
    pub dz: Option<View>,
    pub da: Option<View>,
    pub db: Option<View>,
    pub dc: Option<View>,
    pub dd: Option<View>,
    pub dinitial_state: Option<View>,
}

impl MambaBackward {
    /// The other gradients need no pass forward.
    pub fn needs_states(&self) -> bool {
        self.dz.or(self.da).or(self.db).or(self.dc).is_some()
    }

    pub fn skip_steps(&self, kernels: &mut dyn crate::ops::Kernels) -> Result {
        let ends = [self.dfinal_state, self.dinitial_state];
        skip_steps(kernels, self.mode, ends, &[self.da, self.db, self.dc, self.dd])
    }
}

impl Op for MambaBackward {
    fn check(&self) -> Result {
        let MambaInputs { x, a, b, .. } = &self.inputs;
        self.inputs.check()?;
        self.upstream.check(x.shape(), x, ("dx", self.dx.as_ref()))?;
        expect_state("dfinal_state", &self.dfinal_state, self.inputs.state_shape())?;
        expect_like("dz", &self.dz, x)?;
        expect_parameter("da", self.da.as_ref(), x, a.shape())?;
        expect_like("db", &self.db, b)?;
        expect_like("dc", &self.dc, b)?;
        expect_parameter("dd", self.dd.as_ref(), x, &x.shape()[2..])?;
        expect_state("dinitial_state", &self.dinitial_state, self.inputs.state_shape())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let own = [
            Operand::input("dfinal_state", &self.dfinal_state),
            Operand::output("dz", &self.dz),
            Operand::output("da", &self.da),
            Operand::output("db", &self.db),
            Operand::output("dc", &self.dc),
            Operand::output("dd", &self.dd),
            Operand::output("dinitial_state", &self.dinitial_state),
        ];
        joined(&[&self.inputs.operands(), &self.upstream.operands("dx", &self.dx), &own])
    }
}
