//! Products of f32 on AMX. Each element is split into three bf16, whose sum it is exactly. Of the nine
//! products of two elements' pieces, the six largest are added. The others together are about as large
//! as the rounding error of one multiplication in f32.
//!
//! A step of a strip holds the tiles of the three pieces, the largest first. A word of a line holds a
//! piece of one of the step's first 16 terms, and in its upper half that of the term 16 further on.

use super::pack::{BLOCK, PIECE, Side};
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::amx::{LINE, SIDE, TILE, TilePair, split, transpose};
use crate::cpu::simd::bf16::{self, Pairs};
use crate::cpu::simd::{Span, Vector};
use crate::cpu::strip::Stage;

pub const PIECES: usize = 3;
const STEP: usize = PIECES * PIECE;

/// Packs a factor of f32, as [`super::pack::pack`] describes.
///
/// # Safety
/// It runs within [`bf16::enter`], and `out` has room for the strips.
#[inline(always)]
pub unsafe fn pack(factor: &Matrix, side: Side, out: *mut f32) {
    let is_by_terms = factor.runs_down();
    let source = if is_by_terms { factor.transposed() } else { *factor };
    let (pitch, dense) = (factor.cols.div_ceil(SIDE) * STEP, source.direct::<f32>());
    let stages = [Stage::<f32>::new(), Stage::new()];
    let [padded, turned] = stages.each_ref().map(Stage::span);
    let square = |span: Span<f32>| Dense { first: span.as_ptr() as *mut f32, pitch: SIDE };
    for rows in steps(source.rows, SIDE) {
        for cols in steps(source.cols, SIDE) {
            let mut block = match dense.filter(|_| rows.len() == SIDE && cols.len() == SIDE) {
                Some(dense) => dense.from(rows.start, cols.start),
                None => {
                    pad(&source.block(rows.clone(), cols.clone()), padded);
                    square(padded)
                }
            };
            let [line, term] =
                if is_by_terms { [cols.start, rows.start] } else { [rows.start, cols.start] };
            // SAFETY: the block is whole, and these are the tiles of its step.
            unsafe {
                // A left factor is split along its rows, and a right one across them.
                if is_by_terms == (side == Side::Left) {
                    for [row, col] in [[0, 0], [0, LINE], [LINE, 0], [LINE, LINE]] {
                        let to = square(turned).from(col, row).first;
                        transpose(block.from(row, col).first, 4 * block.pitch, to, SIDE);
                    }
                    block = square(turned);
                }
                split_block(block, side, out.add(line / SIDE * pitch + term / SIDE * STEP));
            }
        }
    }
}

/// Writes a step's tiles. The block has a row for each row of a left factor, or for each term of a right one.
///
/// # Safety
/// It runs within [`bf16::enter`], and the block and the step are whole.
#[inline(always)]
pub unsafe fn split_block(block: Dense<f32>, side: Side, tiles: *mut f32) {
    let [later, second_tile] = match side {
        Side::Left => [LINE, LINE * block.pitch],
        Side::Right => [LINE * block.pitch, LINE],
    };
    for index in 0..LINE {
        for tile in 0..2 {
            // SAFETY: these are two vectors of the block, and a line of each piece.
            unsafe {
                let first = block.from(index, 0).first.add(tile * second_tile);
                let pieces = split(Pairs::load(first), Pairs::load(first.add(later)));
                for (piece, words) in pieces.into_iter().enumerate() {
                    words.store(tiles.add(piece * PIECE + tile * TILE + index * LINE));
                }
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
            for index in 0..LINE {
                let columns = join(tile.add(step * STEP + index * LINE));
                for half in 0..2 {
                    sums[half] =
                        columns[half].mul_add(Pairs::splat(terms[half][index]), sums[half]);
                }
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
