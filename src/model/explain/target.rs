//! What of an output is explained. Each target is a score: the output's elements times a seed, summed.

use crate::base::{Dims, Dtype, Result, Scalar, ensure, error, filled, reserve, zeroed};
use crate::device::Device;
use crate::graph::Focus;
use crate::memory::Tensor;
use crate::ops::elementwise::{Cast, Fill};
use crate::ops::expect::{expect_float, expect_integer, expect_shape};
use crate::ops::{Operand, bind};

/// The largest output; as a contrast, the largest but the target.
pub const TOP: i64 = -1;
pub const NO_CONTRAST: i64 = -2;

#[derive(Clone)]
pub enum Classes {
    All(i64),
    /// One for each sample.
    Each(Tensor),
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "a request has one target, and never a list of them")]
pub enum Target {
    /// A class's output less another's, at one position of a sequence or one pixel.
    Class {
        target: Classes,
        contrast: Classes,
        focus: Focus,
    },
    Seed(Tensor),
    /// The cosine between the output and this.
    Similarity(Tensor),
}

/// The classes that were explained for a sample.
#[derive(Clone, Copy, Default)]
pub struct Choice {
    pub target: Option<usize>,
    pub contrast: Option<usize>,
}

impl Target {
    pub fn has_seed(&self) -> bool {
        matches!(self, Self::Seed(_))
    }

    /// Whether it is the most likely class at the last position, perhaps with a contrast.
    pub fn is_top_at_end(&self) -> bool {
        matches!(self, Self::Class { target: Classes::All(TOP), focus: Focus::Position(-1), .. })
    }

    pub fn focus(&self) -> Focus {
        match *self {
            Self::Class { focus, .. } => focus,
            Self::Seed(_) => Focus::All,
            Self::Similarity(_) => Focus::Similarity,
        }
    }

    /// What the plan takes for it after all other ports.
    pub fn ports(&self, device: &Device, rows: usize) -> Result<Vec<Tensor>> {
        let Self::Similarity(other) = self else { return Ok(Vec::new()) };
        let shape = *other.shape();
        expect_float("similar_to", &**other)?;
        bind(&[Operand::input("similar_to", &**other)], device.id())?;
        ensure!(
            shape.len() >= 2 && [1, rows].contains(&shape[0]),
            Shape,
            "similar_to has shape {shape}, expected 1 or {rows} embeddings"
        );
        Ok(vec![other.map(|own| own.stretched(&shape.with(0, rows)))])
    }

    pub fn check(&self, device: &Device, output: &Dims) -> Result {
        let (target, contrast) = match self {
            Self::Seed(seed) => {
                expect_float("output_seed", &**seed)?;
                expect_shape("output_seed", &**seed, output)?;
                return bind(&[Operand::input("output_seed", &**seed)], device.id());
            }
            Self::Similarity(_) => return Ok(()),
            Self::Class { target, contrast, .. } => (target, contrast),
        };
        for (name, classes) in [("targets", target), ("contrasts", contrast)] {
            if let Classes::Each(tensor) = classes {
                expect_integer(name, tensor)?;
                expect_shape(name, &**tensor, &[output[0]].into())?;
                bind(&[Operand::input(name, &**tensor)], device.id())?;
            }
        }
        Ok(())
    }

    /// Unless the seed is given, `output` holds the model's as f64, and becomes the seed.
    pub fn seed(&self, device: &Device, output: &Tensor) -> Result<(Vec<Choice>, Tensor)> {
        let (targets, contrasts) = match self {
            Self::Seed(seed) => {
                return Ok((filled(seed.shape()[0], Choice::default())?, seed.clone()));
            }
            Self::Similarity(_) => {
                device.run(Fill { value: Scalar::Integer(1), out: output.view() })?;
                return Ok((filled(output.shape()[0], Choice::default())?, output.clone()));
            }
            Self::Class { target, contrast, .. } => (target, contrast),
        };
        let (rows, classes) = (output.shape()[0], output.shape().width());
        let (targets, contrasts) = (targets.read(device, rows)?, contrasts.read(device, rows)?);
        let mut values = zeroed::<f64>(output.count())?;
        device.read(output, &mut values)?;
        let mut choices = Vec::new();
        reserve(&mut choices, rows)?;
        for ((row, target), contrast) in values.chunks_mut(classes).zip(targets).zip(contrasts) {
            let target = choose("target", target, row, None)?;
            let contrast = (contrast != NO_CONTRAST)
                .then(|| choose("contrast", contrast, row, Some(target)))
                .transpose()?;
            row.fill(0.0);
            row[target] = 1.0;
            contrast.into_iter().for_each(|contrast| row[contrast] -= 1.0);
            choices.push(Choice { target: Some(target), contrast });
        }
        device.write(output, &values).map(|()| (choices, output.clone()))
    }
}

impl Classes {
    fn read(&self, device: &Device, rows: usize) -> Result<Vec<i64>> {
        let mut classes = zeroed(rows)?;
        match self {
            &Self::All(class) => classes.fill(class),
            Self::Each(tensor) if tensor.dtype() == Dtype::I64 => {
                device.read(tensor, &mut classes)?
            }
            Self::Each(tensor) => {
                let wide = device.tensor(Dtype::I64, [rows])?;
                device.run(Cast { src: tensor.view(), dst: wide.view() })?;
                device.read(&wide, &mut classes)?;
            }
        }
        Ok(classes)
    }
}

fn choose(name: &str, class: i64, row: &[f64], except: Option<usize>) -> Result<usize> {
    let others = (0..row.len()).filter(|&index| Some(index) != except);
    let chosen = match class {
        // The first NaN, or else the first of the largest.
        TOP => others.reduce(|best, index| {
            if !row[best].is_nan() && (row[index].is_nan() || row[index] > row[best]) {
                index
            } else {
                best
            }
        }),
        _ => usize::try_from(class).ok().filter(|&class| class < row.len()),
    };
    chosen.ok_or_else(|| {
        error!(Argument, "the {name} is {class}, out of range for {} classes", row.len())
    })
}
