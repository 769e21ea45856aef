//! The general product. A task takes a few columns of `b`, packs them, and runs the rows of `a` along
//! them, while it fetches the columns of the next task.

use std::ops::Range;

use super::choice::{CACHED_BYTES, Depth, Left};
use super::factors::Factors;
use super::grid::{Grid, share};
use super::left::PackedLeft;
use super::tile::{Multiply, Tiling};
use super::worker::{Destination, GROUP_ROWS, TURNED_BLOCK, Worker};
use super::{Batch, Product};
use crate::base::Result;
use crate::cpu::elementwise::combine;
use crate::cpu::matrix::Matrix;
use crate::cpu::simd::Span;
use crate::cpu::strip::STAGE;
use crate::cpu::team::{Shares, Team};
use crate::cpu::workspace::{Slots, carve, carved_len};
use crate::cpu::{Cpu, Split};
use crate::ops::elementwise::BinaryOp;
use crate::ops::matmul::MathMode;

pub fn multiply<T: Multiply>(
    cpu: &mut Cpu,
    batch: &Batch,
    is_transposed: bool,
    depth: Depth,
) -> Result {
    if depth.left != Left::Shared {
        let tasks = Tasks::new::<T>(cpu, batch, is_transposed, depth);
        return if depth.parts == 1 {
            tasks.run::<T>(cpu, batch)
        } else {
            tasks.run_parts::<T>(cpu, batch)
        };
    }
    // Only so many rows are packed at once as stay in cache.
    let (whole, height) = (batch.first, T::tiling(cpu.simd).rows);
    let slabs = (PackedLeft::<T>::len(&whole.a, &depth) * size_of::<T>()).div_ceil(CACHED_BYTES);
    (0..slabs).try_for_each(|slab| {
        let first = whole.block(share(whole.a.rows, height, slabs, slab), 0..whole.b.cols);
        let slab = Batch { first, starts: None, ..*batch };
        Tasks::new::<T>(cpu, &slab, false, depth).run::<T>(cpu, &slab)
    })
}

/// The tasks of a product: a grid for each product of the batch, or for each part of the depth.
struct Tasks {
    count: usize,
    shares: Shares,
    grid: Grid,
    tiling: Tiling,
    depth: Depth,
    is_transposed: bool,
    group_cols: usize,
    /// Of a worker's buffers.
    lens: [usize; 4],
}

impl Tasks {
    fn new<T: Multiply>(cpu: &Cpu, batch: &Batch, is_transposed: bool, depth: Depth) -> Self {
        let Product { a, b, c, .. } = batch.first;
        let (tiling, element) = (T::tiling(cpu.simd), size_of::<T>());
        let [a, b] = if is_transposed { [b, a].map(Matrix::transposed) } else { [a, b] };
        // The partial sums of a split product are kept for one product at a time.
        let repeats = if depth.parts > 1 { depth.parts } else { batch.count() };
        let grid =
            Grid::new((a.rows, b.cols), &depth, tiling, element, repeats, cpu.team.threads());

        let (rows, cols) = grid.largest();
        let stages_c = is_transposed || depth.parts == 1 && c.direct::<T>().is_none();
        let group_cols = if depth.is_spaced { cols } else { depth.group_cols.min(cols) };
        let may_copy = depth.left == Left::Private || depth.factors != Factors::Plain;
        let packed_rows = if may_copy { GROUP_ROWS } else { 0 };
        let lens = [
            depth.block_steps() * group_cols,
            depth.block_steps() * packed_rows,
            (depth.block_steps() * tiling.cols).max(group_cols).max(TURNED_BLOCK),
            if stages_c { rows * cols } else { 0 },
        ];
        let count = repeats * grid.count();
        let shares = cpu.team.shares(count);
        Self { count, shares, grid, tiling, depth, is_transposed, group_cols, lens }
    }

    /// A task's product or part, and its rows and columns of `c`.
    fn block(&self, task: usize) -> (usize, Range<usize>, Range<usize>) {
        let (repeat, (rows, cols)) =
            (task / self.grid.count(), self.grid.block(task % self.grid.count()));
        if self.is_transposed { (repeat, cols, rows) } else { (repeat, rows, cols) }
    }

    /// A thread takes its tasks in order, so it can fetch the next one's block of `b` in advance.
    fn block_after(&self, task: usize) -> Option<(usize, Range<usize>, Range<usize>)> {
        let next = self.shares.after(task).filter(|_| !self.is_transposed)?;
        Some(self.block(next))
    }

    fn worker<'a, T>(&self, memory: Span<'a, T>) -> Worker<'a, T> {
        let [b_panels, a_panels, staging, sums] = carve(memory, self.lens);
        let Self { tiling, depth, group_cols, .. } = *self;
        Worker {
            tiling,
            depth,
            group_cols,
            packed_a: None,
            next_b: None,
            b_panels,
            a_panels,
            staging,
            sums,
        }
    }

    /// Runs a product whose depth is one part.
    fn run<T: Multiply>(&self, cpu: &mut Cpu, batch: &Batch) -> Result {
        let (a, depth, is_shared) = (&batch.first.a, &self.depth, self.depth.left == Left::Shared);
        // Rows that only one task reads are packed by that task, and so stay on its core.
        let packs_own_rows = is_shared && self.grid.has_whole_rows();
        let packs_first = is_shared && !packs_own_rows;
        let pieces = if packs_first { PackedLeft::<T>::pieces(a, depth) } else { 0 };
        let threads = cpu.team.slots_for(self.count.max(pieces));
        let slots = cpu.workspace.slots::<T>(threads, carved_len(&self.lens))?;
        let shared_len = if is_shared { PackedLeft::<T>::len(a, depth) } else { 0 };
        let shared = cpu.shared_workspace.slots::<T>(1, shared_len)?;
        let packed = || PackedLeft::new(shared.get(0), a, *depth);
        cpu.team.run(pieces, &|piece, slot| {
            packed().pack_piece(a, piece, self.worker(slots.get(slot)).staging)
        });

        cpu.team.run(self.count, &|task, slot| {
            let (index, rows, cols) = self.block(task);
            let worker = Worker {
                packed_a: is_shared.then(|| packed().starting_at(rows.start)),
                next_b: self
                    .block_after(task)
                    .map(|(index, _, cols)| batch.product(index).b.block(0..depth.len, cols)),
                ..self.worker(slots.get(slot))
            };
            if packs_own_rows {
                packed().pack_rows(a, rows.clone(), worker.staging);
            }
            let product = batch.product(index).block(rows, cols);
            if !self.is_transposed {
                return worker.finish(&product);
            }
            worker.sum_turned(&product.a, &product.b, &|rows, cols, sums| {
                let (rows_of_sums, done) = (sums.chunks(cols.len()), product.block(rows, cols));
                rows_of_sums.enumerate().for_each(|(row, sums)| done.finish_row(row, sums));
            });
        });
        Ok(())
    }

    /// Runs a product whose depth is split.
    fn run_parts<T: Multiply>(&self, cpu: &mut Cpu, batch: &Batch) -> Result {
        let (c, depth) = (&batch.first.c, &self.depth);
        let slots =
            cpu.workspace.slots::<T>(cpu.team.slots_for(self.count), carved_len(&self.lens))?;
        let partials = cpu.shared_workspace.slots::<T>(depth.parts, c.rows * c.cols)?;
        for product in (0..batch.count()).map(|index| batch.product(index)) {
            cpu.team.run(self.count, &|task, slot| {
                let (part, rows, cols) = self.block(task);
                let worker = Worker {
                    next_b: self
                        .block_after(task)
                        .map(|(part, _, cols)| product.b.block(depth.part(part), cols)),
                    ..self.worker(slots.get(slot))
                };
                let sums = Matrix::packed(c.simd, partials.get(part), c.rows, c.cols)
                    .block(rows.clone(), cols.clone());
                let first_row = &partials.get(part)[cols.clone()];
                let (a, b) = (
                    product.a.block(rows, depth.part(part)),
                    product.b.block(depth.part(part), cols),
                );
                // An explanation starts from one output, so most of a large head's weight is not needed.
                let is_zero = |terms: Span<T>| terms.iter().all(|term| term.get() == T::ZERO);
                let may_skip = c.rows == 1 && product.op.math == MathMode::Explanation;
                if may_skip && a.row(0).direct().is_some_and(is_zero) {
                    first_row.iter().for_each(|sum| sum.set(T::ZERO));
                } else if self.is_transposed {
                    worker.sum_turned(&a, &b, &|rows, cols, turned| {
                        let (pieces, to) = (turned.chunks(cols.len()), sums.block(rows, cols));
                        pieces.enumerate().for_each(|(row, piece)| to.row(row).store_from(piece));
                    });
                } else if !(c.rows == 1 && T::multiply_row(&a, &b, first_row)) {
                    worker.sum(&a, &b, &Destination::plain(&sums), &|_, _| {});
                }
            });
            add_parts(&mut cpu.team, &product, &partials, depth.parts);
        }
        Ok(())
    }
}

/// Adds the sums of the parts in a fixed tree, and finishes `c`.
pub fn add_parts<T: Multiply>(
    team: &mut Team,
    product: &Product,
    partials: &Slots<T>,
    parts: usize,
) {
    let (c, simd) = (&product.c, product.c.simd);
    let pieces = c.cols.div_ceil(STAGE);
    let split = Split::new(team, c.rows * pieces, parts * c.cols.min(STAGE));
    team.run(split.tasks, &|task, _| {
        for (row, piece) in split.range(task).map(|index| (index / pieces, index % pieces)) {
            let cols = piece * STAGE..c.cols.min((piece + 1) * STAGE);
            let partial = |part: usize| &partials.get(part)[row * c.cols..][cols.clone()];
            for distance in (0..parts.ilog2()).map(|level| 1 << level) {
                for part in (0..parts).step_by(2 * distance) {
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
