//! A checkpoint is a safetensors file: the parameters under their names, the optimizer's vectors
//! under `optimizer/`, and all else as JSON in the metadata.

use std::path::Path;
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use super::{Memory, Model, Needs, Origin, State, StoredScale};
use crate::base::{Context, Dtype, ErrorKind, Result, ensure, error, expect_room};
use crate::device::Device;
use crate::graph::{Graph, Node, NodeId, Precision};
use crate::io::safetensors::{self, Reader};
use crate::io::{json, replace};
use crate::memory::Tensor;
use crate::nn::Json;
use crate::ops::rl::LossSettings;
use crate::optim::{self, Extent, Optimizer, Progress, Settings};

const KEY: &str = "pulsatrix";
const DESCRIPTION: &str = "the checkpoint's description";
const FORMAT: u64 = 2;
/// The entry for [`crate::graph::Storage::master`]. It is only stored along with an optimizer.
const MASTER: &str = "optimizer/master_statistics";
/// What saving makes of the metadata, which is escaped twice, in buffers that grow by doubling.
const TEXT_COPIES: usize = 32;

#[derive(Deserialize)]
struct Version {
    format: u64,
}

#[derive(Serialize, Deserialize)]
struct Description {
    format: u64,
    dtype: Dtype,

    precision: Precision,
    loss_scale: StoredScale,
    loss_settings: LossSettings,
    origin: Option<Origin>,
    metadata: Json,
    nodes: Vec<Node>,
    outputs: Vec<NodeId>,
    frozen: Vec<String>,
    seed: u64,
    passes: u64,
    optimizer: Option<OptimizerDescription>,
}

#[derive(Serialize, Deserialize)]
struct OptimizerDescription {
    settings: Settings,
    progress: Progress,
    /// Absent before its first step.
    extent: Option<Extent>,
}

impl Model {
    pub fn save(&self, optimizer: Option<&Optimizer>, path: &Path) -> Result {
        self.device.synchronize()?;
        self.take(|state| match optimizer {
            Some(optimizer) => {
                ensure!(
                    optimizer.device.id() == self.device.id(),
                    WrongDevice,
                    "the model and the optimizer belong to different devices"
                );
                optimizer.state.take(|optimizer| {
                    optimizer.settle()?;
                    self.write(state, Some(optimizer), path)
                })
            }
            None => self.write(state, None, path),
        })
    }

    fn write(&self, state: &mut State, optimizer: Option<&optim::State>, path: &Path) -> Result {
        let loss_scale = state.fetch_loss_scale(&self.device)?;
        let State { seed, passes, loss_settings, .. } = *state;
        expect_room(TEXT_COPIES * state.metadata_bytes() + 4 * state.description_bytes())?;
        let (origin, metadata) = (state.origin.as_deref().cloned(), state.metadata.clone());
        let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
        let extent = optimizer.and_then(optim::State::extent);
        ensure!(
            serves(extent, graph),
            State,
            "the optimizer has state for other parameters than this model's"
        );
        let description = Description {
            format: FORMAT,
            dtype: graph.dtype(),
            precision: graph.precision(),
            loss_scale,
            loss_settings,
            origin,
            metadata,
            nodes: graph.nodes().to_vec(),
            outputs: graph.outputs(),
            frozen: graph
                .parameters()
                .iter()
                .filter(|parameter| parameter.frozen)
                .map(|parameter| parameter.name.clone())
                .collect(),
            seed,
            passes,
            optimizer: optimizer.map(|own| OptimizerDescription {
                settings: own.settings,
                progress: own.progress.clone(),
                extent,
            }),
        };
        let text =
            serde_json::to_string(&description).map_err(|cause| error!(Internal, "{cause}"))?;
        json::check_limits(DESCRIPTION, text.as_bytes())
            .map_err(|error| error.with_kind(ErrorKind::Unsupported))?;
        let entries = parameter_entries(graph, memory)
            .chain(optimizer.into_iter().flat_map(optimizer_entries))
            .chain(optimizer.and(memory.storage.master.clone()).map(|own| (MASTER.to_owned(), own)))
            .collect();
        let target = replace::target_of(path);
        safetensors::save(&self.device, &target, (KEY, text), entries).within(path.display())
    }

    /// The optimizer is only read if it is wanted.
    pub fn load(
        device: &Arc<Device>,
        path: &Path,
        wants_optimizer: bool,
    ) -> Result<(Self, Option<Optimizer>)> {
        let load = || {
            let file = Reader::open(path)?;
            let mut description = describe(&file)?;
            let stored_optimizer = description.optimizer.take().filter(|_| wants_optimizer);
            let mut state = read_model(device, &file, &description)?;
            let optimizer = stored_optimizer
                .map(|stored| read_optimizer(device, &file, description.format, stored, &mut state))
                .transpose()?;
            Ok((Self::with_state(Arc::clone(device), state), optimizer))
        };
        load().within(path.display())
    }
}

fn describe(file: &Reader) -> Result<Description> {
    let text = file.metadata(KEY).ok_or_else(|| {
        error!(Format, "the file is safetensors, but not a checkpoint: it describes no model")
    })?;
    let Version { format } = json::parse(DESCRIPTION, text.as_bytes())?;
    ensure!(
        (1..=FORMAT).contains(&format),
        Unsupported,
        "the checkpoint has format {format}, but this version reads formats 1 to {FORMAT}"
    );
    json::parse(DESCRIPTION, text.as_bytes())
}

fn read_model(device: &Arc<Device>, file: &Reader, description: &Description) -> Result<State> {
    let Description { dtype, seed, passes, loss_scale, loss_settings, .. } = *description;
    // A custom op that is not registered is not the file's fault.
    let mut graph =
        Graph::from_nodes(dtype, device.kind(), &description.nodes, &description.outputs).map_err(
            |error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::Unsupported | ErrorKind::Callback => error,
                _ => as_damage(error),
            },
        )?;
    graph
        .require_input()
        .and_then(|()| graph.set_precision(description.precision))
        .and_then(|()| loss_settings.check())
        .map_err(as_damage)?;
    description.frozen.iter().try_for_each(|name| graph.freeze_exactly(name)).map_err(as_damage)?;
    let is_plausible = graph.parameter_count() * dtype.size() <= file.data_bytes()
        && passes < 1 << 62
        && loss_scale.is_valid();
    ensure!(
        is_plausible,
        Format,
        "the checkpoint is damaged: its description does not fit its data"
    );

    let memory = Memory::new(device, &graph, seed)?;
    read_entries(device, file, parameter_entries(&graph, &memory))?;
    let origin = description.origin.clone().map(Arc::new);
    Ok(State {
        graph,
        seed,
        passes,
        loss_scale,
        loss_settings,
        origin,
        metadata: description.metadata.clone(),
        link: None,
        fit: Weak::new(),
        memory: Some(memory),
    })
}

fn read_optimizer(
    device: &Arc<Device>,
    file: &Reader,
    format: u64,
    stored: OptimizerDescription,
    model: &mut State,
) -> Result<Optimizer> {
    let (graph, memory) = (&model.graph, model.memory.as_mut().expect("the model has been read"));
    ensure!(
        serves(stored.extent, graph),
        Format,
        "the checkpoint is damaged: its optimizer is for other parameters"
    );
    let optimizer = Optimizer::new(Arc::clone(device), stored.settings).map_err(as_damage)?;
    optimizer.state.take(|state| {
        state.restore(stored.progress, stored.extent)?;
        if format > 1 {
            return read_entries(device, file, optimizer_entries(state));
        }
        let is_stored = |(name, _): &(String, Tensor)| {
            !optim::VECTORS_SINCE_FORMAT_2.iter().any(|newer| name.ends_with(newer))
        };
        read_entries(device, file, optimizer_entries(state).filter(is_stored))?;
        state.migrate_format_1(graph.parameters().iter().map(|parameter| parameter.range.clone()))
    })?;
    if file.describe(MASTER).is_ok() {
        memory.make_master(device)?;
        let master = memory.storage.master.clone().map(|own| (MASTER.to_owned(), own));
        read_entries(device, file, master.into_iter())?;
    }
    Ok(optimizer)
}

fn read_entries(
    device: &Device,
    file: &Reader,
    mut entries: impl Iterator<Item = (String, Tensor)>,
) -> Result {
    let outcome = entries.try_for_each(|(name, tensor)| file.read(device, &name, &tensor));
    outcome
        .map_err(|error| if error.kind() == ErrorKind::NotFound { as_damage(error) } else { error })
}

fn as_damage(error: crate::base::Error) -> crate::base::Error {
    error.with_kind(ErrorKind::Format).within("the checkpoint is damaged")
}

fn serves(extent: Option<Extent>, graph: &Graph) -> bool {
    extent.is_none_or(|extent| {
        extent == Extent { dtype: graph.dtype(), count: graph.parameter_count() }
    })
}

fn parameter_entries(graph: &Graph, memory: &Memory) -> impl Iterator<Item = (String, Tensor)> {
    graph.parameters().iter().map(|parameter| {
        (parameter.name.clone(), memory.storage.parameters.map(|flat| parameter.of(flat)))
    })
}

fn optimizer_entries(optimizer: &optim::State) -> impl Iterator<Item = (String, Tensor)> + use<> {
    optimizer.vectors().into_iter().map(|(name, tensor)| (format!("optimizer/{name}"), tensor))
}
