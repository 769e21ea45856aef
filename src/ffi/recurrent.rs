use super::arguments::{boolean, decode};
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_bool, px_device, px_status, px_tensor, px_write_mode};
use crate::base::Result;
use crate::ops::WriteMode;
use crate::ops::matmul::MathMode;
use crate::ops::recurrent::{Flow, Recurrent, RecurrentBackward, Unrolled};

/// A kind of recurrent cell: a PX_CELL_ constant.
pub type px_cell = u32;

/// An RNN cell with tanh, which has one gate. See px_rnn_cell.
pub const PX_CELL_RNN_TANH: px_cell = 0;
/// An RNN cell with ReLU, which has one gate. See px_rnn_cell.
pub const PX_CELL_RNN_RELU: px_cell = 1;
/// An LSTM cell, which has four gates. See px_lstm_cell.
pub const PX_CELL_LSTM: px_cell = 2;
/// A GRU cell, which has three gates. See px_gru_cell.
pub const PX_CELL_GRU: px_cell = 3;

/// Runs a recurrent cell over a batch of sequences, like one layer and one direction of PyTorch's
/// RNN, LSTM or GRU.
///
/// `x` is a float tensor of shape (batch, length, inputs). `y` has shape (batch, length, hidden),
/// and receives the hidden state of each step. `weight_ih` has shape (gates * hidden, inputs),
/// `weight_hh` has shape (gates * hidden, hidden), and the biases have shape (gates * hidden). `h0`
/// and `c0` are the initial state. `hn` and `cn` receive the final state, and may overwrite the
/// initial one. All four have shape (batch, hidden), and only an LSTM has `c0` and `cn`. Biases and
/// states have the dtype of `x`, or f32 if `x` is half precision. For a half-precision `x`, the
/// state is always carried between steps in f32. Every tensor except `x` and the weights may be
/// NULL, which for an input means zeros.
///
/// `lengths` is NULL or an integer tensor of shape (batch). Steps past a sample's length leave its
/// state unchanged, and their `y` is 0. Fails with PX_ERROR_DATA if a length is negative or exceeds
/// the length of `x`. If `reverse` is 1, each sample runs from its own last step to its first.
///
/// `saved` receives the values that the backward and relevance passes need. It is f32, or f64 for
/// f64 inputs, and has shape (batch, length, n * hidden), where n is 2 for an RNN, 6 for an LSTM and
/// 5 for a GRU.
#[unsafe(no_mangle)]
pub extern "C" fn px_recurrent_forward(
    device: *mut px_device,
    cell: px_cell,
    reverse: px_bool,
    x: Option<&px_tensor>,
    lengths: Option<&px_tensor>,
    weight_ih: Option<&px_tensor>,
    weight_hh: Option<&px_tensor>,
    bias_ih: Option<&px_tensor>,
    bias_hh: Option<&px_tensor>,
    h0: Option<&px_tensor>,
    c0: Option<&px_tensor>,
    y: Option<&px_tensor>,
    hn: Option<&px_tensor>,
    cn: Option<&px_tensor>,
    saved: Option<&px_tensor>,
) -> px_status {
    guard("px_recurrent_forward", || {
        let (device, held) = (open_device(device)?, &mut Holder::default());
        let op = Recurrent {
            layer: unrolled(held, cell, reverse, [x, lengths, weight_ih, weight_hh])?,
            bias_ih: held.optional("bias_ih", bias_ih)?,
            bias_hh: held.optional("bias_hh", bias_hh)?,
            initial: [held.optional("h0", h0)?, held.optional("c0", c0)?],
            y: held.optional("y", y)?,
            last: [held.optional("hn", hn)?, held.optional("cn", cn)?],
            saved: held.optional("saved", saved)?,
        };
        device.sequence(|| device.launch(&op))
    })
}

/// Computes the gradients of px_recurrent_forward from the inputs of the forward pass and its output
/// `saved`. `dy`, `dhn` and `dcn` may be NULL, which means zeros. Each output may be NULL. Each
/// gradient has the dtype of `x`, or f32 if `x` is half precision. Past a sample's length, `dy` is
/// not read and `dx` is 0, but `x` must be finite there if `dweight_ih` is requested.
#[unsafe(no_mangle)]
pub extern "C" fn px_recurrent_backward(
    device: *mut px_device,
    cell: px_cell,
    reverse: px_bool,
    x: Option<&px_tensor>,
    lengths: Option<&px_tensor>,
    weight_ih: Option<&px_tensor>,
    weight_hh: Option<&px_tensor>,
    saved: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    dhn: Option<&px_tensor>,
    dcn: Option<&px_tensor>,
    mode: px_write_mode,
    dx: Option<&px_tensor>,
    dweight_ih: Option<&px_tensor>,
    dweight_hh: Option<&px_tensor>,
    dbias_ih: Option<&px_tensor>,
    dbias_hh: Option<&px_tensor>,
    dh0: Option<&px_tensor>,
    dc0: Option<&px_tensor>,
) -> px_status {
    guard("px_recurrent_backward", || {
        let (device, held) = (open_device(device)?, &mut Holder::default());
        let layer = unrolled(held, cell, reverse, [x, lengths, weight_ih, weight_hh])?;
        let flowing = [dy, dhn, dcn, dx, dh0, dc0];
        let mut op = backward(held, &layer, saved, None, decode("mode", mode)?, flowing)?;
        op.dweight_ih = held.optional("dweight_ih", dweight_ih)?;
        op.dweight_hh = held.optional("dweight_hh", dweight_hh)?;
        op.dbias_ih = held.optional("dbias_ih", dbias_ih)?;
        op.dbias_hh = held.optional("dbias_hh", dbias_hh)?;
        device.sequence(|| device.launch(&op))
    })
}

/// Propagates relevance backward through px_recurrent_forward (Arras et al. 2017). Gates are treated
/// as constants, activations pass relevance through unchanged, and each sum is split by the epsilon
/// rule, in which the biases absorb their share. The operands follow the rules of
/// px_recurrent_backward.
#[unsafe(no_mangle)]
pub extern "C" fn px_recurrent_lrp(
    device: *mut px_device,
    cell: px_cell,
    reverse: px_bool,
    x: Option<&px_tensor>,
    lengths: Option<&px_tensor>,
    weight_ih: Option<&px_tensor>,
    weight_hh: Option<&px_tensor>,
    saved: Option<&px_tensor>,
    r_y: Option<&px_tensor>,
    r_hn: Option<&px_tensor>,
    r_cn: Option<&px_tensor>,
    eps: f64,
    r_x: Option<&px_tensor>,
    r_h0: Option<&px_tensor>,
    r_c0: Option<&px_tensor>,
) -> px_status {
    guard("px_recurrent_lrp", || {
        let (device, held) = (open_device(device)?, &mut Holder::default());
        let layer = unrolled(held, cell, reverse, [x, lengths, weight_ih, weight_hh])?;
        let flowing = [r_y, r_hn, r_cn, r_x, r_h0, r_c0];
        let op = backward(held, &layer, saved, Some(eps), WriteMode::Overwrite, flowing)?;
        device.sequence(|| device.launch(&op))
    })
}

fn unrolled(
    held: &mut Holder,
    cell: px_cell,
    reverse: px_bool,
    [x, lengths, weight_ih, weight_hh]: [Option<&px_tensor>; 4],
) -> Result<Unrolled> {
    Ok(Unrolled {
        cell: decode("cell", cell)?,
        reverse: boolean("reverse", reverse)?,
        math: MathMode::Exact,
        x: held.operand("x", x)?,
        lengths: held.optional("lengths", lengths)?,
        weight_ih: held.operand("weight_ih", weight_ih)?,
        weight_hh: held.operand("weight_hh", weight_hh)?,
    })
}

fn backward(
    held: &mut Holder,
    layer: &Unrolled,
    saved: Option<&px_tensor>,
    eps: Option<f64>,
    mode: WriteMode,
    flowing: [Option<&px_tensor>; 6],
) -> Result<RecurrentBackward> {
    let saved = held.operand("saved", saved)?;
    let [dy, dhn, dcn, dx, dh0, dc0] =
        held.optionals(RecurrentBackward::names(eps.is_some()), flowing)?;
    let flow =
        Flow { layer: *layer, saved, dy, dlast: [dhn, dcn], eps, mode, dinitial: [dh0, dc0] };
    Ok(RecurrentBackward::of_input(flow, dx))
}
