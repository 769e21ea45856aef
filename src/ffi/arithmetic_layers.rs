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

/// Adds a constant node that holds a copy of `value`, which may be on any device. No batch axis is
/// added. Floats are cast to the model's dtype, and other dtypes are kept. The constant is never
/// trained, and is stored in checkpoints.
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

/// Adds a constant node of rank 0. A `value` from px_scalar_f64 gets the model's dtype, and an
/// integer becomes i64 or u64.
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

/// Adds a layer that applies px_binary to the nodes `a` and `b`, which broadcast. Their dtypes are
/// promoted as in PyTorch: floats take precedence over integers, and wider dtypes over narrower
/// ones, but a scalar does not widen floats. Integer division rounds toward zero, and a power of
/// integers has the model's dtype. If the operands of a minimum or maximum are equal, they share the
/// gradient.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_binary(
    model: *mut px_model,
    a: px_node,
    b: px_node,
    op: px_binary_op,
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

/// Adds a layer that applies px_compare to the nodes `a` and `b`, which broadcast and are promoted
/// as in px_model_binary. The result is bool.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_compare(
    model: *mut px_model,
    a: px_node,
    b: px_node,
    op: px_compare_op,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_compare", || {
        add_node(model, Comparison { op: decode("op", op)?, a: a as NodeId, b: b as NodeId }, out)
    })
}

/// Adds a layer that applies px_where: it selects from `a` where `condition` is nonzero, and from
/// `b` elsewhere. `condition` holds bool or integers. All three nodes broadcast, and `a` and `b` are
/// promoted as in px_model_binary.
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

/// Adds a layer that computes the matrix product of the float nodes `a` and `b`, as NumPy's `matmul`
/// does. The last two axes are the matrices, and the other axes broadcast. A vector is treated as a
/// row on the left, and as a column on the right.
#[unsafe(no_mangle)]
pub extern "C" fn px_model_matmul(
    model: *mut px_model,
    a: px_node,
    b: px_node,
    out: Option<&mut MaybeUninit<px_node>>,
) -> px_status {
    guard("px_model_matmul", || add_node(model, Matmul { a: a as NodeId, b: b as NodeId }, out))
}

/// Adds a layer that applies px_reduce over `axes`. If `axes` is empty, it reduces all axes,
/// including the batch. If `keep_axes` is 1, the reduced axes are kept with size 1. The index from
/// argmin or argmax counts through the reduced axes in row-major order. Sums and products of
/// integers are i64. If several elements equal the minimum or maximum, they share the gradient.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn px_model_reduce(
    model: *mut px_model,
    input: px_node,
    op: px_reduce_op,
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
