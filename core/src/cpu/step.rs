use std::cell::Cell;

use bytemuck::Pod;

use super::Cpu;
use super::simd::Simd;
use super::strip::Strip;
use super::update::read;
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::step::*;
use crate::ops::update::Coefficients;

/// Writes a struct of f64.
fn write<S: Pod>(simd: Simd, view: &View, mut numbers: S) {
    let cells =
        Cell::from_mut(bytemuck::cast_slice_mut::<S, f64>(std::slice::from_mut(&mut numbers)));
    Strip::whole(simd, view).store_from(cells.as_slice_of_cells());
}

/// The factor on a loss's gradient.
pub(super) fn loss_scale(simd: Simd, scale: Option<View>) -> f64 {
    scale.map_or(1.0, |scale| Strip::whole(simd, &scale).get::<f32>().into())
}

impl Kernels for Cpu {
    fn advance(&mut self, op: Checked<Advance>) -> Result {
        let simd = self.simd;
        let (loss, norm): (f64, f64) =
            (op.loss.map_or(0.0, |loss| read(simd, &loss)), read(simd, &op.gradient_norm));
        if !loss.is_finite() {
            return Err(loss_fault(loss));
        }
        let overflowed = !norm.is_finite() || op.scaled.is_some_and(|own| own.has_overflowed);
        let scaling =
            op.scaled.and_then(|own| read::<Scaling>(simd, &own.scaling).after(overflowed));
        if scaling.is_none() && !norm.is_finite() {
            return Err(gradient_fault(norm));
        }
        if let Some((scaled, scaling)) = op.scaled.zip(scaling) {
            write(simd, &scaled.scaling, scaling);
            Strip::whole(simd, &scaled.factors).store_from(&scaling.factors().map(Cell::new));
        }

        let schedule: Schedule = read(simd, &op.schedule.slice(0..numbers_in::<Schedule>()));
        let before: Position = read(simd, &op.position);
        let (gradients, rate) = (before.gradients + 1.0, schedule.rate(before.steps));
        let mut position = Position { gradients, rate, is_taken: 0.0, is_due: 0.0, ..before };
        if !overflowed || scaling.is_none() {
            if let Some(view) = &op.weighing {
                let earlier =
                    if before.accumulated == 0.0 { Weighing::default() } else { read(simd, view) };
                write(simd, view, earlier.after(op.terms.map(|terms| read(simd, &terms))));
                write(
                    simd,
                    &op.coefficients.at(0),
                    Coefficients::adding(before.accumulated.min(1.0)),
                );
            }
            for group in 0..op.groups() {
                let start = numbers_in::<Schedule>() + group * numbers_in::<GroupSchedule>();
                let own =
                    read(simd, &op.schedule.slice(start..start + numbers_in::<GroupSchedule>()));
                write(
                    simd,
                    &op.coefficients.at(1 + group),
                    schedule.coefficients(rate, before.steps, &own),
                );
            }
            let is_due = before.accumulated + 1.0 >= schedule.accumulation_steps;
            (position.is_taken, position.is_due) = (1.0, is_due.into());
            position.steps += position.is_due;
            position.accumulated = if is_due { 0.0 } else { before.accumulated + 1.0 };
        }
        write(simd, &op.position, position);
        Ok(())
    }

    fn require_finite_sum(&mut self, op: Checked<RequireFiniteSum>) -> Result {
        let (position, norm): (Position, f64) =
            (read(self.simd, &op.position), read(self.simd, &op.gradient_norm));
        if position.is_due == 0.0 || norm.is_finite() {
            return Ok(());
        }
        write(self.simd, &op.position, Position { steps: position.steps - 1.0, ..position });
        Err(gradient_fault(norm))
    }
}
