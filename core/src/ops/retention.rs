//! RetNet's retention (Sun et al. 2023). Its gradients are three more retentions with the operands
//! in other roles, so back ends have one kernel and nothing is saved.

use super::compose::Composer;
use super::expect::*;
use super::matmul::Gemm;
use super::norm::check_eps;
use super::relevance::Apportion;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Dims, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn retain(&mut self, sweep: &Sweep) -> Result;
    /// Multiplies each of (batch, heads, t, s) by `decay^(t - s)`, or clears it if `s > t`.
    fn decay_scores(&mut self, scores: &View, decays: &Decays) -> Result;
}

/// The decays travel among a GPU kernel's arguments.
pub const MAX_HEADS: usize = 64;

/// One for each head.
#[derive(Clone, Copy)]
pub struct Decays(pub [f64; MAX_HEADS]);

impl Decays {
    /// Those of the paper: `1 - 2^(-5 - head)`.
    pub fn standard() -> Self {
        Self(std::array::from_fn(|head| 1.0 - 0.5f64.powi(5 + head as i32)))
    }

    pub fn new(values: &[f64]) -> Result<Self> {
        check_heads(values.len())?;
        let mut decays = [0.0; MAX_HEADS];
        for (head, (slot, &decay)) in decays.iter_mut().zip(values).enumerate() {
            ensure!(
                (0.0..=1.0).contains(&decay),
                Argument,
                "the decay of head {head} is {decay}, expected 0 to 1"
            );
            *slot = decay;
        }
        Ok(Self(decays))
    }
}

pub fn check_heads(heads: usize) -> Result {
    ensure!(heads <= MAX_HEADS, Shape, "there are {heads} heads, expected at most {MAX_HEADS}");
    Ok(())
}

/// For each head and step, `S = decay S + k' v` and then `out = q S`. The adjoint goes from the last
/// step to the first, and decays the state after each instead of before it.
pub struct Sweep<'a> {
    /// (batch, length, heads, channels), each of any float dtype that is computed like `q`'s.
    pub q: &'a View,
    pub k: &'a View,
    pub v: &'a View,
    pub decays: &'a Decays,
    pub adjoint: bool,
    /// (batch, heads, key channels, value channels).
    pub initial: Option<View>,
    pub mode: WriteMode,
    pub out: Option<View>,
    pub last: Option<View>,
}

impl Sweep<'_> {
    /// Batch, length, heads, key channels and value channels.
    pub fn sizes(&self) -> [usize; 5] {
        let shape = self.q.shape();
        [shape[0], shape[1], shape[2], shape[3], self.v.shape()[3]]
    }

    /// How often the state has decayed when the first step reads it.
    pub fn lag(&self) -> usize {
        usize::from(!self.adjoint)
    }
}

/// What every pass takes.
#[derive(Clone, Copy)]
pub struct Retained {
    pub q: View,
    pub k: View,
    pub v: View,
    pub decays: Decays,
    pub initial: Option<View>,
}

impl Retained {
    fn check(&self) -> Result {
        expect_steps("q", &self.q)?;
        expect_like("k", &self.k, &self.q)?;
        expect_steps("v", &self.v)?;
        expect_dtype("v", &self.v, self.q.dtype())?;
        expect_shape("v", &self.v, &self.q.shape().with_last(self.v.shape()[3]))?;
        self.expect_state("initial_state", &self.initial)
    }

    fn expect_state(&self, name: &str, view: &Option<View>) -> Result {
        let (q, v) = (self.q.shape(), self.v.shape());
        expect_beside(name, view, &self.q, &[q[0], q[2], q[3], v[3]].into())
    }

    fn sweep<'a>(&'a self, [q, k, v]: [&'a View; 3], mode: WriteMode) -> Sweep<'a> {
        let (decays, adjoint) = (&self.decays, false);
        Sweep { q, k, v, decays, adjoint, initial: None, mode, out: None, last: None }
    }
}

pub fn expect_steps(name: &str, view: &View) -> Result {
    let shape = view.shape();
    expect_float(name, view)?;
    ensure!(
        shape.len() == 4 && shape[3] > 0,
        Shape,
        "{name} has shape {shape}, expected [batch, length, heads, channels] with at least one channel"
    );
    check_heads(shape[2])
}

/// (batch, heads, length, length).
fn scores_shape(steps: &View) -> Dims {
    let shape = steps.shape();
    [shape[0], shape[2], shape[1], shape[1]].into()
}

pub struct Retention {
    pub inputs: Retained,
    pub y: View,
    pub last: Option<View>,
}

impl Op for Retention {
    fn check(&self) -> Result {
        self.inputs.check()?;
        expect_like("y", &self.y, &self.inputs.v)?;
        self.inputs.expect_state("final_state", &self.last)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let inputs = &self.inputs;
        [
            Operand::input("q", &inputs.q),
            Operand::input("k", &inputs.k),
            Operand::input("v", &inputs.v),
            Operand::input("initial_state", &inputs.initial),
            Operand::output("y", &self.y),
            Operand::output("final_state", &self.last).may_equal(&["initial_state"]),
        ]
    }
}

/// Gradients; or given the forward pass's output and an eps, relevance.
pub struct RetentionBackward {
    pub inputs: Retained,
    pub relevance: Option<(View, f64)>,
    pub dy: View,
    pub dlast: Option<View>,
    pub mode: WriteMode,
    /// Of q, k and v.
    pub outputs: [Option<View>; 3],
    pub dinitial: Option<View>,
}

impl RetentionBackward {
    fn names(&self) -> [&'static str; 4] {
        self.relevance.map_or(["dq", "dk", "dv", "dy"], |_| ["r_q", "r_k", "r_v", "r_y"])
    }
}

impl Op for RetentionBackward {
    fn check(&self) -> Result {
        let (inputs, names) = (&self.inputs, self.names());
        inputs.check()?;
        if let Some((y, eps)) = &self.relevance {
            expect_like("y", y, &inputs.v)?;
            check_eps(*eps)?;
        }
        expect_beside(names[3], &Some(self.dy), &inputs.v, inputs.v.shape())?;
        inputs.expect_state("dfinal_state", &self.dlast)?;
        for (index, input) in [&inputs.q, &inputs.k, &inputs.v].into_iter().enumerate() {
            expect_beside(names[index], &self.outputs[index], input, input.shape())?;
        }
        inputs.expect_state("dinitial_state", &self.dinitial)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let (inputs, names) = (&self.inputs, self.names());
        [
            Operand::input("q", &inputs.q),
            Operand::input("k", &inputs.k),
            Operand::input("v", &inputs.v),
            Operand::input("initial_state", &inputs.initial),
            Operand::input("y", self.relevance.as_ref().map(|(y, _)| y)),
            Operand::input(names[3], &self.dy),
            Operand::input("dfinal_state", &self.dlast),
            Operand::output(names[0], &self.outputs[0]),
            Operand::output(names[1], &self.outputs[1]),
            Operand::output(names[2], &self.outputs[2]),
            Operand::output("dinitial_state", &self.dinitial),
        ]
    }
}

pub struct RetentionScores {
    pub q: View,
    pub k: View,
    pub decays: Decays,
    pub scores: View,
}

impl Op for RetentionScores {
    fn check(&self) -> Result {
        expect_steps("q", &self.q)?;
        expect_like("k", &self.k, &self.q)?;
        expect_beside("scores", &Some(self.scores), &self.q, &scores_shape(&self.q))
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("q", &self.q),
            Operand::input("k", &self.k),
            Operand::output("scores", &self.scores),
        ]
    }
}

pub struct RetentionReadout {
    pub scores: View,
    pub v: View,
    pub y: View,
}

impl Op for RetentionReadout {
    fn check(&self) -> Result {
        expect_steps("v", &self.v)?;
        expect_dtype("scores", &self.scores, self.v.dtype())?;
        expect_shape("scores", &self.scores, &scores_shape(&self.v))?;
        expect_like("y", &self.y, &self.v)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("scores", &self.scores),
            Operand::input("v", &self.v),
            Operand::output("y", &self.y),
        ]
    }
}

impl dyn super::Kernels + '_ {
    pub fn retention(&mut self, op: Checked<Retention>) -> Result {
        let inputs @ Retained { q, k, v, .. } = &op.inputs;
        let sweep = inputs.sweep([q, k, v], WriteMode::Overwrite);
        self.retain(&Sweep { initial: inputs.initial, out: Some(op.y), last: op.last, ..sweep })
    }

    pub fn retention_backward(&mut self, op: Checked<RetentionBackward>) -> Result {
        let inputs @ Retained { q, k, v, .. } = &op.inputs;
        let mut composer = Composer { kernels: self, device: q.device() };
        let (mut dy, mut gradients) = (op.dy, op.outputs);
        if let Some((y, eps)) = op.relevance {
            let scratch = |view: &View| Some((view.dtype().computed(), *view.shape()));
            let [shares, of_keys, of_values, _] =
                composer.scratches([scratch(v), scratch(q), scratch(v), None])?;
            dy = shares.expect("it was asked for");
            composer.run(Apportion::of(op.dy, dy).over_twice(y, eps))?;
            gradients = [of_keys, of_keys, of_values];
        }
        let turned = |state: Option<View>| state.map(|state| state.transposed());
        let passes = [
            (q, 0.5, [&dy, v, k], turned(inputs.initial), None),
            (k, 0.5, [v, &dy, q], turned(op.dlast), None),
            (v, 1.0, [k, q, &dy], op.dlast, op.dinitial),
        ];
        for (index, (input, share, roles, initial, last)) in passes.into_iter().enumerate() {
            let (out, sweep) =
                (op.outputs[index].and(gradients[index]), inputs.sweep(roles, op.mode));
            if out.is_some() || last.is_some() {
                composer.kernels.retain(&Sweep {
                    adjoint: index > 0,
                    initial,
                    out,
                    last,
                    ..sweep
                })?;
            }
            if let Some((gradient, out)) = op.relevance.and(out).zip(op.outputs[index]) {
                let product = Apportion::of(gradient, out).times(*input);
                composer.run(Apportion { slopes: [share; 2], ..product })?;
            }
        }
        Ok(())
    }

    pub fn retention_scores(&mut self, op: Checked<RetentionScores>) -> Result {
        let (q, k) = (op.q.swapped(1, 2), op.k.swapped(1, 2).transposed());
        let product = Gemm::product(q, k, WriteMode::Overwrite, op.scores);
        Composer { kernels: self, device: q.device() }.run(product)?;
        self.decay_scores(&op.scores, &op.decays)
    }

    pub fn retention_readout(&mut self, op: Checked<RetentionReadout>) -> Result {
        let (v, y) = (op.v.swapped(1, 2), op.y.swapped(1, 2));
        let product = Gemm::product(op.scores, v, WriteMode::Overwrite, y);
        Composer { kernels: self, device: v.device() }.run(product)
    }
}
