//! Trains a network on a table, scores it on rows that it has not seen, and saves it.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum, value_parser};
use pulsatrix::*;
use serde_json::json;

use super::coding::Coding;
use super::{MISSING_KEY, Missing, Reading, SCALING_KEY, SCHEMA_KEY, columns};
use crate::Context;
use crate::files::{check_output, interrupted_path, is_taken};
use crate::interrupts::{Interrupted, catch_interrupts, is_interrupted};
use crate::library::{Device, Examples, Model, Optimizer, Table, defaults, optimizer_options};
use crate::terminal::{note, say};
use crate::training::{Monitor, Scores, class_weights, deal};

const HIDDEN_UNITS: usize = 128;
const DROPOUT: f64 = 0.1;
/// Training stops when the loss has not improved for so many steps, but within 5 to 30 epochs.
const PATIENCE_STEPS: usize = 1000;
/// Divided by the rows, this is a regression's penalty on the weights. Without it a small, noisy table is
/// overfitted within a few epochs, and the score depends on when the training happens to stop.
const PRIOR: f64 = 20.0;

/// Train a network, print its score on held-out rows, and save it
#[derive(Args)]
#[command(
    after_help = "Example: pulsatrix table train houses.csv --target price --save price.safetensors"
)]
pub struct Arguments {
    /// A CSV or TSV file, which may be gzipped
    pub file: PathBuf,
    /// The column to predict
    #[arg(long, value_name = "COLUMN")]
    pub target: String,
    /// The checkpoint to write; it replaces an earlier one of `table train`, but no other file
    #[arg(long, value_name = "MODEL")]
    save: PathBuf,
    /// The default classifies if the target holds words, or up to 10 whole numbers
    #[arg(long, value_enum, default_value = "auto")]
    pub task: Task,
    /// Leave a column out; repeat it for several
    #[arg(long = "ignore", value_name = "COLUMN")]
    pub ignored: Vec<String>,
    /// Take a column's cells for labels, even if they are numbers; repeat it for several
    #[arg(long, value_name = "COLUMN")]
    pub classes: Vec<String>,
    /// Learn from a column of numbers although it looks like an id; repeat it for several
    #[arg(long = "keep", value_name = "COLUMN")]
    pub kept: Vec<String>,
    /// Do not give rare classes more weight, so that probabilities follow how common the classes are
    #[arg(long)]
    no_balance: bool,
    /// The most passes over the rows
    #[arg(long, default_value_t = 500, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    epochs: u64,
    /// The seed of the weights and of the held-out rows
    #[arg(long, default_value_t = 0, value_name = "N")]
    seed: u64,
    #[command(flatten)]
    pub(super) reading: Reading,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Task {
    Auto,
    Classify,
    Regress,
}

struct Trainer<'a> {
    given: &'a Arguments,
    device: &'a Device,
    table: &'a Table,
    weights: Option<Vec<f64>>,
    batch_size: usize,
}

struct Trained {
    model: Model,
    coding: Coding,
    epochs: u64,
}

/// Training again replaces its own checkpoint, but no other file that has any content.
fn is_replaceable(device: &Device, path: &Path) -> bool {
    let schema = || device.load_checkpoint(path)?.metadata(SCHEMA_KEY);
    !path.metadata().is_ok_and(|own| own.len() > 0) || schema().is_ok_and(|own| own.is_some())
}

impl Arguments {
    pub(super) fn missing(&self) -> Missing {
        self.reading.missing.unwrap_or(Missing::Refuse)
    }

    pub fn run(&self, context: &Context) -> Result<()> {
        check_output(&self.save, [&self.file])?;
        ensure!(
            !self.save.is_dir(),
            "{} is a folder; --save takes the name of a file",
            self.save.display()
        );
        ensure!(
            is_replaceable(&context.device, &self.save),
            "{} exists and is not a checkpoint of `table train`; choose another name",
            self.save.display()
        );
        let (device, table) = (&context.device, &columns::load(&context.device, self)?);
        let labels = &table.target.labels;
        let classes: Vec<usize> = table
            .targets
            .iter()
            .map(|&own| if labels.is_empty() { 0 } else { own as usize })
            .collect();
        let weights = (!labels.is_empty() && !self.no_balance)
            .then(|| class_weights(&classes, labels.len()))
            .flatten();
        let trainer = Trainer {
            given: self,
            device,
            table,
            weights,
            batch_size: (table.rows / 64).clamp(32, 512),
        };

        // Of every seven rows of a class, one says when to stop and one gives the score.
        let mut parts = [const { Vec::new() }; 3];
        for (row, turn) in deal(device, &classes, self.seed)? {
            parts[[0, 0, 1, 0, 2, 0, 0][turn % 7]].push(row);
        }
        ensure!(
            parts.iter().all(|part| !part.is_empty()),
            "{} rows are too few to hold out a validation set",
            table.rows
        );
        catch_interrupts();
        if trainer.weights.is_some() {
            note!(
                "rare classes get more weight, so that each class counts the same (--no-balance turns that off)"
            );
        }
        let trial = trainer.find_epochs(&parts[0], &parts[1])?;
        // The held-out rows are too valuable to leave unlearned.
        let last = (!is_interrupted())
            .then(|| trainer.train(&parts.concat(), trial.epochs))
            .transpose()?;
        let Some(last) = last.filter(|_| !is_interrupted()) else {
            let path =
                if is_taken(&self.save) { &interrupted_path(&self.save) } else { &self.save };
            trainer.save(&trial, path)?;
            note!("saved the best model so far, of epoch {}, as {}", trial.epochs, path.display());
            bail!(Interrupted);
        };
        trainer.save(&last, &self.save)?;
        trainer.report(context, &trial, &parts[2])
    }
}

impl Trainer<'_> {
    fn build(&self, coding: &Coding, data: &Examples) -> Result<(Model, Optimizer)> {
        let model = self.device.new_model(self.given.seed)?;
        let first = model.add_dense(
            "first",
            model.add_input(coding.width)?,
            HIDDEN_UNITS,
            PX_UNARY_RELU,
        )?;
        let second = model.add_dense(
            "second",
            model.add_dropout(first, DROPOUT)?,
            HIDDEN_UNITS,
            PX_UNARY_RELU,
        )?;
        model.add_dense(
            "output",
            second,
            self.table.target.labels.len().max(1),
            PX_UNARY_IDENTITY,
        )?;
        self.weights.iter().try_for_each(|weights| model.set_class_weights(weights))?;
        let options = match data.loss() {
            PX_LOSS_MSE => {
                let weight_decay = PRIOR / data.targets.rows() as f64;
                px_optimizer_options { weight_decay, ..optimizer_options(PX_OPTIMIZER_ADAM)? }
            }
            _ => optimizer_options(PX_OPTIMIZER_ADAMW)?,
        };
        Ok((model, Optimizer::new(self.device, &options)?))
    }

    fn fit_options(&self, epochs: u64) -> Result<px_fit_options> {
        Ok(px_fit_options {
            epochs,
            batch_size: self.batch_size as u64,
            ..defaults(px_fit_options_init)?
        })
    }

    /// Gives the model after the epoch at which the loss on `watched` was least.
    fn find_epochs(&self, rows: &[usize], watched: &[usize]) -> Result<Trained> {
        let coding = Coding::measure(self.table, rows)?;
        let [data, watched] =
            [rows, watched].map(|rows| coding.examples(self.device, self.table, rows));
        let (data, watched) = (data?, watched?);
        let (model, optimizer) = self.build(&coding, &data)?;
        let patience = (PATIENCE_STEPS * self.batch_size / self.table.rows).clamp(5, 30) as u64;
        let (best, mut least_loss, mut epochs) =
            (self.device.clone_model(&model)?, f64::INFINITY, 0);
        let mut monitor = Monitor::new("finding when to stop");
        model.fit(
            &optimizer,
            (&data, Some(&watched)),
            self.fit_options(self.given.epochs)?,
            &mut |now| {
                if now.validation_loss < least_loss || epochs == 0 {
                    (least_loss, epochs) = (now.validation_loss.min(least_loss), now.epochs);
                    best.copy_parameters_from(&model)?;
                }
                Ok(monitor.watch(now)? && now.epochs - epochs < patience)
            },
        )?;
        Ok(Trained { model: best, coding, epochs })
    }

    fn train(&self, rows: &[usize], epochs: u64) -> Result<Trained> {
        let coding = Coding::measure(self.table, rows)?;
        let data = coding.examples(self.device, self.table, rows)?;
        let ((model, optimizer), mut monitor) =
            (self.build(&coding, &data)?, Monitor::new("training on all rows"));
        model.fit(&optimizer, (&data, None), self.fit_options(epochs)?, &mut |now| {
            monitor.watch(now)
        })?;
        Ok(Trained { model, coding, epochs })
    }

    fn save(&self, Trained { model, coding, .. }: &Trained, path: &Path) -> Result<()> {
        model.set_metadata(SCALING_KEY, &coding.to_text())?;
        model.set_metadata(SCHEMA_KEY, &self.table.schema)?;
        if self.given.missing() != Missing::Refuse {
            model.set_metadata(MISSING_KEY, "mean")?;
        }
        model.save_checkpoint(None, path)
    }

    fn report(&self, context: &Context, trial: &Trained, rows: &[usize]) -> Result<()> {
        let (table, labels, epochs) = (self.table, &self.table.target.labels, trial.epochs);
        let data = trial.coding.examples(self.device, table, rows)?;
        let scores = (!labels.is_empty())
            .then(|| Scores::measure(&trial.model, &data, labels))
            .transpose()?;
        let (name, score, baseline) = match &scores {
            Some(own) => ("accuracy", own.accuracy, own.baseline),
            None => ("R2", self.determination(&trial.model, &data)?, 0.0),
        };
        if context.json {
            say!(
                "{}",
                json!({
                    "rows": table.rows, "classes": labels.len(), "epochs": epochs, "score": score, "baseline": baseline,
                    "by_class": scores.map(|own| own.classes),
                })
            );
            return Ok(());
        }
        let target = if labels.is_empty() {
            "is a number".into()
        } else {
            format!("has {} classes", labels.len())
        };
        say!(
            "{} rows, {} columns to learn from; the target {target}",
            table.rows,
            table.columns.len()
        );
        say!("best after {epochs} epochs: {name} {score:.4} on {} held-out rows", rows.len());
        match scores {
            Some(own) => own.print()?,
            None => say!("baseline: always predicting the mean has R2 0"),
        }
        say!("trained as long on all rows, and saved {}", self.given.save.display());
        Ok(())
    }

    /// R², or NaN if the targets are all the same.
    fn determination(&self, model: &Model, data: &Examples) -> Result<f64> {
        let targets: Vec<f64> = self.device.read(&data.targets)?;
        let mean = targets.iter().sum::<f64>() / targets.len() as f64;
        let variance =
            targets.iter().map(|own| (own - mean).powi(2)).sum::<f64>() / targets.len() as f64;
        // The loss is half the squared error.
        Ok(if variance > 0.0 {
            1.0 - 2.0 * model.evaluate(data)?.loss / variance
        } else {
            f64::NAN
        })
    }
}
