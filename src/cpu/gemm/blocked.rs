//! The general product. A task packs its own block of `b`, so no thread waits for another.

use std::ops::Range;

use super::matrix::{Dense, Lookahead, Matrix, steps};
use super::pack::pack;
use super::partition::{Depth, Grid};
use super::tile::{Band, Multiply, TILE_ROWS, Tiling};
use super::{Batch, Product};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::elementwise::combine;
use crate::cpu::simd::Span;
use crate::cpu::strip::{STAGE, Stage};
use crate::ops::elementwise::BinaryOp;
use crate::ops::matmul::Epilogue;

/// The rows of `a` that are packed at once: whole cache lines of a column-major `a`, in whole bands.
const GROUP_ROWS: usize = 48;

pub fn multiply<T: Multiply>(cpu: &mut Cpu, batch: &Batch) -> Result {
    let Product { a, b, c, .. } = batch.first;
    let (simd, tiling, element) = (cpu.simd, T::tiling(cpu.simd), size_of::<T>());
    let depth = Depth::new(&a, &b, element);
    // The partial sums of a split product are kept for one product at a time.
    let repeats = if depth.parts > 1 { depth.parts } else { batch.count() };
    let grid = Grid::new((c.rows, c.cols), &depth, tiling, element, repeats, cpu.team.threads());

    let (rows, cols) = grid.largest();
    let staged_c = depth.parts == 1 && c.direct::<T>().is_none();
    let lens = [
        depth.block * cols,
        if a.direct::<T>().is_some() { 0 } else { depth.block * GROUP_ROWS },
        (depth.block * tiling.cols).max(cols).max(GROUP_ROWS),
        if staged_c { rows * cols } else { 0 },
    ]
    .map(|len| len.next_multiple_of(16));
    let tasks = repeats * grid.count();
    let slots = cpu
        .workspace
        .slots::<T>(if tasks > 1 { cpu.team.threads() } else { 1 }, lens.iter().sum())?;
    let worker = |slot: usize| {
        let mut rest = slots.get(slot);
        let [b_panels, a_panels, staging, sums] =
            lens.map(|len| rest.split_off(..len).unwrap_or_default());
        Worker { tiling, depth_block: depth.block, b_panels, a_panels, staging, sums }
    };

    if depth.parts == 1 {
        cpu.team.run(tasks, &|task, slot| {
            let (rows, cols) = grid.block(task % grid.count());
            worker(slot).finish(&batch.product(task / grid.count()).block(rows, cols));
        });
        return Ok(());
    }

    let partials = cpu.shared_workspace.slots::<T>(depth.parts, c.rows * c.cols)?;
    for product in (0..batch.count()).map(|index| batch.product(index)) {
        cpu.team.run(tasks, &|task, slot| {
            let (part, (rows, cols)) = (task / grid.count(), grid.block(task % grid.count()));
            let sums = Matrix::packed(simd, partials.get(part), c.rows, c.cols)
                .block(rows.clone(), cols.clone());
            let (a, b) =
                (product.a.block(rows, depth.part(part)), product.b.block(depth.part(part), cols));
            worker(slot).sum(&a, &b, &Destination::plain(&sums), &|_| {});
        });
        cpu.team.run(c.rows, &|row, _| {
            for cols in steps(c.cols, STAGE) {
                let partial = |part: usize| &partials.get(part)[row * c.cols..][cols.clone()];
                for distance in (0..depth.parts.ilog2()).map(|level| 1 << level) {
                    for part in (0..depth.parts).step_by(2 * distance) {
                        combine(
                            simd,
                            BinaryOp::Add,
                            partial(part),
                            partial(part + distance),
                            partial(part),
                        );
                    }
                }
                product.block(row..row + 1, cols.clone()).finish_row(0, partial(0));
            }
        });
    }
    Ok(())
}

/// `out = alpha * sums + beta * out + bias`.
struct Destination<'a, T> {
    out: Dense<T>,
    alpha: T,
    beta: T,
    bias: Option<Span<'a, T>>,
}

impl<T: Multiply> Destination<'_, T> {
    fn plain(sums: &Matrix) -> Self {
        Self {
            out: sums.direct().expect("sums are kept as they are computed"),
            alpha: T::ONE,
            beta: T::ZERO,
            bias: None,
        }
    }
}

/// One thread's buffers.
struct Worker<'a, T> {
    tiling: Tiling,
    depth_block: usize,
    b_panels: Span<'a, T>,
    a_panels: Span<'a, T>,
    staging: Span<'a, T>,
    sums: Span<'a, T>,
}

impl<T: Multiply> Worker<'_, T> {
    /// Computes a block of `c`, epilogue included.
    fn finish(&self, product: &Product) {
        let Product { op, a, b, c, companion, .. } = product;
        let Some(out) = c.direct() else {
            let sums = Matrix::packed(c.simd, self.sums, c.rows, c.cols);
            return self.sum(a, b, &Destination::plain(&sums), &|rows| {
                rows.for_each(|row| product.finish_row(row, &self.sums[row * c.cols..][..c.cols]));
            });
        };

        let stage = Stage::new();
        let bias = product.bias.map(|bias| {
            let padded = &stage.span()[..c.cols.next_multiple_of(self.tiling.cols)];
            padded[c.cols..].iter().for_each(|slot| slot.set(T::ZERO));
            bias.load_into(&padded[..c.cols]);
            padded
        });
        let destination =
            Destination { out, alpha: T::from_f64(op.alpha), beta: T::from_f64(op.beta), bias };
        self.sum(a, b, &destination, &|rows| {
            for row in rows.filter(|_| !matches!(op.epilogue, Epilogue::None)) {
                T::apply(c.simd, &op.epilogue, c.row(row).read(&[]), &companion.row(row));
            }
        });
    }

    /// Multiplies into the destination, and tells `done` of rows as soon as they are complete.
    fn sum(&self, a: &Matrix, b: &Matrix, to: &Destination<T>, done: &dyn Fn(Range<usize>)) {
        // Without any depth, one empty block still scales the destination.
        for start in (0..a.cols.max(1)).step_by(self.depth_block) {
            let depth = start..a.cols.min(start + self.depth_block);
            let (first, last) = (start == 0, depth.end == a.cols);
            let (b_panels, b_panel_stride) =
                self.panels_of_b(&b.block(depth.clone(), 0..b.cols), a.rows);
            // Few rows have too little work to hide the fetch behind.
            let next_depth = depth.end..a.cols.min(depth.end + self.depth_block);
            let tiles = a.rows.div_ceil(self.tiling.rows) * b.cols.div_ceil(self.tiling.cols);
            let next_b = match a.rows >= GROUP_ROWS {
                true => &Lookahead::new(&b.block(next_depth, 0..b.cols), tiles),
                false => &Lookahead::default(),
            };
            let template = Band {
                next_b,
                rows: 0,
                cols: b.cols,
                depth: depth.len(),
                a: std::ptr::null(),
                a_row_stride: 0,
                a_step: 0,
                b: b_panels.first,
                b_panel_stride,
                b_step: b_panels.pitch,
                alpha: to.alpha,
                beta: if first { to.beta } else { T::ONE },
                bias: to
                    .bias
                    .filter(|_| last)
                    .map_or(std::ptr::null(), |bias| bias.as_ptr().cast()),
                c: to.out,
            };
            self.for_bands(&a.block(0..a.rows, depth), &mut |rows, first, a_row_stride, a_step| {
                let c =
                    Dense { first: to.out.first.wrapping_add(rows.start * to.out.pitch), ..to.out };
                let band = Band { rows: rows.len(), a: first, a_row_stride, a_step, c, ..template };
                // SAFETY: the band is these rows of `a` and of the destination, and all of the panels.
                unsafe { T::multiply(a.simd, &band) };
                if last {
                    done(rows);
                }
            });
        }
    }

    /// The panels and the distance between them. `b` serves as it is if packing would not pay.
    fn panels_of_b(&self, b: &Matrix, rows: usize) -> (Dense<T>, usize) {
        let width = self.tiling.cols;
        let fits_cache = |dense: &Dense<T>| {
            b.rows.saturating_mul(dense.pitch) <= (24 << 10) / size_of::<T>()
                && rows <= 4 * TILE_ROWS
        };
        match b.direct().filter(|dense| {
            b.cols.is_multiple_of(width) && (rows <= TILE_ROWS || fits_cache(dense))
        }) {
            Some(dense) => (dense, width),
            None => {
                pack(b, width, self.staging, self.b_panels);
                (Dense { first: self.b_panels.as_ptr() as *mut T, pitch: width }, b.rows * width)
            }
        }
    }

    /// Gives each band's rows, first element, row stride and step.
    fn for_bands(&self, a: &Matrix, visit: &mut dyn FnMut(Range<usize>, *const T, usize, usize)) {
        let height = self.tiling.rows;
        let together = if a.direct::<T>().is_some() { a.rows } else { GROUP_ROWS };
        for group in steps(a.rows, together) {
            let block = a.block(group.clone(), 0..a.cols);
            let shifted = |rows: Range<usize>| group.start + rows.start..group.start + rows.end;
            if block.runs_down() {
                pack(&block.transposed(), height, self.staging, self.a_panels);
                for rows in steps(block.rows, height) {
                    visit(
                        shifted(rows.clone()),
                        self.a_panels[rows.start * a.cols..].as_ptr().cast(),
                        1,
                        height,
                    );
                }
            } else {
                let dense = block.read(self.a_panels);
                for rows in even_bands(block.rows, height) {
                    visit(
                        shifted(rows.clone()),
                        dense.first.wrapping_add(rows.start * dense.pitch),
                        dense.pitch,
                        1,
                    );
                }
            }
        }
    }
}

/// A tile of one or two rows waits on its own sums, so the last two bands share their rows.
fn even_bands(rows: usize, height: usize) -> impl Iterator<Item = Range<usize>> {
    let shares = height == TILE_ROWS && rows > height && matches!(rows % height, 1 | 2);
    let whole = if shares { rows - rows % height - height } else { rows };
    let tail = [whole..whole + 4, whole + 4..rows];
    steps(whole, height).chain(tail.into_iter().filter(move |_| shares))
}
