//! Chooses a product's path and the order of its sums. The choice follows from the shapes, strides and
//! types alone, so the number of threads changes no bit of a result.

use std::ops::Range;

use super::amx::Form;
use super::factors::Factors;
use super::grid::share;
use super::tile::{TILE_ROWS, Tiling};
use super::{narrow, skinny, winograd};
use crate::cpu::matrix::Matrix;
use crate::ops::matmul::MathMode;

/// A shorter dot product would spend its time on adding up its lanes.
pub const SKINNY_DEPTH: usize = 16;

/// The usual bytes of a row of `a` in one block of the depth. A tile loads and stores its sums once for
/// each block, so deep blocks are quicker.
const DEPTH_BYTES: usize = 3072;
/// The same size if each task packs its own rows of `a`.
const PACKED_DEPTH_BYTES: usize = 1024;
/// The same size if `b` has at most two panels of columns.
const NARROW_DEPTH_BYTES: usize = 4096;
/// The fewer rows share a block of `b`, the more of the time goes into fetching and packing it.
const FEW_ROWS: usize = 96;
const MANY_ROWS: usize = 160;
/// Few rows read `b` where it lies, and only so many of its rows can stream at once.
const STREAMED_DEPTH: usize = 16;
/// With wide tiles, so many rows are still few for a `b` of this size.
const STREAMING_ROWS: usize = 18;
const STREAMED_BYTES: Range<usize> = 512 << 10..8 << 20;
/// Wide tiles prefetch those rows themselves, and so can take more of them.
const PREFETCHED_DEPTH: usize = 64;
/// The least multiplications of a part of their depth, and the most sums of all parts together.
const STREAMED_PART: usize = 192 << 10;
const STREAMED_SUMS: usize = 4 << 20;

/// Narrower groups of columns would take the rows of `a` from the last-level cache too often.
const LEAST_GROUP_COLS: usize = 32;
/// With at least this many columns, several tasks need the same rows of `a`, which are then packed once.
const SHARED_COLS: usize = 384;
/// `b` is packed again for each slab of a shared `a`, so a slab must hold at least this many rows.
const LEAST_SHARED_ROWS: usize = 192;
/// The bytes of `a` that are expected to stay in the last-level cache during a product.
pub const CACHED_BYTES: usize = 6 << 20;
/// A shallower product waits for its stores, which are quickest along the rows.
const TURNED_DEPTH: usize = 48;
/// With more rows, transposing them and the result takes longer than packing `b`.
const TURNED_ROWS: usize = 64;
/// A smaller `b` stays in cache, where packing it costs less than lanes that are left empty.
const TURNED_ELEMENTS: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Path {
    /// Dot products on the memory as it lies.
    Skinny,
    /// Intel's AMX.
    Amx(Form),
    /// Tiles that trade some of the multiplications for additions.
    Winograd,
    /// Tiles over packed blocks.
    Blocked {
        /// Whether this computes `c' = b' a'`. A `b` that runs along the depth is then read where it
        /// lies, and only the few rows of `a` and of `c` are transposed. The same holds for a
        /// column-major `a` with a few columns of `b`.
        is_transposed: bool,
        depth: Depth,
    },
}

/// How the tiles get at `a`.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Left {
    /// They read it where it lies. Only pairs of bf16 that are not aligned are copied.
    InPlace,
    /// Each task packs the rows that it needs, a few at a time.
    Private,
    /// All threads pack it first, and all tasks read that copy.
    Shared,
}

/// The order of the sums.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Depth {
    pub len: usize,
    pub factors: Factors,
    /// Parts are summed apart and then added, so that a small but deep product has many tasks.
    pub parts: usize,
    pub block: usize,
    /// The columns of `b` that are packed together.
    pub group_cols: usize,
    pub left: Left,
    /// Whether a block takes rows of `b` that lie far apart. Each then continues the last block's
    /// as one long stream.
    pub is_spaced: bool,
    /// Whether a large `a` is read only once, along all columns of `b`. The tiles then ask for its rows.
    pub is_tall: bool,
    /// Whether the product takes the tiles of [`narrow`]. Of two NaNs they may keep another one than the
    /// ordinary tiles do, so this depends on the whole product, and not on a task's share.
    pub is_narrow: bool,
}

/// The path of `a b`, which `is_alone` unless it is one of a batch. Tiny products do not come here.
#[inline]
pub fn choose(
    [a, b]: [&Matrix; 2],
    math: MathMode,
    is_alone: bool,
    tiling: impl Fn() -> Tiling,
) -> Path {
    let (few, many) = skinny::factors(a, b);
    let is_skinny = few.rows <= skinny::MAX_FEW && few.cols >= SKINNY_DEPTH && !many.runs_down();
    if is_skinny && a.dtype().computed().is_float() {
        return Path::Skinny;
    }
    if let Some(form) = form_on_amx(a, b, math) {
        return Path::Amx(form);
    }
    if math != MathMode::Exact && a.simd.has_spare_adders() && is_alone && winograd::suits(a, b) {
        return Path::Winograd;
    }
    let tiling = tiling();
    let is_transposed = is_worth_turning(a, b, tiling);
    let [a, b] = if is_transposed { [b.transposed(), a.transposed()] } else { [*a, *b] };
    Path::Blocked {
        is_transposed,
        depth: Depth::new([&a, &b], math, is_alone && !is_transposed, tiling),
    }
}

/// The form in which AMX takes the factors, if it is quicker than the vector units.
#[inline]
fn form_on_amx(a: &Matrix, b: &Matrix, math: MathMode) -> Option<Form> {
    let form = Form::for_dtype(a.dtype(), math).filter(|_| a.dtype() == b.dtype())?;
    // Fewer rows wait for memory, and read it quickest where it lies.
    let pays = a.rows > skinny::MAX_FEW && form.suits([a.rows, b.cols, a.cols]);
    (pays && a.simd.has_amx()).then_some(form)
}

fn is_worth_turning(a: &Matrix, b: &Matrix, tiling: Tiling) -> bool {
    let (rows, cols, len) = (a.rows, b.cols, a.cols);
    // Transposed, this is a product of a few rows, which reads the large factor once where it lies.
    let is_streamed = a.runs_down()
        && cols <= TILE_ROWS
        && rows >= 4 * tiling.cols
        && rows.saturating_mul(len) >= TURNED_ELEMENTS / 2;
    let fills_vectors = 4 * rows.next_multiple_of(tiling.lanes) <= 5 * rows;
    let least = if fills_vectors { TURNED_ELEMENTS / 4 } else { TURNED_ELEMENTS };
    let spares_packing = b.runs_down()
        && cols.saturating_mul(len) >= least
        && rows <= TURNED_ROWS
        && rows.saturating_mul(2 * (cols + len)) < cols.saturating_mul(len);
    tiling.lanes > 1 && len >= TURNED_DEPTH && (is_streamed || spares_packing)
}

impl Left {
    fn new(a: &Matrix, cols: usize, may_share: bool, factors: Factors, is_spaced: bool) -> Self {
        let is_converted = factors == Factors::Plain && a.dtype() != a.dtype().computed();
        if !is_converted && !is_spaced && a.has_contiguous_rows() {
            return Self::InPlace;
        }
        let row_bytes = factors.steps(a.cols).saturating_mul(a.dtype().computed().size());
        let fits = (1..=CACHED_BYTES / LEAST_SHARED_ROWS).contains(&row_bytes);
        if may_share && fits && cols >= SHARED_COLS && a.rows > TILE_ROWS {
            Self::Shared
        } else {
            Self::Private
        }
    }
}

impl Depth {
    fn new([a, b]: [&Matrix; 2], math: MathMode, may_share: bool, tiling: Tiling) -> Self {
        let (rows, cols, len) = (a.rows, b.cols, a.cols);
        // From memory, packing `b` is quicker for more than one band. A model's weights usually come
        // from there.
        let may_be_cached = math == MathMode::Exact
            && b.dtype() == b.dtype().computed()
            && STREAMED_BYTES.contains(&cols.saturating_mul(len).saturating_mul(b.dtype().size()));
        let streams_bands = tiling.is_wide && may_be_cached && cols >= 4 * tiling.cols;
        let is_spaced =
            rows <= if streams_bands { STREAMING_ROWS } else { TILE_ROWS } && !b.runs_down();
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
        let left = Left::new(a, cols, may_share && parts == 1 && !is_spaced, factors, is_spaced);
        let step_bytes = a.dtype().computed().size();
        let elements = |bytes: usize| bytes / step_bytes * factors.per_step();
        let longest = match left {
            _ if is_spaced && tiling.is_wide && b.dtype() == b.dtype().computed() => {
                PREFETCHED_DEPTH
            }
            _ if is_spaced => STREAMED_DEPTH,
            // A shallow block can be wider, which spares packing `a` again.
            Left::Private => elements(PACKED_DEPTH_BYTES),
            // Memory delivers long pieces of `a` faster, and so narrow a `b` still fits the cache.
            _ if cols <= 2 * tiling.cols => elements(NARROW_DEPTH_BYTES),
            // Few rows wait for `b`, whose rows also arrive faster in long pieces.
            _ if rows < FEW_ROWS && !b.runs_down() => elements(DEPTH_BYTES / 2),
            _ => elements(DEPTH_BYTES),
        };
        let part_len = len.div_ceil(parts).max(1);
        let block = part_len.div_ceil(part_len.div_ceil(longest)).next_multiple_of(8);
        let is_tall = left == Left::InPlace
            && rows.saturating_mul(len) >= elements(CACHED_BYTES / 4)
            && cols.saturating_mul(block) <= elements(tiling.block_bytes);
        let eighths = match rows < MANY_ROWS {
            // Each further group would pack `a` again, or read it from memory again.
            _ if left == Left::Private || is_tall => 8,
            // A small `b` is in cache anyway, and is quickest to pack into the first-level one.
            true if cols.saturating_mul(len) <= elements(CACHED_BYTES / 3) => 1,
            // The group shares the cache with the next one, and with all of a small `a`.
            true => 3,
            false => 5,
        };
        let fitting = tiling.block_bytes / 8 * eighths / (factors.steps(block) * step_bytes);
        let group_cols = (fitting.max(LEAST_GROUP_COLS) / tiling.cols).max(1) * tiling.cols;
        let is_narrow = narrow::suits(&a.block(0..rows, 0..block.min(len)), b);
        Self { len, factors, parts, block, group_cols, left, is_spaced, is_tall, is_narrow }
    }

    /// The steps of a tile through a block.
    pub fn block_steps(&self) -> usize {
        self.factors.steps(self.block)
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
        request_steps: 4,
        block_bytes: 256 << 10,
        is_wide: false,
    };

    fn without_amx() -> Simd {
        Simd::new(Simd::best().level()).unwrap()
    }

    /// So many rows through a dense layer, whose weight has a row for each output.
    fn dense(dtype: Dtype, [rows, inputs, outputs]: [usize; 3]) -> Path {
        // SAFETY: choosing reads no element.
        let [x, weight] = [rows, outputs].map(|rows| unsafe {
            Matrix::new(without_amx(), 64, dtype, [rows, inputs], [inputs, 1])
        });
        choose([&x, &weight.transposed()], MathMode::Exact, true, || TILING)
    }

    fn blocked(path: Path) -> (bool, Depth) {
        let Path::Blocked { is_transposed, depth } = path else { panic!("the path is {path:?}") };
        (is_transposed, depth)
    }

    #[test]
    fn few_rows_are_not_packed() {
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
    fn a_transposed_left_factor_is_streamed_if_only_a_few_columns_need_it() {
        // SAFETY: choosing reads no element.
        let [x, dy] = [1536, 6].map(|cols| unsafe {
            Matrix::new(without_amx(), 64, Dtype::F32, [512, cols], [cols, 1])
        });
        let (is_transposed, depth) =
            blocked(choose([&x.transposed(), &dy], MathMode::Exact, true, || TILING));
        assert!(is_transposed && depth.is_spaced);
    }

    #[test]
    fn a_transposed_left_factor_is_packed_once_if_many_columns_need_it() {
        let left = |cols: usize, is_alone: bool| {
            // SAFETY: choosing reads no element.
            let [dy, x] = [576, cols].map(|cols| unsafe {
                Matrix::new(without_amx(), 64, Dtype::F32, [512, cols], [cols, 1])
            });
            blocked(choose([&dy.transposed(), &x], MathMode::Exact, is_alone, || TILING)).1.left
        };
        assert_eq!(
            [left(1536, true), left(64, true), left(1536, false)],
            [Left::Shared, Left::Private, Left::Private]
        );
        assert_eq!(blocked(dense(Dtype::F32, [512, 576, 1536])).1.left, Left::InPlace);
    }

    #[test]
    fn the_parts_of_a_deep_product_cover_its_depth_in_whole_steps() {
        for dtype in [Dtype::F32, Dtype::Bf16] {
            let (_, depth) = blocked(dense(dtype, [64, 50_257, 64]));
            assert_eq!(
                (depth.parts, depth.factors),
                (16, Factors::for_dtype(without_amx(), dtype))
            );
            let ends = (0..depth.parts).fold(0, |start, index| {
                assert_eq!((depth.part(index).start, start % depth.factors.per_step()), (start, 0));
                depth.part(index).end
            });
            assert_eq!(ends, 50_257);
        }
    }
}
