//! Scales the rows of `a`, and lays them out as bands.

use super::layout::{BAND_LINE, CHUNK, LANES, Lanes, RowTerms, band_len, enter};
use crate::cpu::gemm::tile::TILE_ROWS;
use crate::cpu::matrix::Dense;
use crate::cpu::simd::{Span, Vector};

/// The signs of the excess of each pair in a chunk. They alternate, so that it stays small for factors
/// that have a mean.
const SIGNS: [f32; LANES] =
    [1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1.];

/// The largest magnitude and the sum of the magnitudes in each lane.
#[derive(Clone, Copy)]
struct Magnitudes {
    largest: Lanes,
    sum: Lanes,
}

impl Magnitudes {
    #[inline(always)]
    fn new() -> Self {
        Self { largest: Lanes::of(0.0), sum: Lanes::of(0.0) }
    }

    #[inline(always)]
    fn add(&mut self, value: Lanes) {
        let magnitude = value.abs();
        (self.largest, self.sum) = (self.largest.floored(magnitude), self.sum + magnitude);
    }

    /// The power of two to divide by, and its reciprocal. The geometric mean of the largest and the mean
    /// magnitude is a little above the root mean square, and needs no squares, which could overflow.
    #[inline(always)]
    fn size(&self, count: usize) -> [Lanes; 2] {
        let mean = (self.sum * Lanes::splat(1.0 / count as f32)).capped(self.largest);
        let size = (self.largest.sqrt() * mean.sqrt()).floored(Lanes::splat(f32::MIN_POSITIVE));
        let power = size.and(Lanes::splat(f32::INFINITY));
        let is_zero = self.sum.equal(Lanes::of(0.0));
        [Lanes::select(is_zero, Lanes::of(0.0), power), Lanes::of(1.0) / power]
    }
}

/// Writes a band from up to six rows of this depth.
///
/// # Safety
/// The rows are readable.
pub unsafe fn pack_band(source: Dense<f32>, [rows, depth]: [usize; 2], band: Span<f32>) {
    let band = band[..band_len(depth)].as_ptr() as *mut f32;
    enter(
        #[inline(always)]
        // SAFETY: the caller vouches for the rows, and the band has room for them.
        move || unsafe {
            let (whole, lines) = (depth / LANES, band.add(LANES));
            let (mut largest, mut sums, mut last) =
                ([0.0; LANES], [0.0; LANES], [Lanes::of(0.0); TILE_ROWS]);
            for row in 0..rows {
                let (from, mut magnitudes) = (source.from(row, 0).first, [Magnitudes::new(); 2]);
                let rest = std::slice::from_raw_parts(from.add(whole * LANES), depth % LANES);
                last[row] = Lanes::load_partial(rest);
                magnitudes[0].add(last[row]);
                for line in 0..whole {
                    magnitudes.swap(0, 1);
                    magnitudes[0].add(Lanes::load(from.add(line * LANES)));
                }
                let [even, odd] = magnitudes;
                largest[row] = even.largest.floored(odd.largest).largest();
                sums[row] = (even.sum + odd.sum).sum();
            }
            let all = Magnitudes {
                largest: Lanes::load(largest.as_ptr()),
                sum: Lanes::load(sums.as_ptr()),
            };
            let [sizes, scales]: [[f32; LANES]; 2] = std::mem::transmute(all.size(depth));

            let terms = &mut *band.cast::<RowTerms>();
            *terms =
                RowTerms { excess: [0.0; TILE_ROWS], size: [0.0; TILE_ROWS], infinite_rows: 0 };
            for row in 0..rows.next_multiple_of(2) {
                let (from, to) = (source.from(row, 0).first, lines.add(row * LANES));
                let is_infinite = largest[row] == f32::INFINITY;
                if row == rows || is_infinite {
                    terms.infinite_rows |= u32::from(is_infinite) << row;
                    for line in 0..depth.div_ceil(LANES) {
                        Lanes::of(0.0).store(to.add(line * BAND_LINE));
                    }
                    continue;
                }
                let (scale, mut excess) = (Lanes::splat(scales[row]), Lanes::of(0.0));
                macro_rules! scale_line {
                    ($line:expr) => {{
                        let scaled = Lanes::load(from.add($line * LANES)) * scale;
                        scaled.store(to.add($line * BAND_LINE));
                        scaled
                    }};
                }
                for chunk in 0..depth / CHUNK {
                    excess = scale_line!(3 * chunk).mul_add(scale_line!(3 * chunk + 1), excess);
                    scale_line!(3 * chunk + 2);
                }
                for line in depth / CHUNK * 3..whole {
                    scale_line!(line);
                }
                if whole * LANES < depth {
                    (last[row] * scale).store(to.add(whole * BAND_LINE));
                }
                terms.excess[row] = (excess * Lanes::load(SIGNS.as_ptr())).sum();
                terms.size[row] = sizes[row];
            }
        },
    );
}
