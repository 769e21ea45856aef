//! The files of options in a model's folder. A model keeps them, so that it can be saved as a folder again.

use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::labels;
use crate::base::{Context, Dtype, ErrorKind, Result, ensure, error};
use crate::io::{failure, folder};
use crate::nn::{Architecture, Config, Head, Json, Pictures, SentencePooling, Surroundings, timm};

pub const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
pub const PREPROCESSOR_CONFIG: &str = "preprocessor_config.json";
const MODULES: &str = "modules.json";
const POOLING: &str = "1_Pooling";
const SENTENCE_CONFIGS: [&str; 2] =
    ["sentence_bert_config.json", "config_sentence_transformers.json"];

/// Checkpoints store it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Origin {
    pub config: Json,
    generation_config: Option<Json>,
    /// How many of the model's parameters the options describe. Format 1 lacks it, and has no others.
    #[serde(default)]
    pub parameters: Option<usize>,
    #[serde(default)]
    preprocessor_config: Option<Json>,
    #[serde(default)]
    sentences: Option<Sentences>,
    /// The parameters of a new head, which an adapter trains and stores in full.
    #[serde(default)]
    pub replaced: Vec<String>,
}

/// What sentence-transformers adds to a folder.
#[derive(Clone, Serialize, Deserialize)]
struct Sentences {
    pooling: Json,
    normalizes: bool,
    /// See [`SENTENCE_CONFIGS`].
    configs: [Option<Json>; 2],
}

/// An entry of modules.json.
#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

fn read_if_present(folder: &Path, name: &str) -> Result<Option<Json>> {
    folder.join(name).exists().then(|| folder::read_json(folder, name)).transpose()
}

impl Origin {
    pub fn new(config: Json) -> Self {
        Self { config, ..Self::default() }
    }

    /// For an embedding model that has no folder. `mode` is a `pooling_mode` of sentence-transformers.
    pub fn set_pooling(&mut self, mode: &str, normalizes: bool) {
        let pooling = Json::from_iter([
            ("word_embedding_dimension".into(), self.config["hidden_size"].clone()),
            ("pooling_mode".into(), mode.into()),
        ]);
        self.sentences = Some(Sentences { pooling, normalizes, configs: [None, None] });
    }

    pub fn embeds_texts(&self) -> bool {
        self.sentences.is_some()
    }

    /// Unless `classes` is 0, the options are rewritten for a new head.
    pub fn read(folder: &Path, classes: usize, for_tokens: bool) -> Result<Self> {
        let mut origin = Self::new(folder::read_json(folder, CONFIG)?);
        origin.generation_config = read_if_present(folder, GENERATION_CONFIG)?;
        let path = folder.join(CONFIG);
        if classes > 0 {
            origin.replace_head(classes, for_tokens).within(path.display())?;
        }
        origin.end_tokens().within(folder.display())?;
        let architecture = origin.architecture().within(path.display())?;
        match &architecture.encoder {
            Some(encoder) if encoder.takes_images => {
                origin.preprocessor_config = read_if_present(folder, PREPROCESSOR_CONFIG)?;
            }
            Some(encoder) if encoder.head_in(&origin.config) == Head::None => {
                origin.sentences = Sentences::read(folder, false)?;
            }
            None if architecture.transformers.is_some() => {
                origin.sentences = Sentences::read(folder, true)?;
                ensure!(
                    origin.sentences.is_none() || architecture.family.is_some(),
                    Unsupported,
                    "{}: the pooling of sentence-transformers is not implemented for {}",
                    folder.join(MODULES).display(),
                    architecture.name
                );
            }
            _ => {}
        }
        Ok(origin)
    }

    pub fn architecture(&self) -> Result<&'static Architecture> {
        Architecture::of(&mut Config::new(self.config.clone()))
    }

    fn replace_head(&mut self, classes: usize, for_tokens: bool) -> Result {
        // The head that the folder names is dropped, so it need not be one that is implemented.
        let named = self.config.remove("architectures");
        let architecture = self.architecture()?;
        self.config.extend(named.map(|classes| ("architectures".to_owned(), classes)));
        if let Some(encoder) = &architecture.encoder {
            return encoder.set_classes(&mut self.config, classes, for_tokens);
        }
        ensure!(
            architecture.transformers.is_none(),
            Argument,
            "classes is {classes}, but the head of {} predicts tokens",
            architecture.name
        );
        ensure!(
            !for_tokens,
            Argument,
            "PX_PRETRAINED_CLASSIFY_TOKENS is set, but the model takes images"
        );
        timm::set_classes(&mut self.config, classes);
        Ok(())
    }

    /// A preprocessor that cannot be followed does not keep the model from loading.
    pub fn surroundings(&self, has_pooler: bool) -> Result<Surroundings> {
        let pictures = self.preprocessor_config.as_ref().and_then(|_| self.pictures().ok());
        let sentences = self.sentences.as_ref().map(|own| {
            let general = Config::new(own.configs[1].clone().unwrap_or_default());
            SentencePooling::read(Config::new(own.pooling.clone()), general, own.normalizes)
                .within("the pooling of sentence-transformers")
        });
        Ok(Surroundings {
            has_pooler,
            picture_size: pictures.map(|own| [own.shape[1], own.shape[2]]),
            sentences: sentences.transpose()?,
        })
    }

    pub fn describes_pictures(&self) -> bool {
        self.preprocessor_config.is_some() || self.config.contains_key("architecture")
    }

    pub fn pictures(&self) -> Result<Pictures> {
        let Some(options) = &self.preprocessor_config else {
            return Pictures::of_timm(&mut Config::new(self.config.clone()));
        };
        let model_type = self.config.get("model_type").and_then(Value::as_str).unwrap_or_default();
        Pictures::of_transformers(&mut Config::new(options.clone()), model_type)
            .within(PREPROCESSOR_CONFIG)
    }

    /// If the folder had none, transformers takes the tokens from the model's options.
    fn generation_options(&self) -> Json {
        self.generation_config.clone().unwrap_or_else(|| {
            let ids = ["bos_token_id", "eos_token_id", "pad_token_id"].into_iter();
            ids.filter_map(|name| Some((name.to_owned(), self.config.get(name)?.clone()))).collect()
        })
    }

    /// Writes the files into `staging`, from where they will move to `folder`.
    pub fn write(&self, dtype: Dtype, labels: &[String], [staging, folder]: [&Path; 2]) -> Result {
        let (architecture, mut config) = (self.architecture()?, self.config.clone());
        let class = match (&architecture.transformers, &architecture.encoder) {
            (Some(own), _) => Some(own.classes[usize::from(self.embeds_texts())].to_owned()),
            (_, encoder) => encoder.as_ref().map(|own| own.class_with(own.head_in(&config))),
        };
        labels::store(labels, &mut config, class.is_some());
        if let Some(class) = class {
            config.insert("architectures".into(), vec![class].into());
            // Older versions of transformers read the second.
            config
                .extend(["dtype", "torch_dtype"].map(|key| (key.into(), torch_name(dtype).into())));
        }
        if architecture.transformers.is_some() && !self.embeds_texts() {
            folder::write_json(&staging.join(GENERATION_CONFIG), &self.generation_options())?;
        }
        if let Some(options) = &self.preprocessor_config {
            folder::write_json(&staging.join(PREPROCESSOR_CONFIG), options)?;
        }
        folder::write_json(&staging.join(CONFIG), &config)?;
        self.sentences.iter().try_for_each(|own| own.write(staging, folder))
    }

    /// The files of an earlier model that would change what this one computes.
    pub fn replaced_files() -> Vec<OsString> {
        [MODULES, GENERATION_CONFIG]
            .into_iter()
            .chain(SENTENCE_CONFIGS)
            .map(OsString::from)
            .collect()
    }

    /// As in transformers, the generation's options replace the model's.
    pub fn end_tokens(&self) -> Result<Vec<i32>> {
        let ids = match self.generation_config.as_ref().unwrap_or(&self.config).get("eos_token_id")
        {
            None | Some(Value::Null) => &[],
            Some(Value::Array(ids)) => &ids[..],
            Some(id) => std::slice::from_ref(id),
        };
        let read = |id: &Value| {
            id.as_i64()
                .and_then(|id| id.try_into().ok())
                .ok_or_else(|| error!(Format, "eos_token_id contains {id}, expected a token id"))
        };
        ids.iter().map(read).collect()
    }
}

impl Sentences {
    /// A language model without a Pooling module, such as a reranker, keeps its logits.
    fn read(folder: &Path, has_logits: bool) -> Result<Option<Self>> {
        if !folder.join(MODULES).exists() {
            return Ok(None);
        }
        let modules: Vec<Module> = folder::read_json(folder, MODULES)?;
        let classes: Vec<_> =
            modules.iter().filter_map(|own| own.class.rsplit('.').next()).collect();
        let normalizes = match classes[..] {
            ["Transformer"] => return Ok(None),
            _ if has_logits && !classes.contains(&"Pooling") => return Ok(None),
            ["Transformer", "Pooling"] => false,
            ["Transformer", "Pooling", "Normalize"] => true,
            _ => {
                return Err(error!(
                    Unsupported,
                    "{}: the modules are {classes:?}, but only a Transformer, its Pooling and Normalize are implemented",
                    folder.join(MODULES).display()
                ));
            }
        };
        let [first, second] = SENTENCE_CONFIGS.map(|name| read_if_present(folder, name));
        let configs = [first?, second?];
        let modalities = configs[0].as_ref().and_then(|own| own.get("modality_config"));
        ensure!(
            modalities.is_none_or(|own| own.get("message").is_none()),
            Unsupported,
            "{}: modality_config passes each text through the chat template, which is not implemented",
            folder.join(SENTENCE_CONFIGS[0]).display()
        );
        let pooling = folder::read_json(folder, &format!("{}/{CONFIG}", modules[1].path))?;
        Ok(Some(Self { pooling, normalizes, configs }))
    }

    /// Only files directly in the folder are replaced together, so this one goes straight to its place,
    /// whose name is returned. Another pooling is left alone, because the old model needs it until then.
    fn write_pooling(&self, folder: &Path) -> Result<String> {
        let (mut name, mut number) = (POOLING.to_owned(), 1);
        while folder.join(&name).join(CONFIG).try_exists().map_err(failure)? {
            match folder::read_json::<Json>(folder, &format!("{name}/{CONFIG}")) {
                Ok(own) if own == self.pooling => return Ok(name),
                Err(error) if error.kind() != ErrorKind::Format => return Err(error),
                _ => number += 1,
            }
            name = format!("{POOLING}_{number}");
        }
        let inner = folder.join(&name);
        std::fs::create_dir_all(&inner).map_err(failure).within(&name)?;
        folder::write_json(&inner.join(CONFIG), &self.pooling).map(|()| name)
    }

    fn write(&self, staging: &Path, folder: &Path) -> Result {
        let pooling = self.write_pooling(folder)?;
        let modules = [("", "Transformer"), (&*pooling, "Pooling"), ("2_Normalize", "Normalize")];
        let modules = modules[..2 + usize::from(self.normalizes)].iter().enumerate();
        let modules = modules.map(|(index, (path, class))| {
            let class = format!("sentence_transformers.models.{class}");
            json!({"idx": index, "name": index.to_string(), "path": path, "type": class})
        });
        folder::write_json(&staging.join(MODULES), &Value::from_iter(modules))?;
        for (name, config) in SENTENCE_CONFIGS.iter().zip(&self.configs) {
            config.iter().try_for_each(|config| folder::write_json(&staging.join(name), config))?;
        }
        Ok(())
    }
}

fn torch_name(dtype: Dtype) -> &'static str {
    match dtype {
        Dtype::F64 => "float64",
        Dtype::F16 => "float16",
        Dtype::Bf16 => "bfloat16",
        _ => "float32",
    }
}
