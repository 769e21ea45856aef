//! Packs a chunk of the terms of a weight's gradient into panels. Terms of bf16 are interleaved, so that
//! each step of a product takes two.

use std::convert::identity;
use std::ops::Range;

use super::tile::STEPS;
use super::windows::{LINE, Window, Windows};
use super::{PANEL, PLANES, panel_len, transforms};
use crate::cpu::conv::staging::Sweep;
use crate::cpu::gemm::Step;
use crate::cpu::images::Images;
use crate::cpu::matrix::Dense;
use crate::cpu::simd::bf16::{Pairs, interleave};
use crate::cpu::simd::{Span, Vector, keep_rounds_apart, prefetch_for_now};

/// The most steps of a chunk.
pub const MAX_STEPS: usize = 64;
/// The steps by which the prefetches lead.
const AHEAD: usize = 4;
/// The taps of `dy` and of `x` whose pixels no tile above or to the left has read.
const FRESH_TAPS: [[usize; 4]; 2] = [[0, 1, 2, 3], [10, 11, 14, 15]];

/// The terms of the sum. Each is a pixel of the output, or one of Winograd's tiles.
pub struct Terms {
    /// The windows of `dy` and of `x`.
    factors: [Windows; 2],
    pub are_tiles: bool,
}

impl Terms {
    pub fn of_pixels([dy, x]: [&Images; 2], sweeps: [Sweep; 2]) -> Option<Self> {
        let x = Windows::new(x, sweeps, [dy.shape[2], dy.shape[3]])?;
        Some(Self { factors: [Windows::of_squares(dy, 1)?, x], are_tiles: false })
    }

    pub fn of_tiles([dy, x]: [&Images; 2], sweeps: [Sweep; 2]) -> Option<Self> {
        let x = Windows::of_tiles(x, sweeps, [dy.shape[2], dy.shape[3]])?;
        Some(Self { factors: [Windows::of_squares(dy, 2)?, x], are_tiles: true })
    }

    /// The terms that a step takes.
    pub fn per_step(&self) -> usize {
        if self.factors[0].panel_bytes == LINE { 2 } else { 1 }
    }

    /// The matrices of each factor. Without tiles, that of `dy` serves all taps of `x`.
    pub fn planes(&self) -> [usize; 2] {
        if self.are_tiles { [PLANES; 2] } else { [1, self.factors[1].taps()] }
    }
}

/// Some terms, for a block of each factor's channels. A chunk is packed in small pieces while the
/// chunk before it is multiplied, which hides that time. A chunk of tiles is only prefetched then, and is
/// transformed afterwards.
pub struct Chunk<'a> {
    terms: &'a Terms,
    panels: [Range<usize>; 2],
    /// Each factor's windows. A few of the next chunk's follow, for the prefetches.
    windows: [[Window; 2 * (MAX_STEPS + AHEAD)]; 2],
    /// Each plane of each factor, as panel after panel.
    out: Dense<f32>,
    steps: usize,
    /// The step of the next [`Row`], and the row's number within that step.
    next: [usize; 2],
}

/// The panels of one step and tap that are yet to be packed.
#[derive(Default)]
pub struct Row {
    /// The first panel's two cache lines, and those of a later step. With pairs, there is one in each term.
    sources: [*const f32; 2],
    upcoming: [*const f32; 2],
    out: *mut f32,
    bytes: Range<usize>,
}

impl<'a> Chunk<'a> {
    /// The elements of a buffer for `count` steps, with the given number of panels of each factor.
    pub fn len(terms: &Terms, count: usize, panels: [usize; 2]) -> usize {
        let [left, right] = terms.planes();
        (left * panels[0] + right * panels[1]) * panel_len(count)
    }

    pub fn empty(terms: &'a Terms, panels: [Range<usize>; 2]) -> Self {
        let windows = [[Window::default(); 2 * (MAX_STEPS + AHEAD)]; 2];
        let out = Dense { first: std::ptr::null_mut(), pitch: 0 };
        Self { terms, panels, windows, out, steps: 0, next: [0; 2] }
    }

    /// Begins with at most `most` of the remaining terms. The buffer must last until they are multiplied.
    pub fn start(&mut self, remaining: Range<usize>, most: usize, buffer: Span<f32>) {
        let per_step = self.terms.per_step();
        assert!(most.is_multiple_of(per_step * STEPS));
        let listed = remaining.len().min(most + per_step * AHEAD);
        self.steps = remaining.len().min(most).div_ceil(per_step).next_multiple_of(STEPS);
        for (all, own) in self.terms.factors.iter().zip(&mut self.windows) {
            all.list(remaining.start, &mut own[..listed]);
            own[listed..per_step * (self.steps + AHEAD)].fill(Window::default());
        }
        let len =
            Self::len(self.terms, most / per_step, self.panels.clone().map(|panels| panels.len()));
        let first = buffer[..len].as_ptr() as *mut f32;
        (self.out, self.next) = (Dense { first, pitch: panel_len(self.steps) }, [0; 2]);
    }

    pub fn steps(&self) -> usize {
        self.steps
    }

    fn rows_per_step(&self) -> usize {
        if self.terms.are_tiles { 8 } else { 1 + self.terms.factors[1].taps() }
    }

    /// The calls of [`Self::advance`] that it takes.
    pub fn pieces(&self) -> usize {
        let taps = if self.terms.are_tiles { [4; 2] } else { self.terms.planes() };
        self.steps * (taps[0] * self.panels[0].len() + taps[1] * self.panels[1].len())
    }

    /// The panels of one of a factor's planes.
    #[inline(always)]
    pub fn plane(&self, side: usize, plane: usize) -> Dense<f32> {
        let before = side * self.terms.planes()[0] * self.panels[0].len();
        self.out.from(before + plane * self.panels[side].len(), 0)
    }

    #[inline(always)]
    fn next_row<S: Step>(&mut self) -> Option<Row> {
        let [step, row] = self.next;
        if step == self.steps {
            return None;
        }
        self.next = if row + 1 == self.rows_per_step() { [step + 1, 0] } else { [step, row + 1] };
        let (side, tap, lead) = match self.terms.are_tiles {
            true => (row / 4 % 2, FRESH_TAPS[row / 4 % 2][row % 4], 0),
            false => (row.min(1), row.saturating_sub(1), AHEAD),
        };
        let (all, panels) = (&self.terms.factors[side], self.panels[side].clone());
        let source = |term: usize| all.source(self.windows[side][term], tap, panels.start);
        let lines = |step: usize| match S::TAKES_PAIRS {
            true => [source(2 * step), source(2 * step + 1)],
            false => [source(step), source(step).wrapping_byte_add(LINE)],
        };
        Some(Row {
            sources: lines(step),
            upcoming: lines(step + lead),
            out: self.plane(side, tap).from(0, step * PANEL).first,
            bytes: 0..panels.len() * all.panel_bytes,
        })
    }

    /// Does the next panel of the row at hand, or of the next row if there is one.
    ///
    /// # Safety
    /// It runs within [`crate::cpu::simd::bf16::enter`], and the factors have the chunk's panels. The row
    /// is the default one, or as this chunk last left it.
    #[inline(always)]
    pub unsafe fn advance<S: Step>(&mut self, row: &mut Row) -> bool {
        if row.bytes.is_empty() {
            let Some(next) = self.next_row::<S>() else { return false };
            *row = next;
        }
        let offset = row.bytes.start;
        row.bytes.start += if S::TAKES_PAIRS { LINE } else { 2 * LINE };
        prefetch_for_now(row.upcoming[0].wrapping_byte_add(offset));
        prefetch_for_now(row.upcoming[1].wrapping_byte_add(offset));
        if !self.terms.are_tiles {
            // SAFETY: this is a panel of the factor, or zeros, and its row in the buffer.
            unsafe {
                let lower = Pairs::load(row.sources[0].byte_add(offset));
                let upper = Pairs::load(row.sources[1].byte_add(offset));
                let [front, back] = match S::TAKES_PAIRS {
                    true => [interleave(lower, upper, 0), interleave(lower, upper, 1)],
                    false => [lower, upper],
                };
                front.store(row.out);
                back.store(row.out.add(Pairs::LANES));
            }
            row.out = row.out.wrapping_add(self.out.pitch);
        }
        true
    }

    /// Does all that is left, after which the planes can be multiplied.
    ///
    /// # Safety
    /// As for [`Self::advance`].
    #[inline(always)]
    pub unsafe fn complete<S: Step>(&mut self, mut row: Row) {
        // SAFETY: the caller vouches for the instructions and the panels, and each plane has room for them.
        unsafe {
            if !(S::TAKES_PAIRS && self.terms.are_tiles) {
                while self.advance::<S>(&mut row) {}
                return;
            }
            for (side, (all, panels)) in self.terms.factors.iter().zip(&self.panels).enumerate() {
                let (out, windows) = (self.plane(side, 0), self.windows[side].as_chunks().0);
                for (step, &both) in windows[..self.steps].iter().enumerate() {
                    for (index, half) in (0..2 * panels.len()).map(|own| (own / 2, own % 2)) {
                        keep_rounds_apart();
                        let first = out.from(index, step * PANEL + half * Pairs::LANES).first;
                        let load = identity(
                            #[inline(always)]
                            |tap: usize| all.load_pair(both, tap, panels.start + index, half),
                        );
                        let planes = Dense { first, pitch: panels.len() * out.pitch };
                        let store = identity(
                            #[inline(always)]
                            |plane: usize, value: Pairs| value.store(planes.from(plane, 0).first),
                        );
                        match side {
                            0 => transforms::output_gradient(load, store),
                            _ => transforms::input(load, store),
                        }
                    }
                }
            }
        }
    }
}
