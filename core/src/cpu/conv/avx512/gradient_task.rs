//! One task of a weight's gradient: a block of channels, summed over a part of the terms.

use std::convert::identity;
use std::ops::Range;

use super::chunk::{Chunk, MAX_STEPS, Row, Terms};
use super::tile::{ROWS, STEPS, Tile};
use super::{PANEL, transforms};
use crate::cpu::block::Block;
use crate::cpu::gemm::{PairStep, PlainStep, Step};
use crate::cpu::matrix::Dense;
use crate::cpu::simd::bf16::{Pairs, transpose, with_pairs};
use crate::cpu::simd::{Simd, Span, Vector, keep_rounds_apart, prefetch_for_writing};

const LANES: usize = Pairs::LANES;
/// The most elements of a task's sums. A packed chunk has at most half as many.
pub const SUMS: usize = 144 << 10;

/// The most steps of a chunk, for a block with the given channels of each factor.
fn chunk_steps(terms: &Terms, block: [usize; 2]) -> usize {
    let planes = terms.planes();
    let fitting = SUMS / 2 / (planes[0] * block[0] + planes[1] * block[1]);
    (1 << fitting.ilog2()).min(MAX_STEPS)
}

/// The elements of a task's buffers: one for each of two chunks, and one for the sums.
pub fn buffer_lens(terms: &Terms, block: [usize; 2]) -> [usize; 3] {
    let chunk = Chunk::len(terms, chunk_steps(terms, block), block.map(|own| own / PANEL));
    let planes = terms.planes()[1];
    [chunk, chunk, if planes > 1 { planes * (block[0] * block[1] + LANES) } else { 0 }]
}

/// One block of channels. Its functions need the instructions, and buffers of [`buffer_lens`].
pub struct Task<'a> {
    pub simd: Simd,
    /// The channels of a full block of each factor, and the panels of this one.
    pub block: [usize; 2],
    pub panels: [Range<usize>; 2],
    pub buffers: [Span<'a, f32>; 3],
    /// A row for each output channel, with the taps of each input channel.
    pub out: Dense<f32>,
    pub adds: bool,
}

/// Where the products of a chunk go.
struct Sums {
    first: Dense<f32>,
    /// The planes of each factor. The sums have as many as the right factor.
    planes: [usize; 2],
    plane_len: usize,
    adds: bool,
}

impl Task<'_> {
    /// Writes the sum over some terms, which are not empty. With tiles, it gives up if a sum is not
    /// finite, which their transforms might have caused.
    pub unsafe fn run(&self, terms: &Terms, range: Range<usize>) -> bool {
        let (planes, most) = (terms.planes(), terms.per_step() * chunk_steps(terms, self.block));
        let [rows, cols] = self.panels.clone().map(|panels| panels.len() * PANEL);
        let chunk = range
            .len()
            .div_ceil(range.len().div_ceil(most))
            .next_multiple_of(terms.per_step() * STEPS);
        let own = Dense { first: self.buffers[2].as_ptr() as *mut f32, pitch: cols };
        let (sums, plane_len) = (if planes[1] == 1 { self.out } else { own }, rows * cols + LANES);

        let mut next = Chunk::empty(terms, self.panels.clone());
        next.start(range.clone(), chunk, self.buffers[0]);
        let mut row = Row::default();
        for (index, start) in range.clone().step_by(chunk).enumerate() {
            // SAFETY: the caller vouches for the instructions and the buffers.
            unsafe {
                match terms.per_step() {
                    1 => with_pairs!(next.complete::<PlainStep>(row)),
                    _ => with_pairs!(next.complete::<PairStep>(row)),
                }
                let (depth, firsts) = (next.steps(), [0, 1].map(|side| next.plane(side, 0)));
                // Tiles are transformed all at once, so they need no second buffer.
                let buffer = self.buffers[if terms.are_tiles { 0 } else { 1 - index % 2 }];
                next.start(start + chunk..range.end, chunk, buffer);
                let adds = index > 0 || planes[1] == 1 && self.adds;
                let sums = Sums { first: sums, planes, plane_len, adds };
                row = match terms.per_step() {
                    1 => with_pairs!(self.multiply::<PlainStep>(firsts, depth, sums, &mut next)),
                    _ => with_pairs!(self.multiply::<PairStep>(firsts, depth, sums, &mut next)),
                };
            }
        }
        let is_finite = || {
            let sums = Block::new(self.buffers[2], plane_len);
            sums.is_finite(self.simd, planes[1], rows * cols)
        };
        if terms.are_tiles && !is_finite() {
            return false;
        }
        if planes[1] > 1 {
            // SAFETY: as above.
            unsafe { with_pairs!(self.store_taps(terms, own, plane_len)) };
        }
        true
    }

    /// Multiplies all planes of a chunk, whose factors have that depth, and meanwhile advances the next one.
    #[inline(always)]
    unsafe fn multiply<S: Step>(
        &self,
        factors: [Dense<f32>; 2],
        depth: usize,
        sums: Sums,
        next: &mut Chunk,
    ) -> Row {
        let [downs, acrosses] = self.panels.clone().map(|own| own.len());
        // Requests for memory that come in bursts are mostly dropped, so the pieces are spread evenly.
        let rounds = sums.planes[1] * downs * acrosses * (PANEL / ROWS) * (depth / STEPS);
        let period = (rounds / next.pieces().max(1)).max(1);
        let (mut at_hand, mut countdown) = (Row::default(), 1);
        for (plane, down) in (0..sums.planes[1] * downs).map(|own| (own / downs, own % downs)) {
            let left = factors[0].from(plane % sums.planes[0] * downs + down, 0).first;
            for tile in 0..acrosses * (PANEL / ROWS) {
                let (across, row) = (tile / (PANEL / ROWS), tile % (PANEL / ROWS) * ROWS);
                let mut a = left.wrapping_add(row);
                let mut b = factors[1].from(plane * acrosses + across, 0).first;
                let out =
                    sums.first.from(down * PANEL + row, plane * sums.plane_len + across * PANEL);
                for line in 0..2 * ROWS {
                    prefetch_for_writing(out.from(line / 2, line % 2 * LANES).first);
                }
                let mut tile = Tile::<ROWS>::new();
                // SAFETY: these are panels of both factors, and their tile of the sums.
                unsafe {
                    for _ in 0..depth / STEPS {
                        countdown -= 1;
                        if countdown == 0 {
                            countdown =
                                if next.advance::<S>(&mut at_hand) { period } else { usize::MAX };
                        }
                        tile.advance::<S>(|row, step| a.add(step * PANEL + row), b);
                        (a, b) = (a.wrapping_add(STEPS * PANEL), b.add(STEPS * PANEL));
                    }
                    tile.store(out, sums.adds);
                }
            }
        }
        at_hand
    }

    /// Writes the planes' sums in the weight's order, in which the taps come last.
    #[inline(always)]
    unsafe fn store_taps(&self, terms: &Terms, sums: Dense<f32>, plane_len: usize) {
        let taps = if terms.are_tiles { 9 } else { terms.planes()[1] };
        let [rows, cols] = self.panels.clone().map(|panels| panels.len() * PANEL);
        // SAFETY: these are vectors of each plane's sums, and their channels in the task's block.
        unsafe {
            for row in 0..rows {
                for col in (0..cols).step_by(LANES) {
                    let (out, mut square) =
                        (self.out.from(row, col * taps), [Pairs::of(0.0); LANES]);
                    let load = identity(
                        #[inline(always)]
                        |plane: usize| Pairs::load(sums.from(row, col + plane * plane_len).first),
                    );
                    for (line, vector) in square[..taps].iter_mut().enumerate() {
                        keep_rounds_apart();
                        prefetch_for_writing(out.from(2, line * LANES).first);
                        *vector = load(line);
                    }
                    if terms.are_tiles {
                        transforms::weight_gradient(load, &mut square);
                    }
                    for (channel, &values) in transpose(square).iter().enumerate() {
                        keep_rounds_apart();
                        let out =
                            std::slice::from_raw_parts_mut(out.first.add(channel * taps), taps);
                        let values =
                            if self.adds { values + Pairs::load_partial(out) } else { values };
                        values.store_partial(out);
                    }
                }
            }
        }
    }
}
