//! The transforms of F(2 x 2, 3 x 3) on pairs of bf16. They compute in f32, and round only their results.
//! All must run within [`crate::cpu::simd::bf16::enter`].

use crate::cpu::conv::winograd::{Lines, Small, both_ways, inlined};
use crate::cpu::simd::Vector;
use crate::cpu::simd::bf16::{Pairs, halves, join};

/// Both halves of the pairs in a row of pixels.
type Row<const N: usize> = [[Pairs; N]; 2];

#[inline(always)]
fn row<const N: usize>(index: usize, load: &impl Fn(usize) -> Pairs) -> Row<N> {
    let [mut lower, mut upper] = [[Pairs::of(0.0); N]; 2];
    for (col, (lower, upper)) in lower.iter_mut().zip(&mut upper).enumerate() {
        [*lower, *upper] = halves(load(index * N + col));
    }
    [lower, upper]
}

/// `a + b` or `a - b`.
#[inline(always)]
fn combined<const N: usize>(mut a: Row<N>, adds: bool, b: Row<N>) -> Row<N> {
    for (a, &b) in a.as_flattened_mut().iter_mut().zip(b.as_flattened()) {
        *a = if adds { *a + b } else { *a - b };
    }
    a
}

/// Transforms a row that has been transformed down its columns, and writes its four planes.
#[inline(always)]
unsafe fn store_row<const N: usize>(
    [lower, upper]: Row<N>,
    line: impl Fn([Pairs; N]) -> [Pairs; 4],
    store: &impl Fn(usize, Pairs),
    index: usize,
) {
    let (lower, upper) = (line(lower), line(upper));
    for col in 0..4 {
        // SAFETY: the caller vouches for the instructions.
        store(4 * index + col, unsafe { join(lower[col], upper[col]) });
    }
}

/// Transforms 4 x 4 inputs, row by row so that they fit the registers. `store` gets each plane's vector.
///
/// # Safety
/// It runs within [`crate::cpu::simd::bf16::enter`].
#[inline(always)]
pub unsafe fn input(load: impl Fn(usize) -> Pairs, store: impl Fn(usize, Pairs)) {
    let (line, second, third) = (inlined!(Small::input), row(1, &load), row(2, &load));
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        store_row(combined(row(0, &load), false, third), line, &store, 0);
        store_row(combined(second, true, third), line, &store, 1);
        store_row(combined(third, false, second), line, &store, 2);
        store_row(combined(second, false, row(3, &load)), line, &store, 3);
    }
}

/// Transforms the 3 x 3 taps of a kernel.
///
/// # Safety
/// As for [`input`].
#[inline(always)]
pub unsafe fn weight(load: impl Fn(usize) -> Pairs, store: impl Fn(usize, Pairs)) {
    let (line, [first, last]) = (inlined!(Small::weight), [row(0, &load), row(2, &load)]);
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        store_row(first, line, &store, 0);
        store_row(last, line, &store, 3);
        let (ends, middle) = (combined(first, true, last), row(1, &load));
        for index in [1, 2] {
            let mut sums = combined(ends, index == 1, middle);
            for sum in sums.as_flattened_mut() {
                *sum = *sum * Pairs::of(0.5);
            }
            store_row(sums, line, &store, index);
        }
    }
}

/// Transforms the gradients of 2 x 2 outputs. The last row and column have the opposite of their usual
/// sign, which [`weight_gradient`] makes up for.
///
/// # Safety
/// As for [`input`].
#[inline(always)]
pub unsafe fn output_gradient(load: impl Fn(usize) -> Pairs, store: impl Fn(usize, Pairs)) {
    #[inline(always)]
    fn line([a, b]: [Pairs; 2]) -> [Pairs; 4] {
        [a, a + b, a - b, b]
    }
    let (first, second) = (row(0, &load), row(1, &load));
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        store_row(first, inlined!(line), &store, 0);
        store_row(combined(first, true, second), inlined!(line), &store, 1);
        store_row(combined(first, false, second), inlined!(line), &store, 2);
        store_row(second, inlined!(line), &store, 3);
    }
}

/// Turns the sums of the sixteen planes into the gradients of the nine taps.
#[inline(always)]
pub fn weight_gradient(load: impl Fn(usize) -> Pairs, taps: &mut [Pairs]) {
    both_ways(
        #[inline(always)]
        |row, col| load(4 * row + col),
        #[inline(always)]
        |[a, b, c, d]: [Pairs; 4]| {
            let (sum, gap) = ((b + c) * Pairs::of(0.5), (b - c) * Pairs::of(0.5));
            [a + sum, gap, sum - d]
        },
        #[inline(always)]
        |row, col, value| taps[3 * row + col] = value,
    );
}
