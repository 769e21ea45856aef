//! Quantizes the rows of a panel, and puts their codes where `unpack` finds them.

use half::f16;

use super::fit::{self, Lanes, lanes, nearest, ratio};
use super::unpack::QUADS;
use crate::cpu::simd::Simd;
use crate::ops::quantized::{Format, GROUP, PANEL_ROWS};

const LONGEST_BLOCK: usize = Format::Q6K.block_len();
const ZEROS: Lanes = [0.0; PANEL_ROWS];

type Words = [u32; PANEL_ROWS];

/// Fills a panel from up to sixteen rows of `cols`. Says whether the format can hold them, which it
/// cannot if a value is not finite, or so large that its scale overflows an f16.
pub fn quantize_panel(format: Format, rows: &[f32], cols: usize, panel: &mut [u8]) -> bool {
    let (len, mut fits) = (format.block_len(), true);
    let mut columns = [ZEROS; LONGEST_BLOCK];
    for (index, out) in panel.chunks_mut(PANEL_ROWS * format.block_bytes()).enumerate() {
        for (lane, row) in rows.chunks(cols).enumerate() {
            for (column, &value) in columns.iter_mut().zip(&row[index * len..][..len]) {
                column[lane] = value;
                fits &= value.is_finite();
            }
        }
        let mut block = Block { format, halves: [[f16::ZERO; PANEL_ROWS]; 2], words: [[0; _]; _] };
        Simd::best().vectorize(
            #[inline(always)]
            || block.fill(&columns[..len]),
        );
        let halves = block.halves[..format.halves()].as_flattened();
        fits &= halves.iter().all(|half| half.is_finite());
        let (front, back) = out.split_at_mut(2 * halves.len());
        front
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(halves)
            .for_each(|(to, half)| *to = half.to_le_bytes());
        back.copy_from_slice(bytemuck::cast_slice(&block.words[..format.words()]));
    }
    fits
}

/// One block of each of the panel's rows.
struct Block {
    format: Format,
    halves: [[f16; PANEL_ROWS]; 2],
    words: [Words; Format::Q6K.words()],
}

impl Block {
    #[inline(always)]
    fn fill(&mut self, columns: &[Lanes]) {
        let (groups, bits) = (columns.as_chunks::<GROUP>().0, self.format.bits());
        // For each half of a group.
        let [mut scales, mut offsets] = [[ZEROS; 2 * LONGEST_BLOCK / GROUP]; 2];
        match self.format {
            Format::Q8_0 | Format::Q4_0 | Format::Q5_0 => {
                scales[..2].fill(self.set_half(0, fit::symmetric(&groups[0], bits)));
            }
            Format::Q4_1 | Format::Q5_1 => {
                let [scale, offset] = fit::with_offset(&groups[0], bits, f32::MAX);
                scales[..2].fill(self.set_half(0, scale));
                offsets[..2].fill(self.set_half(1, offset));
            }
            Format::Q4K | Format::Q5K => {
                for (index, group) in groups.iter().enumerate() {
                    let [scale, offset] = fit::with_offset(group, bits, 0.0);
                    scales[2 * index..][..2].fill(scale);
                    offsets[2 * index..][..2].fill(lanes!(row => -offset[row]));
                }
                self.set_six_bit_factors(0, &mut scales);
                self.set_six_bit_factors(1, &mut offsets);
                offsets.as_flattened_mut().iter_mut().for_each(|offset| *offset = -*offset);
            }
            Format::Q6K => {
                for (scale, half) in scales.iter_mut().zip(columns.as_chunks::<{ GROUP / 2 }>().0) {
                    *scale = fit::symmetric(half, bits);
                }
                let factors = self.share_scale(0, &mut scales, [-128.0, 127.0]);
                for (index, factor) in factors.iter().enumerate() {
                    self.put(48 + index / 4, index % 4 * 8, factor, 0, 0xFF);
                }
            }
        }

        let (zero, levels) = (self.format.zero(), (1 << bits) as f32);
        let least = if self.format.has_offset() { 0.0 } else { -levels / 2.0 };
        for (index, quad) in columns.as_chunks::<4>().0.iter().enumerate() {
            let (scale, offset) = (&scales[index / 4], &offsets[index / 4]);
            let (density, mut codes): (Lanes, Words) =
                (lanes!(row => ratio(1.0, scale[row])), [0; _]);
            for (byte, x) in quad.iter().enumerate() {
                for row in 0..PANEL_ROWS {
                    let code = nearest(
                        (x[row] - offset[row]) * density[row],
                        [least, least + levels - 1.0],
                    );
                    codes[row] |= (low_bits(code).wrapping_add(zero as u32) & 0xFF) << (8 * byte);
                }
            }
            self.put_codes(index / QUADS, index % QUADS, &codes);
        }
    }

    /// Gives the values as they are stored.
    #[inline(always)]
    fn set_half(&mut self, index: usize, values: Lanes) -> Lanes {
        self.halves[index] = values.map(f16::from_f32);
        self.halves[index].map(f16::to_f32)
    }

    /// Makes the values multiples of one f16 field, and gives those factors. The peak gets the longer end.
    #[inline(always)]
    fn share_scale(
        &mut self,
        field: usize,
        values: &mut [Lanes; 16],
        bounds: [f32; 2],
    ) -> [Words; 16] {
        let (peak, end) = (fit::peak(values), if bounds[0] < 0.0 { bounds[0] } else { bounds[1] });
        let unit = self.set_half(field, lanes!(row => peak[row] / end));
        let mut factors = [[0; PANEL_ROWS]; 16];
        for (factors, values) in factors.iter_mut().zip(values) {
            for row in 0..PANEL_ROWS {
                let factor = nearest(ratio(values[row], unit[row]), bounds);
                (factors[row], values[row]) = (low_bits(factor), factor * unit[row]);
            }
        }
        factors
    }

    #[inline(always)]
    fn set_six_bit_factors(&mut self, field: usize, values: &mut [Lanes; 16]) {
        let factors = self.share_scale(field, values, [0.0, 63.0]);
        for (group, factor) in factors.iter().step_by(2).enumerate() {
            if group < 4 {
                self.put(field, group * 8, factor, 0, 0x3F);
            } else {
                self.put(2, group % 4 * 8 + 4 * field, factor, 0, 0xF);
                self.put(field, group % 4 * 8 + 6, factor, 4, 0x3);
            }
        }
    }

    #[inline(always)]
    fn put_codes(&mut self, group: usize, quad: usize, codes: &Words) {
        const NIBBLES: u32 = 0x0F0F_0F0F;
        const LOW_BITS: u32 = 0x0101_0101;
        let (short, long) = ((quad % 4, quad / 4 * 4), (group / 2 * QUADS + quad, group % 2 * 4));
        match self.format {
            Format::Q8_0 => self.put(quad, 0, codes, 0, u32::MAX),
            Format::Q4_0 | Format::Q4_1 => self.put(short.0, short.1, codes, 0, NIBBLES),
            Format::Q5_0 | Format::Q5_1 => {
                self.put(1 + short.0, short.1, codes, 0, NIBBLES);
                self.put(0, quad, codes, 4, LOW_BITS);
            }
            Format::Q4K => self.put(3 + long.0, long.1, codes, 0, NIBBLES),
            Format::Q5K => {
                self.put(11 + long.0, long.1, codes, 0, NIBBLES);
                self.put(3 + quad, group, codes, 4, LOW_BITS);
            }
            Format::Q6K => {
                let (half, within) = (group / 4, group % 4);
                self.put(16 * half + within % 2 * QUADS + quad, within / 2 * 4, codes, 0, NIBBLES);
                self.put(32 + half * QUADS + quad, 2 * within, codes, 4, 3 * LOW_BITS);
            }
        }
    }

    /// Takes the bits from `from` on that the mask selects, and puts them into a word from `to` on.
    #[inline(always)]
    fn put(&mut self, word: usize, to: usize, values: &Words, from: u32, mask: u32) {
        for (word, value) in self.words[word].iter_mut().zip(values) {
            *word |= (value >> from & mask) << to;
        }
    }
}

/// The low bits of a small whole number, in two's complement. A cast would not be vectorized.
#[inline(always)]
fn low_bits(whole: f32) -> u32 {
    (whole + 12_582_912.0).to_bits() & 0xFF
}
