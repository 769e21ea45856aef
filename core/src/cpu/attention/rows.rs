//! The steps that attention takes on the rows of scores of a few queries.

use crate::cpu::block::Block;
use crate::cpu::element::Element;
use crate::cpu::simd::{
    Real, Simd, Span, Vector, dispatch, each_part, keep_rounds_apart, map_vectors, math, max_of,
};

/// Gives the value to the scores of the keys before `first`, and of those that are absent.
#[inline]
pub fn hide<T: Real>(
    simd: Simd,
    scores: Span<T>,
    (first, present): (usize, Option<Span<T>>),
    value: f64,
) {
    #[inline(always)]
    fn with<V: Vector>(scores: Span<V::Lane>, present: Span<V::Lane>, value: f64) {
        map_vectors(
            [scores, present],
            scores,
            #[inline(always)]
            |[score, present]: [V; 2]| V::select(present.equal(V::of(0.0)), V::of(value), score),
        );
    }
    if first > 0 {
        scores[..first].iter().for_each(|score| score.set(T::from_f64(value)));
    }
    if let Some(present) = present {
        dispatch!(simd, with::<T>(scores, &present[..scores.len()], value));
    }
}

/// The first scores of a row, which its query sees. A step replaces them, and writes zeros from there
/// up to `end`, which a product of tiles may read. The row is long enough for whole vectors.
#[derive(Clone, Copy)]
pub struct Seen {
    pub count: usize,
    pub end: usize,
}

impl Seen {
    /// Clears the vectors after the last one that has any of the scores.
    #[inline(always)]
    fn clear_rest<V: Vector>(self, row: Span<V::Lane>) {
        let mut start = self.count.next_multiple_of(V::LANES);
        while start < self.end {
            keep_rounds_apart();
            map_vectors([], &row[start..start + V::LANES], |[]| V::of(0.0));
            start += V::LANES;
        }
    }
}

/// Replaces the scores by `e^(score - base)`, and sums those.
#[inline(always)]
fn exponentiate<V: Vector>(row: Span<V::Lane>, seen: Seen, base: V::Lane) -> f64 {
    let (zero, base) = (V::Wide::of(0.0), V::Wide::splat(base));
    let mut sum = zero;
    each_part::<V::Wide>(
        seen.count,
        #[inline(always)]
        |part| {
            let term = math::exp_of_negative(part.padded(part.load::<V::Wide>(row) - base, zero));
            part.store_padded(row, term);
            sum = sum + part.padded(term, zero);
        },
    );
    seen.clear_rest::<V::Wide>(row);
    f64::from_stored(sum.sum())
}

/// A softmax that takes its scores a block at a time.
#[derive(Clone, Copy)]
pub struct Running<T> {
    largest: T,
    sum: f64,
}

impl<T: Real> Running<T> {
    pub const EMPTY: Self = Self { largest: T::LOWEST, sum: 0.0 };

    /// Turns each row's scores into terms of its sum, and rescales its weighted values, if there are any
    /// yet, to match them.
    pub fn extend(
        simd: Simd,
        softmaxes: &mut [Self],
        (scores, seen): (&Block<T>, &[Seen]),
        weighted: Option<&Block<T>>,
    ) {
        #[inline(always)]
        fn with<V: Vector>(
            softmaxes: &mut [Running<V::Lane>],
            (scores, seen): (&Block<V::Lane>, &[Seen]),
            weighted: Option<&Block<V::Lane>>,
        ) {
            // In two loops, the exponentials of a row do not wait for its largest score.
            for (row, (running, seen)) in softmaxes.iter_mut().zip(seen).enumerate() {
                let (before, largest) = (running.largest, max_of::<V>(scores.row(row, seen.count)));
                if largest > before {
                    running.largest = largest;
                    if let Some(weighted) = weighted.filter(|_| before != V::Lane::LOWEST) {
                        let factor = math::exp_of_negative(V::splat(before - largest));
                        running.sum *= f64::from_stored(factor.largest());
                        let weighted = weighted.row(row, weighted.pitch());
                        map_vectors(
                            [weighted],
                            weighted,
                            #[inline(always)]
                            |[x]: [V; 1]| x * factor,
                        );
                    }
                }
            }
            for (row, (running, seen)) in softmaxes.iter_mut().zip(seen).enumerate() {
                running.sum +=
                    exponentiate::<V>(scores.row(row, scores.pitch()), *seen, running.base());
            }
        }
        dispatch!(simd, with::<T>(softmaxes, (scores, seen), weighted));
    }

    /// Turns scores that it has already seen into their terms again.
    pub fn repeat(&self, simd: Simd, row: Span<T>, seen: Seen) {
        dispatch!(simd, exponentiate::<T>(row, seen, self.base()));
    }

    #[inline(always)]
    fn base(&self) -> T {
        if self.largest == T::LOWEST { T::ZERO } else { self.largest }
    }

    /// The softmax over the scores of all the parts.
    pub fn merged(parts: impl Iterator<Item = Self> + Clone) -> Self {
        let largest = parts.clone().fold(T::LOWEST, |most, part| most.greater(part.largest));
        let whole = Self { largest, sum: 0.0 };
        Self { sum: parts.map(|part| part.sum * part.decay_to(&whole)).sum(), ..whole }
    }

    /// The factor that turns a part's terms into their weights in the whole.
    pub fn share_of(&self, whole: &Self) -> f64 {
        self.decay_to(whole) * whole.normalizer()
    }

    fn decay_to(&self, whole: &Self) -> f64 {
        (self.largest.to_f64() - whole.base().to_f64()).exp()
    }

    pub fn normalizer(&self) -> f64 {
        if self.sum == 0.0 { 0.0 } else { 1.0 / self.sum }
    }

    pub fn log_sum(&self) -> f64 {
        self.base().to_f64() + self.sum.ln()
    }
}

/// Turns scores into the weights after dropout, and the weights' gradients into the scores'.
/// `expected` is the output's gradient times the output.
pub fn differentiate<T: Real>(
    simd: Simd,
    [lse, expected]: [T; 2],
    keeps: Option<Span<T>>,
    rows: [Span<T>; 2],
    seen: Seen,
) {
    #[inline(always)]
    fn with<V: Vector>(
        [lse, expected]: [V::Lane; 2],
        keeps: Option<Span<V::Lane>>,
        [scores, slopes]: [Span<V::Lane>; 2],
        seen: Seen,
    ) {
        let (lse, expected, zero) =
            (V::Wide::splat(lse), V::Wide::splat(expected), Vector::of(0.0));
        each_part::<V::Wide>(
            seen.count,
            #[inline(always)]
            |part| {
                let exponent = (part.load::<V::Wide>(scores) - lse).capped(zero);
                let weight = math::exp_of_negative(part.padded(exponent, zero));
                let keep = match keeps {
                    Some(keeps) => part.load(keeps),
                    None => V::Wide::of(1.0),
                };
                let slope = weight * part.load::<V::Wide>(slopes).mul_add(keep, -expected);
                part.store_padded(slopes, slope);
                part.store_padded(scores, weight * keep);
            },
        );
        seen.clear_rest::<V::Wide>(scores);
        seen.clear_rest::<V::Wide>(slopes);
    }
    let lse = if lse == T::LOWEST { T::ZERO } else { lse };
    dispatch!(simd, with::<T>([lse, expected], keeps, rows, seen));
}

/// `out[i] = scale * a[i] . b[i]`, for rows of `len`.
pub fn dots<T: Real>(simd: Simd, scale: T, factors: [&Block<T>; 2], len: usize, out: Span<T>) {
    #[inline(always)]
    fn with<V: Vector>(
        scale: V::Lane,
        [a, b]: [&Block<V::Lane>; 2],
        len: usize,
        out: Span<V::Lane>,
    ) {
        for (index, slot) in out.iter().enumerate() {
            let (a, b, mut sum) = (a.row(index, len), b.row(index, len), V::Wide::of(0.0));
            each_part::<V::Wide>(
                len,
                #[inline(always)]
                |part| sum = part.load::<V::Wide>(a).mul_add(part.load(b), sum),
            );
            slot.set(scale * sum.sum());
        }
    }
    dispatch!(simd, with::<T>(scale, factors, len, out));
}

/// For each present key `i` from `first` on, adds `scale * weights[i]` times row `i` of `from` to that of `to`.
/// Unlike a product of tiles, it never touches what is hidden.
pub fn add_rows<T: Real>(
    simd: Simd,
    (scale, weights): (T, Span<T>),
    (first, present): (usize, Option<Span<T>>),
    [from, to]: [&Block<T>; 2],
    len: usize,
) {
    #[inline(always)]
    fn with<V: Vector>(
        (scale, weights): (V::Lane, Span<V::Lane>),
        (first, present): (usize, Option<Span<V::Lane>>),
        [from, to]: [&Block<V::Lane>; 2],
        len: usize,
    ) {
        for (index, weight) in weights.iter().enumerate().skip(first) {
            if present.is_none_or(|present| present[index].get() != V::Lane::ZERO) {
                let (weight, to) = (V::splat(scale * weight.get()), to.row(index, len));
                map_vectors(
                    [from.row(index, len), to],
                    to,
                    #[inline(always)]
                    |[x, sum]: [V; 2]| x.mul_add(weight, sum),
                );
            }
        }
    }
    dispatch!(simd, with::<T>((scale, weights), (first, present), [from, to], len));
}
