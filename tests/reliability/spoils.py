"""The ways to spoil an argument, by its type. Each gives a label, the value, and what must come of
it: one of some statuses, or with ANY whatever is not a crash or an internal error."""

import ctypes
import functools
import itertools
import math
import mmap
import re

import nullable
from option_groups import groups_of
from valid_calls import CHANGE_THE_DEVICE, HANDLES, HEADER, TENSOR, Call, callback, pointee

import pulsatrix as px
from pulsatrix.c import check, ffi, lib

ARGUMENT, HANDLE = {lib.PX_ERROR_ARGUMENT}, {lib.PX_ERROR_HANDLE}
SHAPE, BOUNDS = {lib.PX_ERROR_SHAPE}, {lib.PX_ERROR_BOUNDS}
ERROR = set(range(1, lib.PX_ERROR_INTERNAL))
OK = {lib.PX_OK}
ANY = ERROR | OK

REALS = [math.nan, math.inf, -math.inf, -1.0, 0.0, 5e-324, 1e308]
INTEGERS = {
    "int32_t": [-(2**31), -3, 0, 9, 2**31 - 1],
    "int64_t": [-(2**63), -1, 0, 3, 2**40, 2**62, 2**63 - 1],
    "uint64_t": [0, 2**40, 2**63, 2**64 - 1],
    # These may count an array, about which only an impossible number is no lie of the caller's.
    "uint32_t": [0, 2**32 - 1],
    "size_t": [0, 2**64 - 1],
    "px_node": [0, 1, 2, 3, 1000, 2**32 - 1],
    "px_status": [-(2**31), 2**31 - 1],
}
TEXTS = [b"", b".", b"no/such", b"\xff\xfe", b"x" * 100_000]

# They work across devices, or take only the shapes of tensors.
CROSSING = re.compile(
    r"px_(copy|heatmap_write|model_(clone|copy_parameters|fit_batches|constant|read_parameter))"
)
# They only stand in for an operand that is there.
UNREAD = re.compile(r"(unary|linear)_backward\.y")
# An axis may have no name, and no name selects all layers.
OF_OPTIONAL_NAMES = {"axis_names", "layers"}
ON_A_DEVICE = {TENSOR} | {
    f"px_{kind} *" for kind in ["device", "blas", "model", "optimizer", "state"]
}


def of_argument(call, parameter, foreign):
    """`foreign` is the same call on another device."""
    c_type, value = parameter.type, call.arguments[parameter.name]
    target = pointee(c_type)
    if c_type in ON_A_DEVICE and value != ffi.NULL:
        is_alone = sum(own.type in ON_A_DEVICE for own in call.function.variables) == 1
        is_unread = UNREAD.fullmatch(f"{call.name}.{parameter.name}")
        is_free = is_alone or is_unread or CROSSING.fullmatch(call.function.name)
        expected = ANY if is_free else {lib.PX_ERROR_WRONG_DEVICE}
        if call.name not in CHANGE_THE_DEVICE:
            yield "of another device", foreign.arguments[parameter.name], expected
    if nullable.is_pointer(parameter):
        is_optional = parameter.name in nullable.recorded().get(call.function.name, ())
        yield "NULL", ffi.NULL, OK if is_optional else ERROR

    if target in HANDLES:
        for label, handle in bad_handles(target):
            yield label, handle, HANDLE
    elif c_type == TENSOR:
        is_read = value != ffi.NULL and call.name != "model_fit_batches"
        for label, tensor, expected in of_tensor(value or some_tensor()):
            yield label, tensor, expected if is_read else ANY
    elif target in HEADER.structs and c_type.endswith("*"):
        yield from of_struct(call, target, value, is_input=c_type.startswith("const"))
    elif c_type == "px_scalar":
        for field in ["dtype", "reserved"]:
            yield f"{field} 99", changed(ffi.addressof(value), {field: 99})[0], ARGUMENT
    elif parameter.name == "size":
        for size, expected in struct_sizes(value):
            # The struct must be as long as it is said to be.
            if size <= value or expected == ARGUMENT:
                yield size, size, expected
    else:
        yield from of_plain(parameter)


def is_documented_as_nullable(function, parameter):
    """Only if a comment speaks of NULL: its own, or that of a function that it leads to."""
    if parameter.type.endswith("_options *") or parameter.name == "user":
        return True
    if function.name.endswith("_free") or parameter.type == "px_node *":
        return True
    if parameter.name == "name" and function.variables[-1].type == "px_node *":
        return True
    docs = function.doc
    for _ in range(2):
        cited = [*re.findall(r"px_\w+", docs), re.sub("_(backward|lrp)$", "", function.name)]
        docs += "".join(own.doc for name in cited if (own := HEADER.functions.get(name)))
    return "NULL" in docs


def of_plain(variable):
    """Of a parameter or a field."""
    c_type = variable.type
    if variable.name in ("flags", "reserved"):
        yield "an unknown bit", 2 ** (8 * ffi.sizeof(c_type) - 1), ARGUMENT
    elif constants := HEADER.enums.get(c_type) if c_type not in INTEGERS else None:
        values = [constant.value for constant in constants.values()]
        yield from ((value, value, ANY) for value in values)
        yield from ((value, value, ARGUMENT) for value in [max(values) + 1, 2**31, 2**32 - 1])
    elif c_type == "px_bool":
        yield from [(0, 0, ANY), (1, 1, ANY), (2, 2, ARGUMENT), (2**32 - 1, 2**32 - 1, ARGUMENT)]
    elif c_type == "double":
        yield from ((value, value, ANY) for value in REALS)
    elif integers := INTEGERS.get(c_type):
        yield from ((value, value, ANY) for value in integers)
    elif c_type == "int64_t[2]":
        yield from ((value, [value] * 2, ANY) for value in INTEGERS["int64_t"])
    elif element := re.fullmatch(r"const (u?int\d+_t|double|px_node) \*", c_type):
        for value in INTEGERS.get(element[1], REALS):
            yield f"all {value}", ffi.new(f"{element[1]}[256]", [value] * 256), ANY
    elif element := re.fullmatch(r"const (px_explain_method) \*", c_type):
        yield "all unknown", ffi.new(f"{element[1]}[256]", [2**31] * 256), ARGUMENT
    elif c_type == "const char *const *":
        yield (
            "all NULL",
            ffi.new("char *[256]"),
            OK if variable.name in OF_OPTIONAL_NAMES else ARGUMENT,
        )
        for text in TEXTS:
            # The loop keeps the string alive.
            string = ffi.new("char[]", text)
            yield f"all {text[:9]}", ffi.new("char *[256]", [string] * 256), ANY
    elif c_type == "const char *":
        # Some calls are told a length, and read that much.
        yield from ((text[:9], ffi.new("char[]", text + bytes(16)), ANY) for text in TEXTS)
    elif c_type.endswith("_callback"):
        yield "failing", callback(c_type, 1000), ANY
    else:
        assert c_type.endswith("*"), f"nothing spoils a {c_type} yet"


def of_tensor(valid):
    def line(extent, stride):
        flags = lib.PX_TENSOR_STRIDED
        return {"rank": 1, "flags": flags, "shape": [extent] * 8, "strides": [stride] * 8}

    changes = [
        ({"buffer": ffi.NULL}, ARGUMENT),
        *(({"buffer": handle}, HANDLE) for _, handle in bad_handles("px_buffer")),
        ({"dtype": 99}, ARGUMENT),
        ({"flags": 6}, ARGUMENT),
        ({"rank": 9}, SHAPE),
        ({"offset": 2**20}, BOUNDS),
        ({"offset": 2**64 - 8}, BOUNDS),
        ({"offset": valid.offset + 1, "dtype": lib.PX_DTYPE_F32}, ARGUMENT),
        ({"rank": 2, "shape": [2**32] * 8}, SHAPE),
        (line(-1, 1), SHAPE),
        (line(2, -1), SHAPE),
        (line(2, 2**20), BOUNDS),
        (line(5, 2**62), BOUNDS),
        # Well formed, but hardly what the call expects.
        *(({"rank": rank, "shape": [1] * 8}, ANY) for rank in [0, 1, 8]),
        ({"shape": [0] * 8}, ANY),
        ({"shape": [0] + [2**62] * 7}, ANY),
        ({"shape": [0, *valid.shape[1:8]]}, ANY),
        ({"flags": lib.PX_TENSOR_STRIDED, "strides": [0] * 8}, ANY),
        *(({"dtype": dtype}, ANY) for dtype in [lib.PX_DTYPE_I8, lib.PX_DTYPE_F8E4M3]),
    ]
    return ((fields, changed(valid, fields), expected) for fields, expected in changes)


def struct_sizes(own):
    yield from ((size, ARGUMENT) for size in [0, 4, 12, 2**20, 2**64 - 8])
    yield from ((size, ANY) for size in range(8, own, 8))
    yield own + 64, OK


def of_struct(call, name, valid, is_input):
    fields = HEADER.structs[name].variables
    if fields[0].name != "struct_size" or call.name.endswith("_init"):
        return
    content = ffi.buffer(valid)[:]
    for size, expected in struct_sizes(len(content)):
        struct = before_a_wall(
            name, content.ljust(4096, b"\0")[: 8 if expected == ARGUMENT else size]
        )
        struct.struct_size = size
        yield f"of {size} bytes", struct, expected
    if not is_input:
        return
    newer = before_a_wall(name, content + b"\1" * 8)
    newer.struct_size += 8
    yield "with a newer field", newer, {lib.PX_ERROR_UNSUPPORTED}
    groups = groups_of(call, name)
    for field in fields[1:]:
        is_grouped = any(field.name in group for group in groups)
        if not (is_grouped and nullable.is_pointer(field)):
            yield from of_field(call, valid, field, {})
    for group in groups:
        complete = changed(valid, group)
        yield f"with {', '.join(group)}", complete, OK
        for field in fields:
            if field.name in group:
                yield from of_field(call, complete, field, group)


def of_field(call, valid, field, group):
    """Outside of its group, an array, a tensor or a handle may go unread."""
    target = pointee(field.type)
    if field.type == TENSOR:
        spoils = of_tensor(group[field.name]) if group else []
    elif target in HANDLES:
        spoils = [(label, handle, HANDLE) for label, handle in bad_handles(target)]
    elif field.type == "const px_lrp_options *const *":
        spoils = of_rules(call, group[field.name][0]) if group else []
    else:
        spoils = of_plain(field)
    if group and nullable.is_pointer(field):
        is_counted = any(name.endswith(("_count", "_capacity")) for name in group)
        spoils = itertools.chain([("NULL", ffi.NULL, ERROR if is_counted else ANY)], spoils)
    for label, value, expected in spoils:
        yield f"with {field.name} {label}", changed(valid, {field.name: value}), expected


def of_rules(call, valid):
    def array(rule):
        return ffi.new("px_lrp_options *[256]", [rule] * 256)

    yield "all NULL", array(ffi.NULL), ANY
    for label, rule, expected in of_struct(call, "px_lrp_options", valid, is_input=True):
        yield label, array(rule), expected


def changed(struct, fields):
    copy = ffi.new(ffi.typeof(struct), struct[0])
    for name, value in fields.items():
        setattr(copy, name, value)
    return copy


@functools.cache
def _walled_page():
    pages = mmap.mmap(-1, 2 * mmap.PAGESIZE)
    wall = int(ffi.cast("uintptr_t", ffi.from_buffer(pages))) + mmap.PAGESIZE
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(wall), mmap.PAGESIZE, 0) == 0
    return pages, wall


def before_a_wall(name, content):
    """To touch a byte past the content is a crash. It lasts until the next call."""
    struct = ffi.cast(f"{name} *", _walled_page()[1] - len(content))
    ffi.memmove(struct, content, len(content))
    return struct


@functools.cache
def _maker():
    return Call(HEADER.functions["px_device_free"], px.Device("cpu"))


@functools.cache
def some_tensor():
    return _maker().tensor((2,))


@functools.cache
def bad_handles(kind):
    def new(name):
        return getattr(_maker().keep(Call(_maker().function, _maker().device)), f"new_{name[3:]}")()

    stale = new(kind)
    check(getattr(lib, f"{kind}_free")(stale))
    # Its slot is in use again.
    new(kind)
    others = ["px_blas", "px_state"] if kind == "px_buffer" else HANDLES
    handles = {f"a {name}": new(name) for name in others if name != kind}
    handles |= {"freed": stale, "an address": _walled_page()[1], "all ones": 2**64 - 1}
    return [(label, ffi.cast(f"{kind} *", handle)) for label, handle in handles.items()]
