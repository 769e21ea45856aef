//! Dynamic loss scaling (Micikevicius et al. 2018), with PyTorch's constants.

use serde::{Deserialize, Serialize};

use super::Memory;
use crate::base::{Result, ensure};
use crate::device::Device;
use crate::ops::WriteMode;
use crate::ops::elementwise::Cast;

const FIRST_EXPONENT: i32 = 16;
/// Outside these, overflow is not the scale's doing, or the scale would overflow f32 itself.
const EXPONENTS: std::ops::RangeInclusive<i32> = -8..=40;
const STEPS_BEFORE_GROWTH: u32 = 2000;
/// Each repetition of a pass divides the scale by this, down to the least.
const RETRY_FACTOR: f64 = 16.0;
const LEAST_RETRY_SCALE: f64 = 1.0 / (1u64 << 24) as f64;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct LossScale {
    exponent: i32,
    good_steps: u32,
    pub skipped_steps: u64,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { exponent: FIRST_EXPONENT, good_steps: 0, skipped_steps: 0 }
    }
}

impl LossScale {
    pub fn factor(&self) -> f64 {
        2f64.powi(self.exponent)
    }

    pub fn is_valid(&self) -> bool {
        EXPONENTS.contains(&self.exponent) && self.good_steps < STEPS_BEFORE_GROWTH
    }

    pub fn count_good_step(&mut self) {
        self.good_steps = (self.good_steps + 1) % STEPS_BEFORE_GROWTH;
        if self.good_steps == 0 {
            self.exponent = (self.exponent + 1).min(*EXPONENTS.end());
        }
    }

    /// After an overflow. Says whether there was a smaller scale to try.
    pub fn back_off(&mut self) -> bool {
        let can = self.exponent > *EXPONENTS.start();
        if can {
            (self.exponent, self.good_steps) = (self.exponent - 1, 0);
            self.skipped_steps = self.skipped_steps.saturating_add(1);
        }
        can
    }
}

impl Memory {
    /// Runs a pass that writes the gradient. No update may follow that could skip an overflow, so
    /// while `pass` reports one, it is repeated with ever smaller loss scales.
    pub(super) fn repeat_on_overflow(
        &mut self,
        device: &Device,
        mode: WriteMode,
        pass: &mut dyn FnMut(&mut Self) -> Result<bool>,
    ) -> Result {
        let gradient = self.gradient();
        let mut earlier = None;
        if mode == WriteMode::Accumulate {
            let copy = match &mut self.earlier_gradient {
                Some(copy) => copy,
                unmade => unmade.insert(device.tensor(gradient.dtype(), *gradient.shape())?),
            };
            device.run(Cast { src: gradient, dst: copy.view() })?;
            earlier = Some(copy.view());
        }
        self.needed_smaller_scale &= mode == WriteMode::Accumulate;
        let first_scale = self.storage.loss_scale;
        while pass(self)? {
            earlier.map_or(Ok(()), |src| device.run(Cast { src, dst: gradient }))?;
            self.storage.loss_scale /= RETRY_FACTOR;
            ensure!(
                self.storage.loss_scale >= LEAST_RETRY_SCALE,
                Data,
                "the gradient is not finite in f16 at any loss scale: check the inputs, or use the precision bf16"
            );
        }
        self.needed_smaller_scale |= self.storage.loss_scale < first_scale;
        Ok(())
    }
}
