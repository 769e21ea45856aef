//! Cuts a convolution's outputs into units, and copies what a unit reads into one padded block.

use std::ops::Range;

use crate::base::Result;
use crate::cpu::block::Block;
use crate::cpu::images::{Images, Patch};
use crate::cpu::simd::{Real, Simd, Span, map_chunks};
use crate::cpu::workspace::Workspace;

/// A unit has about so many output pixels: enough to pay for packing the weights, and at most so
/// many that what it stages stays in the second-level cache.
const UNIT_PIXELS: Range<usize> = 200..800;
const STAGED_ELEMENTS: usize = 64 << 10;
/// A longer row of outputs is cut into several units.
const WHOLE_ROW: usize = 2 * UNIT_PIXELS.end;

/// Along one axis, tap `t` of output `o` reads the position `first + o * stride + t * dilation`.
#[derive(Clone, Copy)]
pub struct Sweep {
    pub first: isize,
    pub stride: usize,
    pub taps: usize,
    pub dilation: usize,
}

impl Sweep {
    fn extent(&self, outputs: usize) -> usize {
        (outputs - 1) * self.stride + self.taps.saturating_sub(1) * self.dilation + 1
    }

    /// The position of the first tap of an output.
    pub fn start(&self, output: usize) -> isize {
        self.first + (output * self.stride) as isize
    }

    /// The taps of an output that lie within an axis of this size.
    #[inline(always)]
    pub fn taps_within(&self, output: usize, size: usize) -> Range<usize> {
        let start = self.start(output);
        if start >= 0 && start as usize + self.extent(1) <= size {
            return 0..self.taps;
        }
        let [begin, end] = [-start, size as isize - start]
            .map(|distance| (distance.max(0) as usize).div_ceil(self.dilation).min(self.taps));
        begin..end
    }

    /// How so many outputs read their staged copy. Where the taps would skip most of it, each tap
    /// gets a strip of only what it reads.
    fn staged(&self, outputs: usize) -> Self {
        match outputs.saturating_mul(self.taps) < self.extent(outputs) {
            true => Self { first: 0, stride: 1, dilation: outputs, ..*self },
            false => Self { first: 0, ..*self },
        }
    }

    /// What some outputs read of an axis of this size, in ascending order of their staged places.
    fn runs(self, staged: Self, outputs: Range<usize>, size: usize) -> impl Iterator<Item = Run> {
        let (strips, len, step) =
            match (staged.stride, staged.dilation) == (self.stride, self.dilation) {
                true => (1, self.extent(outputs.len()), 1),
                false => (self.taps, outputs.len(), self.stride),
            };
        (0..strips).filter_map(move |tap| {
            let start = self.start(outputs.start) + (tap * self.dilation) as isize;
            let [begin, end] = [-start, size as isize - start]
                .map(|distance| (distance.max(0) as usize).div_ceil(step).min(len));
            let place = tap * staged.dilation;
            (begin < end).then(|| Run {
                places: place + begin..place + end,
                first: (start + (begin * step) as isize) as usize,
                step,
            })
        })
    }
}

/// Neighbouring staged places, and the evenly spaced positions in the image that they hold.
struct Run {
    places: Range<usize>,
    first: usize,
    step: usize,
}

/// Whole images, some output rows of one, or a part of a row.
pub struct Unit {
    pub samples: Range<usize>,
    pub rows: Range<usize>,
    pub cols: Range<usize>,
}

pub struct Staging {
    source: Images,
    sweeps: [Sweep; 2],
    staged: [Sweep; 2],
    /// The height and width of the output.
    outputs: [usize; 2],
    /// Of a full unit.
    samples: usize,
    rows: usize,
    cols: usize,
    channels: usize,
    /// Between the staged pixels, rows and images.
    pitches: [usize; 3],
    /// Whether nothing is copied, so that those are the source's own.
    is_in_place: bool,
}

impl Staging {
    /// For at most so many channels at a time. The source has some samples. The units follow from
    /// the shapes alone.
    pub fn new(source: Images, sweeps: [Sweep; 2], outputs: [usize; 2], channels: usize) -> Self {
        Self::with_pixels(source, sweeps, outputs, channels, Self::usual_pixels(sweeps, channels))
    }

    pub fn usual_pixels(sweeps: [Sweep; 2], channels: usize) -> usize {
        let per_pixel = channels.saturating_mul(sweeps[0].stride * sweeps[1].stride);
        (STAGED_ELEMENTS / per_pixel).clamp(UNIT_PIXELS.start, UNIT_PIXELS.end)
    }

    /// With about so many output pixels in a unit, but at least a row, unless that is very long.
    pub fn with_pixels(
        source: Images,
        sweeps: [Sweep; 2],
        outputs: [usize; 2],
        channels: usize,
        pixels: usize,
    ) -> Self {
        let evenly = |len: usize, most: usize| len.div_ceil(len.div_ceil(most.max(1)));
        let (samples, rows) = (
            evenly(source.shape[0], pixels / (outputs[0] * outputs[1])),
            evenly(outputs[0], pixels / outputs[1]),
        );
        let cols =
            if outputs[1] > WHOLE_ROW { evenly(outputs[1], UNIT_PIXELS.end) } else { outputs[1] };
        let staged = [sweeps[0].staged(rows), sweeps[1].staged(cols)];
        // Pixels a power of two apart would share a few sets of the cache.
        let pixel = if channels.is_multiple_of(128) { channels + 16 } else { channels };
        let row = pixel.saturating_mul(staged[1].extent(cols));
        Self {
            source,
            sweeps,
            staged,
            outputs,
            samples,
            rows,
            cols,
            channels,
            pitches: [pixel, row, row.saturating_mul(staged[0].extent(rows))],
            is_in_place: false,
        }
    }

    /// Leaves the source where it is if each output reads just its own pixel, and that needs no converting.
    pub fn in_place_if_possible<T: Real>(self) -> Self {
        let is_pointwise =
            self.sweeps.iter().all(|own| (own.first, own.stride, own.taps) == (0, 1, 1));
        match self
            .source
            .pitches::<T>()
            .filter(|_| is_pointwise && self.source.shape[2..] == self.outputs)
        {
            Some(pitches) => Self { pitches, is_in_place: true, ..self },
            None => self,
        }
    }

    /// The elements of the staged block.
    pub fn len(&self) -> usize {
        if self.is_in_place { 0 } else { self.pitches[2].saturating_mul(self.samples) }
    }

    /// The output pixels of a full unit.
    pub fn pixels(&self) -> usize {
        self.samples * self.rows * self.cols
    }

    pub fn taps(&self) -> usize {
        self.sweeps[0].taps * self.sweeps[1].taps
    }

    pub fn units(&self) -> usize {
        self.source.shape[0].div_ceil(self.samples)
            * self.outputs[0].div_ceil(self.rows)
            * self.outputs[1].div_ceil(self.cols)
    }

    pub fn unit(&self, index: usize) -> Unit {
        let (per_sample, per_row) =
            (self.outputs[0].div_ceil(self.rows), self.outputs[1].div_ceil(self.cols));
        let part =
            |index: usize, step: usize, len: usize| index * step..len.min((index + 1) * step);
        Unit {
            samples: part(index / per_row / per_sample, self.samples, self.source.shape[0]),
            rows: part(index / per_row % per_sample, self.rows, self.outputs[0]),
            cols: part(index % per_row, self.cols, self.outputs[1]),
        }
    }

    /// The unit's output pixels, image by image, each with the number of its first among them.
    pub fn patches(
        &self,
        unit: &Unit,
        channels: Range<usize>,
    ) -> impl Iterator<Item = (usize, Patch)> {
        let first = unit.rows.start * self.outputs[1] + unit.cols.start;
        let pixels = first..first + unit.rows.len() * unit.cols.len();
        unit.samples.clone().enumerate().map(move |(index, sample)| {
            (
                index * pixels.len(),
                Patch { sample, pixels: pixels.clone(), channels: channels.clone() },
            )
        })
    }

    pub fn pixels_of(&self, unit: &Unit) -> usize {
        unit.samples.len() * unit.rows.len() * unit.cols.len()
    }

    /// Where the first tap of one of a unit's pixels is staged.
    pub fn origin(&self, pixel: usize) -> usize {
        let (line, col) = (pixel / self.cols, pixel % self.cols);
        line / self.rows * self.pitches[2]
            + self.offset(line % self.rows * self.staged[0].stride, col * self.staged[1].stride)
    }

    /// From a staged pixel to one so far down and across.
    pub fn offset(&self, rows: usize, cols: usize) -> usize {
        rows * self.pitches[1] + cols * self.pitches[0]
    }

    /// The offsets of a unit's pixels, and those of each channel's taps, which with `is_flipped` go
    /// backward. A shorter unit, or fewer channels, take the start of them.
    pub fn tables<'a>(
        &self,
        memory: &'a mut Workspace,
        is_flipped: bool,
    ) -> Result<[&'a [usize]; 2]> {
        let [down, across] = self.staged;
        let table = memory.table(self.pixels() + self.channels * self.taps())?;
        let (pixels, taps) = table.split_at_mut(self.pixels());
        for (line, offsets) in pixels.chunks_mut(self.cols).enumerate() {
            let first = self.origin(line * self.cols);
            offsets
                .iter_mut()
                .enumerate()
                .for_each(|(col, offset)| *offset = first + self.offset(0, col * across.stride));
        }
        for index in 0..taps.len() {
            taps[index] = match index.checked_sub(self.taps()) {
                Some(before) => taps[before] + 1,
                None => {
                    let tap = if is_flipped { self.taps() - 1 - index } else { index };
                    self.offset(
                        tap / across.taps * down.dilation,
                        tap % across.taps * across.dilation,
                    )
                }
            };
        }
        Ok([pixels, taps])
    }

    /// Turns the staged channels, which were widened from bf16, into pairs at the start of each pixel.
    pub fn join_channels(&self, block: Span<f32>) {
        for pixel in block[..self.len()].chunks_exact(self.pitches[0]) {
            let (pairs, rest) = pixel[..self.channels].as_chunks();
            for (slot, [lower, upper]) in pixel.iter().zip(pairs) {
                slot.set(pair_of(lower.get(), upper.get()));
            }
            rest.iter().for_each(|last| pixel[pairs.len()].set(pair_of(last.get(), 0.0)));
        }
    }

    /// Whether each output in an even place has the next one beside it, in every unit.
    pub fn has_even_rows(&self) -> bool {
        (self.cols | self.outputs[1]).is_multiple_of(2)
    }

    /// Turns each staged element, which was widened from bf16, into a pair with the one that the same tap of
    /// the next output reads.
    pub fn join_outputs(&self, simd: Simd, block: Span<f32>) {
        let (len, distance) = (self.len(), self.offset(0, self.staged[1].stride));
        let (own, next) = (&block[..len - distance], &block[distance..len]);
        simd.vectorize(
            #[inline(always)]
            move || map_chunks(own, next, own, pair_of),
        );
    }

    /// Returns the memory that the offsets are of: `block`, unless the source serves in place.
    pub fn stage<'a, T: Real>(
        &self,
        unit: &Unit,
        channels: Range<usize>,
        block: Span<'a, T>,
    ) -> Span<'a, T> {
        if self.is_in_place {
            return self.source.memory_from([
                unit.samples.start,
                channels.start,
                unit.rows.start,
                unit.cols.start,
            ]);
        }
        let [pixel, row_pitch, image] = self.pitches;
        let runs = |axis: usize, outputs: &Range<usize>| {
            self.sweeps[axis].runs(self.staged[axis], outputs.clone(), self.source.shape[2 + axis])
        };
        let clear = |span: Span<T>| span.iter().for_each(|slot| slot.set(T::ZERO));
        for (sample, image) in unit.samples.clone().zip(block.chunks(image)) {
            let mut written = 0;
            for rows in runs(0, &unit.rows) {
                for (place, row) in rows.places.zip((rows.first..).step_by(rows.step)) {
                    for cols in runs(1, &unit.cols) {
                        let source = self.source.stepped(3, cols.first, cols.step);
                        let (first, start) =
                            (row * source.shape[3], place * row_pitch + cols.places.start * pixel);
                        let pixels = first..first + cols.places.len();
                        clear(&image[written..start]);
                        let patch = Patch { sample, pixels, channels: channels.clone() };
                        source.load(&patch, &Block::new(&image[start..], pixel));
                        written = start + cols.places.len() * pixel;
                    }
                }
            }
            clear(&image[written..]);
        }
        block
    }
}

/// Both numbers must be exact in bf16.
#[inline(always)]
fn pair_of(lower: f32, upper: f32) -> f32 {
    f32::from_bits(lower.to_bits() >> 16 | upper.to_bits() & 0xFFFF_0000)
}
