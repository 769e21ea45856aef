//! Converts rows between bf16 and f32. Most kernels stage bf16 through these two loops, so they are
//! usually the ones that wait for memory, and they prefetch it.

use half::bf16;

use super::element::Stored;
use super::matrix::Dense;
use super::simd::{
    Simd, Vector, dispatch, keep_rounds_apart, load_converted, prefetch_for_now,
    prefetch_for_writing, store_as_bf16,
};

/// The elements of bf16 in a cache line.
const LINE: usize = 32;
/// Memory is requested about so many elements before it is needed.
const AHEAD: usize = 1024;
/// A single row of this length is probably a piece of a longer run.
const LONG_ROW: usize = 512;

/// Converts bf16 to f32, which is exact.
///
/// # Safety
/// Both blocks have these rows and columns, and do not overlap.
pub unsafe fn widen(simd: Simd, from: Dense<bf16>, to: Dense<f32>, sizes: [usize; 2]) {
    // SAFETY: the caller vouches for both blocks.
    unsafe { dispatch!(simd, widen_rows::<f32>(from, to, sizes)) }
}

/// Rounds to the nearest bf16.
///
/// # Safety
/// Both blocks have these rows and columns, and do not overlap.
pub unsafe fn round(simd: Simd, from: Dense<f32>, to: Dense<bf16>, sizes: [usize; 2]) {
    // SAFETY: the caller vouches for both blocks.
    unsafe { dispatch!(simd, round_rows::<f32>(from, to, sizes)) }
}

/// The distance from an element to the one that is prefetched while it is converted.
#[inline(always)]
fn distance_ahead([rows, cols]: [usize; 2], pitch: usize) -> usize {
    match rows {
        1 if cols < LONG_ROW => 0,
        1 => AHEAD,
        _ => AHEAD.div_ceil(cols.max(1)).wrapping_mul(pitch),
    }
}

#[inline(always)]
unsafe fn widen_rows<V: Vector<Lane = f32>>(from: Dense<bf16>, to: Dense<f32>, sizes: [usize; 2]) {
    let ([rows, cols], ahead) = (sizes, distance_ahead(sizes, from.pitch));
    for row in 0..rows {
        let (from, to) = (from.from(row, 0).first, to.from(row, 0).first);
        // SAFETY: all columns are within the row.
        unsafe {
            each_vector::<V>(
                cols,
                #[inline(always)]
                |col| prefetch_for_now(from.wrapping_add(col).wrapping_add(ahead)),
                #[inline(always)]
                |col| load_converted::<V, bf16>(from.add(col)).store(to.add(col)),
                #[inline(always)]
                |col| *to.add(col) = Stored::to_f32(*from.add(col)),
            );
        }
    }
}

#[inline(always)]
unsafe fn round_rows<V: Vector<Lane = f32>>(from: Dense<f32>, to: Dense<bf16>, sizes: [usize; 2]) {
    let ([rows, cols], ahead) = (sizes, distance_ahead(sizes, to.pitch));
    // Prefetching stops at the block's end, because another thread may be writing the memory after it.
    let last = to.from(rows.saturating_sub(1), cols.saturating_sub(1)).first;
    for row in 0..rows {
        let (from, to) = (from.from(row, 0).first, to.from(row, 0).first);
        // SAFETY: all columns are within the row.
        unsafe {
            each_vector::<V>(
                cols,
                #[inline(always)]
                |col| prefetch_for_writing(to.wrapping_add(col).wrapping_add(ahead).min(last)),
                #[inline(always)]
                |col| store_as_bf16(V::load(from.add(col)), to.add(col)),
                #[inline(always)]
                |col| *to.add(col) = bf16::from_f32(*from.add(col)),
            );
        }
    }
}

/// Visits the first column of each cache line and of each vector. The last vector may overlap the one
/// before it, and only a row that is shorter than a vector is visited by elements.
#[inline(always)]
fn each_vector<V: Vector>(
    cols: usize,
    line: impl Fn(usize),
    vector: impl Fn(usize),
    element: impl Fn(usize),
) {
    for start in (0..cols / LINE).map(|index| index * LINE) {
        keep_rounds_apart();
        line(start);
        for index in 0..LINE / V::LANES {
            vector(start + index * V::LANES);
        }
    }
    let mut col = cols / LINE * LINE;
    while col < cols {
        keep_rounds_apart();
        if cols < V::LANES {
            element(col);
            col += 1;
        } else {
            vector(col.min(cols - V::LANES));
            col += V::LANES;
        }
    }
}
