"""Python's values as C's, and back. Tensors need a device, and are in `_call`."""

import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pulsatrix._tables import ENUMS, FIELDS
from pulsatrix.c import check, ffi, lib
from pulsatrix.errors import ArgumentError
from pulsatrix.types import FilePath, Node

Result = TypeVar("Result")


def constant(c_type: str, name: str) -> int:
    known = ENUMS[c_type]
    if name not in known:
        raise ArgumentError(f"{name!r} is not a {c_type}, expected one of {', '.join(known)}")
    return known[name]


def name_of(c_type: str, value: int) -> Any:
    """A later library may give a constant that has no name here."""
    return next((name for name, own in ENUMS[c_type].items() if own == value), f"unknown {value}")


def scalar(value: float) -> Any:
    if isinstance(value, numbers.Integral):
        return (lib.px_scalar_i64 if value < 0 else lib.px_scalar_u64)(int(value))
    return lib.px_scalar_f64(value)


def node_number(value: Node | None) -> Any:
    return lib.PX_NO_NODE if value is None else value


def text(value: str | None) -> Any:
    return ffi.NULL if value is None else _terminated(str.encode(value))


def string(pointer: Any) -> str:
    return str(ffi.string(pointer), "utf-8", errors="replace")


def fetch_text(function: Any, *arguments: object) -> str:
    """From a function whose last parameters are an array, its capacity and the text's length."""
    length, status = ffi.new("size_t *"), lib.PX_ERROR_BOUNDS
    check(function(*arguments, ffi.NULL, 0, length))
    capacity = 0
    # Another thread may lengthen it between the calls.
    while status == lib.PX_ERROR_BOUNDS and length[0] >= capacity:
        capacity = length[0] + 1
        data = ffi.new("char[]", capacity)
        status = function(*arguments, data, capacity, length)
    check(status)
    return str(ffi.unpack(data, length[0]), "utf-8")


def file_path(path: FilePath) -> Any:
    return _terminated(os.fsencode(path))


def _terminated(value: bytes) -> Any:
    if b"\0" in value:
        raise ArgumentError(f"{value!r} contains a NUL character")
    return ffi.new("char[]", value)


def new_options(
    struct: str,
    values: Mapping[str, Any],
    *arguments: object,
    point_to: Callable[[str, Any], Any] | None = None,
) -> Any:
    """The defaults, and then `values`. `point_to` makes, and keeps, what pointers lead to."""
    options, fields = ffi.new(f"{struct} *"), FIELDS[struct]
    check(getattr(lib, f"{struct}_init")(options, ffi.sizeof(struct), *arguments))
    for name, value in values.items():
        if name not in fields:
            raise TypeError(f"{name!r} is not one of the options {', '.join(fields)}")
        c_type = fields[name]
        if value is None:
            continue
        if c_type in ENUMS:
            value = constant(c_type, value)
        elif c_type == "int64_t[2]":
            value = [value] * 2 if isinstance(value, numbers.Integral) else list(value)
            if len(value) != 2:
                raise ArgumentError(f"{name} is {value}, expected one or two numbers")
        elif c_type.endswith("*") and point_to:
            if c_type == "const double *":
                setattr(options, f"{name.removesuffix('s')}_count", len(value))
            value = point_to(c_type, value)
        try:
            setattr(options, name, value)
        except (TypeError, OverflowError) as error:
            raise type(error)(f"{name} is {value!r}: {error}") from None
    return options


def new_result(struct: str) -> Any:
    return ffi.new(f"{struct} *", [ffi.sizeof(struct)])


def read(result_type: Callable[..., Result], pointer: Any, **more: object) -> Result:
    """Makes the dataclass of a struct of results."""
    values = {}
    for name, c_type in FIELDS[ffi.typeof(pointer).item.cname.removeprefix("struct ")].items():
        value = getattr(pointer, name)
        if c_type.startswith(("char[", "const char *")):
            value = string(value)
        elif c_type == "px_bool":
            value = bool(value)
        elif c_type == "px_node":
            value = None if value == lib.PX_NO_NODE else Node(value)
        values[name] = name_of(c_type, value) if c_type in ENUMS else value
    return result_type(**values, **more)
