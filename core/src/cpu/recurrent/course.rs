//! What the sweeps in both directions share: the order of the samples, the packed weights, and the
//! way in which steps are shared among threads. None of these changes an element's arithmetic.

use std::cmp::Reverse;
use std::ops::Range;

use super::row::{PAD_LEN, PIECE};
use super::{UNIT_COST, length_of};
use crate::base::Result;
use crate::cpu::block::Block;
use crate::cpu::gemm::{Multiplier, Multiply};
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Real, Simd, Span};
use crate::cpu::team::Team;
use crate::cpu::workspace::{Slots, carve, carved_len};
use crate::cpu::{Cpu, TASK_COST};
use crate::ops::matmul::MathMode;
use crate::ops::recurrent::Unrolled;

/// The most samples of a task.
const GROUP: usize = 48;
/// With so many samples for each, threads go through all steps without waiting for one another.
const OWN_SAMPLES: usize = 12;

/// A sample's length and its number.
type Sample = (Reverse<usize>, usize);

/// Rows are the samples from the longest to the shortest, so those still running come first.
pub struct Course<'a, T> {
    pub simd: Simd,
    pub hidden: usize,
    pub length: usize,
    order: &'a [Sample],
    multiplier: Multiplier,
    /// The weights' panels, a square for each gate that passes; then the boards.
    shared: Slots<'a, T>,
    gates: usize,
    square_len: usize,
    pitch: usize,
    own: Slots<'a, T>,
    own_lens: [usize; 2],
}

/// Some samples and units at one step.
pub struct Task<'a, T> {
    pub phase: usize,
    pub rows: Range<usize>,
    pub units: Range<usize>,
    /// For each gate, from the task's first row.
    pub products: [Block<'a, T>; 4],
    pub pad: Span<'a, T>,
}

impl<'a, T: Real + Multiply> Course<'a, T> {
    /// `boards` are blocks of (batch, hidden) that all tasks reach. Each square of the weights is a
    /// gate's, `turned` for the forward pass.
    pub fn new(
        cpu: &'a mut Cpu,
        layer: &Unrolled,
        (gates, turned): (Range<usize>, bool),
        boards: usize,
    ) -> Result<(Self, &'a mut Team)> {
        let Cpu { simd, team, workspace, shared_workspace, tables, .. } = cpu;
        let (simd, batch, hidden) = (*simd, layer.batch(), layer.hidden());
        let order = tables.table::<Sample>(batch)?;
        for (sample, slot) in order.iter_mut().enumerate() {
            *slot = (Reverse(length_of(simd, &layer.lengths, sample, layer.length())?), sample);
        }
        order.sort_unstable();

        // Only the layers of a model in a half type may round their state for its product.
        let dtype = if layer.math == MathMode::Half { layer.weight_hh.dtype() } else { T::DTYPE };
        let multiplier = Multiplier::new::<T>(simd, dtype);
        let [square_len, staging] = multiplier.packed_lens(hidden, hidden);
        // No power of two, so that the rows of a band fall into different sets of the cache.
        let pitch = Block::<T>::pitch_for(hidden) | 16;
        let shared_len =
            batch.saturating_mul(boards * pitch).saturating_add(gates.len() * square_len);
        let own_lens = [4 * batch.min(GROUP) * pitch, PAD_LEN.max(staging)];
        let course = Self {
            simd,
            hidden,
            length: layer.length(),
            order,
            multiplier,
            shared: shared_workspace.slots(1, shared_len)?,
            gates: gates.len(),
            square_len,
            pitch,
            own: workspace.slots(team.threads(), carved_len(&own_lens))?,
            own_lens,
        };

        let weight = Matrix::of(simd, &layer.weight_hh);
        let pack = |gate: usize, slot: usize| {
            let first = (gates.start + gate) * hidden;
            let square = weight.block(first..first + hidden, 0..hidden);
            let square = if turned { square.transposed() } else { square };
            multiplier.pack(&square, course.own.get(slot), course.square(gate));
        };
        match hidden * hidden >= TASK_COST {
            true => team.run(gates.len(), &pack),
            false => (0..gates.len()).for_each(|gate| pack(gate, 0)),
        }
        Ok((course, team))
    }

    fn square(&self, gate: usize) -> Span<'_, T> {
        &self.shared.get(0)[gate * self.square_len..][..self.square_len]
    }

    pub fn board(&self, index: usize) -> Block<'_, T> {
        let first = self.gates * self.square_len + index * self.order.len() * self.pitch;
        Block::new(&self.shared.get(0)[first..], self.pitch)
    }

    pub fn sample(&self, row: usize) -> usize {
        self.order[row].1
    }

    /// Of a row's step, among those of all samples.
    pub fn position(&self, row: usize, time: usize) -> usize {
        self.sample(row) * self.length + time
    }

    /// The position of a row's step, and that of the step which its task takes next.
    pub fn positions(
        &self,
        rows: &Range<usize>,
        row: usize,
        time: usize,
        is_rising: bool,
    ) -> [usize; 2] {
        let later =
            if is_rising { (time + 1).min(self.length - 1) } else { time.saturating_sub(1) };
        let next = if row + 1 < rows.end {
            self.position(row + 1, time)
        } else {
            self.position(rows.start, later)
        };
        [self.position(row, time), next]
    }

    /// Those of the rows whose samples reach this time.
    pub fn running(&self, rows: &Range<usize>, time: usize) -> Range<usize> {
        let count = self.order[rows.clone()].partition_point(|(length, _)| length.0 > time);
        rows.start..rows.start + count
    }

    /// `out = beta out + board square`, for these rows and units. `out` starts at the first row.
    pub fn multiply(
        &self,
        (rows, units): (&Range<usize>, &Range<usize>),
        (board, gate): (usize, usize),
        (beta, out): (T, &Block<T>),
    ) {
        self.multiplier.multiply_down(
            [rows.len(), units.len(), self.hidden],
            (&self.board(board).from(rows.start, 0), self.square(gate), units.start),
            (beta, &out.from(0, units.start)),
        );
    }

    /// Visits all samples and units in each phase, once the phase before is complete for the samples.
    pub fn run(&self, team: &mut Team, phases: usize, visit: &(dyn Fn(&Task<T>) + Sync)) {
        let (batch, hidden, threads) = (self.order.len(), self.hidden, team.threads());
        let step_cost = (batch * hidden).saturating_mul(self.gates * hidden / 16 + UNIT_COST);
        let (width, least_groups) = (self.multiplier.panel_cols(), batch.div_ceil(GROUP));
        let visit = |slot: usize, phase: usize, rows: Range<usize>, units: Range<usize>| {
            let [products, pad] = carve(self.own.get(slot), self.own_lens);
            let products = Block::new(products, self.pitch);
            let products = [0, 1, 2, 3].map(|gate| products.from(gate * batch.min(GROUP), 0));
            visit(&Task { phase, rows, units, products, pad });
        };
        let share =
            |len: usize, parts: usize, index: usize| index * len / parts..(index + 1) * len / parts;

        let panels = hidden.div_ceil(width);
        let parts = threads.min(step_cost / TASK_COST).div_ceil(least_groups).min(panels);
        if batch >= OWN_SAMPLES * threads || parts <= 1 {
            let sharers = threads.min(step_cost.saturating_mul(phases) / TASK_COST).max(1);
            let groups = least_groups.next_multiple_of(sharers).min(batch);
            return team.run(groups, &|group, slot| {
                let rows = share(batch, groups, group);
                (0..phases).for_each(|phase| visit(slot, phase, rows.clone(), 0..hidden));
            });
        }
        // Threads that find no panel of their own take some of the samples.
        let spare = threads.min(step_cost / TASK_COST) / parts;
        let groups = spare.min(batch / self.multiplier.band_rows()).max(least_groups);
        for phase in 0..phases {
            team.run(groups * parts, &|task, slot| {
                let panels = share(panels, parts, task % parts);
                let units = panels.start * width..hidden.min(panels.end * width);
                visit(slot, phase, share(batch, groups, task / parts), units);
            });
        }
    }
}

impl<T> Task<'_, T> {
    /// The units, in pieces that fit a pad.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        let first = self.units.start;
        steps(self.units.len(), PIECE).map(move |piece| first + piece.start..first + piece.end)
    }
}
