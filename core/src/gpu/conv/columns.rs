//! Between images and their patches, with a thread for each element of the output.

use bytemuck::{Pod, Zeroable};

use crate::base::Result;
use crate::gpu::Gpu;
use crate::gpu::driver::BLOCK;
use crate::gpu::images::{Divisor, Images, Pixels, Slide};
use crate::gpu::programs::{FLOATS, family};
use crate::memory::View;
use crate::ops::conv::{Col2Im, Im2Col};
use crate::ops::window::{Window, slid_shape};

family!("columns", variants: FLOATS, headers: ["images.cuh", "window.cuh"], Arguments: im2col col2im);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    /// x and the columns.
    images: [Images; 2],
    slides: [Slide; 2],
    pixels: Pixels,
    /// The channels, and the taps down and across.
    patch: [Divisor; 3],
    count: usize,
}

impl Arguments {
    /// With a thread for each element of the columns.
    fn new(x: &View, window: &Window, columns: &View) -> Result<Self> {
        let slid = slid_shape("x", x.shape(), window, false)?;
        Ok(Self {
            images: [x, columns].map(Images::of),
            slides: Slide::both(window, x.shape(), &slid),
            pixels: Pixels::new([slid[2], slid[3]]),
            patch: [slid[1], window[0].kernel, window[1].kernel].map(Divisor::new),
            count: columns.count(),
        })
    }
}

impl Gpu {
    pub(super) fn gather_columns(&mut self, op: &Im2Col) -> Result {
        let arguments = Arguments::new(&op.x, &op.window, &op.columns)?;
        self.launch(&FAMILY, "im2col", op.x.dtype(), arguments.count.div_ceil(BLOCK), &arguments)
    }

    pub(super) fn gather_images(&mut self, op: &Col2Im) -> Result {
        let arguments = Arguments {
            pixels: Pixels::new([op.x.shape()[2], op.x.shape()[3]]),
            count: op.x.count(),
            ..Arguments::new(&op.x, &op.window, &op.columns)?
        };
        self.launch(&FAMILY, "col2im", op.x.dtype(), arguments.count.div_ceil(BLOCK), &arguments)
    }
}
