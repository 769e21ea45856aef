//! Opens and saves a model in any of the formats, with its tokenizer and the names of its classes.

use std::cell::OnceCell;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use pulsatrix::*;

use crate::files::{extension, folder_of};
use crate::library::{Device, Model, Tokenizer, defaults, is_float, load_text};
use crate::terminal::{note, spinner};

/// peft's files have no place for the names of the classes, so this file beside them has them.
pub const ADAPTER_LABELS: &str = "labels.txt";
/// The names that transformers and timm give to a classifier's last layer.
const HEADS: [&str; 3] = ["classifier", "classifier.out_proj", "fc"];

#[derive(Args)]
pub struct ModelArguments {
    /// A Hugging Face folder, a checkpoint, an ONNX file or a GGUF file
    #[arg(value_name = "MODEL")]
    pub path: PathBuf,
    /// A LoRA adapter to apply, as peft saves it
    #[arg(long, value_name = "DIR", help_heading = "Model")]
    pub adapter: Option<PathBuf>,
    /// The type of the weights of a folder or a GGUF file; a half type halves their memory
    #[arg(long, value_enum, help_heading = "Model")]
    dtype: Option<Dtype>,
    /// Quantize the weights of the dense layers
    #[arg(long, value_enum, ignore_case = true, value_name = "FORMAT", help_heading = "Model")]
    quantize: Option<Quantization>,
    /// A tokenizer.json or its folder [default: the model's own, or the one beside it]
    #[arg(long, value_name = "PATH", help_heading = "Model")]
    tokenizer: Option<PathBuf>,
    /// A text file with the name of one class on each line
    #[arg(long, value_name = "FILE", help_heading = "Model")]
    labels: Option<PathBuf>,
    /// The encoding of text files, such as windows-1251 [default: detected]
    #[arg(long, value_name = "NAME", help_heading = "Model")]
    pub encoding: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
#[repr(u32)]
enum Dtype {
    F32 = PX_DTYPE_F32,
    Bf16 = PX_DTYPE_BF16,
    F16 = PX_DTYPE_F16,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
#[repr(u32)]
enum Quantization {
    Q8_0 = PX_QUANTIZATION_Q8_0,
    #[value(name = "q6_k")]
    Q6K = PX_QUANTIZATION_Q6_K,
    #[value(name = "q5_k")]
    Q5K = PX_QUANTIZATION_Q5_K,
    Q5_1 = PX_QUANTIZATION_Q5_1,
    Q5_0 = PX_QUANTIZATION_Q5_0,
    #[value(name = "q4_k")]
    Q4K = PX_QUANTIZATION_Q4_K,
    Q4_1 = PX_QUANTIZATION_Q4_1,
    Q4_0 = PX_QUANTIZATION_Q4_0,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Folder,
    Checkpoint,
    Onnx,
    Gguf,
}

impl Format {
    /// The format that a path is written in.
    pub fn named_by(path: &Path) -> Self {
        match &*extension(path) {
            "safetensors" => Self::Checkpoint,
            "onnx" => Self::Onnx,
            "gguf" => Self::Gguf,
            _ => Self::Folder,
        }
    }

    /// The content decides. Failing that the name does, and that format's reader says what is wrong.
    pub fn of(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Folder);
        }
        let mut start = Vec::new();
        let read = File::open(path).and_then(|file| file.take(9).read_to_end(&mut start));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(match (&start[..], Self::named_by(path)) {
            ([b'G', b'G', b'U', b'F', ..], _) => Self::Gguf,
            ([.., 0, 0, b'{'], _) => Self::Checkpoint,
            ([0x08, ..], _) => Self::Onnx,
            (_, Self::Folder) => Self::Checkpoint,
            (_, named) => named,
        })
    }

    pub fn name(self) -> &'static str {
        ["Hugging Face folder", "checkpoint", "ONNX", "GGUF"][self as usize]
    }
}

pub struct Loaded<'a> {
    pub model: Model,
    pub format: Format,
    arguments: &'a ModelArguments,
    tokenizer: OnceCell<Tokenizer>,
}

impl ModelArguments {
    /// The files that are read.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        [Some(&self.path), self.adapter.as_ref(), self.tokenizer.as_ref(), self.labels.as_ref()]
            .into_iter()
            .flatten()
    }

    /// A model's folder may contain an adapter too, which is then loaded with it.
    pub fn has_adapter(&self) -> bool {
        self.adapter.is_some() || self.path.join("adapter_config.json").is_file()
    }

    pub fn load(&self, device: &Device) -> Result<Loaded<'_>> {
        self.load_with(device, defaults(px_pretrained_options_init)?)
    }

    pub fn load_with(
        &self,
        device: &Device,
        mut options: px_pretrained_options,
    ) -> Result<Loaded<'_>> {
        let (format, _spinner) = (Format::of(&self.path)?, spinner("loading"));
        let load = |options| {
            let model = self.load_base(device, format, options)?;
            self.adapter.iter().try_for_each(|adapter| model.load_adapter(adapter)).map(|()| model)
        };
        // An adapter that was trained with a new head needs a model with such a head.
        let model = load(options).or_else(|error| {
            let classes = head_size(device, self.adapter.as_ref().unwrap_or(&self.path));
            options.classes = classes.filter(|_| options.classes == 0).ok_or(error)? as i64;
            load(options)
        })?;
        let adapted = self.adapter.as_ref().map(|folder| folder.join(ADAPTER_LABELS));
        if let Some(path) = self.labels.clone().or(adapted.filter(|path| path.exists())) {
            let text =
                load_text(&path, self.encoding.as_deref().filter(|_| self.labels.is_some()))?;
            let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
            let labels: Vec<_> = lines.map(String::from).collect();
            ensure!(!labels.is_empty(), "{} has no labels", path.display());
            model.set_labels(&labels).with_context(|| path.display().to_string())?;
        }
        Ok(self.adopt(model, format))
    }

    fn load_base(
        &self,
        device: &Device,
        format: Format,
        mut options: px_pretrained_options,
    ) -> Result<Model> {
        let quantization = self.quantize.map(|own| own as px_quantization);
        if matches!(format, Format::Folder | Format::Gguf) {
            options.dtype = self.dtype.map_or(options.dtype, |own| own as px_dtype);
            options.quantization = quantization.unwrap_or(options.quantization);
            return device.load_pretrained(&self.path, &options);
        }
        ensure!(self.dtype.is_none(), "--dtype is only for folders and GGUF files");
        let is_in_folder = self.path.ends_with("model.safetensors")
            && self.path.with_file_name("config.json").exists();
        ensure!(!is_in_folder, "{} holds only weights; give its folder", self.path.display());
        let load = if format == Format::Onnx { Device::load_onnx } else { Device::load_checkpoint };
        let model = load(device, &self.path)?;
        quantization.map_or(Ok(()), |own| model.quantize(own)).map(|()| model)
    }

    /// Takes a model for the one that these arguments name.
    pub fn adopt(&self, model: Model, format: Format) -> Loaded<'_> {
        Loaded { model, format, arguments: self, tokenizer: OnceCell::new() }
    }
}

impl Loaded<'_> {
    /// Exporters put an ONNX file beside the tokenizer, or into a folder `onnx` beside it.
    fn tokenizer_path(&self) -> Option<PathBuf> {
        let (path, beside) = (&self.arguments.path, folder_of(&self.arguments.path));
        let folder = match self.format {
            _ if self.arguments.tokenizer.is_some() => return self.arguments.tokenizer.clone(),
            Format::Gguf => return Some(path.clone()),
            Format::Folder => path,
            Format::Onnx if beside.ends_with("onnx") && !has_tokenizer(beside) => folder_of(beside),
            _ => beside,
        };
        has_tokenizer(folder).then(|| folder.to_owned())
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        if let Some(known) = self.tokenizer.get() {
            return Ok(known);
        }
        let missing = || {
            format!(
                "{} comes with no tokenizer; give one with --tokenizer",
                self.arguments.path.display()
            )
        };
        let tokenizer = Tokenizer::load(&self.tokenizer_path().with_context(missing)?)?;
        Ok(self.tokenizer.get_or_init(|| tokenizer))
    }

    /// The tokenizer of a model that takes tokens and has one.
    pub fn own_tokenizer(&self) -> Result<Option<&Tokenizer>> {
        let takes_tokens = self.model.inputs()?.first().is_some_and(|port| !is_float(port.dtype));
        (takes_tokens && self.tokenizer_path().is_some()).then(|| self.tokenizer()).transpose()
    }

    /// Whether it has a head that scores classes, as far as its labels and layers tell.
    pub fn has_classes(&self) -> Result<bool> {
        let has_head = HEADS.iter().any(|name| self.model.find_node(name).is_ok());
        Ok(has_head || self.model.label(0)?.is_some())
    }

    /// Whether an output is no logits. Outside a folder of sentence-transformers, only its length of 1 shows that.
    pub fn is_embedding(&self, output: &[f32]) -> Result<bool> {
        let square: f64 = output.iter().map(|&own| f64::from(own).powi(2)).sum();
        let is_unit = (square - 1.0).abs() < 1e-4 && output.iter().any(|&own| own < 0.0);
        Ok((is_unit || self.arguments.path.join("modules.json").exists()) && !self.has_classes()?)
    }

    /// Whether its folder says that each class is judged by itself.
    pub fn is_multi_label(&self) -> bool {
        let text = load_text(&self.arguments.path.join("config.json"), None).unwrap_or_default();
        let config: serde_json::Value = serde_json::from_str(&text).unwrap_or_default();
        config["problem_type"] == "multi_label_classification" && self.arguments.adapter.is_none()
    }

    /// The name of a class, which for a language model is its token.
    pub fn label(&self, class: usize) -> Result<String> {
        Ok(match (self.model.label(class)?, self.tokenizer.get()) {
            (Some(label), _) => label,
            (None, Some(tokenizer)) if self.predicts_tokens()? => {
                tokenizer.decode(&[class as i32])?
            }
            _ => format!("class {class}"),
        })
    }

    /// Whether it takes only tokens, and gives logits for each.
    pub fn predicts_tokens(&self) -> Result<bool> {
        let takes_tokens = matches!(&self.model.inputs()?[..], [port] if !is_float(port.dtype));
        Ok(takes_tokens && self.model.output(0)?.shape.len() == 3)
    }

    /// Merging turns quantized weights into floats, so they are quantized again if that was asked for.
    pub fn merge_adapter(&self) -> Result<()> {
        self.model.merge_adapter()?;
        self.arguments.quantize.map_or(Ok(()), |own| self.model.quantize(own as px_quantization))
    }

    /// Writes the format that the path names.
    pub fn save(&self, path: &Path) -> Result<()> {
        if Format::named_by(path) == Format::Onnx && self.model.label(0)?.is_some() {
            let count = self.model.class_count()?;
            let labels: Vec<_> =
                (0..count.min(10)).map(|own| self.label(own)).collect::<Result<_>>()?;
            let rest = if count > labels.len() { " and more" } else { "" };
            note!(
                "an ONNX file does not keep the names of the classes, which are {labels:?}{rest}"
            );
        }
        let _spinner = spinner("saving");
        match Format::named_by(path) {
            Format::Checkpoint => self.model.save_checkpoint(None, path),
            Format::Onnx => self.model.save_onnx(path),
            Format::Gguf => self.model.save_gguf(self.own_tokenizer()?, path),
            Format::Folder => {
                let tokenizer = self.own_tokenizer()?;
                self.model.save_folder(path)?;
                tokenizer.map_or(Ok(()), |own| own.save(path))
            }
        }
    }
}

/// The number of classes of the head that an adapter stores.
fn head_size(device: &Device, adapter: &Path) -> Option<usize> {
    let file = adapter.join("adapter_model.safetensors");
    let find = |head| device.load_entry(&file, &format!("base_model.model.{head}.weight")).ok();
    HEADS.into_iter().find_map(find).map(|weight| weight.rows())
}

fn has_tokenizer(folder: &Path) -> bool {
    ["tokenizer.json", "vocab.txt", "vocab.json"].iter().any(|name| folder.join(name).exists())
}
