use std::mem::MaybeUninit;

use super::guard::guard;
use super::layers::{add, add_node};
use super::logic::read_formula;
use super::{PX_NO_NODE, px_logic_op, px_model, px_node, px_status, px_t_norm};
use crate::graph::NodeId;
use crate::graph::ops::{Logic, PowerMean};

/// Adds a layer that applies px_logic to the nodes `a` and `b`, which have the same shape. `b` is
/// PX_NO_NODE for PX_LOGIC_NOT. Explanations use px_logic_lrp for this layer, with the stabilizer
/// from their options. The model's dtype must not be f64.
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

/// Adds a layer that applies px_power_mean along `axis`, which the result keeps with size 1. `axis`
/// must not be 0, the batch axis. Explanations use px_power_mean_lrp for this layer. The model's
/// dtype must not be f64.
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
