use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::PACK;
use super::images::{Cells, Images, Slide};
use super::programs::{FLOATS, family};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::pool::*;

family!("pool", variants: FLOATS, headers: ["activation.cuh", "images.cuh", "window.cuh"], Arguments: pool_maximum pool_average pool_backward);

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    cells: Cells,
    /// x and the output, or their gradients.
    images: [Images; 2],
    slides: [Slide; 2],
    winners: usize,
    is_maximum: u64,
    counts_padding: u64,
    accumulates: u64,
}

impl Arguments {
    /// With a thread for each pack of `pooled`.
    fn new(pooling: &Pooling, x: &View, pooled: &View) -> Self {
        Self {
            cells: Cells::of(pooled.shape()),
            images: [x, pooled].map(Images::of),
            slides: Slide::both(&pooling.window_on(x.shape()), x.shape(), pooled.shape()),
            is_maximum: (pooling.op == PoolOp::Max).into(),
            counts_padding: pooling.counts_padding.into(),
            ..Default::default()
        }
    }
}

impl Kernels for Gpu {
    fn pool(&mut self, op: Checked<Pool>) -> Result {
        let kernel = match op.pooling.op {
            PoolOp::Max => "pool_maximum",
            PoolOp::Average => "pool_average",
            PoolOp::GlobalAverage => return self.average_images(&op.x, &op.out),
        };
        let arguments = Arguments::new(&op.pooling, &op.x, &op.out);
        self.launch(&FAMILY, kernel, op.x.dtype(), arguments.cells.blocks(), &arguments)
    }

    fn pool_backward(&mut self, op: Checked<PoolBackward>) -> Result {
        let x = op.x.filter(|_| op.pooling.op == PoolOp::Max);
        let search = x.map(|x| Arguments::new(&op.pooling, &x, &op.dy));
        let winners = search.map(|search| self.temporary(Dtype::U64, [search.cells.count, PACK]));
        let winners = winners.transpose()?;
        let arguments = Arguments {
            cells: Cells::of(op.dx.shape()),
            accumulates: op.mode as u64,
            winners: winners.as_ref().map_or(0, |winners| winners.address()),
            ..Arguments::new(&op.pooling, &op.dx, &op.dy)
        };
        if let Some(search) = search {
            let search = Arguments { winners: arguments.winners, ..search };
            self.launch(&FAMILY, "pool_maximum", op.dx.dtype(), search.cells.blocks(), &search)?;
        }
        self.launch(&FAMILY, "pool_backward", op.dx.dtype(), arguments.cells.blocks(), &arguments)
    }
}
