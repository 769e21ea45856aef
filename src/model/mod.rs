//! A graph with its parameters on a device, and all that one does with it.

mod batches;
mod checkpoint;
mod explain;
mod fit;
mod generate;
mod integrate;
mod loss_scale;
mod metadata;
mod passes;
mod preprocess;
mod pretrained;
mod ranks;
mod resume;
mod sampling;
mod steps;
mod stream;
mod target;
mod weights;

use std::sync::{Arc, Weak};

pub use batches::{Request as BatchRequest, Source};
pub use explain::Request;
pub use fit::{FitOptions, FitProgress};
pub use generate::GenerateOptions;
pub use passes::PassOptions;
pub use pretrained::PretrainedOptions;
pub use sampling::Sampling;
pub use stream::Stream;
pub use target::{Classes, Target};
pub use weights::WeightsOptions;

use self::loss_scale::StoredScale;
use self::pretrained::Origin;

use crate::base::philox::{self, stage};
use crate::base::{Context, Dims, Dtype, Result, Turn, ensure, expect_room};
use crate::device::{Device, Link, Marks};
use crate::graph::{
    Batch, Graph, NodeId, NodeKind, Parameter, Pass, Precision, Runner, Storage, WorkingCopy,
};
use crate::memory::{Tensor, View};
use crate::nn::Json;
use crate::ops::elementwise::Fill;
use crate::ops::random::{Distribution, Random};
use crate::ops::rl::{LossSettings, PolyakBlend, check_fraction};

pub struct Model {
    device: Arc<Device>,
    state: Turn<State>,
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
    /// The host's own texts, by key.
    metadata: Json,
    /// To the other ranks, if it trains with them.
    link: Option<Arc<Link>>,
    fit: Weak<()>,
    /// Made on first use, after which the graph is fixed.
    memory: Option<Memory>,
}

struct Memory {
    storage: Storage,
    runner: Runner,
    /// Apart, so that other calls between a forward and its backward pass disturb nothing.
    split_runner: Option<Runner>,
    awaits_backward: bool,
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
    /// Once the host has a view of the parameters, they may change between any two calls.
    is_lent: bool,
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
        Self { device, state: Turn::new("model", state) }
    }

    pub fn device(&self) -> &Arc<Device> {
        &self.device
    }

    pub fn add_layer(&self, build: impl FnOnce(&mut Graph) -> Result<NodeId>) -> Result<NodeId> {
        self.change(|state| state.open_graph()?.add_layer(build))
    }

    pub fn set_outputs(&self, outputs: &[NodeId]) -> Result {
        self.change(|state| state.open_graph()?.set_outputs(outputs))
    }

    pub fn set_precision(&self, precision: Precision) -> Result {
        self.change(|state| {
            precision.check(state.graph.dtype())?;
            state.fetch_loss_scale(&self.device)?;
            if let Some(memory) =
                state.memory.as_mut().filter(|_| precision != state.graph.precision())
            {
                (memory.storage.working, memory.storage.loss_scale) = (None, None);
                memory.forget_plans();
            }
            state.graph.set_precision(precision)
        })
    }

    pub fn set_loss_settings(&self, settings: LossSettings) -> Result {
        self.change(|state| settings.check().map(|()| state.loss_settings = settings))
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

    /// The same, after which no layer can be added, unless it fails.
    pub fn inspect_fixed<R>(&self, look: impl FnOnce(&Graph) -> Result<R>) -> Result<R> {
        self.take(|state| look(state.ready(&self.device, Needs::SameParameters)?.0))
    }

    /// The values, and the gradient if it is wanted, of one parameter or of the flat vector.
    pub fn parameters(
        &self,
        name: Option<&str>,
        with_gradient: bool,
    ) -> Result<(Tensor, Option<Tensor>)> {
        self.take(|state| {
            let part = name.map(|name| state.graph.parameter(name).cloned()).transpose()?;
            let (_, memory) = state.ready(
                &self.device,
                if with_gradient { Needs::Gradient } else { Needs::Parameters },
            )?;
            memory.is_lent = true;
            let select =
                |flat: &Tensor| flat.map(|flat| part.as_ref().map_or(*flat, |part| part.of(flat)));
            Ok((
                select(&memory.storage.parameters),
                memory.storage.gradient.as_ref().filter(|_| with_gradient).map(select),
            ))
        })
    }

    pub fn freeze(&self, name: Option<&str>, frozen: bool) -> Result {
        self.change(|state| {
            let selected = state.graph.freeze(name, frozen)?;
            let Some(memory) = &mut state.memory else { return Ok(()) };
            memory.forget_plans();
            // A pass that accumulates would keep what they had before.
            let Some(gradient) = memory.storage.gradient.as_ref().filter(|_| frozen) else {
                return Ok(());
            };
            selected
                .into_iter()
                .try_for_each(|range| self.device.run(Fill::zeros(gradient.slice(range))))
        })
    }

    pub fn clone_to(&self, device: &Arc<Device>) -> Result<Self> {
        self.take(|state| {
            state.fetch_loss_scale(&self.device)?;
            let (graph, source) = state.ready(&self.device, Needs::Parameters)?;
            let memory = Memory::new(device, graph, source.storage.seed)?;
            device.copy_from(
                &self.device,
                &source.storage.parameters,
                &memory.storage.parameters,
            )?;
            expect_room(state.description_bytes())?;
            Ok(Self::with_state(
                Arc::clone(device),
                State {
                    graph: state.graph.for_device(device.kind())?,
                    origin: state.origin.clone(),
                    metadata: state.metadata.clone(),
                    link: None,
                    fit: Weak::new(),
                    memory: Some(memory),
                    ..*state
                },
            ))
        })
    }

    pub fn copy_parameters_from(&self, source: &Self) -> Result {
        self.take_from(source, &|from, to| {
            self.device.copy_from(&source.device, &from, &to.storage.parameters)
        })
    }

    pub fn blend_parameters_from(&self, source: &Self, tau: f64) -> Result {
        check_fraction("tau", tau)?;
        ensure!(
            source.device.id() == self.device.id(),
            WrongDevice,
            "source belongs to another device"
        );
        self.take_from(source, &|source, memory| {
            memory.make_master(&self.device)?;
            let Storage { parameters, master, .. } = &memory.storage;
            let (destination, master) = (parameters.view(), master.as_deref().copied());
            self.device.run(PolyakBlend {
                source,
                tau,
                destination,
                master,
                is_update: false,
                gate: None,
            })
        })
    }

    /// Gives `change` the source's parameters and this model's memory. It holds both models, so no call on either
    /// sees half of the change.
    fn take_from(&self, source: &Self, change: &dyn Fn(View, &mut Memory) -> Result) -> Result {
        if std::ptr::eq(self, source) {
            return Ok(());
        }
        self.state.take_both(&source.state, |own, theirs| {
            own.require_no_fit()?;
            let [expected, found] = [&*own, &*theirs]
                .map(|state| state.graph.parameters().iter().map(|parameter| parameter.shape));
            ensure!(
                found.clone().eq(expected.clone()),
                Shape,
                "the source's parameters have shapes {:?}, expected {:?}",
                found.collect::<Vec<Dims>>(),
                expected.collect::<Vec<Dims>>()
            );
            let (from, to) = (
                theirs.ready(&source.device, Needs::Parameters)?.1,
                own.ready(&self.device, Needs::Parameters)?.1,
            );
            to.note_change();
            change(from.storage.parameters.view(), to)
        })
    }

    /// A first use that fails leaves the model as it was, open to more layers.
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
            metadata: Json::new(),
            link: None,
            fit: Weak::new(),
            memory: None,
        }
    }

    fn require_no_fit(&self) -> Result {
        ensure!(
            self.fit.strong_count() == 0,
            Busy,
            "the model is in a fit, during which it can be read but not changed"
        );
        Ok(())
    }

    fn open_graph(&mut self) -> Result<&mut Graph> {
        ensure!(self.memory.is_none(), State, "the model has been used, so its layers are fixed");
        Ok(&mut self.graph)
    }

    fn ready(&mut self, device: &Arc<Device>, needs: Needs) -> Result<(&Graph, &mut Memory)> {
        let memory = match &mut self.memory {
            Some(memory) => memory,
            unmade => {
                self.graph.require_input()?;
                let memory = Memory::new(device, &self.graph, self.seed)?;
                initialize(device, &self.graph, self.seed, &memory.storage.parameters, &|_| true)?;
                unmade.insert(memory)
            }
        };
        if needs == Needs::Gradient && memory.storage.gradient.is_none() {
            memory.storage.gradient = Some(
                device
                    .tensor(self.graph.dtype(), *memory.storage.parameters.shape())
                    .within("the gradient")?,
            );
        }
        let storage = &mut memory.storage;
        if let Some(dtype) = self.graph.precision().half().filter(|_| storage.working.is_none()) {
            let working = WorkingCopy::new(device, &self.graph, dtype);
            storage.working = Some(working.within("the parameters in half precision")?);
            storage.is_stale.set(true);
        }
        if self.graph.precision().scales_loss() && storage.loss_scale.is_none() {
            storage.loss_scale = Some(self.loss_scale.on_device(device)?);
        }
        storage
            .is_stale
            .set(storage.is_stale.get() || memory.is_lent && needs != Needs::SameParameters);
        storage.loss_settings = self.loss_settings;
        Ok((&self.graph, memory))
    }
}

impl Memory {
    fn new(device: &Arc<Device>, graph: &Graph, seed: u64) -> Result<Self> {
        let parameters =
            device.tensor(graph.dtype(), [graph.parameter_count()]).within("the parameters")?;
        let gradient_terms = device.tensor(Dtype::F64, [])?;
        device.write(&gradient_terms, &[1f64])?;
        Ok(Self {
            storage: Storage {
                seed,
                parameters,
                gradient: None,
                working: None,
                master: None,
                batch_statistics: device
                    .tensor(graph.dtype().computed(), [graph.statistic_count()])?,
                is_stale: true.into(),
                loss_scale: None,
                loss_settings: LossSettings::default(),
            },
            runner: Runner::new(device)?,
            split_runner: None,
            awaits_backward: false,
            gradient_terms,
            needed_smaller_scale: false,
            earlier_gradient: None,
            marks: None,
            exchange: None,
            is_lent: false,
        })
    }

    /// See [`Storage::master`].
    fn make_master(&mut self, device: &Device) -> Result {
        let Storage { parameters, master, .. } = &mut self.storage;
        if master.is_none() && parameters.dtype().is_half() {
            let copy = device.tensor(Dtype::F32, *parameters.shape());
            *master = Some(copy.within("the master copy of the parameters")?);
        }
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
        if self.runner.measures_statistics() { self.make_master(device) } else { Ok(()) }
    }

    fn gradient(&self) -> View {
        self.storage.gradient.as_ref().expect("the model is ready for a gradient").view()
    }

    fn forget_plans(&mut self) {
        self.runner.forget_plans();
        self.split_runner.iter_mut().for_each(Runner::forget_plans);
        self.awaits_backward = false;
    }

    /// Of the parameters.
    fn note_change(&mut self) {
        self.awaits_backward = false;
        self.storage.is_stale.set(true);
    }
}

/// Each parameter has its own stream, so adding a layer does not change those before it.
fn initialize(
    device: &Device,
    graph: &Graph,
    seed: u64,
    flat: &View,
    selects: &dyn Fn(&Parameter) -> bool,
) -> Result {
    for (index, parameter) in graph.parameters().iter().enumerate().filter(|(_, own)| selects(own))
    {
        let (mean, deviation) = match graph.nodes()[parameter.node].kind {
            NodeKind::Parameter { ramp: Some(ramp), .. } => {
                ramp.fill(device, &parameter.of(flat))?;
                continue;
            }
            NodeKind::Parameter { mean, deviation, .. } => (mean, deviation),
            NodeKind::Statistic { start, .. } => (start, 0.0),
            _ => continue,
        };
        let (stream, out) =
            (philox::Stream::new(seed, stage::INITIALIZATION, index as u64), parameter.of(flat));
        device.run(Random {
            distribution: Distribution::Normal { mean, deviation },
            stream,
            first: 0,
            out,
        })?;
    }
    Ok(())
}
