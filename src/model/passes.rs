//! Single passes over a batch.

use smallvec::SmallVec;

use super::{Memory, Model, Needs, State};
use crate::base::{Result, ensure, error};
use crate::graph::{Batch, Graph, Loss, Pass, Runner};
use crate::memory::{Tensor, View};
use crate::ops::WriteMode;
use crate::optim::{self, Method, Optimizer, Point, Problem};

/// The rows that an evaluation takes at once, which bounds its memory.
const EVALUATION_ROWS: usize = 1024;

#[derive(Clone, Copy)]
pub struct PassOptions {
    pub mode: WriteMode,
    pub dropout: bool,
}

impl PassOptions {
    pub const TRAINING: Self = Self { mode: WriteMode::Overwrite, dropout: true };
}

#[derive(Clone, Copy)]
pub struct Evaluation {
    pub loss: f64,
    /// NaN unless the loss is over classes.
    pub accuracy: f64,
}

impl Model {
    pub fn predict(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result {
        let batch = Batch { inputs, targets: None };
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            memory.runner.prepare(graph, Pass::Predict, batch)?;
            memory.runner.check_outputs(outputs)?;
            memory.runner.forward(&memory.storage, batch, WriteMode::Overwrite, outputs)
        })
    }

    pub fn evaluate(&self, loss: Loss, data: Batch) -> Result<Evaluation> {
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            let rows = data.check(graph, self.device.id())?;
            let (mut total, mut counted, mut correct) = (0.0, 0.0, 0.0);
            for start in (0..rows.max(1)).step_by(EVALUATION_ROWS) {
                let range = start..rows.min(start + EVALUATION_ROWS);
                let part = Slices::new(data, range.clone());
                memory.runner.prepare(graph, Pass::Evaluate(loss), part.batch())?;
                memory.runner.forward(&memory.storage, part.batch(), WriteMode::Overwrite, &[])?;
                let [mean, classified, right] = memory.runner.read_results()?;
                let (weight, right) = if loss == Loss::CrossEntropy {
                    (classified, right)
                } else {
                    (range.len() as f64, f64::NAN)
                };
                (total, counted, correct) =
                    (total + mean * weight, counted + weight, correct + right);
            }
            Ok(Evaluation { loss: total / counted.max(1.0), accuracy: correct / counted })
        })
    }

    /// Reading the loss synchronizes, so it is only done when it is wanted.
    pub fn loss_and_gradient(
        &self,
        loss: Loss,
        batch: Batch,
        options: PassOptions,
        wants_loss: bool,
    ) -> Result<Option<f64>> {
        self.change(|state| {
            let value = self.differentiate(state, loss, batch, options)?;
            wants_loss.then(|| self.read(&value)).transpose()
        })
    }

    pub fn forward(&self, inputs: &[Tensor], dropout: bool, outputs: &[Tensor]) -> Result {
        let batch = Batch { inputs, targets: None };
        self.change(|state| {
            let passes = state.passes;
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            if memory.awaits_backward {
                // Judged on the other runner, so that a refused call does not end the earlier pass.
                memory.runner.prepare(graph, Pass::Predict, batch)?;
                memory.runner.check_outputs(outputs)?;
            }
            memory.awaits_backward = false;
            let runner = match &mut memory.split_runner {
                Some(runner) => runner,
                unmade => unmade.insert(Runner::new(&self.device)?),
            };
            runner.prepare(graph, Pass::Split { dropout }, batch)?;
            runner.check_outputs(outputs)?;
            runner.set_dropout_item(passes)?;
            runner.forward(&memory.storage, batch, WriteMode::Overwrite, outputs)?;
            memory.awaits_backward = true;
            state.passes += u64::from(dropout);
            Ok(())
        })
    }

    pub fn backward(
        &self,
        output_gradients: &[Tensor],
        mode: WriteMode,
        input_gradients: &[Tensor],
    ) -> Result {
        self.change(|state| {
            let is_awaited = state.memory.as_ref().is_some_and(|memory| memory.awaits_backward);
            ensure!(is_awaited, State, "no forward pass awaits this: there was none, it had its backward pass, or the model has changed since");
            let (_, memory) = state.ready(&self.device, Needs::Gradient)?;
            let runner = memory.split_runner.as_mut().expect("the forward pass made it");
            runner.check_gradients(output_gradients, input_gradients)?;
            memory.awaits_backward = false;
            runner.backward(&memory.storage, mode, output_gradients, input_gradients)
        })
    }

    /// Applies the gradient that the model holds.
    pub fn update(&self, optimizer: &Optimizer) -> Result {
        self.change(|state| {
            let has_gradient =
                state.memory.as_ref().is_some_and(|memory| memory.storage.gradient.is_some());
            ensure!(has_gradient, State, "the model has no gradient yet");
            let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
            optimizer.change(|optimizer| memory.update(graph, optimizer, None))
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
                if optimizer.settings.method == Method::Lbfgs {
                    return self
                        .lbfgs_step(state, optimizer, loss, batch, None)
                        .map(|step| Some(step.from.loss));
                }
                let value = self.first_order_step(state, optimizer, loss, batch)?;
                wants_loss.then(|| self.read(&value)).transpose()
            })
        })
    }

    /// Returns where the loss is on the device.
    pub(super) fn first_order_step(
        &self,
        state: &mut State,
        optimizer: &mut optim::State,
        loss: Loss,
        batch: Batch,
    ) -> Result<View> {
        self.check_step(state, optimizer, Pass::Gradient { loss, dropout: true }, batch)?;
        optimizer.write_coefficients()?;
        let calls_host = state.graph.has_custom_ops();
        let mut step = || {
            let value = self.differentiate(state, loss, batch, PassOptions::TRAINING)?;
            let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
            memory.update(graph, optimizer, Some(value)).map(|()| value)
        };
        if calls_host { step() } else { self.device.sequence(step) }
    }

    /// One iteration, with dropout off: a line search needs the same function at every trial.
    /// `known` spares the evaluation of the starting point.
    pub(super) fn lbfgs_step(
        &self,
        state: &mut State,
        optimizer: &mut optim::State,
        loss: Loss,
        batch: Batch,
        known: Option<Point>,
    ) -> Result<LbfgsStep> {
        self.check_step(state, optimizer, Pass::Gradient { loss, dropout: false }, batch)?;
        let (graph, Memory { storage, runner, awaits_backward, .. }) =
            state.ready(&self.device, Needs::Gradient)?;
        *awaits_backward = false;
        let mut problem = Problem {
            point: storage.parameters.view(),
            gradient: storage.gradient.as_ref().expect("the model is ready").view(),
            frozen: &graph.ranges(true).collect::<SmallVec<[_; 8]>>(),
            evaluate: &mut || {
                runner
                    .forward(storage, batch, WriteMode::Overwrite, &[])
                    .and_then(|()| self.read(&runner.loss()))
            },
            evaluations: 0,
            max_evaluations: u64::MAX,
        };
        let from = known.map_or_else(|| optimizer.lbfgs_start(&mut problem), Ok)?;
        let to = optimizer.lbfgs_iterate(&mut problem, from)?;
        Ok(LbfgsStep { from, to, evaluations: problem.evaluations })
    }

    /// Finds every fault of the arguments before the gradient is overwritten.
    fn check_step(
        &self,
        state: &mut State,
        optimizer: &mut optim::State,
        pass: Pass,
        batch: Batch,
    ) -> Result {
        let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
        memory.runner.prepare(graph, pass, batch)?;
        optimizer.attach(&memory.storage.parameters)
    }

    fn differentiate(
        &self,
        state: &mut State,
        loss: Loss,
        batch: Batch,
        PassOptions { mode, dropout }: PassOptions,
    ) -> Result<View> {
        let passes = state.passes;
        let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
        memory.runner.prepare(graph, Pass::Gradient { loss, dropout }, batch)?;
        memory.runner.set_dropout_item(passes)?;
        memory.runner.forward(&memory.storage, batch, mode, &[])?;
        let value = memory.runner.loss();
        state.passes += u64::from(dropout);
        Ok(value)
    }

    pub(super) fn read(&self, value: &View) -> Result<f64> {
        self.device.read_f64(value).map(|[value]| value)
    }
}

pub(super) struct LbfgsStep {
    pub from: Point,
    /// `None` if no better point was found.
    pub to: Option<Point>,
    pub evaluations: u64,
}

impl Memory {
    fn update(
        &mut self,
        graph: &Graph,
        optimizer: &mut optim::State,
        loss: Option<View>,
    ) -> Result {
        let gradient = self
            .storage
            .gradient
            .as_ref()
            .ok_or_else(|| error!(State, "the model has no gradient yet"))?;
        optimizer.step(&self.storage.parameters, gradient, loss, Some(&mut graph.ranges(false)))?;
        self.awaits_backward = false;
        Ok(())
    }
}

/// The same rows of every tensor of a batch that has targets.
pub(super) struct Slices(SmallVec<[Tensor; 4]>);

impl Slices {
    pub fn new(data: Batch, rows: std::ops::Range<usize>) -> Self {
        Self(data.tensors().map(|tensor| tensor.map(|view| view.slice(rows.clone()))).collect())
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch::with_targets(&self.0)
    }
}
