use super::*;
use crate::ops::Op;

const MAX_KERNEL_SIZE: usize = 256;

pub fn check_kernel_size(size: usize) -> Result {
    ensure!(
        (1..=MAX_KERNEL_SIZE).contains(&size),
        Shape,
        "the kernel size is {size}, expected 1 to {MAX_KERNEL_SIZE}"
    );
    Ok(())
}

#[derive(Clone, Copy)]
pub enum Taps {
    /// The weight is (channels, kernel), and its last tap meets the current step.
    Weights { weight: View, bias: Option<View> },
    /// RWKV's token shift: for each row `mu` of (mixes, channels), the taps `1 - mu` and `mu`.
    /// The output has the mixes as its first axis.
    Mixes(View),
}

/// Each channel is filtered on its own.
#[derive(Clone, Copy)]
pub struct ConvInputs {
    pub x: View,
    pub taps: Taps,
    /// (batch, kernel - 1, channels): the steps before `x`.
    pub initial_state: Option<View>,
}

impl ConvInputs {
    pub fn kernel(&self) -> usize {
        match self.taps {
            Taps::Weights { weight, .. } => weight.shape().width(),
            Taps::Mixes(_) => 2,
        }
    }

    pub fn filters(&self) -> usize {
        match self.taps {
            Taps::Weights { .. } => 1,
            Taps::Mixes(mu) => mu.shape().first().copied().unwrap_or(1),
        }
    }

    /// One filter's part of a view in the output's shape.
    pub fn part(&self, view: &View, filter: usize) -> View {
        if matches!(self.taps, Taps::Mixes(_)) { view.at(filter) } else { *view }
    }

    pub fn bias(&self) -> Option<&View> {
        if let Taps::Weights { bias, .. } = &self.taps { bias.as_ref() } else { None }
    }

    /// With its name and its gradient's.
    fn weight(&self) -> (&View, [&'static str; 2]) {
        match &self.taps {
            Taps::Weights { weight, .. } => (weight, ["weight", "dweight"]),
            Taps::Mixes(mu) => (mu, ["mu", "dmu"]),
        }
    }

    fn output_shape(&self) -> Dims {
        let mixes = matches!(self.taps, Taps::Mixes(_)).then(|| self.filters());
        mixes.iter().chain(self.x.shape().iter()).copied().collect()
    }

    fn state_shape(&self) -> [usize; 3] {
        [self.x.shape()[0], self.kernel() - 1, self.x.shape()[2]]
    }

    fn check(&self) -> Result {
        let (x, (weight, [name, _])) = (&self.x, self.weight());
        expect_sequence("x", x)?;
        let shape = match self.taps {
            Taps::Weights { .. } => [x.shape()[2], self.kernel()],
            Taps::Mixes(_) => [self.filters().max(1), x.shape()[2]],
        };
        expect_parameter(name, Some(weight), x, &shape)?;
        check_kernel_size(self.kernel())?;
        expect_parameter("bias", self.bias(), x, &x.shape()[2..])?;
        expect_state("initial_state", &self.initial_state, self.state_shape())
    }

    fn operands(&self) -> [Operand<'_>; 4] {
        let (weight, [name, _]) = self.weight();
        [
            Operand::input("x", &self.x),
            Operand::input(name, weight),
            Operand::input("bias", self.bias()),
            Operand::input("initial_state", &self.initial_state),
        ]
    }
}

pub struct CausalConv {
    pub inputs: ConvInputs,
    pub y: View,
    pub final_state: Option<View>,
}

impl Op for CausalConv {
    fn check(&self) -> Result {
        self.inputs.check()?;
        expect_dtype("y", &self.y, self.inputs.x.dtype())?;
        expect_shape("y", &self.y, &self.inputs.output_shape())?;
        expect_state("final_state", &self.final_state, self.inputs.state_shape())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let outputs = [Operand::output("y", &self.y), final_state_operand(&self.final_state)];
        joined(&[&self.inputs.operands(), &outputs])
    }
}

pub struct CausalConvBackward {
    pub inputs: ConvInputs,
    pub upstream: Upstream,
    pub dfinal_state: Option<View>,
    pub mode: WriteMode,
    pub dx: Option<View>,
    /// Of the weight, or of the mixes.
    pub dweight: Option<View>,
    pub dbias: Option<View>,
    pub dinitial_state: Option<View>,
}

impl CausalConvBackward {
    pub fn skip_steps(&self, kernels: &mut dyn crate::ops::Kernels) -> Result {
        let ends = [self.dfinal_state, self.dinitial_state];
        skip_steps(kernels, self.mode, ends, &[self.dweight, self.dbias])
    }
}

impl Op for CausalConvBackward {
    fn check(&self) -> Result {
        let (x, (weight, [_, name])) = (&self.inputs.x, self.inputs.weight());
        self.inputs.check()?;
        self.upstream.check(&self.inputs.output_shape(), x, ("dx", self.dx.as_ref()))?;
        expect_state("dfinal_state", &self.dfinal_state, self.inputs.state_shape())?;
        expect_parameter(name, self.dweight.as_ref(), x, weight.shape())?;
        expect_parameter("dbias", self.dbias.as_ref(), x, &x.shape()[2..])?;
        expect_state("dinitial_state", &self.dinitial_state, self.inputs.state_shape())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let (_, [_, name]) = self.inputs.weight();
        let own = [
            Operand::input("dfinal_state", &self.dfinal_state),
            Operand::output(name, &self.dweight),
            Operand::output("dbias", &self.dbias),
            Operand::output("dinitial_state", &self.dinitial_state),
        ];
        joined(&[&self.inputs.operands(), &self.upstream.operands("dx", &self.dx), &own])
    }
}
