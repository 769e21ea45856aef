use std::f64::consts::TAU;

use pulsatrix::*;

use super::estimate::ELEMENTARY;
use super::{Estimate, exact};
use crate::support::{Dtype, F64};

/// In radians per position, with its error in f64.
fn frequency(options: &px_rope_options, pair: usize, turned: usize) -> Estimate {
    let exponent = exact(-2.0 * pair as f64) / exact(turned as f64);
    let plain = (exponent * exact(options.theta).ln()).exp();
    let stretched = plain / exact(options.stretch);
    let (short, long) = (options.short_wavelength, options.long_wavelength);
    if options.ramp_end > 0.0 {
        let share = (pair as f64 - options.ramp_start) / (options.ramp_end - options.ramp_start);
        return plain + Estimate::rounded(share.clamp(0.0, 1.0)) * (stretched - plain);
    }
    match TAU / plain.value {
        wavelength if wavelength < short => plain,
        wavelength if wavelength > long => stretched,
        _ => {
            let [fast, slow] = [short, long].map(|length| Estimate::rounded(TAU) / exact(length));
            stretched + (plain - slow) / (fast - slow) * (plain - stretched)
        }
    }
}

/// Turns the vectors of `x`, which has `[heads, channels]` for each of `positions`.
pub fn rope(
    dtype: Dtype,
    x: &[Estimate],
    sizes: &[usize],
    positions: &[f64],
    options: &px_rope_options,
    inverse: bool,
) -> Vec<Estimate> {
    let (heads, channels) = (sizes[0], sizes[1]);
    let turned = if options.channels == 0 { channels } else { options.channels as usize };
    let frequencies: Vec<_> =
        (0..turned / 2).map(|pair| frequency(options, pair, turned)).collect();
    let mut out = x.to_vec();
    for (index, vector) in out.chunks_mut(channels).enumerate() {
        let position = if inverse { -positions[index / heads] } else { positions[index / heads] };
        for (pair, &frequency) in frequencies.iter().enumerate() {
            // The angle is found in f64, perhaps by way of whole turns. Only what is left of a
            // turn may be rounded to the computed type, which costs two roundoffs of 2 pi.
            let angle =
                exact(position) * frequency / Estimate::rounded(TAU) * Estimate::rounded(TAU);
            let error =
                angle.error * F64.roundoff() / dtype.computed().roundoff() + 2.0 * TAU + ELEMENTARY;
            let [sin, cos] =
                [libm::sin, libm::cos].map(|of| Estimate { value: of(angle.value), error });
            let (first, second) = match options.pairing {
                PX_PAIRING_HALVES => (pair, pair + turned / 2),
                _ => (2 * pair, 2 * pair + 1),
            };
            let (a, b) = (vector[first], vector[second]);
            (vector[first], vector[second]) = (a * cos - b * sin, a * sin + b * cos);
        }
    }
    out
}
