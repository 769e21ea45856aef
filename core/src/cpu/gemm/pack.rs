//! Lays a block out as panels: `width` columns each, row after row, the last one padded with zeros.

use half::bf16;

use super::tile::MAX_TILE_COLS;
use crate::base::Dtype;
use crate::cpu::block::LANES;
use crate::cpu::element::{Element, Stored};
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::{
    LINE_WORDS, Simd, Span, TRANSPOSE_BYTES, Vector, dispatch, prefetch, transpose_bf16,
    transpose_lines, transpose_square,
};

/// How many rows ahead of the copy memory is asked for.
const LOOKAHEAD: usize = 8;

/// `staging` holds a panel, or a row of the block if that is longer.
pub fn pack<T: Element>(block: &Matrix, width: usize, staging: Span<T>, panels: Span<T>) {
    let (depth, simd) = (block.rows, block.simd);
    let panels = &panels[..depth * block.cols.next_multiple_of(width)];
    pad_last_panel(block.cols, width, &panels[panels.len().saturating_sub(depth * width)..]);
    let out = panels.as_ptr().cast::<T>().cast_mut();

    if block.runs_down() {
        for cols in steps(block.cols, width) {
            // A panel that is narrower than a square borrows columns from the next one.
            let side = TRANSPOSE_BYTES / size_of::<T>();
            let borrows = width < side && cols.start + side <= block.cols / width * width;
            let count = if borrows { side } else { cols.len() };
            let columns = block.block(0..depth, cols.start..cols.start + count).transposed();
            // SAFETY: `columns` has `count` rows of `depth`, and the panel lies within `panels`. What
            // is borrowed lands on later rows or the next panel, which are written afterwards.
            // Only bits move, so integers go as floats of their size.
            unsafe {
                let (sizes, to) = ([count, depth, width], out.add(cols.start * depth));
                if let Some(halves) = bf16_rows::<T>(&columns) {
                    dispatch!(simd, turn_bf16::<f32>(halves, sizes, to.cast()));
                    continue;
                }
                let Dense { first, pitch } = columns.read(staging);
                match size_of::<T>() {
                    4 => dispatch!(
                        simd,
                        turn_same::<f32>(Dense { first: first.cast(), pitch }, sizes, to.cast())
                    ),
                    _ => dispatch!(
                        simd,
                        turn_same::<f64>(Dense { first: first.cast(), pitch }, sizes, to.cast())
                    ),
                }
            }
        }
        return;
    }

    let (cols, panel_len) = (block.cols, depth * width);
    if let Some(source) = bf16_rows::<T>(block) {
        // SAFETY: `source` has these rows and columns, and each panel has room for them.
        return unsafe {
            Deal { source, rows: depth, cols, panel_len }.run::<f32>(simd, width, out.cast())
        };
    }
    let together = if block.direct::<T>().is_some() { depth.max(1) } else { 1 };
    for rows in steps(depth, together) {
        let source = block.block(rows.clone(), 0..cols).read(staging);
        // SAFETY: the same, from this row on.
        unsafe {
            Deal { source, rows: rows.len(), cols, panel_len }.run(
                simd,
                width,
                out.add(rows.start * width),
            )
        };
    }
}

/// Writes the zeros that follow the last of so many columns.
pub fn pad_last_panel<T: Element>(cols: usize, width: usize, panel: Span<T>) {
    match cols % width {
        0 => {}
        // Tiles of this width read only the vectors that hold a column.
        used if width == MAX_TILE_COLS => {
            for row in panel.chunks(width) {
                row[(used - 1) / LANES * LANES..][..LANES]
                    .iter()
                    .for_each(|slot| slot.set(T::ZERO));
            }
        }
        _ => panel.iter().for_each(|slot| slot.set(T::ZERO)),
    }
}

/// The rows, if they are contiguous bf16 that are wanted as f32. Those are widened in registers.
fn bf16_rows<T: Element>(matrix: &Matrix) -> Option<Dense<bf16>> {
    matrix.stored_as(Dtype::Bf16).filter(|_| T::DTYPE == Dtype::F32)
}

/// Rows to be dealt out to the panels. They are read whole, which is what memory is best at.
#[derive(Clone, Copy)]
struct Deal<T> {
    source: Dense<T>,
    rows: usize,
    cols: usize,
    panel_len: usize,
}

impl<S: Stored> Deal<S> {
    unsafe fn run<T: Element>(self, simd: Simd, width: usize, out: *mut T) {
        // SAFETY: the caller vouches for the rows and the panels.
        simd.vectorize(
            #[inline(always)]
            move || unsafe {
                // Constant widths turn the copies into a few vector moves.
                match width {
                    6 => self.into_panels(6, out),
                    8 => self.into_panels(8, out),
                    16 => self.into_panels(16, out),
                    32 => self.into_panels(32, out),
                    64 => self.into_panels(64, out),
                    _ => self.into_panels(width, out),
                }
            },
        );
    }

    #[inline(always)]
    unsafe fn into_panels<T: Element>(self, width: usize, out: *mut T) {
        let (whole, rest) = (self.cols / width, self.cols % width);
        for row in 0..self.rows {
            // SAFETY: the caller vouches for the rows and the panels.
            unsafe {
                let (from, to) =
                    (self.source.first.add(row * self.source.pitch), out.add(row * width));
                for panel in 0..whole {
                    prefetch(from.wrapping_add(LOOKAHEAD * self.source.pitch + panel * width));
                    copy(from.add(panel * width), to.add(panel * self.panel_len), width);
                }
                copy_few(from.add(whole * width), to.add(whole * self.panel_len), rest);
            }
        }
    }
}

/// `S` is `T`, or is narrower and is converted.
#[inline(always)]
unsafe fn copy<S: Stored, T: Element>(from: *const S, to: *mut T, count: usize) {
    // SAFETY: the caller vouches for `count` elements on both sides, which are disjoint.
    unsafe {
        if size_of::<S>() == size_of::<T>() {
            return from.cast::<T>().copy_to_nonoverlapping(to, count);
        }
        let (from, to) =
            (std::slice::from_raw_parts(from, count), std::slice::from_raw_parts_mut(to, count));
        widen(from, to);
    }
}

/// As a function of two slices, it tells the compiler that they do not overlap.
#[inline(always)]
fn widen<S: Stored, T: Element>(from: &[S], to: &mut [T]) {
    to.iter_mut().zip(from).for_each(|(slot, &value)| *slot = T::from_stored(value));
}

/// Two copies of a fixed size, which may overlap each other, spare the call that any other would make.
#[inline(always)]
unsafe fn copy_few<S: Stored, T: Element>(from: *const S, to: *mut T, count: usize) {
    macro_rules! by_halves {
        ($($size:literal)+) => {
            // SAFETY: the caller vouches for `count` elements, and each copy lies within them.
            unsafe {
                match count {
                    0 => {}
                    64.. => copy(from, to, count),
                    $($size.. => for start in [0, count - $size] {
                        copy(from.add(start), to.add(start), $size);
                    })+
                }
            }
        };
    }
    by_halves!(32 16 8 4 2 1);
}

#[inline(always)]
unsafe fn turn_same<V: Vector>(source: Dense<V::Lane>, sizes: [usize; 3], panel: *mut V::Lane) {
    let (side, width) = (TRANSPOSE_BYTES / size_of::<V::Lane>(), sizes[2]);
    // SAFETY: the caller vouches for the rows and the panel.
    unsafe {
        let mut done = 0;
        if V::LANES == LINE_WORDS
            && size_of::<V::Lane>() == 4
            && sizes[0].is_multiple_of(LINE_WORDS)
        {
            // Whole cache lines are read and written at once. The loads go along the rows. Across them, the
            // processor would prefetch far past the block, and so take lines that another core will write.
            done = sizes[1] / LINE_WORDS * LINE_WORDS;
            for col in (0..sizes[0]).step_by(LINE_WORDS) {
                for row in (0..done).step_by(LINE_WORDS) {
                    let (from, to) = (source.from(col, row).first, panel.add(row * width + col));
                    transpose_lines::<V>(from.cast(), 4 * source.pitch, to.cast(), width);
                }
            }
        }
        transpose(
            source.from(0, done),
            [sizes[0], sizes[1] - done, width],
            panel.add(done * width),
            [side, side],
            #[inline(always)]
            |from, to| transpose_square::<V>(from, source.pitch, to, width),
        );
    }
}

#[inline(always)]
unsafe fn turn_bf16<V: Vector>(source: Dense<bf16>, sizes: [usize; 3], panel: *mut f32) {
    // SAFETY: the caller vouches for the rows and the panel.
    unsafe {
        transpose(
            source,
            sizes,
            panel,
            [8, 16],
            #[inline(always)]
            |from, to| transpose_bf16::<V>(from, source.pitch, to, sizes[2]),
        );
    }
}

/// Writes `count` rows of `depth` as the columns of a panel of that width. `transpose` moves a block of
/// `side` rows of `length`.
#[inline(always)]
unsafe fn transpose<S: Stored, T: Element>(
    source: Dense<S>,
    [count, depth, width]: [usize; 3],
    panel: *mut T,
    [side, length]: [usize; 2],
    transpose: impl Fn(*const S, *mut T),
) {
    let blocked_count = if depth < length { 0 } else { count / side * side };
    // SAFETY: all indices are below `count` and `depth`, for which the caller vouches.
    unsafe {
        // Two blocks side by side fill whole cache lines of the panel.
        for cols in steps(blocked_count, 2 * side) {
            // The last block may overlap the one before it.
            for row in (0..depth).step_by(length).map(|row| row.min(depth - length)) {
                for col in cols.clone().step_by(side) {
                    transpose(source.from(col, row).first, panel.add(row * width + col));
                }
            }
        }
        for col in blocked_count..count.min(width) {
            for row in 0..depth {
                copy(source.from(col, row).first, panel.add(row * width + col), 1);
            }
        }
    }
}
