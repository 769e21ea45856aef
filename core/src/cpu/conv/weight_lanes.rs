//! Reads a weight as the steps of a product, with a lane for each output channel. A step is a source
//! channel of f32, or a pair of neighbouring ones of bf16.

use std::ops::Range;

use super::correlate::Correlation;
use crate::base::{Dtype, Layout};
use crate::cpu::block::Block;
use crate::cpu::gemm::{PairStep, PlainStep, Step};
use crate::cpu::matrix::steps;
use crate::cpu::simd::bf16::{Pairs, interleave, transpose, with_pairs};
use crate::cpu::simd::{Vector, prefetch_for_now};
use crate::cpu::walk::Track;

const LANES: usize = Pairs::LANES;
/// The steps by which the prefetches lead.
const AHEAD: usize = 8;

/// One group of a correlation's weight.
pub struct WeightLanes {
    first: *const u8,
    dtype: Dtype,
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
unsafe impl Sync for WeightLanes {}

impl WeightLanes {
    pub fn new(op: &Correlation, group: usize) -> Self {
        let Track { address, dtype, layout: Layout { shape, strides } } = op.weight;
        assert!(
            matches!(dtype, Dtype::F32 | Dtype::Bf16) && group < op.groups && shape.count() > 0
        );
        let sizes = [shape[0] / op.groups, shape[1], shape[2], shape[3]];
        let axes = if op.is_transposed { [0, 1] } else { [1, 0] };
        let mut weight = Self {
            first: (address + group * sizes[0] * strides[0] * dtype.size()) as *const u8,
            dtype,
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

    /// Where the kernels of an output start, if those of each output lie together.
    pub fn start_of(&self, output: usize) -> Option<*const f32> {
        let first = self.first.wrapping_add(output * self.strides[1] * self.dtype.size());
        (self.strides[1] > self.strides[0]).then_some(first.cast())
    }

    fn offset(&self, tap: usize) -> usize {
        tap / self.taps[1] * self.tap_strides[0] + tap % self.taps[1] * self.tap_strides[1]
    }

    /// Writes a row for each step and tap. `distances` counts the rows from one step to the next, and from
    /// one tap to the next.
    ///
    /// # Safety
    /// The processor has the instructions of [`crate::cpu::simd::bf16`].
    pub unsafe fn fill_panel(
        &self,
        outputs: Range<usize>,
        panel: &Block<f32>,
        distances: [usize; 2],
    ) {
        // SAFETY: the caller vouches for the instructions.
        unsafe {
            match self.dtype {
                Dtype::Bf16 => with_pairs!(self.fill::<PairStep>(outputs, panel, distances)),
                _ => with_pairs!(self.fill::<PlainStep>(outputs, panel, distances)),
            }
        }
    }

    #[inline(always)]
    unsafe fn fill<S: Step>(
        &self,
        outputs: Range<usize>,
        panel: &Block<f32>,
        distances: [usize; 2],
    ) {
        let mut vectors = [Pairs::of(0.0); LANES];
        for step in 0..self.channels[0].div_ceil(1 + usize::from(S::TAKES_PAIRS)) {
            for lanes in steps(outputs.len(), LANES) {
                let own = outputs.start + lanes.start..outputs.start + lanes.end;
                for taps in steps(self.taps(), LANES) {
                    // SAFETY: the caller vouches for the instructions, and each row is a whole vector.
                    unsafe {
                        self.gather::<S>(step, own.clone(), taps.clone(), &mut vectors);
                        for (tap, vector) in taps.zip(&vectors) {
                            let row =
                                panel.from(step * distances[0] + tap * distances[1], lanes.start);
                            vector.store(row.row(0, LANES).as_ptr() as *mut f32);
                        }
                    }
                }
            }
        }
    }

    /// Writes a vector for each of some taps, of which there are at most as many as lanes. Lanes
    /// without an output are zero, and so is the partner of a last source channel that is alone.
    ///
    /// # Safety
    /// The processor has AVX-512, and `S` takes pairs just if the weight is of bf16.
    #[inline(always)]
    pub unsafe fn gather<S: Step>(
        &self,
        step: usize,
        outputs: Range<usize>,
        taps: Range<usize>,
        vectors: &mut [Pairs; LANES],
    ) {
        let (per_step, size) = if S::TAKES_PAIRS { (2, 2) } else { (1, 4) };
        let ([to_source, to_next], source) = (self.strides, per_step * step);
        let start = source * to_source + outputs.start * to_next;
        let last = start + (per_step - 1) * to_source + (LANES - 1) * to_next;
        let is_whole = outputs.len() == LANES && source + per_step <= self.channels[0];
        if !is_whole || taps.end > self.compact_taps || last + per_step * LANES > self.len {
            return self.gather_one_by_one(source, outputs, taps, vectors);
        }
        let mut square = [Pairs::of(0.0); LANES];
        // SAFETY: a vector of elements from each kernel on lies within the weight, as checked above.
        unsafe {
            for (lane, row) in square.iter_mut().enumerate() {
                let kernel = self.first.add((start + lane * to_next) * size);
                prefetch_for_now(
                    kernel.wrapping_add((per_step * AHEAD + lane % per_step) * to_source * size),
                );
                *row = Pairs::load(kernel.cast());
                if S::TAKES_PAIRS {
                    *row = interleave(*row, Pairs::load(kernel.add(to_source * size).cast()), 0);
                }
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
        source: usize,
        outputs: Range<usize>,
        taps: Range<usize>,
        vectors: &mut [Pairs; LANES],
    ) {
        let [to_source, to_next] = self.strides;
        assert!(source < self.channels[0] && outputs.end <= self.channels[1]);
        assert!(taps.end <= self.taps());
        let (halves, has_partner) = (self.first.cast::<u16>(), source + 1 < self.channels[0]);
        for (vector, tap) in vectors.iter_mut().zip(taps) {
            let (mut lanes, start) = ([0u32; LANES], source * to_source + self.offset(tap));
            for (lane, index) in
                lanes.iter_mut().zip(outputs.clone().map(|own| start + own * to_next))
            {
                // SAFETY: these are elements of the weight, as asserted above.
                *lane = unsafe {
                    match self.dtype {
                        Dtype::F32 => *self.first.cast::<u32>().add(index),
                        _ if has_partner => {
                            u32::from(*halves.add(index))
                                | u32::from(*halves.add(index + to_source)) << 16
                        }
                        _ => u32::from(*halves.add(index)),
                    }
                };
            }
            // SAFETY: a vector is exactly its lanes.
            *vector = unsafe { std::mem::transmute_copy(&lanes) };
        }
    }
}
