//! Rows of a block's channels, and the arithmetic on them that the scans share.

use std::cell::Cell;

use crate::cpu::elementwise::combine;
use crate::cpu::simd::{Simd, Span, Vector, dispatch};
use crate::ops::elementwise::BinaryOp;

/// The channels of a block.
pub const WIDTH: usize = 64;
/// The steps of a chunk, so few that a pass's tiles stay in the first-level cache.
pub const STEPS: usize = 16;

/// The channels that a narrow block lacks are loaded as 0.
pub type Row = [Cell<f32>; WIDTH];
pub type Tile<'a> = &'a [Row];
/// Sums over all steps, in f64 so that their error does not grow with the length.
pub type Total = [Cell<f64>; WIDTH];

#[inline(always)]
pub fn load<V: Vector<Lane = f32>>(row: &Row, column: usize) -> V {
    // SAFETY: the slice has the lanes.
    unsafe { V::load(row[column..][..V::LANES].as_ptr().cast()) }
}

#[inline(always)]
pub fn store<V: Vector<Lane = f32>>(row: &Row, column: usize, value: V) {
    // SAFETY: the slice has the lanes, and cells may be written through a shared reference.
    unsafe { value.store(row[column..][..V::LANES].as_ptr().cast::<f32>().cast_mut()) }
}

/// Where each vector starts that holds one of the first `width` channels.
#[inline(always)]
pub fn columns<V: Vector>(width: usize) -> impl Iterator<Item = usize> {
    (0..width.min(WIDTH).div_ceil(V::LANES)).map(|index| index * V::LANES % WIDTH)
}

pub fn clear(tile: Tile) {
    tile.as_flattened().iter().for_each(|slot| slot.set(0.0));
}

/// The two may overlap.
pub fn copy(from: Tile, to: Tile) {
    assert!(from.len() == to.len());
    // SAFETY: both have that many rows, and cells may be written through a shared reference.
    unsafe { from.as_ptr().copy_to(to.as_ptr().cast_mut(), to.len()) }
}

pub fn multiply(simd: Simd, a: Tile, b: Tile, out: Tile) {
    combine(simd, BinaryOp::Mul, a.as_flattened(), b.as_flattened(), out.as_flattened());
}

pub fn add(simd: Simd, terms: Span<f32>, sums: Span<f32>) {
    combine(simd, BinaryOp::Add, sums, terms, sums);
}

/// `sums[t] += rows[t] * factors`, for as many rows as both have.
#[inline(never)]
pub fn add_scaled(simd: Simd, rows: Tile, factors: &Row, sums: Tile) {
    #[inline(always)]
    fn with<V: Vector<Lane = f32>>(rows: Tile, factors: &Row, sums: Tile) {
        for column in columns::<V::Wide>(WIDTH) {
            let factor = load::<V::Wide>(factors, column);
            for (row, sum) in rows.iter().zip(sums) {
                store(sum, column, load::<V::Wide>(row, column).mul_add(factor, load(sum, column)));
            }
        }
    }
    dispatch!(simd, with::<f32>(rows, factors, sums));
}

/// `total += sum(a[t] * b[t])`, for as many rows as both have.
#[inline(never)]
pub fn add_products(simd: Simd, a: Tile, b: Tile, total: &Total) {
    #[inline(always)]
    fn with<V: Vector<Lane = f32>>(a: Tile, b: Tile, sums: &Row) {
        for column in columns::<V::Wide>(WIDTH) {
            let mut sum = V::Wide::of(0.0);
            for (a, b) in a.iter().zip(b) {
                sum = load::<V::Wide>(a, column).mul_add(load(b, column), sum);
            }
            store(sums, column, sum);
        }
    }
    let sums = [const { Cell::new(0.0) }; WIDTH];
    dispatch!(simd, with::<f32>(a, b, &sums));
    add_to_totals(simd, std::slice::from_ref(&sums), std::slice::from_ref(total));
}

/// Row by row.
#[inline(never)]
pub fn add_to_totals(simd: Simd, rows: Tile, totals: &[Total]) {
    simd.vectorize(
        #[inline(always)]
        move || {
            let (terms, totals) = (rows.as_flattened(), totals.as_flattened());
            for (terms, totals) in terms.as_chunks::<8>().0.iter().zip(totals.as_chunks::<8>().0) {
                let sums: [f64; 8] =
                    std::array::from_fn(|lane| totals[lane].get() + f64::from(terms[lane].get()));
                totals.iter().zip(sums).for_each(|(total, sum)| total.set(sum));
            }
        },
    );
}

pub fn any(tile: Tile, holds: impl Fn(f32) -> bool) -> bool {
    tile.as_flattened().iter().fold(false, |found, value| found | holds(value.get()))
}
