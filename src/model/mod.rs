//! A graph with its parameters on a device, and all that one does with it.

mod adapters;
mod batches;
mod checkpoint;
mod checksums;
mod classes;
mod explain;
mod fit;
mod generate;
mod gguf;
mod labels;
mod lengths;
mod loading;
mod loss_scale;
mod metadata;
mod onnx;
mod origin;
mod parameters;
mod passes;
mod patience;
mod peft;
mod preprocess;
mod pretrained;
mod quantize;
mod ranks;
mod resume;
mod search;
mod steps;
mod stream;
mod weights;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

pub use batches::{Request as BatchRequest, Source};
pub use checkpoint::{load_optimizer, save_optimizer};
pub use explain::{Classes, Explanation, Faithfulness, ReportOptions, Request, Target};
pub use fit::{FitOptions, FitProgress};
pub use generate::{Event, GenerateOptions, Generation, Listener, Sampling};
pub use passes::PassOptions;
pub use patience::Patience;
pub use pretrained::PretrainedOptions;
pub use stream::Stream;
pub use weights::WeightsOptions;

use self::loss_scale::StoredScale;
use self::origin::Origin;
use self::peft::{BaseValues, copy_to};

use crate::base::{Dtype, Lock, Result, check_free_memory, ensure};
use crate::device::{Device, Link, Marks};
use crate::graph::{
    self, Batch, Gradient, Graph, Loss, Losses, NodeId, Pass, Phase, Precision, Runner, Storage,
    Weights,
};
use crate::memory::{Tensor, View};
use crate::nn::Json;
use crate::ops::rl::LossSettings;

pub struct Model {
    device: Arc<Device>,
    state: Lock<State>,
}

struct State {
    graph: Graph,
    seed: u64,
    /// The passes with dropout so far, which number their masks.
    passes: u64,
    /// Out of date while the memory has one on the device.
    loss_scale: StoredScale,
    loss_settings: LossSettings,
    /// For a model that a folder described.
    origin: Option<Arc<Origin>>,
    base_values: BaseValues,
    /// The host's own texts, by key.
    metadata: Json,
    /// The names of the classes, if the host has given them.
    labels: Vec<String>,
    /// To the other ranks, if it trains with them.
    link: Option<Arc<Link>>,
    fit: Weak<()>,
    /// Whether every backward pass computes activations again, and whether those of the present fit do.
    recomputes: bool,
    fit_recomputes: bool,
    /// Made on first use.
    memory: Option<Memory>,
}

struct Memory {
    storage: Storage,
    runner: Runner,
    /// Apart, so that other calls between a forward and its backward pass disturb nothing.
    split_runner: Option<Runner>,
    awaits_backward: bool,
    /// No other model has this number, and it changes with the model's layers and precision.
    edition: u64,
    /// One f64: the number of terms of the loss whose gradient the model holds.
    gradient_terms: Tensor,
    /// Whether that gradient could only be computed with a smaller loss scale than the model's.
    needed_smaller_scale: bool,
    /// In f16, the gradient before a pass that adds to it, in case the pass must be repeated.
    earlier_gradient: Option<Tensor>,
    /// Of the pass that has just been queued, if the ranks can sum its gradient while it runs.
    marks: Option<Marks>,
    /// Room for what the host and an explanation's plan pass to each other.
    exchange: Option<Tensor>,
    /// A point and its gradient for L-BFGS, where the model's own are not one vector each.
    search: Option<[Tensor; 2]>,
}

/// What a model has done so far.
pub struct Activity {
    pub plans_compiled: u64,
    pub loss_scale: f64,
    pub skipped_steps: u64,
}

/// What a call needs to have in place.
#[derive(Clone, Copy, PartialEq)]
enum Needs {
    Parameters,
    /// For a later step of one call, which does not look for what the host has written meanwhile.
    SameParameters,
    Gradient,
}

impl Model {
    pub fn new(device: Arc<Device>, dtype: Dtype, seed: u64) -> Result<Self> {
        let state = State::new(Graph::new(dtype, device.kind())?, seed);
        Ok(Self::with_state(device, state))
    }

    fn with_state(device: Arc<Device>, state: State) -> Self {
        Self { device, state: Lock::new("model", state) }
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn add_layer(&self, build: impl FnOnce(&mut Graph) -> Result<NodeId>) -> Result<NodeId> {
        self.rebuild(|graph| graph.add_layer(build))
    }

    pub fn set_outputs(&self, outputs: &[NodeId]) -> Result {
        self.rebuild(|graph| graph.set_outputs(outputs))
    }

    pub fn name_node(&self, node: NodeId, name: &str) -> Result {
        self.take(|state| state.graph.name_node(node, name))
    }

    pub fn set_fusion(&self, fuses: bool) -> Result {
        self.rebuild(|graph| {
            graph.fuses = fuses;
            Ok(())
        })
    }

    /// Changes the graph. Its plans are then compiled again, and new parameters are drawn on next use.
    fn rebuild<R>(&self, change: impl FnOnce(&mut Graph) -> Result<R>) -> Result<R> {
        self.change(|state| {
            state.require_no_link()?;
            change(&mut state.graph)
                .inspect(|_| state.memory.iter_mut().for_each(Memory::forget_plans))
        })
    }

    pub fn set_precision(&self, precision: Precision) -> Result {
        self.change(|state| {
            precision.check(state.graph.dtype())?;
            state.fetch_loss_scale(&self.device)?;
            if let Some(memory) =
                state.memory.as_mut().filter(|_| precision != state.graph.precision())
            {
                memory.storage.weights.drop_half_copy();
                memory.storage.loss_scale = None;
                memory.forget_plans();
            }
            state.graph.set_precision(precision)
        })
    }

    pub fn set_loss_settings(&self, settings: LossSettings) -> Result {
        self.change(|state| settings.check().map(|()| state.loss_settings = settings))
    }

    /// Changes the options of the losses, or nothing if they are then not valid.
    pub fn change_losses(&self, change: impl FnOnce(&mut Losses)) -> Result {
        self.change(|state| {
            check_free_memory(state.graph.losses.bytes())?;
            let mut losses = state.graph.losses.clone();
            change(&mut losses);
            losses.check()?;
            state.graph.losses = losses;
            state.memory.iter_mut().for_each(|memory| memory.runner.forget_plans());
            Ok(())
        })
    }

    pub fn set_recomputation(&self, recomputes: bool) -> Result {
        self.change(|state| {
            state.recomputes = recomputes;
            Ok(())
        })
    }

    pub fn activity(&self) -> Result<Activity> {
        self.take(|state| {
            let (scale, is_scaled) =
                (state.fetch_loss_scale(&self.device)?, state.graph.precision().scales_loss());
            let runners = state
                .memory
                .iter()
                .flat_map(|memory| memory.split_runner.iter().chain([&memory.runner]));
            Ok(Activity {
                plans_compiled: runners.map(Runner::plans_compiled).sum(),
                loss_scale: if is_scaled { scale.factor() } else { 1.0 },
                skipped_steps: scale.skipped_steps,
            })
        })
    }

    pub fn inspect<R>(&self, look: impl FnOnce(&Graph) -> Result<R>) -> Result<R> {
        self.take(|state| look(&state.graph))
    }

    pub fn clone_to(&self, device: &Arc<Device>) -> Result<Self> {
        self.take(|state| {
            state.fetch_loss_scale(&self.device)?;
            let (graph, source) = state.ready(&self.device, Needs::Parameters)?;
            let copy = |index: usize, out: &View| {
                device.copy_from(&self.device, source.storage.weights.values(index), out)
            };
            let memory = Memory::filled(device, graph, source.storage.seed, &copy)?;
            check_free_memory(state.description_bytes())?;
            let mut base_values = state.base_values.clone();
            for values in base_values.values_mut().flatten() {
                *values = copy_to(device, &self.device, values)?;
            }
            Ok(Self::with_state(
                Arc::clone(device),
                State {
                    graph: state.graph.for_device(device.kind())?,
                    origin: state.origin.clone(),
                    base_values,
                    metadata: state.metadata.clone(),
                    labels: state.labels.clone(),
                    link: None,
                    fit: Weak::new(),
                    memory: Some(memory),
                    ..*state
                },
            ))
        })
    }

    /// A first use that fails leaves the model as it was, without memory.
    fn take<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.state.take(|state| {
            let was_unused = state.memory.is_none();
            work(state).inspect_err(|_| drop(state.memory.take_if(|_| was_unused)))
        })
    }

    /// For calls that a fit must not be interrupted by.
    fn change<R>(&self, work: impl FnOnce(&mut State) -> Result<R>) -> Result<R> {
        self.take(|state| state.require_no_fit().and_then(|()| work(state)))
    }
}

impl State {
    fn new(graph: Graph, seed: u64) -> Self {
        Self {
            graph,
            seed,
            passes: 0,
            loss_scale: StoredScale::default(),
            loss_settings: LossSettings::default(),
            origin: None,
            base_values: BaseValues::new(),
            metadata: Json::new(),
            labels: Vec::new(),
            link: None,
            fit: Weak::new(),
            recomputes: false,
            fit_recomputes: false,
            memory: None,
        }
    }

    fn require_no_fit(&self) -> Result {
        ensure!(
            self.fit.strong_count() == 0,
            Busy,
            "the model is in use by a running fit, so it can be read but not changed"
        );
        Ok(())
    }

    fn require_no_link(&self) -> Result {
        ensure!(
            self.link.is_none(),
            State,
            "the model trains with other ranks, so its layers are fixed until it leaves the collective"
        );
        Ok(())
    }

    fn gradient_pass(&self, loss: Loss, phase: Phase) -> Pass {
        let recomputes = self.recomputes || self.fit_recomputes && self.fit.strong_count() > 0;
        Pass::Gradient { loss, phase, recomputes }
    }

    fn ready(&mut self, device: &Arc<Device>, needs: Needs) -> Result<(&Graph, &mut Memory)> {
        let (graph, seed) = (&self.graph, self.seed);
        let memory = match &mut self.memory {
            Some(memory) => memory,
            unmade => {
                graph.require_input()?;
                unmade.insert(Memory::new(device, seed)?)
            }
        };
        if !memory.storage.weights.covers(graph) {
            let fill = &|index: usize, out: &View| graph.initialize(device, seed, index, out);
            memory.extend(device, graph, graph::Source { adopt: &|_| Ok(None), fill })?;
        }
        let storage = &mut memory.storage;
        if needs == Needs::Gradient {
            Gradient::arrange(&mut storage.gradient, device, graph, false)?;
        }
        if let Some(dtype) = graph.precision().half() {
            storage.weights.make_half_copy(device, dtype)?;
        }
        if graph.precision().scales_loss() && storage.loss_scale.is_none() {
            storage.loss_scale = Some(self.loss_scale.on_device(device)?);
        }
        if needs != Needs::SameParameters {
            storage.weights.note_host_writes();
        }
        storage.loss_settings = self.loss_settings;
        Ok((graph, memory))
    }
}

fn new_edition() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Memory {
    /// Without any weights.
    fn new(device: &Arc<Device>, seed: u64) -> Result<Self> {
        let gradient_terms = device.tensor(Dtype::F64, [])?;
        device.write(&gradient_terms, &[1f64])?;
        Ok(Self {
            storage: Storage {
                seed,
                weights: Weights::default(),
                gradient: None,
                batch_statistics: device.tensor(Dtype::F32, [0])?,
                loss_scale: None,
                loss_settings: LossSettings::default(),
            },
            runner: Runner::new(device)?,
            split_runner: None,
            awaits_backward: false,
            edition: new_edition(),
            gradient_terms,
            needed_smaller_scale: false,
            earlier_gradient: None,
            marks: None,
            exchange: None,
            search: None,
        })
    }

    /// With the graph's weights, each of which `fill` writes, given its index.
    fn filled(
        device: &Arc<Device>,
        graph: &Graph,
        seed: u64,
        fill: &dyn Fn(usize, &View) -> Result,
    ) -> Result<Self> {
        let mut memory = Self::new(device, seed)?;
        memory.extend(device, graph, graph::Source { adopt: &|_| Ok(None), fill }).map(|()| memory)
    }

    fn extend(&mut self, device: &Device, graph: &Graph, source: graph::Source) -> Result {
        let statistics = device.tensor(graph.dtype().computed(), [graph.statistic_count()])?;
        self.storage.weights.extend(device, graph, source)?;
        self.storage.batch_statistics = statistics;
        Ok(())
    }

    /// Prepares the main runner for a pass that computes the gradient.
    fn prepare_gradient(
        &mut self,
        device: &Device,
        graph: &Graph,
        pass: Pass,
        batch: Batch,
    ) -> Result {
        self.runner.prepare(graph, pass, batch)?;
        self.runner
            .measured_statistics()
            .try_for_each(|index| self.storage.weights.make_master(device, index))
    }

    fn gradient(&self) -> &Gradient {
        self.storage.gradient.as_ref().expect("the model is ready for a gradient")
    }

    fn forget_plans(&mut self) {
        self.runner.forget_plans();
        self.split_runner.iter_mut().for_each(Runner::forget_plans);
        (self.awaits_backward, self.edition) = (false, new_edition());
    }

    /// Of all parameters.
    fn note_change(&mut self) {
        self.awaits_backward = false;
        self.storage.weights.note_all_changed();
    }
}
