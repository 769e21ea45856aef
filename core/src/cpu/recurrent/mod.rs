mod course;
mod formulas;
mod row;
mod sweeps;

use std::ops::Range;

use self::formulas::{advance, retreat, sums};
use self::row::{PAD_LEN, PIECE, Pad};
use super::element::with_real;
use super::index::read_index;
use super::matrix::Matrix;
use super::simd::{Real, Simd, Span};
use super::strip::Strip;
use super::{Cpu, Split};
use crate::base::Result;
use crate::memory::View;
use crate::ops::elementwise::{self, Fill};
use crate::ops::recurrent::*;
use crate::ops::{Checked, WriteMode};

/// Of one unit's formulas, where an addition costs 1.
const UNIT_COST: usize = 32;

impl Kernels for Cpu {
    fn cell(&mut self, op: Checked<CellStep>) -> Result {
        with_real!(op.gates.input_gates.dtype(), T => step::<T>(self, &op))
    }

    fn cell_backward(&mut self, op: Checked<CellStepBackward>) -> Result {
        with_real!(op.gates.input_gates.dtype(), T => step_back::<T>(self, &op))
    }

    fn last_steps(&mut self, op: Checked<LastSteps>) -> Result {
        let (simd, shape) = (self.simd, op.steps.shape());
        for sample in 0..shape[0] {
            let Some(last) = length_of(simd, &op.lengths, sample, shape[1])?.checked_sub(1) else {
                continue;
            };
            let (steps, picked) =
                (Matrix::of(simd, &op.steps.at(sample)), Matrix::of(simd, &op.picked));
            for (time, channels) in [(last, 0..op.forward), (0, op.forward..shape[2])] {
                let [step, picked] =
                    [steps.row(time), picked.row(sample)].map(|row| row.slice(channels.clone()));
                if op.inverse { step.copy_from(&picked) } else { picked.copy_from(&step) }
            }
        }
        Ok(())
    }

    fn clear_padding(&mut self, steps: &View, lengths: &View) -> Result {
        for sample in 0..steps.shape()[0] {
            let length = length_of(self.simd, &Some(*lengths), sample, steps.shape()[1])?;
            let padding = Fill::zeros(steps.at(sample).slice(length..steps.shape()[1]));
            elementwise::Kernels::fill(self, Checked::new(&padding, steps.device())?)?;
        }
        Ok(())
    }

    fn sweep(&mut self, op: &Recurrent, projected: &View) -> Result {
        with_real!(projected.dtype(), T => sweeps::forward::<T>(self, op, projected))
    }

    fn sweep_back(&mut self, flow: &Flow, dsums: &View) -> Result {
        with_real!(dsums.dtype(), T => sweeps::backward::<T>(self, flow, dsums))
    }
}

fn step<T: Real>(cpu: &mut Cpu, op: &CellStep) -> Result {
    let (simd, gates, hidden) = (cpu.simd, &op.gates, op.gates.state_shape()[1]);
    for_pieces::<T>(cpu, gates, &|sample, units, pad| {
        let (terms, state) = (gates.terms(simd, sample), row_of(simd, &gates.state, sample));
        let pad = Pad::new(simd, pad, units.len());
        let sums = sums(gates.cell, &|gate| {
            terms.each_ref().map(|terms| pad.read(terms, gate * hidden + units.start))
        });
        let state = state.as_ref().map_or(sums[0], |state| pad.read(state, units.start));
        for (next, out) in advance(gates.cell, &sums, state).iter().zip(&op.next) {
            let Some(out) = row_of(simd, out, sample) else { continue };
            next.write(WriteMode::Overwrite, &out, units.start);
        }
    })
}

fn step_back<T: Real>(cpu: &mut Cpu, op: &CellStepBackward) -> Result {
    let (simd, gates, hidden) = (cpu.simd, &op.gates, op.gates.state_shape()[1]);
    let (cell, passed) = (gates.cell, gates.cell.passed_gates(op.eps.is_some()));
    for_pieces::<T>(cpu, gates, &|sample, units, pad| {
        let terms = gates.terms(simd, sample);
        let [state, dh, dc, dinput, dhidden, dstate] =
            [&gates.state, &op.dnext[0], &op.dnext[1], &op.dinput, &op.dhidden, &op.dstate]
                .map(|view| row_of(simd, view, sample));
        let pad = Pad::new(simd, pad, units.len());
        let term = |which: usize, gate| pad.read(&terms[which], gate * hidden + units.start);
        let sums = sums(cell, &|gate| [term(0, gate), term(1, gate)]);
        let [state, dh, dc] = [&state, &dh, &dc].map(|strip| {
            strip.as_ref().map_or_else(|| pad.zeros(), |strip| pad.read(strip, units.start))
        });
        let (dsums, past) = retreat(cell, op.eps, &sums, state, [dh, dc]);
        for (which, out) in [dinput, dhidden].iter().enumerate() {
            let Some(out) = out else { continue };
            for gate in passed.clone() {
                let dsum = dsums[if which == 0 { gate } else { cell.hidden_sum(gate) }];
                let value = if op.eps.is_some() { dsum * term(which, gate) } else { dsum };
                value.write(op.mode, out, (gate - passed.start) * hidden + units.start);
            }
        }
        if let Some((past, out)) = past.zip(dstate) {
            past.write(op.mode, &out, units.start);
        }
    })
}

impl Gates {
    fn terms(&self, simd: Simd, sample: usize) -> [Strip; 2] {
        [&self.input_gates, &self.hidden_gates].map(|view| Matrix::of(simd, view).row(sample))
    }
}

fn length_of(simd: Simd, lengths: &Option<View>, sample: usize, steps: usize) -> Result<usize> {
    let Some(lengths) = lengths else { return Ok(steps) };
    let length =
        read_index(&Strip::whole(simd, lengths).slice(sample..sample + 1), lengths.dtype());
    usize::try_from(length)
        .ok()
        .filter(|&length| length <= steps)
        .ok_or_else(|| length_fault(length, steps as u64))
}

#[inline(never)]
fn row_of(simd: Simd, view: &Option<View>, sample: usize) -> Option<Strip> {
    view.as_ref().map(|view| Matrix::of(simd, view).row(sample))
}

/// Takes a sample, some of its units, and memory for a [`Pad`].
type VisitPiece<'a, T> = &'a (dyn Fn(usize, Range<usize>, Span<T>) + Sync);

fn for_pieces<T: Real>(cpu: &mut Cpu, gates: &Gates, visit: VisitPiece<T>) -> Result {
    let shape = gates.state_shape();
    let (hidden, pieces) = (shape[1], shape[1].div_ceil(PIECE));
    let split = Split::new(&cpu.team, shape[0] * pieces, hidden.min(PIECE) * UNIT_COST);
    let pads =
        cpu.workspace.slots(if split.tasks > 1 { cpu.team.threads() } else { 1 }, PAD_LEN)?;
    cpu.team.run(split.tasks, &|task, slot| {
        for index in split.range(task) {
            let first = index % pieces * PIECE;
            visit(index / pieces, first..hidden.min(first + PIECE), pads.get(slot));
        }
    });
    Ok(())
}
