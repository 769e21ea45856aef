//! A step of GD, SGD, Adam or AdamW.

use std::ops::Range;

use super::{Extent, Memory, Method, Settings, State};
use crate::base::{Dtype, Result, ensure};
use crate::device::Device;
use crate::memory::{Tensor, View};
use crate::ops::reduce::Norm;
use crate::ops::update::{Coefficients, RequireFinite, Update};
use crate::ops::{Operand, bind, expect_like};

pub struct Moments {
    first: Option<Tensor>,
    second: Option<Tensor>,
    accumulated: Option<Tensor>,
    /// Of the update, and of the accumulation.
    coefficients: Tensor,
    /// What `coefficients` holds.
    written: Option<[Coefficients; 2]>,
    gradient_norm: Tensor,
    /// The gradients that the device has taken, and those that it was given. A GPU reports a fault
    /// late, and takes none in the meantime.
    taken: Tensor,
    given: u64,
    late_faults: u64,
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
            coefficients: device.tensor(Dtype::F64, [2, Coefficients::COUNT])?,
            written: None,
            gradient_norm: device.tensor(Dtype::F64, [])?,
            taken: device.tensor(Dtype::U64, [])?,
            given: 0,
            late_faults: device.late_faults(),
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
    /// After a fault was reported late, takes back the count of the steps that it suppressed.
    pub fn settle(&mut self) -> Result {
        let Some((_, Memory::FirstOrder(moments))) = &mut self.memory else { return Ok(()) };
        let late_faults = self.device.late_faults();
        if moments.late_faults != late_faults {
            let mut taken = [0u64];
            self.device.read(&moments.taken, &mut taken)?;
            let (progress, per_step) =
                (&mut self.progress, u128::from(self.settings.accumulation_steps));
            let counted = u128::from(progress.steps) * per_step + u128::from(progress.accumulated);
            let actual = counted.saturating_sub((moments.given - taken[0]).into());
            (progress.steps, progress.accumulated) =
                ((actual / per_step) as u64, (actual % per_step) as u64);
            (moments.given, moments.late_faults) = (taken[0], late_faults);
        }
        Ok(())
    }

    /// Sends the next step's numbers to the device. Done ahead of a step, it leaves the step's own
    /// ops the same each time.
    pub fn write_coefficients(&mut self) -> Result {
        self.settle()?;
        let progress = &self.progress;
        let wanted = [
            self.settings.coefficients(progress.steps, progress.epochs),
            Coefficients::adding(progress.accumulated.min(1) as f64),
        ];
        if let Some((_, Memory::FirstOrder(moments))) = &mut self.memory
            && moments.written != Some(wanted)
        {
            self.device.write(&moments.coefficients, &wanted)?;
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
        let Some((_, Memory::FirstOrder(moments))) = &mut self.memory else {
            unreachable!("it was just attached")
        };
        let (device, progress, gradient_norm) =
            (&self.device, &mut self.progress, moments.gradient_norm.view());
        let shaped = |vector: &Option<Tensor>| {
            vector.as_ref().map(|vector| vector.reshaped(*parameters.shape()))
        };
        let require_finite = |x: View, passes: Option<View>| {
            device.run(Norm { x, out: gradient_norm })?;
            device.run(RequireFinite { loss, gradient_norm, passes })
        };

        require_finite(*gradient, Some(moments.taken.view()))?;
        moments.given += 1;
        let mut gradient = *gradient;
        if let Some(sum) = shaped(&moments.accumulated) {
            let coefficients = moments.coefficients.at(1);
            device.run(Update {
                coefficients,
                gradient_norm,
                gradient,
                weights: sum,
                first: None,
                second: None,
            })?;
            progress.accumulated = (progress.accumulated + 1) % self.settings.accumulation_steps;
            if progress.accumulated > 0 {
                return Ok(());
            }
            require_finite(sum, None)?;
            gradient = sum;
        }

        let coefficients = moments.coefficients.at(0);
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
