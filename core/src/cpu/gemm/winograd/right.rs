//! Scales the columns of `b`, lays them out as panels, and finds those that need the ordinary tiles.

use super::layout::{Form, Lanes, with_rows};
use crate::cpu::gemm::pack::pack;
use crate::cpu::matrix::{Dense, Matrix};
use crate::cpu::simd::{
    LINE_WORDS, Span, count_at_least, prefetch, transpose_lines, transpose_square,
};
use crate::cpu::strip::Stage;

/// A row of a scaled panel is faint unless, in half of the lanes, the mean square of its vectors is at
/// least this. It is then about 30 times smaller than the other rows, and so its factors in `a` may be that
/// much larger than theirs, and would swamp them.
const FAINT_SQUARE: f64 = 1.0 / 2048.0;
/// The sizes of the columns that are scaled. Within them, undoing the scales cannot overflow too soon.
const COLUMN_SIZES: [f64; 2] = [1e-15, 1e15];
/// The range that the mean square of a scaled column must lie in.
const MEAN_SQUARES: [f64; 2] = [1.0 / 12.0, 4.0];

/// Contiguous rows of `b` are prefetched so many steps ahead.
const PREFETCHED_STEPS: usize = 8;

/// Writes a panel from its columns of f32, whose rows or columns are contiguous, with the terms of each
/// step together. It returns false for a faint row, and for a column that is not finite, has an extreme
/// size, or has zeros in more than a quarter of its rows but not in all.
pub fn pack_panel(block: &Matrix, panel: Span<f32>) -> bool {
    with_rows!(block.simd, pack_rows(block, panel))
}

#[inline(always)]
fn pack_rows<V: Lanes, const VECTORS: usize>(block: &Matrix, panel: Span<f32>) -> bool {
    assert!(block.cols == VECTORS * V::LANES && block.rows >= V::FORM.chunk);
    let (depth, cols, is_turned) = (block.rows, block.cols, !block.has_contiguous_rows());
    let source = if is_turned { block.transposed() } else { *block };
    let source = source.direct::<f32>().expect("the lines are contiguous");
    let (chunked, panel) = (depth - depth % V::FORM.chunk, &panel[..V::FORM.panel_len(depth)]);
    let header = panel.as_ptr() as *mut [V; VECTORS];
    let mut sizes = None;
    // The sizes of the columns are guessed from the first chunk. If that was far off, they are known now.
    loop {
        if chunked < depth {
            let rest = block.block(chunked..depth, 0..cols);
            pack(&rest, cols, Stage::new().span(), &panel[V::FORM.panel_len(chunked)..]);
        }
        // SAFETY: `source` is the block, and the panel has room for it.
        match unsafe { scale_panel(source, is_turned, depth, sizes, header) } {
            Verdict::Fit => return true,
            Verdict::Resize(known) if sizes.is_none() => sizes = Some(known),
            _ => return false,
        }
    }
}

enum Verdict<Row> {
    Fit,
    Unfit,
    Resize(Row),
}

/// The terms after the last chunk are in the panel already.
#[inline(always)]
unsafe fn scale_panel<V: Lanes, const VECTORS: usize>(
    source: Dense<f32>,
    is_turned: bool,
    depth: usize,
    sizes: Option<[V; VECTORS]>,
    panel: *mut [V; VECTORS],
) -> Verdict<[V; VECTORS]> {
    let Form { panel_cols: cols, chunk, step: terms, .. } = V::FORM;
    let steps = chunk / terms;
    let zeros = [V::of(0.0); VECTORS];
    let (mut sizes_used, mut scales, mut squares, mut zero_counts) = (zeros, zeros, zeros, zeros);
    let (mut excess, mut fewest_strong) = ([zeros; 2], V::LANES);
    // SAFETY: the caller vouches for the source and the panel.
    unsafe {
        let mut to = panel.add(2);
        macro_rules! scale_row {
            ($from:expr) => {{
                let (mut values, mut across) =
                    ($from.cast::<[V; VECTORS]>().read_unaligned(), zeros[0]);
                for (index, value) in values.iter_mut().enumerate() {
                    let count = &mut zero_counts[index];
                    *count = V::select(value.equal(zeros[0]), *count + V::of(1.0), *count);
                    *value = *value * scales[index];
                    squares[index] = value.mul_add(*value, squares[index]);
                    across = value.mul_add(*value, across);
                }
                fewest_strong =
                    fewest_strong.min(count_at_least(across, V::of(FAINT_SQUARE * VECTORS as f64)));
                to.write(values);
                to = to.add(1);
                values
            }};
        }
        for first in (0..depth / chunk).map(|index| index * chunk) {
            // The first row of the chunk, and the distances to the next step and to its next term.
            let (mut from, step, gap) = match is_turned {
                true => (to.cast::<f32>(), terms * cols, cols),
                false if V::IS_AVX2 => {
                    (source.from(first, 0).first, terms * source.pitch, source.pitch)
                }
                false => (source.from(first, 0).first, source.pitch, V::LANES * source.pitch),
            };
            let lines = chunk / V::LANES;
            for square in (0..lines * VECTORS).filter(|_| is_turned) {
                let (col, line) = (square / lines * V::LANES, square % lines);
                let square = source.from(col, first + line * V::LANES).first;
                match V::IS_AVX2 {
                    true => transpose_square::<V>(
                        square,
                        source.pitch,
                        from.add(line * V::LANES * cols + col),
                        cols,
                    ),
                    false => transpose_lines::<V>(
                        square,
                        4 * source.pitch,
                        from.add(line * gap + col),
                        step,
                    ),
                }
            }
            if first == 0 {
                let mut sample = zeros;
                for row in 0..chunk {
                    let row =
                        from.add(row % steps * step + row / steps * gap).cast::<[V; VECTORS]>();
                    for (sum, value) in sample.iter_mut().zip(row.read_unaligned()) {
                        *sum = value.mul_add(value, *sum);
                    }
                }
                for index in 0..VECTORS {
                    let guess = column_size(sample[index], chunk, V::of(1.0));
                    sizes_used[index] = sizes.map_or(guess, |known| known[index]);
                    scales[index] = V::of(1.0) / sizes_used[index];
                }
            }
            let ahead = PREFETCHED_STEPS * step;
            for _ in 0..steps / 2 {
                for excess in &mut excess {
                    for term in (0..terms).filter(|_| !is_turned) {
                        for col in (0..cols).step_by(LINE_WORDS) {
                            prefetch(from.wrapping_add(ahead + term * gap + col));
                        }
                    }
                    let pair = [scale_row!(from), scale_row!(from.add(gap))];
                    let third = scale_row!(from.add(2 * gap));
                    let right =
                        if V::IS_AVX2 { [third, scale_row!(from.add(3 * gap))] } else { pair };
                    for (index, excess) in excess.iter_mut().enumerate() {
                        let [front, back] = if index == 0 { pair } else { right };
                        *excess = front[index].mul_add(back[index], *excess);
                    }
                    from = from.wrapping_add(step);
                }
            }
        }
        for _ in 0..depth % chunk {
            scale_row!(to);
        }

        let (mut dense, mut near, mut better) = (0, 0, zeros);
        for index in 0..VECTORS {
            // A column of zeros passes, because a size of 0 makes its results exactly zero.
            let is_zero = zero_counts[index].equal(V::splat(depth as f32));
            let zero_count = V::select(is_zero, zeros[0], zero_counts[index]);
            dense += count_at_least(V::splat((depth / 4) as f32), zero_count);
            let mean = squares[index] * V::splat(1.0 / depth as f32);
            let mean = V::select(is_zero, V::of(1.0), mean);
            near += count_at_least(mean, V::of(MEAN_SQUARES[0]))
                + count_at_least(V::of(MEAN_SQUARES[1]), mean);
            better[index] = column_size(squares[index], depth, sizes_used[index]);
            (*panel)[index] = excess[0][index] - excess[1][index];
            (*panel.add(1))[index] = V::select(is_zero, zeros[0], sizes_used[index]);
        }
        match (dense == cols, near == 2 * cols, fewest_strong >= V::LANES / 2) {
            (true, true, true) => Verdict::Fit,
            (true, false, _) => Verdict::Resize(better),
            _ => Verdict::Unfit,
        }
    }
}

/// The power of two that brings a column's root mean square between a half and 1. `squares` is the sum
/// of so many, after a division by `size`.
#[inline(always)]
fn column_size<V: Lanes>(squares: V, count: usize, size: V) -> V {
    let twice = (squares * V::splat(4.0 / count as f32)).sqrt();
    let size = V::select(squares.equal(V::of(0.0)), size, twice * size);
    let [least, most] = [V::of(COLUMN_SIZES[0]), V::of(COLUMN_SIZES[1])];
    size.floored(least).capped(most).and(V::splat(f32::INFINITY))
}
