"""The shapes and dtypes of the outputs that ops allocate.

Operands of a wrong rank still give some shape here, so that the op reports what is wrong with them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pulsatrix._convert import constant, name_of, new_options
from pulsatrix._node import FLOATS
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import ArgumentError, ShapeError
from pulsatrix.types import Dtype, PoolOp, Quantization, ReduceOp

if TYPE_CHECKING:
    from pulsatrix._tensor import Tensor

# A multiple of the block of every quantized format.
_BLOCK = 256


class Like(NamedTuple):
    shape: tuple[int, ...]
    dtype: Dtype


def size(x: Tensor, axis: int) -> int:
    return x.shape[axis] if -x.ndim <= axis < x.ndim else 1


def same(x: Tensor | None, typed: Tensor | None = None) -> Like | None:
    """Here and below, the result has the dtype of `typed` if there is one."""
    return None if x is None else Like(x.shape, _dtype(x, typed))


def along(x: Tensor, axis: int, typed: Tensor | None = None) -> Like:
    return Like((size(x, axis),), _dtype(x, typed))


def state(x: Tensor, weight_hh: Tensor, typed: Tensor | None) -> Like:
    return Like((size(x, 0), size(weight_hh, -1)), _dtype(x, typed))


def _dtype(x: Tensor, typed: Tensor | None) -> Dtype:
    return x.dtype if typed is None else typed.dtype


def resized(x: Tensor, axis: int, extent: int) -> Like:
    shape = (extent if axis in (at, at - x.ndim) else own for at, own in enumerate(x.shape))
    return Like(tuple(shape), x.dtype)


def without(x: Tensor, axis: int) -> Like:
    shape = (own for at, own in enumerate(x.shape) if axis not in (at, at - x.ndim))
    return Like(tuple(shape), x.dtype)


def transposed(x: Tensor, first_axis: int, second_axis: int) -> Like:
    return Like(x.transpose(first_axis, second_axis).shape, x.dtype)


def projected(x: Tensor, outputs: int) -> Like:
    return Like(resized(x, -1, outputs).shape, "f32" if x.dtype == "f8e4m3" else x.dtype)


def top(x: Tensor, k: int, axis: int, dtype: Dtype) -> Like:
    return Like(resized(x, axis, max(0, min(k, size(x, axis)))).shape, dtype)


def loss_of(prediction: Tensor) -> Like:
    return Like((), "f64" if prediction.dtype == "f64" else "f32")


def broadcast(dtype: Dtype, *operands: Tensor) -> Like:
    return Like(broadcast_shape(*(each.shape for each in operands)), dtype)


def broadcast_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise ShapeError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def reduced(op: ReduceOp, x: Tensor, axis: int) -> Like:
    """As in NumPy, integers are summed and multiplied in 64 bits, and their mean is f64."""
    dtype = x.dtype
    if op in ("argmin", "argmax"):
        dtype = "i64"
    elif op == "mean" and dtype not in FLOATS:
        dtype = "f64"
    elif op in ("sum", "prod") and dtype not in (*FLOATS, "u64"):
        dtype = "i64"
    return Like(() if axis == lib.PX_ALL_AXES else without(x, axis).shape, dtype)


def convolved(x: Tensor, weight: Tensor, window: Mapping[str, Any]) -> Like:
    options = new_options("px_window_options", window)
    options.kernel = size(weight, 2), size(weight, 3)
    return Like((size(x, 0), size(weight, 0), *_positions(x, options)), x.dtype)


def patches(x: Tensor, window: Mapping[str, Any]) -> Like:
    options = new_options("px_window_options", window)
    down, across = _positions(x, options)
    taps = max(options.kernel[0], 0) * max(options.kernel[1], 0)
    return Like((size(x, 0), size(x, 1) * taps, down * across), x.dtype)


def pooled(op: PoolOp, x: Tensor, window: Mapping[str, Any], flags: int) -> Like:
    options = new_options("px_window_options", window)
    options.stride = [options.stride[axis] or options.kernel[axis] for axis in range(2)]
    rounds_up = bool(flags & lib.PX_POOLING_ROUND_UP)
    positions = [1, 1] if op == "global_average" else _positions(x, options, rounds_up)
    return Like((size(x, 0), size(x, 1), *positions), x.dtype)


def _positions(x: Tensor, window: Any, rounds_up: bool = False) -> list[int]:
    counts = []
    for axis in range(2):
        extent, padding = size(x, 2 + axis), window.padding[axis]
        stride = max(window.stride[axis], 1)
        span = extent + 2 * padding - window.dilation[axis] * (window.kernel[axis] - 1) - 1
        last = (span + (stride - 1) * rounds_up) // stride
        # Rounding up adds no window that would start in the padding.
        last -= rounds_up and last * stride >= extent + padding
        counts.append(max(last + 1, 0))
    return counts


def quantized(quantization: Quantization, x: Tensor) -> Like:
    return Like((_bytes(quantization, size(x, 0), size(x, 1)),), "u8")


def block_rows(bias: Tensor | None) -> int:
    """The blocks are padded to whole groups of rows."""
    if bias is None:
        raise ArgumentError("cannot infer the number of outputs: give `bias` or `out`")
    return bias.size


def block_columns(quantization: Quantization, blocks: Tensor, rows: int) -> int:
    return blocks.size * _BLOCK // max(_bytes(quantization, rows, _BLOCK), 1)


def _bytes(quantization: Quantization, rows: int, columns: int) -> int:
    out = ffi.new("size_t *")
    check(lib.px_quantized_bytes(constant("px_quantization", quantization), rows, columns, out))
    return int(out[0])


def model_input(model: Any) -> Like:
    out = ffi.new("px_tensor *")
    check(lib.px_model_input_shape(model, 0, out))
    is_double = name_of("px_dtype", out.dtype) == "f64"
    return Like(tuple(out.shape[0 : out.rank]), "f64" if is_double else "f32")
