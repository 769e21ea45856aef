use std::cell::Cell;
use std::cmp::Ordering;

use super::Cpu;
use super::Split;
use super::element::with_real;
use super::rows::Rows;
use super::simd::{Real, Simd, Span};
use super::strip::{Stage, Strip};
use crate::base::Result;
use crate::ops::Checked;
use crate::ops::select::*;

/// So many elements are compared with the bar at once.
const CHUNK: usize = 32;

impl Kernels for Cpu {
    fn top_k(&mut self, op: Checked<TopK>) -> Result {
        if op.x.count() == 0 || op.k == 0 {
            return Ok(());
        }
        with_real!(op.x.dtype(), T => top_k::<T>(self, &op))
    }
}

type Candidate<T> = (T, usize);

fn top_k<T: Real>(cpu: &mut Cpu, op: &TopK) -> Result {
    let (simd, x) = (cpu.simd, Rows::new(cpu.simd, &op.x, op.axis));
    let [values, indices] =
        [op.values, op.indices].map(|view| view.map(|view| Rows::new(simd, &view, op.axis)));
    let split = Split::new(&cpu.team, x.count(), x.len() + 64 * op.k);
    let room = x.len().min(2 * op.k + 2 * CHUNK);
    let slots = cpu.workspace.slots::<Candidate<T>>(cpu.team.slots_for(split.tasks), room)?;
    cpu.team.run(split.tasks, &|task, slot| {
        for row in split.range(task) {
            // SAFETY: the slot is this thread's, and nothing else refers to it meanwhile.
            select(simd, x.row(row), op.k, unsafe { &mut *slots.as_mut_ptr(slot) });
            for (rank, (value, index)) in slots.get(slot)[..op.k].iter().map(Cell::get).enumerate()
            {
                values.iter().for_each(|values| values.row(row).slice(rank..op.k).set(value));
                indices
                    .iter()
                    .for_each(|indices| indices.row(row).slice(rank..op.k).set(index as i64));
            }
        }
    });
    Ok(())
}

/// Leaves the best `k` in order at the front. Whenever the candidates fill up, the
/// best stay, and the last of them is the bar that later elements must pass.
fn select<T: Real>(simd: Simd, x: Strip, k: usize, candidates: &mut [Candidate<T>]) {
    let (stage, mut count, mut bar) = (Stage::new(), 0, None::<T>);
    for (start, piece) in x.pieces() {
        let (values, mut next) = (piece.read(stage.span()), 0);
        while next < values.len() {
            next += bar.map_or(0, |bar| count_below(simd, &values[next..], bar));
            let end = values.len().min(next + CHUNK);
            for (index, value) in (start + next..).zip(values[next..end].iter().map(Cell::get)) {
                if count == candidates.len() {
                    (bar, count) = (Some(candidates.select_nth_unstable_by(k - 1, rank).1.0), k);
                }
                if bar.is_none_or(|bar| passes(value, bar)) {
                    candidates[count] = (value, index);
                    count += 1;
                }
            }
            next = end;
        }
    }
    candidates[..count].sort_unstable_by(rank);
}

#[inline(always)]
fn passes<T: Real>(value: T, bar: T) -> bool {
    (value > bar) | (value.is_nan() & !bar.is_nan())
}

/// The elements, in whole chunks from the start, of which none passes the bar.
fn count_below<T: Real>(simd: Simd, values: Span<T>, bar: T) -> usize {
    simd.vectorize(
        #[inline(always)]
        move || {
            let mut count = 0;
            for chunk in values.as_chunks::<CHUNK>().0 {
                if chunk.iter().fold(false, |any, value| any | passes(value.get(), bar)) {
                    break;
                }
                count += CHUNK;
            }
            count
        },
    )
}

fn rank<T: Real>(a: &Candidate<T>, b: &Candidate<T>) -> Ordering {
    passes(b.0, a.0).cmp(&passes(a.0, b.0)).then(a.1.cmp(&b.1))
}
