//! The layout of the factors for the tiles. Each row of `a` and each column of `b` is divided by a power of
//! two near its size, so that adding elements of both loses the digits of neither.
//!
//! The depth is taken in chunks, and the terms after the last chunk are multiplied in the ordinary way.
//! A chunk consists of steps, whose rows lie next to each other in a panel.
//!
//! - With AVX-512, step `i` has the terms `i`, `i + 16` and `i + 32`. The first two are a pair.
//! - With AVX2, a step has four consecutive terms. The first two are a pair for the left vector of columns,
//!   and the last two for the right one. That takes the fewest loads and registers.

use crate::cpu::gemm::tile::TILE_ROWS;
use crate::cpu::simd::{Simd, SimdLevel, Vector};

/// The elements before a band's terms. They are whole cache lines, and hold its [`RowTerms`].
pub const BAND_HEADER: usize = 32;

/// The sizes that depend on the instruction set.
#[derive(Clone, Copy, PartialEq, Debug)]
pub struct Form {
    pub lanes: usize,
    pub band_rows: usize,
    /// A panel is as wide as those of the ordinary tiles, which may have to take its place.
    pub panel_cols: usize,
    /// The terms of a chunk, and those of a step.
    pub chunk: usize,
    pub step: usize,
    /// The cache lines that a tile asks its lookahead for during a chunk.
    pub requests: usize,
    /// The least rows, columns and terms. With fewer, scaling the factors and the sums takes what is gained.
    pub least_sizes: [usize; 3],
}

pub const AVX512: Form = Form {
    lanes: 16,
    band_rows: TILE_ROWS,
    panel_cols: 64,
    chunk: 48,
    step: 3,
    requests: 16,
    least_sizes: [80, 128, 160],
};
pub const AVX2: Form = Form {
    lanes: 8,
    band_rows: 5,
    panel_cols: 16,
    chunk: 32,
    step: 4,
    requests: 4,
    least_sizes: [80, 288, 256],
};

impl Form {
    pub fn of(simd: Simd) -> Self {
        if simd.level() == SimdLevel::Avx2 { AVX2 } else { AVX512 }
    }

    /// A band holds one vector of terms of each of its rows, and then the next ones.
    pub const fn band_line(self) -> usize {
        self.band_rows * self.lanes
    }

    pub fn band_len(self, depth: usize) -> usize {
        BAND_HEADER + depth.next_multiple_of(16) * self.band_rows
    }

    /// A panel starts with a row for the excess of its columns, and one for their sizes.
    pub fn panel_len(self, depth: usize) -> usize {
        (2 + depth) * self.panel_cols
    }

    /// The rows of a column-major `a` that are transposed at once.
    pub fn group_rows(self) -> usize {
        8 * self.band_rows
    }
}

/// The vectors that the kernels are compiled for.
pub trait Lanes: Vector<Lane = f32> {
    const IS_AVX2: bool = Self::LANES == AVX2.lanes;
    const FORM: Form = if Self::IS_AVX2 { AVX2 } else { AVX512 };
}

impl<V: Vector<Lane = f32>> Lanes for V {}

/// Calls `kernel::<V, VECTORS>(...)`, where a row of a panel or of a tile is `[V; VECTORS]`.
macro_rules! with_rows {
    ($simd:expr, $kernel:ident($($argument:expr),*)) => {{
        use $crate::cpu::simd as levels;
        match $simd.level() {
            #[cfg(target_arch = "x86_64")]
            levels::SimdLevel::Avx2 => with_rows!(@ levels::Avx2, 2, $kernel($($argument),*)),
            _ => with_rows!(@ levels::bf16::Level, 4, $kernel($($argument),*)),
        }
    }};
    (@ $isa:ty, $vectors:literal, $kernel:ident($($argument:expr),*)) => {
        <$isa as levels::Isa>::enter(
            #[inline(always)]
            move || $kernel::<<f32 as levels::Real>::Vector<$isa>, $vectors>($($argument),*),
        )
    };
}
pub(super) use with_rows;

/// The start of a band.
#[repr(C)]
#[derive(Default)]
pub struct RowTerms {
    /// For the even and for the odd vectors of columns.
    pub excess: [[f32; 2]; TILE_ROWS],
    /// The number that each row was divided by. It is 0 for a row of zeros.
    pub size: [f32; TILE_ROWS],
    /// A bit for each row that holds an infinity. The band holds zeros in its place.
    pub infinite_rows: u32,
}
