//! Safe loops over contiguous elements. The tail runs the same arithmetic as the body, so an
//! element's bits do not depend on where a split of the work put it.

use std::cell::Cell;

use super::{Vector, keep_rounds_apart};
use crate::cpu::element::{Element, Stored};

/// Contiguous elements. They are cells because an output may be an input.
pub type Span<'a, T> = &'a [Cell<T>];

/// The elements of a span that one vector holds: all of its lanes, except at the tail.
#[derive(Clone, Copy)]
pub struct Part {
    pub start: usize,
    count: usize,
}

impl Part {
    #[inline(always)]
    pub fn end(self) -> usize {
        self.start + self.count
    }

    /// Lanes past the tail are 0.
    #[inline(always)]
    pub fn load<V: Vector>(self, span: Span<V::Lane>) -> V {
        let address = span[self.start..self.start + self.count].as_ptr();
        // SAFETY: the slice above has `count` elements, which nothing changes during the load.
        unsafe { self.load_at(address.cast()) }
    }

    /// # Safety
    /// The part's own elements lie at this address.
    #[inline(always)]
    pub unsafe fn load_at<V: Vector>(self, address: *const V::Lane) -> V {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            if self.count == V::LANES {
                V::load(address)
            } else {
                V::load_partial(std::slice::from_raw_parts(address, self.count))
            }
        }
    }

    #[inline(always)]
    pub fn store<V: Vector>(self, span: Span<V::Lane>, value: V) {
        let address = span[self.start..self.start + self.count].as_ptr();
        // SAFETY: the slice above has `count` cells, which may be written through a shared reference.
        unsafe { self.store_at(address.cast_mut().cast(), value) }
    }

    /// # Safety
    /// As for [`Self::load_at`], and they may be written.
    #[inline(always)]
    pub unsafe fn store_at<V: Vector>(self, address: *mut V::Lane, value: V) {
        // SAFETY: the caller vouches for the elements.
        unsafe {
            if self.count == V::LANES {
                value.store(address);
            } else {
                value.store_partial(std::slice::from_raw_parts_mut(address, self.count));
            }
        }
    }

    /// Stores a whole vector, with zeros past the tail. With AVX2 this is quicker than a partial store.
    #[inline(always)]
    pub fn store_padded<V: Vector>(self, span: Span<V::Lane>, value: V) {
        Self { count: V::LANES, ..self }.store(span, self.padded(value, V::of(0.0)));
    }

    /// Replaces the lanes past the tail.
    #[inline(always)]
    pub fn padded<V: Vector>(self, value: V, padding: V) -> V {
        if self.count == V::LANES {
            return value;
        }
        V::select(V::lane_numbers().less(V::of(self.count as f64)), value, padding)
    }
}

#[inline(always)]
pub fn each_part<V: Vector>(len: usize, mut visit: impl FnMut(Part)) {
    let body = len / V::LANES;
    for index in 0..body {
        visit(Part { start: index * V::LANES, count: V::LANES });
    }
    if !len.is_multiple_of(V::LANES) {
        visit(Part { start: body * V::LANES, count: len % V::LANES });
    }
}

#[inline(always)]
pub fn map_vectors<V: Vector, const N: usize>(
    inputs: [Span<V::Lane>; N],
    out: Span<V::Lane>,
    formula: impl Fn([V; N]) -> V,
) {
    assert!(inputs.iter().all(|input| input.len() == out.len()));
    each_part::<V>(
        out.len(),
        #[inline(always)]
        |part| {
            let mut values = [V::of(0.0); N];
            for (value, input) in values.iter_mut().zip(inputs) {
                *value = part.load(input);
            }
            part.store(out, formula(values));
        },
    );
}

/// Folds the parts of a range on four chains, so that no step waits for the one before.
#[inline(always)]
fn fold_parts<V: Vector>(
    range: std::ops::Range<usize>,
    neutral: V,
    term: impl Fn(Part) -> V,
    merge: impl Fn(V, V) -> V,
) -> V {
    let mut chains = [neutral; 4];
    let mut start = range.start;
    while start + 4 * V::LANES <= range.end {
        for chain in &mut chains {
            *chain = merge(*chain, term(Part { start, count: V::LANES }));
            start += V::LANES;
        }
    }
    let mut total = merge(merge(chains[0], chains[1]), merge(chains[2], chains[3]));
    each_part::<V>(
        range.end - start,
        #[inline(always)]
        |part| {
            let part = Part { start: start + part.start, ..part };
            total = merge(total, part.padded(term(part), neutral));
        },
    );
    total
}

/// In the lane type, so for a range of about a thousand at most.
#[inline(always)]
pub fn sum_lanes<V: Vector>(range: std::ops::Range<usize>, term: impl Fn(Part) -> V) -> V::Lane {
    fold_parts(
        range,
        V::of(0.0),
        term,
        #[inline(always)]
        |a, b| a + b,
    )
    .sum()
}

/// Sums blocks in the lane type, and the blocks' sums in f64 with their rounding errors carried.
#[inline(always)]
pub fn sum_of<V: Vector>(len: usize, term: impl Fn(Part) -> V) -> f64 {
    const BLOCK: usize = 1024;
    let (mut total, mut lost) = (0.0f64, 0.0);
    let mut start = 0;
    while start < len {
        let range = start..len.min(start + BLOCK);
        #[expect(clippy::redundant_closure, reason = "a call through `&term` may not be inlined")]
        let block = sum_lanes(
            range,
            #[inline(always)]
            |part| term(part),
        )
        .to_f64();
        let next = total + block;
        lost += (total - next) + block;
        total = next;
        start += BLOCK;
    }
    if total.is_finite() { total + lost } else { total }
}

/// The largest element that is not NaN.
#[inline(always)]
pub fn max_of<V: Vector>(span: Span<V::Lane>) -> V::Lane {
    let lowest = V::of(f64::NEG_INFINITY);
    fold_parts(
        0..span.len(),
        lowest,
        #[inline(always)]
        |part| part.load(span),
        V::floored,
    )
    .largest()
}

/// A map that the compiler vectorizes. Loading a chunk before storing it lets that hold in place.
#[inline(always)]
pub fn map_chunks<T: Element, U: Element>(
    a: Span<T>,
    b: Span<T>,
    out: Span<U>,
    formula: impl Fn(T, T) -> U,
) {
    const CHUNK: usize = 16;
    let ((a, a_tail), (b, b_tail)) = (a.as_chunks::<CHUNK>(), b.as_chunks::<CHUNK>());
    let (out, out_tail) = out.as_chunks::<CHUNK>();
    for ((a, b), out) in a.iter().zip(b).zip(out) {
        keep_rounds_apart();
        let mut results = [U::default(); CHUNK];
        for lane in 0..CHUNK {
            results[lane] = formula(a[lane].get(), b[lane].get());
        }
        for lane in 0..CHUNK {
            out[lane].set(results[lane]);
        }
    }
    for ((a, b), out) in a_tail.iter().zip(b_tail).zip(out_tail) {
        out.set(formula(a.get(), b.get()));
    }
}

/// Each lane's sum of a term for each row, in blocks.
#[inline(always)]
pub fn sum_rows<V: Vector>(rows: usize, term: impl Fn(usize) -> V) -> V {
    let mut total = V::of(0.0);
    for start in (0..rows).step_by(16) {
        let mut sum = V::of(0.0);
        for row in start..rows.min(start + 16) {
            sum = sum + term(row);
        }
        total = total + sum;
    }
    total
}
