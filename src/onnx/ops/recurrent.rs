//! The recurrent layers, as PyTorch defines them.

use super::ops;
use crate::onnx::prelude::*;
use crate::ops::recurrent::Cell;

ops! { |b, call|
    "GRU"(6) => call.require_int("linear_before_reset", 0, 1).and_then(|()| recurrent(b, call, Cell::Gru)),
    "LSTM"(7) => call.require_int("input_forget", 0, 0).and_then(|()| recurrent(b, call, Cell::Lstm)),
    "RNN"(6) => recurrent(b, call, Cell::RnnTanh),
}

/// For each of PyTorch's gates, its position among ONNX's.
pub fn gate_order(cell: Cell) -> &'static [usize] {
    match cell {
        Cell::Lstm => &[0, 2, 3, 1],
        Cell::Gru => &[1, 0, 2],
        Cell::RnnTanh | Cell::RnnRelu => &[0],
    }
}

fn with_activations(call: &Call, cell: Cell) -> Result<Cell> {
    let Some(names) = call.texts("activations")? else { return Ok(cell) };
    let are = |expected: &[&str]| {
        names.iter().zip(expected.iter().cycle()).all(|(name, own)| name.eq_ignore_ascii_case(own))
    };
    match cell {
        Cell::Lstm if are(&["Sigmoid", "Tanh", "Tanh"]) => Ok(cell),
        Cell::Gru if are(&["Sigmoid", "Tanh"]) => Ok(cell),
        Cell::RnnTanh if are(&["Tanh"]) => Ok(cell),
        Cell::RnnTanh if are(&["Relu"]) => Ok(Cell::RnnRelu),
        _ => Err(error!(Unsupported, "the activations {names:?} are not supported")),
    }
}

fn recurrent(b: &Builder, call: &Call, cell: Cell) -> Result<Vec<NodeId>> {
    let directions: [(_, &[bool]); 3] =
        [("forward", &[false]), ("reverse", &[true]), ("bidirectional", &[false, true])];
    let (cell, directions) =
        (with_activations(call, cell)?, call.choice("direction", &directions)?);
    let hidden = b
        .shape(call.input(2)?)
        .width()
        .fixed()
        .ok_or_else(|| error!(Unsupported, "a variable hidden size is not supported"))?;
    call.require_int("hidden_size", hidden as i64, hidden as i64)?;
    let is_batch_first = call.flag("layout", false)?;
    // It is its own inverse.
    let batch_first = |x| b.transpose(x, if is_batch_first { &[0, 1, 2] } else { &[1, 0, 2] });
    let (x, states) = (batch_first(call.input(0)?)?, cell.states());
    let reordered = |rows: NodeId, first: usize| {
        let gate =
            |&gate: &usize| b.part(rows, 0, (first + gate) * hidden, (first + gate + 1) * hidden);
        b.concat(gate_order(cell).iter().map(gate).collect::<Result<_>>()?, 0)
    };
    let given = [5, 6].map(|input| call.optional(input).filter(|&own| b.uniform(own) != Some(0.0)));
    let has_states = given != [None; 2] || call.wants(1) || call.wants(2);

    let mut results = [Vec::new(), Vec::new(), Vec::new()];
    for (direction, &reverse) in directions.iter().enumerate() {
        let own = |input: usize, first: usize| {
            reordered(b.select(call.input(input)?, 0, direction)?, first)
        };
        let biases =
            call.optional(3).map(|_| Ok([own(3, 0)?, own(3, cell.gates())?])).transpose()?;
        let state = |given: &Option<NodeId>| match *given {
            Some(all) => b.part(batch_first(all)?, 1, direction, direction + 1),
            None => b.expand(b.scalar(b.floats, 0.0)?, &[b.size(x, 0)?, 1.0.into(), hidden.into()]),
        };
        let initial = has_states
            .then(|| b.concat(given[..states].iter().map(state).collect::<Result<_>>()?, 1))
            .transpose()?;
        let (weight_ih, weight_hh, lengths) = (own(1, 0)?, own(2, 0)?, call.optional(4));
        let y =
            b.add(Cells { initial, x, weight_ih, weight_hh, biases, lengths, cell, reverse })?;
        results[0].push(if has_states { b.part(y, 1, 0.0, -(states as f64))? } else { y });
        for state in (0..states).filter(|_| has_states) {
            let step = b.add(Select { x: y, axis: 1, index: state as i64 - states as i64 })?;
            results[1 + state].push(b.unsqueeze(step, 1)?);
        }
    }
    let [steps, last @ ..] = results;
    let steps =
        b.replace_axes(b.concat(steps, 2)?, 2..3, &[directions.len().into(), hidden.into()])?;
    let steps = if is_batch_first { Ok(steps) } else { b.move_axis(steps, 0, 2) };
    let last =
        last.into_iter().filter(|own| !own.is_empty()).map(|own| batch_first(b.concat(own, 1)?));
    [steps].into_iter().chain(last).collect()
}
