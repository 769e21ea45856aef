//! What a trained model says about the rows of another table.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};
use pulsatrix::*;
use serde_json::{Map, Value, json};

use super::coding::Coding;
use super::{MISSING_KEY, Missing, Reading, SCALING_KEY, SCHEMA_KEY};
use crate::Context;
use crate::commands::run::{ranked, softmax};
use crate::library::{Device, Model, Selection, Table, defaults};
use crate::terminal::{counted, note, one_line, significant};

const BATCH_SIZE: usize = 256;
/// A spreadsheet rounds an integer with more digits.
const EXACT_DIGITS: usize = 15;

#[derive(Args)]
pub struct Question {
    /// A checkpoint of `table train`
    model: PathBuf,
    /// A file with the columns that the model learned from
    file: PathBuf,
    /// Begin with the mark by which Excel recognizes UTF-8
    #[arg(long, conflicts_with = "json")]
    bom: bool,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Clone, Copy, ValueEnum)]
#[repr(u32)]
pub enum Method {
    IntegratedGradients = PX_EXPLAIN_INTEGRATED_GRADIENTS,
    Epsilon = PX_EXPLAIN_EPSILON,
}

struct Answer {
    /// A class, or a number.
    prediction: f64,
    /// The probability of each class, or the relevance of each column.
    details: Vec<f64>,
}

/// A spreadsheet would run "=1+1" and make a date of "1-2", but takes an apostrophe to mean text. It may
/// split a line at semicolons, so those are quoted too.
fn cell(text: &str) -> String {
    let digits = text.strip_prefix('-').unwrap_or(text);
    let is_integer = (1..=EXACT_DIGITS).contains(&digits.len())
        && digits.bytes().all(|own| own.is_ascii_digit());
    let is_plain = is_integer && (!digits.starts_with('0') || text == "0");
    let is_risky =
        text.starts_with(|first: char| first.is_ascii_digit() || "=+-@.($'#".contains(first));
    let text = one_line(&if is_risky && !is_plain { format!("'{text}") } else { text.into() });
    if text.contains([',', ';', '"']) { format!("\"{}\"", text.replace('"', "\"\"")) } else { text }
}

impl Question {
    fn load(&self, device: &Device) -> Result<(Model, Table, Coding)> {
        ensure!(
            self.reading.missing != Some(Missing::Drop),
            "--missing drop is only for training, because every row gets a prediction"
        );
        let model = device.load_checkpoint(&self.model)?;
        let (Some(schema), Some(scaling)) =
            (model.metadata(SCHEMA_KEY)?, model.metadata(SCALING_KEY)?)
        else {
            bail!("{} is not a checkpoint of `table train`", self.model.display());
        };
        let stored =
            if model.metadata(MISSING_KEY)?.is_some() { Missing::Mean } else { Missing::Refuse };
        let names = Selection { schema: Some(schema), ..Selection::default() };
        let table = self.reading.load(
            device,
            &self.file,
            &names,
            self.reading.missing.unwrap_or(stored),
        )?;
        for own in &table.columns {
            if own.filled > 0 {
                note!("filled {} of {:?}", counted(own.filled, "cell"), own.name);
            }
            if own.unknown > 0 {
                note!(
                    "{} cells of {:?} have labels that training never saw, and count as average",
                    own.unknown,
                    own.name
                );
            }
        }
        let coding = Coding::from_text(&table, &scaling)?;
        let fits = model.output(0)?.shape == [1, table.target.labels.len().max(1)];
        ensure!(fits, "the checkpoint's output does not match its target column");
        Ok((model, table, coding))
    }

    /// Without a method it gives probabilities, and with one it explains.
    pub fn answer(&self, context: &Context, method: Option<Method>) -> Result<()> {
        let (model, table, coding) = self.load(&context.device)?;
        let labels = &table.target.labels;
        let names: Vec<&String> = if method.is_some() {
            table.columns.iter().map(|own| &own.name).collect()
        } else {
            labels.iter().collect()
        };
        let mut out = BufWriter::new(io::stdout().lock());
        if !context.json {
            let prefix = if method.is_some() { "" } else { "probability of " };
            let heads: String =
                names.iter().map(|name| format!(",{}", cell(&format!("{prefix}{name}")))).collect();
            let mark = if self.bom { "\u{FEFF}" } else { "" };
            writeln!(
                out,
                "{mark}row,{}{heads}",
                cell(&format!("predicted {}", table.target.name))
            )?;
        }
        for rows in (0..table.rows).collect::<Vec<_>>().chunks(BATCH_SIZE) {
            for (row, own) in
                rows.iter().zip(answers(&context.device, &model, &table, &coding, rows, method)?)
            {
                let label = labels.get(own.prediction as usize);
                if context.json {
                    let mut line = json!({"row": row + 1, "prediction": label.map_or(json!(own.prediction), |label| json!(label))});
                    let details: Map<String, Value> = names
                        .iter()
                        .zip(own.details)
                        .map(|(&name, value)| (name.clone(), value.into()))
                        .collect();
                    line[if method.is_some() { "relevance" } else { "probabilities" }] =
                        details.into();
                    writeln!(out, "{}", one_line(&line.to_string()))?;
                    continue;
                }
                write!(
                    out,
                    "{},{}",
                    row + 1,
                    label.map_or_else(|| significant(own.prediction, 10), |label| cell(label))
                )?;
                for value in own.details {
                    write!(
                        out,
                        ",{}",
                        if method.is_some() {
                            significant(value, 6)
                        } else {
                            format!("{value:.6}")
                        }
                    )?;
                }
                writeln!(out)?;
            }
        }
        Ok(out.flush()?)
    }
}

/// Relevance is in the target's unit, or else is of the lead of the predicted class's logit over the next.
fn answers(
    device: &Device,
    model: &Model,
    table: &Table,
    coding: &Coding,
    rows: &[usize],
    method: Option<Method>,
) -> Result<Vec<Answer>> {
    let (inputs, classes) = ([coding.inputs(device, table, rows)?], table.target.labels.len());
    let (mean, unit) = if classes == 0 { coding.target_scale() } else { (0.0, 1.0) };
    let outputs: Vec<f32> = device.read(&device.predict(model, &inputs)?[0])?;
    let mut found = Vec::new();
    for (row, outputs) in rows.iter().zip(outputs.chunks(classes.max(1))) {
        ensure!(
            outputs.iter().all(|own| own.is_finite()),
            "row {} has a value too large for the model",
            row + 1
        );
        let details = if classes == 0 { Vec::new() } else { softmax(outputs) };
        let prediction = ranked(&details, 1)
            .first()
            .map_or(f64::from(outputs[0]) * unit + mean, |&class| class as f64);
        found.push(Answer { prediction, details });
    }
    if let Some(method) = method {
        let (map, mut options) =
            (device.zeros(PX_DTYPE_F32, &inputs[0].shape())?, defaults(px_explain_options_init)?);
        (options.method, options.contrast) =
            (method as px_explain_method, if classes == 0 { PX_CLASS_NONE } else { PX_CLASS_TOP });
        model.explainer(&inputs, None, None, options).explain(&map)?;
        for (own, relevance) in found.iter_mut().zip(device.read::<f64>(&map)?.chunks(coding.width))
        {
            own.details = coding
                .places
                .iter()
                .map(|place| unit * relevance[place.clone()].iter().sum::<f64>())
                .collect();
        }
    }
    Ok(found)
}
