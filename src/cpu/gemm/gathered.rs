//! Products whose left factor is never laid out: its elements are found through two tables. With a
//! convolution's pixels in one and its taps in the other, that is the matrix of its patches.

use std::cell::Cell;

use super::lookahead::{Cursor, Lookahead};
use super::pack::pack;
use super::tile::{TILE_ROWS, UNROLL, request_steps};
use crate::cpu::block::Block;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::{Isa, Real, Simd, Span, Vector, dispatch};

/// A panel of this depth stays in cache. It holds whole kernels of 3 x 3.
const DEPTH: usize = 288;
const SHORT_ROWS: usize = 2;

/// The element at `(row, step)` is `span[rows[row] + steps[step]]`.
pub struct Gathered<'a, T> {
    pub span: Span<'a, T>,
    pub rows: &'a [usize],
    pub steps: &'a [usize],
}

impl<T: Real> Gathered<'_, T> {
    /// The columns that are best multiplied together.
    pub fn panel_cols(simd: Simd) -> usize {
        dispatch!(simd, panel_cols::<T>())
    }

    /// Of each of the two buffers of [`Self::multiply`].
    pub fn buffer_len(simd: Simd) -> usize {
        DEPTH * Self::panel_cols(simd)
    }

    /// `c = self b`, or `c += self b`. The rows of `c` are padded, and their padding is overwritten.
    pub fn multiply(&self, b: &Matrix, adds: bool, c: &Block<T>, [packed, staging]: [Span<T>; 2]) {
        let (simd, depth, width) = (b.simd, self.steps.len(), Self::panel_cols(b.simd));
        let furthest = |table: &[usize]| {
            simd.vectorize(
                #[inline(always)]
                move || table.iter().fold(0, |most: usize, &offset| most.max(offset)),
            )
        };
        assert!(
            depth > 0
                && depth == b.rows
                && furthest(self.rows) + furthest(self.steps) < self.span.len()
        );
        let Some(last) = self.rows.len().checked_sub(1) else { return };
        let padded = b.cols.next_multiple_of(width.min(Block::<T>::pitch_for(1)));
        let [first, _] = [0, last].map(|row| c.row(row, padded).as_ptr() as *mut T);

        // Down the depth first, which is how a weight's rows lie in memory.
        let block = depth.div_ceil(depth.div_ceil(DEPTH)).next_multiple_of(8).min(DEPTH);
        let mut parts = steps(b.cols, width)
            .flat_map(|cols| steps(depth, block).map(move |rows| (rows, cols.clone())))
            .peekable();
        while let Some((rows, cols)) = parts.next() {
            let part = b.block(rows.clone(), cols.clone());
            let width = cols.len().next_multiple_of(dispatch!(simd, lanes::<T>()));
            let in_place =
                part.direct::<T>().filter(|dense| dense.pitch == width && cols.len() == width);
            let next = parts
                .peek()
                .filter(|_| in_place.is_none())
                .map(|(rows, cols)| b.block(rows.clone(), cols.clone()));
            let requests = (self.rows.len() / TILE_ROWS).max(1)
                * (rows.len() / dispatch!(simd, request_steps::<T>()));
            let panel = Panel {
                a: self.span.as_ptr().cast(),
                rows: self.rows,
                steps: &self.steps[rows.clone()],
                b: in_place.map_or_else(
                    || {
                        pack(&part, width, staging, packed);
                        packed.as_ptr().cast()
                    },
                    |dense| dense.first.cast_const(),
                ),
                cols: cols.len(),
                adds: adds || rows.start > 0,
                c: Dense { first, pitch: c.pitch() }.from(0, cols.start),
                next_b: &next
                    .map_or_else(Lookahead::default, |next| Lookahead::new(&next, requests)),
            };
            // SAFETY: the tables stay within the span and `c` has whole vectors, as asserted above.
            unsafe { dispatch!(simd, multiply_panel::<T>(&panel)) };
        }
    }
}

struct Panel<'a, T> {
    a: *const T,
    rows: &'a [usize],
    steps: &'a [usize],
    /// Its rows are as few whole vectors as hold the columns.
    b: *const T,
    cols: usize,
    adds: bool,
    c: Dense<T>,
    next_b: &'a Lookahead,
}

const fn tile_vectors<V: Vector>() -> usize {
    if V::Isa::FUSED { V::Isa::REGISTERS / 8 } else { 1 }
}

fn lanes<V: Vector>() -> usize {
    V::LANES
}

fn panel_cols<V: Vector>() -> usize {
    tile_vectors::<V>() * V::LANES
}

#[inline(always)]
unsafe fn multiply_panel<V: Vector>(panel: &Panel<V::Lane>) {
    // A last band of a whole panel that is this short gets a tile of its own.
    let is_whole = V::Isa::FUSED && panel.cols.div_ceil(V::LANES) == tile_vectors::<V>();
    let rest = Some(panel.rows.len() % TILE_ROWS).filter(|&rest| is_whole && rest <= SHORT_ROWS);
    let (tall, short) = panel.rows.split_at(panel.rows.len() - rest.unwrap_or(0));
    let last = &Panel { rows: short, c: panel.c.from(tall.len(), 0), ..*panel };
    let panel = &Panel { rows: tall, ..*panel };
    // SAFETY: the caller vouches for the panel.
    unsafe {
        match panel.cols.div_ceil(V::LANES) {
            2 if tile_vectors::<V>() > 1 => multiply_tiles::<V, TILE_ROWS, 2>(panel),
            3 if tile_vectors::<V>() > 2 => multiply_tiles::<V, TILE_ROWS, 3>(panel),
            4 if tile_vectors::<V>() > 2 => multiply_tiles::<V, TILE_ROWS, 4>(panel),
            _ => multiply_tiles::<V, TILE_ROWS, 1>(panel),
        }
        match tile_vectors::<V>() {
            2 => multiply_tiles::<V, SHORT_ROWS, 2>(last),
            4 => multiply_tiles::<V, SHORT_ROWS, 4>(last),
            _ => {}
        }
    }
}

#[inline(always)]
unsafe fn multiply_tiles<V: Vector, const ROWS: usize, const VECTORS: usize>(
    panel: &Panel<V::Lane>,
) {
    let Panel { a, steps, adds, c, .. } = *panel;
    let (unrolled, rest) = steps.as_chunks::<UNROLL>();
    let idle = Cell::new(Cursor::along(panel.b, 0));
    let cursor = panel.next_b.or(&idle);
    for (band, offsets) in panel.rows.chunks(ROWS).enumerate() {
        // A short band repeats its last row. Seeing where the rows come from, the compiler would
        // add the two offsets in every step.
        let rows: [_; ROWS] = std::hint::black_box(std::array::from_fn(|row| {
            a.wrapping_add(offsets[row.min(offsets.len() - 1)])
        }));
        let mut upcoming = cursor.get();
        let (mut sums, mut b) = ([[V::of(0.0); VECTORS]; ROWS], panel.b);
        macro_rules! step {
            ($along:expr) => {
                // SAFETY: this runs once for each step of the tables and row of the panel.
                unsafe {
                    let mut vectors = [V::of(0.0); VECTORS];
                    for (index, vector) in vectors.iter_mut().enumerate() {
                        *vector = V::load(b.add(index * V::LANES));
                    }
                    for (row, sums) in rows.iter().zip(&mut sums) {
                        let factor = V::splat(row.add($along).read());
                        for (sum, vector) in sums.iter_mut().zip(vectors) {
                            *sum = factor.mul_add(vector, *sum);
                        }
                    }
                }
                b = b.wrapping_add(VECTORS * V::LANES);
            };
        }
        for steps in unrolled {
            for _ in 0..UNROLL / request_steps::<V>() {
                upcoming.request();
            }
            for &along in steps {
                step!(along);
            }
        }
        cursor.set(upcoming);
        for &along in rest {
            step!(along);
        }

        macro_rules! store {
            ($($row:literal)+) => {$(
                for (index, &sum) in sums[$row % ROWS].iter().enumerate().filter(|_| $row < offsets.len().min(ROWS)) {
                    let out = c.from(band * ROWS + $row, index * V::LANES).first;
                    // SAFETY: the row exists, and is padded to whole vectors.
                    unsafe { if adds { sum + V::load(out) } else { sum }.store(out) };
                }
            )+};
        }
        // Written out, since a loop of unknown length would move the sums to memory.
        store!(0 1 2 3 4 5);
    }
}
