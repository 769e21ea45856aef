//! Single passes over a batch.

use smallvec::SmallVec;

use super::ranks::Topic;
use super::{Model, Needs, State};
use crate::base::{Result, ensure};
use crate::graph::{Batch, Loss, Pass, Runner};
use crate::memory::{Tensor, View};
use crate::ops::WriteMode;
use crate::ops::elementwise::Fill;

/// The most rows, and bytes of their activations, that an evaluation takes at once.
const EVALUATION_ROWS: usize = 1024;
const EVALUATION_BYTES: usize = 64 << 20;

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

impl Evaluation {
    /// From the summed loss, what it was summed over, and how many of those were right.
    pub(super) fn from_sums([total, counted, correct]: [f64; 3]) -> Self {
        Self { loss: total / counted.max(1.0), accuracy: correct / counted }
    }
}

/// Of a pass with a loss.
pub(super) struct Outcome {
    /// Where it is on the device.
    pub loss: View,
    /// Of all ranks.
    pub rows: f64,
}

impl Model {
    pub fn predict(&self, inputs: &[Tensor], outputs: &[Tensor]) -> Result {
        let batch = Batch { inputs, targets: &[] };
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            memory.runner.prepare(graph, Pass::Predict, batch)?;
            memory.runner.check_outputs(outputs)?;
            memory.runner.forward(&memory.storage, batch, WriteMode::Overwrite, outputs)
        })
    }

    pub fn evaluate(&self, loss: Loss, data: Batch) -> Result<Evaluation> {
        self.add_up_scores(loss, data).map(Evaluation::from_sums)
    }

    pub(super) fn add_up_scores(&self, loss: Loss, data: Batch) -> Result<[f64; 3]> {
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            let rows = data.check(graph, self.device.id())?;
            let (mut total, mut counted, mut correct) = (0.0, 0.0, 0.0);
            let most = rows.min(EVALUATION_ROWS);
            let trial = Slices::new(data, 0..most);
            let bytes = memory.runner.arena_bytes(graph, Pass::Evaluate(loss), trial.batch())?;
            let is_normalized = memory.storage.loss_settings.normalize
                && matches!(loss, Loss::PolicyGradient | Loss::Ppo);
            let fitting = most * EVALUATION_BYTES / bytes.max(EVALUATION_BYTES);
            let together = if is_normalized { rows } else { fitting }.max(1);
            for start in (0..rows.max(1)).step_by(together) {
                let range = start..rows.min(start + together);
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
            Ok([total, counted, correct])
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
            let own = self.differentiate(state, loss, batch, options);
            let topic = Topic::new("gradient").with(&[loss as u64, options.mode as u64]);
            let outcome = self.pool(state, topic, loss, own)?;
            wants_loss.then(|| self.read(&outcome.loss)).transpose()
        })
    }

    pub fn forward(&self, inputs: &[Tensor], dropout: bool, outputs: &[Tensor]) -> Result {
        let batch = Batch { inputs, targets: &[] };
        self.change(|state| {
            let item = state.dropout_item();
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
            runner.set_dropout_item(item)?;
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
        let own = |state: &mut State| {
            let is_awaited = state.memory.as_ref().is_some_and(|memory| memory.awaits_backward);
            ensure!(
                is_awaited,
                State,
                "no forward pass awaits this: there was none, it had its backward pass, or the model has changed since"
            );
            let (_, memory) = state.ready(&self.device, Needs::Gradient)?;
            let runner = memory.split_runner.as_mut().expect("the forward pass made it");
            runner.check_gradients(output_gradients, input_gradients)?;
            memory.awaits_backward = false;
            runner.backward(&memory.storage, mode, output_gradients, input_gradients)
        };
        self.change(|state| {
            let outcome = own(state);
            let rows = output_gradients.first().and_then(|seed| seed.shape().first().copied());
            self.pool_backward(state, outcome.map(|()| rows.unwrap_or(1)))
        })
    }

    /// On this rank's rows. Returns how many those are.
    pub(super) fn differentiate(
        &self,
        state: &mut State,
        loss: Loss,
        batch: Batch,
        PassOptions { mode, dropout }: PassOptions,
    ) -> Result<usize> {
        let (item, sits_out) = (state.dropout_item(), self.sits_out(state, batch)?);
        let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
        if !sits_out {
            memory.runner.prepare(graph, Pass::Gradient { loss, dropout }, batch)?;
            memory.runner.set_dropout_item(item)?;
            memory.runner.forward(&memory.storage, batch, mode, &[])?;
        } else if mode == WriteMode::Overwrite {
            let gradient = memory.storage.gradient.as_ref().expect("the model is ready");
            self.device.run(Fill::zeros(gradient.view()))?;
        }
        state.passes += u64::from(dropout);
        Ok(batch.inputs[0].shape()[0])
    }

    /// Whether this is a rank without rows, which makes no pass: a batch norm would have no statistics.
    pub(super) fn sits_out(&self, state: &State, batch: Batch) -> Result<bool> {
        Ok(state.link.is_some() && batch.check(&state.graph, self.device.id())? == 0)
    }

    pub(super) fn read(&self, value: &View) -> Result<f64> {
        self.device.read_f64(value).map(|[value]| value)
    }
}

/// The same rows of every tensor of a batch that has targets.
pub(super) struct Slices {
    tensors: SmallVec<[Tensor; 4]>,
    inputs: usize,
}

impl Slices {
    pub fn new(data: Batch, rows: std::ops::Range<usize>) -> Self {
        let slice = |tensor: &Tensor| tensor.map(|view| view.slice(rows.clone()));
        Self { tensors: data.tensors().map(slice).collect(), inputs: data.inputs.len() }
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch::with_targets(&self.tensors, self.inputs)
    }
}
