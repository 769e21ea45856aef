//! `a` to the power of `b`, with the special cases of C's `pow`.

use super::simd::{Simd, Span, Vector, dispatch, map_chunks, map_vectors, math};
use super::strip::{Stage, Strip};
use crate::base::Dtype;

/// The work for one element, where an addition costs 1.
pub const COST: usize = 16;

/// The error of `exp(b ln a)` grows with the exponent. For narrow floats, computing in f64 hides
/// that; f64 itself has nothing wider, and goes element by element.
pub fn raise(simd: Simd, dtype: Dtype, a: &Strip, b: &Strip, out: &Strip) {
    let (first, second) = (Stage::<f64>::new(), Stage::new());
    let (b, results) = (b.read(second.span()), out.target(first.span()));
    let a = a.read(first.span());
    if dtype == Dtype::F64 {
        map_chunks(a, b, results, libm::pow);
    } else {
        dispatch!(simd, raise_narrow::<f64>(a, b, results));
    }
    out.commit(results);
}

#[inline(always)]
fn raise_narrow<V: Vector>(a: Span<V::Lane>, b: Span<V::Lane>, out: Span<V::Lane>) {
    // Every f32 beyond this is an even integer.
    const EVEN: f64 = (1u64 << 25) as f64;
    map_vectors(
        [a, b],
        out,
        #[inline(always)]
        |[a, b]: [V; 2]| {
            let (zero, one, nan) = (V::of(0.0), V::of(1.0), V::of(f64::NAN));
            let exponent = V::select(a.abs().equal(one), zero, b * math::ln(a.abs()));
            let magnitude = V::select(b.equal(zero), one, math::exp(exponent));
            let b = b.floored(V::of(-EVEN)).capped(V::of(EVEN));
            let is_whole = math::round_product(b, 1.0).equal(b);
            let is_even = (math::round_product(b, 0.5) * V::of(2.0)).equal(b);
            let of_whole = V::select(is_even, magnitude, magnitude.with_sign_of(a));
            let finite_a = V::select(a.abs().less(V::of(f64::INFINITY)), a, zero);
            V::select(is_whole, of_whole, V::select(finite_a.less(zero), nan, magnitude))
        },
    );
}
