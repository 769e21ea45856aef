//! The block formats of GGUF, and the layout in which kernels read them.
//!
//! A block holds neighbouring weights of one row as small integer codes, with one or two scales in f16.
//! In memory, sixteen rows make a panel. For each block of its rows a panel holds first each f16 field
//! and then each 32-bit word of the file's block, for all sixteen rows side by side. A vector then has
//! one row in each lane, and a product needs no sum across lanes.

use crate::base::{Dims, Result, ensure, named_enum};

pub const PANEL_ROWS: usize = 16;
/// The weights that share a scale. In `Q6_K` each half of a group has its own.
pub const GROUP: usize = 32;

named_enum! {
    pub enum Format {
        Q8_0 = "q8_0", Q4_0 = "q4_0", Q4_1 = "q4_1", Q5_0 = "q5_0", Q5_1 = "q5_1",
        Q4K = "q4_k", Q5K = "q5_k", Q6K = "q6_k",
    }
}

impl Format {
    /// The weights of a block.
    #[inline(always)]
    pub const fn block_len(self) -> usize {
        if matches!(self, Self::Q4K | Self::Q5K | Self::Q6K) { 256 } else { GROUP }
    }

    /// The bits of a weight's code.
    #[inline(always)]
    pub const fn bits(self) -> u32 {
        match self {
            Self::Q4_0 | Self::Q4_1 | Self::Q4K => 4,
            Self::Q5_0 | Self::Q5_1 | Self::Q5K => 5,
            Self::Q6K => 6,
            Self::Q8_0 => 8,
        }
    }

    /// Whether a weight is `scale * code + offset`. Otherwise it is `scale * (code - zero)`.
    #[inline(always)]
    pub const fn has_offset(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q4K | Self::Q5K)
    }

    /// The code that stands for 0. Only those of `Q8_0` are signed.
    #[inline(always)]
    pub const fn zero(self) -> i32 {
        if self.has_offset() || self.bits() == 8 { 0 } else { 1 << (self.bits() - 1) }
    }

    /// The f16 fields of a block.
    #[inline(always)]
    pub const fn halves(self) -> usize {
        if self.has_offset() { 2 } else { 1 }
    }

    /// The 32-bit words of a block: its codes, and the small scales of a long block's groups.
    #[inline(always)]
    pub const fn words(self) -> usize {
        let scales = match self {
            Self::Q4K | Self::Q5K => 3,
            Self::Q6K => 4,
            _ => 0,
        };
        scales + self.block_len() * self.bits() as usize / 32
    }

    #[inline(always)]
    pub const fn block_bytes(self) -> usize {
        2 * self.halves() + 4 * self.words()
    }

    /// Of a row of whole blocks.
    pub const fn row_bytes(self, cols: usize) -> usize {
        cols / self.block_len() * self.block_bytes()
    }

    /// The bytes of a matrix in panels, of which the last is filled up with zeros.
    pub fn bytes(self, [rows, cols]: [usize; 2]) -> Result<usize> {
        ensure!(
            cols > 0 && cols.is_multiple_of(self.block_len()),
            Shape,
            "the weight has shape [{rows}, {cols}], but {self} needs a row length that is a \
             positive multiple of {}",
            self.block_len()
        );
        Dims::from([rows, cols]).bytes(size_of::<f32>())?;
        Dims::from([rows.div_ceil(PANEL_ROWS), self.row_bytes(cols)]).bytes(PANEL_ROWS)
    }

    /// Turns up to sixteen rows, as a file holds them, into a panel.
    pub fn interleave(self, rows: &[u8], panel: &mut [u8]) {
        if rows.len() < panel.len() {
            panel.fill(0);
        }
        let (size, (first_half, first_word)) = (self.block_bytes(), self.starts_in_file());
        for (lane, row) in rows.chunks(panel.len() / PANEL_ROWS).enumerate() {
            for (block, out) in row.chunks(size).zip(panel.chunks_mut(PANEL_ROWS * size)) {
                let (halves, words) = out.split_at_mut(2 * PANEL_ROWS * self.halves());
                spread::<2>(&block[first_half..], &mut halves[2 * lane..]);
                spread::<4>(&block[first_word..], &mut words[4 * lane..]);
                self.move_fifth_bits(&mut words[4 * lane..], |bit| 8 * (bit % 4) + bit / 4);
            }
        }
    }

    /// The inverse of [`Self::interleave`], for as many rows as there is room for.
    pub fn deinterleave(self, panel: &[u8], rows: &mut [u8]) {
        let (size, (first_half, first_word)) = (self.block_bytes(), self.starts_in_file());
        for (lane, row) in rows.chunks_mut(panel.len() / PANEL_ROWS).enumerate() {
            for (out, block) in row.chunks_mut(size).zip(panel.chunks(PANEL_ROWS * size)) {
                let (halves, words) = block.split_at(2 * PANEL_ROWS * self.halves());
                collect::<2>(&halves[2 * lane..], &mut out[first_half..]);
                collect::<4>(&words[4 * lane..], &mut out[first_word..]);
                self.move_fifth_bits(&mut out[first_word..], |bit| 4 * (bit % 8) + bit / 8);
            }
        }
    }

    /// Where a file's block has its first f16 field and its first word.
    fn starts_in_file(self) -> (usize, usize) {
        if self == Self::Q6K { (4 * self.words(), 0) } else { (0, 2 * self.halves()) }
    }

    /// A short block of five bits starts with a word of the fifth bits, in the order of the weights. A
    /// panel has that of weight `4 i + j` as bit `i` of byte `j`, which is the byte of its other bits.
    #[inline(always)]
    fn move_fifth_bits(self, words: &mut [u8], place: impl Fn(u32) -> u32) {
        if let (Self::Q5_0 | Self::Q5_1, Some(word)) = (self, words.first_chunk_mut()) {
            let bits = u32::from_le_bytes(*word);
            *word = (0..32).fold(0, |all, bit| all | (bits >> bit & 1) << place(bit)).to_le_bytes();
        }
    }
}

/// Copies fields of `SIZE` bytes to every sixteenth place.
#[inline(always)]
fn spread<const SIZE: usize>(fields: &[u8], places: &mut [u8]) {
    let places = places.as_chunks_mut::<SIZE>().0.iter_mut().step_by(PANEL_ROWS);
    places.zip(fields.as_chunks().0).for_each(|(place, field)| *place = *field);
}

#[inline(always)]
fn collect<const SIZE: usize>(places: &[u8], fields: &mut [u8]) {
    let places = places.as_chunks::<SIZE>().0.iter().step_by(PANEL_ROWS);
    places.zip(fields.as_chunks_mut().0).for_each(|(place, field)| *field = *place);
}
