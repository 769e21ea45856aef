//! A task takes one head through its chunks: the parallel form within a chunk, and the recurrent one
//! from chunk to chunk.

use std::ops::Range;

use super::block::Block;
use super::element::with_real;
use super::elementwise::{combine, store_gradient};
use super::gemm::{Multiplier, Multiply};
use super::matrix::{Matrix, steps};
use super::rows::Rows;
use super::simd::{Real, Simd, Span};
use super::softmax::scale;
use super::strip::{STAGE, Stage, Strip};
use super::workspace::{carve, carved_len};
use super::{Cpu, Split};
use crate::base::Result;
use crate::memory::View;
use crate::ops::elementwise::BinaryOp;
use crate::ops::retention::*;

/// Whole bands and whole vectors.
const CHUNK: usize = 48;

impl Kernels for Cpu {
    fn retain(&mut self, sweep: &Sweep) -> Result {
        with_real!(sweep.q.dtype(), T => run::<T>(self, sweep))
    }

    fn decay_scores(&mut self, scores: &View, decays: &Decays) -> Result {
        let (heads, length) = (scores.shape()[1], scores.shape()[2]);
        if scores.count() == 0 {
            return Ok(());
        }
        let rows = Rows::last(self.simd, scores);
        self.for_ranges(rows.count(), 4 * length, &|numbers| {
            for number in numbers {
                decay_row(&rows.row(number), number % length, decays.0[number / length % heads]);
            }
        });
        Ok(())
    }
}

fn decay_row(scores: &Strip, time: usize, decay: f64) {
    let (stage, mut weight) = (Stage::<f64>::new(), 1.0);
    for start in (0..scores.len()).step_by(STAGE).rev() {
        let piece = scores.slice(start..scores.len().min(start + STAGE));
        let values = &stage.span()[..piece.len()];
        piece.load_into(values);
        let (seen, hidden) = values.split_at((time + 1).saturating_sub(start).min(values.len()));
        hidden.iter().for_each(|score| score.set(0.0));
        for score in seen.iter().rev() {
            score.set(score.get() * weight);
            weight *= decay;
        }
        piece.store_from(values);
    }
}

fn run<T: Real + Multiply>(cpu: &mut Cpu, sweep: &Sweep) -> Result {
    let [batch, length, heads, keys, values] = sweep.sizes();
    if batch * heads == 0 || length == 0 && sweep.last.is_none() {
        return Ok(());
    }
    let (simd, multiplier, rows) =
        (cpu.simd, Multiplier::new::<T>(cpu.simd, T::DTYPE), length.min(CHUNK));
    // No powers of two, so that rows fall into different sets of the cache.
    let [key_pitch, pitch] = [keys, values].map(|len| Block::<T>::pitch_for(len) | 16);
    let [panels, staging] = multiplier.packed_lens(keys, CHUNK);
    let lens = [
        rows * key_pitch,
        rows * key_pitch,
        rows * pitch,
        rows * pitch,
        keys.saturating_mul(pitch),
        rows * CHUNK,
        panels,
        staging.max(pitch),
        CHUNK,
    ];
    let cost = (length + 8).saturating_mul(keys + CHUNK).saturating_mul(pitch) / 8;
    let split = Split::new(&cpu.team, batch * heads, cost);
    let slots = cpu.workspace.slots::<T>(cpu.team.slots_for(split.tasks), carved_len(&lens))?;
    cpu.team.run(split.tasks, &|task, slot| {
        let [q, k, v, y, state, scores, panels, staging, fading] = carve(slots.get(slot), lens);
        for index in split.range(task) {
            let mut powers = [1.0; CHUNK + 1];
            (0..CHUNK).for_each(|at| powers[at + 1] = powers[at] * sweep.decays.0[index % heads]);
            fading.iter().rev().zip(powers).for_each(|(slot, power)| slot.set(T::from_f64(power)));
            let head = Head {
                sweep,
                simd,
                multiplier,
                place: [index / heads, index % heads],
                powers,
                fading,
                q: Block::new(q, key_pitch),
                k: Block::new(k, key_pitch),
                v: Block::new(v, pitch),
                y: Block::new(y, pitch),
                state: Block::new(state, pitch),
                scores: Block::new(scores, CHUNK),
                panels,
                staging,
            };
            head.run();
        }
    });
    Ok(())
}

/// Steps count in the order in which they are taken.
struct Head<'a, T> {
    sweep: &'a Sweep<'a>,
    simd: Simd,
    multiplier: Multiplier,
    /// The sample and the head.
    place: [usize; 2],
    /// Of the decay, rising; and falling to the power 0.
    powers: [f64; CHUNK + 1],
    fading: Span<'a, T>,
    q: Block<'a, T>,
    k: Block<'a, T>,
    v: Block<'a, T>,
    y: Block<'a, T>,
    state: Block<'a, T>,
    scores: Block<'a, T>,
    panels: Span<'a, T>,
    staging: Span<'a, T>,
}

impl<T: Real + Multiply> Head<'_, T> {
    fn run(&self) {
        let (sweep, [_, length, _, keys, values]) = (self.sweep, self.sweep.sizes());
        let state_of =
            |view: &View| Matrix::of(self.simd, &view.at(self.place[0]).at(self.place[1]));
        self.state.clear(keys);
        self.v.clear(length.min(CHUNK));
        sweep.initial.iter().for_each(|initial| self.state.load(&state_of(initial)));
        for chunk in steps(length, CHUNK) {
            self.load(sweep.v, &chunk, &self.v);
            // A later step's score is 0, which in a product of tiles would not stop a NaN.
            if self.v.is_finite(self.simd, chunk.len(), values) {
                self.advance(&chunk);
                continue;
            }
            for step in chunk.map(|step| step..step + 1) {
                self.load(sweep.v, &step, &self.v);
                self.advance(&step);
            }
        }
        if let Some(last) = sweep.last.as_ref().map(state_of) {
            (0..keys).for_each(|row| self.write(self.state.row(row, values), &last.row(row)));
        }
    }

    fn advance(&self, chunk: &Range<usize>) {
        let (sweep, [.., keys, values]) = (self.sweep, self.sweep.sizes());
        let (simd, multiplier, rows) = (self.simd, self.multiplier, chunk.len());
        self.load(sweep.k, chunk, &self.k);
        if let Some(out) = &sweep.out {
            self.read_out(chunk, out);
            let out = self.steps_of(out);
            for (row, step) in chunk.clone().enumerate() {
                self.write(self.y.row(row, values), &out.row(self.time(step)));
            }
        }
        if chunk.end < sweep.sizes()[1] || sweep.last.is_some() {
            for row in 0..rows {
                let key = self.k.row(row, keys);
                scale(simd, key, self.powers[rows - row - sweep.lag()], key);
            }
            multiplier.multiply(
                [keys, values, rows],
                (T::ONE, &self.k.transposed(), &multiplier.unpacked(&self.v)),
                (T::from_f64(self.powers[rows]), &self.state),
            );
        }
    }

    fn read_out(&self, chunk: &Range<usize>, out: &View) {
        let (sweep, [.., keys, values]) = (self.sweep, self.sweep.sizes());
        let (simd, multiplier, rows) = (self.simd, self.multiplier, chunk.len());
        self.load(sweep.q, chunk, &self.q);
        let state = multiplier.unpacked(&self.state);
        multiplier.multiply([rows, values, keys], (T::ONE, &self.q, &state), (T::ZERO, &self.y));
        let k = self.k.matrix(simd, rows, keys).transposed();
        let (k, v) = (multiplier.pack(&k, self.staging, self.panels), multiplier.unpacked(&self.v));
        let upcoming = [sweep.q, sweep.k, sweep.v, out].map(|view| self.steps_of(view));
        for band in steps(rows, multiplier.band_rows()) {
            // A head's rows are short and far apart, so the processor would not foresee them.
            for (all, ahead) in upcoming.iter().zip([CHUNK, CHUNK, CHUNK, 0]) {
                let steps = band.clone().map(|row| chunk.start + row + ahead);
                steps
                    .filter(|&step| step < all.rows)
                    .for_each(|step| all.row(self.time(step)).prefetch());
            }
            let [q, scores, y] = [self.q, self.scores, self.y].map(|all| all.from(band.start, 0));
            multiplier.multiply([band.len(), band.end, keys], (T::ONE, &q, &k), (T::ZERO, &scores));
            for row in band.clone() {
                let (seen, hidden) = self.scores.row(row, band.end).split_at(row + 1);
                combine(simd, BinaryOp::Mul, seen, &self.fading[CHUNK - 1 - row..], seen);
                hidden.iter().for_each(|score| score.set(T::ZERO));
                let carried = self.y.row(row, values);
                scale(simd, carried, self.powers[row + sweep.lag()], carried);
            }
            multiplier.multiply(
                [band.len(), values, band.end],
                (T::ONE, &scores, &v),
                (T::ONE, &y),
            );
        }
    }

    fn time(&self, step: usize) -> usize {
        if self.sweep.adjoint { self.sweep.sizes()[1] - 1 - step } else { step }
    }

    #[inline(never)]
    fn steps_of(&self, view: &View) -> Matrix {
        Matrix::of(self.simd, &view.at(self.place[0]).swapped(0, 1).at(self.place[1]))
    }

    fn load(&self, view: &View, chunk: &Range<usize>, block: &Block<T>) {
        let all = self.steps_of(view);
        for (row, step) in chunk.clone().enumerate() {
            all.row(self.time(step)).load_into(block.row(row, all.cols));
        }
    }

    fn write(&self, values: Span<T>, out: &Strip) {
        store_gradient(self.simd, self.sweep.mode, values, out, self.staging);
    }
}
