//! Chooses a product's path and the order of its sums. The choice follows from the shapes, strides and
//! types alone, so the number of threads changes no bit of a result.

use std::ops::Range;

use super::factors::Factors;
use super::grid::share;
use super::skinny;
use super::tile::{TILE_ROWS, Tiling};
use crate::cpu::matrix::Matrix;
use crate::cpu::strip::STAGE;

/// So many weights fit the first-level cache, and are not worth a second thread.
const TINY_WEIGHTS: usize = 8 << 10;
/// A shorter dot product would spend its time on adding up its lanes.
pub const SKINNY_DEPTH: usize = 16;

/// The bytes of a row of `a` in one block of the depth, where `a` is packed, and beside a narrow `b`.
const PACKED_DEPTH_BYTES: usize = 1024;
const NARROW_DEPTH_BYTES: usize = 4096;
/// Few rows read `b` where it lies, and only so many of its rows can stream at once.
const STREAMED_DEPTH: usize = 16;
/// The least multiplications of a part of their depth, and the most sums of all parts together.
const STREAMED_PART: usize = 192 << 10;
const STREAMED_SUMS: usize = 4 << 20;

/// From so many columns on, packing `a` pays.
const WIDE_COLS: usize = 384;
/// A shallower product waits for its stores, which are quickest along the rows.
const WIDE_DEPTH: usize = 48;
/// The most panels that the rows of a turned product fill.
const TURNED_PANELS: usize = 4;
/// A smaller `b` stays in cache, where packing it costs less than lanes that are left empty.
const TURNED_ELEMENTS: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Path {
    /// One row of f32 through a small dense layer, on the calling thread.
    Tiny,
    /// Dot products on the memory as it lies.
    Skinny,
    /// Tiles over packed blocks.
    Blocked {
        /// Whether this computes `c' = b' a'`. A `b` that runs along the depth is then read where it
        /// lies, and only the few rows of `a` and of `c` are transposed.
        is_transposed: bool,
        depth: Depth,
    },
}

/// The factor whose packed block stays in the second-level cache while the other one passes by.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Resident {
    /// A tile then takes less from that cache, and `b` arrives behind the arithmetic.
    A,
    /// `a` is then read where it lies.
    B,
}

/// The order of the sums.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Depth {
    pub len: usize,
    pub factors: Factors,
    /// Parts are summed apart and then added, so that a small but deep product has many tasks.
    pub parts: usize,
    pub block: usize,
    pub resident: Resident,
    /// Whether a block takes rows of `b` that lie far apart. Each then continues the last block's
    /// as one long stream.
    pub is_spaced: bool,
    /// Whether a task packs one group of columns of `b` after another, and fetches each during the one before.
    pub takes_groups: bool,
}

/// The path of `a b`, which `is_alone` unless it is one of a batch.
#[inline]
pub fn choose(a: &Matrix, b: &Matrix, is_alone: bool, tiling: impl Fn() -> Tiling) -> Path {
    if is_alone && is_tiny(a, b) {
        return Path::Tiny;
    }
    let (few, many) = skinny::factors(a, b);
    let is_skinny = few.rows <= skinny::MAX_FEW && few.cols >= SKINNY_DEPTH && !many.runs_down();
    if is_skinny && a.dtype().computed().is_float() {
        return Path::Skinny;
    }
    let tiling = tiling();
    let is_transposed = is_worth_turning(a, b, tiling);
    let [a, b] = if is_transposed { [b.transposed(), a.transposed()] } else { [*a, *b] };
    Path::Blocked { is_transposed, depth: Depth::new(&a, &b, tiling) }
}

#[inline]
fn is_tiny(a: &Matrix, b: &Matrix) -> bool {
    a.rows == 1
        && b.cols <= STAGE
        && (1..=TINY_WEIGHTS / b.cols).contains(&a.cols)
        && a.direct::<f32>().and(b.transposed().direct::<f32>()).is_some()
}

fn is_worth_turning(a: &Matrix, b: &Matrix, tiling: Tiling) -> bool {
    let (rows, cols, len) = (a.rows, b.cols, a.cols);
    let fills_vectors = 4 * rows.next_multiple_of(tiling.lanes) <= 5 * rows;
    let least = if fills_vectors { TURNED_ELEMENTS / 4 } else { TURNED_ELEMENTS };
    tiling.stacks
        && b.runs_down()
        && cols.saturating_mul(len) >= least
        && len >= WIDE_DEPTH
        && rows <= TURNED_PANELS * tiling.cols
        && rows.saturating_mul(2 * (cols + len)) < cols.saturating_mul(len)
}

impl Depth {
    fn new(a: &Matrix, b: &Matrix, tiling: Tiling) -> Self {
        let (rows, cols, len) = (a.rows, b.cols, a.cols);
        let is_spaced = rows <= TILE_ROWS && !b.runs_down();
        // A single band waits for memory, and not for arithmetic.
        let factors = match rows > TILE_ROWS && a.dtype() == b.dtype() {
            true => Factors::for_dtype(a.simd, a.dtype()),
            false => Factors::Plain,
        };
        let parts = match rows.saturating_mul(cols) {
            // Threads that share out the depth read whole rows.
            outputs if is_spaced && outputs <= STREAMED_SUMS / 2 => {
                let worthwhile = (len / 64).min(outputs.saturating_mul(len) / STREAMED_PART);
                worthwhile.min(STREAMED_SUMS / outputs.max(1)).clamp(1, 64)
            }
            outputs if outputs <= 256 << 10 && len >= 8192 && rows.max(cols) < 2048 => {
                (len / 2048).min(64).min((2 << 20) / outputs)
            }
            _ => 1,
        };
        let parts = 1 << parts.ilog2();
        let is_converted = factors == Factors::Plain && a.dtype() != a.dtype().computed();
        let most_rows = if a.runs_down() || is_converted { usize::MAX } else { tiling.packed_rows };
        let is_wide = tiling.stacks
            && cols >= WIDE_COLS
            && (TILE_ROWS + 1..most_rows).contains(&rows)
            && len >= WIDE_DEPTH;
        let elements = |bytes: usize| bytes / a.dtype().computed().size() * factors.per_step();
        let longest = match (is_spaced, is_wide || a.runs_down()) {
            (true, _) => STREAMED_DEPTH,
            // Where `a` is packed, a shallow block can be larger, which spares packing again.
            (false, true) => elements(PACKED_DEPTH_BYTES),
            // Memory delivers long pieces of `a` faster, and so narrow a `b` still fits the cache.
            (false, false) if cols <= 2 * tiling.cols => elements(NARROW_DEPTH_BYTES),
            (false, false) => elements(tiling.depth_bytes),
        };
        let part_len = len.div_ceil(parts).max(1);
        Self {
            len,
            factors,
            parts,
            block: part_len.div_ceil(part_len.div_ceil(longest)).next_multiple_of(8),
            resident: if is_wide { Resident::A } else { Resident::B },
            is_spaced,
            takes_groups: !is_wide && !a.runs_down() && !is_converted && rows >= tiling.packed_rows,
        }
    }

    /// The steps of a tile through a block.
    pub fn block_steps(&self) -> usize {
        self.factors.steps(self.block)
    }

    /// How many rows of `a` or columns of `b` a packed block has, to stay in the second-level cache.
    pub fn fitting(&self, tiling: Tiling, element: usize) -> usize {
        tiling.block_bytes / (self.block_steps() * element)
    }

    /// The columns of a resident `b` that are packed together. A deep block gets a panel for each row of
    /// a band, because each of its first tiles fetches one row of the next band.
    pub fn group_cols(&self, tiling: Tiling, element: usize) -> usize {
        let panels = (self.fitting(tiling, element) / tiling.cols).max(1);
        tiling.cols * if panels + 1 == TILE_ROWS { TILE_ROWS } else { panels }
    }

    pub fn part(&self, index: usize) -> Range<usize> {
        share(self.len, self.factors.per_step(), self.parts, index)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::Dtype;
    use crate::cpu::simd::Simd;

    /// The tiles of AVX2.
    const TILING: Tiling = Tiling {
        rows: TILE_ROWS,
        cols: 16,
        lanes: 8,
        stacks: true,
        request_steps: 4,
        block_bytes: 256 << 10,
        depth_bytes: 3072,
        packed_rows: 224,
    };

    /// So many rows through a dense layer, whose weight has a row for each output.
    fn dense(dtype: Dtype, [rows, inputs, outputs]: [usize; 3]) -> Path {
        // SAFETY: choosing reads no element.
        let [x, weight] = [rows, outputs].map(|rows| unsafe {
            Matrix::new(Simd::best(), 64, dtype, [rows, inputs], [inputs, 1])
        });
        choose(&x, &weight.transposed(), true, || TILING)
    }

    fn blocked(path: Path) -> (bool, Depth) {
        let Path::Blocked { is_transposed, depth } = path else { panic!("the path is {path:?}") };
        (is_transposed, depth)
    }

    #[test]
    fn few_rows_are_not_packed() {
        assert_eq!(dense(Dtype::F32, [1, 64, 64]), Path::Tiny);
        assert_eq!(dense(Dtype::Bf16, [1, 64, 64]), Path::Skinny);
        assert_eq!(dense(Dtype::F32, [4, 576, 1536]), Path::Skinny);
        blocked(dense(Dtype::I32, [4, 576, 1536]));
    }

    #[test]
    fn a_large_weight_stays_where_it_is_for_a_small_batch() {
        assert!(blocked(dense(Dtype::F32, [32, 2048, 2048])).0);
        assert!(!blocked(dense(Dtype::F32, [512, 2048, 2048])).0);
    }

    #[test]
    fn the_parts_of_a_deep_product_cover_its_depth_in_whole_steps() {
        for dtype in [Dtype::F32, Dtype::Bf16] {
            let (_, depth) = blocked(dense(dtype, [64, 50_257, 64]));
            assert_eq!((depth.parts, depth.factors), (16, Factors::for_dtype(Simd::best(), dtype)));
            let ends = (0..depth.parts).fold(0, |start, index| {
                assert_eq!((depth.part(index).start, start % depth.factors.per_step()), (start, 0));
                depth.part(index).end
            });
            assert_eq!(ends, 50_257);
        }
    }
}
