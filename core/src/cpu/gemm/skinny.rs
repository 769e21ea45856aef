//! Products with a few rows or columns, whose factors both run along the depth. Packing would cost
//! as much as the product, so each element is a dot product on the memory as it lies.

use half::{bf16, f16};

use super::tile::{Multiply, is_wide};
use super::{Batch, Product};
use crate::base::{Dtype, Result};
use crate::cpu::element::Element;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::{Real, Simd, Span, Vector, Widen, dispatch, prefetch, prefetch_for_now};
use crate::cpu::strip::Stage;
use crate::cpu::{Cpu, for_rows};

pub const MAX_FEW: usize = 4;
/// The rows of the long factor that go through the kernel together.
const GROUP: usize = 4;
/// The most rows of the long factor whose results are finished together.
const CHUNK: usize = 96;
const DEPTH_BLOCK: usize = 4096;
/// With AVX-512, rows of f16 and bf16 are prefetched this many bytes ahead. f32 is faster without that,
/// unless there are so many rows to multiply that the processor cannot run ahead by itself.
const AHEAD: usize = 1024;

/// The factors with the depth along their rows, the shorter one first.
#[inline]
pub fn factors(a: &Matrix, b: &Matrix) -> (Matrix, Matrix) {
    let (a, b) = (*a, b.transposed());
    if a.rows <= b.rows { (a, b) } else { (b, a) }
}

pub fn multiply<T: Dots>(cpu: &mut Cpu, batch: &Batch) -> Result {
    let (few, many) = factors(&batch.first.a, &batch.first.b);
    let share = many.rows.saturating_mul(batch.count()) / cpu.team.threads();
    let together = share.clamp(2 * GROUP, CHUNK).next_multiple_of(GROUP);
    let (chunks, block) = (many.rows.div_ceil(together), few.cols.min(DEPTH_BLOCK));
    let cost = few.cols.div_ceil(block) * many.rows.min(together).div_ceil(GROUP);
    for_rows::<T, 2>(
        &mut cpu.team,
        &mut cpu.workspace,
        (batch.count() * chunks, GROUP * block, cost),
        &|tasks, buffers| {
            for task in tasks {
                let product = batch.product(task / chunks);
                let (start, c) = (task % chunks * together, product.c);
                let chunk = start..many.rows.min(start + together);
                match c.rows <= c.cols {
                    true => finish_chunk(&product.block(0..c.rows, chunk), true, buffers),
                    false => finish_chunk(&product.block(chunk, 0..c.cols), false, buffers),
                }
            }
        },
    )
}

fn finish_chunk<T: Dots>(
    product: &Product,
    few_rows: bool,
    [few_buffer, many_buffer]: [Span<T>; 2],
) {
    let (a, b, c) = (product.a, product.b.transposed(), product.c);
    let (few, many, few_step, many_step) =
        if few_rows { (a, b, c.cols, 1) } else { (b, a, 1, c.cols) };
    let (mut totals, mut dots) = ([0.0; MAX_FEW * CHUNK], [[T::ZERO; CHUNK]; MAX_FEW]);
    for depth in steps(few.cols, DEPTH_BLOCK) {
        let few_dense = few.block(0..few.rows, depth.clone()).read(few_buffer);
        let many = many.block(0..many.rows, depth.clone());
        for rows in steps(many.rows, if T::stored(&many).is_some() { CHUNK } else { GROUP }) {
            let part = many.block(rows.clone(), 0..many.cols);
            let stored = T::stored(&part).unwrap_or_else(|| part.read(many_buffer).into());
            // SAFETY: both blocks have these rows of this depth.
            unsafe {
                T::dots(c.simd, few_dense, stored, [few.rows, rows.len(), depth.len()], &mut dots)
            };
            for (few_row, dots) in dots[..few.rows].iter().enumerate() {
                for (many_row, dot) in rows.clone().zip(dots) {
                    totals[few_row * few_step + many_row * many_step] += dot.to_f64();
                }
            }
        }
    }
    let stage = Stage::new();
    let sums = &stage.span()[..c.cols];
    for (row, totals) in totals.chunks(c.cols).take(c.rows).enumerate() {
        sums.iter().zip(totals).for_each(|(sum, &total)| sum.set(T::from_f64(total)));
        product.finish_row(row, sums);
    }
}

type Sums<T> = [[T; CHUNK]; MAX_FEW];

/// A float, and the ways in which the long factor may be stored for it.
pub trait Dots: Real + Multiply {
    type Rows: Copy + From<Dense<Self>>;

    /// The rows, if they can be read where they lie.
    fn stored(rows: &Matrix) -> Option<Self::Rows>;

    /// # Safety
    /// The sizes are the rows of `few` and of `many`, and their length.
    unsafe fn dots(
        simd: Simd,
        few: Dense<Self>,
        many: Self::Rows,
        sizes: [usize; 3],
        out: &mut Sums<Self>,
    );
}

#[derive(Clone, Copy)]
pub enum SingleRows {
    F32(Dense<f32>),
    F16(Dense<f16>),
    Bf16(Dense<bf16>),
}

impl From<Dense<f32>> for SingleRows {
    fn from(rows: Dense<f32>) -> Self {
        Self::F32(rows)
    }
}

impl Dots for f32 {
    type Rows = SingleRows;

    fn stored(rows: &Matrix) -> Option<SingleRows> {
        (rows.direct().map(SingleRows::F32))
            .or(rows.stored_as(Dtype::Bf16).map(SingleRows::Bf16))
            .or(rows.stored_as(Dtype::F16).map(SingleRows::F16))
    }

    unsafe fn dots(
        simd: Simd,
        few: Dense<f32>,
        many: SingleRows,
        sizes: [usize; 3],
        out: &mut Sums<f32>,
    ) {
        // SAFETY: the caller vouches for the rows.
        unsafe {
            match many {
                SingleRows::F32(many) => dispatch!(simd, dots::<f32>(few, many, sizes, out)),
                SingleRows::F16(many) => dispatch!(simd, dots::<f32>(few, many, sizes, out)),
                SingleRows::Bf16(many) => dispatch!(simd, dots::<f32>(few, many, sizes, out)),
            }
        }
    }
}

impl Dots for f64 {
    type Rows = Dense<f64>;

    fn stored(rows: &Matrix) -> Option<Dense<f64>> {
        rows.direct()
    }

    unsafe fn dots(
        simd: Simd,
        few: Dense<f64>,
        many: Dense<f64>,
        sizes: [usize; 3],
        out: &mut Sums<f64>,
    ) {
        // SAFETY: the caller vouches for the rows.
        unsafe { dispatch!(simd, dots::<f64>(few, many, sizes, out)) }
    }
}

#[inline(always)]
unsafe fn dots<V: Vector>(
    few: Dense<V::Lane>,
    many: Dense<impl Widen<V::Lane>>,
    [few_rows, many_rows, len]: [usize; 3],
    out: &mut Sums<V::Lane>,
) {
    // A group's rows lie far apart, so each continues the last group's as one long stream.
    let spacing = many_rows.div_ceil(GROUP);
    for first in 0..spacing {
        // A short group repeats the last row.
        let rows = [0, 1, 2, 3].map(|index: usize| (first + index * spacing).min(many_rows - 1));
        let many = rows.map(|row| many.from(row, 0).first.cast_const());
        // AVX-512 has the registers for all rows, so memory never waits for a second pass.
        if is_wide::<V>() && few_rows > 2 {
            let all = [0, 1, 2, 3].map(|row| few.from(row.min(few_rows - 1), 0).first.cast_const());
            // SAFETY: the caller vouches for the rows.
            let sums = unsafe { dots_of::<V, MAX_FEW, _>(all, many, len) };
            for (out, sums) in out.iter_mut().zip(sums) {
                rows.into_iter().zip(sums).for_each(|(row, sum)| out[row] = sum);
            }
            continue;
        }
        for pair in steps(few_rows, 2) {
            let [upper, lower] = [0, 1].map(|row| few.from(pair.start + row, 0).first.cast_const());
            // SAFETY: the caller vouches for the rows.
            let sums = unsafe {
                match pair.len() {
                    1 => [dots_of::<V::Wide, 1, _>([upper], many, len)[0]; 2],
                    _ => dots_of::<V, 2, _>([upper, lower], many, len),
                }
            };
            for (out, sums) in out[pair].iter_mut().zip(sums) {
                rows.into_iter().zip(sums).for_each(|(row, sum)| out[row] = sum);
            }
        }
    }
}

#[inline(always)]
unsafe fn dots_of<V: Vector, const FEW: usize, S: Widen<V::Lane>>(
    few: [*const V::Lane; FEW],
    many: [*const S; GROUP],
    len: usize,
) -> [[V::Lane; GROUP]; FEW] {
    let (mut sums, body) = ([[V::of(0.0); GROUP]; FEW], len / V::LANES * V::LANES);
    for start in (0..body).step_by(V::LANES) {
        for (index, many) in many.into_iter().enumerate() {
            // SAFETY: a whole vector from `start` lies within the rows.
            unsafe {
                if size_of::<S>() == 2 && V::LANES == 32 {
                    prefetch(many.add(start).wrapping_byte_add(AHEAD));
                }
                if FEW == MAX_FEW {
                    prefetch_for_now(many.add(start).wrapping_byte_add(AHEAD / 2));
                }
                let many = S::load::<V>(many.add(start));
                for (sums, few) in sums.iter_mut().zip(few) {
                    sums[index] = many.mul_add(V::load(few.add(start)), sums[index]);
                }
            }
        }
    }
    // The last vector reaches back into the one before, whose lanes it leaves alone.
    let overlaps = (1..len).contains(&body);
    if overlaps {
        let (start, seen) = (len - V::LANES, V::of((V::LANES - (len - body)) as f64));
        let is_seen = V::lane_numbers().less(seen);
        for (index, many) in many.into_iter().enumerate() {
            // SAFETY: the rows' last vector lies within them.
            unsafe {
                let many = S::load::<V>(many.add(start));
                for (sums, few) in sums.iter_mut().zip(few) {
                    let sum = many.mul_add(V::load(few.add(start)), sums[index]);
                    sums[index] = V::select(is_seen, sums[index], sum);
                }
            }
        }
    }
    let mut totals = [[V::Lane::ZERO; GROUP]; FEW];
    for (total, sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
        *total = sum.sum();
    }
    for position in if overlaps { len } else { body }..len {
        for (totals, few) in totals.iter_mut().zip(few) {
            for (total, many) in totals.iter_mut().zip(many) {
                // SAFETY: the position lies within the rows.
                *total = *total
                    + unsafe { V::Lane::from_stored(*many.add(position)) * *few.add(position) };
            }
        }
    }
    totals
}
