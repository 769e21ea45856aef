//! A checkpoint is a safetensors file: the parameters under their names, the optimizer's vectors
//! under `optimizer/`, constants under `constant/`, and all else as JSON in the metadata.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Weak};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Memory, Model, Needs, Origin, State, StoredScale};
use crate::base::{Context, Dtype, ErrorKind, Result, check_free_memory, ensure, error};
use crate::device::Device;
use crate::graph::stored::Node;
use crate::graph::{AdapterSettings, Graph, Losses, NodeId, Precision};
use crate::io::safetensors::{self, Entry, Reader};
use crate::io::{json, replace};
use crate::memory::{Tensor, View};
use crate::nn::Json;
use crate::ops::quantized::Format;
use crate::ops::rl::LossSettings;
use crate::optim::{self, Extent, Optimizer, Stored as StoredOptimizer};

const KEY: &str = "pulsatrix";
/// Takes the place of [`KEY`] in a file that holds an optimizer alone.
const OPTIMIZER_KEY: &str = "pulsatrix_optimizer";
const DESCRIPTION: &str = "the checkpoint's description";
const FORMAT: u64 = 2;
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
    #[serde(default)]
    labels: Vec<String>,
    nodes: Vec<Node>,
    /// Empty if the last node serves. Format 1 always names them.
    outputs: Vec<NodeId>,
    #[serde(default)]
    names: BTreeMap<String, NodeId>,
    frozen: Vec<String>,
    #[serde(default)]
    quantized: BTreeMap<String, Format>,
    /// By the name of the adapted weight.
    #[serde(default)]
    adapters: BTreeMap<String, AdapterSettings>,
    /// The parameters that a loaded adapter has overwritten.
    #[serde(default)]
    overwritten: Vec<String>,
    #[serde(default)]
    losses: Losses,
    seed: u64,
    passes: u64,
    optimizer: Option<StoredOptimizer>,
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
        check_free_memory(TEXT_COPIES * state.metadata_bytes() + 4 * state.description_bytes())?;
        let (origin, metadata) = (state.origin.as_deref().cloned(), state.metadata.clone());
        let labels = state.labels.clone();
        let overwritten = state.base_values.keys().cloned().collect();
        let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
        let extent = optimizer.and_then(optim::State::extent);
        ensure!(
            serves(extent, graph),
            State,
            "the optimizer's state does not match this model's parameters"
        );
        let description = Description {
            format: FORMAT,
            dtype: graph.dtype(),
            precision: graph.precision(),
            loss_scale,
            loss_settings,
            origin,
            overwritten,
            metadata,
            labels,
            nodes: graph.stored_nodes(),
            outputs: graph.chosen_outputs().to_vec(),
            names: graph.given_names().clone(),
            frozen: graph
                .parameters()
                .iter()
                .filter(|parameter| parameter.frozen)
                .map(|parameter| parameter.name.clone())
                .collect(),
            quantized: graph
                .parameters()
                .iter()
                .filter_map(|own| Some((own.name.clone(), own.quantized?)))
                .collect(),
            seed,
            passes,
            adapters: graph
                .adapters()
                .map(|(own, adapter)| (own.name.clone(), adapter.settings))
                .collect(),
            losses: graph.losses.clone(),
            optimizer: optimizer.map(optim::State::stored),
        };
        let text = to_text(&description)?;
        let (weights, mut entries) = (&memory.storage.weights, Vec::new());
        let entry = |(name, tensor)| Entry::of(&self.device, name, tensor);
        for (index, parameter) in graph.parameters().iter().enumerate() {
            let (name, values) = (parameter.name.clone(), weights.values(index));
            entries.push(match parameter.quantized_in(values) {
                Some(weight) => Entry::of_blocks(&self.device, name, weight),
                None => entry((name, values.clone())),
            });
            let master = optimizer.and(weights.master(index));
            entries.extend(master.map(|own| entry((master_entry(&parameter.name), own.clone()))));
        }
        for (index, (node, _)) in graph.constants().enumerate() {
            entries.push(entry((constant_entry(node), weights.constant(index).clone())));
        }
        entries.extend(optimizer.into_iter().flat_map(optimizer_entries).map(entry));
        let target = replace::target_of(path);
        safetensors::save(&target, (KEY, text), entries).within(path.display())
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
            let format = description.format;
            let mut state = read_model(device, &file, description)?;
            let optimizer = stored_optimizer
                .map(|stored| read_optimizer(device, &file, format, stored, &mut state))
                .transpose()?;
            Ok((Self::with_state(Arc::clone(device), state), optimizer))
        };
        load().within(path.display())
    }
}

#[derive(Serialize, Deserialize)]
struct OptimizerDescription {
    format: u64,
    optimizer: Option<StoredOptimizer>,
}

pub fn save_optimizer(optimizer: &Optimizer, path: &Path) -> Result {
    optimizer.device.synchronize()?;
    optimizer.state.take(|state| {
        state.settle()?;
        let description = OptimizerDescription { format: FORMAT, optimizer: Some(state.stored()) };
        let entries =
            optimizer_entries(state).map(|(name, own)| Entry::of(&optimizer.device, name, own));
        let metadata = (OPTIMIZER_KEY, to_text(&description)?);
        safetensors::save(&replace::target_of(path), metadata, entries.collect())
            .within(path.display())
    })
}

/// From a file of its own, or from a model's checkpoint.
pub fn load_optimizer(device: &Arc<Device>, path: &Path) -> Result<Optimizer> {
    let load = || {
        let file = Reader::open(path)?;
        let text = file
            .metadata(OPTIMIZER_KEY)
            .or(file.metadata(KEY))
            .ok_or_else(|| error!(Format, "the file is safetensors, but describes no optimizer"))?;
        let OptimizerDescription { format, optimizer } = parse(text)?;
        let stored =
            optimizer.ok_or_else(|| error!(NotFound, "the checkpoint has no optimizer"))?;
        ensure!(
            format > 1,
            Unsupported,
            "the checkpoint has format 1, whose optimizer only px_model_load can read"
        );
        let optimizer = Optimizer::new(Arc::clone(device), stored.settings).map_err(as_damage)?;
        optimizer.state.take(|state| {
            state.restore(stored)?;
            read_entries(device, &file, optimizer_entries(state))
        })?;
        Ok(optimizer)
    };
    load().within(path.display())
}

fn to_text(description: &impl Serialize) -> Result<String> {
    let text = serde_json::to_string(description).map_err(|cause| error!(Internal, "{cause}"))?;
    json::check_limits(DESCRIPTION, text.as_bytes())
        .map_err(|error| error.with_kind(ErrorKind::Unsupported))?;
    Ok(text)
}

fn describe(file: &Reader) -> Result<Description> {
    ensure!(
        file.metadata(OPTIMIZER_KEY).is_none(),
        Format,
        "the file holds only an optimizer: load it with px_optimizer_load"
    );
    let text = file.metadata(KEY).ok_or_else(|| {
        error!(Format, "the file is safetensors, but not a checkpoint: it describes no model")
    })?;
    parse(text)
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let Version { format } = json::parse(DESCRIPTION, text.as_bytes())?;
    ensure!(
        (1..=FORMAT).contains(&format),
        Unsupported,
        "the checkpoint has format {format}, but this version reads formats 1 to {FORMAT}"
    );
    json::parse(DESCRIPTION, text.as_bytes())
}

fn read_model(device: &Arc<Device>, file: &Reader, description: Description) -> Result<State> {
    let Description { dtype, seed, passes, loss_scale, loss_settings, ref outputs, .. } =
        description;
    let mut graph = Graph::new(dtype, device.kind()).map_err(as_damage)?;
    let constants = &|node, dtype, shape| file.bytes(&constant_entry(node), dtype, &shape);
    // A custom op that is not registered is not the file's fault.
    graph.add_stored(description.nodes, constants).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::Unsupported | ErrorKind::Callback => error,
        ErrorKind::OutOfMemory | ErrorKind::Io => error,
        _ => as_damage(error),
    })?;
    for (name, &node) in &description.names {
        graph.name_node(node, name).map_err(as_damage)?;
    }
    for (name, &settings) in &description.adapters {
        let attached =
            graph.parameter_index(name).and_then(|index| graph.attach_adapter(index, settings));
        attached.map_err(as_damage)?;
    }
    description.losses.check().map_err(as_damage)?;
    graph.losses = description.losses;
    let follows_last =
        if description.format == 1 { *outputs == graph.outputs() } else { outputs.is_empty() };
    graph
        .require_input()
        .and_then(|()| if follows_last { Ok(()) } else { graph.set_outputs(outputs) })
        .and_then(|()| graph.set_precision(description.precision))
        .and_then(|()| loss_settings.check())
        .map_err(as_damage)?;
    description.frozen.iter().try_for_each(|name| graph.freeze_exactly(name)).map_err(as_damage)?;
    for (name, &format) in &description.quantized {
        graph
            .parameter_index(name)
            .and_then(|index| graph.mark_quantized(index, format))
            .map_err(as_damage)?;
    }
    let bytes = graph.parameters().iter().map(|own| match own.quantized {
        Some(format) => format.row_bytes(own.range.len()),
        None => own.range.len() * dtype.size(),
    });
    let is_plausible =
        bytes.sum::<usize>() <= file.data_bytes() && passes < 1 << 62 && loss_scale.is_valid();
    ensure!(
        is_plausible,
        Format,
        "the checkpoint is damaged: its description does not match its data"
    );

    let read = |index: usize, out: &View| {
        let parameter = &graph.parameters()[index];
        match parameter.quantized_in(out) {
            Some(out) => file.read_blocks(device, &parameter.name, &out).map_err(missing_as_damage),
            None => read_entry(device, file, &parameter.name, out),
        }
    };
    let memory = Memory::filled(device, &graph, seed, &read)?;
    let origin = description.origin.map(|mut origin| {
        origin.parameters.get_or_insert(graph.parameters().len());
        Arc::new(origin)
    });
    Ok(State {
        graph,
        seed,
        passes,
        loss_scale,
        loss_settings,
        origin,
        base_values: description.overwritten.into_iter().map(|name| (name, None)).collect(),
        metadata: description.metadata,
        labels: description.labels,
        link: None,
        fit: Weak::new(),
        recomputes: false,
        fit_recomputes: false,
        memory: Some(memory),
    })
}

fn read_optimizer(
    device: &Arc<Device>,
    file: &Reader,
    format: u64,
    mut stored: StoredOptimizer,
    model: &mut State,
) -> Result<Optimizer> {
    let (graph, memory) = (&model.graph, model.memory.as_mut().expect("the model has been read"));
    ensure!(
        serves(stored.extent, graph),
        Format,
        "the checkpoint is damaged: its optimizer state does not match its parameters"
    );
    stored.held.take_if(|_| format == 1);
    let optimizer = Optimizer::new(Arc::clone(device), stored.settings).map_err(as_damage)?;
    optimizer.state.take(|state| {
        state.restore(stored)?;
        if format > 1 {
            return read_entries(device, file, optimizer_entries(state));
        }
        let is_stored = |(name, _): &(String, Tensor)| {
            !optim::VECTORS_SINCE_FORMAT_2.iter().any(|newer| name.ends_with(newer))
        };
        read_entries(device, file, optimizer_entries(state).filter(is_stored))?;
        state.migrate_format_1(graph.parameters().iter().map(|parameter| parameter.range.clone()))
    })?;
    for (index, parameter) in graph.parameters().iter().enumerate() {
        let (name, weights) = (master_entry(&parameter.name), &mut memory.storage.weights);
        if file.describe(&name).is_ok() {
            weights.make_master(device, index)?;
            weights
                .master(index)
                .map_or(Ok(()), |master| read_entry(device, file, &name, master))?;
        }
    }
    Ok(optimizer)
}

fn read_entries(
    device: &Device,
    file: &Reader,
    mut entries: impl Iterator<Item = (String, Tensor)>,
) -> Result {
    entries.try_for_each(|(name, tensor)| read_entry(device, file, &name, &tensor))
}

fn read_entry(device: &Device, file: &Reader, name: &str, out: &View) -> Result {
    file.read(device, name, out).map_err(missing_as_damage)
}

fn missing_as_damage(error: crate::base::Error) -> crate::base::Error {
    if error.kind() == ErrorKind::NotFound { as_damage(error) } else { error }
}

fn as_damage(error: crate::base::Error) -> crate::base::Error {
    error.with_kind(ErrorKind::Format).within("the checkpoint is damaged")
}

fn serves(extent: Option<Extent>, graph: &Graph) -> bool {
    extent.is_none_or(|extent| {
        extent == Extent { dtype: graph.dtype(), count: graph.parameter_count() }
    })
}

fn constant_entry(node: NodeId) -> String {
    format!("constant/{node}")
}

/// A weight's master copy is only stored along with an optimizer.
fn master_entry(parameter: &str) -> String {
    format!("optimizer/master/{parameter}")
}

fn optimizer_entries(optimizer: &optim::State) -> impl Iterator<Item = (String, Tensor)> + use<> {
    optimizer.vectors().into_iter().map(|(name, tensor)| (format!("optimizer/{name}"), tensor))
}
