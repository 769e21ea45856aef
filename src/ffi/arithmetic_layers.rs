//! The builders of constants and of arithmetic.

use std::mem::MaybeUninit;

use super::arguments::*;
use super::guard::guard;
use super::layers::add_node;
use super::model::open_model;
use super::operands::operand;
use super::{
    px_binary_op, px_bool, px_compare_op, px_model, px_node, px_reduce_op, px_scalar, px_status,
    px_tensor,
};
use crate::base::{Dims, Dtype, MAX_RANK, Scalar, zeroed};
use crate::graph::NodeId;
use crate::graph::ops::*;

/// Adds a constant, which is a copy of a tensor on any device. It has no batch axis of its own. Floats get
/// the model's dtype, and other elements keep theirs. It is never trained, and checkpoints store it.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_constant(
    model: *mut px_model,
    value: Option<&px_tensor>,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_constant", || {
        let (own, value) =
            (open_model(model)?.inspect(|graph| Ok(graph.dtype()))?, operand("value", value)?);
        let (host, shape) = (value.device().host(), *value.shape());
        let copy = host.tensor(Constant::kept_dtype(own, value.dtype(), &shape), shape)?;
        host.copy_from(value.device(), &value, &copy)?;
        let mut bytes = zeroed(copy.bytes())?;
        host.read(&copy, &mut bytes)?;
        add_node(model, Constant { dtype: copy.dtype(), shape, bytes }, out)
    })
}

/// Adds a constant of rank 0. One from px_scalar_f64 has the model's dtype, and one from an integer is i64
/// or u64.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_scalar(
    model: *mut px_model,
    value: px_scalar,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_scalar", || {
        let (dtype, bytes) = match value.decode()? {
            Scalar::Real(number) => (Dtype::F64, number.to_le_bytes()),
            Scalar::Integer(number) => match i64::try_from(number) {
                Ok(number) => (Dtype::I64, number.to_le_bytes()),
                Err(_) => (Dtype::U64, (number as u64).to_le_bytes()),
            },
        };
        add_node(model, Constant { dtype, shape: Dims::SCALAR, bytes: bytes.to_vec() }, out)
    })
}

/// Adds px_binary on two nodes, which broadcast. Their dtypes are promoted as in PyTorch: floats go before
/// integers and the wider before the narrower, but a scalar does not widen floats. Integers divide toward
/// zero, and their power has the model's dtype. Equal operands of a minimum or maximum share its gradient.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_binary(
    model: *mut px_model,
    op: px_binary_op,
    a: px_node,
    b: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_binary", || {
        add_node(
            model,
            Arithmetic { op: decode("op", op)?, a: a as NodeId, b: b as NodeId, broadcasts: true },
            out,
        )
    })
}

/// Adds px_compare on two nodes, which broadcast and are promoted as in px_model_binary. The result is bool.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_compare(
    model: *mut px_model,
    op: px_compare_op,
    a: px_node,
    b: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_compare", || {
        add_node(model, Comparison { op: decode("op", op)?, a: a as NodeId, b: b as NodeId }, out)
    })
}

/// Adds px_where: `a` where `condition`, of bool or integers, is not 0, and `b` elsewhere. All three
/// broadcast, and `a` and `b` are promoted as in px_model_binary.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_where(
    model: *mut px_model,
    condition: px_node,
    a: px_node,
    b: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_where", || {
        let [condition, a, b] = [condition, a, b].map(|node| node as NodeId);
        add_node(model, Choice { condition, a, b }, out)
    })
}

/// Adds the matrix product of two nodes of floats, as NumPy's `matmul` has it. The last two axes are the
/// matrices, and the others broadcast. A vector counts as a row on the left and as a column on the right.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_matmul(
    model: *mut px_model,
    a: px_node,
    b: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_matmul", || add_node(model, Matmul { a: a as NodeId, b: b as NodeId }, out))
}

/// Adds px_reduce over some axes, or with an `axis_count` of 0 over all, the batch included. With `keep_axes`
/// 1 they stay as axes of 1. An index counts through the reduced axes in row-major order. Sums and products
/// of integers are i64, and equal extremes share their gradient.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_reduce(
    model: *mut px_model,
    op: px_reduce_op,
    input: px_node,
    axes: *const i32,
    axis_count: usize,
    keep_axes: px_bool,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_reduce", || {
        // SAFETY: an array with its count, as documented.
        let axes = unsafe { array("axes", axes, axis_count, MAX_RANK) }?.to_vec();
        let (op, keeps_axes) = (decode("op", op)?, boolean("keep_axes", keep_axes)?);
        add_node(model, Reduction { op, x: input as NodeId, axes, keeps_axes }, out)
    })
}
