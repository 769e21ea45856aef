//! Products with a few rows or columns, whose factors both run along the depth. Packing would cost
//! as much as the product, so each element is a dot product on the memory as it lies.

use super::matrix::{Dense, Matrix, steps};
use super::tile::Multiply;
use super::{Batch, Product};
use crate::base::Result;
use crate::cpu::element::Element;
use crate::cpu::simd::{Real, Span, Vector, dispatch, each_part};
use crate::cpu::strip::Stage;
use crate::cpu::{Cpu, for_rows};

const MAX_FEW: usize = 4;
/// The rows of the long factor that go through the kernel together.
const GROUP: usize = 4;
/// The rows of the long factor whose results are finished together.
const CHUNK: usize = 128;
const DEPTH_BLOCK: usize = 4096;

pub fn suits(product: &Product) -> bool {
    let (few, many) = factors(product);
    few.rows <= MAX_FEW && few.cols >= 16 && !many.runs_down()
}

/// The factors with the depth along their rows, the shorter one first.
fn factors(product: &Product) -> (Matrix, Matrix) {
    let (a, b) = (product.a, product.b.transposed());
    if a.rows <= b.rows { (a, b) } else { (b, a) }
}

pub fn multiply<T: Real + Multiply>(cpu: &mut Cpu, batch: &Batch) -> Result {
    let (few, many) = factors(&batch.first);
    let (chunks, block) = (many.rows.div_ceil(CHUNK), few.cols.min(DEPTH_BLOCK));
    let cost = few.cols.div_ceil(block) * many.rows.min(CHUNK).div_ceil(GROUP);
    for_rows::<T, 2>(
        &mut cpu.team,
        &mut cpu.workspace,
        (batch.count() * chunks, GROUP * block, cost),
        &|tasks, buffers| {
            for task in tasks {
                let product = batch.product(task / chunks);
                let (start, c) = (task % chunks * CHUNK, product.c);
                let chunk = start..many.rows.min(start + CHUNK);
                match c.rows <= c.cols {
                    true => finish_chunk(&product.block(0..c.rows, chunk), true, buffers),
                    false => finish_chunk(&product.block(chunk, 0..c.cols), false, buffers),
                }
            }
        },
    )
}

fn finish_chunk<T: Real + Multiply>(
    product: &Product,
    few_rows: bool,
    [few_buffer, many_buffer]: [Span<T>; 2],
) {
    let (a, b, c) = (product.a, product.b.transposed(), product.c);
    let (few, many, few_step, many_step) =
        if few_rows { (a, b, c.cols, 1) } else { (b, a, 1, c.cols) };
    let mut totals = [0.0; MAX_FEW * CHUNK];
    for depth in steps(few.cols, DEPTH_BLOCK) {
        let few_dense = few.block(0..few.rows, depth.clone()).read(few_buffer);
        // A group's rows lie far apart, so each continues the last group's as one long stream.
        let spacing = many.rows.div_ceil(GROUP);
        for first in 0..spacing {
            let group = (first..many.rows).step_by(spacing);
            let many_dense =
                many.block(first..many.rows, depth.clone()).every(spacing).read(many_buffer);
            for pair in steps(few.rows, 2) {
                let pair_dense = Dense {
                    first: few_dense.first.wrapping_add(pair.start * few_dense.pitch),
                    ..few_dense
                };
                let (sizes, len) = ((pair.len(), group.len()), depth.len());
                // SAFETY: both blocks have these rows of `len`.
                let sums =
                    unsafe { dispatch!(c.simd, dots::<T>(pair_dense, many_dense, sizes, len)) };
                for (few_row, sums) in pair.zip(sums) {
                    for (many_row, sum) in group.clone().zip(sums) {
                        totals[few_row * few_step + many_row * many_step] += sum.to_f64();
                    }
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

#[inline(always)]
unsafe fn dots<V: Vector>(
    few: Dense<V::Lane>,
    many: Dense<V::Lane>,
    (few_rows, many_rows): (usize, usize),
    len: usize,
) -> [[V::Lane; GROUP]; 2] {
    let row = |dense: Dense<V::Lane>, row: usize| -> Span<V::Lane> {
        // SAFETY: the caller vouches for the rows. A short group repeats its last one.
        unsafe { std::slice::from_raw_parts(dense.first.add(row * dense.pitch).cast(), len) }
    };
    let many = [0, 1, 2, 3].map(|index: usize| row(many, index.min(many_rows - 1)));
    match few_rows {
        1 => [dots_of::<V::Wide, 1>([row(few, 0)], many, len)[0]; 2],
        _ => dots_of::<V, 2>([row(few, 0), row(few, 1)], many, len),
    }
}

#[inline(always)]
fn dots_of<V: Vector, const FEW: usize>(
    few: [Span<V::Lane>; FEW],
    many: [Span<V::Lane>; GROUP],
    len: usize,
) -> [[V::Lane; GROUP]; FEW] {
    let mut sums = [[V::of(0.0); GROUP]; FEW];
    each_part::<V>(
        len,
        #[inline(always)]
        |part| {
            for (index, many) in many.into_iter().enumerate() {
                let many = part.load::<V>(&many[..len]);
                for (sums, few) in sums.iter_mut().zip(few) {
                    sums[index] = many.mul_add(part.load(&few[..len]), sums[index]);
                }
            }
        },
    );
    let mut totals = [[V::Lane::ZERO; GROUP]; FEW];
    for (total, sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
        *total = sum.sum();
    }
    totals
}
