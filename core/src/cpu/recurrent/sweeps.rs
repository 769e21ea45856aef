//! A step multiplies what the step before left on a board, and takes each row through the cell's
//! formulas. Two sets of boards take turns, because other threads may still read the earlier one.

use super::course::Course;
use super::formulas::{advance, retreat, sums};
use super::row::{PIECE, Pad, Streamed};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::block::Block;
use crate::cpu::gemm::Multiply;
use crate::cpu::matrix::{Matrix, steps};
use crate::cpu::rows::Rows;
use crate::cpu::simd::{Real, Span};
use crate::cpu::strip::{Stage, Strip};
use crate::memory::View;
use crate::ops::WriteMode::{self, Overwrite};
use crate::ops::recurrent::{Cell, Flow, Recurrent};

/// The first boards hold h and c, or what has reached them.
const STATES: usize = 2;

pub fn forward<T: Real + Multiply>(cpu: &mut Cpu, op: &Recurrent, projected: &View) -> Result {
    let (layer, cell, simd) = (&op.layer, op.layer.cell, cpu.simd);
    let (course, team) = Course::<T>::new(cpu, layer, (0..cell.gates(), true), STATES + 2)?;
    let (hidden, length, batch) = (course.hidden, course.length, layer.batch());
    for (board, state) in [0, 1, 0, 0].into_iter().enumerate() {
        load_state(&course, batch, &op.initial[state], board);
    }
    let projected = Rows::last(simd, projected);
    let [y, saved] =
        [&op.y, &op.saved].map(|view| view.as_ref().map(|view| Rows::last(simd, view)));
    let bias = op.bias_hh.map(|bias| Strip::whole(simd, &bias));

    course.run(team, length, &|task| {
        let time = if layer.reverse { length - 1 - task.phase } else { task.phase };
        let (read, written) = (STATES + task.phase % 2, STATES + 1 - task.phase % 2);
        let running = course.running(&task.rows, time);
        for (gate, out) in task.products[..cell.gates()].iter().enumerate() {
            course.multiply((&running, &task.units), (read, gate), (T::ZERO, out));
        }
        for (row, units) in
            task.rows.clone().flat_map(|row| task.pieces().map(move |units| (row, units)))
        {
            let (positions, first) =
                (course.positions(&task.rows, row, time, !layer.reverse), units.start);
            let input = Streamed::new(&projected, positions);
            let [y, saved] =
                [&y, &saved].map(|rows| rows.as_ref().map(|rows| Streamed::new(rows, positions)));
            let pad = Pad::new(simd, task.pad, units.len());
            let states = [0, 1].map(|state| pad.row(place(&course.board(state), row, first)));
            let (mut kept, mut next) = ([states[0]; 6], states);
            if running.contains(&row) {
                let sums = sums(cell, &|gate| {
                    let column = gate * hidden + first;
                    let product = pad.row(place(&task.products[gate], row - running.start, first));
                    let term =
                        bias.as_ref().map_or(product, |bias| product + pad.read(bias, column));
                    [input.read(&pad, column), term]
                });
                next = advance(cell, &sums, states[cell.states() - 1]);
                kept[..4].copy_from_slice(&sums);
                kept[cell.sums()..][..2].copy_from_slice(&states);
            } else {
                (kept, next[0]) = ([pad.zeros(); 6], pad.zeros());
            }
            for (index, value) in kept[..cell.saved()].iter().enumerate() {
                saved.iter().for_each(|saved| saved.write(*value, index * hidden + first));
            }
            y.iter().for_each(|y| y.write(next[0], first));
            if running.contains(&row) {
                next[0].copy_to(place(&course.board(written), row, first));
                (0..cell.states()).for_each(|state| next[state].copy_to(states[state].span));
            }
        }
    });
    (0..STATES).for_each(|state| store_state(&course, batch, state, Overwrite, &op.last[state]));
    Ok(())
}

/// Phase `p` finishes the product of the step before and takes step `p`, so there is one more.
pub fn backward<T: Real + Multiply>(cpu: &mut Cpu, flow: &Flow, dsums: &View) -> Result {
    let (layer, cell, simd) = (&flow.layer, flow.layer.cell, cpu.simd);
    let (batch, gates) = (layer.batch(), cell.passed_gates(flow.eps.is_some()));
    if batch == 0 {
        return Ok(());
    }
    let boards = STATES + 2 * gates.len();
    let (course, team) = Course::<T>::new(cpu, layer, (gates.clone(), false), boards)?;
    let (hidden, length) = (course.hidden, course.length);
    (0..STATES).for_each(|state| load_state(&course, batch, &flow.dlast[state], state));
    let (saved, out) = (Rows::last(simd, &flow.saved), Rows::last(simd, dsums));
    let dy = flow.dy.as_ref().map(|dy| Rows::last(simd, dy));
    let given = if flow.eps.is_some() { gates.clone() } else { 0..cell.sums() };
    let time_of = |phase: usize| if layer.reverse { phase } else { length - 1 - phase };
    let board_of = |phase: usize, gate: usize| STATES + phase % 2 * gates.len() + gate;

    course.run(team, length + 1, &|task| {
        let time = (task.phase < length).then(|| time_of(task.phase));
        let (before, products) = (task.phase.checked_sub(1), &task.products[0]);
        let multiplied = before.map_or(0..0, |before| {
            let rows = course.running(&task.rows, time_of(before));
            for gate in 0..gates.len() {
                let beta = if gate == 0 { T::ZERO } else { T::ONE };
                course.multiply(
                    (&rows, &task.units),
                    (board_of(before, gate), gate),
                    (beta, products),
                );
            }
            rows
        });
        let running = time.map_or(0..0, |time| course.running(&task.rows, time));
        for (row, units) in
            task.rows.clone().flat_map(|row| task.pieces().map(move |units| (row, units)))
        {
            let earlier = before.filter(|_| flow.eps.is_some());
            let earlier = earlier.map(|phase| saved.row(course.position(row, time_of(phase))));
            let here = time.map(|time| {
                let positions = course.positions(&task.rows, row, time, layer.reverse);
                let at = |rows: &Rows| Streamed::new(rows, positions);
                (at(&saved), at(&out), dy.as_ref().map(at))
            });
            let (pad, first) = (Pad::new(simd, task.pad, units.len()), units.start);
            let carried = [0, 1].map(|state| pad.row(place(&course.board(state), row, first)));
            let mut dh = carried[0];
            if multiplied.contains(&row) {
                let product = pad.row(place(products, row - multiplied.start, first));
                let h = earlier.as_ref().map(|saved| pad.read(saved, cell.sums() * hidden + first));
                let through = h.map_or(product, |h| product * h);
                dh = if cell == Cell::Gru { dh + through } else { through };
            }
            let reached = match &here {
                Some((saved, _, dy)) if running.contains(&row) => {
                    let value = |index: usize| saved.read(&pad, index * hidden + first);
                    let mut sums = [value(0); 4];
                    (1..cell.sums()).for_each(|index| sums[index] = value(index));
                    let dh = dy.as_ref().map_or(dh, |dy| dh + dy.read(&pad, first));
                    let state = value(cell.saved() - 1);
                    let (reached, past) = retreat(cell, flow.eps, &sums, state, [dh, carried[1]]);
                    past.iter().for_each(|past| past.copy_to(carried[cell.states() - 1].span));
                    for (index, gate) in gates.clone().enumerate() {
                        let board = course.board(board_of(task.phase, index));
                        reached[cell.hidden_sum(gate)].copy_to(place(&board, row, first));
                    }
                    reached
                }
                _ => {
                    dh.copy_to(carried[0].span);
                    [pad.zeros(); 4]
                }
            };
            for (index, value) in reached[given.clone()].iter().enumerate() {
                here.iter().for_each(|(_, out, _)| out.write(*value, index * hidden + first));
            }
        }
    });
    (0..STATES)
        .for_each(|state| store_state(&course, batch, state, flow.mode, &flow.dinitial[state]));
    Ok(())
}

#[inline]
fn place<'a, T: Real>(block: &Block<'a, T>, row: usize, unit: usize) -> Span<'a, T> {
    &block.row(row, block.pitch())[unit..]
}

fn load_state<T: Real + Multiply>(
    course: &Course<T>,
    batch: usize,
    view: &Option<View>,
    board: usize,
) {
    let board = course.board(board);
    let Some(view) = view else { return board.clear(batch) };
    let matrix = Matrix::of(course.simd, view);
    for row in 0..batch {
        matrix.row(course.sample(row)).load_into(board.row(row, course.hidden));
    }
}

fn store_state<T: Real + Multiply>(
    course: &Course<T>,
    batch: usize,
    board: usize,
    mode: WriteMode,
    view: &Option<View>,
) {
    let Some(view) = view else { return };
    let (matrix, stage) = (Matrix::of(course.simd, view), Stage::new());
    for row in 0..batch {
        for units in steps(course.hidden, PIECE) {
            let pad = Pad::new(course.simd, stage.span(), units.len());
            let state = pad.row(place(&course.board(board), row, units.start));
            state.write(mode, &matrix.row(course.sample(row)), units.start);
        }
    }
}
