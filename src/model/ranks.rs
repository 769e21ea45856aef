//! Data-parallel training: each rank has some of a batch's rows, and all get the gradient of the whole.

use std::sync::Arc;

use super::{Memory, Model, Needs, State};
use crate::base::{Result, Scalar};
use crate::device::{Collective, Link, Marks};
use crate::gpu::Event;
use crate::graph::{Batch, Gradient, Graph, Milestone, Watcher};
use crate::memory::{View, parts_in};
use crate::ops::WriteMode;
use crate::ops::elementwise::{BinaryOp, BinaryScalar, Cast, Fill};
use crate::optim;

const MIXER: u64 = 0x9E37_79B9_7F4A_7C15;

/// What the ranks must agree on at a roll call, as a digest.
#[derive(Clone, Copy)]
pub(super) struct Topic(u64);

impl Topic {
    pub fn new(call: &str) -> Self {
        call.bytes().fold(Self(MIXER), |topic, letter| topic.with(&[letter.into()]))
    }

    pub fn with(self, numbers: &[u64]) -> Self {
        // Every step makes a topic, also without ranks, so numbers go in whole. The rotation brings
        // their high bits down.
        let step = |hash: u64, number: &u64| (hash ^ number).wrapping_mul(MIXER).rotate_left(29);
        Self(numbers.iter().fold(self.0, step))
    }

    pub fn with_optimizer(self, own: &optim::State) -> Self {
        let optim::Progress { steps, epochs, accumulated, .. } = own.progress;
        self.with_settings(own).with(&[steps, epochs, accumulated])
    }

    pub fn with_settings(self, own: &optim::State) -> Self {
        own.groups().iter().fold(self.with(&own.settings.bits()), |topic, group| {
            let numbers = [group.rate_factor, group.weight_decay].map(f64::to_bits);
            topic.with(&[Self::new(&group.pattern).0]).with(&numbers)
        })
    }

    fn with_graph(self, graph: &Graph) -> Self {
        let kind = [graph.dtype() as u64, graph.precision() as u64, graph.parameter_count() as u64];
        graph.trained_ranges().fold(self.with(&kind), |topic, range| {
            topic.with(&[range.start as u64, range.end as u64])
        })
    }

    pub fn digest(self) -> u16 {
        (self.0.wrapping_mul(MIXER) >> 48) as u16
    }
}

/// Passes `outcome` on, once every rank has said that it succeeded too.
pub(super) fn agree(link: Option<&Link>, topic: Topic, outcome: Result) -> Result {
    match link {
        Some(link) => link.roll_call(topic.digest(), outcome.map(|()| [0.0; 3])).map(drop),
        None => outcome,
    }
}

/// What a pass counts for, on one rank or on all together.
#[derive(Default)]
pub(super) struct Share {
    pub loss: f64,
    /// The number of terms that the loss is the mean of.
    terms: f64,
    needed_smaller_scale: bool,
}

impl Share {
    /// From a runner's results, which mean nothing unless it has just made a pass.
    pub fn of([loss, terms, _]: [f64; 3], has_run: bool) -> Self {
        if has_run && terms > 0.0 {
            Self { loss, terms, ..Self::default() }
        } else {
            Self::default()
        }
    }
}

/// One rank's part in turning the ranks' gradients into that of the whole batch.
pub(super) struct Pooling<'a> {
    pub model: &'a Model,
    pub link: &'a Link,
    pub graph: &'a Graph,
    pub gradient: &'a Gradient,
}

impl Pooling<'_> {
    /// `marks` are those of [`Marks::gradient`], if the pass is still running.
    pub fn average(
        &self,
        topic: Topic,
        own: Result<Share>,
        mut marks: Vec<(usize, Event)>,
    ) -> Result<Share> {
        let (device, gradient) = (&self.model.device, self.gradient.tensor.view());
        let own_terms = own.as_ref().map_or(0.0, |own| own.terms);
        let tallies =
            own.map(|own| [own.terms, own.terms * own.loss, own.needed_smaller_scale.into()]);
        let [terms, losses, overflows] =
            self.link.roll_call(topic.with_graph(self.graph).digest(), tallies)?;
        if terms == 0.0 {
            return Ok(Share::default());
        }
        if own_terms == 0.0 {
            device.run(Fill::zeros(gradient))?;
            marks.clear();
        }
        let parts =
            &mut self.graph.trained_ranges().map(|range| self.gradient.packing.locate(range));
        let weight = own_terms / terms;
        if self.link.overlaps() {
            if marks.is_empty() {
                marks.push((0, device.mark()?));
            }
            self.link.sum_as_marked((&gradient, weight), parts, &marks)?;
        } else {
            if 0.0 < weight && weight < 1.0 {
                let b = Scalar::Real(weight);
                device.run(BinaryScalar { op: BinaryOp::Mul, a: gradient, b, out: gradient })?;
            }
            self.link.sum(&gradient, parts)?;
        }
        Ok(Share { loss: losses / terms, terms, needed_smaller_scale: overflows > 0.0 })
    }
}

impl Model {
    pub fn set_collective(&self, collective: Option<Arc<Collective>>) -> Result {
        // Dropped after the model is unlocked, because that may run the host's release callback.
        let mut replaced = None;
        self.change(|state| {
            let link = collective.map(|own| self.join(state, own).map(Arc::new)).transpose()?;
            replaced = std::mem::replace(&mut state.link, link);
            Ok(())
        })
    }

    /// Queues the prepared pass, and marks where its loss and each part of its gradient are final.
    pub(super) fn differentiate_with_marks(
        &self,
        memory: &mut Memory,
        link: &Link,
        batch: Batch,
        mode: WriteMode,
    ) -> Result<Marks> {
        let (mut marks, results) = (Marks::default(), memory.runner.results());
        let reached = &mut |milestone| match milestone {
            Milestone::Loss => link.send_results(&results).map(|sent| marks.loss = Some(sent)),
            Milestone::GradientFrom(start) => {
                self.device.mark().map(|event| marks.gradient.push((start, event)))
            }
        };
        let watcher = Watcher { least_elements: link.bucket_len(), reached };
        memory.runner.differentiate(&memory.storage, batch, mode, watcher).map(|()| marks)
    }

    /// Averages the ranks' gradients. `own` says whether this rank has made a pass.
    pub(super) fn pool(
        &self,
        state: &mut State,
        topic: Topic,
        own: Result<bool>,
    ) -> Result<Outcome> {
        let Some(memory) = state.memory.as_mut() else { return Err(own.expect_err("none ran")) };
        let outcome = Outcome { loss: memory.runner.loss(), terms: memory.runner.terms() };
        let Some(link) = &state.link else { return own.map(|_| outcome) };
        let marks = memory.marks.take().unwrap_or_default();
        let own = own.and_then(|has_run| {
            let results = match &marks.loss {
                Some(sent) => link.receive_results(sent),
                None => memory.runner.read_results(),
            };
            results.map(|results| Share::of(results, has_run))
        });
        let whole = self.average(state, topic, own, marks.gradient)?;
        self.device.write(&outcome.loss, &[whole.loss])?;
        self.device.write(&outcome.terms, &[whole.terms]).map(|()| outcome)
    }

    /// The same where the loss is the caller's, and is taken for a mean over the rows. Returns the
    /// number of rows of all ranks.
    pub(super) fn pool_backward(&self, state: &mut State, own: Result<usize>) -> Result<f64> {
        if state.link.is_none() {
            return own.map(|rows| rows as f64);
        }
        let rows = own.and_then(|rows| self.device.synchronize().map(|()| rows as f64));
        let own = rows.map(|terms| Share { terms, ..Share::default() });
        let whole = self.average(state, Topic::new("backward"), own, Vec::new())?;
        state.share_statistics().map(|()| whole.terms)
    }

    fn average(
        &self,
        state: &mut State,
        topic: Topic,
        own: Result<Share>,
        marks: Vec<(usize, Event)>,
    ) -> Result<Share> {
        let (link, memory) =
            state.link.as_deref().zip(state.memory.as_mut()).expect("it has joined");
        let pooling =
            Pooling { model: self, link, graph: &state.graph, gradient: memory.gradient() };
        let needed_smaller_scale = memory.needed_smaller_scale;
        let whole =
            pooling.average(topic, own.map(|own| Share { needed_smaller_scale, ..own }), marks)?;
        memory.needed_smaller_scale = whole.needed_smaller_scale;
        Ok(whole)
    }

    fn join(&self, state: &mut State, collective: Arc<Collective>) -> Result<Link> {
        let mut link = Link::new(collective, &self.device)?;
        let is_ready = state
            .ready(&self.device, Needs::Gradient)
            .and_then(|(graph, _)| link.reserve(graph.dtype(), graph.parameter_count()))
            .and_then(|()| self.device.synchronize());
        let topic = Topic::new("join").with_graph(&state.graph).with(&[link.bucket_len() as u64]);
        // The weights travel block by block.
        let blocks = state.memory.iter().flat_map(|memory| memory.storage.weights.blocks());
        let formats = state.graph.parameters().iter().filter_map(|own| own.quantized);
        let topic = formats.fold(topic, |topic, format| topic.with(&[format as u64]));
        agree(
            Some(&link),
            blocks.fold(topic, |topic, block| topic.with(&[block.start as u64])),
            is_ready,
        )?;
        let memory = state.memory.as_mut().expect("the model is ready");
        memory.note_change();
        for block in memory.storage.weights.blocks() {
            link.broadcast(&block.view, &mut std::iter::once(0..block.view.count()))?;
        }
        for (index, _) in state.graph.quantized_parameters() {
            self.broadcast_bytes(&link, &state.graph, memory.storage.weights.values(index))?;
        }
        Ok(link)
    }

    /// A transport only takes floats, and each of their types holds a byte exactly.
    fn broadcast_bytes(&self, link: &Link, graph: &Graph, bytes: &View) -> Result {
        let len = link.bucket_len().min(graph.parameter_count()).min(bytes.count());
        let floats = self.device.tensor(graph.dtype(), [len])?;
        (0..bytes.count()).step_by(len).try_for_each(|start| {
            let part = bytes.slice(start..bytes.count().min(start + len));
            let staged = floats.slice(0..part.count());
            self.device.run(Cast { src: part, dst: staged })?;
            link.broadcast(&staged, &mut std::iter::once(0..part.count()))?;
            self.device.run(Cast { src: staged, dst: part })
        })
    }
}

impl State {
    /// Each rank has moved the running statistics toward its own rows. As in PyTorch, those of rank 0
    /// count.
    pub(super) fn share_statistics(&self) -> Result {
        let Some((link, memory)) = self.link.as_deref().zip(self.memory.as_ref()) else {
            return Ok(());
        };
        let weights = &memory.storage.weights;
        let statistics =
            self.graph.parameters().iter().enumerate().filter(|(_, own)| own.is_statistic);
        statistics.for_each(|(index, _)| weights.note_change(index));
        for range in self.graph.statistic_ranges() {
            for (_, part) in parts_in(weights.blocks(), range) {
                link.broadcast(&part, &mut std::iter::once(0..part.count()))?;
            }
        }
        Ok(())
    }

    /// Numbers the masks of the next pass, so that no two ranks draw the same.
    pub(super) fn dropout_item(&self) -> u64 {
        self.link.as_ref().map_or(self.passes, |link| {
            self.passes.wrapping_mul(link.ranks() as u64).wrapping_add(link.rank() as u64)
        })
    }
}

/// Where the device holds the loss of all ranks' rows, and the number of terms that it is the mean of.
#[derive(Clone, Copy)]
pub(super) struct Outcome {
    pub loss: View,
    pub terms: View,
}
