//! Which kernel an implicit product takes.

use crate::base::Dtype;

/// About the multiprocessors of a large card. A constant, so that sums follow from shapes alone.
pub const BUSY_BLOCKS: usize = 128;
/// The depth that a tile takes at a time.
pub const SLAB: usize = 16;
/// A shorter part of the depth is not worth its tile's store.
pub const SHORTEST_PART: usize = 256;

/// Rows and columns, in the order of the kernels.
const SIZES: [[usize; 2]; 3] = [[64, 64], [128, 64], [128, 128]];

/// Whether a group of so many channels and outputs would leave a tile nearly empty.
pub fn are_tiny(groups: usize, channels: usize, outputs: usize) -> bool {
    groups > 1 && channels * outputs <= 64
}

#[derive(Clone, Copy)]
pub struct Tiles {
    /// Among a family's three tiled kernels.
    pub kernel: usize,
    pub down: usize,
    pub across: usize,
}

impl Tiles {
    /// The largest that a product fills, and of which `products` of them have enough for the card.
    pub fn choose(dtype: Dtype, [rows, cols]: [usize; 2], products: usize) -> Self {
        let tiles = |kernel: usize| Self {
            kernel,
            down: rows.div_ceil(SIZES[kernel][0]),
            across: cols.div_ceil(SIZES[kernel][1]),
        };
        let suits = |larger: &Self| {
            let [high, wide] = SIZES[larger.kernel];
            dtype != Dtype::F64
                && rows > high / 2
                && (wide == SIZES[0][1] || cols > wide / 2)
                && larger.count() * products >= BUSY_BLOCKS
        };
        [2, 1].map(tiles).into_iter().find(suits).unwrap_or(tiles(0))
    }

    pub fn count(&self) -> usize {
        self.down * self.across
    }
}
