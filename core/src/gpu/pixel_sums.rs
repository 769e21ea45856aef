//! Each channel's sum over pixels, with a block for each chunk of them.

use bytemuck::{Pod, Zeroable};

use super::Gpu;
use super::images::{Chunks, Images, Owner};
use super::programs::{FLOATS, family};
use crate::base::Result;
use crate::memory::{Tensor, View};
use crate::ops::WriteMode;

family!("pixel_sums", variants: FLOATS, headers: ["images.cuh", "chunks.cuh"], Arguments: sum_pixels);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Arguments {
    chunks: Chunks,
    /// x and the sums.
    images: [Images; 2],
    divisor: f64,
}

impl Gpu {
    /// Over the whole batch, into a vector.
    pub(super) fn sum_channels(&mut self, x: &View, mode: WriteMode, out: &View) -> Result {
        let parts = self.sum_into_parts(x, Chunks::of(x.shape(), Owner::Batch), 1.0)?;
        self.add_up(&parts.at(0).swapped(0, 1).at(0), Some(1), mode, out)
    }

    pub(super) fn average_images(&mut self, x: &View, out: &View) -> Result {
        let chunks = Chunks::of(x.shape(), Owner::Sample);
        let pixels = chunks.owner_pixels as f64;
        if chunks.count() == 1 {
            return self.sum_chunks(x, chunks, pixels, out);
        }
        let parts = self.sum_into_parts(x, chunks, pixels)?;
        self.add_up(&parts, Some(3), WriteMode::Overwrite, out)
    }

    /// Gives (owners, channels, 1, chunks).
    fn sum_into_parts(&mut self, x: &View, chunks: Chunks, divisor: f64) -> Result<Tensor> {
        let shape = [chunks.owners, chunks.count(), 1, x.shape()[1]];
        let parts = self.temporary(x.dtype().computed(), shape)?.map(|parts| parts.swapped(1, 3));
        self.sum_chunks(x, chunks, divisor, &parts).map(|()| parts)
    }

    fn sum_chunks(&mut self, x: &View, chunks: Chunks, divisor: f64, out: &View) -> Result {
        let arguments = Arguments { chunks, images: [x, out].map(Images::of), divisor };
        self.launch(&FAMILY, "sum_pixels", x.dtype(), chunks.tasks, &arguments)
    }
}
