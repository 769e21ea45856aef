//! The general product. A task packs its own blocks, so no thread waits for another.

use super::choice::{Depth, Resident};
use super::grid::Grid;
use super::tile::Multiply;
use super::worker::{Destination, GROUP_ROWS, STREAMED_PANELS, TURNED_BLOCK, Worker};
use super::{Batch, Product};
use crate::base::Result;
use crate::cpu::elementwise::combine;
use crate::cpu::matrix::Matrix;
use crate::cpu::strip::STAGE;
use crate::cpu::workspace::{carve, carved_len};
use crate::cpu::{Cpu, Split};
use crate::ops::elementwise::BinaryOp;

pub fn multiply<T: Multiply>(
    cpu: &mut Cpu,
    batch: &Batch,
    is_transposed: bool,
    depth: Depth,
) -> Result {
    let Product { a, b, c, .. } = batch.first;
    let (simd, tiling, element) = (cpu.simd, T::tiling(cpu.simd), size_of::<T>());
    let [a, b] = if is_transposed { [b, a].map(Matrix::transposed) } else { [a, b] };
    // The partial sums of a split product are kept for one product at a time.
    let repeats = if depth.parts > 1 { depth.parts } else { batch.count() };
    let grid = Grid::new((a.rows, b.cols), &depth, tiling, element, repeats, cpu.team.threads());
    let block_of_c = |task: usize| {
        let (rows, cols) = grid.block(task % grid.count());
        if is_transposed { (cols, rows) } else { (rows, cols) }
    };

    let (rows, cols) = grid.largest();
    let staged_c = is_transposed || depth.parts == 1 && c.direct::<T>().is_none();
    let is_in_place = depth.factors.in_place::<T>(&a).is_some();
    let group_cols =
        if depth.takes_groups { depth.group_cols(tiling, element).min(cols) } else { cols };
    let (packed_rows, packed_cols) = match depth.resident {
        Resident::A => (rows, STREAMED_PANELS * tiling.cols),
        Resident::B if is_in_place && !depth.is_spaced => (0, group_cols),
        Resident::B => (GROUP_ROWS, group_cols),
    };
    let lens = [
        depth.block_steps() * packed_cols,
        depth.block_steps() * packed_rows,
        (depth.block_steps() * tiling.cols).max(packed_cols).max(packed_rows).max(TURNED_BLOCK),
        if staged_c { rows * cols } else { 0 },
    ];
    let tasks = repeats * grid.count();
    let slots = cpu.workspace.slots::<T>(cpu.team.slots_for(tasks), carved_len(&lens))?;
    let worker = |slot: usize| {
        let [b_panels, a_panels, staging, sums] = carve(slots.get(slot), lens);
        Worker { tiling, depth, group_cols, b_panels, a_panels, staging, sums }
    };

    if depth.parts == 1 {
        cpu.team.run(tasks, &|task, slot| {
            let (rows, cols) = block_of_c(task);
            let product = batch.product(task / grid.count()).block(rows, cols);
            if !is_transposed {
                return worker(slot).finish(&product);
            }
            worker(slot).sum_turned(&product.a, &product.b, &|rows, cols, sums| {
                let (rows_of_sums, done) = (sums.chunks(cols.len()), product.block(rows, cols));
                rows_of_sums.enumerate().for_each(|(row, sums)| done.finish_row(row, sums));
            });
        });
        return Ok(());
    }

    let partials = cpu.shared_workspace.slots::<T>(depth.parts, c.rows * c.cols)?;
    for product in (0..batch.count()).map(|index| batch.product(index)) {
        cpu.team.run(tasks, &|task, slot| {
            let (part, (rows, cols)) = (task / grid.count(), block_of_c(task));
            let sums = Matrix::packed(simd, partials.get(part), c.rows, c.cols)
                .block(rows.clone(), cols.clone());
            let first_row = &partials.get(part)[cols.clone()];
            let (a, b) =
                (product.a.block(rows, depth.part(part)), product.b.block(depth.part(part), cols));
            if is_transposed {
                worker(slot).sum_turned(&a, &b, &|rows, cols, turned| {
                    let (pieces, to) = (turned.chunks(cols.len()), sums.block(rows, cols));
                    pieces.enumerate().for_each(|(row, piece)| to.row(row).store_from(piece));
                });
            } else if !(c.rows == 1 && T::multiply_row(&a, &b, first_row)) {
                worker(slot).sum(&a, &b, &Destination::plain(&sums), &|_, _| {});
            }
        });
        let pieces = c.cols.div_ceil(STAGE);
        let split = Split::new(&cpu.team, c.rows * pieces, depth.parts * c.cols.min(STAGE));
        cpu.team.run(split.tasks, &|task, _| {
            for (row, piece) in split.range(task).map(|index| (index / pieces, index % pieces)) {
                let cols = piece * STAGE..c.cols.min((piece + 1) * STAGE);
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
