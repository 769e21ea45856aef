//! The steps that attention takes on one query's row of scores.

use crate::cpu::block::Block;
use crate::cpu::element::Element;
use crate::cpu::simd::{
    Real, Simd, Span, Vector, dispatch, each_part, map_vectors, math, max_of, sum_of,
};

/// Gives the value to the scores of the keys before `first`, and of those that are absent.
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
    scores[..first].iter().for_each(|score| score.set(T::from_f64(value)));
    if let Some(present) = present {
        dispatch!(simd, with::<T>(scores, &present[..scores.len()], value));
    }
}

/// Replaces the scores by `e^(score - base)`, and sums those.
#[inline(always)]
fn exponentiate<V: Vector>(scores: Span<V::Lane>, base: V::Lane) -> f64 {
    sum_of(
        scores.len(),
        #[inline(always)]
        |part| {
            let term = math::exp_of_negative(part.load::<V::Wide>(scores) - Vector::splat(base));
            part.store(scores, term);
            term
        },
    )
}

/// A softmax that takes its scores a block at a time.
#[derive(Clone, Copy)]
pub struct Running<T> {
    largest: T,
    sum: f64,
}

impl<T: Real> Running<T> {
    pub const EMPTY: Self = Self { largest: T::LOWEST, sum: 0.0 };

    /// Turns the scores into terms of the sum, and rescales the weighted values to match them.
    pub fn extend(&mut self, simd: Simd, scores: Span<T>, weighted: Span<T>) {
        #[inline(always)]
        fn with<V: Vector>(
            running: &mut Running<V::Lane>,
            scores: Span<V::Lane>,
            weighted: Span<V::Lane>,
        ) {
            let (before, largest) = (running.largest, max_of::<V>(scores));
            if largest > before {
                running.largest = largest;
                if before != V::Lane::LOWEST {
                    let factor = math::exp_of_negative(V::splat(before - largest));
                    running.sum *= f64::from_stored(factor.largest());
                    map_vectors(
                        [weighted],
                        weighted,
                        #[inline(always)]
                        |[x]: [V; 1]| x * factor,
                    );
                }
            }
            running.sum += exponentiate::<V>(scores, running.base());
        }
        dispatch!(simd, with::<T>(self, scores, weighted));
    }

    /// Turns scores that it has already seen into their terms again.
    pub fn repeat(&self, simd: Simd, scores: Span<T>) {
        dispatch!(simd, exponentiate::<T>(scores, self.base()));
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
    scores: Span<T>,
    slopes: Span<T>,
) {
    #[inline(always)]
    fn with<V: Vector>(
        [lse, expected]: [V::Lane; 2],
        keeps: Option<Span<V::Lane>>,
        scores: Span<V::Lane>,
        slopes: Span<V::Lane>,
    ) {
        let (lse, expected) = (V::Wide::splat(lse), V::Wide::splat(expected));
        let slopes = &slopes[..scores.len()];
        each_part::<V::Wide>(
            scores.len(),
            #[inline(always)]
            |part| {
                let weight = math::exp_of_negative(
                    (part.load::<V::Wide>(scores) - lse).capped(Vector::of(0.0)),
                );
                let keep = match keeps {
                    Some(keeps) => part.load(keeps),
                    None => V::Wide::of(1.0),
                };
                part.store(slopes, weight * part.load::<V::Wide>(slopes).mul_add(keep, -expected));
                part.store(scores, weight * keep);
            },
        );
    }
    let lse = if lse == T::LOWEST { T::ZERO } else { lse };
    dispatch!(simd, with::<T>([lse, expected], keeps, scores, slopes));
}

/// `out[i] = scale * x . rows[i]`.
pub fn dots<T: Real>(simd: Simd, scale: T, x: Span<T>, rows: &Block<T>, out: Span<T>) {
    #[inline(always)]
    fn with<V: Vector>(
        scale: V::Lane,
        x: Span<V::Lane>,
        rows: &Block<V::Lane>,
        out: Span<V::Lane>,
    ) {
        for (index, slot) in out.iter().enumerate() {
            let (row, mut sum) = (rows.row(index, x.len()), V::Wide::of(0.0));
            each_part::<V::Wide>(
                x.len(),
                #[inline(always)]
                |part| sum = part.load::<V::Wide>(x).mul_add(part.load(row), sum),
            );
            slot.set(scale * sum.sum());
        }
    }
    dispatch!(simd, with::<T>(scale, x, rows, out));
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
