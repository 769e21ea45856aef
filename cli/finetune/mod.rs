//! `finetune`.

mod data;

use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{ArgGroup, Args, value_parser};
use pulsatrix::*;
use serde_json::json;

use self::data::Data;
use crate::Context;
use crate::files::{check_output, check_unused, interrupted_path, is_taken};
use crate::interrupts::{Interrupted, catch_interrupts, is_interrupted};
use crate::library::{Device, Examples, Optimizer, defaults, optimizer_options, unless};
use crate::loading::{ADAPTER_LABELS, Format, Loaded, ModelArguments};
use crate::pictures::PictureArguments;
use crate::terminal::{note, say};
use crate::training::{Monitor, Scores, class_weights};

/// The metadata of an interrupted run has this key if the model has an adapter.
const ADAPTER_KEY: &str = "finetune.adapter";

/// Train a model further on your texts, pictures or arrays
///
/// Some examples are held out. Training stops once their loss no longer falls, and keeps the best weights.
/// Ctrl-C saves the run, and the same command with --resume goes on with it.
#[derive(Args)]
#[command(group = ArgGroup::new("saved").required(true).multiple(true))]
#[command(after_help = "Example: pulsatrix finetune distilbert --data reviews.csv --save reviewer")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// A .csv or .tsv file of texts and labels; a folder with a folder of pictures for each class; a text file
    /// for a language model; or, with --targets, an NPY array for each input
    #[arg(long, required = true, value_name = "PATH")]
    data: Vec<PathBuf>,
    /// An NPY array of classes (integers) or of numbers to predict
    #[arg(long, value_name = "FILE")]
    targets: Option<PathBuf>,
    /// The column with the texts
    #[arg(long, default_value = "text", value_name = "COLUMN")]
    text: String,
    /// The column with their classes
    #[arg(long, default_value = "label", value_name = "COLUMN")]
    label: String,
    /// Where the model goes: a name that ends in .gguf, .onnx or .safetensors, or else a Hugging Face folder
    #[arg(long, value_name = "PATH", group = "saved")]
    save: Option<PathBuf>,
    /// Where the adapter goes, as a folder for peft and for --adapter
    #[arg(long, value_name = "DIR", group = "saved", conflicts_with = "layers")]
    save_adapter: Option<PathBuf>,
    /// Replace those outputs if they exist
    #[arg(long)]
    force: bool,
    /// Go on with a run that Ctrl-C stopped
    #[arg(long)]
    resume: bool,
    /// The rank of the LoRA adapter; 0 trains all weights [default: 8 for a transformer's folder or GGUF file, or else 0]
    #[arg(long, value_name = "N", conflicts_with = "adapter", help_heading = "Training")]
    rank: Option<u32>,
    /// Train only this layer, without an adapter; repeat it for several
    #[arg(long = "train", value_name = "LAYER", conflicts_with_all = ["rank", "adapter"], help_heading = "Training")]
    layers: Vec<String>,
    /// The learning rate [default: 0.001 for an adapter or single layers, or else 0.00003 for texts and 0.0003]
    #[arg(long, value_name = "RATE", help_heading = "Training")]
    lr: Option<f64>,
    /// The most passes over the data
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = value_parser!(u64).range(1..), help_heading = "Training")]
    epochs: u64,
    /// Stop after so many epochs without improvement; 0 never stops early
    #[arg(long, default_value_t = 3, value_name = "N", help_heading = "Training")]
    patience: u64,
    /// [default: 4 for a language model, or else 16]
    #[arg(long, value_name = "N", help_heading = "Training")]
    batch_size: Option<u64>,
    /// The most tokens of an example [default: 256 for a language model, or else the model's context]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..), help_heading = "Training")]
    max_length: Option<u32>,
    /// Do not give rare classes more weight
    #[arg(long, help_heading = "Training")]
    no_balance: bool,
    /// Take more time and less memory
    #[arg(long, help_heading = "Training")]
    recompute: bool,
    /// The seed of new weights, of the order of the examples, and of those that are held out
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = "Training")]
    seed: u64,
    #[command(flatten)]
    pictures: PictureArguments,
}

struct Run<'a> {
    loaded: Loaded<'a>,
    optimizer: Optimizer,
    has_adapter: bool,
}

impl Arguments {
    fn outputs(&self) -> impl Iterator<Item = &PathBuf> {
        self.save.iter().chain(&self.save_adapter)
    }

    fn checkpoint_path(&self) -> PathBuf {
        interrupted_path(self.outputs().next().expect("one output is required"))
    }

    pub fn run(&self, context: &Context) -> Result<()> {
        let (device, checkpoint) = (&context.device, self.checkpoint_path());
        for output in self.outputs() {
            check_output(output, self.model.paths().chain(&self.data).chain(&self.targets))?;
        }
        let format = Format::of(&self.model.path)?;
        let mut data = Data::read(device, self)?;
        let is_new = self.resume || self.force || !is_taken(&checkpoint);
        ensure!(
            is_new,
            "{} holds an interrupted run; continue it with --resume, or start again with --force",
            checkpoint.display()
        );
        self.outputs().try_for_each(|output| check_unused(output, self.force))?;
        let run = self.start(device, format, &mut data)?;
        let [training, held_out] = data.split(device, &run.loaded, self)?;
        let (rows, held_rows) = (training.targets.rows(), held_out.targets.rows());
        note!("{rows} examples to train on, and {held_rows} held out");
        if let Some(weights) =
            class_weights(&data.classes, data.labels.len()).filter(|_| !self.no_balance)
        {
            note!("rare classes get more weight, so that each class counts the same");
            run.loaded.model.set_class_weights(&weights)?;
        }

        let result = self.fit(&run, &data, &training, &held_out)?;
        if is_interrupted() {
            run.loaded.model.save_checkpoint(Some(&run.optimizer), &checkpoint)?;
            note!(
                "saved the run as {}; add --resume to the same command to go on",
                checkpoint.display()
            );
            bail!(Interrupted);
        }
        let model = &run.loaded.model;
        let (evaluation, epochs) = (model.evaluate(&held_out)?, run.optimizer.finished_epochs()?);
        let scores = (!data.labels.is_empty())
            .then(|| Scores::measure(model, &held_out, &data.labels))
            .transpose()?;
        self.save(&run, &data.labels)?;
        if self.resume {
            fs::remove_file(checkpoint)?;
        }
        let best_epoch = if result.best_epoch == 0 { epochs } else { result.best_epoch };
        if context.json {
            say!(
                "{}",
                json!({
                    "epochs": epochs, "best_epoch": best_epoch, "loss": evaluation.loss, "accuracy": evaluation.accuracy,
                    "baseline": scores.as_ref().map(|own| own.baseline), "classes": scores.map(|own| own.classes),
                })
            );
            return Ok(());
        }
        let accuracy = if evaluation.accuracy.is_nan() {
            String::new()
        } else {
            format!(" and accuracy {:.4}", evaluation.accuracy)
        };
        say!(
            "kept the weights of epoch {best_epoch}: loss {:.4}{accuracy} on the held-out examples",
            evaluation.loss
        );
        scores.iter().try_for_each(Scores::print)?;
        for output in self.outputs() {
            say!("saved {}", output.display());
        }
        Ok(())
    }

    /// Loads the model, gives it the data's classes, and decides what is trained.
    fn start(&self, device: &Device, format: Format, data: &mut Data) -> Result<Run<'_>> {
        let mut options =
            px_pretrained_options { seed: self.seed, ..defaults(px_pretrained_options_init)? };
        if self.resume {
            let (model, optimizer) = Optimizer::resume(device, &self.checkpoint_path())?;
            let (has_adapter, loaded) =
                (model.metadata(ADAPTER_KEY)?.is_some(), self.model.adopt(model, format));
            name_classes(&loaded, data)?;
            return Ok(Run { loaded, optimizer, has_adapter });
        }
        let is_pretrained = matches!(format, Format::Folder | Format::Gguf);
        let saves_pretrained = self
            .save
            .iter()
            .any(|path| matches!(Format::named_by(path), Format::Folder | Format::Gguf));
        ensure!(
            format != Format::Onnx || !saves_pretrained,
            "a model from ONNX is saved as .onnx or .safetensors"
        );
        options.classes = data.labels.len() as i64;
        let loaded = self.model.load_with(device, options)?;
        let is_gguf = self.save.iter().any(|path| Format::named_by(path) == Format::Gguf);
        ensure!(!is_gguf || data.is_corpus(), "only a language model can be saved as GGUF");
        name_classes(&loaded, data)?;

        let model = &loaded.model;
        let has_adapter = match self.rank {
            _ if self.model.has_adapter() => true,
            _ if !self.layers.is_empty() => model.train_only(&self.layers).map(|()| false)?,
            Some(0) => false,
            Some(rank) => model.add_adapter(rank).map(|()| true)?,
            // A convolutional network has no dense layer but its last.
            None => is_pretrained && unless(PX_ERROR_NOT_FOUND, model.add_adapter(8))?.is_some(),
        };
        ensure!(
            has_adapter || self.save_adapter.is_none(),
            "--save-adapter needs an adapter; give a --rank above 0"
        );
        if has_adapter {
            model.set_metadata(ADAPTER_KEY, "1")?;
        }
        let usual = if has_adapter || !self.layers.is_empty() {
            1e-3
        } else if data.is_text() {
            3e-5
        } else {
            3e-4
        };
        let options = px_optimizer_options {
            learning_rate: self.lr.unwrap_or(usual),
            max_gradient_norm: 1.0,
            warmup_steps: 10,
            ..optimizer_options(PX_OPTIMIZER_ADAMW)?
        };
        Ok(Run { optimizer: Optimizer::new(device, &options)?, loaded, has_adapter })
    }

    fn fit(
        &self,
        run: &Run,
        data: &Data,
        training: &Examples,
        held_out: &Examples,
    ) -> Result<px_fit_progress> {
        let finished = run.optimizer.finished_epochs()?;
        let options = px_fit_options {
            epochs: self.epochs.saturating_sub(finished),
            batch_size: self.batch_size.unwrap_or(if data.is_corpus() { 4 } else { 16 }),
            patience: self.patience,
            group_by_length: (data.is_text()
                && run.loaded.format == Format::Folder
                && !data.is_corpus())
            .into(),
            recompute: self.recompute.into(),
            ..defaults(px_fit_options_init)?
        };
        let mut monitor = Monitor::new("training");
        catch_interrupts();
        run.loaded.model.fit(&run.optimizer, (training, Some(held_out)), options, &mut |now| {
            if monitor.show(now) {
                let epoch = finished + now.epochs;
                monitor.suspend(|| {
                    note!(
                        "epoch {epoch}: loss {:.4}, held out {:.4}",
                        now.loss,
                        now.validation_loss
                    )
                });
            }
            Ok(!is_interrupted())
        })
    }

    /// If an output cannot be written, the trained model is kept in a checkpoint.
    fn save(&self, run: &Run, labels: &[String]) -> Result<()> {
        let write = || {
            if let Some(folder) = &self.save_adapter {
                run.loaded.model.save_adapter(folder)?;
                if !labels.is_empty() {
                    let mut draft = tempfile::Builder::new()
                        .make_in(folder, |name| fs::File::create_new(name))?;
                    writeln!(draft, "{}", labels.join("\n"))?;
                    draft.as_file().sync_all()?;
                    draft.persist(folder.join(ADAPTER_LABELS))?;
                }
            }
            let Some(path) = &self.save else { return Ok(()) };
            if run.has_adapter {
                run.loaded.merge_adapter()?;
            }
            run.loaded.save(path)
        };
        write().map_err(|error| {
            let kept =
                self.checkpoint_path().with_extension("").with_extension("trained.safetensors");
            match !is_taken(&kept) && run.loaded.model.save_checkpoint(None, &kept).is_ok() {
                true => error
                    .context(format!("the trained model was saved as {} instead", kept.display())),
                false => error,
            }
        })
    }
}

/// A model that already has names for the data's classes keeps its order of them.
fn name_classes(loaded: &Loaded, data: &mut Data) -> Result<()> {
    if data.labels.is_empty() {
        return Ok(());
    }
    let (model, count) = (&loaded.model, loaded.model.class_count()?);
    ensure!(
        model.output(0)?.shape.len() == 2,
        "the model does not predict one class for a whole text or picture"
    );
    let known: Vec<String> =
        (0..count).filter_map(|class| model.label(class).transpose()).collect::<Result<_>>()?;
    if known.len() == count && data.labels.iter().all(|label| known.contains(label)) {
        data.renumber(known);
        return Ok(());
    }
    let wanted = data.labels.len();
    ensure!(
        count == wanted,
        "the model has {count} classes, but the data has {wanted}; only a model loaded from \
         a folder can get a new head"
    );
    model.set_labels(&data.labels)
}
