use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::arguments::streaming_pack;
use super::constants::{Collector, Streaming};
use super::images::{Cells, Images, Slide};
use super::programs::{FLOATS, family};
use crate::base::{Dtype, Result};
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::pool::*;

family!("pool", variants: FLOATS, streaming: true, headers: ["activation.cuh", "images.cuh", "window.cuh"], Arguments: pool_maximum pool_average pool_backward);

/// A window of at most so many taps in each direction is compiled in.
const SMALL_SIDE: usize = 3;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Arguments {
    cells: Cells,
    /// x and the output, or their gradients.
    images: [Images; 2],
    slides: [Slide; 2],
    winners: usize,
    is_maximum: u8,
    counts_padding: u8,
    accumulates: u8,
    notes_winners: u8,
    is_small: u8,
    pack: u8,
    unused: u16,
}

impl Streaming for Arguments {
    fn name_constants(&self, constants: &mut Collector) {
        self.images.iter().for_each(|images| images.name_constants(constants));
        if self.is_small != 0 {
            self.slides.iter().for_each(|slide| slide.name_constants(constants));
        }
        constants.word(&self.is_maximum);
        constants.uses_pack(self.pack.into());
    }
}

impl Arguments {
    /// With a thread for each pack of `pooled`.
    fn new(pooling: &Pooling, x: &View, pooled: &View) -> Self {
        let (pack, window) =
            (streaming_pack(x.dtype(), x.dtype().is_half()), pooling.window_on(x.shape()));
        Self {
            cells: Cells::in_packs(pooled.shape(), pack),
            images: [x, pooled].map(|view| Images::streamed(view, pack)),
            slides: Slide::both(&window, x.shape(), pooled.shape()),
            is_small: window.iter().all(|slide| slide.kernel <= SMALL_SIDE).into(),
            pack: pack as u8,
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
        self.stream(&FAMILY, kernel, op.x.dtype(), arguments.cells.blocks(), &arguments)
    }

    fn pool_backward(&mut self, op: Checked<PoolBackward>) -> Result {
        let x = op.x.filter(|_| op.pooling.op == PoolOp::Max);
        let search = x.map(|x| Arguments::new(&op.pooling, &x, &op.dy));
        let winners = search.map(|search| {
            let dtype = if search.is_small != 0 { Dtype::U8 } else { Dtype::U64 };
            self.temporary(dtype, [search.cells.count, search.pack.into()])
        });
        let winners = winners.transpose()?;
        let common = Arguments::new(&op.pooling, &op.dx, &op.dy);
        let arguments = Arguments {
            cells: Cells::in_packs(op.dx.shape(), common.pack.into()),
            accumulates: op.mode as u8,
            winners: winners.as_ref().map_or(0, |winners| winners.address()),
            ..common
        };
        if let Some(search) = search {
            let search = Arguments { winners: arguments.winners, notes_winners: 1, ..search };
            self.stream(&FAMILY, "pool_maximum", op.dx.dtype(), search.cells.blocks(), &search)?;
        }
        self.stream(&FAMILY, "pool_backward", op.dx.dtype(), arguments.cells.blocks(), &arguments)
    }
}
