use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{ArgGroup, Args, ValueEnum};
use pulsatrix::{px_encode_options, px_encode_options_init};
use serde_json::json;

use super::run::ranked;
use crate::Context;
use crate::files::check_output;
use crate::inputs::encode_texts;
use crate::library::{Device, Tensor, defaults, load_text};
use crate::loading::{Format, Loaded, ModelArguments};
use crate::pictures::PictureArguments;
use crate::terminal::{note, progress_bar, say};

const BATCH_SIZE: usize = 32;

/// Turn texts or pictures into vectors, or find the texts that are closest to a query
///
/// A text that is longer than the model's context is cut, as sentence-transformers does.
#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true))]
#[command(
    after_help = "Example: pulsatrix embed all-MiniLM-L6-v2 --lines notes.txt --query \"train times\""
)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// A text; repeat it for several
    #[arg(long = "text", value_name = "TEXT", allow_hyphen_values = true, group = "source")]
    texts: Vec<String>,
    /// A file with one text on each line; blank lines are skipped
    #[arg(long, value_name = "FILE", group = "source")]
    lines: Option<PathBuf>,
    /// A PNG, JPEG, WebP or BMP picture; there may be several
    #[arg(long = "image", value_name = "FILE", num_args = 1.., group = "source")]
    images: Vec<PathBuf>,
    /// Show the texts whose vectors have the largest cosine with this one's
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "images")]
    query: Option<String>,
    /// The number of texts to show for a query
    #[arg(long, default_value_t = 5, value_name = "N")]
    top: usize,
    /// How to get one vector from a model that gives one for each token [default: mean for texts, first for pictures]
    #[arg(long, value_enum)]
    pooling: Option<Pooling>,
    /// Save the vectors as the rows of an NPY file, and do not print them
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    pictures: PictureArguments,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Pooling {
    Mean,
    First,
    Last,
}

fn cosine(a: &[f32], b: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| {
        a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>()
    };
    dot(a, b) / (dot(a, a) * dot(b, b)).sqrt().max(f64::MIN_POSITIVE)
}

/// Gives one vector for each row of an output. A row of tokens has `lengths[row]` that are no padding.
fn pool(
    device: &Device,
    output: &Tensor,
    lengths: Option<&[usize]>,
    pooling: Pooling,
) -> Result<Vec<Vec<f32>>> {
    let (values, shape): (Vec<f32>, _) = (device.read(output)?, output.shape());
    ensure!(
        (2..=4).contains(&shape.len()) && !values.is_empty(),
        "the model's output has shape {shape:?}, expected 2 to 4 non-empty axes of embeddings"
    );
    let mean =
        |values: &mut dyn Iterator<Item = &f32>, count: usize| values.sum::<f32>() / count as f32;
    let vector = |(row, own): (usize, &[f32])| match shape[..] {
        [_, tokens, width] => {
            let own = &own[..width * lengths.map_or(tokens, |lengths| lengths[row].max(1))];
            match pooling {
                Pooling::Mean => (0..width)
                    .map(|at| mean(&mut own[at..].iter().step_by(width), own.len() / width))
                    .collect(),
                Pooling::First => own[..width].to_vec(),
                Pooling::Last => own[own.len() - width..].to_vec(),
            }
        }
        [_, _, height, width] => {
            own.chunks(height * width).map(|map| mean(&mut map.iter(), map.len())).collect()
        }
        _ => own.to_vec(),
    };
    Ok(values.chunks(values.len() / shape[0]).enumerate().map(vector).collect())
}

impl Arguments {
    pub fn run(&self, context: &Context) -> Result<()> {
        if let Some(output) = &self.output {
            check_output(output, self.model.paths().chain(&self.lines).chain(&self.images))?;
        }
        let (device, names) = (&context.device, self.names()?);
        let loaded = self.model.load(device)?;
        let vectors = match self.images.is_empty() {
            true => self.embed_texts(
                device,
                &loaded,
                &names.iter().map(|own| &*own.1).collect::<Vec<_>>(),
            )?,
            false => self.embed_pictures(device, &loaded)?,
        };
        if loaded.has_classes()? || loaded.format != Format::Onnx && loaded.predicts_tokens()? {
            note!(
                "the model predicts classes or tokens, so these vectors are logits and not embeddings"
            );
        }
        if let Some(path) = &self.output {
            device.tensor(&vectors.concat(), &[vectors.len(), vectors[0].len()])?.save(path)?;
        }
        if let Some(query) = &self.query {
            let wanted = self.embed_texts(device, &loaded, &[query])?;
            let scores: Vec<f64> = vectors.iter().map(|own| cosine(own, &wanted[0])).collect();
            for at in ranked(&scores, self.top) {
                let ((line, text), score) = (&names[at], scores[at]);
                match context.json {
                    true => say!("{}", json!({"line": line, "input": text, "cosine": score})),
                    false => say!("{score:6.3}  line {line}: {text}"),
                }
            }
        } else if self.output.is_none() {
            for ((_, name), vector) in names.iter().zip(&vectors) {
                match context.json {
                    true => say!("{}", json!({"input": name, "embedding": vector})),
                    false => {
                        say!("{}", vector.iter().map(f32::to_string).collect::<Vec<_>>().join(" "))
                    }
                }
            }
        }
        Ok(())
    }

    /// The texts or the pictures' paths, each with its number from 1.
    fn names(&self) -> Result<Vec<(usize, String)>> {
        let Some(path) = &self.lines else {
            let paths = self.images.iter().map(|path| path.display().to_string());
            return Ok((1..).zip(paths.chain(self.texts.iter().cloned())).collect());
        };
        let text = load_text(path, self.model.encoding.as_deref())?;
        let lines =
            (1..).zip(text.lines().map(String::from)).filter(|(_, line)| !line.trim().is_empty());
        match lines.collect::<Vec<_>>() {
            lines if lines.is_empty() => bail!("{} has no lines", path.display()),
            lines => Ok(lines),
        }
    }

    fn embed_texts(
        &self,
        device: &Device,
        loaded: &Loaded,
        texts: &[&str],
    ) -> Result<Vec<Vec<f32>>> {
        let options = px_encode_options { truncate: 1, ..defaults(px_encode_options_init)? };
        let mask = loaded.model.inputs()?.iter().position(|port| port.name.contains("mask"));
        // A batch is padded to its longest text, so texts of similar length go together.
        let mut order: Vec<usize> = (0..texts.len()).collect();
        order.sort_by_key(|&at| texts[at].len());
        let (mut vectors, bar) =
            (vec![Vec::new(); texts.len()], progress_bar("embedding", texts.len()));
        for batch in order.chunks(if mask.is_some() { BATCH_SIZE } else { 1 }) {
            let inputs = encode_texts(
                device,
                loaded,
                &batch.iter().map(|&at| texts[at]).collect::<Vec<_>>(),
                &options,
            )?;
            let count = |mask: Vec<i32>| {
                mask.chunks(mask.len() / batch.len())
                    .map(|row| row.iter().sum::<i32>() as usize)
                    .collect()
            };
            let lengths: Option<Vec<usize>> =
                mask.map(|at| device.read(&inputs[at]).map(count)).transpose()?;
            let output = &device.predict(&loaded.model, &inputs)?[0];
            for (&at, vector) in batch.iter().zip(pool(
                device,
                output,
                lengths.as_deref(),
                self.pooling.unwrap_or(Pooling::Mean),
            )?) {
                vectors[at] = vector;
            }
            bar.inc(batch.len() as u64);
        }
        Ok(vectors)
    }

    fn embed_pictures(&self, device: &Device, loaded: &Loaded) -> Result<Vec<Vec<f32>>> {
        let mut vectors = Vec::new();
        for path in progress_bar("embedding", self.images.len()).wrap_iter(self.images.chunks(1)) {
            let output = &device
                .predict(&loaded.model, &[self.pictures.load(device, &loaded.model, path)?])?[0];
            vectors.extend(pool(device, output, None, self.pooling.unwrap_or(Pooling::First))?);
        }
        Ok(vectors)
    }
}
