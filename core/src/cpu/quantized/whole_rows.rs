//! A dense layer whose weight has one scale for each row and codes from -64 to 64, as ONNX's quantizers
//! write it. A row of inputs is then rounded on one scale too, so that its sums stay integers to the
//! end, and no instruction set has to guard against saturation.

use std::cell::Cell;

use half::f16;

use super::dots::Dots;
use super::product::{PANELS, ROWS, SUMS_PITCH, finish};
use super::unpack::QUADS;
use crate::base::Result;
use crate::cpu::block::Block;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Span, Vector, Widen, each_part, keep_rounds_apart, prefetch};
use crate::cpu::strip::{Stage, Strip};
use crate::cpu::{Cpu, Split};
use crate::memory::FormKey;
use crate::ops::quantized::{Format, GROUP, PANEL_ROWS, Quantized, QuantizedLinear};

const LARGEST_CODE: u8 = 64;
/// Longer sums could overflow.
const MAX_INPUTS: usize = 1 << 16;
const SCALE_BYTES: usize = PANEL_ROWS * size_of::<f16>();
const BLOCK_BYTES: usize = PANEL_ROWS * Format::Q8_0.block_bytes();
/// The vectors of sums that a tile has for each of its panels.
const TILE: usize = 8;
/// The words before a rounded row's codes, of which the first two are its scale and its zero as f32.
const HEADER: usize = 16;

/// Writes the sum of each row's codes, if the weight is of this kind.
fn survey(weight: &Quantized, totals: &mut [f32]) -> bool {
    let len = weight.shape[0].div_ceil(PANEL_ROWS) * weight.panel_bytes();
    // SAFETY: these are the weight's panels, which the running op holds.
    let bytes = unsafe { std::slice::from_raw_parts(weight.blocks.address() as *const u8, len) };
    bytes.chunks(weight.panel_bytes()).zip(totals.chunks_mut(PANEL_ROWS)).all(|(panel, totals)| {
        totals.fill(0.0);
        panel.chunks(BLOCK_BYTES).all(|block| {
            let (scales, codes) = block.split_at(SCALE_BYTES);
            for (at, quad) in codes.chunks(4).enumerate() {
                totals[at % PANEL_ROWS] +=
                    quad.iter().map(|&code| f32::from(code as i8)).sum::<f32>();
            }
            scales == &panel[..SCALE_BYTES]
                && codes.iter().all(|&code| (code as i8).unsigned_abs() <= LARGEST_CODE)
        })
    })
}

/// The address of those sums, which are kept with the weight. The first is NaN for any other weight.
pub fn totals_of(cpu: &Cpu, op: &QuantizedLinear) -> Result<Option<usize>> {
    let (weight, [outputs, inputs]) = (&op.weight, op.weight.shape);
    // With one block in a row, any weight has one scale.
    let may_fit = weight.format == Format::Q8_0 && (2 * GROUP..=MAX_INPUTS).contains(&inputs);
    let Some(forms) = op.forms.as_deref().filter(|_| may_fit) else { return Ok(None) };
    let (address, len) = (weight.blocks.address(), outputs.next_multiple_of(PANEL_ROWS));
    let key = FormKey { address, layout: *weight.blocks.layout(), recipe: [0; 3] };
    let totals =
        forms.find_or_make(key, cpu.workspace.allocator(len * size_of::<f32>()), |address| {
            // SAFETY: the form has this many elements, and nothing else uses it meanwhile.
            let totals = unsafe { std::slice::from_raw_parts_mut(address as *mut f32, len) };
            if !survey(weight, totals) {
                totals[0] = f32::NAN;
            }
            Ok(())
        })?;
    // SAFETY: the form has been written.
    Ok(Some(totals).filter(|&address| !unsafe { *(address as *const f32) }.is_nan()))
}

/// Rounds a row to bytes without a sign, between its least and its greatest element.
#[inline(always)]
fn round_row<V: Vector<Lane = f32>>(row: &Strip, out: Span<f32>) {
    let (stage, mut bounds) = (Stage::<f32>::new(), [V::of(0.0); 3]);
    for (_, piece) in row.pieces() {
        let values = piece.read(stage.span());
        each_part::<V>(
            values.len(),
            #[inline(always)]
            |part| {
                let (x, [least, most, flaws]) = (part.load::<V>(values), bounds);
                bounds = [least.capped(x), most.floored(x), x.mul_add(V::of(0.0), flaws)];
            },
        );
    }
    let mut lanes = [[0.0; PANEL_ROWS]; 3];
    // SAFETY: no vector has more lanes than a panel has rows.
    bounds
        .iter()
        .zip(&mut lanes)
        .for_each(|(bound, lanes)| unsafe { bound.store(lanes.as_mut_ptr()) });
    let (least, most) =
        (lanes[0].into_iter().fold(0.0, f32::min), lanes[1].into_iter().fold(0.0, f32::max));
    // One step is spare, for the rounding of the zero. An element that is not finite makes the scale NaN.
    let scale = most / 254.0 - least / 254.0 + lanes[2].iter().sum::<f32>();
    let inverse = if scale.is_normal() { 1.0 / scale } else { 0.0 };
    let zero = (-least * inverse).ceil();
    out[0].set(scale);
    out[1].set(zero);
    for (start, piece) in row.pieces() {
        let (values, words) = (piece.read(stage.span()), &out[HEADER + start / 4..]);
        assert!(values.len() <= 4 * words.len());
        // SAFETY: cells have the layout of their contents, this task alone has the row's words, and
        // nothing changes the values.
        let (values, codes) = unsafe {
            let codes = std::slice::from_raw_parts_mut(words.as_ptr() as *mut u8, values.len());
            (std::slice::from_raw_parts(values.as_ptr().cast::<f32>(), values.len()), codes)
        };
        // The last place of this sum is 1, so the addition rounds.
        let offset = 12_582_912.0 + zero;
        codes
            .iter_mut()
            .zip(values)
            .for_each(|(code, value)| *code = (value * inverse + offset).to_bits() as u8);
    }
}

/// `totals` is from [`totals_of`].
///
/// # Safety
/// The processor has the instructions of `D`.
pub unsafe fn run<D: Dots>(cpu: &mut Cpu, op: &QuantizedLinear, totals: usize) -> Result {
    let (simd, [outputs, inputs]) = (cpu.simd, op.weight.shape);
    let [x, out] = [&op.x, &op.out].map(|view| Matrix::of(simd, view));
    let pitch = HEADER + inputs / 4;
    let rounded = cpu.shared_workspace.slots::<f32>(1, x.rows * pitch)?;
    let split = Split::new(&cpu.team, x.rows, 2 * inputs);
    cpu.team.run(split.tasks, &|task, _| {
        for row in split.range(task) {
            let words = &rounded.get(0)[row * pitch..][..pitch];
            // SAFETY: the caller vouches for the instructions.
            unsafe {
                D::enter(
                    #[inline(always)]
                    || round_row::<D::Vector>(&x.row(row), words),
                )
            };
        }
    });

    let (bands, panels) = (x.rows.div_ceil(ROWS), outputs.div_ceil(PANEL_ROWS));
    let (first_panel, bias) =
        (op.weight.blocks.address(), op.bias.map(|own| Strip::whole(simd, &own)));
    let together = panels_together::<D>();
    let tiles = panels.div_ceil(together);
    let split = Split::new(&cpu.team, bands * tiles, together * inputs * (x.rows.min(ROWS) + 14));
    let slots = cpu.workspace.slots::<f32>(cpu.team.slots_for(split.tasks), ROWS * SUMS_PITCH)?;
    let groups = inputs / GROUP;
    cpu.team.run(split.tasks, &|task, slot| {
        let (mut range, sums) = (split.range(task), slots.get(slot));
        while !range.is_empty() {
            let (band, first) = (range.start / tiles, range.start % tiles * together);
            let (count, rows) = (
                PANELS.min(range.len() * together).min(panels - first),
                band * ROWS..x.rows.min((band + 1) * ROWS),
            );
            let cols = first * PANEL_ROWS..outputs.min((first + count) * PANEL_ROWS);
            let (block, stage) = (out.block(rows.clone(), cols.clone()), Stage::<f32>::new());
            let biases = &stage.span()[..count * PANEL_ROWS];
            biases.iter().for_each(|slot| slot.set(0.0));
            bias.iter().for_each(|bias| bias.slice(cols.clone()).load_into(&biases[..cols.len()]));
            let is_direct = cols.len() == biases.len() && block.direct::<f32>().is_some();
            let target =
                if is_direct { Block::of(&block, &[]) } else { Block::new(sums, SUMS_PITCH) };
            for panel in (first..first + count).step_by(together) {
                let work = Work {
                    panel: (first_panel + panel * groups * BLOCK_BYTES) as *const u8,
                    totals: (totals as *const f32).wrapping_add(panel * PANEL_ROWS),
                    panels: together.min(first + count - panel),
                    groups,
                    x: &rounded.get(0)[rows.start * pitch..rows.end * pitch],
                    pitch,
                    biases: &biases[(panel - first) * PANEL_ROWS..],
                    out: target.from(0, (panel - first) * PANEL_ROWS),
                };
                // SAFETY: the weight has this panel, and the caller vouches for the instructions.
                unsafe {
                    D::enter(
                        #[inline(always)]
                        || work.multiply::<D>(),
                    )
                };
            }
            if !is_direct {
                finish(sums, None, &block, cols);
            }
            range.start += count.div_ceil(together);
        }
    });
    Ok(())
}

/// If a vector holds a whole panel, one panel would need a load for each multiplication.
const fn panels_together<D: Dots>() -> usize {
    if D::Vector::LANES == PANEL_ROWS { 2 } else { 1 }
}

/// One or two panels times a band of rounded rows.
struct Work<'a> {
    panel: *const u8,
    totals: *const f32,
    panels: usize,
    groups: usize,
    x: &'a [Cell<f32>],
    pitch: usize,
    biases: Span<'a, f32>,
    out: Block<'a, f32>,
}

impl Work<'_> {
    #[inline(always)]
    unsafe fn multiply<D: Dots>(&self) {
        let (lanes, vectors) = (D::Vector::LANES, PANEL_ROWS / D::Vector::LANES);
        let (height, rows) = (TILE / vectors, self.x.len() / self.pitch);
        // Unrolled, the sums would be regrouped and no longer fit the registers.
        let quads = std::hint::black_box(QUADS);
        // Each tile asks for its share of the next panels.
        let (together, panel_bytes) = (panels_together::<D>(), self.groups * BLOCK_BYTES);
        let lines = (together * BLOCK_BYTES).div_ceil(64).div_ceil(rows.div_ceil(height));
        let next = self.panel.wrapping_add(together * panel_bytes);
        // A last tile with only one panel repeats it.
        let panels = [self.panel, self.panel.wrapping_add((self.panels - 1) * panel_bytes)];
        for (tile, own) in steps(rows, height).enumerate() {
            // A last tile with fewer rows repeats one.
            let x: [*const f32; TILE] = std::array::from_fn(|row| {
                self.x[(own.start + row).min(own.end - 1) * self.pitch..].as_ptr().cast()
            });
            let mut sums = [[D::Vector::of(0.0); TILE]; 2];
            // SAFETY: the caller vouches for the panel, its totals and the instructions, and each row
            // of `x` has a word for each vector of codes.
            unsafe {
                for group in 0..self.groups {
                    for line in 0..lines {
                        prefetch(
                            next.wrapping_add(64 * ((tile * self.groups + group) * lines + line)),
                        );
                    }
                    for quad in 0..quads {
                        for (panel, sums) in panels.iter().zip(&mut sums).take(together) {
                            let words = panel.add(group * BLOCK_BYTES + SCALE_BYTES).cast::<f32>();
                            for (at, sum) in sums.iter_mut().enumerate() {
                                let codes = D::Vector::load(
                                    words.add(quad * PANEL_ROWS + at % vectors * lanes),
                                );
                                let inputs = x[at / vectors].add(HEADER + group * QUADS + quad);
                                *sum = D::add_narrow(*sum, codes, *inputs.cast());
                            }
                        }
                        keep_rounds_apart();
                    }
                }
                for (index, sums) in sums.into_iter().enumerate().take(together.min(self.panels)) {
                    for (at, sum) in sums.into_iter().enumerate().take(own.len() * vectors) {
                        let (header, lane) = (x[at / vectors], at % vectors * lanes);
                        let col = index * PANEL_ROWS + lane;
                        let scales: D::Vector =
                            <f16 as Widen<f32>>::load(panels[index].cast::<f16>().add(lane));
                        let (totals, zero) = (
                            D::Vector::load(self.totals.add(col)),
                            D::Vector::splat(-*header.add(1)),
                        );
                        let bias = D::Vector::load(self.biases[col..].as_ptr().cast());
                        let y = (totals.mul_add(zero, D::to_float(sum)) * scales)
                            .mul_add(D::Vector::splat(*header), bias);
                        let place = &self.out.row(own.start + at / vectors, col + lanes)[col..];
                        y.store(place.as_ptr() as *mut f32);
                    }
                }
            }
        }
    }
}
