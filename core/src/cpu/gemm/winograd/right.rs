//! Scales the columns of `b`, lays them out as panels, and finds those that need the ordinary tiles.

use super::layout::{CHUNK, LANES, Lanes, PANEL_COLS, Row, VECTORS, enter, panel_len};
use crate::cpu::gemm::pack::pack;
use crate::cpu::matrix::{Dense, Matrix};
use crate::cpu::simd::{Span, Vector, count_at_least, prefetch, transpose_lines};
use crate::cpu::strip::Stage;

/// A row of a scaled panel is faint unless, in half of the lanes, the squares of its four vectors add up
/// to this. It is then about 30 times smaller than the other rows, and so its factors in `a` may be that
/// much larger than theirs, and would swamp them.
const FAINT_SQUARES: f64 = 1.0 / 512.0;
/// The sizes of the columns that are scaled. Within them, undoing the scales cannot overflow too soon.
const COLUMN_SIZES: [f64; 2] = [1e-15, 1e15];
/// The range that the mean square of a scaled column must lie in.
const MEAN_SQUARES: [f64; 2] = [1.0 / 12.0, 4.0];

/// Contiguous rows of `b` are prefetched so many rows ahead.
const PREFETCHED_ROWS: usize = 8;

/// Writes a panel from 64 columns of f32 whose rows or columns are contiguous, with the three terms of
/// each step together. It returns false for a faint row, and for a column that is not finite, has an
/// extreme size, or has zeros in more than a quarter of its rows but not in all.
pub fn pack_panel(block: &Matrix, panel: Span<f32>) -> bool {
    assert!(block.cols == PANEL_COLS && block.rows >= CHUNK);
    let (depth, is_turned) = (block.rows, !block.has_contiguous_rows());
    let source = if is_turned { block.transposed() } else { *block };
    let source = source.direct::<f32>().expect("the lines are contiguous");
    let (chunked, panel) = (depth / CHUNK * CHUNK, &panel[..panel_len(depth)]);
    let header = panel.as_ptr() as *mut Row;
    let mut sizes = None;
    // The sizes of the columns are guessed from the first chunk. If that was far off, they are known now.
    for _ in 0..2 {
        if chunked < depth {
            let rest = block.block(chunked..depth, 0..PANEL_COLS);
            pack(&rest, PANEL_COLS, Stage::new().span(), &panel[panel_len(chunked)..]);
        }
        let verdict = enter(
            #[inline(always)]
            // SAFETY: `source` is the block, and the panel has room for it.
            move || unsafe { scale_panel(source, is_turned, depth, sizes, header) },
        );
        match verdict {
            Verdict::Fit => return true,
            Verdict::Unfit => break,
            Verdict::Resize(known) => sizes = Some(known),
        }
    }
    false
}

#[expect(clippy::large_enum_variant, reason = "a kernel must not allocate")]
enum Verdict {
    Fit,
    Unfit,
    Resize(Row),
}

/// The terms after the last chunk are in the panel already.
#[inline(always)]
unsafe fn scale_panel(
    source: Dense<f32>,
    is_turned: bool,
    depth: usize,
    sizes: Option<Row>,
    panel: *mut Row,
) -> Verdict {
    let zeros = [Lanes::of(0.0); VECTORS];
    let (mut sizes_used, mut scales, mut squares, mut zero_counts) = (zeros, zeros, zeros, zeros);
    let (mut excess, mut fewest_strong) = ([zeros; 2], LANES);
    // SAFETY: the caller vouches for the source and the panel.
    unsafe {
        let mut to = panel.add(2);
        macro_rules! scale_row {
            ($from:expr) => {{
                let (mut values, mut across) = ($from.cast::<Row>().read_unaligned(), zeros[0]);
                for (index, value) in values.iter_mut().enumerate() {
                    let count = &mut zero_counts[index];
                    *count = Lanes::select(value.equal(zeros[0]), *count + Lanes::of(1.0), *count);
                    *value = *value * scales[index];
                    squares[index] = value.mul_add(*value, squares[index]);
                    across = value.mul_add(*value, across);
                }
                fewest_strong = fewest_strong.min(count_at_least(across, Lanes::of(FAINT_SQUARES)));
                to.write(values);
                to = to.add(1);
                values
            }};
        }
        for first in (0..depth / CHUNK).map(|chunk| chunk * CHUNK) {
            // The first row of the chunk, and the distances to the next step and to its next term.
            let (mut from, step, third) = match is_turned {
                true => (to.cast::<f32>(), 3 * PANEL_COLS, PANEL_COLS),
                false => (source.from(first, 0).first, source.pitch, LANES * source.pitch),
            };
            for square in (0..3 * VECTORS).filter(|_| is_turned) {
                let (col, term) = (square / 3 * LANES, square % 3);
                let lines = source.from(col, first + term * LANES).first;
                transpose_lines::<Lanes>(
                    lines,
                    4 * source.pitch,
                    from.add(term * third + col),
                    step,
                );
            }
            if first == 0 {
                let mut sample = zeros;
                for row in 0..CHUNK {
                    let row = from.add(row % LANES * step + row / LANES * third).cast::<Row>();
                    for (sum, value) in sample.iter_mut().zip(row.read_unaligned()) {
                        *sum = value.mul_add(value, *sum);
                    }
                }
                for index in 0..VECTORS {
                    let guess = column_size(sample[index], CHUNK, Lanes::of(1.0));
                    sizes_used[index] = sizes.map_or(guess, |known| known[index]);
                    scales[index] = Lanes::of(1.0) / sizes_used[index];
                }
            }
            let ahead = PREFETCHED_ROWS * source.pitch;
            for _ in 0..LANES / 2 {
                for excess in &mut excess {
                    for line in (0..3 * VECTORS).filter(|_| !is_turned) {
                        prefetch(
                            from.wrapping_add(
                                ahead + line / VECTORS * third + line % VECTORS * LANES,
                            ),
                        );
                    }
                    let pair = [scale_row!(from), scale_row!(from.add(third))];
                    scale_row!(from.add(2 * third));
                    for (index, excess) in excess.iter_mut().enumerate() {
                        *excess = pair[0][index].mul_add(pair[1][index], *excess);
                    }
                    from = from.wrapping_add(step);
                }
            }
        }
        for _ in 0..depth % CHUNK {
            scale_row!(to);
        }

        let (mut dense, mut near, mut better) = (0, 0, zeros);
        for index in 0..VECTORS {
            // A column of zeros passes, because a size of 0 makes its results exactly zero.
            let is_zero = zero_counts[index].equal(Lanes::splat(depth as f32));
            let zero_count = Lanes::select(is_zero, zeros[0], zero_counts[index]);
            dense += count_at_least(Lanes::splat((depth / 4) as f32), zero_count);
            let mean = squares[index] * Lanes::splat(1.0 / depth as f32);
            let mean = Lanes::select(is_zero, Lanes::of(1.0), mean);
            near += count_at_least(mean, Lanes::of(MEAN_SQUARES[0]))
                + count_at_least(Lanes::of(MEAN_SQUARES[1]), mean);
            better[index] = column_size(squares[index], depth, sizes_used[index]);
            (*panel)[index] = excess[0][index] - excess[1][index];
            (*panel.add(1))[index] = Lanes::select(is_zero, zeros[0], sizes_used[index]);
        }
        match (dense == PANEL_COLS, near == 2 * PANEL_COLS, fewest_strong >= LANES / 2) {
            (true, true, true) => Verdict::Fit,
            (true, false, _) => Verdict::Resize(better),
            _ => Verdict::Unfit,
        }
    }
}

/// The power of two that brings a column's root mean square between a half and 1. `squares` is the sum
/// of so many, after a division by `size`.
#[inline(always)]
fn column_size(squares: Lanes, count: usize, size: Lanes) -> Lanes {
    let twice = (squares * Lanes::splat(4.0 / count as f32)).sqrt();
    let size = Lanes::select(squares.equal(Lanes::of(0.0)), size, twice * size);
    let [least, most] = [Lanes::of(COLUMN_SIZES[0]), Lanes::of(COLUMN_SIZES[1])];
    size.floored(least).capped(most).and(Lanes::splat(f32::INFINITY))
}
