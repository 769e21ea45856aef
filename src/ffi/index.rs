use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::{Holder, run_op};
use super::{px_device, px_status, px_tensor, px_write_mode};
use crate::ops::WriteMode;
use crate::ops::index::{Encoder, EncoderBackward, GatherRows, ScatterRows};

/// Selects rows along the first axis of `table`: `out[i...] = table[indices[i...]]`. `table` may
/// have any dtype, and `indices` is an integer tensor. The shape of `out` is that of `indices`,
/// followed by the remaining axes of `table`. Fails with PX_ERROR_DATA if an index is negative or
/// too large.
#[unsafe(no_mangle)]
pub extern "C" fn px_gather_rows(
    device: *mut px_device,
    table: Option<&px_tensor>,
    indices: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_gather_rows", || run_op!(device, GatherRows {}, table, indices, out))
}

/// Adds float rows into a table: `table[indices[i...]] += rows[i...]`. This is the gradient of
/// px_gather_rows, and has the same shapes and errors. Rows with the same index are summed in a
/// fixed order. `table` may be f32 if `rows` is half precision.
#[unsafe(no_mangle)]
pub extern "C" fn px_scatter_add_rows(
    device: *mut px_device,
    rows: Option<&px_tensor>,
    indices: Option<&px_tensor>,
    table: Option<&px_tensor>,
) -> px_status {
    guard("px_scatter_add_rows", || {
        run_op!(
            device,
            ScatterRows { are_distinct: false, mode: WriteMode::Accumulate },
            rows,
            indices,
            table
        )
    })
}

/// Looks up token and position embeddings and adds them: `out[b, t] = token_table[tokens[b, t]] +
/// position_table[positions[b, t]]`.
///
/// `tokens` is an integer tensor of shape (batch, length) or (length), and `out` has an additional
/// last axis of channels. Both tables have shape (rows, channels) and the float dtype of `out`, or
/// are both f32 if `out` is half precision. `positions` is an integer tensor that broadcasts to
/// `tokens`, or NULL for 0, 1, 2 and so on. `position_table` may be NULL. Fails with PX_ERROR_DATA
/// if a token id or a position is out of range.
#[unsafe(no_mangle)]
pub extern "C" fn px_encoder(
    device: *mut px_device,
    tokens: Option<&px_tensor>,
    positions: Option<&px_tensor>,
    token_table: Option<&px_tensor>,
    position_table: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_encoder", || {
        let held = &mut Holder::default();
        open_device(device)?.run(Encoder {
            tokens: held.operand("tokens", tokens)?,
            positions: held.optional("positions", positions)?,
            token_table: held.operand("token_table", token_table)?,
            position_table: held.optional("position_table", position_table)?,
            out: held.operand("out", out)?,
        })
    })
}

/// Computes the gradients of the two tables of px_encoder, summing in a fixed order. Each of
/// `dtoken_table` and `dposition_table` may be NULL, and may be f32 if `dy` is half precision. With
/// PX_OVERWRITE, unused rows are set to 0.
#[unsafe(no_mangle)]
pub extern "C" fn px_encoder_backward(
    device: *mut px_device,
    tokens: Option<&px_tensor>,
    positions: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dtoken_table: Option<&px_tensor>,
    dposition_table: Option<&px_tensor>,
) -> px_status {
    guard("px_encoder_backward", || {
        let held = &mut Holder::default();
        open_device(device)?.encoder_backward(&EncoderBackward {
            tokens: held.operand("tokens", tokens)?,
            positions: held.optional("positions", positions)?,
            dy: held.operand("dy", dy)?,
            mode: decode("mode", mode)?,
            dtoken_table: held.optional("dtoken_table", dtoken_table)?,
            dposition_table: held.optional("dposition_table", dposition_table)?,
        })
    })
}
