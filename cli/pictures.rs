//! Turns picture files into a model's input.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use image::RgbImage;
use image::imageops::{self, FilterType};
use pulsatrix::{PX_DTYPE_F32, PX_ERROR_STATE};

use crate::library::{Device, Model, Tensor, unless};
use crate::terminal::progress_bar;

#[derive(Args)]
pub struct PictureArguments {
    /// How the model wants its pixels, if it has no folder that says so, as with an ONNX file
    #[arg(long, value_enum, value_name = "RANGE", help_heading = "Pictures")]
    normalize: Option<Normalization>,
    /// With --normalize, the side of the square that a picture becomes [default: the model's]
    #[arg(long, value_name = "PIXELS", requires = "normalize", help_heading = "Pictures")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=8192))]
    size: Option<u16>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Normalization {
    /// ImageNet's mean and deviation, as in torchvision and timm
    Imagenet,
    /// From 0 to 1
    Unit,
    /// From -1 to 1
    Signed,
    /// From 0 to 255
    Bytes,
}

impl Normalization {
    fn apply(self, value: f32, channel: usize) -> f32 {
        match self {
            Self::Imagenet => {
                (value / 255.0 - [0.485, 0.456, 0.406][channel]) / [0.229, 0.224, 0.225][channel]
            }
            Self::Unit => value / 255.0,
            Self::Signed => value / 127.5 - 1.0,
            Self::Bytes => value,
        }
    }
}

impl PictureArguments {
    /// A batch with a row for each file.
    pub fn load(&self, device: &Device, model: &Model, paths: &[PathBuf]) -> Result<Tensor> {
        let ports = model.inputs()?;
        let (mut shape, is_channels_last) =
            match ports.iter().map(|port| &port.shape[..]).collect::<Vec<_>>()[..] {
                [own @ [_, 1 | 3, _, _]] => (own.to_vec(), false),
                [own @ [_, _, _, 1 | 3]] => (own.to_vec(), true),
                _ => bail!("the model takes no pictures; `pulsatrix info` shows its inputs"),
            };
        let sides = if is_channels_last { 1..3 } else { 2..4 };
        if let Some(size) = self.size {
            shape[sides.clone()].fill(size.into());
        }
        shape[0] = paths.len();
        let batch = device.zeros(PX_DTYPE_F32, &shape)?;
        shape[0] = 1;
        for (row, path) in progress_bar("reading", paths.len()).wrap_iter(paths.iter().enumerate())
        {
            let picture = device.load_picture(path)?;
            let prepared = if let Some(normalization) = self.normalize {
                let [height, width] = [shape[sides.start], shape[sides.start + 1]];
                ensure!(
                    height * width > 1,
                    "the model takes pictures of any size; choose one with --size"
                );
                let pixels = fitted(device, &picture, height as u32, width as u32)?;
                let channels = shape[if is_channels_last { 3 } else { 1 }];
                device.tensor(
                    &normalized(&pixels, normalization, channels, is_channels_last),
                    &shape,
                )?
            } else {
                let out = device.zeros(PX_DTYPE_F32, &shape)?;
                unless(PX_ERROR_STATE, model.prepare_picture(&picture, &out))?.context(
                    "the model does not specify how to normalize pixels; give --normalize \
                     imagenet, unit, signed or bytes",
                )?;
                out
            };
            batch.copy_row(row, &prepared, 0)?;
        }
        Ok(batch)
    }
}

/// Resizes the largest centred part of a picture that has the wanted proportions.
fn fitted(device: &Device, picture: &Tensor, height: u32, width: u32) -> Result<RgbImage> {
    let [rows, columns] = [0, 1].map(|axis| picture.shape()[axis] as u32);
    let whole = RgbImage::from_raw(columns, rows, device.read(picture)?)
        .context("the picture is not RGB")?;
    let scale = (f64::from(rows) / f64::from(height)).min(f64::from(columns) / f64::from(width));
    let [tall, wide] =
        [height, width].map(|side| ((f64::from(side) * scale).round() as u32).max(1));
    let part = imageops::crop_imm(&whole, (columns - wide) / 2, (rows - tall) / 2, wide, tall);
    Ok(imageops::resize(&*part, width, height, FilterType::Triangle))
}

fn normalized(
    pixels: &RgbImage,
    normalization: Normalization,
    channels: usize,
    is_channels_last: bool,
) -> Vec<f32> {
    let count = pixels.pixels().len();
    let mut out = vec![0.0; count * channels];
    for (at, pixel) in pixels.pixels().enumerate() {
        let [red, green, blue] = pixel.0.map(f32::from);
        let values = if channels == 1 {
            [0.299 * red + 0.587 * green + 0.114 * blue; 3]
        } else {
            [red, green, blue]
        };
        for (channel, &value) in values[..channels].iter().enumerate() {
            let place =
                if is_channels_last { at * channels + channel } else { channel * count + at };
            out[place] = normalization.apply(value, channel);
        }
    }
    out
}
