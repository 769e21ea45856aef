"""The operators of tensors. They broadcast and promote dtypes as NumPy does."""

from __future__ import annotations

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from pulsatrix import _indexing, _tensor
from pulsatrix._arrays import NUMPY_DTYPES
from pulsatrix._convert import constant, scalar
from pulsatrix._node import FLOATS
from pulsatrix._results import broadcast_shape
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import DtypeError, OverlapError, ShapeError
from pulsatrix.types import CompareOp, Dtype, Operand, UnaryOp

Method: TypeAlias = Callable[["_tensor.Tensor", Operand], "_tensor.Tensor"]
# A Python number takes the dtype of the tensor beside it, if that is of its kind or a higher one.
Term: TypeAlias = "_tensor.Tensor | float"

# The library's op for each operator, by the kind of the dtype. NumPy computes the others.
_ON_INTEGERS = {"add": "add", "sub": "sub", "mul": "mul"}
_ON_FLOATS = _ON_INTEGERS | {"truediv": "div", "pow": "pow"}
_ON_BOOL = {"add": "max", "or": "max", "mul": "min", "and": "min"}
_NAMES: dict[Any, Any] = {own: name for name, own in NUMPY_DTYPES.items()}
_NAMES[np.dtype(np.int16)] = "i32"


def operators(name: str) -> tuple[Method, Method, Method]:
    """The methods for `tensor op other`, `other op tensor` and `tensor op= other`."""
    return (
        _method(lambda tensor, other: _apply(name, tensor, other)),
        _method(lambda tensor, other: _apply(name, other, tensor)),
        _method(lambda tensor, other: _apply(name, tensor, other, tensor)),
    )


def comparison(op: CompareOp) -> Method:
    return _method(lambda tensor, other: _compare(op, tensor, other))


def _method(compute: Callable[[_tensor.Tensor, Term], _tensor.Tensor]) -> Method:
    def method(self: _tensor.Tensor, other: Any) -> Any:
        if isinstance(other, int | float) and not isinstance(other, np.generic):
            return compute(self, other)
        if isinstance(other, list | tuple | np.generic) or hasattr(other, "__dlpack__"):
            return compute(self, _tensor.operand(other, self.device))
        return NotImplemented

    return method


def unary(op: UnaryOp, x: _tensor.Tensor) -> _tensor.Tensor:
    out = _tensor.Tensor.zeros(x.shape, x.dtype, device=x.device)
    check(lib.px_unary(x.device.c, constant("px_unary_op", op), x.c, out.c))
    return out


def invert(x: _tensor.Tensor) -> _tensor.Tensor:
    if x.dtype == "bool":
        return _compare("eq", x, False)
    if x.dtype not in NUMPY_DTYPES or x.dtype in FLOATS:
        raise DtypeError(f"~ takes bool or integers, not {x.dtype}")
    return _apply("sub", -1 if x.dtype[0] == "i" else int(np.iinfo(NUMPY_DTYPES[x.dtype]).max), x)


def _compare(op: CompareOp, a: _tensor.Tensor, b: Term) -> _tensor.Tensor:
    dtype = _promoted(a, b)
    if isinstance(b, int) and not _fits(b, dtype):
        # Every element is on the same side of it.
        a, b, dtype = _tensor.Tensor.zeros(a.shape, "i8", device=a.device), 1 if b > 0 else -1, "i8"
    shape = broadcast_shape(a.shape, _shape(b))
    if isinstance(b, _tensor.Tensor) and dtype == "f64" and {a.dtype, b.dtype}.isdisjoint(FLOATS):
        # No dtype holds both u64 and a signed integer, and f64 would round them.
        exact = getattr(operator, op)(_tensor.on_host(a), _tensor.on_host(b))
        return _tensor.Tensor(exact, device=a.device)
    x, y = _cast(a, dtype, a), _cast(b, dtype, a)
    out = _tensor.Tensor.zeros(shape, "bool", device=a.device)
    check(lib.px_compare(a.device.c, constant("px_compare_op", op), x.c, y.c, out.c))
    return out


def _apply(name: str, a: Term, b: Term, into: _tensor.Tensor | None = None) -> _tensor.Tensor:
    dtype = _promoted(a, b)
    if name == "truediv" and dtype not in FLOATS:
        dtype = "f64"
    elif name in ("floordiv", "mod", "pow") and dtype == "bool":
        dtype = "i8"
    if into is None:
        return _compute(name, a, b, dtype)
    if _kind(dtype) > _kind(into.dtype):
        raise DtypeError(f"the result is {dtype}, which cannot be stored in place in {into.dtype}")
    if name != "matmul" and dtype == into.dtype and _kernel(name, dtype):
        _check_shape(broadcast_shape(_shape(a), _shape(b)), into)
        with suppress(OverlapError):
            return _compute(name, a, b, dtype, into)
    result = _compute(name, a, b, dtype)
    _check_shape(result.shape, into)
    _indexing.assign(into, result)
    return into


def _check_shape(shape: tuple[int, ...], into: _tensor.Tensor) -> None:
    if shape != into.shape:
        raise ShapeError(f"the result has shape {shape}, expected {into.shape} to store in place")


def _compute(
    name: str, a: Any, b: Any, dtype: Dtype, out: _tensor.Tensor | None = None
) -> _tensor.Tensor:
    """At least one of the operands is a tensor."""
    if name in ("add", "mul") and not isinstance(a, _tensor.Tensor):
        a, b = b, a
    tensor = a if isinstance(a, _tensor.Tensor) else b
    device, x = tensor.device, _cast(a, dtype, tensor)
    if name == "matmul":
        return _matmul(x, _cast(b, dtype, tensor))
    shape = broadcast_shape(x.shape, _shape(b))
    if not (kernel := _kernel(name, dtype)):
        return _with_numpy(name, x, _cast(b, dtype, tensor))
    op = constant("px_binary_op", kernel)
    out = _tensor.Tensor.zeros(shape, dtype, device=device) if out is None else out
    if dtype in FLOATS and not isinstance(b, _tensor.Tensor):
        check(lib.px_binary_scalar(device.c, op, x.c, scalar(float(b)), out.c))
    else:
        y = _cast(b, dtype, tensor)
        check(lib.px_binary(device.c, op, x.c, y.c, out.c))
    return out


def _kernel(name: str, dtype: Dtype) -> str | None:
    ops = _ON_FLOATS if dtype in FLOATS else _ON_BOOL if dtype == "bool" else _ON_INTEGERS
    return ops.get(name)


def _with_numpy(name: str, x: _tensor.Tensor, y: _tensor.Tensor) -> _tensor.Tensor:
    try:
        result = getattr(operator, f"__{name}__")(_tensor.on_host(x), _tensor.on_host(y))
    except TypeError:
        raise DtypeError(f"the operator {name!r} does not take {x.dtype}") from None
    return _tensor.Tensor(result, x.dtype, device=x.device)


def _matmul(a: _tensor.Tensor, b: _tensor.Tensor) -> _tensor.Tensor:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    if a.dtype == "bool":
        return _with_numpy("matmul", a, b)
    # A vector is a row on the left and a column on the right, and the result lacks that axis.
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = broadcast_shape(left.shape[:-2], right.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    out = _tensor.Tensor.zeros((*batch, *rows, *columns), a.dtype, device=a.device)
    matrices, blas = out.reshape(*batch, left.shape[-2], right.shape[-1]), ffi.new("px_blas **")
    check(lib.px_blas_create(a.device.c, ffi.NULL, blas))
    with ffi.gc(blas[0], lib.px_blas_free) as handle:
        check(lib.px_blas_gemm(handle, 1, left.c, right.c, 0, matrices.c))
    return out


def _promoted(*terms: Term) -> Dtype:
    """bf16 is promoted as f16 is, and the two together give f32."""
    dtypes = {term.dtype for term in terms if isinstance(term, _tensor.Tensor)}
    if "f8e4m3" in dtypes:
        raise DtypeError("f8e4m3 is only for storage: cast it first, as with Tensor(x, 'f32')")
    numbers = (term for term in terms if not isinstance(term, _tensor.Tensor))
    known = (NUMPY_DTYPES.get(dtype, np.float16) for dtype in dtypes)
    name: Dtype = _NAMES[np.result_type(*known, *map(_plain, numbers))]
    if name == "f16" and "bf16" in dtypes:
        return "f32" if "f16" in dtypes else "bf16"
    return name


def _plain(number: float) -> float:
    """NumPy treats a subclass of int or float, such as an enum, as 64 bits wide."""
    return False if isinstance(number, bool) else 0 if isinstance(number, int) else 0.0


def _cast(term: Term, dtype: Dtype, beside: _tensor.Tensor) -> _tensor.Tensor:
    if isinstance(term, _tensor.Tensor):
        return term if term.dtype == dtype else _tensor.Tensor(term, dtype)
    if not _fits(term, dtype):
        raise OverflowError(f"{term} is outside the range of {dtype}")
    out = _tensor.Tensor.zeros((), dtype, device=beside.device)
    check(lib.px_fill(out.device.c, scalar(float(term) if dtype in FLOATS else term), out.c))
    return out


def _fits(number: float, dtype: Dtype) -> bool:
    if dtype in FLOATS or dtype == "bool":
        return True
    limits = np.iinfo(NUMPY_DTYPES[dtype])
    return limits.min <= number <= limits.max


def _kind(dtype: Dtype) -> int:
    """A result can be stored in a dtype of its own kind or of a higher one."""
    return 3 if dtype in FLOATS else "bui".index(dtype[0])


def _shape(term: Term) -> tuple[int, ...]:
    return term.shape if isinstance(term, _tensor.Tensor) else ()
