//! A step of GD, SGD, Adam or AdamW.

use std::ops::Range;

use super::{Extent, Memory, Method, Settings, State};
use crate::base::{Dtype, Result, ensure};
use crate::device::Device;
use crate::memory::{Tensor, View};
use crate::ops::elementwise::{Axpy, Cast};
use crate::ops::reduce::Norm;
use crate::ops::update::{Coefficients, RequireFinite, Update};
use crate::ops::{Operand, bind, expect_like};

pub struct Moments {
    first: Option<Tensor>,
    second: Option<Tensor>,
    accumulated: Option<Tensor>,
    coefficients: Tensor,
    /// What `coefficients` holds.
    written: Option<Coefficients>,
    gradient_norm: Tensor,
}

impl Moments {
    pub fn new(device: &Device, extent: Extent, settings: &Settings) -> Result<Self> {
        let vector = |needed: bool| {
            needed.then(|| device.tensor(extent.dtype.computed(), [extent.count])).transpose()
        };
        Ok(Self {
            first: vector(settings.moments() >= 1)?,
            second: vector(settings.moments() >= 2)?,
            accumulated: vector(settings.accumulation_steps > 1)?,
            coefficients: device.tensor(Dtype::F64, [Coefficients::COUNT])?,
            written: None,
            gradient_norm: device.tensor(Dtype::F64, [])?,
        })
    }

    pub fn named(&self) -> Vec<(String, Tensor)> {
        let all = [
            ("first_moment", &self.first),
            ("second_moment", &self.second),
            ("accumulated_gradient", &self.accumulated),
        ];
        all.into_iter()
            .filter_map(|(name, tensor)| Some((name.to_owned(), tensor.clone()?)))
            .collect()
    }
}

impl State {
    /// Sends the next update's numbers to the device. Done ahead of a step, it leaves the step's own
    /// ops the same each time.
    pub fn write_coefficients(&mut self) -> Result {
        let wanted = self.settings.coefficients(self.progress.steps, self.progress.epochs);
        if let Some((_, Memory::FirstOrder(moments))) = &mut self.memory
            && moments.written != Some(wanted)
        {
            self.device.write(&moments.coefficients, &[wanted])?;
            moments.written = Some(wanted);
        }
        Ok(())
    }

    /// Takes one gradient, and updates the parameters unless more are to be added up first. `parts`
    /// limits the update to ranges of a flat vector. A loss or gradient that is not finite changes nothing.
    pub fn step(
        &mut self,
        parameters: &View,
        gradient: &View,
        loss: Option<View>,
        parts: Option<&mut dyn Iterator<Item = Range<usize>>>,
    ) -> Result {
        ensure!(
            self.settings.method != Method::Lbfgs,
            Unsupported,
            "L-BFGS needs an objective to search along, not one gradient"
        );
        expect_like("gradient", gradient, parameters)?;
        bind(
            &[Operand::input("gradient", gradient), Operand::output("parameters", parameters)],
            self.device.id(),
        )?;
        self.attach(parameters)?;
        self.write_coefficients()?;
        let Some((_, Memory::FirstOrder(moments))) = &self.memory else {
            unreachable!("it was just attached")
        };
        let (device, progress, gradient_norm) =
            (&self.device, &mut self.progress, moments.gradient_norm.view());
        let shaped = |vector: &Option<Tensor>| {
            vector.as_ref().map(|vector| vector.reshaped(*parameters.shape()))
        };
        let require_finite = |x: View| {
            device.run(Norm { x, out: gradient_norm })?;
            device.run(RequireFinite { loss, gradient_norm })
        };

        require_finite(*gradient)?;
        let mut gradient = *gradient;
        if let Some(sum) = shaped(&moments.accumulated) {
            match progress.accumulated {
                0 => device.run(Cast { src: gradient, dst: sum })?,
                _ => device.run(Axpy { alpha: 1.0, factor: None, x: gradient, y: sum })?,
            }
            progress.accumulated = (progress.accumulated + 1) % self.settings.accumulation_steps;
            if progress.accumulated > 0 {
                return Ok(());
            }
            require_finite(sum)?;
            gradient = sum;
        }

        let coefficients = moments.coefficients.view();

        let update = |part: &dyn Fn(View) -> View| {
            let (first, second) =
                (shaped(&moments.first).map(part), shaped(&moments.second).map(part));
            device.run(Update {
                coefficients,
                gradient_norm,
                gradient: part(gradient),
                weights: part(*parameters),
                first,
                second,
            })
        };
        match parts {
            Some(mut parts) => {
                (&mut parts).try_for_each(|range| update(&|vector| vector.slice(range.clone())))?
            }
            None => update(&|whole| whole)?,
        }
        progress.steps += 1;
        Ok(())
    }
}
