# Generated from include/pulsatrix.h; `make header` renews it.
"""The functions on tensors. Outputs are arguments, as in C, and None stands for NULL.

Without `device`, a call runs on that of its first Tensor, or else on the CPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from pulsatrix._call import Call, require_output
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
    """px_copy. Copies between tensors of one shape on any two devices, in order on both, and
    casts between any dtypes. A float becomes an integer by truncating and saturating, with
    NaN as 0; an integer wraps into a narrower one; anything but 0 is true. In place between
    dtypes of one size.
    """
    call = Call(device, src, dst)
    check(lib.px_copy(call.tensor(src), call.tensor(dst)))


def fill(value: float, *, out: Operand, device: Device | None = None) -> None:
    """px_fill. Sets every element, of any dtype."""
    call = Call(device, out)
    check(lib.px_fill(call.device.c, scalar(value), call.tensor(out)))


def transpose(
    x: Operand | None,
    first_axis: int,
    second_axis: int,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_transpose. Copies `x`, of any dtype, with two axes exchanged. px_view_transpose does
    it without a copy.
    """
    call = Call(device, x, out)
    check(
        lib.px_transpose(call.device.c, call.tensor(x), first_axis, second_axis, call.tensor(out))
    )


def unary(op: UnaryOp, x: Operand, *, out: Operand, device: Device | None = None) -> None:
    """px_unary. `out = op(x)`. In place."""
    call = Call(device, x, out)
    check(
        lib.px_unary(call.device.c, constant("px_unary_op", op), call.tensor(x), call.tensor(out))
    )


def unary_backward(
    op: UnaryOp,
    x: Operand | None = None,
    y: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> None:
    """px_unary_backward. `dx = dy * op'(x)` on floats. `y`, the forward output, may stand in
    for a NULL `x` with sqrt, exp, relu, sigmoid and tanh; identity and neg need neither. In
    place.
    """
    call = Call(device, x, y, dy, dx)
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


def binary(
    op: BinaryOp, a: Operand, b: Operand, *, out: Operand, device: Device | None = None
) -> None:
    """px_binary. `out = a op b`. The inputs broadcast as in NumPy, to the shape of `out`. In
    place.
    """
    call = Call(device, a, b, out)
    check(
        lib.px_binary(
            call.device.c,
            constant("px_binary_op", op),
            call.tensor(a),
            call.tensor(b),
            call.tensor(out),
        )
    )


def binary_scalar(
    op: BinaryOp, a: Operand, b: float, *, out: Operand, device: Device | None = None
) -> None:
    """px_binary_scalar. `out = a op b` for a scalar `b`, which half types take in f32. In
    place.
    """
    call = Call(device, a, out)
    check(
        lib.px_binary_scalar(
            call.device.c, constant("px_binary_op", op), call.tensor(a), scalar(b), call.tensor(out)
        )
    )


def compare(
    op: CompareOp, a: Operand, b: Operand, *, out: Operand, device: Device | None = None
) -> None:
    """px_compare. `out = a op b` for inputs of any one dtype, which broadcast, into a bool
    `out`.
    """
    call = Call(device, a, b, out)
    check(
        lib.px_compare(
            call.device.c,
            constant("px_compare_op", op),
            call.tensor(a),
            call.tensor(b),
            call.tensor(out),
        )
    )


def where(
    condition: Operand, a: Operand, b: Operand, *, out: Operand, device: Device | None = None
) -> None:
    """px_where. Takes each element from `a` where the bool `condition` is true, and from `b`
    elsewhere. `a`, `b` and `out` have one dtype, and the three inputs broadcast to the shape
    of `out`. In place.
    """
    call = Call(device, condition, a, b, out)
    check(
        lib.px_where(
            call.device.c, call.tensor(condition), call.tensor(a), call.tensor(b), call.tensor(out)
        )
    )


def reduce(
    op: ReduceOp, x: Operand, axis: int, *, out: Operand, device: Device | None = None
) -> None:
    """px_reduce. Reduces an axis of `x`, of any dtype. `out` drops the axis or keeps it as 1;
    with PX_ALL_AXES it is any single element.

    The arg ops write i64 and pick the first NaN, or else the first of a tie. Sum, prod and
    mean are computed in the dtype of `out`, which may be wider than that of `x`: i32, i64,
    f32 or f64, and for bool must be. An empty sum is 0 and an empty product 1; the others
    refuse an empty axis.
    """
    call = Call(device, x, out)
    check(
        lib.px_reduce(
            call.device.c, constant("px_reduce_op", op), call.tensor(x), axis, call.tensor(out)
        )
    )


def top_k(
    x: Operand | None,
    k: int,
    axis: int,
    values: Operand | None = None,
    indices: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_top_k. The `k` largest floats along an axis, largest first. NaN ranks highest, and
    ties go to the first index. `values` has the dtype of `x` and `indices` i64; both have
    its shape with `k` along the axis, and either may be NULL.
    """
    require_output(values=values, indices=indices)
    call = Call(device, x, values, indices)
    check(
        lib.px_top_k(
            call.device.c, call.tensor(x), k, axis, call.tensor(values), call.tensor(indices)
        )
    )


def gather_rows(
    table: Operand, indices: Operand, *, out: Operand, device: Device | None = None
) -> None:
    """px_gather_rows. `out[i...] = table[indices[i...]]`: picks positions of the first axis of
    `table`, of any dtype. `indices` is an integer tensor, and `out` has its shape followed
    by the rest of the table's. An index that is negative or too large is PX_ERROR_DATA.
    """
    call = Call(device, table, indices, out)
    check(
        lib.px_gather_rows(
            call.device.c, call.tensor(table), call.tensor(indices), call.tensor(out)
        )
    )


def scatter_add_rows(
    rows: Operand | None,
    indices: Operand | None = None,
    table: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_scatter_add_rows. `table[indices[i...]] += rows[i...]`, for floats: the gradient of
    px_gather_rows, with its shapes and its errors. Rows with the same index are summed in a
    fixed order. `table` may be f32 beside half `rows`.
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
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_encoder. `out[b, t] = token_table[tokens[b, t]] + position_table[positions[b, t]]`.
    `tokens` are integers of shape (batch, length) or (length), and `out` has a last axis of
    channels besides. The tables are (rows, channels), of `out`'s float dtype, or both f32
    beside a half `out`. `positions` are integers that broadcast to `tokens`, or NULL for 0,
    1, 2...; `position_table` may be NULL. An id or position out of range is PX_ERROR_DATA.
    """
    call = Call(device, tokens, positions, token_table, position_table, out)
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
    """px_encoder_backward. The gradients of px_encoder's tables, summed in a fixed order. Each
    may be NULL, or f32 beside a half `dy`. PX_OVERWRITE sets the rows that were not used to
    0.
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
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_resample. Resizes or filters the floats `x` along one axis, by two tables of
    (positions, taps): position `o` of `out` is the sum over `t` of `weights[o, t]` times
    position `indices[o, t]` of `x`. `indices` is i64, and an index that is out of range,
    such as -1, ends its position's taps. `weights` is f64 for an `x` of f64, and otherwise
    f32. `out` has the dtype of `x` or of `weights`. The gradient is the same call with the
    tables of the transposed map. px_model_resize makes such tables by itself.
    """
    call = Call(device, x, indices, weights, out)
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


def linear(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    x_scale: Operand | None = None,
    weight_scale: Operand | None = None,
    preactivation: Operand | None = None,
    *,
    out: Operand,
    activation: UnaryOp = "identity",
    device: Device | None = None,
) -> None:
    """px_linear. `out = activation(x weight' + bias)` in one pass, for floats: `x` is (...,
    inputs), `weight` (outputs, inputs), `bias` (outputs) and `out` (..., outputs). `bias`
    may be NULL, or f32 beside a half `x`. `preactivation`, unless NULL, gets the
    activation's input.

    `weight` may be f8e4m3, beside an `x` of f32, f16, bf16 or f8e4m3 too; in the last case
    `out` has any of the other three. A factor of f8e4m3 stands for its values times its
    scale, a single f32. The scales are NULL for 1, and for every other dtype.
    """
    call = Call(device, x, weight, bias, x_scale, weight_scale, out, preactivation)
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
) -> None:
    """px_linear_backward. The gradients of px_linear. `preactivation` and `y`, its two outputs,
    are needed as `x` and `y` are in px_unary_backward. Each output may be NULL, and
    `dweight` and `dbias` may be f32 beside a half `x`. An activation takes a temporary the
    size of `dy`.
    """
    call = Call(device, x, weight, preactivation, y, dy, dx, dweight, dbias)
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


def softmax(x: Operand, axis: int, *, out: Operand, device: Device | None = None) -> None:
    """px_softmax. The softmax of floats along an axis. A row of only -inf gives zeros. In
    place.
    """
    call = Call(device, x, out)
    check(lib.px_softmax(call.device.c, call.tensor(x), axis, call.tensor(out)))


def softmax_backward(
    y: Operand | None,
    axis: int,
    dy: Operand | None = None,
    dx: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> None:
    """px_softmax_backward. `dx = y * (dy - sum(y * dy))` along an axis, where `y` is the output
    of px_softmax. In place.
    """
    call = Call(device, y, dy, dx)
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


def logsumexp(x: Operand | None, axis: int, *, out: Operand, device: Device | None = None) -> None:
    """px_logsumexp. `ln(sum(exp(x)))` along an axis of floats, without overflow; -inf for an
    empty axis. `out` drops the axis or keeps it as 1, and may be f32 beside a half `x`. Its
    gradient is px_softmax of `x`.
    """
    call = Call(device, x, out)
    check(lib.px_logsumexp(call.device.c, call.tensor(x), axis, call.tensor(out)))


def layer_norm(
    x: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_layer_norm. `out = (x - mean) * rstd * weight + bias` over the last axis of floats,
    where `rstd = 1 / sqrt(variance + eps)`. In place.

    `weight` and `bias` are vectors as long as that axis, and may be f32 beside a half `x`.
    `mean` and `rstd` get one value per row, in any float dtype. Each of these four may be
    NULL.
    """
    call = Call(device, x, weight, bias, out, mean, rstd)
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
) -> None:
    """px_layer_norm_backward. The gradients of px_layer_norm, from the `mean` and `rstd` that
    it wrote. `weight` and each output may be NULL. `dweight` and `dbias` may be f32 beside a
    half `x`. `dx` works in place.
    """
    call = Call(device, x, weight, mean, rstd, dy, dx, dweight, dbias)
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


def rms_norm(
    x: Operand | None,
    weight: Operand | None,
    eps: float,
    rstd: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_rms_norm. `out = x * rstd * weight` over the last axis, where `rstd = 1 /
    sqrt(mean(x^2) + eps)`. The operands are as in px_layer_norm.
    """
    call = Call(device, x, weight, out, rstd)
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
) -> None:
    """px_rms_norm_backward. The gradients of px_rms_norm, with operands as in
    px_layer_norm_backward.
    """
    call = Call(device, x, weight, rstd, dy, dx, dweight)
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
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_add_layer_norm. `sum = x + residual`, and px_layer_norm of `sum`, in one pass and with
    the bits of two. `sum` and `out` may each replace either input. Backward is
    px_layer_norm_backward on `sum`, accumulating into the gradient of `sum`, which is then
    that of both inputs.
    """
    call = Call(device, x, residual, weight, bias, sum, out, mean, rstd)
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


def add_rms_norm(
    x: Operand | None,
    residual: Operand | None,
    weight: Operand | None,
    eps: float,
    sum: Operand | None = None,
    rstd: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_add_rms_norm. The same for px_rms_norm."""
    call = Call(device, x, residual, weight, sum, out, rstd)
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


def swiglu(gate: Operand, up: Operand, *, out: Operand, device: Device | None = None) -> None:
    """px_swiglu. `out = silu(gate) * up`, for floats of one shape, such as the two halves of a
    projection. In place.
    """
    call = Call(device, gate, up, out)
    check(lib.px_swiglu(call.device.c, call.tensor(gate), call.tensor(up), call.tensor(out)))


def swiglu_backward(
    gate: Operand | None,
    up: Operand | None = None,
    dy: Operand | None = None,
    dgate: Operand | None = None,
    dup: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> None:
    """px_swiglu_backward. The gradients of px_swiglu. Each may be NULL, and works in place."""
    call = Call(device, gate, up, dy, dgate, dup)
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


def rope(
    x: Operand | None,
    positions: Operand | None = None,
    *,
    out: Operand,
    flags: int = 0,
    device: Device | None = None,
    **options: Unpack[RopeOptions],
) -> None:
    """px_rope. Rotary position embedding: turns each pair `(a, b)` to `(a cos - b sin, a sin +
    b cos)`, by its position times its frequency. `x` and `out` are floats of (batch, length,
    heads, channels), with up to 256 channels. `positions` are integers that broadcast to
    (batch, length), or NULL for 0, 1, 2... `flags` is 0 or PX_ROPE_INVERSE. In place.
    """
    call = Call(device, x, positions, out)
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


def attention(
    q: Operand | None,
    k: Operand | None = None,
    v: Operand | None = None,
    key_mask: Operand | None = None,
    lse: Operand | None = None,
    weights: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
    **options: Unpack[AttentionOptions],
) -> None:
    """px_attention. `out = softmax(scale * q k') v` for each head, in memory that is linear in
    the length.

    `q` and `out` are floats of (batch, queries, heads, channels), with up to 256 channels;
    `k` and `v` are (batch, keys, key heads, channels). The heads are a multiple of the key
    heads, and neighbouring heads share one. Other layouts are views: for a packed
    projection, reshape it to (batch, length, heads + 2 * key heads, channels) and slice that
    axis.

    `key_mask` is NULL, or bool or integers of (batch, keys), where 0 hides a key. What the
    masks hide has no effect, even if it is NaN, and a query that sees no key gives 0.

    `lse`, which the backward pass needs, is NULL or f32 (f64 for f64) of (batch, heads,
    queries): the log-sum-exp of each query's scores. `weights` is NULL or (batch, heads,
    queries, keys), of `q`'s dtype or f32 beside a half one: the softmax after dropout.
    """
    call = Call(device, q, k, v, key_mask, out, lse, weights)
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
) -> None:
    """px_attention_backward. The gradients of px_attention, from the same inputs and options,
    its output `y` and its `lse`. Each may be NULL, and they may be slices of one packed
    tensor.
    """
    call = Call(device, q, k, v, key_mask, y, lse, dy, dq, dk, dv)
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


def conv2d(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    *,
    out: Operand,
    groups: int = 1,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> None:
    """px_conv2d. Convolves as PyTorch does, with zeros as padding. `x` is floats of (batch,
    channels, height, width), `weight` (outputs, channels / groups, kernel height, kernel
    width), and `out` (batch, outputs, and the window's positions). `bias` is (outputs), and
    may be NULL, or f32 beside a half `x`. Any strides serve; images whose channels lie
    together, viewed by transposing, are the fastest.
    """
    call = Call(device, x, weight, bias, out)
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


def conv2d_fused(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    scale: Operand | None = None,
    residual: Operand | None = None,
    *,
    out: Operand,
    groups: int = 1,
    activation: UnaryOp = "identity",
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> None:
    """px_conv2d_fused. px_conv2d and more in one pass: `out = activation(scale * convolution +
    bias + residual)`. `scale` is like `bias`, and `residual` like `out`, which may replace
    it. Each of the three may be NULL.
    """
    call = Call(device, x, weight, bias, scale, residual, out)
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
) -> None:
    """px_conv2d_backward. The gradients of px_conv2d. Each may be NULL, and `dweight` and
    `dbias` may be f32 beside a half `x`.
    """
    call = Call(device, x, weight, dy, dx, dweight, dbias)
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


def im2col(
    x: Operand | None,
    columns: Operand | None = None,
    *,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> None:
    """px_im2col. Copies the patches of float images into `columns` of (batch, channels * kernel
    height * kernel width, positions down * positions across), as PyTorch's unfold does.
    px_conv2d does not need it.
    """
    call = Call(device, x, columns)
    check(
        lib.px_im2col(
            call.device.c,
            call.tensor(x),
            call.options("px_window_options", window),
            call.tensor(columns),
        )
    )


def col2im_add(
    columns: Operand | None,
    x: Operand | None = None,
    *,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> None:
    """px_col2im_add. The adjoint of px_im2col: adds each element of `columns` to the element of
    `x` that it stands for.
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
    out: Operand,
    flags: int = 0,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> None:
    """px_pool2d. Pools each channel of floats of (batch, channels, height, width). Windows may
    overlap, and their padding is less than their kernel. `flags` are PX_POOLING_ flags.
    """
    call = Call(device, x, out)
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
) -> None:
    """px_pool2d_backward. The gradient of px_pool2d. Only PX_POOL_MAX needs `x`, in which it
    finds the winners again.
    """
    call = Call(device, x, dy, dx)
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
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_batch_norm. `out = (x - mean) * rstd * weight + bias` for each channel of floats of
    (batch, channels), with up to two further axes, where `rstd = 1 / sqrt(variance + eps)`.
    In place.

    With `training` 0 the statistics are the running ones. With 1 they are the batch's, and
    the running ones, unless NULL, move by `momentum` of the way to its mean and unbiased
    variance; a channel where those are not finite keeps its own. All other operands are
    (channels), and may be f32 beside a half `x`. `weight` and `bias` may be NULL, and so may
    `mean` and `rstd`, which the backward pass needs.
    """
    call = Call(device, x, weight, bias, running_mean, running_variance, out, mean, rstd)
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
) -> None:
    """px_batch_norm_backward. The gradients of px_batch_norm, from the `mean` and `rstd` that
    it wrote with the same `training`. `weight` and each output may be NULL. `dx` works in
    place.
    """
    call = Call(device, x, weight, mean, rstd, dy, dx, dweight, dbias)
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


def group_norm(
    x: Operand | None,
    groups: int,
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    mean: Operand | None = None,
    rstd: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_group_norm. Like px_batch_norm, with the statistics of each sample's `groups` groups
    of neighbouring channels. `mean` and `rstd` are (batch, groups).
    """
    call = Call(device, x, weight, bias, out, mean, rstd)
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
) -> None:
    """px_group_norm_backward. The gradients of px_group_norm, with operands as in
    px_batch_norm_backward.
    """
    call = Call(device, x, weight, mean, rstd, dy, dx, dweight, dbias)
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


def rnn_cell(
    activation: UnaryOp,
    input_gates: Operand,
    hidden_gates: Operand,
    next_h: Operand,
    *,
    device: Device | None = None,
) -> None:
    """px_rnn_cell. One step of an RNN: `next_h = activation(input_gates + hidden_gates)`, with
    PX_UNARY_TANH or PX_UNARY_RELU.

    For all cells, `input_gates` is `x weight_ih' + bias_ih` and `hidden_gates` is `h
    weight_hh' + bias_hh`: floats of (batch, gates * hidden). States are (batch, hidden).
    They, and all gradients and relevance, have the gates' dtype, or f32 beside a half one.
    """
    call = Call(device, input_gates, hidden_gates, next_h)
    check(
        lib.px_rnn_cell(
            call.device.c,
            constant("px_unary_op", activation),
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(next_h),
        )
    )


def rnn_cell_backward(
    activation: UnaryOp,
    input_gates: Operand | None = None,
    hidden_gates: Operand | None = None,
    dnext_h: Operand | None = None,
    dgates: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> None:
    """px_rnn_cell_backward. The gradient of px_rnn_cell, which is the same for both of its
    inputs.
    """
    call = Call(device, input_gates, hidden_gates, dnext_h, dgates)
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


def lstm_cell(
    input_gates: Operand | None,
    hidden_gates: Operand | None = None,
    c: Operand | None = None,
    next_h: Operand | None = None,
    next_c: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_lstm_cell. One step of an LSTM. The sum of both inputs holds the gates i, f, g and o,
    in that order: `next_c = sigmoid(f) c + sigmoid(i) tanh(g)` and `next_h = sigmoid(o)
    tanh(next_c)`. `next_c` may be `c`. See px_rnn_cell for shapes and dtypes.
    """
    call = Call(device, input_gates, hidden_gates, c, next_h, next_c)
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
) -> None:
    """px_lstm_cell_backward. The gradients of px_lstm_cell; `dgates` is that of both
    `input_gates` and `hidden_gates`. `dnext_h` and `dnext_c` may be NULL for zeros, and each
    output may be NULL.
    """
    call = Call(device, input_gates, hidden_gates, c, dnext_h, dnext_c, dgates, dc)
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
) -> None:
    """px_lstm_cell_lrp. The relevance of px_lstm_cell. The gates i, f and o are constants, tanh
    passes relevance on, and each sum splits by the epsilon rule. `r_input` and `r_hidden`,
    of (batch, hidden), get that of g's two terms. `r_next_h` and `r_next_c` may be NULL for
    zeros, and each output may be NULL.
    """
    call = Call(device, input_gates, hidden_gates, c, r_next_h, r_next_c, r_input, r_hidden, r_c)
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


def gru_cell(
    input_gates: Operand | None,
    hidden_gates: Operand | None = None,
    h: Operand | None = None,
    next_h: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_gru_cell. One step of a GRU. Each input holds its terms of the gates r, z and n, in
    that order. With r and z the sigmoids of their sums and `n = tanh(input n + r * hidden
    n)`, `next_h = (1 - z) n + z h`. It may be `h`. See px_rnn_cell for shapes and dtypes.
    """
    call = Call(device, input_gates, hidden_gates, h, next_h)
    check(
        lib.px_gru_cell(
            call.device.c,
            call.tensor(input_gates),
            call.tensor(hidden_gates),
            call.tensor(h),
            call.tensor(next_h),
        )
    )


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
) -> None:
    """px_gru_cell_backward. The gradients of px_gru_cell. `dh` leaves out what reaches `h`
    through `hidden_gates`. Each output may be NULL.
    """
    call = Call(device, input_gates, hidden_gates, h, dnext_h, dinput_gates, dhidden_gates, dh)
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
) -> None:
    """px_gru_cell_lrp. The relevance of px_gru_cell, by the rule of px_lstm_cell_lrp: r and z
    are constants, and `r_input` and `r_hidden` get that of n's two terms. Each output may be
    NULL.
    """
    call = Call(device, input_gates, hidden_gates, h, r_next_h, r_input, r_hidden, r_h)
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
) -> None:
    """px_recurrent_forward. Runs a cell over sequences, as one layer and direction of PyTorch's
    RNN, LSTM or GRU does.

    `x` is floats of (batch, length, inputs), and `y` (batch, length, hidden) gets each
    step's h. `weight_ih` is (gates * hidden, inputs), `weight_hh` (gates * hidden, hidden),
    and the biases (gates * hidden). `h0` and `c0` are the initial state and `hn` and `cn`
    get the final one, in place if wanted: each (batch, hidden). Only an LSTM has a c. Biases
    and states have the dtype of `x`, or f32 beside a half one, in which the state is carried
    either way. All but `x` and the weights may be NULL, which for an input means zeros.

    `lengths` is NULL or integers of (batch). Steps past a sample's length leave its state
    alone, and their `y` is 0. A length that is negative or past the tensor is PX_ERROR_DATA.
    With `reverse` 1, each sample runs from its own last step to its first.

    `saved`, which the other passes need, is f32 (f64 for f64) of (batch, length, n *
    hidden), where n is 2 for an RNN, 6 for an LSTM and 5 for a GRU.
    """
    call = Call(
        device, x, lengths, weight_ih, weight_hh, bias_ih, bias_hh, h0, c0, y, hn, cn, saved
    )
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
) -> None:
    """px_recurrent_backward. The gradients of px_recurrent_forward, from the same inputs and
    what it saved. `dy`, `dhn` and `dcn` may be NULL for zeros, and each output may be NULL.
    Each has the dtype of `x`, or f32 beside a half one. Past a sample's length `dy` is not
    read and `dx` is 0, but for `dweight_ih`, `x` must be finite there.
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
) -> None:
    """px_recurrent_lrp. The relevance of px_recurrent_forward (Arras et al. 2017): gates are
    constants, activations pass relevance on, and each sum splits by the epsilon rule, in
    which the biases keep their share. The operands are as in px_recurrent_backward.
    """
    call = Call(device, x, lengths, weight_ih, weight_hh, saved, r_y, r_hn, r_cn, r_x, r_h0, r_c0)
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
) -> None:
    """px_retnet_forward. RetNet's retention: for each head, `S[t] = decay S[t-1] + k[t]' v[t]`
    and `y[t] = q[t] S[t]`. Time and memory are linear in the length, and a step has no
    effect on earlier ones, even if it is NaN.

    `q` and `k` are floats of (batch, length, heads, key channels), with up to 64 heads; `v`
    and `y` are (batch, length, heads, value channels). `decays` is host memory with a value
    from 0 to 1 for each head, or with none for `1 - 2^(-5 - head)`. `initial_state` is NULL
    for zeros, and `final_state` is NULL or may equal it. Both are (batch, heads, key
    channels, value channels), of `q`'s dtype or f32 beside a half one.
    """
    call = Call(device, q, k, v, initial_state, y, final_state)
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
) -> None:
    """px_retnet_backward. The gradients of px_retnet_forward, from the same inputs.
    `dfinal_state` may be NULL for zeros, and each output may be NULL. All have the dtype of
    `q`, or f32 beside a half one.
    """
    call = Call(device, q, k, v, initial_state, dy, dfinal_state, dq, dk, dv, dinitial_state)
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
) -> None:
    """px_retnet_lrp. The relevance of px_retnet_forward, from the same inputs and its output
    `y`. The readout takes the bilinear rule, `r_y / stab(2 y)`, and each score's share goes
    half to its query and half to its key. The initial state is a constant. Each output may
    be NULL, and relevance has the dtype of `q`, or f32 beside a half one.
    """
    call = Call(device, q, k, v, initial_state, y, r_y, r_q, r_k, r_v)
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


def retnet_scores(
    q: Operand | None,
    k: Operand | None = None,
    scores: Operand | None = None,
    *,
    decays: Sequence[float] = (),
    device: Device | None = None,
) -> None:
    """px_retnet_scores. The first half of px_retnet_forward's parallel form, to look at.
    `scores` is (batch, heads, length, length), of `q`'s dtype or f32 beside a half one:
    `decay^(t - s) q[t].k[s]` in row t and column s up to t, and 0 after it.
    """
    call = Call(device, q, k, scores)
    check(
        lib.px_retnet_scores(
            call.device.c, call.tensor(q), call.tensor(k), *call.reals(decays), call.tensor(scores)
        )
    )


def retnet_readout(
    scores: Operand, v: Operand, y: Operand, *, device: Device | None = None
) -> None:
    """px_retnet_readout. The second half: `y = scores v` for each head, all of one dtype."""
    call = Call(device, scores, v, y)
    check(lib.px_retnet_readout(call.device.c, call.tensor(scores), call.tensor(v), call.tensor(y)))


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
) -> None:
    """px_mamba_forward. Mamba's selective scan. With `delta = softplus(z)`, for each channel:
    `h[t] = exp(delta[t] a) h[t-1] + delta[t] b[t] x[t]` and `y[t] = c[t].h[t] + d x[t]`.

    `x`, `z` and `y` are (batch, length, channels), and `b` and `c` (batch, length, states)
    with 1 to 256 states, all f32, f16 or bf16. `a` is (channels, states) and `d` (channels)
    or NULL; they may be f32 beside a half `x`. A positive element of `a` is a PX_ERROR_DATA.

    The states are f32 of (batch, channels, states). As in every scan, `initial_state` is
    NULL for zeros, which stand for an empty past, and `final_state` is NULL or may equal it.
    A sequence that is fed in pieces gives the same bits as when it is fed whole.
    """
    call = Call(device, x, z, a, b, c, d, initial_state, y, final_state)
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
) -> None:
    """px_mamba_backward. The gradients of px_mamba_forward, each like its operand; `da` and
    `dd` may be f32 beside a half `x`. Each output may be NULL. `dfinal_state` is NULL, or
    the `dinitial_state` of the piece that follows. The states are computed again, so the
    forward pass need not have run.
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
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_mamba_lrp. The relevance of `x`, from that of the `y` which px_mamba_forward wrote.
    `delta`, `a`, `b` and `c` count as constants (MambaLRP, Jafari et al. 2024), so `y` is a
    sum of terms in `x`, and each gets its value times `relevance / stab(y)`. What an initial
    state added to `y` keeps its share. `relevance` and `out` are like `x`, or f32 beside a
    half one. `eps` is at least 0.
    """
    call = Call(device, x, z, a, b, c, d, y, relevance, out)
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


def causal_conv1d(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    initial_state: Operand | None = None,
    y: Operand | None = None,
    final_state: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_causal_conv1d. Filters each channel on its own: `y[t] = bias + sum(weight[j] x[t -
    (kernel - 1) + j])`.

    `x` and `y` are (batch, length, channels) in f32, f16 or bf16. `weight` is (channels,
    kernel) with 1 to 256 taps, and `bias` (channels) or NULL; they may be f32 beside a half
    `x`. The states are f32 of (batch, kernel - 1, channels), the latest steps of the input,
    and work as in px_mamba_forward.
    """
    call = Call(device, x, weight, bias, initial_state, y, final_state)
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
) -> None:
    """px_causal_conv1d_backward. The gradients of px_causal_conv1d, with operands as in
    px_mamba_backward.
    """
    call = Call(
        device, x, weight, initial_state, dy, dfinal_state, dx, dweight, dbias, dinitial_state
    )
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


def rwkv_token_shift(
    x: Operand | None,
    mu: Operand | None = None,
    initial_state: Operand | None = None,
    y: Operand | None = None,
    final_state: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_rwkv_token_shift. RWKV's token shift: `y[m, :, t] = mu[m] x[t] + (1 - mu[m]) x[t-1]`
    for each mix `m`, such as those of r, k and v.

    `x` is (batch, length, channels) and `y` (mixes, batch, length, channels), in f32, f16 or
    bf16. `mu` is (mixes, channels) with at least one mix, and may be f32 beside a half `x`.
    The states are f32 of (batch, 1, channels), the latest step of the input, and work as in
    px_mamba_forward.
    """
    call = Call(device, x, mu, initial_state, y, final_state)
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
) -> None:
    """px_rwkv_token_shift_backward. The gradients of px_rwkv_token_shift, with operands as in
    px_mamba_backward. `dx` is the sum over the mixes.
    """
    call = Call(device, x, mu, initial_state, dy, dfinal_state, dx, dmu, dinitial_state)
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


def rwkv_token_shift_lrp(
    x: Operand | None,
    mu: Operand | None,
    y: Operand | None,
    relevance: Operand | None,
    eps: float,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_rwkv_token_shift_lrp. The relevance of `x` by the epsilon rule, summed over the mixes,
    from that of the `y` which px_rwkv_token_shift wrote. The rest is as in px_mamba_lrp.
    """
    call = Call(device, x, mu, y, relevance, out)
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
) -> None:
    """px_rwkv_forward. The time mixing of RWKV-4: `y[t] = sigmoid(r[t]) (a + e^(u + k[t]) v[t])
    / (b + e^(u + k[t]))`, and then `a = e^-w a + e^k[t] v[t]` and `b = e^-w b + e^k[t]`. No
    exponential overflows.

    `r`, `k`, `v` and `y` are (batch, length, channels) in f32, f16 or bf16; without `r`
    there is no gate. `w` and `u` are (channels), and may be f32 beside a half `k`. A
    negative element of `w` is a PX_ERROR_DATA.

    The states are f32 of (batch, 3, channels), and work as in px_mamba_forward. Their rows
    are `a e^-p`, `b e^-p` and a running maximum `p`. Where `b` is 0, nothing has been seen.
    """
    call = Call(device, r, k, v, w, u, initial_state, y, final_state)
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
) -> None:
    """px_rwkv_backward. The gradients of px_rwkv_forward, with operands as in
    px_mamba_backward; `dr` needs `r`. The gradient of a state is (batch, 2, channels): that
    of its first two rows, with `p` held constant.
    """
    call = Call(
        device, r, k, v, w, u, initial_state, dy, dfinal_state, dr, dk, dv, dw, du, dinitial_state
    )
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
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_rwkv_lrp. The relevance of `v`, which gets all of it, from that of the `y` which
    px_rwkv_forward wrote for the same operands. The rest is as in px_mamba_lrp.
    """
    call = Call(device, r, k, v, w, u, initial_state, y, relevance, out)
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


def mse_loss(
    prediction: Operand | None,
    target: Operand | None = None,
    loss: Operand | None = None,
    gradient: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_mse_loss. Half the sum of `(prediction - target)^2`, divided by the extent of the
    first axis; 0 if that is empty. This is not PyTorch's default, the mean over all
    elements: it is that times half the number of elements in a sample. `loss` is a single
    element of any float dtype. `gradient`, with respect to the prediction, may replace it in
    place. Either output may be NULL.
    """
    require_output(loss=loss, gradient=gradient)
    call = Call(device, prediction, target, loss, gradient)
    check(
        lib.px_mse_loss(
            call.device.c,
            call.tensor(prediction),
            call.tensor(target),
            call.tensor(loss),
            call.tensor(gradient),
        )
    )


def bce_with_logits(
    prediction: Operand | None,
    target: Operand | None = None,
    loss: Operand | None = None,
    gradient: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_bce_with_logits. The binary cross entropy of `sigmoid(prediction)` against
    probabilities in `target`, as a mean over all elements. The outputs are those of
    px_mse_loss.
    """
    require_output(loss=loss, gradient=gradient)
    call = Call(device, prediction, target, loss, gradient)
    check(
        lib.px_bce_with_logits(
            call.device.c,
            call.tensor(prediction),
            call.tensor(target),
            call.tensor(loss),
            call.tensor(gradient),
        )
    )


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
) -> None:
    """px_cross_entropy. Softmax over the last axis of `logits` and the negative log-likelihood,
    in one pass. `targets` holds an integer class for each row. A row whose class is
    `ignore_index` has loss and gradient 0; any other class out of range is PX_ERROR_DATA.

    Each output may be NULL. `loss` is a single element, the mean over the rows that count or
    0 if none does, and `row_losses` has one per row, both in any float dtype.
    `probabilities` or `gradient`, which is that of `loss`, may replace the logits in place.
    """
    require_output(loss=loss, row_losses=row_losses, probabilities=probabilities, gradient=gradient)
    call = Call(device, logits, targets, loss, row_losses, probabilities, gradient)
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


def cross_entropy_backward(
    logits: Operand | None,
    targets: Operand | None,
    ignore_index: int,
    row_gradients: Operand | None = None,
    dlogits: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> None:
    """px_cross_entropy_backward. The gradient of `sum(row_gradients * row_losses)` of
    px_cross_entropy. `row_gradients` has one value per row, in any float dtype. In place.
    """
    call = Call(device, logits, targets, row_gradients, dlogits)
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


def lrp_stabilized_divide(
    relevance: Operand | None,
    z: Operand | None,
    eps: float,
    gate: LrpGate,
    gating: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_lrp_stabilized_divide. `out = relevance / stab(z)` for floats of one shape, where
    `stab(z)` is `z + eps` for `z >= 0` and `z - eps` otherwise; 0 if that is 0. With a gate,
    an element is exactly 0 unless `gating`, which is like `z`, has that sign; without one
    `gating` is NULL. In place.

    In all px_lrp_ functions relevance, given or returned, may be f32 beside half
    activations.
    """
    call = Call(device, relevance, z, gating, out)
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


def lrp_linear(
    x: Operand | None,
    weight: Operand | None = None,
    bias: Operand | None = None,
    relevance: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
    **options: Unpack[LrpOptions],
) -> None:
    """px_lrp_linear. Takes the relevance of the outputs of px_linear, before any activation, to
    `x`. `bias` may be NULL.
    """
    call = Call(device, x, weight, bias, relevance, out)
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


def lrp_conv2d(
    x: Operand | None,
    weight: Operand | None,
    bias: Operand | None,
    window: WindowOptions,
    relevance: Operand | None = None,
    *,
    out: Operand,
    groups: int = 1,
    device: Device | None = None,
    **options: Unpack[LrpOptions],
) -> None:
    """px_lrp_conv2d. The same for px_conv2d. The padding gets no relevance and counts in no
    sum.
    """
    call = Call(device, x, weight, bias, relevance, out)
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


def lrp_residual(
    summand: Operand,
    sum: Operand,
    relevance: Operand,
    eps: float,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_lrp_residual. `out = summand * relevance / stab(sum)`: the share of one term of a sum.
    In place.
    """
    call = Call(device, summand, sum, relevance, out)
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
) -> None:
    """px_lrp_bilinear. For a product of two activations, by default of their elements: each
    factor gets its terms times `relevance / stab(2 * product)`. Either output may be NULL.
    """
    call = Call(device, a, b, relevance, out_a, out_b)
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


def lrp_softmax(
    x: Operand | None,
    y: Operand | None,
    axis: int,
    relevance: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_lrp_softmax. `out = x * (relevance - y * sum(relevance))` along an axis, where `y` is
    the px_softmax of `x`; 0 where `y` is 0. In place.
    """
    call = Call(device, x, y, relevance, out)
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


def lrp_pool2d(
    op: PoolOp,
    x: Operand | None,
    relevance: Operand | None,
    eps: float,
    *,
    out: Operand,
    flags: int = 0,
    device: Device | None = None,
    **window: Unpack[WindowOptions],
) -> None:
    """px_lrp_pool2d. Takes the relevance of the outputs of px_pool2d to `x`: all to the winner
    of a maximum, and by the epsilon rule for an average.
    """
    call = Call(device, x, relevance, out)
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


def quantize(
    quantization: Quantization,
    x: Operand | None = None,
    blocks: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_quantize. Quantizes a matrix of floats into `blocks`, a contiguous vector of u8 with
    the length that px_quantized_bytes gives. Its layout is the library's own, and is not to
    be stored. The work is done on the CPU, and gives the same blocks everywhere. A value
    that is not finite, or whose scale is too large for an f16, is PX_ERROR_DATA.
    """
    call = Call(device, x, blocks)
    check(
        lib.px_quantize(
            call.device.c,
            constant("px_quantization", quantization),
            call.tensor(x),
            call.tensor(blocks),
        )
    )


def dequantize(
    quantization: Quantization,
    blocks: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_dequantize. Writes the values of px_quantize's `blocks` to `out`, a matrix of f32, f16
    or bf16 in their shape.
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
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_quantized_linear. Computes `out = x weight' + bias` for a weight of (outputs, inputs)
    in px_quantize's `blocks`. `x` is (rows, inputs) of f32, f16 or bf16. `out` is (rows,
    outputs) and `bias` NULL or (outputs), each of the dtype of `x` or of f32. On the CPU
    each 32 inputs, or for Q8_0 and Q6_K each 16, are rounded to 8 bits relative to their
    largest. A GPU may round both factors to tf32, or to the half type of `x`.
    """
    call = Call(device, x, blocks, bias, out)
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


def quantized_linear_backward(
    quantization: Quantization,
    blocks: Operand | None = None,
    dy: Operand | None = None,
    dx: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_quantized_linear_backward. Computes the gradient of px_quantized_linear's input, `dx =
    dy weight`. Both have one dtype, to which the weight is rounded.
    """
    call = Call(device, blocks, dy, dx)
    check(
        lib.px_quantized_linear_backward(
            call.device.c,
            constant("px_quantization", quantization),
            call.tensor(blocks),
            call.tensor(dy),
            call.tensor(dx),
        )
    )


def philox_fill(
    seed: int, stage: int, item: int, first: int, *, out: Operand, device: Device | None = None
) -> None:
    """px_philox_fill. Fills a u64 tensor, in row-major order, with draws `first`, `first + 1`
    and so on of the Philox stream (seed, stage, item). They are the same bits on every
    device. The library's own randomness takes the stages from 2^31 up.
    """
    call = Call(device, out)
    check(lib.px_philox_fill(call.device.c, seed, stage, item, first, call.tensor(out)))


def random_uniform(
    seed: int, stage: int, item: int, first: int, *, out: Operand, device: Device | None = None
) -> None:
    """px_random_uniform. Fills floats from [0, 1), with one draw of px_philox_fill each: as
    many of its top bits as the dtype's significand holds (53, 24, 11 or 8), as a fraction.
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
    """px_random_normal. Fills floats with `mean + deviation * sqrt(-2 ln u) * cos(2 pi v)`,
    with one draw each: `u` and `v` are `(word + 0.5) / 2^32` for its high and its low word.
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
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_dropout. Multiplies floats by 0 where the high word of their draw is below `rate *
    2^32`, and the rest by `1 / (1 - rate)`. The same call on a gradient is the backward
    pass. In place.
    """
    call = Call(device, x, out)
    check(
        lib.px_dropout(
            call.device.c, seed, stage, item, first, call.tensor(x), rate, call.tensor(out)
        )
    )


def field_solve(
    pass_: Operand | None,
    via_pass: Operand | None,
    target: Operand | None,
    step: int,
    diag: int,
    via: int,
    *,
    out: Operand,
    device: Device | None = None,
) -> int:
    """px_field_solve. Writes each cell's cheapest cost to any target, exactly. `pass` and
    `target` are u8 of (layers, height, width), where anything but 0 is set; `via_pass` is u8
    of (height, width), or NULL for no vias; `out` is i32 of the shape of `pass`.

    A move between two passable cells of a layer costs `step` to the four neighbours, and
    `diag` to the four diagonal ones, past blocked corners too. Where `via_pass` is set, a
    passable cell is `via` away from the same place on every other layer. A target is 0 even
    if it is blocked, but only a via leads to it then. No cost may be negative.

    `rounds`, which may be NULL, gets the number of the solver's passes. It depends on the
    device, and on a GPU may differ from run to run; the field does not. It waits for the
    device.
    """
    call = Call(device, pass_, via_pass, target, out)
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
    return int(result[0])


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
) -> None:
    """px_dqn_loss. The squared or Huber error between each row's target and its value of the
    action taken, times the row's weight; `weights` may be NULL for ones.

    Here and in the other losses of agents, `q` or `logits` is f32, f16 or bf16 with the
    actions along its last axis. `actions` has an integer for each row, and one out of range
    is PX_ERROR_DATA. Other operands with a number for each row have any float dtype. Each
    output may be NULL. `loss` is a single element: the mean of `row_losses`, or 0 without
    rows. `gradient` is that of `loss`, and may replace `q` or `logits` in place.
    """
    require_output(loss=loss, row_losses=row_losses, gradient=gradient)
    call = Call(device, q, actions, targets, weights, loss, row_losses, gradient)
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


def dqn_target(
    rewards: Operand | None,
    done: Operand | None,
    q_select: Operand | None,
    q_eval: Operand | None,
    gamma: float,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_dqn_target. `out = rewards + gamma * q_eval[argmax q_select]` for each row of the next
    states' values, or only the reward where `done` is not 0. That is double DQN when the
    online network selects and the target network evaluates. `q_select` is like `q_eval`, or
    NULL to stand for it. `done` has any dtype, or is NULL; set it where an episode
    terminated, not where a time limit cut it. `gamma` is from 0 to 1. Shapes and dtypes are
    as for px_dqn_loss, and `out` may replace the rewards in place.
    """
    call = Call(device, rewards, done, q_select, q_eval, out)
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
) -> None:
    """px_policy_gradient_loss. `-log p(action) * return` for each row, where `p` is the softmax
    of its logits. A logit of -inf masks an action that was not taken. `entropies` gets each
    row's. See px_dqn_loss for the rest.
    """
    require_output(loss=loss, row_losses=row_losses, entropies=entropies, gradient=gradient)
    call = Call(device, logits, actions, returns, loss, row_losses, entropies, gradient)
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
) -> None:
    """px_ppo_loss. `-min(ratio * advantage, clip(ratio) * advantage)` for each row, where the
    ratio is `exp(log p(action) - old_log_probability)`. `clipped` is bool, and true where
    the second term is the smaller, so that only the entropy has a gradient. A ratio exactly
    on a bound has half of its gradient, as in PyTorch 2.16. See px_policy_gradient_loss for
    the rest.
    """
    require_output(
        loss=loss,
        row_losses=row_losses,
        entropies=entropies,
        ratios=ratios,
        clipped=clipped,
        gradient=gradient,
    )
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
) -> None:
    """px_gae. Generalized advantages, for tensors of one shape in which time runs along `axis`:

        error[t] = rewards[t] + gamma * next_values[t] - values[t]
        advantages[t] = error[t] + gamma * lambda * advantages[t + 1]
        returns[t] = advantages[t] + values[t]

    `next_values[t]` is the value of the state that step `t` led to, before any reset. Where
    `terminated` is not 0, it drops out, and so does `advantages[t + 1]`. Where `truncated`
    is not 0, and at the last step, only the latter does. `gamma` and `lambda` are from 0 to
    1.

    `rewards` is f32, f16 or bf16, the two flags have any dtype, and the others any float
    dtype. All but the rewards may be NULL, and an input is then zeros: without values, a
    `lambda` of 1 gives the discounted returns.
    """
    require_output(advantages=advantages, returns=returns)
    call = Call(device, rewards, values, next_values, terminated, truncated, advantages, returns)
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


def polyak_blend(
    source: Operand | None,
    tau: float,
    destination: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_polyak_blend. `destination = tau * source + (1 - tau) * destination`, for floats of
    one shape and `tau` from 0 to 1. Elements that are equal stay exactly so, and a `tau` of
    1 never reads the destination. Small steps are lost in a destination of a half type, so
    keep it in f32, or use px_model_polyak_blend.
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
) -> None:
    """px_sample_categorical. Draws an action from the softmax of each row of `logits`, which is
    f32, f16 or bf16. Row `i` takes the f32 that px_random_uniform makes of draw `first + i`,
    and the first action at which the cumulative probability exceeds it. An action whose
    logit is -inf is never drawn; a row with no other, or with NaN or +inf, is PX_ERROR_DATA.
    `actions` has an integer for each row. `log_probabilities`, which may be NULL, gets
    theirs in any float dtype.
    """
    require_output(actions=actions, log_probabilities=log_probabilities)
    call = Call(device, logits, actions, log_probabilities)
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


def tanh_gaussian(
    mean: Operand | None,
    log_std: Operand | None = None,
    noise: Operand | None = None,
    actions: Operand | None = None,
    log_probabilities: Operand | None = None,
    *,
    device: Device | None = None,
) -> None:
    """px_tanh_gaussian. `actions = tanh(mean + exp(log_std) * noise)`, for f32, f16 or bf16 of
    one shape. Fill `noise` with px_random_normal, or pass NULL for zeros.
    `log_probabilities` gets the log-density of each row of the last axis, in any float
    dtype; it includes the slope of tanh, and stays finite where an action has rounded to 1.
    Either output may be NULL.
    """
    require_output(actions=actions, log_probabilities=log_probabilities)
    call = Call(device, mean, log_std, noise, actions, log_probabilities)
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
) -> None:
    """px_tanh_gaussian_backward. The gradients of px_tanh_gaussian at the same noise, from
    those of its outputs, of which either may be NULL for zeros. Each result may be NULL.
    """
    call = Call(device, mean, log_std, noise, dactions, dlog_probabilities, dmean, dlog_std)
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


def logic(
    op: LogicOp,
    norm: TNorm,
    a: Operand | None = None,
    b: Operand | None = None,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_logic. A connective, for f32, f16 or bf16 of one shape. `b` is NULL for PX_LOGIC_NOT.
    Values outside 0 to 1 go through the formulas unchecked. In place.
    """
    call = Call(device, a, b, out)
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
) -> None:
    """px_logic_backward. The gradients of px_logic. Each may be NULL, and works in place."""
    call = Call(device, a, b, dy, da, db)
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
) -> None:
    """px_logic_lrp. Takes the relevance of px_logic's result to its operands, by the rule of
    the norm and with the stabilizer of px_lrp_stabilized_divide. Relevance may be f32 beside
    half operands. Each output may be NULL, and works in place.
    """
    call = Call(device, a, b, relevance, out_a, out_b)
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


def power_mean(
    x: Operand, axis: int, p: float, *, out: Operand, device: Device | None = None
) -> None:
    """px_power_mean. The quantifier `mean(x^p)^(1/p)` over an axis that is not empty, for f32,
    f16 or bf16. `p` is any number but 0: a large one approaches the maximum ("there is"),
    and a very negative one the minimum ("for all"). No power overflows or vanishes on the
    way. A negative element makes its line NaN. `out` drops the axis or keeps it as 1.
    """
    call = Call(device, x, out)
    check(lib.px_power_mean(call.device.c, call.tensor(x), axis, p, call.tensor(out)))


def power_mean_backward(
    x: Operand | None,
    axis: int,
    p: float,
    dy: Operand | None = None,
    dx: Operand | None = None,
    *,
    mode: WriteMode = "overwrite",
    device: Device | None = None,
) -> None:
    """px_power_mean_backward. The gradient of px_power_mean. Where the mean is 0, it is the
    limit as the line's zeros grow together. An element of 0 in any other line has an
    infinite one if `p` is between 0 and 1.
    """
    call = Call(device, x, dy, dx)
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


def power_mean_lrp(
    x: Operand,
    axis: int,
    p: float,
    relevance: Operand,
    *,
    out: Operand,
    device: Device | None = None,
) -> None:
    """px_power_mean_lrp. Shares the relevance of each mean in proportion to `x^p`; that of a
    mean of 0 goes evenly to the line's zeros. None is lost. Relevance may be f32 beside a
    half `x`.
    """
    call = Call(device, x, relevance, out)
    check(
        lib.px_power_mean_lrp(
            call.device.c, call.tensor(x), axis, p, call.tensor(relevance), call.tensor(out)
        )
    )


def op_call(
    name: str, inputs: Operands, outputs: Operands, *, device: Device | None = None
) -> None:
    """px_op_call. Runs a custom op's forward pass, after the checks that every op gets."""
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
    """px_heatmap_write. Writes a PNG with a map for each sample. `relevance` is finite floats
    of (batch, channels, height, width), or of its last three or two axes, and is summed over
    the channels. `images` is NULL or the same with 1 or 3 channels of any dtype; each is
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
    """px_token_heatmap_write. Writes an HTML page that needs no other file. `tokens` are their
    texts in UTF-8, which are shown as text whatever they hold, and `relevance` is finite
    floats of (token_count) or (1, token_count). The file is replaced atomically. It
    synchronizes.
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
    """px_tensor_load. Loads an NPY file, or an IDX file that may be gzipped, with a NULL
    `name`; or an entry of a safetensors file, whose `name` may be NULL if it is the only
    one. The content tells the format. The tensor is contiguous, and has the file's dtype,
    but i32 for 16-bit integers and i64 for unsigned 32-bit ones.
    """
    call = Call(device)
    result = ffi.new("px_tensor *")
    check(lib.px_tensor_load(call.device.c, file_path(path), text(name), result))
    return adopt(result, call.device)


def tensor_map(path: FilePath, name: str | None = None, *, device: Device | None = None) -> Tensor:
    """px_tensor_map. Like px_tensor_load, but maps the file instead of reading it, so it may be
    larger than memory. The tensor is read-only, and of PX_MEMORY_HOST; a fit takes it on any
    device. It is an entry of safetensors, or with a NULL `name` also a little-endian NPY of
    one of the library's dtypes, strided if in Fortran order. Until the buffer is freed
    nothing may write to the file; shortening it ends the process.
    """
    call = Call(device)
    result = ffi.new("px_tensor *")
    check(lib.px_tensor_map(call.device.c, file_path(path), text(name), result))
    return adopt(result, call.device)


def tensor_save(tensor: Operand, path: FilePath, *, device: Device | None = None) -> None:
    """px_tensor_save. Writes a tensor of any strides as NPY, which lacks bf16 and f8e4m3.
    Whatever happens, the path then holds its old content or all of the new.
    """
    call = Call(device, tensor)
    check(lib.px_tensor_save(call.tensor(tensor), file_path(path)))


def picture_load(path: FilePath, *, device: Device | None = None) -> Tensor:
    """px_picture_load. Decodes a PNG or JPEG of up to 2^26 pixels into u8 of (height, width,
    3): red, green and blue. Grey is repeated, and the picture is turned upright as its EXIF
    orientation says. Transparency and colour profiles are ignored.
    """
    call = Call(device)
    result = ffi.new("px_tensor *")
    check(lib.px_picture_load(call.device.c, file_path(path), result))
    return adopt(result, call.device)
