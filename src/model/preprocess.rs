//! From a picture to an image model's input: resize, crop the centre, and normalize, with the sizes
//! and roundings of timm or transformers, and the filters of Pillow.

use std::ops::Range;

use super::Model;
use super::origin::PREPROCESSOR_CONFIG;
use crate::base::{Dtype, Result, ensure, error, zeroed};
use crate::memory::View;
use crate::nn::{Filter, Pictures};
use crate::ops::elementwise::Cast;
use crate::ops::{Operand, bind, expect_dtype, expect_float, expect_shape};

const PILLOW_BITS: u32 = 22;
/// The most positions of a side whose weights are searched for the largest.
const MOST_COMPARED: usize = 1 << 16;

impl Model {
    pub fn prepare_picture(&self, picture: &View, out: &View) -> Result {
        let origin = self
            .take(|state| Ok(state.origin.clone()))?
            .filter(|origin| origin.describes_pictures());
        let origin = origin.ok_or_else(|| {
            error!(
                State,
                "the model has no preprocessing settings: it was not loaded from a timm \
                 folder or a folder with a {PREPROCESSOR_CONFIG}"
            )
        })?;
        let pictures = origin.pictures()?;
        let (shape, [_, height, width]) = (picture.shape(), pictures.shape);
        ensure!(
            shape.len() == 3 && shape[2] == 3 && picture.count() > 0,
            Shape,
            "picture has shape {shape}, expected [height, width, 3] with at least one pixel"
        );
        expect_dtype("picture", picture, Dtype::U8)?;
        expect_float("out", out)?;
        let out = if out.rank() == 4 && out.shape()[0] == 1 { out.at(0) } else { *out };
        expect_shape("out", &out, &pictures.shape.into())?;
        bind(
            &[Operand::input("picture", picture), Operand::output("out", &out)],
            self.device.id(),
        )?;

        let mut bytes = zeroed(picture.count())?;
        self.device.read(picture, &mut bytes)?;
        let [rows, cols] = resized_sides(&pictures, [shape[0], shape[1]]);
        let across =
            |bytes: &[u8], lines| resample(bytes, [lines, shape[1], 3], cols, width, &pictures);
        let down = |bytes: &[u8], len: usize| {
            resample(bytes, [1, shape[0], 3 * len], rows, height, &pictures)
        };
        // Each pass rounds to bytes, so their order shows. timm resizes with Pillow 13, which chooses
        // it like this, and transformers with torchvision, which always starts across.
        let is_tall = shape[0].saturating_sub(rows) > 2 * shape[1].saturating_sub(cols);
        let cropped = match pictures.is_from_timm && is_tall {
            true => across(&down(&bytes, shape[1])?, height)?,
            false => down(&across(&bytes, shape[0])?, width)?,
        };

        let mut values = zeroed::<f32>(cropped.len())?;
        for (index, (value, &byte)) in values.iter_mut().zip(&cropped).enumerate() {
            *value = ((f64::from(byte) * pictures.scale - pictures.mean[index % 3])
                / pictures.deviation[index % 3]) as f32;
        }
        let staged = self.device.tensor(Dtype::F32, [height, width, 3])?;
        self.device.write(&staged, &values)?;
        self.device.run(Cast { src: staged.swapped(1, 2).swapped(0, 1), dst: out })
    }
}

/// Before the crop.
fn resized_sides(pictures: &Pictures, sides: [usize; 2]) -> [usize; 2] {
    let least = pictures.resized;
    if pictures.squashes {
        return least;
    }
    if least[0] == least[1] {
        return sides.map(|side| side * least[0] / sides[0].min(sides[1]));
    }
    let shrink = (sides[0] as f64 / least[0] as f64).min(sides[1] as f64 / least[1] as f64);
    sides.map(|side| (side as f64 / shrink).round_ties_even() as usize)
}

/// Resizes the middle axis to `resized`, and computes only the `kept` positions at its centre. The
/// filter widens with the reduction, so that fine detail does not alias.
fn resample(
    source: &[u8],
    [outer, len, inner]: [usize; 3],
    resized: usize,
    kept: usize,
    &Pictures { filter, is_from_timm, .. }: &Pictures,
) -> Result<Vec<u8>> {
    let (step, margin) = (len as f64 / resized as f64, resized.saturating_sub(kept) as f64 / 2.0);
    let first = if is_from_timm { margin.round_ties_even() } else { margin.floor() } as usize;
    let (mut weights, mut sums) = (zeroed::<f64>(len)?, zeroed::<i64>(inner)?);
    // Both libraries round the weights to fixed point: Pillow to 22 bits, and torchvision to as many as
    // leave the largest within 15. The weights of a long side repeat, so its start stands for all of it.
    let mut bits = PILLOW_BITS;
    for position in (0..resized.min(MOST_COMPARED)).chain([resized - 1]).filter(|_| !is_from_timm) {
        let taps = set_weights(filter, step, position, &mut weights);
        let largest = weights[taps].iter().copied().fold(0.0, f64::max);
        while (largest * f64::from(1 << bits)).round() >= f64::from(1 << 15) {
            bits -= 1;
        }
    }
    let mut out = zeroed(outer * kept * inner)?;
    for position in 0..kept {
        let taps = set_weights(filter, step, first + position, &mut weights);
        let weights = &mut weights[taps.clone()];
        weights.iter_mut().for_each(|weight| *weight = (*weight * f64::from(1 << bits)).round());
        for (line, out) in source.chunks(len * inner).zip(out.chunks_mut(kept * inner)) {
            sums.fill(1 << (bits - 1));
            for (values, &weight) in line[taps.start * inner..].chunks(inner).zip(&*weights) {
                sums.iter_mut()
                    .zip(values)
                    .for_each(|(sum, &value)| *sum += weight as i64 * i64::from(value));
            }
            out[position * inner..]
                .iter_mut()
                .zip(&sums)
                .for_each(|(byte, sum)| *byte = (sum >> bits).clamp(0, 255) as u8);
        }
    }
    Ok(out)
}

/// Returns the source's positions that make a position of the result, and sets their weights, whose sum is 1.
fn set_weights(filter: Filter, step: f64, position: usize, weights: &mut [f64]) -> Range<usize> {
    let (spread, centre) = (step.max(1.0), (position as f64 + 0.5) * step);
    let reach = spread * if matches!(filter, Filter::Cubic) { 2.0 } else { 1.0 };
    let taps = (centre - reach + 0.5) as usize..weights.len().min((centre + reach + 0.5) as usize);
    let weights = &mut weights[taps.clone()];
    for (weight, tap) in weights.iter_mut().zip(taps.clone()) {
        *weight = weigh(filter, ((tap as f64 + 0.5 - centre) / spread).abs());
    }
    let total: f64 = weights.iter().sum();
    weights.iter_mut().for_each(|weight| *weight /= total);
    taps
}

/// The cubic is Keys' with a = -1/2.
fn weigh(filter: Filter, distance: f64) -> f64 {
    match (filter, distance) {
        (Filter::Linear, _) => (1.0 - distance).max(0.0),
        (Filter::Cubic, ..1.0) => (1.5 * distance - 2.5) * distance * distance + 1.0,
        (Filter::Cubic, ..2.0) => ((2.5 - 0.5 * distance) * distance - 4.0) * distance + 2.0,
        (Filter::Cubic, _) => 0.0,
    }
}
