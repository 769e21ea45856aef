use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};
use serde_json::{Value, json};

use crate::Context;
use crate::files::check_output;
use crate::inputs::{InputArguments, Sample};
use crate::library::{Tensor, dtype_name, is_float};
use crate::loading::{Loaded, ModelArguments};
use crate::terminal::{say, significant};

/// So many values of an output are printed, and so many are listed in JSON.
const SHOWN_VALUES: usize = 8;
const LISTED_VALUES: usize = 1 << 16;

/// Run a model on pictures, texts or arrays, and show the most likely classes or the values
#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true))]
#[command(after_help = "Example: pulsatrix run resnet-50 --image cat.jpg")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    inputs: InputArguments,
    /// The number of classes to show; 0 shows the output's values instead
    #[arg(long, default_value_t = 5, value_name = "N")]
    top: usize,
    /// Save an output as an NPY file; repeat it for the model's further outputs
    #[arg(long, short, value_name = "FILE")]
    output: Vec<PathBuf>,
}

/// Applies a softmax, unless the model has already done so.
pub fn probabilities(outputs: &[f32]) -> Vec<f64> {
    let values: Vec<f64> = outputs.iter().map(|&own| own.into()).collect();
    if values.iter().all(|&own| own >= 0.0) && (values.iter().sum::<f64>() - 1.0).abs() < 1e-5 {
        return values;
    }
    softmax(outputs)
}

pub fn softmax(logits: &[f32]) -> Vec<f64> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let powers: Vec<f64> = logits.iter().map(|own| f64::from(own - largest).exp()).collect();
    let total: f64 = powers.iter().sum();
    powers.iter().map(|own| own / total).collect()
}

/// The positions of the largest values, with the largest first.
pub fn ranked(values: &[f64], count: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..values.len()).collect();
    order.sort_by(|&a, &b| values[b].total_cmp(&values[a]));
    order.truncate(count);
    order
}

impl Arguments {
    pub fn run(&self, context: &Context) -> Result<()> {
        for path in &self.output {
            check_output(path, self.model.paths().chain(self.inputs.paths()))?;
        }
        ensure!(
            self.output.is_empty() || self.inputs.count() == 1,
            "--output needs a single picture or text"
        );
        let loaded = self.model.load(&context.device)?;
        let count = loaded.model.summary()?.output_count;
        ensure!(
            self.output.len() <= count,
            "--output is given {} times, but the model has {count} outputs",
            self.output.len()
        );
        for index in 0..self.inputs.count() {
            let sample = self.inputs.sample(&context.device, &loaded, index)?;
            let outputs = context.device.predict(&loaded.model, &sample.tensors)?;
            outputs.iter().zip(&self.output).try_for_each(|(output, path)| output.save(path))?;
            let classes = self.classes(context, &loaded, &sample, &outputs[0])?;
            if self.inputs.count() > 1 && !context.json {
                say!("{}", sample.name);
            }
            report(context, &loaded, &sample, &outputs, &classes)?;
        }
        Ok(())
    }

    /// The likeliest classes of a picture or a text, its likeliest next tokens, or the class of each token.
    fn classes(
        &self,
        context: &Context,
        loaded: &Loaded,
        sample: &Sample,
        output: &Tensor,
    ) -> Result<Vec<Value>> {
        if self.top == 0 || !is_float(output.dtype()) {
            return Ok(Vec::new());
        }
        let values: Vec<f32> = context.device.read(output)?;
        if loaded.is_embedding(&values)? {
            return Ok(Vec::new());
        }
        let (is_multi_label, sigmoid) =
            (loaded.is_multi_label(), |&own: &f32| 1.0 / (1.0 + f64::from(-own).exp()));
        let best = |row: &[f32], count| -> Result<Vec<Value>> {
            let shares =
                if is_multi_label { row.iter().map(sigmoid).collect() } else { probabilities(row) };
            let describe = |class| {
                Ok(
                    json!({"class": class, "label": loaded.label(class)?, "probability": shares[class]}),
                )
            };
            ranked(&shares, count).into_iter().map(describe).collect()
        };
        // Arrays may be of any task, so only named classes make their output logits.
        let (has_text, is_known) = (!self.inputs.texts.is_empty(), self.inputs.arrays.is_empty());
        match output.shape()[..] {
            [1, (2..)] if is_known || loaded.model.label(0)?.is_some() => best(&values, self.top),
            [1, (1..), width] if has_text && loaded.predicts_tokens()? => {
                best(&values[values.len() - width..], self.top)
            }
            [1, _, width @ (2..)] if has_text && loaded.model.label(0)?.is_some() => {
                let ids: Vec<i32> = context.device.read(&sample.tensors[0])?;
                let tag = |(row, &id)| {
                    let mut found = best(row, 1)?.remove(0);
                    found["token"] = loaded.tokenizer()?.decode(&[id])?.into();
                    Ok(found)
                };
                values.chunks(width).zip(&ids).map(tag).collect()
            }
            _ => Ok(Vec::new()),
        }
    }
}

fn report(
    context: &Context,
    loaded: &Loaded,
    sample: &Sample,
    outputs: &[Tensor],
    classes: &[Value],
) -> Result<()> {
    let mut listed = Vec::new();
    for (index, output) in outputs.iter().enumerate() {
        let (name, dtype, shape) =
            (loaded.model.output_name(index)?, dtype_name(output.dtype()), output.shape());
        let values: Vec<f64> = context.device.read(output)?;
        if context.json {
            let values = (values.len() <= LISTED_VALUES).then_some(values);
            listed.push(json!({"name": name, "dtype": dtype, "shape": shape, "values": values}));
        } else if index > 0 || classes.is_empty() {
            let shown: Vec<_> =
                values.iter().take(SHOWN_VALUES).map(|&own| significant(own, 6)).collect();
            say!(
                "{name}: {dtype} {shape:?} {}{}",
                shown.join(", "),
                if values.len() > SHOWN_VALUES { ", ..." } else { "" }
            );
        } else {
            for own in classes {
                let token =
                    own["token"].as_str().map(|token| format!("\t{token}")).unwrap_or_default();
                let share = 100.0 * own["probability"].as_f64().unwrap_or(f64::NAN);
                say!("{share:5.1}%  {}{token}", own["label"].as_str().unwrap_or_default());
            }
        }
    }
    if context.json {
        say!("{}", json!({"input": sample.name, "classes": classes, "outputs": listed}));
    }
    Ok(())
}
