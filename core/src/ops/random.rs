use super::expect::*;
use super::{Checked, Op, Operand};
use crate::base::philox::Stream;
use crate::base::{Dtype, Result, ensure};
use crate::memory::View;

pub trait Kernels {
    fn random(&mut self, op: Checked<Random>) -> Result;
    fn dropout(&mut self, op: Checked<Dropout>) -> Result;
}

#[derive(Clone, Copy)]
pub enum Distribution {
    Bits,
    Uniform,
    Normal { mean: f64, deviation: f64 },
}

impl Distribution {
    pub fn check(self) -> Result {
        if let Distribution::Normal { mean, deviation } = self {
            ensure!(mean.is_finite(), Argument, "mean is {mean}, expected a finite value");
            ensure!(
                deviation >= 0.0 && deviation.is_finite(),
                Argument,
                "deviation is {deviation}, expected a finite value of at least 0"
            );
        }
        Ok(())
    }
}

/// Element `i`, in row-major order, comes from draw `first + i`.
pub struct Random {
    pub distribution: Distribution,
    pub stream: Stream,
    pub first: u64,
    pub out: View,
}

impl Op for Random {
    fn check(&self) -> Result {
        self.distribution.check()?;
        match self.distribution {
            Distribution::Bits => expect_dtype("out", &self.out, Dtype::U64),
            _ => expect_float("out", &self.out),
        }
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [Operand::output("out", &self.out)]
    }
}

pub struct Dropout {
    pub x: View,
    pub rate: f64,
    pub stream: Stream,
    /// One u64 that is added to the stream's item, so that a replayed op draws a new mask.
    pub item_offset: Option<View>,
    pub first: u64,
    pub out: View,
}

/// An element is kept when the high half of its draw is at least this.
pub fn keep_threshold(rate: f64) -> u64 {
    (rate * 4_294_967_296.0).ceil() as u64
}

pub fn keep_scale(rate: f64) -> f64 {
    if rate < 1.0 { 1.0 / (1.0 - rate) } else { 0.0 }
}

pub fn check_rate(rate: f64) -> Result {
    ensure!((0.0..=1.0).contains(&rate), Argument, "rate is {rate}, expected 0 to 1");
    Ok(())
}

impl Op for Dropout {
    fn check(&self) -> Result {
        expect_float("x", &self.x)?;
        check_rate(self.rate)?;
        expect_single("item_offset", &self.item_offset)?;
        expect_dtype("item_offset", &self.item_offset, Dtype::U64)?;
        expect_like("out", &self.out, &self.x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("item_offset", &self.item_offset),
            Operand::output("out", &self.out).may_equal(&["x"]),
        ]
    }
}
