use super::device::open_device;
use super::guard::guard;
use super::tensor::run_op;
use super::{px_device, px_status, px_tensor};
use crate::ops::index::GatherRows;

/// `out[i...] = table[indices[i...]]`: picks positions of the first axis of `table`, of any dtype.
/// `indices` is an integer tensor, and `out` has its shape followed by the rest of the table's. An
/// index that is negative or too large is PX_ERROR_DATA.
#[unsafe(no_mangle)]
pub extern "C" fn px_gather_rows(
    device: *mut px_device,
    table: Option<&px_tensor>,
    indices: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_gather_rows", || run_op!(open_device(device), GatherRows {}, table, indices, out))
}
