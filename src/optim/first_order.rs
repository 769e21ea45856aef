//! A step of GD, SGD, Adam or AdamW.

use std::ops::Range;

use super::step_counts::StepCounts;
use super::{Extent, Memory, Method, Progress, Settings, State};
use crate::base::{Dtype, Result, ensure, error};
use crate::device::Device;
use crate::memory::{Block, Packing, Tensor, View, parts_in};
use crate::ops::elementwise::{Cast, Fill};
use crate::ops::reduce::Norm;
use crate::ops::step::{
    Advance, GroupSchedule, Position, RequireFiniteSum, Scaled, Schedule, Weighing, numbers_in,
};
use crate::ops::update::{Coefficients, Update};
use crate::ops::{Operand, bind, expect_like};

/// The ascending ranges of a flat vector that a step updates. No two are adjacent.
pub trait Parts: Iterator<Item = Range<usize>> + Clone {}

impl<I: Iterator<Item = Range<usize>> + Clone> Parts for I {}

/// A gradient, and what is known of the loss that it came from. Each of the two is one f64.
#[derive(Clone, Copy)]
pub struct Gradient<'a> {
    pub values: View,
    /// Where ranges of the parameters lie in the values.
    pub packing: &'a Packing,
    pub loss: Option<View>,
    /// The number of terms that the loss is the mean of.
    pub terms: Option<View>,
    /// With a loss scale, a gradient that has overflowed is skipped.
    pub scaled: Option<Scaled>,
}

pub struct Moments {
    first: Option<Tensor>,
    second: Option<Tensor>,
    /// The parameters in f32, if they are of a half type.
    master: Option<Tensor>,
    /// The weighted sum of the gradients for the next update, and its [`Weighing`].
    accumulated: Option<(Tensor, Tensor)>,
    /// The operands of [`Advance`].
    schedule: Tensor,
    coefficients: Tensor,
    gradient_norm: Tensor,
    /// The norms of a gradient's ranges, if it has several.
    partial_norms: Tensor,
    position: Tensor,
    /// What `schedule` holds, and a buffer for what it is to hold next.
    written: Vec<f64>,
    wanted: Vec<f64>,
    /// The numbers of updates that trained parameters have missed, in order. The schedule has a row for
    /// each of them and each group.
    missed: Vec<u64>,
    /// These two and the optimizer's [`Progress`] assume that the device has taken every gradient. It
    /// may have skipped some, and a GPU takes none between a fault and its report. See [`State::settle`].
    gradients: u64,
    latest_rate: f64,
    may_have_skipped: bool,
    late_faults: u64,
}

impl Moments {
    pub fn new(
        device: &Device,
        extent: Extent,
        settings: &Settings,
        progress: &Progress,
    ) -> Result<Self> {
        let vector = |needed: bool| {
            needed.then(|| device.tensor(extent.dtype.computed(), [extent.count])).transpose()
        };
        let with_weighing =
            |sum| device.tensor(Dtype::F64, [numbers_in::<Weighing>()]).map(|own| (sum, own));
        let position = device.tensor(Dtype::F64, [numbers_in::<Position>()])?;
        let [steps, accumulated] = [progress.steps, progress.accumulated].map(|count| count as f64);
        device.write(&position, &[Position { steps, accumulated, ..Default::default() }])?;
        Ok(Self {
            first: vector(settings.moments() >= 1)?,
            second: vector(settings.moments() >= 2)?,
            master: vector(extent.dtype.is_half())?,
            accumulated: vector(settings.accumulation_steps > 1)?.map(with_weighing).transpose()?,
            schedule: device
                .tensor(Dtype::F64, [numbers_in::<Schedule>() + numbers_in::<GroupSchedule>()])?,
            coefficients: device.tensor(Dtype::F64, [2, Coefficients::COUNT])?,
            written: Vec::new(),
            wanted: Vec::new(),
            missed: Vec::new(),
            gradient_norm: device.tensor(Dtype::F64, [])?,
            partial_norms: device.tensor(Dtype::F64, [0])?,
            position,
            gradients: 0,
            latest_rate: settings.rate(progress.steps, progress.epochs),
            may_have_skipped: false,
            late_faults: device.late_faults(),
        })
    }

    /// Moves the vectors to a packing that holds more, or changes nothing if it fails.
    pub fn repack(&mut self, device: &Device, old: &Packing, new: &Packing) -> Result {
        let sum = self.accumulated.as_mut().map(|(sum, _)| sum);
        let vectors = [self.first.as_mut(), self.second.as_mut(), self.master.as_mut(), sum];
        let moved = vectors.into_iter().flatten().map(|vector| {
            let larger = device.tensor(vector.dtype(), [new.len()])?;
            for (from, to) in old.shared_with(new) {
                device.run(Cast { src: vector.slice(from), dst: larger.slice(to) })?;
            }
            Ok((vector, larger))
        });
        moved
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .for_each(|(vector, larger)| *vector = larger);
        Ok(())
    }

    /// Writes the norm of the ranges that `part` gives to `gradient_norm`. It goes by the ranges alone,
    /// so its bits do not depend on where they lie.
    fn measure(
        &self,
        device: &Device,
        ranges: &Packing,
        part: &dyn Fn(Range<usize>) -> View,
    ) -> Result {
        let out = self.gradient_norm.view();
        if let (Some(only), 1) = (ranges.ranges().next(), ranges.ranges().count()) {
            return device.run(Norm { x: part(only), out });
        }
        for (index, range) in ranges.ranges().enumerate() {
            device.run(Norm { x: part(range), out: self.partial_norms.at(index) })?;
        }
        device.run(Norm { x: self.partial_norms.view(), out })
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
    /// Makes the counts those of the device, if they may differ. That waits for the device.
    pub fn settle(&mut self) -> Result {
        let Some((_, Memory::FirstOrder(moments))) = &mut self.memory else { return Ok(()) };
        let late_faults = self.device.late_faults();
        if moments.late_faults != late_faults || moments.may_have_skipped {
            let position: Position = self.device.peek(&moments.position)?;
            (self.progress.steps, self.progress.accumulated) =
                (position.steps as u64, position.accumulated as u64);
            (moments.gradients, moments.latest_rate) = (position.gradients as u64, position.rate);
            (moments.late_faults, moments.may_have_skipped) = (late_faults, false);
        }
        Ok(())
    }

    /// [`Self::settle`], but only after a fault, so that a step need not wait.
    fn settle_faults(&mut self) -> Result {
        let is_due = self.moments().is_some_and(|own| own.late_faults != self.device.late_faults());
        if is_due { self.settle() } else { Ok(()) }
    }

    fn moments(&self) -> Option<&Moments> {
        let Some((_, Memory::FirstOrder(moments))) = &self.memory else { return None };
        Some(moments)
    }

    /// The gradients that were taken or skipped since the optimizer was made, loaded or reset.
    pub fn gradients_seen(&self) -> u64 {
        self.moments().map_or(0, |moments| moments.gradients)
    }

    /// The rate at the time of the latest gradient.
    pub fn latest_rate(&self) -> f64 {
        self.moments().map_or_else(|| self.rate(), |moments| moments.latest_rate)
    }

    /// One f64 on the device, which is 0 if the latest gradient was skipped.
    pub fn gate(&self) -> Option<View> {
        self.moments().map(|moments| moments.position.at(Position::IS_TAKEN))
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
        let has_rate = |own: &Self| own.rate() > 0.0 || own.settings.learning_rate == 0.0;
        self.settle_faults()?;
        if has_rate(self) || self.settle().map(|()| has_rate(self))? {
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

    /// Sends the schedule to the device if it has changed. Done ahead of a step, it leaves the step's
    /// own ops the same each time, and the step neither waits nor allocates.
    pub fn prepare_step(
        &mut self,
        parameters: &[Block],
        gradient: &Packing,
        parts: impl Parts,
    ) -> Result {
        self.attach(parameters, gradient)?;
        let is_changed = !self.progress.step_counts.trains(parts.clone());
        if is_changed && self.progress.steps > 0 {
            // The counts are about to be recorded, so no suppressed step may be among them.
            self.device.synchronize()?;
            self.settle()?;
        }
        self.settle_faults()?;
        let progress = &mut self.progress;
        let Some((extent, Memory::FirstOrder(moments))) = &mut self.memory else { return Ok(()) };
        let ranges = Some(gradient.ranges().count()).filter(|&count| count > 1).unwrap_or(0);
        if moments.partial_norms.count() != ranges {
            moments.partial_norms = self.device.tensor(Dtype::F64, [ranges])?;
        }
        if is_changed {
            // What was added up for parameters that are now frozen must not wait for their return.
            for (range, _) in progress.step_counts.trained(progress.steps) {
                let sum = moments.accumulated.as_ref().map(|(sum, _)| sum);
                for gap in gradient.gaps_in(range).flat_map(|gap| self.held.parts_of(gap)) {
                    sum.map_or(Ok(()), |sum| self.device.run(Fill::zeros(sum.slice(gap))))?;
                }
            }
            progress.step_counts.train(progress.steps, extent.count, parts);
        }
        let Moments { schedule, coefficients, written, wanted, missed, .. } = &mut **moments;
        let settings: [f64; numbers_in::<Schedule>()] =
            bytemuck::cast(self.settings.schedule(progress.epochs));
        missed.clear();
        missed.extend(
            progress.step_counts.trained(progress.steps).map(|(_, own)| progress.steps - own),
        );
        missed.sort_unstable();
        missed.dedup();
        wanted.clear();
        wanted.extend(settings);
        for &count in missed.iter() {
            for (rate_factor, weight_decay) in self.groups.settings(self.settings.weight_decay) {
                let group = GroupSchedule { missed: count as f64, rate_factor, weight_decay };
                wanted.extend_from_slice(bytemuck::cast_slice(&[group]));
            }
        }
        let groups = missed.len() * self.groups.count();
        if written != wanted {
            written.clear();
            if schedule.count() != wanted.len() {
                let rows = self.device.tensor(Dtype::F64, [1 + groups, Coefficients::COUNT])?;
                (*schedule, *coefficients) =
                    (self.device.tensor(Dtype::F64, [wanted.len()])?, rows);
            }
            self.device.write(schedule, wanted)?;
            written.extend_from_slice(wanted);
        }
        Ok(())
    }

    /// [`Self::step`] on all of a tensor.
    pub fn step_whole(&mut self, parameters: &View, gradient: &View) -> Result {
        self.groups.require_none()?;
        expect_like("gradient", gradient, parameters)?;
        bind(
            &[Operand::input("gradient", gradient), Operand::output("parameters", parameters)],
            self.device.id(),
        )?;
        let packing = &Packing::whole(parameters.count());
        let gradient =
            Gradient { values: *gradient, packing, loss: None, terms: None, scaled: None };
        self.step(&[Block { start: 0, view: *parameters }], &[], gradient, packing.ranges())
    }

    /// Takes one gradient, and updates the parameters unless more are to be added up first. A loss
    /// or gradient that is not finite changes nothing. `half_copy` is empty, or has all of the parameters
    /// in a half type, and then gets every change too.
    pub fn step(
        &mut self,
        parameters: &[Block],
        half_copy: &[Block],
        gradient: Gradient,
        parts: impl Parts,
    ) -> Result {
        ensure!(
            self.settings.method != Method::Lbfgs,
            Unsupported,
            "L-BFGS must evaluate the loss for its line search, so it cannot step from one \
             gradient; use px_optimizer_minimize"
        );
        if gradient.scaled.is_none() {
            self.settle()?;
        }
        self.prepare_step(parameters, gradient.packing, parts)?;
        self.apply(parameters, half_copy, gradient)
    }

    fn apply(&mut self, parameters: &[Block], half_copy: &[Block], given: Gradient) -> Result {
        let (Gradient { values, packing, loss, terms, scaled }, rate) = (given, self.rate());
        let Some((_, Memory::FirstOrder(moments))) = &mut self.memory else {
            unreachable!("the step has been prepared")
        };
        let (device, progress) = (&self.device, &mut self.progress);
        // The parts are positions in a flat vector.
        let is_flat = values.rank() == 1;
        ensure!(
            is_flat
                || progress
                    .step_counts
                    .trained(progress.steps)
                    .all(|(range, _)| range.len() == values.count()),
            State,
            "the optimizer has state for a model, so the parameters must be that model's \
             flat parameter vector"
        );
        let (gradient_norm, position) = (moments.gradient_norm.view(), moments.position.view());
        let given = |range: Range<usize>| {
            if is_flat { values.slice(packing.locate(range)) } else { values }
        };
        let held = |vector: &View, range: Range<usize>| match is_flat {
            true => vector.slice(self.held.locate(range)),
            false => vector.reshaped(*values.shape()),
        };

        moments.measure(device, packing, &given)?;
        device.run(Advance {
            loss,
            terms,
            gradient_norm,
            scaled,
            schedule: moments.schedule.view(),
            position,
            weighing: moments.accumulated.as_ref().map(|(_, weighing)| weighing.view()),
            coefficients: moments.coefficients.view(),
        })?;
        moments.may_have_skipped |= scaled.is_some();
        (moments.gradients, moments.latest_rate) = (moments.gradients + 1, rate);
        progress.accumulated = (progress.accumulated + 1) % self.settings.accumulation_steps;

        if let Some((sum, weighing)) = &moments.accumulated {
            for range in packing.ranges() {
                device.run(Update {
                    gate: position.at(Position::IS_TAKEN),
                    coefficients: moments.coefficients.at(0),
                    gradient_norm,
                    gradient_scale: Some(weighing.at(Weighing::LATEST)),
                    gradient: given(range.clone()),
                    weights: held(sum, range),
                    master: None,
                    half_copy: None,
                    first: None,
                    second: None,
                })?;
            }
            // After a skip only the device knows when an update is due, so it is always offered one.
            if progress.accumulated > 0 && !moments.may_have_skipped {
                return Ok(());
            }
            moments.measure(device, packing, &|range| held(sum, range))?;
            device.run(RequireFiniteSum { gradient_norm, position })?;
        }

        let (sum, weighing) = moments.accumulated.as_ref().map(|(sum, own)| (sum, own)).unzip();
        for (span, steps) in progress.step_counts.trained(progress.steps) {
            let lag = moments.missed.partition_point(|&count| count < progress.steps - steps);
            let parts = self.groups.split(span).flat_map(|(part, group)| {
                let copies = parts_in(half_copy, part.clone()).map(|(own, copy)| (own, Some(copy)));
                let parts = copies.chain(half_copy.is_empty().then_some((part, None)));
                parts.flat_map(move |(part, copy)| {
                    parts_in(parameters, part.clone()).map(move |(range, weights)| {
                        let within = range.start - part.start..range.end - part.start;
                        (range, weights, copy.map(|copy| copy.slice(within)), group)
                    })
                })
            });
            for (range, weights, half_copy, group) in parts {
                let [master, first, second, sum] =
                    [moments.master.as_ref(), moments.first.as_ref(), moments.second.as_ref(), sum]
                        .map(|vector| vector.map(|vector| held(vector, range.clone())));
                device.run(Update {
                    gate: position.at(Position::IS_DUE),
                    coefficients: moments.coefficients.at(1 + lag * self.groups.count() + group),
                    gradient_norm,
                    gradient_scale: weighing.map(|weighing| weighing.at(Weighing::TO_MEAN)),
                    gradient: sum.unwrap_or_else(|| given(range)),
                    weights,
                    master,
                    half_copy,
                    first,
                    second,
                })?;
            }
        }
        progress.steps += u64::from(progress.accumulated == 0);
        Ok(())
    }
}
