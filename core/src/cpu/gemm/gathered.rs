//! Products whose left factor is never laid out: its elements are found through two tables. With a
//! convolution's pixels in one and its taps in the other, that is the matrix of its patches.
//!
//! A block of the right factor stays in the second-level cache while the left one passes by, a band
//! of rows at a time. The next block and the next band are fetched during the arithmetic.

use std::cell::Cell;
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::factors::{Factors, PairStep, PlainStep, Step};
use super::lookahead::{Cursor, Lookahead};
use super::panels::{PackedPanels, Right, lanes};
use super::tile::{TILE_ROWS, UNROLL, is_wide, request_steps, tile_vectors};
use crate::base::Dtype;
use crate::cpu::block::Block;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::relu_mask;
use crate::cpu::simd::{
    Real, Simd, Span, Vector, bf16, dispatch, load_converted, prefetch, store_as_bf16,
};

/// The most rows of a block of the right factor. It holds whole kernels of 3 x 3.
const DEPTH: usize = 288;
/// The elements of such a block.
const BLOCK: usize = 128 * DEPTH;

/// The element at `(row, step)` is `span[rows[row] + steps[step]]`, in the form of the right factor.
#[derive(Clone, Copy)]
pub struct Gathered<'a, T> {
    pub span: Span<'a, T>,
    pub rows: &'a [usize],
    pub steps: &'a [usize],
}

/// `out = sums * scale + bias + residual`, and then perhaps relu, while the sums are in registers.
/// The residual and `out` are both of `T`, or both of bf16. All have whole vectors in each row, but see
/// [`Gathered::masks_last_vector`].
#[derive(Clone, Copy)]
pub struct Finishing<'a, T> {
    /// The scale and the bias.
    pub affine: Option<[Span<'a, T>; 2]>,
    pub residual: Option<Matrix>,
    pub rectifies: bool,
    /// Each band of `out` then goes through [`relu_mask::apply`] with this.
    pub mask: Option<Matrix>,
    pub out: Matrix,
}

/// Where a product goes.
pub struct Target<'a, T> {
    /// Its rows are padded to whole vectors, and their padding is overwritten.
    pub sums: Block<'a, T>,
    /// Whether the product is added to what `sums` holds.
    pub adds: bool,
    /// With it, `sums` is only for those of unfinished depth.
    pub finishing: Option<Finishing<'a, T>>,
}

impl<'a, T> Target<'a, T> {
    pub fn plain(sums: Block<'a, T>, adds: bool) -> Self {
        Self { sums, adds, finishing: None }
    }
}

impl<T: Real> Gathered<'_, T> {
    /// Of the two buffers that a plain right factor needs.
    pub fn buffer_lens(simd: Simd) -> [usize; 2] {
        [BLOCK, DEPTH * PackedPanels::<T>::width(simd)]
    }

    /// Whether the rows of a residual and an output of this dtype may end within a vector.
    pub fn masks_last_vector(simd: Simd, factors: Factors, dtype: Dtype) -> bool {
        let lanes = dispatch!(simd, lanes::<T>());
        dtype == T::DTYPE && has_masks::<T>(lanes, factors == Factors::Bf16Pairs)
    }

    /// `self b`. `next` is the right factor of the product that this thread will probably do next.
    pub fn multiply(&self, b: &Right<T>, target: &Target<T>, next: Option<&Right<T>>) {
        let (simd, depth, Some(last)) =
            (b.simd(), self.steps.len(), self.rows.len().checked_sub(1))
        else {
            return;
        };
        let furthest = |table: &[usize]| {
            simd.vectorize(
                #[inline(always)]
                move || table.iter().fold(0, |most: usize, &offset| most.max(offset)),
            )
        };
        let padded = b.cols().next_multiple_of(dispatch!(simd, lanes::<T>()));
        let dense = |block: &Block<T>| {
            assert!(block.strides[1] == 1 && block.holds(last + 1, padded));
            Dense { first: block.span.as_ptr() as *mut T, pitch: block.pitch() }
        };
        assert!(depth > 0 && depth == b.depth());
        assert!(furthest(self.rows) + furthest(self.steps) < self.span.len());
        let unfinished = Store::plain(dense(&target.sums), padded);
        let finished = target.finishing.map_or(unfinished, |own| {
            let is_bf16 = own.out.dtype() == Dtype::Bf16;
            let is_masked = Self::masks_last_vector(simd, b.factors(), own.out.dtype());
            let cols = if is_masked { own.out.cols.clamp(b.cols(), padded) } else { padded };
            let rows = |matrix: Matrix| {
                assert!(matrix.rows > last && matrix.cols >= cols);
                let dtype = if is_bf16 { Dtype::Bf16 } else { T::DTYPE };
                matrix
                    .stored_as(dtype)
                    .expect("the rows are contiguous, and of one of the two types")
            };
            Store {
                affine: own.affine.map(|both| both.map(|vector| vector[..padded].as_ptr().cast())),
                residual: own.residual.map(rows),
                rectifies: own.rectifies,
                out: rows(own.out),
                cols,
                is_bf16,
            }
        });

        let mut blocks = blocks_of(b).peekable();
        while let Some((rows, cols)) = blocks.next() {
            let upcoming = match blocks.peek() {
                Some((rows, cols)) => Some(b.memory_of(rows.clone(), cols.clone())),
                None => next.and_then(|next| {
                    blocks_of(next).next().map(|(rows, cols)| next.memory_of(rows, cols))
                }),
            };
            let tiles = self.rows.len().div_ceil(TILE_ROWS) * cols.len() / b.panel_cols();
            let requests = tiles * (rows.len() / dispatch!(simd, request_steps::<T>()));
            let next_b =
                &upcoming.map_or_else(Lookahead::default, |own| Lookahead::new(&own, requests));
            let store = if rows.end == depth { finished } else { unfinished };
            for panels in b.panels_of(rows.clone(), cols.clone()) {
                let first = cols.start + panels.cols.start;
                let finishing = target.finishing.filter(|_| rows.end == depth);
                let masked = finishing.and_then(|own| Some([own.out, own.mask?]));
                let own = first..first + panels.cols.len();
                let block = RightBlock {
                    masked: masked.map(|both| both.map(|all| all.block(0..last + 1, own.clone()))),
                    a: self.span.as_ptr().cast(),
                    rows: self.rows,
                    steps: &self.steps[rows.clone()],
                    b: panels.first,
                    cols: panels.cols.len(),
                    earlier: (target.adds || rows.start > 0).then(|| unfinished.out.from(0, first)),
                    store: store.from(0, first),
                    next_b,
                };
                // SAFETY: the tables stay within the span, and each row has the store's columns, as asserted above.
                unsafe {
                    match b.factors() {
                        Factors::Plain => dispatch!(simd, multiply_plainly::<T>(&block)),
                        Factors::Bf16Pairs => multiply_pairs(&block),
                    }
                }
            }
        }
    }
}

/// Masks cost nothing with AVX-512. The other tiles do without them, which keeps their code small.
const fn has_masks<T: Real>(lanes: usize, takes_pairs: bool) -> bool {
    T::IS_F32 && lanes == 16 && !takes_pairs
}

/// The rows and columns of each block, down the depth first. The rows follow from the depth alone.
fn blocks_of<T: Real>(b: &Right<T>) -> impl Iterator<Item = (Range<usize>, Range<usize>)> + use<T> {
    let (depth, cols, panel) = (b.depth(), b.cols(), b.panel_cols());
    let rows = depth.div_ceil(depth.div_ceil(DEPTH)).next_multiple_of(8).min(DEPTH);
    let (panels, most) = (cols.div_ceil(panel), BLOCK / rows / panel);
    let together = panels.div_ceil(panels.div_ceil(most).max(1)) * panel;
    steps(cols, together.max(1))
        .flat_map(move |cols| steps(depth, rows).map(move |rows| (rows, cols.clone())))
}

/// [`Finishing`], as addresses.
#[derive(Clone, Copy)]
struct Store<T> {
    affine: Option<[*const T; 2]>,
    residual: Option<Dense<T>>,
    rectifies: bool,
    out: Dense<T>,
    /// The columns of the residual and of `out`.
    cols: usize,
    /// Whether the elements of the residual and of `out` are bf16, whatever their pointers say.
    is_bf16: bool,
}

impl<T: Real> Store<T> {
    fn plain(out: Dense<T>, cols: usize) -> Self {
        Self { affine: None, residual: None, rectifies: false, out, cols, is_bf16: false }
    }

    /// The address of an element of the residual or of `out`.
    #[inline(always)]
    fn locate(&self, rows: Dense<T>, row: usize, col: usize) -> *mut T {
        let size = if T::IS_F32 && self.is_bf16 { 2 } else { size_of::<T>() };
        rows.first.wrapping_byte_add((row * rows.pitch + col) * size)
    }

    #[inline(always)]
    fn from(&self, row: usize, col: usize) -> Self {
        let shifted = |rows: Dense<T>| Dense { first: self.locate(rows, row, col), ..rows };
        Self {
            affine: self
                .affine
                .map(|[scale, bias]| [scale.wrapping_add(col), bias.wrapping_add(col)]),
            residual: self.residual.map(shifted),
            out: shifted(self.out),
            cols: self.cols - col,
            ..*self
        }
    }
}

/// Whole panels, or one that is narrower.
struct RightBlock<'a, T> {
    a: *const T,
    rows: &'a [usize],
    steps: &'a [usize],
    /// Its pitch is the distance between the panels.
    b: Dense<T>,
    cols: usize,
    /// The sums of the depth before this block.
    earlier: Option<Dense<T>>,
    store: Store<T>,
    /// These columns of the result and of its mask.
    masked: Option<[Matrix; 2]>,
    next_b: &'a Lookahead,
}

#[inline(always)]
unsafe fn multiply_plainly<V: Vector>(block: &RightBlock<V::Lane>) {
    // SAFETY: the caller vouches for the block.
    unsafe { multiply_block::<V, PlainStep>(block) }
}

unsafe fn multiply_pairs<T>(block: &RightBlock<T>) {
    // SAFETY: factors are pairs only where the sums are f32, and the processor has the instructions.
    unsafe {
        let block = &*std::ptr::from_ref(block).cast::<RightBlock<f32>>();
        bf16::enter(
            #[inline(always)]
            || multiply_block::<bf16::Pairs, PairStep>(block),
        );
    }
}

#[inline(always)]
unsafe fn multiply_block<V: Vector, S: Step>(block: &RightBlock<V::Lane>) {
    let (count, vectors) =
        (block.rows.len(), block.cols.div_ceil(V::LANES).min(tile_vectors::<V>()));
    // A short band would wait on its own sums, so the last ones share the rows that are missing.
    let (mut first, bands) = (0, count.div_ceil(TILE_ROWS));
    let (least_rows, taller_bands) = (count / bands, count % bands);
    for index in 0..bands {
        let rows = first..first + least_rows + usize::from(index < taller_bands);
        first = rows.end;
        let band = rows.clone();
        macro_rules! whole_panels {
            ($vectors:literal) => {
                // Convolutions of f64 are rare, and do without the shorter bands.
                match if V::Lane::IS_F32 { rows.len() } else { TILE_ROWS } {
                    ..=2 => multiply_band::<V, S, 2, $vectors>(block, rows),
                    3..=4 => multiply_band::<V, S, 4, $vectors>(block, rows),
                    5 => multiply_band::<V, S, 5, $vectors>(block, rows),
                    _ => multiply_band::<V, S, TILE_ROWS, $vectors>(block, rows),
                }
            };
        }
        // SAFETY: the caller vouches for the block.
        unsafe {
            match (vectors, tile_vectors::<V>()) {
                (2, 2) => whole_panels!(2),
                (4, 4) => whole_panels!(4),
                (2, 4) => multiply_band::<V, S, TILE_ROWS, 2>(block, rows),
                (3, 4) => multiply_band::<V, S, TILE_ROWS, 3>(block, rows),
                _ => multiply_band::<V, S, TILE_ROWS, 1>(block, rows),
            }
        }
        if let Some(both) = &block.masked {
            apply_mask(both, band);
        }
    }
}

#[inline(never)]
fn apply_mask([out, mask]: &[Matrix; 2], rows: Range<usize>) {
    relu_mask::apply(&out.block(rows.clone(), 0..out.cols), &mask.block(rows, 0..out.cols));
}

/// Asks for the rows after a band, if each is a run of memory and they are evenly spaced.
#[inline(always)]
fn after_band<V: Vector>(block: &RightBlock<V::Lane>, end: usize, panels: usize) -> Lookahead {
    let (&[from, .., to], &[first, second, ..]) = (block.steps, &block.rows[end..]) else {
        return Lookahead::default();
    };
    if to.wrapping_sub(from).wrapping_add(1) != block.steps.len() || second <= first {
        return Lookahead::default();
    }
    let (size, rows) = (size_of::<V::Lane>(), TILE_ROWS.min(block.rows.len() - end));
    let lines = [
        block.a.wrapping_add(first + from) as usize,
        rows,
        (to + 1 - from) * size,
        (second - first) * size,
    ];
    Lookahead::over_lines(lines, panels.min(2) * (block.steps.len() / request_steps::<V>()))
}

/// A band of up to `ROWS` rows times each panel.
#[inline(always)]
unsafe fn multiply_band<V: Vector, S: Step, const ROWS: usize, const VECTORS: usize>(
    block: &RightBlock<V::Lane>,
    band: Range<usize>,
) {
    let (offsets, width) = (&block.rows[band.clone()], VECTORS * V::LANES);
    let (unrolled, rest) = block.steps.as_chunks::<UNROLL>();
    let panels = block.cols.div_ceil(width);
    // A short band repeats its last row. Seeing where the rows come from, the compiler would add the
    // two offsets in every step.
    let rows: [_; ROWS] = std::hint::black_box(std::array::from_fn(|row| {
        block.a.wrapping_add(offsets[row.min(offsets.len() - 1)])
    }));
    // A block has so few wide panels that the next band would take all of their requests, and leave none
    // for the next block. The first wide tile therefore asks for that band separately.
    let next_a = if is_wide::<V>() {
        Lookahead::default()
    } else {
        after_band::<V>(block, band.end, panels)
    };
    let next_rows: [_; 2 * UNROLL] = std::array::from_fn(|row| {
        block
            .a
            .wrapping_add(block.rows[(band.end + row.min(TILE_ROWS - 1)).min(block.rows.len() - 1)])
    });
    let idle = Cell::new(Cursor::along(block.b.first, 0));
    for panel in 0..panels {
        let store = block.store.from(band.start, panel * width);
        // The results and residuals of the same columns in the next band.
        for memory in [Some(store.out), store.residual].into_iter().flatten() {
            for row in ROWS..2 * ROWS {
                for line in 0..(VECTORS * size_of::<V>()).div_ceil(64) {
                    prefetch(store.locate(memory, row, 0).wrapping_byte_add(64 * line));
                }
            }
        }
        let cursor = next_a.or(block.next_b.or(&idle));
        let mut upcoming = cursor.get();
        let (mut sums, mut b) = ([[V::of(0.0); VECTORS]; ROWS], block.b.from(panel, 0).first);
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
                            *sum = S::add(factor, vector, *sum);
                        }
                    }
                }
                b = b.wrapping_add(width);
            };
        }
        for (round, steps) in unrolled.iter().enumerate() {
            if is_wide::<V>() && panel == 0 {
                for row in [round % UNROLL, UNROLL + round % UNROLL] {
                    prefetch(next_rows[row].wrapping_add(steps[0]));
                }
            }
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

        // Each stage is a loop of its own, short enough to be unrolled, so the sums stay in registers.
        // A repeated row stores the same values again.
        macro_rules! each {
            (|$sum:ident, $row:ident, $col:ident| $body:expr) => {
                for (row, sums) in sums.iter_mut().enumerate() {
                    for (index, $sum) in sums.iter_mut().enumerate() {
                        let ($row, $col) = (row.min(offsets.len() - 1), index * V::LANES);
                        $body;
                    }
                }
            };
        }
        // Otherwise the addresses for all stages, needed or not, would be computed before the first panel.
        let block = std::hint::black_box(block);
        let store = block.store.from(band.start, panel * width);
        let is_masked =
            |col: usize| has_masks::<V::Lane>(V::LANES, S::TAKES_PAIRS) && col == width - V::LANES;
        let last_lanes = store.cols.wrapping_sub(width - V::LANES).min(V::LANES);
        // SAFETY: these are the band's rows and the panel's vectors, of which the last may be partial.
        unsafe {
            if let Some(earlier) = block.earlier.map(|own| own.from(band.start, panel * width)) {
                each!(|sum, row, col| *sum = *sum + V::load(earlier.from(row, col).first));
            }
            if let Some([scale, bias]) = store.affine {
                each!(|sum, _row, col| *sum =
                    sum.mul_add(V::load(scale.add(col)), V::load(bias.add(col))));
            }
            let is_bf16 = V::Lane::IS_F32 && store.is_bf16;
            match store.residual {
                Some(residual) if is_bf16 => each!(|sum, row, col| *sum =
                    *sum + load_converted(residual.cast::<half::bf16>().from(row, col).first)),
                Some(residual) => each!(|sum, row, col| {
                    let address = residual.from(row, col).first;
                    *sum = *sum
                        + match is_masked(col) {
                            true => V::load_partial(from_raw_parts(address, last_lanes)),
                            false => V::load(address),
                        }
                }),
                None => {}
            }
            if store.rectifies {
                each!(|sum, _row, _col| *sum = sum.floored(V::of(0.0)));
            }
            if is_bf16 {
                each!(|sum, row, col| store_as_bf16(*sum, store.out.cast().from(row, col).first));
            } else {
                each!(|sum, row, col| {
                    let address = store.out.from(row, col).first;
                    match is_masked(col) {
                        true => sum.store_partial(from_raw_parts_mut(address, last_lanes)),
                        false => sum.store(address),
                    }
                });
            }
        }
    }
}
