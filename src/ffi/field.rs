use std::mem::MaybeUninit;

use super::arguments::provide;
use super::device::open_device;
use super::guard::guard;
use super::operands::Holder;
use super::{px_device, px_status, px_tensor};
use crate::ops::field::{FAR, Field};

/// The cost of a cell that cannot reach any target at a lower cost. It equals INT32_MAX / 4.
pub const PX_FIELD_INF: i32 = 536870911;
const _: () = assert!(PX_FIELD_INF as u32 == FAR);

/// Computes the exact cost of the cheapest path from each cell of a layered grid to any target.
/// `pass` marks the passable cells, and `target` marks the targets. Both are u8 tensors of shape
/// (layers, height, width), in which any nonzero value marks a cell. `via_pass` is a u8 tensor of
/// shape (height, width), or NULL if there are no vias. `out` is an i32 tensor with the shape of
/// `pass`.
///
/// Within a layer, a move between two passable cells costs `step` to the four direct neighbours, and
/// `diag` to the four diagonal neighbours, even past blocked corners. Where `via_pass` is set, a
/// move from a passable cell to the same position on any other layer costs `via`. A target has a
/// cost of 0 even if it is blocked, but can then be reached only through a via. No cost may be
/// negative.
///
/// `rounds`, which may be NULL, receives the number of the solver's passes. That number depends on
/// the device, and on a GPU may vary between runs, but the computed costs do not. The call waits for
/// the device.
#[unsafe(no_mangle)]
pub extern "C" fn px_field_solve(
    device: *mut px_device,
    pass: Option<&px_tensor>,
    via_pass: Option<&px_tensor>,
    target: Option<&px_tensor>,
    step: i32,
    diag: i32,
    via: i32,
    out: Option<&px_tensor>,
    rounds: Option<&mut MaybeUninit<u32>>,
) -> px_status {
    guard("px_field_solve", || {
        let held = &mut Holder::default();
        let device = open_device(device)?;
        let (pass, via_pass) = (held.operand("pass", pass)?, held.optional("via_pass", via_pass)?);
        let (target, out) = (held.operand("target", target)?, held.operand("out", out)?);
        let op = Field { pass, via_pass, target, step, diag, via, out, rounds: 0.into() };
        device.launch(&op)?;
        provide(rounds, op.rounds.into_inner());
        Ok(())
    })
}
