# Generated from include/pulsatrix.h; `make header` renews it.
"""The functions on tensors.

An op returns new tensors, or writes its results to the outputs that it is given.
Without `device`, a call runs on that of its first Tensor, or else on the CPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from pulsatrix import _results
from pulsatrix._call import Call, OptionalTensor
from pulsatrix._convert import constant, file_path, scalar, text
from pulsatrix._device import Device
from pulsatrix._tensor import Tensor, adopt
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import (
    AttentionOptions,
    BinaryOp,
    Cell,
    CompareOp,
    FilePath,
    HeatmapOptions,
    LogicOp,
    LrpGate,
    LrpOptions,
    Operand,
    Operands,
    PoolOp,
    Quantization,
    ReduceOp,
    RlLossOptions,
    RopeOptions,
    TNorm,
    UnaryOp,
    WindowOptions,
    WriteMode,
)

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "attention_backward",
    "batch_norm",
    "batch_norm_backward",
    "bce_with_logits",
    "binary",
    "binary_scalar",
    "causal_conv1d",
    "causal_conv1d_backward",
    "col2im_add",
    "compare",
    "conv2d",
    "conv2d_backward",
    "conv2d_fused",
    "copy",
    "cross_entropy",
    "cross_entropy_backward",
    "dequantize",
    "dqn_loss",
    "dqn_target",
    "dropout",
    "encoder",
    "encoder_backward",
    "field_solve",
    "fill",
    "gae",
    "gather_rows",
    "group_norm",
    "group_norm_backward",
    "gru_cell",
    "gru_cell_backward",
    "gru_cell_lrp",
    "heatmap_write",
    "im2col",
    "layer_norm",
    "layer_norm_backward",
    "linear",
    "linear_backward",
    "logic",
    "logic_backward",
    "logic_lrp",
    "logsumexp",
    "lrp_bilinear",
    "lrp_conv2d",
    "lrp_linear",
    "lrp_pool2d",
    "lrp_residual",
    "lrp_softmax",
    "lrp_stabilized_divide",
    "lstm_cell",
    "lstm_cell_backward",
    "lstm_cell_lrp",
    "mamba_backward",
    "mamba_forward",
    "mamba_lrp",
    "mse_loss",
    "op_call",
    "philox_fill",
    "picture_load",
    "policy_gradient_loss",
    "polyak_blend",
    "pool2d",
    "pool2d_backward",
    "power_mean",
    "power_mean_backward",
    "power_mean_lrp",
    "ppo_loss",
    "quantize",
    "quantized_linear",
    "quantized_linear_backward",
    "random_normal",
    "random_uniform",
    "recurrent_backward",
    "recurrent_forward",
    "recurrent_lrp",
    "reduce",
    "resample",
    "retnet_backward",
    "retnet_forward",
    "retnet_lrp",
    "retnet_readout",
    "retnet_scores",
    "rms_norm",
    "rms_norm_backward",
    "rnn_cell",
    "rnn_cell_backward",
    "rope",
    "rwkv_backward",
    "rwkv_forward",
    "rwkv_lrp",
    "rwkv_token_shift",
    "rwkv_token_shift_backward",
    "rwkv_token_shift_lrp",
    "sample_categorical",
    "scatter_add_rows",
    "softmax",
    "softmax_backward",
    "swiglu",
    "swiglu_backward",
    "tanh_gaussian",
    "tanh_gaussian_backward",
    "tensor_load",
    "tensor_map",
    "tensor_save",
    "token_heatmap_write",
    "top_k",
    "transpose",
    "unary",
    "unary_backward",
    "where",
]


def copy(src: Operand, dst: Operand, *, device: Device | None = None) -> None:
    """Copies `src` to `dst`, casting between any two dtypes. The tensors have the same shape
    and may be on different devices, in which case the copy is ordered with the work on both.
    A cast from float to integer truncates and saturates, and turns NaN into 0. A cast to a
    narrower integer wraps around, and a cast to bool turns any nonzero value into true.
    Supports in-place operation between dtypes of the same size.
    """
    call = Call(device, src, dst)
    check(lib.px_copy(call.tensor(src), call.tensor(dst)))


def fill(value: float, *, out: Operand, device: Device | None = None) -> None:
    """Sets every element of `out` to `value`. `out` may have any dtype."""
    call = Call(device, out)
    check(lib.px_fill(call.device.c, scalar(value), call.tensor(out)))


def transpose(
    x: Operand | None,
    first_axis: int,
    second_axis: int,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Copies `x` to `out` with `first_axis` and `second_axis` swapped. `x` may have any dtype.
    `Tensor.transpose` swaps axes without a copy.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, out)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.transposed(x, first_axis, second_axis))
    out = call.required("out", out)
    check(
        lib.px_transpose(call.device.c, call.tensor(x), first_axis, second_axis, call.tensor(out))
    )
    return out


def unary(
    op: UnaryOp, x: Operand, *, out: Operand | None = None, device: Device | None = None
) -> Tensor:
    """Computes `out = op(x)` elementwise. Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, out)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    out = call.required("out", out)
    check(
        lib.px_unary(call.device.c, constant("px_unary_op", op), call.tensor(x), call.tensor(out))
    )
    return out


def unary_backward(
    op: UnaryOp,
    x: Operand | None = None,
    y: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> Tensor:
    """Computes the gradient of `ops.unary`, `dx = dy * op'(x)`, for floats. For sqrt, exp,
    relu, sigmoid and tanh, `x` may be None if the forward output `y` is given instead.
    Identity and neg need neither `x` nor `y`. Supports in-place operation.

    Returns `dx`, which is allocated if it is not given.
    """
    call = Call(device, x, y, dy, dx)
    if dx is None:
        dy = call.required("dy", dy)
        dx = call.zeros(_results.same(dy))
    dx = call.required("dx", dx)
    check(
        lib.px_unary_backward(
            call.device.c,
            constant("px_unary_op", op),
            call.tensor(x),
            call.tensor(y),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
        )
    )
    return dx


def binary(
    op: BinaryOp,
    a: Operand,
    b: Operand,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Computes `out = a op b` elementwise. `a` and `b` broadcast to the shape of `out`, as in
    NumPy. Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, a, b, out)
    if out is None:
        a = call.required("a", a)
        b = call.required("b", b)
        out = call.zeros(_results.broadcast(a.dtype, a, b))
    out = call.required("out", out)
    check(
        lib.px_binary(
            call.device.c,
            constant("px_binary_op", op),
            call.tensor(a),
            call.tensor(b),
            call.tensor(out),
        )
    )
    return out


def binary_scalar(
    op: BinaryOp, a: Operand, b: float, *, out: Operand | None = None, device: Device | None = None
) -> Tensor:
    """Computes `out = a op b` elementwise for a scalar `b`. If `a` is half precision, `b` is
    used as an f32. Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, a, out)
    if out is None:
        a = call.required("a", a)
        out = call.zeros(_results.same(a))
    out = call.required("out", out)
    check(
        lib.px_binary_scalar(
            call.device.c, constant("px_binary_op", op), call.tensor(a), scalar(b), call.tensor(out)
        )
    )
    return out


def compare(
    op: CompareOp,
    a: Operand,
    b: Operand,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Compares `a` and `b` elementwise, and writes the results to the bool tensor `out`. The
    inputs broadcast, and may have any dtype as long as it is the same for both.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, a, b, out)
    if out is None:
        a = call.required("a", a)
        b = call.required("b", b)
        out = call.zeros(_results.broadcast("bool", a, b))
    out = call.required("out", out)
    check(
        lib.px_compare(
            call.device.c,
            constant("px_compare_op", op),
            call.tensor(a),
            call.tensor(b),
            call.tensor(out),
        )
    )
    return out


def where(
    condition: Operand,
    a: Operand,
    b: Operand,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Selects each element from `a` where the bool tensor `condition` is true, and from `b`
    elsewhere. `a`, `b` and `out` have the same dtype, and the three inputs broadcast to the
    shape of `out`. Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, condition, a, b, out)
    if out is None:
        a = call.required("a", a)
        condition = call.required("condition", condition)
        b = call.required("b", b)
        out = call.zeros(_results.broadcast(a.dtype, condition, a, b))
    out = call.required("out", out)
    check(
        lib.px_where(
            call.device.c, call.tensor(condition), call.tensor(a), call.tensor(b), call.tensor(out)
        )
    )
    return out


def reduce(
    op: ReduceOp, x: Operand, axis: int, *, out: Operand | None = None, device: Device | None = None
) -> Tensor:
    """Reduces `x`, which may have any dtype, along `axis`. `out` either omits the axis or keeps
    it with size 1. With `constants.ALL_AXES`, `out` is any tensor with a single element.

    Argmin and argmax write i64 indices. They pick the first NaN if there is one, and
    otherwise the first of equal values. Sum, prod and mean are computed in the dtype of
    `out`, which may be an i32, i64, f32 or f64 that is wider than the dtype of `x`. For a
    bool `x` it must be one of those four. Over an empty axis the sum is 0, the product is 1,
    and the other reductions are an error.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, out)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.reduced(op, x, axis))
    out = call.required("out", out)
    check(
        lib.px_reduce(
            call.device.c, constant("px_reduce_op", op), call.tensor(x), axis, call.tensor(out)
        )
    )
    return out


def top_k(
    x: Operand | None,
    k: int,
    axis: int,
    values: Operand | None = None,
    indices: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Finds the `k` largest elements of the float tensor `x` along `axis`, in descending order.
    NaN counts as the largest value, and ties go to the lowest index. `values` has the dtype
    of `x`, and `indices` is i64. Both have the shape of `x` with size `k` along the axis,
    and either may be None.

    Returns `(values, indices)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, x, values, indices)
    if values is None and indices is None:
        x = call.required("x", x)
        values = call.zeros(_results.top(x, k, axis, x.dtype))
        indices = call.zeros(_results.top(x, k, axis, "i64"))
    values = call.optional(values)
    indices = call.optional(indices)
    check(
        lib.px_top_k(
            call.device.c, call.tensor(x), k, axis, call.tensor(values), call.tensor(indices)
        )
    )
    return values, indices


def gather_rows(
    table: Operand, indices: Operand, *, out: Operand | None = None, device: Device | None = None
) -> Tensor:
    """Selects rows along the first axis of `table`: `out[i...] = table[indices[i...]]`. `table`
    may have any dtype, and `indices` is an integer tensor. The shape of `out` is that of
    `indices`, followed by the remaining axes of `table`. Raises `DataError` if an index is
    negative or too large.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, table, indices, out)
    if out is None:
        indices = call.required("indices", indices)
        table = call.required("table", table)
        out = call.zeros(_results.Like((*indices.shape, *table.shape[1:]), table.dtype))
    out = call.required("out", out)
    check(
        lib.px_gather_rows(
            call.device.c, call.tensor(table), call.tensor(indices), call.tensor(out)
        )
    )
    return out


def scatter_add_rows(
    rows: Operand | None,
    indices: Operand | None = None,
    table: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """Adds float rows into a table: `table[indices[i...]] += rows[i...]`. This is the gradient
    of `ops.gather_rows`, and has the same shapes and errors. Rows with the same index are
    summed in a fixed order. `table` may be f32 if `rows` is half precision.
    """
    call = Call(device, rows, indices, table)
    check(
        lib.px_scatter_add_rows(
            call.device.c, call.tensor(rows), call.tensor(indices), call.tensor(table)
        )
    )


def encoder(
    tokens: Operand | None,
    positions: Operand | None = None,
    token_table: Operand | None = None,
    position_table: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Looks up token and position embeddings and adds them: `out[b, t] = token_table[tokens[b,
    t]] + position_table[positions[b, t]]`.

    `tokens` is an integer tensor of shape (batch, length) or (length), and `out` has an
    additional last axis of channels. Both tables have shape (rows, channels) and the float
    dtype of `out`, or are both f32 if `out` is half precision. `positions` is an integer
    tensor that broadcasts to `tokens`, or None for 0, 1, 2 and so on. `position_table` may
    be None. Raises `DataError` if a token id or a position is out of range.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, tokens, positions, token_table, position_table, out)
    if out is None:
        tokens = call.required("tokens", tokens)
        token_table = call.required("token_table", token_table)
        out = call.zeros(
            _results.Like((*tokens.shape, _results.size(token_table, -1)), token_table.dtype)
        )
    out = call.required("out", out)
    check(
        lib.px_encoder(
            call.device.c,
            call.tensor(tokens),
            call.tensor(positions),
            call.tensor(token_table),
            call.tensor(position_table),
            call.tensor(out),
        )
    )
    return out


def encoder_backward(
    tokens: Operand | None,
    positions: Operand | None = None,
    dy: Operand | None = None,
    dtoken_table: Operand | None = None,
    dposition_table: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> None:
    """Computes the gradients of the two tables of `ops.encoder`, summing in a fixed order. Each
    of `dtoken_table` and `dposition_table` may be None, and may be f32 if `dy` is half
    precision. With "overwrite", unused rows are set to 0.
    """
    call = Call(device, tokens, positions, dy, dtoken_table, dposition_table)
    check(
        lib.px_encoder_backward(
            call.device.c,
            call.tensor(tokens),
            call.tensor(positions),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dtoken_table),
            call.tensor(dposition_table),
        )
    )


def resample(
    x: Operand | None,
    axis: int,
    indices: Operand | None = None,
    weights: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Resizes or filters the float tensor `x` along `axis`. Position `o` of `out` is the sum
    over `t` of `weights[o, t]` times position `indices[o, t]` of `x`.

    `indices` and `weights` have shape (positions, taps). `indices` is i64, and an index that
    is out of range, such as -1, ends the taps of its position. `weights` is f64 if `x` is
    f64, and f32 otherwise. `out` has the dtype of `x` or of `weights`. To compute the
    gradient, call this function with the tables of the transposed map. `Model.resize` builds
    such tables automatically.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, indices, weights, out)
    if out is None:
        x = call.required("x", x)
        indices = call.required("indices", indices)
        out = call.zeros(_results.resized(x, axis, _results.size(indices, 0)))
    out = call.required("out", out)
    check(
        lib.px_resample(
            call.device.c,
            call.tensor(x),
            axis,
            call.tensor(indices),
            call.tensor(weights),
            call.tensor(out),
        )
    )
    return out


def linear(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    x_scale: Operand | None = None,
    weight_scale: Operand | None = None,
    preactivation: Operand | None = None,
    *,
    activation: UnaryOp = "identity",
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Computes a dense layer in one pass: `out = activation(x weight^T + bias)`. All tensors
    hold floats. `x` has shape (..., inputs), `weight` (outputs, inputs), `bias` (outputs)
    and `out` (..., outputs). `bias` may be None, and may be f32 if `x` is half precision.
    `preactivation` receives the activation's input, and may be None.

    `weight` may be f8e4m3 if `x` is f32, f16, bf16 or f8e4m3. If `x` is f8e4m3, `out` is
    f32, f16 or bf16. The values of an f8e4m3 `x` or `weight` are multiplied by `x_scale` or
    `weight_scale`, each a single f32. A scale of None means 1, and the scale must be None
    for every other dtype.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, bias, x_scale, weight_scale, out, preactivation)
    if out is None:
        x = call.required("x", x)
        weight = call.required("weight", weight)
        out = call.zeros(_results.projected(x, _results.size(weight, 0)))
    out = call.required("out", out)
    check(
        lib.px_linear(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(bias),
            call.tensor(x_scale),
            call.tensor(weight_scale),
            constant("px_unary_op", activation),
            call.tensor(out),
            call.tensor(preactivation),
        )
    )
    return out


def linear_backward(
    x: Operand | None,
    weight: Operand | None = None,
    preactivation: Operand | None = None,
    y: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    dweight: Operand | None = None,
    dbias: Operand | None = None,
    *,
    activation: UnaryOp = "identity",
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.linear`. `preactivation` and `y` are the two outputs of
    the forward pass, and are required in the same cases as `x` and `y` in
    `ops.unary_backward`. Each of `dx`, `dweight` and `dbias` may be None. `dweight` and
    `dbias` may be f32 if `x` is half precision. With an activation, the call needs a
    temporary of the size of `dy`.

    Returns `(dx, dweight, dbias)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, x, weight, preactivation, y, dy, dx, dweight, dbias)
    if dx is None and dweight is None and dbias is None:
        x = call.required("x", x)
        weight = call.required("weight", weight)
        dx = call.zeros(_results.same(x))
        dweight = call.zeros(_results.same(weight))
        dbias = call.zeros(_results.along(weight, 0))
    dx = call.optional(dx)
    dweight = call.optional(dweight)
    dbias = call.optional(dbias)
    check(
        lib.px_linear_backward(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            constant("px_unary_op", activation),
            call.tensor(preactivation),
            call.tensor(y),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dweight),
            call.tensor(dbias),
        )
    )
    return dx, dweight, dbias


def softmax(
    x: Operand, axis: int, *, out: Operand | None = None, device: Device | None = None
) -> Tensor:
    """Computes the softmax of the float tensor `x` along `axis`. A row that contains only -inf
    gives zeros. Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, out)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    out = call.required("out", out)
    check(lib.px_softmax(call.device.c, call.tensor(x), axis, call.tensor(out)))
    return out


def softmax_backward(
    y: Operand | None,
    axis: int,
    dy: Operand | None = None,
    dx: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> Tensor:
    """Computes the gradient of `ops.softmax` from its output `y`: `dx = y * (dy - sum(y *
    dy))`, with the sum along `axis`. Supports in-place operation.

    Returns `dx`, which is allocated if it is not given.
    """
    call = Call(device, y, dy, dx)
    if dx is None:
        dy = call.required("dy", dy)
        dx = call.zeros(_results.same(dy))
    dx = call.required("dx", dx)
    check(
        lib.px_softmax_backward(
            call.device.c,
            call.tensor(y),
            axis,
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
        )
    )
    return dx


def logsumexp(
    x: Operand | None, axis: int, *, out: Operand | None = None, device: Device | None = None
) -> Tensor:
    """Computes `ln(sum(exp(x)))` along `axis` of a float tensor, without overflow. An empty
    axis gives -inf. `out` either omits the axis or keeps it with size 1, and may be f32 if
    `x` is half precision. The gradient is `ops.softmax` of `x`.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, out)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.without(x, axis))
    out = call.required("out", out)
    check(lib.px_logsumexp(call.device.c, call.tensor(x), axis, call.tensor(out)))
    return out


def layer_norm(
    x: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Applies layer normalization over the last axis of the float tensor `x`: `out = (x - mean)
    * rstd * weight + bias`, where `rstd = 1 / sqrt(variance + eps)`. Supports in-place
    operation.

    `weight` and `bias` are vectors with the length of that axis, and may be f32 if `x` is
    half precision. `mean` and `rstd` receive one value per row, in any float dtype. Each of
    these four may be None.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, bias, out, mean, rstd)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    out = call.required("out", out)
    check(
        lib.px_layer_norm(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(bias),
            eps,
            call.tensor(out),
            call.tensor(mean),
            call.tensor(rstd),
        )
    )
    return out


def layer_norm_backward(
    x: Operand | None,
    weight: Operand | None = None,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    dweight: Operand | None = None,
    dbias: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.layer_norm` from the `mean` and `rstd` that it wrote.
    `weight` and each output may be None. `dweight` and `dbias` may be f32 if `x` is half
    precision. `dx` supports in-place operation.

    Returns `(dx, dweight, dbias)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, x, weight, mean, rstd, dy, dx, dweight, dbias)
    if dx is None and dweight is None and dbias is None:
        x = call.required("x", x)
        weight = call.optional(weight)
        dx = call.zeros(_results.same(x))
        dweight = call.zeros(_results.along(x, -1, weight))
        dbias = call.zeros(_results.along(x, -1, weight))
    dx = call.optional(dx)
    dweight = call.optional(dweight)
    dbias = call.optional(dbias)
    check(
        lib.px_layer_norm_backward(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(mean),
            call.tensor(rstd),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dweight),
            call.tensor(dbias),
        )
    )
    return dx, dweight, dbias


def rms_norm(
    x: Operand | None,
    weight: Operand | None,
    eps: float,
    rstd: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Applies RMS normalization over the last axis of `x`: `out = x * rstd * weight`, where
    `rstd = 1 / sqrt(mean(x^2) + eps)`. The operands follow the rules of `ops.layer_norm`.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, out, rstd)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    out = call.required("out", out)
    check(
        lib.px_rms_norm(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            eps,
            call.tensor(out),
            call.tensor(rstd),
        )
    )
    return out


def rms_norm_backward(
    x: Operand | None,
    weight: Operand | None = None,
    rstd: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    dweight: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.rms_norm`. The operands follow the rules of
    `ops.layer_norm_backward`.

    Returns `(dx, dweight)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, x, weight, rstd, dy, dx, dweight)
    if dx is None and dweight is None:
        x = call.required("x", x)
        weight = call.optional(weight)
        dx = call.zeros(_results.same(x))
        dweight = call.zeros(_results.along(x, -1, weight))
    dx = call.optional(dx)
    dweight = call.optional(dweight)
    check(
        lib.px_rms_norm_backward(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(rstd),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dweight),
        )
    )
    return dx, dweight


def add_layer_norm(
    x: Operand | None,
    residual: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    sum: Operand | None = None,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `sum = x + residual` and applies `ops.layer_norm` to `sum`, in one pass. The
    results are bit-identical to those of two separate calls. `sum` and `out` may each
    overwrite either input. For the backward pass, call `ops.layer_norm_backward` on `sum`
    and accumulate into the gradient of `sum`, which is then the gradient of both inputs.

    Returns `(sum, out)`. Each is allocated if it is not given.
    """
    call = Call(device, x, residual, weight, bias, sum, out, mean, rstd)
    if sum is None:
        x = call.required("x", x)
        sum = call.zeros(_results.same(x))
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    sum = call.required("sum", sum)
    out = call.required("out", out)
    check(
        lib.px_add_layer_norm(
            call.device.c,
            call.tensor(x),
            call.tensor(residual),
            call.tensor(weight),
            call.tensor(bias),
            eps,
            call.tensor(sum),
            call.tensor(out),
            call.tensor(mean),
            call.tensor(rstd),
        )
    )
    return sum, out


def add_rms_norm(
    x: Operand | None,
    residual: Operand | None,
    weight: Operand | None,
    eps: float,
    sum: Operand | None = None,
    rstd: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes `sum = x + residual` and applies `ops.rms_norm` to `sum`, in one pass. The
    results are bit-identical to those of two separate calls. `sum` and `out` may each
    overwrite either input. For the backward pass, call `ops.rms_norm_backward` on `sum` and
    accumulate into the gradient of `sum`, which is then the gradient of both inputs.

    Returns `(sum, out)`. Each is allocated if it is not given.
    """
    call = Call(device, x, residual, weight, sum, out, rstd)
    if sum is None:
        x = call.required("x", x)
        sum = call.zeros(_results.same(x))
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    sum = call.required("sum", sum)
    out = call.required("out", out)
    check(
        lib.px_add_rms_norm(
            call.device.c,
            call.tensor(x),
            call.tensor(residual),
            call.tensor(weight),
            eps,
            call.tensor(sum),
            call.tensor(out),
            call.tensor(rstd),
        )
    )
    return sum, out


def swiglu(
    gate: Operand, up: Operand, *, out: Operand | None = None, device: Device | None = None
) -> Tensor:
    """Computes `out = silu(gate) * up`. `gate` and `up` are float tensors of the same shape,
    such as the two halves of a projection. Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, gate, up, out)
    if out is None:
        gate = call.required("gate", gate)
        out = call.zeros(_results.same(gate))
    out = call.required("out", out)
    check(lib.px_swiglu(call.device.c, call.tensor(gate), call.tensor(up), call.tensor(out)))
    return out


def swiglu_backward(
    gate: Operand | None,
    up: Operand | None = None,
    dy: Operand | None = None,
    dgate: Operand | None = None,
    dup: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.swiglu`. Each of `dgate` and `dup` may be None, and
    supports in-place operation.

    Returns `(dgate, dup)`. If none of them is given, all that apply are allocated. Otherwise
    only the given ones are computed. The others are None.
    """
    call = Call(device, gate, up, dy, dgate, dup)
    if dgate is None and dup is None:
        gate = call.required("gate", gate)
        up = call.required("up", up)
        dgate = call.zeros(_results.same(gate))
        dup = call.zeros(_results.same(up))
    dgate = call.optional(dgate)
    dup = call.optional(dup)
    check(
        lib.px_swiglu_backward(
            call.device.c,
            call.tensor(gate),
            call.tensor(up),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dgate),
            call.tensor(dup),
        )
    )
    return dgate, dup


def rope(
    x: Operand | None,
    positions: Operand | None = None,
    *,
    flags: int = 0,
    out: Operand | None = None,
    device: Device | None = None,
    **options: Unpack[RopeOptions],
) -> Tensor:
    """Applies a rotary position embedding. Each pair of channels `(a, b)` becomes `(a cos - b
    sin, a sin + b cos)`, where the angle is the position times the pair's frequency.

    `x` and `out` are float tensors of shape (batch, length, heads, channels), with up to 256
    channels. `positions` is an integer tensor that broadcasts to (batch, length), or None
    for 0, 1, 2 and so on. `flags` is 0 or `constants.ROPE_INVERSE`. Supports in-place
    operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, positions, out)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    out = call.required("out", out)
    check(
        lib.px_rope(
            call.device.c,
            call.tensor(x),
            call.tensor(positions),
            call.options("px_rope_options", options),
            flags,
            call.tensor(out),
        )
    )
    return out


def attention(
    q: Operand | None,
    k: Operand | None = None,
    v: Operand | None = None,
    key_mask: Operand | None = None,
    lse: Operand | None = None,
    weights: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
    **options: Unpack[AttentionOptions],
) -> Tensor:
    """Computes scaled dot-product attention, `out = softmax(scale * q k^T) v`, for each head.
    Its memory use is linear in the sequence length.

    `q` and `out` are float tensors of shape (batch, queries, heads, channels), with up to
    256 channels. `k` and `v` have shape (batch, keys, key heads, channels). The number of
    heads is a multiple of the number of key heads, and adjacent heads share a key head. Use
    views for other layouts: for a packed projection, reshape it to (batch, length, heads + 2
    * key heads, channels) and slice the head axis.

    `key_mask` is None, or a bool or integer tensor of shape (batch, keys) in which 0 masks a
    key. Masked values have no effect, even if they are NaN. A query whose keys are all
    masked gives 0.

    `lse` receives the log-sum-exp of each query's scores, which the backward pass needs. It
    has shape (batch, heads, queries), and is f32, or f64 for f64 inputs. `weights` receives
    the softmax after dropout. It has shape (batch, heads, queries, keys) and the dtype of
    `q`, or f32 if `q` is half precision. Each of the two may be None.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, q, k, v, key_mask, out, lse, weights)
    if out is None:
        q = call.required("q", q)
        out = call.zeros(_results.same(q))
    out = call.required("out", out)
    check(
        lib.px_attention(
            call.device.c,
            call.tensor(q),
            call.tensor(k),
            call.tensor(v),
            call.tensor(key_mask),
            call.options("px_attention_options", options),
            call.tensor(out),
            call.tensor(lse),
            call.tensor(weights),
        )
    )
    return out


def attention_backward(
    q: Operand | None,
    k: Operand | None = None,
    v: Operand | None = None,
    key_mask: Operand | None = None,
    y: Operand | None = None,
    lse: Operand | None = None,
    dy: Operand | None = None,
    dq: Operand | None = None,
    dk: Operand | None = None,
    dv: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
    **options: Unpack[AttentionOptions],
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.attention`. Pass the inputs and options of the forward
    pass, its output `y` and its `lse`. Each of `dq`, `dk` and `dv` may be None, and they may
    be slices of one packed tensor.

    Returns `(dq, dk, dv)`. If none of them is given, all that apply are allocated. Otherwise
    only the given ones are computed. The others are None.
    """
    call = Call(device, q, k, v, key_mask, y, lse, dy, dq, dk, dv)
    if dq is None and dk is None and dv is None:
        q = call.required("q", q)
        k = call.required("k", k)
        v = call.required("v", v)
        dq = call.zeros(_results.same(q))
        dk = call.zeros(_results.same(k))
        dv = call.zeros(_results.same(v))
    dq = call.optional(dq)
    dk = call.optional(dk)
    dv = call.optional(dv)
    check(
        lib.px_attention_backward(
            call.device.c,
            call.tensor(q),
            call.tensor(k),
            call.tensor(v),
            call.tensor(key_mask),
            call.options("px_attention_options", options),
            call.tensor(y),
            call.tensor(lse),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dq),
            call.tensor(dk),
            call.tensor(dv),
        )
    )
    return dq, dk, dv


def conv2d(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    groups: int = 1,
    out: Operand | None = None,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> Tensor:
    """Computes a 2D convolution with zero padding, as PyTorch's conv2d does.

    `x` is a float tensor of shape (batch, channels, height, width). `weight` has shape
    (outputs, channels / groups, kernel height, kernel width), and `out` has shape (batch,
    outputs, output height, output width). `bias` has shape (outputs). It may be None, and
    may be f32 if `x` is half precision. Any strides work, but channels-last images, passed
    as transposed views, are the fastest.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, bias, out)
    if out is None:
        x = call.required("x", x)
        weight = call.required("weight", weight)
        out = call.zeros(_results.convolved(x, weight, window))
    out = call.required("out", out)
    check(
        lib.px_conv2d(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(bias),
            call.options("px_window_options", window),
            groups,
            call.tensor(out),
        )
    )
    return out


def conv2d_fused(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    scale: Operand | None = None,
    residual: Operand | None = None,
    *,
    groups: int = 1,
    activation: UnaryOp = "identity",
    out: Operand | None = None,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> Tensor:
    """Computes `ops.conv2d` and the steps that follow it in one pass: `out = activation(scale *
    convolution + bias + residual)`. `scale` follows the rules of `bias`. `residual` has the
    shape and dtype of `out`, and `out` may overwrite it. Each of `scale`, `bias` and
    `residual` may be None.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, bias, scale, residual, out)
    if out is None:
        x = call.required("x", x)
        weight = call.required("weight", weight)
        out = call.zeros(_results.convolved(x, weight, window))
    out = call.required("out", out)
    check(
        lib.px_conv2d_fused(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(bias),
            call.options("px_window_options", window),
            groups,
            call.tensor(scale),
            call.tensor(residual),
            constant("px_unary_op", activation),
            call.tensor(out),
        )
    )
    return out


def conv2d_backward(
    x: Operand | None,
    weight: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    dweight: Operand | None = None,
    dbias: Operand | None = None,
    *,
    groups: int = 1,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.conv2d`. Each of `dx`, `dweight` and `dbias` may be None.
    `dweight` and `dbias` may be f32 if `x` is half precision.

    Returns `(dx, dweight, dbias)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, x, weight, dy, dx, dweight, dbias)
    if dx is None and dweight is None and dbias is None:
        x = call.required("x", x)
        weight = call.required("weight", weight)
        dx = call.zeros(_results.same(x))
        dweight = call.zeros(_results.same(weight))
        dbias = call.zeros(_results.along(weight, 0))
    dx = call.optional(dx)
    dweight = call.optional(dweight)
    dbias = call.optional(dbias)
    check(
        lib.px_conv2d_backward(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.options("px_window_options", window),
            groups,
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dweight),
            call.tensor(dbias),
        )
    )
    return dx, dweight, dbias


def im2col(
    x: Operand | None,
    columns: Operand | None = None,
    *,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> Tensor:
    """Copies the patches of the float images `x` into `columns`, as PyTorch's unfold does.
    `columns` has shape (batch, channels * kernel height * kernel width, output height *
    output width). `ops.conv2d` does not need this step.

    Returns `columns`, which is allocated if it is not given.
    """
    call = Call(device, x, columns)
    if columns is None:
        x = call.required("x", x)
        columns = call.zeros(_results.patches(x, window))
    columns = call.required("columns", columns)
    check(
        lib.px_im2col(
            call.device.c,
            call.tensor(x),
            call.options("px_window_options", window),
            call.tensor(columns),
        )
    )
    return columns


def col2im_add(
    columns: Operand | None,
    x: Operand | None = None,
    *,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> None:
    """Adds each element of `columns` to the element of `x` that `ops.im2col` would copy it
    from. This is the adjoint of `ops.im2col`.
    """
    call = Call(device, columns, x)
    check(
        lib.px_col2im_add(
            call.device.c,
            call.tensor(columns),
            call.options("px_window_options", window),
            call.tensor(x),
        )
    )


def pool2d(
    op: PoolOp,
    x: Operand,
    *,
    flags: int = 0,
    out: Operand | None = None,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> Tensor:
    """Applies 2D pooling to each channel of `x`, a float tensor of shape (batch, channels,
    height, width). Windows may overlap, and the padding must be less than the kernel size.
    `flags` is a combination of `constants.POOLING_*` flags.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, out)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.pooled(op, x, window, flags))
    out = call.required("out", out)
    check(
        lib.px_pool2d(
            call.device.c,
            constant("px_pool_op", op),
            call.tensor(x),
            call.options("px_window_options", window),
            flags,
            call.tensor(out),
        )
    )
    return out


def pool2d_backward(
    op: PoolOp,
    x: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    *,
    flags: int = 0,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> Tensor:
    """Computes the gradient of `ops.pool2d`. Only "max" needs the input `x`, in which it finds
    the maxima again.

    Returns `dx`, which is allocated if it is not given.
    """
    call = Call(device, x, dy, dx)
    if dx is None:
        x = call.required("x", x)
        dx = call.zeros(_results.same(x))
    dx = call.required("dx", dx)
    check(
        lib.px_pool2d_backward(
            call.device.c,
            constant("px_pool_op", op),
            call.tensor(x),
            call.options("px_window_options", window),
            flags,
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
        )
    )
    return dx


def batch_norm(
    x: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    training: bool,
    momentum: float,
    running_mean: Operand | None = None,
    running_variance: Operand | None = None,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Applies batch normalization to each channel of `x`: `out = (x - mean) * rstd * weight +
    bias`, where `rstd = 1 / sqrt(variance + eps)`. `x` is a float tensor of shape (batch,
    channels), with up to two further axes. Supports in-place operation.

    If `training` is False, the running statistics are used. If `training` is True, the
    batch's statistics are used, and `running_mean` and `running_variance`, unless they are
    None, move toward the batch's mean and unbiased variance by the fraction `momentum`. A
    channel whose batch statistics are not finite keeps its running statistics.

    All operands except `x` and `out` have shape (channels), and may be f32 if `x` is half
    precision. `weight` and `bias` may be None. The outputs `mean` and `rstd`, which the
    backward pass needs, may also be None.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, bias, running_mean, running_variance, out, mean, rstd)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    out = call.required("out", out)
    check(
        lib.px_batch_norm(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(bias),
            eps,
            training,
            momentum,
            call.tensor(running_mean),
            call.tensor(running_variance),
            call.tensor(out),
            call.tensor(mean),
            call.tensor(rstd),
        )
    )
    return out


def batch_norm_backward(
    x: Operand | None,
    weight: Operand | None,
    training: bool,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    dweight: Operand | None = None,
    dbias: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.batch_norm` from the `mean` and `rstd` that it wrote.
    `training` must be the same as in the forward pass. `weight` and each output may be None.
    `dx` supports in-place operation.

    Returns `(dx, dweight, dbias)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, x, weight, mean, rstd, dy, dx, dweight, dbias)
    if dx is None and dweight is None and dbias is None:
        x = call.required("x", x)
        weight = call.optional(weight)
        dx = call.zeros(_results.same(x))
        dweight = call.zeros(_results.along(x, 1, weight))
        dbias = call.zeros(_results.along(x, 1, weight))
    dx = call.optional(dx)
    dweight = call.optional(dweight)
    dbias = call.optional(dbias)
    check(
        lib.px_batch_norm_backward(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            training,
            call.tensor(mean),
            call.tensor(rstd),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dweight),
            call.tensor(dbias),
        )
    )
    return dx, dweight, dbias


def group_norm(
    x: Operand | None,
    groups: int,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Applies group normalization. It works like `ops.batch_norm`, but splits each sample into
    `groups` groups of adjacent channels, and normalizes each group with its own statistics.
    `mean` and `rstd` have shape (batch, groups).

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, bias, out, mean, rstd)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    out = call.required("out", out)
    check(
        lib.px_group_norm(
            call.device.c,
            call.tensor(x),
            groups,
            call.tensor(weight),
            call.tensor(bias),
            eps,
            call.tensor(out),
            call.tensor(mean),
            call.tensor(rstd),
        )
    )
    return out


def group_norm_backward(
    x: Operand | None,
    groups: int,
    weight: Operand | None = None,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    dweight: Operand | None = None,
    dbias: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.group_norm`. The operands follow the rules of
    `ops.batch_norm_backward`.

    Returns `(dx, dweight, dbias)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, x, weight, mean, rstd, dy, dx, dweight, dbias)
    if dx is None and dweight is None and dbias is None:
        x = call.required("x", x)
        weight = call.optional(weight)
        dx = call.zeros(_results.same(x))
        dweight = call.zeros(_results.along(x, 1, weight))
        dbias = call.zeros(_results.along(x, 1, weight))
    dx = call.optional(dx)
    dweight = call.optional(dweight)
    dbias = call.optional(dbias)
    check(
        lib.px_group_norm_backward(
            call.device.c,
            call.tensor(x),
            groups,
            call.tensor(weight),
            call.tensor(mean),
            call.tensor(rstd),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dweight),
            call.tensor(dbias),
        )
    )
    return dx, dweight, dbias


def rnn_cell(
    activation: UnaryOp,
    input_gates: Operand,
    hidden_gates: Operand,
    next_h: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Computes one step of an RNN: `next_h = activation(input_gates + hidden_gates)`.
    `activation` is "tanh" or "relu".

    In all cells, `input_gates` is `x weight_ih^T + bias_ih`, and `hidden_gates` is `h
    weight_hh^T + bias_hh`. Both are float tensors of shape (batch, gates * hidden). States
    have shape (batch, hidden). States, gradients and relevance have the dtype of the gates,
    or f32 if the gates are half precision.

    Returns `next_h`, which is allocated if it is not given.
    """
    call = Call(device, input_gates, hidden_gates, next_h)
    if next_h is None:
        input_gates = call.required("input_gates", input_gates)
        next_h = call.zeros(_results.same(input_gates))
    next_h = call.required("next_h", next_h)
    check(
        lib.px_rnn_cell(
            call.device.c,
            constant("px_unary_op", activation),
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(next_h),
        )
    )
    return next_h


def rnn_cell_backward(
    activation: UnaryOp,
    input_gates: Operand | None = None,
    hidden_gates: Operand | None = None,
    dnext_h: Operand | None = None,
    dgates: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> Tensor:
    """Computes the gradient of `ops.rnn_cell`. `dgates` is the gradient of both `input_gates`
    and `hidden_gates`.

    Returns `dgates`, which is allocated if it is not given.
    """
    call = Call(device, input_gates, hidden_gates, dnext_h, dgates)
    if dgates is None:
        input_gates = call.required("input_gates", input_gates)
        dnext_h = call.required("dnext_h", dnext_h)
        dgates = call.zeros(_results.same(input_gates, dnext_h))
    dgates = call.required("dgates", dgates)
    check(
        lib.px_rnn_cell_backward(
            call.device.c,
            constant("px_unary_op", activation),
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(dnext_h),
            constant("px_write_mode", mode),
            call.tensor(dgates),
        )
    )
    return dgates


def lstm_cell(
    input_gates: Operand | None,
    hidden_gates: Operand | None = None,
    c: Operand | None = None,
    next_h: Operand | None = None,
    next_c: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes one step of an LSTM: `next_c = sigmoid(f) c + sigmoid(i) tanh(g)` and `next_h =
    sigmoid(o) tanh(next_c)`. The sum of `input_gates` and `hidden_gates` holds the gates i,
    f, g and o, in that order. `next_c` may overwrite `c`. See `ops.rnn_cell` for shapes and
    dtypes.

    Returns `(next_h, next_c)`. Each is allocated if it is not given.
    """
    call = Call(device, input_gates, hidden_gates, c, next_h, next_c)
    if next_h is None:
        c = call.required("c", c)
        next_h = call.zeros(_results.same(c))
    if next_c is None:
        c = call.required("c", c)
        next_c = call.zeros(_results.same(c))
    next_h = call.required("next_h", next_h)
    next_c = call.required("next_c", next_c)
    check(
        lib.px_lstm_cell(
            call.device.c,
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(c),
            call.tensor(next_h),
            call.tensor(next_c),
        )
    )
    return next_h, next_c


def lstm_cell_backward(
    input_gates: Operand | None,
    hidden_gates: Operand | None = None,
    c: Operand | None = None,
    dnext_h: Operand | None = None,
    dnext_c: Operand | None = None,
    dgates: Operand | None = None,
    dc: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.lstm_cell`. `dgates` is the gradient of both `input_gates`
    and `hidden_gates`. `dnext_h` and `dnext_c` may be None, which means zeros. Each output
    may be None.

    Returns `(dgates, dc)`. If none of them is given, all that apply are allocated. Otherwise
    only the given ones are computed. The others are None.
    """
    call = Call(device, input_gates, hidden_gates, c, dnext_h, dnext_c, dgates, dc)
    if dgates is None and dc is None:
        input_gates = call.required("input_gates", input_gates)
        c = call.required("c", c)
        dgates = call.zeros(_results.same(input_gates, c))
        dc = call.zeros(_results.same(c))
    dgates = call.optional(dgates)
    dc = call.optional(dc)
    check(
        lib.px_lstm_cell_backward(
            call.device.c,
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(c),
            call.tensor(dnext_h),
            call.tensor(dnext_c),
            constant("px_write_mode", mode),
            call.tensor(dgates),
            call.tensor(dc),
        )
    )
    return dgates, dc


def lstm_cell_lrp(
    input_gates: Operand | None,
    hidden_gates: Operand | None,
    c: Operand | None,
    r_next_h: Operand | None,
    r_next_c: Operand | None,
    eps: float,
    r_input: Operand | None = None,
    r_hidden: Operand | None = None,
    r_c: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Propagates relevance backward through `ops.lstm_cell`. The gates i, f and o are treated
    as constants, tanh passes relevance through unchanged, and each sum is split by the
    epsilon rule. `r_input` and `r_hidden` have shape (batch, hidden), and receive the
    relevance of the two terms of gate g. `r_next_h` and `r_next_c` may be None, which means
    zeros. Each output may be None.

    Returns `(r_input, r_hidden, r_c)`. If none of them is given, all that apply are
    allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, input_gates, hidden_gates, c, r_next_h, r_next_c, r_input, r_hidden, r_c)
    if r_input is None and r_hidden is None and r_c is None:
        c = call.required("c", c)
        r_next_h = call.optional(r_next_h)
        r_input = call.zeros(_results.same(c, r_next_h))
        r_hidden = call.zeros(_results.same(c, r_next_h))
        r_c = call.zeros(_results.same(c, r_next_h))
    r_input = call.optional(r_input)
    r_hidden = call.optional(r_hidden)
    r_c = call.optional(r_c)
    check(
        lib.px_lstm_cell_lrp(
            call.device.c,
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(c),
            call.tensor(r_next_h),
            call.tensor(r_next_c),
            eps,
            call.tensor(r_input),
            call.tensor(r_hidden),
            call.tensor(r_c),
        )
    )
    return r_input, r_hidden, r_c


def gru_cell(
    input_gates: Operand | None,
    hidden_gates: Operand | None = None,
    h: Operand | None = None,
    next_h: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Computes one step of a GRU: `next_h = (1 - z) n + z h`. `input_gates` and `hidden_gates`
    each hold one term of the gates r, z and n, in that order. The gates r and z are the
    sigmoids of the sums of their two terms, and `n = tanh(input n + r * hidden n)`. `next_h`
    may overwrite `h`. See `ops.rnn_cell` for shapes and dtypes.

    Returns `next_h`, which is allocated if it is not given.
    """
    call = Call(device, input_gates, hidden_gates, h, next_h)
    if next_h is None:
        h = call.required("h", h)
        next_h = call.zeros(_results.same(h))
    next_h = call.required("next_h", next_h)
    check(
        lib.px_gru_cell(
            call.device.c,
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(h),
            call.tensor(next_h),
        )
    )
    return next_h


def gru_cell_backward(
    input_gates: Operand | None,
    hidden_gates: Operand | None = None,
    h: Operand | None = None,
    dnext_h: Operand | None = None,
    dinput_gates: Operand | None = None,
    dhidden_gates: Operand | None = None,
    dh: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.gru_cell`. `dh` excludes the gradient that reaches `h`
    through `hidden_gates`. Each output may be None.

    Returns `(dinput_gates, dhidden_gates, dh)`. If none of them is given, all that apply are
    allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, input_gates, hidden_gates, h, dnext_h, dinput_gates, dhidden_gates, dh)
    if dinput_gates is None and dhidden_gates is None and dh is None:
        input_gates = call.required("input_gates", input_gates)
        dnext_h = call.required("dnext_h", dnext_h)
        hidden_gates = call.required("hidden_gates", hidden_gates)
        dinput_gates = call.zeros(_results.same(input_gates, dnext_h))
        dhidden_gates = call.zeros(_results.same(hidden_gates, dnext_h))
        dh = call.zeros(_results.same(dnext_h))
    dinput_gates = call.optional(dinput_gates)
    dhidden_gates = call.optional(dhidden_gates)
    dh = call.optional(dh)
    check(
        lib.px_gru_cell_backward(
            call.device.c,
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(h),
            call.tensor(dnext_h),
            constant("px_write_mode", mode),
            call.tensor(dinput_gates),
            call.tensor(dhidden_gates),
            call.tensor(dh),
        )
    )
    return dinput_gates, dhidden_gates, dh


def gru_cell_lrp(
    input_gates: Operand | None,
    hidden_gates: Operand | None,
    h: Operand | None,
    r_next_h: Operand | None,
    eps: float,
    r_input: Operand | None = None,
    r_hidden: Operand | None = None,
    r_h: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Propagates relevance backward through `ops.gru_cell`, by the rule of `ops.lstm_cell_lrp`.
    The gates r and z are treated as constants, and `r_input` and `r_hidden` receive the
    relevance of the two terms of gate n. Each output may be None.

    Returns `(r_input, r_hidden, r_h)`. If none of them is given, all that apply are
    allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, input_gates, hidden_gates, h, r_next_h, r_input, r_hidden, r_h)
    if r_input is None and r_hidden is None and r_h is None:
        r_next_h = call.required("r_next_h", r_next_h)
        r_input = call.zeros(_results.same(r_next_h))
        r_hidden = call.zeros(_results.same(r_next_h))
        r_h = call.zeros(_results.same(r_next_h))
    r_input = call.optional(r_input)
    r_hidden = call.optional(r_hidden)
    r_h = call.optional(r_h)
    check(
        lib.px_gru_cell_lrp(
            call.device.c,
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(h),
            call.tensor(r_next_h),
            eps,
            call.tensor(r_input),
            call.tensor(r_hidden),
            call.tensor(r_h),
        )
    )
    return r_input, r_hidden, r_h


def recurrent_forward(
    cell: Cell,
    reverse: bool,
    x: Operand | None = None,
    lengths: Operand | None = None,
    weight_ih: Operand | None = None,
    weight_hh: Operand | None = None,
    bias_ih: Operand | None = None,
    bias_hh: Operand | None = None,
    h0: Operand | None = None,
    c0: Operand | None = None,
    y: Operand | None = None,
    hn: Operand | None = None,
    cn: Operand | None = None,
    saved: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Runs a recurrent cell over a batch of sequences, like one layer and one direction of
    PyTorch's RNN, LSTM or GRU.

    `x` is a float tensor of shape (batch, length, inputs). `y` has shape (batch, length,
    hidden), and receives the hidden state of each step. `weight_ih` has shape (gates *
    hidden, inputs), `weight_hh` has shape (gates * hidden, hidden), and the biases have
    shape (gates * hidden). `h0` and `c0` are the initial state. `hn` and `cn` receive the
    final state, and may overwrite the initial one. All four have shape (batch, hidden), and
    only an LSTM has `c0` and `cn`. Biases and states have the dtype of `x`, or f32 if `x` is
    half precision. For a half-precision `x`, the state is always carried between steps in
    f32. Every tensor except `x` and the weights may be None, which for an input means zeros.

    `lengths` is None or an integer tensor of shape (batch). Steps past a sample's length
    leave its state unchanged, and their `y` is 0. Raises `DataError` if a length is negative
    or exceeds the length of `x`. If `reverse` is True, each sample runs from its own last
    step to its first.

    `saved` receives the values that the backward and relevance passes need. It is f32, or
    f64 for f64 inputs, and has shape (batch, length, n * hidden), where n is 2 for an RNN, 6
    for an LSTM and 5 for a GRU.

    Returns `(y, hn, cn)`. If none of them is given, all that apply are allocated. Otherwise
    only the given ones are computed. The others are None.
    """
    call = Call(
        device, x, lengths, weight_ih, weight_hh, bias_ih, bias_hh, h0, c0, y, hn, cn, saved
    )
    if y is None and hn is None and cn is None:
        x = call.required("x", x)
        weight_hh = call.required("weight_hh", weight_hh)
        h0 = call.optional(h0)
        c0 = call.optional(c0)
        y = call.zeros(_results.projected(x, _results.size(weight_hh, -1)))
        hn = call.zeros(_results.state(x, weight_hh, h0))
        cn = call.zeros(_results.state(x, weight_hh, c0) if cell == "lstm" else None)
    y = call.optional(y)
    hn = call.optional(hn)
    cn = call.optional(cn)
    check(
        lib.px_recurrent_forward(
            call.device.c,
            constant("px_cell", cell),
            reverse,
            call.tensor(x),
            call.tensor(lengths),
            call.tensor(weight_ih),
            call.tensor(weight_hh),
            call.tensor(bias_ih),
            call.tensor(bias_hh),
            call.tensor(h0),
            call.tensor(c0),
            call.tensor(y),
            call.tensor(hn),
            call.tensor(cn),
            call.tensor(saved),
        )
    )
    return y, hn, cn


def recurrent_backward(
    cell: Cell,
    reverse: bool,
    x: Operand | None = None,
    lengths: Operand | None = None,
    weight_ih: Operand | None = None,
    weight_hh: Operand | None = None,
    saved: Operand | None = None,
    dy: Operand | None = None,
    dhn: Operand | None = None,
    dcn: Operand | None = None,
    dx: Operand | None = None,
    dweight_ih: Operand | None = None,
    dweight_hh: Operand | None = None,
    dbias_ih: Operand | None = None,
    dbias_hh: Operand | None = None,
    dh0: Operand | None = None,
    dc0: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
]:
    """Computes the gradients of `ops.recurrent_forward` from the inputs of the forward pass and
    its output `saved`. `dy`, `dhn` and `dcn` may be None, which means zeros. Each output may
    be None. Each gradient has the dtype of `x`, or f32 if `x` is half precision. Past a
    sample's length, `dy` is not read and `dx` is 0, but `x` must be finite there if
    `dweight_ih` is requested.

    Returns `(dx, dweight_ih, dweight_hh, dbias_ih, dbias_hh, dh0, dc0)`. If none of them is
    given, all that apply are allocated. Otherwise only the given ones are computed. The
    others are None.
    """
    call = Call(
        device,
        x,
        lengths,
        weight_ih,
        weight_hh,
        saved,
        dy,
        dhn,
        dcn,
        dx,
        dweight_ih,
        dweight_hh,
        dbias_ih,
        dbias_hh,
        dh0,
        dc0,
    )
    if (
        dx is None
        and dweight_ih is None
        and dweight_hh is None
        and dbias_ih is None
        and dbias_hh is None
        and dh0 is None
        and dc0 is None
    ):
        x = call.required("x", x)
        weight_ih = call.required("weight_ih", weight_ih)
        weight_hh = call.required("weight_hh", weight_hh)
        dhn = call.optional(dhn)
        dcn = call.optional(dcn)
        dx = call.zeros(_results.same(x))
        dweight_ih = call.zeros(_results.same(weight_ih))
        dweight_hh = call.zeros(_results.same(weight_hh))
        dbias_ih = call.zeros(_results.along(weight_ih, 0))
        dbias_hh = call.zeros(_results.along(weight_hh, 0))
        dh0 = call.zeros(_results.state(x, weight_hh, dhn))
        dc0 = call.zeros(_results.state(x, weight_hh, dcn) if cell == "lstm" else None)
    dx = call.optional(dx)
    dweight_ih = call.optional(dweight_ih)
    dweight_hh = call.optional(dweight_hh)
    dbias_ih = call.optional(dbias_ih)
    dbias_hh = call.optional(dbias_hh)
    dh0 = call.optional(dh0)
    dc0 = call.optional(dc0)
    check(
        lib.px_recurrent_backward(
            call.device.c,
            constant("px_cell", cell),
            reverse,
            call.tensor(x),
            call.tensor(lengths),
            call.tensor(weight_ih),
            call.tensor(weight_hh),
            call.tensor(saved),
            call.tensor(dy),
            call.tensor(dhn),
            call.tensor(dcn),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dweight_ih),
            call.tensor(dweight_hh),
            call.tensor(dbias_ih),
            call.tensor(dbias_hh),
            call.tensor(dh0),
            call.tensor(dc0),
        )
    )
    return dx, dweight_ih, dweight_hh, dbias_ih, dbias_hh, dh0, dc0


def recurrent_lrp(
    cell: Cell,
    reverse: bool,
    x: Operand | None,
    lengths: Operand | None,
    weight_ih: Operand | None,
    weight_hh: Operand | None,
    saved: Operand | None,
    r_y: Operand | None,
    r_hn: Operand | None,
    r_cn: Operand | None,
    eps: float,
    r_x: Operand | None = None,
    r_h0: Operand | None = None,
    r_c0: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Propagates relevance backward through `ops.recurrent_forward` (Arras et al. 2017). Gates
    are treated as constants, activations pass relevance through unchanged, and each sum is
    split by the epsilon rule, in which the biases absorb their share. The operands follow
    the rules of `ops.recurrent_backward`.

    Returns `(r_x, r_h0, r_c0)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, x, lengths, weight_ih, weight_hh, saved, r_y, r_hn, r_cn, r_x, r_h0, r_c0)
    if r_x is None and r_h0 is None and r_c0 is None:
        x = call.required("x", x)
        r_y = call.optional(r_y)
        weight_hh = call.required("weight_hh", weight_hh)
        r_hn = call.optional(r_hn)
        r_cn = call.optional(r_cn)
        r_x = call.zeros(_results.same(x, r_y))
        r_h0 = call.zeros(_results.state(x, weight_hh, r_hn))
        r_c0 = call.zeros(_results.state(x, weight_hh, r_cn) if cell == "lstm" else None)
    r_x = call.optional(r_x)
    r_h0 = call.optional(r_h0)
    r_c0 = call.optional(r_c0)
    check(
        lib.px_recurrent_lrp(
            call.device.c,
            constant("px_cell", cell),
            reverse,
            call.tensor(x),
            call.tensor(lengths),
            call.tensor(weight_ih),
            call.tensor(weight_hh),
            call.tensor(saved),
            call.tensor(r_y),
            call.tensor(r_hn),
            call.tensor(r_cn),
            eps,
            call.tensor(r_x),
            call.tensor(r_h0),
            call.tensor(r_c0),
        )
    )
    return r_x, r_h0, r_c0


def retnet_forward(
    q: Operand | None,
    k: Operand | None = None,
    v: Operand | None = None,
    initial_state: Operand | None = None,
    y: Operand | None = None,
    final_state: Operand | None = None,
    *,
    decays: Sequence[float] = (),
    device: Device | None = None,
) -> Tensor:
    """Computes RetNet's retention for each head: `S[t] = decay S[t-1] + k[t]^T v[t]` and `y[t]
    = q[t] S[t]`. Time and memory are linear in the sequence length. A step never affects
    earlier steps, even if it is NaN.

    `q` and `k` are float tensors of shape (batch, length, heads, key channels), with up to
    64 heads. `v` and `y` have shape (batch, length, heads, value channels). `decays` has a
    value from 0 to 1 for each head. If it is empty, the decays are `1 - 2^(-5 - head)`.
    `initial_state` may be None, which means zeros. `final_state` may be None, and may
    overwrite `initial_state`. Both states have shape (batch, heads, key channels, value
    channels) and the dtype of `q`, or f32 if `q` is half precision.

    Returns `y`, which is allocated if it is not given.
    """
    call = Call(device, q, k, v, initial_state, y, final_state)
    if y is None:
        v = call.required("v", v)
        y = call.zeros(_results.same(v))
    y = call.required("y", y)
    check(
        lib.px_retnet_forward(
            call.device.c,
            call.tensor(q),
            call.tensor(k),
            call.tensor(v),
            *call.reals(decays),
            call.tensor(initial_state),
            call.tensor(y),
            call.tensor(final_state),
        )
    )
    return y


def retnet_backward(
    q: Operand | None,
    k: Operand | None = None,
    v: Operand | None = None,
    initial_state: Operand | None = None,
    dy: Operand | None = None,
    dfinal_state: Operand | None = None,
    dq: Operand | None = None,
    dk: Operand | None = None,
    dv: Operand | None = None,
    dinitial_state: Operand | None = None,
    *,
    decays: Sequence[float] = (),
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.retnet_forward` from the inputs of the forward pass.
    `dfinal_state` may be None, which means zeros. Each output may be None. All gradients
    have the dtype of `q`, or f32 if `q` is half precision.

    Returns `(dq, dk, dv, dinitial_state)`. If none of them is given, all that apply are
    allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, q, k, v, initial_state, dy, dfinal_state, dq, dk, dv, dinitial_state)
    if dq is None and dk is None and dv is None and dinitial_state is None:
        q = call.required("q", q)
        k = call.required("k", k)
        v = call.required("v", v)
        initial_state = call.optional(initial_state)
        dq = call.zeros(_results.same(q))
        dk = call.zeros(_results.same(k))
        dv = call.zeros(_results.same(v))
        dinitial_state = call.zeros(_results.same(initial_state))
    dq = call.optional(dq)
    dk = call.optional(dk)
    dv = call.optional(dv)
    dinitial_state = call.optional(dinitial_state)
    check(
        lib.px_retnet_backward(
            call.device.c,
            call.tensor(q),
            call.tensor(k),
            call.tensor(v),
            *call.reals(decays),
            call.tensor(initial_state),
            call.tensor(dy),
            call.tensor(dfinal_state),
            constant("px_write_mode", mode),
            call.tensor(dq),
            call.tensor(dk),
            call.tensor(dv),
            call.tensor(dinitial_state),
        )
    )
    return dq, dk, dv, dinitial_state


def retnet_lrp(
    q: Operand | None,
    k: Operand | None,
    v: Operand | None,
    initial_state: Operand | None,
    y: Operand | None,
    r_y: Operand | None,
    eps: float,
    r_q: Operand | None = None,
    r_k: Operand | None = None,
    r_v: Operand | None = None,
    *,
    decays: Sequence[float] = (),
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Propagates relevance backward through `ops.retnet_forward`, given the inputs of the
    forward pass and its output `y`. The readout uses the bilinear rule, `r_y / stab(2 y)`,
    and each score's relevance is split equally between its query and its key. The initial
    state is treated as a constant. Each output may be None. Relevance has the dtype of `q`,
    or f32 if `q` is half precision.

    Returns `(r_q, r_k, r_v)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, q, k, v, initial_state, y, r_y, r_q, r_k, r_v)
    if r_q is None and r_k is None and r_v is None:
        q = call.required("q", q)
        r_y = call.required("r_y", r_y)
        k = call.required("k", k)
        v = call.required("v", v)
        r_q = call.zeros(_results.same(q, r_y))
        r_k = call.zeros(_results.same(k, r_y))
        r_v = call.zeros(_results.same(v, r_y))
    r_q = call.optional(r_q)
    r_k = call.optional(r_k)
    r_v = call.optional(r_v)
    check(
        lib.px_retnet_lrp(
            call.device.c,
            call.tensor(q),
            call.tensor(k),
            call.tensor(v),
            *call.reals(decays),
            call.tensor(initial_state),
            call.tensor(y),
            call.tensor(r_y),
            eps,
            call.tensor(r_q),
            call.tensor(r_k),
            call.tensor(r_v),
        )
    )
    return r_q, r_k, r_v


def retnet_scores(
    q: Operand | None,
    k: Operand | None = None,
    scores: Operand | None = None,
    *,
    decays: Sequence[float] = (),
    device: Device | None = None,
) -> Tensor:
    """Computes the retention scores for inspection. This is the first half of the parallel form
    of `ops.retnet_forward`. `scores` has shape (batch, heads, length, length) and the dtype
    of `q`, or f32 if `q` is half precision. The entry in row t and column s is `decay^(t -
    s) q[t].k[s]` for s up to t, and 0 otherwise.

    Returns `scores`, which is allocated if it is not given.
    """
    call = Call(device, q, k, scores)
    if scores is None:
        q = call.required("q", q)
        scores = call.zeros(
            _results.Like(
                (
                    _results.size(q, 0),
                    _results.size(q, 2),
                    _results.size(q, 1),
                    _results.size(q, 1),
                ),
                q.dtype,
            )
        )
    scores = call.required("scores", scores)
    check(
        lib.px_retnet_scores(
            call.device.c, call.tensor(q), call.tensor(k), *call.reals(decays), call.tensor(scores)
        )
    )
    return scores


def retnet_readout(
    scores: Operand, v: Operand, y: Operand | None = None, *, device: Device | None = None
) -> Tensor:
    """Computes `y = scores v` for each head, which is the second half of the parallel form of
    retention. All three tensors have the same dtype.

    Returns `y`, which is allocated if it is not given.
    """
    call = Call(device, scores, v, y)
    if y is None:
        v = call.required("v", v)
        y = call.zeros(_results.same(v))
    y = call.required("y", y)
    check(lib.px_retnet_readout(call.device.c, call.tensor(scores), call.tensor(v), call.tensor(y)))
    return y


def mamba_forward(
    x: Operand | None,
    z: Operand | None = None,
    a: Operand | None = None,
    b: Operand | None = None,
    c: Operand | None = None,
    d: Operand | None = None,
    initial_state: Operand | None = None,
    y: Operand | None = None,
    final_state: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Computes Mamba's selective scan. For each channel, with `delta = softplus(z)`, it
    computes `h[t] = exp(delta[t] a) h[t-1] + delta[t] b[t] x[t]` and `y[t] = c[t].h[t] + d
    x[t]`.

    `x`, `z` and `y` have shape (batch, length, channels). `b` and `c` have shape (batch,
    length, states), with 1 to 256 states. All five are f32, f16 or bf16. `a` has shape
    (channels, states), and `d` has shape (channels) or is None. `a` and `d` may be f32 if
    `x` is half precision. Raises `DataError` if an element of `a` is positive.

    `initial_state` and `final_state` are f32 tensors of shape (batch, channels, states). As
    in every scan, `initial_state` may be None, which means zeros and starts a new sequence.
    `final_state` may be None, and may overwrite `initial_state`. Processing a sequence in
    chunks gives bit-identical results to processing it whole.

    Returns `y`, which is allocated if it is not given.
    """
    call = Call(device, x, z, a, b, c, d, initial_state, y, final_state)
    if y is None:
        x = call.required("x", x)
        y = call.zeros(_results.same(x))
    y = call.required("y", y)
    check(
        lib.px_mamba_forward(
            call.device.c,
            call.tensor(x),
            call.tensor(z),
            call.tensor(a),
            call.tensor(b),
            call.tensor(c),
            call.tensor(d),
            call.tensor(initial_state),
            call.tensor(y),
            call.tensor(final_state),
        )
    )
    return y


def mamba_backward(
    x: Operand | None,
    z: Operand | None = None,
    a: Operand | None = None,
    b: Operand | None = None,
    c: Operand | None = None,
    d: Operand | None = None,
    initial_state: Operand | None = None,
    dy: Operand | None = None,
    dfinal_state: Operand | None = None,
    dx: Operand | None = None,
    dz: Operand | None = None,
    da: Operand | None = None,
    db: Operand | None = None,
    dc: Operand | None = None,
    dd: Operand | None = None,
    dinitial_state: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
    OptionalTensor,
]:
    """Computes the gradients of `ops.mamba_forward`. Each gradient has the shape and dtype of
    its operand, but `da` and `dd` may be f32 if `x` is half precision. Each output may be
    None. `dfinal_state` is None, or the `dinitial_state` of the following chunk. The states
    are recomputed, so the forward pass need not have run.

    Returns `(dx, dz, da, db, dc, dd, dinitial_state)`. If none of them is given, all that
    apply are allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(
        device,
        x,
        z,
        a,
        b,
        c,
        d,
        initial_state,
        dy,
        dfinal_state,
        dx,
        dz,
        da,
        db,
        dc,
        dd,
        dinitial_state,
    )
    if (
        dx is None
        and dz is None
        and da is None
        and db is None
        and dc is None
        and dd is None
        and dinitial_state is None
    ):
        x = call.required("x", x)
        z = call.required("z", z)
        a = call.required("a", a)
        b = call.required("b", b)
        c = call.required("c", c)
        d = call.optional(d)
        initial_state = call.optional(initial_state)
        dx = call.zeros(_results.same(x))
        dz = call.zeros(_results.same(z))
        da = call.zeros(_results.same(a))
        db = call.zeros(_results.same(b))
        dc = call.zeros(_results.same(c))
        dd = call.zeros(_results.same(d))
        dinitial_state = call.zeros(_results.same(initial_state))
    dx = call.optional(dx)
    dz = call.optional(dz)
    da = call.optional(da)
    db = call.optional(db)
    dc = call.optional(dc)
    dd = call.optional(dd)
    dinitial_state = call.optional(dinitial_state)
    check(
        lib.px_mamba_backward(
            call.device.c,
            call.tensor(x),
            call.tensor(z),
            call.tensor(a),
            call.tensor(b),
            call.tensor(c),
            call.tensor(d),
            call.tensor(initial_state),
            call.tensor(dy),
            call.tensor(dfinal_state),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dz),
            call.tensor(da),
            call.tensor(db),
            call.tensor(dc),
            call.tensor(dd),
            call.tensor(dinitial_state),
        )
    )
    return dx, dz, da, db, dc, dd, dinitial_state


def mamba_lrp(
    x: Operand | None,
    z: Operand | None,
    a: Operand | None,
    b: Operand | None,
    c: Operand | None,
    d: Operand | None,
    y: Operand | None,
    relevance: Operand | None,
    eps: float,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Computes the relevance of `x` from the relevance of `y`, the output of
    `ops.mamba_forward`. `delta`, `a`, `b` and `c` are treated as constants (MambaLRP, Jafari
    et al. 2024). `y` is then a sum of terms that are linear in `x`, and each term receives
    its value times `relevance / stab(y)`. The contribution of an initial state to `y`
    absorbs its share. `relevance` and `out` have the shape and dtype of `x`, but may be f32
    if `x` is half precision. `eps` must be at least 0.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, z, a, b, c, d, y, relevance, out)
    if out is None:
        x = call.required("x", x)
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(x, relevance))
    out = call.required("out", out)
    check(
        lib.px_mamba_lrp(
            call.device.c,
            call.tensor(x),
            call.tensor(z),
            call.tensor(a),
            call.tensor(b),
            call.tensor(c),
            call.tensor(d),
            call.tensor(y),
            call.tensor(relevance),
            eps,
            call.tensor(out),
        )
    )
    return out


def causal_conv1d(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    initial_state: Operand | None = None,
    y: Operand | None = None,
    final_state: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Computes a causal depthwise convolution, which filters each channel separately: `y[t] =
    bias + sum(weight[j] x[t - (kernel - 1) + j])`.

    `x` and `y` have shape (batch, length, channels), and are f32, f16 or bf16. `weight` has
    shape (channels, kernel), with a kernel size from 1 to 256, and `bias` has shape
    (channels) or is None. Both may be f32 if `x` is half precision. The states hold the
    latest steps of the input. They are f32 tensors of shape (batch, kernel - 1, channels),
    and work as in `ops.mamba_forward`.

    Returns `y`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, bias, initial_state, y, final_state)
    if y is None:
        x = call.required("x", x)
        y = call.zeros(_results.same(x))
    y = call.required("y", y)
    check(
        lib.px_causal_conv1d(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(bias),
            call.tensor(initial_state),
            call.tensor(y),
            call.tensor(final_state),
        )
    )
    return y


def causal_conv1d_backward(
    x: Operand | None,
    weight: Operand | None = None,
    initial_state: Operand | None = None,
    dy: Operand | None = None,
    dfinal_state: Operand | None = None,
    dx: Operand | None = None,
    dweight: Operand | None = None,
    dbias: Operand | None = None,
    dinitial_state: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.causal_conv1d`. The operands follow the rules of
    `ops.mamba_backward`.

    Returns `(dx, dweight, dbias, dinitial_state)`. If none of them is given, all that apply
    are allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(
        device, x, weight, initial_state, dy, dfinal_state, dx, dweight, dbias, dinitial_state
    )
    if dx is None and dweight is None and dbias is None and dinitial_state is None:
        x = call.required("x", x)
        weight = call.required("weight", weight)
        initial_state = call.optional(initial_state)
        dx = call.zeros(_results.same(x))
        dweight = call.zeros(_results.same(weight))
        dbias = call.zeros(_results.along(weight, 0))
        dinitial_state = call.zeros(_results.same(initial_state))
    dx = call.optional(dx)
    dweight = call.optional(dweight)
    dbias = call.optional(dbias)
    dinitial_state = call.optional(dinitial_state)
    check(
        lib.px_causal_conv1d_backward(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(initial_state),
            call.tensor(dy),
            call.tensor(dfinal_state),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dweight),
            call.tensor(dbias),
            call.tensor(dinitial_state),
        )
    )
    return dx, dweight, dbias, dinitial_state


def rwkv_token_shift(
    x: Operand | None,
    mu: Operand | None = None,
    initial_state: Operand | None = None,
    y: Operand | None = None,
    final_state: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Computes RWKV's token shift, `y[m, :, t] = mu[m] x[t] + (1 - mu[m]) x[t-1]`, for each mix
    `m`, such as the mixes for r, k and v.

    `x` has shape (batch, length, channels), and `y` has shape (mixes, batch, length,
    channels). Both are f32, f16 or bf16. `mu` has shape (mixes, channels), with at least one
    mix, and may be f32 if `x` is half precision. The states hold the latest step of the
    input. They are f32 tensors of shape (batch, 1, channels), and work as in
    `ops.mamba_forward`.

    Returns `y`, which is allocated if it is not given.
    """
    call = Call(device, x, mu, initial_state, y, final_state)
    if y is None:
        mu = call.required("mu", mu)
        x = call.required("x", x)
        y = call.zeros(_results.Like((_results.size(mu, 0), *x.shape), x.dtype))
    y = call.required("y", y)
    check(
        lib.px_rwkv_token_shift(
            call.device.c,
            call.tensor(x),
            call.tensor(mu),
            call.tensor(initial_state),
            call.tensor(y),
            call.tensor(final_state),
        )
    )
    return y


def rwkv_token_shift_backward(
    x: Operand | None,
    mu: Operand | None = None,
    initial_state: Operand | None = None,
    dy: Operand | None = None,
    dfinal_state: Operand | None = None,
    dx: Operand | None = None,
    dmu: Operand | None = None,
    dinitial_state: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.rwkv_token_shift`. `dx` is summed over the mixes. The
    operands follow the rules of `ops.mamba_backward`.

    Returns `(dx, dmu, dinitial_state)`. If none of them is given, all that apply are
    allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, x, mu, initial_state, dy, dfinal_state, dx, dmu, dinitial_state)
    if dx is None and dmu is None and dinitial_state is None:
        x = call.required("x", x)
        mu = call.required("mu", mu)
        initial_state = call.optional(initial_state)
        dx = call.zeros(_results.same(x))
        dmu = call.zeros(_results.same(mu))
        dinitial_state = call.zeros(_results.same(initial_state))
    dx = call.optional(dx)
    dmu = call.optional(dmu)
    dinitial_state = call.optional(dinitial_state)
    check(
        lib.px_rwkv_token_shift_backward(
            call.device.c,
            call.tensor(x),
            call.tensor(mu),
            call.tensor(initial_state),
            call.tensor(dy),
            call.tensor(dfinal_state),
            constant("px_write_mode", mode),
            call.tensor(dx),
            call.tensor(dmu),
            call.tensor(dinitial_state),
        )
    )
    return dx, dmu, dinitial_state


def rwkv_token_shift_lrp(
    x: Operand | None,
    mu: Operand | None,
    y: Operand | None,
    relevance: Operand | None,
    eps: float,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Computes the relevance of `x` from the relevance of `y`, the output of
    `ops.rwkv_token_shift`. It uses the epsilon rule, and sums over the mixes. The other
    rules are those of `ops.mamba_lrp`.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, mu, y, relevance, out)
    if out is None:
        x = call.required("x", x)
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(x, relevance))
    out = call.required("out", out)
    check(
        lib.px_rwkv_token_shift_lrp(
            call.device.c,
            call.tensor(x),
            call.tensor(mu),
            call.tensor(y),
            call.tensor(relevance),
            eps,
            call.tensor(out),
        )
    )
    return out


def rwkv_forward(
    r: Operand | None,
    k: Operand | None = None,
    v: Operand | None = None,
    w: Operand | None = None,
    u: Operand | None = None,
    initial_state: Operand | None = None,
    y: Operand | None = None,
    final_state: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Computes the time mixing of RWKV-4. Each step outputs `y[t] = sigmoid(r[t]) (a + e^(u +
    k[t]) v[t]) / (b + e^(u + k[t]))`, and then updates `a = e^-w a + e^k[t] v[t]` and `b =
    e^-w b + e^k[t]`. The exponentials never overflow.

    `r`, `k`, `v` and `y` have shape (batch, length, channels), and are f32, f16 or bf16. If
    `r` is None, the output is not gated. `w` and `u` have shape (channels), and may be f32
    if `k` is half precision. Raises `DataError` if an element of `w` is negative.

    The states are f32 tensors of shape (batch, 3, channels), and work as in
    `ops.mamba_forward`. Their three rows are `a e^-p`, `b e^-p` and a running maximum `p`. A
    `b` of 0 means that no step has been processed.

    Returns `y`, which is allocated if it is not given.
    """
    call = Call(device, r, k, v, w, u, initial_state, y, final_state)
    if y is None:
        v = call.required("v", v)
        y = call.zeros(_results.same(v))
    y = call.required("y", y)
    check(
        lib.px_rwkv_forward(
            call.device.c,
            call.tensor(r),
            call.tensor(k),
            call.tensor(v),
            call.tensor(w),
            call.tensor(u),
            call.tensor(initial_state),
            call.tensor(y),
            call.tensor(final_state),
        )
    )
    return y


def rwkv_backward(
    r: Operand | None,
    k: Operand | None = None,
    v: Operand | None = None,
    w: Operand | None = None,
    u: Operand | None = None,
    initial_state: Operand | None = None,
    dy: Operand | None = None,
    dfinal_state: Operand | None = None,
    dr: Operand | None = None,
    dk: Operand | None = None,
    dv: Operand | None = None,
    dw: Operand | None = None,
    du: Operand | None = None,
    dinitial_state: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[
    OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor
]:
    """Computes the gradients of `ops.rwkv_forward`. The operands follow the rules of
    `ops.mamba_backward`, and `dr` requires `r`. The gradient of a state has shape (batch, 2,
    channels). It covers the state's first two rows, with `p` held constant.

    Returns `(dr, dk, dv, dw, du, dinitial_state)`. If none of them is given, all that apply
    are allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(
        device, r, k, v, w, u, initial_state, dy, dfinal_state, dr, dk, dv, dw, du, dinitial_state
    )
    if (
        dr is None
        and dk is None
        and dv is None
        and dw is None
        and du is None
        and dinitial_state is None
    ):
        r = call.optional(r)
        k = call.required("k", k)
        v = call.required("v", v)
        w = call.required("w", w)
        u = call.required("u", u)
        initial_state = call.optional(initial_state)
        dr = call.zeros(_results.same(r))
        dk = call.zeros(_results.same(k))
        dv = call.zeros(_results.same(v))
        dw = call.zeros(_results.same(w))
        du = call.zeros(_results.same(u))
        dinitial_state = call.zeros(
            None if initial_state is None else _results.resized(initial_state, 1, 2)
        )
    dr = call.optional(dr)
    dk = call.optional(dk)
    dv = call.optional(dv)
    dw = call.optional(dw)
    du = call.optional(du)
    dinitial_state = call.optional(dinitial_state)
    check(
        lib.px_rwkv_backward(
            call.device.c,
            call.tensor(r),
            call.tensor(k),
            call.tensor(v),
            call.tensor(w),
            call.tensor(u),
            call.tensor(initial_state),
            call.tensor(dy),
            call.tensor(dfinal_state),
            constant("px_write_mode", mode),
            call.tensor(dr),
            call.tensor(dk),
            call.tensor(dv),
            call.tensor(dw),
            call.tensor(du),
            call.tensor(dinitial_state),
        )
    )
    return dr, dk, dv, dw, du, dinitial_state


def rwkv_lrp(
    r: Operand | None,
    k: Operand | None,
    v: Operand | None,
    w: Operand | None,
    u: Operand | None,
    initial_state: Operand | None,
    y: Operand | None,
    relevance: Operand | None,
    eps: float,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Computes the relevance of `v` from the relevance of `y`, the output of `ops.rwkv_forward`
    for the same operands. `v` is the only input that receives relevance. The other rules are
    those of `ops.mamba_lrp`.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, r, k, v, w, u, initial_state, y, relevance, out)
    if out is None:
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(relevance))
    out = call.required("out", out)
    check(
        lib.px_rwkv_lrp(
            call.device.c,
            call.tensor(r),
            call.tensor(k),
            call.tensor(v),
            call.tensor(w),
            call.tensor(u),
            call.tensor(initial_state),
            call.tensor(y),
            call.tensor(relevance),
            eps,
            call.tensor(out),
        )
    )
    return out


def mse_loss(
    prediction: Operand | None,
    target: Operand | None = None,
    loss: Operand | None = None,
    gradient: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Computes half the sum of `(prediction - target)^2`, divided by the size of the first
    axis. The loss is 0 if that axis is empty. This differs from PyTorch's default, the mean
    over all elements: it equals that mean times half the number of elements in a sample.

    `loss` is a single element of any float dtype. `gradient` receives the gradient with
    respect to `prediction`, and may overwrite `prediction`. Either output may be None.

    Returns `loss`, which is allocated if it is not given.
    """
    call = Call(device, prediction, target, loss, gradient)
    if loss is None:
        prediction = call.required("prediction", prediction)
        loss = call.zeros(_results.loss_of(prediction))
    loss = call.required("loss", loss)
    check(
        lib.px_mse_loss(
            call.device.c,
            call.tensor(prediction),
            call.tensor(target),
            call.tensor(loss),
            call.tensor(gradient),
        )
    )
    return loss


def bce_with_logits(
    prediction: Operand | None,
    target: Operand | None = None,
    loss: Operand | None = None,
    gradient: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Computes the binary cross entropy between `sigmoid(prediction)` and the probabilities in
    `target`, averaged over all elements. `loss` and `gradient` work as in `ops.mse_loss`.

    Returns `loss`, which is allocated if it is not given.
    """
    call = Call(device, prediction, target, loss, gradient)
    if loss is None:
        prediction = call.required("prediction", prediction)
        loss = call.zeros(_results.loss_of(prediction))
    loss = call.required("loss", loss)
    check(
        lib.px_bce_with_logits(
            call.device.c,
            call.tensor(prediction),
            call.tensor(target),
            call.tensor(loss),
            call.tensor(gradient),
        )
    )
    return loss


def cross_entropy(
    logits: Operand | None,
    targets: Operand | None,
    ignore_index: int,
    loss: Operand | None = None,
    row_losses: Operand | None = None,
    probabilities: Operand | None = None,
    gradient: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Computes the softmax over the last axis of `logits` and the negative log-likelihood, in
    one pass. `targets` holds an integer class for each row. A row whose class is
    `ignore_index` has a loss and a gradient of 0. Raises `DataError` if any other class is
    out of range.

    Each output may be None. `loss` is a single element, which receives the mean over the
    rows that are not ignored, or 0 if all are ignored. `row_losses` has one element per row.
    Both may have any float dtype. `gradient` receives the gradient of `loss`. Either
    `probabilities` or `gradient` may overwrite `logits`.

    Returns `loss`, which is allocated if it is not given.
    """
    call = Call(device, logits, targets, loss, row_losses, probabilities, gradient)
    if loss is None:
        logits = call.required("logits", logits)
        loss = call.zeros(_results.loss_of(logits))
    loss = call.required("loss", loss)
    check(
        lib.px_cross_entropy(
            call.device.c,
            call.tensor(logits),
            call.tensor(targets),
            ignore_index,
            call.tensor(loss),
            call.tensor(row_losses),
            call.tensor(probabilities),
            call.tensor(gradient),
        )
    )
    return loss


def cross_entropy_backward(
    logits: Operand | None,
    targets: Operand | None,
    ignore_index: int,
    row_gradients: Operand | None = None,
    dlogits: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> Tensor:
    """Computes the gradient of `sum(row_gradients * row_losses)` with respect to `logits`,
    where the row losses are those of `ops.cross_entropy`. `row_gradients` has one value per
    row, in any float dtype. Supports in-place operation.

    Returns `dlogits`, which is allocated if it is not given.
    """
    call = Call(device, logits, targets, row_gradients, dlogits)
    if dlogits is None:
        logits = call.required("logits", logits)
        dlogits = call.zeros(_results.same(logits))
    dlogits = call.required("dlogits", dlogits)
    check(
        lib.px_cross_entropy_backward(
            call.device.c,
            call.tensor(logits),
            call.tensor(targets),
            ignore_index,
            call.tensor(row_gradients),
            constant("px_write_mode", mode),
            call.tensor(dlogits),
        )
    )
    return dlogits


def lrp_stabilized_divide(
    relevance: Operand | None,
    z: Operand | None,
    eps: float,
    gate: LrpGate,
    gating: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Computes `out = relevance / stab(z)` for float tensors of the same shape. `stab(z)` is `z
    + eps` for `z >= 0`, and `z - eps` otherwise. Where `stab(z)` is 0, the result is 0. If
    `gate` selects a sign, the result is exactly 0 wherever `gating` does not have that sign.
    `gating` has the shape and dtype of `z`, and must be None without a gate. Supports
    in-place operation.

    In all `ops.lrp_*` functions, both input and output relevance may be f32 if the
    activations are half precision.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, relevance, z, gating, out)
    if out is None:
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(relevance))
    out = call.required("out", out)
    check(
        lib.px_lrp_stabilized_divide(
            call.device.c,
            call.tensor(relevance),
            call.tensor(z),
            eps,
            constant("px_lrp_gate", gate),
            call.tensor(gating),
            call.tensor(out),
        )
    )
    return out


def lrp_linear(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    relevance: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
    **options: Unpack[LrpOptions],
) -> Tensor:
    """Propagates relevance backward through `ops.linear`. `relevance` belongs to the layer's
    outputs before any activation, and `out` receives the relevance of `x`. `bias` may be
    None.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, bias, relevance, out)
    if out is None:
        x = call.required("x", x)
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(x, relevance))
    out = call.required("out", out)
    check(
        lib.px_lrp_linear(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(bias),
            call.options("px_lrp_options", options),
            call.tensor(relevance),
            call.tensor(out),
        )
    )
    return out


def lrp_conv2d(
    x: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    window: WindowOptions,
    relevance: Operand | None = None,
    *,
    groups: int = 1,
    out: Operand | None = None,
    device: Device | None = None,
    **options: Unpack[LrpOptions],
) -> Tensor:
    """Propagates relevance backward through `ops.conv2d`. `relevance` belongs to the
    convolution's outputs, and `out` receives the relevance of `x`. `bias` may be None. The
    padding receives no relevance, and is left out of all sums.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, weight, bias, relevance, out)
    if out is None:
        x = call.required("x", x)
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(x, relevance))
    out = call.required("out", out)
    check(
        lib.px_lrp_conv2d(
            call.device.c,
            call.tensor(x),
            call.tensor(weight),
            call.tensor(bias),
            call.options("px_window_options", window),
            groups,
            call.options("px_lrp_options", options),
            call.tensor(relevance),
            call.tensor(out),
        )
    )
    return out


def lrp_residual(
    summand: Operand,
    sum: Operand,
    relevance: Operand,
    eps: float,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Computes the relevance of one term of a sum: `out = summand * relevance / stab(sum)`.
    Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, summand, sum, relevance, out)
    if out is None:
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(relevance))
    out = call.required("out", out)
    check(
        lib.px_lrp_residual(
            call.device.c,
            call.tensor(summand),
            call.tensor(sum),
            call.tensor(relevance),
            eps,
            call.tensor(out),
        )
    )
    return out


def lrp_bilinear(
    a: Operand | None,
    b: Operand | None,
    relevance: Operand | None,
    eps: float,
    out_a: Operand | None = None,
    out_b: Operand | None = None,
    *,
    flags: int = 0,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Propagates relevance backward through the product of two activations `a` and `b`, which
    is elementwise by default. Each factor receives its terms times `relevance / stab(2 *
    product)`. Either of `out_a` and `out_b` may be None.

    Returns `(out_a, out_b)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, a, b, relevance, out_a, out_b)
    if out_a is None and out_b is None:
        a = call.required("a", a)
        relevance = call.required("relevance", relevance)
        b = call.required("b", b)
        out_a = call.zeros(_results.same(a, relevance))
        out_b = call.zeros(_results.same(b, relevance))
    out_a = call.optional(out_a)
    out_b = call.optional(out_b)
    check(
        lib.px_lrp_bilinear(
            call.device.c,
            call.tensor(a),
            call.tensor(b),
            flags,
            call.tensor(relevance),
            eps,
            call.tensor(out_a),
            call.tensor(out_b),
        )
    )
    return out_a, out_b


def lrp_softmax(
    x: Operand | None,
    y: Operand | None,
    axis: int,
    relevance: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Propagates relevance backward through `ops.softmax`: `out = x * (relevance - y *
    sum(relevance))`, with the sum along `axis`. `y` is the softmax of `x`. The result is 0
    wherever `y` is 0. Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, y, relevance, out)
    if out is None:
        x = call.required("x", x)
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(x, relevance))
    out = call.required("out", out)
    check(
        lib.px_lrp_softmax(
            call.device.c,
            call.tensor(x),
            call.tensor(y),
            axis,
            call.tensor(relevance),
            call.tensor(out),
        )
    )
    return out


def lrp_pool2d(
    op: PoolOp,
    x: Operand | None,
    relevance: Operand | None,
    eps: float,
    *,
    flags: int = 0,
    out: Operand | None = None,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> Tensor:
    """Propagates relevance backward through `ops.pool2d`, from its outputs to `x`. Max pooling
    gives all relevance to the largest element, and average pooling uses the epsilon rule.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, relevance, out)
    if out is None:
        x = call.required("x", x)
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(x, relevance))
    out = call.required("out", out)
    check(
        lib.px_lrp_pool2d(
            call.device.c,
            constant("px_pool_op", op),
            call.tensor(x),
            call.options("px_window_options", window),
            flags,
            call.tensor(relevance),
            eps,
            call.tensor(out),
        )
    )
    return out


def quantize(
    quantization: Quantization,
    x: Operand | None = None,
    blocks: Operand | None = None,
    *,
    device: Device | None = None,
) -> Tensor:
    """Quantizes the float matrix `x` into `blocks`, a contiguous u8 vector with the length that
    `c.lib.px_quantized_bytes` returns. The layout of `blocks` is internal to the library, so
    do not store it. Quantization runs on the CPU, and gives the same blocks on every device.
    Raises `DataError` if a value is not finite, or if its scale is too large for an f16.

    Returns `blocks`, which is allocated if it is not given.
    """
    call = Call(device, x, blocks)
    if blocks is None:
        x = call.required("x", x)
        blocks = call.zeros(_results.quantized(quantization, x))
    blocks = call.required("blocks", blocks)
    check(
        lib.px_quantize(
            call.device.c,
            constant("px_quantization", quantization),
            call.tensor(x),
            call.tensor(blocks),
        )
    )
    return blocks


def dequantize(
    quantization: Quantization,
    blocks: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """Converts the `blocks` from `ops.quantize` back to floats. `out` is an f32, f16 or bf16
    matrix with the shape of the original matrix.
    """
    call = Call(device, blocks, out)
    check(
        lib.px_dequantize(
            call.device.c,
            constant("px_quantization", quantization),
            call.tensor(blocks),
            call.tensor(out),
        )
    )


def quantized_linear(
    quantization: Quantization,
    x: Operand | None = None,
    blocks: Operand | None = None,
    bias: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Computes `out = x weight^T + bias` with a quantized weight. `blocks` comes from
    `ops.quantize`, and holds a weight of shape (outputs, inputs). `x` has shape (rows,
    inputs), and is f32, f16 or bf16. `out` has shape (rows, outputs), and `bias` has shape
    (outputs) or is None. Each of those two is f32 or has the dtype of `x`.

    The CPU rounds each group of 32 inputs, or of 16 for Q8_0 and Q6_K, to 8 bits relative to
    the group's largest magnitude. A GPU may round both factors to TF32, or to the
    half-precision dtype of `x`.

    Returns `out`, which is allocated if it is not given and `bias` tells its size.
    """
    call = Call(device, x, blocks, bias, out)
    if out is None:
        x = call.required("x", x)
        bias = call.optional(bias)
        out = call.zeros(_results.projected(x, _results.block_rows(bias)))
    out = call.required("out", out)
    check(
        lib.px_quantized_linear(
            call.device.c,
            constant("px_quantization", quantization),
            call.tensor(x),
            call.tensor(blocks),
            call.tensor(bias),
            call.tensor(out),
        )
    )
    return out


def quantized_linear_backward(
    quantization: Quantization,
    blocks: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> Tensor:
    """Computes the gradient of `ops.quantized_linear` with respect to its input: `dx = dy
    weight`. `dx` and `dy` have the same dtype, and the weight is rounded to that dtype.

    Returns `dx`, which is allocated if it is not given.
    """
    call = Call(device, blocks, dy, dx)
    if dx is None:
        dy = call.required("dy", dy)
        blocks = call.required("blocks", blocks)
        dx = call.zeros(
            _results.projected(
                dy, _results.block_columns(quantization, blocks, _results.size(dy, -1))
            )
        )
    dx = call.required("dx", dx)
    check(
        lib.px_quantized_linear_backward(
            call.device.c,
            constant("px_quantization", quantization),
            call.tensor(blocks),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
        )
    )
    return dx


def philox_fill(
    seed: int, stage: int, item: int, first: int, *, out: Operand, device: Device | None = None
) -> None:
    """Fills the u64 tensor `out` with random bits from the Philox stream (seed, stage, item).
    The elements, in row-major order, are the draws `first`, `first + 1` and so on. The bits
    are the same on every device. The library uses the stages from 2^31 up for its own random
    numbers.
    """
    call = Call(device, out)
    check(lib.px_philox_fill(call.device.c, seed, stage, item, first, call.tensor(out)))


def random_uniform(
    seed: int, stage: int, item: int, first: int, *, out: Operand, device: Device | None = None
) -> None:
    """Fills the float tensor `out` with uniform random numbers in [0, 1). Each element uses one
    draw of `ops.philox_fill`, and reads as many of its top bits as the dtype's significand
    holds (53, 24, 11 or 8) as a binary fraction.
    """
    call = Call(device, out)
    check(lib.px_random_uniform(call.device.c, seed, stage, item, first, call.tensor(out)))


def random_normal(
    seed: int,
    stage: int,
    item: int,
    first: int,
    mean: float,
    deviation: float,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """Fills the float tensor `out` with normally distributed random numbers: `mean + deviation
    * sqrt(-2 ln u) * cos(2 pi v)`. Each element uses one Philox draw, and `u` and `v` are
    `(word + 0.5) / 2^32` for the draw's high and low 32-bit word.
    """
    call = Call(device, out)
    check(
        lib.px_random_normal(
            call.device.c, seed, stage, item, first, mean, deviation, call.tensor(out)
        )
    )


def dropout(
    seed: int,
    stage: int,
    item: int,
    first: int,
    x: Operand,
    rate: float,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Applies dropout to the float tensor `x`. An element is multiplied by 0 if the high 32-bit
    word of its Philox draw is below `rate * 2^32`, and by `1 / (1 - rate)` otherwise. For
    the backward pass, make the same call on the gradient. Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, out)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.same(x))
    out = call.required("out", out)
    check(
        lib.px_dropout(
            call.device.c, seed, stage, item, first, call.tensor(x), rate, call.tensor(out)
        )
    )
    return out


def field_solve(
    pass_: Operand | None,
    via_pass: Operand | None,
    target: Operand | None,
    step: int,
    diag: int,
    via: int,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor | int:
    """Computes the exact cost of the cheapest path from each cell of a layered grid to any
    target. `pass_` marks the passable cells, and `target` marks the targets. Both are u8
    tensors of shape (layers, height, width), in which any nonzero value marks a cell.
    `via_pass` is a u8 tensor of shape (height, width), or None if there are no vias. `out`
    is an i32 tensor with the shape of `pass_`.

    Within a layer, a move between two passable cells costs `step` to the four direct
    neighbours, and `diag` to the four diagonal neighbours, even past blocked corners. Where
    `via_pass` is set, a move from a passable cell to the same position on any other layer
    costs `via`. A target has a cost of 0 even if it is blocked, but can then be reached only
    through a via. No cost may be negative.

    If `out` is given, the result is the number of the solver's passes. That number depends
    on the device, and on a GPU may vary between runs, but the computed costs do not. The
    call waits for the device.
    """
    call = Call(device, pass_, via_pass, target, out)
    is_given = out is not None
    if out is None:
        pass_ = call.required("pass_", pass_)
        out = call.zeros(_results.Like(pass_.shape, "i32"))
    out = call.required("out", out)
    result = ffi.new("uint32_t *")
    check(
        lib.px_field_solve(
            call.device.c,
            call.tensor(pass_),
            call.tensor(via_pass),
            call.tensor(target),
            step,
            diag,
            via,
            call.tensor(out),
            result,
        )
    )
    return int(result[0]) if is_given else out


def dqn_loss(
    q: Operand | None,
    actions: Operand | None = None,
    targets: Operand | None = None,
    weights: Operand | None = None,
    loss: Operand | None = None,
    row_losses: Operand | None = None,
    gradient: Operand | None = None,
    *,
    device: Device | None = None,
    **options: Unpack[RlLossOptions],
) -> Tensor:
    """Computes the DQN loss: the squared or Huber error between each row's target and its
    Q-value for the action taken, times the row's weight. `weights` may be None, which means
    ones.

    The following holds for all reinforcement learning losses. `q` or `logits` is f32, f16 or
    bf16, with the actions along its last axis. `actions` has an integer for each row, and
    the call raises `DataError` if one is out of range. Other operands with one number per
    row may have any float dtype. Each output may be None. `loss` is a single element, which
    receives the mean of `row_losses`, or 0 if there are no rows. `gradient` receives the
    gradient of `loss`, and may overwrite `q` or `logits`.

    Returns `loss`, which is allocated if it is not given.
    """
    call = Call(device, q, actions, targets, weights, loss, row_losses, gradient)
    if loss is None:
        q = call.required("q", q)
        loss = call.zeros(_results.loss_of(q))
    loss = call.required("loss", loss)
    check(
        lib.px_dqn_loss(
            call.device.c,
            call.tensor(q),
            call.tensor(actions),
            call.tensor(targets),
            call.tensor(weights),
            call.options("px_rl_loss_options", options),
            call.tensor(loss),
            call.tensor(row_losses),
            call.tensor(gradient),
        )
    )
    return loss


def dqn_target(
    rewards: Operand | None,
    done: Operand | None,
    q_select: Operand | None,
    q_eval: Operand | None,
    gamma: float,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Computes DQN's target for each row of the next states' Q-values: `out = rewards + gamma *
    q_eval[argmax q_select]`, or just the reward where `done` is nonzero. For double DQN,
    pass the online network's values as `q_select`, and the target network's as `q_eval`.

    `q_select` has the shape and dtype of `q_eval`, or is None to use `q_eval` for both.
    `done` has any dtype, or is None. Set it where an episode terminated, but not where a
    time limit truncated it. `gamma` is from 0 to 1. Shapes and dtypes follow the rules of
    `ops.dqn_loss`, and `out` may overwrite `rewards`.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, rewards, done, q_select, q_eval, out)
    if out is None:
        rewards = call.required("rewards", rewards)
        out = call.zeros(_results.same(rewards))
    out = call.required("out", out)
    check(
        lib.px_dqn_target(
            call.device.c,
            call.tensor(rewards),
            call.tensor(done),
            call.tensor(q_select),
            call.tensor(q_eval),
            gamma,
            call.tensor(out),
        )
    )
    return out


def policy_gradient_loss(
    logits: Operand | None,
    actions: Operand | None = None,
    returns: Operand | None = None,
    loss: Operand | None = None,
    row_losses: Operand | None = None,
    entropies: Operand | None = None,
    gradient: Operand | None = None,
    *,
    device: Device | None = None,
    **options: Unpack[RlLossOptions],
) -> Tensor:
    """Computes the policy gradient loss, `-log p(action) * return`, for each row, where `p` is
    the softmax of the row's logits. A logit of -inf masks an action that was not taken.
    `entropies` receives the entropy of each row. See `ops.dqn_loss` for the other operands.

    Returns `loss`, which is allocated if it is not given.
    """
    call = Call(device, logits, actions, returns, loss, row_losses, entropies, gradient)
    if loss is None:
        logits = call.required("logits", logits)
        loss = call.zeros(_results.loss_of(logits))
    loss = call.required("loss", loss)
    check(
        lib.px_policy_gradient_loss(
            call.device.c,
            call.tensor(logits),
            call.tensor(actions),
            call.tensor(returns),
            call.options("px_rl_loss_options", options),
            call.tensor(loss),
            call.tensor(row_losses),
            call.tensor(entropies),
            call.tensor(gradient),
        )
    )
    return loss


def ppo_loss(
    logits: Operand | None,
    actions: Operand | None = None,
    advantages: Operand | None = None,
    old_log_probabilities: Operand | None = None,
    loss: Operand | None = None,
    row_losses: Operand | None = None,
    entropies: Operand | None = None,
    ratios: Operand | None = None,
    clipped: Operand | None = None,
    gradient: Operand | None = None,
    *,
    device: Device | None = None,
    **options: Unpack[RlLossOptions],
) -> Tensor:
    """Computes PPO's clipped loss, `-min(ratio * advantage, clip(ratio) * advantage)`, for each
    row, where the ratio is `exp(log p(action) - old_log_probability)`. `clipped` is a bool
    tensor that is set to true where the second term is smaller, so that only the entropy has
    a gradient. A ratio that lies exactly on a bound gets half of its gradient, as in PyTorch
    2.16. See `ops.policy_gradient_loss` for the other operands.

    Returns `loss`, which is allocated if it is not given.
    """
    call = Call(
        device,
        logits,
        actions,
        advantages,
        old_log_probabilities,
        loss,
        row_losses,
        entropies,
        ratios,
        clipped,
        gradient,
    )
    if loss is None:
        logits = call.required("logits", logits)
        loss = call.zeros(_results.loss_of(logits))
    loss = call.required("loss", loss)
    check(
        lib.px_ppo_loss(
            call.device.c,
            call.tensor(logits),
            call.tensor(actions),
            call.tensor(advantages),
            call.tensor(old_log_probabilities),
            call.options("px_rl_loss_options", options),
            call.tensor(loss),
            call.tensor(row_losses),
            call.tensor(entropies),
            call.tensor(ratios),
            call.tensor(clipped),
            call.tensor(gradient),
        )
    )
    return loss


def gae(
    rewards: Operand | None,
    values: Operand | None,
    next_values: Operand | None,
    terminated: Operand | None,
    truncated: Operand | None,
    axis: int,
    gamma: float,
    lambda_: float,
    advantages: Operand | None = None,
    returns: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Computes generalized advantage estimates (GAE). All tensors have the same shape, and time
    runs along `axis`:

        error[t] = rewards[t] + gamma * next_values[t] - values[t]
        advantages[t] = error[t] + gamma * lambda * advantages[t + 1]
        returns[t] = advantages[t] + values[t]

    `next_values[t]` is the value of the state that step `t` led to, before any reset. Where
    `terminated` is nonzero, the terms with `next_values[t]` and `advantages[t + 1]` are both
    dropped. Where `truncated` is nonzero, and at the last step, only the term with
    `advantages[t + 1]` is dropped. `gamma` and `lambda_` are from 0 to 1.

    `rewards` is f32, f16 or bf16. `terminated` and `truncated` may have any dtype, and the
    other tensors any float dtype. Every tensor except `rewards` may be None, which for an
    input means zeros. Without values, a `lambda_` of 1 gives the discounted returns.

    Returns `(advantages, returns)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, rewards, values, next_values, terminated, truncated, advantages, returns)
    if advantages is None and returns is None:
        rewards = call.required("rewards", rewards)
        advantages = call.zeros(_results.same(rewards))
        returns = call.zeros(_results.same(rewards))
    advantages = call.optional(advantages)
    returns = call.optional(returns)
    check(
        lib.px_gae(
            call.device.c,
            call.tensor(rewards),
            call.tensor(values),
            call.tensor(next_values),
            call.tensor(terminated),
            call.tensor(truncated),
            axis,
            gamma,
            lambda_,
            call.tensor(advantages),
            call.tensor(returns),
        )
    )
    return advantages, returns


def polyak_blend(
    source: Operand | None,
    tau: float,
    destination: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """Computes the soft update `destination = tau * source + (1 - tau) * destination`. The
    tensors hold floats and have the same shape, and `tau` is from 0 to 1. Elements that are
    equal in both tensors stay exactly equal. If `tau` is 1, `destination` is not read. A
    half-precision destination loses small updates to rounding, so keep it in f32, or use
    `Model.polyak_blend`.
    """
    call = Call(device, source, destination)
    check(lib.px_polyak_blend(call.device.c, call.tensor(source), tau, call.tensor(destination)))


def sample_categorical(
    seed: int,
    stage: int,
    item: int,
    first: int,
    logits: Operand | None = None,
    actions: Operand | None = None,
    log_probabilities: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Samples an action from the softmax of each row of `logits`, which is f32, f16 or bf16.
    Row `i` uses the f32 that `ops.random_uniform` produces for draw `first + i`, and picks
    the first action whose cumulative probability exceeds that number. An action whose logit
    is -inf is never sampled. Raises `DataError` if a row contains only -inf, or contains NaN
    or +inf. `actions` receives an integer for each row. `log_probabilities` receives the
    log-probabilities of those actions in any float dtype, and may be None.

    Returns `(actions, log_probabilities)`. If none of them is given, all that apply are
    allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, logits, actions, log_probabilities)
    if actions is None and log_probabilities is None:
        logits = call.required("logits", logits)
        actions = call.zeros(_results.Like(logits.shape[:-1], "i64"))
        log_probabilities = call.zeros(_results.without(logits, -1))
    actions = call.optional(actions)
    log_probabilities = call.optional(log_probabilities)
    check(
        lib.px_sample_categorical(
            call.device.c,
            seed,
            stage,
            item,
            first,
            call.tensor(logits),
            call.tensor(actions),
            call.tensor(log_probabilities),
        )
    )
    return actions, log_probabilities


def tanh_gaussian(
    mean: Operand | None,
    log_std: Operand | None = None,
    noise: Operand | None = None,
    actions: Operand | None = None,
    log_probabilities: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Samples from a tanh-squashed Gaussian policy: `actions = tanh(mean + exp(log_std) *
    noise)`. These tensors have the same shape, and are f32, f16 or bf16. Fill `noise` with
    `ops.random_normal`, or pass None for zeros. `log_probabilities` receives the log-density
    of each row of the last axis, in any float dtype. The density includes the correction for
    the slope of tanh, and stays finite where an action rounds to 1. Either output may be
    None.

    Returns `(actions, log_probabilities)`. If none of them is given, all that apply are
    allocated. Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, mean, log_std, noise, actions, log_probabilities)
    if actions is None and log_probabilities is None:
        mean = call.required("mean", mean)
        actions = call.zeros(_results.same(mean))
        log_probabilities = call.zeros(_results.without(mean, -1))
    actions = call.optional(actions)
    log_probabilities = call.optional(log_probabilities)
    check(
        lib.px_tanh_gaussian(
            call.device.c,
            call.tensor(mean),
            call.tensor(log_std),
            call.tensor(noise),
            call.tensor(actions),
            call.tensor(log_probabilities),
        )
    )
    return actions, log_probabilities


def tanh_gaussian_backward(
    mean: Operand | None,
    log_std: Operand | None = None,
    noise: Operand | None = None,
    dactions: Operand | None = None,
    dlog_probabilities: Operand | None = None,
    dmean: Operand | None = None,
    dlog_std: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.tanh_gaussian` for the same `noise`. `dactions` and
    `dlog_probabilities` are the gradients of its outputs, and either may be None, which
    means zeros. Each of `dmean` and `dlog_std` may be None.

    Returns `(dmean, dlog_std)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, mean, log_std, noise, dactions, dlog_probabilities, dmean, dlog_std)
    if dmean is None and dlog_std is None:
        mean = call.required("mean", mean)
        log_std = call.required("log_std", log_std)
        dmean = call.zeros(_results.same(mean))
        dlog_std = call.zeros(_results.same(log_std))
    dmean = call.optional(dmean)
    dlog_std = call.optional(dlog_std)
    check(
        lib.px_tanh_gaussian_backward(
            call.device.c,
            call.tensor(mean),
            call.tensor(log_std),
            call.tensor(noise),
            call.tensor(dactions),
            call.tensor(dlog_probabilities),
            constant("px_write_mode", mode),
            call.tensor(dmean),
            call.tensor(dlog_std),
        )
    )
    return dmean, dlog_std


def logic(
    op: LogicOp,
    norm: TNorm,
    a: Operand | None = None,
    b: Operand | None = None,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Applies the fuzzy logic operation `op` elementwise, under the t-norm `norm`. The tensors
    have the same shape, and are f32, f16 or bf16. `b` is None for "not". Values outside the
    range from 0 to 1 go through the formulas unchecked. Supports in-place operation.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, a, b, out)
    if out is None:
        a = call.required("a", a)
        out = call.zeros(_results.same(a))
    out = call.required("out", out)
    check(
        lib.px_logic(
            call.device.c,
            constant("px_logic_op", op),
            constant("px_t_norm", norm),
            call.tensor(a),
            call.tensor(b),
            call.tensor(out),
        )
    )
    return out


def logic_backward(
    op: LogicOp,
    norm: TNorm,
    a: Operand | None = None,
    b: Operand | None = None,
    dy: Operand | None = None,
    da: Operand | None = None,
    db: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Computes the gradients of `ops.logic`. Each of `da` and `db` may be None, and supports
    in-place operation.

    Returns `(da, db)`. If none of them is given, all that apply are allocated. Otherwise
    only the given ones are computed. The others are None.
    """
    call = Call(device, a, b, dy, da, db)
    if da is None and db is None:
        a = call.required("a", a)
        b = call.optional(b)
        da = call.zeros(_results.same(a))
        db = call.zeros(_results.same(b))
    da = call.optional(da)
    db = call.optional(db)
    check(
        lib.px_logic_backward(
            call.device.c,
            constant("px_logic_op", op),
            constant("px_t_norm", norm),
            call.tensor(a),
            call.tensor(b),
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(da),
            call.tensor(db),
        )
    )
    return da, db


def logic_lrp(
    op: LogicOp,
    norm: TNorm,
    a: Operand | None,
    b: Operand | None,
    relevance: Operand | None,
    eps: float,
    out_a: Operand | None = None,
    out_b: Operand | None = None,
    *,
    device: Device | None = None,
) -> tuple[OptionalTensor, OptionalTensor]:
    """Propagates relevance backward through `ops.logic`, using the rule of the t-norm and the
    stabilizer of `ops.lrp_stabilized_divide`. Relevance may be f32 if the operands are half
    precision. Each of `out_a` and `out_b` may be None, and supports in-place operation.

    Returns `(out_a, out_b)`. If none of them is given, all that apply are allocated.
    Otherwise only the given ones are computed. The others are None.
    """
    call = Call(device, a, b, relevance, out_a, out_b)
    if out_a is None and out_b is None:
        relevance = call.required("relevance", relevance)
        b = call.optional(b)
        out_a = call.zeros(_results.same(relevance))
        out_b = call.zeros(_results.same(b, relevance))
    out_a = call.optional(out_a)
    out_b = call.optional(out_b)
    check(
        lib.px_logic_lrp(
            call.device.c,
            constant("px_logic_op", op),
            constant("px_t_norm", norm),
            call.tensor(a),
            call.tensor(b),
            call.tensor(relevance),
            eps,
            call.tensor(out_a),
            call.tensor(out_b),
        )
    )
    return out_a, out_b


def power_mean(
    x: Operand, axis: int, p: float, *, out: Operand | None = None, device: Device | None = None
) -> Tensor:
    """Computes the power mean `mean(x^p)^(1/p)` along `axis`, which serves as a fuzzy
    quantifier. `x` is f32, f16 or bf16, and the axis must not be empty. `p` is any nonzero
    number. A large `p` approaches the maximum ("there exists"), and a very negative `p`
    approaches the minimum ("for all"). The intermediate powers never overflow or underflow.
    A negative element makes its mean NaN. `out` either omits the axis or keeps it with size
    1.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, out)
    if out is None:
        x = call.required("x", x)
        out = call.zeros(_results.without(x, axis))
    out = call.required("out", out)
    check(lib.px_power_mean(call.device.c, call.tensor(x), axis, p, call.tensor(out)))
    return out


def power_mean_backward(
    x: Operand | None,
    axis: int,
    p: float,
    dy: Operand | None = None,
    dx: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> Tensor:
    """Computes the gradient of `ops.power_mean`. Where a mean is 0, the gradient is the limit
    as all zeros in that mean grow at the same rate. In any other mean, an element of 0 has
    an infinite gradient if `p` is between 0 and 1.

    Returns `dx`, which is allocated if it is not given.
    """
    call = Call(device, x, dy, dx)
    if dx is None:
        x = call.required("x", x)
        dx = call.zeros(_results.same(x))
    dx = call.required("dx", dx)
    check(
        lib.px_power_mean_backward(
            call.device.c,
            call.tensor(x),
            axis,
            p,
            call.tensor(dy),
            constant("px_write_mode", mode),
            call.tensor(dx),
        )
    )
    return dx


def power_mean_lrp(
    x: Operand,
    axis: int,
    p: float,
    relevance: Operand,
    *,
    out: Operand | None = None,
    device: Device | None = None,
) -> Tensor:
    """Distributes the relevance of each power mean among its elements, in proportion to `x^p`.
    The relevance of a mean of 0 is split evenly among its zero elements. The total relevance
    is conserved. Relevance may be f32 if `x` is half precision.

    Returns `out`, which is allocated if it is not given.
    """
    call = Call(device, x, relevance, out)
    if out is None:
        x = call.required("x", x)
        relevance = call.required("relevance", relevance)
        out = call.zeros(_results.same(x, relevance))
    out = call.required("out", out)
    check(
        lib.px_power_mean_lrp(
            call.device.c, call.tensor(x), axis, p, call.tensor(relevance), call.tensor(out)
        )
    )
    return out


def op_call(
    name: str, inputs: Operands, outputs: Operands, *, device: Device | None = None
) -> None:
    """Runs the forward pass of the custom op `name`, after validating the operands as for any
    other op.
    """
    call = Call(device, inputs, outputs)
    check(lib.px_op_call(call.device.c, text(name), *call.tensors(inputs), *call.tensors(outputs)))


def heatmap_write(
    relevance: Operand | None,
    images: Operand | None,
    path: FilePath,
    *,
    device: Device | None = None,
    **options: Unpack[HeatmapOptions],
) -> None:
    """Writes a PNG file with a heat map for each sample. `relevance` holds finite floats of
    shape (batch, channels, height, width), (channels, height, width) or (height, width), and
    is summed over the channels. `images` is None, or has the same layout with 1 or 3
    channels, in any dtype. Each image's values are rescaled to span black to white. The file
    is replaced atomically. The call synchronizes the device.
    """
    call = Call(device, relevance, images)
    check(
        lib.px_heatmap_write(
            call.tensor(relevance),
            call.tensor(images),
            call.options("px_heatmap_options", options),
            file_path(path),
        )
    )


def token_heatmap_write(
    tokens: Sequence[str],
    relevance: Operand,
    path: FilePath,
    *,
    device: Device | None = None,
    **options: Unpack[HeatmapOptions],
) -> None:
    """Writes a heat map of tokens as a self-contained HTML page. `tokens` holds the UTF-8 text
    of each token, which is escaped so that it is always shown as plain text. `relevance`
    holds finite floats of shape (tokens) or (1, tokens). The file is replaced atomically.
    The call synchronizes the device.
    """
    call = Call(device, relevance)
    check(
        lib.px_token_heatmap_write(
            *call.texts(tokens),
            call.tensor(relevance),
            call.options("px_heatmap_options", options),
            file_path(path),
        )
    )


def tensor_load(path: FilePath, name: str | None = None, *, device: Device | None = None) -> Tensor:
    """Loads a tensor from an NPY file, an IDX file that may be gzipped, or a safetensors file.
    The format is detected from the content. For safetensors, `name` selects the entry, and
    may be None if there is only one. For the other formats, `name` must be None. The tensor
    is contiguous and has the file's dtype, except that 16-bit integers become i32, and
    unsigned 32-bit integers become i64.
    """
    call = Call(device)
    result = ffi.new("px_tensor *")
    check(lib.px_tensor_load(call.device.c, file_path(path), text(name), result))
    return adopt(result, call.device)


def tensor_map(path: FilePath, name: str | None = None, *, device: Device | None = None) -> Tensor:
    """Maps a tensor from a file into memory instead of reading it, so the tensor may be larger
    than RAM. The tensor is read-only and in host memory, and a fit accepts it on any device.
    `name` selects a safetensors entry as in `ops.tensor_load`. If `name` is None, the file
    may also be a little-endian NPY file with one of the library's dtypes, and Fortran order
    gives a strided tensor. Nothing may write to the file until the buffer is freed, and
    truncating the file terminates the process.
    """
    call = Call(device)
    result = ffi.new("px_tensor *")
    check(lib.px_tensor_map(call.device.c, file_path(path), text(name), result))
    return adopt(result, call.device)


def tensor_save(tensor: Operand, path: FilePath, *, device: Device | None = None) -> None:
    """Writes `tensor`, which may have any strides, to an NPY file. NPY does not support bf16 or
    f8e4m3. The file is replaced atomically: whatever happens, `path` holds either its old
    content or all of the new.
    """
    call = Call(device, tensor)
    check(lib.px_tensor_save(call.tensor(tensor), file_path(path)))


def picture_load(path: FilePath, *, device: Device | None = None) -> Tensor:
    """Loads a PNG, JPEG, WebP or BMP image of up to 2^26 pixels, as an RGB tensor of u8 with
    shape (height, width, 3). A greyscale image is repeated in all three channels, and the
    image is rotated upright according to its EXIF orientation. Transparency and colour
    profiles are ignored.
    """
    call = Call(device)
    result = ffi.new("px_tensor *")
    check(lib.px_picture_load(call.device.c, file_path(path), result))
    return adopt(result, call.device)
