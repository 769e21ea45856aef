"""Tensors: views of a device's memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pulsatrix import _dlpack
from pulsatrix._arrays import NUMPY_DTYPES, viewable
from pulsatrix._convert import constant, name_of
from pulsatrix._device import Device, default_device
from pulsatrix.c import check, ffi, lib
from pulsatrix.types import Dtype, Operand, SupportsDlpack

Index = SupportsIndex | slice
# The GPUs whose memory has addresses, and so can be shared.
_WITH_STREAMS = ("cuda", "hip")


class Tensor:
    """Elements on a device. Indexing, `reshape` and `transpose` give views of the same memory."""

    device: Device
    c: Any
    """A pointer to its px_tensor, for `pulsatrix.c`."""
    # Keeps the buffer alive.
    _owner: object

    def __init__(
        self, data: Operand, dtype: Dtype | None = None, *, device: Device | None = None
    ) -> None:
        """Copies an array, a nested list or any library's tensor, and casts it to `dtype`."""
        source = view_of(_keeping_integers(data, dtype), device)
        copy = Tensor.zeros(source.shape, dtype or source.dtype, device=device or source.device)
        check(lib.px_copy(source.c, copy.c))
        self.c, self.device, self._owner = copy.c, copy.device, copy._owner

    @staticmethod
    def zeros(
        shape: Sequence[int], dtype: Dtype = "f32", *, device: Device | None = None
    ) -> Tensor:
        device, out = device or default_device(), ffi.new("px_tensor *")
        code = constant("px_dtype", dtype)
        check(lib.px_tensor_alloc(device.c, code, len(shape), list(shape), out))
        return adopt(out, device)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.c)

    @property
    def dtype(self) -> Dtype:
        name: Dtype = name_of("px_dtype", self.c.dtype)
        return name

    def __len__(self) -> int:
        if not self.c.rank:
            raise TypeError("a tensor without axes has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        """Of a single element, as in NumPy."""
        return bool(self.numpy())

    def __contains__(self, value: object) -> bool:
        return value in self.numpy()

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype!r}, device={self.device!r})"

    def numpy(self) -> NDArray[Any]:
        """A copy, in f32 if NumPy lacks the dtype. `numpy.from_dlpack` makes a view instead."""
        if self.dtype not in NUMPY_DTYPES:
            return Tensor(self, "f32").numpy()
        array = np.empty(self.shape, NUMPY_DTYPES[self.dtype])
        check(lib.px_tensor_read(self.c, ffi.from_buffer(array), array.nbytes))
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        array = np.from_dlpack(self) if copy is False else self.numpy()
        return np.asarray(array, dtype, copy=False if copy is False else None)

    def reshape(self, *shape: int) -> Tensor:
        """Of a contiguous tensor. One extent may be -1, for all that is left."""
        known = math.prod(extent for extent in shape if extent != -1)
        if shape.count(-1) == 1 and known > 0:
            shape = tuple(math.prod(self.shape) // known if own == -1 else own for own in shape)
        return self._derive(lib.px_view_reshape, len(shape), shape)

    def transpose(self, first_axis: int = -2, second_axis: int = -1) -> Tensor:
        return self._derive(lib.px_view_transpose, first_axis, second_axis)

    def __getitem__(self, key: Index | tuple[Index, ...]) -> Tensor:
        """Takes integers, and slices that run forward."""
        indices = key if isinstance(key, tuple) else (key,)
        if len(indices) > self.c.rank:
            raise IndexError(f"{len(indices)} indices are too many for shape {self.shape}")
        view = self
        # From the last, so that an axis which goes does not move the others.
        for axis, index in reversed(list(enumerate(indices))):
            view = view._select(axis, index)
        return view

    def __setitem__(self, key: Index | tuple[Index, ...], value: Operand) -> None:
        """Copies and casts. A value that is not a tensor broadcasts."""
        target = self[key]
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
            value = np.broadcast_to(np.asarray(_keeping_integers(value, self.dtype)), target.shape)
        source = view_of(value, self.device)
        check(lib.px_copy(source.c, target.c))

    def _select(self, axis: int, index: Index) -> Tensor:
        extent = self.shape[axis]
        if isinstance(index, slice):
            positions = range(extent)[index]
        elif -extent <= (position := operator.index(index)) < extent:
            positions = range(position % extent, position % extent + 1)
        else:
            raise IndexError(f"the index {position} is outside an axis of {extent}")
        if positions.step < 0:
            raise IndexError("a slice of a tensor cannot run backward")
        span = positions[-1] + 1 - positions.start if positions else 0
        view = self._derive(lib.px_view_slice, axis, positions.start, span)
        shape, strides = list(view.shape), list(view.c.strides[0 : view.c.rank])
        shape[axis] = len(positions)
        strides[axis] *= positions.step if len(positions) > 1 else 1
        if not isinstance(index, slice):
            del shape[axis], strides[axis]
        view.c.rank, view.c.shape, view.c.strides = len(shape), shape, strides
        view.c.flags = lib.PX_TENSOR_STRIDED
        return view

    def _derive(self, function: Any, *arguments: object) -> Tensor:
        out = ffi.new("px_tensor *")
        check(function(self.c, *arguments, out))
        return borrow(out, self.device, self._owner)

    def __dlpack_device__(self) -> tuple[int, int]:
        export = _dlpack.Export(self.c)
        device_type, index = export.managed.tensor.place
        return device_type, index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Waits for a GPU, unless `stream` is its own or -1."""
        source = self
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or dl_device[0] != _dlpack.CPU:
                raise BufferError(f"a tensor on {self.device.name} cannot go to {dl_device}")
            source = Tensor(self, device=default_device())
        elif copy:
            source = Tensor(self)
        if source.device.kind in _WITH_STREAMS and stream not in (-1, source.device.stream):
            source.device.synchronize()
        export = _dlpack.Export(source.c)
        export.owner = source._owner
        versioned = max_version is not None and max_version[0] >= _dlpack.VERSION[0]
        return export.capsule(versioned=versioned, copied=source is not self)


def from_dlpack(source: SupportsDlpack, *, device: Device | None = None) -> Tensor:
    """Views any library's tensor without a copy. One on a GPU needs that `device`."""
    device = device or (source.device if isinstance(source, Tensor) else default_device())
    stream = None
    if device.kind in _WITH_STREAMS and not _is_pageable(source):
        # CUDA's default stream is 1 in the protocol.
        stream = device.stream or int(device.kind == "cuda")
    return _accept(_dlpack.request(source, stream), device)


def _accept(capsule: object, device: Device) -> Tensor:
    out = ffi.new("px_tensor *")
    return adopt(out, device, _dlpack.accept(capsule, device.c, out))


def _is_pageable(source: Any) -> bool:
    return bool(source.__dlpack_device__()[0] == _dlpack.CPU)


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tuple(tensor.shape[0 : tensor.rank])


def borrow(tensor: Any, device: Device, owner: object) -> Tensor:
    """For a px_tensor whose buffer lasts as long as `owner`."""
    view = Tensor.__new__(Tensor)
    view.c, view.device, view._owner = tensor, device, owner
    return view


def adopt(tensor: Any, device: Device, memory: object = None) -> Tensor:
    """For a px_tensor whose buffer is ours to free, and needs `memory` until then."""
    return borrow(
        tensor, device, ffi.gc(tensor.buffer, lambda own, _kept=memory: lib.px_buffer_free(own))
    )


def _keeping_integers(value: Any, dtype: Dtype | None) -> Any:
    """NumPy makes floats of a list that has both small integers and some from 2**63 on."""
    if dtype != "u64" or not isinstance(value, list | tuple):
        return value
    entries = np.array(value, object)
    fits = all(isinstance(entry, int) and 0 <= entry < 2**64 for entry in entries.flat)
    return entries.astype(np.uint64) if fits else value


def view_of(value: Any, device: Device | None) -> Tensor:
    """A tensor of the value where it lies, if need be of a read-only copy."""
    if isinstance(value, Tensor):
        return value
    is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
    return from_dlpack(value if is_foreign else viewable(value), device=device)


def operand(value: Operand, device: Device) -> Tensor:
    """What a device's ops take. A GPU gets a copy of the host's memory, and cannot write to it."""
    view = view_of(value, device)
    if view is value or device.kind not in _WITH_STREAMS or not _is_pageable(view):
        return view
    copy = Tensor(view, device=device)
    export = _dlpack.Export(copy.c)
    export.managed.flags = _dlpack.READ_ONLY
    return _accept(export.capsule(versioned=True), device)
