//! The options of transformers for rotary positions, and the ways to stretch them over a longer context.

use std::f64::consts::TAU;

use super::Config;
use super::architecture::UNLIMITED_CONTEXT;
use crate::base::{Result, ensure};
use crate::ops::rope::{Pairing, Rotation};

pub struct Positions {
    pub rotation: Rotation,
    /// Stretching the rotation extends it beyond `max_position_embeddings`.
    pub context: usize,
    /// The positions on which the model was trained before it was stretched.
    pub original: f64,
    /// YaRN multiplies queries and keys by it.
    pub magnitude: f64,
}

impl Positions {
    /// Newer versions of transformers write `rope_parameters`, with theta inside. Where an option has two
    /// spellings, this prefers the one that transformers does.
    pub fn read(config: &mut Config, positions: usize, head_size: usize) -> Result<Self> {
        let name = if config.has("rope_scaling") { "rope_scaling" } else { "rope_parameters" };
        let mut inner = config.nested(name)?;
        config.skip("rope_scaling rope_parameters");
        let outer_theta = config.positive("rope_theta", Some(10_000.0))?;
        let theta = inner.positive("rope_theta", Some(outer_theta))?;
        for options in [&mut *config, &mut inner] {
            let share = options.real("partial_rotary_factor", 1.0)?;
            if share != 1.0 {
                return Err(options.not_implemented("partial_rotary_factor", share));
            }
        }
        let mut rotation = Rotation {
            pairing: Pairing::Halves,
            theta,
            channels: 0,
            stretch: 1.0,
            short_wavelength: 0.0,
            long_wavelength: 0.0,
            ramp: [0.0; 2],
        };
        let (mut original, mut magnitude) = (positions as f64, 1.0);
        let kind = inner.text("rope_type")?.or(inner.text("type")?);
        if matches!(kind.as_deref(), Some("llama3" | "yarn")) {
            for options in [&mut inner, config] {
                original = options.positive("original_max_position_embeddings", Some(original))?;
            }
        }
        match kind.as_deref().unwrap_or("default") {
            "default" => {}
            "linear" => rotation.stretch = inner.positive("factor", None)?,
            "llama3" => {
                let (low, high) = (
                    inner.positive("low_freq_factor", None)?,
                    inner.positive("high_freq_factor", None)?,
                );
                ensure!(
                    low < high,
                    Format,
                    "low_freq_factor is {low}, expected more than 0 and less than high_freq_factor, {high}"
                );
                rotation.stretch = inner.positive("factor", None)?;
                (rotation.short_wavelength, rotation.long_wavelength) =
                    (original / high, original / low);
            }
            "yarn" => {
                rotation.stretch = inner.positive("factor", Some(positions as f64 / original))?;
                let [fast, slow] = [inner.real("beta_fast", 0.0)?, inner.real("beta_slow", 0.0)?];
                let turns = [
                    if fast > 0.0 { fast } else { YARN_TURNS[0] },
                    if slow > 0.0 { slow } else { YARN_TURNS[1] },
                ];
                rotation.ramp =
                    yarn_ramp(theta, head_size, original, turns, inner.flag("truncate", true)?);
                let weights = [inner.real("mscale", 0.0)?, inner.real("mscale_all_dim", 0.0)?];
                let [above, below] = if weights.contains(&0.0) { [1.0, 0.0] } else { weights };
                let usual = yarn_magnitude(rotation.stretch, above)
                    / yarn_magnitude(rotation.stretch, below);
                magnitude = inner.positive("attention_factor", Some(usual))?;
            }
            other => return Err(inner.not_implemented("rope_type", format_args!("{other:?}"))),
        }
        let is_stretched_already = original < positions as f64;
        let stretched = if is_stretched_already { 0.0 } else { original * rotation.stretch };
        let context = (stretched as usize).clamp(positions, UNLIMITED_CONTEXT);
        inner.finish().map(|()| Self { rotation, context, original, magnitude })
    }
}

/// YaRN (Peng et al. 2023) leaves a pair alone that turns so often within the original context, and fully
/// stretches one that turns so seldom.
pub const YARN_TURNS: [f64; 2] = [32.0, 1.0];

/// The pairs that make so many turns, with `is_whole` rounded outward.
pub fn yarn_ramp(
    theta: f64,
    head_size: usize,
    original: f64,
    turns: [f64; 2],
    is_whole: bool,
) -> [f64; 2] {
    let [first, last] =
        turns.map(|turns| head_size as f64 * (original / (turns * TAU)).ln() / (2.0 * theta.ln()));
    let (first, last) = if is_whole { (first.floor(), last.ceil()) } else { (first, last) };
    let (first, last) = (first.max(0.0), last.min(head_size as f64 - 1.0));
    [first, if last == first { last + 0.001 } else { last }]
}

pub fn yarn_magnitude(stretch: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * stretch.max(1.0).ln()
}
