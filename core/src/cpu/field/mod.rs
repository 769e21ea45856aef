//! Distance fields. Vectorized sweeps solve an open board in a few passes. A maze needs one for each
//! turn, so when they have spent their budget, Dijkstra's algorithm starts over.

mod queues;
mod sweeps;

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use super::Cpu;
use super::rows::Rows;
use super::simd::{Simd, Span};
use super::strip::{STAGE, Stage, Strip};
use crate::base::Result;
use crate::memory::View;
use crate::ops::Checked;
use crate::ops::field::*;

/// The cells that are relaxed together.
const CHUNK: usize = 16;

/// Takes a row's number, all cells and all vias.
type Visit<'a> = &'a (dyn Fn(usize, Span<i32>, Span<i32>) + Sync);

impl Kernels for Cpu {
    fn field(&mut self, op: Checked<Field>) -> Result {
        if op.out.count() == 0 {
            return Ok(());
        }
        let board = Board::new(self.simd, &op);
        let grid = board.grid;
        let lens = [grid.cells(), board.vias.as_ref().map_or(0, |_| grid.height * grid.pitch)];
        let memory = self.workspace.slots::<i32>(1, lens[0].saturating_add(lens[1]))?;
        let marks = self.tables.table::<u8>(sweeps::marks_len(&grid))?;

        let each_row = |team: &mut super::Team, visit: Visit| {
            let split = super::Split::new(team, grid.height, 4 * grid.row_pitch());
            team.run(split.tasks, &|task, _| {
                let (cells, vias) = memory.get(0).split_at(lens[0]);
                split.range(task).for_each(|y| visit(y, cells, vias));
            });
        };
        // SAFETY: the memory is this op's, and each use below ends before the rows are visited again.
        let distances =
            || unsafe { &mut *(memory.as_mut_ptr(0) as *mut [u32]) }.split_at_mut(lens[0]);

        each_row(&mut self.team, &|y, cells, vias| board.load(y, cells, vias));
        let (mut rounds, is_settled) = sweeps::solve(self.simd, &grid, distances(), marks);
        if !is_settled {
            each_row(&mut self.team, &|y, cells, vias| board.load(y, cells, vias));
            queues::solve(&grid, distances())?;
            rounds += 1;
        }
        each_row(&mut self.team, &|y, cells, _| board.store(y, cells));
        op.rounds.store(rounds, Relaxed);
        Ok(())
    }
}

/// Where the solvers keep the cells: row after row, and in a row one line for each layer. Blocked
/// cells come before the first line and after each, so a cell always has two neighbours in its line.
/// A second array has the cost of a via for each row's places, or is empty.
#[derive(Clone, Copy)]
struct Grid {
    layers: usize,
    height: usize,
    width: usize,
    pitch: usize,
    costs: Costs,
}

impl Grid {
    fn row_pitch(&self) -> usize {
        self.layers * self.pitch
    }

    fn line(&self, y: usize, layer: usize) -> usize {
        CHUNK + y * self.row_pitch() + layer * self.pitch
    }

    fn cells(&self) -> usize {
        (self.height * self.layers).saturating_mul(self.pitch).saturating_add(2 * CHUNK)
    }
}

/// The caller's tensors.
struct Board {
    grid: Grid,
    pass: Rows,
    vias: Option<Rows>,
    target: Rows,
    out: Rows,
}

impl Board {
    fn new(simd: Simd, op: &Field) -> Self {
        let shape = op.out.shape();
        // A narrow grid is turned, so that its lines fill the chunks.
        let turns = shape[2] < shape[1].min(4 * CHUNK);
        let rows = |view: View| Rows::last(simd, &if turns { view.transposed() } else { view });
        let (height, width) = if turns { (shape[2], shape[1]) } else { (shape[1], shape[2]) };
        let pitch = (width + 1).next_multiple_of(CHUNK);
        Self {
            grid: Grid { layers: shape[0], height, width, pitch, costs: op.costs() },
            pass: rows(op.pass),
            vias: op.vias().map(rows),
            target: rows(op.target),
            out: rows(op.out),
        }
    }

    fn line(&self, rows: &Rows, y: usize, layer: usize) -> Strip {
        rows.row(layer * self.grid.height + y)
    }

    /// A blocked target stays blocked, and has acted on its vias already.
    fn load(&self, y: usize, cells: Span<i32>, vias: Span<i32>) {
        let Grid { layers, height, width, pitch, costs } = self.grid;
        let (far, blocked) = (FAR as i32, BLOCKED as i32);
        let fill = |span: Span<i32>, value| span.iter().for_each(|slot| slot.set(value));
        fill(&cells[..if y == 0 { CHUNK } else { 0 }], blocked);
        fill(&cells[cells.len() - if y + 1 == height { CHUNK } else { 0 }..], blocked);
        let vias = vias.get(y * pitch..(y + 1) * pitch).unwrap_or_default();
        if let Some(rows) = &self.vias {
            rows.row(y).load_into(&vias[..width]);
            fill(&vias[width..], 0);
            vias.iter()
                .for_each(|slot| slot.update(|set| if set != 0 { costs.via as i32 } else { far }));
        }

        let stages = [Stage::<i32>::new(), Stage::new()];
        for start in (0..width).step_by(STAGE) {
            let columns = start..width.min(start + STAGE);
            let [targets, any_target] =
                stages.each_ref().map(|stage| &stage.span()[..columns.len()]);
            let piece = |layer| &cells[self.grid.line(y, layer)..][columns.clone()];
            fill(any_target, 0);
            for layer in 0..layers {
                self.line(&self.pass, y, layer).slice(columns.clone()).load_into(piece(layer));
                self.line(&self.target, y, layer).slice(columns.clone()).load_into(targets);
                for ((cell, target), any) in piece(layer).iter().zip(targets).zip(any_target) {
                    let open = if target.get() != 0 { 0 } else { far };
                    cell.update(|passes| if passes != 0 { open } else { blocked });
                    any.set(any.get() | target.get());
                }
            }
            if vias.is_empty() || any_target.iter().fold(0, |all, any| all | any.get()) == 0 {
                continue;
            }
            for layer in 0..layers {
                for ((cell, via), any) in piece(layer).iter().zip(&vias[start..]).zip(any_target) {
                    cell.set(cell.get().min(if any.get() != 0 { via.get() } else { far }));
                }
            }
        }
        (0..layers)
            .for_each(|layer| fill(&cells[self.grid.line(y, layer)..][width..pitch], blocked));
    }

    fn store(&self, y: usize, cells: Span<i32>) {
        let stage = Stage::<i32>::new();
        for layer in 0..self.grid.layers {
            let line = &cells[self.grid.line(y, layer)..];
            for (start, out) in self.line(&self.out, y, layer).pieces() {
                let results = out.target(stage.span());
                self.line(&self.target, y, layer)
                    .slice(start..start + out.len())
                    .load_into(results);
                for (result, cost) in results.iter().zip(line[start..].iter().map(Cell::get)) {
                    result.update(
                        |target| if target != 0 { 0 } else { (cost as u32).min(FAR) as i32 },
                    );
                }
                out.commit(results);
            }
        }
    }
}
