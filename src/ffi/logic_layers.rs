use std::mem::MaybeUninit;

use super::guard::guard;
use super::layers::{add, add_node};
use super::logic::read_formula;
use super::{PX_NO_NODE, px_logic_op, px_model, px_node, px_status, px_t_norm};
use crate::graph::NodeId;
use crate::graph::ops::{Logic, PowerMean};

/// Adds px_logic on two nodes of one shape; `b` is PX_NO_NODE for PX_LOGIC_NOT. An explanation takes
/// px_logic_lrp with its stabilizer. The model's dtype is not f64.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_logic(
    model: *mut px_model,
    a: px_node,
    b: px_node,
    op: px_logic_op,
    norm: px_t_norm,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_logic", || {
        let formula = read_formula([op, norm])?;
        formula.check_second("b", b != PX_NO_NODE)?;
        let b = (formula.operand_count() == 2).then_some(b as NodeId);
        add_node(model, Logic { formula, a: a as NodeId, b }, out)
    })
}

/// Adds px_power_mean over an axis, which is kept as 1. Axis 0 is the batch, and is refused. An
/// explanation takes px_power_mean_lrp. The model's dtype is not f64.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_power_mean(
    model: *mut px_model,
    input: px_node,
    axis: i32,
    p: f64,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_power_mean", || {
        add(model, out, |graph| {
            let axis = graph.shape(input as NodeId)?.axis(axis)?;
            graph.add(PowerMean { x: input as NodeId, axis, p })
        })
    })
}
