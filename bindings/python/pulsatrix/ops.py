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
    """Copies between tensors of one shape on any two devices, in order on both, and casts
    between any dtypes. A float becomes an integer by truncating and saturating, with NaN as
    0; an integer wraps into a narrower one; anything but 0 is true. In place between dtypes
    of one size.
    """
    call = Call(device, src, dst)
    check(lib.px_copy(call.tensor(src), call.tensor(dst)))


def fill(value: float, *, out: Operand, device: Device | None = None) -> None:
    """Sets every element, of any dtype."""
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
    """Copies `x`, of any dtype, with two axes exchanged. `Tensor.transpose` does it without a
    copy.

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
    """`out = op(x)`. In place.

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
    """`dx = dy * op'(x)` on floats. `y`, the forward output, may stand in for a missing `x`
    with sqrt, exp, relu, sigmoid and tanh; identity and neg need neither. In place.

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
    """`out = a op b`. The inputs broadcast as in NumPy, to the shape of `out`. In place.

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
    """`out = a op b` for a scalar `b`, which half types take in f32. In place.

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
    """`out = a op b` for inputs of any one dtype, which broadcast, into a bool `out`.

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
    """Takes each element from `a` where the bool `condition` is true, and from `b` elsewhere.
    `a`, `b` and `out` have one dtype, and the three inputs broadcast to the shape of `out`.
    In place.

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
    """Reduces an axis of `x`, of any dtype. `out` drops the axis or keeps it as 1; with
    `constants.ALL_AXES` it is any single element.

    The arg ops write i64 and pick the first NaN, or else the first of a tie. Sum, prod and
    mean are computed in the dtype of `out`, which may be wider than that of `x`: i32, i64,
    f32 or f64, and for bool must be. An empty sum is 0 and an empty product 1; the others
    refuse an empty axis.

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
    """The `k` largest floats along an axis, largest first. NaN ranks highest, and ties go to
    the first index. `values` has the dtype of `x` and `indices` i64; both have its shape
    with `k` along the axis, and either may be None.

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
    """`out[i...] = table[indices[i...]]`: picks positions of the first axis of `table`, of any
    dtype. `indices` is an integer tensor, and `out` has its shape followed by the rest of
    the table's. An index that is negative or too large raises `DataError`.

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
    """`table[indices[i...]] += rows[i...]`, for floats: the gradient of `ops.gather_rows`, with
    its shapes and its errors. Rows with the same index are summed in a fixed order. `table`
    may be f32 beside half `rows`.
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
    """`out[b, t] = token_table[tokens[b, t]] + position_table[positions[b, t]]`. `tokens` are
    integers of shape (batch, length) or (length), and `out` has a last axis of channels
    besides. The tables are (rows, channels), of `out`'s float dtype, or both f32 beside a
    half `out`. `positions` are integers that broadcast to `tokens`, or None for 0, 1, 2...;
    `position_table` may be None. An id or position out of range raises `DataError`.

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
    """The gradients of `ops.encoder`'s tables, summed in a fixed order. Each may be None, or
    f32 beside a half `dy`. "overwrite" sets the rows that were not used to 0.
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
    """Resizes or filters the floats `x` along one axis, by two tables of (positions, taps):
    position `o` of `out` is the sum over `t` of `weights[o, t]` times position `indices[o,
    t]` of `x`. `indices` is i64, and an index that is out of range, such as -1, ends its
    position's taps. `weights` is f64 for an `x` of f64, and otherwise f32. `out` has the
    dtype of `x` or of `weights`. The gradient is the same call with the tables of the
    transposed map. `Model.resize` makes such tables by itself.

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
    """`out = activation(x weight' + bias)` in one pass, for floats: `x` is (..., inputs),
    `weight` (outputs, inputs), `bias` (outputs) and `out` (..., outputs). `bias` may be
    None, or f32 beside a half `x`. `preactivation`, unless None, gets the activation's
    input.

    `weight` may be f8e4m3, beside an `x` of f32, f16, bf16 or f8e4m3 too; in the last case
    `out` has any of the other three. A factor of f8e4m3 stands for its values times its
    scale, a single f32. The scales are None for 1, and for every other dtype.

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
    """The gradients of `ops.linear`. `preactivation` and `y`, its two outputs, are needed as
    `x` and `y` are in `ops.unary_backward`. Each output may be None, and `dweight` and
    `dbias` may be f32 beside a half `x`. An activation takes a temporary the size of `dy`.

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
    """The softmax of floats along an axis. A row of only -inf gives zeros. In place.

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
    """`dx = y * (dy - sum(y * dy))` along an axis, where `y` is the output of `ops.softmax`. In
    place.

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
    """`ln(sum(exp(x)))` along an axis of floats, without overflow; -inf for an empty axis.
    `out` drops the axis or keeps it as 1, and may be f32 beside a half `x`. Its gradient is
    `ops.softmax` of `x`.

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
    """`out = (x - mean) * rstd * weight + bias` over the last axis of floats, where `rstd = 1 /
    sqrt(variance + eps)`. In place.

    `weight` and `bias` are vectors as long as that axis, and may be f32 beside a half `x`.
    `mean` and `rstd` get one value per row, in any float dtype. Each of these four may be
    None.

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
    """The gradients of `ops.layer_norm`, from the `mean` and `rstd` that it wrote. `weight` and
    each output may be None. `dweight` and `dbias` may be f32 beside a half `x`. `dx` works
    in place.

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
    """`out = x * rstd * weight` over the last axis, where `rstd = 1 / sqrt(mean(x^2) + eps)`.
    The operands are as in `ops.layer_norm`.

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
    """The gradients of `ops.rms_norm`, with operands as in `ops.layer_norm_backward`.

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
    """`sum = x + residual`, and `ops.layer_norm` of `sum`, in one pass and with the bits of
    two. `sum` and `out` may each replace either input. Backward is `ops.layer_norm_backward`
    on `sum`, accumulating into the gradient of `sum`, which is then that of both inputs.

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
    """The same for `ops.rms_norm`.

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
    """`out = silu(gate) * up`, for floats of one shape, such as the two halves of a projection.
    In place.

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
    """The gradients of `ops.swiglu`. Each may be None, and works in place.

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
    """Rotary position embedding: turns each pair `(a, b)` to `(a cos - b sin, a sin + b cos)`,
    by its position times its frequency. `x` and `out` are floats of (batch, length, heads,
    channels), with up to 256 channels. `positions` are integers that broadcast to (batch,
    length), or None for 0, 1, 2... `flags` is 0 or `constants.ROPE_INVERSE`. In place.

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
    """`out = softmax(scale * q k') v` for each head, in memory that is linear in the length.

    `q` and `out` are floats of (batch, queries, heads, channels), with up to 256 channels;
    `k` and `v` are (batch, keys, key heads, channels). The heads are a multiple of the key
    heads, and neighbouring heads share one. Other layouts are views: for a packed
    projection, reshape it to (batch, length, heads + 2 * key heads, channels) and slice that
    axis.

    `key_mask` is None, or bool or integers of (batch, keys), where 0 hides a key. What the
    masks hide has no effect, even if it is NaN, and a query that sees no key gives 0.

    `lse`, which the backward pass needs, is None or f32 (f64 for f64) of (batch, heads,
    queries): the log-sum-exp of each query's scores. `weights` is None or (batch, heads,
    queries, keys), of `q`'s dtype or f32 beside a half one: the softmax after dropout.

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
    """The gradients of `ops.attention`, from the same inputs and options, its output `y` and
    its `lse`. Each may be None, and they may be slices of one packed tensor.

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
    """Convolves as PyTorch does, with zeros as padding. `x` is floats of (batch, channels,
    height, width), `weight` (outputs, channels / groups, kernel height, kernel width), and
    `out` (batch, outputs, and the window's positions). `bias` is (outputs), and may be None,
    or f32 beside a half `x`. Any strides serve; images whose channels lie together, viewed
    by transposing, are the fastest.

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
    """`ops.conv2d` and more in one pass: `out = activation(scale * convolution + bias +
    residual)`. `scale` is like `bias`, and `residual` like `out`, which may replace it. Each
    of the three may be None.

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
    """The gradients of `ops.conv2d`. Each may be None, and `dweight` and `dbias` may be f32
    beside a half `x`.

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
    """Copies the patches of float images into `columns` of (batch, channels * kernel height *
    kernel width, positions down * positions across), as PyTorch's unfold does. `ops.conv2d`
    does not need it.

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
    """The adjoint of `ops.im2col`: adds each element of `columns` to the element of `x` that it
    stands for.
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
    """Pools each channel of floats of (batch, channels, height, width). Windows may overlap,
    and their padding is less than their kernel. `flags` are `constants.POOLING_*` flags.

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
    """The gradient of `ops.pool2d`. Only "max" needs `x`, in which it finds the winners again.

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
    """`out = (x - mean) * rstd * weight + bias` for each channel of floats of (batch,
    channels), with up to two further axes, where `rstd = 1 / sqrt(variance + eps)`. In
    place.

    With `training` False the statistics are the running ones. With True they are the
    batch's, and the running ones, unless None, move by `momentum` of the way to its mean and
    unbiased variance; a channel where those are not finite keeps its own. All other operands
    are (channels), and may be f32 beside a half `x`. `weight` and `bias` may be None, and so
    may `mean` and `rstd`, which the backward pass needs.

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
    """The gradients of `ops.batch_norm`, from the `mean` and `rstd` that it wrote with the same
    `training`. `weight` and each output may be None. `dx` works in place.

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
    """Like `ops.batch_norm`, with the statistics of each sample's `groups` groups of
    neighbouring channels. `mean` and `rstd` are (batch, groups).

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
    """The gradients of `ops.group_norm`, with operands as in `ops.batch_norm_backward`.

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
    """One step of an RNN: `next_h = activation(input_gates + hidden_gates)`, with "tanh" or
    "relu".

    For all cells, `input_gates` is `x weight_ih' + bias_ih` and `hidden_gates` is `h
    weight_hh' + bias_hh`: floats of (batch, gates * hidden). States are (batch, hidden).
    They, and all gradients and relevance, have the gates' dtype, or f32 beside a half one.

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
    """The gradient of `ops.rnn_cell`, which is the same for both of its inputs.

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
    """One step of an LSTM. The sum of both inputs holds the gates i, f, g and o, in that order:
    `next_c = sigmoid(f) c + sigmoid(i) tanh(g)` and `next_h = sigmoid(o) tanh(next_c)`.
    `next_c` may be `c`. See `ops.rnn_cell` for shapes and dtypes.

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
    """The gradients of `ops.lstm_cell`; `dgates` is that of both `input_gates` and
    `hidden_gates`. `dnext_h` and `dnext_c` may be None for zeros, and each output may be
    None.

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
    """The relevance of `ops.lstm_cell`. The gates i, f and o are constants, tanh passes
    relevance on, and each sum splits by the epsilon rule. `r_input` and `r_hidden`, of
    (batch, hidden), get that of g's two terms. `r_next_h` and `r_next_c` may be None for
    zeros, and each output may be None.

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
    """One step of a GRU. Each input holds its terms of the gates r, z and n, in that order.
    With r and z the sigmoids of their sums and `n = tanh(input n + r * hidden n)`, `next_h =
    (1 - z) n + z h`. It may be `h`. See `ops.rnn_cell` for shapes and dtypes.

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
    """The gradients of `ops.gru_cell`. `dh` leaves out what reaches `h` through `hidden_gates`.
    Each output may be None.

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
    """The relevance of `ops.gru_cell`, by the rule of `ops.lstm_cell_lrp`: r and z are
    constants, and `r_input` and `r_hidden` get that of n's two terms. Each output may be
    None.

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
    """Runs a cell over sequences, as one layer and direction of PyTorch's RNN, LSTM or GRU
    does.

    `x` is floats of (batch, length, inputs), and `y` (batch, length, hidden) gets each
    step's h. `weight_ih` is (gates * hidden, inputs), `weight_hh` (gates * hidden, hidden),
    and the biases (gates * hidden). `h0` and `c0` are the initial state and `hn` and `cn`
    get the final one, in place if wanted: each (batch, hidden). Only an LSTM has a c. Biases
    and states have the dtype of `x`, or f32 beside a half one, in which the state is carried
    either way. All but `x` and the weights may be None, which for an input means zeros.

    `lengths` is None or integers of (batch). Steps past a sample's length leave its state
    alone, and their `y` is 0. A length that is negative or past the tensor raises
    `DataError`. With `reverse` True, each sample runs from its own last step to its first.

    `saved`, which the other passes need, is f32 (f64 for f64) of (batch, length, n *
    hidden), where n is 2 for an RNN, 6 for an LSTM and 5 for a GRU.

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
    """The gradients of `ops.recurrent_forward`, from the same inputs and what it saved. `dy`,
    `dhn` and `dcn` may be None for zeros, and each output may be None. Each has the dtype of
    `x`, or f32 beside a half one. Past a sample's length `dy` is not read and `dx` is 0, but
    for `dweight_ih`, `x` must be finite there.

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
    """The relevance of `ops.recurrent_forward` (Arras et al. 2017): gates are constants,
    activations pass relevance on, and each sum splits by the epsilon rule, in which the
    biases keep their share. The operands are as in `ops.recurrent_backward`.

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
    """RetNet's retention: for each head, `S[t] = decay S[t-1] + k[t]' v[t]` and `y[t] = q[t]
    S[t]`. Time and memory are linear in the length, and a step has no effect on earlier
    ones, even if it is NaN.

    `q` and `k` are floats of (batch, length, heads, key channels), with up to 64 heads; `v`
    and `y` are (batch, length, heads, value channels). `decays` has a value from 0 to 1 for
    each head, or with none for `1 - 2^(-5 - head)`. `initial_state` is None for zeros, and
    `final_state` is None or may equal it. Both are (batch, heads, key channels, value
    channels), of `q`'s dtype or f32 beside a half one.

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
    """The gradients of `ops.retnet_forward`, from the same inputs. `dfinal_state` may be None
    for zeros, and each output may be None. All have the dtype of `q`, or f32 beside a half
    one.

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
    """The relevance of `ops.retnet_forward`, from the same inputs and its output `y`. The
    readout takes the bilinear rule, `r_y / stab(2 y)`, and each score's share goes half to
    its query and half to its key. The initial state is a constant. Each output may be None,
    and relevance has the dtype of `q`, or f32 beside a half one.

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
    """The first half of `ops.retnet_forward`'s parallel form, to look at. `scores` is (batch,
    heads, length, length), of `q`'s dtype or f32 beside a half one: `decay^(t - s)
    q[t].k[s]` in row t and column s up to t, and 0 after it.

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
    """The second half: `y = scores v` for each head, all of one dtype.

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
    """Mamba's selective scan. With `delta = softplus(z)`, for each channel: `h[t] =
    exp(delta[t] a) h[t-1] + delta[t] b[t] x[t]` and `y[t] = c[t].h[t] + d x[t]`.

    `x`, `z` and `y` are (batch, length, channels), and `b` and `c` (batch, length, states)
    with 1 to 256 states, all f32, f16 or bf16. `a` is (channels, states) and `d` (channels)
    or None; they may be f32 beside a half `x`. A positive element of `a` raises `DataError`.

    The states are f32 of (batch, channels, states). As in every scan, `initial_state` is
    None for zeros, which stand for an empty past, and `final_state` is None or may equal it.
    A sequence that is fed in pieces gives the same bits as when it is fed whole.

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
    """The gradients of `ops.mamba_forward`, each like its operand; `da` and `dd` may be f32
    beside a half `x`. Each output may be None. `dfinal_state` is None, or the
    `dinitial_state` of the piece that follows. The states are computed again, so the forward
    pass need not have run.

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
    """The relevance of `x`, from that of the `y` which `ops.mamba_forward` wrote. `delta`, `a`,
    `b` and `c` count as constants (MambaLRP, Jafari et al. 2024), so `y` is a sum of terms
    in `x`, and each gets its value times `relevance / stab(y)`. What an initial state added
    to `y` keeps its share. `relevance` and `out` are like `x`, or f32 beside a half one.
    `eps` is at least 0.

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
    """Filters each channel on its own: `y[t] = bias + sum(weight[j] x[t - (kernel - 1) + j])`.

    `x` and `y` are (batch, length, channels) in f32, f16 or bf16. `weight` is (channels,
    kernel) with 1 to 256 taps, and `bias` (channels) or None; they may be f32 beside a half
    `x`. The states are f32 of (batch, kernel - 1, channels), the latest steps of the input,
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
    """The gradients of `ops.causal_conv1d`, with operands as in `ops.mamba_backward`.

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
    """RWKV's token shift: `y[m, :, t] = mu[m] x[t] + (1 - mu[m]) x[t-1]` for each mix `m`, such
    as those of r, k and v.

    `x` is (batch, length, channels) and `y` (mixes, batch, length, channels), in f32, f16 or
    bf16. `mu` is (mixes, channels) with at least one mix, and may be f32 beside a half `x`.
    The states are f32 of (batch, 1, channels), the latest step of the input, and work as in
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
    """The gradients of `ops.rwkv_token_shift`, with operands as in `ops.mamba_backward`. `dx`
    is the sum over the mixes.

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
    """The relevance of `x` by the epsilon rule, summed over the mixes, from that of the `y`
    which `ops.rwkv_token_shift` wrote. The rest is as in `ops.mamba_lrp`.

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
    """The time mixing of RWKV-4: `y[t] = sigmoid(r[t]) (a + e^(u + k[t]) v[t]) / (b + e^(u +
    k[t]))`, and then `a = e^-w a + e^k[t] v[t]` and `b = e^-w b + e^k[t]`. No exponential
    overflows.

    `r`, `k`, `v` and `y` are (batch, length, channels) in f32, f16 or bf16; without `r`
    there is no gate. `w` and `u` are (channels), and may be f32 beside a half `k`. A
    negative element of `w` raises `DataError`.

    The states are f32 of (batch, 3, channels), and work as in `ops.mamba_forward`. Their
    rows are `a e^-p`, `b e^-p` and a running maximum `p`. Where `b` is 0, nothing has been
    seen.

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
    """The gradients of `ops.rwkv_forward`, with operands as in `ops.mamba_backward`; `dr` needs
    `r`. The gradient of a state is (batch, 2, channels): that of its first two rows, with
    `p` held constant.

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
    """The relevance of `v`, which gets all of it, from that of the `y` which `ops.rwkv_forward`
    wrote for the same operands. The rest is as in `ops.mamba_lrp`.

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
    """Half the sum of `(prediction - target)^2`, divided by the extent of the first axis; 0 if
    that is empty. This is not PyTorch's default, the mean over all elements: it is that
    times half the number of elements in a sample. `loss` is a single element of any float
    dtype. `gradient`, with respect to the prediction, may replace it in place. Either output
    may be None.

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
    """The binary cross entropy of `sigmoid(prediction)` against probabilities in `target`, as a
    mean over all elements. The outputs are those of `ops.mse_loss`.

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
    """Softmax over the last axis of `logits` and the negative log-likelihood, in one pass.
    `targets` holds an integer class for each row. A row whose class is `ignore_index` has
    loss and gradient 0; any other class out of range raises `DataError`.

    Each output may be None. `loss` is a single element, the mean over the rows that count or
    0 if none does, and `row_losses` has one per row, both in any float dtype.
    `probabilities` or `gradient`, which is that of `loss`, may replace the logits in place.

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
    """The gradient of `sum(row_gradients * row_losses)` of `ops.cross_entropy`. `row_gradients`
    has one value per row, in any float dtype. In place.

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
    """`out = relevance / stab(z)` for floats of one shape, where `stab(z)` is `z + eps` for `z
    >= 0` and `z - eps` otherwise; 0 if that is 0. With a gate, an element is exactly 0
    unless `gating`, which is like `z`, has that sign; without one `gating` is None. In
    place.

    In all `ops.lrp_*` functions relevance, given or returned, may be f32 beside half
    activations.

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
    """Takes the relevance of the outputs of `ops.linear`, before any activation, to `x`. `bias`
    may be None.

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
    """The same for `ops.conv2d`. The padding gets no relevance and counts in no sum.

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
    """`out = summand * relevance / stab(sum)`: the share of one term of a sum. In place.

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
    """For a product of two activations, by default of their elements: each factor gets its
    terms times `relevance / stab(2 * product)`. Either output may be None.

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
    """`out = x * (relevance - y * sum(relevance))` along an axis, where `y` is the
    `ops.softmax` of `x`; 0 where `y` is 0. In place.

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
    """Takes the relevance of the outputs of `ops.pool2d` to `x`: all to the winner of a
    maximum, and by the epsilon rule for an average.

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
    """Quantizes a matrix of floats into `blocks`, a contiguous vector of u8 with the length
    that `c.lib.px_quantized_bytes` gives. Its layout is the library's own, and is not to be
    stored. The work is done on the CPU, and gives the same blocks everywhere. A value that
    is not finite, or whose scale is too large for an f16, raises `DataError`.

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
    """Writes the values of `ops.quantize`'s `blocks` to `out`, a matrix of f32, f16 or bf16 in
    their shape.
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
    """Computes `out = x weight' + bias` for a weight of (outputs, inputs) in `ops.quantize`'s
    `blocks`. `x` is (rows, inputs) of f32, f16 or bf16. `out` is (rows, outputs) and `bias`
    None or (outputs), each of the dtype of `x` or of f32. On the CPU each 32 inputs, or for
    Q8_0 and Q6_K each 16, are rounded to 8 bits relative to their largest. A GPU may round
    both factors to tf32, or to the half type of `x`.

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
    device: Device | None = None,
) -> Tensor:
    """Computes the gradient of `ops.quantized_linear`'s input, `dx = dy weight`. Both have one
    dtype, to which the weight is rounded.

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
            call.tensor(dx),
        )
    )
    return dx


def philox_fill(
    seed: int, stage: int, item: int, first: int, *, out: Operand, device: Device | None = None
) -> None:
    """Fills a u64 tensor, in row-major order, with draws `first`, `first + 1` and so on of the
    Philox stream (seed, stage, item). They are the same bits on every device. The library's
    own randomness takes the stages from 2^31 up.
    """
    call = Call(device, out)
    check(lib.px_philox_fill(call.device.c, seed, stage, item, first, call.tensor(out)))


def random_uniform(
    seed: int, stage: int, item: int, first: int, *, out: Operand, device: Device | None = None
) -> None:
    """Fills floats from [0, 1), with one draw of `ops.philox_fill` each: as many of its top
    bits as the dtype's significand holds (53, 24, 11 or 8), as a fraction.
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
    """Fills floats with `mean + deviation * sqrt(-2 ln u) * cos(2 pi v)`, with one draw each:
    `u` and `v` are `(word + 0.5) / 2^32` for its high and its low word.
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
    """Multiplies floats by 0 where the high word of their draw is below `rate * 2^32`, and the
    rest by `1 / (1 - rate)`. The same call on a gradient is the backward pass. In place.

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
    """Writes each cell's cheapest cost to any target, exactly. `pass_` and `target` are u8 of
    (layers, height, width), where anything but 0 is set; `via_pass` is u8 of (height,
    width), or None for no vias; `out` is i32 of the shape of `pass_`.

    A move between two passable cells of a layer costs `step` to the four neighbours, and
    `diag` to the four diagonal ones, past blocked corners too. Where `via_pass` is set, a
    passable cell is `via` away from the same place on every other layer. A target is 0 even
    if it is blocked, but only a via leads to it then. No cost may be negative.

    If `out` is given, the result is the number of the solver's passes. It depends on the
    device, and on a GPU may differ from run to run; the field does not. It waits for the
    device.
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
    """The squared or Huber error between each row's target and its value of the action taken,
    times the row's weight; `weights` may be None for ones.

    Here and in the other losses of agents, `q` or `logits` is f32, f16 or bf16 with the
    actions along its last axis. `actions` has an integer for each row, and one out of range
    raises `DataError`. Other operands with a number for each row have any float dtype. Each
    output may be None. `loss` is a single element: the mean of `row_losses`, or 0 without
    rows. `gradient` is that of `loss`, and may replace `q` or `logits` in place.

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
    """`out = rewards + gamma * q_eval[argmax q_select]` for each row of the next states'
    values, or only the reward where `done` is not 0. That is double DQN when the online
    network selects and the target network evaluates. `q_select` is like `q_eval`, or None to
    stand for it. `done` has any dtype, or is None; set it where an episode terminated, not
    where a time limit cut it. `gamma` is from 0 to 1. Shapes and dtypes are as for
    `ops.dqn_loss`, and `out` may replace the rewards in place.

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
    """`-log p(action) * return` for each row, where `p` is the softmax of its logits. A logit
    of -inf masks an action that was not taken. `entropies` gets each row's. See
    `ops.dqn_loss` for the rest.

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
    """`-min(ratio * advantage, clip(ratio) * advantage)` for each row, where the ratio is
    `exp(log p(action) - old_log_probability)`. `clipped` is bool, and true where the second
    term is the smaller, so that only the entropy has a gradient. A ratio exactly on a bound
    has half of its gradient, as in PyTorch 2.16. See `ops.policy_gradient_loss` for the
    rest.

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
    """Generalized advantages, for tensors of one shape in which time runs along `axis`:

        error[t] = rewards[t] + gamma * next_values[t] - values[t]
        advantages[t] = error[t] + gamma * lambda * advantages[t + 1]
        returns[t] = advantages[t] + values[t]

    `next_values[t]` is the value of the state that step `t` led to, before any reset. Where
    `terminated` is not 0, it drops out, and so does `advantages[t + 1]`. Where `truncated`
    is not 0, and at the last step, only the latter does. `gamma` and `lambda_` are from 0 to
    1.

    `rewards` is f32, f16 or bf16, the two flags have any dtype, and the others any float
    dtype. All but the rewards may be None, and an input is then zeros: without values, a
    `lambda_` of 1 gives the discounted returns.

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
    """`destination = tau * source + (1 - tau) * destination`, for floats of one shape and `tau`
    from 0 to 1. Elements that are equal stay exactly so, and a `tau` of 1 never reads the
    destination. Small steps are lost in a destination of a half type, so keep it in f32, or
    use `Model.polyak_blend`.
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
    """Draws an action from the softmax of each row of `logits`, which is f32, f16 or bf16. Row
    `i` takes the f32 that `ops.random_uniform` makes of draw `first + i`, and the first
    action at which the cumulative probability exceeds it. An action whose logit is -inf is
    never drawn; a row with no other, or with NaN or +inf, raises `DataError`. `actions` has
    an integer for each row. `log_probabilities`, which may be None, gets theirs in any float
    dtype.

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
    """`actions = tanh(mean + exp(log_std) * noise)`, for f32, f16 or bf16 of one shape. Fill
    `noise` with `ops.random_normal`, or pass None for zeros. `log_probabilities` gets the
    log-density of each row of the last axis, in any float dtype; it includes the slope of
    tanh, and stays finite where an action has rounded to 1. Either output may be None.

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
    """The gradients of `ops.tanh_gaussian` at the same noise, from those of its outputs, of
    which either may be None for zeros. Each result may be None.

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
    """A connective, for f32, f16 or bf16 of one shape. `b` is None for "not". Values outside 0
    to 1 go through the formulas unchecked. In place.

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
    """The gradients of `ops.logic`. Each may be None, and works in place.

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
    """Takes the relevance of `ops.logic`'s result to its operands, by the rule of the norm and
    with the stabilizer of `ops.lrp_stabilized_divide`. Relevance may be f32 beside half
    operands. Each output may be None, and works in place.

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
    """The quantifier `mean(x^p)^(1/p)` over an axis that is not empty, for f32, f16 or bf16.
    `p` is any number but 0: a large one approaches the maximum ("there is"), and a very
    negative one the minimum ("for all"). No power overflows or vanishes on the way. A
    negative element makes its line NaN. `out` drops the axis or keeps it as 1.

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
    """The gradient of `ops.power_mean`. Where the mean is 0, it is the limit as the line's
    zeros grow together. An element of 0 in any other line has an infinite one if `p` is
    between 0 and 1.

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
    """Shares the relevance of each mean in proportion to `x^p`; that of a mean of 0 goes evenly
    to the line's zeros. None is lost. Relevance may be f32 beside a half `x`.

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
    """Runs a custom op's forward pass, after the checks that every op gets."""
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
    """Writes a PNG with a map for each sample. `relevance` is finite floats of (batch,
    channels, height, width), or of its last three or two axes, and is summed over the
    channels. `images` is None or the same with 1 or 3 channels of any dtype; each is
    stretched from black to white. The file is replaced atomically. It synchronizes.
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
    """Writes an HTML page that needs no other file. `tokens` are their texts in UTF-8, which
    are shown as text whatever they hold, and `relevance` is finite floats of (tokens) or (1,
    tokens). The file is replaced atomically. It synchronizes.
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
    """Loads an NPY file, or an IDX file that may be gzipped, with a `name` of None; or an entry
    of a safetensors file, whose `name` may be None if it is the only one. The content tells
    the format. The tensor is contiguous, and has the file's dtype, but i32 for 16-bit
    integers and i64 for unsigned 32-bit ones.
    """
    call = Call(device)
    result = ffi.new("px_tensor *")
    check(lib.px_tensor_load(call.device.c, file_path(path), text(name), result))
    return adopt(result, call.device)


def tensor_map(path: FilePath, name: str | None = None, *, device: Device | None = None) -> Tensor:
    """Like `ops.tensor_load`, but maps the file instead of reading it, so it may be larger than
    memory. The tensor is read-only, and in host memory; a fit takes it on any device. It is
    an entry of safetensors, or with a `name` of None also a little-endian NPY of one of the
    library's dtypes, strided if in Fortran order. Until the buffer is freed nothing may
    write to the file; shortening it ends the process.
    """
    call = Call(device)
    result = ffi.new("px_tensor *")
    check(lib.px_tensor_map(call.device.c, file_path(path), text(name), result))
    return adopt(result, call.device)


def tensor_save(tensor: Operand, path: FilePath, *, device: Device | None = None) -> None:
    """Writes a tensor of any strides as NPY, which lacks bf16 and f8e4m3. Whatever happens, the
    path then holds its old content or all of the new.
    """
    call = Call(device, tensor)
    check(lib.px_tensor_save(call.tensor(tensor), file_path(path)))


def picture_load(path: FilePath, *, device: Device | None = None) -> Tensor:
    """Decodes a PNG, JPEG, WebP or BMP of up to 2^26 pixels into u8 of (height, width, 3): red,
    green and blue. Grey is repeated, and the picture is turned upright as its EXIF
    orientation says. Transparency and colour profiles are ignored.
    """
    call = Call(device)
    result = ffi.new("px_tensor *")
    check(lib.px_picture_load(call.device.c, file_path(path), result))
    return adopt(result, call.device)
