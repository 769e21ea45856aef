//! Products on AMX of blocks that are in cache, for kernels that do their own tiling.

use std::cell::Cell;
use std::mem::MaybeUninit;

use super::pack::{BLOCK, Form, PIECE, Side};
use crate::cpu::block::Block;
use crate::cpu::gemm::lookahead::Lookahead;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::amx::{LINE, SIDE, TilePair, Tiles};
use crate::cpu::simd::bf16::{self, Pairs};
use crate::cpu::simd::{Span, Vector};

/// The steps of a strip of the left factor that are rounded and packed at once.
const STEPS: usize = 8;
/// The cache lines that each step prefetches.
const REQUESTS: usize = 6;

#[repr(align(64))]
struct Buffer<const N: usize>(MaybeUninit<[Cell<f32>; N]>);

impl<const N: usize> Buffer<N> {
    /// It is not cleared, so each element is written before it is read.
    fn span(&mut self) -> Span<'_, f32> {
        // SAFETY: the array has that many cells.
        unsafe { std::slice::from_raw_parts(self.0.as_mut_ptr().cast(), N) }
    }
}

/// `c = alpha a b + beta c` for so many columns, where `b` is strips that lie `pitch` apart. `a` is
/// rounded to bf16. The rows of `c` are padded to whole vectors, and their padding may be overwritten.
pub fn multiply_cached(
    (alpha, a): (f32, &Matrix),
    (b, pitch, cols): (Span<f32>, usize, usize),
    (beta, c): (f32, &Block<f32>),
    lookahead: &Lookahead,
) {
    let cols = cols.next_multiple_of(LINE);
    assert!(a.simd.has_amx() && c.strides[1] == 1 && c.holds(a.rows, cols));
    let mut buffers = (
        Buffer::<{ STEPS * PIECE }>(MaybeUninit::uninit()),
        Buffer::<BLOCK>(MaybeUninit::uninit()),
    );
    let (strip, sums) = (buffers.0.span(), buffers.1.span().as_ptr() as *mut f32);
    // SAFETY: the processor has AMX, and nothing that this calls uses it.
    let (mut tiles, mut upcoming) = (unsafe { Tiles::new() }, lookahead.cursor());
    for rows in steps(a.rows, SIDE) {
        for terms in steps(a.cols, STEPS * SIDE) {
            Form::Bf16.pack(&a.block(rows.clone(), terms.clone()), Side::Left, strip);
            let (count, beta) =
                (terms.len().div_ceil(SIDE), if terms.start == 0 { beta } else { 1.0 });
            for own in steps(cols, SIDE) {
                let right = &b[own.start / SIDE * pitch + terms.start / SIDE * PIECE..];
                tiles.clear();
                for step in 0..count {
                    let [left, right] = [strip, right].map(|span| TilePair {
                        first: span[step * PIECE..][..PIECE].as_ptr().cast(),
                        is_streamed: false,
                    });
                    // SAFETY: each factor is a whole step.
                    unsafe { tiles.add_products(left, right, rows.len()) };
                    (0..REQUESTS).for_each(|_| upcoming.request());
                }
                let out = c.from(rows.start, own.start).span.as_ptr() as *mut f32;
                let (sizes, out_pitch) = ([rows.len(), own.len()], c.pitch());
                // SAFETY: the buffer is a whole block, and `c` has these rows of whole vectors.
                unsafe {
                    tiles.store(sums);
                    bf16::enter(
                        #[inline(always)]
                        move || add_sums((alpha, sums), (beta, out, out_pitch), sizes),
                    );
                }
            }
        }
    }
    lookahead.resume_at(upcoming);
}

#[inline(always)]
unsafe fn add_sums(
    (alpha, sums): (f32, *const f32),
    (beta, out, pitch): (f32, *mut f32, usize),
    [rows, cols]: [usize; 2],
) {
    for col in (0..cols).step_by(LINE) {
        for row in 0..rows {
            // SAFETY: the caller vouches for both blocks.
            unsafe {
                let place = out.add(row * pitch + col);
                let kept = if beta == 0.0 {
                    Pairs::of(0.0)
                } else {
                    Pairs::load(place) * Pairs::splat(beta)
                };
                Pairs::load(sums.add(row * SIDE + col))
                    .mul_add(Pairs::splat(alpha), kept)
                    .store(place);
            }
        }
    }
}
