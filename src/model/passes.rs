//! Single passes over a batch.

use smallvec::SmallVec;

use super::ranks::Topic;
use super::{Memory, Model, Needs, State};
use crate::base::{Result, Scalar, ensure};
use crate::graph::{Batch, Graph, Loss, Pass, Phase, Runner};
use crate::memory::{Tensor, View};
use crate::ops::WriteMode;
use crate::ops::elementwise::{Axpy, BinaryOp, BinaryScalar, Cast, Fill};

/// The most rows, and bytes of their activations, that an evaluation takes at once.
const EVALUATION_ROWS: usize = 1024;
const EVALUATION_BYTES: usize = 64 << 20;

#[derive(Clone, Copy)]
pub struct PassOptions {
    pub mode: WriteMode,
    pub phase: Phase,
}

#[derive(Clone, Copy)]
pub struct Evaluation {
    pub loss: f64,
    /// NaN unless the loss is over classes.
    pub accuracy: f64,
}

impl Evaluation {
    /// From the summed loss, its number of terms, and how many rows were right of those classified.
    pub(super) fn from_sums([total, terms, correct, classified]: [f64; 4]) -> Self {
        Self { loss: total / terms.max(1.0), accuracy: correct / classified }
    }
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

    pub(super) fn add_up_scores(&self, loss: Loss, data: Batch) -> Result<[f64; 4]> {
        self.take(|state| {
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            let (rows, pass) = (data.check(graph, self.device.id())?, Pass::Evaluate(loss));
            let first = graph.losses.outputs.first().filter(|_| loss == Loss::PerOutput);
            let has_classes = first.map_or(loss, |own| own.loss) == Loss::CrossEntropy;
            let is_normalized = memory.storage.loss_settings.normalize
                && matches!(loss, Loss::PolicyGradient | Loss::Ppo);
            let together = match is_normalized {
                true => rows.max(1),
                false => memory.rows_at_once(graph, pass, data, rows)?,
            };
            let mut sums = [0.0; 4];
            for start in (0..rows.max(1)).step_by(together) {
                let slices = graph
                    .is_batched()
                    .then(|| Slices::new(data, start..rows.min(start + together)));
                let part = slices.as_ref().map_or(data, Slices::batch);
                memory.runner.prepare(graph, pass, part)?;
                memory.runner.forward(&memory.storage, part, WriteMode::Overwrite, &[])?;
                let [mean, terms, right, classified] = memory.runner.read_scores()?;
                let own =
                    [mean * terms, terms, if has_classes { right } else { f64::NAN }, classified];
                sums.iter_mut().zip(own).for_each(|(sum, own)| *sum += own);
            }
            // A sum is divided by nothing, also when the ranks have added theirs up.
            if graph.losses.adds_up(loss) {
                sums[1] = 0.0;
            }
            Ok(sums)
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
            let own = self.differentiate(state, loss, batch, options, true);
            let has_run = own.as_ref().is_ok_and(|&has_run| has_run);
            let topic = Topic::new("gradient").with(&[loss as u64, options.mode as u64]);
            let outcome = self.pool(state, topic, own)?;
            self.update_statistics(state, has_run, None)?;
            let y = state.memory.as_ref().expect("the pass made it").gradient_terms.view();
            match options.mode {
                WriteMode::Overwrite => self.device.run(Cast { src: outcome.terms, dst: y }),
                WriteMode::Accumulate => {
                    self.device.run(Axpy { alpha: 1.0, factor: None, x: outcome.terms, y })
                }
            }?;
            wants_loss.then(|| self.read(&outcome.loss)).transpose()
        })
    }

    pub fn forward(&self, inputs: &[Tensor], phase: Phase, outputs: &[Tensor]) -> Result {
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
            runner.prepare(graph, Pass::Split(phase), batch)?;
            runner.check_outputs(outputs)?;
            runner.set_dropout_item(item)?;
            for index in runner.measured_statistics() {
                memory.storage.weights.make_master(&self.device, index)?;
            }
            runner.forward(&memory.storage, batch, WriteMode::Overwrite, outputs)?;
            runner.update_statistics(&memory.storage, None)?;
            memory.awaits_backward = true;
            state.passes += u64::from(phase == Phase::Training);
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
                "no forward pass is pending: px_model_forward was not called, its backward \
                 pass already ran, or the model has changed since"
            );
            let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
            let runner = memory.split_runner.as_mut().expect("the forward pass made it");
            runner.check_gradients(output_gradients, input_gradients)?;
            memory.awaits_backward = false;
            if let (Some(gradient), WriteMode::Overwrite) = (&memory.storage.gradient, mode) {
                gradient.clear_frozen(&self.device, graph)?;
            }
            if graph.precision().scales_loss() {
                return self.scaled_backward(memory, output_gradients, mode, input_gradients);
            }
            runner.backward(&memory.storage, mode, output_gradients, input_gradients)
        };
        self.change(|state| {
            let outcome = own(state);
            let rows = output_gradients.first().and_then(|seed| seed.shape().first().copied());
            let rows = self.pool_backward(state, outcome.map(|()| rows.unwrap_or(1)))?;
            let terms = state.memory.as_ref().expect("the pass made it").gradient_terms.view();
            let b = Scalar::Real(rows);
            match mode {
                WriteMode::Overwrite => self.device.run(Fill { value: b, out: terms }),
                WriteMode::Accumulate => {
                    self.device.run(BinaryScalar { op: BinaryOp::Add, a: terms, b, out: terms })
                }
            }
        })
    }

    /// The inputs' gradients are copied out last, because they may replace those of the outputs.
    fn scaled_backward(
        &self,
        memory: &mut Memory,
        seeds: &[Tensor],
        mode: WriteMode,
        input_gradients: &[Tensor],
    ) -> Result {
        let wants_inputs = !input_gradients.is_empty();
        let mut seeds_are_finite = true;
        for seed in seeds {
            seeds_are_finite &= memory.runner.read_norm(seed.view())?.is_finite();
        }
        memory.repeat_on_overflow(&self.device, mode, &mut |memory| {
            let (gradient, storage) = (memory.gradient().tensor.view(), &memory.storage);
            let runner = memory.split_runner.as_mut().expect("the forward pass made it");
            runner.run_backward(storage, mode, seeds, wants_inputs)?;
            let is_finite = runner.read_norm(gradient)?.is_finite()
                && (!wants_inputs || runner.input_gradients_are_finite(storage)?);
            Ok(seeds_are_finite && !is_finite)
        })?;
        let runner = memory.split_runner.as_ref().expect("the forward pass made it");
        runner.copy_input_gradients(&memory.storage, input_gradients)
    }

    /// Computes the gradient of this rank's rows, and says whether it had any. The running statistics
    /// do not move yet. Without `repeats`, an overflow in f16 is left in the gradient.
    pub(super) fn differentiate(
        &self,
        state: &mut State,
        loss: Loss,
        batch: Batch,
        PassOptions { mode, phase }: PassOptions,
        repeats: bool,
    ) -> Result<bool> {
        let (item, sits_out) = (state.dropout_item(), self.sits_out(state, batch)?);
        let link = state.link.clone().filter(|link| link.overlaps());
        let pass = state.gradient_pass(loss, phase);
        let (graph, memory) = state.ready(&self.device, Needs::Gradient)?;
        if !sits_out {
            memory.prepare_gradient(&self.device, graph, pass, batch)?;
            memory.runner.set_dropout_item(item)?;
        }
        if mode == WriteMode::Overwrite {
            memory.gradient().clear_frozen(&self.device, graph)?;
        }
        memory.needed_smaller_scale &= mode == WriteMode::Accumulate;
        if sits_out {
            if mode == WriteMode::Overwrite {
                self.device.run(Fill::zeros(memory.gradient().tensor.view()))?;
            }
        } else if repeats && graph.precision().scales_loss() {
            memory.repeat_on_overflow(&self.device, mode, &mut |memory| {
                memory.runner.forward(&memory.storage, batch, mode, &[])?;
                Ok(!memory.runner.read_norm(memory.gradient().tensor.view())?.is_finite()
                    && self.read(&memory.runner.loss())?.is_finite())
            })?;
        } else if let Some(link) = link {
            memory.marks = Some(self.differentiate_with_marks(memory, &link, batch, mode)?);
        } else {
            memory.runner.forward(&memory.storage, batch, mode, &[])?;
        }
        state.passes += u64::from(phase == Phase::Training);
        Ok(!sits_out)
    }

    /// Moves the running statistics once a pass of the main runner has been accepted, and gives all
    /// ranks the same.
    pub(super) fn update_statistics(
        &self,
        state: &State,
        has_run: bool,
        gate: Option<View>,
    ) -> Result {
        let memory = state.memory.as_ref().expect("the pass made it");
        if has_run {
            memory.runner.update_statistics(&memory.storage, gate)?;
        }
        state.share_statistics()
    }

    /// Whether this is a rank without rows, which makes no pass: a batch norm would have no statistics.
    pub(super) fn sits_out(&self, state: &State, batch: Batch) -> Result<bool> {
        Ok(state.link.is_some() && batch.check(&state.graph, self.device.id())? == 0)
    }

    pub(super) fn read(&self, value: &View) -> Result<f64> {
        self.device.read_f64(value).map(|[value]| value)
    }
}

impl Memory {
    /// How many of the data's rows an evaluation takes at once. That is at least one.
    pub(super) fn rows_at_once(
        &mut self,
        graph: &Graph,
        pass: Pass,
        data: Batch,
        rows: usize,
    ) -> Result<usize> {
        if !graph.is_batched() {
            return Ok(rows.max(1));
        }
        let most = rows.min(EVALUATION_ROWS);
        let bytes = self.runner.arena_bytes(graph, pass, Slices::new(data, 0..most).batch())?;
        Ok((most * EVALUATION_BYTES / bytes.max(EVALUATION_BYTES)).max(1))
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

    /// Keeps the first positions along axis 1 of the tensors that are selected.
    pub fn cut(&mut self, selected: &[bool], len: usize) {
        for (tensor, _) in self.tensors.iter_mut().zip(selected).filter(|(_, is_cut)| **is_cut) {
            *tensor = tensor.map(|view| view.narrowed(1, 0..len));
        }
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch::with_targets(&self.tensors, self.inputs)
    }
}
