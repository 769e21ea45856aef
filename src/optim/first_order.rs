//! A step of GD, SGD, Adam or AdamW.

use std::ops::Range;

use super::step_counts::StepCounts;
use super::{Extent, Memory, Method, Settings, State};
use crate::base::{Dtype, Result, ensure, error};
use crate::device::Device;
use crate::memory::{Tensor, View};
use crate::ops::reduce::Norm;
use crate::ops::update::{Coefficients, RequireFinite, Update, WeighGradient, Weighing};
use crate::ops::{Operand, bind, expect_like};

/// The ascending ranges of a flat vector that a step updates. No two are adjacent.
pub trait Parts: Iterator<Item = Range<usize>> + Clone {}

impl<I: Iterator<Item = Range<usize>> + Clone> Parts for I {}

/// A gradient, and what is known of the loss that it came from. Each of the two is one f64.
#[derive(Clone, Copy)]
pub struct Gradient {
    pub values: View,
    pub loss: Option<View>,
    /// The number of terms that the loss is the mean of.
    pub terms: Option<View>,
}

pub struct Moments {
    first: Option<Tensor>,
    second: Option<Tensor>,
    /// The parameters in f32, if they are of a half type.
    master: Option<Tensor>,
    /// The weighted sum of the gradients for the next update, and its [`Weighing`].
    accumulated: Option<(Tensor, Tensor)>,
    /// A row for the accumulation, and then a row for each of `step_counts`.
    coefficients: Tensor,
    /// The distinct numbers of updates among the trained parameters, in ascending order.
    step_counts: Vec<u64>,
    /// What `coefficients` holds, and a buffer for what it is to hold next.
    written: Vec<Coefficients>,
    wanted: Vec<Coefficients>,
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
        let with_weighing =
            |sum| device.tensor(Dtype::F64, [Weighing::COUNT]).map(|own| (sum, own));
        Ok(Self {
            first: vector(settings.moments() >= 1)?,
            second: vector(settings.moments() >= 2)?,
            master: vector(extent.dtype.is_half())?,
            accumulated: vector(settings.accumulation_steps > 1)?.map(with_weighing).transpose()?,
            coefficients: device.tensor(Dtype::F64, [2, Coefficients::COUNT])?,
            step_counts: Vec::new(),
            written: Vec::new(),
            wanted: Vec::new(),
            gradient_norm: device.tensor(Dtype::F64, [])?,
            taken: device.tensor(Dtype::U64, [])?,
            given: 0,
            late_faults: device.late_faults(),
        })
    }

    pub fn named(&self) -> Vec<(String, Tensor)> {
        let (sum, weighing) = self.accumulated.clone().unzip();
        let all = [
            ("first_moment", &self.first),
            ("second_moment", &self.second),
            ("accumulated_gradient", &sum),
            (WEIGHING, &weighing),
            (MASTER, &self.master),
        ];
        all.into_iter()
            .filter_map(|(name, tensor)| Some((name.to_owned(), tensor.clone()?)))
            .collect()
    }
}

const WEIGHING: &str = "accumulated_weights";
const MASTER: &str = "master_parameters";
/// The vectors that checkpoints of format 1 lack.
pub const VECTORS_SINCE_FORMAT_2: [&str; 2] = [WEIGHING, MASTER];

impl State {
    /// After a fault was reported late, takes back the count of the steps that it suppressed.
    pub fn settle(&mut self) -> Result {
        let counted = self.gradients_taken();
        let Some((_, Memory::FirstOrder(moments))) = &mut self.memory else { return Ok(()) };
        let late_faults = self.device.late_faults();
        if moments.late_faults != late_faults {
            let mut taken = [0u64];
            self.device.read(&moments.taken, &mut taken)?;
            let (progress, per_step) =
                (&mut self.progress, u128::from(self.settings.accumulation_steps));
            let actual = counted.saturating_sub((moments.given - taken[0]).into());
            (progress.steps, progress.accumulated) =
                ((actual / per_step) as u64, (actual % per_step) as u64);
            (moments.given, moments.late_faults) = (taken[0], late_faults);
        }
        Ok(())
    }

    /// Completes the state that a checkpoint of format 1 gave. Each gradient that it has accumulated
    /// counts as much as the next one will. A parameter whose second moment is all zeros has been
    /// frozen from the start, and every other is taken to have had all updates. A master copy of zeros
    /// needs nothing: the next update fills it from the parameters.
    pub fn migrate_format_1(&mut self, parameters: impl Iterator<Item = Range<usize>>) -> Result {
        let Some((_, Memory::FirstOrder(moments))) = &self.memory else { return Ok(()) };
        let (device, progress) = (&self.device, &mut self.progress);
        if let Some((_, weighing)) = &moments.accumulated {
            let total = progress.accumulated as f64;
            device.write(weighing, &[Weighing { total, ..Default::default() }])?;
        }
        let Some(second) = &moments.second else { return Ok(()) };
        let count = |range: Range<usize>| {
            device
                .run(Norm { x: second.slice(range.clone()), out: moments.gradient_norm.view() })?;
            let [norm] = device.read_f64(&moments.gradient_norm)?;
            Ok((range, if norm == 0.0 { 0 } else { progress.steps }))
        };
        let counts = parameters.map(count).collect::<Result<Vec<_>>>()?;
        progress.step_counts = StepCounts::new(progress.steps, counts.into_iter());
        Ok(())
    }

    /// Refuses to go on once a schedule has brought the rate down to 0. A `learning_rate` of 0 is the
    /// caller's own choice, as at the start of a warm-up by hand.
    pub fn require_rate(&mut self) -> Result {
        self.settle()?;
        if self.rate() > 0.0 || self.settings.learning_rate == 0.0 {
            return Ok(());
        }
        let Settings { warmup_steps, cosine_steps, decay_factor, .. } = self.settings;
        let end = warmup_steps.saturating_add(cosine_steps);
        ensure!(
            self.settings.rate(self.progress.steps, 0) > 0.0,
            State,
            "the learning rate is 0, because its cosine schedule ended after {end} updates, so training would change nothing: reset the optimizer, or make one with more cosine_steps or a min_learning_rate"
        );
        Err(error!(
            State,
            "the learning rate has decayed to 0 with a decay_factor of {decay_factor}, so training would change nothing: reset the optimizer, or make a new one"
        ))
    }

    /// Sends the next step's numbers to the device. Done ahead of a step, it leaves the step's own
    /// ops the same each time, and the step neither waits nor allocates.
    pub fn prepare_step(&mut self, parameters: &View, parts: impl Parts) -> Result {
        self.attach(parameters)?;
        let is_changed = !self.progress.step_counts.trains(parts.clone());
        if is_changed && self.progress.steps > 0 {
            // The counts are about to be recorded, so no suppressed step may be among them.
            self.device.synchronize()?;
        }
        self.settle()?;
        let (rate, progress) = (self.rate(), &mut self.progress);
        let Some((_, Memory::FirstOrder(moments))) = &mut self.memory else { return Ok(()) };
        if is_changed {
            progress.step_counts.train(progress.steps, parameters.count(), parts);
        }
        let Moments { coefficients, step_counts, written, wanted, .. } = &mut **moments;
        step_counts.clear();
        step_counts.extend(progress.step_counts.trained(progress.steps).map(|(_, steps)| steps));
        step_counts.sort_unstable();
        step_counts.dedup();
        wanted.clear();
        wanted.push(Coefficients::adding(progress.accumulated.min(1) as f64));
        wanted.extend(step_counts.iter().map(|&steps| self.settings.coefficients(rate, steps)));
        if written != wanted {
            if coefficients.shape()[0] != wanted.len() {
                *coefficients =
                    self.device.tensor(Dtype::F64, [wanted.len(), Coefficients::COUNT])?;
            }
            written.clear();
            self.device.write(coefficients, wanted)?;
            written.extend_from_slice(wanted);
        }
        Ok(())
    }

    /// [`Self::step`] on all of a tensor.
    pub fn step_whole(&mut self, parameters: &View, gradient: &View) -> Result {
        let gradient = Gradient { values: *gradient, loss: None, terms: None };
        let whole = std::iter::once(0..parameters.count()).filter(|range| !range.is_empty());
        self.step(parameters, gradient, whole)
    }

    /// Takes one gradient, and updates the parameters unless more are to be added up first. A loss
    /// or gradient that is not finite changes nothing.
    pub fn step(&mut self, parameters: &View, gradient: Gradient, parts: impl Parts) -> Result {
        ensure!(
            self.settings.method != Method::Lbfgs,
            Unsupported,
            "L-BFGS needs an objective to search along, not one gradient"
        );
        expect_like("gradient", &gradient.values, parameters)?;
        bind(
            &[
                Operand::input("gradient", &gradient.values),
                Operand::output("parameters", parameters),
            ],
            self.device.id(),
        )?;
        self.prepare_step(parameters, parts)?;
        self.apply(parameters, gradient)
    }

    fn apply(&mut self, parameters: &View, Gradient { values, loss, terms }: Gradient) -> Result {
        let Some((_, Memory::FirstOrder(moments))) = &mut self.memory else {
            unreachable!("the step has been prepared")
        };
        let (device, progress, gradient_norm) =
            (&self.device, &mut self.progress, moments.gradient_norm.view());
        let shaped = |vector: &Tensor| vector.reshaped(*parameters.shape());
        let require_finite = |x: View, passes: Option<View>| {
            device.run(Norm { x, out: gradient_norm })?;
            device.run(RequireFinite { loss, gradient_norm, passes })
        };

        require_finite(values, Some(moments.taken.view()))?;
        moments.given += 1;
        let (mut gradient, mut gradient_scale) = (values, None);
        if let Some((sum, weighing)) = &moments.accumulated {
            let is_first = progress.accumulated == 0;
            device.run(WeighGradient { terms, is_first, weighing: weighing.view() })?;
            device.run(Update {
                coefficients: moments.coefficients.at(0),
                gradient_norm,
                gradient_scale: Some(weighing.at(Weighing::LATEST)),
                gradient,
                weights: shaped(sum),
                master: None,
                first: None,
                second: None,
            })?;
            progress.accumulated = (progress.accumulated + 1) % self.settings.accumulation_steps;
            if progress.accumulated > 0 {
                return Ok(());
            }
            (gradient, gradient_scale) = (shaped(sum), Some(weighing.at(Weighing::TO_MEAN)));
            require_finite(gradient, None)?;
        }

        for (range, steps) in progress.step_counts.trained(progress.steps) {
            let is_whole = range.len() == parameters.count();
            // The parts are positions in a flat vector.
            ensure!(
                is_whole || parameters.rank() == 1,
                State,
                "the optimizer has state for a model, so the parameters must be its flat vector"
            );
            let part = |vector: View| if is_whole { vector } else { vector.slice(range.clone()) };
            let [master, first, second] = [&moments.master, &moments.first, &moments.second]
                .map(|vector| vector.as_ref().map(shaped).map(part));
            let row = 1 + moments.step_counts.partition_point(|&count| count < steps);
            device.run(Update {
                coefficients: moments.coefficients.at(row),
                gradient_norm,
                gradient_scale,
                gradient: part(gradient),
                weights: part(*parameters),
                master,
                first,
                second,
            })?;
        }
        progress.steps += 1;
        Ok(())
    }
}
