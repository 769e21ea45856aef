"""Reading and assigning the elements of a tensor by NumPy's rules of indexing."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from pulsatrix import _tensor
from pulsatrix.c import check, lib
from pulsatrix.errors import OverlapError, ShapeError


def read(tensor: _tensor.Tensor, key: Any) -> _tensor.Tensor:
    indices = _indices(key)
    if all(map(_keeps_view, indices)):
        return _view(tensor, indices)
    first = indices[0]
    is_positions = isinstance(first, np.ndarray) and first.dtype.kind in "iu"
    if len(indices) == 1 and is_positions and tensor.ndim:
        return _rows(tensor, first)
    return _tensor.Tensor(_tensor.on_host(tensor)[indices], tensor.dtype, device=tensor.device)


def write(tensor: _tensor.Tensor, key: Any, value: Any) -> None:
    indices, source = _indices(key), _tensor.view_of(value, tensor.device)
    if all(map(_keeps_view, indices)):
        assign(_view(tensor, indices), source)
        return
    # The library casts, so that every kind of key stores the same values.
    array = _tensor.on_host(tensor)
    array[indices] = _tensor.Tensor(source, tensor.dtype).numpy()
    if not _tensor.is_shared_with_numpy(tensor):
        assign(tensor, _tensor.view_of(array, tensor.device))


def assign(target: _tensor.Tensor, source: _tensor.Tensor) -> None:
    """Copies a source that broadcasts to the target, and may overlap it."""
    try:
        _copy(source, target)
    except OverlapError:
        _copy(_tensor.Tensor(source), target)


def _copy(source: _tensor.Tensor, target: _tensor.Tensor) -> None:
    extra = source.ndim - target.ndim
    # Axes of 1 are added in front, or dropped there.
    axes = [(1, 0)] * -extra + list(zip(source.shape, source._strides, strict=True))
    wanted = (1,) * extra + target.shape
    if any(extent not in (1, own) for (extent, _), own in zip(axes, wanted, strict=True)):
        raise ShapeError(f"a value of shape {source.shape} does not broadcast to {target.shape}")
    strides = [0 if extent == 1 else stride for extent, stride in axes[max(extra, 0) :]]
    expanded = source._with_layout(target.shape, strides)
    check(lib.px_copy(expanded.c, target.c))


def _indices(key: Any) -> tuple[Any, ...]:
    """Each index becomes an integer, a slice, `...`, None or an array."""

    def convert(index: Any) -> Any:
        if index is None or index is ... or isinstance(index, slice):
            return index
        if isinstance(index, int) and not isinstance(index, bool):
            return index
        array = np.asarray(index)
        if isinstance(index, list | tuple | range) and not array.size:
            return array.astype(np.int64)
        if array.dtype.kind not in "biu":
            raise IndexError(
                "an index is an integer, a slice, ..., None, or an array of integers or bool, "
                f"but this {type(index).__name__} holds {array.dtype}"
            )
        return array if array.ndim or array.dtype.kind == "b" else int(array)

    return tuple(map(convert, key if isinstance(key, tuple) else (key,)))


def _keeps_view(index: Any) -> bool:
    """The library has no negative strides."""
    if isinstance(index, slice):
        return index.step is None or operator.index(index.step) >= 0
    return not isinstance(index, np.ndarray)


def _view(tensor: _tensor.Tensor, indices: tuple[Any, ...]) -> _tensor.Tensor:
    used = sum(index is not None and index is not ... for index in indices)
    if used > tensor.ndim:
        raise IndexError(f"{used} indices are too many for shape {tensor.shape}")
    if indices.count(...) > 1:
        raise IndexError("an index may have at most one ellipsis (...)")
    start, axis, axes = tensor, 0, []
    whole = list(zip(tensor.shape, tensor._strides, strict=True))
    for index in indices:
        if index is None:
            axes.append((1, 0))
        elif index is ...:
            axes += whole[axis : axis + tensor.ndim - used]
            axis += tensor.ndim - used
        else:
            extent, stride = whole[axis]
            if isinstance(index, slice):
                kept = range(extent)[index]
                first, count = kept.start, len(kept)
                axes.append((count, stride * kept.step if count > 1 else stride))
            else:
                _check_position(index, extent)
                first, count = index % extent, 1
            start = start._derive(lib.px_view_slice, axis, first, min(count, 1))
            axis += 1
    axes += whole[axis:]
    return start._with_layout([extent for extent, _ in axes], [stride for _, stride in axes])


def _rows(table: _tensor.Tensor, positions: Any) -> _tensor.Tensor:
    """Gathers along the first axis, on the tensor's device."""
    extent = len(table)
    for position in (positions.min(), positions.max()) if positions.size else ():
        _check_position(int(position), extent)
    rows = _tensor.Tensor(positions.astype(np.int64) % max(extent, 1), device=table.device)
    out = _tensor.Tensor.zeros(rows.shape + table.shape[1:], table.dtype, device=table.device)
    check(lib.px_gather_rows(table.device.c, table.c, rows.c, out.c))
    return out


def _check_position(position: int, extent: int) -> None:
    if not -extent <= position < extent:
        raise IndexError(f"index {position} is out of range for an axis of size {extent}")
