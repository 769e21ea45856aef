//! The structs of `kernels/images.cuh`, `chunks.cuh` and `window.cuh`.

use bytemuck::{Pod, Zeroable};

use super::arguments::{PACK, WIDEST_ACCESS, access};
use super::constants::Collector;
use super::driver::BLOCK;
use crate::base::Dims;
use crate::memory::View;
use crate::ops::window::Window;

/// The packs of channels that a block sums together: 256 bytes of f32.
const BAND: usize = 16;

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Divisor {
    pub value: usize,
    reciprocal: u64,
}

impl Divisor {
    /// An empty axis has no elements to number, so 0 becomes 1.
    pub fn new(value: usize) -> Self {
        let value = value.max(1);
        Self { value, reciprocal: u64::MAX / value as u64 }
    }
}

/// All zeros if it is absent.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Images {
    address: usize,
    strides: [usize; 4],
    dtype: u32,
    access: u32,
}

impl Images {
    /// A vector runs along the channels. Any other view may lack the last axes.
    pub fn of<'a>(view: impl Into<Option<&'a View>>) -> Self {
        view.into().map_or(Self::default(), |view| {
            let (mut strides, first) = ([0; 4], usize::from(view.rank() == 1));
            strides[first..first + view.rank()].copy_from_slice(view.strides());
            Self {
                address: view.address(),
                strides,
                dtype: view.dtype() as u32,
                access: access::STRIDED,
            }
        })
    }

    /// For a streaming kernel, which can take a pack of channels with no check and no division if
    /// the channels lie together and the pixels are evenly spaced.
    pub fn streamed<'a>(view: impl Into<Option<&'a View>>, pack: usize) -> Self {
        let view = view.into();
        let (images, Some(view)) = (Self::of(view), view) else { return Self::default() };
        let [samples, channels, height, width] = extents(view.shape());
        let spans = [(samples, 0, height * width), (height, 2, width), (width, 3, 1)];
        let mut moving = spans.into_iter().filter(|&(extent, ..)| extent > 1);
        let pitch = moving.clone().next_back().map_or(0, |(_, axis, _)| images.strides[axis]);
        let is_aligned = images.strides[1] == 1
            && channels.is_multiple_of(pack)
            && (images.address | (pitch * view.dtype().size())).is_multiple_of(WIDEST_ACCESS)
            && moving.all(|(_, axis, pixels)| images.strides[axis] == pixels * pitch);
        if !is_aligned {
            return images;
        }
        let [sample_stride, ..] = images.strides;
        Self { strides: [sample_stride, 1, 0, pitch], access: access::ALIGNED, ..images }
    }

    pub fn name_constants(&self, constants: &mut Collector) {
        constants.word(&self.dtype);
        constants.uses_dtype(self.dtype);
    }
}

/// With 1 for a missing height or width.
fn extents(shape: &Dims) -> [usize; 4] {
    std::array::from_fn(|axis| shape.get(axis).copied().unwrap_or(1))
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Pixels([Divisor; 2]);

impl Pixels {
    pub fn new(sizes: [usize; 2]) -> Self {
        Self(sizes.map(Divisor::new))
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Cells {
    pixels: Pixels,
    packs: Divisor,
    channels: usize,
    pub count: usize,
}

impl Cells {
    pub fn of(shape: &Dims) -> Self {
        Self::in_packs(shape, PACK)
    }

    pub fn in_packs(shape: &Dims, pack: usize) -> Self {
        let [samples, channels, height, width] = extents(shape);
        let packs = channels.div_ceil(pack);
        Self {
            pixels: Pixels::new([height, width]),
            packs: Divisor::new(packs),
            channels,
            count: samples * height * width * packs,
        }
    }

    pub fn blocks(&self) -> usize {
        self.count.div_ceil(BLOCK)
    }
}

/// Whose pixels are summed together.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Batch,
    Sample,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Chunks {
    pixels: Pixels,
    per_owner: Divisor,
    bands: Divisor,
    repeats: Divisor,
    pub owners: usize,
    pub owner_pixels: usize,
    length: usize,
    channels: usize,
    width: usize,
    /// One for each block.
    pub tasks: usize,
}

impl Chunks {
    pub fn of(shape: &Dims, owner: Owner) -> Self {
        Self::in_packs(shape, owner, PACK)
    }

    /// Sixteen pixels for each thread keep the error of a sum small, and give it enough blocks.
    pub fn in_packs(shape: &Dims, owner: Owner, pack: usize) -> Self {
        let [samples, channels, rows, cols] = extents(shape);
        let (owners, owned) = if owner == Owner::Sample { (samples, 1) } else { (1, samples) };
        let packs = channels.div_ceil(pack);
        let width = packs.min(BAND).next_power_of_two();
        let whole = Self {
            pixels: Pixels::new([rows, cols]),
            bands: Divisor::new(packs.div_ceil(width)),
            owners,
            owner_pixels: owned * rows * cols,
            channels,
            width,
            ..Default::default()
        };
        whole.cut(16 * BLOCK / width, 1)
    }

    /// Into chunks of `length` pixels, each of which `repeats` blocks visit.
    pub fn cut(self, length: usize, repeats: usize) -> Self {
        let count = self.owner_pixels.div_ceil(length);
        Self {
            per_owner: Divisor::new(count),
            repeats: Divisor::new(repeats),
            length,
            tasks: self.owners * count * self.bands.value.min(self.channels) * repeats,
            ..self
        }
    }

    pub fn length(&self) -> usize {
        self.length
    }

    /// Of each owner.
    pub fn count(&self) -> usize {
        self.owner_pixels.div_ceil(self.length)
    }
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Slide {
    stride: Divisor,
    dilation: Divisor,
    kernel: usize,
    padding: usize,
    size: usize,
    outputs: usize,
}

impl Slide {
    /// Fixes the window, but not the sizes of the images.
    pub fn name_constants(&self, constants: &mut Collector) {
        for divisor in [&self.stride, &self.dilation] {
            constants.word(&divisor.value);
            constants.word(&divisor.reciprocal);
        }
        constants.word(&self.kernel);
        constants.word(&self.padding);
    }

    /// Along the height and the width, given the shapes of the images and of the positions.
    pub fn both(window: &Window, x: &Dims, slid: &Dims) -> [Self; 2] {
        [0, 1].map(|axis| Self {
            stride: Divisor::new(window[axis].stride),
            dilation: Divisor::new(window[axis].dilation),
            kernel: window[axis].kernel,
            padding: window[axis].padding,
            size: x[2 + axis],
            outputs: slid[2 + axis],
        })
    }
}
