//! An optimizer's single steps on a model.

use super::passes::PassOptions;
use super::ranks::Outcome;
use super::ranks::Topic;
use super::{Model, Needs, State};
use crate::base::{Result, error};
use crate::graph::{Batch, Loss, Pass, Phase};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::step::Scaled;
use crate::optim::{self, Gradient, Method, Optimizer};

impl Model {
    /// Applies the gradient that the model holds.
    pub fn update(&self, optimizer: &Optimizer) -> Result {
        self.change(|state| {
            let memory = state.memory.as_ref().filter(|memory| memory.storage.gradient.is_some());
            let memory = memory.ok_or_else(|| error!(State, "the model has no gradient yet"))?;
            let terms = memory.gradient_terms.view();
            optimizer.change(|optimizer| {
                state.require_progress(optimizer)?;
                self.apply_gradient(state, optimizer, None, terms)
            })
        })
    }

    /// The loss is the one before the step.
    pub fn train_step(
        &self,
        optimizer: &Optimizer,
        loss: Loss,
        batch: Batch,
        wants_loss: bool,
    ) -> Result<Option<f64>> {
        self.change(|state| {
            optimizer.change(|optimizer| {
                let checked = state.require_progress(optimizer);
                if optimizer.settings.method == Method::Lbfgs {
                    let step = self.lbfgs_step(state, optimizer, (loss, batch), checked, None)?;
                    return Ok(Some(step.from.loss));
                }
                let outcome = self.first_order_step(state, optimizer, (loss, batch), checked)?;
                wants_loss.then(|| self.read(&outcome.loss)).transpose()
            })
        })
    }

    /// `checked` is the outcome of the caller's own checks, of which the other ranks must hear.
    pub(super) fn first_order_step(
        &self,
        state: &mut State,
        optimizer: &mut optim::State,
        (loss, batch): (Loss, Batch),
        checked: Result,
    ) -> Result<Outcome> {
        let options = PassOptions { mode: WriteMode::Overwrite, phase: Phase::Training };
        let pass = state.gradient_pass(loss, options.phase);
        // An earlier step in f16 may have left the counts open.
        let is_scaled = state.graph.precision().scales_loss();
        let checked = checked
            .and_then(|()| if is_scaled { Ok(()) } else { optimizer.settle() })
            .and_then(|()| self.check_step(state, optimizer, pass, batch));
        let calls_out = state.graph.has_custom_ops() || state.link.is_some();
        let step = || {
            let own = checked.and_then(|()| self.differentiate(state, loss, batch, options, false));
            let has_run = own.as_ref().is_ok_and(|&has_run| has_run);
            let mut topic = Topic::new("step").with(&[loss as u64]).with_settings(optimizer);
            // Where steps are skipped, a rank's counts depend on when it last asked its device.
            if !is_scaled {
                topic = topic.with_optimizer(optimizer);
            }
            let outcome = self.pool(state, topic, own)?;
            self.apply_gradient(state, optimizer, Some(outcome.loss), outcome.terms)?;
            self.update_statistics(state, has_run, optimizer.gate()).map(|()| outcome)
        };
        if calls_out { step() } else { self.device.sequence(step) }
    }

    /// With a scaled loss, the optimizer skips a gradient that has overflowed. A gradient whose pass had
    /// to be repeated is skipped too, so every way to train takes the same steps.
    fn apply_gradient(
        &self,
        state: &mut State,
        optimizer: &mut optim::State,
        loss: Option<View>,
        terms: View,
    ) -> Result {
        let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
        let scaled = memory.storage.loss_scale.as_ref().map(|scale| Scaled {
            scaling: scale.scaling.view(),
            factors: scale.factors.view(),
            has_overflowed: memory.needed_smaller_scale,
        });
        let (values, packing) = (memory.gradient().tensor.view(), &memory.gradient().packing);
        let gradient = Gradient { values, packing, loss, terms: Some(terms), scaled };
        let weights = &memory.storage.weights;
        weights.train(&self.device, graph, |half_copy| {
            optimizer.step(weights.blocks(), half_copy, gradient, graph.trained_ranges())
        })?;
        (memory.awaits_backward, memory.needed_smaller_scale) = (false, false);
        Ok(())
    }

    /// Finds every fault of the arguments before the gradient is overwritten.
    pub(super) fn check_step(
        &self,
        state: &mut State,
        optimizer: &mut optim::State,
        pass: Pass,
        batch: Batch,
    ) -> Result {
        let sits_out = self.sits_out(state, batch)?;
        let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
        if !sits_out {
            memory.prepare_gradient(&self.device, graph, pass, batch)?;
        }
        let (parameters, packing) = (memory.storage.weights.blocks(), &memory.gradient().packing);
        match optimizer.settings.method {
            Method::Lbfgs => optimizer.attach(parameters, packing),
            _ => optimizer.prepare_step(parameters, packing, graph.trained_ranges()),
        }
    }
}

impl State {
    /// Refuses training that could not change the model.
    pub(super) fn require_progress(&self, optimizer: &mut optim::State) -> Result {
        self.graph.require_input()?;
        self.graph.require_trainable()?;
        optimizer.resolve_groups(
            self.graph.parameters().iter().map(|own| (own.name.as_str(), own.range.clone())),
        )?;
        optimizer.require_rate()
    }
}
