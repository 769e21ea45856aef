//! The loss scale of the precision f16. While a model computes in f16, the scale lives on the device.

use serde::{Deserialize, Serialize};

use super::{Memory, State};
use crate::base::{Dtype, Result, ensure};
use crate::device::Device;
use crate::graph::LossScale;
use crate::ops::WriteMode;
use crate::ops::elementwise::Cast;
use crate::ops::step::{Scaling, numbers_in};

const FIRST_EXPONENT: i32 = 16;
/// Each repetition of a pass lowers the scale's exponent by this, down to the least.
const RETRY_STEP: f64 = 4.0;
const LEAST_RETRY_EXPONENT: f64 = -24.0;

/// A [`Scaling`] as the host keeps it, and as checkpoints store it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StoredScale {
    exponent: i32,
    good_steps: u32,
    pub skipped_steps: u64,
}

impl Default for StoredScale {
    fn default() -> Self {
        Self { exponent: FIRST_EXPONENT, good_steps: 0, skipped_steps: 0 }
    }
}

impl StoredScale {
    pub fn factor(&self) -> f64 {
        2f64.powi(self.exponent)
    }

    pub fn is_valid(&self) -> bool {
        let [least, most] = Scaling::EXPONENTS;
        (least..=most).contains(&self.exponent.into())
            && f64::from(self.good_steps) < Scaling::STEPS_BEFORE_GROWTH
    }

    pub fn on_device(&self, device: &Device) -> Result<LossScale> {
        let scaling = Scaling {
            exponent: self.exponent.into(),
            good_steps: self.good_steps.into(),
            skipped_steps: self.skipped_steps as f64,
        };
        let scale = LossScale {
            scaling: device.tensor(Dtype::F64, [numbers_in::<Scaling>()])?,
            factors: device.tensor(Dtype::F32, [2])?,
        };
        device.write(&scale.scaling, &[scaling])?;
        device.write(&scale.factors, &scaling.factors()).map(|()| scale)
    }
}

impl State {
    /// Brings the host's copy of the loss scale up to date, which waits for the device in f16.
    pub(super) fn fetch_loss_scale(&mut self, device: &Device) -> Result<StoredScale> {
        if let Some(scale) =
            self.memory.as_ref().and_then(|memory| memory.storage.loss_scale.as_ref())
        {
            let Scaling { exponent, good_steps, skipped_steps } = device.peek(&scale.scaling)?;
            self.loss_scale = StoredScale {
                exponent: exponent as i32,
                good_steps: good_steps as u32,
                skipped_steps: skipped_steps as u64,
            };
        }
        Ok(self.loss_scale)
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
        let gradient = self.gradient().tensor.view();
        let mut earlier = None;
        if mode == WriteMode::Accumulate {
            let copy = match &mut self.earlier_gradient {
                Some(copy) if copy.count() == gradient.count() => copy,
                unmade => unmade.insert(device.tensor(gradient.dtype(), *gradient.shape())?),
            };
            device.run(Cast { src: gradient, dst: copy.view() })?;
            earlier = Some(copy.view());
        }
        self.needed_smaller_scale &= mode == WriteMode::Accumulate;
        if !pass(self)? {
            return Ok(());
        }
        let scale = self.storage.loss_scale.as_ref().expect("the precision has a loss scale");
        let (own, factors): (Scaling, _) = (device.peek(&scale.scaling)?, scale.factors.view());
        let mut trial = own;
        let mut repeat = || loop {
            earlier.map_or(Ok(()), |src| device.run(Cast { src, dst: gradient }))?;
            trial.exponent -= RETRY_STEP;
            ensure!(
                trial.exponent >= LEAST_RETRY_EXPONENT,
                Data,
                "the gradient is not finite in f16 at any loss scale: check the inputs, or use the precision bf16"
            );
            device.write(&factors, &trial.factors())?;
            if !pass(self)? {
                self.needed_smaller_scale = true;
                return Ok(());
            }
        };
        repeat().and(device.write(&factors, &own.factors()))
    }
}
