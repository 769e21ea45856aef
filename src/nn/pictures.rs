//! The options of a timm folder that say how pictures become its input.

use super::{Config, timm};
use crate::base::{Result, ensure};

/// How a picture is resized.
#[derive(Clone, Copy)]
pub enum Filter {
    Linear,
    Cubic,
}

pub struct Pictures {
    /// Channels, height and width.
    pub shape: [usize; 3],
    pub filter: Filter,
    /// The share of the resized picture's side that the input covers.
    pub crop_share: f64,
    /// Whether the picture is resized without regard to its proportions.
    pub squashes: bool,
    pub mean: Vec<f64>,
    pub deviation: Vec<f64>,
}

impl Pictures {
    /// `arguments` are those of the model's constructor.
    pub fn shape(options: &mut Config, arguments: &mut Config) -> Result<[usize; 3]> {
        let sizes = options.reals("input_size", &[3.0, 224.0, 224.0])?;
        let is_valid = sizes.len() == 3
            && sizes.iter().all(|size| size.fract() == 0.0 && (1.0..=16384.0).contains(size));
        ensure!(
            is_valid,
            Format,
            "input_size is {sizes:?}, expected channels, height and width from 1 to 16384"
        );
        Ok([arguments.size("in_chans", sizes[0] as usize)?, sizes[1] as usize, sizes[2] as usize])
    }

    pub fn of(config: &mut Config) -> Result<Self> {
        let mut options = timm::pretrained_options(config)?;
        let shape = Self::shape(&mut options, &mut config.nested("model_args")?)?;
        let filter = match options.text("interpolation")?.as_deref().unwrap_or("bicubic") {
            "bilinear" => Filter::Linear,
            "bicubic" => Filter::Cubic,
            other => {
                return Err(options.not_implemented("interpolation", format_args!("{other:?}")));
            }
        };
        let squashes = match options.text("crop_mode")?.as_deref().unwrap_or("center") {
            "center" => false,
            "squash" => true,
            other => return Err(options.not_implemented("crop_mode", format_args!("{other:?}"))),
        };
        let crop_share = options.real("crop_pct", 0.875)?;
        if !(0.1..=1.0).contains(&crop_share) {
            return Err(options.not_implemented("crop_pct", crop_share));
        }
        let (mean, deviation) = (
            options.reals("mean", &[0.485, 0.456, 0.406])?,
            options.reals("std", &[0.229, 0.224, 0.225])?,
        );
        ensure!(
            shape[0] == 3,
            Unsupported,
            "the model takes {} channels, but pictures have 3",
            shape[0]
        );
        ensure!(
            mean.len() == 3 && deviation.len() == 3 && !deviation.contains(&0.0),
            Format,
            "mean is {mean:?} and std {deviation:?}, expected 3 numbers each, and no std of 0"
        );
        Ok(Self { shape, filter, crop_share, squashes, mean, deviation })
    }
}
