//! Models from the folders that transformers writes, and back.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use super::origin::{CONFIG, Origin};
use super::weights::read_floats;
use super::{Memory, Model, Needs, State, peft};
use crate::base::log::{Level, log};
use crate::base::{Context, Dims, Dtype, ErrorKind, Result, check_free_memory, ensure, error};
use crate::device::{Device, DeviceKind};
use crate::graph::{Graph, Parameter, Precision, Source};
use crate::io::folder::{self, Weights};
use crate::io::replace_together::replace_together;
use crate::io::safetensors::{self, Entry, Reader};
use crate::memory::View;
use crate::nn::{Architecture, Config, Json, Surroundings};
use crate::ops::quantized::Format;

/// The fields and flags of `px_pretrained_options`, which documents them.
pub struct PretrainedOptions {
    pub seed: u64,
    pub dtype: Dtype,
    pub precision: Precision,
    pub has_weights: bool,
    pub has_dropout: bool,
    pub ignores_unknown: bool,
    pub maps: bool,
    pub keeps_mapped: bool,
    /// Of a new head; 0 keeps the folder's.
    pub classes: usize,
    /// Whether that head is for each token.
    pub classifies_tokens: bool,
    pub quantization: Option<Format>,
}

impl Model {
    /// Replaces the folder's model.
    pub fn save_pretrained(&self, folder: &Path) -> Result {
        self.device.synchronize()?;
        self.take(|state| {
            let (origin, device) = (state.described_origin()?, &*self.device);
            ensure!(
                !folder.join(peft::CONFIG).is_file(),
                State,
                "{}: the folder has an {}, and that adapter would be applied to the saved model \
                 when it is loaded: save the model into another folder",
                folder.display(),
                peft::CONFIG
            );
            let architecture = origin.architecture()?;
            check_free_memory(16 * state.label_bytes())?;
            let labels = state.labels.clone();
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            let weights = &memory.storage.weights;
            let entries = graph.parameters().iter().enumerate().map(|(index, parameter)| {
                let dtype = parameter.quantized.map_or(graph.dtype(), |_| Dtype::F32);
                let kind = (dtype, stored_shape(architecture, parameter));
                Entry::made_by(device, parameter.name.clone(), kind, move || {
                    let values = weights.floats(device, graph, index)?;
                    Ok(values.map(|view| as_stored(architecture, parameter, view)))
                })
            });
            let write = |staging: &Path| {
                let (path, metadata) = (staging.join(folder::WEIGHTS), ("format", "pt".to_owned()));
                safetensors::save(&path, metadata, entries.collect()).within(folder::WEIGHTS)?;
                origin.write(graph.dtype(), &labels, [staging, folder])
            };
            // Without a model around it, a file such as pytorch_model.bin is the user's own.
            let old_files = || match folder.join(CONFIG).is_file() {
                true => Ok([folder::weight_files(folder)?, Origin::replaced_files()].concat()),
                false => Ok(Vec::new()),
            };
            replace_together(folder, CONFIG, write, old_files)
        })
    }
}

impl State {
    /// The options that describe the model, if they still do.
    pub(super) fn described_origin(&self) -> Result<Arc<Origin>> {
        let origin = self.origin.clone().ok_or_else(|| {
            error!(State, "the model did not come from a folder, so no config.json describes it")
        })?;
        self.require_no_adapter()?;
        match origin.parameters.and_then(|count| self.graph.parameters().get(count)) {
            Some(added) => Err(error!(
                State,
                "the parameter {:?} was added after loading, so no config.json describes it: \
                 save a checkpoint instead",
                added.name
            )),
            None => Ok(origin),
        }
    }
}

pub(super) fn read_folder(
    device: &Arc<Device>,
    empty: Graph,
    folder: &Path,
    options: &PretrainedOptions,
) -> Result<(Graph, Origin, Option<Memory>)> {
    folder::require_folder(folder)?;
    ensure!(
        folder.join(CONFIG).exists() || !folder.join(peft::CONFIG).exists(),
        Format,
        "{}: the folder has an adapter but no model: load the base model, and then the adapter \
         with px_model_load_adapter",
        folder.display()
    );
    let mut origin = Origin::read(folder, options.classes, options.classifies_tokens)?;
    let mut surroundings = origin.surroundings(true).within(folder.display())?;
    let build = |config: &Json, surroundings| {
        build(empty.clone(), config, surroundings, options).within(folder.join(CONFIG).display())
    };
    let (mut graph, architecture) = build(&origin.config, surroundings)?;

    let mut memory = None;
    if options.has_weights {
        let weights = Weights::open(folder)?;
        let pooler = "pooler.dense.weight";
        if graph.parameter(pooler).is_ok() && !weights.names().any(|name| name.ends_with(pooler)) {
            surroundings.has_pooler = false;
            graph = build(&origin.config, surroundings)?.0;
        }
        if has_own_head(device, &graph, architecture, &weights).within(folder.display())? {
            // transformers does the same.
            let message =
                "the stored head differs from the table of tokens, so the two are not tied";
            log(Level::Warning, format_args!("{}: {message}", folder.display()));
            origin.config.insert("tie_word_embeddings".into(), false.into());
            graph = build(&origin.config, surroundings)?.0;
        }
        let is_in_head = |name: &&String| {
            is_drawn(architecture, &weights, name, options)
                || options.classes > 0
                    && architecture.encoder.as_ref().is_some_and(|own| own.is_task_head(name))
        };
        origin.replaced =
            graph.parameters().iter().map(|own| &own.name).filter(is_in_head).cloned().collect();
        if let Some(format) = options.quantization {
            graph.mark_quantized_except(format, &origin.replaced)?;
        }
        let read = read_weights(device, &graph, architecture, &weights, options);
        memory = Some(read.within(folder.display())?);
    }
    Ok((graph, origin, memory))
}

pub(super) fn build(
    mut graph: Graph,
    json: &Json,
    surroundings: Surroundings,
    options: &PretrainedOptions,
) -> Result<(Graph, &'static Architecture)> {
    let mut config = Config::new(json.clone());
    (config.has_dropout, config.ignores_unknown) = (options.has_dropout, options.ignores_unknown);
    config.surroundings = surroundings;
    let architecture = Architecture::of(&mut config)?;
    // What a builder refuses is the file's fault here, not the caller's.
    architecture.build(&mut graph, config).map(|()| (graph, architecture)).map_err(|error| {
        match error.kind() {
            ErrorKind::Argument | ErrorKind::Shape => error.with_kind(ErrorKind::Format),
            _ => error,
        }
    })
}

/// Whether a head that the options tie to the table of tokens is stored too, with other values.
fn has_own_head(
    device: &Arc<Device>,
    graph: &Graph,
    architecture: &Architecture,
    weights: &Weights,
) -> Result<bool> {
    let tied_head = architecture.tied_head(graph);
    let Some(([head, table], file)) =
        tied_head.and_then(|names| Some((names, weights.file_of(names[0])?)))
    else {
        return Ok(false);
    };
    let table = find_entry(architecture, weights, graph.parameter(table)?, tied_head)?;
    Ok(table.1 != head && !file.equals_as(device.host(), graph.dtype(), head, table)?)
}

/// Whether a parameter belongs to a new head, and so starts from random values.
fn is_drawn(
    architecture: &Architecture,
    weights: &Weights,
    name: &str,
    options: &PretrainedOptions,
) -> bool {
    options.classes > 0
        && match &architecture.encoder {
            Some(encoder) if encoder.is_inner_head(name) => {
                stored_entry(architecture, weights, name).is_none()
            }
            _ => name.starts_with(architecture.head),
        }
}

/// Every entry is checked before any memory is taken.
fn read_weights(
    device: &Arc<Device>,
    graph: &Graph,
    architecture: &Architecture,
    weights: &Weights,
    options: &PretrainedOptions,
) -> Result<Memory> {
    let is_new = |name: &str| is_drawn(architecture, weights, name, options);
    let (tied_head, parameters) = (architecture.tied_head(graph), graph.parameters());
    let entries = parameters.iter().map(|own| {
        (!is_new(&own.name)).then(|| find_entry(architecture, weights, own, tied_head)).transpose()
    });
    let entries = entries.collect::<Result<Vec<_>>>()?;

    let used: HashSet<_> = entries.iter().flatten().map(|&(_, name)| name).collect();
    // A tied head only repeats the table, and an embedding model does not use its head.
    let head = architecture.transformers.as_ref().map(|own| own.head_weight);
    let is_expected = |name: &str| {
        let is_dropped = match &architecture.encoder {
            Some(encoder) => encoder.may_drop(name, options.classes > 0),
            None => is_new(name),
        };
        used.contains(name) || architecture.is_buffer(name) || is_dropped || head == Some(name)
    };
    if let Some(name) = weights.names().find(|name| !is_expected(name)) {
        return Err(error!(
            Format,
            "the weight {name:?} is not part of the model that {CONFIG} describes"
        ));
    }

    let adopt = &|index: usize| {
        let can_stay = options.keeps_mapped
            && device.kind() == DeviceKind::Cpu
            && parameters[index].quantized.is_none()
            && !architecture.is_transposed(&parameters[index].name);
        let entry = entries[index].filter(|_| can_stay);
        entry.map_or(Ok(None), |(file, name)| {
            file.map_privately(device, name, graph.dtype()).within(name)
        })
    };
    let fill_floats = |index: usize, out: &View| match entries[index] {
        Some((file, name)) => file
            .convert(device, name, &as_stored(architecture, &parameters[index], out), options.maps)
            .within(name),
        None => graph.initialize(device, options.seed, index, out),
    };
    let fill = &|index: usize, out: &View| {
        let parameter = &parameters[index];
        match (entries[index], parameter.quantized_in(out)) {
            (_, None) => fill_floats(index, out),
            (Some(entry), _) if !architecture.is_transposed(&parameter.name) => {
                read_floats(device, entry, parameter, out, options.maps)
            }
            (_, Some(out)) => {
                let floats = device.tensor(Dtype::F32, parameter.shape)?;
                fill_floats(index, &floats)?;
                device.quantize_matrix(&floats, &out).within(&parameter.name)
            }
        }
    };
    let mut memory = Memory::new(device, options.seed)?;
    memory.extend(device, graph, Source { adopt, fill }).map(|()| memory)
}

/// A folder of the model without a head lacks the prefix, and early folders of BERT have TensorFlow's
/// names for the parameters of a norm.
fn stored_entry<'a>(
    architecture: &Architecture,
    weights: &'a Weights,
    name: &str,
) -> Option<(&'a Reader, &'a str)> {
    let find = |name: &str| {
        let early = || {
            name.replace("LayerNorm.weight", "LayerNorm.gamma")
                .replace("LayerNorm.bias", "LayerNorm.beta")
        };
        weights.entry(name).or_else(|| weights.entry(&early()))
    };
    find(name).or_else(|| find(&architecture.other_name(name)?))
}

/// A tied table may go by either name.
fn find_entry<'a>(
    architecture: &Architecture,
    weights: &'a Weights,
    parameter: &'a Parameter,
    tied_head: Option<[&'static str; 2]>,
) -> Result<(&'a Reader, &'a str)> {
    let own = parameter.name.as_str();
    let head = tied_head.filter(|[_, table]| own == *table).map(|[head, _]| head);
    let found = stored_entry(architecture, weights, own).or_else(|| weights.entry(head?));
    let (file, name) = found.ok_or_else(|| {
        let is_head = architecture.transformers.as_ref().is_some_and(|it| it.head_weight == own);
        let cause = ": the folder has no head to predict tokens, and no pooling to embed texts";
        error!(NotFound, "the weight {own:?} is missing{}", if is_head { cause } else { "" })
    })?;
    let (dtype, shape) = file.describe(name)?;
    let expected = stored_shape(architecture, parameter);
    ensure!(
        shape == expected,
        Format,
        "the weight {name:?} has shape {shape}, but {CONFIG} implies {expected}"
    );
    ensure!(
        dtype.is_float(),
        Unsupported,
        "the weight {name:?} has dtype {dtype}, but quantized weights are only read from GGUF"
    );
    Ok((file, name))
}

fn stored_shape(architecture: &Architecture, parameter: &Parameter) -> Dims {
    match architecture.is_transposed(&parameter.name) {
        true => parameter.shape.iter().rev().copied().collect(),
        false => parameter.shape,
    }
}

fn as_stored(architecture: &Architecture, parameter: &Parameter, &view: &View) -> View {
    if view.rank() == 2 && architecture.is_transposed(&parameter.name) {
        view.transposed()
    } else {
        view
    }
}
