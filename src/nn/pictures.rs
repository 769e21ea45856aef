//! The options that say how pictures become a model's input: timm's, and the preprocessor_config.json
//! of transformers.

use super::{Config, timm};
use crate::base::{Result, ensure, error};

const MAX_SIDE: usize = 16384;
const IMAGENET: [[f64; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];
const CLIP: [[f64; 3]; 2] =
    [[0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]];

/// How a picture is resized.
#[derive(Clone, Copy)]
pub enum Filter {
    Linear,
    Cubic,
}

pub struct Pictures {
    /// Channels, height and width. The input is cut from the centre of the resized picture.
    pub shape: [usize; 3],
    pub filter: Filter,
    /// The height and width of the resized picture if it is squashed, and otherwise their least values.
    pub resized: [usize; 2],
    /// Whether the picture is resized without regard to its proportions.
    pub squashes: bool,
    /// Whether sizes and offsets are rounded as timm rounds them. transformers rounds them down.
    pub is_from_timm: bool,
    /// The factor on each byte, before the mean is taken off.
    pub scale: f64,
    pub mean: Vec<f64>,
    pub deviation: Vec<f64>,
}

/// The image processors of transformers. They differ in their defaults, and in what a size means.
#[derive(Clone, Copy, PartialEq)]
enum Processor {
    Vit,
    Bit,
    ConvNext,
}

/// A `size` or a `crop_size`.
#[derive(Clone, Copy)]
enum Sides {
    Both([usize; 2]),
    Shortest(usize),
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

    pub fn of_timm(config: &mut Config) -> Result<Self> {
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
        let share = crop_share(&mut options)?;
        ensure!(
            shape[0] == 3,
            Unsupported,
            "the model takes {} channels, but pictures have 3",
            shape[0]
        );
        let [mean, deviation] = statistics(&mut options, ["mean", "std"], IMAGENET)?;
        let (resized, scale) =
            ([1, 2].map(|axis| (shape[axis] as f64 / share) as usize), 1.0 / 255.0);
        Ok(Self { shape, filter, resized, squashes, is_from_timm: true, scale, mean, deviation })
    }

    /// From a preprocessor_config.json. One that names no processor has that of the `model_type`.
    pub fn of_transformers(options: &mut Config, model_type: &str) -> Result<Self> {
        let processor = Processor::of(options, model_type)?;
        let (size, filter, usual) = match processor {
            Processor::Vit => (Sides::Both([224; 2]), 2, [[0.5; 3]; 2]),
            Processor::Bit => (Sides::Shortest(224), 3, CLIP),
            Processor::ConvNext => (Sides::Shortest(384), 3, [[0.5; 3]; 2]),
        };
        let filter = match options.count("resample", filter)? {
            2 => Filter::Linear,
            3 => Filter::Cubic,
            other => return Err(options.not_implemented("resample", other)),
        };
        if !options.flag("do_resize", true)? {
            return Err(options.not_implemented("do_resize", false));
        }
        options.refuse(|name| name == "do_pad")?;
        let size = Sides::read(options, "size", size)?;
        let crop = options
            .flag("do_center_crop", processor == Processor::Bit)?
            .then(|| Sides::read(options, "crop_size", Sides::Both([224; 2])).map(Sides::least))
            .transpose()?;
        let (resized, squashes, kept) = match (size, processor) {
            (Sides::Both(sides), _) => (sides, true, Some(sides)),
            (Sides::Shortest(side @ 384..), Processor::ConvNext) => {
                ([side; 2], true, Some([side; 2]))
            }
            (Sides::Shortest(side), Processor::ConvNext) => {
                ([(side as f64 / crop_share(options)?) as usize; 2], false, Some([side; 2]))
            }
            (Sides::Shortest(side), _) => ([side; 2], false, None),
        };
        let [height, width] = crop.or(kept).ok_or_else(|| {
            error!(
                Unsupported,
                "the preprocessor does not crop, so pictures would have no common size"
            )
        })?;
        ensure!(
            height <= resized[0] && width <= resized[1],
            Unsupported,
            "crop_size is larger than size, and padding is not implemented"
        );
        let scale = options.positive("rescale_factor", Some(1.0 / 255.0))?;
        let [mean, deviation] = match options.flag("do_normalize", true)? {
            true => statistics(options, ["image_mean", "image_std"], usual)?,
            false => [vec![0.0; 3], vec![1.0; 3]],
        };
        let scale = if options.flag("do_rescale", true)? { scale } else { 1.0 };
        let shape = [3, height, width];
        Ok(Self { shape, filter, resized, squashes, is_from_timm: false, scale, mean, deviation })
    }
}

impl Processor {
    fn of(options: &mut Config, model_type: &str) -> Result<Self> {
        let class = options.text("image_processor_type")?;
        let Some(class) = class.or(options.text("feature_extractor_type")?) else {
            return Ok(match model_type {
                "dinov2" => Self::Bit,
                "resnet" => Self::ConvNext,
                _ => Self::Vit,
            });
        };
        let family = class.split_once("ImageProcessor").or(class.split_once("FeatureExtractor"));
        match family.map(|(family, _)| family) {
            Some("ViT") => Ok(Self::Vit),
            Some("Bit") => Ok(Self::Bit),
            Some("ConvNext") => Ok(Self::ConvNext),
            _ => Err(options.not_implemented("image_processor_type", format_args!("{class:?}"))),
        }
    }
}

impl Sides {
    /// A single number is of the default's kind.
    fn read(options: &mut Config, name: &str, default: Self) -> Result<Self> {
        let sides = match (options.peek(name), default) {
            (None, _) => default,
            (Some(value), _) if value.is_object() => {
                let mut inner = options.nested(name)?;
                let sides = match inner.has("shortest_edge") {
                    true => Self::Shortest(inner.size("shortest_edge", 0)?),
                    false => Self::Both([inner.size("height", 0)?, inner.size("width", 0)?]),
                };
                inner.refuse(|_| true).map(|()| sides)?
            }
            (Some(value), Self::Shortest(_)) if !value.is_array() => {
                Self::Shortest(options.size(name, 0)?)
            }
            _ => Self::Both(options.sides(name, 0)?),
        };
        ensure!(
            sides.least().iter().all(|side| (1..=MAX_SIDE).contains(side)),
            Format,
            "{name} is {:?}, expected a height and a width from 1 to {MAX_SIDE}",
            sides.least()
        );
        Ok(sides)
    }

    fn least(self) -> [usize; 2] {
        match self {
            Self::Both(sides) => sides,
            Self::Shortest(side) => [side; 2],
        }
    }
}

/// The share of the resized picture's side that the input covers.
fn crop_share(options: &mut Config) -> Result<f64> {
    let share = options.real("crop_pct", 0.875)?;
    match (0.1..=1.0).contains(&share) {
        true => Ok(share),
        false => Err(options.not_implemented("crop_pct", share)),
    }
}

/// The mean and the deviation of each colour.
fn statistics(
    options: &mut Config,
    names: [&str; 2],
    usual: [[f64; 3]; 2],
) -> Result<[Vec<f64>; 2]> {
    let mut read = |which: usize| match options.peek(names[which]).and_then(|all| all.as_f64()) {
        Some(number) => Ok(vec![number; 3]),
        None => options.reals(names[which], &usual[which]),
    };
    let (mean, deviation) = (read(0)?, read(1)?);
    ensure!(
        mean.len() == 3 && deviation.len() == 3 && !deviation.contains(&0.0),
        Format,
        "{} is {mean:?} and {} {deviation:?}, expected 3 numbers each, and no std of 0",
        names[0],
        names[1]
    );
    Ok([mean, deviation])
}
