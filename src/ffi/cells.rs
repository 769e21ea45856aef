use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor, px_unary_op, px_write_mode};
use crate::base::{Result, error};
use crate::ops::WriteMode;
use crate::ops::elementwise::UnaryOp;
use crate::ops::recurrent::{Cell, CellStep, CellStepBackward, Gates};

type Given<'a> = Option<&'a px_tensor>;

/// Computes one step of an RNN: `next_h = activation(input_gates + hidden_gates)`. `activation` is
/// PX_UNARY_TANH or PX_UNARY_RELU.
///
/// In all cells, `input_gates` is `x weight_ih^T + bias_ih`, and `hidden_gates` is
/// `h weight_hh^T + bias_hh`. Both are float tensors of shape (batch, gates * hidden). States have
/// shape (batch, hidden). States, gradients and relevance have the dtype of the gates, or f32 if the
/// gates are half precision.
#[unsafe(no_mangle)]
pub extern "C" fn px_rnn_cell(
    device: *mut px_device,
    activation: px_unary_op,
    input_gates: Option<&px_tensor>,
    hidden_gates: Option<&px_tensor>,
    next_h: Option<&px_tensor>,
) -> px_status {
    guard("px_rnn_cell", || {
        step(device, rnn(activation)?, [input_gates, hidden_gates, None], [next_h, None])
    })
}

/// Computes the gradient of px_rnn_cell. `dgates` is the gradient of both `input_gates` and
/// `hidden_gates`.
#[unsafe(no_mangle)]
pub extern "C" fn px_rnn_cell_backward(
    device: *mut px_device,
    activation: px_unary_op,
    input_gates: Option<&px_tensor>,
    hidden_gates: Option<&px_tensor>,
    dnext_h: Option<&px_tensor>,
    mode: px_write_mode,
    dgates: Option<&px_tensor>,
) -> px_status {
    guard("px_rnn_cell_backward", || {
        let (inputs, rest) =
            ([input_gates, hidden_gates, None], [dnext_h, None, dgates, None, None]);
        step_back(device, rnn(activation)?, inputs, None, decode("mode", mode)?, rest)
    })
}

/// Computes one step of an LSTM: `next_c = sigmoid(f) c + sigmoid(i) tanh(g)` and
/// `next_h = sigmoid(o) tanh(next_c)`. The sum of `input_gates` and `hidden_gates` holds the gates
/// i, f, g and o, in that order. `next_c` may overwrite `c`. See px_rnn_cell for shapes and dtypes.
#[unsafe(no_mangle)]
pub extern "C" fn px_lstm_cell(
    device: *mut px_device,
    input_gates: Option<&px_tensor>,
    hidden_gates: Option<&px_tensor>,
    c: Option<&px_tensor>,
    next_h: Option<&px_tensor>,
    next_c: Option<&px_tensor>,
) -> px_status {
    guard("px_lstm_cell", || {
        step(device, Cell::Lstm, [input_gates, hidden_gates, c], [next_h, next_c])
    })
}

/// Computes the gradients of px_lstm_cell. `dgates` is the gradient of both `input_gates` and
/// `hidden_gates`. `dnext_h` and `dnext_c` may be NULL, which means zeros. Each output may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_lstm_cell_backward(
    device: *mut px_device,
    input_gates: Option<&px_tensor>,
    hidden_gates: Option<&px_tensor>,
    c: Option<&px_tensor>,
    dnext_h: Option<&px_tensor>,
    dnext_c: Option<&px_tensor>,
    mode: px_write_mode,
    dgates: Option<&px_tensor>,
    dc: Option<&px_tensor>,
) -> px_status {
    guard("px_lstm_cell_backward", || {
        let (inputs, rest) = ([input_gates, hidden_gates, c], [dnext_h, dnext_c, dgates, None, dc]);
        step_back(device, Cell::Lstm, inputs, None, decode("mode", mode)?, rest)
    })
}

/// Propagates relevance backward through px_lstm_cell. The gates i, f and o are treated as
/// constants, tanh passes relevance through unchanged, and each sum is split by the epsilon rule.
/// `r_input` and `r_hidden` have shape (batch, hidden), and receive the relevance of the two terms
/// of gate g. `r_next_h` and `r_next_c` may be NULL, which means zeros. Each output may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_lstm_cell_lrp(
    device: *mut px_device,
    input_gates: Option<&px_tensor>,
    hidden_gates: Option<&px_tensor>,
    c: Option<&px_tensor>,
    r_next_h: Option<&px_tensor>,
    r_next_c: Option<&px_tensor>,
    eps: f64,
    r_input: Option<&px_tensor>,
    r_hidden: Option<&px_tensor>,
    r_c: Option<&px_tensor>,
) -> px_status {
    guard("px_lstm_cell_lrp", || {
        let (inputs, rest) =
            ([input_gates, hidden_gates, c], [r_next_h, r_next_c, r_input, r_hidden, r_c]);
        step_back(device, Cell::Lstm, inputs, Some(eps), WriteMode::Overwrite, rest)
    })
}

/// Computes one step of a GRU: `next_h = (1 - z) n + z h`. `input_gates` and `hidden_gates` each
/// hold one term of the gates r, z and n, in that order. The gates r and z are the sigmoids of the
/// sums of their two terms, and `n = tanh(input n + r * hidden n)`. `next_h` may overwrite `h`. See
/// px_rnn_cell for shapes and dtypes.
#[unsafe(no_mangle)]
pub extern "C" fn px_gru_cell(
    device: *mut px_device,
    input_gates: Option<&px_tensor>,
    hidden_gates: Option<&px_tensor>,
    h: Option<&px_tensor>,
    next_h: Option<&px_tensor>,
) -> px_status {
    guard("px_gru_cell", || step(device, Cell::Gru, [input_gates, hidden_gates, h], [next_h, None]))
}

/// Computes the gradients of px_gru_cell. `dh` excludes the gradient that reaches `h` through
/// `hidden_gates`. Each output may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_gru_cell_backward(
    device: *mut px_device,
    input_gates: Option<&px_tensor>,
    hidden_gates: Option<&px_tensor>,
    h: Option<&px_tensor>,
    dnext_h: Option<&px_tensor>,
    mode: px_write_mode,
    dinput_gates: Option<&px_tensor>,
    dhidden_gates: Option<&px_tensor>,
    dh: Option<&px_tensor>,
) -> px_status {
    guard("px_gru_cell_backward", || {
        let rest = [dnext_h, None, dinput_gates, dhidden_gates, dh];
        step_back(
            device,
            Cell::Gru,
            [input_gates, hidden_gates, h],
            None,
            decode("mode", mode)?,
            rest,
        )
    })
}

/// Propagates relevance backward through px_gru_cell, by the rule of px_lstm_cell_lrp. The gates r
/// and z are treated as constants, and `r_input` and `r_hidden` receive the relevance of the two
/// terms of gate n. Each output may be NULL.
#[unsafe(no_mangle)]
pub extern "C" fn px_gru_cell_lrp(
    device: *mut px_device,
    input_gates: Option<&px_tensor>,
    hidden_gates: Option<&px_tensor>,
    h: Option<&px_tensor>,
    r_next_h: Option<&px_tensor>,
    eps: f64,
    r_input: Option<&px_tensor>,
    r_hidden: Option<&px_tensor>,
    r_h: Option<&px_tensor>,
) -> px_status {
    guard("px_gru_cell_lrp", || {
        let (inputs, rest) =
            ([input_gates, hidden_gates, h], [r_next_h, None, r_input, r_hidden, r_h]);
        step_back(device, Cell::Gru, inputs, Some(eps), WriteMode::Overwrite, rest)
    })
}

fn rnn(activation: px_unary_op) -> Result<Cell> {
    match decode("activation", activation)? {
        UnaryOp::Tanh => Ok(Cell::RnnTanh),
        UnaryOp::Relu => Ok(Cell::RnnRelu),
        other => Err(error!(Argument, "activation is {other}, expected tanh or relu")),
    }
}

fn gates(held: &mut Holder, cell: Cell, [input, hidden, state]: [Given; 3]) -> Result<Gates> {
    Ok(Gates {
        cell,
        input_gates: held.operand("input_gates", input)?,
        hidden_gates: held.operand("hidden_gates", hidden)?,
        state: held.needed_if(cell.gates() > 1, cell.state_name(), state)?,
    })
}

fn step(device: *mut px_device, cell: Cell, inputs: [Given; 3], [h, c]: [Given; 2]) -> Result {
    let (device, held) = (open_device(device)?, &mut Holder::default());
    let gates = gates(held, cell, inputs)?;
    let next =
        [held.needed_if(true, "next_h", h)?, held.needed_if(cell == Cell::Lstm, "next_c", c)?];
    device.run(CellStep { gates, next })
}

fn step_back(
    device: *mut px_device,
    cell: Cell,
    inputs: [Given; 3],
    eps: Option<f64>,
    mode: WriteMode,
    [dh, dc, dinput, dhidden, dstate]: [Given; 5],
) -> Result {
    let (device, held) = (open_device(device)?, &mut Holder::default());
    let names = CellStepBackward::names(cell, eps.is_some());
    device.run(CellStepBackward {
        gates: gates(held, cell, inputs)?,
        dnext: [held.needed_if(cell != Cell::Lstm, names[0], dh)?, held.optional(names[1], dc)?],
        eps,
        mode,
        dinput: held.needed_if(cell.gates() == 1, names[2], dinput)?,
        dhidden: held.optional(names[3], dhidden)?,
        dstate: held.optional(names[4], dstate)?,
    })
}
