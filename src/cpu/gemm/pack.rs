//! Lays a block out as panels: `width` columns each, row after row, the last one padded with zeros.

use crate::cpu::element::Element;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::{Span, TRANSPOSE_BYTES, Vector, dispatch, prefetch, transpose_square};

/// How many rows ahead of the copy memory is asked for.
const LOOKAHEAD: usize = 8;

/// `staging` holds a panel, or a row of the block if that is longer.
pub fn pack<T: Element>(block: &Matrix, width: usize, staging: Span<T>, panels: Span<T>) {
    let (depth, simd) = (block.rows, block.simd);
    let panels = &panels[..depth * block.cols.next_multiple_of(width)];
    if !block.cols.is_multiple_of(width) {
        panels[panels.len() - depth * width..].iter().for_each(|slot| slot.set(T::ZERO));
    }
    let out = panels.as_ptr().cast::<T>().cast_mut();

    if block.runs_down() {
        for cols in steps(block.cols, width) {
            // A panel that is narrower than a square borrows columns from the next one.
            let side = TRANSPOSE_BYTES / size_of::<T>();
            let borrows = width < side && cols.start + side <= block.cols / width * width;
            let count = if borrows { side } else { cols.len() };
            let columns =
                block.block(0..depth, cols.start..cols.start + count).transposed().read(staging);
            // SAFETY: `columns` has `count` rows of `depth`, and the panel lies within `panels`. What
            // is borrowed lands on later rows or the next panel, which are written afterwards.
            // Only bits move, so integers go as floats of their size.
            unsafe {
                let (from, pitch, to) = (columns.first, columns.pitch, out.add(cols.start * depth));
                match size_of::<T>() {
                    4 => dispatch!(
                        simd,
                        turn::<f32>(from.cast(), pitch, count, depth, to.cast(), width)
                    ),
                    _ => dispatch!(
                        simd,
                        turn::<f64>(from.cast(), pitch, count, depth, to.cast(), width)
                    ),
                }
            }
        }
        return;
    }

    let together = if block.direct::<T>().is_some() { depth.max(1) } else { 1 };
    for rows in steps(depth, together) {
        let source = block.block(rows.clone(), 0..block.cols).read(staging);
        let deal = Deal { source, rows: rows.len(), cols: block.cols, panel_len: depth * width };
        // SAFETY: `source` has these rows and columns, and each panel has room for them from here.
        simd.vectorize(
            #[inline(always)]
            move || unsafe {
                let out = out.add(rows.start * width);
                // Constant widths turn the copies into a few vector moves.
                match width {
                    6 => deal.into_panels(6, out),
                    8 => deal.into_panels(8, out),
                    16 => deal.into_panels(16, out),
                    32 => deal.into_panels(32, out),
                    64 => deal.into_panels(64, out),
                    _ => deal.into_panels(width, out),
                }
            },
        );
    }
}

/// Rows to be dealt out to the panels. They are read whole, which is what memory is best at.
#[derive(Clone, Copy)]
struct Deal<T> {
    source: Dense<T>,
    rows: usize,
    cols: usize,
    panel_len: usize,
}

impl<T: Element> Deal<T> {
    #[inline(always)]
    unsafe fn into_panels(self, width: usize, out: *mut T) {
        let (whole, rest) = (self.cols / width, self.cols % width);
        for row in 0..self.rows {
            // SAFETY: the caller vouches for the rows and the panels.
            unsafe {
                let (from, to) =
                    (self.source.first.add(row * self.source.pitch), out.add(row * width));
                for panel in 0..whole {
                    prefetch(from.wrapping_add(LOOKAHEAD * self.source.pitch + panel * width));
                    from.add(panel * width)
                        .copy_to_nonoverlapping(to.add(panel * self.panel_len), width);
                }
                copy_few(from.add(whole * width), to.add(whole * self.panel_len), rest);
            }
        }
    }
}

/// Two copies of a fixed size, which may overlap each other, spare the call that any other would make.
#[inline(always)]
unsafe fn copy_few<T>(from: *const T, to: *mut T, count: usize) {
    macro_rules! by_halves {
        ($($size:literal)+) => {
            // SAFETY: the caller vouches for `count` elements, and each copy lies within them.
            unsafe {
                match count {
                    0 => {}
                    64.. => from.copy_to_nonoverlapping(to, count),
                    $($size.. => for start in [0, count - $size] {
                        from.add(start).copy_to_nonoverlapping(to.add(start), $size);
                    })+
                }
            }
        };
    }
    by_halves!(32 16 8 4 2 1);
}

/// Writes `count` rows of `depth` as the columns of a panel.
#[inline(always)]
unsafe fn turn<V: Vector>(
    source: *const V::Lane,
    pitch: usize,
    count: usize,
    depth: usize,
    panel: *mut V::Lane,
    width: usize,
) {
    let side = TRANSPOSE_BYTES / size_of::<V::Lane>();
    let (squared_count, squared_depth) = (count / side * side, depth / side * side);
    // SAFETY: all indices are below `count` and `depth`, for which the caller vouches.
    unsafe {
        // Two squares side by side fill whole cache lines of the panel.
        for cols in steps(squared_count, 2 * side) {
            for row in (0..squared_depth).step_by(side) {
                for col in cols.clone().step_by(side) {
                    transpose_square::<V>(
                        source.add(col * pitch + row),
                        pitch,
                        panel.add(row * width + col),
                        width,
                    );
                }
            }
        }
        for col in 0..count.min(width) {
            for row in if col < squared_count { squared_depth } else { 0 }..depth {
                panel.add(row * width + col).write(source.add(col * pitch + row).read());
            }
        }
    }
}
