use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail, ensure};
use clap::{ArgGroup, Args, ValueEnum};
use pulsatrix::*;
use serde_json::json;

use super::run::ranked;
use crate::Context;
use crate::files::{check_output, extension};
use crate::inputs::{InputArguments, Sample, encode_texts};
use crate::library::{Device, Explainer, Page, State, Tensor, defaults};
use crate::loading::{Loaded, ModelArguments};
use crate::terminal::{note, say, significant, spinner};

/// Show which pixels, tokens or values decide a model's output
#[derive(Args)]
#[command(group = ArgGroup::new("source").required(true))]
#[command(after_help = "Example: pulsatrix explain resnet-50 --image cat.jpg --output why.html")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    #[command(flatten)]
    inputs: InputArguments,
    /// Write a report (.html), a heat map of a picture (.png) or the relevance (.npy); it may be repeated
    #[arg(long, short, value_name = "FILE")]
    output: Vec<PathBuf>,
    /// The default chooses by the model's structure, and most-faithful tries several
    #[arg(long, value_enum, default_value = "auto")]
    method: Method,
    /// Let the report show Grad-CAM, integrated gradients, SmoothGrad and occlusion too
    #[arg(long, requires = "output")]
    compare: bool,
    /// Choose only among the methods that are not layer-wise relevance propagation
    #[arg(long)]
    avoid_lrp: bool,
    /// The class to explain, by its name or number [default: the most likely one]
    #[arg(long, value_name = "CLASS")]
    target: Option<String>,
    /// In an output for each token, the token to explain; the first row that `run` prints is 0
    #[arg(long, value_name = "N")]
    position: Option<u32>,
    /// In an output of images, the pixel whose class is explained
    #[arg(long, num_args = 2, value_names = ["ROW", "COLUMN"])]
    pixel: Option<Vec<u32>>,
    /// With a model of sentence-transformers, explain the similarity to this text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "target")]
    similar_to: Option<String>,
    /// With a language model, continue the text by so many tokens, and explain each
    #[arg(long, value_name = "N", requires = "texts", conflicts_with_all = ["target", "similar_to", "pixel", "position"])]
    reply: Option<usize>,
}

#[derive(Clone, Copy, ValueEnum)]
#[repr(u32)]
enum Method {
    Auto = PX_EXPLAIN_AUTO,
    MostFaithful = PX_EXPLAIN_MOST_FAITHFUL,
    GradCam = PX_EXPLAIN_GRAD_CAM,
    IntegratedGradients = PX_EXPLAIN_INTEGRATED_GRADIENTS,
    SmoothGrad = PX_EXPLAIN_SMOOTH_GRAD,
    Occlusion = PX_EXPLAIN_OCCLUSION,
    Gradient = PX_EXPLAIN_GRADIENT,
    InputTimesGradient = PX_EXPLAIN_INPUT_TIMES_GRADIENT,
    Epsilon = PX_EXPLAIN_EPSILON,
    EpsilonPlus = PX_EXPLAIN_EPSILON_PLUS,
    EpsilonPlusFlat = PX_EXPLAIN_EPSILON_PLUS_FLAT,
    EpsilonAlpha2Beta1 = PX_EXPLAIN_EPSILON_ALPHA2_BETA1,
    Attnlrp = PX_EXPLAIN_ATTN_LRP,
    CpLrp = PX_EXPLAIN_CP_LRP,
    CpLrpGamma = PX_EXPLAIN_CP_LRP_GAMMA,
}

fn method_name(method: px_explain_method) -> String {
    let found = Method::value_variants().iter().find(|&&own| own as px_explain_method == method);
    found
        .and_then(Method::to_possible_value)
        .map_or_else(|| method.to_string(), |own| own.get_name().into())
}

/// By its name, its number, or one of its names, as in ImageNet's "tabby, tabby cat".
fn find_class(loaded: &Loaded, wanted: &str) -> Result<usize> {
    let labels: Vec<String> =
        (0..loaded.model.class_count()?).map(|class| loaded.label(class)).collect::<Result<_>>()?;
    let named = |matches: &dyn Fn(&str) -> bool| labels.iter().position(|label| matches(label));
    named(&|label| label == wanted)
        .or(wanted.parse::<u32>().ok().map(|class| class as usize))
        .or(named(&|label| label.split(", ").any(|name| name == wanted)))
        .with_context(|| format!("the model has no class {wanted:?}"))
}

fn token_texts(loaded: &Loaded, ids: &[i32]) -> Result<Vec<String>> {
    ids.iter().map(|&id| loaded.tokenizer()?.decode(&[id])).collect()
}

impl Arguments {
    pub fn run(&self, context: &Context) -> Result<()> {
        ensure!(self.inputs.count() == 1, "give a single picture or text to explain");
        for path in &self.output {
            check_output(path, self.model.paths().chain(self.inputs.paths()))?;
            match &*extension(path) {
                "html" | "htm" | "npy" => {}
                "png" => ensure!(
                    self.inputs.texts.is_empty(),
                    "a text has no heat map; write an .html report"
                ),
                _ => bail!("{} must end in .html, .png or .npy", path.display()),
            }
        }
        let loaded = self.model.load(&context.device)?;
        let sample = self.inputs.sample(&context.device, &loaded, 0)?;
        let mut options = defaults(px_explain_options_init)?;
        (options.method, options.avoid_lrp) =
            (self.method as px_explain_method, self.avoid_lrp.into());
        if let Some(target) = &self.target {
            options.target = find_class(&loaded, target)? as i64;
        }
        options.position = self.position.map_or(options.position, i64::from);
        if let Some(pixel) = &self.pixel {
            options.pixel = [pixel[0].into(), pixel[1].into()];
        }
        match self.reply {
            Some(most) => self.explain_reply(context, &loaded, sample, most, options),
            None => self.explain_output(context, &loaded, &sample, options),
        }
    }

    /// The default is the largest output at the last position, which for some models means nothing.
    fn check_subject(&self, device: &Device, loaded: &Loaded, sample: &Sample) -> Result<()> {
        if self.similar_to.is_some() || self.position.is_some() || !self.inputs.arrays.is_empty() {
            return Ok(());
        }
        let output = &device.predict(&loaded.model, &sample.tensors)?[0];
        let is_sequence = output.shape().len() == 3 && !loaded.predicts_tokens()?;
        ensure!(
            !is_sequence || !loaded.has_classes()?,
            "the model predicts a class for each token; choose a token with --position"
        );
        ensure!(
            self.target.is_some()
                || !(is_sequence || loaded.is_embedding(&device.read(output)?)?),
            "the model outputs embeddings, not classes; name another text with --similar-to, \
             or one output with --target"
        );
        Ok(())
    }

    fn explain_output(
        &self,
        context: &Context,
        loaded: &Loaded,
        sample: &Sample,
        options: px_explain_options,
    ) -> Result<()> {
        let (device, input, working) = (&context.device, &sample.tensors[0], spinner("explaining"));
        self.check_subject(device, loaded, sample)?;
        let embed = |text: &String| -> Result<Tensor> {
            let inputs = encode_texts(device, loaded, &[text], &defaults(px_encode_options_init)?)?;
            Ok(device.predict(&loaded.model, &inputs)?.swap_remove(0))
        };
        let other = self.similar_to.as_ref().map(embed).transpose()?;
        let node = (sample.tensors.len() > 1)
            .then(|| loaded.model.find_node(&loaded.model.inputs()?[0].name))
            .transpose()?;
        let explainer =
            loaded.model.explainer(&sample.tensors, node.as_ref(), other.as_ref(), options);
        let map = device.zeros(PX_DTYPE_F32, &input.shape())?;
        let (explanations, scores) = (explainer.explain(&map)?, explainer.score(&map)?);
        self.write(loaded, sample, &explainer, &map, 0)?;
        drop(working);

        let relevance: Vec<f64> = device.read(&map)?;
        let tokens = (!self.inputs.texts.is_empty())
            .then(|| token_texts(loaded, &device.read(input)?))
            .transpose()?;
        let rows = relevance.chunks((relevance.len() / map.rows().max(1)).max(1));
        for ((own, score), relevance) in explanations.iter().zip(scores).zip(rows) {
            let class = usize::try_from(own.target).ok();
            let (label, method) =
                (class.map(|class| loaded.label(class)).transpose()?, method_name(own.method));
            // The map of a picture is too long to print.
            let relevance = (input.shape().len() <= 2).then_some(relevance);
            if context.json {
                say!(
                    "{}",
                    json!({
                        "class": class, "label": label, "score": score.score, "method": method, "gain": score.gain,
                        "tokens": tokens, "relevance": relevance,
                    })
                );
                continue;
            }
            let subject = label.map_or("The similarity".into(), |label| format!("{label:?}"));
            say!(
                "{subject} scores {:.3}. The map by {method} has a symmetric relevance gain of {:.3}.",
                score.score,
                score.gain
            );
            for (at, &value) in relevance.unwrap_or_default().iter().enumerate() {
                let name =
                    tokens.as_ref().map_or(format!("position {at}"), |tokens| tokens[at].clone());
                say!("{:>12}  {name}", significant(value, 4));
            }
        }
        if self.output.is_empty() && input.shape().len() > 2 && !context.json {
            note!("to see the map, add --output FILE.html or --output FILE.png");
        }
        Ok(())
    }

    fn explain_reply(
        &self,
        context: &Context,
        loaded: &Loaded,
        mut sample: Sample,
        most: usize,
        options: px_explain_options,
    ) -> Result<()> {
        let (device, working) = (&context.device, spinner("explaining"));
        let mut ids: Vec<i32> = device.read(&sample.tensors[0])?;
        let (start, greedy) = (ids.len(), defaults(px_generate_options_init)?);
        ids.extend(
            State::new(device)?
                .generate((&loaded.model, None), &ids, most, (greedy, &[]), &mut |_| Ok(()))?
                .0,
        );
        ensure!(ids.len() > start, "the reply has no token to explain");
        sample.tensors = vec![device.tensor(&ids, &[1, ids.len()])?];
        let explainer = loaded.model.explainer(&sample.tensors, None, None, options);
        let map = device.zeros(PX_DTYPE_F32, &[ids.len() - start, ids.len()])?;
        explainer.explain_reply(start, &map)?;
        self.write(loaded, &sample, &explainer, &map, start)?;
        drop(working);

        let (tokens, relevance): (_, Vec<f64>) = (token_texts(loaded, &ids)?, device.read(&map)?);
        for (at, row) in (start..).zip(relevance.chunks(ids.len())) {
            let sources: Vec<_> =
                ranked(&row[..at], 3).into_iter().map(|own| &tokens[own]).collect();
            match context.json {
                true => say!(
                    "{}",
                    json!({"token": tokens[at], "tokens": tokens[..at], "relevance": row[..at]})
                ),
                false => say!("{:?} owes most to {sources:?}", tokens[at]),
            }
        }
        Ok(())
    }

    fn write(
        &self,
        loaded: &Loaded,
        sample: &Sample,
        explainer: &Explainer,
        map: &Tensor,
        prompt_length: usize,
    ) -> Result<()> {
        let mut methods = vec![self.method as px_explain_method];
        let others = [
            PX_EXPLAIN_GRAD_CAM,
            PX_EXPLAIN_INTEGRATED_GRADIENTS,
            PX_EXPLAIN_SMOOTH_GRAD,
            PX_EXPLAIN_OCCLUSION,
        ];
        methods.extend(
            others
                .into_iter()
                .filter(|&own| self.compare && own != self.method as px_explain_method),
        );
        let tokenizer = (!self.inputs.texts.is_empty()).then(|| loaded.tokenizer()).transpose()?;
        // A page that is passed on should not tell where its picture was kept.
        let file = self.inputs.paths().next().map(PathBuf::as_path).and_then(Path::file_name);
        let title = file.map_or(sample.name.as_str().into(), |name| name.to_string_lossy());
        let page = Page { title: &title, methods: &methods, tokenizer, prompt_length };
        self.output.iter().try_for_each(|path| match &*extension(path) {
            "npy" => map.save(path),
            "png" => map.write_heatmap(&sample.tensors[0], path),
            _ => explainer.write_report(&page, path),
        })
    }
}
