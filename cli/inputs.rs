//! Turns pictures, texts or arrays into a model's inputs.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use pulsatrix::{px_encode_options, px_encode_options_init};

use crate::library::{Device, Model, Tensor, defaults, is_float};
use crate::loading::Loaded;
use crate::pictures::PictureArguments;
use crate::terminal::counted;

#[derive(Args)]
pub struct InputArguments {
    /// A PNG, JPEG, WebP or BMP picture; there may be several
    #[arg(long = "image", value_name = "FILE", num_args = 1.., group = "source")]
    pub images: Vec<PathBuf>,
    /// A text; repeat it for several
    #[arg(long = "text", value_name = "TEXT", allow_hyphen_values = true, group = "source")]
    pub texts: Vec<String>,
    /// An NPY array; repeat it for each of the model's inputs, in their order
    #[arg(long = "input", value_name = "FILE", group = "source")]
    pub arrays: Vec<PathBuf>,
    #[command(flatten)]
    pictures: PictureArguments,
}

/// The inputs for one picture, one text or all the arrays.
pub struct Sample {
    pub name: String,
    pub tensors: Vec<Tensor>,
}

impl InputArguments {
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.images.iter().chain(&self.arrays)
    }

    pub fn count(&self) -> usize {
        self.images.len() + self.texts.len() + usize::from(!self.arrays.is_empty())
    }

    pub fn sample(&self, device: &Device, loaded: &Loaded, index: usize) -> Result<Sample> {
        Ok(if let Some(path) = self.images.get(index) {
            let picture = self.pictures.load(device, &loaded.model, std::slice::from_ref(path))?;
            Sample { name: path.display().to_string(), tensors: vec![picture] }
        } else if let Some(text) = self.texts.get(index) {
            let tensors =
                encode_texts(device, loaded, &[text], &defaults(px_encode_options_init)?)?;
            Sample { name: text.clone(), tensors }
        } else {
            let tensors = load_arrays(device, &loaded.model, &self.arrays)?;
            Sample { name: self.arrays[0].display().to_string(), tensors }
        })
    }
}

/// An array that has one axis less than its input is taken for a batch of one.
pub fn load_arrays(device: &Device, model: &Model, paths: &[PathBuf]) -> Result<Vec<Tensor>> {
    let ports = model.inputs()?;
    let names = ports.iter().map(|port| &*port.name).collect::<Vec<_>>().join(", ");
    ensure!(
        paths.len() == ports.len(),
        "the model has {} ({names}), but got {}",
        counted(ports.len(), "input"),
        counted(paths.len(), "array")
    );
    let load = |(path, port): (&PathBuf, &crate::library::Port)| {
        let mut array = device.load_tensor(path)?;
        if array.shape().len() + 1 == port.shape.len() {
            let shape = [&[1], &array.shape()[..]].concat();
            array = array.reshaped(&shape)?;
        }
        let (shown, name) = (path.display(), &port.name);
        ensure!(
            is_float(port.dtype) || !is_float(array.dtype()),
            "{shown} holds floats, but the input {name} takes integers"
        );
        if is_float(port.dtype) { Ok(array) } else { device.cast(&array, port.dtype) }
    };
    paths.iter().zip(&ports).map(load).collect()
}

/// Each input gets what its name asks for, and the first one the token ids.
pub fn encode_texts(
    device: &Device,
    loaded: &Loaded,
    texts: &[&str],
    options: &px_encode_options,
) -> Result<Vec<Tensor>> {
    let ports = loaded.model.inputs()?;
    let takes_tokens =
        ports.first().is_some_and(|port| !is_float(port.dtype) && port.shape.len() == 2);
    ensure!(takes_tokens, "the model takes no text; `pulsatrix info` shows its inputs");
    let encoded = loaded.tokenizer()?.encode_batch(device, texts, options);
    // The library's advice names an option that the command does not have.
    let [ids, mask, types] =
        encoded.map_err(|error| anyhow!(error.to_string().replace("set truncate, or ", "")))?;
    let shape = ids.shape();
    ensure!(shape[1] > 0, "the text is empty");
    let positions: Vec<i32> = (0..shape[0]).flat_map(|_| 0..shape[1] as i32).collect();
    let positions = device.tensor(&positions, &shape)?;
    let mut inputs = Vec::new();
    for (index, port) in ports.iter().enumerate() {
        let source = match &port.name {
            name if name.contains("mask") => &mask,
            name if name.contains("type") || name.contains("segment") => &types,
            name if name.contains("position") => &positions,
            _ if index == 0 => &ids,
            name => {
                bail!(
                    "the model's input {name} cannot be made from a text; give arrays with --input"
                )
            }
        };
        inputs.push(device.cast(source, port.dtype)?);
    }
    Ok(inputs)
}
