use super::arguments::decode;
use super::device::open_device;
use super::guard::guard;
use super::operands::{Holder, run_op};
use super::{px_device, px_status, px_tensor, px_write_mode};
use crate::ops::gate::{Swiglu, SwigluBackward};

/// Computes `out = silu(gate) * up`. `gate` and `up` are float tensors of the same shape, such as
/// the two halves of a projection. Supports in-place operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_swiglu(
    device: *mut px_device,
    gate: Option<&px_tensor>,
    up: Option<&px_tensor>,
    out: Option<&px_tensor>,
) -> px_status {
    guard("px_swiglu", || run_op!(device, Swiglu {}, gate, up, out))
}

/// Computes the gradients of px_swiglu. Each of `dgate` and `dup` may be NULL, and supports in-place
/// operation.
#[unsafe(no_mangle)]
pub extern "C" fn px_swiglu_backward(
    device: *mut px_device,
    gate: Option<&px_tensor>,
    up: Option<&px_tensor>,
    dy: Option<&px_tensor>,
    mode: px_write_mode,
    dgate: Option<&px_tensor>,
    dup: Option<&px_tensor>,
) -> px_status {
    guard("px_swiglu_backward", || {
        let held = &mut Holder::default();
        open_device(device)?.run(SwigluBackward {
            gate: held.operand("gate", gate)?,
            up: held.operand("up", up)?,
            dy: held.operand("dy", dy)?,
            mode: decode("mode", mode)?,
            dgate: held.optional("dgate", dgate)?,
            dup: held.optional("dup", dup)?,
        })
    })
}
