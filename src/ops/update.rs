use bytemuck::{Pod, Zeroable};

use super::expect::*;
use super::{Checked, Op, Operand};
use crate::base::{Dtype, Error, Result, ensure, error};
use crate::memory::View;

pub trait Kernels {
    fn require_finite(&mut self, op: Checked<RequireFinite>) -> Result;
    fn weigh_gradient(&mut self, op: Checked<WeighGradient>) -> Result;
    fn update(&mut self, op: Checked<Update>) -> Result;
}

/// Raises a data fault, which keeps later updates from the weights, unless both f64 are finite.
pub struct RequireFinite {
    pub loss: Option<View>,
    pub gradient_norm: View,
    /// One u64 that counts the times this found no fault, its own or an earlier one.
    pub passes: Option<View>,
}

impl RequireFinite {
    pub fn loss_fault(loss: f64) -> Error {
        error!(Data, "the loss is {loss}, which is not finite; the update was not applied")
    }

    pub fn gradient_fault(norm: f64) -> Error {
        error!(Data, "the gradient is not finite (its norm is {norm}); the update was not applied")
    }
}

impl Op for RequireFinite {
    fn check(&self) -> Result {
        expect_f64("loss", self.loss.as_ref())?;
        expect_dtype("passes", &self.passes, Dtype::U64)?;
        expect_single("passes", &self.passes)?;
        expect_f64("gradient_norm", Some(&self.gradient_norm))
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("loss", &self.loss),
            Operand::input("gradient_norm", &self.gradient_norm),
            Operand::output("passes", &self.passes),
        ]
    }
}

/// Works out what a gradient counts for among those that are accumulated for one update. Like an
/// update, it does nothing while a data fault is pending.
pub struct WeighGradient {
    /// One f64: the number of terms that the gradient's loss is the mean of. Without it the gradient
    /// counts as much as the first one.
    pub terms: Option<View>,
    pub is_first: bool,
    /// A [`Weighing`].
    pub weighing: View,
}

/// The weights of accumulated gradients. They are relative to the first gradient that has any terms,
/// so batches of equal size are simply added.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Weighing {
    /// The number of terms that has the weight 1, or 0 until that is known.
    pub unit: f64,
    pub total: f64,
    /// The weight of the latest gradient.
    pub latest: f64,
    /// The factor that turns the weighted sum into the mean.
    pub to_mean: f64,
}

impl Weighing {
    pub const COUNT: usize = size_of::<Self>() / size_of::<f64>();
    /// The positions of two fields.
    pub const LATEST: usize = 2;
    pub const TO_MEAN: usize = 3;

    pub fn after(self, terms: Option<f64>) -> Self {
        let unit = if self.unit > 0.0 { self.unit } else { terms.unwrap_or(0.0) };
        let latest = terms.map_or(1.0, |terms| if terms > 0.0 { terms / unit } else { 0.0 });
        let total = self.total + latest;
        Self { unit, total, latest, to_mean: if total > 0.0 { 1.0 / total } else { 0.0 } }
    }
}

impl Op for WeighGradient {
    fn check(&self) -> Result {
        expect_f64("terms", self.terms.as_ref())?;
        expect_dtype("weighing", &self.weighing, Dtype::F64)?;
        expect_shape("weighing", &self.weighing, &[Weighing::COUNT].into())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::input("terms", &self.terms), Operand::output("weighing", &self.weighing)]
    }
}

/// The numbers of an update that change from step to step. They live on the device, so that the
/// same op serves every step.
///
/// With `g = gradient_scale * clipping * gradient + coupled_decay * w`:
/// `first = first_decay * first + first_gain * g`, `second = second_decay * second + second_gain * g^2`,
/// `w = weight_keep * w + step * first / (sqrt(second) * second_scale + epsilon)`.
/// Without `second` nothing is divided; without `first` its old value is 0. With
/// `weight_keep` 0 the weights are not read. A subnormal `first` becomes 0.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
pub struct Coefficients {
    /// The largest norm of the scaled gradient; 0 for no limit.
    pub max_norm: f64,
    pub coupled_decay: f64,
    pub weight_keep: f64,
    pub first_decay: f64,
    pub first_gain: f64,
    pub second_decay: f64,
    pub second_gain: f64,
    pub second_scale: f64,
    pub epsilon: f64,
    pub step: f64,
}

impl Coefficients {
    pub const COUNT: usize = size_of::<Self>() / size_of::<f64>();

    /// `w = keep * w + gradient`, for adding gradients up under the same guard as an update.
    pub fn adding(keep: f64) -> Self {
        Self { weight_keep: keep, first_gain: 1.0, step: 1.0, ..Default::default() }
    }

    /// The factor on the stored gradient, whose norm is given.
    pub fn gradient_factor(&self, norm: f64, gradient_scale: f64) -> f64 {
        let clipping = self.max_norm / (norm * gradient_scale + 1e-6);
        gradient_scale * if self.max_norm > 0.0 { clipping.min(1.0) } else { 1.0 }
    }
}

/// One fused step of gradient descent, with or without momentum, or of Adam.
pub struct Update {
    pub coefficients: View,
    pub gradient_norm: View,
    /// One f64; without it the scale is 1.
    pub gradient_scale: Option<View>,
    pub gradient: View,
    pub weights: View,
    /// See [`expect_master`].
    pub master: Option<View>,
    pub first: Option<View>,
    pub second: Option<View>,
}

impl Op for Update {
    fn check(&self) -> Result {
        let weights = &self.weights;
        expect_dtype("coefficients", &self.coefficients, Dtype::F64)?;
        expect_shape("coefficients", &self.coefficients, &[Coefficients::COUNT].into())?;
        expect_f64("gradient_norm", Some(&self.gradient_norm))?;
        expect_f64("gradient_scale", self.gradient_scale.as_ref())?;
        expect_float("parameters", weights)?;
        expect_master(&self.master, weights)?;
        let dtype = self.gradient.dtype();
        ensure!(
            dtype.computed() == weights.dtype().computed(),
            Dtype,
            "gradient has dtype {dtype}, expected {}",
            weights.dtype()
        );
        expect_shape("gradient", &self.gradient, weights.shape())?;
        for moment in [&self.first, &self.second] {
            expect_dtype("a moment", moment, weights.dtype().computed())?;
            expect_shape("a moment", moment, weights.shape())?;
        }
        ensure!(
            self.first.is_some() || self.second.is_none(),
            Internal,
            "a second moment needs a first"
        );
        Ok(())
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("coefficients", &self.coefficients),
            Operand::input("gradient_norm", &self.gradient_norm),
            Operand::input("gradient_scale", &self.gradient_scale),
            Operand::input("gradient", &self.gradient),
            Operand::output("parameters", &self.weights),
            Operand::output("the master copy", &self.master),
            Operand::output("the first moment", &self.first),
            Operand::output("the second moment", &self.second),
        ]
    }
}

/// A master copy holds half-precision weights in f32, so that updates too small for the half type
/// still add up. An op starts from a master value only if that rounds to the stored weight, and
/// otherwise from the weight: someone else has written it. The op writes its result to both.
pub fn expect_master(master: &Option<View>, weights: &View) -> Result {
    ensure!(
        master.is_none() || weights.dtype().is_half(),
        Internal,
        "only half-precision weights have a master copy"
    );
    expect_dtype("the master copy", master, Dtype::F32)?;
    expect_shape("the master copy", master, weights.shape())
}

fn expect_f64(name: &str, view: Option<&View>) -> Result {
    expect_dtype(name, view, Dtype::F64)?;
    expect_single(name, view)
}
