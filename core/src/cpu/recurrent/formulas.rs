//! One step of each cell, forward and back. `state` is what the cell reads directly: an LSTM's c, or
//! else h. Sums that a cell lacks repeat its first.

use super::row::Row;
use crate::cpu::simd::Real;
use crate::ops::elementwise::UnaryOp::{self, Relu, Sigmoid, Tanh};
use crate::ops::recurrent::Cell;

pub type Sums<'a, T> = [Row<'a, T>; 4];

/// From the input's and the hidden state's term of each gate.
pub fn sums<'a, T: Real>(cell: Cell, terms: &dyn Fn(usize) -> [Row<'a, T>; 2]) -> Sums<'a, T> {
    let [input, hidden] = terms(0);
    let mut sums = [input + hidden; 4];
    for gate in 1..cell.gates() {
        let [input, hidden] = terms(gate);
        match cell.hidden_sum(gate) {
            place if place == gate => sums[gate] = input + hidden,
            place => (sums[gate], sums[place]) = (input, hidden),
        }
    }
    sums
}

fn activation(cell: Cell) -> UnaryOp {
    if cell == Cell::RnnRelu { Relu } else { Tanh }
}

fn lstm_gates<'a, T: Real>([i, f, g, o]: &Sums<'a, T>) -> Sums<'a, T> {
    [i.activated(Sigmoid), f.activated(Sigmoid), g.activated(Tanh), o.activated(Sigmoid)]
}

/// The reset and update gates, the candidate's sum, and the candidate.
fn gru_gates<'a, T: Real>(&[r, z, input, hidden]: &Sums<'a, T>) -> Sums<'a, T> {
    let r = r.activated(Sigmoid);
    let sum = input + r * hidden;
    [r, z.activated(Sigmoid), sum, sum.activated(Tanh)]
}

/// The next h, and an LSTM's next c.
pub fn advance<'a, T: Real>(cell: Cell, sums: &Sums<'a, T>, state: Row<'a, T>) -> [Row<'a, T>; 2] {
    match cell {
        Cell::Lstm => {
            let [i, f, g, o] = lstm_gates(sums);
            let c = f * state + i * g;
            [o * c.activated(Tanh), c]
        }
        Cell::Gru => {
            let [_, z, _, n] = gru_gates(sums);
            [n + z * (state - n); 2]
        }
        _ => [sums[0].activated(activation(cell)); 2],
    }
}

/// What reaches the sums, and `state` past them.
type Reached<'a, T> = (Sums<'a, T>, Option<Row<'a, T>>);

/// Gradients; or with `eps` relevance, which it gives for the sums as that of a term over the term.
pub fn retreat<'a, T: Real>(
    cell: Cell,
    eps: Option<f64>,
    sums: &Sums<'a, T>,
    state: Row<'a, T>,
    dnext: [Row<'a, T>; 2],
) -> Reached<'a, T> {
    match eps {
        Some(eps) => relevance(cell, T::from_f64(eps), sums, state, dnext),
        None => gradients(cell, sums, state, dnext),
    }
}

fn gradients<'a, T: Real>(
    cell: Cell,
    sums: &Sums<'a, T>,
    state: Row<'a, T>,
    [dh, dc]: [Row<'a, T>; 2],
) -> Reached<'a, T> {
    match cell {
        Cell::Lstm => {
            let [i, f, g, o] = lstm_gates(sums);
            let squashed = (f * state + i * g).activated(Tanh);
            let dc = dc + (dh * o).derived(Tanh, squashed);
            let dsums = [
                (dc * g).derived(Sigmoid, i),
                (dc * state).derived(Sigmoid, f),
                (dc * i).derived(Tanh, g),
                (dh * squashed).derived(Sigmoid, o),
            ];
            (dsums, Some(dc * f))
        }
        Cell::Gru => {
            let [r, z, _, n] = gru_gates(sums);
            let kept = dh * z;
            let dsum = (dh - kept).derived(Tanh, n);
            let dsums = [
                (dsum * sums[3]).derived(Sigmoid, r),
                (dh * (state - n)).derived(Sigmoid, z),
                dsum,
                dsum * r,
            ];
            (dsums, Some(kept))
        }
        _ => ([dh.derived(activation(cell), sums[0].activated(activation(cell))); 4], None),
    }
}

/// Gates are constants, and each sum splits by the epsilon rule (Arras et al. 2017).
fn relevance<'a, T: Real>(
    cell: Cell,
    eps: T,
    sums: &Sums<'a, T>,
    state: Row<'a, T>,
    [of_h, of_c]: [Row<'a, T>; 2],
) -> Reached<'a, T> {
    match cell {
        Cell::Lstm => {
            let [i, f, g, _] = lstm_gates(sums);
            let (kept, added) = (f * state, i * g);
            let share = (of_h + of_c).over(kept + added, eps);
            ([(added * share).over(sums[2], eps); 4], Some(kept * share))
        }
        Cell::Gru => {
            let [r, z, sum, n] = gru_gates(sums);
            let (kept, added) = (z * state, n - z * n);
            let share = of_h.over(kept + added, eps);
            let of_input = (added * share).over(sum, eps);
            ([of_input, of_input, of_input, of_input * r], Some(kept * share))
        }
        _ => ([of_h.over(sums[0], eps); 4], None),
    }
}
