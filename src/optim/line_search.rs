//! How far to go along a direction of descent (Nocedal and Wright, Numerical Optimization, chapter 3).

use super::LineSearch;
use crate::base::Result;

const SUFFICIENT_DECREASE: f64 = 1e-4;
const CURVATURE: f64 = 0.9;
const BACKOFF: f64 = 0.5;
const TRIES: usize = 20;

/// The loss, and its derivative along the direction, at a multiple of that direction.
#[derive(Clone, Copy)]
pub struct Trial {
    pub step: f64,
    pub loss: f64,
    pub slope: f64,
}

impl Trial {
    fn is_finite(&self) -> bool {
        self.loss.is_finite() && self.slope.is_finite()
    }

    fn improves_on(&self, start: &Self) -> bool {
        self.is_finite() && self.loss <= start.loss + SUFFICIENT_DECREASE * self.step * start.slope
    }
}

/// Evaluates a step, or declines because the evaluations are used up.
pub type Probe<'a> = &'a mut dyn FnMut(f64) -> Result<Option<Trial>>;

/// Returns a trial that is no worse than the start, if it finds one.
pub fn search(
    kind: LineSearch,
    start: Trial,
    first_step: f64,
    probe: Probe,
) -> Result<Option<Trial>> {
    match kind {
        LineSearch::Armijo => backtrack(start, first_step, probe),
        LineSearch::StrongWolfe => strong_wolfe(start, first_step, probe),
    }
}

fn backtrack(start: Trial, mut step: f64, probe: Probe) -> Result<Option<Trial>> {
    for _ in 0..TRIES {
        let Some(trial) = probe(step)? else { break };
        if trial.improves_on(&start) {
            return Ok(Some(trial));
        }
        step = interpolate(&start, &trial, 0.1, BACKOFF);
    }
    Ok(None)
}

/// `low` is the best trial so far. Once there is a `high`, an acceptable step lies between the two.
fn strong_wolfe(start: Trial, mut step: f64, probe: Probe) -> Result<Option<Trial>> {
    let (mut low, mut high) = (start, None::<Trial>);
    for _ in 0..TRIES {
        let Some(trial) = probe(step)? else { break };
        let previous = low;
        if !trial.improves_on(&start) || trial.loss > low.loss {
            high = Some(trial);
        } else if trial.slope.abs() <= -CURVATURE * start.slope {
            return Ok(Some(trial));
        } else {
            let towards_high = high.map_or(1.0, |high| high.step - low.step);
            if trial.slope * towards_high >= 0.0 {
                high = Some(low);
            }
            low = trial;
        }
        step = match &high {
            Some(high) => interpolate(&low, high, 0.1, 0.9),
            None => {
                previous.step
                    + (low.step - previous.step)
                        * cubic_minimum(&previous, &low)
                            .filter(|&at| at > 1.0)
                            .unwrap_or(10.0)
                            .clamp(2.0, 10.0)
            }
        };
    }
    Ok((low.step > 0.0).then_some(low))
}

/// A step between two trials, kept within the given fractions of the way from `near` to `far`.
fn interpolate(near: &Trial, far: &Trial, least: f64, most: f64) -> f64 {
    near.step
        + (far.step - near.step) * cubic_minimum(near, far).unwrap_or(BACKOFF).clamp(least, most)
}

/// Where the cubic through both trials is least, with `near` at 0 and `far` at 1.
fn cubic_minimum(near: &Trial, far: &Trial) -> Option<f64> {
    let width = far.step - near.step;
    let (near_slope, far_slope) = (near.slope * width, far.slope * width);
    let bend = near_slope + far_slope - 3.0 * (far.loss - near.loss);
    let root = (bend * bend - near_slope * far_slope).sqrt();
    Some(1.0 - (far_slope + root - bend) / (far_slope - near_slope + 2.0 * root))
        .filter(|at| at.is_finite())
}
