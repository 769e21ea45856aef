//! `generate` and `chat`.

use std::io::{self, IsTerminal, Write};

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use pulsatrix::*;
use serde_json::json;

use crate::Context;
use crate::interrupts::{Interrupted, catch_interrupts, is_interrupted, release_interrupts};
use crate::library::{Message, State, defaults};
use crate::loading::{Format, Loaded, ModelArguments};
use crate::terminal::{escaped, note, say};

const NO_TEMPLATE: &str = "the model has no chat template, so it can only continue a text";

/// Answer a prompt with a language model, or continue a text
///
/// If the model has a chat template, the prompt is a user's message. Otherwise it is the start of a text.
#[derive(Args)]
#[command(
    after_help = "Example: pulsatrix generate SmolLM2-135M-Instruct --prompt \"Why is the sky blue?\" --tokens 60"
)]
pub struct Prompt {
    /// The question, or the start of the text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Continue the prompt as it is, without the chat template
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    #[command(flatten)]
    shared: Shared,
}

/// Hold a conversation with a language model
///
/// Each line of the input is a message. Ctrl-C ends a reply, and Ctrl-D the conversation.
#[derive(Args)]
pub struct Chat {
    #[command(flatten)]
    shared: Shared,
}

#[derive(Args)]
struct Shared {
    #[command(flatten)]
    model: ModelArguments,
    /// Instructions that come before the conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most tokens of a reply
    #[arg(long, default_value_t = 512, value_name = "N")]
    tokens: usize,
    /// 0 takes the most likely token, and higher values draw more freely
    #[arg(long, default_value_t = 0.0, value_name = "X", help_heading = "Sampling")]
    temperature: f64,
    /// Draw only from so many of the most likely tokens; 0 is all
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = "Sampling")]
    top_k: u32,
    /// Draw only from the most likely tokens that together have this probability
    #[arg(long, default_value_t = 1.0, value_name = "X", help_heading = "Sampling")]
    top_p: f64,
    /// Drop the tokens that are less than this many times as likely as the best
    #[arg(long, default_value_t = 0.0, value_name = "X", help_heading = "Sampling")]
    min_p: f64,
    /// Above 1, tokens that have appeared become less likely
    #[arg(long, default_value_t = 1.0, value_name = "X", help_heading = "Sampling")]
    repetition_penalty: f64,
    /// The seed of the draws
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = "Sampling")]
    seed: u64,
    /// End a reply before this text; repeat it for several
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = "Sampling")]
    stop: Vec<String>,
}

impl Shared {
    fn load(&self, context: &Context) -> Result<Loaded<'_>> {
        let loaded = self.model.load(&context.device)?;
        let shown = self.model.path.display();
        ensure!(
            loaded.predicts_tokens()?,
            "{shown} is not a language model that takes only tokens and returns logits for each token"
        );
        if loaded.format == Format::Onnx {
            let (state, options) =
                (State::new(&context.device)?, defaults(px_generate_options_init)?);
            state
                .generate((&loaded.model, None), &[0], 1, (options, &[]), &mut |_| Ok(()))
                .with_context(|| {
                    format!("{shown} cannot generate; use the model's folder or a GGUF file")
                })?;
        }
        Ok(loaded)
    }

    fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| ("system", text.clone())).collect()
    }

    /// Prints the reply as it comes, and returns it.
    fn reply(
        &self,
        context: &Context,
        loaded: &Loaded,
        state: &State,
        prompt: &[i32],
    ) -> Result<String> {
        let options = px_generate_options {
            temperature: self.temperature,
            top_k: self.top_k.into(),
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            seed: self.seed,
            ..defaults(px_generate_options_init)?
        };
        let (mut text, mut out) = (String::new(), io::stdout());
        let is_terminal = out.is_terminal();
        let mut receive = |piece: &str| {
            text += piece;
            if !context.json {
                write!(
                    out,
                    "{}",
                    if is_terminal { escaped(piece, &['\n', '\t']) } else { piece.into() }
                )?;
            }
            Ok(out.flush()?)
        };
        let model = (&loaded.model, Some(loaded.tokenizer()?));
        let (tokens, result) =
            state.generate(model, prompt, self.tokens, (options, &self.stop), &mut receive)?;
        let reason = match result.stop_reason {
            PX_STOPPED_END_TOKEN => "end",
            PX_STOPPED_STRING => "stop",
            PX_STOPPED_CONTEXT => "context",
            PX_STOPPED_REQUEST => "interrupted",
            _ => "length",
        };
        match context.json {
            true => say!(
                "{}",
                json!({
                    "text": text, "tokens": tokens, "stop_reason": reason, "prompt_tokens": prompt.len(),
                    "prompt_seconds": result.prompt_seconds, "seconds": result.seconds,
                })
            ),
            false => say!(""),
        }
        if result.stop_reason == PX_STOPPED_CONTEXT {
            note!("the model's context is full");
        }
        Ok(text)
    }
}

impl Prompt {
    pub fn run(&self, context: &Context) -> Result<()> {
        let loaded = self.shared.load(context)?;
        let (tokenizer, mut messages) = (loaded.tokenizer()?, self.shared.opening());
        messages.push(("user", self.prompt.clone()));
        let prompt = match if self.raw { None } else { tokenizer.encode_chat(&messages)? } {
            Some(ids) => ids,
            None if self.shared.system.is_some() => bail!("{NO_TEMPLATE}; leave out --system"),
            None => tokenizer.encode(&self.prompt, 0)?,
        };
        catch_interrupts();
        self.shared.reply(context, &loaded, &State::new(&context.device)?, &prompt)?;
        ensure!(!is_interrupted(), Interrupted);
        Ok(())
    }
}

impl Chat {
    pub fn run(&self, context: &Context) -> Result<()> {
        let loaded = self.shared.load(context)?;
        let (tokenizer, state) = (loaded.tokenizer()?, State::new(&context.device)?);
        let encode = |messages: &[Message]| tokenizer.encode_chat(messages)?.context(NO_TEMPLATE);
        let mut messages = self.shared.opening();
        // A model that cannot chat says so before the user has typed anything.
        encode(&[&messages[..], &[("user", "Hello".into())]].concat())?;
        let mut lines = io::stdin().lines();
        loop {
            // Between replies, Ctrl-C ends the program.
            release_interrupts();
            if io::stdin().is_terminal() {
                write!(io::stderr(), "> ")?;
            }
            let Some(line) = lines.next().transpose().context("cannot read the input")? else {
                return Ok(());
            };
            if !line.trim().is_empty() {
                catch_interrupts();
                messages.push(("user", line));
                let reply = self.shared.reply(context, &loaded, &state, &encode(&messages)?)?;
                messages.push(("assistant", reply));
            }
        }
    }
}
