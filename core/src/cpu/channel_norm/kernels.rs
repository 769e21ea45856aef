//! The loops over one patch, with vectors across its channels.

use std::ops::Range;

use crate::cpu::block::Block;
use crate::cpu::matrix::{Dense, steps};
use crate::cpu::pixels::{Bf16Pixels, Pixels};
use crate::cpu::simd::bf16::{self, with_pairs};
use crate::cpu::simd::{Part, Real, Span, Vector, each_part, map_vectors, prefetch_for_now};

/// Memory is asked for about so many bytes before it is needed.
const AHEAD: usize = 4096;

/// The rows and channels of a patch, and the number of rows that are read side by side.
type Sizes = [usize; 3];

#[inline(always)]
fn sizes<T: Real, P: Pixels<T>>(_: &P, rows: usize, channels: usize) -> Sizes {
    // Long rows lie in the same few sets of the cache.
    let together = if channels * size_of::<P::Element>() > 1024 { 4 } else { 8 };
    [rows, P::whole(channels), together]
}

/// A place in an operand's rows, whose bounds have been checked for the whole patch. A check in each
/// step would take as long as the arithmetic.
pub struct Cursor<T: Real, P: Pixels<T>> {
    rows: Dense<P::Element>,
    /// The elements by which the prefetches lead.
    lead: usize,
}

impl<T: Real, P: Pixels<T>> Cursor<T, P> {
    #[inline(always)]
    fn new(pixels: &P, [rows, channels, together]: Sizes) -> Self {
        let (rows, row_bytes) =
            (pixels.checked(0..rows, channels), channels * size_of::<P::Element>());
        Self { rows, lead: (AHEAD / row_bytes.max(1)).max(together) * rows.pitch }
    }

    #[inline(always)]
    fn at(&self, row: usize, part: Part) -> Self {
        Self { rows: self.rows.from(row, part.start), lead: self.lead }
    }

    /// Prefetches for a later row, moves down by a row, and returns the earlier address.
    #[inline(always)]
    fn advance<V: Vector>(&mut self) -> *mut P::Element {
        let address = self.rows.first;
        for line in 0..(V::LANES * size_of::<P::Element>()).div_ceil(64) {
            prefetch_for_now(address.wrapping_add(self.lead).wrapping_byte_add(64 * line));
        }
        self.rows = self.rows.from(1, 0);
        address
    }

    /// # Safety
    /// The cursor is at this part of one of the patch's rows.
    #[inline(always)]
    unsafe fn read<V: Vector<Lane = T>>(&mut self, part: Part) -> V {
        // SAFETY: the caller vouches for the place.
        unsafe { P::load_at(self.advance::<V>(), part) }
    }
}

/// How [`apply`] writes its results.
pub trait Store<T: Real>: Copy {
    /// Writes a part at the cursor, which then moves down by a row.
    ///
    /// # Safety
    /// As for [`Cursor::read`].
    unsafe fn write<V: Vector<Lane = T>, P: Pixels<T>>(
        self,
        out: &mut Cursor<T, P>,
        part: Part,
        value: V,
    );
}

#[derive(Clone, Copy)]
pub struct AnyStore;

impl<T: Real> Store<T> for AnyStore {
    #[inline(always)]
    unsafe fn write<V: Vector<Lane = T>, P: Pixels<T>>(
        self,
        out: &mut Cursor<T, P>,
        part: Part,
        value: V,
    ) {
        // SAFETY: the caller vouches for the place.
        unsafe { P::store_at(out.advance::<V>(), part, value) }
    }
}

/// Rounds with the instruction of AVX512-BF16. Only [`apply_natively`] makes one.
#[derive(Clone, Copy)]
struct NativeStore {
    streams: bool,
}

impl Store<f32> for NativeStore {
    #[inline(always)]
    unsafe fn write<V: Vector<Lane = f32>, P: Pixels<f32>>(
        self,
        out: &mut Cursor<f32, P>,
        _: Part,
        value: V,
    ) {
        // SAFETY: `apply_natively` vouches for the instructions, for the vector's type, and for the
        // alignment of what is streamed.
        unsafe {
            let rounded = bf16::round_exactly(std::mem::transmute_copy(&value));
            if self.streams {
                bf16::stream(rounded, out.rows.first.cast());
                out.rows = out.rows.from(1, 0);
            } else {
                rounded.store(out.advance::<V>().cast());
            }
        }
    }
}

/// Visits each part of the channels, for a few rows at a time.
#[inline(always)]
fn each_column<V: Vector>(
    [rows, channels, together]: Sizes,
    mut visit: impl FnMut(Range<usize>, Part),
) {
    for group in steps(rows, together) {
        each_part::<V>(
            channels,
            #[inline(always)]
            |part| visit(group.clone(), part),
        );
    }
}

/// Sums `N` terms down each column. `terms` takes a row's vector of each operand, less the means for
/// the first one.
#[inline(always)]
fn sum_columns<V: Vector, P: Pixels<V::Lane>, const M: usize, const N: usize>(
    (operands, sizes): ([Cursor<V::Lane, P>; M], Sizes),
    means: Option<Span<V::Lane>>,
    totals: [Span<V::Lane>; N],
    terms: impl Fn([V; M]) -> [V; N],
) {
    each_column::<V>(
        sizes,
        #[inline(always)]
        |group, part| {
            let mean = if let Some(means) = means { part.load(means) } else { V::of(0.0) };
            let mut cursors = operands.each_ref().map(|own| own.at(group.start, part));
            // Unlike 0, this changes no first term.
            let mut sums = [V::of(-0.0); N];
            for _ in group.clone() {
                let mut values = [V::of(0.0); M];
                for (value, cursor) in values.iter_mut().zip(&mut cursors) {
                    // SAFETY: the cursors go down the rows of the group.
                    *value = unsafe { cursor.read(part) };
                }
                values[0] = values[0] - mean;
                for (sum, term) in sums.iter_mut().zip(terms(values)) {
                    *sum = *sum + term;
                }
            }
            for (total, sum) in totals.into_iter().zip(sums) {
                part.store(total, if group.start == 0 { sum } else { sum + part.load(total) });
            }
        },
    );
}

/// Each column's mean, and its sum of squares about that.
#[inline(always)]
pub fn moments<V: Vector>(
    x: impl Pixels<V::Lane>,
    rows: usize,
    [means, squares]: [Span<V::Lane>; 2],
) {
    let sizes = sizes(&x, rows, means.len());
    sum_columns(
        ([Cursor::new(&x, sizes)], sizes),
        None,
        [means],
        #[inline(always)]
        |x: [V::Wide; 1]| x,
    );
    map_vectors(
        [means],
        means,
        #[inline(always)]
        |[sum]: [V; 1]| sum / V::of(rows as f64),
    );
    // This pass reads from the cache, which leaves the memory free for the next chunk.
    let mut x = Cursor::new(&x, sizes);
    x.lead = rows * x.rows.pitch;
    sum_columns(
        ([x], sizes),
        Some(means),
        [squares],
        #[inline(always)]
        |[deviation]: [V::Wide; 1]| [deviation * deviation],
    );
}

/// Writes each column's sum of `dy`, and its sum of `dy * (x - mean)`.
#[inline(always)]
pub fn gradient_sums<V: Vector>(
    [x, dy]: [impl Pixels<V::Lane>; 2],
    means: Span<V::Lane>,
    rows: usize,
    sums: [Span<V::Lane>; 2],
) {
    let sizes = sizes(&x, rows, means.len());
    sum_columns(
        ([Cursor::new(&x, sizes), Cursor::new(&dy, sizes)], sizes),
        Some(means),
        sums,
        #[inline(always)]
        |[deviation, dy]: [V::Wide; 2]| [dy, deviation * dy],
    );
}

/// Writes `(x - mean) * on_x + offset + addend * on_addend`. The addend is `dy` or a residual.
#[inline(always)]
pub fn apply<V: Vector>(
    coefficients: [Span<V::Lane>; 4],
    ([x, out, addend], has_addend): ([impl Pixels<V::Lane>; 3], bool),
    rectifies: bool,
    rows: usize,
    store: impl Store<V::Lane>,
) {
    let sizes = sizes(&x, rows, coefficients[0].len());
    let operands = [Cursor::new(&x, sizes), Cursor::new(&out, sizes), Cursor::new(&addend, sizes)];
    let least = V::Wide::of(if rectifies { 0.0 } else { f64::NEG_INFINITY });
    each_column::<V::Wide>(
        sizes,
        #[inline(always)]
        |group, part| {
            let (mean, on_x) = (part.load::<V::Wide>(coefficients[0]), part.load(coefficients[1]));
            let (offset, on_addend) = (part.load(coefficients[2]), part.load(coefficients[3]));
            let [mut x, mut out, mut addend] =
                operands.each_ref().map(|own| own.at(group.start, part));
            for _ in group {
                // SAFETY: the cursors go down the rows of the group.
                unsafe {
                    let mut value = (x.read::<V::Wide>(part) - mean).mul_add(on_x, offset);
                    if has_addend {
                        value = addend.read::<V::Wide>(part).mul_add(on_addend, value);
                    }
                    store.write(&mut out, part, value.floored(least));
                }
            }
        },
    );
}

/// [`apply`] with the same results, but quicker rounding. It may write past the caches if `streams` is set.
///
/// # Safety
/// [`crate::cpu::simd::Simd::has_bf16`] holds.
#[inline(never)]
pub unsafe fn apply_natively(
    coefficients: [Span<f32>; 4],
    operands: ([Bf16Pixels; 3], bool),
    rectifies: bool,
    rows: usize,
    streams: bool,
) {
    let out = Pixels::<f32>::checked(&operands.0[1], 0..0, 0);
    let streams = streams && (out.first as usize | (out.pitch * 2)).is_multiple_of(64);
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        with_pairs!(apply::<bf16::Widened>(
            coefficients,
            operands,
            rectifies,
            rows,
            NativeStore { streams }
        ));
        if streams {
            bf16::finish_streaming();
        }
    }
}

#[inline(always)]
pub fn scale<V: Vector>(
    factors: Span<V::Lane>,
    x: &Block<V::Lane>,
    rows: usize,
    out: &Block<V::Lane>,
) {
    for row in 0..rows {
        map_vectors(
            [x.row(row, factors.len()), factors],
            out.row(row, factors.len()),
            #[inline(always)]
            |[x, factor]: [V; 2]| x * factor,
        );
    }
}
