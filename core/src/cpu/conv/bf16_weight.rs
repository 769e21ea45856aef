//! Reads a weight of bf16 as pairs of neighbouring source channels, with a lane for each output channel.

use std::ops::Range;

use half::bf16;

use super::correlate::Correlation;
use crate::base::{Dtype, Layout};
use crate::cpu::block::Block;
use crate::cpu::matrix::steps;
use crate::cpu::simd::bf16::{Pairs, interleave, transpose, with_pairs};
use crate::cpu::simd::{Vector, prefetch_for_now};
use crate::cpu::walk::Track;

const LANES: usize = Pairs::LANES;
/// The pairs by which the prefetches lead.
const AHEAD: usize = 8;

/// One group of a correlation's weight.
pub struct Bf16Weight {
    first: *const bf16,
    /// The numbers of source and output channels, and the elements between their kernels.
    channels: [usize; 2],
    strides: [usize; 2],
    /// The same for a kernel's rows and columns.
    taps: [usize; 2],
    tap_strides: [usize; 2],
    /// The offsets of the first taps.
    offsets: [usize; LANES],
    /// The number of first taps that all lie within one vector of the kernel's start.
    compact_taps: usize,
    /// The elements from the first one to the end of the last.
    len: usize,
}

// SAFETY: the weight is only read.
unsafe impl Sync for Bf16Weight {}

impl Bf16Weight {
    pub fn new(op: &Correlation, group: usize) -> Self {
        let Track { address, dtype, layout: Layout { shape, strides } } = op.weight;
        assert!(dtype == Dtype::Bf16 && group < op.groups && shape.count() > 0);
        let sizes = [shape[0] / op.groups, shape[1], shape[2], shape[3]];
        let axes = if op.is_transposed { [0, 1] } else { [1, 0] };
        let mut weight = Self {
            first: (address as *const bf16).wrapping_add(group * sizes[0] * strides[0]),
            channels: axes.map(|axis| sizes[axis]),
            strides: axes.map(|axis| strides[axis]),
            taps: [shape[2], shape[3]],
            tap_strides: [strides[2], strides[3]],
            offsets: [0; LANES],
            compact_taps: 0,
            len: 1 + (0..4).map(|axis| (sizes[axis] - 1) * strides[axis]).sum::<usize>(),
        };
        weight.offsets = std::array::from_fn(|tap| weight.offset(tap % weight.taps()));
        weight.compact_taps = weight.offsets.iter().take_while(|&&offset| offset < LANES).count();
        weight
    }

    pub fn taps(&self) -> usize {
        self.taps[0] * self.taps[1]
    }

    fn offset(&self, tap: usize) -> usize {
        tap / self.taps[1] * self.tap_strides[0] + tap % self.taps[1] * self.tap_strides[1]
    }

    /// Writes a row for each pair of source channels and each tap. `distances` counts the rows from one pair
    /// to the next, and from one tap to the next.
    ///
    /// # Safety
    /// The processor has the instructions of [`crate::cpu::simd::bf16`].
    pub unsafe fn fill_panel(
        &self,
        outputs: Range<usize>,
        panel: &Block<f32>,
        distances: [usize; 2],
    ) {
        let mut vectors = [Pairs::of(0.0); LANES];
        // SAFETY: the caller vouches for the instructions, and each row is a whole vector.
        unsafe {
            with_pairs!(for pair in 0..self.channels[0].div_ceil(2) {
                for lanes in steps(outputs.len(), LANES) {
                    let own = outputs.start + lanes.start..outputs.start + lanes.end;
                    for taps in steps(self.taps(), LANES) {
                        self.gather(pair, own.clone(), taps.clone(), &mut vectors);
                        for (tap, vector) in taps.zip(&vectors) {
                            let row =
                                panel.from(pair * distances[0] + tap * distances[1], lanes.start);
                            vector.store(row.row(0, LANES).as_ptr() as *mut f32);
                        }
                    }
                }
            })
        }
    }

    /// Writes a vector for each of some taps, of which there are at most as many as lanes. Lanes
    /// without an output are zero, and so is the partner of a last source channel that is alone.
    ///
    /// # Safety
    /// It runs within [`crate::cpu::simd::bf16::enter`].
    #[inline(always)]
    pub unsafe fn gather(
        &self,
        pair: usize,
        outputs: Range<usize>,
        taps: Range<usize>,
        vectors: &mut [Pairs; LANES],
    ) {
        let [to_partner, to_next] = self.strides;
        let start = 2 * pair * to_partner + outputs.start * to_next;
        let is_whole = outputs.len() == LANES && 2 * pair + 1 < self.channels[0];
        let is_compact = taps.end <= self.compact_taps;
        if !is_whole
            || !is_compact
            || start + to_partner + (LANES - 1) * to_next + 2 * LANES > self.len
        {
            return self.gather_one_by_one(pair, outputs, taps, vectors);
        }
        let mut square = [Pairs::of(0.0); LANES];
        // SAFETY: a vector of elements from each kernel on lies within the weight, as checked above.
        unsafe {
            for (lane, row) in square.iter_mut().enumerate() {
                let lower = self.first.add(start + lane * to_next);
                let upper = lower.add(to_partner);
                prefetch_for_now(lower.wrapping_add((2 * AHEAD + lane % 2) * to_partner));
                *row = interleave(Pairs::load(lower.cast()), Pairs::load(upper.cast()), 0);
            }
            square = transpose(square);
        }
        for (vector, offset) in vectors.iter_mut().zip(&self.offsets[taps]) {
            *vector = square[offset % LANES];
        }
    }

    #[inline(never)]
    fn gather_one_by_one(
        &self,
        pair: usize,
        outputs: Range<usize>,
        taps: Range<usize>,
        vectors: &mut [Pairs; LANES],
    ) {
        let [to_partner, to_next] = self.strides;
        assert!(2 * pair < self.channels[0] && outputs.end <= self.channels[1]);
        assert!(taps.end <= self.taps());
        let has_partner = 2 * pair + 1 < self.channels[0];
        for (vector, tap) in vectors.iter_mut().zip(taps) {
            let (mut lanes, start) = ([0u32; LANES], 2 * pair * to_partner + self.offset(tap));
            for (lane, output) in lanes.iter_mut().zip(outputs.clone()) {
                // SAFETY: these are elements of the weight, as asserted above.
                unsafe {
                    let lower = self.first.add(start + output * to_next).cast::<u16>();
                    let upper = if has_partner { *lower.add(to_partner) } else { 0 };
                    *lane = u32::from(*lower) | u32::from(upper) << 16;
                }
            }
            // SAFETY: a vector is exactly its lanes.
            *vector = unsafe { std::mem::transmute_copy(&lanes) };
        }
    }
}
