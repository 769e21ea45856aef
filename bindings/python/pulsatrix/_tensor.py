"""Tensors: views of a device's memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pulsatrix import _arithmetic, _dlpack, _indexing, _printing
from pulsatrix._arrays import NUMPY_DTYPES, viewable
from pulsatrix._convert import constant, name_of
from pulsatrix._device import Device, default_device
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import ShapeError
from pulsatrix.types import Dtype, Operand, SupportsDlpack

# The GPUs whose memory has addresses, and so can be shared.
_WITH_STREAMS = ("cuda", "hip")


class Tensor:
    """An array on a device, with NumPy's operators, broadcasting and indexing.

    Slices, `reshape` and `transpose` give views of the same memory.
    """

    device: Device
    c: Any
    """A pointer to its C struct, for `pulsatrix.c`."""
    # Keeps the buffer alive.
    _owner: object

    def __init__(
        self, data: Operand, dtype: Dtype | None = None, *, device: Device | None = None
    ) -> None:
        """Copies an array, a nested list or any library's tensor, and casts it to `dtype`."""
        source = view_of(keeping_integers(data, dtype), device)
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

    @property
    def ndim(self) -> int:
        return int(self.c.rank)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def T(self) -> Tensor:  # noqa: N802
        """A view with the axes in reverse order."""
        return self._with_layout(self.shape[::-1], self._strides[::-1])

    def __len__(self) -> int:
        if not self.c.rank:
            raise TypeError("a tensor without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        """Yields a view of each position of the first axis."""
        return (self[index] for index in range(len(self)))

    def __contains__(self, value: object) -> bool:
        return value in self.numpy()

    def item(self) -> Any:
        """Returns the only element as a Python number."""
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not a single number")
        return self.numpy().item()

    def tolist(self) -> Any:
        """Returns the elements as nested lists of Python numbers."""
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        """Of a single element, as in NumPy."""
        return bool(self.numpy())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype[0] not in "iu":
            raise TypeError("only a tensor of integers without axes can be used as an integer")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return _printing.tensor_text(self)

    def __copy__(self) -> Tensor:
        return Tensor(self)

    def __deepcopy__(self, _memo: object) -> Tensor:
        return Tensor(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self.numpy(), self.dtype, self.device)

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

    def reshape(self, *extents: int | Sequence[int]) -> Tensor:
        """Views a contiguous tensor under another shape, given as extents or as one sequence of
        them. One extent may be -1, for all that is left.
        """
        shape = tuple(own for each in extents for own in np.atleast_1d(each).tolist())
        known = math.prod(extent for extent in shape if extent != -1)
        if shape.count(-1) == 1 and known > 0:
            shape = tuple(math.prod(self.shape) // known if own == -1 else own for own in shape)
        return self._derive(lib.px_view_reshape, len(shape), shape)

    def transpose(self, first_axis: int = -2, second_axis: int = -1) -> Tensor:
        return self._derive(lib.px_view_transpose, first_axis, second_axis)

    def __getitem__(self, key: Any) -> Tensor:
        """Indexes as NumPy does. Integers, forward slices, `...` and None give a view. Arrays of
        positions, masks and backward slices give a copy.
        """
        return _indexing.read(self, key)

    def __setitem__(self, key: Any, value: Operand) -> None:
        """Broadcasts the value to the elements that the key selects, and casts it."""
        _indexing.write(self, key, keeping_integers(value, self.dtype))

    __add__, __radd__, __iadd__ = _arithmetic.operators("add")
    __sub__, __rsub__, __isub__ = _arithmetic.operators("sub")
    __mul__, __rmul__, __imul__ = _arithmetic.operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic.operators("truediv")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic.operators("floordiv")
    __mod__, __rmod__, __imod__ = _arithmetic.operators("mod")
    __pow__, __rpow__, __ipow__ = _arithmetic.operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic.operators("matmul")
    __and__, __rand__, __iand__ = _arithmetic.operators("and")
    __or__, __ror__, __ior__ = _arithmetic.operators("or")
    __xor__, __rxor__, __ixor__ = _arithmetic.operators("xor")
    __lt__, __le__ = _arithmetic.comparison("lt"), _arithmetic.comparison("le")
    __gt__, __ge__ = _arithmetic.comparison("gt"), _arithmetic.comparison("ge")
    __eq__ = _arithmetic.comparison("eq")  # type: ignore[assignment]
    __ne__ = _arithmetic.comparison("ne")  # type: ignore[assignment]
    # As in PyTorch, a tensor is a key of a dict by its identity.
    __hash__ = object.__hash__

    def __pos__(self) -> Tensor:
        return Tensor(self)

    def __neg__(self) -> Tensor:
        return _arithmetic.unary("neg", self)

    def __abs__(self) -> Tensor:
        return Tensor(self) if self.dtype == "bool" else _arithmetic.unary("abs", self)

    def __invert__(self) -> Tensor:
        return _arithmetic.invert(self)

    def _with_layout(self, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
        """A view that starts at the same element."""
        if len(shape) > lib.PX_MAX_RANK:
            raise ShapeError(f"shape {tuple(shape)} has more than {lib.PX_MAX_RANK} axes")
        out = ffi.new("px_tensor *", self.c[0])
        out.rank, out.shape, out.strides = len(shape), list(shape), list(strides)
        out.flags = lib.PX_TENSOR_STRIDED
        return borrow(out, self.device, self._owner)

    @property
    def _strides(self) -> list[int]:
        if self.c.flags & lib.PX_TENSOR_STRIDED:
            return list(self.c.strides[0 : self.ndim])
        return [math.prod(self.shape[axis + 1 :]) for axis in range(self.ndim)]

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
                raise BufferError(f"cannot export from {self.device.name} to {dl_device}")
            source = Tensor(self, device=default_device())
        elif copy:
            source = Tensor(self)
        if source.device.kind in _WITH_STREAMS and stream not in (-1, source.device.stream):
            source.device.synchronize()
        export = _dlpack.Export(source.c)
        export.owner = source._owner
        versioned = max_version is not None and max_version[0] >= _dlpack.VERSION[0]
        return export.capsule(versioned=versioned, copied=source is not self)


def _unpickle(array: NDArray[Any], dtype: Dtype, device: Device) -> Tensor:
    return Tensor(array, dtype, device=device)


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


def keeping_integers(value: Any, dtype: Dtype | None) -> Any:
    """NumPy makes floats of a list that has both small integers and some from 2**63 on."""
    if dtype != "u64" or not isinstance(value, list | tuple):
        return value
    entries = np.array(value, object)
    fits = all(isinstance(entry, int) and 0 <= entry < 2**64 for entry in entries.flat)
    return entries.astype(np.uint64) if fits else value


def on_host(tensor: Tensor) -> NDArray[Any]:
    """An array to read the elements from: a view where NumPy can have one, or else a copy."""
    return np.from_dlpack(tensor) if is_shared_with_numpy(tensor) else tensor.numpy()


def is_shared_with_numpy(tensor: Tensor) -> bool:
    return tensor.device.kind == "cpu" and tensor.dtype in NUMPY_DTYPES and tensor.size > 0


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
