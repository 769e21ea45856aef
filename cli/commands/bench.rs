use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::{ArgGroup, Args, value_parser};
use pulsatrix::*;
use serde_json::{Value, json};

use crate::Context;
use crate::files::check_output;
use crate::inputs::InputArguments;
use crate::library::{Device, Port, State, Tensor, defaults, is_float};
use crate::loading::{Format, Loaded, ModelArguments};
use crate::terminal::{megabytes, say, spinner};

const LEAST_RUNS: usize = 3;
const USUAL_SIDE: usize = 224;
const SHOWN_PROFILE_LINES: usize = 16;

/// Time a model, and show which ops take the time
///
/// Without an input, the model gets random numbers. A language model reads a prompt and continues it.
#[derive(Args)]
#[command(group = ArgGroup::new("source"))]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    inputs: InputArguments,
    /// The rows of a batch of random inputs
    #[arg(long, value_name = "N", conflicts_with = "source", value_parser = value_parser!(u32).range(1..))]
    batch: Option<u32>,
    /// The tokens of a random text
    #[arg(long, default_value_t = 128, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    length: u32,
    /// The tokens that a language model generates
    #[arg(long, default_value_t = 32, value_name = "N", value_parser = value_parser!(u32).range(2..))]
    tokens: u32,
    /// For how long to repeat the work, after one run that warms it up
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// Write the profiled run as a JSON trace, which Perfetto opens
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Arguments {
    pub fn run(&self, context: &Context) -> Result<()> {
        if let Some(trace) = &self.trace {
            check_output(trace, self.model.paths().chain(self.inputs.paths()))?;
        }
        let (device, start) = (&context.device, Instant::now());
        let loaded = self.model.load(device)?;
        let load_seconds = start.elapsed().as_secs_f64();
        let is_pretrained = matches!(loaded.format, Format::Folder | Format::Gguf);
        let generates = is_pretrained
            && self.inputs.count() == 0
            && self.batch.is_none()
            && loaded.predicts_tokens()?;
        let (mut result, summary, profile) = if generates {
            let (prompt, work) = self.generation(device, &loaded)?;
            let runs = self.repeat(&work)?;
            let reading =
                median(runs.iter().map(|own| prompt as f64 / own.prompt_seconds).collect());
            let rate = |own: &px_generation| {
                (own.token_count as f64 - 1.0) / (own.seconds - own.prompt_seconds)
            };
            let writing = median(runs.iter().map(rate).collect());
            let result = json!({"runs": runs.len(), "prompt_tokens_per_second": reading, "tokens_per_second": writing});
            let summary = format!(
                "reads {prompt} tokens at {reading:.0} a second, and generates {writing:.1} a second"
            );
            (result, summary, device.profile(|| work().map(drop))?)
        } else {
            let inputs = match self.inputs.count() {
                0 => loaded
                    .model
                    .inputs()?
                    .iter()
                    .map(|port| self.random(device, port))
                    .collect::<Result<_>>()?,
                _ => self.inputs.sample(device, &loaded, 0)?.tensors,
            };
            let outputs = device.predict(&loaded.model, &inputs)?;
            let work = || {
                let start = Instant::now();
                loaded.model.predict_into(&inputs, &outputs)?;
                device.synchronize().map(|()| start.elapsed().as_secs_f64())
            };
            let runs = self.repeat(work)?;
            let (count, seconds, shape) =
                (runs.len(), median(runs), inputs.first().map(Tensor::shape).unwrap_or_default());
            let summary = format!("takes {:.3} ms for an input of {shape:?}", 1e3 * seconds);
            (
                json!({"runs": count, "seconds": seconds, "shape": shape}),
                summary,
                device.profile(|| work().map(drop))?,
            )
        };
        self.trace.iter().try_for_each(|path| profile.write_trace(path))?;
        let (properties, memory) = (device.describe()?, device.peak_bytes()?);
        if context.json {
            (result["device"], result["threads"]) =
                (properties.name.into(), properties.threads.into());
            (result["load_seconds"], result["peak_memory"]) = (load_seconds.into(), memory.into());
            result["profile"] = Value::Array(profile.rows()?);
            say!("{result}");
            return Ok(());
        }
        say!(
            "On {}, the model {summary} (the median of {} runs).",
            properties.name,
            result["runs"]
        );
        say!("It loaded in {load_seconds:.2} s, and took at most {}.", megabytes(memory));
        say!("");
        for line in profile.text()?.lines().take(SHOWN_PROFILE_LINES) {
            say!("{line}");
        }
        Ok(())
    }

    fn repeat<T>(&self, work: impl Fn() -> Result<T>) -> Result<Vec<T>> {
        let _spinner = spinner("timing");
        work()?;
        let (start, mut runs) = (Instant::now(), Vec::new());
        while runs.len() < LEAST_RUNS || start.elapsed().as_secs_f64() < self.seconds {
            runs.push(work()?);
        }
        Ok(runs)
    }

    /// The length of a prompt that leaves room for the reply, and the work of continuing it.
    fn generation(
        &self,
        device: &Device,
        loaded: &Loaded,
    ) -> Result<(usize, impl Fn() -> Result<px_generation>)> {
        let room = loaded.model.inputs()?[0].shape[1].saturating_sub(self.tokens as usize);
        let prompt = vec![1; (self.length as usize).min(room).max(1)];
        let length = prompt.len();
        Ok((length, move || {
            let options = px_generate_options {
                flags: PX_GENERATE_IGNORE_END,
                ..defaults(px_generate_options_init)?
            };
            let (state, most) = (State::new(device)?, self.tokens as usize);
            Ok(state
                .generate((&loaded.model, None), &prompt, most, (options, &[]), &mut |_| Ok(()))?
                .1)
        }))
    }

    /// Integers are ones, which suits both token ids and masks.
    fn random(&self, device: &Device, port: &Port) -> Result<Tensor> {
        let mut shape = port.shape.clone();
        if let (Some(rows), Some(batch)) = (shape.first_mut(), self.batch) {
            *rows = batch as usize;
        }
        if is_float(port.dtype) {
            // A model that takes pictures of any size gives their sides as 1.
            if let [_, 3, height @ 1, width @ 1] | [_, height @ 1, width @ 1, 3] = &mut shape[..] {
                (*height, *width) = (USUAL_SIDE, USUAL_SIDE);
            }
            return device.normal(&shape);
        }
        // The model gives its context as the length, or 1 if it knows none.
        if let [_, length] = &mut shape[..] {
            *length = if *length == 1 {
                self.length as usize
            } else {
                (*length).min(self.length as usize)
            };
        }
        let value = i32::from(!port.name.contains("type"));
        device.cast(&device.tensor(&vec![value; shape.iter().product()], &shape)?, port.dtype)
    }
}
