//! A dense layer in integers. Each group of 32 inputs is rounded to bytes with a scale of its own. Its
//! sum with a group of weights is exact, and those sums are scaled and added in their order. So a
//! row's bits depend neither on the threads nor on the other rows.

use std::ops::Range;

use super::dots::Dots;
use super::unpack::{QUADS, Unpacked, for_format, unpack};
use crate::base::Result;
use crate::cpu::elementwise::combine;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::{Span, Vector, prefetch};
use crate::cpu::strip::{STAGE, Stage, Strip};
use crate::cpu::{Cpu, Split};
use crate::ops::elementwise::BinaryOp;
use crate::ops::quantized::{Format, GROUP, PANEL_ROWS, QuantizedLinear};

/// The rows of `x` that share the unpacking of a group of weights.
pub const ROWS: usize = 64;
/// The most panels whose outputs are finished together. A single row takes as many as fit a stage.
pub const PANELS: usize = 16;
const SINGLE_ROW_PANELS: usize = STAGE / PANEL_ROWS;
/// A single row waits for memory, which is quickest with a few streams at once.
const STREAMS: usize = 4;
/// No power of two, so that the rows of a panel's sums fall into different sets of the cache.
pub const SUMS_PITCH: usize = (PANELS + 1) * PANEL_ROWS;
/// How many bytes ahead the weights are asked for.
const LOOKAHEAD: usize = 768;

/// Beside such fine weights, rounding 32 inputs on one scale would be most of the error. Each half of a
/// group then has its own.
#[inline(always)]
const fn takes_halves(format: Format) -> bool {
    format.bits() >= 6
}

/// A group of one row of `x`. Unless it is taken in halves, only the first scale and correction count.
#[derive(Clone, Copy)]
#[repr(C)]
struct Rounded {
    codes: [i8; GROUP],
    scales: [f32; 2],
    /// Where the weights have an offset, the bits of the inputs' sum in f32. Otherwise what undoes the
    /// weights' zero.
    corrections: [i32; 2],
}

impl Rounded {
    #[inline(always)]
    fn new(values: &[f32; GROUP], format: Format, zero: i32) -> Self {
        let (halves, mut peaks) = (values.as_chunks::<{ GROUP / 2 }>().0, [0; 2]);
        for (peak, half) in peaks.iter_mut().zip(halves) {
            // Compared as integers, a NaN is the largest, and so reaches the scale.
            *peak = half.iter().fold(0, |most: u32, value| most.max(value.abs().to_bits()));
        }
        let peaks = if takes_halves(format) { peaks } else { [peaks[0].max(peaks[1]); 2] };
        let (mut codes, mut scales, mut sums) = ([0; GROUP], [0.0; 2], [0; 2]);
        for (index, codes) in codes.as_chunks_mut::<{ GROUP / 2 }>().0.iter_mut().enumerate() {
            scales[index] = f32::from_bits(peaks[index]) / 127.0;
            let inverse = if scales[index].is_normal() { 1.0 / scales[index] } else { 0.0 };
            for (code, value) in codes.iter_mut().zip(halves[index]) {
                // The last place of this sum is 1, so the addition rounds.
                *code = (value * inverse + 12_582_912.0).to_bits() as i8;
            }
            sums[index] = codes.iter().map(|&code| i32::from(code)).sum();
        }
        let corrections = match (takes_halves(format), format.has_offset()) {
            (true, _) => [-zero * sums[0], -zero * sums[1]],
            (_, true) => [(scales[0] * (sums[0] + sums[1]) as f32).to_bits() as i32, 0],
            _ => [-zero * (sums[0] + sums[1]), 0],
        };
        Self { codes, scales, corrections }
    }
}

/// # Safety
/// The processor has the instructions of `D`.
pub unsafe fn run<D: Dots>(cpu: &mut Cpu, op: &QuantizedLinear) -> Result {
    let (simd, format, [outputs, inputs]) = (cpu.simd, op.weight.format, op.weight.shape);
    let [x, out] = [&op.x, &op.out].map(|view| Matrix::of(simd, view));
    let (groups, bands) = (inputs / GROUP, x.rows.div_ceil(ROWS));
    let band_rows = x.rows.div_ceil(bands);
    let rows_of = |band: usize| band * band_rows..x.rows.min((band + 1) * band_rows);

    // A band of rows has its groups one after the other, each for all of its rows.
    let rounded = cpu.shared_workspace.slots::<Rounded>(bands, band_rows * groups)?;
    let zero = if format.bits() == 8 && D::SHIFTS_SIGNED_CODES { 128 } else { format.zero() };
    let split = Split::new(&cpu.team, x.rows, 2 * inputs);
    cpu.team.run(split.tasks, &|task, _| {
        for row in split.range(task) {
            let (band, stage) = (row / band_rows, Stage::<f32>::new());
            let (pitch, places) = (rows_of(band).len(), &rounded.get(band)[row % band_rows..]);
            for (start, piece) in x.row(row).pieces() {
                let (values, places) = (piece.read(stage.span()), &places[start / GROUP * pitch..]);
                simd.vectorize(
                    #[inline(always)]
                    move || {
                        for (index, group) in values.as_chunks::<GROUP>().0.iter().enumerate() {
                            // SAFETY: cells have the layout of their contents, which nothing changes.
                            let group = unsafe { &*group.as_ptr().cast() };
                            places[index * pitch].set(Rounded::new(group, format, zero));
                        }
                    },
                );
            }
        }
    });

    let (panels, panel_bytes) = (outputs.div_ceil(PANEL_ROWS), op.weight.panel_bytes());
    let (first_panel, bias) =
        (op.weight.blocks.address(), op.bias.map(|own| Strip::whole(simd, &own)));
    let mut split = Split::new(&cpu.team, bands * panels, inputs * (2 * band_rows + 14));
    let together = if x.rows == 1 { SINGLE_ROW_PANELS } else { PANELS };
    if x.rows == 1 {
        split.tasks =
            split.tasks.min(panels.div_ceil(together).next_multiple_of(cpu.team.threads()));
    }
    let sums_len = (band_rows * SUMS_PITCH).max(together * PANEL_ROWS);
    let slots = cpu.workspace.slots::<f32>(cpu.team.slots_for(split.tasks), sums_len)?;
    cpu.team.run(split.tasks, &|task, slot| {
        let (mut range, sums) = (split.range(task), slots.get(slot));
        while !range.is_empty() {
            let (band, first) = (range.start / panels, range.start % panels);
            let (count, rows) = (together.min(range.len()).min(panels - first), rows_of(band));
            let work = Work {
                panels: (first_panel + first * panel_bytes) as *const u8,
                count,
                groups,
                x: rounded.get(band).as_ptr().cast(),
                rows: rows.len(),
                sums: sums.as_ptr() as *mut f32,
            };
            // SAFETY: the weight has these panels, and both buffers have the band's rows.
            unsafe {
                match D::IS_SPECIALIZED {
                    true => for_format!(format, FORMAT => D::enter(#[inline(always)] || work.multiply::<D>(FORMAT))),
                    false => work.multiply::<D>(format),
                }
            }
            let cols = first * PANEL_ROWS..outputs.min((first + count) * PANEL_ROWS);
            finish(sums, bias, &out.block(rows, cols.clone()), cols);
            range.start += count;
        }
    });
    Ok(())
}

pub fn finish(sums: Span<f32>, bias: Option<Strip>, out: &Matrix, cols: Range<usize>) {
    let (stage, bias) = (Stage::new(), bias.map(|bias| bias.slice(cols)));
    let bias = bias.as_ref().map(|bias| bias.read(stage.span()));
    for row in 0..out.rows {
        let sums = &sums[row * SUMS_PITCH..][..out.cols];
        bias.iter().for_each(|bias| combine(out.simd, BinaryOp::Add, sums, bias, sums));
        out.row(row).store_from(sums);
    }
}

/// Some neighbouring panels times a band of rows.
struct Work {
    panels: *const u8,
    count: usize,
    groups: usize,
    x: *const Rounded,
    rows: usize,
    sums: *mut f32,
}

impl Work {
    #[inline(always)]
    unsafe fn multiply<D: Dots>(&self, format: Format) {
        // SAFETY: the caller vouches for the panels and the sums.
        unsafe {
            for row in 0..self.rows {
                self.sums.add(row * SUMS_PITCH).write_bytes(0, self.count * PANEL_ROWS);
            }
            if D::IS_SPECIALIZED && self.rows == 1 {
                return self.multiply_one_row::<D>(format);
            }
            for first in 0..self.count {
                for group in 0..self.groups {
                    self.multiply_group::<D>(format, first, group, self.rows);
                }
            }
        }
    }

    /// Panels that are `spacing` apart take turns. Each is continued by its neighbour, as one long stream.
    #[inline(always)]
    unsafe fn multiply_one_row<D: Dots>(&self, format: Format) {
        let (spacing, per_block) = (self.count.div_ceil(STREAMS), format.block_len() / GROUP);
        for first in 0..spacing {
            for block in 0..self.groups / per_block {
                // Spelled out, each group of a long block is unpacked with constant shifts.
                macro_rules! groups {
                    ($($within:literal)+) => {$(
                        let mut index = first;
                        while $within < per_block && index < self.count {
                            // SAFETY: the caller vouches for the panels and the sums.
                            unsafe { self.multiply_group::<D>(format, index, block * per_block + $within, 1) };
                            index += spacing;
                        }
                    )+};
                }
                groups!(0 1 2 3 4 5 6 7);
            }
        }
    }

    #[inline(always)]
    unsafe fn multiply_group<D: Dots>(
        &self,
        format: Format,
        index: usize,
        group: usize,
        rows: usize,
    ) {
        let block_bytes = PANEL_ROWS * format.block_bytes();
        let group_bytes = block_bytes * GROUP / format.block_len();
        let panel = self.panels.wrapping_add(index * self.groups * group_bytes);
        // The first group of a long block already reads from its end.
        let ahead = group * group_bytes + LOOKAHEAD.max(block_bytes);
        for line in 0..group_bytes.div_ceil(64) {
            prefetch(panel.wrapping_add(ahead + 64 * line));
        }
        for part in 0..PANEL_ROWS / D::Vector::LANES {
            let lane = part * D::Vector::LANES;
            // SAFETY: the caller vouches for the panel, and for these rows of `x` and of the sums.
            unsafe {
                let weights = unpack::<D>(format, panel, group, lane);
                for row in 0..rows {
                    let x = &*self.x.add(group * rows + row);
                    let sum = self.sums.add(row * SUMS_PITCH + index * PANEL_ROWS + lane);
                    add_group::<D>(format, &weights, x, D::Vector::load(sum)).store(sum);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn add_group<D: Dots>(
    format: Format,
    weights: &Unpacked<D::Vector>,
    x: &Rounded,
    sum: D::Vector,
) -> D::Vector {
    let (bits, quads, [first, second]) =
        (format.bits(), x.codes.as_ptr().cast::<i32>(), x.corrections);
    let (Unpacked { codes, scales, offset }, scale) = (weights, D::Vector::splat(x.scales[0]));
    // SAFETY: `x` has four bytes for each vector of codes, and the caller vouches for the instructions.
    unsafe {
        if takes_halves(format) {
            let front = D::to_float(D::sum(bits, &codes[..QUADS / 2], quads, first));
            let back = D::to_float(D::sum(bits, &codes[QUADS / 2..], quads.add(QUADS / 2), second));
            let other = D::Vector::splat(x.scales[1]);
            return match format {
                Format::Q8_0 => back.mul_add(other, front * scale).mul_add(scales[0], sum),
                _ => back.mul_add(scales[1] * other, front.mul_add(scales[0] * scale, sum)),
            };
        }
        let products =
            D::to_float(D::sum(bits, codes, quads, if format.has_offset() { 0 } else { first }));
        let sum = products.mul_add(scales[0] * scale, sum);
        match format.has_offset() {
            true => offset.mul_add(D::Vector::splat(f32::from_bits(first as u32)), sum),
            false => sum,
        }
    }
}
