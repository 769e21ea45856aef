//! Takes the blocks of a panel apart, for as many of its rows as a vector has lanes.

use half::f16;

use super::dots::Dots;
use crate::cpu::simd::{Vector, Widen};
use crate::ops::quantized::{Format, GROUP, PANEL_ROWS};

/// The vectors that hold a group's codes, four in each lane.
pub const QUADS: usize = GROUP / 4;

/// One group of weights of each lane's row.
pub struct Unpacked<V> {
    pub codes: [V; QUADS],
    /// Of the first and of the second half. They differ only in `Q6_K`.
    pub scales: [V; 2],
    /// Where the format has one.
    pub offset: V,
}

/// The block of a panel that holds a group, seen from the first of some rows.
struct Fields {
    halves: *const f16,
    words: *const f32,
}

impl Fields {
    #[inline(always)]
    unsafe fn half<V: Vector<Lane = f32>>(&self, index: usize) -> V {
        // SAFETY: the caller vouches for the field.
        unsafe { <f16 as Widen<f32>>::load(self.halves.add(index * PANEL_ROWS)) }
    }

    /// The bits of a word from `shift` on that the mask selects.
    #[inline(always)]
    unsafe fn bits<V: Vector<Lane = f32>>(&self, word: usize, shift: usize, mask: u32) -> V {
        // SAFETY: the caller vouches for the word.
        let word = unsafe { V::load(self.words.add(word * PANEL_ROWS)) };
        word.shift_words_right(shift as u32).and(V::splat(f32::from_bits(mask)))
    }
}

/// # Safety
/// The panel has this group, its rows from `lane` on fill a vector, and this runs within [`Dots::enter`].
#[inline(always)]
pub unsafe fn unpack<D: Dots>(
    format: Format,
    panel: *const u8,
    group: usize,
    lane: usize,
) -> Unpacked<D::Vector> {
    const NIBBLES: u32 = 0x0F0F_0F0F;
    const LOW_BITS: u32 = 0x0101_0101;
    let per_block = format.block_len() / GROUP;
    let block = panel.wrapping_add(group / per_block * PANEL_ROWS * format.block_bytes());
    let (group, zero) = (group % per_block, D::Vector::of(0.0));
    let fields = Fields {
        halves: block.cast::<f16>().wrapping_add(lane),
        words: block
            .wrapping_add(2 * PANEL_ROWS * format.halves())
            .cast::<f32>()
            .wrapping_add(lane),
    };
    // SAFETY: the format has each of these fields and words.
    unsafe {
        macro_rules! bits {
            ($word:expr, $shift:expr, $mask:expr) => {
                fields.bits::<D::Vector>($word, $shift, $mask)
            };
        }
        let mut codes = [zero; QUADS];
        for (quad, codes) in codes.iter_mut().enumerate() {
            // A short block's low nibbles are its first half, and a long block's are every other group.
            let (short, long) =
                ((quad % 4, quad / 4 * 4), (group / 2 * QUADS + quad, group % 2 * 4));
            *codes = match format {
                Format::Q8_0 => bits!(quad, 0, u32::MAX),
                Format::Q4_0 | Format::Q4_1 => bits!(short.0, short.1, NIBBLES),
                Format::Q5_0 | Format::Q5_1 => bits!(1 + short.0, short.1, NIBBLES)
                    .or(bits!(0, quad, LOW_BITS).shift_words_left(4)),
                Format::Q4K => bits!(3 + long.0, long.1, NIBBLES),
                Format::Q5K => {
                    bits!(11 + long.0, long.1, NIBBLES)
                        .or(bits!(3 + quad, group, LOW_BITS).shift_words_left(4))
                }
                Format::Q6K => {
                    let (half, within) = (group / 4, group % 4);
                    let low = bits!(16 * half + within % 2 * QUADS + quad, within / 2 * 4, NIBBLES);
                    let high = bits!(32 + half * QUADS + quad, 2 * within, 3 * LOW_BITS);
                    low.or(high.shift_words_left(4))
                }
            };
        }

        let scale: D::Vector = fields.half(0);
        let (scales, offset) = match format {
            Format::Q8_0 | Format::Q4_0 | Format::Q5_0 => ([scale; 2], zero),
            Format::Q4_1 | Format::Q5_1 => ([scale; 2], fields.half(1)),
            // The first two words have six bits of the first four scales and offsets in each byte. The
            // two bits above those are the top of the last four, whose low nibbles the third word has.
            Format::Q4K | Format::Q5K => {
                let byte = group % 4 * 8;
                let (factor, depth) = match group < 4 {
                    true => (bits!(0, byte, 0x3F), bits!(1, byte, 0x3F)),
                    false => (
                        bits!(2, byte, 0xF).or(bits!(0, byte + 2, 0x30)),
                        bits!(2, byte + 4, 0xF).or(bits!(1, byte + 2, 0x30)),
                    ),
                };
                let offset = -fields.half::<D::Vector>(1) * D::to_float(depth);
                ([scale * D::to_float(factor); 2], offset)
            }
            // A signed byte keeps its sign at the top of a word.
            Format::Q6K => {
                let (word, byte) = (48 + group / 2, group % 2 * 16);
                let unit = scale * D::Vector::of(1.0 / f64::from(1 << 24));
                let first = D::to_float(bits!(word, byte, 0xFF).shift_words_left(24));
                let second = D::to_float(bits!(word, byte + 8, 0xFF).shift_words_left(24));
                ([unit * first, unit * second], zero)
            }
        };
        Unpacked { codes, scales, offset }
    }
}

/// Evaluates the expression once for each format, which is a constant within it.
macro_rules! for_format {
    ($given:expr, $format:ident => $body:expr) => {
        for_format!(@ $given, $format, $body, Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K)
    };
    (@ $given:expr, $format:ident, $body:expr, $($name:ident)+) => {
        match $given {
            $(Format::$name => {
                const $format: Format = Format::$name;
                $body
            })+
        }
    };
}
pub(super) use for_format;
