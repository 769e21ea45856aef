//! Adapters in the folder format of peft: adapter_config.json and adapter_model.safetensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Model, Needs, State};
use crate::base::{Context, Dims, Dtype, ErrorKind, Result, ensure, error};
use crate::device::Device;
use crate::graph::{AdapterSettings, FACTOR_ENDINGS, Graph, Parameter, Source};
use crate::io::folder;
use crate::io::replace_together::replace_together;
use crate::io::safetensors::{self, Entry, Reader};
use crate::memory::{Tensor, View};
use crate::nn::{Architecture, Config, Head, Json};
use crate::ops::elementwise::Cast;

pub(super) const CONFIG: &str = "adapter_config.json";
const WEIGHTS: &str = "adapter_model.safetensors";
/// What peft puts before the name of every parameter.
const PREFIX: &str = "base_model.model.";
/// The options with which an adapter computes something else than plain LoRA.
const VARIANTS: &str = "use_dora use_qalora lora_bias layer_replication target_parameters \
    trainable_token_indices alora_invocation_tokens arrow_config use_bdlora kasa_config \
    velora_config monteclora_config";
/// The initializations that leave the base weights alone. The others subtract the adapter's start from them.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];

/// The base model's values of the parameters that a loaded adapter has overwritten, by name. They come
/// back when another adapter is loaded. A checkpoint keeps only the names.
pub(super) type BaseValues = BTreeMap<String, Option<Tensor>>;

impl Model {
    pub fn save_adapter(&self, folder: &Path) -> Result {
        self.device.synchronize()?;
        self.take(|state| {
            state.require_adapter()?;
            let (naming, device) = (Naming::of(state)?, &*self.device);
            let (whole, mut modules) = state.saved_whole();
            // peft keeps a head of its own, so a tied table is stored under both names.
            let tied = naming.tied_head(&state.graph);
            let tied = tied.filter(|(_, table)| whole.contains(table));
            modules.extend(tied.and_then(|(head, _)| module_of(head)).map(str::to_owned));
            let mut config = state.adapter_config(naming, &modules);
            if tied.is_some() {
                config["ensure_weight_tying"] = true.into();
            }
            let (graph, memory) = state.ready(&self.device, Needs::Parameters)?;
            let weights = &memory.storage.weights;
            let parameters = graph.parameters().iter().enumerate();
            let saved = parameters.filter(|(index, own)| own.is_factor || whole.contains(index));
            let saved = saved.map(|(index, own)| (naming.module(&stored_name(graph, own)), index));
            let head = tied.map(|(head, table)| ([PREFIX, head].concat(), table));
            let entries = saved.chain(head).map(|(name, index)| {
                let parameter = &graph.parameters()[index];
                let dtype = parameter.quantized.map_or(graph.dtype(), |_| Dtype::F32);
                Entry::made_by(device, name, (dtype, naming.stored_shape(parameter)), move || {
                    let values = weights.floats(device, graph, index)?;
                    Ok(values.map(|view| naming.as_stored(parameter, view)))
                })
            });
            let write = |staging: &Path| {
                let metadata = ("format", "pt".to_owned());
                safetensors::save(&staging.join(WEIGHTS), metadata, entries.collect())
                    .within(WEIGHTS)?;
                folder::write_json(&staging.join(CONFIG), &config)
            };
            replace_together(folder, CONFIG, write, || Ok(Vec::new()))
        })
    }

    pub fn load_adapter(&self, folder: &Path) -> Result {
        ensure!(
            !folder.is_file(),
            Format,
            "{}: this is a file, expected a folder with {CONFIG} and {WEIGHTS}",
            folder.display()
        );
        let options = Options::read(folder::read_json(folder, CONFIG)?);
        let options = options.within(folder.join(CONFIG).display())?;
        ensure!(
            folder.join(WEIGHTS).exists() || !folder.join("adapter_model.bin").exists(),
            NotFound,
            "{}: adapter_model.bin is a pickle, which is not read: save the adapter as safetensors",
            folder.display()
        );
        let path = folder::file_in(folder, WEIGHTS)?;
        let file = Reader::open(&path).within(path.display())?;
        self.change(|state| self.read_adapter(state, &file, &options).within(path.display()))
    }

    /// Everything is read into drafts first, so that a file which fails halfway changes nothing.
    fn read_adapter(&self, state: &mut State, file: &Reader, options: &Options) -> Result {
        let (naming, mut graph) = (Naming::of(state)?, state.graph_for_adapters()?);
        let entries = match_entries(&self.device, &mut graph, naming, file, options)?;
        let read = |(&index, name): (&usize, &String)| {
            let parameter = &graph.parameters()[index];
            naming.read(&self.device, &graph, parameter, (file, name)).map(|draft| (index, draft))
        };
        let mut drafts = entries.iter().map(read).collect::<Result<BTreeMap<_, _>>>()?;
        let known = state.graph.parameters().len();
        let (earlier, mut whole) = (state.base_values.clone(), state.new_head().to_vec());
        let memory = state.ready(&self.device, Needs::Parameters)?.1;

        let mut base_values = BaseValues::new();
        for (index, parameter @ Parameter { name, is_factor, .. }) in
            graph.parameters().iter().enumerate()
        {
            let base = match (drafts.contains_key(&index) && !is_factor, earlier.get(name)) {
                (true, Some(base)) => base.clone(),
                (true, None) => {
                    Some(copy_to(&self.device, &self.device, memory.storage.weights.values(index))?)
                }
                (false, Some(base)) => {
                    let lost = || {
                        error!(
                            State,
                            "the previous adapter has overwritten {name:?}, which this one does not \
                             set, and the base model's values are lost: load the model again"
                        )
                    };
                    // The model may have been quantized since.
                    let base = base.clone().ok_or_else(lost)?;
                    drafts.insert(index, in_stored_form(&self.device, parameter, base)?);
                    continue;
                }
                (false, None) => continue,
            };
            whole.push(name.clone());
            base_values.insert(name.clone(), base);
        }
        graph.train_only_adapters(&whole)?;
        let fill =
            &|index: usize, &dst: &View| self.device.run(Cast { src: drafts[&index].view(), dst });
        if !memory.storage.weights.covers(&graph) {
            memory.extend(&self.device, &graph, Source { adopt: &|_| Ok(None), fill })?;
        }
        memory.note_change();
        let weights = &memory.storage.weights;
        let copied =
            drafts.range(..known).try_for_each(|(&index, _)| fill(index, weights.values(index)));
        state.replace_graph(graph);
        state.base_values = base_values;
        copied
    }
}

pub(super) fn copy_to(device: &Device, source: &Device, values: &Tensor) -> Result<Tensor> {
    let copy = device.tensor(values.dtype(), *values.shape())?;
    device.copy_from(source, values, &copy).map(|()| copy)
}

/// Gives the graph the file's adapters, and returns the entry for each parameter that the file sets.
fn match_entries(
    device: &Arc<Device>,
    graph: &mut Graph,
    naming: Naming,
    file: &Reader,
    options: &Options,
) -> Result<BTreeMap<usize, String>> {
    let (dense, mut entries) = (graph.dense_weights(), BTreeMap::new());
    // The stored names of A and B, by the index of the weight that they adapt.
    let mut factors = BTreeMap::<usize, [Option<String>; 2]>::new();
    let (tied, mut stored_head) = (naming.tied_head(graph), None);
    for stored in file.names() {
        let name = without_prefix(&stored).replace(".base_layer.", ".");
        ensure!(
            !name.contains(".lora_embedding_"),
            Unsupported,
            "{stored:?} adapts an embedding, but LoRA is only implemented for dense layers"
        );
        let factor =
            (0..2).find_map(|which| Some((which, name.strip_suffix(FACTOR_ENDINGS[which])?)));
        if tied.is_some_and(|(head, _)| head == name) {
            stored_head = Some(stored);
            continue;
        }
        let Some((which, layer)) = factor else {
            let index = naming.find(graph, &name).ok_or_else(|| {
                let advice = match naming.0.is_some_and(|own| own.transformers.is_none()) {
                    true => "; if it is part of a head, load the model with that many classes",
                    false => "",
                };
                error!(NotFound, "the model has no parameter for {stored:?}{advice}")
            })?;
            entries.insert(index, stored);
            continue;
        };
        ensure!(
            tied.is_none_or(|(head, _)| module_of(head) != Some(layer)),
            Unsupported,
            "{layer:?} cannot be adapted, because the head is tied to the token embeddings"
        );
        let weight =
            naming.find(graph, &format!("{layer}.weight")).or_else(|| naming.find(graph, layer));
        let weight = weight.filter(|index| dense.contains(index)).ok_or_else(|| {
            error!(NotFound, "the model has no dense layer {layer:?} that can be adapted")
        })?;
        factors.entry(weight).or_default()[which] = Some(stored);
    }
    ensure!(!factors.is_empty(), Format, "the file contains no LoRA weights (lora_A and lora_B)");
    let stays_tied = match (stored_head, tied.and_then(|(_, table)| entries.get(&table))) {
        (Some(head), Some(table)) => {
            file.equals_as(device.host(), graph.dtype(), &head, (file, table))?
        }
        (head, table) => head.is_none() && table.is_none(),
    };
    ensure!(
        stays_tied,
        Unsupported,
        "the model's head is tied to the token embeddings, but the adapter gives the two different \
         values; train it with ensure_weight_tying, or merge it with peft"
    );

    let present = graph.adapters().count();
    let other = || {
        error!(
            State,
            "the model already has an adapter with other layers or ranks: merge it, or load the model again"
        )
    };
    if present > 0 && present != factors.len() {
        return Err(other());
    }
    for (weight, names) in factors {
        let parameter = &graph.parameters()[weight];
        let layer = parameter.layer();
        let [Some(a), Some(b)] = names else {
            return Err(error!(Format, "the layer {layer:?} has only one of lora_A and lora_B"));
        };
        let shape = file.describe(&a)?.1;
        ensure!(
            shape.len() == 2 && shape.count() > 0,
            Shape,
            "{a:?} has shape {shape}, expected a matrix"
        );
        let stored_layer = without_prefix(&a).trim_end_matches(FACTOR_ENDINGS[0]);
        let (rank, settings) = (shape[0], options.settings(stored_layer, shape[0]));
        match parameter.adapter {
            Some(own) if own.rank == rank => graph.attach_adapter(weight, settings),
            None if present == 0 => graph.add_adapter(weight, rank, settings),
            _ => return Err(other()),
        }
        .map_err(|error| match error.kind() {
            ErrorKind::Argument => error.with_kind(ErrorKind::Format),
            _ => error,
        })?;
        let adapter = graph.parameters()[weight].adapter.expect("it was just attached");
        entries.extend(adapter.factors.into_iter().zip([a, b]));
    }
    Ok(entries)
}

fn without_prefix(stored: &str) -> &str {
    stored.strip_prefix(PREFIX).unwrap_or(stored)
}

/// What adapter_config.json says beyond the names and shapes of the weights.
struct Options {
    alpha: f64,
    /// The endings of names whose layers have another alpha, or whole names after a `^`. The first that
    /// matches counts.
    alphas: Vec<(String, f64)>,
    dropout: f64,
    /// Whether the scale is alpha over the square root of the rank.
    is_rank_stabilized: bool,
}

impl Options {
    fn read(json: Json) -> Result<Self> {
        let mut config = Config::new(json);
        if let Some(kind) = config.text("peft_type")?.filter(|kind| kind != "LORA") {
            return Err(config.not_implemented("peft_type", format_args!("{kind:?}")));
        }
        config.refuse(|name| VARIANTS.split_whitespace().any(|variant| variant == name))?;
        let start = config.peek("init_lora_weights").and_then(Value::as_str);
        let changes_base =
            |start: &&str| !PLAIN_STARTS.iter().any(|own| start.eq_ignore_ascii_case(own));
        if let Some(start) = start.filter(changes_base) {
            return Err(config.not_implemented("init_lora_weights", format_args!("{start:?}")));
        }
        let patterns =
            config.peek("alpha_pattern").and_then(Value::as_object).into_iter().flatten();
        let alphas = patterns.map(|(pattern, alpha)| {
            let ending = pattern.replace("\\.", ".");
            let is_letter = |own: char| own.is_alphanumeric() || "._-".contains(own);
            let is_plain = ending.strip_prefix('^').unwrap_or(&ending).chars().all(is_letter);
            let unsupported =
                || config.not_implemented("alpha_pattern", format_args!("{pattern:?}: {alpha}"));
            alpha.as_f64().filter(|_| is_plain).map(|alpha| (ending, alpha)).ok_or_else(unsupported)
        });
        Ok(Self {
            alphas: alphas.collect::<Result<_>>()?,
            alpha: config.positive("lora_alpha", Some(8.0))?,
            dropout: config.dropout("lora_dropout", 0.0)?,
            is_rank_stabilized: config.flag("use_rslora", false)?,
        })
    }

    /// `layer` is the name in the file, which is the one that peft has matched the patterns against.
    fn settings(&self, layer: &str, rank: usize) -> AdapterSettings {
        let own = self.alphas.iter().find(|(ending, _)| {
            ending.strip_prefix('^') == Some(layer) || ends_with_parts(layer, ending)
        });
        let factor = if self.is_rank_stabilized { (rank as f64).sqrt() } else { 1.0 };
        AdapterSettings {
            alpha: own.map_or(self.alpha, |own| own.1) * factor,
            dropout: self.dropout,
        }
    }
}

/// How transformers names and stores the model's parameters, if it came from a folder.
#[derive(Clone, Copy)]
pub(super) struct Naming(Option<&'static Architecture>);

impl Naming {
    pub fn of(state: &State) -> Result<Self> {
        state.origin.as_ref().map(|origin| origin.architecture()).transpose().map(Self)
    }

    pub fn module(self, name: &str) -> String {
        self.0.map_or_else(|| name.to_owned(), |own| own.module_name(name))
    }

    /// An adapter also fits the same model with another head, whose names have another prefix.
    fn find(self, graph: &Graph, name: &str) -> Option<usize> {
        let other = self.0.and_then(|own| own.other_name(name));
        let is_named = |own: &str| own == name || Some(own) == other.as_deref();
        let matches = |own: &Parameter| {
            own.alias.iter().chain([&own.name]).any(|own| is_named(own))
                || is_named(&self.module(&own.name))
        };
        graph.parameters().iter().position(|own| !own.is_factor && matches(own))
    }

    /// The name of the head's weight and the index of the token embeddings, if the two are tied.
    fn tied_head(self, graph: &Graph) -> Option<(&'static str, usize)> {
        let [head, table] = self.0?.tied_head(graph)?;
        Some((head, graph.parameter_index(table).ok()?))
    }

    fn is_transposed(self, parameter: &Parameter) -> bool {
        parameter.shape.len() == 2 && self.0.is_some_and(|own| own.is_transposed(&parameter.name))
    }

    fn stored_shape(self, parameter: &Parameter) -> Dims {
        let shape = parameter.shape;
        if self.is_transposed(parameter) { [shape[1], shape[0]].into() } else { shape }
    }

    fn as_stored(self, parameter: &Parameter, view: &View) -> View {
        if self.is_transposed(parameter) { view.transposed() } else { *view }
    }

    /// Reads an entry into new memory of the form that the parameter has in the store.
    fn read(
        self,
        device: &Arc<Device>,
        graph: &Graph,
        parameter: &Parameter,
        (file, name): (&Reader, &str),
    ) -> Result<Tensor> {
        let ((dtype, shape), expected) = (file.describe(name)?, self.stored_shape(parameter));
        ensure!(
            shape == expected,
            Shape,
            "{name:?} has shape {shape}, but the model needs {expected}"
        );
        ensure!(
            dtype.is_float(),
            Dtype,
            "{name:?} has dtype {dtype}, expected a floating-point dtype"
        );
        let dtype = parameter.quantized.map_or(graph.dtype(), |_| Dtype::F32);
        let floats = device.tensor(dtype, parameter.shape)?;
        file.convert(device, name, &self.as_stored(parameter, &floats), false).within(name)?;
        in_stored_form(device, parameter, floats).within(name)
    }
}

/// Quantizes floats for a parameter that is quantized.
fn in_stored_form(device: &Arc<Device>, parameter: &Parameter, values: Tensor) -> Result<Tensor> {
    let Some((format, matrix)) = parameter.quantized_matrix().filter(|_| values.dtype().is_float())
    else {
        return Ok(values);
    };
    let draft = device.tensor(Dtype::U8, [format.bytes(matrix)?])?;
    let blocks = parameter.quantized_in(&draft).expect("the parameter is quantized");
    device.quantize_matrix(&values, &blocks).map(|()| draft)
}

fn module_of(name: &str) -> Option<&str> {
    name.strip_suffix(".weight").or(name.strip_suffix(".bias"))
}

fn is_within(name: &str, module: &str) -> bool {
    name.strip_prefix(module).is_some_and(|rest| rest.starts_with('.'))
}

/// peft wraps an adapted layer, whose own parameters then belong to its `base_layer`.
fn stored_name(graph: &Graph, parameter: &Parameter) -> String {
    let name = &parameter.name;
    let is_adapted = |module: &&str| graph.adapters().any(|(weight, _)| weight.layer() == *module);
    match module_of(name).filter(is_adapted) {
        Some(module) => format!("{PREFIX}{module}.base_layer{}", &name[module.len()..]),
        None => format!("{PREFIX}{name}"),
    }
}

impl State {
    /// The parameters that are stored whole beside the adapters, and peft's `modules_to_save` for them.
    fn saved_whole(&self) -> (BTreeSet<usize>, BTreeSet<String>) {
        let all = || self.graph.parameters().iter().enumerate().filter(|(_, own)| !own.is_factor);
        let own_layers = self.adapter_layers();
        let changed = || all().filter(|(_, own)| !own.frozen || own_layers.contains(&own.name));
        let has_adapter = |module: &&str| {
            self.graph.adapters().any(|(weight, _)| weight.name.contains(&format!("{module}.")))
        };
        let modules = changed().filter_map(|(_, own)| {
            // For a classifier of texts, peft wraps the whole head in any case.
            let head =
                Some("classifier").filter(|head| is_within(&own.name, head) && !has_adapter(head));
            head.or(module_of(&own.name).filter(|module| !has_adapter(module)))
        });
        let modules: BTreeSet<_> = modules.map(str::to_owned).collect();
        // peft expects all parameters of every module whose name ends like one of those.
        let is_expected =
            |name: &str| modules.iter().any(|module| name.contains(&format!("{module}.")));
        let whole = changed().chain(all().filter(|(_, own)| is_expected(&own.name)));
        (whole.map(|(index, _)| index).collect(), modules)
    }

    fn adapter_config(&self, naming: Naming, modules: &BTreeSet<String>) -> Value {
        let named: Vec<_> = self
            .graph
            .adapters()
            .map(|(weight, own)| (naming.module(weight.layer()), own))
            .collect();
        let adapters = || named.iter().map(|(layer, adapter)| (layer.as_str(), adapter));
        let modules: BTreeSet<_> = modules.iter().map(|module| naming.module(module)).collect();
        let (_, first) = adapters().next().expect("the model has an adapter");
        // The last parts of the names serve as targets, unless they would select further layers.
        let endings: BTreeSet<_> =
            adapters().filter_map(|(layer, _)| layer.rsplit('.').next()).collect();
        let mut plain =
            self.graph.parameters().iter().filter(|own| own.adapter.is_none() && !own.is_factor);
        let is_ambiguous = plain.any(|own| {
            !own.name.ends_with(".bias")
                && naming.module(&own.name).split('.').any(|part| endings.contains(part))
        });
        let targets =
            if is_ambiguous { adapters().map(|(layer, _)| layer).collect() } else { endings };
        let ranks = adapters().filter(|(_, own)| own.rank != first.rank);
        let alphas = adapters().filter(|(_, own)| own.settings.alpha != first.settings.alpha);
        // A pattern also matches the longer names that end in it.
        let pattern = |layer: &str| {
            let is_ending =
                adapters().any(|(other, _)| other != layer && ends_with_parts(other, layer));
            [if is_ending { "^" } else { "" }, layer].concat()
        };
        let task =
            self.origin.as_ref().zip(naming.0).and_then(|(origin, own)| match &own.encoder {
                Some(encoder) if !encoder.takes_images && modules.contains("classifier") => {
                    Some(if encoder.head_in(&origin.config) == Head::Tokens {
                        "TOKEN_CLS"
                    } else {
                        "SEQ_CLS"
                    })
                }
                _ => (own.transformers.is_some() && !origin.embeds_texts()).then_some("CAUSAL_LM"),
            });
        json!({
            "peft_type": "LORA",
            "task_type": task,
            "target_modules": targets,
            "r": first.rank,
            "lora_alpha": number(first.settings.alpha),
            "lora_dropout": first.settings.dropout,
            "rank_pattern": Json::from_iter(ranks.map(|(layer, own)| (pattern(layer), own.rank.into()))),
            "alpha_pattern":
                Json::from_iter(alphas.map(|(layer, own)| (pattern(layer), number(own.settings.alpha)))),
            "modules_to_save": Some(modules).filter(|own| !own.is_empty()),
            "fan_in_fan_out": self.graph.adapters().any(|(weight, _)| naming.is_transposed(weight)),
            "bias": "none",
            "inference_mode": true,
        })
    }
}

/// Other readers of the format expect an integer for alpha.
fn number(value: f64) -> Value {
    if value.fract() == 0.0 && value < 1e15 { (value as u64).into() } else { value.into() }
}

/// Whether `ending` is the name, or its last parts after a dot.
pub(super) fn ends_with_parts(name: &str, ending: &str) -> bool {
    name.strip_suffix(ending).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}
