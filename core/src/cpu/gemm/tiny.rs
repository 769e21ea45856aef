//! One row of f32 through a small dense layer, as when an agent acts. Planning the product would take
//! longer than the product.

use super::Product;
use crate::cpu::matrix::{Dense, Matrix};
use crate::cpu::simd::{Span, Vector, dispatch, each_part, sums_of_four};
use crate::cpu::strip::{STAGE, Stage};

/// So many weights fit the first-level cache, and are not worth a second thread.
const TINY_WEIGHTS: usize = 8 << 10;
const GROUP: usize = 4;

#[inline]
pub fn suits(a: &Matrix, b: &Matrix) -> bool {
    a.rows == 1
        && b.cols <= STAGE
        && (1..=TINY_WEIGHTS / b.cols).contains(&a.cols)
        && a.direct::<f32>().and(b.transposed().direct::<f32>()).is_some()
}

pub fn multiply(product: &Product) {
    let Product { a, b, c, .. } = product;
    let (row, stage) = (a.row(0), Stage::new());
    let (x, weights) =
        row.direct().zip(b.transposed().direct()).expect("this path is chosen for rows of f32");
    let sums = &stage.span()[..c.cols];
    // SAFETY: `b` has a column as long as `x` for each sum.
    unsafe { dispatch!(c.simd, dots::<f32>(x, weights, sums)) };
    product.finish_row(0, sums);
}

#[inline(always)]
unsafe fn dots<V: Vector<Lane = f32>>(x: Span<f32>, weights: Dense<f32>, sums: Span<f32>) {
    for (group, sums) in sums.chunks(GROUP).enumerate() {
        // A short group repeats its last row.
        let rows = [0, 1, 2, 3].map(|row: usize| -> Span<f32> {
            let first = weights.from(group * GROUP + row.min(sums.len() - 1), 0).first;
            // SAFETY: the caller vouches for the row.
            unsafe { std::slice::from_raw_parts(first.cast(), x.len()) }
        });
        let mut totals = [V::of(0.0); GROUP];
        each_part::<V>(
            x.len(),
            #[inline(always)]
            |part| {
                let x = part.load::<V>(x);
                for (total, row) in totals.iter_mut().zip(rows) {
                    *total = x.mul_add(part.load(row), *total);
                }
            },
        );
        for (sum, total) in sums.iter().zip(sums_of_four(totals)) {
            sum.set(total);
        }
    }
}
