use std::f64::consts::TAU;

use serde::{Deserialize, Serialize};

use super::expect::*;
use super::index::expect_positions;
use super::{Checked, Op, Operand};
use crate::base::{Result, ensure, named_enum};
use crate::memory::View;

pub trait Kernels {
    fn rope(&mut self, op: Checked<Rope>) -> Result;
}

named_enum! {
    /// Which channels turn together: `i` and `i + n / 2` of `n`, or `2 i` and `2 i + 1`.
    pub enum Pairing { Halves = "halves", Neighbours = "neighbours" }
}

/// The fields of `px_rope_options`, which documents them. Checkpoints store them by name.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rotation {
    pub pairing: Pairing,
    pub theta: f64,
    pub channels: usize,
    pub stretch: f64,
    pub short_wavelength: f64,
    pub long_wavelength: f64,
    #[serde(default)]
    pub ramp: [f64; 2],
}

impl Rotation {
    pub fn check(&self, head_size: usize) -> Result {
        for (name, value) in [("theta", self.theta), ("stretch", self.stretch)] {
            ensure!(
                (1e-30..=1e30).contains(&value),
                Argument,
                "{name} is {value}, expected 1e-30 to 1e30"
            );
        }
        let (short, long) = (self.short_wavelength, self.long_wavelength);
        ensure!(
            short == 0.0 && long == 0.0 || 0.0 < short && short < long && long.is_finite(),
            Argument,
            "short_wavelength is {short} and long_wavelength is {long}, expected both 0, or \
             0 < short_wavelength < long_wavelength"
        );
        let [start, end] = self.ramp;
        ensure!(
            self.ramp == [0.0; 2] || 0.0 <= start && start < end && end.is_finite() && long == 0.0,
            Argument,
            "ramp_start is {start} and ramp_end is {end}, expected both 0, or 0 <= \
             ramp_start < ramp_end with no wavelengths set"
        );
        let channels = self.turned(head_size);
        ensure!(
            channels.is_multiple_of(2) && channels <= head_size,
            Shape,
            "{channels} channels are to be rotated, expected an even number up to the head \
             size of {head_size}"
        );
        Ok(())
    }

    /// How many of a head's channels turn.
    pub fn turned(&self, head_size: usize) -> usize {
        if self.channels == 0 { head_size } else { self.channels }
    }

    /// The whole turns of a pair from one position to the next.
    pub fn turns(&self, pair: usize, head_size: usize) -> f64 {
        let turns = self.theta.powf(-2.0 * pair as f64 / self.turned(head_size) as f64) / TAU;
        let (short, long) = (self.short_wavelength, self.long_wavelength);
        let kept = if long > 0.0 {
            ((long * turns - 1.0) / (long / short - 1.0)).clamp(0.0, 1.0)
        } else if let [start, end] = self.ramp
            && end > 0.0
        {
            ((end - pair as f64) / (end - start)).clamp(0.0, 1.0)
        } else {
            0.0
        };
        turns * (kept + (1.0 - kept) / self.stretch)
    }
}

/// Turns each pair `(a, b)` of `x[batch, t, head, :]` to `(a cos - b sin, a sin + b cos)`.
pub struct Rope {
    pub x: View,
    /// They broadcast to (batch, length); without them a position is `t`.
    pub positions: Option<View>,
    pub rotation: Rotation,
    /// Turns the other way.
    pub inverse: bool,
    pub out: View,
}

impl Op for Rope {
    fn check(&self) -> Result {
        let shape = self.x.shape();
        expect_float("x", &self.x)?;
        expect_heads("x", &self.x)?;
        expect_positions(self.positions.as_ref(), &shape.without_last(2))?;
        self.rotation.check(shape.width())?;
        expect_like("out", &self.out, &self.x)
    }

    fn operands(&self) -> impl AsRef<[Operand<'_>]> {
        [
            Operand::input("x", &self.x),
            Operand::input("positions", &self.positions),
            Operand::output("out", &self.out).may_equal(&["x"]),
        ]
    }
}
