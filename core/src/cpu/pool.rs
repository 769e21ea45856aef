//! A task takes some channels of one image.

use std::ops::Range;

use super::block::Block;
use super::element::with_real;
use super::images::{Images, Patch};
use super::pixels::{Bf16Pixels, Pixels};
use super::simd::{Part, Real, Span, Vector, dispatch, each_part, prefetch, prefetch_for_writing};
use super::{Cpu, for_rows};
use crate::base::Result;
use crate::memory::View;
use crate::ops::pool::*;
use crate::ops::window::{Slide, Window};
use crate::ops::{Checked, WriteMode};

/// A task has about so many elements, but at least a cache line's channels.
const TASK_ELEMENTS: usize = 32 << 10;

/// Windows jump between rows, which the processor does not foresee. Memory is asked for this many pixels ahead.
const AHEAD: usize = 128;

impl Kernels for Cpu {
    fn pool(&mut self, op: Checked<Pool>) -> Result {
        with_real!(op.x.dtype(), T => pool::<T>(self, &op))
    }

    fn pool_backward(&mut self, op: Checked<PoolBackward>) -> Result {
        with_real!(op.dx.dtype(), T => pool_backward::<T>(self, &op))
    }
}

fn pool<T: Real>(cpu: &mut Cpu, op: &Pool) -> Result {
    let (simd, windows) = (cpu.simd, Windows::new(&op.pooling, &op.x, &op.out));
    let [x, out] = [&op.x, &op.out].map(|view| Images::new(simd, view));
    for_tasks::<T>(cpu, &x, &out, &|[input, output], [first, second, _]| {
        if op.pooling.op == PoolOp::Max
            && let Some((x, out)) = x.bf16_pixels::<T>(&input).zip(out.bf16_pixels::<T>(&output))
        {
            return dispatch!(simd, maxima_of_bf16::<T>(&windows, x, input.channels.len(), out));
        }
        let x = x.read(&input, first);
        out.write(&output, WriteMode::Overwrite, [second, &[]], |out| match windows.halves() {
            true => dispatch!(simd, halve::<T>(windows.output, x, input.channels.len(), *out)),
            false => dispatch!(simd, forward::<T>(&windows, &x, input.channels.len(), out)),
        });
    })
}

fn pool_backward<T: Real>(cpu: &mut Cpu, op: &PoolBackward) -> Result {
    let (simd, windows) = (cpu.simd, Windows::new(&op.pooling, &op.dx, &op.dy));
    let [dx, dy] = [&op.dx, &op.dy].map(|view| Images::new(simd, view));
    let x = op.x.filter(|_| op.pooling.op == PoolOp::Max).map(|x| Images::new(simd, &x));
    for_tasks::<T>(cpu, &dx, &dy, &|[input, output], [first, second, third]| {
        let (x, dy) = (x.map(|x| x.read(&input, second)), dy.read(&output, third));
        dx.write(&input, op.mode, [first, second], |dx| {
            let channels = input.channels.len();
            match x.filter(|_| windows.halves()) {
                Some(x) => dispatch!(simd, halve_back::<T>(windows.output, [x, dy, *dx], channels)),
                None => dispatch!(simd, backward::<T>(&windows, x.as_ref(), &dy, channels, dx)),
            }
        });
    })
}

type Visit<'a, T> = &'a (dyn Fn([Patch; 2], [Span<T>; 3]) + Sync);

/// Gives each task its input and its output, and buffers that hold either.
fn for_tasks<T: Real>(cpu: &mut Cpu, input: &Images, output: &Images, visit: Visit<T>) -> Result {
    let ([batch, channels, ..], pixels) = (input.shape, input.pixels().max(output.pixels()));
    // Memory comes quickest in runs of several cache lines, but each thread needs a task.
    let least = (batch * channels / cpu.team.threads() / 16).clamp(1, 4);
    let least = 16 << least.ilog2();
    let together = (TASK_ELEMENTS / pixels / 16 * 16).max(least).min(channels.max(1));
    let blocks = channels.div_ceil(together);
    for_rows::<T, 3>(
        &mut cpu.team,
        &mut cpu.workspace,
        (batch * blocks, pixels * together, 2),
        &|tasks, buffers| {
            for task in tasks {
                let (sample, first) = (task / blocks, task % blocks * together);
                let patch = |images: &Images| Patch {
                    sample,
                    pixels: 0..images.pixels(),
                    channels: first..channels.min(first + together),
                };
                visit([input, output].map(patch), buffers);
            }
        },
    )
}

struct Windows<'a> {
    pooling: &'a Pooling,
    window: Window,
    /// Heights and widths.
    input: [usize; 2],
    output: [usize; 2],
}

/// The pixels of the image that one window covers.
struct Cover {
    first: usize,
    counts: [usize; 2],
    steps: [usize; 2],
    /// What an average is divided by.
    counted: usize,
}

impl<'a> Windows<'a> {
    fn new(pooling: &'a Pooling, input: &View, output: &View) -> Self {
        let [input_sizes, output] = [input, output].map(|view| [view.shape()[2], view.shape()[3]]);
        Self { pooling, window: pooling.window_on(input.shape()), input: input_sizes, output }
    }

    /// Whether this is the usual maximum, whose squares of four tile the image.
    fn halves(&self) -> bool {
        let tiles = |axis: usize| {
            let Slide { kernel, stride, padding, dilation } = self.window[axis];
            [kernel, stride, padding, dilation, self.input[axis]]
                == [2, 2, 0, 1, 2 * self.output[axis]]
        };
        self.pooling.op == PoolOp::Max && tiles(0) && tiles(1)
    }

    /// The first position and the number of the taps within the image, and those that an average counts.
    #[inline(always)]
    fn along(&self, axis: usize, output: usize) -> [usize; 3] {
        let (slide, size) = (&self.window[axis], self.input[axis]);
        match (output * slide.stride).checked_sub(slide.padding) {
            Some(first) if first + slide.reach() <= size => [first, slide.kernel, slide.kernel],
            _ => {
                let taps = slide.taps_within(output, size);
                let first = if taps.is_empty() { 0 } else { slide.position(output, taps.start) };
                [first, taps.len(), self.pooling.counted_taps(slide, output, size)]
            }
        }
    }

    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(usize, &Cover)) {
        let steps = [self.window[0].dilation * self.input[1], self.window[1].dilation];
        for row in 0..self.output[0] {
            let down = self.along(0, row);
            for col in 0..self.output[1] {
                let across = self.along(1, col);
                let cover = Cover {
                    first: down[0] * self.input[1] + across[0],
                    counts: [down[1], across[1]],
                    steps,
                    counted: down[2] * across[2],
                };
                visit(row * self.output[1] + col, &cover);
            }
        }
    }
}

impl Cover {
    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(usize)) {
        for row in 0..self.counts[0] {
            for col in 0..self.counts[1] {
                visit(self.first + row * self.steps[0] + col * self.steps[1]);
            }
        }
    }

    #[inline(always)]
    fn largest<V: Vector>(&self, part: Part, x: &impl Pixels<V::Lane>) -> V {
        let mut largest = V::of(f64::NEG_INFINITY);
        self.each(
            #[inline(always)]
            |pixel| {
                prefetch(x.address(pixel + AHEAD, part));
                largest = larger(largest, x.load(pixel, part));
            },
        );
        largest
    }

    /// In blocks of blocks, so that the average of a large image is accurate too.
    #[inline(always)]
    fn sum<V: Vector>(&self, part: Part, x: &Block<V::Lane>, channels: usize) -> V {
        let zero = V::of(0.0);
        let ([mut sum, mut small, mut large, mut total], mut terms) = ([zero; 4], 0usize);
        self.each(
            #[inline(always)]
            |pixel| {
                (sum, terms) = (sum + part.load(x.row(pixel, channels)), terms + 1);
                if terms.is_multiple_of(1 << 7) {
                    (small, sum) = (small + sum, zero);
                    if terms.is_multiple_of(1 << 13) {
                        (large, small) = (large + small, zero);
                    }
                    if terms.is_multiple_of(1 << 19) {
                        (total, large) = (total + large, zero);
                    }
                }
            },
        );
        total + (large + (small + sum))
    }
}

/// A NaN wins.
#[inline(always)]
fn larger<V: Vector>(largest: V, value: V) -> V {
    V::select(value.equal(value), largest.floored(value), value)
}

/// The first winner takes the gradient, and leaves 0 for any other.
#[inline(always)]
fn claim<V: Vector>(value: V, largest: V, gradient: &mut V) -> V {
    let (zero, offered) = (V::of(0.0), *gradient);
    let (wins, is_number) = (value.equal(largest), value.equal(value));
    *gradient = V::select(is_number, V::select(wins, zero, offered), zero);
    V::select(is_number, V::select(wins, offered, zero), offered)
}

/// Gives each output pixel, and the four of its square.
#[inline(always)]
fn each_square([height, width]: [usize; 2], mut visit: impl FnMut(usize, [usize; 4])) {
    for row in 0..height {
        for col in 0..width {
            let (upper, lower) = (4 * row * width + 2 * col, (4 * row + 2) * width + 2 * col);
            visit(row * width + col, [upper, upper + 1, lower, lower + 1]);
        }
    }
}

/// A square's values, and the largest of them.
#[inline(always)]
fn load_square<V: Vector>(
    part: Part,
    x: &Block<V::Lane>,
    square: [usize; 4],
    channels: usize,
) -> ([V; 4], V) {
    let mut values = [V::of(0.0); 4];
    for (value, pixel) in values.iter_mut().zip(square) {
        let row = x.row(pixel, channels);
        prefetch(row.as_ptr().wrapping_add(part.start + AHEAD * x.pitch()));
        *value = part.load(row);
    }
    let [a, b, c, d] = values;
    (values, larger(larger(larger(a, b), c), d))
}

#[inline(always)]
fn halve<V: Vector>(sizes: [usize; 2], x: Block<V::Lane>, channels: usize, out: Block<V::Lane>) {
    each_square(
        sizes,
        #[inline(always)]
        |pixel, square| {
            each_part::<V>(
                channels,
                #[inline(always)]
                |part| {
                    part.store(
                        out.row(pixel, channels),
                        load_square::<V>(part, &x, square, channels).1,
                    )
                },
            )
        },
    );
}

#[inline(always)]
fn halve_back<V: Vector>(sizes: [usize; 2], [x, dy, dx]: [Block<V::Lane>; 3], channels: usize) {
    each_square(
        sizes,
        #[inline(always)]
        |pixel, square| {
            each_part::<V>(
                channels,
                #[inline(always)]
                |part| {
                    let (values, largest) = load_square::<V>(part, &x, square, channels);
                    let mut gradient = part.load(dy.row(pixel, channels));
                    for (value, pixel) in values.into_iter().zip(square) {
                        let row = dx.row(pixel, channels);
                        prefetch_for_writing(
                            row.as_ptr().wrapping_add(part.start + AHEAD * dx.pitch()),
                        );
                        part.store(row, claim(value, largest, &mut gradient));
                    }
                },
            )
        },
    );
}

#[inline(always)]
fn forward<V: Vector>(
    windows: &Windows,
    x: &Block<V::Lane>,
    channels: usize,
    out: &Block<V::Lane>,
) {
    windows.each(
        #[inline(always)]
        |pixel, cover| {
            each_part::<V::Wide>(
                channels,
                #[inline(always)]
                |part| {
                    let value: V::Wide = match windows.pooling.op {
                        PoolOp::Max => cover.largest(part, x),
                        _ => {
                            cover.sum::<V::Wide>(part, x, channels)
                                / Vector::of(cover.counted as f64)
                        }
                    };
                    part.store(out.row(pixel, channels), value);
                },
            );
        },
    );
}

#[inline(always)]
fn maxima_of_bf16<V: Vector>(windows: &Windows, x: Bf16Pixels, channels: usize, out: Bf16Pixels) {
    let channels = <Bf16Pixels as Pixels<V::Lane>>::whole(channels);
    windows.each(
        #[inline(always)]
        |pixel, cover| {
            each_part::<V::Wide>(
                channels,
                #[inline(always)]
                |part| out.store(pixel, part, cover.largest::<V::Wide>(part, &x)),
            );
        },
    );
}

/// With `x` for a maximum, and without it for an average.
#[inline(always)]
fn backward<V: Vector>(
    windows: &Windows,
    x: Option<&Block<V::Lane>>,
    dy: &Block<V::Lane>,
    channels: usize,
    dx: &Block<V::Lane>,
) {
    let (pixels, mut cleared) = (windows.input[0] * windows.input[1], 0);
    windows.each(
        #[inline(always)]
        |pixel, cover| {
            // Just ahead of the windows, so that the gradient passes through the cache once.
            let reached =
                cover.first + cover.counts[0] * cover.steps[0] + cover.counts[1] * cover.steps[1];
            if reached > cleared {
                let end = pixels.min(reached + AHEAD);
                clear(dx, std::mem::replace(&mut cleared, end)..end, channels);
            }
            each_part::<V::Wide>(
                channels,
                #[inline(always)]
                |part| {
                    let mut gradient = part.load::<V::Wide>(dy.row(pixel, channels));
                    let Some(x) = x else {
                        let share = gradient / Vector::of(cover.counted as f64);
                        return cover.each(
                            #[inline(always)]
                            |pixel| {
                                part.store(
                                    dx.row(pixel, channels),
                                    share + part.load(dx.row(pixel, channels)),
                                )
                            },
                        );
                    };
                    let largest = cover.largest::<V::Wide>(part, x);
                    cover.each(
                        #[inline(always)]
                        |pixel| {
                            let (value, dx) = (
                                part.load::<V::Wide>(x.row(pixel, channels)),
                                dx.row(pixel, channels),
                            );
                            part.store(dx, claim(value, largest, &mut gradient) + part.load(dx));
                        },
                    );
                },
            );
        },
    );
    clear(dx, cleared..pixels, channels);
}

#[inline(never)]
fn clear<T: Real>(block: &Block<T>, pixels: Range<usize>, channels: usize) {
    match block.pitch() == channels {
        true => block.from(pixels.start, 0).clear(pixels.len()),
        false => pixels
            .for_each(|pixel| block.row(pixel, channels).iter().for_each(|slot| slot.set(T::ZERO))),
    }
}
