//! Dijkstra's algorithm in linear time. Cells are reached in the order of their costs, so those that
//! one kind of move leads to are in order too, and three plain queues replace the heap.

use std::collections::VecDeque;

use super::{CHUNK, Grid};
use crate::base::{Result, ensure};
use crate::ops::field::FAR;

const STEP: usize = 0;
const DIAG: usize = 1;
const VIA: usize = 2;

pub fn solve(grid: &Grid, (cells, vias): (&mut [u32], &mut [u32])) -> Result {
    let mut frontier = Frontier { cells, queues: Default::default() };
    // The targets, and what is one via from a blocked one.
    for index in 0..frontier.cells.len() {
        match frontier.cells[index] {
            0 => frontier.push(STEP, index)?,
            1..FAR => frontier.push(VIA, index)?,
            _ => {}
        }
    }
    let (row, costs, mut cost) = (grid.row_pitch(), grid.costs, 0);
    while let Some(index) = frontier.pop(cost) {
        cost = frontier.cells[index];
        let (above, below) = (index.wrapping_sub(row), index + row);
        for neighbour in [index - 1, index + 1, above, below] {
            frontier.offer(STEP, neighbour, cost + costs.step)?;
        }
        for neighbour in [above.wrapping_sub(1), above.wrapping_add(1), below - 1, below + 1] {
            frontier.offer(DIAG, neighbour, cost + costs.diag)?;
        }
        if vias.is_empty() {
            continue;
        }
        let (y, x) = ((index - CHUNK) / row, (index - CHUNK) % grid.pitch);
        // The first cell to reach a via is the cheapest, so the others need not try it.
        let via = std::mem::replace(&mut vias[y * grid.pitch + x], FAR);
        for layer in (0..grid.layers).take_while(|_| via < FAR) {
            frontier.offer(VIA, grid.line(y, layer) + x, cost + via)?;
        }
    }
    Ok(())
}

struct Frontier<'a> {
    cells: &'a mut [u32],
    queues: [VecDeque<usize>; 3],
}

impl Frontier<'_> {
    /// An index past the grid is a cell above the first row or below the last.
    #[inline(always)]
    fn offer(&mut self, queue: usize, index: usize, cost: u32) -> Result {
        match self.cells.get_mut(index) {
            Some(cell) if (cost as i32) < *cell as i32 => *cell = cost,
            _ => return Ok(()),
        }
        self.push(queue, index)
    }

    #[inline(always)]
    fn push(&mut self, queue: usize, index: usize) -> Result {
        let queue = &mut self.queues[queue];
        ensure!(queue.try_reserve(1).is_ok(), OutOfMemory, "cannot queue more cells of the grid");
        queue.push_back(index);
        Ok(())
    }

    /// The cheapest cell. One below `reached` was lowered after it was queued, and is done.
    #[inline(always)]
    fn pop(&mut self, reached: u32) -> Option<usize> {
        loop {
            let cost =
                |queue: usize| self.queues[queue].front().map_or(FAR, |&index| self.cells[index]);
            let (cost, queue) = (cost(STEP), STEP).min((cost(DIAG), DIAG)).min((cost(VIA), VIA));
            let index = self.queues[queue].pop_front()?;
            if cost >= reached {
                return Some(index);
            }
        }
    }
}
