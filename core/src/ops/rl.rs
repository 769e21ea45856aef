//! Reinforcement learning. A row of the last axis holds one state's actions.

use serde::{Deserialize, Serialize};

use super::expect::*;
use super::update::expect_master;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::philox::Stream;
use crate::base::{Dtype, Error, Result, ensure, error, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn action_loss(&mut self, op: Checked<ActionLoss>) -> Result;
    fn dqn_target(&mut self, op: Checked<DqnTarget>) -> Result;
    fn gae(&mut self, op: Checked<Gae>) -> Result;
    fn polyak_blend(&mut self, op: Checked<PolyakBlend>) -> Result;
    fn sample_categorical(&mut self, op: Checked<SampleCategorical>) -> Result;
    fn tanh_gaussian(&mut self, op: Checked<TanhGaussian>) -> Result;
}

/// Keeps normalized advantages finite where all are equal.
pub const DEVIATION_FLOOR: f64 = 1e-8;

named_enum! {
    pub enum Objective { Dqn = "dqn_loss", PolicyGradient = "policy_gradient_loss", Ppo = "ppo_loss" }
}

impl Objective {
    /// The names of the network's output, and of the number that judges each row's action.
    pub fn names(self) -> [&'static str; 2] {
        match self {
            Self::Dqn => ["q", "targets"],
            Self::PolicyGradient => ["logits", "returns"],
            Self::Ppo => ["logits", "advantages"],
        }
    }

    pub fn action_fault(self, action: i128, actions: u64) -> Error {
        error!(Data, "{self}: action {action} is out of range for {actions} actions")
    }
}

pub fn distribution_fault(row: u64) -> Error {
    error!(Data, "sample_categorical: row {row} of the logits has NaN, +inf, or only -inf")
}

/// The fields of `px_rl_loss_options`, which documents them.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LossSettings {
    pub huber_delta: f64,
    pub clip_lower: f64,
    pub clip_upper: f64,
    pub entropy_bonus: f64,
    pub normalize: bool,
}

impl Default for LossSettings {
    fn default() -> Self {
        Self {
            huber_delta: 0.0,
            clip_lower: 0.8,
            clip_upper: 1.2,
            entropy_bonus: 0.0,
            normalize: false,
        }
    }
}

impl LossSettings {
    pub fn check(&self) -> Result {
        check_fraction("clip_lower", self.clip_lower)?;
        for (name, value, least) in [
            ("clip_upper", self.clip_upper, 1.0),
            ("huber_delta", self.huber_delta, 0.0),
            ("entropy_bonus", self.entropy_bonus, 0.0),
        ] {
            ensure!(
                value >= least && value.is_finite(),
                Argument,
                "{name} is {value}, expected a finite value of at least {least}"
            );
        }
        Ok(())
    }
}

/// A mean over rows, of a term that depends on the action taken in each.
pub struct ActionLoss {
    pub objective: Objective,
    pub settings: LossSettings,
    /// Values or logits.
    pub scores: View,
    pub actions: View,
    /// Targets, returns or advantages.
    pub signals: View,
    /// For DQN.
    pub weights: Option<View>,
    /// For PPO, which needs them.
    pub old_log_probabilities: Option<View>,
    pub loss: Option<View>,
    pub row_losses: Option<View>,
    pub entropies: Option<View>,
    pub ratios: Option<View>,
    pub clipped: Option<View>,
    pub gradient: Option<View>,
    /// A factor on the gradient alone, which keeps it within the range of f16.
    pub gradient_scale: Option<View>,
}

impl ActionLoss {
    /// Without any of the optional operands.
    pub fn new(
        objective: Objective,
        settings: LossSettings,
        [scores, actions, signals]: [View; 3],
    ) -> Self {
        Self {
            objective,
            settings,
            scores,
            actions,
            signals,
            weights: None,
            old_log_probabilities: None,
            loss: None,
            row_losses: None,
            entropies: None,
            ratios: None,
            clipped: None,
            gradient: None,
            gradient_scale: None,
        }
    }

    pub fn rows(&self) -> usize {
        self.actions.count()
    }

    /// One row has no deviation to be divided by.
    pub fn normalizes(&self) -> bool {
        self.settings.normalize && self.objective != Objective::Dqn && self.rows() > 1
    }
}

impl Op for ActionLoss {
    fn check(&self) -> Result {
        let ([scores, signals], x) = (self.objective.names(), &self.scores);
        self.settings.check()?;
        expect_actions(scores, x)?;
        super::loss::expect_scale(&self.gradient_scale)?;
        expect_integer("actions", &self.actions)?;
        expect_reduced("actions", &self.actions, x, x.rank() - 1)?;
        for (name, view) in [
            (signals, Some(&self.signals)),
            ("weights", self.weights.as_ref()),
            ("old_log_probabilities", self.old_log_probabilities.as_ref()),
            ("row_losses", self.row_losses.as_ref()),
            ("entropies", self.entropies.as_ref()),
            ("ratios", self.ratios.as_ref()),
        ] {
            expect_per_row(name, view, x)?;
        }
        expect_dtype("clipped", &self.clipped, Dtype::Bool)?;
        expect_reduced("clipped", &self.clipped, x, x.rank() - 1)?;
        expect_float("loss", &self.loss)?;
        expect_single("loss", &self.loss)?;
        expect_like("gradient", &self.gradient, x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let [scores, signals] = self.objective.names();
        [
            Operand::input(scores, &self.scores),
            Operand::input("actions", &self.actions),
            Operand::input(signals, &self.signals),
            Operand::input("weights", &self.weights),
            Operand::input("old_log_probabilities", &self.old_log_probabilities),
            Operand::output("loss", &self.loss),
            Operand::output("row_losses", &self.row_losses),
            Operand::output("entropies", &self.entropies),
            Operand::output("ratios", &self.ratios),
            Operand::output("clipped", &self.clipped),
            Operand::input("the loss scale", &self.gradient_scale),
            Operand::output("gradient", &self.gradient).may_equal(&["q", "logits"]),
        ]
    }
}

pub struct DqnTarget {
    pub rewards: View,
    pub done: Option<View>,
    pub q_select: Option<View>,
    pub q_eval: View,
    pub gamma: f64,
    pub out: View,
}

impl Op for DqnTarget {
    fn check(&self) -> Result {
        let q = &self.q_eval;
        check_fraction("gamma", self.gamma)?;
        expect_actions("q_eval", q)?;
        expect_like("q_select", &self.q_select, q)?;
        expect_per_row("rewards", &self.rewards, q)?;
        expect_flags("done", &self.done)?;
        expect_reduced("done", &self.done, q, q.rank() - 1)?;
        expect_per_row("out", &self.out, q)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("rewards", &self.rewards),
            Operand::input("done", &self.done),
            Operand::input("q_select", &self.q_select),
            Operand::input("q_eval", &self.q_eval),
            Operand::output("out", &self.out).may_equal(&["rewards"]),
        ]
    }
}

/// Generalized advantage estimation (Schulman et al. 2016), backward along `axis`.
pub struct Gae {
    pub rewards: View,
    pub values: Option<View>,
    pub next_values: Option<View>,
    pub terminated: Option<View>,
    pub truncated: Option<View>,
    pub axis: usize,
    pub gamma: f64,
    pub lambda: f64,
    pub advantages: Option<View>,
    pub returns: Option<View>,
}

impl Op for Gae {
    fn check(&self) -> Result {
        check_fraction("gamma", self.gamma)?;
        check_fraction("lambda", self.lambda)?;
        expect_narrow_float("rewards", &self.rewards)?;
        for (name, view) in [("terminated", &self.terminated), ("truncated", &self.truncated)] {
            expect_flags(name, view)?;
            expect_shape(name, view, self.rewards.shape())?;
        }
        for (name, view) in [
            ("values", &self.values),
            ("next_values", &self.next_values),
            ("advantages", &self.advantages),
            ("returns", &self.returns),
        ] {
            expect_float(name, view)?;
            expect_shape(name, view, self.rewards.shape())?;
        }
        Ok(())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("rewards", &self.rewards),
            Operand::input("values", &self.values),
            Operand::input("next_values", &self.next_values),
            Operand::input("terminated", &self.terminated),
            Operand::input("truncated", &self.truncated),
            Operand::output("advantages", &self.advantages),
            Operand::output("returns", &self.returns),
        ]
    }
}

pub struct PolyakBlend {
    pub source: View,
    pub tau: f64,
    pub destination: View,
    /// See [`expect_master`].
    pub master: Option<View>,
    /// Whether it is part of a training step, and so does nothing while a data fault is pending.
    pub is_update: bool,
    /// One f64. The op does nothing while it is 0.
    pub gate: Option<View>,
}

impl Op for PolyakBlend {
    fn check(&self) -> Result {
        check_fraction("tau", self.tau)?;
        expect_float("source", &self.source)?;
        expect_float("destination", &self.destination)?;
        expect_master(&self.master, &self.destination)?;
        super::update::expect_f64("gate", self.gate.as_ref())?;
        expect_shape("source", &self.source, self.destination.shape())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("source", &self.source),
            Operand::input("gate", &self.gate),
            Operand::output("destination", &self.destination).may_equal(&["source"]),
            Operand::output("the master copy", &self.master),
        ]
    }
}

/// Row `i`, in row-major order, takes draw `first + i`.
pub struct SampleCategorical {
    pub stream: Stream,
    pub first: u64,
    pub logits: View,
    pub actions: View,
    pub log_probabilities: Option<View>,
}

impl Op for SampleCategorical {
    fn check(&self) -> Result {
        let (x, dtype) = (&self.logits, self.actions.dtype());
        expect_actions("logits", x)?;
        expect_integer("actions", &self.actions)?;
        expect_reduced("actions", &self.actions, x, x.rank() - 1)?;
        let count = x.shape().width();
        ensure!(
            dtype.integer_range().is_some_and(|(_, most)| count as i128 <= most + 1),
            Dtype,
            "actions has dtype {dtype}, which is too narrow for {count} actions"
        );
        expect_per_row("log_probabilities", &self.log_probabilities, x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("logits", &self.logits),
            Operand::output("actions", &self.actions),
            Operand::output("log_probabilities", &self.log_probabilities),
        ]
    }
}

/// Either pass, which have most of their work in common.
pub struct TanhGaussian {
    pub mean: View,
    pub log_std: View,
    pub noise: Option<View>,
    /// The write mode of the backward pass, which reads the next two as their gradients.
    pub backward: Option<WriteMode>,
    pub actions: Option<View>,
    pub log_probabilities: Option<View>,
    pub dmean: Option<View>,
    pub dlog_std: Option<View>,
}

impl TanhGaussian {
    /// Of the two operands whose role depends on the pass.
    pub fn names(backward: Option<WriteMode>) -> [&'static str; 2] {
        match backward {
            Some(_) => ["dactions", "dlog_probabilities"],
            None => ["actions", "log_probabilities"],
        }
    }
}

impl Op for TanhGaussian {
    fn check(&self) -> Result {
        let ([actions, log_probabilities], mean) = (Self::names(self.backward), &self.mean);
        expect_actions("mean", mean)?;
        expect_like("log_std", &self.log_std, mean)?;
        for (name, view) in [
            ("noise", &self.noise),
            (actions, &self.actions),
            ("dmean", &self.dmean),
            ("dlog_std", &self.dlog_std),
        ] {
            expect_like(name, view, mean)?;
        }
        expect_per_row(log_probabilities, &self.log_probabilities, mean)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let [actions, log_probabilities] = Self::names(self.backward);
        let role = |name, view| {
            if self.backward.is_some() {
                Operand::input(name, view)
            } else {
                Operand::output(name, view)
            }
        };
        [
            Operand::input("mean", &self.mean),
            Operand::input("log_std", &self.log_std),
            Operand::input("noise", &self.noise),
            role(actions, &self.actions),
            role(log_probabilities, &self.log_probabilities),
            Operand::output("dmean", &self.dmean),
            Operand::output("dlog_std", &self.dlog_std),
        ]
    }
}

pub fn check_fraction(name: &str, value: f64) -> Result {
    ensure!((0.0..=1.0).contains(&value), Argument, "{name} is {value}, expected 0 to 1");
    Ok(())
}

fn expect_actions(name: &str, view: &View) -> Result {
    let shape = view.shape();
    expect_narrow_float(name, view)?;
    expect_rank_at_least(name, view, 1)?;
    ensure!(shape.width() > 0, Shape, "{name} has shape {shape}, expected at least one action");
    Ok(())
}

/// Anything but 0 is true.
fn expect_flags(name: &str, view: &Option<View>) -> Result {
    view.iter()
        .try_for_each(|view| expect_accepted(name, view, "a flag", view.dtype().is_ordered()))
}
