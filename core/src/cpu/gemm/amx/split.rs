//! Products of f32 on AMX. Each element is split into three bf16, whose sum it is exactly. Of the nine
//! products of two elements' pieces, the six largest are added. The others together are about as large
//! as the rounding error of one multiplication in f32.
//!
//! A step of a strip holds the tiles of the three pieces, the largest first. A word of a line holds a
//! piece of one of the step's first 16 terms, and in its upper half that of the term 16 further on.

use super::pack::{BLOCK, PIECE, Side};
use crate::cpu::matrix::{Dense, Matrix};
use crate::cpu::simd::amx::{LINE, SIDE, TILE, TilePair, split};
use crate::cpu::simd::bf16::{self, Pairs};
use crate::cpu::simd::{Span, Vector, transpose_lines};
use crate::cpu::strip::Stage;

pub const PIECES: usize = 3;
const STEP: usize = PIECES * PIECE;

/// The lines of a tile that one portion of the work splits.
const PORTION_LINES: usize = 4;
const SPLITTING_PORTIONS: usize = SIDE / PORTION_LINES;
/// A block that has to be transposed first takes a portion more for each of its quarters.
const TURNING_PORTIONS: usize = 4;

/// Packs a factor of f32, as [`super::pack::Form::pack`] describes. It works in portions that are short
/// enough to run on the vector units while the tile unit is busy with one product.
pub struct Splitter<'a> {
    /// The factor, or its transpose if the elements of each term lie together.
    source: Matrix,
    is_by_terms: bool,
    side: Side,
    out: *mut f32,
    /// The words of a strip.
    pitch: usize,
    /// For a block that is padded, and for one that is transposed.
    stages: &'a [Stage<f32>; 2],
    /// The first row and column of the source's next block.
    corner: [usize; 2],
    /// The current block as it lies and as it is split, its tiles, and the portions of it that are left.
    lying: Dense<f32>,
    block: Dense<f32>,
    tiles: *mut f32,
    left: usize,
}

impl<'a> Splitter<'a> {
    pub fn new(
        factor: &Matrix,
        side: Side,
        strips: Span<'a, f32>,
        stages: &'a [Stage<f32>; 2],
    ) -> Self {
        assert!(factor.simd.has_amx() && factor.rows.min(factor.cols) > 0);
        let (is_by_terms, pitch) = (factor.runs_down(), factor.cols.div_ceil(SIDE) * STEP);
        let source = if is_by_terms { factor.transposed() } else { *factor };
        let out = strips[..factor.rows.div_ceil(SIDE) * pitch].as_ptr() as *mut f32;
        let (lying, block) = (square(&stages[0]), square(&stages[0]));
        Self {
            source,
            is_by_terms,
            side,
            out,
            pitch,
            stages,
            corner: [0; 2],
            lying,
            block,
            tiles: out,
            left: 0,
        }
    }

    /// A left factor is split along its rows, and a right one across them.
    fn is_turned(&self) -> bool {
        self.is_by_terms == (self.side == Side::Left)
    }

    fn block_portions(&self) -> usize {
        SPLITTING_PORTIONS + if self.is_turned() { TURNING_PORTIONS } else { 0 }
    }

    /// The portions of the whole factor.
    pub fn portions(&self) -> usize {
        self.source.rows.div_ceil(SIDE) * self.source.cols.div_ceil(SIDE) * self.block_portions()
    }

    /// Does one more portion, and says whether there was one.
    #[inline(always)]
    pub fn advance(&mut self) -> bool {
        if self.left == 0 && !self.start_block() {
            return false;
        }
        self.left -= 1;
        // SAFETY: the processor has the instructions, both blocks are whole, and so are their tiles.
        unsafe {
            match self.left.checked_sub(SPLITTING_PORTIONS) {
                Some(quarter) => bf16::enter(
                    #[inline(always)]
                    || self.turn(quarter),
                ),
                None => bf16::enter(
                    #[inline(always)]
                    || {
                        split_portion(
                            self.block,
                            self.side,
                            SPLITTING_PORTIONS - 1 - self.left,
                            self.tiles,
                        )
                    },
                ),
            }
        }
        true
    }

    /// Does all portions that are left, a whole block at a time.
    pub fn finish(mut self) {
        while self.left > 0 {
            self.advance();
        }
        while self.start_block() {
            // SAFETY: as in `advance`.
            unsafe {
                bf16::enter(
                    #[inline(always)]
                    || {
                        for quarter in 0..self.left - SPLITTING_PORTIONS {
                            self.turn(quarter);
                        }
                        split_block(self.block, self.side, self.tiles);
                    },
                );
            }
        }
    }

    #[inline(always)]
    unsafe fn turn(&self, quarter: usize) {
        let (down, across) = (quarter / 2 * LINE, quarter % 2 * LINE);
        let (from, to) = (self.lying.from(down, across), self.block.from(across, down));
        // SAFETY: both blocks are whole, and the caller runs within `enter`.
        unsafe { transpose_lines::<Pairs>(from.first, 4 * from.pitch, to.first, SIDE) }
    }

    #[inline(never)]
    fn start_block(&mut self) -> bool {
        let ([row, col], Matrix { rows, cols, .. }) = (self.corner, self.source);
        if row >= rows {
            return false;
        }
        let own = self.source.block(row..rows.min(row + SIDE), col..cols.min(col + SIDE));
        self.lying =
            own.direct().filter(|_| [own.rows, own.cols] == [SIDE; 2]).unwrap_or_else(|| {
                // SAFETY: the processor has the instructions.
                unsafe {
                    bf16::enter(
                        #[inline(always)]
                        || pad(&own, self.stages[0].span()),
                    )
                };
                square(&self.stages[0])
            });
        self.block = if self.is_turned() { square(&self.stages[1]) } else { self.lying };
        let [line, term] = if self.is_by_terms { [col, row] } else { [row, col] };
        self.tiles = self.out.wrapping_add(line / SIDE * self.pitch + term / SIDE * STEP);
        self.left = self.block_portions();
        self.corner = if col + SIDE < cols { [row, col + SIDE] } else { [row + SIDE, 0] };
        true
    }
}

fn square(stage: &Stage<f32>) -> Dense<f32> {
    Dense { first: stage.span()[..BLOCK].as_ptr() as *mut f32, pitch: SIDE }
}

/// Writes a step's tiles. The block has a row for each row of a left factor, or for each term of a right one.
///
/// # Safety
/// It runs within [`bf16::enter`], and the block and the step are whole.
#[inline(always)]
pub unsafe fn split_block(block: Dense<f32>, side: Side, tiles: *mut f32) {
    for portion in 0..SPLITTING_PORTIONS {
        // SAFETY: the caller vouches for both.
        unsafe { split_portion(block, side, portion, tiles) };
    }
}

#[inline(always)]
unsafe fn split_portion(block: Dense<f32>, side: Side, portion: usize, tiles: *mut f32) {
    let [later, second_tile] = match side {
        Side::Left => [LINE, LINE * block.pitch],
        Side::Right => [LINE * block.pitch, LINE],
    };
    let (tile, start) = (portion % 2, portion / 2 * PORTION_LINES);
    // SAFETY: these are pairs of vectors of the block, and for each of them a line of each piece.
    unsafe {
        let first = block.from(start, 0).first.add(tile * second_tile);
        let lines = tiles.add(tile * TILE + start * LINE);
        let mut terms = [[Pairs::of(0.0); 2]; PORTION_LINES];
        for (index, both) in terms.iter_mut().enumerate() {
            let earlier = first.add(index * block.pitch);
            *both = [Pairs::load(earlier), Pairs::load(earlier.add(later))];
        }
        for (index, [earlier, later]) in terms.into_iter().enumerate() {
            for (piece, words) in split(earlier, later).into_iter().enumerate() {
                words.store(lines.add(piece * PIECE + index * LINE));
            }
        }
    }
}

/// Copies a smaller block into a whole one, and fills it up with zeros.
#[inline(always)]
fn pad(block: &Matrix, whole: Span<f32>) {
    let dense = block.direct::<f32>();
    for (row, line) in whole.chunks(SIDE).enumerate() {
        line.iter().for_each(|slot| slot.set(0.0));
        match dense {
            _ if row >= block.rows => {}
            // SAFETY: this is a row of the block, and one of the buffer.
            Some(dense) => unsafe {
                let values = super::pack::load_floats(dense.from(row, 0).first, block.cols);
                super::pack::store_floats(values, line.as_ptr() as *mut f32, SIDE);
            },
            None => block.row(row).load_into(&line[..block.cols]),
        }
    }
}

/// An infinite element times a piece that is 0 gives NaN, where its product with the whole element
/// may not. So the sums of a block that are not finite are computed again, from whole elements.
///
/// # Safety
/// The processor has AMX, and both strips have `count` steps.
pub unsafe fn mend(sums: Span<f32>, rows: usize, [left, right]: [TilePair; 2], count: usize) {
    let sums = sums[..BLOCK].as_ptr() as *mut f32;
    // SAFETY: the caller vouches for the instructions and the strips, and `sums` is a whole block.
    unsafe {
        bf16::enter(
            #[inline(always)]
            move || {
                let mut spoilt = Pairs::of(0.0);
                for index in 0..2 * rows {
                    spoilt = spoilt.or(Pairs::load(sums.add(index * LINE)) * Pairs::of(0.0));
                }
                for index in 0..if spoilt.sum().is_nan() { 2 * rows } else { 0 } {
                    let (place, zero) = (sums.add(index * LINE), Pairs::of(0.0));
                    let lines =
                        [left.first.add(index / 2 * LINE), right.first.add(index % 2 * TILE)];
                    let found = Pairs::load(place);
                    if (found * zero).sum().is_nan() {
                        Pairs::select((found * zero).equal(zero), found, dots(lines, count))
                            .store(place);
                    }
                }
            },
        );
    }
}

/// The plain products of one row with the 16 columns of a right tile.
#[inline(always)]
unsafe fn dots([row, tile]: [*const f32; 2], count: usize) -> Pairs {
    let mut sums = [Pairs::of(0.0); 2];
    for step in 0..count {
        // SAFETY: the caller vouches for the steps.
        unsafe {
            let terms: [[f32; LINE]; 2] = std::mem::transmute_copy(&join(row.add(step * STEP)));
            for (index, (earlier, later)) in terms[0].into_iter().zip(terms[1]).enumerate() {
                let columns = join(tile.add(step * STEP + index * LINE));
                sums[0] = columns[0].mul_add(Pairs::splat(earlier), sums[0]);
                sums[1] = columns[1].mul_add(Pairs::splat(later), sums[1]);
            }
        }
    }
    sums[0] + sums[1]
}

/// The earlier and the later 16 terms of a line, from their pieces.
#[inline(always)]
unsafe fn join(line: *const f32) -> [Pairs; 2] {
    let mut terms = [Pairs::of(0.0); 2];
    for piece in (0..PIECES).rev() {
        // SAFETY: the caller vouches for the line of each piece.
        let words = unsafe { Pairs::load(line.add(piece * PIECE)) };
        terms[0] = terms[0] + words.shift_words_left(16);
        terms[1] = terms[1] + words.shift_words_right(16).shift_words_left(16);
    }
    terms
}
