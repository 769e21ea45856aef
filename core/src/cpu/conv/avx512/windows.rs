//! Finds the pixels that the outputs of a convolution read, where they lie.

use std::ops::Range;
use std::sync::atomic::AtomicU32;

use super::PANEL;
use crate::cpu::conv::staging::Sweep;
use crate::cpu::images::Images;
use crate::cpu::simd::Vector;
use crate::cpu::simd::bf16::{Pairs, interleave};

pub const MAX_TAPS: usize = 16;
pub const LINE: usize = 64;

/// The most channels that are read together.
pub const MAX_CHANNELS: usize = 4096;

/// The taps in the padding read these zeros. Nothing writes them, but as atomics they take no room in
/// the library's file.
static ZEROS: [AtomicU32; MAX_CHANNELS] = [const { AtomicU32::new(0) }; MAX_CHANNELS];

/// The pixels that one output reads. The default is a window that lies wholly in the padding.
#[derive(Clone, Copy, Default)]
pub struct Window {
    /// The address that its first tap would have, even if that is in the padding.
    corner: usize,
    /// A bit for each tap that lies within the image.
    inside: u32,
}

impl Window {
    #[inline(always)]
    pub fn has(self, tap: usize) -> bool {
        self.inside >> tap & 1 == 1
    }
}

/// The windows of all outputs, which are counted in row-major order through the batch.
pub struct Windows {
    first: usize,
    /// The bytes of a pixel's channels in one panel.
    pub panel_bytes: usize,
    /// In bytes, between images, rows and pixels.
    pitches: [usize; 3],
    sizes: [usize; 2],
    sweeps: [Sweep; 2],
    outputs: [usize; 2],
    /// The output columns that read no padding on either side.
    inner_cols: Range<usize>,
    /// In bytes, from the corner to each tap.
    offsets: [usize; MAX_TAPS],
}

impl Windows {
    /// The images must be contiguous panels of f32 or bf16 in each pixel, and a window must not be too large.
    pub fn new(images: &Images, sweeps: [Sweep; 2], outputs: [usize; 2]) -> Option<Self> {
        let ([_, channels, height, width], [down, across]) = (images.shape, sweeps);
        let suits = channels.is_multiple_of(PANEL)
            && !images.shape.contains(&0)
            && down.taps * across.taps <= MAX_TAPS;
        let words = Some(images.as_pairs().unwrap_or(*images)).filter(|_| suits)?;
        let [pixel, row, image] = words.pitches::<f32>()?.map(|pitch| 4 * pitch);
        // Pixels that follow one another through the batch are quicker to list as a single row.
        let is_own = sweeps.iter().all(|own| (own.first, own.stride, own.taps) == (0, 1, 1));
        let is_flat = (height == 1 || row == width * pixel)
            && (images.shape[0] == 1 || image == height * width * pixel);
        let ([height, width], outputs) = match is_own && is_flat && outputs == [height, width] {
            true => ([1, images.shape[0] * height * width], [1, images.shape[0] * height * width]),
            false => ([height, width], outputs),
        };
        let is_inner = |col: &usize| across.taps_within(*col, width).len() == across.taps;
        let start = (0..outputs[1]).find(is_inner).unwrap_or(0);
        Some(Self {
            first: words.memory_from::<f32>([0; 4]).as_ptr() as usize,
            panel_bytes: PANEL * images.dtype().size(),
            pitches: [image, row, pixel],
            sizes: [height, width],
            sweeps,
            outputs,
            inner_cols: start..(0..outputs[1]).rfind(is_inner).map_or(0, |last| last + 1),
            offsets: std::array::from_fn(|tap| {
                let [rows, cols] = [tap / across.taps.max(1), tap % across.taps.max(1)];
                (rows * down.dilation)
                    .wrapping_mul(row)
                    .wrapping_add((cols * across.dilation).wrapping_mul(pixel))
            }),
        })
    }

    /// Each pixel by itself, or the squares of that side that cover the images.
    pub fn of_squares(images: &Images, side: usize) -> Option<Self> {
        let sweep = Sweep { first: 0, stride: side, taps: side, dilation: 1 };
        Self::new(images, [sweep; 2], [2, 3].map(|axis| images.shape[axis].div_ceil(side)))
    }

    /// The 4 x 4 pixels that each 2 x 2 outputs of a kernel of 3 x 3 read.
    pub fn of_tiles(images: &Images, sweeps: [Sweep; 2], outputs: [usize; 2]) -> Option<Self> {
        let sweeps = sweeps.map(|sweep| Sweep { stride: 2, taps: 4, ..sweep });
        Self::new(images, sweeps, outputs.map(|size| size.div_ceil(2)))
    }

    pub fn taps(&self) -> usize {
        self.sweeps[0].taps * self.sweeps[1].taps
    }

    /// The bytes by which a window moves down when it skips the rows that `count` outputs fill.
    pub fn distance_below(&self, count: usize) -> usize {
        (count.div_ceil(self.outputs[1]) * self.sweeps[0].stride).wrapping_mul(self.pitches[1])
    }

    /// Lists the windows of some outputs, which must exist.
    pub fn list(&self, first: usize, mut windows: &mut [Window]) {
        let ([down, across], [image, row, pixel]) = (self.sweeps, self.pitches);
        let bits = |taps: Range<usize>| taps.fold(0, |all, tap| all | 1u32 << tap);
        let (mut line, mut col) = (first / self.outputs[1], first % self.outputs[1]);
        while !windows.is_empty() {
            let (sample, output) = (line / self.outputs[0], line % self.outputs[0]);
            let rows = down.taps_within(output, self.sizes[0]);
            let rows = rows.fold(0, |all, tap| all | 1u32 << (tap * across.taps));
            let top = (down.start(output) as usize).wrapping_mul(row);
            let start = (self.first + sample * image).wrapping_add(top);
            let (own, rest) = windows.split_at_mut(windows.len().min(self.outputs[1] - col));
            let mut corner = start.wrapping_add((across.start(col) as usize).wrapping_mul(pixel));
            for window in own.iter_mut() {
                *window = Window { corner, inside: rows * ((1 << across.taps) - 1) };
                corner = corner.wrapping_add(across.stride.wrapping_mul(pixel));
            }
            let end = col + own.len();
            for edge in
                (col..end.min(self.inner_cols.start)).chain(col.max(self.inner_cols.end)..end)
            {
                own[edge - col].inside = rows * bits(across.taps_within(edge, self.sizes[1]));
            }
            (windows, line, col) = (rest, line + 1, 0);
        }
    }

    /// Where a tap has the channels of a panel. It may only be read or written if the window has that tap.
    #[inline(always)]
    pub fn address(&self, window: Window, tap: usize, panel: usize) -> *mut f32 {
        window
            .corner
            .wrapping_add(self.offsets[tap % MAX_TAPS])
            .wrapping_add(panel * self.panel_bytes) as _
    }

    /// The same for reading, so the padding has an address too.
    #[inline(always)]
    pub fn source(&self, window: Window, tap: usize, panel: usize) -> *const f32 {
        let inside = self.address(window, tap, panel).cast_const();
        std::hint::select_unpredictable(window.has(tap), inside, ZEROS.as_ptr().cast())
    }

    /// # Safety
    /// The window is one of these, and the images have that panel.
    #[inline(always)]
    pub unsafe fn load(&self, window: Window, tap: usize, panel: usize) -> Pairs {
        // SAFETY: the caller vouches for the panel, which is one vector.
        unsafe { Pairs::load(self.source(window, tap, panel)) }
    }

    /// Pairs of two windows' elements, for one half of a panel.
    ///
    /// # Safety
    /// As for [`Self::load`], and it runs within [`crate::cpu::simd::bf16::enter`].
    #[inline(always)]
    pub unsafe fn load_pair(
        &self,
        both: [Window; 2],
        tap: usize,
        panel: usize,
        half: usize,
    ) -> Pairs {
        // SAFETY: the caller vouches for all of it.
        unsafe { interleave(self.load(both[0], tap, panel), self.load(both[1], tap, panel), half) }
    }
}
