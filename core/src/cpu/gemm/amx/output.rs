//! Turns blocks of sums into results.

use std::ops::Range;

use super::pack::{BLOCK, load_floats, store_floats};
use crate::base::Dtype;
use crate::cpu::activation::{activate, derive};
use crate::cpu::pixel_rows::PixelRows;
use crate::cpu::simd::amx::{LINE, SIDE, interleave, load_halves, store_halves};
use crate::cpu::simd::bf16::{self, Pairs};
use crate::cpu::simd::{Span, Vector, prefetch};
use crate::cpu::strip::{Stage, Strip};
use crate::ops::elementwise::{Derivative, UnaryOp};

/// What follows the sums' scale, bias and addend.
#[derive(Clone, Copy)]
pub enum Last<'a> {
    /// An activation, and perhaps a place for its inputs.
    Activate(UnaryOp, Option<PixelRows>),
    /// Multiplication by an activation's derivative, and the values that were saved for it.
    Derive(&'a Derivative, PixelRows),
}

/// `out = last(alpha * scale * sums + bias + beta * addend)`, with a scale and a bias for each column.
/// All matrices have the same sizes.
#[derive(Clone, Copy)]
pub struct Output<'a> {
    pub alpha: f32,
    pub scale: Option<Strip>,
    pub bias: Option<Strip>,
    pub addend: Option<(f32, PixelRows)>,
    pub last: Last<'a>,
    pub out: PixelRows,
}

/// A complete block of sums.
pub struct Sums<'a> {
    pub rows: Range<usize>,
    pub cols: Range<usize>,
    pub values: Span<'a, f32>,
    /// The factors and the biases of these columns, as [`Output::load_affine`] writes them.
    pub affine: [Span<'a, f32>; 2],
}

impl Output<'_> {
    pub fn plain(out: PixelRows) -> Self {
        let last = Last::Activate(UnaryOp::Identity, None);
        Self { alpha: 1.0, scale: None, bias: None, addend: None, last, out }
    }

    /// Writes the factors and the biases of some columns, and pads them to whole blocks.
    pub fn load_affine(&self, cols: Range<usize>, buffers: [Span<f32>; 2]) {
        let [scales, biases] = buffers.map(|own| &own[..cols.len().next_multiple_of(SIDE)]);
        for (vector, absent, buffer) in [(self.scale, 1.0, scales), (self.bias, -0.0, biases)] {
            buffer.iter().for_each(|slot| slot.set(absent));
            vector.iter().for_each(|own| own.slice(cols.clone()).load_into(&buffer[..cols.len()]));
        }
        scales.iter().for_each(|scale| scale.set(self.alpha * scale.get()));
    }

    /// Writes a block's results, and prefetches the memory of the block at the row and column `next`.
    #[inline(never)]
    pub fn finish(&self, sums: &Sums, next: [usize; 2]) {
        let (rows, cols) = (&sums.rows, &sums.cols);
        assert!(self.out.simd.has_amx() && rows.end <= self.out.rows && cols.end <= self.out.cols);
        assert!(rows.len().max(cols.len()) <= SIDE && sums.values.len() == BLOCK);
        // SAFETY: the processor has the instructions, and the block lies within all matrices.
        unsafe {
            bf16::enter(
                #[inline(always)]
                || self.finish_block(sums, next),
            );
        }
    }

    #[inline(always)]
    unsafe fn finish_block(&self, sums: &Sums, next: [usize; 2]) {
        let (rows, stage) = (sums.rows.len(), Stage::<f32>::new());
        let (values, staged) = (&sums.values[..rows * SIDE], &stage.span()[..rows * SIDE]);
        let (own, out) = (Place::of_buffer(values), Place::of(&self.out, sums, next));
        let (is_complete, rectifies) = match self.last {
            Last::Activate(op @ (UnaryOp::Identity | UnaryOp::Relu), None) if out.is_some() => {
                (true, op == UnaryOp::Relu)
            }
            _ => (false, false),
        };
        let target = out.filter(|_| is_complete).unwrap_or(own);
        // SAFETY: each place has the block's rows.
        unsafe {
            let mut addend = None;
            if let Some((beta, matrix)) = &self.addend {
                let place =
                    Place::of(matrix, sums, next).unwrap_or_else(|| gather(matrix, sums, staged));
                addend = Some((Pairs::splat(*beta), place));
            }
            let scales = load_floats(sums.affine[0][..SIDE].as_ptr().cast(), SIDE);
            let biases = load_floats(sums.affine[1][..SIDE].as_ptr().cast(), SIDE);
            for row in 0..rows {
                let mut results = load_floats(values.as_ptr().add(row * SIDE).cast(), SIDE);
                for half in 0..2 {
                    results[half] = results[half].mul_add(scales[half], biases[half]);
                }
                if let Some((beta, place)) = addend {
                    let terms = place.load(row);
                    for half in 0..2 {
                        results[half] = terms[half].mul_add(beta, results[half]);
                    }
                }
                for result in results.iter_mut().filter(|_| rectifies) {
                    *result = result.floored(Pairs::of(0.0));
                }
                target.store(row, results);
            }
            match &self.last {
                _ if is_complete => return,
                Last::Activate(op, inputs) => {
                    if let Some(inputs) = inputs {
                        write(inputs, sums, next);
                    }
                    activate(self.out.simd, *op, values, values);
                }
                Last::Derive(derivative, saved) => {
                    match Place::of(saved, sums, next) {
                        Some(place) => Place::of_buffer(staged).copy_from(place, rows),
                        None => _ = gather(saved, sums, staged),
                    }
                    derive(self.out.simd, derivative, staged, values, values);
                }
            }
            write(&self.out, sums, next);
        }
    }
}

/// Writes the block's values as they are.
#[inline(always)]
unsafe fn write(matrix: &PixelRows, sums: &Sums, next: [usize; 2]) {
    match Place::of(matrix, sums, next) {
        // SAFETY: both places have the block's rows, and the caller runs within `enter`.
        Some(place) => unsafe { place.copy_from(Place::of_buffer(sums.values), sums.rows.len()) },
        None => scatter(matrix, sums),
    }
}

fn scatter(matrix: &PixelRows, sums: &Sums) {
    for (row, values) in sums.rows.clone().zip(sums.values.chunks(SIDE)) {
        matrix.row(row).slice(sums.cols.clone()).store_from(&values[..sums.cols.len()]);
    }
}

/// Copies the block's part of a matrix into a buffer.
fn gather(matrix: &PixelRows, sums: &Sums, buffer: Span<f32>) -> Place {
    for (row, values) in sums.rows.clone().zip(buffer.chunks(SIDE)) {
        let (own, padding) = values.split_at(sums.cols.len());
        matrix.row(row).slice(sums.cols.clone()).load_into(own);
        padding.iter().for_each(|slot| slot.set(0.0));
    }
    Place::of_buffer(buffer)
}

/// A block's part of a matrix whose rows are contiguous and evenly spaced. Distances are in bytes.
#[derive(Clone, Copy)]
struct Place {
    first: *mut u8,
    pitch: usize,
    cols: usize,
    is_bf16: bool,
    /// From here to the next block, which is prefetched row by row.
    ahead: usize,
}

impl Place {
    #[inline(always)]
    fn of(matrix: &PixelRows, sums: &Sums, [next_row, next_col]: [usize; 2]) -> Option<Self> {
        let pitch = matrix.pitch().filter(|_| matches!(matrix.dtype, Dtype::Bf16 | Dtype::F32))?;
        let first = matrix.address(sums.rows.start, sums.cols.start);
        let (is_bf16, ahead) =
            (matrix.dtype == Dtype::Bf16, matrix.address(next_row, next_col).wrapping_sub(first));
        Some(Self { first: first as *mut u8, pitch, cols: sums.cols.len(), is_bf16, ahead })
    }

    #[inline(always)]
    fn of_buffer(span: Span<f32>) -> Self {
        Self {
            first: span.as_ptr() as *mut u8,
            pitch: 4 * SIDE,
            cols: SIDE,
            is_bf16: false,
            ahead: 0,
        }
    }

    #[inline(always)]
    fn visit(&self, row: usize) -> *mut u8 {
        let address = self.first.wrapping_add(row * self.pitch);
        prefetch(address.wrapping_add(self.ahead));
        if !self.is_bf16 {
            prefetch(address.wrapping_add(self.ahead).wrapping_add(4 * LINE));
        }
        address
    }

    #[inline(always)]
    unsafe fn load(&self, row: usize) -> [Pairs; 2] {
        // SAFETY: the caller vouches for the row.
        unsafe {
            match self.is_bf16 {
                true => interleave(Pairs::of(0.0), load_halves(self.visit(row).cast(), self.cols)),
                false => load_floats(self.visit(row).cast(), self.cols),
            }
        }
    }

    #[inline(always)]
    unsafe fn store(&self, row: usize, [front, back]: [Pairs; 2]) {
        // SAFETY: the caller vouches for the row.
        unsafe {
            match self.is_bf16 {
                true => store_halves(bf16::round(front, back), self.visit(row).cast(), self.cols),
                false => store_floats([front, back], self.visit(row).cast(), self.cols),
            }
        }
    }

    #[inline(always)]
    unsafe fn copy_from(self, source: Self, rows: usize) {
        for row in 0..rows {
            // SAFETY: the caller vouches for the rows.
            unsafe { self.store(row, source.load(row)) };
        }
    }
}
