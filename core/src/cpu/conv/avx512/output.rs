//! Turns sums into outputs while they are in registers.

use std::cell::Cell;

use half::bf16;

use super::PANEL;
use super::windows::Windows;
use crate::cpu::activation::activate;
use crate::cpu::conv::correlate::Correlation;
use crate::cpu::gemm::Step;
use crate::cpu::images::Images;
use crate::cpu::simd::bf16::{Pairs, round};
use crate::cpu::simd::{
    Simd, Span, Vector, load_converted, prefetch_for_now, prefetch_for_writing,
};
use crate::ops::elementwise::UnaryOp;

const LANES: usize = Pairs::LANES;

/// A panel of sums for each of some pixels.
pub type Sums<const N: usize> = [[Pairs; 2]; N];

/// What a correlation does with its sums.
#[derive(Clone, Copy)]
pub struct Output {
    simd: Simd,
    /// The bytes from an element of the output to the same one of the residual, and of the mask.
    residual: Option<usize>,
    mask: Option<usize>,
    activation: UnaryOp,
}

impl Output {
    /// Also returns the windows of the output's squares of that side. The residual and the mask must have
    /// the output's layout.
    pub fn new(simd: Simd, op: &Correlation, side: usize) -> Option<(Self, Windows)> {
        let distance = |images: Option<Images>| {
            images.map_or(Some(None), |images| op.out.distance_to(&images).map(Some))
        };
        let (residual, mask) = (distance(op.finish.residual)?, distance(op.finish.mask)?);
        let output = Self { simd, residual, mask, activation: op.finish.activation };
        Some((output, Windows::of_squares(&op.out, side)?))
    }

    /// Asks for all that [`Self::store`] touches for the pixel at that place.
    #[inline(always)]
    pub fn prefetch<S: Step>(&self, place: *mut f32) {
        for line in 0..if S::TAKES_PAIRS { 1 } else { 2 } {
            let place = place.wrapping_add(line * LANES);
            prefetch_for_writing(place);
            prefetch_for_now(place.wrapping_byte_add(self.residual.unwrap_or(0)));
            prefetch_for_now(place.wrapping_byte_add(self.mask.unwrap_or(0)));
        }
    }

    /// Finishes the sums with the panel's scales and biases, and writes them. Of pixels that share a place,
    /// the first one stays.
    ///
    /// # Safety
    /// It runs within [`crate::cpu::simd::bf16::enter`], and each place is a panel of the output.
    #[inline(always)]
    pub unsafe fn store<S: Step, const N: usize>(
        &self,
        mut sums: Sums<N>,
        places: [*mut f32; N],
        affine: Option<[Span<f32>; 2]>,
    ) {
        // Each stage is a loop of its own, short enough to be unrolled, so the sums stay in registers.
        macro_rules! each {
            (|$sum:ident, $element:ident, $lane:ident| $body:expr) => {
                for (sums, place) in sums.iter_mut().zip(places) {
                    for ($sum, $lane) in sums.iter_mut().zip([0, LANES]) {
                        let $element =
                            place.wrapping_byte_add($lane * if S::TAKES_PAIRS { 2 } else { 4 });
                        $body;
                    }
                }
            };
        }
        let zero = Pairs::of(0.0);
        // SAFETY: the residual and the mask lie as the output does, and the vectors are made of f32.
        unsafe {
            if let Some([scales, biases]) = affine {
                let [scales, biases] = [scales[..PANEL].as_ptr(), biases[..PANEL].as_ptr()];
                each!(|sum, _element, lane| *sum = sum.mul_add(
                    Pairs::load(scales.add(lane).cast()),
                    Pairs::load(biases.add(lane).cast())
                ));
            }
            if let Some(distance) = self.residual {
                each!(|sum, element, _lane| *sum =
                    *sum + load::<S>(element.wrapping_byte_add(distance)));
            }
            match self.activation {
                UnaryOp::Identity => {}
                UnaryOp::Relu => each!(|sum, _element, _lane| *sum = sum.floored(zero)),
                activation => {
                    let mut copy = sums;
                    let cells = std::slice::from_raw_parts(
                        copy.as_mut_ptr().cast::<Cell<f32>>(),
                        N * PANEL,
                    );
                    activate(self.simd, activation, cells, cells);
                    sums = copy;
                }
            }
            if let Some(distance) = self.mask {
                each!(|sum, element, _lane| {
                    let output: Pairs = load::<S>(element.wrapping_byte_add(distance));
                    *sum = Pairs::select(output.equal(zero), zero, *sum);
                });
            }
            for pixel in (0..N).rev() {
                let ([front, back], place) = (sums[pixel], places[pixel]);
                if S::TAKES_PAIRS {
                    round(front, back).store(place);
                } else {
                    front.store(place);
                    back.store(place.add(LANES));
                }
            }
        }
    }
}

/// A vector of bf16 if the factors are pairs, and otherwise of f32.
#[inline(always)]
unsafe fn load<S: Step>(first: *const f32) -> Pairs {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        if S::TAKES_PAIRS { load_converted(first.cast::<bf16>()) } else { Pairs::load(first) }
    }
}
