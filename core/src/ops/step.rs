//! An optimizer's bookkeeping, as ops on structs of f64. Whether a gradient is taken is only known on
//! the device, and so are the counts and the rate that follow from it. A step therefore never waits.

use bytemuck::{Pod, Zeroable};

use super::expect::*;
use super::update::{Coefficients, expect_f64};
use super::{Checked, Op, Operand};
use crate::base::{Dtype, Error, Result, error};
use crate::memory::View;

pub trait Kernels {
    fn advance(&mut self, op: Checked<Advance>) -> Result;
    fn require_finite_sum(&mut self, op: Checked<RequireFiniteSum>) -> Result;
}

/// The number of f64 in a struct.
pub const fn numbers_in<S: Pod>() -> usize {
    size_of::<S>() / size_of::<f64>()
}

pub fn loss_fault(loss: f64) -> Error {
    error!(Data, "the loss is {loss}, which is not finite; the update was not applied")
}

pub fn gradient_fault(norm: f64) -> Error {
    error!(Data, "the gradient is not finite (its norm is {norm}); the update was not applied")
}

/// The values of [`Schedule::rule`].
pub mod rule {
    pub const GD: f64 = 0.0;
    pub const SGD: f64 = 1.0;
    pub const ADAM: f64 = 2.0;
    pub const ADAMW: f64 = 3.0;
}

/// The settings from which the numbers of each update follow.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Schedule {
    pub rule: f64,
    pub learning_rate: f64,
    pub min_learning_rate: f64,
    pub warmup_steps: f64,
    pub cosine_steps: f64,
    /// The factor on the rate that the epochs so far have brought.
    pub decay: f64,
    pub accumulation_steps: f64,
    pub momentum: f64,
    pub betas: [f64; 2],
    pub eps: f64,
    pub max_norm: f64,
}

/// The settings that differ between groups of parameters.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct GroupSchedule {
    /// The number of updates during which the group was frozen.
    pub missed: f64,
    pub rate_factor: f64,
    pub weight_decay: f64,
}

impl Schedule {
    /// The rate of the update that follows so many.
    pub fn rate(&self, steps: f64) -> f64 {
        let Self { learning_rate, min_learning_rate, warmup_steps, cosine_steps, .. } = *self;
        let scheduled = if steps < warmup_steps {
            learning_rate * (steps + 1.0) / warmup_steps
        } else if cosine_steps == 0.0 {
            learning_rate
        } else {
            let angle =
                std::f64::consts::PI * (steps - warmup_steps).min(cosine_steps) / cosine_steps;
            min_learning_rate + (learning_rate - min_learning_rate) * 0.5 * (1.0 + angle.cos())
        };
        scheduled * self.decay
    }

    /// For a group's part of the update at that rate which follows so many.
    pub fn coefficients(&self, rate: f64, steps: f64, group: &GroupSchedule) -> Coefficients {
        let (rate, steps) = (rate * group.rate_factor, steps - group.missed);
        let sgd = Coefficients {
            max_norm: self.max_norm,
            coupled_decay: group.weight_decay,
            weight_keep: 1.0,
            first_decay: self.momentum,
            first_gain: 1.0,
            step: -rate,
            ..Default::default()
        };
        let [beta1, beta2] = self.betas;
        let unbiased = |beta: f64| 1.0 - beta.powf(steps + 1.0);
        let adam = || Coefficients {
            first_decay: beta1,
            first_gain: 1.0 - beta1,
            second_decay: beta2,
            second_gain: 1.0 - beta2,
            second_scale: 1.0 / unbiased(beta2).sqrt(),
            epsilon: self.eps,
            step: -rate / unbiased(beta1),
            ..sgd
        };
        match self.rule {
            rule::GD => Coefficients { first_gain: -rate, step: 1.0, ..sgd },
            rule::SGD => sgd,
            rule::ADAM => adam(),
            _ => Coefficients {
                coupled_decay: 0.0,
                weight_keep: 1.0 - rate * group.weight_decay,
                ..adam()
            },
        }
    }
}

/// How far an optimizer has come.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Position {
    pub steps: f64,
    pub accumulated: f64,
    /// The gradients that were taken or skipped.
    pub gradients: f64,
    /// Of the latest gradient: the rate at that time, whether it was taken, and whether an update is due.
    pub rate: f64,
    pub is_taken: f64,
    pub is_due: f64,
}

impl Position {
    /// The positions of two fields, which serve as gates.
    pub const IS_TAKEN: usize = 4;
    pub const IS_DUE: usize = 5;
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

/// Dynamic loss scaling (Micikevicius et al. 2018), with PyTorch's constants.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Scaling {
    pub exponent: f64,
    pub good_steps: f64,
    pub skipped_steps: f64,
}

impl Scaling {
    /// Outside these, overflow is not the scale's doing, or the scale would overflow f32 itself.
    pub const EXPONENTS: [f64; 2] = [-8.0, 40.0];
    pub const STEPS_BEFORE_GROWTH: f64 = 2000.0;

    /// The scale and its inverse.
    pub fn factors(&self) -> [f32; 2] {
        [1, -1].map(|sign| 2f32.powi(sign * self.exponent as i32))
    }

    /// `None` after an overflow that leaves no smaller scale to try.
    pub fn after(self, overflowed: bool) -> Option<Self> {
        let ([least, most], Self { exponent, good_steps, skipped_steps }) = (Self::EXPONENTS, self);
        match overflowed {
            true => (exponent > least).then_some(Self {
                exponent: exponent - 1.0,
                good_steps: 0.0,
                skipped_steps: skipped_steps + 1.0,
            }),
            false if good_steps + 1.0 < Self::STEPS_BEFORE_GROWTH => {
                Some(Self { good_steps: good_steps + 1.0, ..self })
            }
            false => Some(Self { exponent: most.min(exponent + 1.0), good_steps: 0.0, ..self }),
        }
    }
}

/// The loss scale that a gradient was computed with.
#[derive(Clone, Copy)]
pub struct Scaled {
    /// A [`Scaling`].
    pub scaling: View,
    /// Two f32: its [`Scaling::factors`].
    pub factors: View,
    /// Whether the gradient counts as an overflow even if it is finite.
    pub has_overflowed: bool,
}

/// Takes a gradient into account, and works out the numbers of the updates that follow.
///
/// With a loss scale, an overflow lowers the scale and skips the gradient. Otherwise a loss or gradient
/// that is not finite raises a data fault. The op does nothing while a fault is pending.
pub struct Advance {
    /// One f64 each. Without `terms`, the number of terms that the loss is the mean of, an accumulated
    /// gradient counts as much as the first one.
    pub loss: Option<View>,
    pub terms: Option<View>,
    pub gradient_norm: View,
    pub scaled: Option<Scaled>,
    /// A [`Schedule`], and then a [`GroupSchedule`] for each group of parameters.
    pub schedule: View,
    /// A [`Position`].
    pub position: View,
    /// A [`Weighing`], if gradients are accumulated.
    pub weighing: Option<View>,
    /// A row of [`Coefficients`] for the accumulation, and then a row for each group.
    pub coefficients: View,
}

impl Advance {
    pub fn groups(&self) -> usize {
        self.schedule.count().saturating_sub(numbers_in::<Schedule>())
            / numbers_in::<GroupSchedule>()
    }
}

fn expect_packed(name: &str, view: Option<&View>, dtype: Dtype, shape: &[usize]) -> Result {
    expect_dtype(name, view, dtype)?;
    expect_shape(name, view, &shape.iter().copied().collect())?;
    match view.is_none_or(View::is_packed) {
        true => Ok(()),
        false => Err(error!(Internal, "{name} is not packed")),
    }
}

impl Op for Advance {
    fn check(&self) -> Result {
        expect_f64("loss", self.loss.as_ref())?;
        expect_f64("terms", self.terms.as_ref())?;
        expect_f64("gradient_norm", Some(&self.gradient_norm))?;
        let (groups, scaled) = (self.groups(), self.scaled.as_ref());
        expect_packed("factors", scaled.map(|own| &own.factors), Dtype::F32, &[2])?;
        let structs: [(_, _, &[usize]); 5] = [
            ("scaling", scaled.map(|own| &own.scaling), &[numbers_in::<Scaling>()]),
            (
                "schedule",
                Some(&self.schedule),
                &[numbers_in::<Schedule>() + groups * numbers_in::<GroupSchedule>()],
            ),
            ("position", Some(&self.position), &[numbers_in::<Position>()]),
            ("weighing", self.weighing.as_ref(), &[numbers_in::<Weighing>()]),
            ("coefficients", Some(&self.coefficients), &[1 + groups, Coefficients::COUNT]),
        ];
        structs
            .into_iter()
            .try_for_each(|(name, view, shape)| expect_packed(name, view, Dtype::F64, shape))
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let scaled = self.scaled.as_ref();
        [
            Operand::input("loss", &self.loss),
            Operand::input("terms", &self.terms),
            Operand::input("gradient_norm", &self.gradient_norm),
            Operand::input("schedule", &self.schedule),
            Operand::output("scaling", scaled.map(|own| &own.scaling)),
            Operand::output("factors", scaled.map(|own| &own.factors)),
            Operand::output("position", &self.position),
            Operand::output("weighing", &self.weighing),
            Operand::output("coefficients", &self.coefficients),
        ]
    }
}

/// If an update is due but the sum of the accumulated gradients is not finite, raises a data fault
/// and takes back the step that [`Advance`] counted.
pub struct RequireFiniteSum {
    pub gradient_norm: View,
    pub position: View,
}

impl Op for RequireFiniteSum {
    fn check(&self) -> Result {
        expect_f64("gradient_norm", Some(&self.gradient_norm))?;
        expect_packed("position", Some(&self.position), Dtype::F64, &[numbers_in::<Position>()])
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("gradient_norm", &self.gradient_norm),
            Operand::output("position", &self.position),
        ]
    }
}
