//! The innermost kernel: a few rows of the left factor times one panel of the right one.

use std::ops::Range;

use super::PANEL;
use crate::cpu::gemm::Step;
use crate::cpu::matrix::Dense;
use crate::cpu::simd::Vector;
use crate::cpu::simd::bf16::Pairs;

/// The most rows of a tile. Unlike six, they divide the usual numbers of channels.
pub const ROWS: usize = 8;
/// A tile with fewer rows would wait on its own sums, so it is no quicker.
pub const LEAST_ROWS: usize = 6;
/// The steps that [`Tile::advance`] takes.
pub const STEPS: usize = 4;

/// Cuts the rows into as few bands as possible, which share the rows that are missing.
#[inline(always)]
pub fn bands(rows: usize) -> impl Iterator<Item = Range<usize>> {
    let count = rows.div_ceil(ROWS);
    let (least, longer) = (rows / count.max(1), rows % count.max(1));
    let start = move |band: usize| band * least + band.min(longer);
    (0..count).map(move |band| start(band)..start(band + 1))
}

/// The sums of `N` rows. All its functions must run within [`crate::cpu::simd::bf16::enter`].
pub struct Tile<const N: usize>([[Pairs; 2]; N]);

impl<const N: usize> Tile<N> {
    #[inline(always)]
    pub fn new() -> Self {
        Self([[Pairs::of(0.0); 2]; N])
    }

    /// Adds [`STEPS`] products. `a` gives the left factor's element for a row and a step.
    ///
    /// # Safety
    /// Both factors have that many steps.
    #[inline(always)]
    pub unsafe fn advance<S: Step>(
        &mut self,
        a: impl Fn(usize, usize) -> *const f32,
        b: *const f32,
    ) {
        for step in 0..STEPS {
            // SAFETY: the caller vouches for the factors and for the instruction.
            unsafe {
                let b = b.add(step * PANEL);
                let vectors = [Pairs::load(b), Pairs::load(b.add(Pairs::LANES))];
                for (row, sums) in self.0.iter_mut().enumerate() {
                    let factor = Pairs::splat(a(row, step).read());
                    for (sum, vector) in sums.iter_mut().zip(vectors) {
                        *sum = S::add(factor, vector, *sum);
                    }
                }
            }
        }
    }

    #[inline(always)]
    pub fn sums(self) -> [[Pairs; 2]; N] {
        self.0
    }

    /// Writes the sums, or adds them to what is there.
    ///
    /// # Safety
    /// `out` has `N` rows of a panel's columns.
    #[inline(always)]
    pub unsafe fn store(self, out: Dense<f32>, adds: bool) {
        for (row, sums) in self.0.into_iter().enumerate() {
            for (half, sum) in sums.into_iter().enumerate() {
                let place = out.from(row, half * Pairs::LANES).first;
                // SAFETY: the caller vouches for the rows.
                unsafe { if adds { sum + Pairs::load(place) } else { sum }.store(place) };
            }
        }
    }
}
