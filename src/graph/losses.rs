//! The losses and their options, which plans are compiled for.

use serde::{Deserialize, Serialize};

use super::{Graph, MAX_PORTS, NodeId};
use crate::base::{Context, Dims, Result, ensure, named_enum};
use crate::ops::rl::Objective;

named_enum! {
    pub enum Loss {
        SquaredError = "squared_error",
        CrossEntropy = "cross_entropy",
        BceWithLogits = "bce_with_logits",
        Dqn = "dqn_loss",
        PolicyGradient = "policy_gradient_loss",
        Ppo = "ppo_loss",
        L1 = "l1",
        Huber = "huber",
        PerOutput = "per_output",
    }
}

impl Loss {
    /// Of each tensor that it takes beside the model's output.
    pub fn target_names(self) -> &'static [&'static str] {
        match self {
            Self::Dqn => &["actions", "targets"],
            Self::PolicyGradient => &["actions", "returns"],
            Self::Ppo => &["actions", "advantages", "old_log_probabilities"],
            _ => &["targets"],
        }
    }

    /// Whether it takes the last axis for classes or actions, and has one term for each row of those.
    pub fn is_per_row(self) -> bool {
        self == Self::CrossEntropy || self.objective().is_some()
    }

    /// The number of terms that it is the mean of, for an output of that shape and no ignored target.
    pub fn terms(self, output: &Dims) -> usize {
        match self {
            Self::SquaredError => output.first().copied().unwrap_or(1),
            Self::BceWithLogits => output.count(),
            _ => output.without_last(output.len().min(1)).count(),
        }
    }

    pub fn objective(self) -> Option<Objective> {
        match self {
            Self::Dqn => Some(Objective::Dqn),
            Self::PolicyGradient => Some(Objective::PolicyGradient),
            Self::Ppo => Some(Objective::Ppo),
            _ => None,
        }
    }
}

named_enum! {
    pub enum Reduction { Default = "default", Mean = "mean", Sum = "sum" }
}

/// The fields of `px_loss_options`, which documents them. Checkpoints store them by name.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LossOptions {
    pub reduction: Reduction,
    pub class_weights: Vec<f64>,
    pub label_smoothing: f64,
    pub positive_weight: f64,
    pub positive_weights: Vec<f64>,
    pub huber_delta: f64,
}

impl Default for LossOptions {
    fn default() -> Self {
        Self {
            reduction: Reduction::Default,
            class_weights: Vec::new(),
            label_smoothing: 0.0,
            positive_weight: 1.0,
            positive_weights: Vec::new(),
            huber_delta: 1.0,
        }
    }
}

/// Weights are used in f32, and the sum of many of them must not leave its range.
fn check_weight(name: impl std::fmt::Display, weight: f64) -> Result {
    ensure!(
        weight == 0.0 || (1e-20..=1e20).contains(&weight),
        Argument,
        "{name} is {weight:?}, expected 0 or a number from 1e-20 to 1e20"
    );
    Ok(())
}

impl LossOptions {
    fn check(&self) -> Result {
        let Self { label_smoothing, huber_delta, .. } = *self;
        ensure!(
            (0.0..=1.0).contains(&label_smoothing),
            Argument,
            "label_smoothing is {label_smoothing}, expected 0 to 1"
        );
        ensure!(
            (1e-20..=1e20).contains(&huber_delta),
            Argument,
            "huber_delta is {huber_delta:?}, expected a number from 1e-20 to 1e20"
        );
        check_weight("positive_weight", self.positive_weight)?;
        for (name, weights) in
            [("class_weights", &self.class_weights), ("positive_weights", &self.positive_weights)]
        {
            for (index, &weight) in weights.iter().enumerate() {
                check_weight(format_args!("{name}[{index}]"), weight)?;
            }
        }
        ensure!(
            self.class_weights.is_empty() || self.class_weights.iter().any(|&weight| weight > 0.0),
            Argument,
            "all class_weights are 0"
        );
        Ok(())
    }

    /// Refuses an option that the loss would ignore.
    pub fn check_for(&self, loss: Loss) -> Result {
        let (is_classes, is_binary) = (loss == Loss::CrossEntropy, loss == Loss::BceWithLogits);
        let options = [
            ("reduction", self.reduction != Reduction::Default, loss.objective().is_none()),
            ("class_weights", !self.class_weights.is_empty(), is_classes || is_binary),
            ("label_smoothing", self.label_smoothing != 0.0, is_classes),
            ("positive_weight", self.positive_weight != 1.0, is_binary),
            ("positive_weights", !self.positive_weights.is_empty(), is_binary),
        ];
        for (name, is_set, applies) in options {
            ensure!(
                !is_set || applies,
                Argument,
                "the loss option {name} is set, but does not apply to {loss}"
            );
        }
        Ok(())
    }

    /// Whether the loss is the one that its own kernel computes.
    pub fn is_plain(&self, loss: Loss) -> bool {
        let is_default = self.reduction == Reduction::Default
            || self.reduction == Reduction::Mean && loss != Loss::SquaredError;
        is_default
            && !matches!(loss, Loss::L1 | Loss::Huber)
            && (self.label_smoothing, self.positive_weight) == (0.0, 1.0)
            && self.class_weights.is_empty()
            && self.positive_weights.is_empty()
    }
}

/// One term of [`Loss::PerOutput`].
#[derive(Clone, Serialize, Deserialize)]
pub struct OutputLoss {
    /// The position among the model's outputs.
    pub output: usize,
    pub loss: Loss,
    pub weight: f64,
    pub options: LossOptions,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Losses {
    /// For a loss on the first output.
    pub options: LossOptions,
    /// In the order of the outputs.
    pub outputs: Vec<OutputLoss>,
}

impl Losses {
    pub fn check(&self) -> Result {
        self.options.check()?;
        for OutputLoss { output, loss, weight, options } in &self.outputs {
            ensure!(
                *output < MAX_PORTS,
                Argument,
                "the output index is {output}, but a model has at most {MAX_PORTS} outputs"
            );
            ensure!(
                loss.objective().is_none() && *loss != Loss::PerOutput,
                Unsupported,
                "{loss} cannot be the loss of one of several outputs"
            );
            check_weight("weight", *weight)
                .and_then(|()| options.check())
                .and_then(|()| options.check_for(*loss))
                .within(format_args!("output {output}"))?;
        }
        Ok(())
    }

    /// More than a copy of them, or their text in a checkpoint, takes.
    pub fn bytes(&self) -> usize {
        let all = self.outputs.iter().map(|own| &own.options).chain([&self.options]);
        all.map(|own| 1024 + 32 * (own.class_weights.len() + own.positive_weights.len())).sum()
    }

    /// Whether the loss of several batches together is the sum of theirs, and not a mean.
    pub fn adds_up(&self, loss: Loss) -> bool {
        match loss {
            Loss::PerOutput => {
                self.outputs.iter().all(|own| own.options.reduction == Reduction::Sum)
            }
            _ => self.options.reduction == Reduction::Sum,
        }
    }
}

impl Graph {
    /// The nodes that the loss compares with targets.
    pub fn outputs_under(&self, loss: Loss) -> Result<Vec<NodeId>> {
        if loss != Loss::PerOutput {
            return Ok(vec![self.first_output()]);
        }
        let (outputs, losses) = (self.outputs(), &self.losses.outputs);
        ensure!(
            !losses.is_empty(),
            State,
            "no output has a loss yet: set one with px_model_set_output_loss"
        );
        let node = |&OutputLoss { output, .. }: &OutputLoss| {
            ensure!(
                output < outputs.len(),
                State,
                "output {output} has a loss, but the model has {} outputs",
                outputs.len()
            );
            Ok(outputs[output])
        };
        losses.iter().map(node).collect()
    }
}
