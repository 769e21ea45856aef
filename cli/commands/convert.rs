use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::Context;
use crate::files::{check_output, check_unused};
use crate::loading::{Format, ModelArguments};
use crate::terminal::say;

/// Write a model in another format, quantize it, or merge an adapter into it
#[derive(Args)]
#[command(after_help = "Example: pulsatrix convert SmolLM2-135M small.gguf --quantize q4_k")]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// A name that ends in .gguf, .onnx or .safetensors (a checkpoint), or else a Hugging Face folder
    output: PathBuf,
    /// Replace the output if it exists
    #[arg(long)]
    force: bool,
}

impl Arguments {
    pub fn run(&self, context: &Context) -> Result<()> {
        check_output(&self.output, self.model.paths())?;
        let loaded = self.model.load(&context.device)?;
        check_unused(&self.output, self.force)?;
        if self.model.has_adapter() {
            loaded.merge_adapter()?;
        }
        loaded.save(&self.output)?;
        let (format, shown) = (Format::named_by(&self.output).name(), self.output.display());
        match context.json {
            true => say!("{}", json!({"output": shown.to_string(), "format": format})),
            false => say!("wrote {shown} ({format})"),
        }
        Ok(())
    }
}
