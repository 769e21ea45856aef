//! How a product is cut into tasks and blocks. Only the blocks of the depth decide its bits, and they
//! follow from the depth alone.

use super::layout::{AVX2, Form};
use crate::cpu::strip::STAGE;

/// The most terms of a block. A band of them stays in the first-level cache.
const LONGEST_BLOCK: usize = 768;
/// The elements of the bands that a thread keeps, in the last-level cache.
const KEPT_BANDS: usize = 768 << 10;
/// Up to so many elements, the bands of one block stay mostly in the second-level cache. That is worth
/// waiting for the other threads after each block.
const CACHED_BANDS: usize = 228 << 10;
/// The elements of a task's panels. They share the second-level cache with the next task's columns.
const TASK_PANELS: usize = 100 << 10;
/// With fewer rows, that cache also holds all bands, and a task gets half as many panels.
const MANY_ROWS: usize = 200;

/// The times of a tile, and of what goes with it: packing a panel, fetching a band, and packing a band.
const TILE_TIME: usize = 32;
const PANEL_TIME: usize = 96;
const FETCH_TIME: usize = 2;
const BAND_TIME: usize = 12;

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// The terms that a tile adds in one call.
    pub block: usize,
    /// So many blocks of the depth are done before the threads wait for each other.
    pub blocks_together: usize,
    pub row_parts: usize,
    pub col_parts: usize,
}

impl Plan {
    /// Plans a product of these sizes, none of which is 0.
    pub fn new([rows, cols, depth]: [usize; 3], form: Form, threads: usize) -> Self {
        let block =
            depth.div_ceil(depth.div_ceil(LONGEST_BLOCK)).next_multiple_of(form.chunk).min(depth);
        let (bands, panels) = (rows.div_ceil(form.band_rows), cols.div_ceil(form.panel_cols));
        let most_bands = KEPT_BANDS / form.band_len(block);
        // Zen 3's second-level cache is half as large.
        let halvings = usize::from(rows < MANY_ROWS) + usize::from(form == AVX2);
        // A row of a task's results fits a stage.
        let most_panels =
            ((TASK_PANELS >> halvings) / form.panel_len(block)).clamp(1, STAGE / form.panel_cols);
        let [least_rows, least_cols] = [bands.div_ceil(most_bands), panels.div_ceil(most_panels)];

        // It counts half tasks, because the threads wait for half a task at the end, on average.
        let time = |&(row_parts, col_parts): &(usize, usize)| {
            let (bands, panels) = (bands.div_ceil(row_parts), panels.div_ceil(col_parts));
            let halves = 2 * (row_parts * col_parts).div_ceil(threads) + usize::from(threads > 1);
            halves * ((bands * TILE_TIME + PANEL_TIME) * panels + bands * FETCH_TIME)
                + 2 * row_parts.div_ceil(threads) * bands * BAND_TIME
        };
        let col_choices = least_cols..=panels.min(least_cols + (least_cols + threads).min(16));
        let choices = (least_rows..=bands.min(least_rows + 2 * threads))
            .flat_map(|rows| col_choices.clone().map(move |cols| (rows, cols)));
        let (row_parts, col_parts) = choices.min_by_key(time).unwrap_or((least_rows, least_cols));
        let (blocks, own_bands) = (depth.div_ceil(block), bands.div_ceil(row_parts));
        let is_cached = own_bands * form.band_len(block) <= CACHED_BANDS;
        let fitting = if is_cached { 1 } else { most_bands / own_bands };
        let blocks_together = blocks.div_ceil(blocks.div_ceil(fitting));
        Self { block, blocks_together, row_parts, col_parts }
    }
}

#[cfg(test)]
mod tests {
    use super::super::layout::AVX512;
    use super::*;

    #[test]
    fn tasks_are_not_empty_and_fit_the_caches_and_threads_change_no_block() {
        let sizes = [80usize, 161, 577, 769, 3072, 50_257];
        for index in 0..sizes.len().pow(3) {
            let sizes @ [rows, cols, _] = [36, 6, 1].map(|step| sizes[index / step % sizes.len()]);
            for (threads, form) in
                [1, 2, 7, 64].into_iter().flat_map(|own| [(own, AVX2), (own, AVX512)])
            {
                let [bands, panels] =
                    [rows.div_ceil(form.band_rows), cols.div_ceil(form.panel_cols)];
                let plan = Plan::new(sizes, form, threads);
                assert_eq!(plan.block, Plan::new(sizes, form, 1).block);
                assert!(plan.row_parts <= bands && plan.col_parts <= panels, "{plan:?}");
                let kept = plan.blocks_together * bands.div_ceil(plan.row_parts);
                assert!(kept * form.band_len(plan.block) <= KEPT_BANDS, "{plan:?}");
                assert!(
                    panels.div_ceil(plan.col_parts) * form.panel_len(plan.block) <= TASK_PANELS
                );
            }
        }
    }
}
