use bytemuck::{Pod, Zeroable};

use super::expect::*;
use super::{Checked, Op, Operand};
use crate::base::{Dtype, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn update(&mut self, op: Checked<Update>) -> Result;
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
    /// One f64. The op does nothing while it is 0, or while a data fault is pending.
    pub gate: View,
    pub coefficients: View,
    pub gradient_norm: View,
    /// One f64; without it the scale is 1.
    pub gradient_scale: Option<View>,
    pub gradient: View,
    pub weights: View,
    /// See [`expect_master`].
    pub master: Option<View>,
    /// A copy of the weights in a half type, which is written too. Only the CPU takes one.
    pub half_copy: Option<View>,
    pub first: Option<View>,
    pub second: Option<View>,
}

impl Op for Update {
    fn check(&self) -> Result {
        let weights = &self.weights;
        expect_dtype("coefficients", &self.coefficients, Dtype::F64)?;
        expect_shape("coefficients", &self.coefficients, &[Coefficients::COUNT].into())?;
        expect_f64("gate", Some(&self.gate))?;
        expect_f64("gradient_norm", Some(&self.gradient_norm))?;
        expect_f64("gradient_scale", self.gradient_scale.as_ref())?;
        expect_float("parameters", weights)?;
        expect_master(&self.master, weights)?;
        let is_half = self.half_copy.is_none_or(|copy| copy.dtype().is_half());
        ensure!(is_half, Internal, "the half copy is not of a half type");
        expect_shape("the half copy", &self.half_copy, weights.shape())?;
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
            Operand::input("gate", &self.gate),
            Operand::input("coefficients", &self.coefficients),
            Operand::input("gradient_norm", &self.gradient_norm),
            Operand::input("gradient_scale", &self.gradient_scale),
            Operand::input("gradient", &self.gradient),
            Operand::output("parameters", &self.weights),
            Operand::output("the master copy", &self.master),
            Operand::output("the half copy", &self.half_copy),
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

pub fn expect_f64(name: &str, view: Option<&View>) -> Result {
    expect_dtype(name, view, Dtype::F64)?;
    expect_single(name, view)
}
