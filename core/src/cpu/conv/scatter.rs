//! The input's gradient as `dy` times the weight as it lies, whose columns are then added to the
//! pixels that they belong to. That spares rearranging a large weight for a few pixels, and fills
//! the vectors where the input has few channels. A pixel takes its terms in the order of `dy`.

use std::ops::Range;

use crate::base::Result;
use crate::cpu::block::Block;
use crate::cpu::gemm::{Gathered, Right, Target};
use crate::cpu::images::{Images, Patch};
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::simd::{Real, Span};
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, TASK_COST};
use crate::ops::WriteMode;
use crate::ops::conv::ConvBackward;
use crate::ops::window::Window;

/// The most pixels of `dy` that are multiplied together.
const PIXELS: usize = 240;
/// The most channels of a task, and the least that sharing the work narrows it to.
const CHANNELS: Range<usize> = 16..64;
/// Of a task's sums, which should stay in the second-level cache.
const SUMS: usize = 64 << 10;

/// Adding a column's element costs about as much as half of what rearranging a weight's does, and
/// as a few dozen multiplications.
pub fn suits(op: &ConvBackward) -> bool {
    let (dy, inputs) = (op.dy.shape(), op.weight.shape()[1]);
    let (outputs, pixels) = (dy[1] / op.groups, dy[0] * dy[2] * dy[3]);
    let is_dense = op.window.iter().all(|slide| {
        slide.dilation == 1 && slide.stride <= slide.kernel && slide.padding < slide.kernel
    });
    let has_taps = op.window[0].kernel * op.window[1].kernel > 1;
    let pays = pixels <= 2 * outputs || inputs <= 4 && outputs >= 4 * inputs;
    is_dense && has_taps && pays && pixels > 0 && op.weight.is_packed()
}

pub fn run<T: Real>(cpu: &mut Cpu, op: &ConvBackward, dx: Images) -> Result {
    let (simd, dy) = (cpu.simd, Images::new(cpu.simd, &op.dy));
    let (inputs, outputs) = (op.weight.shape()[1], dy.shape[1] / op.groups);
    let taps = op.window[0].kernel * op.window[1].kernel;
    let products = (dy.shape[0] * dy.pixels()).saturating_mul(op.weight.count());
    let threads = cpu.team.threads().min(products / (16 * TASK_COST)).max(1);
    let cut = Cut::new(op, (&dx, &dy), threads);
    let weight = Matrix::of(simd, &op.weight.reshaped([dy.shape[1], inputs * taps].into()));

    let [terms_pitch, dy_pitch] =
        [cut.channels * taps, outputs].map(|len| Block::<T>::pitch_for(len) | 16);
    let ([packed, converted], together) =
        (Gathered::<T>::buffer_lens(simd), cut.pixels().min(PIXELS));
    let lens = [
        cut.samples.saturating_mul(cut.pitches[2]),
        together * dy_pitch,
        together * terms_pitch,
        cut.pitches[1],
        packed,
        converted,
    ];
    let blocks = inputs.div_ceil(cut.channels);
    let tasks = cut.units() * op.groups * blocks;
    let count = if threads > 1 { cpu.team.slots_for(tasks) } else { 1 };
    let slots = cpu.workspace.slots::<T>(count, carved_len(&lens))?;
    let table = cpu.tables.table::<usize>(together + outputs + cut.channels * taps)?;
    let (rows, rest) = table.split_at_mut(together);
    let (in_order, offsets) = rest.split_at_mut(outputs);
    rows.iter_mut().enumerate().for_each(|(pixel, row)| *row = pixel * dy_pitch);
    in_order.iter_mut().enumerate().for_each(|(output, step)| *step = output);
    offsets.iter_mut().enumerate().for_each(|(column, offset)| *offset = cut.offset(column));

    let run = |task: usize, slot: usize| {
        let [sums, gradients, terms, spare, packed, unpacked] = carve(slots.get(slot), lens);
        let (unit, group) = (cut.unit(task / blocks / op.groups), task / blocks % op.groups);
        let own = task % blocks * cut.channels..inputs.min((task % blocks + 1) * cut.channels);
        let from = group * outputs..(group + 1) * outputs;
        let weight = weight.block(from.clone(), own.start * taps..own.end * taps);
        let (terms, per_sample) = (Block::new(terms, terms_pitch), unit.pixels.len());
        sums.iter().for_each(|sum| sum.set(T::ZERO));

        let count = unit.samples.len() * per_sample;
        for chunk in steps(count, count.div_ceil(count.div_ceil(together))) {
            for image in chunk.start / per_sample..chunk.end.div_ceil(per_sample) {
                let [first, end] = [chunk.start, chunk.end]
                    .map(|at| at.saturating_sub(image * per_sample).min(per_sample));
                let patch = Patch {
                    sample: unit.samples.start + image,
                    pixels: unit.pixels.start + first..unit.pixels.start + end,
                    channels: from.clone(),
                };
                let row = image * per_sample + first - chunk.start;
                dy.load(&patch, &Block::new(gradients, dy_pitch).from(row, 0));
            }
            let gradients =
                Gathered { span: gradients, rows: &rows[..chunk.len()], steps: in_order };
            gradients.multiply(
                &Right::Plain(weight, [packed, unpacked]),
                &Target::plain(terms, false),
                None,
            );
            for (row, pixel) in chunk.enumerate() {
                let origin = cut.origin(pixel / per_sample, pixel % per_sample);
                add_at(&sums[origin..], offsets, terms.row(row, weight.cols));
            }
        }

        let channels = group * inputs + own.start..group * inputs + own.end;
        for (patch, first) in cut.lines(&unit, channels) {
            let line = Block::new(&sums[first..], cut.pitches[0]);
            if op.mode == WriteMode::Accumulate {
                dx.add_to(&patch, &line, spare);
            }
            dx.store(&patch, &line);
        }
    };
    match threads {
        1 => (0..tasks).for_each(|task| run(task, 0)),
        _ => cpu.team.run(tasks, &run),
    }
    Ok(())
}

#[inline(never)]
fn add_at<T: Real>(sums: Span<T>, offsets: &[usize], terms: Span<T>) {
    for (&offset, term) in offsets.iter().zip(terms) {
        sums[offset].set(sums[offset].get() + term.get());
    }
}

/// How the work is cut, and where a task keeps its sums: in padded rows, with the channels together.
struct Cut {
    window: Window,
    batch: usize,
    /// Heights and widths.
    input: [usize; 2],
    output: [usize; 2],
    /// Of a full task. The rows are those of `dy`.
    samples: usize,
    rows: usize,
    channels: usize,
    /// The rows of `dy` above a unit's own, whose windows reach into it.
    halo: usize,
    /// Between the sums' pixels, rows and images.
    pitches: [usize; 3],
}

struct Unit {
    samples: Range<usize>,
    /// Of `dy`, in whole rows.
    pixels: Range<usize>,
    /// Of the padded input: the first row of the sums, and those that this unit completes.
    first_row: usize,
    rows: Range<usize>,
}

impl Cut {
    fn new(op: &ConvBackward, (dx, dy): (&Images, &Images), threads: usize) -> Self {
        let ([down, across], [batch, _, height, width]) = (op.window, dy.shape);
        let (inputs, input) = (op.weight.shape()[1], [dx.shape[2], dx.shape[3]]);
        let narrowed = (inputs * op.groups / threads / CHANNELS.start).max(1) * CHANNELS.start;
        let channels = narrowed.min(CHANNELS.end).min(inputs);
        let row = (input[1] + 2 * across.padding) * channels;

        let halo = (down.kernel - 1) / down.stride;
        let wanted = threads.div_ceil(op.groups * inputs.div_ceil(channels));
        let fitting = (SUMS / row / down.stride).max(4 * halo).max(1);
        let bands = height.div_ceil(fitting).next_multiple_of(wanted.div_ceil(batch));
        let rows = height.div_ceil(bands).max(halo).min(height);
        let samples = if rows < height { 1 } else { PIXELS / (height * width) };
        let samples = samples.clamp(1, batch.div_ceil(wanted));
        let image = row * ((rows + halo).min(height) * down.stride + down.kernel);
        let (output, pitches) = ([height, width], [channels, row, image]);
        Self { window: op.window, batch, input, output, samples, rows, channels, halo, pitches }
    }

    /// The most pixels of `dy` that a unit reads.
    fn pixels(&self) -> usize {
        self.samples * (self.rows + self.halo).min(self.output[0]) * self.output[1]
    }

    fn units(&self) -> usize {
        self.batch.div_ceil(self.samples) * self.output[0].div_ceil(self.rows)
    }

    fn unit(&self, index: usize) -> Unit {
        let ([height, width], down) = (self.output, self.window[0]);
        let bands = height.div_ceil(self.rows);
        let (sample, start) = (index / bands * self.samples, index % bands * self.rows);
        let (top, end) = (start.saturating_sub(self.halo), height.min(start + self.rows));
        let bottom = down.padding + self.input[0];
        let last = if end == height { bottom } else { bottom.min(end * down.stride) };
        Unit {
            samples: sample..self.batch.min(sample + self.samples),
            pixels: top * width..end * width,
            first_row: top * down.stride,
            rows: down.padding.max(start * down.stride)..last,
        }
    }

    /// Where the window of one of a unit's pixels starts among the sums.
    fn origin(&self, image: usize, pixel: usize) -> usize {
        let (row, col) = (pixel / self.output[1], pixel % self.output[1]);
        image * self.pitches[2]
            + row * self.window[0].stride * self.pitches[1]
            + col * self.window[1].stride * self.pitches[0]
    }

    /// From there to the sum of a column, which is a channel's tap.
    fn offset(&self, column: usize) -> usize {
        let [down, across] = self.window.map(|slide| slide.kernel);
        column / (down * across)
            + column / across % down * self.pitches[1]
            + column % across * self.pitches[0]
    }

    /// The input's rows that a unit completes, and where each starts among the sums.
    fn lines(&self, unit: &Unit, channels: Range<usize>) -> impl Iterator<Item = (Patch, usize)> {
        let ([down, across], width) = (self.window, self.input[1]);
        let lines =
            unit.samples.clone().flat_map(|sample| unit.rows.clone().map(move |row| (sample, row)));
        lines.map(move |(sample, row)| {
            let first = (row - down.padding) * width;
            let start = (sample - unit.samples.start) * self.pitches[2]
                + (row - unit.first_row) * self.pitches[1]
                + across.padding * self.pitches[0];
            (Patch { sample, pixels: first..first + width, channels: channels.clone() }, start)
        })
    }
}
