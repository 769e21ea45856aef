use anyhow::Result;
use clap::Args;
use serde_json::json;

use crate::Context;
use crate::library::{Port, dtype_name};
use crate::loading::ModelArguments;
use crate::terminal::{megabytes, say};

/// Show a model's inputs, outputs, size and layers
///
/// Shapes are those of a batch of one. A variable axis shows its usual or largest size, or 1.
#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    model: ModelArguments,
    /// List every layer
    #[arg(long)]
    layers: bool,
}

impl Arguments {
    pub fn run(&self, context: &Context) -> Result<()> {
        let loaded = self.model.load(&context.device)?;
        let (model, memory) = (&loaded.model, context.device.peak_bytes()?);
        let (summary, inputs) = (model.summary()?, model.inputs()?);
        let outputs: Vec<Port> =
            (0..summary.output_count).map(|index| model.output(index)).collect::<Result<_>>()?;
        let layers = self.layers.then(|| model.describe()).transpose()?;
        let (format, dtype) = (loaded.format.name(), dtype_name(summary.dtype));
        if context.json {
            say!(
                "{}",
                json!({
                    "format": format, "parameters": summary.weight_count, "dtype": dtype, "memory": memory,
                    "inputs": inputs, "outputs": outputs, "layers": layers,
                })
            );
            return Ok(());
        }
        say!("format      {format}");
        say!(
            "parameters  {} in {} tensors; floats are {dtype}",
            summary.weight_count,
            summary.parameter_count
        );
        say!("memory      {}", megabytes(memory));
        for (role, ports) in [("input", inputs), ("output", outputs)] {
            for port in ports {
                say!("{role:11} {}: {} {:?}", port.name, dtype_name(port.dtype), port.shape);
            }
        }
        for line in layers.unwrap_or_default().lines() {
            say!("{line}");
        }
        Ok(())
    }
}
