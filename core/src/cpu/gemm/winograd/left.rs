//! Scales the rows of `a`, and lays them out as bands.

use super::layout::{AVX512, BAND_HEADER, Form, Lanes, RowTerms, with_rows};
use crate::cpu::gemm::tile::TILE_ROWS;
use crate::cpu::matrix::Dense;
use crate::cpu::simd::{Simd, Span};

const MOST_LANES: usize = AVX512.lanes;
/// The signs of the excess of each pair in a chunk. They alternate, so that it stays small for factors
/// that have a mean.
const SIGNS: [f32; MOST_LANES] =
    [1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1., 1., -1.];

/// The largest magnitude and the sum of the magnitudes in each lane.
#[derive(Clone, Copy)]
struct Magnitudes<V> {
    largest: V,
    sum: V,
}

impl<V: Lanes> Magnitudes<V> {
    #[inline(always)]
    fn new() -> Self {
        Self { largest: V::of(0.0), sum: V::of(0.0) }
    }

    #[inline(always)]
    fn add(&mut self, value: V) {
        let magnitude = value.abs();
        (self.largest, self.sum) = (self.largest.floored(magnitude), self.sum + magnitude);
    }

    /// The power of two to divide by, and its reciprocal. The geometric mean of the largest and the mean
    /// magnitude is a little above the root mean square, and needs no squares, which could overflow.
    #[inline(always)]
    fn size(&self, count: usize) -> [V; 2] {
        let mean = (self.sum * V::splat(1.0 / count as f32)).capped(self.largest);
        let size = (self.largest.sqrt() * mean.sqrt()).floored(V::splat(f32::MIN_POSITIVE));
        let power = size.and(V::splat(f32::INFINITY));
        let is_zero = self.sum.equal(V::of(0.0));
        [V::select(is_zero, V::of(0.0), power), V::of(1.0) / power]
    }
}

/// Writes a band from so many rows of this depth.
///
/// # Safety
/// The rows are readable.
pub unsafe fn pack_band(simd: Simd, source: Dense<f32>, sizes: [usize; 2], band: Span<f32>) {
    let band = band[..Form::of(simd).band_len(sizes[1])].as_ptr() as *mut f32;
    // SAFETY: the caller vouches for the rows, and the band has room for them.
    unsafe { with_rows!(simd, scale_band(source, sizes, band)) }
}

#[inline(always)]
unsafe fn scale_band<V: Lanes, const VECTORS: usize>(
    source: Dense<f32>,
    [rows, depth]: [usize; 2],
    band: *mut f32,
) {
    // SAFETY: the caller vouches for the rows and the band.
    unsafe {
        let (whole, lines) = (depth / V::LANES, band.add(BAND_HEADER));
        let (mut largest, mut sums, mut last) =
            ([0.0; MOST_LANES], [0.0; MOST_LANES], [V::of(0.0); TILE_ROWS]);
        for row in 0..rows {
            let (from, mut magnitudes) = (source.from(row, 0).first, [Magnitudes::new(); 2]);
            let rest = std::slice::from_raw_parts(from.add(whole * V::LANES), depth % V::LANES);
            last[row] = V::load_partial(rest);
            magnitudes[0].add(last[row]);
            for line in 0..whole {
                magnitudes.swap(0, 1);
                magnitudes[0].add(V::load(from.add(line * V::LANES)));
            }
            let [even, odd] = magnitudes;
            largest[row] = even.largest.floored(odd.largest).largest();
            sums[row] = (even.sum + odd.sum).sum();
        }
        let all = Magnitudes { largest: V::load(largest.as_ptr()), sum: V::load(sums.as_ptr()) };
        let [sizes, scales] = all.size(depth);
        let (sizes, scales) = (lanes_of(sizes), lanes_of(scales));

        let terms = &mut *band.cast::<RowTerms>();
        *terms = RowTerms::default();
        // The tiles of AVX2 take all rows of a band, and the others an even number.
        let padded = if V::IS_AVX2 { V::FORM.band_rows } else { rows.next_multiple_of(2) };
        for row in 0..padded {
            let (from, to) = (source.from(row, 0).first, lines.add(row * V::LANES));
            let is_infinite = largest[row] == f32::INFINITY;
            if row >= rows || is_infinite {
                terms.infinite_rows |= u32::from(is_infinite) << row;
                for line in 0..depth.div_ceil(V::LANES) {
                    V::of(0.0).store(to.add(line * V::FORM.band_line()));
                }
                continue;
            }
            let (scale, mut excess) = (V::splat(scales[row]), [V::of(0.0); 4]);
            macro_rules! scale_line {
                ($line:expr) => {{
                    let scaled = V::load(from.add($line * V::LANES)) * scale;
                    scaled.store(to.add($line * V::FORM.band_line()));
                    scaled
                }};
            }
            let (chunks, chunk_lines) = (depth / V::FORM.chunk, V::FORM.chunk / V::LANES);
            for first in (0..chunks).map(|chunk| chunk * chunk_lines) {
                if V::IS_AVX2 {
                    for (line, excess) in excess.iter_mut().enumerate() {
                        let scaled = scale_line!(first + line);
                        *excess = scaled.mul_add(swap_neighbours(scaled), *excess);
                    }
                } else {
                    excess[0] = scale_line!(first).mul_add(scale_line!(first + 1), excess[0]);
                    scale_line!(first + 2);
                }
            }
            for line in chunks * chunk_lines..whole {
                scale_line!(line);
            }
            if whole * V::LANES < depth {
                (last[row] * scale).store(to.add(whole * V::FORM.band_line()));
            }
            terms.excess[row] = if V::IS_AVX2 {
                let own = lanes_of((excess[0] + excess[1]) + (excess[2] + excess[3]));
                [own[0] - own[4], own[2] - own[6]]
            } else {
                [(excess[0] * V::load(SIGNS.as_ptr())).sum(); 2]
            };
            terms.size[row] = sizes[row];
        }
    }
}

#[inline(always)]
fn lanes_of<V: Lanes>(vector: V) -> [f32; MOST_LANES] {
    let mut lanes = [0.0; MOST_LANES];
    // SAFETY: no vector has more lanes.
    unsafe { vector.store(lanes.as_mut_ptr()) };
    lanes
}

#[inline(always)]
fn swap_neighbours<V: Lanes>(vector: V) -> V {
    let lanes = lanes_of(vector);
    let swapped: [f32; MOST_LANES] = std::array::from_fn(|lane| lanes[lane ^ 1]);
    // SAFETY: no vector has more lanes.
    unsafe { V::load(swapped.as_ptr()) }
}
