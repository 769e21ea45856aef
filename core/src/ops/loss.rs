use super::expect::*;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Dtype, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn pointwise_loss(&mut self, op: Checked<PointwiseLoss>) -> Result;
    fn cross_entropy(&mut self, op: Checked<CrossEntropy>) -> Result;
    fn cross_entropy_backward(&mut self, op: Checked<CrossEntropyBackward>) -> Result;
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pointwise {
    SquaredError,
    BceWithLogits,
}

/// A loss that is a scaled sum of one term per element.
pub struct PointwiseLoss {
    pub kind: Pointwise,
    pub prediction: View,
    pub target: View,
    pub loss: Option<View>,
    pub gradient: Option<View>,
    /// One f32: a factor on the gradient alone, which keeps it within the range of f16.
    pub gradient_scale: Option<View>,
}

impl PointwiseLoss {
    /// One over what the sum is divided by: the batch size, or for BCE the number of elements.
    pub fn scale(&self) -> f64 {
        let divisor = match self.kind {
            Pointwise::SquaredError => self.prediction.shape().first().copied().unwrap_or(1),
            Pointwise::BceWithLogits => self.prediction.count(),
        };
        1.0 / divisor.max(1) as f64
    }
}

impl Op for PointwiseLoss {
    fn check(&self) -> Result {
        expect_float("prediction", &self.prediction)?;
        expect_like("target", &self.target, &self.prediction)?;
        expect_loss(&self.loss)?;
        expect_scale(&self.gradient_scale)?;
        expect_like("gradient", &self.gradient, &self.prediction)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("prediction", &self.prediction),
            Operand::input("target", &self.target),
            Operand::output("loss", &self.loss),
            Operand::input("the loss scale", &self.gradient_scale),
            Operand::output("gradient", &self.gradient).may_equal(&["prediction"]),
        ]
    }
}

pub fn expect_scale(scale: &Option<View>) -> Result {
    expect_dtype("the loss scale", scale, Dtype::F32)?;
    expect_single("the loss scale", scale)
}

/// Rows of logits, and the class of each.
#[derive(Clone, Copy)]
pub struct Classified {
    pub logits: View,
    pub targets: View,
    pub ignore_index: i64,
}

impl Classified {
    fn check(&self) -> Result {
        let shape = self.logits.shape();
        expect_float("logits", &self.logits)?;
        expect_rank_at_least("logits", &self.logits, 1)?;
        ensure!(shape.width() > 0, Shape, "logits has shape {shape}, expected at least one class");
        expect_integer("targets", &self.targets)?;
        expect_reduced("targets", &self.targets, &self.logits, shape.len() - 1)
    }
}

pub struct CrossEntropy {
    pub rows: Classified,
    pub loss: Option<View>,
    pub row_losses: Option<View>,
    pub probabilities: Option<View>,
    pub gradient: Option<View>,
    /// As in [`PointwiseLoss`].
    pub gradient_scale: Option<View>,
    /// One f64: the number of rows whose target is not ignored.
    pub counted: Option<View>,
    /// One f64: in how many of those rows the target has the first largest logit.
    pub correct: Option<View>,
}

impl Op for CrossEntropy {
    fn check(&self) -> Result {
        let logits = &self.rows.logits;
        self.rows.check()?;
        expect_loss(&self.loss)?;
        expect_per_row("row_losses", &self.row_losses, logits)?;
        expect_like("probabilities", &self.probabilities, logits)?;
        expect_scale(&self.gradient_scale)?;
        expect_like("gradient", &self.gradient, logits)?;
        [&self.counted, &self.correct].into_iter().try_for_each(|count| {
            expect_dtype("a count", count, Dtype::F64).and(expect_single("a count", count))
        })
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("logits", &self.rows.logits),
            Operand::input("targets", &self.rows.targets),
            Operand::output("loss", &self.loss),
            Operand::output("row_losses", &self.row_losses),
            Operand::output("probabilities", &self.probabilities).may_equal(&["logits"]),
            Operand::input("the loss scale", &self.gradient_scale),
            Operand::output("gradient", &self.gradient).may_equal(&["logits"]),
            Operand::output("counted", &self.counted),
            Operand::output("correct", &self.correct),
        ]
    }
}

pub struct CrossEntropyBackward {
    pub rows: Classified,
    pub row_gradients: View,
    pub mode: WriteMode,
    pub dlogits: View,
}

impl Op for CrossEntropyBackward {
    fn check(&self) -> Result {
        self.rows.check()?;
        expect_per_row("row_gradients", &self.row_gradients, &self.rows.logits)?;
        expect_like("dlogits", &self.dlogits, &self.rows.logits)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("logits", &self.rows.logits),
            Operand::input("targets", &self.rows.targets),
            Operand::input("row_gradients", &self.row_gradients),
            Operand::output("dlogits", &self.dlogits).may_equal(&["logits"]),
        ]
    }
}

fn expect_loss(loss: &Option<View>) -> Result {
    expect_float("loss", loss)?;
    expect_single("loss", loss)
}
