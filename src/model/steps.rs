//! An optimizer's single steps on a model.

use smallvec::SmallVec;

use super::passes::{Outcome, PassOptions};
use super::ranks::{Pooling, Share, Topic, agree};
use super::{Memory, Model, Needs, State};
use crate::base::{Result, ensure, error};
use crate::graph::{Batch, Loss, Pass, Phase};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::elementwise::Fill;
use crate::ops::step::Scaled;
use crate::optim::{self, Gradient, Method, Optimizer, Point, Problem};

pub(super) struct LbfgsStep {
    pub from: Point,
    /// `None` if no better point was found.
    pub to: Option<Point>,
    pub evaluations: u64,
}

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
        let pass = Pass::Gradient { loss, phase: options.phase };
        // An earlier step in f16 may have left the counts open.
        let is_scaled = state.graph.precision().scales_loss();
        let checked = checked
            .and_then(|()| if is_scaled { Ok(()) } else { optimizer.settle() })
            .and_then(|()| self.check_step(state, optimizer, pass, batch));
        let calls_out = state.graph.has_custom_ops() || state.link.is_some();
        let step = || {
            let own = checked.and_then(|()| self.differentiate(state, loss, batch, options, false));
            let has_run = own.as_ref().is_ok_and(|&has_run| has_run);
            let mut topic =
                Topic::new("step").with(&[loss as u64]).with(&optimizer.settings.bits());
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
        let gradient = Gradient { values: memory.gradient(), loss, terms: Some(terms), scaled };
        optimizer.step(&memory.storage.parameters, gradient, graph.ranges(false))?;
        memory.note_change();
        memory.needed_smaller_scale = false;
        Ok(())
    }

    /// One iteration. `known` spares the evaluation of the starting point.
    pub(super) fn lbfgs_step(
        &self,
        state: &mut State,
        optimizer: &mut optim::State,
        (loss, batch): (Loss, Batch),
        checked: Result,
        known: Option<Point>,
    ) -> Result<LbfgsStep> {
        ensure!(
            !state.graph.precision().scales_loss(),
            Unsupported,
            "L-BFGS cannot skip a step, so it does not take the precision f16"
        );
        let (link, pass) = (state.link.clone(), Pass::Gradient { loss, phase: Phase::Search });
        let topic = Topic::new("search").with(&[loss as u64]).with_optimizer(optimizer);
        let checked = checked.and_then(|()| self.check_step(state, optimizer, pass, batch));
        agree(link.as_deref(), topic, checked)?;
        let has_rows = !self.sits_out(state, batch)?;
        let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
        let (gradient, has_statistics) =
            (memory.gradient(), memory.storage.batch_statistics.count() > 0);
        let Memory { storage, runner, awaits_backward, .. } = memory;
        *awaits_backward = false;
        let pooling = link.as_deref().map(|link| Pooling { model: self, link, graph, gradient });
        let frozen: SmallVec<[_; 8]> = graph.ranges(true).collect();
        let mut problem = Problem {
            point: storage.parameters.view(),
            gradient,
            frozen: &frozen,
            evaluate: &mut || {
                storage.is_stale.set(true);
                let outcome = match has_rows {
                    true => runner.forward(storage, batch, WriteMode::Overwrite, &[]),
                    false => self.device.run(Fill::zeros(gradient)),
                };
                // The search may move the parameters again after its last trial.
                storage.is_stale.set(true);
                let Some(pooling) = &pooling else {
                    return outcome.and_then(|()| self.read(&runner.loss()));
                };
                let own = outcome.and_then(|()| runner.read_results());
                pooling
                    .average(topic, own.map(|results| Share::of(results, has_rows)), Vec::new())
                    .map(|whole| whole.loss)
            },
            evaluations: 0,
            max_evaluations: u64::MAX,
        };
        let from = known.map_or_else(|| optimizer.lbfgs_start(&mut problem), Ok)?;
        let to = optimizer.lbfgs_iterate(&mut problem, from)?;
        if to.is_none() && has_statistics {
            // The batch's statistics are those of a trial that was rejected.
            problem.evaluations += 1;
            (problem.evaluate)()?;
        }
        let evaluations = problem.evaluations;
        drop(frozen);
        self.update_statistics(state, has_rows, None).map(|()| LbfgsStep { from, to, evaluations })
    }

    /// Finds every fault of the arguments before the gradient is overwritten.
    fn check_step(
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
        match optimizer.settings.method {
            Method::Lbfgs => optimizer.attach(&memory.storage.parameters),
            _ => optimizer.prepare_step(&memory.storage.parameters, graph.ranges(false)),
        }
    }
}

impl State {
    /// Refuses training that could not change the model.
    pub(super) fn require_progress(&self, optimizer: &mut optim::State) -> Result {
        self.graph.require_input()?;
        self.graph.require_trainable()?;
        optimizer.require_rate()
    }
}
