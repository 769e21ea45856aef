//! Operands of (batch, channels, height, width), as matrices of pixels by channels. Kernels work on
//! such blocks, with vectors across the channels; any other layout is turned on the way.

use std::ops::Range;

use super::block::Block;
use super::elementwise::combine;
use super::matrix::{Dense, Matrix};
use super::pixel_rows::PixelRows;
use super::pixels::Bf16Pixels;
use super::relu_mask;
use super::simd::{Real, Simd, Span};
use super::strip::Strip;
use super::walk::Track;
use crate::base::{Dtype, Layout};
use crate::memory::View;
use crate::ops::WriteMode;
use crate::ops::elementwise::BinaryOp;

#[derive(Clone, Copy)]
pub struct Images {
    simd: Simd,
    address: usize,
    dtype: Dtype,
    pub shape: [usize; 4],
    strides: [usize; 4],
}

/// Some channels of some pixels of one image. Pixels count in row-major order.
#[derive(Clone)]
pub struct Patch {
    pub sample: usize,
    pub pixels: Range<usize>,
    pub channels: Range<usize>,
}

impl From<Images> for Track {
    fn from(Images { address, dtype, shape, strides, .. }: Images) -> Self {
        Self { address, dtype, layout: Layout { shape: shape.into(), strides: strides.into() } }
    }
}

impl Images {
    /// Missing axes count as 1.
    pub fn new(simd: Simd, view: &View) -> Self {
        let shape = [0, 1, 2, 3].map(|axis| view.shape().get(axis).copied().unwrap_or(1));
        let strides = [0, 1, 2, 3]
            .map(|axis| if shape[axis] > 1 && view.count() > 0 { view.strides()[axis] } else { 0 });
        Self { simd, address: view.address(), dtype: view.dtype(), shape, strides }
    }

    pub fn pixels(&self) -> usize {
        self.shape[2] * self.shape[3]
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Some of the channels.
    pub fn narrowed(mut self, channels: Range<usize>) -> Self {
        assert!(channels.end <= self.shape[1]);
        self.address += channels.start * self.strides[1] * self.dtype.size();
        self.shape[1] = channels.len();
        self
    }

    /// Packed channels-last images of the same shape and dtype.
    ///
    /// # Safety
    /// The address starts that many valid elements.
    pub unsafe fn channels_last_at(&self, address: usize) -> Self {
        let [_, channels, height, width] = self.shape;
        Self {
            address,
            strides: [height * width * channels, 1, width * channels, channels],
            ..*self
        }
    }

    pub fn pixel_rows(&self) -> PixelRows {
        // SAFETY: these are the same elements.
        unsafe { PixelRows::new((self.simd, self.dtype), self.address, self.shape, self.strides) }
    }

    /// Images of bf16 with each two channels as one of f32, if those are whole and aligned pairs.
    pub fn as_pairs(&self) -> Option<Self> {
        let ([batch, channels, height, width], [image, channel, row, pixel]) =
            (self.shape, self.strides);
        let is_even =
            (channels | image | row | pixel).is_multiple_of(2) && self.address.is_multiple_of(4);
        (self.dtype == Dtype::Bf16 && channel == 1 && is_even).then_some(Self {
            dtype: Dtype::F32,
            shape: [batch, channels / 2, height, width],
            strides: [image / 2, 1, row / 2, pixel / 2],
            ..*self
        })
    }

    pub fn swapped(mut self, first: usize, second: usize) -> Self {
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        self
    }

    /// Every so many positions of an axis, from one that exists.
    pub fn stepped(mut self, axis: usize, first: usize, step: usize) -> Self {
        assert!(first < self.shape[axis]);
        self.address += first * self.strides[axis] * self.dtype.size();
        self.shape[axis] = (self.shape[axis] - first).div_ceil(step);
        self.strides[axis] = if self.shape[axis] > 1 { self.strides[axis] * step } else { 0 };
        self
    }

    /// The longest runs of the patch's pixels that are evenly spaced, each with its first row in the patch.
    fn runs(&self, patch: &Patch) -> impl Iterator<Item = (usize, Matrix)> {
        let Self { shape: [batch, channels, height, width], strides, .. } = *self;
        assert!(
            patch.sample < batch
                && patch.pixels.end <= self.pixels()
                && patch.channels.end <= channels
        );
        let (len, step) = match width {
            1 => (height, strides[2]),
            _ if height == 1 || strides[2] == width * strides[3] => (height * width, strides[3]),
            _ => (width, strides[3]),
        };
        let first = patch.sample * strides[0] + patch.channels.start * strides[1];
        (patch.pixels.start / len..patch.pixels.end.div_ceil(len)).map(move |line| {
            let pixels = patch.pixels.start.max(line * len)..patch.pixels.end.min((line + 1) * len);
            let address = self.address
                + (first + line * strides[2] + (pixels.start - line * len) * step)
                    * self.dtype.size();
            // SAFETY: these are pixels and channels of the operand, as asserted above.
            let matrix = unsafe {
                Matrix::new(
                    self.simd,
                    address,
                    self.dtype,
                    [pixels.len(), patch.channels.len()],
                    [step, strides[1]],
                )
            };
            (pixels.start - patch.pixels.start, matrix)
        })
    }

    /// The channels at a row and column.
    pub fn pixel(&self, sample: usize, [row, col]: [usize; 2]) -> Strip {
        let pixel = row * self.shape[3] + col;
        let patch = Patch { sample, pixels: pixel..pixel + 1, channels: 0..self.shape[1] };
        self.runs(&patch).next().expect("a pixel is a run").1.row(0)
    }

    pub fn load<T: Real>(&self, patch: &Patch, block: &Block<T>) {
        for (row, run) in self.runs(patch) {
            block.from(row, 0).matrix(self.simd, run.rows, run.cols).copy_from::<T>(&run);
        }
    }

    pub fn store<T: Real>(&self, patch: &Patch, block: &Block<T>) {
        for (row, run) in self.runs(patch) {
            run.copy_from::<T>(&block.from(row, 0).matrix(self.simd, run.rows, run.cols));
        }
    }

    /// The bytes from each element to the same one of other images, if both lie alike. It may wrap around.
    pub fn distance_to(&self, other: &Self) -> Option<usize> {
        ((self.dtype, self.shape, self.strides) == (other.dtype, other.shape, other.strides))
            .then(|| other.address.wrapping_sub(self.address))
    }

    /// [`relu_mask::apply`] to a patch.
    pub fn pass_through_relu(&self, patch: &Patch, output: &Self) {
        for (first, run) in self.runs(patch) {
            let start = patch.pixels.start + first;
            for (row, own) in
                output.runs(&Patch { pixels: start..start + run.rows, ..patch.clone() })
            {
                relu_mask::apply(&run.block(row..row + own.rows, 0..run.cols), &own);
            }
        }
    }

    /// The patch itself, if a kernel can work on it where it is. It is not empty.
    fn direct<'a, T: Real>(&self, patch: &Patch) -> Option<Block<'a, T>> {
        let (_, run) = self.runs(patch).next().filter(|(_, run)| run.rows == patch.pixels.len())?;
        run.direct::<T>().map(|_| Block::of(&run, &[]))
    }

    /// The patch where it is, if a kernel of `T` can convert it from bf16 in registers. It is not empty.
    #[inline(always)]
    pub fn bf16_pixels<'a, T: Real>(&self, patch: &Patch) -> Option<Bf16Pixels<'a>> {
        let is_bf16 = T::IS_F32 && self.dtype == Dtype::Bf16;
        Bf16Pixels::of(&is_bf16.then(|| self.evenly_spaced(patch, 1))??)
    }

    /// The same patch of consecutive images as one matrix, if all its pixels are evenly spaced rows.
    pub fn evenly_spaced(&self, patch: &Patch, samples: usize) -> Option<Matrix> {
        let pixels = patch.pixels.len();
        let (_, run) = self.runs(patch).next().filter(|(_, run)| run.rows == pixels)?;
        let Dense { first, pitch } = run.stored_as::<u8>(self.dtype)?;
        let pitch = if pixels == 1 { self.strides[0] } else { pitch };
        assert!(patch.sample + samples <= self.shape[0]);
        (samples == 1 || self.strides[0] == pixels * pitch).then(|| {
            let sizes = [samples * pixels, patch.channels.len()];
            // SAFETY: these are the patches, one after the other.
            unsafe { Matrix::new(self.simd, first as usize, self.dtype, sizes, [pitch, 1]) }
        })
    }

    /// The distances between pixels, rows and images, if each pixel's channels are contiguous elements
    /// of `T`.
    pub fn pitches<T: Real>(&self) -> Option<[usize; 3]> {
        let [image, channel, row, pixel] = self.strides;
        (self.dtype == T::DTYPE && channel == 1).then_some([pixel, row, image])
    }

    /// The memory from the element at that index to the last one. [`Self::pitches`] must accept `T`.
    pub fn memory_from<'a, T: Real>(&self, index: [usize; 4]) -> Span<'a, T> {
        assert!(self.dtype == T::DTYPE && (0..4).all(|axis| index[axis] < self.shape[axis]));
        let offset =
            |index: [usize; 4]| (0..4).map(|axis| index[axis] * self.strides[axis]).sum::<usize>();
        let len = offset(self.shape.map(|size| size - 1)) + 1;
        // SAFETY: this spans the operand, which the running op holds.
        unsafe { &std::slice::from_raw_parts(self.address as *const _, len)[offset(index)..] }
    }

    /// The patch itself, or its copy in the buffer.
    pub fn read<'a, T: Real>(&self, patch: &Patch, buffer: Span<'a, T>) -> Block<'a, T> {
        self.direct(patch).unwrap_or_else(|| {
            let block = Block::new(buffer, patch.channels.len());
            self.load(patch, &block);
            block
        })
    }

    /// Has `compute` fill a block that then replaces the patch, or is added to it. As in
    /// `write_gradient`, it may use both buffers too.
    pub fn write<T: Real>(
        &self,
        patch: &Patch,
        mode: WriteMode,
        [first, second]: [Span<T>; 2],
        compute: impl FnOnce(&Block<T>),
    ) {
        let direct = self.direct(patch).filter(|_| mode == WriteMode::Overwrite);
        let results = direct.unwrap_or(Block::new(first, patch.channels.len()));
        compute(&results);
        if mode == WriteMode::Accumulate {
            self.add_to(patch, &results, second);
        }
        if direct.is_none() {
            self.store(patch, &results);
        }
    }

    /// Adds the patch to a block, through a buffer of the block's size.
    pub fn add_to<T: Real>(&self, patch: &Patch, block: &Block<T>, buffer: Span<T>) {
        let (rows, cols) = (patch.pixels.len(), patch.channels.len());
        let present = self.read(patch, buffer);
        let (rows, cols) = if [present.pitch(), block.pitch()] == [cols; 2] {
            (1, rows * cols)
        } else {
            (rows, cols)
        };
        for row in 0..rows {
            combine(
                self.simd,
                BinaryOp::Add,
                block.row(row, cols),
                present.row(row, cols),
                block.row(row, cols),
            );
        }
    }
}
