"""DLPack's structs in and out of Python's capsules."""

import ctypes
from ctypes import c_char_p, c_int32, c_uint32, c_uint64, c_void_p, py_object
from typing import Any

import numpy as np

from pulsatrix.c import check, ffi, lib

VERSION = (1, 1)
CPU = 1
READ_ONLY, COPIED = 1, 2
_NAME, _USED_NAME, _OLD_NAME = b"dltensor_versioned", b"used_dltensor_versioned", b"dltensor"


class _Description(ctypes.Structure):
    """DLTensor, with which the struct before DLPack 1.0 begins."""

    _fields_ = (("data", c_void_p), ("place", c_int32 * 2), ("rest", c_uint64 * 4))


class _Managed(ctypes.Structure):
    _fields_ = (
        ("version", c_uint32 * 2),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Description),
    )


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    """Through ctypes, because cffi would release the GIL."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_is_named = _python_function("PyCapsule_IsValid", ctypes.c_int, py_object, c_char_p)
_content = _python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_rename = _python_function("PyCapsule_SetName", ctypes.c_int, py_object, c_char_p)


def _delete(managed: Any) -> None:
    deleter = _Managed.from_address(int(ffi.cast("uintptr_t", managed))).deleter
    ffi.cast("px_release_callback", deleter)(managed)


class Export:
    """Owns the struct that the library made of a tensor. To NumPy it is an empty array."""

    def __init__(self, tensor: Any) -> None:
        out = ffi.new("struct DLManagedTensorVersioned **")
        check(lib.px_tensor_to_dlpack(tensor, out))
        self._owned = ffi.gc(out[0], _delete)
        address = int(ffi.cast("uintptr_t", out[0]))
        self.managed = _Managed.from_address(address)
        self.__array_interface__ = {"shape": (0,), "typestr": "|u1", "data": (address, False)}
        # Whatever else the memory depends on.
        self.owner: object = None

    def capsule(self, *, versioned: bool, copied: bool = False) -> object:
        """NumPy makes it, for an array that keeps this alive, and then the description is replaced.

        A capsule's destructor must be C: it can run while an exception is pending, which would be
        lost in a destructor written in Python.
        """
        if not versioned and self.managed.flags & READ_ONLY:
            raise BufferError("the tensor is read-only, which needs DLPack 1.0 or later")
        capsule = np.asarray(self).__dlpack__(max_version=VERSION if versioned else None)
        if versioned:
            theirs = _Managed.from_address(_content(capsule, _NAME))
            theirs.version, theirs.tensor = self.managed.version, self.managed.tensor
            theirs.flags = self.managed.flags | COPIED * copied
        else:
            description = ctypes.byref(self.managed.tensor)
            ctypes.memmove(_content(capsule, _OLD_NAME), description, ctypes.sizeof(_Description))
        return capsule


def request(source: Any, stream: int | None) -> object:
    try:
        return source.__dlpack__(stream=stream, max_version=VERSION)
    except TypeError:
        return source.__dlpack__(stream=stream)


def accept(capsule: object, device: Any, out: Any) -> object:
    """Makes `out` view a capsule's tensor. Returns what must live as long as its buffer."""
    if _is_named(capsule, _NAME):
        check(lib.px_tensor_from_dlpack(device, ffi.cast("void *", _content(capsule, _NAME)), out))
        _rename(capsule, _USED_NAME)
        return None
    # The library takes no struct of before 1.0, so the capsule goes on owning that.
    description = _Description.from_address(_content(capsule, _OLD_NAME))
    managed = _Managed(version=VERSION, tensor=description)
    check(lib.px_tensor_from_dlpack(device, ffi.cast("void *", ctypes.addressof(managed)), out))
    return capsule
