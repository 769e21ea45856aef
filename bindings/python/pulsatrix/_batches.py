"""The data of a fit that a function gives a batch at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pulsatrix._arrays import NUMPY_DTYPES
from pulsatrix._call import several
from pulsatrix._callbacks import STOP, status_of
from pulsatrix._convert import constant
from pulsatrix.c import ffi, lib
from pulsatrix.errors import ArgumentError, DtypeError, ShapeError
from pulsatrix.types import Dtype


@dataclass(frozen=True)
class Spec:
    """The shape and dtype of all rows of an input or a target."""

    shape: Sequence[int]
    dtype: Dtype = "f32"


Specs = Spec | tuple[Spec, ...]


@dataclass(frozen=True, kw_only=True)
class Batch:
    """What a fit asks for."""

    rows: NDArray[np.int64]
    epoch: int
    """How many the optimizer has finished before this one."""
    position: int
    """How many of the epoch's rows come before these."""


def declare(specs: Specs) -> tuple[Any, int]:
    """An array of px_tensor without buffers, and its count."""
    tensors = ffi.new("px_tensor[]", len(several(specs)))
    for tensor, spec in zip(tensors, several(specs), strict=True):
        if spec.dtype not in NUMPY_DTYPES:
            raise DtypeError(f"a batch cannot have dtype {spec.dtype!r}, which NumPy lacks")
        if len(spec.shape) > lib.PX_MAX_RANK:
            raise ShapeError(f"shape {spec.shape} has more than {lib.PX_MAX_RANK} axes")
        tensor.dtype, tensor.rank = constant("px_dtype", spec.dtype), len(spec.shape)
        tensor.shape = list(spec.shape)
    return tensors, len(tensors)


def filler(read: Callable[[Batch], Any], inputs: Specs, targets: Specs) -> Callable[[Any], int]:
    """The px_batch_callback that copies what `read` returns."""

    def fill(batch: Any) -> int:
        rows = _array(batch.rows, Spec([batch.row_count], "i64"), batch.row_count).copy()
        answer = read(Batch(rows=rows, epoch=batch.epoch, position=batch.position))
        if answer is not STOP:
            given_inputs, given_targets = answer
            _copy("inputs", given_inputs, inputs, batch.inputs, len(rows))
            _copy("targets", given_targets, targets, batch.targets, len(rows))
        return status_of(answer)

    return fill


def _array(address: Any, spec: Spec, rows: int) -> NDArray[Any]:
    shape, dtype = (rows, *spec.shape[1:]), NUMPY_DTYPES[spec.dtype]
    memory = ffi.buffer(address, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(memory, dtype).reshape(shape)


def _copy(name: str, values: Any, specs: Specs, addresses: Any, rows: int) -> None:
    if (given := len(several(values))) != (expected := len(several(specs))):
        raise ArgumentError(f"the batch has {given} {name}, expected {expected}")
    for index, spec in enumerate(several(specs)):
        value, shape = np.asarray(several(values)[index]), (rows, *spec.shape[1:])
        if value.shape != shape:
            raise ShapeError(f"the batch's {name} have shape {value.shape}, expected {shape}")
        # No variable holds the library's memory, which a traceback would keep past its end.
        np.copyto(_array(addresses[index], spec, rows), _fitting(name, value, spec.dtype))


def _fitting(name: str, value: NDArray[Any], dtype: Dtype) -> NDArray[Any]:
    """Floats are rounded, but integers must keep their values."""
    with np.errstate(invalid="ignore"):
        cast = value.astype(NUMPY_DTYPES[dtype], copy=False)
    if cast is not value and cast.dtype.kind != "f" and not np.array_equal(cast, value):
        raise DtypeError(f"the batch's {name} have {value.dtype} values that {dtype} cannot hold")
    return cast
