//! The two forms in which the tiles take their factors: as elements of the sums' type, or as pairs of
//! bf16 along the depth. A pair has the size of an f32, so both forms share all loops and buffers.

use super::pack::{pack, pad_last_panel};
use crate::base::Dtype;
use crate::cpu::element::Element;
use crate::cpu::matrix::{Dense, Matrix, steps};
use crate::cpu::simd::{Simd, Span, Vector, bf16, keep_rounds_apart, prefetch_bytes};
use crate::cpu::strip::Stage;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Factors {
    Plain,
    /// The sums are f32. An odd depth ends in a pair whose second half is zero.
    Bf16Pairs,
}

impl Factors {
    /// The quickest form for factors that are both stored in this dtype.
    pub fn for_dtype(simd: Simd, dtype: Dtype) -> Self {
        if dtype == Dtype::Bf16 && simd.has_bf16() { Self::Bf16Pairs } else { Self::Plain }
    }

    /// The terms of a sum that a tile adds in one step.
    pub fn per_step(self) -> usize {
        if self == Self::Plain { 1 } else { 2 }
    }

    /// The steps of a tile along this depth.
    #[inline]
    pub fn steps(self, depth: usize) -> usize {
        if self == Self::Plain { depth } else { depth.div_ceil(2) }
    }

    /// Lays a block out as [`pack`] does, with a row for each step.
    pub fn pack<T: Element>(self, block: &Matrix, width: usize, staging: Span<T>, panels: Span<T>) {
        match self {
            Self::Plain => pack(block, width, staging, panels),
            Self::Bf16Pairs => pack_pairs(block, width, as_f32(staging), as_f32(panels)),
        }
    }

    /// The rows of a left factor, if the tiles can read them where they lie.
    #[inline]
    pub fn in_place<T: Element>(self, a: &Matrix) -> Option<Dense<T>> {
        match self {
            Self::Plain => a.direct(),
            Self::Bf16Pairs => a.as_pairs()?.direct(),
        }
    }

    /// The rows of a left factor where they lie, or their copy in `buffer`.
    pub fn read<T: Element>(self, a: &Matrix, buffer: Span<T>) -> Dense<T> {
        match self {
            Self::Plain => a.read(buffer),
            Self::Bf16Pairs => read_pairs(a, as_f32(buffer)).read(buffer),
        }
    }
}

/// The step of a tile, for one of the forms.
pub trait Step {
    const TAKES_PAIRS: bool;

    /// `sums + a b`.
    ///
    /// # Safety
    /// For pairs, the caller runs within [`bf16::enter`] on its vector.
    unsafe fn add<V: Vector>(a: V, b: V, sums: V) -> V;
}

pub struct PlainStep;
pub struct PairStep;

impl Step for PlainStep {
    const TAKES_PAIRS: bool = false;

    #[inline(always)]
    unsafe fn add<V: Vector>(a: V, b: V, sums: V) -> V {
        a.mul_add(b, sums)
    }
}

impl Step for PairStep {
    const TAKES_PAIRS: bool = true;

    #[inline(always)]
    unsafe fn add<V: Vector>(a: V, b: V, sums: V) -> V {
        use std::mem::transmute_copy as cast;
        // SAFETY: the caller vouches for the instruction, and that `V` is its vector.
        unsafe { cast(&bf16::add_products(cast(&a), cast(&b), cast(&sums))) }
    }
}

/// For code that is generic in the sums' type, at a place that only f32 reaches.
pub fn as_f32<T: Element>(span: Span<'_, T>) -> Span<'_, f32> {
    assert!(T::DTYPE == Dtype::F32);
    // SAFETY: it is the same type.
    unsafe { std::slice::from_raw_parts(span.as_ptr().cast(), span.len()) }
}

/// The rows as pairs, where they lie or in the buffer.
fn read_pairs(rows: &Matrix, buffer: Span<f32>) -> Matrix {
    rows.as_pairs().unwrap_or_else(|| {
        let pairs = rows.cols.div_ceil(2);
        let copy = &buffer[..rows.rows * pairs];
        if rows.cols % 2 == 1 {
            copy.chunks(pairs).for_each(|row| row[pairs - 1].set(0.0));
        }
        bf16_matrix(rows.simd, copy, [rows.rows, rows.cols], 2 * pairs).copy_from::<f32>(rows);
        Matrix::packed(rows.simd, copy, rows.rows, pairs)
    })
}

fn bf16_matrix(simd: Simd, memory: Span<f32>, sizes: [usize; 2], pitch: usize) -> Matrix {
    assert!(sizes[1] <= pitch && sizes[0] * pitch <= 2 * memory.len());
    // SAFETY: the span holds these elements.
    unsafe { Matrix::new(simd, memory.as_ptr() as usize, Dtype::Bf16, sizes, [pitch, 1]) }
}

fn pack_pairs(block: &Matrix, width: usize, staging: Span<f32>, panels: Span<f32>) {
    let panel_len = block.rows.div_ceil(2) * width;
    if !block.runs_down() {
        return interleave(
            block,
            width,
            staging,
            &panels[..block.cols.div_ceil(width) * panel_len],
        );
    }
    // Pairs that lie together only have to be moved.
    let together = if block.transposed().as_pairs().is_some() { block.cols } else { width };
    for cols in steps(block.cols, together.max(1)) {
        let columns = read_pairs(&block.block(0..block.rows, cols.clone()).transposed(), staging);
        let panels = &panels[cols.start / width * panel_len..];
        pack(&columns.transposed(), width, Stage::new().span(), panels);
    }
}

/// Makes pairs of each two rows, and deals them out to the panels.
fn interleave(block: &Matrix, width: usize, staging: Span<f32>, panels: Span<f32>) {
    let (simd, cols, panel_len) = (block.simd, block.cols, block.rows.div_ceil(2) * width);
    pad_last_panel(cols, width, &panels[panels.len().saturating_sub(panel_len)..]);
    let stored = block.stored_as::<u16>(Dtype::Bf16);
    for rows in steps(block.rows, if stored.is_some() { block.rows.max(1) } else { 2 }) {
        let source = stored.unwrap_or_else(|| {
            let both = block.block(rows.clone(), 0..cols);
            bf16_matrix(simd, staging, [rows.len(), cols], cols).copy_from::<f32>(&both);
            Dense { first: staging.as_ptr() as *mut u16, pitch: cols }
        });
        let out = panels[rows.start / 2 * width..].as_ptr() as *mut u32;
        let (out, sizes) = (Dense { first: out, pitch: panel_len }, [rows.len(), cols]);
        simd.vectorize(
            #[inline(always)]
            // SAFETY: the source has these rows and columns, and the panels have room for their pairs.
            move || unsafe {
                // Constant widths turn the loops into a few vector instructions.
                match width {
                    6 => join_rows(source, sizes, out, 6),
                    32 => join_rows(source, sizes, out, 32),
                    64 => join_rows(source, sizes, out, 64),
                    _ => join_rows(source, sizes, out, width),
                }
            },
        );
    }
}

/// The pitch of `out` is the distance between its panels.
#[inline(always)]
unsafe fn join_rows(source: Dense<u16>, [rows, cols]: [usize; 2], out: Dense<u32>, width: usize) {
    /// The rows by which the prefetches lead.
    const AHEAD: usize = 16;
    let (whole, rest) = (cols / width, cols % width);
    for row in (0..rows.div_ceil(2)).map(|pair| 2 * pair) {
        // A last row that is alone is read twice, and its second reading is masked out.
        let (second, mask) = if row + 1 < rows { (row + 1, u32::MAX) } else { (row, 0xFFFF) };
        let [lower, upper] = [row, second].map(|row| source.from(row, 0).first);
        for first in [lower, upper] {
            prefetch_bytes(first.wrapping_add(AHEAD * source.pitch) as usize, 2 * cols);
        }
        for panel in 0..whole + usize::from(rest > 0) {
            keep_rounds_apart();
            let (col, to) = (panel * width, out.from(panel, row / 2 * width).first);
            // SAFETY: these are columns of the two rows, and a row of their panel.
            unsafe {
                let (lower, upper) = (lower.add(col), upper.add(col));
                match width {
                    _ if panel == whole => join(lower, upper, mask, to, rest),
                    // The compiler does not vectorize six elements, so two runs of four overlap.
                    6 => {
                        for start in [0, 2] {
                            join_four(lower.add(start), upper.add(start), mask, to.add(start));
                        }
                    }
                    _ => join(lower, upper, mask, to, width),
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn join_four(lower: *const u16, upper: *const u16, mask: u32, out: *mut u32) {
    // SAFETY: the caller vouches for four elements at each address. SSE2 is part of x86-64.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::*;
            let [lower, upper] = [_mm_loadl_epi64(lower.cast()), _mm_loadl_epi64(upper.cast())];
            let pairs = _mm_unpacklo_epi16(lower, upper);
            _mm_storeu_si128(out.cast(), _mm_and_si128(pairs, _mm_set1_epi32(mask as i32)));
        }
        #[cfg(not(target_arch = "x86_64"))]
        join(lower, upper, mask, out, 4);
    }
}

#[inline(always)]
unsafe fn join(lower: *const u16, upper: *const u16, mask: u32, out: *mut u32, len: usize) {
    /// As a function of slices, it tells the compiler that the pairs overlap neither row.
    #[inline(always)]
    fn of_slices(lower: &[u16], upper: &[u16], mask: u32, out: &mut [u32]) {
        for ((pair, &lower), &upper) in out.iter_mut().zip(lower).zip(upper) {
            *pair = (u32::from(lower) | u32::from(upper) << 16) & mask;
        }
    }
    // SAFETY: the caller vouches for `len` elements at each address.
    unsafe {
        let [lower, upper] = [lower, upper].map(|row| std::slice::from_raw_parts(row, len));
        of_slices(lower, upper, mask, std::slice::from_raw_parts_mut(out, len));
    }
}
