//! The layout of the factors for the tiles. Each row of `a` and each column of `b` is divided by a power of
//! two near its size, so that adding elements of both loses the digits of neither.
//!
//! The depth is taken in chunks of 48 terms. Term `i` of a chunk is paired with term `i + 16`, and term
//! `i + 32` is multiplied in the ordinary way, as are the terms after the last chunk. A panel holds those
//! three rows next to each other.

use crate::cpu::gemm::tile::TILE_ROWS;
use crate::cpu::simd::{Isa, Real, bf16};

pub type Lanes = <f32 as Real>::Vector<bf16::Level>;

/// A row of a panel or of a tile.
pub type Row = [Lanes; VECTORS];

pub const LANES: usize = 16;
pub const VECTORS: usize = 4;
pub const PANEL_COLS: usize = VECTORS * LANES;
pub const CHUNK: usize = 3 * LANES;
/// A band holds one vector of terms of each of its rows, and then the next ones.
pub const BAND_LINE: usize = TILE_ROWS * LANES;

#[inline(always)]
pub fn enter<R>(work: impl FnOnce() -> R) -> R {
    bf16::Level::enter(work)
}

/// The first line of a band.
#[repr(C)]
pub struct RowTerms {
    pub excess: [f32; TILE_ROWS],
    /// The number that each row was divided by. It is 0 for a row of zeros.
    pub size: [f32; TILE_ROWS],
    /// A bit for each row that holds an infinity. The band holds zeros in its place.
    pub infinite_rows: u32,
}

pub fn band_len(depth: usize) -> usize {
    LANES + depth.div_ceil(LANES) * BAND_LINE
}

/// A panel starts with a row for the excess of its columns, and one for their sizes.
pub fn panel_len(depth: usize) -> usize {
    (2 + depth) * PANEL_COLS
}
