//! For rows too short to be worth a call each. A block of them lies end to end in cache, where
//! elementwise kernels pass over it whole, and only the three loops below know where a row ends.

use std::ops::Range;

use super::element::Element;
use super::elementwise::store_gradient;
use super::pairwise::fold_tree;
use super::simd::{Simd, Span, Vector, dispatch, each_part};
use super::strip::{STAGE, Stage, Strip};
use super::walk::Walk;
use super::{Cpu, for_rows};
use crate::base::Result;
use crate::memory::View;
use crate::ops::WriteMode;

/// Of a block, unless a single row has more.
const ELEMENTS: usize = 2 * STAGE;
const MAX_ROWS: usize = 256;
/// Room for a vector that starts at a block's last element.
const SLACK: usize = 16;

/// Some rows, and buffers that hold as many elements as they have.
pub struct Block<'a> {
    pub simd: Simd,
    pub rows: Range<usize>,
    pub width: usize,
    pub buffers: [Span<'a, f32>; 4],
    /// With an element for each row.
    pub columns: [Span<'a, f32>; 8],
    spread: Span<'a, f32>,
}

/// Returns the sum of what `visit` does, in an order that the shape alone decides.
#[inline(never)]
pub fn for_blocks(
    cpu: &mut Cpu,
    (rows, width, cost): (usize, usize, usize),
    visit: &(dyn Fn(&Block) -> f64 + Sync),
) -> Result<f64> {
    let (simd, height) = (cpu.simd, (ELEMENTS / width).clamp(1, MAX_ROWS));
    let (count, len) = (rows.div_ceil(height), height.min(rows) * width + SLACK);
    let partials = cpu.shared_workspace.slots::<f64>(1, count)?;
    for_rows::<f32, 5>(&mut cpu.team, &mut cpu.workspace, (count, len, cost), &|blocks, spans| {
        let stages = [Stage::new(), Stage::new()];
        for index in blocks {
            let rows = index * height..rows.min((index + 1) * height);
            let column = |at: usize| &stages[at / 4].span()[at % 4 * MAX_ROWS..][..rows.len()];
            let (buffers, columns) = (
                std::array::from_fn(|at| &spans[at][..rows.len() * width]),
                std::array::from_fn(column),
            );
            let block = Block { simd, rows, width, buffers, columns, spread: spans[4] };
            partials.get(0)[index].set(visit(&block));
        }
    })?;
    let leaf =
        |blocks: Range<usize>| partials.get(0)[blocks].iter().fold(0.0, |sum, x| sum + x.get());
    Ok(fold_tree(0..count, 64, &leaf, &|a, b| a + b))
}

impl Block<'_> {
    pub fn elements(&self) -> Range<usize> {
        self.rows.start * self.width..self.rows.end * self.width
    }

    /// Each row's largest element, or with a `sign` of -1 its least. NaN is passed over.
    #[inline(never)]
    pub fn extremes(&self, x: Span<f32>, sign: f32, out: Span<f32>) {
        dispatch!(self.simd, extremes::<f32>(x, self.width, sign, out));
    }

    #[inline(never)]
    pub fn sums(&self, x: Span<f32>, out: Span<f32>) {
        dispatch!(self.simd, sums::<f32>(x, self.width, out));
    }

    /// Each row's value at all of its elements, until the next call.
    #[inline(never)]
    pub fn spread(&self, values: Span<f32>) -> Span<'_, f32> {
        for (row, value) in values.iter().enumerate() {
            // Whole runs need no mask, and the next row overwrites the excess.
            let (value, runs) = (value.get(), self.spread[row * self.width..].as_chunks::<8>().0);
            for run in &runs[..self.width.div_ceil(8)] {
                run.iter().for_each(|slot| slot.set(value));
            }
        }
        &self.spread[..values.len() * self.width]
    }
}

#[inline(always)]
fn extremes<V: Vector<Lane = f32>>(x: Span<f32>, width: usize, sign: f32, out: Span<f32>) {
    let lowest = V::of(f64::NEG_INFINITY);
    for (row, out) in x.chunks_exact(width).zip(out) {
        let mut top = lowest;
        each_part::<V>(
            width,
            #[inline(always)]
            |part| top = top.floored(part.padded(part.load::<V>(row) * V::splat(sign), lowest)),
        );
        out.set(sign * top.largest());
    }
}

#[inline(always)]
fn sums<V: Vector<Lane = f32>>(x: Span<f32>, width: usize, out: Span<f32>) {
    for (row, out) in x.chunks_exact(width).zip(out) {
        let mut total = 0.0;
        for piece in row.chunks(32 * V::LANES) {
            let mut sum = V::of(0.0);
            each_part::<V>(
                piece.len(),
                #[inline(always)]
                |part| sum = sum + part.load(piece),
            );
            total += f64::from(sum.sum());
        }
        out.set(total as f32);
    }
}

/// An operand's elements in row-major order. An absent one reads as zeros, and takes no writes.
pub struct Flat {
    simd: Simd,
    walk: Option<Walk<1>>,
    packed: Option<Strip>,
}

impl Flat {
    #[inline(never)]
    pub fn new(simd: Simd, view: Option<&View>) -> Self {
        let line = |view: &View| Strip::whole(simd, &view.reshaped([view.count()].into()));
        let packed = view.filter(|view| view.is_packed()).map(line);
        Self { simd, packed, walk: view.map(|view| Walk::ordered(simd, [view.into()])) }
    }

    pub fn is_given(&self) -> bool {
        self.walk.is_some()
    }

    /// Gives each strip its share of the range, counted from the range's start.
    #[inline(never)]
    fn for_strips(&self, range: Range<usize>, visit: &dyn Fn(Strip, Range<usize>)) {
        let (Some(walk), start) = (&self.walk, range.start) else { return };
        walk.for_each(range, STAGE, |at, [strip]| {
            visit(strip, at - start..at - start + strip.len())
        });
    }

    /// Where to put the results; [`Self::write`] completes that.
    pub fn target<'a, T: Element>(
        &'a self,
        range: Range<usize>,
        buffer: Span<'a, T>,
    ) -> Span<'a, T> {
        let direct = self.packed.as_ref().and_then(Strip::direct);
        direct.map_or(&buffer[..range.len()], |all| &all[range])
    }

    #[inline(never)]
    pub fn read<'a, T: Element>(&'a self, range: Range<usize>, buffer: Span<'a, T>) -> Span<'a, T> {
        let values = self.target(range.clone(), buffer);
        if !self.is_given() {
            values.iter().for_each(|slot| slot.set(T::ZERO));
        } else if values.as_ptr() == buffer.as_ptr() {
            self.for_strips(range, &|strip, share| strip.load_into(&values[share]));
        }
        values
    }

    #[inline(never)]
    pub fn write<T: Element>(&self, range: Range<usize>, values: Span<T>) {
        self.for_strips(range, &|strip, share| strip.commit(&values[share]));
    }

    #[inline(never)]
    pub fn write_gradient(&self, mode: WriteMode, range: Range<usize>, values: Span<f32>) {
        self.for_strips(range, &|strip, share| {
            store_gradient(self.simd, mode, &values[share], &strip, Stage::new().span())
        });
    }
}
