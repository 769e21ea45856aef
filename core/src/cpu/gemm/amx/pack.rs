//! Lays factors out as strips. A strip holds 32 rows of a left factor or 32 columns of a right one, as
//! two tiles for each step of 32 terms. Missing terms are zeros.

use super::split::{self, Splitter};
use crate::base::Dtype;
use crate::cpu::matrix::{Dense, Matrix};
use crate::cpu::simd::amx::{LINE, SIDE, TILE, interleave, load_halves};
use crate::cpu::simd::bf16::{self, Pairs};
use crate::cpu::simd::{Span, Vector, transpose_lines};
use crate::cpu::strip::Stage;
use crate::ops::matmul::MathMode;

/// The words of two tiles, which are one step of a strip of bf16.
pub const PIECE: usize = 2 * TILE;
/// The sums of a block.
pub const BLOCK: usize = SIDE * SIDE;

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Left,
    Right,
}

/// How the strips hold an element.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Form {
    Bf16,
    /// An f32 as three bf16; see [`split`].
    Split,
}

impl Form {
    /// The form for factors of this dtype, if the mode allows any.
    pub fn for_dtype(dtype: Dtype, math: MathMode) -> Option<Self> {
        match dtype {
            Dtype::Bf16 => Some(Self::Bf16),
            Dtype::F32 if math != MathMode::Exact => Some(Self::Split),
            _ => None,
        }
    }

    /// Whether a product with these rows, columns and terms is quicker on AMX than on the vector units.
    pub fn suits(self, sizes @ [rows, cols, depth]: [usize; 3]) -> bool {
        // These are cycles: of a step of a block of sums, of packing a step of a strip, and of
        // finishing a block. The vector units do about 26 multiplications in each.
        let [step, packing, finishing] = match self {
            Self::Bf16 => [90.0, 70.0, 300.0],
            Self::Split => [520.0, 1100.0, 400.0],
        };
        let [bands, panels, steps] = sizes.map(|len| len.div_ceil(SIDE) as f64);
        let on_amx =
            bands * panels * (step * steps + finishing) + packing * (bands + panels) * steps;
        // Factors of bf16 would also have to be widened, and the results rounded.
        let (rows, cols, depth) = (rows as f64, cols.next_multiple_of(LINE) as f64, depth as f64);
        let converting =
            if self == Self::Bf16 { (rows * cols + (rows + cols) * depth) / 4.0 } else { 0.0 };
        on_amx < rows * cols * depth / 26.0 + converting && depth > 0.0
    }

    pub fn pieces(self) -> usize {
        if self == Self::Bf16 { 1 } else { split::PIECES }
    }

    /// The products of two pairs of tiles that one step takes.
    pub fn products(self) -> usize {
        if self == Self::Bf16 { 1 } else { 6 }
    }

    /// The words of the strips of so many rows or columns.
    #[inline]
    pub fn packed_len(self, count: usize, depth: usize) -> usize {
        count.div_ceil(SIDE).saturating_mul(depth.div_ceil(SIDE) * self.pieces() * PIECE)
    }

    /// Packs a factor of bf16 or f32, which is rounded if the form is narrower. The depth runs along
    /// its rows, so a right factor is given transposed.
    pub fn pack(self, factor: &Matrix, side: Side, strips: Span<f32>) {
        assert!(factor.simd.has_amx() && matches!(factor.dtype(), Dtype::Bf16 | Dtype::F32));
        let out = strips[..self.packed_len(factor.rows, factor.cols)].as_ptr() as *mut f32;
        // SAFETY: the processor has the instructions, and `out` has room for the strips.
        unsafe {
            match (self, factor.runs_down()) {
                (Self::Split, _) => {
                    Splitter::new(factor, side, strips, &[Stage::new(), Stage::new()]).finish()
                }
                (_, true) => bf16::enter(
                    #[inline(always)]
                    move || pack_by_terms(&Source::new(&factor.transposed()), side, out),
                ),
                (_, false) => bf16::enter(
                    #[inline(always)]
                    move || pack_by_rows(&Source::new(factor), side, out),
                ),
            }
        }
    }
}

/// A matrix that is read 32 elements of a row at a time.
struct Source {
    matrix: Matrix,
    /// The address and the pitch in bytes, if the rows are contiguous.
    dense: Option<(usize, usize)>,
}

impl Source {
    #[inline(always)]
    fn new(matrix: &Matrix) -> Self {
        let dense = matrix.stored_as::<u8>(matrix.dtype());
        let bytes = dense.map(|own| (own.first as usize, own.pitch * matrix.dtype().size()));
        Self { matrix: *matrix, dense: bytes }
    }

    /// What lies below or to the right of the matrix is 0. The first column lies within it.
    #[inline(always)]
    unsafe fn line(&self, row: usize, col: usize) -> Pairs {
        let count = SIDE.min(self.matrix.cols - col);
        // SAFETY: these are elements of the matrix.
        unsafe {
            match self.dense.map(|(first, pitch)| first.wrapping_add(row.wrapping_mul(pitch))) {
                _ if row >= self.matrix.rows => Pairs::of(0.0),
                Some(first) if self.matrix.dtype() == Dtype::Bf16 => {
                    load_halves((first as *const u16).add(col), count)
                }
                Some(first) => round_line((first as *const f32).add(col), count),
                None => {
                    let values = [const { std::cell::Cell::new(0.0f32) }; SIDE];
                    self.matrix.row(row).slice(col..col + count).load_into(&values[..count]);
                    round_line(values.as_ptr().cast(), count)
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn round_line(first: *const f32, count: usize) -> Pairs {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        let [front, back] = load_floats(first, count);
        bf16::round(front, back)
    }
}

/// Loads at most 32 floats, and fills the vectors up with zeros.
#[inline(always)]
pub(super) unsafe fn load_floats(first: *const f32, count: usize) -> [Pairs; 2] {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        if count == SIDE {
            return [Pairs::load(first), Pairs::load(first.add(LINE))];
        }
        let (front, back) = std::slice::from_raw_parts(first, count).split_at(count.min(LINE));
        [Pairs::load_partial(front), Pairs::load_partial(back)]
    }
}

#[inline(always)]
pub(super) unsafe fn store_floats([front, back]: [Pairs; 2], first: *mut f32, count: usize) {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        if count == SIDE {
            front.store(first);
            return back.store(first.add(LINE));
        }
        let parts = std::slice::from_raw_parts_mut(first, count).split_at_mut(count.min(LINE));
        front.store_partial(parts.0);
        back.store_partial(parts.1);
    }
}

/// A row's terms are a line of a left tile as they lie. A right tile is its transpose.
#[inline(always)]
unsafe fn pack_by_rows(source: &Source, side: Side, out: *mut f32) {
    let Matrix { rows, cols: depth, .. } = source.matrix;
    let (count, pitch) = (depth.div_ceil(SIDE), Form::Bf16.packed_len(1, depth));
    for first in (0..rows.next_multiple_of(SIDE)).step_by(LINE) {
        // SAFETY: these are the tiles of 16 rows, and the source's own elements.
        unsafe {
            let tiles = out.add(first / SIDE * pitch + first % SIDE * LINE);
            let is_whole = source.matrix.dtype() == Dtype::Bf16 && first + LINE <= rows;
            let (address, row_bytes, whole) = match source.dense.filter(|_| is_whole) {
                Some((address, bytes)) => (address + first * bytes, bytes, depth / SIDE),
                None => (0, 0, 0),
            };
            for line in 0..LINE {
                let to = tiles.add(line * LINE);
                for step in 0..if side == Side::Left { whole } else { 0 } {
                    let from = (address + line * row_bytes) as *const u16;
                    load_halves(from.add(step * SIDE), SIDE).store(to.add(step * PIECE));
                }
                for step in whole..count {
                    source.line(first + line, step * SIDE).store(to.add(step * PIECE));
                }
            }
            for step in 0..if side == Side::Right { count } else { 0 } {
                let tile = tiles.add(step * PIECE);
                let (from, bytes) = match step < whole {
                    true => ((address as *const f32).add(step * LINE), row_bytes),
                    false => (tile.cast_const(), 4 * LINE),
                };
                transpose_lines::<Pairs>(from, bytes, tile, LINE);
            }
        }
    }
}

/// Here the source has a row for each term. Two of those are interleaved to the lines of right tiles,
/// and a left tile is their transpose.
#[inline(always)]
unsafe fn pack_by_terms(source: &Source, side: Side, out: *mut f32) {
    let Matrix { rows: depth, cols, .. } = source.matrix;
    let (strips, pitch) = (cols.div_ceil(SIDE), Form::Bf16.packed_len(1, depth));
    for step in 0..depth.div_ceil(SIDE) {
        let is_whole = source.matrix.dtype() == Dtype::Bf16 && (step + 1) * SIDE <= depth;
        let (address, row_bytes, whole) = match source.dense.filter(|_| is_whole) {
            Some((address, bytes)) => (address, bytes, cols / SIDE),
            None => (0, 0, 0),
        };
        // SAFETY: these are the step's tiles in each strip, and the source's own elements.
        unsafe {
            let tiles = out.add(step * PIECE);
            for line in 0..LINE {
                let (term, to) = (step * SIDE + 2 * line, tiles.add(line * LINE));
                for strip in 0..whole {
                    let from = ((address + term * row_bytes) as *const u16).add(strip * SIDE);
                    let next = from.byte_add(row_bytes);
                    let both = [load_halves(from, SIDE), load_halves(next, SIDE)];
                    store_pairs(both, to.add(strip * pitch));
                }
                for strip in whole..strips {
                    let col = strip * SIDE;
                    let both = [source.line(term, col), source.line(term + 1, col)];
                    store_pairs(both, to.add(strip * pitch));
                }
            }
            for index in 0..if side == Side::Left { 2 * strips } else { 0 } {
                let tile = tiles.add(index / 2 * pitch + index % 2 * TILE);
                transpose_lines::<Pairs>(tile, 4 * LINE, tile, LINE);
            }
        }
    }
}

/// Writes a step's tiles from 32 x 32 elements of the form's dtype, which have a row for each row of a
/// left factor, or for each term of a right one. The pitch is in words.
///
/// # Safety
/// It runs within [`bf16::enter`], and the block and the step are whole.
#[inline(always)]
pub unsafe fn finish_step(form: Form, block: Dense<f32>, side: Side, tiles: *mut f32) {
    // SAFETY: the caller vouches for both.
    unsafe {
        if form == Form::Split {
            return split::split_block(block, side, tiles);
        }
        assert!(side == Side::Right, "the rows of a left factor are its tiles already");
        for line in 0..LINE {
            let [even, odd] = [block.from(2 * line, 0).first, block.from(2 * line + 1, 0).first];
            store_pairs([Pairs::load(even), Pairs::load(odd)], tiles.add(line * LINE));
        }
    }
}

/// Writes a line of each of a step's two tiles.
#[inline(always)]
unsafe fn store_pairs([even, odd]: [Pairs; 2], line: *mut f32) {
    // SAFETY: the caller vouches for the tiles.
    unsafe {
        let [front, back] = interleave(even, odd);
        front.store(line);
        back.store(line.add(TILE));
    }
}
