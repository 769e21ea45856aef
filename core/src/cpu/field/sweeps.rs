//! Passes down and up the rows by turns, each over only the chunks beside a change.

use super::{CHUNK, Grid};
use crate::cpu::simd::Simd;
use crate::ops::field::FAR;

/// The marks of a chunk: it has news for the row below, for the row above, or for its own row.
const DOWN: u8 = 1;
const UP: u8 = 2;
const ALONG: u8 = 4;

/// So many visits of every chunk take about as long as Dijkstra's algorithm.
const BUDGET: usize = 48;

type Chunk = [u32; CHUNK];

pub fn marks_len(grid: &Grid) -> usize {
    grid.height * (grid.width.div_ceil(CHUNK) + 2)
}

/// Gives the number of passes, and whether they settled the field.
pub fn solve(
    simd: Simd,
    grid: &Grid,
    (cells, vias): (&mut [u32], &mut [u32]),
    marks: &mut [u8],
) -> (u32, bool) {
    let chunks = grid.width.div_ceil(CHUNK);
    let budget = BUDGET * chunks * grid.height;
    let mut sweeps = Sweeps { grid: *grid, chunks, cells, vias, marks, budget, has_changed: false };
    simd.vectorize(
        #[inline(always)]
        || sweeps.run(),
    )
}

struct Sweeps<'a> {
    grid: Grid,
    /// In a line.
    chunks: usize,
    cells: &'a mut [u32],
    vias: &'a [u32],
    /// Of each row's chunks, for all layers at once, with a spare one at either end.
    marks: &'a mut [u8],
    /// The visits that are left.
    budget: usize,
    has_changed: bool,
}

impl Sweeps<'_> {
    #[inline(always)]
    fn run(&mut self) -> (u32, bool) {
        self.mark_targets();
        let (height, mut passes) = (self.grid.height, 0u32);
        while passes < 2 || self.has_changed {
            let direction = if passes % 2 == 0 { DOWN } else { UP };
            (self.has_changed, passes) = (false, passes + 1);
            for turn in 0..height {
                let y = if direction == DOWN { turn } else { height - 1 - turn };
                if turn > 0 {
                    self.take_from(if direction == DOWN { y - 1 } else { y + 1 }, y, direction);
                }
                self.settle(y);
                self.spend(1 + self.chunks / 16);
                if self.budget == 0 {
                    return (passes, false);
                }
            }
        }
        (passes, true)
    }

    #[inline(always)]
    fn mark_targets(&mut self) {
        for y in 0..self.grid.height {
            let row = &self.cells[self.grid.line(y, 0)..][..self.grid.row_pitch()];
            let has_target = row.iter().fold(FAR, |least, &cost| least.min(cost)) < FAR;
            self.marks_of(y).fill(if has_target { DOWN | UP | ALONG } else { 0 });
        }
    }

    #[inline(always)]
    fn marks_of(&mut self, y: usize) -> &mut [u8] {
        &mut self.marks[y * (self.chunks + 2)..][..self.chunks + 2]
    }

    /// A change also concerns the chunks on either side.
    #[inline(always)]
    fn note_change(&mut self, y: usize, chunk: usize) {
        self.marks_of(y)[chunk..chunk + 3].fill(DOWN | UP | ALONG);
        self.has_changed = true;
    }

    /// Finds the first chunk from `start` on that has the mark, and takes it off.
    #[inline(always)]
    fn next_marked(&mut self, y: usize, start: usize, mark: u8) -> Option<usize> {
        let chunks = self.chunks;
        let marks = &mut self.marks_of(y)[1..=chunks];
        let chunk = start + marks[start..].iter().position(|own| own & mark != 0)?;
        marks[chunk] &= !mark;
        self.spend(1);
        Some(chunk)
    }

    #[inline(always)]
    fn spend(&mut self, visits: usize) {
        self.budget = self.budget.saturating_sub(visits);
    }

    /// Straight and diagonal moves from a neighbouring row.
    #[inline(always)]
    fn take_from(&mut self, source: usize, y: usize, direction: u8) {
        let (costs, mut start) = (self.grid.costs, 0);
        while let Some(chunk) = self.next_marked(source, start, direction) {
            let mut lowered = [0; CHUNK];
            for layer in 0..self.grid.layers {
                let from = self.grid.line(source, layer) + chunk * CHUNK;
                let (straight, slanted) = (self.chunk(from), self.cheaper_side(from));
                let offer =
                    each(|lane| (straight[lane] + costs.step).min(slanted[lane] + costs.diag));
                self.lower(self.grid.line(y, layer) + chunk * CHUNK, offer, &mut lowered);
            }
            if any(lowered) {
                self.note_change(y, chunk);
            }
            start = chunk + 1;
        }
    }

    /// Vias and moves along the row, until they change nothing. Moves along the row are serial, but
    /// seldom gain anything, since a diagonal one from the row before mostly costs the same.
    #[inline(always)]
    fn settle(&mut self, y: usize) {
        let (step, mut start) = (self.grid.costs.step, 0);
        while let Some(chunk) = self.next_marked(y, start, ALONG).filter(|_| self.budget > 0) {
            let mut has_changed = self.cross_vias(y, chunk);
            for layer in 0..self.grid.layers {
                let at = self.grid.line(y, layer) + chunk * CHUNK;
                let (own, sides) = (self.chunk(at), self.cheaper_side(at));
                if any(each(|lane| own[lane] ^ lowered(own[lane], sides[lane] + step))) {
                    run_along(&mut self.cells[at - 1..at + CHUNK + 1], step);
                    has_changed = true;
                }
            }
            start = chunk + 1;
            if has_changed {
                self.note_change(y, chunk);
                start = chunk.saturating_sub(1);
            }
        }
    }

    #[inline(always)]
    fn cross_vias(&mut self, y: usize, chunk: usize) -> bool {
        let place = y * self.grid.pitch + chunk * CHUNK;
        let Some(&vias) = self.vias.get(place..).and_then(<[u32]>::first_chunk::<CHUNK>) else {
            return false;
        };
        let (mut cheapest, mut lowered) = ([FAR; CHUNK], [0; CHUNK]);
        for layer in 0..self.grid.layers {
            let own = self.chunk(self.grid.line(y, layer) + chunk * CHUNK);
            cheapest = each(|lane| cheapest[lane].min(own[lane]));
        }
        let offer = each(|lane| cheapest[lane] + vias[lane]);
        for layer in 0..self.grid.layers {
            self.lower(self.grid.line(y, layer) + chunk * CHUNK, offer, &mut lowered);
        }
        any(lowered)
    }

    #[inline(always)]
    fn chunk(&self, at: usize) -> Chunk {
        *self.cells[at..].first_chunk().expect("lines are padded")
    }

    #[inline(always)]
    fn cheaper_side(&self, at: usize) -> Chunk {
        let (left, right) = (self.chunk(at - 1), self.chunk(at + 1));
        each(|lane| left[lane].min(right[lane]))
    }

    /// Sets bits of `changes` in the lanes that it lowers.
    #[inline(always)]
    fn lower(&mut self, at: usize, offer: Chunk, changes: &mut Chunk) {
        let old = self.chunk(at);
        let new = each(|lane| lowered(old[lane], offer[lane]));
        *changes = each(|lane| changes[lane] | (old[lane] ^ new[lane]));
        self.cells[at..at + CHUNK].copy_from_slice(&new);
    }
}

/// A blocked cell stays as it is.
#[inline(always)]
fn lowered(cost: u32, offer: u32) -> u32 {
    (cost as i32).min(offer.min(FAR) as i32) as u32
}

/// Both ways over a chunk, which comes with a neighbour on either side.
#[inline(never)]
fn run_along(cells: &mut [u32], step: u32) {
    for index in 1..=CHUNK {
        cells[index] = lowered(cells[index], cells[index - 1] + step);
    }
    for index in (1..=CHUNK).rev() {
        cells[index] = lowered(cells[index], cells[index + 1] + step);
    }
}

#[inline(always)]
fn each(value: impl Fn(usize) -> u32) -> Chunk {
    let mut chunk = [0; CHUNK];
    for (lane, slot) in chunk.iter_mut().enumerate() {
        *slot = value(lane);
    }
    chunk
}

#[inline(always)]
fn any(chunk: Chunk) -> bool {
    chunk.iter().fold(0, |all, lane| all | lane) != 0
}
