//! Packs the patches of images into the strips of AMX, straight from the images. A patch is a row of
//! terms, with the channels of one tap after the other.
//!
//! Positions in a patch count halves of words here, so that one loop copies both bf16 and f32.

use std::ops::Range;

use super::staging::Sweep;
use crate::cpu::gemm::amx::{Form, SIDE, Side, finish_step};
use crate::cpu::images::Images;
use crate::cpu::matrix::{Dense, steps};
use crate::cpu::simd::amx::{LINE, merge_halves};
use crate::cpu::simd::bf16::{self, Pairs};
use crate::cpu::simd::{Span, Vector};
use crate::cpu::strip::Stage;
use crate::cpu::walk::Track;

/// The patches of one group. The channels of each of the source's pixels lie together.
pub struct Patches {
    pub form: Form,
    pub source: Images,
    pub sweeps: [Sweep; 2],
    /// The height and width of the output.
    pub outputs: [usize; 2],
    /// Whether a patch has its taps in reverse order.
    pub is_flipped: bool,
}

/// The patches of up to 32 output pixels.
struct Band {
    count: usize,
    /// The address of each patch's first tap, which may lie in the padding.
    origins: [usize; SIDE],
    /// The rows and the columns of the kernel that lie within the image.
    taps: [[Range<usize>; 2]; SIDE],
    /// A bit for each patch that has no padding.
    inner: u32,
}

impl Patches {
    /// Packs some terms of the patches of some output pixels, which are counted through the batch. The
    /// strips of a left factor hold 32 patches each. Those of a right factor hold 32 of the terms each,
    /// and their depth runs along the pixels.
    pub fn pack(&self, [pixels, terms]: [Range<usize>; 2], side: Side, strips: Span<f32>) {
        let form = self.form;
        let [count, depth] = if side == Side::Left {
            [pixels.len(), terms.len()]
        } else {
            [terms.len(), pixels.len()]
        };
        let out = strips[..form.packed_len(count, depth)].as_ptr() as *mut f32;
        let [strip_len, step_len] = [depth, SIDE].map(|len| form.packed_len(1, len));
        let pitches =
            if side == Side::Left { [strip_len, step_len] } else { [step_len, strip_len] };
        let (lines, stage) = (self.source.dtype().size() / 2, Stage::<f32>::new());
        assert!(pixels.end <= self.source.shape[0] * self.outputs[0] * self.outputs[1]);
        assert!(terms.end <= self.source.shape[1] * self.sweeps[0].taps * self.sweeps[1].taps);
        for (band_index, own) in steps(pixels.len(), SIDE).enumerate() {
            let band = self.band(pixels.start + own.start..pixels.start + own.end);
            let pack_band = {
                #[inline(always)]
                || {
                    for (index, first) in terms.clone().step_by(SIDE).enumerate() {
                        let tiles = out.wrapping_add(band_index * pitches[0] + index * pitches[1]);
                        // Rows of bf16 are the lines of left tiles as they are.
                        let is_direct = form == Form::Bf16 && side == Side::Left;
                        let rows =
                            if is_direct { tiles } else { stage.span().as_ptr() as *mut f32 };
                        let block = Dense { first: rows, pitch: lines * LINE };
                        // SAFETY: the block has 32 whole rows, and these are the tiles of one step.
                        unsafe {
                            for line in 0..lines {
                                let start = lines * first + line * SIDE;
                                let halves = start..(start + SIDE).min(lines * terms.end);
                                self.copy_lines(&band, halves, block.from(0, line * LINE));
                            }
                            if !is_direct {
                                finish_step(form, block, side, tiles);
                            }
                        }
                    }
                }
            };
            // SAFETY: a processor with AMX has these instructions.
            unsafe { bf16::enter(pack_band) };
        }
    }

    fn band(&self, pixels: Range<usize>) -> Band {
        let (Track { address, layout, dtype }, [down, across]) = (self.source.into(), self.sweeps);
        let [image_bytes, row_bytes, col_bytes] =
            [0, 2, 3].map(|axis| layout.strides[axis] * dtype.size());
        let [height, width] = self.outputs;
        let mut band = Band {
            count: pixels.len(),
            origins: [0; SIDE],
            taps: [const { [0..0, 0..0] }; SIDE],
            inner: 0,
        };
        for line in pixels.start / width..pixels.end.div_ceil(width) {
            let rows = down.taps_within(line % height, self.source.shape[2]);
            let start = (address + line / height * image_bytes)
                .wrapping_add_signed(down.start(line % height).wrapping_mul(row_bytes as isize));
            for pixel in pixels.start.max(line * width)..pixels.end.min((line + 1) * width) {
                let (index, col) = (pixel - pixels.start, pixel - line * width);
                let cols = across.taps_within(col, self.source.shape[3]);
                band.origins[index] =
                    start.wrapping_add_signed(across.start(col).wrapping_mul(col_bytes as isize));
                band.inner |=
                    u32::from(rows.len() == down.taps && cols.len() == across.taps) << index;
                band.taps[index] = [rows.clone(), cols];
            }
        }
        band
    }

    /// Writes a line for each of 32 patches, with at most 32 of their halves and then zeros.
    #[inline(always)]
    unsafe fn copy_lines(&self, band: &Band, halves: Range<usize>, out: Dense<f32>) {
        let (Track { layout, dtype, .. }, [down, across]) = (self.source.into(), self.sweeps);
        let tap_len = self.source.shape[1] * dtype.size() / 2;
        let [row_bytes, col_bytes] = [(2, down), (3, across)].map(|(axis, sweep)| {
            (layout.strides[axis] * dtype.size()).wrapping_mul(sweep.dilation)
        });
        // A run is one tap, or a whole row of the kernel if that is contiguous and a tap is no whole lines.
        let is_row = !self.is_flipped && col_bytes == 2 * tap_len && !tap_len.is_multiple_of(SIDE);
        let run_taps = if is_row { across.taps } else { 1 };
        let mut position = halves.start;
        while position < halves.end {
            let first_tap = position / (run_taps * tap_len) * run_taps;
            let (run_start, end) =
                (first_tap * tap_len, halves.end.min((first_tap + run_taps) * tap_len));
            let tap =
                if self.is_flipped { down.taps * across.taps - 1 - first_tap } else { first_tap };
            let (tap_row, tap_col) = (tap / across.taps, tap % across.taps);
            // From a patch's origin to where the line's first half would lie, if it were of this run.
            let offset = (tap_row.wrapping_mul(row_bytes))
                .wrapping_add(tap_col.wrapping_mul(col_bytes))
                .wrapping_add(halves.start.wrapping_sub(run_start).wrapping_mul(2));
            let bits = |range: Range<usize>| {
                let below =
                    |bound: usize| (1u64 << (bound.clamp(position, end) - halves.start)) - 1;
                (below(range.end) & !below(range.start)) as u32
            };
            let whole = bits(position..end);
            for (index, origin) in band.origins[..band.count].iter().enumerate() {
                let [rows, cols] = &band.taps[index];
                let mask = match band.inner >> index & 1 == 1 {
                    true => whole,
                    false if !rows.contains(&tap_row) => 0,
                    false if is_row => {
                        bits(run_start + cols.start * tap_len..run_start + cols.end * tap_len)
                    }
                    false => {
                        if cols.contains(&tap_col) {
                            whole
                        } else {
                            0
                        }
                    }
                };
                let line = out.from(index, 0).first;
                // SAFETY: the caller vouches for the line, and the mask holds only taps within the image.
                unsafe {
                    let mut merged =
                        if position == halves.start { Pairs::of(0.0) } else { Pairs::load(line) };
                    if mask != 0 {
                        merged =
                            merge_halves(merged, origin.wrapping_add(offset) as *const u16, mask);
                    }
                    merged.store(line);
                }
            }
            position = end;
        }
        for index in if halves.is_empty() { 0 } else { band.count }..SIDE {
            // SAFETY: the caller vouches for the line.
            unsafe { Pairs::of(0.0).store(out.from(index, 0).first) };
        }
    }
}
