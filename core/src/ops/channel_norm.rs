//! Batch and group norm, on (batch, channels) with up to two further axes.

use super::expect::*;
use super::norm::check_eps;
use super::{Checked, Op, Operand, WriteMode};
use crate::base::{Dims, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn channel_norm(&mut self, op: Checked<ChannelNorm>) -> Result;
    fn channel_norm_backward(&mut self, op: Checked<ChannelNormBackward>) -> Result;
}

/// Where the mean and the variance come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Statistics {
    /// Each channel's, over the batch and the further axes.
    Batch,
    /// The running ones, which are constants to the gradient.
    Running,
    /// Each sample's, over each of so many groups of neighbouring channels and the further axes.
    Groups(usize),
}

impl Statistics {
    /// Of the mean. It checks the shape of `x`.
    pub fn shape(self, x: &Dims) -> Result<Dims> {
        ensure!(
            (2..=4).contains(&x.len()) && !x[1..].contains(&0),
            Shape,
            "x has shape {x}, expected [batch, channels] and up to two further axes, none of them empty"
        );
        let values = x.count() / x[1];
        match self {
            Self::Batch => ensure!(
                values > 1,
                Shape,
                "x has shape {x}, but batch norm needs at least 2 values per channel to train: use a larger batch, or freeze the layer"
            ),
            Self::Running => {}
            Self::Groups(groups) => {
                ensure!(
                    groups > 0 && x[1].is_multiple_of(groups),
                    Shape,
                    "groups is {}, which does not divide the {} channels",
                    groups as isize,
                    x[1]
                );
                return Ok([x[0], groups].into());
            }
        }
        Ok([x[1]].into())
    }

    fn check(self, x: &View, saved: [Option<&View>; 2]) -> Result {
        expect_float("x", x)?;
        let shape = self.shape(x.shape())?;
        ["mean", "rstd"].into_iter().zip(saved).try_for_each(|(name, view)| {
            expect_float(name, view).and_then(|()| expect_shape(name, view, &shape))
        })
    }
}

pub fn check_momentum(momentum: f64) -> Result {
    ensure!((0.0..=1.0).contains(&momentum), Argument, "momentum is {momentum}, expected 0 to 1");
    Ok(())
}

/// `out = (x - mean) * rstd * weight + bias + residual`, with `rstd = 1 / sqrt(variance + eps)`.
pub struct ChannelNorm {
    pub statistics: Statistics,
    pub x: View,
    pub weight: Option<View>,
    pub bias: Option<View>,
    pub eps: f64,
    /// With [`Statistics::Batch`], each moves by `momentum` of the way to the batch's mean and
    /// unbiased variance, in the channels where both of those are finite.
    pub running_mean: Option<View>,
    pub running_variance: Option<View>,
    pub momentum: f64,
    pub residual: Option<View>,
    /// Whether ReLU is applied last.
    pub rectifies: bool,
    pub out: View,
    pub mean: Option<View>,
    pub rstd: Option<View>,
}

impl Op for ChannelNorm {
    fn check(&self) -> Result {
        self.statistics.check(&self.x, [self.mean.as_ref(), self.rstd.as_ref()])?;
        check_eps(self.eps)?;
        check_momentum(self.momentum)?;
        expect_per_channel("weight", &self.weight, &self.x)?;
        expect_per_channel("bias", &self.bias, &self.x)?;
        for (name, running) in
            [("running_mean", &self.running_mean), ("running_variance", &self.running_variance)]
        {
            ensure!(
                running.is_some() || self.statistics != Statistics::Running,
                Argument,
                "{name} is NULL, which is only allowed in training"
            );
            expect_per_channel(name, running, &self.x)?;
        }
        expect_like("residual", &self.residual, &self.x)?;
        expect_like("out", &self.out, &self.x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        let running =
            if self.statistics == Statistics::Running { Operand::input } else { Operand::output };
        [
            Operand::input("x", &self.x),
            Operand::input("weight", &self.weight),
            Operand::input("bias", &self.bias),
            running("running_mean", &self.running_mean),
            running("running_variance", &self.running_variance),
            Operand::input("residual", &self.residual),
            Operand::output("out", &self.out).may_equal(&["x"]),
            Operand::output("mean", &self.mean),
            Operand::output("rstd", &self.rstd),
        ]
    }
}

pub struct ChannelNormBackward {
    pub statistics: Statistics,
    pub x: View,
    pub weight: Option<View>,
    pub mean: View,
    pub rstd: View,
    pub dy: View,
    pub mode: WriteMode,
    pub dx: Option<View>,
    pub dweight: Option<View>,
    pub dbias: Option<View>,
}

impl Op for ChannelNormBackward {
    fn check(&self) -> Result {
        self.statistics.check(&self.x, [Some(&self.mean), Some(&self.rstd)])?;
        expect_per_channel("weight", &self.weight, &self.x)?;
        expect_like("dy", &self.dy, &self.x)?;
        expect_like("dx", &self.dx, &self.x)?;
        expect_per_channel("dweight", &self.dweight, &self.x)?;
        expect_per_channel("dbias", &self.dbias, &self.x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("weight", &self.weight),
            Operand::input("mean", &self.mean),
            Operand::input("rstd", &self.rstd),
            Operand::input("dy", &self.dy),
            Operand::output("dx", &self.dx).may_equal(&["x", "dy"]),
            Operand::output("dweight", &self.dweight),
            Operand::output("dbias", &self.dbias),
        ]
    }
}
