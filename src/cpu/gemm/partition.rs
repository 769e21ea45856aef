//! How a product is cut into tasks.

use std::ops::Range;

use super::tile::{TILE_ROWS, Tiling};
use crate::cpu::matrix::Matrix;
use crate::cpu::strip::STAGE;

const DEPTH_BYTES: usize = 2048;
/// Few rows read `b` where it lies, and only so many of its rows can stream at once.
const STREAMED_DEPTH: usize = 16;
/// The least products of a part of their depth, and the most columns of a task there.
const STREAMED_PART: usize = 192 << 10;
const STREAMED_COLS: usize = 4096;
/// The most sums of all those parts together.
const STREAMED_SUMS: usize = 4 << 20;
/// The block of `c` is revisited for each block of the depth, so it should stay in cache.
const MAX_ROWS: usize = 1032;
/// Fewer multiplications than this are not worth a task.
const TASK_PRODUCTS: usize = 96 << 10;
/// From so many on a thread, the wait for the last task matters more than packing again.
const LONG_PRODUCTS: usize = 64 << 20;

/// Other ops share a tensor out by rows, so where threads share its columns instead, each element
/// then moves between cores, at about the cost of this many multiplications.
const HANDOVER_PRODUCTS: usize = 40;

/// From so many columns on, packing `a` pays.
const WIDE_COLS: usize = 384;
/// A shallower product waits for its stores, which are quickest along the rows.
const WIDE_DEPTH: usize = 48;
/// The most panels that the rows of a turned product fill.
const TURNED_PANELS: usize = 4;
/// A smaller `b` stays in cache, where packing it costs less than lanes that are left empty.
const TURNED_ELEMENTS: usize = 512 << 10;

/// The factor whose packed block stays in the second-level cache while the other one passes by.
#[derive(Clone, Copy, PartialEq)]
pub enum Resident {
    /// A tile then takes less from that cache, and `b` arrives behind the arithmetic.
    A,
    /// `a` is then read where it lies.
    B,
}

/// Whether to compute `c' = b' a'`. A `b` that runs along the depth is then read where it lies, and
/// only the few rows of `a` and of `c` are transposed.
pub fn is_worth_turning(a: &Matrix, b: &Matrix, tiling: Tiling) -> bool {
    let (rows, cols, len) = (a.rows, b.cols, a.cols);
    let fills_vectors = 4 * rows.next_multiple_of(tiling.lanes) <= 5 * rows;
    let least = if fills_vectors { TURNED_ELEMENTS / 4 } else { TURNED_ELEMENTS };
    tiling.stacks
        && b.runs_down()
        && cols.saturating_mul(len) >= least
        && len >= WIDE_DEPTH
        && rows <= TURNED_PANELS * tiling.cols
        && rows.saturating_mul(2 * (cols + len)) < cols.saturating_mul(len)
}

/// The order of the sums, which the number of threads has no say in.
#[derive(Clone, Copy)]
pub struct Depth {
    /// Parts are summed apart and then added, so that a small but deep product has many tasks.
    pub parts: usize,
    pub block: usize,
    pub resident: Resident,
    /// Whether a block takes rows of `b` that lie far apart. Each then continues the last block's
    /// as one long stream.
    pub is_spaced: bool,
    len: usize,
}

impl Depth {
    pub fn new(a: &Matrix, b: &Matrix, tiling: Tiling, element: usize) -> Self {
        let (rows, cols, len) = (a.rows, b.cols, a.cols);
        let is_spaced = rows <= TILE_ROWS && !b.runs_down();
        let parts = match rows.saturating_mul(cols) {
            // Threads that share out the depth read whole rows.
            outputs if is_spaced && outputs <= STREAMED_SUMS / 2 => {
                let worthwhile = (len / 64).min(outputs.saturating_mul(len) / STREAMED_PART);
                worthwhile.min(STREAMED_SUMS / outputs.max(1)).clamp(1, 64)
            }
            outputs if outputs <= 256 << 10 && len >= 8192 && rows.max(cols) < 2048 => {
                (len / 2048).min(64).min((2 << 20) / outputs)
            }
            _ => 1,
        };
        let parts = 1 << parts.ilog2();
        let most_rows = if a.runs_down() { usize::MAX } else { tiling.packed_rows };
        let is_wide = tiling.stacks
            && cols >= WIDE_COLS
            && (TILE_ROWS + 1..most_rows).contains(&rows)
            && len >= WIDE_DEPTH;
        let longest = match (is_spaced, is_wide || a.runs_down()) {
            (true, _) => STREAMED_DEPTH,
            // Where `a` is packed, a shallow block can be larger, which spares packing again.
            (false, true) => DEPTH_BYTES / 2 / element,
            // Memory delivers long pieces of `a` faster, and so narrow a `b` still fits the cache.
            (false, false) if cols <= 2 * tiling.cols => 2 * DEPTH_BYTES / element,
            (false, false) => DEPTH_BYTES / element,
        };
        let part_len = len.div_ceil(parts).max(1);
        Self {
            parts,
            block: part_len.div_ceil(part_len.div_ceil(longest)).next_multiple_of(8),
            resident: if is_wide { Resident::A } else { Resident::B },
            is_spaced,
            len,
        }
    }

    pub fn part(&self, index: usize) -> Range<usize> {
        share(self.len, 1, self.parts, index)
    }
}

/// A grid of blocks over `c`.
pub struct Grid {
    rows: usize,
    cols: usize,
    tiling: Tiling,
    row_parts: usize,
    col_parts: usize,
}

impl Grid {
    /// The grid that finishes soonest when `repeats` of it are shared among `threads`.
    pub fn new(
        (rows, cols): (usize, usize),
        depth: &Depth,
        tiling: Tiling,
        element: usize,
        repeats: usize,
        threads: usize,
    ) -> Self {
        let (bands, panels) = (rows.div_ceil(tiling.rows), cols.div_ceil(tiling.cols));
        let fitting = tiling.block_bytes / (depth.block * element);
        let (tallest, widest) = match depth.resident {
            Resident::A => (fitting.min(MAX_ROWS), STAGE),
            Resident::B if depth.is_spaced && depth.parts > 1 => (MAX_ROWS, STREAMED_COLS),
            Resident::B => (MAX_ROWS, fitting.min(STAGE)),
        };
        let least_cols = panels.div_ceil((widest / tiling.cols).max(1));
        let least_rows = bands.div_ceil(tallest.div_ceil(tiling.rows));
        let products =
            (rows * cols).saturating_mul(depth.len / depth.parts).saturating_mul(repeats);
        let threads = threads.min(products / TASK_PRODUCTS).max(1);

        if threads == 1 {
            return Self { rows, cols, tiling, row_parts: least_rows, col_parts: least_cols };
        }
        let is_long = products / threads >= LONG_PRODUCTS;

        // Packing a block of `b` costs as much as some more rows would, and fetching `a` as some more columns.
        let time = |(row_parts, col_parts): &(usize, usize)| {
            let (rows, cols) = (
                bands.div_ceil(*row_parts) * tiling.rows,
                panels.div_ceil(*col_parts) * tiling.cols,
            );
            let interleaves = row_parts * repeats < threads;
            let handover =
                if interleaves { rows * cols * HANDOVER_PRODUCTS / depth.len.max(1) } else { 0 };
            // Cores do not finish together: on average one waits for half a task.
            let half_tasks =
                2 * (row_parts * col_parts * repeats).div_ceil(threads) + usize::from(is_long);
            half_tasks.saturating_mul(rows * cols + 8 * cols + 6 * rows + handover)
        };
        let row_choices =
            least_rows..=bands.min(least_rows + threads - 1 + 2 * usize::from(is_long));
        let choices = row_choices.flat_map(|row_parts| {
            let enough = threads.div_ceil(row_parts * repeats).clamp(least_cols, panels);
            (enough..=panels.min(enough + threads.min(4) - 1))
                .map(move |col_parts| (row_parts, col_parts))
        });
        let (row_parts, col_parts) = choices.min_by_key(time).unwrap_or((least_rows, least_cols));
        Self { rows, cols, tiling, row_parts, col_parts }
    }

    pub fn count(&self) -> usize {
        self.row_parts * self.col_parts
    }

    pub fn block(&self, index: usize) -> (Range<usize>, Range<usize>) {
        (
            share(self.rows, self.tiling.rows, self.row_parts, index / self.col_parts),
            share(self.cols, self.tiling.cols, self.col_parts, index % self.col_parts),
        )
    }

    /// The rows and columns of the largest block, in whole tiles.
    pub fn largest(&self) -> (usize, usize) {
        let largest =
            |len: usize, unit: usize, parts: usize| len.div_ceil(unit).div_ceil(parts) * unit;
        (
            largest(self.rows, self.tiling.rows, self.row_parts),
            largest(self.cols, self.tiling.cols, self.col_parts),
        )
    }
}

/// One of `parts` nearly equal ranges that begin at multiples of `unit`.
fn share(len: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let units = len.div_ceil(unit);
    let start = |index: usize| {
        ((index * (units / parts) + index * (units % parts) / parts) * unit).min(len)
    };
    start(index)..start(index + 1)
}
