//! The innermost kernels: bands of a few rows of `a` times panels of a few columns of `b`.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::ops::Range;

use super::factors::{Factors, PairStep, PlainStep, Step};
use super::lookahead::{Cursor, Lookahead};
use crate::cpu::element::Element;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::{
    Isa, Real, Simd, SimdLevel, Span, Vector, bf16, dispatch, keep_rounds_apart, load_converted,
    prefetch, prefetch_for_now, prefetch_for_writing, store_as_bf16,
};
use crate::cpu::strip::Strip;
use crate::ops::matmul::Epilogue;

pub const TILE_ROWS: usize = 6;
/// The steps along the depth between two requests for memory.
pub const UNROLL: usize = 4;
/// Of the widest tile: four vectors of sixteen lanes.
pub const MAX_TILE_COLS: usize = 64;
const INTEGER_COLS: usize = 32;
pub const MAX_BAND_ROWS: usize = PORTABLE.rows;
/// `matrixmultiply` does its own tiling, and gets blocks that are worth its packing.
const PORTABLE: Tiling = Tiling {
    rows: 48,
    cols: 128,
    lanes: 1,
    request_steps: UNROLL,
    block_bytes: 256 << 10,
    is_wide: false,
};

/// `c = alpha * a b + beta * c + bias` for at most one tile's rows.
#[derive(Clone, Copy)]
pub struct Band<'a, T> {
    pub rows: usize,
    pub cols: usize,
    pub factors: Factors,
    /// In steps, as are the strides of the factors.
    pub depth: usize,
    pub a: *const T,
    pub a_row_stride: usize,
    pub a_step: usize,
    /// Readable in whole vectors, also past the last column.
    pub b: *const T,
    pub b_panel_stride: usize,
    pub b_step: usize,
    /// If it is not 0, wide tiles that read `b` in place prefetch what lies so many elements further on.
    pub b_ahead: usize,
    pub alpha: T,
    pub beta: T,
    /// Null, or readable in whole vectors.
    pub bias: *const T,
    pub c: Dense<T>,
    /// If set, the results go here as bf16, and `c` is only read. It needs factors that are pairs.
    pub rounded: Option<Rounded>,
    pub next_b: &'a Lookahead,
}

/// Rows of bf16 that are whole vectors.
#[derive(Clone, Copy)]
pub struct Rounded {
    pub out: Dense<half::bf16>,
    /// Whether what they hold is added to the sums, before the bias.
    pub adds: bool,
}

impl Rounded {
    /// The part that begins at this row and column.
    #[inline(always)]
    pub fn from(self, row: usize, col: usize) -> Self {
        Self { out: self.out.from(row, col), ..self }
    }
}

impl<T: Copy> Band<'_, T> {
    /// With some of the columns of `c` and of the bias.
    #[inline]
    pub fn for_cols(&self, cols: Range<usize>) -> Self {
        let bias = self.bias.wrapping_add(if self.bias.is_null() { 0 } else { cols.start });
        let rounded = self.rounded.map(|own| own.from(0, cols.start));
        Self { cols: cols.len(), bias, c: self.c.from(0, cols.start), rounded, ..*self }
    }
}

/// The most rows of a band, and the columns of a panel.
#[derive(Clone, Copy)]
pub struct Tiling {
    pub rows: usize,
    pub cols: usize,
    /// A narrower panel takes as long as the next multiple of so many columns.
    pub lanes: usize,
    /// The steps along the depth for each request for memory.
    pub request_steps: usize,
    /// Half of the second-level cache that such a processor has as a rule.
    pub block_bytes: usize,
    /// Whether a vector fills a cache line, as in AVX-512. Such tiles are called wide.
    pub is_wide: bool,
}

pub trait Multiply: Element {
    fn tiling(simd: Simd) -> Tiling;

    /// # Safety
    /// The band's pointers are valid for its sizes, laid out by [`Self::tiling`].
    unsafe fn multiply(simd: Simd, band: &Band<Self>);

    /// See [`super::row::multiply`], which only floats have.
    fn multiply_row(_a: &Matrix, _b: &Matrix, _sums: Span<Self>) -> bool {
        false
    }

    /// Applies the epilogue to a block of sums, whose rows fit a stage. Only floats have one.
    fn apply(_epilogue: &Epilogue, _values: &Matrix, _companion: &Matrix) {}

    fn apply_to_row(_simd: Simd, _epilogue: &Epilogue, _values: Span<Self>, _companion: &Strip) {}
}

macro_rules! float_multiply {
    ($type:ty, $portable:path) => {
        impl Multiply for $type {
            fn tiling(simd: Simd) -> Tiling {
                match simd.level() {
                    SimdLevel::Portable => PORTABLE,
                    _ => dispatch!(simd, tiling::<$type>()),
                }
            }

            unsafe fn multiply(simd: Simd, band: &Band<Self>) {
                // SAFETY: the caller vouches for the band.
                unsafe {
                    match simd.level() {
                        SimdLevel::Portable => multiply_portably(band, $portable),
                        _ if band.factors == Factors::Bf16Pairs => multiply_pairs(band),
                        _ => dispatch!(simd, multiply_plainly::<$type>(band)),
                    }
                }
            }

            fn multiply_row(a: &Matrix, b: &Matrix, sums: Span<Self>) -> bool {
                super::row::multiply(a, b, sums)
            }

            fn apply(epilogue: &Epilogue, values: &Matrix, companion: &Matrix) {
                super::epilogue::apply::<Self>(epilogue, values, companion);
            }

            fn apply_to_row(
                simd: Simd,
                epilogue: &Epilogue,
                values: Span<Self>,
                companion: &Strip,
            ) {
                super::epilogue::apply_to_row(simd, epilogue, values, companion);
            }
        }
    };
}
float_multiply!(f32, matrixmultiply::sgemm);
float_multiply!(f64, matrixmultiply::dgemm);

macro_rules! integer_multiply {
    ($($type:ty),+) => {$(
        impl Multiply for $type {
            fn tiling(_: Simd) -> Tiling {
                Tiling { rows: TILE_ROWS, cols: INTEGER_COLS, ..PORTABLE }
            }

            unsafe fn multiply(simd: Simd, band: &Band<Self>) {
                // SAFETY: the caller vouches for the band.
                simd.vectorize(#[inline(always)] move || unsafe { multiply_integers(band) });
            }
        }
    )+};
}
integer_multiply!(i32, i64, u64);

pub const fn tile_vectors<V: Vector>() -> usize {
    V::Isa::TILE_VECTORS
}

fn tiling<V: Vector>() -> Tiling {
    let (cols, request_steps) = (panel_cols::<V>(), request_steps::<V>());
    let block_bytes = if is_wide::<V>() { 512 << 10 } else { PORTABLE.block_bytes };
    Tiling {
        rows: TILE_ROWS,
        cols,
        lanes: V::LANES,
        request_steps,
        block_bytes,
        is_wide: is_wide::<V>(),
    }
}

pub fn panel_cols<V: Vector>() -> usize {
    tile_vectors::<V>() * V::LANES
}

/// Whether a row of a panel is four cache lines, and not one. Far fewer tiles then pass a band.
pub const fn is_wide<V: Vector>() -> bool {
    size_of::<V>() == 64
}

pub const fn request_steps<V: Vector>() -> usize {
    if is_wide::<V>() { UNROLL / 2 } else { UNROLL }
}

#[inline(always)]
unsafe fn multiply_plainly<V: Vector>(band: &Band<V::Lane>) {
    // SAFETY: the caller vouches for the band.
    unsafe { multiply_band::<V, PlainStep>(band) }
}

unsafe fn multiply_pairs<T>(band: &Band<T>) {
    // SAFETY: factors are pairs only where the sums are f32, and the processor has the instructions.
    unsafe {
        let band = &*std::ptr::from_ref(band).cast::<Band<f32>>();
        bf16::enter(
            #[inline(always)]
            || multiply_band::<bf16::Pairs, PairStep>(band),
        );
    }
}

#[inline(always)]
unsafe fn multiply_band<V: Vector, S: Step>(band: &Band<V::Lane>) {
    if tile_vectors::<V>() == 1 {
        unreachable!("the portable level has no tiles");
    }
    // SAFETY: the caller vouches for the band.
    unsafe {
        match band.rows {
            1 => multiply_rows::<V, S, 1>(band),
            2 => multiply_rows::<V, S, 2>(band),
            3 => multiply_rows::<V, S, 3>(band),
            4 => multiply_rows::<V, S, 4>(band),
            5 => multiply_rows::<V, S, 5>(band),
            _ => multiply_rows::<V, S, TILE_ROWS>(band),
        }
    }
}

#[inline(always)]
unsafe fn multiply_rows<V: Vector, S: Step, const ROWS: usize>(band: &Band<V::Lane>) {
    let width = panel_cols::<V>();
    let mut edge = [MaybeUninit::<V::Lane>::uninit(); TILE_ROWS * MAX_TILE_COLS];
    let a = band.a;
    for panel in 0..band.cols.div_ceil(width) {
        let col = panel * width;
        let cols = width.min(band.cols - col);
        // With nothing else to fetch, each of the first narrow tiles asks for one row of the next band.
        let next_row = a.wrapping_add((ROWS + panel.min(ROWS - 1)) * band.a_row_stride);
        let idle = &Cell::new(match is_wide::<V>() {
            true => Cursor::along(a, 0),
            false => Cursor::along(next_row, UNROLL * size_of::<V::Lane>()),
        });
        let upcoming = band.next_b.or(idle);
        // SAFETY: the panel's columns exist in `b`, `bias` and `c`. A tile that ends within a vector
        // works on `edge` instead of `c`.
        unsafe {
            let c = band.c.from(0, col);
            let ragged = !cols.is_multiple_of(V::LANES);
            let out =
                if ragged { Dense { first: edge.as_mut_ptr().cast(), pitch: width } } else { c };
            if ragged && band.beta != V::Lane::ZERO {
                copy_rows::<V>(c, out, [ROWS, cols], true);
            }
            let tile = Tile {
                a,
                b: band.b.add(panel * band.b_panel_stride),
                bias: if band.bias.is_null() { band.bias } else { band.bias.add(col) },
                upcoming,
                ahead: if panel == 0 { ROWS * band.a_row_stride } else { 0 },
                out,
                rounded: band.rounded.filter(|_| S::TAKES_PAIRS).map(|own| own.from(0, col)),
            };
            match cols.div_ceil(V::LANES) {
                1 => tile.multiply::<V, S, ROWS, 1>(band),
                3 if tile_vectors::<V>() > 2 => tile.multiply::<V, S, ROWS, 3>(band),
                4 if tile_vectors::<V>() > 2 => tile.multiply::<V, S, ROWS, 4>(band),
                _ => tile.multiply::<V, S, ROWS, 2>(band),
            }
            if ragged {
                copy_rows::<V>(out, c, [ROWS, cols], false);
            }
        }
    }
}

/// From or to `edge`, whose rows are whole vectors. The columns end within one.
#[inline(always)]
unsafe fn copy_rows<V: Vector>(
    from: Dense<V::Lane>,
    to: Dense<V::Lane>,
    sizes: [usize; 2],
    to_edge: bool,
) {
    let [rows, cols] = sizes;
    let (whole, rest) = (cols / V::LANES * V::LANES, cols % V::LANES);
    // Unknown to the compiler, the rows stay a loop, which keeps the code small.
    for row in 0..std::hint::black_box(rows) {
        let (from, to) = (from.from(row, 0).first, to.from(row, 0).first);
        // SAFETY: the caller vouches for both blocks.
        unsafe {
            for col in (0..whole).step_by(V::LANES) {
                keep_rounds_apart();
                V::load(from.add(col)).store(to.add(col));
            }
            let (from, to) = (from.add(whole), to.add(whole));
            match to_edge {
                true => V::load_partial(std::slice::from_raw_parts(from, rest)).store(to),
                false => V::load(from).store_partial(std::slice::from_raw_parts_mut(to, rest)),
            }
        }
    }
}

struct Tile<'a, T> {
    a: *const T,
    b: *const T,
    bias: *const T,
    upcoming: &'a Cell<Cursor>,
    /// From each row of `a` to the one that a wide tile asks for.
    ahead: usize,
    out: Dense<T>,
    rounded: Option<Rounded>,
}

impl<T: Real> Tile<'_, T> {
    #[inline(always)]
    unsafe fn sums<
        V: Vector<Lane = T>,
        S: Step,
        const ROWS: usize,
        const VECTORS: usize,
        const STEPS: usize,
    >(
        &self,
        band: &Band<T>,
        [a_row_stride, a_step, b_step]: [usize; 3],
    ) -> [[V; VECTORS]; ROWS] {
        let mut sums = [[V::of(0.0); VECTORS]; ROWS];
        let (mut along, mut b, mut upcoming) = (0, self.b, self.upcoming.get());
        let mut rows: [_; ROWS] =
            std::array::from_fn(|row| self.a.wrapping_add(row * a_row_stride));
        if STEPS > 1 && a_step == 1 {
            // Seeing how the rows are related, the compiler would derive them anew in every step.
            rows = std::hint::black_box(rows);
        }
        macro_rules! step {
            () => {
                // SAFETY: this runs `depth` times, over the band's rows and the panel's vectors.
                unsafe {
                    let mut vectors = [V::of(0.0); VECTORS];
                    for (index, vector) in vectors.iter_mut().enumerate() {
                        *vector = V::load(b.add(index * V::LANES));
                    }
                    for (row, sums) in rows.iter().zip(&mut sums) {
                        let factor = V::splat(row.add(along).read());
                        for (sum, vector) in sums.iter_mut().zip(vectors) {
                            *sum = S::add(factor, vector, *sum);
                        }
                    }
                }
                (along, b) = (along + a_step, b.wrapping_add(b_step));
            };
        }
        for _ in 0..band.depth / STEPS {
            for _ in 0..STEPS / request_steps::<V>() {
                upcoming.request();
            }
            // Only AVX-512 prefetches every row of `a` here. With AVX2 that made products slower.
            if STEPS > 1 && a_step == 1 && is_wide::<V>() {
                let starts_line = (along * size_of::<T>()).is_multiple_of(64);
                for row in rows.iter().filter(|_| starts_line) {
                    prefetch(row.wrapping_add(along + self.ahead));
                }
            }
            if is_wide::<V>()
                && VECTORS == tile_vectors::<V>()
                && b_step != panel_cols::<V>()
                && band.b_ahead > 0
            {
                for (row, vector) in
                    (0..STEPS * VECTORS).map(|line| (line / VECTORS, line % VECTORS))
                {
                    prefetch_for_now(
                        b.wrapping_add(row * b_step + vector * V::LANES + band.b_ahead),
                    );
                }
            }
            for _ in 0..STEPS {
                step!();
            }
        }
        if STEPS > 1 {
            self.upcoming.set(upcoming);
        }
        for _ in 0..band.depth % STEPS {
            step!();
        }
        sums
    }

    #[inline(always)]
    unsafe fn multiply<V: Vector<Lane = T>, S: Step, const ROWS: usize, const VECTORS: usize>(
        &self,
        band: &Band<T>,
    ) {
        for row in 0..ROWS {
            if let Some(Rounded { out, .. }) = self.rounded {
                for col in (0..VECTORS).step_by(2).map(|vector| vector * V::LANES) {
                    prefetch_for_writing(out.from(row, col).first);
                }
                continue;
            }
            let last = self.out.first.wrapping_add(row * self.out.pitch + VECTORS * V::LANES - 1);
            for line in 0..(VECTORS * size_of::<V>()).div_ceil(64) {
                prefetch_for_writing(last.wrapping_byte_sub(64 * line));
            }
        }
        // With constant steps the loop needs no address arithmetic, so the usual cases get their own.
        let (width, is_full) = (panel_cols::<V>(), ROWS >= 4 && VECTORS == tile_vectors::<V>());
        // SAFETY: each arm passes the band's own strides.
        let mut sums: [[V; VECTORS]; ROWS] = unsafe {
            match (band.a_row_stride, band.a_step, band.b_step == width) {
                (stride, 1, true) if is_full || ROWS == TILE_ROWS => {
                    self.sums::<V, S, ROWS, VECTORS, UNROLL>(band, [stride, 1, width])
                }
                (1, TILE_ROWS, true) if is_full => {
                    self.sums::<V, S, ROWS, VECTORS, UNROLL>(band, [1, TILE_ROWS, width])
                }
                (stride, 1, false)
                    if is_full && ROWS == TILE_ROWS && is_wide::<V>() && !S::TAKES_PAIRS =>
                {
                    self.sums::<V, S, ROWS, VECTORS, UNROLL>(band, [stride, 1, band.b_step])
                }
                (stride, step, _) => {
                    self.sums::<V, S, ROWS, VECTORS, 1>(band, [stride, step, band.b_step])
                }
            }
        };

        // Each step is a loop of its own, short enough to be unrolled, so the sums stay in registers.
        let (out, alpha, beta) = (self.out, band.alpha, band.beta);
        macro_rules! each {
            (|$sum:ident, $row:ident, $col:ident| $body:expr) => {
                for ($row, sums) in sums.iter_mut().enumerate() {
                    for (index, $sum) in sums.iter_mut().enumerate() {
                        let $col = index * V::LANES;
                        $body;
                    }
                }
            };
        }
        // SAFETY: `out`, `bias` and the rounded rows hold the tile's whole vectors.
        unsafe {
            if alpha != T::ONE {
                each!(|sum, _row, _col| *sum = *sum * V::splat(alpha));
            }
            if beta != T::ZERO {
                each!(|sum, row, col| *sum =
                    V::load(out.from(row, col).first).mul_add(V::splat(beta), *sum));
            }
            if let Some(Rounded { out, adds: true }) = self.rounded {
                each!(|sum, row, col| *sum = *sum + load_converted(out.from(row, col).first));
            }
            if !self.bias.is_null() {
                each!(|sum, _row, col| *sum = *sum + V::load(self.bias.add(col)));
            }
            match self.rounded {
                Some(Rounded { out, .. }) => {
                    each!(|sum, row, col| store_as_bf16(*sum, out.from(row, col).first))
                }
                None => each!(|sum, row, col| sum.store(out.from(row, col).first)),
            }
        }
    }
}

type PortableGemm<T> = unsafe fn(
    usize,
    usize,
    usize,
    T,
    *const T,
    isize,
    isize,
    *const T,
    isize,
    isize,
    T,
    *mut T,
    isize,
    isize,
);

unsafe fn multiply_portably<T: Real + Multiply>(band: &Band<T>, gemm: PortableGemm<T>) {
    let Band { rows, depth, alpha, a, beta, c, .. } = *band;
    let [a_row_stride, a_step, b_step, pitch] =
        [band.a_row_stride, band.a_step, band.b_step, c.pitch].map(|stride| stride as isize);
    // SAFETY: the caller vouches for the band.
    unsafe {
        for (panel, cols) in steps(band.cols, PORTABLE.cols).enumerate() {
            let (b, out) = (band.b.add(panel * band.b_panel_stride), c.first.add(cols.start));
            gemm(
                rows,
                depth,
                cols.len(),
                alpha,
                a,
                a_row_stride,
                a_step,
                b,
                b_step,
                1,
                beta,
                out,
                pitch,
                1,
            );
        }
        for row in (0..rows).filter(|_| !band.bias.is_null()) {
            for col in 0..band.cols {
                let out = c.first.add(row * c.pitch + col);
                *out = *out + *band.bias.add(col);
            }
        }
    }
}

#[inline(always)]
unsafe fn multiply_integers<T: Element>(band: &Band<T>) {
    for (panel, cols) in steps(band.cols, INTEGER_COLS).enumerate() {
        for row in 0..band.rows {
            let mut sums = [T::ZERO; INTEGER_COLS];
            // SAFETY: the caller vouches for the band, whose panels are padded to their full width.
            unsafe {
                for step in 0..band.depth {
                    let factor = *band.a.add(row * band.a_row_stride + step * band.a_step);
                    let terms = &*band
                        .b
                        .add(panel * band.b_panel_stride + step * band.b_step)
                        .cast::<[T; INTEGER_COLS]>();
                    for (sum, term) in sums.iter_mut().zip(terms) {
                        *sum = sum.plus(factor.times(*term));
                    }
                }
                for (col, sum) in cols.clone().zip(sums) {
                    let out = band.c.first.add(row * band.c.pitch + col);
                    let kept = if band.beta == T::ZERO { T::ZERO } else { band.beta.times(*out) };
                    *out = band.alpha.times(sum).plus(kept);
                }
            }
        }
    }
}
