//! How a product is cut into tasks.

use std::ops::Range;

use super::choice::{CACHED_BYTES, Depth, Left};
use super::tile::Tiling;
use crate::cpu::strip::STAGE;

/// The most columns of a task whose few rows stream `b`.
const STREAMED_COLS: usize = 4096;
/// The block of `c` is revisited for each block of the depth, so it should stay in cache.
const MAX_ROWS: usize = 1032;
/// Fewer multiplications than this are not worth a task.
const TASK_PRODUCTS: usize = 96 << 10;
/// Storing a sum takes as long as this many multiplications.
const STORE_PRODUCTS: usize = 16;
/// A product with fewer multiplications gets fewer, wider tasks, because each task has a fixed cost.
const SHORT_PRODUCTS: usize = 32 << 20;
/// From so many on a thread, the wait for the last task matters more than packing again.
const LONG_PRODUCTS: usize = 64 << 20;

/// Other ops share a tensor out by rows, so where threads share its columns instead, each element
/// then moves between cores, at about the cost of this many multiplications.
const HANDOVER_PRODUCTS: usize = 40;

/// Fetching and packing a block of `b` takes as long as multiplying it by this many rows.
const PACKING_ROWS: usize = 14;
/// AVX-512 multiplies faster, but starts a task and packs no faster. This factor scales those two costs.
const WIDE_SCALE: usize = 3;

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
        let part_len = depth.len / depth.parts;
        let outputs = rows * cols.next_multiple_of(tiling.lanes);
        let products =
            outputs.saturating_mul(part_len.saturating_add(STORE_PRODUCTS)).saturating_mul(repeats);
        // A task for each group of columns keeps all threads busy to the end, but reads all of `a`.
        let is_cached = rows.min(MAX_ROWS).saturating_mul(part_len) <= 2 * CACHED_BYTES / element;
        let takes_one_group = depth.is_spaced
            || depth.left == Left::Private
            || is_cached && products >= SHORT_PRODUCTS;
        let widest = match depth.is_spaced && depth.parts > 1 {
            true => STREAMED_COLS,
            false if takes_one_group => depth.group_cols.min(STAGE),
            false => STAGE,
        };
        let least_cols = panels.div_ceil((widest / tiling.cols).max(1));
        let least_rows = bands.div_ceil(MAX_ROWS.div_ceil(tiling.rows));
        let scale = if tiling.is_wide { WIDE_SCALE } else { 1 };
        let threads = threads.min(products / (scale * TASK_PRODUCTS)).max(1);

        if threads == 1 {
            return Self { rows, cols, tiling, row_parts: least_rows, col_parts: least_cols };
        }
        let is_long = products / threads >= LONG_PRODUCTS;

        // Fetching `a` costs as much as some more columns would.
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
            half_tasks
                .saturating_mul(rows * cols + scale * PACKING_ROWS * cols + 6 * rows + handover)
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

    pub fn has_whole_rows(&self) -> bool {
        self.col_parts == 1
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
pub fn share(len: usize, unit: usize, parts: usize, index: usize) -> Range<usize> {
    let units = len.div_ceil(unit);
    let start = |index: usize| {
        ((index * (units / parts) + index * (units % parts) / parts) * unit).min(len)
    };
    start(index)..start(index + 1)
}
